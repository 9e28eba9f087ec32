"""Faster R-CNN on the raccoons: against a stock torchvision loop, and two replicas against one."""

import argparse
import statistics
from concurrent.futures import ThreadPoolExecutor

import torch
from samples import sample_folder
from training import contenders, images_per_second, in_turns

TARGET, LEAST_EFFICIENCY = 1.5, 0.85


def against_stock(entries, repeats):
    medians = in_turns("Faster R-CNN", entries, repeats)
    ratio = medians.pop("abreast") / max(medians.values())
    print(f"  {ratio:.2f} times the best stock figure; the target is {TARGET}")
    return ratio >= TARGET


def scaling(entries, repeats):
    """Two runs that have nothing to do with each other show what the machine allows."""

    def speed(replicas):
        arguments, environment = entries["abreast"]
        plan = [f"--replicas={replicas}", "--threads=1", "--loader-threads=0", "--no-tune"]
        return images_per_second([*arguments, *plan], environment)

    rounds = []
    for _ in range(repeats):
        one, two = speed(1), speed(2)
        with ThreadPoolExecutor(2) as pool:
            apart = sum(pool.map(speed, (1, 1)))
        print(f"  one replica {one:.2f} images/s, two {two:.2f}, two separate runs {apart:.2f}", flush=True)
        rounds.append((two / (2 * one), two / apart))
    efficiency, of_ceiling = map(statistics.median, zip(*rounds, strict=True))
    print(f"  Two replicas reach {efficiency:.0%} of twice one, and {of_ceiling:.0%} of two separate runs")
    return efficiency >= LEAST_EFFICIENCY


def main():
    parts = {"stock": against_stock, "scaling": scaling}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--repeats", type=int, default=3)
    # On a CPU, once through the 20 batches after warming up, so that all meet the same mix of shapes.
    parser.add_argument("--steps", type=int, default=300 if torch.cuda.is_available() else 23)
    args = parser.parse_args()
    work = [str(sample_folder("raccoon")), "--model=fasterrcnn", "--image-size=320", "--batch-size=8"]
    entries = contenders([*work, f"--steps={args.steps}"], "stock_detection.py")
    met = [parts[name](entries, args.repeats) for name in args.parts]
    return 0 if all(met) else 1


if __name__ == "__main__":
    raise SystemExit(main())
