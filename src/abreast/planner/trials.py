"""Trials: the planner's measurements, made on the live replicas and cached for each model and input shape.

The cache holds measurements, not plans. So a run of another length, or with other flags, needs only the
trials that are new to it.
"""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.metadata
import json
import math
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol, TypeVar

from abreast import __version__
from abreast.config.errors import InputError, ReplicaError
from abreast.config.plan import PLAN_SETTINGS, Plan, balanced_shares, equal_shares, slowest_replica_seconds
from abreast.config.settings import read_all
from abreast.config.train_config import RUN_SETTINGS
from abreast.data.user_code import is_reference, source_of
from abreast.engine import messages
from abreast.engine.messages import GpuDecodeCost, InputCost, RelativeErrors
from abreast.engine.replica_pool import ReplicaPool
from abreast.hardware.cache_folder import cache_folder
from abreast.hardware.machine import compiler_command
from abreast.planner.compute_profile import profile_compute, slice_profiling
from abreast.planner.job import ResolvedJob
from abreast.planner.slice_cost import measure_slice_cost, slice_timing
from abreast.planner.speed_options import enabled_switches
from abreast.runs.compute_profile import ComputeProfile
from abreast.runs.events import EventSink, Preparing
from abreast.runs.records import SliceCost
from abreast.runs.serialization import from_dict, read_scratch, write_scratch

MAX_AGE_SECONDS = 30 * 24 * 3600  # drivers change, and the machine may have been busy at the time


@dataclasses.dataclass(frozen=True)
class TrialResult:
    seconds: float  # that the trial took
    value: Any = None  # the measurement, as JSON
    failure: str = ""


@dataclasses.dataclass(frozen=True)
class _CacheFile:
    created: float
    results: dict[str, TrialResult]
    best_flags: dict[str, dict[str, Any]]  # that `why --try` found, by data set


class TrialCache:
    """One job's cache file. If that cannot be read or written, planning is only slower."""

    def __init__(self, job: ResolvedJob, *, refresh: bool = False) -> None:
        self.data_key = _data_key(job)
        self._file = _CacheFile(time.time(), {}, {})
        self._path: Path | None = None
        with contextlib.suppress(InputError):
            self._path = cache_folder("plans") / f"{_model_key(job)}.json"
            stored = read_scratch(self._path, _CacheFile)
            if not refresh and time.time() - stored.created < MAX_AGE_SECONDS:
                self._file = stored

    def get(self, key: str) -> TrialResult | None:
        return self._file.results.get(key)

    def put(self, key: str, result: TrialResult) -> None:
        self._file.results[key] = result
        self._write()

    def best_flags(self) -> dict[str, Any]:
        """Returns the flags that `why --try` found to be faster for this job's data."""
        try:
            return read_all(self._file.best_flags.get(self.data_key, {}), PLAN_SETTINGS | RUN_SETTINGS)
        except InputError:
            return {}

    def add_best_flags(self, flags: dict[str, Any]) -> None:
        """Adds to what `best_flags` returns."""
        self._file.best_flags.setdefault(self.data_key, {}).update(flags)
        self._write()

    def _write(self) -> None:
        if self._path:
            with contextlib.suppress(OSError):
                write_scratch(self._path, self._file)


def _data_key(job: ResolvedJob) -> str:
    """Returns what the cost of loading an image depends on, as text."""
    recipe, augment = job.recipe, job.recipe.augment
    facts = (
        (recipe.data.source, recipe.data.query, recipe.image.preprocessing),
        (augment.mode, augment.min_crop, augment.rotate, augment.transform, augment.random_dataset),
        # Every Dataset from Python has the same name.
        *(
            zlib.crc32(source_of(code))
            for code in (recipe.data.source, augment.transform, recipe.step.collate)
            if is_reference(code)
        ),
    )
    return ascii(facts)


def _model_key(job: ResolvedJob) -> str:
    """Returns a digest of what a step's time and numerics depend on, apart from the plan."""
    recipe, model, machine = job.recipe, job.recipe.model, job.machine
    source = source_of(model.name) if is_reference(model.name) else b""
    # Beside the backbone's pass a head counts for little, so another head needs no new trials.
    head_bytes = job.model_facts.trained_bytes if recipe.caches_features else 0
    facts = (
        (__version__, importlib.metadata.version("torch")),
        (machine.processor, machine.cores, machine.usable_cores, [gpu.name for gpu in machine.gpus]),
        (
            model.name,
            source,
            model.backbone,
            model.detector_options + model.config,
            job.model_facts.parameter_bytes - head_bytes,
        ),
        (model.freeze, model.freeze_norm, model.trainable, model.frozen_layers_run),
        recipe.caches_features or (recipe.optimizer.name, recipe.optimizer.ema),
        (recipe.image.size, recipe.image.fit, recipe.slice_size),
        recipe.step.train and (source_of(recipe.step.train), job.model_facts.activation_bytes),
    )
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:24]


