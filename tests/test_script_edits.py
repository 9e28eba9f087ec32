"""What the profiler makes of real scripts' batches, loaders and trainers, and the edits that it advises."""

import dataclasses
import inspect
import json
import os
import pkgutil
import re
import runpy
import sys
import textwrap
import types
import typing
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import abreast, answer
from test_script_findings import CREATED, ON_CPU, OTHER, STEPS, findings, process, script_profile
from torch.utils.data import DataLoader

from abreast.report.text import speed_text
from abreast.runs.process_profile import CallProfile, EditPoints, HostProfile, SourceLine
from abreast.why.profiler.options import ProfilerOptions
from abreast.why.profiler.probe.batches import find_images, trained_images
from abreast.why.profiler.probe.edit_points import find_edit_points
from abreast.why.profiler.probe.loaders import LoaderTracker
from abreast.why.profiler.probe.sites import SiteFinder
from abreast.why.script.diagnosis import diagnose_script
from abreast.why.script.edits import Change, Editor

IMAGES = torch.zeros(8, 3, 4, 4)
SIZES = [torch.zeros(3, side, 4) for side in range(2, 10)]
BOXES, MASKS = torch.zeros(40, 4), torch.zeros(40, 1, 16, 16)


@pytest.mark.parametrize(
    "arguments",
    [
        (IMAGES, torch.zeros(8)),
        ({"boxes": BOXES, "name": "x", "pixels": IMAGES},),
        ({"masks": MASKS, "pixels": IMAGES.byte()},),
        (SIZES, [{"boxes": BOXES, "masks": MASKS[:, 0]}] * 8),
        ([{"boxes": BOXES, "image": image} for image in SIZES],),
        ((tuple(SIZES), ({"boxes": BOXES},) * 8), 0),
        (types.SimpleNamespace(sizes=BOXES, tensors=IMAGES),),
        ([IMAGES, IMAGES],),
        ((torch.zeros(8, 5, 5), torch.zeros(8, 5, 5)), 0),
        (torch.zeros(100), torch.zeros(8, 5)),
    ],
)
def test_images_are_found_among_boxes_and_masks(arguments):
    assert find_images(arguments).number == 8


@pytest.mark.parametrize(
    ("batches", "calls", "expected"),
    [
        ([8], [8], 8),
        ([40], [8], 8),  # the model gets what the loop has made of the batch
        ([8, 8], [8, 8], 16),  # accumulation
        ([8], [2, 2, 2, 2], 8),  # micro-batches
        ([8], [8, 8, 8], 8),  # a GAN's discriminator
        ([], [8, 8], 16),
        ([8], [], 8),
    ],
)
def test_each_image_of_a_step_is_counted_once(batches, calls, expected):
    step = Counter({("images_fetched", None): sum(batches), ("batches", CREATED): len(batches)})
    for callee in ("head", False), ("backbone", True):
        step["images_forwarded", callee] = sum(calls) * (1 if callee[1] else 50)
        step["forward_calls", callee] = len(calls)
    totals = {key: 10 * amount for key, amount in step.items() if amount}
    assert trained_images(totals, dict.fromkeys(totals, 10), 10) == 10 * expected


def test_loaders_from_one_line_are_told_apart_unless_one_replaces_the_other():
    tracker = LoaderTracker(ProfilerOptions(steps=9, stop=False, cwd="", start_time=0.0), SiteFinder(""))

    def create():
        tracker.record_creation(loader := DataLoader([0]), loader.dataset)
        return loader

    keys = [[tracker.begin_epoch(each) for each in [create() for _ in ("train", "val")]] for _ in range(2)]
    assert keys[0] == keys[1]
    assert keys[0][0] != keys[0][1]


def editor_of(source, library="", arguments="", on_gpus=False):
    """Runs train.py, in which `fit` stands for `library`, and the other names do nothing."""
    Path("train.py").write_text(textwrap.dedent(source).lstrip())
    found = []
    sites = SiteFinder(str(Path.cwd()))
    namespace = {"__name__": f"{library}.trainer", "step": lambda: found.append(find_edit_points(sites))}
    exec(compile("def fit(*_, **__): step()", "/lib/site-packages/trainer.py", "exec"), namespace)
    names = "DataLoader Trainer TrainingArguments HfArgumentParser LightningCLI Accelerator create_loader"
    stubs = dict.fromkeys(names.split(), lambda *_, **__: None)
    stubs |= {"fit": namespace["fit"], "train": namespace["fit"], "args": types.SimpleNamespace(jobs=0)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["train.py", *arguments.split()])
        patch.setattr("abreast.why.profiler.probe.edit_points.is_user_code", lambda file: "train.py" in file)
        runpy.run_path(str(Path("train.py").absolute()), stubs | {"parser": PARSER})
    return Editor(found[0], on_gpus)


