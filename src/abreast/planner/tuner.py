"""A greedy search from the baseline plan: each option must beat the best so far, and compute the same."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence

from abreast.config.plan import Decision, Plan, PlanOverrides
from abreast.config.wording import count
from abreast.data.cache import WHOLE_DATA, CacheUse
from abreast.engine.messages import InputCost
from abreast.planner.compilation import WARM_SHARE, input_shapes
from abreast.planner.cost_model import InputModel
from abreast.planner.input_cost import (
    GPU_DECODING,
    MIN_GPU_DECODE_GAIN,
    gpu_decoding,
    larger_cache,
    run_loading,
    uncached_images,
)
from abreast.planner.job import ResolvedJob
from abreast.planner.loader_workers import measured_workers, user_code_seconds
from abreast.planner.numerics import int8_problem, numerics_problem
from abreast.planner.rules import choose_plan, with_replicas, with_resident_data
from abreast.planner.speed_options import (
    SPEED_OPTIONS,
    Candidate,
    Context,
    Proposals,
    Proposer,
    SpeedOption,
    reference_plan,
    switch_named,
)
from abreast.planner.time_estimates import TRIALS_SHARE
from abreast.planner.trials import TrialError, Trials, run_seconds

MIN_BUDGET_SECONDS = 9.0  # for trials. With building the model a second time, that makes ten
BUDGET_SHARE = 0.035  # of the estimated run, which small trial slices overestimate: under 5% of the real run
MAX_ATTEMPTS = 3  # at timing one pair of plans
DRIFT = 0.1  # how far a machine's speed may move between two trials
MAX_UNCERTAINTY = 0.04
HOST_MARGIN = 1.3  # loader threads also take the GIL from the thread that drives the GPU


def baseline_plan(by_rule: Plan, overrides: PlanOverrides) -> Plan:
    """Returns where tuning starts: all devices, and only the numerical options that the user has given."""
    plan = reference_plan(by_rule, "fp32")
    for option in SPEED_OPTIONS:
        if option.changes_numerics and (value := option.override_in(overrides)):
            plan = option.set_in(plan, value)
    return plan


@dataclasses.dataclass(frozen=True)
class _Comparison:
    """The result of timing a plan with an option against the same plan without it."""

    gain: float
    noise: float  # how far noise could have moved the gain
    is_settled: bool  # False if it was close, and there was no time to repeat it


class Tuner:
    """Searches for the fastest plan. After `tune`, `plan` is that plan and `decisions` explain it."""

    def __init__(
        self,
        baseline: Plan,
        overrides: PlanOverrides,
        job: ResolvedJob,
        trials: Trials,
        cache_use: CacheUse = WHOLE_DATA,
        max_seconds: float = math.inf,
    ) -> None:
        """`max_seconds` is what `--time` leaves for the run."""
        self._max_seconds = max_seconds
        self._cache_use = cache_use
        self._overrides = overrides
        self._job = job
        self._trials = trials
        self._trial_seconds = 0.0  # what the next trial is expected to take
        self.plan = baseline
        self.decisions: list[Decision] = []
        self.host_keeps_up = False  # the loader threads can feed a GPU, once the images are cached

    def tune(self) -> None:
        self._trials.time(self.plan)
        self._trial_seconds = self._trials.charged_seconds
        input_cost = None if self._job.data_facts.renderer else self._trials.input_cost(self.plan)
        for propose in search_order():
            for proposal in propose(self.plan, self._overrides, self._job):
                before = self.plan
                decision = proposal if isinstance(proposal, Decision) else self._evaluate(proposal)
                if decision:
                    self._record(decision, removed=_numerical_options(before) - _numerical_options(self.plan))
        if input_cost:
            self.decisions += self._tune_input(input_cost)
            loaders_needed = HOST_MARGIN * input_cost.threaded_seconds * self.images_per_second
            self.host_keeps_up = 0 < loaders_needed < self.plan.replicas
        if len({gpu.name for gpu in self._job.devices.gpus}) > 1:  # equal devices differ only by chance
            self.plan = dataclasses.replace(
                self.plan, image_seconds=self._trials.time(self.plan).best_image_seconds
            )

    @property
    def images_per_second(self) -> float:
        return self._job.images_to_load / self._run_seconds(self.plan)

    def _record(self, decision: Decision, removed: set[str]) -> None:
        """Adds a decision, in place of earlier ones about its option or about the options that it removed."""

        def is_outdated(earlier: Decision) -> bool:
            if earlier.option == decision.option or earlier.option in removed:
                return True
            return earlier.taken and any(name in earlier.option for name in removed)  # a bundle

        self.decisions = [earlier for earlier in self.decisions if not is_outdated(earlier)]
        self.decisions.append(decision)

    def _evaluate(self, candidate: Candidate) -> Decision | None:
        """Times a candidate, and adopts its plan if that is better and passes the numerical check.

        Returns None if an option stays without a result of its own, on the strength of its bundle.
        """

        def not_adopted(reason: str, gain: float | None = None) -> Decision | None:
            return None if candidate.removes_option else Decision(candidate.option, False, gain, reason)

        if reason := self._reason_to_skip(candidate):
            return not_adopted(reason)
        with_option, without_option = candidate.plan, self.plan
        if candidate.removes_option:
            with_option, without_option = without_option, with_option
        try:
            comparison = self._compare(with_option, without_option, candidate)
            gain = comparison.gain
            if candidate.kept_unless_slower:
                option_wins = gain > 1 or not comparison.is_settled
            else:
                option_wins = gain > max(candidate.min_gain, 1 + comparison.noise)
            if candidate.removes_option and not option_wins and not comparison.is_settled:
                return None
            if option_wins and with_option.compile and not without_option.compile:
                saved_seconds = self._duration(without_option) * (1 - 1 / gain)
                if saved_seconds < self._seconds_left_to_compile(with_option):
                    return Decision(
                        candidate.option, False, gain, "the run is too short to repay the compiler"
                    )
            candidate_wins = not option_wins if candidate.removes_option else option_wins
            if candidate_wins:
                if problem := self._numerics_problem(candidate.plan):
                    return not_adopted(problem, gain)
                self.plan = candidate.plan
        except TrialError as error:
            return not_adopted(str(error))
        if option_wins:
            return Decision(candidate.option, True, gain if gain > 1 else None)
        return Decision(
            candidate.option, False, gain, "slower" if gain < 1 - comparison.noise else "no clear gain"
        )

    def _reason_to_skip(self, candidate: Candidate) -> str:
        timing = self._trials.time(self.plan)
        step_seconds = self._run_seconds(self.plan) / self._job.recipe.steps
        update = statistics.median(timing.update) / step_seconds
        all_reduce = statistics.median(timing.all_reduce) / step_seconds
        if candidate.max_saving(update, all_reduce) <= 1 - 1 / candidate.min_gain:
            return "too little to gain"
        has_time = self._has_time_for(self._trial_seconds + candidate.extra_seconds)
        if candidate.always_tried or (has_time and not candidate.must_repay_trial):
            return ""
        slice_seconds = self._duration(self.plan) * (1 - update - all_reduce)
        if slice_seconds * (1 - 1 / candidate.likely_gain) > self._trial_seconds + candidate.extra_seconds:
            return ""
        return "the run is too short to repay a trial"

    def _seconds_left_to_compile(self, plan: Plan) -> float:
        """The trial has compiled one shape, and torch has cached its code."""
        shapes = input_shapes(self._job.recipe, self._job.image_shapes)
        return self._trials.time(plan).first_step * (WARM_SHARE + shapes - 1)

    def _compare(self, with_option: Plan, without_option: Plan, candidate: Candidate) -> _Comparison:
        """Times both plans in turn, and repeats that if the result is close to the candidate's `min_gain`.

        Other programs can only slow a step down, so the fastest step of each plan counts.
        """
        pool_replicas = with_option.assignments == without_option.assignments and not with_option.on_gpus
        seconds: dict[Plan, list[float]] = {without_option: [], with_option: []}
        for attempt in range(1, MAX_ATTEMPTS + 1):
            for plan, samples in seconds.items():
                before = self._trials.charged_seconds
                timing = self._trials.time(plan, attempt - 1)
                samples += run_seconds(self._job, plan, timing, pool_replicas=pool_replicas)
                if charged := self._trials.charged_seconds - before:
                    self._trial_seconds = min(self._trial_seconds, charged)
            gain = min(seconds[without_option]) / min(seconds[with_option])
            noise = math.hypot(*map(_uncertainty, seconds.values()))
            if attempt == 1 and candidate.must_repay_trial and gain < candidate.min_gain:
                continue  # to lose so large a gain to one busy moment would cost more than another attempt
            # A machine also drifts between trials, which the spread within one trial does not show.
            if abs(gain - candidate.min_gain) > 2 * noise + DRIFT / attempt**2:
                break
            if attempt < MAX_ATTEMPTS and not self._has_time_for(3 * self._trial_seconds):
                return _Comparison(gain, noise, is_settled=False)
        return _Comparison(gain, noise, is_settled=True)

    def _numerics_problem(self, plan: Plan) -> str:
        if _numerical_options(plan) == _numerical_options(self.plan):
            return ""
        if plan.int8 and not self.plan.int8:
            return int8_problem(self._trials, plan)
        return numerics_problem(self._trials, plan)

    def _tune_input(self, cost: InputCost) -> Iterator[Decision]:
        """Decides on the image cache and the loader's threads and workers, without further trials."""
        job, cold, hit_rate = self._job, cost.cold, self._cache_use.hit_rate
        if self.plan.cache and self._overrides.cache_size is None and not job.recipe.augment.random_dataset:
            gain = 1 / (
                1 - hit_rate + hit_rate * cost.cached_seconds / (cold.read + cold.decode + cold.augment)
            )
            self.plan = dataclasses.replace(self.plan, cache=gain > 1)
            yield Decision(
                "loading from the cache", self.plan.cache, gain, "" if self.plan.cache else "slower"
            )
        self.plan = dataclasses.replace(self.plan, loader_workers=self._overrides.loader_workers or 0)
        if self._overrides.loader_threads is not None or self.plan.loader_workers:
            return
        plan = self.plan
        images = job.images_to_load / plan.replicas
        is_cached = plan.cache and not job.recipe.augment.random_dataset
        uncached = uncached_images(job, hit_rate) / plan.replicas if is_cached else images
        model = InputModel(
            loading=run_loading(cost, images, uncached),
            images=images,
            slice_size=job.recipe.slice_size,
            compute_seconds=self._run_seconds(plan),
            cores=max(1, job.machine.usable_cores // plan.replicas),
            on_gpu=plan.on_gpus,
            user_code_seconds=user_code_seconds(
                job.recipe, read=uncached * cold.read, augment=images * min(cold.augment, cost.cached_seconds)
            ),
        )
        threads = model.best_threads(plan.loader_threads)
        workers = yield from measured_workers(plan, self._overrides, job, model, threads)
        if workers:
            self.plan = dataclasses.replace(plan, loader_workers=workers)
        elif threads > plan.loader_threads:
            self.plan = dataclasses.replace(plan, loader_threads=threads)
            gain = model.seconds(plan.loader_threads) / model.seconds(threads)
            yield Decision(count(threads, "loader thread"), True, gain)
        if is_cached:
            yield from larger_cache(job, self._cache_use, cost, model)
        yield from self._try_gpu_decoding(model)

    def _try_gpu_decoding(self, model: InputModel) -> Iterator[Decision]:
        """Times decoding on the GPU, if the cores cannot keep up with it."""
        plan, overrides = self.plan, self._overrides
        host_seconds = model.seconds(plan.loader_threads)
        if not plan.on_gpus or host_seconds < MIN_GPU_DECODE_GAIN * model.compute_seconds:
            return
        if overrides.gpu_decode is not None or with_resident_data(plan, overrides, self._job).resident:
            return
        if reason := switch_named("gpu_decode").obstacle(Context.of(overrides, self._job)):
            yield Decision(GPU_DECODING, False, reason=reason)
            return
        try:
            decision = gpu_decoding(self._trials.gpu_decode_cost(plan), model, host_seconds)
        except TrialError as error:
            decision = Decision(GPU_DECODING, False, reason=str(error))
        self.plan = dataclasses.replace(plan, gpu_decode=decision.taken)
        yield decision

    def _has_time_for(self, seconds: float) -> bool:
        # The rules and int8 leave a frozen backbone's one pass little to gain, and the next run reuses it.
        least = 0.0 if self._job.recipe.caches_features else MIN_BUDGET_SECONDS
        budget = max(least, BUDGET_SHARE * self._duration(self.plan))
        return self._trials.charged_seconds + seconds <= min(budget, TRIALS_SHARE * self._max_seconds)

    def _duration(self, plan: Plan) -> float:
        return min(self._run_seconds(plan), self._max_seconds)

    def _run_seconds(self, plan: Plan) -> float:
        return min(run_seconds(self._job, plan, self._trials.time(plan)))


def _numerical_options(plan: Plan) -> set[str]:
    """Returns the names of the plan's options that bear on its numerics."""
    return {
        option.name_in(plan) for option in SPEED_OPTIONS if option.changes_numerics and option.value_in(plan)
    }


def _uncertainty(samples: Sequence[float]) -> float:
    """Returns the minimum's relative uncertainty: the gap to the next sample, unless that is an outlier."""
    fastest, *others = sorted(samples)
    return min(MAX_UNCERTAINTY, others[0] / fastest - 1) if others else MAX_UNCERTAINTY


DOMINANT_ALL_REDUCE = 0.3  # as a share of a step

# Proposes changes to the best plan so far.
SearchStep = Callable[[Plan, PlanOverrides, ResolvedJob], Proposals]


def search_order() -> list[SearchStep]:
    """Interleaves the speed options' trials with those of how the work is spread over the devices."""
    steps: list[tuple[int, SearchStep]] = [
        (0, _fewer_replicas_first),
        (10, _all_by_rule),
        (70, _fewer_replicas),
        (80, _fewer_threads),
        (90, _weights_on_host),
    ]
    for option in SPEED_OPTIONS:
        for position, propose in option.trials.items():
            steps.append((position, functools.partial(_speed_option, option, propose)))
    return [step for _, step in sorted(steps, key=lambda pair: pair[0])]


def _speed_option(
    option: SpeedOption, propose: Proposer, plan: Plan, overrides: PlanOverrides, job: ResolvedJob
) -> Proposals:
    if option.override_in(overrides) is None:
        yield from propose(option, plan, Context.of(overrides, job))


def _all_by_rule(plan: Plan, overrides: PlanOverrides, job: ResolvedJob) -> Iterator[Candidate]:
    """Proposes all that the rules would switch on, at once: a short run may have no time for a second trial.

    Small slices understate the gain, and on a busy machine one step can hide it. So the bundle stays unless
    it is shown to be no faster. Each of its parts must then beat the noise, if there is time to settle that.
    """
    # CUDA graphs have a trial of their own, so that a failed capture does not count against the rest.
    overrides = overrides.with_defaults({"graphs": False})
    by_rule = choose_plan(overrides, job.machine, job.devices, job.model_facts, 1)
    bundle, names = plan, []
    for option in SPEED_OPTIONS:
        if option.by_rule and option.value_in(by_rule) != option.value_in(plan):
            bundle = option.set_in(bundle, option.value_in(by_rule))
            names.append(option.name_in(by_rule))
    if names:
        yield Candidate(" + ".join(names), bundle, min_gain=1.0, kept_unless_slower=True, always_tried=True)


def _fewer_replicas(plan: Plan, overrides: PlanOverrides, job: ResolvedJob) -> Iterator[Candidate]:
    if overrides.replicas:
        return
    for replicas in sorted({plan.replicas // 2, 1} - {0, plan.replicas}, reverse=True):
        fewer = with_replicas(plan, dataclasses.replace(overrides, replicas=replicas), job)
        # Unless they take over the others' cores, fewer replicas each have more to compute.
        growth = plan.replicas * plan.threads / (fewer.replicas * fewer.threads)

        def max_saving(update: float, all_reduce: float, growth: float = growth) -> float:
            return 1.0 if growth <= 1 else 1 - update - growth * (1 - update - all_reduce)

        yield Candidate(count(replicas, "replica"), fewer, min_gain=1.05, max_saving=max_saving)


def _fewer_replicas_first(plan: Plan, overrides: PlanOverrides, job: ResolvedJob) -> Iterator[Candidate]:
    """Proposes fewer replicas if the all-reduce dominates a step, where it would hide every other gain."""

    def max_saving(update: float, all_reduce: float) -> float:
        return all_reduce if all_reduce > DOMINANT_ALL_REDUCE else 0.0

    for candidate in _fewer_replicas(plan, overrides, job):
        yield dataclasses.replace(candidate, max_saving=max_saving)


def _fewer_threads(plan: Plan, overrides: PlanOverrides, job: ResolvedJob) -> Iterator[Candidate]:
    if not overrides.threads and (half := plan.threads // 2):
        yield Candidate(count(half, "thread"), dataclasses.replace(plan, threads=half), min_gain=1.05)


def _weights_on_host(plan: Plan, overrides: PlanOverrides, job: ResolvedJob) -> Iterator[Candidate]:
    if overrides.exchange or overrides.bf16_gradients or plan.replicas == 1 or job.recipe.needs_whole_weights:
        return
    on_host = with_replicas(
        plan, dataclasses.replace(overrides, replicas=plan.replicas, exchange="host"), job
    )
    if not plan.on_gpus:
        on_host = dataclasses.replace(on_host, threads=plan.threads)

    def max_saving(update: float, all_reduce: float) -> float:
        saving = (1 - 1 / plan.replicas) * update  # each replica updates only its own part of the weights
        return saving + all_reduce if plan.on_gpus else saving

    yield Candidate("weights in host memory", on_host, min_gain=1.02, max_saving=max_saving)
