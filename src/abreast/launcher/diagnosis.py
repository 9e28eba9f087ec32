"""`abreast why` for our own runs: diagnosing one, measuring its remedies, and remembering the best."""

import contextlib
import dataclasses
import itertools
import math
import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from abreast.config.errors import InputError
from abreast.config.overrides import overrides_of
from abreast.config.plan import Plan
from abreast.config.sections import InitConfig
from abreast.config.settings import changed, flatten, read_all
from abreast.config.train_config import TRAIN_SETTINGS, TrainConfig
from abreast.config.wording import flags_text
from abreast.data.cache import DEFAULT_CACHE_BYTES, open_cache
from abreast.data.dataset import Dataset
from abreast.data.resolution import cache_demand
from abreast.data.rng import Purpose, hashes
from abreast.engine import messages
from abreast.engine.replica_pool import ReplicaPool
from abreast.hardware.cache_folder import cache_folder
from abreast.hardware.machine import this_machine
from abreast.hardware.shared_memory import SharedArray
from abreast.launcher.job import resolve_job, shared_cache
from abreast.launcher.load_monitor import train_with_load
from abreast.launcher.planning import PlanningResult, make_plan, plan_by_rule
from abreast.planner.after_training import ModelMeasurements, measure_after_training
from abreast.planner.job import ResolvedJob
from abreast.planner.rules import likely_replicas
from abreast.planner.slice_size import check_slices
from abreast.planner.speed_options import SPEED_OPTIONS
from abreast.planner.trials import TrialCache
from abreast.runs.events import Event, EventSink, Note, Preparing, Progress, TimesReported
from abreast.runs.folder import open_run
from abreast.runs.ledger import Span
from abreast.runs.lock import RunLock, is_locked
from abreast.runs.logs import read_events
from abreast.runs.records import PlanRecord, StartRecord, Timeline
from abreast.runs.serialization import read_record
from abreast.why.diagnosis import Diagnosis, diagnose
from abreast.why.finding import MIN_GAIN, Finding
from abreast.why.measurements import RunMeasurements
from abreast.why.scaling import slice_size_on

SHORT_RUN_SECONDS = 8.0
MIN_STEPS = 6