PARSER = types.SimpleNamespace(add_argument=lambda *_, **__: None)
WORKERS = {"num_workers": 4, "persistent_workers": True}
FLAG = "parser.add_argument('-j', '--jobs', type=int)"


def line(number):
    return SourceLine("train.py", number)


@pytest.mark.parametrize(
    ("library", "source", "changes", "text", "edited"),
    [
        ("", "DataLoader(0)", WORKERS, "At train.py:1, pass num_workers=4, persistent_workers=True.", 1),
        (
            "",
            f"DataLoader(0, num_workers=args.jobs); {FLAG}",
            WORKERS,
            "Run the script with `--jobs 4`. At train.py:1, pass persistent_workers=True.",
            1,
        ),
        (
            "",
            "DataLoader(0, num_workers=0); parser.add_argument('--workers')",  # the flag does not reach it
            {"num_workers": 4},
            "At train.py:1, pass num_workers=4.",
            1,
        ),
        (
            "",
            "DataLoader(0, **{}); parser.add_argument('--num-workers')",
            {"num_workers": 4},
            "Run the script with `--num-workers 4`.",
            1,
        ),
        ("", "create_loader(0, workers=1)", {"num_workers": 4}, "At train.py:1, pass workers=4.", 1),
        (
            "",
            "parser.add_argument('--channels-last', action='store_true')",
            {"channels_last": True},
            "Run the script with `--channels-last`.",
            1,
        ),
        (
            "",
            "parser.add_argument('--save-freq', type=int)",
            {"save_less": True},
            "Raise `--save-freq`, so that it saves every few minutes.",
            1,
        ),
        ("lightning.pytorch", "DataLoader(0)\nTrainer()", {"num_workers": 4}, "At train.py:1, pass num_", 1),
        (
            "lightning.pytorch",
            "pass\nTrainer()",
            {"bf16": True},
            'At train.py:2, pass precision="bf16-mixed" to Trainer().',
            2,
        ),
        ("lightning.pytorch", "LightningCLI()", {"gpus": 2}, "Run the script with `--trainer.devices 2`.", 1),
        ("accelerate", "pass\nAccelerator()", {"fp16": True}, 'pass mixed_precision="fp16" to Accel', 2),
    ],
)
def test_an_edit_is_the_scripts_flag_or_else_an_argument(library, source, changes, text, edited):
    edit = editor_of(f"{source}\nfit()", library).edit(changes, line(1))
    assert text in edit.text
    assert edit.site == line(edited)


@pytest.mark.parametrize(
    ("library", "source", "text"),
    [
        (
            "transformers",
            "Trainer(args=TrainingArguments())\nfit()",
            "At train.py:1, pass dataloader_num_workers=4, dataloader_persistent_workers=True to "
            "TrainingArguments().",
        ),
        (
            "transformers",
            f"TrainingArguments(dataloader_num_workers=args.jobs); {FLAG}\nfit()",
            "Run the script with `--jobs 4`. At train.py:1, pass dataloader_persistent_workers=True to "
            "TrainingArguments().",
        ),
        (
            "transformers",
            "HfArgumentParser()\nfit()",
            "Run the script with `--dataloader_num_workers 4 --dataloader_persistent_workers True`.",
        ),
        ("ultralytics", "pass\ntrain(workers=0)", "At train.py:2, pass workers=4 to train()."),
    ],
)
def test_a_loader_that_a_trainer_creates_is_changed_through_the_trainer(library, source, text):
    assert editor_of(source, library, on_gpus=True).edit(WORKERS, line(2)).text == text


@pytest.mark.parametrize(
    ("library", "on_gpus", "change", "text"),
    [
        ("ultralytics", True, "bf16", "At train.py:1, pass amp=True to train()."),
        ("ultralytics", False, "bf16", "Ultralytics has no setting for this."),
        # It builds the model anew, and undoes `requires_grad_(False)`.
        ("ultralytics", True, "cuda_graphs", 'At train.py:1, pass compile="reduce-overhead" to train().'),
        ("ultralytics", True, "freeze_backbone", "In train() at train.py:1, set freeze= to"),
        ("transformers", True, "channels_last", "If it is not a PreTrainedModel"),
        ("lightning.pytorch", True, "cuda_graphs", "on the module that training_step calls"),
    ],
)
def test_an_edit_that_a_trainer_would_undo_or_refuse_is_not_advised(library, on_gpus, change, text):
    assert text in editor_of("train(); fit()", library, on_gpus=on_gpus).edit({change: True}).text


