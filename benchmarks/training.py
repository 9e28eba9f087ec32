"""Training speed: abreast with no speed flags against a stock PyTorch script, in turn, on the same work."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from samples import sample_folder

from abreast.hardware.machine import this_machine

TARGET = 1.7

# name -> data, steps on a CPU, and the flags that both programs take
WORKLOADS = {
    "cifarnet": ("cifar10/train", 33, ["--model", "cifarnet", "--batch-size", "128"]),
    "resnet18": ("flower_photos", 9, ["--model", "resnet18", "--batch-size", "32"]),
    "resnet50-head": (
        "flower_photos",
        9,
        ["--model", "resnet50", "--freeze", "backbone", "--batch-size", "32"],
    ),
}


def contenders(work: list[str], script: str = "stock.py") -> dict[str, tuple[list[str], dict[str, str]]]:
    """Each one's arguments to Python and its environment. The stock script gets several set-ups."""
    cores, gpus = this_machine().usable_cores, torch.cuda.device_count()
    processes = gpus or min(cores, 16)
    stock = [str(Path(__file__).absolute().with_name(script)), *work, "--workers"]
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    entries = {}
    for workers in (cores,) if gpus else (0, 1):
        entries[f"stock, 1 process, {workers} workers"] = [*stock, str(workers)], {}
    for workers in ((cores // gpus,) if gpus else (0, 1)) if processes > 1 else ():
        entries[f"stock, DDP on {processes}, {workers} workers each"] = (
            [*torchrun, f"--nproc-per-node={processes}", *stock, str(workers)],
            {"OMP_NUM_THREADS": str(max(1, cores // processes)), "GLOO_SOCKET_IFNAME": "lo"},
        )
    return entries | {
        "abreast": (["-m", "abreast", "train", *work, "--views=0", "--holdout=0", "--json"], {})
    }


def images_per_second(arguments: list[str], environment: dict[str, str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        # An empty image cache, as on a first run.
        environment = os.environ | environment | {"ABREAST_CACHE": folder}
        result = subprocess.run(
            [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True
        )
    if result.returncode:
        raise SystemExit(result.stderr)
    for line in result.stderr.splitlines():
        if line.startswith("plan "):
            print(line, file=sys.stderr)
    return json.loads(result.stdout)["images_per_second"]


def in_turns(
    title: str, entries: dict[str, tuple[list[str], dict[str, str]]], repeats: int
) -> dict[str, float]:
    """Prints each one's speeds, and returns their medians."""
    speeds = {name: [] for name in entries}
    for _ in range(repeats):
        for name, entry in entries.items():
            speeds[name].append(images_per_second(*entry))
    print(f"\n{title}: images/s, median (least to most) of {repeats}")
    medians = {name: statistics.median(found) for name, found in speeds.items()}
    for name, found in speeds.items():
        print(f"  {name:<36} {medians[name]:9.2f} ({min(found):.2f} to {max(found):.2f})")
    return medians


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    print(f"torch {torch.__version__}, {this_machine().usable_cores} cores, {torch.cuda.device_count()} GPUs")
    met = True
    for workload in args.workloads:
        data, steps, flags = WORKLOADS[workload]
        steps *= 30 if torch.cuda.is_available() else 1
        entries = contenders([str(sample_folder(data)), *flags, "--steps", str(steps)])
        medians = in_turns(workload, entries, args.repeats)
        ratio = medians.pop("abreast") / max(medians.values())
        met &= ratio >= TARGET
        print(f"  {ratio:.2f} times the best stock figure; the target is {TARGET}", flush=True)
    return 0 if met else 1


if __name__ == "__main__":
    raise SystemExit(main())
