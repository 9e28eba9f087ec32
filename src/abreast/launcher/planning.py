"""Making the plan for a resolved job: by trials where those can be run, and otherwise by rules.

A trial of the chosen plan also times the model's blocks, for the table that `--log-placement` shows.
"""

import dataclasses
import math
from collections.abc import Callable

from abreast.config.errors import InputError, ReplicaError, RunError
from abreast.config.plan import Decision, Plan, PlanOverrides
from abreast.config.settings import build
from abreast.config.train_config import TrainConfig
from abreast.data.cache import WHOLE_DATA, SharedCache
from abreast.data.resolution import cache_demand
from abreast.engine.messages import Workload
from abreast.engine.replica_pool import ReplicaPool
from abreast.models.facts import Block
from abreast.planner.compilation import input_shapes
from abreast.planner.job import ResolvedJob
from abreast.planner.loader_workers import with_loader_workers
from abreast.planner.memory import (
    block_bytes,
    memory_budget,
    memory_strategy_text,
    plans_that_fit,
    weight_scale,
)
from abreast.planner.numerics import check_kernels, kernels_to_check
from abreast.planner.rules import (
    choose_plan,
    with_cudnn_benchmark,
    with_prefetching,
    with_renderers,
    with_resident_data,
    with_validation_device,
)
from abreast.planner.slice_size import max_slice_size
from abreast.planner.speed_options import Context, switch_named
from abreast.planner.trials import LiveTrials, TrialCache, run_seconds
from abreast.planner.tuner import Tuner, baseline_plan
from abreast.runs.checkpoints import Checkpoint
from abreast.runs.compute_profile import ComputeProfile
from abreast.runs.events import EventSink
from abreast.runs.placement import Placement, Spot, Transfer
from abreast.runs.records import ModelSize, PlanRecord, SliceCost, StoredOverrides

# What --time must leave, for any trials of speed and for the profile that only `abreast why` reads.
MIN_SECONDS_TO_TUNE, MIN_SECONDS_TO_PROFILE = 30.0, 200.0

# Sets up trials whose replicas are built for the given baseline plan.
TrialsFactory = Callable[[Plan], LiveTrials]


@dataclasses.dataclass(frozen=True)
class PlanningResult:
    """A plan, with the decisions that led to it."""

    plan: Plan
    decisions: tuple[Decision, ...] = ()
    trial_seconds: float = 0.0  # that the trials took
    slice_cost: SliceCost | None = None
    compute_profile: ComputeProfile | None = None

    def record(self, config: TrainConfig, job: ResolvedJob) -> PlanRecord:
        """Returns what plan.json holds. It names no other programs, since run folders get shared."""
        gpus = tuple(
            dataclasses.replace(gpu, status=gpu.status and dataclasses.replace(gpu.status, processes=None))
            for gpu in job.machine.gpus
        )
        model, context = job.model_facts, Context.of(config.plan, job)
        can_compile = not switch_named("compile").obstacle(context)
        shapes = input_shapes(job.recipe, context.image_shapes) if can_compile else 0
        return PlanRecord(
            **vars(self.plan),
            overrides=build(StoredOverrides, config.plan_and_run()),
            decisions=self.decisions,
            machine=dataclasses.replace(job.machine, gpus=gpus),
            devices=job.devices.count,
            model=ModelSize(
                model.trained_bytes, model.trains_batch_norm, max_slice_size(job, self.plan), shapes
            ),
            slice_cost=self.slice_cost,
            compute_profile=self.compute_profile,
            cache_bytes=cache_demand(job.recipe, job.data_facts).size,
        )


