"""The default model at each size of data, and the stage that fine-tunes after a head has been trained."""

import dataclasses
import itertools
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import abreast, answer, checkpoint_steps, events, model_bytes, notes, train, weights
from recipes import GB, RESNET, machine, recipe, resolved_job

from abreast.config.errors import InputError
from abreast.config.overrides import override, overrides_of
from abreast.config.plan import PlanOverrides
from abreast.config.train_config import TrainConfig
from abreast.data.survey import DataFacts
from abreast.launcher.setting_notes import setting_notes
from abreast.launcher.stages import _lack_of_memory
from abreast.launcher.stored_run import extension
from abreast.launcher.time_limit import long_run_text
from abreast.launcher.training import resume
from abreast.optim.schedule import learning_rate
from abreast.planner.time_estimates import Estimates
from abreast.runs.events import Scored
from abreast.runs.folder import open_run
from abreast.runs.recipe_file import read_overrides
from abreast.tasks.defaults import with_defaults, with_head_first, with_implied_fine_tuning
from abreast.tasks.fine_tuning import has_stalled, is_worth_trying, passes_trial
from abreast.tasks.table import TASKS, make_recipe

DINO = "vit_small_patch14_dinov2"
MODEL = dataclasses.replace(RESNET, defaults={"image_size": (224, 224)})
SIZES = [20, 776, 4_999, 5_000, 9_999, 10_000, 19_999, 20_000, 199_999, 200_000, 1_000_000]


def default_recipe(data, task="classify", **given):
    given |= {"data": "data", "task": task, "holdout": 0.2, "slice_size": 1}
    settings = with_head_first(TASKS[task].with_model(with_implied_fine_tuning(given), data))
    return make_recipe(with_defaults(settings, data, MODEL))


@pytest.mark.parametrize("task", ["classify", "tag", "regress"])
@pytest.mark.parametrize("side", [32, 300])
def test_more_images_get_the_same_model_and_no_less_training(task, side):
    recipes = [default_recipe(DataFacts(images, 100, side), task) for images in SIZES]
    assert {(each.model.name, each.model.freeze, each.fine_tuning.is_on) for each in recipes} == {
        (DINO, "backbone", True)
    }
    assert len({each.image.size for each in recipes}) == 1
    for fewer, more in itertools.pairwise(recipes):
        assert (more.steps + 1) * more.batch_size >= fewer.steps * fewer.batch_size
        assert (more.fine_tuning.steps + 1) * more.batch_size >= fewer.fine_tuning.steps * fewer.batch_size
    largest = recipes[-1]
    assert largest.steps * largest.batch_size == pytest.approx(SIZES[-1], rel=0.03)  # each feature about once
    assert (largest.fine_tuning.trial_steps, largest.fine_tuning.steps, largest.batch_size) == (
        100,
        1000,
        256,
    )


def test_the_default_model_has_no_label_smoothing_unless_it_is_given():
    flags = {}, {"label_smoothing": 0.2}, {"model": "net"}
    found = [default_recipe(DataFacts(100, 100, 300), **given).loss.label_smoothing for given in flags]
    assert found == [0, 0.2, 0.1]


def test_only_fine_tuning_augments_by_default_and_only_as_the_task_allows():
    data = DataFacts(776, 224, 300)
    photos = default_recipe(data)
    assert (photos.varies, photos.fine_tuning_stage().augment.mode) == (False, "crop")
    assert photos.fine_tuning_stage().augment.flip
    assert not default_recipe(data, preset="none").fine_tuning_stage().varies
    assert not default_recipe(data, "regress").fine_tuning_stage().varies
    replayed = override(overrides_of(photos), {"preset": "none"})
    assert not make_recipe(with_defaults(replayed, data, MODEL)).fine_tuning_stage().varies


