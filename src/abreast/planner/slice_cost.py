"""Measures a slice's fixed cost and its cost for each image, within a small share of a run's time."""

import dataclasses
import statistics

from abreast.config.plan import Plan
from abreast.engine.messages import TimeSlices
from abreast.engine.replica_pool import ReplicaPool
from abreast.planner.job import ResolvedJob
from abreast.planner.slice_size import max_slice_size
from abreast.runs.events import EventSink
from abreast.runs.records import SliceCost

BUDGET_SHARE = 0.02  # of the run
MIN_BUDGET_SECONDS = 0.6
MAX_BUDGET_SECONDS = 3.0
MAX_SHARE = 0.05  # of the run, for a model whose smallest slices exceed the budget
MIN_PASSES = 2  # for each size. The first is a warm-up, which counts only if it happens to be the fastest
MAX_PASSES = 8
SIZE_RATIO = 4  # the further apart the two sizes are, the less the noise tilts the line through them
MIN_LARGE_SIZE = 4  # so that the small slice has two images: for one, torch picks other kernels
MIN_CONTENTION = 1.1  # two short timings may differ by less than this by chance


def slice_timing(job: ResolvedJob, plan: Plan, image_seconds: float, run_seconds: float) -> TimeSlices | None:
    """Returns the timing that a run of this length can afford, or None if there is none.

    `image_seconds` is the known time of one image's forward and backward pass.
    """
    # Cached features pass through the backbone and the head apart, so one cost cannot describe them.
    if plan.low_memory or plan.sharded or job.recipe.augment.views or not image_seconds:
        return None
    budget = min(max(MIN_BUDGET_SECONDS, BUDGET_SHARE * run_seconds), MAX_BUDGET_SECONDS)
    large_timings = 1 if plan.replicas == plan.machines else 2  # the second is on one replica alone
    affordable = int(budget / (MIN_PASSES * (large_timings + 1 / SIZE_RATIO) * image_seconds))
    size, smallest = job.recipe.slice_size, 2 if job.model_facts.needs_two_images else 1
    smallest = max(smallest, job.model_facts.min_trial_images)
    least = max(2 * smallest, min(size, MIN_LARGE_SIZE))
    if affordable < least:
        if MIN_PASSES * (large_timings + 1 / 2) * least * image_seconds > MAX_SHARE * run_seconds:
            return None
        affordable = least
    if plan.on_gpus:
        # A GPU's time is flat until it is full, so small slices say nothing of the slice that one GPU alone
        # would take. Half of what should fit leaves room for an error in that estimate.
        large = min(max(job.recipe.batch_size, SIZE_RATIO * size), max_slice_size(job, plan) // 2, affordable)
    else:  # a larger slice than the run's would raise its peak memory
        large = min(2 * smallest, max_slice_size(job, plan), affordable)
    if large >= 2 * size:
        small = size
    else:
        large = min(size, affordable)
        small = max(2 if large >= MIN_LARGE_SIZE else 1, smallest, large // SIZE_RATIO)
    if large < 2 * small:
        return None
    # If all of the time is the fixed cost, the small slice takes as long as the run's.
    passes = int(budget / (image_seconds * (large_timings * max(size, large) + size)))
    # Another shape would be compiled or benchmarked anew, for far longer than all of the budget.
    plan = dataclasses.replace(plan, compile=False, cudnn_benchmark=False)
    return TimeSlices(plan, (small, large), min(max(MIN_PASSES, passes), MAX_PASSES))


def measure_slice_cost(pool: ReplicaPool, request: TimeSlices, emit: EventSink) -> SliceCost:
    """Has all replicas time their prepared model at once, as they train, and then one of them alone."""
    replies = pool.request_all(request, emit)
    cost = SliceCost.fit({n: statistics.median(reply[n] for reply in replies) for n in request.sizes})
    if len(replies) == 1:
        return cost
    large = max(request.sizes)
    alone = pool.request_rank0(dataclasses.replace(request, sizes=(large,)), emit)
    contention = replies[0][large] / alone[large]
    return dataclasses.replace(cost, contention=contention) if contention >= MIN_CONTENTION else cost
