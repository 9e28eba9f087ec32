"""Seeing a run through: from the newest checkpoint to the end, however often its replicas fail."""

import contextlib
import dataclasses
import signal
import time

from abreast.api.beside import BesideScorer
from abreast.api.drafting import shared_cache
from abreast.api.machines import Agreed
from abreast.api.placement import placement_of
from abreast.api.planning import Planned, make_plan
from abreast.api.resuming import write_manifest
from abreast.api.stopping import saving_before_leaving
from abreast.data.damage import limit_damage
from abreast.data.manifest import Manifest
from abreast.engine import orders
from abreast.engine.team import Team
from abreast.errors import InputError, ReplicaError, StoppedError
from abreast.events import Event, Finished, Listener, Note, Progress, Started
from abreast.hardware.cards import gigabytes
from abreast.ledger import mean_books
from abreast.placement import Placement
from abreast.plan import Pins
from abreast.planner.draft import Draft
from abreast.planner.setbacks import Setbacks
from abreast.runs.checkpoints import Checkpoint, checkpoints, newest_sound
from abreast.runs.claim import Claim
from abreast.runs.files import remove_partials
from abreast.runs.folder import Timeline, amend_run, check_room, write_run
from abreast.runs.logs import EventLog
from abreast.runs.records import write_record
from abreast.runs.retention import DEFAULT_KEEP, Retention


@dataclasses.dataclass(frozen=True)
class Brief:
    """What a command has settled before any plan is made."""

    draft: Draft
    pins: Pins
    own_pins: Pins  # without what an earlier plan or another machine has added
    manifest: Manifest
    asked: str
    slice_is_fixed: bool
    began: float
    checkpoint: Checkpoint | None
    agreed: Agreed | None = None  # with other machines. Restarting is then their agents' job
    is_amended: bool = False  # the recipe is not the one that the folder has


