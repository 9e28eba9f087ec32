"""Checks on the input pipeline: loading images, copying them to the device, and rendering live frames."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from abreast.data.cache import size_flag_for
from abreast.hardware.gpu_status import expected_lanes
from abreast.planner.cost_model import InputModel
from abreast.planner.loader_workers import best_workers, max_workers, user_code_seconds
from abreast.planner.rules import MAX_RENDERERS
from abreast.runs.ledger import LoadingTimes, PhaseTimes, training_seconds
from abreast.tasks.table import task_spec
from abreast.why.finding import MIN_GAIN, MIN_SHARE, Finding, RemedySettings, ScoredFinding, flag_finding
from abreast.why.measurements import RunMeasurements

REUSE_FACTORS = (2, 4, 8)  # multiples of --reuse to consider. Beyond these, a frame adds little to training


class _Stage(NamedTuple):
    """One stage of loading, with its totals over the run."""

    name: str
    seconds: float
    images: float


class _LoadingRemedy(NamedTuple):
    """Settings that speed up loading, and the loading times, threads and workers expected with them."""

    settings: RemedySettings
    effect: str
    loading: LoadingTimes
    threads: int
    workers: int


def slow_loading(run: RunMeasurements) -> Iterator[ScoredFinding]:
    """Blames the replica that waits longest for input, since the others may only be waiting for it."""
    rank = max(range(len(run.rank_times)), key=lambda rank: run.rank_times[rank].input)
    times, plan = run.rank_times[rank], run.plan
    if not times.images or run.recipe.data.frames:
        return
    is_dataset, has_transform = run.recipe.trains_on_dataset, bool(run.recipe.augment.transform)
    reading = _Stage("your Dataset" if is_dataset else "reading files", times.read, times.reads)
    decoding = _Stage("decoding", times.decode, times.decodes)
    loaded = times.images
    if run.reused_all_features:
        loaded = min(loaded, run.recipe.augment.views * run.train_images / len(run.rank_times))
    augmenting = _Stage("your transform" if has_transform else "augmentation", times.augment, loaded)
    stages = (reading, decoding, augmenting) if run.recipe.has_images else (reading,)
    slowest = max(stages, key=lambda stage: stage.seconds)

    is_only_this_rank = times.input > 2 * min(other.input for other in run.rank_times)
    who = run.replica_name(rank) if is_only_this_rank else "Training"
    text = f"{who} waits for images {run.percent(times.input)} of the time. {_stages_text(stages, slowest)}"
    if plan.on_gpus and times.cpu > 0.7 * run.seconds * max(1, run.cores_per_replica - 1):
        text += (
            f" Loading keeps all {plan.machine.usable_cores} of the host's cores busy, so more GPUs would "
            "only wait longer."
        )

    misses = _misses_cache(run)
    if misses and plan.cache:
        text += f" After the first epoch, the cache had the pixels of {_hit_rate(run):.0%} of the images."

    def gain(loading: LoadingTimes, threads: int, workers: int = plan.loader_workers) -> float:
        now = times.slice_seconds + times.update + times.exchange
        # However fast its input, a step waits for the replica that computes longest.
        floor = (
            max(other.slice_seconds - other.input for other in run.rank_times) + times.update + times.exchange
        )
        return run.gain(now - max(_input_model(run, times, loading).seconds(threads, workers), floor))

    remedy = _loading_remedy(run, times)
    if remedy.settings and (predicted := gain(remedy.loading, remedy.threads, remedy.workers)) >= MIN_GAIN:
        finding = flag_finding("input", text, remedy.settings, remedy.effect, predicted)
    elif (slowest is reading and is_dataset) or (slowest is augmenting and has_transform):
        finding = Finding("input", text, f"Make {slowest.name} faster, or use more cores.")
    elif slowest is reading:
        finding = Finding("input", text, "Copy the data to a local disk, or pack it into one tar.")
    elif slowest is decoding and plan.cache and not (misses or plan.gpu_decode):
        cached = gain(_scaled_loading(times, reads=1.0, decodes=0.0), plan.loader_threads)
        finding = Finding("input", text, "Run it again: the decoded images are in the cache now.", cached)
    elif run.reused_all_features:
        finding = Finding("input", text, "Use more cores: each view is loaded once, to look up its features.")
    else:
        finding = Finding("input", text, "Use more cores, or a cheaper --augment or --interpolation.")
    yield ScoredFinding(times.input, finding)


def _hit_rate(run: RunMeasurements) -> float:
    """Returns the share of the images after the first epoch that were not read or decoded again."""
    loaded = sum(max(times.reads, times.decodes) for times in run.rank_times)
    later = run.images - run.train_images
    return min(1.0, max(0.0, (run.images - loaded) / later)) if later > 0 else 1.0


def _misses_cache(run: RunMeasurements) -> bool:
    """Whether a larger cache would have spared work. Some images never come from the cache."""
    is_cacheable = not (run.recipe.augment.random_dataset or run.plan.gpu_decode)
    return is_cacheable and _hit_rate(run) < 0.9


def _stages_text(stages: Sequence[_Stage], slowest: _Stage) -> str:
    others = ", ".join(
        f"{stage.name} {1000 * stage.seconds / stage.images:.2g} ms"
        for stage in stages
        if stage.images and stage is not slowest
    )
    milliseconds = 1000 * slowest.seconds / max(1, slowest.images)
    text = f"The slowest stage is {slowest.name}, at {milliseconds:.3g} ms per image"
    return f"{text} ({others})." if others else f"{text}."


def _loading_remedy(run: RunMeasurements, times: PhaseTimes) -> _LoadingRemedy:
    """Combines a larger cache, resident images, and more loader threads or workers, where each applies."""
    plan = run.plan
    loading = _scaled_loading(times, reads=1.0, decodes=1.0)
    settings: RemedySettings = {}
    effects = []
    # Where the plan has no estimate, this allows for stored images of four times the model's area.
    decoded_bytes = plan.cache_bytes or 4 * run.recipe.image.decoded_bytes * run.train_images
    if _misses_cache(run):
        # A limit that was given shows, with its hit rate, if the estimate is too low.
        by_limit = (plan.overrides.cache_size or 0) / max(0.1, _hit_rate(run))
        settings["cache_size"] = size_flag_for(max(decoded_bytes, round(by_limit)))
        effects.append("read and decode each image once, not in every epoch")
        once = run.train_images / len(run.rank_times)
        reads, decodes = (once / max(once, done) for done in (times.reads, times.decodes))
        loading = _scaled_loading(times, reads=reads, decodes=decodes)
    if _could_be_resident(run) and decoded_bytes <= plan.spare_bytes:
        settings["resident"] = True
        effects.append("keep the images on the GPU, and augment them there")
        first_epoch = run.train_images / run.images
        cpu = loading.cpu - min(loading.cpu, loading.augment) * (1 - first_epoch)
        loading = dataclasses.replace(loading, augment=0.0, cpu=cpu)
    model = _input_model(run, times, loading)
    threads, workers = model.best_threads(plan.loader_threads), plan.loader_workers
    if model.user_code_seconds and not (plan.resident or settings.get("resident")):
        limit = max_workers(plan.machine, plan.replicas // plan.machines)
        workers = max(workers, best_workers(model, threads, limit, start_seconds=0)[0])
    if workers != plan.loader_workers:
        settings["loader_workers"] = workers
        effects.append(f"run your code in {'more ' if plan.loader_workers else ''}worker processes")
    elif threads != plan.loader_threads and not workers:
        settings["loader_threads"] = threads
        effects.append("prefetch more images in parallel")
    return _LoadingRemedy(settings, "; ".join(effects), loading, threads, workers)


def _could_be_resident(run: RunMeasurements) -> bool:
    plan = run.plan
    images_repeat = run.images >= 2 * run.train_images
    return (
        plan.on_gpus
        and images_repeat
        and task_spec(run.recipe.task).can_be_resident(run.recipe)
        and not (plan.resident or plan.exact or plan.gpu_decode)
    )


def _scaled_loading(times: PhaseTimes, *, reads: float, decodes: float) -> LoadingTimes:
    """Estimates the loading times if only these fractions of the reads and decodes remained."""
    read, decode = times.read * reads, times.decode * decodes
    # Time spent blocked is put down to reading first, and any that is left to decoding.
    idle_reading = min(times.idle, times.read)
    idle = idle_reading * reads + (times.idle - idle_reading) * decodes
    busy = times.read + times.decode + times.augment - times.idle
    return LoadingTimes(
        read=read,
        decode=decode,
        augment=times.augment * times.cpu / max(busy, 1e-9),
        idle=idle,
        cpu=times.cpu * (read + decode + times.augment - idle) / busy if busy > 0 else 0.0,
        reads=times.reads * reads,
    )


def _input_model(run: RunMeasurements, times: PhaseTimes, loading: LoadingTimes) -> InputModel:
    """Returns the planner's model of this replica's input pipeline, with the given loading times."""
    plan = run.plan
    busy = times.slice_seconds - times.input + times.update + times.exchange
    if plan.prefetch_threads and not plan.on_gpus:  # loading ran on the cores that train
        busy -= min(times.cpu / run.cores_per_replica, times.cpu_wait)
    user_code = user_code_seconds(run.recipe, loading.read, loading.augment)
    return InputModel(
        loading, times.images, run.recipe.slice_size, busy, run.cores_per_replica, plan.on_gpus, user_code
    )


def slow_copy(run: RunMeasurements) -> Iterator[ScoredFinding]:
    lost = max(times.copy for times in run.rank_times)
    text = f"Copying images to the device and converting them takes {run.percent(lost)} of the time."
    text = " ".join([text, *narrow_link_notes(run)])
    if _could_be_resident(run):
        saved = lost * (1 - len(run.rank_times) * run.train_images / run.images)
        effect = "copy each image to the GPU only once"
        finding = flag_finding("copy", text, {"resident": True}, effect, run.gain(max(0, saved)))
    elif not run.recipe.has_images:
        finding = Finding(
            "copy", text, "Have the Dataset give smaller types, such as uint8, and convert in the step."
        )
    else:
        finding = Finding("copy", text, "The model does very little work for images of this --image-size.")
    yield ScoredFinding(lost, finding)


def narrow_link_notes(run: RunMeasurements) -> list[str]:
    """Returns a sentence for each of the run's GPUs that has fewer PCIe lanes than it could."""
    statuses = [gpu.status for gpu in run.plan.machine.gpus if gpu.status]
    gpus = map(run.gpu_of, range(run.plan.replicas))
    used = {gpu.index: gpu.status for gpu in gpus if gpu and gpu.status}
    return [
        f"cuda:{index} has only {status.lanes} of {expected_lanes(status, statuses)} PCIe lanes."
        for index, status in used.items()
        if status.lanes and status.lanes < expected_lanes(status, statuses)
    ]