Value = TypeVar("Value")

# Operations in a trial step, for each core: about a second. Smaller slices would misjudge the options.
TRIAL_OPERATIONS = 65e9
GATHER_EXTRA_SHARE = 2 / 3  # two more forward passes, of a slice's time; see `engine.batch_gather`
INT8_CHECK_IMAGES = 4
TRIAL_STEPS_IN_RUN = 600  # a trial step may also be this fraction of the run, so long runs get larger ones


@dataclasses.dataclass(frozen=True)
class Timing:
    """The seconds that the parts of a step took, for each step of a trial."""

    image_seconds: list[list[float]]  # forward and backward for one image, by step and then by replica
    update: list[float]
    all_reduce: list[float]
    first_step: float = 0.0  # the warm-up step, in which a compiler does its work

    @property
    def best_image_seconds(self) -> tuple[float, ...]:
        """Each replica's time for one image in its fastest step."""
        return tuple(map(min, zip(*self.image_seconds, strict=True)))

    def for_slice_size(self, size: int, timed_size: int, cost: SliceCost) -> "Timing":
        """Returns the timing of a larger slice, in which more images share the fixed cost."""
        scale = (cost.seconds(size) / size) / (cost.seconds(timed_size) / timed_size)
        scaled = [[scale * seconds for seconds in step] for step in self.image_seconds]
        return dataclasses.replace(self, image_seconds=scaled)


@dataclasses.dataclass(frozen=True)
class _BlockTimes:
    seconds: list[float]


class TrialError(Exception):
    """The plan under trial does not work on this machine."""


class Trials(Protocol):
    """The measurements that the tuner asks for."""

    # A cached trial is charged what it once took, so that planning again gives the same plan.
    charged_seconds: float

    def time(self, plan: Plan, attempt: int = 0) -> Timing: ...
    def errors(self, plan: Plan, truth: Plan) -> RelativeErrors: ...
    def int8_error(self, plan: Plan) -> float: ...
    def input_cost(self, plan: Plan) -> InputCost: ...
    def gpu_decode_cost(self, plan: Plan) -> GpuDecodeCost: ...


