"""The weights that a recipe starts from, without any training: checking them, scoring them, keeping them."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path

from abreast.api.drafting import draft, draft_for, select
from abreast.api.planning import Planned
from abreast.data.damage import limit_damage
from abreast.data.dataset import Dataset, for_predicting, for_scoring
from abreast.data.survey import DataFacts
from abreast.engine import orders
from abreast.engine.team import Team
from abreast.errors import InputError
from abreast.events import Finished, Listener, Scored
from abreast.hardware.machine import this_machine
from abreast.hardware.shared_memory import SharedArray
from abreast.outputs import Outputs
from abreast.plan import Pins, Plan
from abreast.planner.choose import choose_plan, likely_replicas
from abreast.planner.draft import Draft
from abreast.recipe import Choices
from abreast.runs.claim import Claim
from abreast.runs.folder import WEIGHTS, holds_run, write_run
from abreast.runs.logs import EventLog

_ON_ONE_CORE = Pins(devices="cpu", replicas=1, precision="fp32")
_UNTRAINED: Choices = {"batch_size": 32, "slice_size": 32, "steps": 1}


def check_start(choices: Choices, tell: Listener) -> None:
    """Meets every refusal that `train` would meet on the way to its first step."""
    with Team(1) as team:
        work = draft(team, choices, _ON_ONE_CORE, tell)
        _prepare(team, work, _ON_ONE_CORE, 1, tell)


def score_start(
    choices: Choices, most_images: int | None, board: Path | None, step: int, pins: Pins, tell: Listener
) -> Scored:
    """TensorBoard gets the score in the folder `board`, as that of `step`."""
    dataset = for_scoring(select(choices), Outputs(choices["classes"]), tell)
    dataset = dataclasses.replace(dataset, val=SharedArray.of(dataset.val.array[:most_images]))
    tell = limit_damage(tell, len(dataset.val.array))
    with _at_work(dataset, choices, dataclasses.replace(pins, precision="fp32"), tell) as (team, _, _):
        scored = team.ask_all(orders.Score(step, board=board), tell)[0]
    assert scored, "limit_damage stops the work long before all images are unreadable"
    return scored


def adopt(choices: Choices, path: Path, tell: Listener) -> None:
    """Writes a finished run of no steps, so that all that works on a run works on these weights."""
    dataset = for_predicting((), "classify", Outputs(choices["classes"]))
    with contextlib.closing(claim := Claim(path, among_others=True)):
        if not claim.held or holds_run(path):
            raise InputError(f"{path} already holds a run, which is left as it is. Name another folder.")
        with _at_work(dataset, choices | {"data": ""}, _ON_ONE_CORE, tell) as (team, work, plan):
            team.ask_leader(orders.Keep(path / WEIGHTS), tell)
        log = EventLog(lambda _: None)
        log.write_to(path)
        log(Finished(str(path), 0, 0, 0.0, 0.0, 1, 0.0, {}, {}))
        write_run(path, work.recipe, Planned(plan).record(Pins(), work), dataset.outputs, 0, "")


@contextlib.contextmanager
def _at_work(
    dataset: Dataset, choices: Choices, pins: Pins, tell: Listener
) -> Iterator[tuple[Team, Draft, Plan]]:
    images = len(dataset.val.array)
    chunks = max(1, -(-images // _UNTRAINED["slice_size"]))
    with Team(min(chunks, likely_replicas(pins, this_machine())), pins) as team:
        work = draft_for(dataset, DataFacts(1, images, 224), team, choices | _UNTRAINED, pins, tell)
        yield team, work, _prepare(team, work, pins, chunks, tell)


def _prepare(team: Team, work: Draft, pins: Pins, pieces: int, tell: Listener) -> Plan:
    plan = choose_plan(pins, work.machine, work.devices, work.model, pieces)
    team.prepare(orders.Work(plan, work.recipe, work.dataset), tell)
    return plan
