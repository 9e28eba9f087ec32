"""Time to accuracy on the flowers: abreast with no flags, beside scripts that use timm and Lightning.

Each is one whole command on the same split, with its weights downloaded already and an empty cache.
The scripts validate after each epoch, and stop at the last threshold.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import commands
import safetensors.torch
import timm
from accuracy import split_flowers
from harness import check_target

from abreast.hardware.machine import this_machine
from abreast.models.catalogue import dinov2_weights

THRESHOLDS = 0.90, 0.94
DINOV2, RESNET = "vit_small_patch14_dinov2", "resnet18.a1_in1k"
# Of 30 settings, these did best on the validation images after one epoch, with a schedule over two.
HEAD = f"--model={DINOV2}", "--weights=../dinov2.safetensors", "--freeze", "--batch-size=8", "--lr=2e-3"
SCRIPTS = {
    "timm": ("timm", *HEAD, "--epochs=2"),
    "lightning": ("lightning", *HEAD, "--epochs=2"),
    "features-once": ("features", *HEAD, "--epochs=1"),
    "resnet18": ("timm", f"--model={RESNET}", "--batch-size=32", "--lr=1e-3", "--epochs=3"),
}


def measure(name, folder, command, environment):
    """Prints a command's results. Returns its seconds to the last threshold, or inf if it stays below."""
    folder = Path(tempfile.mkdtemp(dir=folder))
    environment = os.environ | environment | {"HF_HUB_OFFLINE": "1", "ABREAST_CACHE": str(folder / "cache")}
    started = time.time()
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    seconds = time.time() - started
    if result.returncode:
        raise SystemExit(result.stderr)
    events = map(json.loads, (folder / "run/events.jsonl").read_text().splitlines())
    scores = {each["time"] - started: each["metrics"]["top1"] for each in events if each["event"] == "scored"}
    texts = []
    for threshold in THRESHOLDS:
        reached = next((at for at, top1 in scores.items() if top1 >= threshold), None)
        texts.append(f"{threshold:.0%} " + (f"after {reached:.0f} s" if reached else "never"))
    *_, last = scores.values()
    texts += [f"at best {max(scores.values()):.1%}", f"ends at {last:.1%} after {seconds:.0f} s"]
    print(f"  {name}: {'; '.join(texts)}", flush=True)
    return reached or math.inf


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", default=["abreast", *SCRIPTS], help="(default: %(default)s)")
    parser.add_argument("--processes", type=int, default=commands.WORLD_SIZE, help="of each script")
    parser.add_argument("--images", type=int, help="of each class in each split (default: all)")
    parser.add_argument("--laps", type=int, default=3, help="rounds, in which the programs take turns")
    args = parser.parse_args()
    seconds = {name: [] for name in args.programs}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        data = split_flowers(folder, args.images)
        safetensors.torch.save_file(dinov2_weights(DINOV2), folder / "dinov2.safetensors")
        timm.create_model(RESNET, pretrained=True)  # which downloads it
        shared = [*data, f"--target={THRESHOLDS[-1]}"] + ["--bf16"] * bool(
            commands.GPUS or this_machine().bf16
        )
        setups = {"abreast": ([sys.executable, "-m", "abreast", "train", *data, "--run=run"], {})}
        for name, (way, *flags) in SCRIPTS.items():
            work = [way, *shared, *flags]
            setups[name] = commands.script_command("stock_accuracy.py", work, args.processes, commands.MALLOC)
        for lap in range(args.laps):
            for name in args.programs[:: -1 if lap % 2 else 1]:
                seconds[name].append(measure(name, folder, *setups[name]))
    medians = {name: statistics.median(each) for name, each in seconds.items()}
    if "abreast" not in medians:
        return 0
    if (ours := medians.pop("abreast")) == math.inf:
        return 1
    ratios = {name: each / ours for name, each in medians.items() if each < math.inf}
    passed = [check_target(f"{name} takes {x:.2f} times that", x, at_least=1) for name, x in ratios.items()]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    raise SystemExit(main())