class LiveTrials:
    """Runs each trial on the replicas, at most once, and keeps its result in the trial cache."""

    def __init__(
        self,
        pool: ReplicaPool,
        job: ResolvedJob,
        workload: messages.Workload,
        cache: TrialCache,
        emit: EventSink,
        *,
        whole_slices: bool = False,
        cache_failures: bool = True,
    ) -> None:
        """`workload.plan` is the baseline. If timing that fails, the job is at fault and the error is raised.

        With `whole_slices`, no timing trial makes do with a part of a slice.
        """
        self._pool = pool
        self._job = job
        self._workload = workload
        self._cache = cache
        self._emit = emit
        self._whole_slices = whole_slices
        self._cache_failures = cache_failures
        self._prepared_at: int | None = None  # the pool's count of restarts
        self._results: dict[str, TrialResult] = {}
        self.charged_seconds = 0.0
        self.elapsed_seconds = 0.0

    def time(self, plan: Plan, attempt: int = 0) -> Timing:
        """Returns the times for a whole slice, also if the trial had only a part of one."""
        timing = self._time(plan, attempt)
        images, size = self._trial_images(plan), self._job.recipe.slice_size
        # One cost serves all plans, so that its noise cannot favour any of them.
        if images < size and (cost := self.slice_cost(self._workload.plan)):
            return timing.for_slice_size(size, images, cost)
        return timing

    def slice_cost(self, plan: Plan) -> SliceCost | None:
        """Returns None if the run is too short for the measurement, or if that fails."""
        timing = self._time(plan, 0)
        seconds = min(run_seconds(self._job, plan, timing))
        if not (request := slice_timing(self._job, plan, max(timing.best_image_seconds), seconds)):
            return None
        key = f"slice cost {_plan_key(request.plan)}"
        measure = functools.partial(measure_slice_cost, self._pool, request, self._emit)
        try:
            return self._result(key, request.plan, SliceCost, measure, baseline_may_fail=True)
        except TrialError:
            return None

    def compute_profile(self, plan: Plan) -> ComputeProfile | None:
        """Returns None if the run is too short for the measurement, or if that fails."""
        timing = self._time(plan, 0)
        seconds = min(run_seconds(self._job, plan, timing))
        if not (request := slice_profiling(self._job, plan, max(timing.best_image_seconds), seconds)):
            return None
        key = f"compute profile {_plan_key(request.plan)} {request.images}"
        measure = functools.partial(profile_compute, self._pool, request, self._emit)
        try:
            return self._result(key, request.plan, ComputeProfile, measure, baseline_may_fail=True)
        except TrialError:
            return None

    def _time(self, plan: Plan, attempt: int) -> Timing:
        images = self._trial_images(plan)

        def measure() -> Timing:
            replies = self._pool.request_all(messages.TimeSteps(plan, images), self._emit)
            slices = zip(*(reply.slices for reply in replies), strict=True)
            return Timing(
                image_seconds=[[seconds / images for seconds in step] for step in slices],
                update=list(map(max, zip(*(reply.update for reply in replies), strict=True))),
                # The last replica to arrive waits for nobody, so its time is the all-reduce alone.
                all_reduce=list(map(min, zip(*(reply.all_reduce for reply in replies), strict=True))),
                first_step=max(reply.warm_up for reply in replies),
            )

        return self._result(f"time {_plan_key(plan)} {images} {attempt}", plan, Timing, measure)

    def errors(self, plan: Plan, truth: Plan) -> RelativeErrors:
        def measure() -> RelativeErrors:
            model = self._job.model_facts
            if plan.compile:  # another shape would be compiled to another graph
                images = self._trial_images(plan)
            else:
                images = 2 if model.needs_two_images or model.flops < 1e9 else 1
                images = max(images, min(model.min_trial_images, self._job.recipe.slice_size))
            replies = self._pool.request_all(messages.CompareNumerics(plan, truth, images), self._emit)
            return RelativeErrors(max(r.outputs for r in replies), max(r.gradient for r in replies))

        # Another C++ compiler builds other kernels, which have to be checked again.
        key = f"errors {_plan_key(plan)} {_plan_key(truth)} {' '.join(compiler_command())}"
        return self._result(key, plan, RelativeErrors, measure, baseline_may_fail=True)

    def int8_error(self, plan: Plan) -> float:
        """It depends on the weights and the data: images that are much alike leave less room for an error."""
        request = messages.CompareInt8(plan, INT8_CHECK_IMAGES)
        model, init = self._job.recipe.model, self._job.recipe.init
        key = f"int8 error {(model.pretrained, init.path)!a} {self._cache.data_key} {compiler_command()}"
        measure = functools.partial(self._pool.request_rank0, request, self._emit)
        return self._result(key, plan, messages.Int8Error, measure, baseline_may_fail=True).share

    def input_cost(self, plan: Plan) -> InputCost:
        cache = self._workload.cache
        key = (
            f"input {self._cache.data_key} {cache and (cache.use.holds_files, round(cache.use.hit_rate, 1))}"
        )
        measure = functools.partial(self._pool.request_rank0, messages.TimeInput(), self._emit)
        return self._result(key, plan, InputCost, measure)

    def gpu_decode_cost(self, plan: Plan) -> GpuDecodeCost:
        def measure() -> GpuDecodeCost:
            replies = self._pool.request_all(messages.TimeGpuDecode(plan), self._emit)
            return GpuDecodeCost(max(r.seconds for r in replies), max(r.error for r in replies))

        key = f"gpu decode {self._cache.data_key} {plan.replicas} {plan.loader_threads}"
        return self._result(key, plan, GpuDecodeCost, measure, baseline_may_fail=True)

    def block_seconds(self, plan: Plan) -> list[float]:
        def measure() -> _BlockTimes:
            blocks = tuple(block.modules for block in self._job.model_facts.memory.blocks)
            replies = self._pool.request_all(messages.TimeBlocks(plan, blocks), self._emit)
            return _BlockTimes(list(map(max, zip(*replies, strict=True))))

        return self._result(f"blocks {_plan_key(plan)}", plan, _BlockTimes, measure).seconds

    def _trial_images(self, plan: Plan) -> int:
        """Returns a trial's slice size: the real one where that is quick, or is compiled for the run."""
        job, baseline = self._job, self._workload.plan
        if plan.on_gpus or plan.compile or self._whole_slices:
            return job.recipe.slice_size
        # A backbone alone has no gradients, whose fixed cost would distort a small slice.
        operations = TRIAL_OPERATIONS / 2 if job.recipe.caches_features else TRIAL_OPERATIONS
        affordable = max(
            operations * baseline.threads / max(1, job.model_facts.flops),
            job.images_to_load / baseline.replicas / TRIAL_STEPS_IN_RUN,
        )
        return min(job.recipe.slice_size, max(2, job.model_facts.min_trial_images, round(affordable)))

    def _result(
        self,
        key: str,
        plan: Plan,
        result_type: type[Value],
        measure: Callable[[], Value],
        *,
        baseline_may_fail: bool = False,
    ) -> Value:
        if key not in self._results:
            must_work = not baseline_may_fail and _plan_key(plan) == _plan_key(self._workload.plan)
            result = self._cache.get(key)
            if not result or (result.failure and must_work):
                result = self._run(key, plan, measure, must_work)
            self._results[key] = result
            self.charged_seconds += result.seconds
        if failure := self._results[key].failure:
            raise TrialError(failure)
        return from_dict(result_type, self._results[key].value)

    def _run(self, key: str, plan: Plan, measure: Callable[[], Any], must_work: bool) -> TrialResult:
        stage = "planning, compiler trial" if plan.compile else "planning, trial"
        self._emit(Preparing(stage, len(self._results) + 1))
        self._prepare()  # not timed: the run would have to load the weights and first images anyway
        began = regrouping_began = time.monotonic()
        try:
            self._pool.form_group(plan, self._emit)
            while self._prepare():  # the group's links have needed new replicas
                self._pool.form_group(plan, self._emit)
            # Not charged: NCCL takes seconds to connect, which would leave no budget for the other trials.
            began = time.monotonic()
            with self._pool.startup.part("compilation") if plan.compile else contextlib.nullcontext():
                value = json.loads(json.dumps(dataclasses.asdict(measure())))  # as the cache would return it
            result = TrialResult(time.monotonic() - began, value)
            is_repeatable = True
        except ReplicaError as error:
            if must_work:
                raise
            self._pool.restart()
            where = "" if error.rank is None else f" on replica {error.rank}"
            result = TrialResult(time.monotonic() - began, failure=f"it failed{where}: {error.gist}")
            # A lost replica or a lack of memory may not happen again.
            is_repeatable = self._cache_failures and error.kind == "error"
        self.elapsed_seconds += time.monotonic() - regrouping_began
        if is_repeatable:
            self._cache.put(key, result)
        return result

    def _prepare(self) -> bool:
        """Has new replicas build the model. Returns False if they are not new."""
        if self._prepared_at == self._pool.restarts:
            return False
        self._pool.prepare(self._workload, self._emit)
        self._pool.request_all(messages.BeginTrials(self._trial_images(self._workload.plan)), self._emit)
        self._prepared_at = self._pool.restarts
        return True


