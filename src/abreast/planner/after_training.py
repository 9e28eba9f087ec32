"""Makes the measurements for `abreast why` that no trial has made, on the model that a run has just saved.

That needs no second model, and cannot change the run's result.
"""

import math
from typing import NamedTuple

from abreast.config.errors import InputError, RunError
from abreast.config.plan import Plan
from abreast.engine.messages import BeginTrials
from abreast.engine.replica_pool import ReplicaPool
from abreast.planner.compute_profile import profile_compute, slice_profiling
from abreast.planner.job import ResolvedJob
from abreast.planner.slice_cost import measure_slice_cost, slice_timing
from abreast.runs.compute_profile import ComputeProfile
from abreast.runs.events import TimesReported
from abreast.runs.ledger import mean_times
from abreast.runs.records import SliceCost

MIN_COMPUTE_SECONDS = 0.2  # of a whole run. Below this, profiling would take about as long again


class ModelMeasurements(NamedTuple):
    slice_cost: SliceCost | None
    compute_profile: ComputeProfile | None


def measure_after_training(
    pool: ReplicaPool,
    job: ResolvedJob,
    plan: Plan,
    reported: TimesReported,
    known: ModelMeasurements,
    *,
    is_asked: bool = False,
) -> ModelMeasurements:
    """Adds to what is `known` as much as the run's length affords. A failure only leaves the rest unknown.

    With `is_asked`, the user is waiting for the profile, so that gets the budget of a long run.
    """
    (cost, profile), mean = known, mean_times(reported.times)
    image_seconds = (mean.features or mean.slices) / max(1, mean.images)
    seconds = sum(mean.ledger.values())
    timing = None if cost else slice_timing(job, plan, image_seconds, seconds)
    profiling = None
    if not profile and (is_asked or mean.slices >= MIN_COMPUTE_SECONDS):
        profiling = slice_profiling(job, plan, image_seconds, math.inf if is_asked else seconds)
    try:
        if timing or profiling:
            pool.request_all(BeginTrials(1), lambda _: None)
        if timing:
            cost = measure_slice_cost(pool, timing, lambda _: None)
        if profiling:
            profile = profile_compute(pool, profiling, lambda _: None)
    except (InputError, RunError):  # the training has succeeded, and `why` says what it does not know
        pool.restart()
    return ModelMeasurements(cost, profile)