@pytest.mark.parametrize(
    ("task", "val_images", "given", "model", "fine_tunes", "note"),
    [
        ("classify", 100, {"channels": 1}, DINO, True, ""),
        ("classify", 100, {"channels": 5}, "resnet18", False, ""),
        ("classify", 100, {"epochs": 2}, DINO, True, ""),
        ("classify", 100, {"steps": 50}, DINO, False, "--steps fixes the length"),
        ("classify", 100, {"steps": 50, "fine_tune_steps": 5}, DINO, True, ""),
        ("classify", 100, {"fine_tune_steps": 0}, DINO, False, ""),
        ("classify", 100, {"fine_tune": False, "fine_tune_lr": 1.0}, DINO, False, "--fine-tune is off"),
        ("classify", 0, {}, DINO, False, "no validation images"),
        ("classify", 100, {"model": "net"}, "net", False, ""),
        ("classify", 100, {"model": "net", "fine_tune": True}, "net", True, ""),
        ("regress", 100, {"steps": 50}, "resnet18", False, ""),
        ("regress", 0, {}, "resnet18", False, ""),
    ],
)
def test_flags_and_data_decide_the_stages(task, val_images, given, model, fine_tunes, note):
    data = DataFacts(8000, val_images, 300)
    found = default_recipe(data, task, **given)
    assert (found.model.name, found.fine_tuning.is_on) == (model, fine_tunes)
    assert bool(found.fine_tuning.steps) == fine_tunes
    said = " ".join(each.text for each in setting_notes(TrainConfig(given), found, data, MODEL))
    assert note in said if note else not said


def test_the_pose_example_gets_the_learning_rate_that_it_was_measured_with():
    renderer = SimpleNamespace(ended=False)
    pose = default_recipe(DataFacts(256, 256, 240, renderer), "regress", image_size=(96, 128), steps=480)
    assert (pose.model.name, pose.batch_size, pose.schedule.lr) == ("resnet18", 32, 0.001)


def test_a_recipe_of_release_1_gets_neither_fine_tuning_nor_adjusted_logits():
    for path in (files := list(Path(__file__).parent.glob("release1/**/recipe.toml"))):
        settings = with_implied_fine_tuning(read_overrides(path))
        assert not TASKS["classify"].with_model(settings, DataFacts(100, 100, 300)).get("fine_tune")
        assert settings["adjust_logits"] is False
    assert files


@pytest.mark.parametrize("given", [{"freeze": "conv1"}, {"task": "detect"}, {"scheduler": "own.py:steps"}])
def test_fine_tuning_is_refused_where_it_cannot_work(given):
    with pytest.raises(InputError, match="--fine-tune"):
        recipe(**{"fine_tune": True, "freeze": "backbone"} | given)


@pytest.mark.parametrize("images", SIZES)
def test_fine_tuning_begins_at_a_rate_that_leaves_the_head_intact(images):
    """On plain plates, a first step of 1e-5 raised DINOv2's loss from 0.8 to 5, and one of 5e-7 did not."""
    data = DataFacts(images, 100, 300)
    given = TASKS["classify"].with_model({"data": "data", "holdout": 0.2, "slice_size": 1}, data)
    transformer = dataclasses.replace(MODEL, trains_batch_norm=False)
    stage = make_recipe(with_defaults(given, data, transformer)).fine_tuning_stage()
    assert learning_rate(stage, stage.first_step) <= 5e-7


def test_each_stage_has_a_whole_schedule():
    whole = recipe(freeze="backbone", steps=50, fine_tune=True, fine_tune_steps=40, fine_tune_lr=0.5)
    alone = recipe(steps=40, lr=0.5, warmup_steps=20)
    stage = whole.stage_at(51)
    assert whole.stage_at(50) is whole
    assert [learning_rate(stage, 50 + n) for n in range(40)] == [learning_rate(alone, n) for n in range(40)]


@pytest.mark.parametrize(
    ("given", "images", "value", "tries"),
    [
        ({}, 224, 0.95, False),
        ({}, 2000, 0.95, True),
        ({}, 40, 0.7, True),
        ({}, 35, 30 / 35, False),
        ({}, 8, 0.5, True),
        ({"fine_tune_trial": 0}, 224, 1.0, True),
        ({"metric": "val_loss"}, 224, 0.95, True),
        ({"task": "regress"}, 224, 0.95, True),
        ({"task": "regress"}, 224, 0.05, False),
    ],
)
def test_fine_tuning_is_tried_unless_no_gain_could_be_seen(given, images, value, tries):
    staged = recipe(**{"freeze": "backbone", "fine_tune": True, "fine_tune_trial": 30} | given)
    assert is_worth_trying(staged, Scored(1, images, {staged.validation.metric: value})) == tries


