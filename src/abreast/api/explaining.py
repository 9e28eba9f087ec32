"""Why a run was not faster, and whether the remedies work."""

import contextlib
import dataclasses
import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from abreast.api.drafting import draft, shared_cache
from abreast.api.miniature import Miniatures
from abreast.api.planning import make_plan, ruled_plan, with_winners
from abreast.diagnosis.finding import Finding, flags_text
from abreast.diagnosis.observed import Observed
from abreast.diagnosis.suspect import LEAST_GAIN
from abreast.diagnosis.verdict import Diagnosis, diagnose
from abreast.engine.team import Team
from abreast.errors import InputError
from abreast.events import Accounted, Listener, Note
from abreast.hardware.machine import this_machine
from abreast.ledger import Span
from abreast.plan import PIN_SETTINGS, Pins, Plan
from abreast.planner.choose import likely_replicas
from abreast.planner.draft import Draft
from abreast.planner.memory import Memory
from abreast.planner.slicing import check_slices
from abreast.recipe import Choices
from abreast.runs.claim import is_claimed
from abreast.runs.folder import Timeline, open_run
from abreast.runs.logs import read_events
from abreast.runs.records import read_record
from abreast.settings import read_all

Spans = dict[int, list[Span]]  # by replica


def why_run(path: Path, tell: Listener, *, try_remedies: bool = False) -> Diagnosis:
    """Of a run that has ended, or as far as it has got."""
    run = open_run(path)
    plan = run.plan()
    # A first step alone may be booked as start-up, and so says nothing.
    telling = (a for a in read_events(path, Accounted) if any(books.slices for books in a.books) and a.steps)
    accounted = next(iter(deque(telling, maxlen=1)), None)
    if not accounted or len(accounted.books) != plan.replicas:
        raise InputError(f"{path} has no ledger of any step yet. Ask again once it is training.")
    diagnosis = diagnose(Observed(run.recipe, plan, accounted, run.header.train_images))
    if not try_remedies:
        return diagnosis
    if is_claimed(path) or plan.machines > 1:
        raise InputError("--try needs one machine to itself, and this run is still going or used several.")
    with _drafted(dataclasses.asdict(run.recipe), plan.pins, tell) as (team, work):
        miniatures = Miniatures(team, work, path if os.access(path, os.W_OK) else None, tell)
        return _try(diagnosis, miniatures, work, tell)


def why_recipe(
    choices: Choices, pins: Pins, tell: Listener, *, try_remedies: bool = False
) -> tuple[Diagnosis, Spans]:
    """Of a run that has not been made, from a miniature of it."""
    with _drafted(choices, pins, tell) as (team, work):
        pins = with_winners(pins, work, tell)
        plan = make_plan(team, pins, work, shared_cache(work, pins, tell), tell).plan
        miniatures = Miniatures(team, work, None, tell)
        first = miniatures.run("finding the pace", plan, pins, min(2, work.recipe.steps), cold=True)
        steps = miniatures.steps_for(work.recipe.batch_size / first.accounted.images_per_second)
        observed = miniatures.run("a short run", plan, pins, steps, cold=True)
        tell(
            Note(
                f"This is from {steps:,} of the run's {work.recipe.steps:,} steps, on as small a part of "
                "the data."
            )
        )
        diagnosis, spans = diagnose(observed), miniatures.spans
        return _try(diagnosis, miniatures, work, tell) if try_remedies else diagnosis, spans


def timeline_of(path: Path) -> Spans:
    if not (path / "timeline.json").exists():
        raise InputError(f"{path} has no timeline. A run writes one when it ends or is stopped.")
    return read_record(path / "timeline.json", Timeline).spans


@contextlib.contextmanager
def _drafted(choices: Choices, pins: Pins, tell: Listener) -> Iterator[tuple[Team, Draft]]:
    with Team(likely_replicas(pins, this_machine()), pins) as team:
        work = draft(team, choices, pins, tell)
        check_slices(work.recipe, work.model)
        yield team, work


def _try(diagnosis: Diagnosis, miniatures: Miniatures, work: Draft, tell: Listener) -> Diagnosis:
    """Each remedy against the run's own set-up, measured again now. The best is kept for the next run."""
    run = diagnosis.run
    steps = miniatures.steps_for(run.step_seconds)
    cold = run.mean.decodes > run.mean.reads / 2

    def measure(what: str, settings: dict[str, Any]) -> Observed:
        return miniatures.run(what, *_with_settings(run, work, settings), steps, cold=cold)

    def tried(finding: Finding) -> Finding:
        if finding.changes_recipe or not finding.settings:
            return finding
        try:
            changed = measure(f"trying {flags_text(finding.settings)}", finding.settings)
        except InputError as refusal:
            tell(Note(f"{flags_text(finding.settings)} cannot be tried. {refusal}"))
            return finding
        return dataclasses.replace(finding, measured=baseline.step_seconds / changed.step_seconds)

    baseline = measure("as it was", {})
    findings = list(map(tried, diagnosis.findings))
    winner = max(findings, key=lambda finding: finding.measured or 0, default=None)
    if winner and (winner.measured or 0) >= LEAST_GAIN:
        Memory(work).keep_winner(winner.settings)
        tell(
            Note(
                f"The next run of this model on this data gets {flags_text(winner.settings)}, unless flags "
                "say otherwise."
            )
        )
    diagnosis = dataclasses.replace(diagnosis, findings=findings)
    if run.plan.replicas == 1 or run.plan.sharded:
        return diagnosis
    alone = measure("on one device", {"replicas": 1, "threads": run.plan.threads}).accounted.images_per_second
    # The machine may be faster or slower now than it was for the run.
    one_device = alone * run.accounted.images_per_second / baseline.accounted.images_per_second
    return dataclasses.replace(diagnosis, one_device=one_device, one_device_is_measured=True)


def _with_settings(run: Observed, work: Draft, settings: dict[str, Any]) -> tuple[Plan, Pins]:
    """The run's own plan, but for these."""
    was = run.plan
    options = "precision", "layout", "kernels", "winograd", "compile", "graphs", "resident"
    kept = {name: getattr(was, name) for name in options}
    kept |= {"replicas": was.replicas, "threads": None if "replicas" in settings else was.threads}
    kept |= {"exchange": None if was.exchange in ("none", "in-order") or was.frugal else was.exchange}
    kept |= {"shard": None if "replicas" in settings else was.sharded}
    kept |= {"cache_size": was.pins.cache_size if was.cache else 0, "loader_threads": was.loader_threads}
    kept |= {"renderers": was.renderers or None}
    pins = dataclasses.replace(was.pins, **kept | read_all(settings, PIN_SETTINGS))
    # A miniature is too short to spend its first seconds finding the shares.
    return dataclasses.replace(ruled_plan(pins, work), scorer=was.scorer, paces=(*run.paces.values(),)), pins