def make_plan(
    pool: ReplicaPool,
    overrides: PlanOverrides,
    job: ResolvedJob,
    cache: SharedCache | None,
    emit: EventSink,
    resumed: Checkpoint | None = None,
    max_seconds: float = math.inf,
) -> PlanningResult:
    """Returns the plan for the rest of a run. Any trials that it needs are run on the pool's replicas."""
    fitting = _plans_by_rule(overrides, job)
    by_rule = fitting[0]
    step = resumed.step if resumed else job.recipe.first_step or job.recipe.init.step
    steps_left = job.recipe.steps - step
    has_fp64 = by_rule.device_kind != "mps"  # the numerical check needs it
    if overrides.exact or steps_left <= 0 or not has_fp64:
        return PlanningResult(by_rule)
    is_tuned = max_seconds >= MIN_SECONDS_TO_TUNE if overrides.tune is None else overrides.tune

    def trials_from(baseline: Plan) -> LiveTrials:
        workload = Workload(baseline, job.recipe, job.dataset, cache, resumed.path if resumed else None)
        # Without tuning, no timing trial shows first that the job itself works. So a failure may be a bug
        # in the user's loss, say, which must not count against the kernels once it is fixed.
        return LiveTrials(
            pool, job, workload, trial_cache, emit, whole_slices=baseline.low_memory, cache_failures=is_tuned
        )

    trial_cache = TrialCache(job, refresh=bool(overrides.tune))
    if not is_tuned:
        with pool.startup.part("kernel checks"):
            return _with_checked_kernels(by_rule, overrides, job, trials_from)
    if by_rule.low_memory:  # the trials of the speed options would not fit
        with pool.startup.part("trials"):
            return _fastest_that_fits(pool, fitting, job, trials_from)
    # --compile is left out of the trials, each of which would run the compiler again.
    baseline = dataclasses.replace(baseline_plan(by_rule, overrides), compile=False)
    trials = trials_from(baseline)
    rest_of_job = dataclasses.replace(job, recipe=dataclasses.replace(job.recipe, steps=steps_left))
    tuner = Tuner(baseline, overrides, rest_of_job, trials, cache.use if cache else WHOLE_DATA, max_seconds)
    try:
        with pool.startup.part("trials"):
            tuner.tune()
    except ReplicaError as error:
        if error.kind != "memory" or baseline.precision == by_rule.precision:
            raise
        pool.restart()  # a slice that does not fit in fp32 may well fit in half the bytes
        overrides = dataclasses.replace(overrides, precision=by_rule.precision)
        return make_plan(pool, overrides, job, cache, emit, resumed, max_seconds)
    plan = dataclasses.replace(tuner.plan, compile=tuner.plan.compile or by_rule.compile)
    if tuner.host_keeps_up:  # and then augmentation costs the GPU nothing
        overrides = overrides.with_defaults({"resident": False})
    overrides = overrides.with_defaults({"loader_workers": plan.loader_workers})
    plan = _completed(plan, overrides, job, tuner.images_per_second)
    # Once CUDA's tracing has been on, it may slow every later kernel launch. So a GPU is profiled at the end.
    profiles_now = not plan.on_gpus and max_seconds >= MIN_SECONDS_TO_PROFILE
    with pool.startup.part("profiling"):
        slice_cost = trials.slice_cost(tuner.plan)
        profile = trials.compute_profile(tuner.plan) if profiles_now else None
    return PlanningResult(plan, tuple(tuner.decisions), trials.elapsed_seconds, slice_cost, profile)


def plan_by_rule(overrides: PlanOverrides, job: ResolvedJob) -> Plan:
    """Returns the plan that the flags and the rules of thumb give, without any trial or check."""
    return _plans_by_rule(overrides, job)[0]


