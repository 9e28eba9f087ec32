"""On a GPU: abreast with no speed flags against stock and hand-tuned PyTorch, from real JPEGs.

abreast is given a run of hours, so that it plans as it would for one, and is stopped after some seconds.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from running import last_event
from samples import sample_folder
from training import contenders, images_per_second

MOST_WAITING = 0.05

# name -> data, the flags that all take, the peers' steps, abreast's steps, the peer to beat, and by how much
WORKLOADS = {
    "cifarnet": ("cifar10/train", "--model=cifarnet --batch-size=128", 1500, 10**7, "stock", 5.0),
    "resnet50": (
        "flower_photos",
        "--model=resnet50 --batch-size=256 --no-pretrained",
        160,
        10**5,
        "tuned",
        1.3,
    ),
}


def ours(work, steps):
    """Its images a second, and the share of the time in which the GPU was not computing a step."""
    with tempfile.TemporaryDirectory() as folder:
        command = [
            sys.executable,
            "-m",
            "abreast",
            "train",
            *work,
            f"--steps={steps}",
            "--holdout=0",
            "--run=run",
        ]
        process = subprocess.Popen(command, cwd=folder, env=os.environ | {"ABREAST_CACHE": folder})
        reports = []
        while len(reports) < 3:  # the first is from warming up
            if process.poll() is not None:
                raise SystemExit("abreast has failed.")
            with contextlib.suppress(OSError, IndexError, ValueError):
                if (report := last_event(Path(folder, "run"), "accounted")) not in reports:
                    reports.append(report)
            time.sleep(0.2)
        process.send_signal(signal.SIGINT)
        process.wait()
    spent = {name: cost - reports[1]["books"][0][name] for name, cost in reports[2]["books"][0].items()}
    waiting = sum(spent[name] for name in ("input", "copy", "other"))
    total = waiting + sum(spent[name] for name in ("slices", "update", "exchange", "peers"))
    return spent["images"] * len(reports[2]["books"]) / total, waiting / total


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    args = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("torch sees no CUDA device.")
    print(
        f"torch {torch.__version__}, {torch.cuda.device_count()} x {torch.cuda.get_device_name()}", flush=True
    )
    met = True
    for name in args.workloads:
        data, flags, steps, our_steps, rival, target = WORKLOADS[name]
        work = [str(sample_folder(data)), *flags.split()]
        *_, (stock, environment), _ = contenders([*work, f"--steps={steps}"]).values()  # on all GPUs
        speeds = {
            "stock": images_per_second(stock, environment),
            "tuned": images_per_second([*stock, "--tuned"], environment),
        }
        speed, waiting = ours(work, our_steps)
        print(f"{name}: abreast {speed:,.0f} images/s, {waiting:.1%} of the time outside the step")
        for peer, theirs in speeds.items():
            goal = f"; the target is {target}" * (peer == rival)
            print(f"  {peer} {theirs:,.0f}: {speed / theirs:.2f} times that{goal}", flush=True)
        met &= speed >= target * speeds[rival] and (rival == "stock" or waiting <= MOST_WAITING)
    return 0 if met else 1


if __name__ == "__main__":
    raise SystemExit(main())
