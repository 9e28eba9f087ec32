"""Time to accuracy: whole commands from an empty cache, with the weights downloaded already."""

import argparse
import contextlib
import shutil
import tempfile
import time
from pathlib import Path

import commands
from harness import check_target, last_event, run_abreast, sample_folder
from timing import TrainingProcess

from abreast.config.sections import DataConfig
from abreast.data.dataset import for_training
from abreast.runs.folder import open_run
from abreast.tasks.table import all_label_types

HEAD = "--model=resnet50", "--freeze=backbone", "--batch-size=32"
MIN_TOP1 = 0.87
STEPS = 3000
MAX_EPOCHS = 12


def train_cold(folder, run, *arguments):
    """Trains from an empty cache. Returns the seconds of the whole command, and the top-1 accuracy."""
    shutil.rmtree(folder / "cache", ignore_errors=True)
    started = time.time()
    result = run_abreast("train", *arguments, "--run", run, folder=folder)
    seconds = time.time() - started
    top1 = result["metrics"]["top1"]
    print(
        f"  {run}: {top1:.1%} in {seconds:.0f} s, at {result['images_per_second']:,.1f} images/s", flush=True
    )
    return seconds, top1


def split_flowers(folder, images=None):
    """Copies abreast's split into folders that the stock script can read too. Returns the data flags.

    `images` limits how many of each class a split gets.
    """
    dataset = for_training(
        DataConfig(source=str(sample_folder("flower_photos"))), all_label_types(), None, lambda _: None
    )
    for part, rows in (("train", dataset.train), ("val", dataset.val)):
        for photo in map(Path, map(dataset.index.name, rows.array.tolist())):
            (destination := folder / part / photo.parent.name).mkdir(parents=True, exist_ok=True)
            if len(list(destination.iterdir())) != images:
                shutil.copy(photo, destination)
    return folder / "train", "--val", folder / "val"


def flowers(folder):
    """Trains a new head on ResNet-50. The stock script gets abreast's learning rate and precision."""
    work = *split_flowers(folder), *HEAD
    seconds, top1 = train_cold(folder, "default", *work)
    long_seconds, _ = train_cold(folder, "long", *work, f"--steps={STEPS}")
    run = open_run(folder / "default")
    same = f"--precision={run.plan().precision}", f"--lr={run.recipe.schedule.lr}", "--log-every=1"
    with contextlib.closing(TrainingProcess(*commands.script_command("stock.py", [*work, *same]))) as stock:
        stock_seconds = stock.seconds_until(
            lambda event: event["top1"] >= MIN_TOP1 or event in stock.events("validated")[MAX_EPOCHS - 1 :],
            "validated",
        )
        scores = [event["top1"] for event in stock.events("validated")]
        steps = stock.events("stepped")
    epoch = steps[3 : len(steps) // len(scores)]  # the first epoch after warm-up, so without validation
    stock_long_seconds = STEPS * (epoch[-1]["time"] - epoch[0]["time"]) / (len(epoch) - 1)
    print(f"  stock: {', '.join(f'{score:.1%}' for score in scores)} in {stock_seconds:.0f} s")
    print(f"  At its speed, {STEPS:,} steps would take it {stock_long_seconds:,.0f} s")
    yield check_target(f"Top-1 is {top1:.3f}", top1, at_least=MIN_TOP1)
    yield check_target(f"{stock_seconds / seconds:.1f} times as fast", stock_seconds / seconds, at_least=3)
    yield check_target(
        f"{STEPS:,} steps {stock_long_seconds / long_seconds:.0f} times as fast",
        stock_long_seconds / long_seconds,
        at_least=30,
    )


def cifar(folder):
    data = sample_folder("cifar10/train"), "--val", sample_folder("cifar10/test")
    _, top1 = train_cold(folder, "scratch", *data, "--model=sprintnet")
    epochs = last_event(folder / "scratch", "stepped")["images"] / 50_000
    yield check_target(f"Top-1 is {top1:.3f} after {epochs:.0f} epochs", top1, at_least=MIN_TOP1)


def progressive(folder):
    work = sample_folder("flower_photos"), "--model=resnet18"
    fixed, _ = train_cold(folder, "fixed", *work)
    growing, _ = train_cold(folder, "growing", *work, "--progressive")
    print(f"  --progressive saves {1 - growing / fixed:.0%} of the whole command")
    yield growing < fixed


def main():
    parts = {part.__name__: part for part in (flowers, cifar, progressive)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    passed = []
    for name in parser.parse_args().parts:
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            passed += parts[name](Path(folder))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    raise SystemExit(main())
