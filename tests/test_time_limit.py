"""`--time`: its decisions on made-up timings, and real runs whose stored recipes must replay exactly."""

import dataclasses
import random
import shutil
from datetime import timedelta
from types import SimpleNamespace

import pytest
from helpers import answer, checkpoint_steps, events, model_bytes, notes, refusal, train, train_arguments
from recipes import RESNET, machine, recipe, resolved_job

from abreast.config.errors import InputError
from abreast.config.lengths import read_changes
from abreast.config.overrides import override, overrides_of
from abreast.config.time_limit import Deadline, read_seconds
from abreast.config.train_config import TrainConfig
from abreast.engine import pacing
from abreast.engine.evaluation import MAX_VALIDATIONS, ValidationSchedule
from abreast.engine.pacing import Costs, Interval, Pacer, step_seconds, steps_that_fit
from abreast.launcher.time_limit import check_for_time
from abreast.optim.schedule import learning_rate
from abreast.planner.time_estimates import Estimates, size_that_fits, smaller_sizes
from abreast.runs.folder import open_run
from abreast.tasks.table import make_recipe


def dataset(train=3200, val=200, test=0):
    sizes = {"train": train, "val": val, "test": test}
    return SimpleNamespace(**{name: SimpleNamespace(array=range(size)) for name, size in sizes.items()})


@pytest.mark.parametrize(
    ("given", "seconds"),
    [("90s", 90), ("10 min", 600), ("1.5h", 5400), ("1h30m", 5400), (2.5, 2.5), (timedelta(days=1), 86400)],
)
def test_times_as_people_write_them(given, seconds):
    assert read_seconds(given) == seconds


@pytest.mark.parametrize("given", ["", "0s", "-5m", "1h30", "10ms", "1:30", "nan", "9999d", "1 0", True])
def test_other_times_are_refused(given):
    with pytest.raises(ValueError, match="90s"):
        read_seconds(given)


@pytest.mark.parametrize("text", ["5", "0:10,x:3", "4:9,2:9", "7:7", "0:1:2"])
def test_length_changes_that_no_run_could_have_are_refused(text):
    with pytest.raises(ValueError, match="rising steps"):
        read_changes(text)


@pytest.mark.parametrize("schedule", ["cosine", "step", "linear", "exponential"])
def test_a_correction_spreads_the_rest_of_the_schedule_over_the_steps_left(schedule):
    planned = recipe(steps=100, schedule=schedule)
    longer = planned.with_length(40, 160)
    shorter = longer.with_length(100, 110)
    rates = [learning_rate(planned, step) for step in range(100)]
    assert [learning_rate(longer, step) for step in (*range(40), *range(40, 160, 2))] == rates
    assert [learning_rate(shorter, step) for step in range(100, 110)] == rates[70::3]
    assert shorter.length_changes == "0:100,40:160,100:110"


def test_a_run_that_goes_back_to_a_checkpoint_forgets_its_later_corrections():
    corrected = recipe(steps=100).with_length(40, 160).with_length(100, 110)
    assert corrected.with_length(60, 90).length_changes == "0:100,40:160,60:90"


def test_a_new_length_discards_the_corrections():
    corrected, plain = recipe(steps=100).with_length(40, 160), recipe(steps=300, warmup_steps=5)
    by_flag = make_recipe(override(overrides_of(corrected), {"steps": 300}))
    for extended in (by_flag, dataclasses.replace(corrected, steps=300)):
        assert learning_rate(extended, 200) == learning_rate(plain, 200)


def test_each_stage_keeps_its_own_corrections():
    whole = recipe(freeze="backbone", steps=50, fine_tune=True, fine_tune_steps=40).with_length(10, 30)
    stage = whole.fine_tuning_stage().with_length(35, 200)
    stored = whole.with_fine_tuning_of(stage)
    assert (stored.steps, stored.fine_tuning.steps, stage.first_step) == (30, 170, 30)
    assert stored.fine_tuning_stage() == stage
    assert stored.lengths == whole.lengths


