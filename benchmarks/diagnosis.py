"""Checks `abreast why` against injected faults, and measures the ledger, checkpoints and rebalancing."""

import argparse
import dataclasses
import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

from harness import check_target, run_abreast, sample_folder
from planting import planted, without_other_programs

from abreast.config.settings import changed
from abreast.config.wording import flags_text
from abreast.hardware.machine import this_machine
from abreast.launcher.diagnosis import why_run
from abreast.runs.ledger import HostMark, PhaseTimer, training_seconds
from abreast.why.diagnosis import diagnose

CIFARNET = "--model cifarnet --batch-size 128 --devices cpu --replicas 2 --no-tune --holdout 0.002"
COMPUTE = "--batch-size 32 --steps 16 --devices cpu --no-tune --precision fp32 --holdout 0"
RESNET = "--model resnet18 --layout contiguous"
# remedy -> the set-up that it should improve, and what is added to its flags.
REMEDIES = {
    "layout": (RESNET, "--no-kernels --no-winograd"),  # the kernels that it allows are not predicted
    "model": (RESNET, "--no-pretrained"),  # weights do not affect speed
    "freeze": (RESNET, ""),
    "image-size": (RESNET, ""),
    "progressive": (RESNET, ""),
    "precision": (RESNET, ""),
    "compile": ("--model mobilenetv3_large_100 --no-pretrained", ""),  # a ResNet has too little to fuse
}
TOLERANCE = 0.2
SPANS_PER_STEP = 6  # with one slice for each replica

# name -> the fault, the flags, and the expected verdict. Each run has a setup that other flags can improve.
CASES = {
    "healthy": ("", "--steps 60", "compute"),
    "slow storage": ("storage=0.005", "--steps 30 --loader-threads 0", "input"),
    "slow decode": ("decode=0.004", "--epochs 8 --cache-size 0", "input"),
    "slow model": ("model=0.005", "--steps 30", "compute"),
    "slow link": ("link=0.3", "--steps 30 --exchange all-reduce", "exchange"),
    "slow replica": ("replica=0.007", "--steps 30 --slice-size 16 --no-rebalance", "peers"),
    "slow checkpoint disk": ("disk=0.5", "--steps 30 --save-every 2", "checkpoint"),
    "slow evaluation": ("eval=0.02", "--epochs 8 --eval-every 4 --holdout 0.2", "eval"),
}


def few_images(folder):
    """Makes a small subset of CIFAR-10, so that a short run has several epochs."""
    for label in sample_folder("cifar10/train").iterdir():
        (folder / label.name).mkdir(parents=True)
        for image in sorted(label.iterdir())[:50]:
            (folder / label.name / image.name).symlink_to(image)
    return folder


def verdicts():
    passed = True
    for name, (fault, flags, expected) in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            data = few_images(Path(folder, "data")) if "--epochs" in flags else sample_folder("cifar10/train")
            options = {"folder": folder, "environment": planted(fault)}
            run_abreast("train", data, *f"{CIFARNET} {flags}".split(), "--run", "run", **options)
            why = run_abreast("why", "run", *([] if expected == "compute" else ["--try"]), **options)
        why = without_other_programs(why)
        first = why["findings"][0] if why["findings"] else None
        line = (
            f"{name:<21} {why['verdict']:<11} other "
            f"{why['ledger']['other'] / sum(why['ledger'].values()):4.1%}"
        )
        passed &= why["verdict"] == expected and bool(first) == (expected != "compute")
        if first and first["measured"]:
            error = first["gain"] / first["measured"] - 1
            passed &= abs(error) <= TOLERANCE
            line += (
                f"  {first['remedy'].partition(':')[0]:<26} predicted {first['gain']:.2f}, measured "
                f"{first['measured']:.2f}: {error:+.0%}"
            )
        print(line, flush=True)
    return passed


def ledger_cost():
    timer = PhaseTimer(HostMark, 0, lambda _: None)

    def span():
        with timer.phase("slices"):
            pass
        timer.read()

    seconds = SPANS_PER_STEP * min(timeit.repeat(span, number=1000)) / 1000
    with tempfile.TemporaryDirectory() as folder:
        result = run_abreast(
            "train", sample_folder("cifar10/train"), *CIFARNET.split(), "--steps=400", folder=folder
        )
    saving = result["ledger"]["checkpoint"] / result["seconds"]
    share = seconds * result["images_per_second"] / 128
    print(f"The ledger costs {1e6 * seconds:.0f} microseconds per step, {share:.3%} of CifarNet's.")
    print(f"Checkpoints take {saving:.2%} of a run of {result['seconds']:.0f} s.")
    return share < 0.01 and saving < 0.01


