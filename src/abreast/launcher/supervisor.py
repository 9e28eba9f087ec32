"""Supervising a run from its newest checkpoint to its end, restarting the replicas when they fail."""

import contextlib
import dataclasses
import math
import queue
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from abreast.config.errors import (
    DeviceGoneError,
    InputError,
    OutageError,
    ReplicaError,
    RunError,
    StoppedError,
)
from abreast.config.plan import Decision, Plan, PlanOverrides
from abreast.config.recipe import Recipe
from abreast.config.time_limit import Deadline
from abreast.config.train_config import TrainConfig
from abreast.config.wording import format_bytes
from abreast.data.manifest import Manifest
from abreast.data.problems import limit_corrupt_images
from abreast.engine import messages
from abreast.engine.replica_pool import ReplicaPool
from abreast.hardware.shared_memory import SharedArray
from abreast.hardware.signals import STOP_SIGNALS, continue_descendants, handling
from abreast.launcher.job import shared_cache
from abreast.launcher.load_monitor import train_with_load
from abreast.launcher.multi_node import Agreed
from abreast.launcher.planning import PlanningResult, make_plan, measure_placement
from abreast.launcher.setting_notes import plan_notes
from abreast.launcher.stored_run import MANIFEST
from abreast.planner.after_training import ModelMeasurements, measure_after_training
from abreast.planner.devices import select_devices, without_missing_gpus
from abreast.planner.job import ResolvedJob
from abreast.planner.retry_policy import RetryPolicy
from abreast.planner.rules import choose_plan
from abreast.planner.slice_size import small_slice_advice
from abreast.planner.speed_options import (
    allows_activation_checkpointing,
    disabled_switches,
    graphs_warning,
    switch_named,
)
from abreast.runs.checkpoints import (
    DEFAULT_KEEP,
    Checkpoint,
    CheckpointPruner,
    list_checkpoints,
    newest_valid,
)
from abreast.runs.events import (
    Event,
    EventSink,
    Finished,
    LengthChanged,
    Note,
    Progress,
    Saved,
    Started,
    TimesReported,
)
from abreast.runs.files import remove_temporary_files
from abreast.runs.folder import WEIGHTS_FILE, check_disk_space, mark_unfinished, store_recipe, write_run
from abreast.runs.ledger import mean_times
from abreast.runs.lock import LockedFolder, RunLock, write_error
from abreast.runs.logs import EventLog
from abreast.runs.placement import Placement
from abreast.runs.records import PlanRecord, Timeline
from abreast.runs.serialization import write_record
from abreast.tasks.table import task_spec


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunContext:
    """What a training command has settled before any plan is made."""

    job: ResolvedJob
    config: TrainConfig
    user_overrides: PlanOverrides  # without what an earlier plan or another machine has added
    manifest: Manifest
    digest: str  # of the settings that the command gave
    began: float  # by `time.time`
    checkpoint: Checkpoint | None
    agreed: Agreed | None = None  # with other machines, whose elastic agents then do the restarting
    is_amended: bool = False  # the recipe differs from the one in the run folder
    finish_flag: SharedArray | None = None  # see `messages.Train`
    whole_recipe: Recipe | None = None  # the one to store, if the job's is that of a later stage
    deadline: Deadline | None = None  # with --time, that of the job's stage
    fine_tuning_deadline: Deadline | None = None

    @property
    def saved_step(self) -> int:
        """That of the checkpoint to go on from, which may be on another machine."""
        return self.agreed.step if self.agreed else self.checkpoint.step if self.checkpoint else 0