def test_one_stall_does_not_count_but_a_lasting_slowdown_does():
    steady = [Interval(10, 1.0)] * 50
    assert step_seconds([*steady, Interval(10, 60.0)], 100) == pytest.approx(0.1)
    assert step_seconds([*steady, *[Interval(5, 1.0)] * 5], 16) == pytest.approx(0.2)


def test_validations_are_paid_for_as_often_as_they_come():
    costs = Costs(step=1, ending=10, validation=10, validation_interval=10)
    assert steps_that_fit(1010, costs) == 500
    assert steps_that_fit(1010, costs._replace(max_validations=9)) == 910
    assert steps_that_fit(5, costs) == 0


def simulate(monkeypatch, step_time, *, validation=3.0, seconds=600, deadline=None, **settings):
    """Runs a `Pacer` as the training loop does, on a made-up clock. Steps take `step_time(now)`."""
    clock = SimpleNamespace(now=10.0)
    monkeypatch.setattr(pacing, "time", SimpleNamespace(monotonic=lambda: clock.now))
    limit = SimpleNamespace(seconds=seconds, seconds_left=lambda: seconds - clock.now)
    deadline = Deadline(limit, **deadline or {})
    group = SimpleNamespace(
        all_gather=lambda row: [row],
        all_reduce_min=lambda row: row,
        heartbeat=SimpleNamespace(waiting_for_peers=pacing.contextlib.nullcontext),
    )
    current = recipe(**{"steps": 1000, "batch_size": 32} | settings)
    schedule = ValidationSchedule(current, dataset(), None)
    pacer = Pacer(
        deadline, group, dataset(), SimpleNamespace(estimate_seconds=lambda: validation), schedule, 0
    )
    pacer.start(current, 0)
    step, rates, sizes, validated = 0, [], [], []
    while step < current.steps:
        rates.append(learning_rate(current, step))
        sizes.append(current.size_at(step))
        clock.now += step_time(clock.now) * (sizes[-1][0] / current.image.size[0]) ** 2
        step += 1
        if (
            step < current.steps
            and pacer.is_due(step)
            and (steps := pacer.check(current, step)) != current.steps
        ):
            schedule.recipe = current = current.with_length(step, steps)
        if step < current.steps and schedule.is_due(step):
            validated.append(step)
            with pacer.timing_validation():
                clock.now += validation
    share = (clock.now + validation) / seconds
    return SimpleNamespace(recipe=current, rates=rates, sizes=sizes, validated=validated, share=share)


_noise = random.Random(0)
MACHINES = {
    "steady": lambda now: 0.1,
    "faster than estimated": lambda now: 0.03,
    "slower than estimated": lambda now: 5.0,
    "noisy": lambda now: _noise.uniform(0.02, 0.3),
    "slows down": lambda now: 0.1 if now < 300 else 0.4,
    "slows down near the end": lambda now: 0.1 if now < 560 else 0.3,
    "speeds up": lambda now: 0.4 if now < 300 else 0.1,
    "compiles first": lambda now: 100 if now < 11 else 0.1,
    "stalls": lambda now: 90 if 200 < now < 200.15 else 0.1,
}


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("name", MACHINES)
def test_the_run_ends_on_time_and_its_recipe_describes_it(monkeypatch, name, progressive):
    run = simulate(monkeypatch, MACHINES[name], progressive=progressive, image_size=(128, 128))
    assert 0.95 < run.share <= 1
    assert run.rates[-1] < 0.01 * max(run.rates)
    assert len(run.recipe.lengths) < 100
    assert len(run.validated) < MAX_VALIDATIONS

    replay = make_recipe(overrides_of(run.recipe))
    schedule, steps = ValidationSchedule(replay, dataset(), None), range(replay.steps)
    assert [learning_rate(replay, step) for step in steps] == run.rates
    assert [replay.size_at(step) for step in steps] == run.sizes
    assert [step for step in steps[1:] if schedule.is_due(step)] == run.validated


def test_a_sudden_cut_spends_the_margins_on_letting_the_learning_rate_fall():
    costs = Costs(step=1, ending=18)  # of which 3 s are margin
    assert [pacing.corrected_steps_left(17, left, 45, costs) for left in (19, 17, 10)] == [4, 2, 1]