def test_a_trial_must_remove_some_of_the_error_unless_the_head_is_poor():
    assert [passes_trial(recipe(), 0.8, best) for best in (0.8, 0.805, 0.82)] == [False, False, True]
    assert passes_trial(recipe(), 0.5, 0.5)
    assert [passes_trial(recipe(task="regress"), 0.2, best) for best in (0.195, 0.18)] == [False, True]


def test_fine_tuning_stops_when_a_third_of_it_has_brought_no_new_best():
    def stalls(best_step, step, trial=50):
        whole = recipe(
            freeze="backbone", steps=100, fine_tune=True, fine_tune_steps=600, fine_tune_trial=trial
        )
        return has_stalled(whole.fine_tuning_stage(), best_step, step)

    assert [stalls(100, 349), stalls(100, 350), stalls(300, 499), stalls(300, 500)] == [False, True] * 2
    assert not stalls(100, 699, trial=0)


def test_a_change_of_length_moves_the_patience_of_fine_tuning_only_from_then_on():
    whole = recipe(freeze="backbone", steps=100, fine_tune=True, fine_tune_steps=600, fine_tune_trial=50)
    ended = whole.fine_tuning_stage().with_length(400, 401)  # as `resume --no-fine-tune` stores it
    assert [has_stalled(ended, 100, step) for step in (349, 350)] == [False, True]
    longer = whole.fine_tuning_stage().with_length(100, 3100)  # as --time corrects its estimate
    assert [has_stalled(longer, 200, step) for step in (1199, 1201)] == [False, True]


def test_a_long_default_run_names_the_quicker_ways():
    def text(data, peak, **given):
        job = dataclasses.replace(
            resolved_job(machine(2)),
            recipe=default_recipe(data, **given),
            dataset=SimpleNamespace(test=SimpleNamespace(array=())),
            data_facts=data,
            model_facts=dataclasses.replace(
                MODEL, flops=3 * 10**9, unfrozen=dataclasses.replace(MODEL, flops=9 * 10**9)
            ),
        )
        return long_run_text(Estimates(job, peak))

    cifar, photos = DataFacts(50_000, 10_000, 32), DataFacts(50_000, 10_000, 300)
    for part in ("up to 1 h", "or 23 min", "--time", "--no-fine-tune", "--model sprintnet --image-size 32"):
        assert part in text(cifar, 150e9)
    assert "sprintnet" not in text(photos, 150e9)
    assert "ine-tun" not in (head := text(cifar, 150e9, fine_tune=False))
    assert "--time" in head
    assert not text(cifar, 40e12)


