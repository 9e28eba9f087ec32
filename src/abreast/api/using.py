"""Scoring a finished model, and asking it about images."""

import contextlib
import dataclasses
import itertools
import os
import time
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from abreast.api.drafting import describe, find_machine, select
from abreast.data.damage import Omissions, limit_damage
from abreast.data.dataset import Dataset, for_predicting, for_rescoring, for_scoring
from abreast.data.item import Item, Place
from abreast.data.live.opening import with_frames
from abreast.data.live.studio import Studio
from abreast.data.sources.catalogue import lasting_name
from abreast.data.unlabelled import unlabelled_items
from abreast.data.user_code import is_given
from abreast.engine import orders
from abreast.engine.team import Team
from abreast.errors import InputError
from abreast.events import Listener, Note, Scored, Working
from abreast.hardware.machine import this_machine
from abreast.plan import Pins
from abreast.planner.choose import choose_plan, likely_replicas
from abreast.planner.devices import usable_devices
from abreast.recipe import Choices
from abreast.runs.checkpoints import checkpoints
from abreast.runs.claim import is_claimed
from abreast.runs.folder import Run, holds_run, open_run
from abreast.selection import Selection

POLL_SECONDS = 0.25
START_SECONDS = 10.0  # for a training command that was started at the same time
# Replicas wait for each other between rounds of predicting, so those grow until either limit is met.
ROUND_SECONDS, MOST_IN_A_ROUND = 1.0, 8192


def evaluate(path: Path, choices: Choices, pins: Pins, tell: Listener, *, test: bool = False) -> Scored:
    """On the data that `choices` selects. Without any, on the images that the run itself was validated on."""
    run = open_run(path)
    with run.weights(tell) as weights:
        dataset = labelled(run, choices, pins, tell, test=test)
        tell = limit_damage(tell, len(dataset.val.array))
        with model_at_work(run, weights, dataset, pins, tell) as team:
            return _score(team, orders.Score(run.recipe.steps), tell)


def follow(path: Path, choices: Choices, pins: Pins, tell: Listener) -> Iterator[Scored]:
    """Each checkpoint's score as it appears, for as long as some command is writing the run."""
    deadline = time.monotonic() + START_SECONDS
    while not checkpoints(path) and (
        is_claimed(path) or (not holds_run(path) and time.monotonic() < deadline)
    ):
        time.sleep(POLL_SECONDS)
    run, last = open_run(path), 0
    dataset = labelled(run, choices, pins, tell)
    tell = limit_damage(tell, len(dataset.val.array))
    with contextlib.ExitStack() as stack:
        team = None
        while True:
            going_on = is_claimed(path)
            if not (checkpoint := next((found for found in checkpoints(path) if found.step > last), None)):
                if not going_on:
                    return
                time.sleep(POLL_SECONDS)
                continue
            last = checkpoint.step
            with checkpoint.borrowed() as weights:
                if weights:
                    team = team or stack.enter_context(model_at_work(run, weights, dataset, pins, tell))
                    yield _score(team, orders.Score(last, weights), tell)
                else:
                    tell(Note(f"The checkpoint {checkpoint.path} is damaged or gone, and is not scored."))


def _score(team: Team, order: orders.Score, tell: Listener) -> Scored:
    scored = team.ask_all(order, tell)[0]
    assert scored, "limit_damage stops the work long before all images are unreadable"
    return scored