def test_a_steady_machine_gets_nearly_the_plain_schedule(monkeypatch):
    run = simulate(monkeypatch, MACHINES["steady"])
    plain = recipe(steps=run.recipe.steps, batch_size=32)
    assert run.rates == pytest.approx(
        [learning_rate(plain, n) for n in range(plain.steps)], abs=plain.schedule.lr / 10
    )
    assert len(run.validated) == MAX_VALIDATIONS - 1


def test_given_steps_are_an_upper_limit(monkeypatch):
    assert simulate(monkeypatch, MACHINES["steady"], deadline={"max_steps": 1000}).recipe.length_changes == ""
    assert simulate(monkeypatch, lambda _: 2.0, deadline={"max_steps": 1000}).recipe.steps < 300


def test_a_given_warm_up_keeps_its_steps(monkeypatch):
    run = simulate(monkeypatch, MACHINES["steady"], warmup_steps=80, deadline={"fixed_steps": 80})
    assert run.rates.index(max(run.rates)) == 80
    assert run.recipe.steps > 5000


def test_a_head_leaves_its_time_to_fine_tuning_if_that_fits(monkeypatch):
    assert simulate(monkeypatch, lambda _: 1.0, deadline={"next_stage_seconds": 200}).share < 0.51
    assert simulate(monkeypatch, lambda _: 1.0, deadline={"next_stage_seconds": 900}).share > 0.95


def estimates(**settings):
    job = resolved_job(machine(), 1000, 200, **{"image_size": (224, 224), "batch_size": 32} | settings)
    return Estimates(dataclasses.replace(job, dataset=dataset(), model_facts=RESNET), peak=300e9)


def test_images_shrink_only_as_far_as_the_time_needs():
    whole = estimates()
    sides = [size_that_fits(whole, seconds)[0] for seconds in (1000, 160, 110, 1)]
    assert sides == [224, 192, 160, 128]
    assert whole.at_size((160, 160)).useful_seconds <= 110 < whole.at_size((192, 192)).useful_seconds


def test_smaller_sizes_suit_the_model_and_keep_the_shape():
    head = recipe(model="vit_small_patch14_dinov2", freeze="backbone", image_size=(224, 224))
    assert [height for height, _ in smaller_sizes(head)] == list(range(210, 64, -14))
    assert list(smaller_sizes(recipe(image_size=(128, 256))))[-1] == (64, 128)
    assert not list(smaller_sizes(recipe(image_size=(32, 32))))


def test_cached_features_are_paid_for_once():
    head = estimates(freeze="backbone")
    assert head.seconds_for(1000, validations=10) < 1.05 * head.seconds_for(32)
    assert estimates().seconds_for(1000) > 20 * estimates().seconds_for(32)


@pytest.mark.parametrize(
    ("values", "others", "cause"),
    [
        ({}, True, "one machine"),
        ({"scoring": "beside"}, False, "--scoring"),
        ({"rates": "5:0.1"}, False, "--rates"),
    ],
)
def test_what_cannot_be_fitted_is_refused_by_cause(values, others, cause):
    with pytest.raises(InputError, match=cause):
        check_for_time(TrainConfig.of(values | {"time": 60.0}), has_other_machines=others)


SLOWING_NET = """
import itertools, os, pathlib, time, torch

HERE = pathlib.Path(__file__).parent

def make(classes):
    calls = itertools.count()

    def slow_down(net, inputs):
        if net.training and (HERE / "slow").exists():
            call = next(calls)
            time.sleep(0.02 if call < 20 else 0.06)
            if call == 30 and torch.distributed.get_rank() and not (HERE / "crashed").exists():
                (HERE / "crashed").touch()
                os._exit(1)

    nn = torch.nn
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, classes))
    net.register_forward_pre_hook(slow_down)
    return net

def one_cycle(optimizer, steps):
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
"""
SLOW_BACKBONE = """
import os, time
from torch import nn

def make(classes):
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, classes))
    net[0].register_forward_pre_hook(lambda *_: time.sleep(0.01 * os.path.exists("slow")))
    return net
"""


def learning_rates(run):
    return {event["step"]: event["lr"] for event in events(run, "stepped")}


