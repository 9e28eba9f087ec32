"""What `abreast why -- COMMAND` costs a script. With --faults: whether it names each planted fault."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).absolute().parents[1] / "tests"))

from scripts import cases

MOST_OVERHEAD = 0.02
WATCH = [sys.executable, "-m", "abreast", "why"]

# Each is watched from its first step to its last. The first is so light that the hooks are most of it.
STEPS = {"linear": 199, "resnet18": 60}

_ALONE = ["", "slow-loader", "restarts", "moving-norm"]
PLANTED = {
    "plain": [*_ALONE, "threads", "saving", "scoring", "slow-validation", "logging"],
    "torchrun": [*_ALONE, "no-sampler", "no-set-epoch", "no-no-sync", "barrier", "slow-rank", "saving"],
    "bare": ["", "rendering"],
    "lightning": [*_ALONE, "scoring", "slow-validation"],
    "lightning-2": _ALONE,
    "accelerate": [*_ALONE, "saving"],
    "accelerate-2": [*_ALONE, "no-no-sync", "saving"],
}


def output(command, environment=None):
    with tempfile.TemporaryDirectory() as folder:
        result = subprocess.run(
            command, cwd=folder, env=os.environ | (environment or {}), capture_output=True, text=True
        )
    if result.returncode:
        raise SystemExit(result.stderr)
    return result.stdout


def pairs(model, repeats):
    """Unwatched and watched, in turns, and each first as often as the other."""
    script = [sys.executable, str(cases.HERE / "timed.py"), model, str(STEPS[model])]
    for repeat in range(repeats):
        commands = {"plain": script, "watched": [*WATCH, "--", *script]}
        order = sorted(commands, reverse=repeat % 2 == 1)
        said = {way: json.loads(output(commands[way]).splitlines()[0]) for way in order}
        yield said["plain"], said["watched"]


def spread(values, form):
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def overhead(repeats):
    print(f"Medians of {repeats} pairs, with their range\n")
    print("| Model | Step, ms | Watched / unwatched | Processor time added, ms a step | Same weights |")
    print("|---|---|---|---|---|")
    for model in STEPS:
        runs = list(pairs(model, repeats))
        ratios = [watched["wall"] / plain["wall"] for plain, watched in runs]
        added = [1000 * (watched["processor"] - plain["processor"]) for plain, watched in runs]
        same = len({run["weights"] for pair in runs for run in pair}) == 1
        step = spread([1000 * plain["wall"] for plain, _ in runs], ".2f")
        print(f"| {model} | {step} | {spread(ratios, '.3f')} | {spread(added, '.2f')} | {same} |", flush=True)
    print(f"\nThe target for {model} is {1 + MOST_OVERHEAD}.")
    return same and statistics.median(ratios) < 1 + MOST_OVERHEAD


def faults(ways):
    print("| Script | Fault | Verdict | Right |\n|---|---|---|---|")
    right = []
    for way in ways:
        for fault in PLANTED[way]:
            why = json.loads(
                output([*WATCH, "--json", "--", *cases.command(way, fault)], cases.environment(way))
            )
            right.append(cases.is_right(way, fault, why["findings"]))
            said = "yes" if right[-1] else "no: " + " ".join(finding["text"] for finding in why["findings"])
            print(f"| {way} | {fault or 'none'} | {why['verdict']} | {said} |", flush=True)
    print(f"\n{sum(right)} of {len(right)} are right.")
    return all(right)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=6)
    parser.add_argument("--faults", nargs="*", metavar="WAY", help=f"all, or some of {', '.join(PLANTED)}")
    flags = parser.parse_args()
    sys.exit(not (overhead(flags.repeats) if flags.faults is None else faults(flags.faults or PLANTED)))
