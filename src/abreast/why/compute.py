"""Checks on compute time: an oversubscribed CPU, unused devices, and features that could be cached."""

import math
from collections.abc import Iterator
from typing import cast

from abreast.config.wording import count
from abreast.planner.slice_size import HIGH_FIXED_SHARE, scaled_batch
from abreast.tasks.table import task_spec
from abreast.why.contention import STOP_OTHER_PROGRAMS, other_programs
from abreast.why.finding import MIN_SHARE, Finding, RemedySettings, ScoredFinding, flag_finding
from abreast.why.measurements import RunMeasurements

THREAD_EFFICIENCY = 0.8  # the throughput of one replica with N threads, relative to N replicas with one
CONTENTION_SHARE = 0.2  # the CPU is oversubscribed if threads wait for a core for this share of the time


def min_slice_size(run: RunMeasurements) -> int:
    """Batch norm in training mode needs two images."""
    return 2 if run.plan.model.updates_norm_stats else 1


def is_oversubscribed(run: RunMeasurements) -> bool:
    """Whether the replicas compete for cores, with each other, with other programs or with renderers.

    They are then delayed at random, so their times say nothing about their speed or their links.
    """
    renderers_compete = not run.plan.on_gpus and run.mean.render_cpu >= CONTENTION_SHARE * run.seconds
    return _has_cpu_contention(run) or renderers_compete


def _has_cpu_contention(run: RunMeasurements) -> bool:
    if run.plan.on_gpus:
        return False
    if _threads_per_machine(run) > run.plan.machine.usable_cores:  # the OS picks which replicas wait
        return max(times.cpu_wait for times in run.rank_times) >= CONTENTION_SHARE * run.seconds
    return _wait_for_other_programs(run) >= CONTENTION_SHARE * run.seconds


def _threads_per_machine(run: RunMeasurements) -> int:
    return run.plan.replicas * run.plan.threads // run.plan.machines


def _wait_for_other_programs(run: RunMeasurements) -> float:
    """Returns the least that any replica waited for a core, not counting our loader threads and renderers."""
    return min(
        times.cpu_wait - (times.cpu if run.plan.prefetch_threads else 0.0) - times.render_cpu
        for times in run.rank_times
    )


def oversubscribed_cpu(run: RunMeasurements) -> Iterator[ScoredFinding]:
    plan = run.plan
    if not _has_cpu_contention(run):
        # A replica that others keep waiting long in its only thread is a straggler. That leaves these cases.
        is_other_case = plan.on_gpus or plan.threads > 1 or (run.load and run.load.stolen > run.load.others)
        for scored in other_programs(run, threads=plan.threads, on_cpu=not plan.on_gpus):
            if is_other_case or scored.lost < MIN_SHARE * run.seconds:
                yield scored
        return
    threads, cores = _threads_per_machine(run), plan.machine.usable_cores
    if threads <= cores:
        lost = _wait_for_other_programs(run)
        text = (
            "The CPU is oversubscribed: other programs kept each replica waiting for a core "
            f"{run.percent(lost)} of the time."
        )
        yield ScoredFinding(lost, Finding("compute", text, STOP_OTHER_PROGRAMS, run.gain(lost)))
        return
    lost = max(times.cpu_wait for times in run.rank_times)
    text = (
        f"The CPU is oversubscribed: {threads} compute threads share {count(cores, 'core')}, and wait for a "
        f"core up to {run.percent(lost)} of the time."
    )
    slices = len(run.recipe.slices)
    replicas = min(cores, slices)
    gain = None
    if plan.threads == 1:  # several threads also spin while they wait for each other, which is not measured
        busy = sum(
            times.slice_seconds - times.cpu_wait * times.slice_seconds / run.seconds
            for times in run.rank_times
        )
        after = busy * math.ceil(slices / replicas) / slices / (cores // replicas)
        gain = run.gain(run.mean.slice_seconds + run.mean.peers + run.mean.exchange - after)
    settings: RemedySettings = {"replicas": replicas, "threads": 1 if plan.exact else cores // replicas}
    yield ScoredFinding(lost, flag_finding("compute", text, settings, "one thread per core", gain))


def unused_devices(run: RunMeasurements) -> Iterator[ScoredFinding]:
    """Finds GPUs or cores that have no replica, because of --replicas or because there are too few slices."""
    plan, recipe = run.plan, run.recipe
    if plan.machines > 1 or plan.replicas >= plan.devices or is_oversubscribed(run):
        return
    devices, slices = plan.devices, len(recipe.slices)
    noun = "GPU" if plan.on_gpus else "core"
    in_use = plan.replicas * (1 if plan.on_gpus or plan.threads == 1 else plan.threads * THREAD_EFFICIENCY)
    # More GPUs load no faster.
    divisible = run.mean.slice_seconds - run.mean.input if plan.on_gpus else run.mean.slice_seconds
    lost = divisible * (1 - in_use / devices)

    settings: RemedySettings
    if slices >= devices:
        if plan.overrides.replicas and plan.replicas * plan.threads < devices:
            text = f"Only {plan.replicas} of {devices} {noun}s are used, because of --replicas."
            settings = {"replicas": devices, "threads": 1}
            finding = flag_finding("compute", text, settings, "use all of them", run.gain(lost))
            yield ScoredFinding(lost, finding)
        return
    if (idle := devices - plan.replicas * (1 if plan.on_gpus else plan.threads)) > 0:
        result = f"{idle} of {devices} {noun}s are idle"
    else:
        result = f"{devices} cores share {count(plan.replicas, 'replica')}, which is slower than one per core"
    text = (
        f"The batch of {recipe.batch_size} is too small to split: it is {count(slices, 'slice')}, "
        f"so {result}."
    )
    effect = f"one slice per {noun}"
    # Each device would still pay the fixed cost of one slice. If that is high, only a larger batch helps.
    if recipe.batch_size // devices >= min_slice_size(run) and run.fixed_share < HIGH_FIXED_SHARE:
        settings = {"slice_size": math.ceil(recipe.batch_size / devices)}
        lost -= run.fixed_share * run.mean.slices * in_use * (1 / slices - 1 / devices)
    else:
        settings = cast(RemedySettings, scaled_batch(recipe, devices, recipe.slice_size))
        effect += ", with the learning rate scaled to match and the same number of images in total"
    finding = flag_finding("compute", text, settings, effect, run.gain(lost), changes_recipe=True)
    yield ScoredFinding(lost, finding)


def uncached_features(run: RunMeasurements) -> Iterator[ScoredFinding]:
    """Finds a frozen backbone that runs in every epoch, although its features could be computed once."""
    recipe = run.recipe
    images_never_repeat = recipe.data.frames or recipe.augment.mixup or recipe.augment.cutmix
    can_cache = task_spec(recipe.task).splits_backbone and not images_never_repeat
    if recipe.model.freeze == "backbone" and can_cache and not recipe.augment.views:
        epochs = run.images / run.train_images
        lost = run.mean.slice_seconds * (1 - 2 / epochs)
        text = f"The frozen backbone recomputes its features in each of {epochs:,.0f} epochs."
        effect = "compute the features once, for two augmented views of each image"
        finding = flag_finding("compute", text, {"views": 2}, effect, run.gain(lost), changes_recipe=True)
        yield ScoredFinding(lost, finding)