def _plans_by_rule(overrides: PlanOverrides, job: ResolvedJob, max_replicas: int | None = None) -> list[Plan]:
    """Returns the plans by rule that fit in memory, the likely fastest first."""
    work_items = max_replicas or len(job.recipe.slices)
    plan = choose_plan(overrides, job.machine, job.devices, job.model_facts, work_items, job.recipe)
    plan = with_cudnn_benchmark(plan, job)
    budget = memory_budget(plan, overrides, job)
    try:
        fitting = plans_that_fit(plan, overrides, job, budget)
    except InputError as refusal:
        if plan.on_gpus or overrides.replicas or plan.replicas == 1 or budget == overrides.memory_limit:
            raise
        try:  # a CPU's replicas divide one memory, so fewer may fit
            return _plans_by_rule(overrides, job, plan.replicas // 2)
        except InputError:
            raise refusal from None
    return [_completed(each, overrides, job) for each in fitting]


def _with_checked_kernels(
    plan: Plan, overrides: PlanOverrides, job: ResolvedJob, trials_from: TrialsFactory
) -> PlanningResult:
    """Drops those of our kernels that a rule has switched on and that fail the numerical check."""
    options = kernels_to_check(plan, overrides, job.model_facts)
    if not options:
        return PlanningResult(plan)
    baseline = dataclasses.replace(plan, compile=False)  # the check would run the compiler once more
    for option in options:
        baseline = option.set_in(baseline, False)
    trials = trials_from(baseline)
    decisions = []
    for option, decision in check_kernels(trials, baseline, options):
        plan = option.set_in(plan, False)
        decisions.append(decision)
    return PlanningResult(plan, tuple(decisions), trials.elapsed_seconds)


def _fastest_that_fits(
    pool: ReplicaPool, plans: list[Plan], job: ResolvedJob, trials_from: TrialsFactory
) -> PlanningResult:
    """Chooses between activation checkpointing and sharding by timing each, if both fit."""
    decisions = [
        Decision("trials of precision and layout", False, reason="memory is tight, so those are by rule")
    ]
    if len(plans) == 1:
        return PlanningResult(plans[0], tuple(decisions))
    seconds: dict[Plan, float] = {}
    trial_seconds = 0.0
    for plan in plans:
        trials = trials_from(plan)
        try:
            seconds[plan] = min(run_seconds(job, plan, trials.time(plan)))
        except RunError as error:
            pool.restart()
            cause = error.gist if isinstance(error, ReplicaError) else error
            decisions.append(Decision(memory_strategy_text(plan), False, reason=f"it failed: {cause}"))
        trial_seconds += trials.elapsed_seconds
    best, *slower = sorted(seconds, key=lambda plan: seconds[plan]) or plans[:1]
    for plan in slower:
        decisions.append(Decision(memory_strategy_text(plan), False, seconds[best] / seconds[plan], "slower"))
    return PlanningResult(best, tuple(decisions), trial_seconds)


def _completed(
    plan: Plan, overrides: PlanOverrides, job: ResolvedJob, images_per_second: float | None = None
) -> Plan:
    """Adds the parts of a plan that depend on the rest: resident data, renderers, background validation."""
    plan = with_prefetching(plan, overrides, job.dataset)
    plan = with_resident_data(plan, overrides, job)
    plan = with_loader_workers(plan, overrides, job)
    plan = with_renderers(plan, overrides, job, images_per_second)
    return with_validation_device(plan, overrides, job)


def measure_placement(pool: ReplicaPool, workload: Workload, job: ResolvedJob, emit: EventSink) -> Placement:
    """Measures each block's time, and estimates its memory and what a step transfers."""
    plan, recipe = workload.plan, job.recipe
    trials = LiveTrials(pool, job, workload, TrialCache(job), emit, whole_slices=True)
    step_seconds = min(run_seconds(job, plan, trials.time(plan))) / recipe.steps
    rows = tuple(
        Spot(
            block.name or recipe.model.name,
            _devices_text(plan),
            seconds,
            block_bytes(block, plan, recipe, job.model_facts),
            _memory_savings_text(block, plan),
        )
        for block, seconds in zip(job.model_facts.memory.blocks, trials.block_seconds(plan), strict=True)
    )
    summary = f"Times and memory are for a slice of {recipe.slice_size}."
    if plan.replicas > 1:
        summary = f"Every block is on each of {plan.replicas} replicas. {summary}"
    return Placement(rows, _transfers(plan, job), step_seconds, summary=summary)


def _devices_text(plan: Plan) -> str:
    names = list(dict.fromkeys(assignment.device for assignment in plan.assignments))
    return ", ".join(names) if len(names) <= 4 else f"{names[0]} to {names[-1]}"


def _memory_savings_text(block: Block, plan: Plan) -> str:
    words = []
    if plan.sharded and block.parameter_bytes:
        words.append("sharded")
    if block.modules in plan.checkpointed_blocks:
        words.append("activation checkpointing")
    return ", ".join(words)


def _transfers(plan: Plan, job: ResolvedJob) -> tuple[Transfer, ...]:
    """Returns what one replica receives in a step."""
    recipe, model = job.recipe, job.model_facts
    slices = math.ceil(len(recipe.slices) / plan.replicas)
    remote_share = (1 - 1 / plan.replicas) * weight_scale(plan)  # of the fp32 size of the weights
    transfers = []

    def add(what: str, source: str, size: float) -> None:
        if size:
            transfers.append(Transfer(what, source, "each replica", round(size)))

    if plan.on_gpus and not plan.resident:
        add(
            "images",
            "the host",
            (model.sample_bytes or recipe.image.decoded_bytes) * recipe.slice_size * slices,
        )
    if plan.sharded:  # each slice gathers the weights for both passes, and scatters its gradient once
        add("weights", "the others", 2 * slices * remote_share * model.parameter_bytes)
    gradients = remote_share * model.trained_bytes * (slices if plan.sharded else 2)
    add("gradients", "the others", gradients / 2 if plan.bf16_gradients else gradients)
    return tuple(transfers)
