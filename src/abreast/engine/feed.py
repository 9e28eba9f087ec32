"""What the training loop is fed: each of this replica's slices in turn, as inputs on the device."""

import contextlib
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

import torch
from torch import Tensor

from abreast.data.ahead import map_ahead
from abreast.data.draws import Ints, samples_at
from abreast.data.loader import Batch
from abreast.engine.worker import Worker
from abreast.ledger import Stopwatch

Job = TypeVar("Job")
Pick = tuple[Ints, Ints]  # samples, and which view of each
Inputs = Generator[tuple[Tensor, Tensor], None, None]  # with their targets


def picks(worker: Worker) -> Iterable[Pick]:
    """This replica's slices of every step."""
    recipe = worker.recipe
    slices = [recipe.slices[number] for number in worker.plan.share(worker.group.rank, len(recipe.slices))]
    for step in range(recipe.steps):
        samples, views = pick(worker, step * recipe.batch_size, (step + 1) * recipe.batch_size)
        yield from ((samples[part], views[part]) for part in slices)


def pick(worker: Worker, start: int, stop: int) -> Pick:
    recipe = worker.recipe
    samples, epochs = samples_at(recipe.seed, len(worker.dataset.train.array), start, stop)
    return samples, epochs % recipe.views if recipe.views else epochs


def augmented_images(worker: Worker, wanted: Iterable[Pick], watch: Stopwatch) -> Inputs:
    with contextlib.closing(staged(worker, lambda job: worker.loader.augmented(*job), wanted)) as batches:
        while True:
            with watch.phase("input"):
                batch = next(batches, None)
            if batch is None:
                return
            with watch.phase("copy"):
                inputs = on_device(worker, batch)
            yield inputs


def staged(worker: Worker, load: Callable[[Job], Batch], jobs: Iterable[Job]) -> Generator[Batch, None, None]:
    def load_and_stage(job: Job) -> Batch:
        pixels, targets, rows = load(job)
        return Batch(worker.backend.stage(pixels), worker.backend.stage(targets), rows)

    # Left alone, each loader thread would start a team of compute threads of its own.
    return map_ahead(load_and_stage, jobs, worker.plan.loader_threads, lambda: torch.set_num_threads(1))


def on_device(worker: Worker, batch: Batch) -> tuple[Tensor, Tensor]:
    backend = worker.backend
    return backend.normalise(backend.upload(batch.pixels)), backend.upload(batch.targets)
