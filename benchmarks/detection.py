"""Faster R-CNN on the raccoons: against a stock torchvision loop, and two replicas against one."""

import argparse

import torch
from samples import sample_folder
from training import contenders, in_turns

TARGET, LEAST_EFFICIENCY = 1.5, 0.85


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    # On a CPU, once through the 20 batches after warming up, so that all meet the same mix of shapes.
    parser.add_argument("--steps", type=int, default=300 if torch.cuda.is_available() else 23)
    args = parser.parse_args()
    work = [str(sample_folder("raccoon")), "--model=fasterrcnn", "--image-size=320", "--batch-size=8"]
    entries = contenders([*work, f"--steps={args.steps}"], "stock_detection.py")
    ours, environment = entries["abreast"]
    entries["abreast, one replica"] = [*ours, "--replicas=1", "--threads=1"], environment
    entries["abreast, two replicas"] = [*ours, "--replicas=2", "--threads=1"], environment
    medians = in_turns("Faster R-CNN", entries, args.repeats)
    ratio = medians["abreast"] / max(speed for name, speed in medians.items() if name.startswith("stock"))
    efficiency = medians["abreast, two replicas"] / (2 * medians["abreast, one replica"])
    print(f"  {ratio:.2f} times the best stock figure; the target is {TARGET}")
    print(f"  Two replicas reach {efficiency:.0%} of twice one; the target is {LEAST_EFFICIENCY:.0%}")
    return 0 if ratio >= TARGET and efficiency >= LEAST_EFFICIENCY else 1


if __name__ == "__main__":
    raise SystemExit(main())