def advised_arguments(library, change, on_gpus):
    text = Editor(EditPoints(library, line(1)), on_gpus).edit({change: 2}).text
    call = re.fullmatch(r"Pass (.*) to \w+\(\)\.", text)
    return eval(f"dict({call[1]})", {"DataLoaderConfiguration": dict}) if call else {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "constructor"),
    [
        ("transformers", "transformers:TrainingArguments"),
        ("lightning", "lightning:Trainer"),
        ("fabric", "lightning:Fabric"),
        ("accelerate", "accelerate:Accelerator"),
    ],
)
def test_a_trainer_has_every_argument_that_is_advised(library, constructor):
    advised = {
        keyword
        for change in typing.get_args(Change)
        for on_gpus in (False, True)
        for keyword in advised_arguments(library, change, on_gpus)
    }
    assert advised
    assert advised <= inspect.signature(pkgutil.resolve_name(constructor)).parameters.keys()


@pytest.mark.slow
def test_transformers_accepts_the_advised_precision():
    from transformers import TrainingArguments

    with mock.patch.dict(os.environ):
        assert TrainingArguments("out", **advised_arguments("transformers", "bf16", False)).bf16
    assert advised_arguments("transformers", "fp16", True) == {"fp16": True, "bf16": False}


def test_a_switch_that_is_on_already_is_not_advised():
    source = "parser.add_argument('--amp', action='store_true')\nfit()"
    assert editor_of(source, on_gpus=True).edit({"bf16": True}).text == "Run the script with `--amp`."
    given = editor_of(source, arguments="--amp", on_gpus=True)
    assert "torch.autocast" in given.edit({"bf16": True}).text
    assert given.edit({"fp32": True}).text == "Run the script without `--amp`."


@pytest.mark.parametrize("entry", [line(9), None])
@pytest.mark.parametrize(
    "library", ["", "transformers", "lightning", "ultralytics", "accelerate", "fabric", "unheard_of"]
)
def test_no_edit_is_at_a_line_of_a_library(library, entry):
    inside = SourceLine("/venv/lib/site-packages/trainer/loop.py", 7)
    for change in typing.get_args(Change):
        edit = Editor(EditPoints(library, entry)).edit({change: 2}, inside)
        assert edit.site in (None, entry)
        assert not re.search(r"loop\.py|None|[{}]", edit.text), edit.text


def test_every_finding_about_a_trainer_is_worded_for_it():
    saves = (CallProfile("save", "torch.save", OTHER, STEPS, STEPS, 5.0),)
    faulty = process(
        {"input": 0.1, "eval": 0.1, "checkpoint": 0.1, "other": 0.1},
        model={"precision": "float32", "site": OTHER},
        loader={"site": OTHER, "workers": 0},
        calls=saves,
        visible_gpus=2,
        hot_lines={"other": OTHER},
        edit_points=EditPoints("transformers", OTHER),
    )
    remedies = " ".join(finding.remedy for finding in findings(faulty))
    for fragment in (
        "dataloader_num_workers=",
        "bf16=True",
        "save_steps",
        "eval_steps",
        "torchrun",
        "callbacks",
    ):
        assert fragment in remedies
    assert str(OTHER) not in remedies


def loader_gain(step, cpu=0.0, threads=1, worker_cpu=None, **loader):
    """Returns the finding for a script on 8 cores. `step` and both CPU times are in seconds per step."""
    busy = STEPS * (cpu + threads * step["slices"])
    host = HostProfile(threads, cpu=busy, worker_cpu=worker_cpu and STEPS * worker_cpu)
    loader = {"workers": 0, "seconds": STEPS * step["input"], "cpu": STEPS * cpu} | loader
    found = findings(process(step | {"other": 0}, loader=loader, **ON_CPU | {"host": host}))
    return next(finding for finding in found if finding.phase == "input")


@pytest.mark.parametrize(
    ("step", "conditions", "gain"),
    [
        ({"input": 0.4, "slices": 0.1}, {}, 5.0),  # the model is the next bottleneck
        ({"input": 0.4, "slices": 0.01}, {}, 16.0),  # there are at most 16 workers
        ({"input": 0.4, "slices": 0.01}, {"epoch_batches": 4}, 0.41 * 4 / 0.44),  # each loads one batch
        ({"input": 0.4, "slices": 0.01}, {"cpu": 0.4}, 6.6),  # eight cores that slow each other down
        ({"input": 0.4, "slices": 0.1}, {"cpu": 0.4, "threads": 4}, 0.5 * 6.6 / 0.8),  # and run the model
        ({"input": 0.002, "slices": 0.001}, {"cpu": 0.002}, 3 / 2.2),  # handing a batch over takes time
        ({"input": 0.1, "slices": 0.1}, {"workers": 8, "worker_cpu": 0.01}, 2.0),  # they wait for I/O
    ],
)
def test_the_gain_from_more_workers_ends_at_the_next_bottleneck(step, conditions, gain):
    assert loader_gain(step, **conditions).gain == pytest.approx(gain, rel=0.04)