class Supervisor:
    """Plans a stage of a run, has the replicas train it, and recovers from their failures."""

    # Once `run` has returned: the first replica's result, and the stop signals that came too late for it.
    result: messages.TrainResult
    signals: list[int]

    def __init__(self, pool: ReplicaPool, lock: RunLock, context: RunContext, log: EventLog) -> None:
        self._pool, self._lock, self._context, self._log = pool, lock, context, log
        self._options = context.config.run
        # Recovering from a failure may change these four.
        self._job = context.job
        self._overrides = context.config.plan
        self._checkpoint = context.checkpoint
        self._planned = PlanningResult(context.agreed.plan) if context.agreed else None

        data, recipe = self._job.data_facts, self._job.recipe
        self._limited_log = limit_corrupt_images(log, data.train_images + data.val_images)
        self._too_many_corrupt: InputError | None = None
        self._sinks: list[EventSink] = [self._log_or_stop]
        if lock.held:
            direction = task_spec(recipe.task).direction(recipe.validation)
            self._sinks.append(
                CheckpointPruner(lock.folder, recipe.validation.metric, direction, self._options.keep)
            )
        self._cache = shared_cache(self._job, self._overrides, log)
        self._validator: BackgroundValidator | None = None
        self._placement: Placement | None = None
        self._step = 0  # the last that the replicas have reported
        self._untimed: dict[str, float] = {}  # the launcher's seconds that are in no other part
        self._has_written_folder = self._has_unstored_length = False
        self._folder_name = lock.path

    @property
    def context(self) -> RunContext:
        """The one that it was given, with the job as recovering from failures has left it."""
        return dataclasses.replace(self._context, job=self._job)

    def run(self) -> Finished:
        results, signals = self._train_with_retries()
        self.result, self.signals = results[0], signals
        if self._lock.held:
            with contextlib.suppress(OSError):
                timeline = Timeline({result.rank: result.spans for result in results})
                write_record(self._lock.folder.path / "timeline.json", timeline)
        if self._has_unstored_length:
            self._store_recipe()
        self._emit(results[0].times)
        if results[0].interrupted:
            raise StoppedError(
                f"stopped at step {results[0].steps:,}, which is saved. To go on: abreast resume "
                f"{self._lock.path}",
                signals[0] if signals else signal.SIGTERM,
            )
        if self._validator:
            self._validator.finish()
        return self._finished(results)

    def _train_with_retries(self) -> tuple[list[messages.TrainResult], list[int]]:
        """Each replica's result, and the signals that were received."""
        policy = RetryPolicy()
        with _saving_on_signal(self._pool, self._emit) as signals:
            while True:
                try:
                    return self._train(), signals
                except OutageError as error:
                    message = f"{error} {self._how_to_go_on()}".rstrip()
                    if signals:
                        raise StoppedError(f"stopped. {message}", signals[0]) from None
                    raise OutageError(message) from None
                except ReplicaError as error:
                    if self._context.agreed and not signals:
                        raise
                    if not signals:
                        self._recover(error, policy)
                    if signals:  # one may also have come during the recovery
                        raise StoppedError(
                            f"stopped, without a last checkpoint. {error}", signals[0]
                        ) from None

    def _how_to_go_on(self) -> str:
        """Ends the replicas, and names the newest checkpoint that they have left."""
        self._pool.resize(0)
        if not (self._lock.held and (saved := list_checkpoints(self._lock.folder.path))):
            return ""
        remove_temporary_files(self._lock.folder.path)
        return f"Step {saved[-1].step:,} is saved. To go on: abreast resume {self._lock.path}"

    def _train(self) -> list[messages.TrainResult]:
        job, agreed, checkpoint, folder = self._job, self._context.agreed, self._checkpoint, self._lock.folder
        if checkpoint and checkpoint.step <= job.recipe.first_step:  # it is of an earlier stage
            checkpoint = None
        weights = checkpoint.path if checkpoint else None
        deadline = self._context.deadline
        seconds = deadline.limit.seconds_left() if deadline else math.inf
        if job.recipe.first_step and not checkpoint:  # which has ended with this model
            weights = folder.path / WEIGHTS_FILE
        self._planned = self._planned or make_plan(
            self._pool, self._overrides, job, self._cache, self._emit, checkpoint, seconds
        )
        plan = self._planned.plan
        saved_step = agreed.step if agreed else checkpoint.step if checkpoint else 0
        step = saved_step or job.recipe.first_step or job.recipe.init.step
        workload = messages.Workload(
            plan,
            job.recipe,
            job.dataset,
            cache=self._cache if plan.cache else None,
            weights=weights,
            source_rank=agreed.source if agreed else 0,
        )
        if self._overrides.log_placement and step < job.recipe.steps:
            with self._pool.startup.part("profiling"):
                self._placement = measure_placement(self._pool, workload, job, self._emit)
        self._pool.prepare(workload, self._emit)
        if self._lock.held:
            self._write_folder(self._planned)
        if plan.validation_device and not self._validator:
            self._validator = BackgroundValidator(workload, job, folder, self._emit)
            self._sinks.append(self._validator)
        self._emit(
            Started(
                run=str(self._lock.path),
                recipe=job.recipe,
                plan=plan,
                outputs=job.dataset.outputs,
                source=job.data_facts.renderer.form if job.data_facts.renderer else "stored",
                train_images=job.data_facts.train_images,
                val_images=job.data_facts.val_images,
                step=step,
                decisions=self._planned.decisions,
                planning_seconds=self._planned.trial_seconds,
                placement=self._placement,
                labels_text=job.dataset.labels_text,
                splits_text=job.dataset.splits_text,
            )
        )
        if not (saved_step or self._step or job.recipe.first_step):  # later the recipe can no longer change
            for text in small_slice_advice(job, self._plan_record(self._planned)):
                self._emit(Note(text))
            for note in plan_notes(self._context.user_overrides, plan):
                self._emit(note)
        if warning := graphs_warning(plan, self._context.user_overrides, job.recipe):
            self._emit(Note(warning))
        request = messages.Train(
            folder if self._lock.held else None,
            self._options,
            self._context.began,
            step,
            finish_flag=self._context.finish_flag,
            deadline=deadline,
        )
        untimed = time.time() - self._context.began - sum(self._pool.startup.seconds.values())
        self._untimed = {"restarts" if self._untimed else "other": max(0.0, untimed)}
        results = train_with_load(lambda emit: self._pool.train(workload, request, emit), self._emit)
        if self._too_many_corrupt:
            raise InputError(f"{self._too_many_corrupt} {self._how_to_go_on()}".rstrip())
        if results[0].interrupted or deadline:  # the time has been spent on training
            return results
        began = time.monotonic()
        with self._pool.startup.part("profiling"):
            self._complete_plan_record(self._planned, results[0].times)
        seconds = time.monotonic() - began  # the ledger counts it as start-up, since a run pays for it once
        return [dataclasses.replace(each, times=_with_more_startup(each.times, seconds)) for each in results]

    def _complete_plan_record(self, planned: PlanningResult, times: TimesReported) -> None:
        """Adds to plan.json what the trials have not measured, and `abreast why` needs."""
        known = ModelMeasurements(planned.slice_cost, planned.compute_profile)
        cost, profile = measure_after_training(self._pool, self._job, planned.plan, times, known)
        if (cost, profile) != known:
            self._rewrite_plan(dataclasses.replace(planned, slice_cost=cost, compute_profile=profile))

    def _with_startup_parts(self, reported: TimesReported, plan: Plan) -> TimesReported:
        """The rest of start-up was spent in the replicas, after they were told to train."""
        parts = self._pool.startup.seconds | self._untimed
        rest = max(0.0, mean_times(reported.times).startup - sum(parts.values()))
        parts["compilation" if plan.compile else "first steps"] += rest
        return dataclasses.replace(reported, startup_parts={part: round(parts[part], 3) for part in parts})

    def _turn_off(self, planned: PlanningResult, note: Note) -> bool:
        """Takes a switch that a replica has given up out of the plan. Returns whether it was still in it."""
        option = switch_named(note.turns_off)
        if not option.value_in(planned.plan):
            return False
        others = (decision for decision in planned.decisions if decision.option != option.name)
        self._planned = dataclasses.replace(
            planned,
            plan=option.set_in(planned.plan, False),
            decisions=(*others, Decision(option.name, False, reason="it failed in training")),
            slice_cost=None,
        )
        self._rewrite_plan(self._planned)
        return True

    def _rewrite_plan(self, planned: PlanningResult) -> None:
        if self._lock.held:
            with contextlib.suppress(OSError):
                write_record(self._lock.folder.path / "plan.json", self._plan_record(planned))

    def _plan_record(self, planned: PlanningResult) -> PlanRecord:
        given = self._context.user_overrides
        overrides = dataclasses.replace(
            self._overrides, precision=given.precision, layout=given.layout, int8=given.int8
        )
        return planned.record(dataclasses.replace(self._context.config, plan=overrides), self._job)

    def _emit(self, event: Event) -> None:
        if isinstance(event, LengthChanged):
            self._change_length(event)
            return
        planned = self._planned
        if isinstance(event, Note) and event.turns_off and planned and not self._turn_off(planned, event):
            return  # another replica has said so already
        if isinstance(event, Saved) and self._has_unstored_length:
            with contextlib.suppress(InputError):
                self._store_recipe()
        if isinstance(event, TimesReported) and planned:
            event = self._with_startup_parts(event, planned.plan)
        if isinstance(event, Progress) and event.stage == "training":
            self._step = event.done // self._job.recipe.batch_size
        if isinstance(event, Progress) and self._lock.held:
            self._check_folder()
        for sink in self._sinks:
            sink(event)

    def _change_length(self, event: LengthChanged) -> None:
        """Stores it at once, so that every later checkpoint has the recipe that has led to it."""
        recipe = self._job.recipe.with_length(event.step, event.steps)
        self._job, self._has_unstored_length = dataclasses.replace(self._job, recipe=recipe), True
        with contextlib.suppress(InputError):  # a full disk does not end training, and it is tried again
            self._store_recipe()

    def _store_recipe(self) -> None:
        store_recipe(self._lock.folder.path, self._whole_recipe)
        self._has_unstored_length = False

    @property
    def _whole_recipe(self) -> Recipe:
        whole, stage = self._context.whole_recipe, self._job.recipe
        return whole.with_fine_tuning_of(stage) if whole else stage

    def _log_or_stop(self, event: Event) -> None:
        """When too many images prove corrupt, the replicas first save whatever they have trained."""
        try:
            self._limited_log(event)
        except InputError as error:
            if not (self._step and self._pool.request_stop()):
                raise
            self._too_many_corrupt = error

    def _check_folder(self) -> None:
        """Ends a run that has lost its folder now, and not at its next checkpoint. Reports a new name."""
        self._lock.folder.check()
        if (name := self._lock.path) != self._folder_name:
            self._folder_name = name
            self._emit(Note(f"The run's folder is now {name}, and the run goes on there."))

    def _write_folder(self, planned: PlanningResult) -> None:
        """Called only once the data, the model and its weights have all loaded."""
        job, path, context = self._job, self._lock.folder.path, self._context
        is_first = not self._has_written_folder
        if is_first:
            copies = 2 if job.recipe.keeps_best else 1
            size = copies * job.model_facts.parameter_bytes + 3 * job.model_facts.trained_bytes
            check_disk_space(path, size, self._options.keep or DEFAULT_KEEP, self._emit)
            try:
                context.manifest.write(path / MANIFEST)
            except OSError as error:
                raise write_error(path, error) from None
        record, recipe = self._plan_record(planned), self._whole_recipe
        try:
            write_run(path, recipe, record, job.dataset.outputs, job.data_facts.train_images, context.digest)
            mark_unfinished(path, recipe if context.is_amended and is_first else None)
        except InputError:
            # After a failure the disk may be full for a while, and the folder has all that a resume needs.
            if is_first:
                raise
        self._has_written_folder = True
        self._log.write_to(self._lock.folder)

    def _recover(self, error: ReplicaError, policy: RetryPolicy) -> None:
        """Restarts the replicas as the retry policy says, from the newest valid checkpoint."""
        self._pool.resize(0)
        path, recipe, planned = self._lock.folder.path, self._job.recipe, self._planned
        overrides, model = self._overrides, self._job.model_facts
        remove_temporary_files(path)
        if "slice_size" in self._context.config.recipe or list_checkpoints(path):
            min_slice_size = recipe.slice_size
        else:
            min_slice_size = 2 if model.trains_batch_norm else 1
        can_recompute = overrides.recompute is None and allows_activation_checkpointing(overrides)
        can_recompute &= any(block.freed_bytes for block in model.memory.blocks)
        plan = planned.plan if planned else None
        retry = policy.on_failure(
            error, self._step, plan, recipe, min_slice_size, can_recompute=can_recompute
        )
        if retry.needs_activation_checkpointing:
            precision = plan.precision if plan and list_checkpoints(path) else overrides.precision
            self._overrides = dataclasses.replace(overrides, recompute=True, precision=precision)
        self._pool.restart(retry.plan.replicas if retry.plan else 1)
        self._planned = None
        if planned and retry.plan:
            self._planned = dataclasses.replace(planned, plan=retry.plan, slice_cost=None)
        self._job = dataclasses.replace(self._job, recipe=retry.recipe)
        if isinstance(error, DeviceGoneError):  # or a new plan would use that GPU again
            devices = without_missing_gpus(self._job.devices, self._pool.find_gpus(self._emit))
            self._job = dataclasses.replace(self._job, devices=devices)
        cause = str(error) if error.kind == "lost" else f"Replica {error.rank} failed: {error.gist}"
        self._emit(Note(f"{cause.rstrip('.')}. {retry.message}."))
        self._checkpoint = newest_valid(path, self._emit, rename_corrupt=True)

    def _finished(self, results: list[messages.TrainResult]) -> Finished:
        result, batch_size = results[0], self._job.recipe.batch_size
        memory, limit = max(each.peak_memory for each in results), self._overrides.memory_limit
        if limit and memory > limit:
            self._emit(
                Note(f"A replica took {format_bytes(memory)}, more than was estimated and than the limit.")
            )
        speed, placement = result.times.images_per_second, self._placement
        if placement and speed:
            placement = dataclasses.replace(placement, measured_seconds=batch_size / speed)
        return Finished(
            run=str(self._lock.path),
            steps=result.steps,
            images=result.steps * batch_size,
            seconds=time.time() - self._context.began,
            images_per_second=speed,
            replicas=len(result.times.times),
            loss=result.loss,
            metrics=result.validation.metrics if result.validation else {},
            ledger=mean_times(result.times.times).ledger,
            memory=memory,
            placement=placement,
            test_metrics=result.test.metrics if result.test else {},
            backbone_images_per_second=result.times.backbone_images_per_second,
        )


