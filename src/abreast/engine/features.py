"""A frozen backbone's features: computed as the plan says, kept between runs, and held for a run's steps."""

import contextlib
import dataclasses
import functools
import hashlib
import math
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from abreast.config.recipe import Recipe
from abreast.data.feature_store import FeatureStore
from abreast.data.loader import Batch, Loader
from abreast.data.rng import Ints
from abreast.engine.context import ReplicaContext
from abreast.engine.feed import Inputs, SliceSamples, staged_batches
from abreast.engine.prepared_model import PreparedModel
from abreast.models.freeze import is_close
from abreast.runs.ledger import PhaseTimer

# Part of every key. Increase it whenever our own code changes the features by more than rounding.
_VERSION = 3
MAX_VARIANTS = 8  # of a model's code, with the same weights, whose features are kept apart


class FrozenFeatures:
    """Turns pixels into the features of a model's backbone, and computes only those that no run has kept.

    A key is a digest of the preprocessed pixels, the normalisation, the backbone and the precision. So it
    cannot go stale, and does not depend on the head, the labels, the split or a file's name.
    """

    def __init__(self, context: ReplicaContext, recipe: Recipe, model: PreparedModel) -> None:
        assert model.backbone
        self._context = context
        self._recipe = recipe
        self._backbone = model.backbone
        self._planned_forward = model.backbone_forward(context)
        eager = dataclasses.replace(context, plan=dataclasses.replace(context.plan, compile=False))
        self._eager_forward = model.backbone_forward(eager)
        self.shape = model.backbone.example_features.shape[1:]  # of one image's features
        self.computed = 0  # the images that this replica has passed through the backbone

    def __call__(self, batch: Batch, timer: PhaseTimer | None = None) -> Tensor:
        """Returns a staged batch's features, on the device. Only training, which has a `timer`, compiles."""
        backend, phase = self._context.backend, timer.phase if timer else lambda _: contextlib.nullcontext()
        with phase("input"):
            keys = list(map(self._key, batch.pixels)) if self._store else []
            found = self._store.get(keys) if self._store else [None] * len(batch.pixels)
            missing = [position for position, content in enumerate(found) if content is None]
        if missing:
            with phase("copy"):
                pixels = batch.pixels if len(missing) == len(found) else backend.stage(batch.pixels[missing])
                images = backend.normalise(backend.upload(pixels))
            # Any other size would be compiled anew.
            is_whole_slice = timer and len(images) == self._recipe.slice_size
            forward = self._planned_forward if is_whole_slice else self._eager_forward
            with phase("slices"), backend.tf32_if_planned(), backend.autocast(), self._context.kernels:
                computed: Tensor = forward(images).to(backend.dtype)
            self.computed += len(missing)
            if not self._store:
                return computed
            with phase("input"):
                new = dict(zip(missing, map(_to_bytes, computed.cpu()), strict=True))
                self._store.put({keys[position]: content for position, content in new.items()})
                found = [new.get(position, content) for position, content in enumerate(found)]
        with phase("copy"):
            features = _from_bytes(b"".join(filter(None, found)), backend.dtype).view(len(found), *self.shape)
            return backend.upload(backend.stage(features))

    @functools.cached_property
    def _store(self) -> FeatureStore | None:
        budget = self._context.plan.feature_store_bytes
        return FeatureStore(budget, self._context.note) if budget else None

    def _key(self, pixels: Tensor) -> bytes:
        digest = hashlib.sha256(self._method + ascii((pixels.shape, pixels.dtype)).encode())
        digest.update(pixels.contiguous().numpy().data)
        return digest.digest()[:16]

    @functools.cached_property
    def _method(self) -> bytes:
        """A digest of all but the pixels that decides the features.

        A model's code may change while its weights do not. That shows in the features of the example images,
        which cannot be hashed, as each plan rounds them differently. So the first run's stand for all that
        come close.
        """
        assert self._store
        plan, image = self._context.plan, self._recipe.image
        arithmetic = "int8" if plan.int8 else plan.precision, plan.device_kind, torch.__version__
        digest = hashlib.sha256(ascii((_VERSION, arithmetic, image.mean, image.std, self.shape)).encode())
        for name, tensor in self._backbone.weights().items():
            digest.update(name.encode() + _to_bytes(tensor.cpu()))
        example = self._backbone.example_features.float().cpu().flatten()
        for _ in range(MAX_VARIANTS):
            stored = self._store.set_default(digest.digest(), _to_bytes(example))
            digest.update(stored)
            if is_close(example, _from_bytes(stored, example.dtype)):
                return digest.digest()
        return digest.digest() + _to_bytes(example)


def _to_bytes(tensor: Tensor) -> bytes:
    return tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().tobytes()


def _from_bytes(content: bytes, dtype: torch.dtype) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=dtype)


class RowFeatures(NamedTuple):
    rows: Ints
    features: Tensor
    skipped: int  # the rows that there was no time for