def test_fine_tuning_that_was_not_asked_for_gives_way_to_a_memory_limit():
    def reason(limit, **given):
        config = TrainConfig(given, PlanOverrides(memory_limit=limit, replicas=1))
        return _lack_of_memory(SimpleNamespace(job=resolved_job(machine()), config=config, agreed=None))

    assert "fine-tuning cannot run here" in reason(GB // 10)
    assert not reason(10 * GB)
    assert not reason(GB // 10, fine_tune_steps=5)


HEAD = "--model nets:normed --image-size 8 --batch-size 8 --slice-size 4 --steps 6 --metric val_loss --exact"
PAYS = f"{HEAD} --fine-tune-steps 12 --fine-tune-trial 4 --fine-tune-lr 0.03 --save-every 3 --keep 9"


@pytest.fixture(scope="module")
def fine_tuned(colours, tmp_path_factory):
    return train(colours, tmp_path_factory.mktemp("fine_tuned") / "run", f"{PAYS} --replicas 1")


@pytest.mark.slow
def test_fine_tuning_that_pays_runs_to_its_end_and_replays_on_other_replicas(colours, fine_tuned):
    run = fine_tuned["run"]
    losses = {event["step"]: event["metrics"]["val_loss"] for event in events(run, "scored")}
    assert fine_tuned["steps"] == 18
    assert fine_tuned["metrics"]["val_loss"] == min(losses.values()) < 0.9 * losses[6]
    assert answer("eval", run)["metrics"]["val_loss"] == pytest.approx(min(losses.values()), rel=1e-5)
    assert sum(fine_tuned["ledger"].values()) == pytest.approx(fine_tuned["seconds"], rel=0.2)
    assert "Fine-tuning has ended. The head alone had val_loss" in notes(run)
    assert (len(events(run, "finished")), open_run(Path(run)).recipe.steps) == (1, 6)
    assert "about the fine-tuning" in abreast("why", run).stderr

    train(colours, "again", f"--recipe {run}/recipe.toml --exact --replicas 2")
    assert model_bytes("again") == model_bytes(run)


@pytest.mark.slow
def test_more_epochs_count_from_the_start_of_fine_tuning(fine_tuned):
    run = open_run(Path(fine_tuned["run"]))
    assert extension(run, {"epochs": 8})["fine_tune_steps"] == run.header.train_images  # in batches of 8


def copy_as_stopped(fine_tuned, step):
    shutil.copytree(fine_tuned["run"], "run")
    Path("run/model.safetensors").unlink()
    for path in Path("run/checkpoints").iterdir():
        if int(path.name.split("-")[1]) > step:
            path.unlink()
    assert checkpoint_steps("run")[-1] == step


@pytest.mark.slow
@pytest.mark.parametrize("step", [3, 6, 9])
def test_a_run_resumes_in_either_stage_and_between_them(fine_tuned, step):
    copy_as_stopped(fine_tuned, step)
    assert answer("resume", "run", "--devices", "cpu")["metrics"] == fine_tuned["metrics"]
    assert model_bytes("run") == model_bytes(fine_tuned["run"])


@pytest.mark.slow
@pytest.mark.parametrize(("step", "last_step"), [(3, 6), (12, 13)])
def test_resume_can_skip_or_end_fine_tuning_and_the_recipe_says_so(colours, fine_tuned, step, last_step):
    copy_as_stopped(fine_tuned, step)
    assert answer("resume", "run", "--no-fine-tune", "--devices", "cpu")["steps"] == last_step
    assert open_run(Path("run")).is_finished
    assert train(colours, "again", "--recipe run/recipe.toml --exact --replicas 1")["steps"] == last_step
    assert model_bytes("again") == model_bytes("run")


@pytest.mark.slow
def test_no_fine_tune_leaves_a_finished_run_alone_and_takes_no_length(fine_tuned):
    run = open_run(Path(fine_tuned["run"]))
    assert extension(run, {"fine_tune": False}) == {}
    with pytest.raises(InputError, match="either a new length or --no-fine-tune"):
        extension(run, {"fine_tune": False, "steps": 30})


@pytest.mark.slow
def test_a_resume_with_no_time_for_fine_tuning_leaves_it_for_later(fine_tuned, monkeypatch):
    copy_as_stopped(fine_tuned, 3)
    with monkeypatch.context() as patch:
        patch.setattr("abreast.launcher.stages._lack_of_time", lambda _: "time is up.")
        assert resume(TrainConfig.of({"devices": "cpu"}), Path("run"), lambda _: None).steps == 6
    run = open_run(Path("run"))
    assert (run.has_model, run.is_finished) == (True, False)
    assert answer("resume", "run", "--devices", "cpu")["steps"] == 18
    assert model_bytes("run") == model_bytes(fine_tuned["run"])


@pytest.mark.slow
def test_fine_tuning_that_does_harm_stops_and_leaves_the_head_until_it_is_asked_to_go_on(colours):
    head = train(colours, "head", f"{HEAD} --freeze backbone --replicas 1")
    stopped = train(colours, "run", f"{PAYS} --fine-tune-lr 30 --replicas 1")
    assert stopped["steps"] == 10
    assert stopped["metrics"] == pytest.approx(head["metrics"], rel=1e-5)
    torch.testing.assert_close(weights("run"), weights("head"), atol=0, rtol=0)
    assert "too little gain after 4 steps" in notes("run")

    assert answer("resume", "run", "--steps", 18, "--devices", "cpu")["steps"] == 18
    stored = open_run(Path("run")).recipe
    assert (stored.steps, stored.fine_tuning.steps, stored.fine_tuning.trial_steps) == (6, 12, 0)


@pytest.mark.slow
def test_a_head_without_errors_is_not_fine_tuned(colours):
    flags = "--model nets:plain --image-size 8 --steps 40 --lr 0.1 --fine-tune --replicas 1"
    assert train(colours, "run", flags)["steps"] == 40
    assert "The head alone has top1 100.0% on 21 validation images. With so few errors" in notes("run")