def test_a_model_on_every_cpu_is_told_to_leave_some_to_the_workers():
    def finding(loading):
        host = HostProfile(2, cpu=STEPS * (loading + 0.02))
        loader = {"workers": 0, "seconds": STEPS * loading, "cpu": STEPS * loading}
        profile = script_profile(
            process({"input": loading, "slices": 0.01}, loader=loader, **ON_CPU | {"host": host})
        )
        two_cpus = dataclasses.replace(profile.machine, cores=((0,), (1,)))
        return diagnose_script(dataclasses.replace(profile, machine=two_cpus)).findings[0]

    assert finding(0.1).settings == {"num_workers": 2, "persistent_workers": True, "threads": 1}
    assert "set_num_threads(1)" in finding(0.1).remedy
    assert 1.4 < finding(0.1).gain < 1.8
    assert "no free core" in finding(0.004).remedy  # one thread would lose more than the workers gain


def test_more_workers_are_not_advised_if_they_have_all_the_cores():
    finding = loader_gain({"input": 0.1, "slices": 0.1}, workers=8, worker_cpu=1.5)
    assert "no free core" in finding.remedy
    assert (finding.gain, finding.settings) == (None, {})


def test_a_faster_model_gains_no_more_than_the_loader_allows():
    def gain(worker_cpu):
        host = HostProfile(1, cpu=10.0, worker_cpu=worker_cpu)
        (finding,) = findings(process(loader={"workers": 1}, **ON_CPU | {"host": host}))
        return finding.gain

    assert 3 < gain(0.0) < 4
    assert gain(8.0) == pytest.approx(10.1 / 8)


LIBRARY = """
import time, torch
from torch import nn
from torch.utils.data import DataLoader

class Endless(DataLoader):
    def __iter__(self):
        self.batches = getattr(self, "batches", None) or self._get_iterator()
        return (next(self.batches) for _ in range(4))

class Detector(nn.Conv2d):
    def forward(self, batch):
        time.sleep(0.02)
        return super().forward(batch["pixels"]).mean()

def train(seconds, workers=0):
    def collate(samples):
        time.sleep(seconds)
        return {"boxes": torch.zeros(5 * len(samples), 4), "pixels": torch.rand(len(samples), 3, 4, 4)}
    torch.set_num_threads(1)
    model, loader = Detector(3, 1, 1), Endless(range(999), 8, collate_fn=collate, num_workers=workers)
    optimizer = torch.optim.SGD(model.parameters())
    while True:
        for batch in loader:
            model(batch).backward()
            optimizer.step()
"""


@pytest.mark.slow
def test_a_trainer_with_an_endless_loader_and_dict_batches_is_explained_and_compared():
    Path("ultralytics").mkdir()
    Path("ultralytics/__init__.py").touch()
    Path("ultralytics/engine.py").write_text(LIBRARY)
    Path("train.py").write_text("import sys\nfrom ultralytics.engine import train\ntrain(float(sys.argv[1]))")
    command, env = ["--json", "--steps", 12, "--", sys.executable, "train.py"], {"CUDA_VISIBLE_DEVICES": ""}
    why = json.loads(abreast("why", "--run", "old", *command, 0.04, env=env).stdout)
    finding = next(each for each in why["findings"] if each["phase"] == "input")
    assert (finding["site"], why["verdict"]) == (dataclasses.asdict(line(3)), "input")
    assert "Ultralytics ignores workers= without a CUDA GPU" in finding["remedy"]

    speed = speed_text(why["images_per_second"])
    shown = re.search(rf"{speed}, (\d+) ms per step of 8 images", abreast("why", "old").stdout)
    assert int(shown[1]) == pytest.approx(8000 / why["images_per_second"], abs=0.5)
    report = answer("report", "old")
    assert report["runs"][0]["images_per_second"] == why["images_per_second"]
    assert shown[0] in Path(report["report"]).read_text()

    result = abreast("why", "--against", "old", *command, 0.16, env=env, status=1)
    assert json.loads(result.stdout)["against"]["phase"] == "input"
    assert "`input` grew" in result.stderr
