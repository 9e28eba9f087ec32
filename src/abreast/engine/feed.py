"""The training loop's input: this replica's slices on the device, as prefetched images."""

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from abreast.config.plan import Shares, balanced_slices, slice_indices
from abreast.config.recipe import Recipe
from abreast.data import global_rng
from abreast.data.collated import Collated
from abreast.data.decode import Pixels
from abreast.data.gpu_decode import GpuCropper
from abreast.data.loader import Batch, Loader
from abreast.data.prefetch import Job, Result, prefetch_map
from abreast.data.resident import ResidentImages
from abreast.data.rng import Ints
from abreast.engine.backend import Backend
from abreast.engine.context import ReplicaContext
from abreast.runs.ledger import PhaseTimer

# On the device, fewer pixels than this take less time to augment than their kernels take to launch.
PIXELS_PER_AUGMENT = 2**22
# An image that loads faster than this is mostly Python's work, and threads would only contend for the GIL.
MIN_SECONDS_FOR_THREADS = 3e-4


class SliceSamples(NamedTuple):
    """The samples of one slice, and which view of each to take."""

    samples: Ints
    views: Ints


Inputs = Generator[tuple[Any, Tensor], None, None]  # each slice's inputs and targets, on the device
InputSource = Callable[[Iterable[SliceSamples]], Inputs]
ReportFill = Callable[[float], None]  # takes the fraction of the prefetch queue that is ready


class Feed:
    """Yields this replica's slices, step after step, from an `InputSource`."""

    def __init__(self, context: ReplicaContext, recipe: Recipe, loader: Loader, source: InputSource) -> None:
        self._rank = context.group.rank
        self._exact = context.plan.exact
        self._recipe = recipe
        self._loader = loader
        self._source = source
        self._shares: Shares = ()
        self._seen_shapes: set[tuple[int, ...]] = set()  # each with the rank that has had it
        self._inputs = source(())

    def slice_indices(self, step: int, shares: Shares) -> list[int]:
        """Returns which of the step's slices this replica computes.

        They are balanced by cost, except under `--exact`, whose sum in order needs them round-robin.
        """
        return slice_indices(shares, self._rank, None if self._exact else self._loader.slice_pixels(step))

    def has_new_shape(self, step: int, shares: Shares) -> bool:
        """Whether some replica gets a slice of a shape that it has not had. Call it once for every step."""
        if not (shapes := self._loader.slice_shapes(step)):
            return False
        seen = len(self._seen_shapes)
        for rank, indices in enumerate(balanced_slices(shares, list(map(math.prod, shapes)))):
            self._seen_shapes.update((rank, *shapes[index]) for index in indices)
        return len(self._seen_shapes) > seen

    def inputs(self, step: int, shares: Shares) -> Inputs:
        """Returns the inputs from `step` on. The source reads ahead, so it restarts if the shares change."""
        if shares != self._shares:
            self.close()
            self._shares = shares
            self._inputs = self._source(self._slices_from(step, shares))
        return self._inputs

    def close(self) -> None:
        self._loader.interrupt(True)
        self._inputs.close()
        self._loader.interrupt(False)

    def _slices_from(self, first_step: int, shares: Shares) -> Iterator[SliceSamples]:
        recipe, slices = self._recipe, self._recipe.slices
        for step in range(first_step, recipe.steps):
            samples, views = self._loader.sample_order(
                step * recipe.batch_size, (step + 1) * recipe.batch_size
            )
            for index in self.slice_indices(step, shares):
                yield SliceSamples(samples[slices[index]], views[slices[index]])


def image_source(context: ReplicaContext, recipe: Recipe, loader: Loader, timer: PhaseTimer) -> InputSource:
    """Returns a source of augmented images. They stay on the device if the plan says so and they fit."""
    if context.plan.gpu_decode:
        return functools.partial(_inputs_decoded_on_gpu, context, recipe, loader, timer)
    if context.plan.resident:
        with timer.phase("input"):
            resident = _load_resident_images(context, recipe, loader)
        if resident:
            return functools.partial(_inputs_from_device, context.backend, recipe, resident, timer)
        context.note("The images do not fit on the device after all, so they come from the host.")
    return functools.partial(
        inputs_from_host, context, loader, timer, report_fill=loader.meter.record_queue_fill
    )