class ShortRunBenchmark:
    """Runs one job for a few seconds under different plans: fewer steps over proportionally fewer images.

    A short run has as many epochs as the real one, so reading, decoding and validation take the same share.
    """

    def __init__(self, pool: ReplicaPool, job: ResolvedJob, folder: Path | None, emit: EventSink) -> None:
        """Checkpoints go under `folder`, so that they are timed on the same disk as the run's."""
        self._pool, self._job, self._folder, self._emit = pool, job, folder, emit
        self._count = itertools.count()
        self.spans: dict[int, list[Span]] = {}  # the timeline of the last short run, by rank

    def steps_for(self, step_seconds: float) -> int:
        return min(self._job.recipe.steps, max(MIN_STEPS, round(SHORT_RUN_SECONDS / step_seconds)))

    def run(
        self, what: str, plan: Plan, config: TrainConfig, steps: int, *, cold: bool, slice_size: int = 0
    ) -> RunMeasurements:
        """With `cold`, no image is decoded yet. Each run takes other images, to miss the page cache."""
        job = self._job
        scale = steps / job.recipe.steps
        recipe = changed(job.recipe, steps=steps, warmup_steps=steps // 2, patience=0, scheduler="")
        # Any weights take the same time, and those that the run began from may be gone.
        recipe = dataclasses.replace(recipe, init=InitConfig(), slice_size=slice_size or recipe.slice_size)
        dataset = _subset(job.dataset, scale, next(self._count))
        data = dataclasses.replace(
            job.data_facts, train_images=len(dataset.train.array), val_images=len(dataset.val.array)
        )
        options = config.run
        if plan.validation_device:  # it would hold nothing up, and here there is no process for it
            options = dataclasses.replace(options, eval_every=steps)
            plan = dataclasses.replace(plan, validation_device="")
        elif options.eval_every:
            options = dataclasses.replace(options, eval_every=math.ceil(options.eval_every * scale))
        # A cache that is too small for all the data must be too small for the subset by the same factor.
        cache_size = config.plan.cache_size
        budget = DEFAULT_CACHE_BYTES if cache_size is None else cache_size
        if budget < cache_demand(job.recipe, job.data_facts).size:
            cache_size, cold = round(budget * scale), True

        def show_progress(event: Event) -> None:
            if isinstance(event, Progress):
                self._emit(Preparing(what, event.done, event.total))

        with (
            tempfile.TemporaryDirectory(prefix=".trial-", dir=self._folder) as run,
            contextlib.closing(RunLock(Path(run))) as lock,
            tempfile.TemporaryDirectory(dir=cache_folder("trials")) as empty,
        ):
            demand, folder = cache_demand(recipe, data), Path(empty) if cold else None
            cache = open_cache(len(dataset.index), demand, cache_size, show_progress, folder)
            workload = messages.Workload(plan, recipe, dataset, cache if plan.cache else None)
            self._pool.prepare(workload, show_progress)
            request = messages.Train(lock.folder, options, time.time())
            results = train_with_load(
                lambda emit: self._pool.train(workload, request, emit, trial=True), show_progress
            )
        self.spans = {result.rank: result.spans for result in results}
        record = PlanningResult(plan).record(config, job)
        return RunMeasurements(job.recipe, record, results[0].times, data.train_images, first_step=None)

    def completed(self, record: PlanRecord, last: RunMeasurements) -> PlanRecord:
        """Returns `record` with the measurements that it lacks, made on the model of the `last` short run."""
        known = ModelMeasurements(record.slice_cost, record.compute_profile)
        cost, profile = measure_after_training(
            self._pool, self._job, last.plan, last.reported, known, is_asked=True
        )
        return dataclasses.replace(record, slice_cost=cost, compute_profile=profile)


def _subset(dataset: Dataset, scale: float, number: int) -> Dataset:
    """A random share of each split. Successive numbers give different images, as long as there are any."""

    def of_split(split: SharedArray) -> SharedArray:
        rows = split.array[np.argsort(hashes(Purpose.ORDER, split.array))]
        size = math.ceil(len(rows) * scale)
        return SharedArray.of(np.sort(np.roll(rows, -number * size)[:size]))

    return dataclasses.replace(
        dataset, train=of_split(dataset.train), val=of_split(dataset.val), test=of_split(dataset.test)
    )


Spans = dict[int, list[Span]]  # by rank


def why_run(path: Path, emit: EventSink, *, try_remedies: bool = False) -> Diagnosis:
    """Diagnoses a run from its ledger, whether it has ended or not."""
    run = open_run(path)
    plan = run.plan()
    # A first step alone may count as start-up, and then says nothing.
    reports = read_events(path, TimesReported, newest_first=True)
    latest = next((r for r in reports if r.steps and any(times.slices for times in r.times)), None)
    if not latest or len(latest.times) != plan.replicas:
        raise InputError(f"{path} has no ledger of any step yet. Ask again once it is training.")
    # Only growing images make it matter, and finding it may mean reading the whole log.
    starts = read_events(path, StartRecord, newest_first=True) if run.recipe.image.progressive else ()
    first_step = next((start.step for start in starts), 0)
    if (recipe := run.last_stage).is_fine_tuning_stage:
        flags = "--steps and --lr stand for --fine-tune-steps and --fine-tune-lr"
        emit(Note(f"This is about the fine-tuning, so {flags}."))
        recipe = changed(recipe, steps=recipe.fine_tuning.steps, fine_tune=False, fine_tune_steps=0)
    diagnosis = diagnose(RunMeasurements(recipe, plan, latest, run.header.train_images, first_step))
    if not try_remedies:
        return diagnosis
    if is_locked(path) or plan.machines > 1:
        raise InputError("--try needs one machine to itself, and this run is still going or used several.")
    with _resolved(TrainConfig.of(flatten(plan.overrides), overrides_of(recipe)), emit) as (pool, job):
        benchmark = ShortRunBenchmark(pool, job, path if os.access(path, os.W_OK) else None, emit)
        return _measure_remedies(diagnosis, benchmark, job, emit)


def why_recipe(
    config: TrainConfig, emit: EventSink, *, try_remedies: bool = False
) -> tuple[Diagnosis, Spans]:
    """Diagnoses a run that has not been made, from a few seconds of it."""
    with _resolved(config, emit) as (pool, job):
        config = with_remembered_remedies(config, job, emit)
        planned = make_plan(pool, config.plan, job, shared_cache(job, config.plan, emit), emit)
        plan = planned.plan
        benchmark = ShortRunBenchmark(pool, job, None, emit)
        first = benchmark.run("timing a step", plan, config, min(2, job.recipe.steps), cold=True)
        steps = benchmark.steps_for(job.recipe.batch_size / first.reported.images_per_second)
        observed = benchmark.run("a short run", plan, config, steps, cold=True)
        emit(
            Note(
                f"This is from {steps:,} of the run's {job.recipe.steps:,} steps, on as small a part of the "
                "data."
            )
        )
        record = dataclasses.replace(
            observed.plan, slice_cost=planned.slice_cost, compute_profile=planned.compute_profile
        )
        record = benchmark.completed(record, observed)
        diagnosis, spans = diagnose(dataclasses.replace(observed, plan=record)), benchmark.spans
        if try_remedies:
            diagnosis = _measure_remedies(diagnosis, benchmark, job, emit)
        return diagnosis, spans


def timeline_of(path: Path) -> Spans:
    if not (path / "timeline.json").exists():
        raise InputError(f"{path} has no timeline. A run writes one when it ends or is stopped.")
    return read_record(path / "timeline.json", Timeline).spans


def with_remembered_remedies(config: TrainConfig, job: ResolvedJob, emit: EventSink) -> TrainConfig:
    """Fills in what the command leaves unset with the settings that `why --try` found to be faster."""
    given = config.plan
    if given.tune is not None or given.exact:
        return config
    # A remembered setting must neither change the result nor work against a flag.
    excluded = set()
    if job.recipe.validation.patience or job.recipe.fine_tuning.is_on:
        excluded.add("eval_every")
    if given.threads or given.shard or given.memory_limit:
        excluded.add("replicas")
    if given.replicas:
        excluded.add("threads")
    if (
        given.bf16_gradients
        or given.shard
        or given.memory_limit
        or job.devices.gpus
        or job.recipe.needs_whole_weights
    ):
        excluded.add("exchange")
    remedies = {key: value for key, value in TrialCache(job).best_flags().items() if key not in excluded}
    merged = config.with_fallbacks(remedies)
    before, after = config.plan_and_run(), merged.plan_and_run()
    if used := {key: value for key, value in remedies.items() if after[key] != before[key]}:
        emit(
            Note(f"Using what `abreast why --try` found to be faster: {flags_text(used)}. --tune forgets it.")
        )
    return merged


@contextlib.contextmanager
def _resolved(config: TrainConfig, emit: EventSink) -> Iterator[tuple[ReplicaPool, ResolvedJob]]:
    with ReplicaPool(likely_replicas(config.plan, this_machine()), config.plan) as pool:
        job = resolve_job(pool, config.recipe, config.plan, emit)
        check_slices(job.recipe, job.model_facts)
        yield pool, job


def _measure_remedies(
    diagnosis: Diagnosis, benchmark: ShortRunBenchmark, job: ResolvedJob, emit: EventSink
) -> Diagnosis:
    """Times each remedy against the run's own set-up, timed again now. The best is kept for the next run."""
    run = diagnosis.run
    steps = benchmark.steps_for(run.step_seconds)
    cold = run.mean.decodes > run.mean.reads / 2

    def measure(what: str, settings: Mapping[str, object], slice_size: int = 0) -> RunMeasurements:
        return benchmark.run(what, *_plan_with(settings, run, job), steps, cold=cold, slice_size=slice_size)

    def measured(finding: Finding) -> Finding:
        if finding.changes_recipe or not finding.settings:
            return finding
        try:
            changed = measure(f"trying {flags_text(finding.settings)}", dict(finding.settings))
        except InputError as refusal:
            emit(Note(f"{flags_text(finding.settings)} cannot be tried. {refusal}"))
            return finding
        return dataclasses.replace(finding, measured=baseline.step_seconds / changed.step_seconds)

    baseline = measure("as it was", {})
    if not (run.plan.slice_cost and run.plan.compute_profile):
        record = benchmark.completed(dataclasses.replace(run.plan, model=baseline.plan.model), baseline)
        run = dataclasses.replace(run, plan=record)
        diagnosis = diagnose(run)
    findings = list(map(measured, diagnosis.findings))
    remedies = list(map(measured, diagnosis.compute_remedies))
    # Not the remedies for compute: those are the planner's to choose, unless a flag has stopped it.
    best = max(findings, key=lambda finding: finding.measured or 0, default=None)
    if best and (best.measured or 0) >= MIN_GAIN:
        TrialCache(job).add_best_flags(dict(best.settings))
        flags = flags_text(best.settings)
        emit(Note(f"The next run of this model on this data gets {flags}, unless flags say otherwise."))
    diagnosis = dataclasses.replace(diagnosis, findings=findings, compute_remedies=remedies)
    if run.plan.replicas == 1 or run.plan.sharded:
        return diagnosis
    one_replica = {"replicas": 1, "threads": run.plan.threads}
    alone = measure("on one device", one_replica, slice_size_on(run, 1)).reported.images_per_second
    # The machine may be faster or slower now than it was for the run.
    one_device = alone * run.reported.images_per_second / baseline.reported.images_per_second
    return dataclasses.replace(diagnosis, one_device_speed=one_device, one_device_is_measured=True)


def _plan_with(
    settings: Mapping[str, object], run: RunMeasurements, job: ResolvedJob
) -> tuple[Plan, TrainConfig]:
    """The run's own plan, changed only by `settings`."""
    old = run.plan
    kept: dict[str, object] = {option.field: option.value_in(old) for option in SPEED_OPTIONS}
    kept |= {
        "replicas": old.replicas,
        "threads": None if "replicas" in settings else old.threads,
        "shard": None if "replicas" in settings else old.sharded,
        "exchange": None if old.exchange in ("none", "in-order") or old.low_memory else old.exchange,
        "cache_size": old.overrides.cache_size if old.cache else 0,
        "loader_threads": old.loader_threads,
        "renderers": old.renderers or None,
    }
    config = TrainConfig.of(flatten(old.overrides) | kept | read_all(settings, TRAIN_SETTINGS))
    # A short run has no time to spend its first seconds on rebalancing, so it starts from the known speeds.
    plan = dataclasses.replace(
        plan_by_rule(config.plan, job),
        validation_device=old.validation_device,
        image_seconds=(*run.seconds_per_image.values(),),
    )
    return plan, config
