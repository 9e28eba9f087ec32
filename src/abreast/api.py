"""Train, score and predict: what the commands call. It looks, plans, and gives the replicas their orders."""

import dataclasses
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from abreast.data import dataset as datasets
from abreast.data.cache import share_cache
from abreast.data.dataset import Dataset
from abreast.data.resolution import cached_bytes
from abreast.data.sources import lasting_name
from abreast.data.survey import limit_damage, survey
from abreast.data.user_code import absolute_reference, is_reference
from abreast.engine import orders
from abreast.engine.team import Team
from abreast.errors import InputError
from abreast.events import Event, Finished, Listener, Note, Problem, Scored, Started
from abreast.hardware.machine import Machine, this_machine
from abreast.ledger import mean_ledger
from abreast.models.facts import ModelFacts, ModelSpec
from abreast.plan import Pins
from abreast.planner.choose import choose_plan, likely_replicas
from abreast.planner.devices import select_devices
from abreast.planner.slicing import check_slices, default_slice_size, slice_advice
from abreast.recipe import Choices, Recipe
from abreast.runs.folder import Run, check_free, create_run, new_run_path, open_run
from abreast.runs.logs import EventLog
from abreast.tasks.defaults import with_defaults, with_model


def train(choices: Choices, pins: Pins, path: Path | None, tell: Listener) -> Finished:
    """Nothing is written until the data, the model and its weights have all proved sound."""
    began = time.time()
    if path:
        check_free(path)
    log = EventLog(tell)
    # The replicas import torch while the data is being listed.
    with Team(likely_replicas(pins, this_machine())) as team:
        dataset = datasets.for_training(choices["data"], choices.get("val", ""), choices.get("holdout"), log)
        data = survey(dataset)
        train_images, val_images = len(dataset.train.array), len(dataset.val.array)
        tell = limit_damage(log, train_images + val_images)

        choices = with_model(_with_lasting_names(choices), data) | {"holdout": dataset.holdout}
        machine, model = _look(team, pins, choices, dataset, tell)
        devices = select_devices(pins.devices, machine)
        choices = with_defaults(choices, data, model)
        choices.setdefault("slice_size", default_slice_size(choices["batch_size"], model, devices))
        recipe = Recipe(**choices)
        check_slices(recipe, model)
        plan = choose_plan(pins, machine, devices, model, len(recipe.slices))
        for text in slice_advice(recipe, model, devices, pins.replicas) + _length_advice(
            recipe, train_images
        ):
            tell(Note(text))

        needed = cached_bytes(recipe, train_images, val_images, data.typical_side)
        cache = share_cache(len(dataset.index), needed, pins.cache_size, tell)
        team.resize(plan.replicas)
        port = team.ask_leader(orders.Listen(pins.port), tell)
        team.ask_all(orders.Prepare(plan, port, recipe, dataset, cache, weights=None), tell)

        path = path or new_run_path(Path(recipe.data).name, recipe.model.rpartition(":")[2])
        run = create_run(path, recipe, plan, dataset.classes)
        log.write_to(run.path)
        tell(Started(str(path), recipe, plan, len(dataset.classes), train_images, val_images))
        results = team.ask_all(orders.Train(run.path, run.weights, began), tell)

    finished = Finished(
        run=str(path),
        steps=recipe.steps,
        images=recipe.steps * recipe.batch_size,
        seconds=time.time() - began,
        images_per_second=min(result.images_per_second for result in results),
        replicas=plan.replicas,
        loss=results[0].loss,
        metrics=results[0].scored.metrics if results[0].scored else {},
        ledger=mean_ledger([result.ledger for result in results]),
    )
    tell(finished)
    return finished


def evaluate(path: Path, data: str | None, pins: Pins, tell: Listener) -> Scored:
    """Without `data`, on the images that the run itself was validated on."""
    run = open_run(path)
    if data:
        dataset = datasets.for_scoring(data, run.classes, tell)
        if lasting_name(data) == run.recipe.data and not dataset.index.splits.any():
            tell(Note(f"The run trained on most of these images. `abreast eval {path}` scores the others."))
    else:
        dataset = datasets.for_rescoring(run.recipe, run.classes, tell)
    tell = limit_damage(tell, len(dataset.val.array))
    scored = _apply(run, dataset, orders.Score(), pins, tell)[0]
    assert scored, "limit_damage stops the work long before all images are unreadable"
    return scored


def predict(path: Path, images: Sequence[str], pins: Pins, tell: Listener) -> list[dict[str, Any]]:
    """In the order given. An image that cannot be read is reported and left out."""
    run = open_run(path)
    dataset = datasets.for_predicting(images, run.classes)
    problems: list[Problem] = []

    def listen(event: Event) -> None:
        if isinstance(event, Problem):
            problems.append(event)
        else:
            tell(event)

    shares = _apply(run, dataset, orders.Predict(), pins, listen)
    answers = {row: answer for share in shares for row, answer in share.items()}
    if not answers:
        raise InputError(f"No image can be read. {problems[0].path}: {problems[0].reason}.")
    for problem in problems:
        tell(problem)
    return [{"path": dataset.index.names[row]} | answers[row] for row in sorted(answers)]


def _apply(
    run: Run, dataset: Dataset, order: orders.Order[orders.Answer], pins: Pins, tell: Listener
) -> list[orders.Answer]:
    """Has a finished model go once over `dataset.val`, which is too few times to repay a cache."""
    chunks = -(-len(dataset.val.array) // run.recipe.scoring_chunk)
    with Team(min(chunks, likely_replicas(pins, this_machine()))) as team:
        machine, model = _look(team, pins, dataclasses.asdict(run.recipe), dataset, tell)
        plan = choose_plan(pins, machine, select_devices(pins.devices, machine), model, chunks)
        team.resize(plan.replicas)
        port = team.ask_leader(orders.Listen(pins.port), tell)
        team.ask_all(orders.Prepare(plan, port, run.recipe, dataset, None, run.weights), tell)
        return team.ask_all(order, tell)


def _look(
    team: Team, pins: Pins, choices: Choices, dataset: Dataset, tell: Listener
) -> tuple[Machine, ModelFacts]:
    machine = team.ask_leader(orders.Inspect(this_machine(), look_for_gpus=pins.devices != "cpu"), tell)
    spec = ModelSpec(
        choices["model"], len(dataset.classes), choices.get("image_size"), freeze=choices.get("freeze", "")
    )
    # One answer would do, but this way all import the model's library at the same time.
    return machine, team.ask_all(orders.Describe(spec), tell)[0]


def _with_lasting_names(choices: Choices) -> Choices:
    """A stored recipe must work from any folder."""
    names = {key: lasting_name(choices[key]) for key in ("data", "val") if choices.get(key)}
    if is_reference(choices.get("model", "")):
        names["model"] = absolute_reference(choices["model"])
    return choices | names


def _length_advice(recipe: Recipe, train_images: int) -> list[str]:
    unseen = train_images - recipe.steps * recipe.batch_size
    if unseen <= 0:
        return []
    return [
        f"The run is shorter than one epoch: {unseen:,} of {train_images:,} training images are never used."
    ]
