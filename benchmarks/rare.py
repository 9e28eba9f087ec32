"""CIFAR-10's cars and trucks, thinned to 98:2: the trucks that are found, with and without balancing."""

import argparse
import shutil
import tempfile
from pathlib import Path

from running import abreast
from samples import sample_folder

TRAINING, UNSEEN = {"automobile": 2450, "truck": 50}, 1000
LEAST_GAIN = 0.1  # in recall


def thin(folder):
    for name, count in TRAINING.items():
        photos = sorted((sample_folder("cifar10/train") / name).iterdir())
        for part, chosen in (("fit", photos[:count]), ("unseen", photos[-UNSEEN:])):
            (folder / part / name).mkdir(parents=True)
            for photo in chosen:
                shutil.copy(photo, folder / part / name)


def recall_of(folder, run, *flags):
    seconds = abreast("train", "fit", "--run", run, *flags, folder=folder)["seconds"]
    metrics = abreast("eval", run, "unseen", folder=folder)["metrics"]
    found, false = metrics["recall/truck"], 1 - metrics["recall/automobile"]
    print(
        f"{run}: finds {found:.1%} of trucks, takes {false:.1%} of cars for one; {seconds:.0f} s", flush=True
    )
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="a new folder for the data and the runs")
    keep = parser.parse_args().keep
    with tempfile.TemporaryDirectory() as name:
        thin(folder := (keep or Path(name)).absolute())
        gain = recall_of(folder, "default") - recall_of(folder, "plain", "--balance", "none")
    return 0 if gain >= LEAST_GAIN else 1


if __name__ == "__main__":
    raise SystemExit(main())