def labelled(run: Run, choices: Choices, pins: Pins, tell: Listener, *, test: bool = False) -> Dataset:
    recipe, path = run.recipe, run.path
    if "data" in choices:
        # Other tables for the same model are likely to name their columns as its own did.
        alike = {
            name: getattr(recipe, name)
            for name in (
                "image_column",
                "label_column",
                "tag_separator",
                "task",
                "targets",
                "angles",
                "box_frame",
            )
        }
        alike |= {"label_map": recipe.label_map} if os.path.isfile(recipe.label_map) else {}
        with contextlib.closing(Studio(pins)) as studio:
            selection = with_frames(select(alike | choices), studio, recipe.seed, (), tell, to_score=True)
        dataset = for_scoring(selection, run.outputs, tell, test=test)
        same = (lasting_name(selection.data), selection.query) == (recipe.data, recipe.query)
        if same and not is_given(recipe.data) and not dataset.index.splits.any():
            tell(Note(f"The run trained on most of these images. `abreast eval {path}` scores the others."))
    elif choices:
        raise InputError("Name the data that these flags are about: abreast eval RUN DATA.")
    else:
        dataset = for_rescoring(recipe, run.outputs, tell, test=test)
    return dataset


class Prediction(NamedTuple):
    place: Place  # of the image
    answer: dict[str, Any]


def predict(
    path: Path,
    paths: Sequence[str],
    choices: Choices,
    pins: Pins,
    tell: Listener,
    *,
    for_boxes: str = "",
    all_scores: bool = False,
) -> Generator[Prediction, None, None]:
    """In the order given. An image that cannot be read is reported and left out.

    `choices` say how tables are read. `for_boxes` names something that the caller wants, and that only a
    detector can give.
    """
    run = open_run(path)
    recipe = run.recipe
    if for_boxes and recipe.task != "detect":
        raise InputError(f"{for_boxes} is for a detector, and {path} was trained to {recipe.task}.")
    if all_scores and recipe.task not in ("classify", "tag"):
        raise InputError(f"--all-scores is for classes, and {path} was trained to {recipe.task}.")
    alike = Selection(data="", image_column=recipe.image_column, task=recipe.task)
    selection = dataclasses.replace(alike, **choices)
    omissions = Omissions(tell)
    items = unlabelled_items(paths, selection, omissions)
    # So many show how many replicas will have work.
    if first := list(itertools.islice(items, min(MOST_IN_A_ROUND, 256 * recipe.scoring_chunk))):
        sample = for_predicting(first, recipe.task, run.outputs)
        with run.weights(tell) as weights, model_at_work(run, weights, sample, pins, tell) as team:
            for prediction in _in_rounds(team, run, itertools.chain(first, items), all_scores, omissions):
                omissions.release()
                yield prediction
    omissions.conclude()


def _in_rounds(
    team: Team, run: Run, items: Iterator[Item], all_scores: bool, tell: Listener
) -> Iterator[Prediction]:
    """No images are listed or dealt out until the last ones' answers are taken, so nothing can pile up.

    A round is a whole number of chunks for each replica, so its length changes no answer.
    """
    size, done = run.recipe.scoring_chunk * len(team.pids), 0
    while dealt := list(itertools.islice(items, size)):
        began, dataset = time.monotonic(), for_predicting(dealt, run.recipe.task, run.outputs)
        shares = team.ask_all(orders.Predict(dataset, all_scores), tell)
        if time.monotonic() - began < ROUND_SECONDS and 2 * size <= MOST_IN_A_ROUND:
            size *= 2
        answers = {row: answer for share in shares for row, answer in share.items()}
        for row in sorted(answers):
            yield Prediction(dealt[row].place, {"path": dealt[row].name} | answers[row])
        tell(Working("predicting", done := done + len(dealt)))


@contextlib.contextmanager
def model_at_work(run: Run, weights: Path, dataset: Dataset, pins: Pins, tell: Listener) -> Iterator[Team]:
    """Ready to go over `dataset.val`, which it does too few times to repay a cache or trials."""
    chunks = -(-len(dataset.val.array) // run.recipe.scoring_chunk)
    pins = dataclasses.replace(pins, precision="fp32")
    with Team(min(chunks, likely_replicas(pins, this_machine())), pins) as team:
        machine, model = find_machine(team, pins, tell), describe(team, vars(run.recipe), dataset, tell)
        devices = usable_devices(pins, machine, model, tell)
        plan = choose_plan(pins, machine, devices, model, chunks)
        team.prepare(orders.Work(plan, run.recipe, dataset, weights=weights), tell)
        yield team