def features_of_rows(
    context: ReplicaContext,
    recipe: Recipe,
    model: PreparedModel,
    loader: Loader,
    rows: Ints,
    report_progress: Callable[[int, int], None] = lambda done, total: None,
    deadline: float = math.inf,
) -> RowFeatures:
    """Returns the readable `rows`, and the features of their unaugmented images, on the device.

    All replicas call it together, and get the same result. The model must have a backbone. After the
    `deadline`, by `time.monotonic`, they skip the remaining batches. Each batch is spread over all rows.
    """
    backend = context.backend
    frozen = FrozenFeatures(context, recipe, model)
    distinct, order = np.unique(rows, return_inverse=True)
    features = torch.zeros((len(distinct), *frozen.shape), dtype=backend.dtype, device=backend.device)
    is_readable = torch.zeros(len(distinct), device=backend.device)
    total = -(-len(distinct) // recipe.eval_batch_size)
    indices = context.plan.round_robin(context.group.rank, total)
    jobs = [distinct[index::total] for index in indices]
    skipped = sum(map(len, jobs))
    with contextlib.closing(staged_batches(context, loader.evaluation_batch, jobs)) as batches:
        for index, job, batch in zip(indices, jobs, batches, strict=True):
            context.group.heartbeat.enter_phase("eval")
            if positions := distinct.searchsorted(batch.rows).tolist():
                features[positions], is_readable[positions] = frozen(batch), 1
            skipped -= len(job)
            report_progress((index + 1) * len(distinct) // total, len(distinct))
            if time.monotonic() > deadline:
                break
    context.group.all_reduce(features)
    context.group.all_reduce(is_readable)
    skipped = int(sum(each for (each,) in context.group.all_gather([skipped])))
    order = order[is_readable.bool().cpu().numpy()[order]]
    return RowFeatures(distinct[order], features[order.tolist()], skipped)


class FeatureCache:
    """A frozen backbone's features for a fixed number of views of each image, computed once for the run.

    Every replica holds all of them on its device, keyed by `view * images + sample`.
    """

    def __init__(
        self,
        context: ReplicaContext,
        recipe: Recipe,
        loader: Loader,
        timer: PhaseTimer,
        frozen: FrozenFeatures,
    ) -> None:
        """Nothing is allocated until `fill`."""
        self._context = context
        self._recipe = recipe
        self._loader = loader
        self._timer = timer
        self._frozen = frozen
        self._images = len(loader.dataset.train.array)
        self.max_steps = max(length.end for length in recipe.lengths)  # for which it has the features
        self._keys, self._first_steps = self._used_keys()
        self._sorter = self._keys.argsort()
        self.nbytes = len(self._keys) * frozen.shape.numel() * context.backend.dtype.itemsize

    def _used_keys(self) -> tuple[Ints, Ints]:
        """Returns the keys that the run will use, and the first step of each. Sampling may skip some images.

        With `--time` they are in the order of use, so that the run can make do with the first of them.
        """
        recipe, images = self._recipe, self._images
        end = self.max_steps * recipe.batch_size
        first_use = np.full(recipe.augment.views * images, end)
        for start in range(0, end, images):
            samples, views = self._loader.sample_order(start, min(end, start + images))
            np.minimum.at(first_use, views * images + samples, start + np.arange(len(samples)))
            if first_use.max() < end:
                break
        keys = np.flatnonzero(first_use < end)
        if recipe.length_changes:
            keys = keys[first_use[keys].argsort()]
        return keys, first_use[keys] // recipe.batch_size

    def fill(self, report_progress: Callable[[int, int], None], is_enough: Callable[[int], bool]) -> int:
        """Gets this replica's share of the features and gathers the rest. Returns how many it computed.

        It stops early, and lowers `max_steps`, once it has those for a number of steps that `is_enough`.
        """
        context, backend, timer, frozen = self._context, self._context.backend, self._timer, self._frozen
        count, size = len(self._keys), self._recipe.slice_size
        views, samples = np.divmod(self._keys, self._images)
        self._features = torch.zeros((count, *frozen.shape), dtype=backend.dtype, device=backend.device)
        template = torch.from_numpy(self._loader.dataset.targets.array[:0])
        self._targets = template.new_zeros((count, *template.shape[1:]), device=backend.device)

        indices = context.plan.round_robin(context.group.rank, -(-count // size))
        chunks = [slice(index * size, (index + 1) * size) for index in indices]
        batches = staged_batches(
            context, lambda chunk: self._loader.training_batch(samples[chunk], views[chunk]), chunks
        )
        with contextlib.closing(batches):
            for chunk in chunks:
                if self._recipe.length_changes and is_enough(steps := int(self._first_steps[chunk.start])):
                    self.max_steps = steps
                    break
                with timer.phase("input"):
                    batch = next(batches)
                self._features[chunk] = frozen(batch, timer)
                self._targets[chunk] = backend.upload(batch.targets)
                report_progress(min(chunk.stop, count), count)
        with timer.phase("peers"):
            context.group.all_reduce(self._features)
            context.group.all_reduce(self._targets)
            computed, max_steps = zip(
                *context.group.all_gather([frozen.computed, self.max_steps]), strict=True
            )
        self.max_steps = int(min(max_steps))
        reused = max(0, int((self._first_steps < self.max_steps).sum() - sum(computed)))
        if reused:
            context.note(f"The features of {reused:,} of {count:,} training views come from the cache.")
        return frozen.computed

    def look_up(self, slices: Iterable[SliceSamples]) -> Inputs:
        """The `InputSource` of a run that trains on cached features."""
        backend = self._context.backend
        for samples, views in slices:
            with self._timer.phase("input"):
                ranks = self._keys.searchsorted(views * self._images + samples, sorter=self._sorter)
                positions = torch.from_numpy(self._sorter[ranks])
                positions = backend.upload(backend.stage(positions))
                inputs = self._features[positions], self._targets[positions]
            yield inputs
