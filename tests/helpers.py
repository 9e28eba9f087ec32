"""Running the real command, and making small data for it."""

import json
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import safetensors.torch
from PIL import Image

NETS = Path(__file__).with_name("nets.py")
COMMAND = [sys.executable, "-m", "abreast"]
COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}


def abreast(*arguments, env=None, status=0, **options):
    result = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        env=os.environ | {name: str(value) for name, value in (env or {}).items()},
        capture_output=True,
        text=True,
        timeout=600,
        **options,
    )
    assert result.returncode == status, result.stderr
    return result


def answer(*arguments, **options):
    return json.loads(abreast(*arguments, "--json", **options).stdout)


def refusal(*arguments, status=2, **options):
    """The one message with which the command gives up."""
    result = abreast(*arguments, status=status, **options)
    assert "Traceback" not in result.stderr
    assert not result.stdout
    assert result.stderr.count("abreast: ") == 1
    return result.stderr.splitlines()[-1]


def train_arguments(data, run, flags):
    """On the CPU unless `flags` says otherwise. In them, `nets:name` is a model in nets.py."""
    flags = [word.replace("nets:", f"{NETS}:") for word in shlex.split(flags)]
    return ["train", str(data), "--run", str(run), "--devices", "cpu", *flags]


def train(data, run, flags, **options):
    return answer(*train_arguments(data, run, flags), **options)


def weights(run):
    return safetensors.torch.load_file(Path(run, "model.safetensors"))


def events(run, kind):
    lines = Path(run, "events.jsonl").read_text().splitlines()
    return [event for event in map(json.loads, lines) if event["event"] == kind]


def spied(folder):
    """What `nets.spy` has recorded in all replicas."""
    return [json.loads(line) for file in Path(folder).iterdir() for line in file.read_text().splitlines()]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)


def save_image(path, pixels, **options):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(pixels, np.uint8)).save(path, **options)
    return path


def colour_folder(folder, each, seed=0, colours=COLOURS, side=40):
    rng = np.random.default_rng(seed)
    for name, colour in colours.items():
        for number in range(each):
            save_image(Path(folder, name, f"{number}.png"), rng.integers(-40, 40, (side, side, 3)) + colour)
    return Path(folder)


def numbered_folder(folder, numbers):
    """Each image is flat grey at its own number, by which `nets.spy` knows it."""
    for number in numbers:
        save_image(Path(folder, "ab"[number % 2], f"{number}.png"), np.full((8, 8, 3), number))
    return Path(folder)


SPY = "--model nets:spy --image-size 8 --mean 0 --std 1 --augment none"
