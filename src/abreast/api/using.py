"""Scoring a finished model, and asking it about images."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from abreast.api.drafting import look, select
from abreast.data.damage import limit_damage
from abreast.data.dataset import Dataset, for_predicting, for_rescoring, for_scoring
from abreast.data.sources.catalogue import lasting_name
from abreast.engine import orders
from abreast.engine.team import Team
from abreast.errors import InputError
from abreast.events import Event, Listener, Note, Problem, Scored
from abreast.hardware.machine import this_machine
from abreast.plan import Pins
from abreast.planner.choose import choose_plan, likely_replicas
from abreast.planner.devices import select_devices
from abreast.recipe import Choices
from abreast.runs.folder import Run, open_run


def evaluate(path: Path, choices: Choices, pins: Pins, tell: Listener) -> Scored:
    """On the data that `choices` selects. Without any, on the images that the run itself was validated on."""
    run = open_run(path)
    recipe = run.recipe
    if "data" in choices:
        # Other tables for the same model are likely to name their columns as its own did.
        selection = select(
            {"image_column": recipe.image_column, "label_column": recipe.label_column} | choices
        )
        dataset = for_scoring(selection, run.classes, tell)
        same = (lasting_name(selection.data), selection.query) == (recipe.data, recipe.query)
        if same and not dataset.index.splits.any():
            tell(Note(f"The run trained on most of these images. `abreast eval {path}` scores the others."))
    elif choices:
        raise InputError("Name the data that these flags are about: abreast eval RUN DATA.")
    else:
        dataset = for_rescoring(recipe, run.classes, tell)
    scored = _apply(run, dataset, orders.Score(), pins, limit_damage(tell, len(dataset.val.array)))[0]
    assert scored, "limit_damage stops the work long before all images are unreadable"
    return scored


def predict(path: Path, images: Sequence[str], pins: Pins, tell: Listener) -> list[dict[str, Any]]:
    """In the order given. An image that cannot be read is reported and left out."""
    run = open_run(path)
    dataset = for_predicting(images, run.classes)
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
    return [{"path": dataset.index.name(row)} | answers[row] for row in sorted(answers)]


def _apply(
    run: Run, dataset: Dataset, order: orders.Order[orders.Answer], pins: Pins, tell: Listener
) -> list[orders.Answer]:
    """Has the model go once over `dataset.val`, which is too few times to repay a cache."""
    chunks = -(-len(dataset.val.array) // run.recipe.scoring_chunk)
    pins = dataclasses.replace(pins, precision="fp32")
    with Team(min(chunks, likely_replicas(pins, this_machine()))) as team:
        machine, model = look(team, pins, dataclasses.asdict(run.recipe), dataset, tell)
        plan = choose_plan(pins, machine, select_devices(pins.devices, machine), model, chunks)
        team.prepare(orders.Work(plan, run.recipe, dataset, weights=run.weights), pins, tell)
        return team.ask_all(order, tell)