def _load_resident_images(context: ReplicaContext, recipe: Recipe, loader: Loader) -> ResidentImages | None:
    """Loads all training images onto the device. Returns None if they do not fit."""
    backend, group, rows = context.backend, context.group, loader.dataset.train.array
    # Each replica starts at a different offset, so it finds the other replicas' parts in the cache.
    first, *rest = np.array_split(np.roll(rows, len(rows) * group.rank // group.size), len(rows) // 64 + 1)

    def load(chunk: Ints) -> dict[int, Pixels]:
        with loader.meter.batch():
            return loader.training_images(chunk)

    resident = ResidentImages(loader, recipe, lambda tensor: backend.upload(backend.stage(tensor)))
    start = time.perf_counter()
    first_images = load(first)
    is_fast = time.perf_counter() - start < MIN_SECONDS_FOR_THREADS * len(first)
    other_images = map(load, rest) if is_fast else prefetch(load, rest, context.plan.loader_threads)
    fits = resident.fill(itertools.chain([first_images], other_images), context.plan.spare_bytes)
    return resident if fits else None


def _inputs_from_device(
    backend: Backend,
    recipe: Recipe,
    resident: ResidentImages,
    timer: PhaseTimer,
    slices: Iterable[SliceSamples],
) -> Inputs:
    """Augments resident images on the device, several slices at a time."""
    slices_at_once = max(1, PIXELS_PER_AUGMENT // (recipe.slice_size * math.prod(recipe.image.size)))
    remaining = iter(slices)
    while True:
        with timer.phase("input"):
            if not (block := list(itertools.islice(remaining, slices_at_once))):
                return
            samples = np.concatenate([part.samples for part in block])
            views = np.concatenate([part.views for part in block])
            pixels, targets = resident.training_batch(samples, views)
            sizes = [len(part.samples) for part in block]
            inputs = zip(backend.normalise(pixels).split(sizes), targets.split(sizes), strict=True)
        yield from inputs


def _inputs_decoded_on_gpu(
    context: ReplicaContext, recipe: Recipe, loader: Loader, timer: PhaseTimer, slices: Iterable[SliceSamples]
) -> Inputs:
    backend = context.backend
    with contextlib.closing(batches_decoded_on_gpu(context, recipe, loader, slices)) as batches:
        while True:
            with timer.phase("input"):
                if (batch := next(batches, None)) is None:
                    return
                inputs = backend.normalise(batch.pixels), backend.upload(batch.targets)
            yield inputs


def batches_decoded_on_gpu(
    context: ReplicaContext, recipe: Recipe, loader: Loader, slices: Iterable[SliceSamples]
) -> Generator[Batch, None, None]:
    """Yields pixels on the GPU, and staged targets. Their stream does not wait for the steps."""
    device = context.backend.device
    cropper = GpuCropper(recipe, device)
    stream, compute_stream = torch.cuda.Stream(device), torch.cuda.current_stream(device)

    def load(part: SliceSamples) -> Batch:
        torch.cuda.set_device(device)  # each thread has its own current device
        with torch.cuda.stream(stream):
            batch = loader.batch_cropped_by(cropper, *part)
        stream.synchronize()
        batch.pixels.record_stream(compute_stream)
        return batch._replace(targets=context.backend.stage(batch.targets))

    return prefetch(load, slices, context.plan.loader_threads, loader.meter.record_queue_fill)


def inputs_from_host(
    context: ReplicaContext,
    loader: Loader,
    timer: PhaseTimer,
    slices: Iterable[SliceSamples],
    report_fill: ReportFill | None = None,
) -> Inputs:
    """Augments each slice in the loader threads, and copies it to the device."""
    batches = staged_batches(context, lambda part: loader.training_batch(*part), slices, report_fill)
    with contextlib.closing(batches):
        while True:
            with timer.phase("input"):
                batch = next(batches, None)
            if batch is None:
                return
            with timer.phase("copy"):
                inputs = to_device(context.backend, batch)
            yield inputs


def staged_batches(
    context: ReplicaContext,
    load: Callable[[Job], Batch],
    jobs: Iterable[Job],
    report_fill: ReportFill | None = None,
) -> Generator[Batch, None, None]:
    """Loads a batch for each job in the loader threads, ready for `to_device`."""
    return prefetch(
        lambda job: stage_batch(context.backend, load(job)), jobs, context.plan.prefetch_threads, report_fill
    )


def stage_batch(backend: Backend, batch: Batch) -> Batch:
    inputs = (
        batch.inputs.map(backend.stage) if isinstance(batch.inputs, Collated) else backend.stage(batch.inputs)
    )
    return Batch(inputs, backend.stage(batch.targets), batch.rows)


def to_device(backend: Backend, batch: Batch) -> tuple[Any, Tensor]:
    """Returns a staged batch's inputs and targets. Images are normalised, and samples left as they are."""
    if isinstance(batch.inputs, Collated):
        return backend.upload_samples(batch.inputs), backend.upload(batch.targets)
    return backend.normalise(backend.upload(batch.pixels)), backend.upload(batch.targets)


def prefetch(
    function: Callable[[Job], Result],
    jobs: Iterable[Job],
    threads: int,
    report_fill: ReportFill | None = None,
) -> Generator[Result, None, None]:
    """Maps `function` over `jobs` in loader threads, which stay a few results ahead.

    They may use the global random generators only while the calling thread waits for them. So the user's
    data code never runs beside the model, and neither changes the other's random numbers.
    """
    results = prefetch_map(function, jobs, threads, _init_loader_thread, report_fill)
    lending_generators = global_rng.released if threads else contextlib.nullcontext
    try:
        while True:
            with lending_generators():
                ready = list(itertools.islice(results, 1))
            if not ready:
                return
            yield ready.pop()  # popped, so that this frame keeps no reference to it
    finally:
        with lending_generators():  # the threads may need them in order to finish
            results.close()


def _init_loader_thread() -> None:
    torch.set_num_threads(1)  # or each loader thread would start its own pool of compute threads
    global_rng.mark_loader_thread()
