"""A frozen backbone's features of fixed views, computed once for the whole run."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from abreast.engine.feed import Inputs, Pick, augmented_images, pick
from abreast.engine.worker import Worker
from abreast.ledger import Stopwatch
from abreast.models.backbone import Backbone


class FeatureTable:
    def __init__(self, worker: Worker, backbone: Backbone, watch: Stopwatch) -> None:
        self._worker, self._backbone, self._watch = worker, backbone, watch
        recipe = worker.recipe
        self._images = len(worker.dataset.train.array)
        self._count = min(recipe.views * self._images, recipe.steps * recipe.batch_size)
        self.bytes = self._count * backbone.feature_shape.numel() * worker.backend.dtype.itemsize

    def fill(self, report: Callable[[int, int], None]) -> None:
        """Each replica computes a share of the views that the run will use, and then all have all."""
        worker, backend, count = self._worker, self._worker.backend, self._count
        samples, views = pick(worker, 0, count)
        self._keys = np.sort(views * self._images + samples)
        views, samples = np.divmod(self._keys, self._images)
        shape = (count, *self._backbone.feature_shape)
        self._features = torch.zeros(shape, dtype=backend.dtype, device=backend.device)
        self._targets = torch.zeros(count, dtype=torch.int64, device=backend.device)

        size = worker.recipe.slice_size
        chunks = [
            slice(n * size, (n + 1) * size) for n in worker.plan.share(worker.group.rank, -(-count // size))
        ]
        inputs = augmented_images(worker, ((samples[chunk], views[chunk]) for chunk in chunks), self._watch)
        for chunk, (images, targets) in zip(chunks, inputs, strict=True):
            with self._watch.phase("compute"), backend.mixed_precision():
                self._features[chunk] += self._backbone(images)
                self._targets[chunk] = targets
            report(min(chunk.stop, count), count)
        with self._watch.phase("peers"):
            worker.group.meet()
        with self._watch.phase("exchange"):
            worker.group.sum(self._features)
            worker.group.sum(self._targets)

    def look_up(self, wanted: Iterable[Pick]) -> Inputs:
        backend = self._worker.backend
        for samples, views in wanted:
            with self._watch.phase("input"):
                found = torch.from_numpy(self._keys.searchsorted(views * self._images + samples))
                places = backend.upload(backend.stage(found))
                inputs: tuple[Tensor, Tensor] = self._features[places], self._targets[places]
            yield inputs