def _plan_key(plan: Plan) -> str:
    """Returns the parts of a plan that a trial depends on, as text."""
    devices = ",".join(assignment.device for assignment in plan.assignments)
    parts = [devices, str(plan.threads), plan.precision, plan.layout, plan.exchange]
    parts += [option.field for option in enabled_switches(plan) if option.affects_step]
    if plan.low_memory:
        parts.append("low memory")
    if plan.checkpointed_blocks:
        parts.append(f"checkpointing {zlib.crc32(ascii(plan.checkpointed_blocks).encode()):x}")
    return "/".join(parts)


def run_seconds(job: ResolvedJob, plan: Plan, timing: Timing, *, pool_replicas: bool = False) -> list[float]:
    """Returns estimates of the whole run's time, one from each step of a trial.

    With `pool_replicas` there is one from each step of each replica, as if all were as fast as that one.
    """
    slices = len(job.recipe.slices)
    if pool_replicas:
        rounds = math.ceil(slices / plan.replicas)
        steps = [seconds * rounds for step in timing.image_seconds for seconds in step]
    else:
        if plan.rebalance:
            shares = balanced_shares(slices, timing.best_image_seconds)
        else:
            shares = equal_shares(slices, plan.replicas)
        steps = [slowest_replica_seconds(shares, step) for step in timing.image_seconds]
    overhead = (min(timing.update) + min(timing.all_reduce)) * job.recipe.steps
    if job.recipe.step.gathers:  # a trial has only first slices, which need no further passes
        further_slices = 1 - 1 / math.ceil(slices / plan.replicas)
        steps = [step * (1 + GATHER_EXTRA_SHARE * further_slices) for step in steps]
    return [step * job.images_to_load / slices + overhead for step in steps]