def rebalancing():
    """Measures the gain when another program takes half of the time on the second replica's cores."""
    cores = this_machine().cores
    spin = "import os, sys\nos.sched_setaffinity(0, {int(sys.argv[1])})\nwhile True: pass"
    hogs = [
        subprocess.Popen([sys.executable, "-c", spin, str(cpu)])
        for core in cores[len(cores) // 2 :]
        for cpu in core
    ]
    speeds = {"--no-rebalance": [], "--rebalance": []}
    try:
        with tempfile.TemporaryDirectory() as folder:
            for flag in [*speeds] * 2:
                flags = f"{CIFARNET} --batch-size 192 --slice-size 32 --steps 60 {flag}".split()
                result = run_abreast("train", sample_folder("cifar10/train"), *flags, folder=folder)
                speeds[flag].append(result["images_per_second"])
    finally:
        for hog in hogs:
            hog.kill()
    equal, rebalanced = map(statistics.median, speeds.values())
    print(
        f"With one of two replicas at half speed and six slices: {equal:.0f} images/s in equal shares, "
        f"{rebalanced:.0f} rebalanced, {rebalanced / equal:.2f} times."
    )
    return rebalanced / equal >= 1.3


def offered_remedies(run):
    """Returns the remedies for a run's `compute` by their first flag, and its share of the peak.

    Compiling is offered only where it repays its start-up, so its gain is that for a much longer run.
    """
    diagnosis = why_run(run, lambda _: None)
    longer = diagnose(dataclasses.replace(diagnosis.run, recipe=changed(diagnosis.run.recipe, steps=10**7)))
    remedies = [*diagnosis.compute_remedies, *(r for r in longer.compute_remedies if "compile" in r.settings)]
    by_flag = {
        flags_text(remedy.settings).split()[0].removeprefix("--"): remedy
        for remedy in remedies
        if remedy.settings
    }
    return by_flag, diagnosis.run.compute.share_of_peak


def compute_remedies(names, flags):
    """Applies each remedy that `why` offers for `compute`, and compares its gain with the prediction."""

    def train(folder, setup, name, *remedy):
        arguments = *f"{setup} {COMPUTE} {flags}".split(), *remedy, "--run", name
        return run_abreast("train", sample_folder("flower_photos"), *arguments, folder=folder)

    passed = True
    for setup in dict.fromkeys(REMEDIES[name][0] for name in names):
        with tempfile.TemporaryDirectory() as folder:
            before = train(folder, setup, "plain")
            offered, share_of_peak = offered_remedies(Path(folder, "plain"))
            if share_of_peak is None:
                raise SystemExit(f"{setup}: the run was too short to be profiled. Give --flags='--steps N'.")
            print(f"{setup} runs at {share_of_peak:.0%} of the peak.")
            for name in (name for name in names if REMEDIES[name][0] == setup):
                if not (remedy := offered.get(name)):
                    print(f"  --{name} is not offered on this machine", flush=True)
                    continue
                words = flags_text(remedy.settings)
                after = train(folder, setup, name, *words.split(), *REMEDIES[name][1].split())
                if name == "compile":  # its first step counts as start-up
                    measured = after["images_per_second"] / before["images_per_second"]
                else:
                    measured = training_seconds(before["ledger"]) / training_seconds(after["ledger"])
                error = abs(remedy.gain / measured - 1)
                text = f"{words}: predicted {remedy.gain:.2f}, measured {measured:.2f}, off by {error:.2f}"
                passed &= check_target(text, error, at_most=0.25)
    return passed


def main():
    parts = {
        "verdicts": verdicts,
        "compute": lambda: compute_remedies(arguments.remedy or list(REMEDIES), arguments.flags),
        "costs": ledger_cost,
        "rebalancing": rebalancing,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help=f"{', '.join(parts)} (default: all, or compute with --remedy)"
    )
    parser.add_argument(
        "--remedy", action="append", choices=REMEDIES, help="check only this remedy for compute"
    )
    parser.add_argument(
        "--flags", default="", help="for compute's runs, as in --flags='--devices cuda:0 --steps 400'"
    )
    arguments = parser.parse_args()
    passed = [parts[part]() for part in arguments.parts or (["compute"] if arguments.remedy else parts)]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    raise SystemExit(main())
