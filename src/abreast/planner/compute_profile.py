"""Has the replicas profile one slice for `abreast why`, within a small share of a run's time."""

import dataclasses
import statistics

from abreast.config.plan import Plan
from abreast.engine.messages import ProfileSlice
from abreast.engine.replica_pool import ReplicaPool
from abreast.planner.job import ResolvedJob
from abreast.planner.speed_options import fastest_precision
from abreast.runs.compute_profile import ComputeProfile
from abreast.runs.events import EventSink

BUDGET_SHARE = 0.01  # of the run
MIN_BUDGET_SECONDS = 0.05
MAX_BUDGET_SECONDS = 5.0
MAX_SHARE = 0.05  # of the run, for a model whose smallest slice exceeds the budget
MAX_PASSES = 4
MIN_IMAGES = 2  # for one, torch picks other kernels

DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def slice_profiling(
    job: ResolvedJob, plan: Plan, image_seconds: float, run_seconds: float
) -> ProfileSlice | None:
    """Returns the request that a run of this length can afford, or None if there is none.

    `image_seconds` is the known time of one image's forward and backward pass.
    """
    if plan.low_memory or plan.sharded or plan.device_kind == "mps" or not image_seconds:
        return None
    size, seconds = job.recipe.slice_size, 2 * image_seconds  # a warm-up, and one profiled pass
    budget = min(max(MIN_BUDGET_SECONDS, BUDGET_SHARE * run_seconds), MAX_BUDGET_SECONDS)
    # Whether a GPU waits for kernel launches shows only at the real size.
    least = max(MIN_IMAGES, job.model_facts.min_trial_images)
    images = size if plan.on_gpus else min(size, max(least, int(budget / seconds)))
    if images * seconds > max(budget, MAX_SHARE * run_seconds):
        return None
    # The compiler and CUDA graphs erase the boundaries between layers.
    eager = dataclasses.replace(
        plan, compile=False, graphs=False, cudnn_benchmark=plan.cudnn_benchmark and not plan.compile
    )
    passes = min(max(1, int(budget / (images * image_seconds)) - 1), MAX_PASSES)
    return ProfileSlice(eager, images, passes, DTYPES[fastest_precision(job.machine, job.devices)])


def profile_compute(pool: ReplicaPool, request: ProfileSlice, emit: EventSink) -> ComputeProfile:
    """All replicas work at once, as they do in training. Returns the first's profile, with the mean peaks."""
    profiles = [profile for profile in pool.request_all(request, emit) if profile]
    if not profiles:
        return ComputeProfile({}, (), 0, 0, "", {})
    peaks = {
        dtype: statistics.fmean(profile.peaks.get(dtype, peak) for profile in profiles)
        for dtype, peak in profiles[0].peaks.items()
    }
    return dataclasses.replace(profiles[0], peaks=peaks)