@pytest.fixture(scope="module")
def timed(colours, tmp_path_factory):
    """A run that slows down, loses a replica, and has far more --steps than it has time for."""
    folder = tmp_path_factory.mktemp("timed")
    (folder / "net.py").write_text(SLOWING_NET)
    (folder / "slow").touch()
    flags = (
        f"--model {folder}/net.py:make --scheduler {folder}/net.py:one_cycle --image-size 16 --batch-size 8 "
        "--slice-size 4 --replicas 2 --exact --save-every 10 --keep 100 --log-every 1 --steps 5000 --time 10s"
    )
    result = train(colours, folder / "run", flags)
    (folder / "slow").unlink()
    return SimpleNamespace(run=folder / "run", flags=flags, result=result)


@pytest.mark.slow
def test_the_stored_recipe_replays_to_the_same_bytes_without_a_clock(timed, tmp_path):
    stored = open_run(timed.run).recipe
    assert stored.steps == timed.result["steps"] < 5000
    assert learning_rates(timed.run)[stored.steps] < 0.2 * max(learning_rates(timed.run).values())
    arguments = "--recipe", timed.run / "recipe.toml", "--run", tmp_path / "again", "--log-every", 1
    answer("train", *arguments, "--exact", "--replicas", 1, "--devices", "cpu")
    assert learning_rates(tmp_path / "again") == learning_rates(timed.run)
    assert model_bytes(tmp_path / "again") == model_bytes(timed.run)


@pytest.mark.slow
def test_the_same_command_finds_its_finished_run(timed, colours):
    assert train(colours, timed.run, timed.flags) == timed.result


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--time", "1h")])
def test_a_resumed_run_takes_its_stored_steps(timed, tmp_path, flags):
    run = shutil.copytree(timed.run, tmp_path / "run")
    (run / "model.safetensors").unlink()
    for path in sorted(run.glob("checkpoints/*.safetensors"), key=lambda path: int(path.name.split("-")[1]))[
        1:
    ]:
        path.unlink()
    answer("resume", run, "--replicas", 1, *flags)
    assert checkpoint_steps(run)[-1] == timed.result["steps"]
    if not flags:  # with time to spare, it spreads the rest of the schedule evenly
        assert model_bytes(run) == model_bytes(timed.run)


@pytest.mark.slow
def test_fine_tuning_takes_the_time_that_the_head_leaves_and_replays(colours, tmp_path):
    flags = "--model nets:plain --fine-tune --image-size 16 --batch-size 8 --replicas 1 --exact --log-every 1"
    result = train(colours, "run", f"{flags} --time 7s")
    stored = open_run(tmp_path / "run").recipe
    assert stored.steps + stored.fine_tuning.steps == result["steps"]
    assert stored.fine_tuning.is_on == ("as long as --time allows" in notes("run"))
    answer(
        "train",
        "--recipe",
        "run/recipe.toml",
        "--run",
        "again",
        "--exact",
        "--replicas",
        1,
        "--devices",
        "cpu",
    )
    assert model_bytes("again") == model_bytes("run")


@pytest.mark.slow
def test_a_head_makes_do_with_the_features_that_there_is_time_for(colours, tmp_path):
    (tmp_path / "net.py").write_text(SLOW_BACKBONE)
    flags = "--model net.py:make --freeze backbone --image-size 8 --batch-size 4 --slice-size 2 --views 100"
    (tmp_path / "slow").touch()
    result = train(colours, "run", f"{flags} --steps 1500 --replicas 2 --exact --cache-size 0 --time 6s")
    (tmp_path / "slow").unlink()
    assert "allows the features for only" in notes("run")
    assert result["steps"] < 1500
    answer("train", "--recipe=run/recipe.toml", "--run=again", "--exact", "--replicas=1", "--devices=cpu")
    assert model_bytes("again") == model_bytes("run")


@pytest.mark.slow
def test_too_little_time_is_refused_before_training(colours, tmp_path):
    message = refusal(*train_arguments(colours, "run", "--model smallnet --time 0.01s"))
    assert "--time is too short" in message
    assert not (tmp_path / "run" / "run.json").exists()