class Supervisor:
    def __init__(self, team: Team, claim: Claim, brief: Brief, log: EventLog) -> None:
        self._team, self._claim, self._brief, self._log = team, claim, brief, log
        self._draft, self._pins, self._checkpoint = brief.draft, brief.pins, brief.checkpoint
        self._planned = Planned(brief.agreed.plan) if brief.agreed else None
        data = self._draft.data
        self._listeners: list[Listener] = [limit_damage(log, data.train_images + data.val_images)]
        if claim.held:
            self._listeners.append(Retention(claim.path, self._draft.recipe, self._pins.keep))
        self._cache = shared_cache(self._draft, self._pins, log)
        self._beside: BesideScorer | None = None
        self._placement: Placement | None = None
        self._reached, self._has_begun = 0, False

    def see_through(self) -> Finished:
        setbacks = Setbacks()
        with saving_before_leaving(self._team, self._tell) as signals:
            while True:
                try:
                    results = self._attempt()
                    break
                except ReplicaError as fault:
                    if self._brief.agreed and not signals:
                        raise
                    if not signals:
                        self._recover(fault, setbacks)
                    if signals:  # which may also have come just now
                        raise StoppedError(
                            f"stopped, without a last checkpoint. {fault}", signals[0]
                        ) from None
        self._write_timeline(results)
        result, path = results[0], self._claim.path
        self._tell(result.accounted)
        if result.stopped:
            message = f"stopped at step {result.steps:,}, which is saved. To go on: abreast resume {path}"
            raise StoppedError(message, signals[0] if signals else signal.SIGTERM)
        if self._beside:
            self._beside.finish()
        memory, limit = max(each.memory for each in results), self._pins.memory_limit
        if limit and memory > limit:
            self._tell(
                Note(f"A replica took {gigabytes(memory)}, more than was reckoned and than the limit.")
            )
        speed, placement = result.accounted.images_per_second, self._placement
        if placement and speed:
            placement = dataclasses.replace(placement, measured_seconds=self._draft.recipe.batch_size / speed)
        return Finished(
            run=str(path),
            steps=result.steps,
            images=result.steps * self._draft.recipe.batch_size,
            seconds=time.time() - self._brief.began,
            images_per_second=speed,
            replicas=len(result.accounted.books),
            loss=result.loss,
            metrics=result.scored.metrics if result.scored else {},
            ledger=mean_books(result.accounted.books).ledger,
            memory=memory,
            placement=placement,
            test_metrics=result.tested.metrics if result.tested else {},
        )

    def _tell(self, event: Event) -> None:
        if isinstance(event, Progress) and event.stage == "training":
            self._reached = event.done // self._draft.recipe.batch_size
        for listener in self._listeners:
            listener(event)

    def _attempt(self) -> list[orders.Trained]:
        draft, agreed, path, checkpoint = self._draft, self._brief.agreed, self._claim.path, self._checkpoint
        self._planned = self._planned or make_plan(
            self._team, self._pins, draft, self._cache, self._tell, checkpoint
        )
        plan = self._planned.plan
        step, source = (agreed.step, agreed.source) if agreed else (checkpoint.step if checkpoint else 0, 0)
        step = step or draft.recipe.init_step
        cache = self._cache if plan.cache else None
        work = orders.Work(
            plan, draft.recipe, draft.dataset, cache, checkpoint.path if checkpoint else None, source
        )
        if self._pins.log_placement and step < draft.recipe.steps:
            self._placement = placement_of(self._team, work, draft, self._tell)
        self._team.prepare(work, self._tell)
        if self._claim.held:
            self._write_folder(self._planned)
        if plan.scorer and not self._beside:
            self._beside = BesideScorer(work, draft, path, self._tell)
            self._listeners.append(self._beside)
        source_form = draft.data.opening.form if draft.data.opening else "stored"
        sizes = draft.dataset.outputs, source_form, draft.data.train_images, draft.data.val_images
        trials = self._planned.decisions, self._planned.seconds
        self._tell(Started(str(path), draft.recipe, plan, *sizes, step, *trials, self._placement))
        order = orders.Train(path if self._claim.held else None, self._pins, self._brief.began, step)
        return self._team.train(work, order, self._tell)

    def _write_folder(self, planned: Planned) -> None:
        """Not before the data, the model and its weights have all proved sound."""
        draft, path = self._draft, self._claim.path
        if not self._has_begun:
            state = (
                draft.model.parameter_bytes * (2 if draft.recipe.patience else 1)
                + 3 * draft.model.trained_bytes
            )
            check_room(path, state, self._pins.keep or DEFAULT_KEEP, self._tell)
            write_manifest(path, self._brief.manifest)
        # After a fault the disk may be full for a while, and the folder has all that a resume needs.
        with contextlib.suppress(*[InputError] * self._has_begun):
            own = self._brief.own_pins
            record = planned.record(
                dataclasses.replace(self._pins, precision=own.precision, layout=own.layout), draft
            )
            write_run(
                path, draft.recipe, record, draft.dataset.outputs, draft.data.train_images, self._brief.asked
            )
            if self._brief.is_amended and not self._has_begun:
                amend_run(path, draft.recipe)
        self._has_begun = True
        self._log.write_to(path)

    def _recover(self, fault: ReplicaError, setbacks: Setbacks) -> None:
        self._team.resize(0)
        path, recipe, planned = self._claim.path, self._draft.recipe, self._planned
        remove_partials(path)
        fixed = self._brief.slice_is_fixed or checkpoints(path)
        least = recipe.slice_size if fixed else 2 if self._draft.model.live_norm else 1
        can_recompute = self._pins.recompute is None and not (self._pins.compile or self._pins.graphs)
        can_recompute &= any(block.spared_bytes for block in self._draft.model.anatomy.blocks)
        plan = planned.plan if planned else None
        retreat = setbacks.after(fault, self._reached, plan, recipe, least, can_recompute=can_recompute)
        if retreat.recomputes:
            precision = plan.precision if plan and checkpoints(path) else self._pins.precision
            self._pins = dataclasses.replace(self._pins, recompute=True, precision=precision)
        self._team.restart(retreat.plan.replicas if retreat.plan else 1)
        self._planned = dataclasses.replace(planned, plan=retreat.plan) if planned and retreat.plan else None
        self._draft = dataclasses.replace(self._draft, recipe=retreat.recipe)
        said = str(fault) if fault.kind == "lost" else f"Replica {fault.rank} failed: {fault.gist}"
        self._tell(Note(f"{said.rstrip('.')}. {retreat.how}."))
        self._checkpoint = newest_sound(path, self._tell, set_aside=True)

    def _write_timeline(self, results: list[orders.Trained]) -> None:
        if self._claim.held:
            with contextlib.suppress(OSError):
                write_record(self._claim.path / "timeline.json", Timeline({r.rank: r.spans for r in results}))
