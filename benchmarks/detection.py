"""Faster R-CNN on the raccoons: against a stock torchvision loop, and two replicas against one."""

import argparse
import statistics
import tempfile

import lineup
from racing import Race, meets, spread
from samples import sample_folder

TARGET, LEAST_SCALING = 1.5, 0.85


def against_stock(race, work, cache):
    race.enter("abreast", *lineup.abreast(work, cache, "--precision=fp32"))
    for name, entry in (stocks := lineup.set_ups("stock_detection.py", work)).items():
        race.enter(name, *entry)
    race.run()
    ratios = race.ratios("abreast", best := race.fastest(stocks))
    print(
        f"  Images/s: abreast {spread(race.speeds['abreast'])}, stock in {best} {spread(race.speeds[best])}"
    )
    return meets(f"{spread(ratios)} times stock", statistics.median(ratios), TARGET)


def scaling(race, work, cache):
    for count in (1, 2):
        plan = f"--replicas={count}", "--threads=1", "--loader-threads=0", "--no-tune"
        race.enter(count, *lineup.abreast(work, cache, *plan))
    race.run()
    shares = [gain / 2 for gain in race.ratios(2, 1)]
    return meets(
        f"Two replicas reach {spread(shares)} of twice one", statistics.median(shares), LEAST_SCALING
    )


def main():
    parts = {"stock": against_stock, "scaling": scaling}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--laps", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=10, help="of a lap; batches differ in shape")
    args, met = parser.parse_args(), []
    work = [
        sample_folder("raccoon"),
        "--model=fasterrcnn",
        "--image-size=320",
        "--batch-size=8",
        "--log-every=1",
    ]
    for name in args.parts:
        with tempfile.TemporaryDirectory() as cache, Race(args.laps, args.seconds, not lineup.GPUS) as race:
            met.append(parts[name](race, work, cache))
    return 0 if all(met) else 1


if __name__ == "__main__":
    raise SystemExit(main())
