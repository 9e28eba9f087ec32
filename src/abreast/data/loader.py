"""Rows of a data set -> batches of uint8 pixels, the same whoever asks and whatever is cached."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import PIL
import simplejpeg
import torch

from abreast.data import augment
from abreast.data.cache import CacheShare, ImageCache
from abreast.data.dataset import Dataset
from abreast.data.decode import Pixels, UnreadableError, decode
from abreast.data.draws import Floats, Ints, Purpose, uniforms
from abreast.data.meter import Meter
from abreast.data.resolution import least_side
from abreast.data.user_dataset import dataset_at
from abreast.errors import InputError
from abreast.events import Listener, Problem
from abreast.recipe import Recipe

_STAND_IN_TRIES = 50
_DECODERS = (1, PIL.__version__, simplejpeg.__version__, torch.__version__)  # count up when our pixels change


class Batch(NamedTuple):
    pixels: torch.Tensor  # uint8: images x height x width x 3
    targets: torch.Tensor
    rows: Ints


class Loader:
    def __init__(
        self,
        dataset: Dataset,
        recipe: Recipe,
        cache: CacheShare | None,
        tell: Listener,
        beat: Callable[[], None] = lambda: None,
    ) -> None:
        """`beat` is called after each image that had to be read."""
        for file in dataset.index.datasets:
            dataset_at(file)  # now, because making it resets the random generators
        self.dataset = dataset
        self._recipe, self._tell, self._beat = recipe, tell, beat
        self.meter = Meter()
        self._damaged: set[int] = set()
        self._cache = None
        with contextlib.suppress(OSError):
            self._cache = cache and ImageCache(cache)
        fitting = (recipe.image_size, recipe.fit, recipe.centre, recipe.interpolation)
        self._sides = {fitted: least_side(recipe, cropped=not fitted) for fitted in (False, True)}
        self._methods = {
            fitted: repr((_DECODERS, side, fitted and fitting)).encode()
            for fitted, side in self._sides.items()
        }

    def augmented(self, samples: Ints, views: Ints) -> Batch:
        """Training samples. A view is an epoch, or the number of a fixed view."""
        with self.meter.batch():
            return self._augmented(samples, views)

    def _augmented(self, samples: Ints, views: Ints) -> Batch:
        recipe, rows, draws = self._recipe, self.dataset.train.array[samples], self.draws(samples, views)
        if recipe.augment == "crop":
            return self._batch(augment.random_crops(self._sound_images(rows, views), draws, recipe), rows)
        whole = self._cache.get_all(rows, *recipe.image_size) if self._cache else None
        if whole is None:
            whole = np.stack(self._sound_images(rows, views))
        return self._batch(augment.random_shifts(whole, draws, recipe), rows)

    def draws(self, samples: Ints, views: Ints) -> Floats:
        numbers = np.arange(augment.DRAWS[self._recipe.augment])
        return uniforms(Purpose.AUGMENT, self._recipe.seed, views[:, None], samples[:, None], numbers)

    def training_image(self, row: int) -> Pixels | None:
        """As augmentation finds it. None if it is damaged."""
        return self._image(row, fitted=self._recipe.augment != "crop")

    def stand_in(self, row: int, view: int) -> tuple[int, Pixels]:
        """Another image for a damaged one. The batch keeps its size, so no other replica needs to know."""
        train = self.dataset.train.array
        lots = uniforms(Purpose.STAND_IN, self._recipe.seed, view, row, np.arange(_STAND_IN_TRIES))
        for other in train[(lots * len(train)).astype(np.int64)].tolist():
            if (image := self.training_image(other)) is not None:
                return other, image
        raise InputError(
            f"{_STAND_IN_TRIES} training images in a row cannot be read, among them "
            f"{self.dataset.index.name(row)}. Check that the data is still there."
        )

    def plain(self, rows: Ints) -> Batch:
        """Rows as they are scored. Damaged ones are left out, so the batch may be short or empty."""
        pixels = self._cache.get_all(rows, *self._recipe.image_size) if self._cache else None
        if pixels is None:
            images = [self._image(row, fitted=True) for row in rows.tolist()]
            rows = rows[[image is not None for image in images]]
            pixels = np.array([image for image in images if image is not None], np.uint8)
        return self._batch(torch.from_numpy(pixels.reshape(-1, *self._recipe.image_size, 3)), rows)

    def _batch(self, pixels: torch.Tensor, rows: Ints) -> Batch:
        return Batch(pixels, torch.from_numpy(self.dataset.targets.array[rows]), rows)

    def _sound_images(self, rows: Ints, views: Ints) -> list[Pixels]:
        """Where another image stands in, `rows` is changed to say which."""
        images = []
        for place, row in enumerate(rows.tolist()):
            if (image := self.training_image(row)) is None:
                rows[place], image = self.stand_in(row, views[place])
            images.append(image)
        return images

    def _image(self, row: int, fitted: bool) -> Pixels | None:
        if self._cache and (pixels := self._cache.get(row)) is not None:
            return pixels
        if row in self._damaged:
            return None

        def make() -> Pixels:
            with self.meter.stage("decode"):
                pixels = decode(encoded, self._sides[fitted])
                return augment.fit(pixels, self._recipe) if fitted else pixels

        try:
            with self.meter.stage("read"):
                encoded = self.dataset.index.read(row)
            return (
                self._cache.find_or_add(row, encoded, self._methods[fitted], make) if self._cache else make()
            )
        except UnreadableError as reason:
            self._damaged.add(row)
            self._tell(Problem(self.dataset.index.name(row), str(reason)))
            return None
        finally:
            self._beat()