def slow_renderer(run: RunMeasurements) -> Iterator[ScoredFinding]:
    """Finds time lost waiting for rendered frames, or sharing the cores with the renderers.

    It predicts the gain of both remedies: more renderers, and training on each frame more often.
    """
    times, plan = run.mean, run.plan
    if not (run.recipe.data.frames and times.frames and run.images):
        return
    cores = plan.machine.usable_cores
    frame_seconds, frame_cpu = times.render / times.frames, times.render_cpu / times.frames
    now = training_seconds(times.ledger)
    resizing = 0.0 if plan.loader_threads else times.cpu
    # The time that the steps would take if frames were free.
    busy = times.slices + times.update + times.copy + times.other + resizing
    if plan.on_gpus:
        busy += times.exchange
    else:
        busy += min(times.exchange, 0.1 * busy) - min(times.cpu_wait, times.render_cpu)
    waiting = max(0.0, times.input - resizing)
    lost = min(now - busy, waiting if plan.on_gpus else waiting + times.render_cpu)

    def modelled_seconds(renderers: int, reuse: int) -> float:
        frames = run.images / plan.machines / reuse
        rendering = frames * frame_seconds / renderers
        if plan.on_gpus:
            return max(busy, rendering, frames * frame_cpu / max(1, cores - plan.replicas / plan.machines))
        return max(busy + frames * frame_cpu / cores, rendering)

    def gain(*, renderers: int = plan.renderers, reuse: int = run.recipe.augment.reuse) -> float:
        # The model's relative error on this run is assumed to hold for other settings.
        ratio = modelled_seconds(renderers, reuse) / modelled_seconds(
            plan.renderers, run.recipe.augment.reuse
        )
        return run.gain(now * (1 - ratio))

    effect_on_run = "is the bottleneck" if lost >= MIN_SHARE * run.seconds else "slows training a little"
    there_are = "there is one renderer" if plan.renderers == 1 else f"there are {plan.renderers} renderers"
    text = (
        f"The renderer {effect_on_run}: a frame takes {1000 * frame_seconds:,.3g} ms "
        f"({1000 * frame_cpu:,.3g} ms of CPU time), and {there_are}. Training waits for frames "
        f"{run.percent(waiting)} of the time"
    )
    text += (
        "." if plan.on_gpus else f", and rendering uses {run.percent(times.render_cpu / cores)} of the CPU."
    )

    counts = range(plan.renderers, max(plan.renderers, MAX_RENDERERS) + 1)
    renderers = _first_near_best(counts, lambda count: gain(renderers=count), 0.97)
    predicted = gain(renderers=renderers)
    if plan.renderer_cannot_be_copied:
        text += (
            f" More renderers could give {predicted:.2f}x, if the stream took an `rng` argument and drew its "
            "random numbers from it."
        )
    elif predicted >= MIN_GAIN:
        effect = "render more frames in parallel"
        yield ScoredFinding(lost, flag_finding("input", text, {"renderers": renderers}, effect, predicted))
        text = "Reusing frames also cuts the time spent rendering."
    else:
        text += f" More renderers would give {gain(renderers=renderers + 1):.2f}x: the cores are all busy."

    reuses = [run.recipe.augment.reuse * factor for factor in REUSE_FACTORS]
    reuse = _first_near_best(reuses, lambda count: gain(reuse=count), 0.85)
    effect = f"train on each frame {reuse} times"
    if run.recipe.varies:
        effect += ", with fresh augmentation"
    else:
        effect += "; --jitter 0.2 would vary the repeats, unless brightness is a target"
    finding = flag_finding("input", text, {"reuse": reuse}, effect, gain(reuse=reuse), changes_recipe=True)
    yield ScoredFinding(lost, finding)


def _first_near_best(values: Sequence[int], gain: Callable[[int], float], fraction: float) -> int:
    """Returns the first value whose gain is at least `fraction` of the best one's."""
    best = max(map(gain, values))
    return next(value for value in values if gain(value) >= fraction * best)


def large_frames(run: RunMeasurements) -> Iterator[ScoredFinding]:
    if run.recipe.data.frames and (lost := min(run.mean.input, run.mean.augment)):
        text = f"Resizing and augmenting the frames takes {run.percent(lost)} of the time."
        remedy = "Render them at the model's input size, {}x{}.".format(*run.recipe.image.size)
        yield ScoredFinding(lost, Finding("input", text, remedy))