def _with_more_startup(reported: TimesReported, seconds: float) -> TimesReported:
    times = tuple(dataclasses.replace(each, startup=each.startup + seconds) for each in reported.times)
    return dataclasses.replace(reported, times=times)


@contextlib.contextmanager
def _saving_on_signal(pool: ReplicaPool, emit: EventSink) -> Iterator[list[int]]:
    """Makes a stop signal save a checkpoint first; a second Ctrl-C exits at once. Yields the signals."""
    received: list[int] = []

    def handle(number: int) -> None:
        if (received and number == signal.SIGINT) or not pool.request_stop():
            raise StoppedError("interrupted.", number)
        received.append(number)
        if len(received) == 1:
            continue_descendants()
            # From another thread, since this one may be in the middle of emitting an event.
            note = Note(f"Saving, and then stopping ({signal.Signals(number).name}).")
            threading.Thread(target=emit, args=(note,), daemon=True).start()

    with handling(STOP_SIGNALS, handle):
        yield received


LOWEST_PRIORITY = 19  # on a CPU it gets only what the training leaves


class BackgroundValidator:
    """An event sink that validates checkpoints in another process while training goes on (`--scoring`).

    The process starts with the first checkpoint to validate, and dies with the launcher.
    """

    def __init__(
        self, workload: messages.Workload, job: ResolvedJob, run: LockedFolder, emit: EventSink
    ) -> None:
        self._workload, self._job, self._run, self._emit = workload, job, run, emit
        self._steps: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._validate_all, daemon=True)
        self._thread.start()

    def __call__(self, event: Event) -> None:
        if isinstance(event, Saved) and event.to_score:
            self._steps.put(event.step)

    def finish(self) -> None:
        """Waits for the checkpoints that are queued."""
        self._steps.put(0)
        self._thread.join()

    def _validate_all(self) -> None:
        job, workload = self._job, self._workload
        overrides = PlanOverrides(devices=workload.plan.validation_device, replicas=1, precision="fp32")
        overrides = overrides.with_defaults(disabled_switches(workload.plan))
        plan = choose_plan(
            overrides, job.machine, select_devices(overrides.devices, job.machine), job.model_facts, 1
        )
        try:
            with ReplicaPool(0) as pool:
                while step := self._steps.get():
                    for checkpoint in list_checkpoints(self._run.path):
                        if checkpoint.step == step:
                            self._validate(pool, plan, step, checkpoint.path)
        except (InputError, RunError) as error:
            self._emit(Note(f"Background validation has stopped, and training goes on. {error}"))

    def _validate(self, pool: ReplicaPool, plan: Plan, step: int, weights: Path) -> None:
        if not pool.pids:
            pool.resize(1)
            with contextlib.suppress(psutil.Error):
                psutil.Process(pool.pids[0]).nice(0 if plan.on_gpus else LOWEST_PRIORITY)
            trained = self._workload
            pool.prepare(
                messages.Workload(plan, trained.recipe, trained.dataset, trained.cache, weights), self._emit
            )
        if scored := pool.request_rank0(messages.Evaluate(step, weights, self._run.path), self._emit):
            self._emit(scored)
