"""The loader: rows of a data set to batches of pixels, the same on any replica and whatever is cached."""

import contextlib
import functools
import itertools
import math
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import PIL
import simplejpeg
import torch
from numpy.typing import NDArray

from abreast.config.errors import InputError
from abreast.config.pixel_format import RGB
from abreast.config.recipe import Recipe
from abreast.data import augment
from abreast.data.cache import FileCache, ImageCache, SharedCache
from abreast.data.class_balance import BalancedStream
from abreast.data.collated import Collated
from abreast.data.crop_kernel import CropKernel, Crops
from abreast.data.dataset import Dataset
from abreast.data.decode import UNUSED_BANDS, UNUSED_PAGES, Encoded, Pixels, UnreadableError, decode
from abreast.data.item import Packing
from abreast.data.loading_timer import LoadingTimer
from abreast.data.outage import OutageRetrier
from abreast.data.pipelines import find_pipeline
from abreast.data.resolution import crops, decode_side, fits_first, grouped_samples, input_sizes
from abreast.data.rng import Floats, Ints, Purpose, generator_seeds, samples_at, uniforms
from abreast.data.user_dataset import image_at, normalisation_of
from abreast.data.user_samples import Transform
from abreast.hardware.compiler import BuildError
from abreast.hardware.machine import compiler_command
from abreast.runs.events import EventSink, Note, Problem
from abreast.runs.ledger import LoadingTimes

_MAX_SUBSTITUTE_TRIES = 50
MIN_IMAGES_FOR_KERNEL = 10_000  # in a run. Fewer would not repay compiling the crop kernel
# Part of every cache key. Increase the first number whenever our own code changes the decoded pixels.
_DECODER_VERSIONS = (1, PIL.__version__, simplejpeg.__version__, torch.__version__)


class Batch(NamedTuple):
    inputs: torch.Tensor | Collated  # `pixels`, or samples for a step of the user's own
    targets: torch.Tensor
    rows: Ints

    @property
    def pixels(self) -> torch.Tensor:
        """N x H x W x C, in the `PixelFormat`, or as floats from a `--preprocessing` pipeline."""
        assert isinstance(self.inputs, torch.Tensor)
        return self.inputs


class Samples(NamedTuple):
    """Decoded training images and their targets, before augmentation."""

    images: Sequence[Pixels] | Pixels
    targets: Sequence[Any] | NDArray[Any]
    rows: Ints


Cropper = Callable[[Sequence[Pixels | Encoded], Floats], Crops]  # see `CropKernel.crop`


class Loader:
    """Reads, decodes, caches and augments images. Several threads may use it at once.

    A row is a position in the index, and a sample is a position in `dataset.train`. A view numbers the
    augmentations of a sample: it is the epoch, or with `--views` the number of a fixed view.
    """

    def __init__(
        self,
        dataset: Dataset,
        recipe: Recipe,
        cache: SharedCache | None,
        emit: EventSink,
        heartbeat: Callable[[], None] = lambda: None,
        retrier: OutageRetrier | None = None,
    ) -> None:
        """`heartbeat` is called after each image that had to be read. A `retrier` waits out outages."""
        for file in dataset.index.datasets if recipe.has_images else ():
            normalisation_of(file)  # builds the Dataset once now, and not in each loader thread
        self.dataset = dataset
        self.meter = LoadingTimer()
        self.retrier = retrier
        self._recipe = recipe
        self._emit = emit
        self._heartbeat = heartbeat
        self._corrupt_rows: set[int] = set()
        self._pixel_format = recipe.image.pixel_format
        # When a recipe is made, it is noted if the training images have pages or bands that go unused.
        self._noted_losses = {UNUSED_BANDS, UNUSED_PAGES} if len(dataset.train.array) else set()
        self._cache: ImageCache | None = None
        self._file_cache: FileCache | None = None
        with contextlib.suppress(OSError):
            if cache and cache.use.holds_files:
                self._file_cache = FileCache(cache, emit)
            elif cache:
                self._cache = ImageCache(cache, self._pixel_format, emit)

        self._label_type = dataset.label_type
        self._augment: augment.Augmentation = pkgutil.resolve_name(self._label_type.augmentation)
        self._pipeline = find_pipeline(recipe.image.preprocessing)
        self._crops = crops(recipe, spatial_targets=self._label_type.is_spatial)
        self._fits_first = fits_first(recipe, spatial_targets=self._label_type.is_spatial)

        # Both are looked up by whether the image is then fitted to the input size.
        self._decode_sides = {fitted: decode_side(recipe, fitted=fitted) for fitted in (False, True)}
        self._cache_methods = {fitted: self._cache_method(fitted) for fitted in (False, True)}

    def sample_order(self, start: int, stop: int) -> tuple[Ints, Ints]:
        """Returns the samples at positions `start` to `stop` of the training stream, and their views."""
        recipe = self._recipe
        if recipe.image.fit == "keep":
            samples, epochs = grouped_samples(recipe, self._input_sizes, start, stop)
        elif recipe.loss.balance == "sampling":
            samples, epochs = self._balanced_stream.at(start, stop)
        else:
            samples, epochs = samples_at(recipe.seed, len(self.dataset.train.array), start, stop)
        return samples, epochs % recipe.augment.views if recipe.augment.views else epochs

    def slice_shapes(self, step: int) -> list[tuple[int, ...]] | None:
        """Returns the length, height and width of each slice, or None if all images have one size."""
        recipe = self._recipe
        if recipe.image.fit != "keep":
            return None
        samples, _ = self.sample_order(step * recipe.batch_size, (step + 1) * recipe.batch_size)
        sizes = self._input_sizes[samples]
        return [(len(sizes[part]), *sizes[part].max(0).tolist()) for part in recipe.slices]

    def slice_pixels(self, step: int) -> list[int] | None:
        shapes = self.slice_shapes(step)
        return list(map(math.prod, shapes)) if shapes else None

    def unused_images(self, step: int) -> int:
        """Returns how many images were too late for the last full batch. Only a renderer leaves any."""
        return 0

    def interrupt(self, wanted: bool) -> None:
        """While `wanted`, threads that wait for images give up."""
        if self.retrier:
            self.retrier.is_interrupted = wanted

    def loading_times(self) -> LoadingTimes:
        return self.meter.read()

    def training_batch(self, samples: Ints, views: Ints) -> Batch:
        if self._kernel:
            return self._cropped_batch(self._kernel.crop, samples, views, self._cache)
        with self.meter.batch():
            recipe = self._recipe
            draws = self.geometry_draws(samples, views)
            images, targets, rows = self._load_samples(samples, views)
            if recipe.augment.transform:
                images = list(map(self._apply_transform, images, samples.tolist(), views.tolist()))
            pixels, moved_targets = self._augment(images, targets, draws, recipe)
            if recipe.augment.jitter:
                pixels = augment.apply_jitter(pixels, self.jitter_factors(samples, views))
            return Batch(pixels, moved_targets, rows)

    def batch_cropped_by(self, crop: Cropper, samples: Ints, views: Ints) -> Batch:
        """Like `training_batch`, with another decoder. Cached pixels would differ from that one's."""
        return self._cropped_batch(crop, samples, views, cache=None)

    def cached_samples(self, samples: Ints) -> NDArray[np.bool_]:
        """Returns which samples the cache has, as pixels or as files."""
        cache, rows = self._cache or self._file_cache, self.dataset.train.array[samples].tolist()
        return np.array(
            [each is not None for each in (cache.get_each(rows) if cache else [None] * len(rows))]
        )

    def evaluation_batch(self, rows: Ints) -> Batch:
        """Returns an evaluation batch. Corrupt images are left out, so it may be short or empty."""
        pixels: NDArray[Any] | None = self._cached_batch(rows)
        if pixels is None:
            images = self._images(rows.tolist(), [None] * len(rows), fitted=not self._pipeline)
            rows = rows[[image is not None for image in images]]
            valid = [image for image in images if image is not None]
            if self._pipeline:
                pixels = self._pipeline(valid, None, self._recipe.image)
            else:
                pixels = np.array(valid, self._pixel_format.dtype)
        targets = self._label_type.evaluation_targets(self.dataset, rows)
        return Batch(torch.from_numpy(pixels), torch.from_numpy(targets), rows)

    def geometry_draws(self, samples: Ints, views: Ints) -> augment.Draws:
        recipe = self._recipe
        if self._pipeline:
            window = self._uniforms(Purpose.AUGMENT, self._pipeline.num_draws, samples, views)
        else:
            window = self._uniforms(Purpose.AUGMENT, augment.NUM_DRAWS[recipe.augment.mode], samples, views)
            # Flips alternate between epochs. Independent ones would repeat half of the images unchanged.
            window[:, 0] = (uniforms(Purpose.FLIP, recipe.seed, samples) + views % 2 / 2) % 1
        return augment.Draws(
            window, self._uniforms(Purpose.ROTATE, augment.NUM_ROTATION_DRAWS, samples, views)
        )

    def jitter_factors(self, samples: Ints, views: Ints) -> torch.Tensor:
        draws = self._uniforms(Purpose.JITTER, augment.num_jitter_draws(self._recipe), samples, views)
        return augment.jitter_factors(draws, self._recipe)

    def training_image(self, row: int, view: int = 0) -> Pixels | None:
        """Returns an image before augmentation, or None if it is corrupt.

        The view matters only for a user-supplied Dataset with random transforms.
        """
        return self._images([row], [view], self._fits_first)[0]

    def training_images(self, rows: Ints) -> dict[int, Pixels]:
        """Returns images before augmentation by their rows, without the corrupt ones."""
        images = self._images(rows.tolist(), [0] * len(rows), self._fits_first)
        return {row: image for row, image in zip(rows.tolist(), images, strict=True) if image is not None}

    def substitute(self, row: int, view: int) -> tuple[int, Pixels]:
        """Returns the row and the pixels of an image that replaces a corrupt one.

        The batch keeps its size, so no other replica needs to know.
        """
        for other in self._substitute_rows(row, view):
            if (image := self.training_image(other, view)) is not None:
                return other, image
        raise self._no_substitute_error(row)

    def _substitute_rows(self, row: int, view: int) -> list[int]:
        train = self.dataset.train.array
        draws = uniforms(Purpose.SUBSTITUTE, self._recipe.seed, view, row, np.arange(_MAX_SUBSTITUTE_TRIES))
        return list(train[(draws * len(train)).astype(np.int64)].tolist())

    def _no_substitute_error(self, row: int) -> InputError:
        return InputError(
            f"{_MAX_SUBSTITUTE_TRIES} training images in a row cannot be read, among them "
            f"{self.dataset.index.name(row)}. Check that the data is still there."
        )

    @functools.cached_property
    def _kernel(self) -> CropKernel | None:
        """The crop kernel, if it can make this recipe's batches and is worth compiling."""
        recipe = self._recipe
        is_plain_crop = recipe.augment.mode == "crop" and self._augment is augment.augment_batch
        has_other_steps = self._pipeline or recipe.augment.transform or recipe.augment.random_dataset
        if not is_plain_crop or has_other_steps or recipe.data.frames or self._pixel_format != RGB:
            return None
        if recipe.steps * recipe.batch_size < MIN_IMAGES_FOR_KERNEL or not compiler_command():
            return None
        try:
            return CropKernel.checked(recipe, self._decode_sides[False])
        except BuildError as error:
            self._emit(Note(f"Images are loaded without the crop kernel, which is slower: {error}."))
            return None

    @functools.cached_property
    def _balanced_stream(self) -> BalancedStream:
        return BalancedStream(self._recipe.seed, self.dataset.targets.array[self.dataset.train.array])

    @functools.cached_property
    def _input_sizes(self) -> Ints:
        return input_sizes(self.dataset.index.sizes[self.dataset.train.array], self._recipe)

    @functools.cached_property
    def _transform(self) -> Transform:
        """It is loaded on first use, so that a model can be evaluated after the function is gone."""
        return Transform(self._recipe.augment.transform)

    def _cache_method(self, fitted: bool) -> bytes:
        """Describes everything but the file's bytes that decides an image's cached pixels."""
        image = self._recipe.image
        padding = image.pad_colour if image.fit == "pad" else []
        fitting = (image.size, image.fit, image.centre, image.interpolation, *padding)
        decoding = (_DECODER_VERSIONS, self._pixel_format, self._decode_sides[fitted])
        return repr((*decoding, fitted and fitting)).encode()

    def _uniforms(self, purpose: Purpose, count: int, samples: Ints, views: Ints) -> Floats:
        return uniforms(purpose, self._recipe.seed, views[:, None], samples[:, None], np.arange(count))

    def _apply_transform(self, image: Pixels, sample: int, view: int) -> Pixels:
        recipe = self._recipe
        image = self._transform(image, generator_seeds(Purpose.TRANSFORM, recipe.seed, view, sample))
        return image if self._crops else augment.fit(image, recipe)

    def _load_samples(self, samples: Ints, views: Ints) -> Samples:
        rows = self.dataset.train.array[samples]
        cached = self._cached_batch(rows) if self._fits_first else None
        images = self._images_or_substitutes(rows, views) if cached is None else cached
        return Samples(images, self._label_type.training_targets(self.dataset, rows), rows)

    def _cached_batch(self, rows: Ints) -> Pixels | None:
        """Returns all the images as one array, if all are cached at the input size."""
        if not self._cache or self._recipe.image.fit in ("keep", "tile") or self._pipeline:
            return None
        return self._cache.get_all(rows, *self._recipe.image.size)

    def _cropped_batch(self, crop: Cropper, samples: Ints, views: Ints, cache: ImageCache | None) -> Batch:
        """Crops all images at once. A file that will not be cached is left to `crop` to decode."""
        with self.meter.batch():
            recipe, rows = self._recipe, self.dataset.train.array[samples]
            draws = self.geometry_draws(samples, views)
            images: list[Pixels | Encoded | None] = [None] * len(rows)
            if cache:
                images[:] = cache.get_each(rows.tolist())
            missing = [
                n
                for n, row in enumerate(rows.tolist())
                if images[n] is None and row not in self._corrupt_rows
            ]
            missing_rows = rows[missing].tolist()
            files = self._files(missing_rows, views[missing].tolist(), self._kernel)
            for position, row, file in zip(missing, missing_rows, files, strict=True):
                images[position] = file
                if file and cache and cache.admits(row):
                    images[position] = self._decoded(row, file, False, cache)

            # What is None or no plain JPEG leaves a gap, and goes the slow way.
            crops = crop([b"" if image is None else image for image in images], draws.window)
            files_cropped = sum(isinstance(image, Encoded) for image in images)
            rest = []
            for position in crops.gaps:
                if isinstance(image := images[position], Encoded):
                    image = self._decoded(int(rows[position]), image, False, None)
                    files_cropped -= 1
                if image is None:
                    rows[position], image = self.substitute(rows[position], views[position])
                rest.append(image)
            self.meter.add("decode", crops.decode_seconds, files_cropped)

            pixels = crops.pixels

            def upload(tensor: torch.Tensor) -> torch.Tensor:
                return tensor.to(pixels.device)

            if rest:
                pixels[crops.gaps] = upload(augment.random_crops(rest, draws.window[crops.gaps], recipe))
            pixels = augment.rotate_batch(pixels, draws.rotation, recipe, upload)
            if recipe.augment.jitter:
                pixels = augment.apply_jitter(pixels, upload(self.jitter_factors(samples, views)))
            targets = np.asarray(self._label_type.training_targets(self.dataset, rows))
            return Batch(pixels, torch.from_numpy(targets), rows)

    def _images_or_substitutes(self, rows: Ints, views: Ints) -> list[Pixels]:
        """A corrupt image's entry in `rows` is changed to its substitute's."""
        images = []
        for position, image in enumerate(self._images(rows.tolist(), views.tolist(), self._fits_first)):
            if image is None:
                rows[position], image = self.substitute(rows[position], views[position])
            images.append(image)
        return images

    def _images(self, rows: list[int], views: Sequence[int | None], fitted: bool) -> list[Pixels | None]:
        """Returns decoded images, and None for each corrupt one. A view of None is for evaluation."""
        is_random = self._recipe.augment.random_dataset and None not in views
        cache = None if is_random else self._cache
        images: list[Pixels | None] = cache.get_each(rows) if cache else [None] * len(rows)
        # A random transform may succeed for another view, and must do so on whichever replica loads it.
        missing = [
            position
            for position, row in enumerate(rows)
            if images[position] is None and (is_random or row not in self._corrupt_rows)
        ]
        files = self._files(
            [rows[position] for position in missing], [views[position] for position in missing]
        )
        for position, encoded in zip(missing, files, strict=True):
            if encoded is not None:
                images[position] = self._decoded(rows[position], encoded, fitted, cache)
        return images

    def _files(
        self, rows: list[int], views: Sequence[int | None], kernel: CropKernel | None = None
    ) -> Iterator[Encoded | None]:
        """Yields each image's bytes, or None if it cannot be read. A remote storage is read side by side."""

        def read(position: int) -> bytes | None:
            row = rows[position]
            attempt = functools.partial(self._read, row, views[position])
            try:
                file = self.retrier.read(row, attempt) if self.retrier else attempt()
            except UnreadableError as reason:
                self._mark_corrupt(row, reason)
                return None
            if self._file_cache:
                self._file_cache.add(row, file)
            return file

        if not rows:
            return
        storage = self.dataset.index.storage
        at_hand: list[Encoded | None] = [None] * len(rows)
        if self._file_cache:
            at_hand = self._file_cache.get_each(rows)
        elif kernel and not storage.concurrent_reads:
            at_hand = self._read_at_once(kernel, rows)
        fetched = storage.map(read, [position for position, file in enumerate(at_hand) if file is None])
        for file in at_hand:
            if file is None:
                with self.meter.stage("read"):
                    file = next(fetched)
                self._heartbeat()
            yield file

    def _read_at_once(self, kernel: CropKernel, rows: list[int]) -> list[Encoded | None]:
        locations = list(map(self.dataset.index.location, rows))
        with self.meter.stage("read"):
            files = kernel.read(locations)
        self.meter.add("read", 0.0, len(files) - files.count(None) - 1)  # the stage has counted one
        self._heartbeat()
        if self.retrier:
            for row, location in itertools.compress(zip(rows, locations, strict=True), files):
                self.retrier.note_readable(row, location)
        return files

    def _read(self, row: int, view: int | None) -> bytes:
        location = self.dataset.index.location(row)
        if view is None or location.packing != Packing.DATASET:
            return self.dataset.index.read(row)
        seeds = generator_seeds(Purpose.DATASET, self._recipe.seed, view, row)
        return image_at(location, seeds, allow_random=self._recipe.augment.random_dataset)

    def _decoded(self, row: int, file: Encoded, fitted: bool, cache: ImageCache | None) -> Pixels | None:
        encoded = bytes(file)

        def warn(loss: str) -> None:
            if loss not in self._noted_losses:
                self._noted_losses.add(loss)
                self._emit(Note(f"{self.dataset.index.name(row)}: {loss}. Others like it are not listed."))

        def decoded() -> Pixels:
            with self.meter.stage("decode"):
                pixels = decode(encoded, self._decode_sides[fitted], self._pixel_format, warn)
                return augment.fit(pixels, self._recipe) if fitted else pixels

        try:
            return (
                cache.find_or_add(row, encoded, self._cache_methods[fitted], decoded) if cache else decoded()
            )
        except UnreadableError as reason:
            self._mark_corrupt(row, reason)
            return None

    def _mark_corrupt(self, row: int, reason: UnreadableError) -> None:
        if row not in self._corrupt_rows:
            self._corrupt_rows.add(row)
            self._emit(Problem(self.dataset.index.name(row), str(reason)))


def make_loader(dataset: Dataset, *arguments: Any) -> Loader:
    """Returns the kind of loader that the data set needs. The arguments are `Loader`'s."""
    loader: Loader = pkgutil.resolve_name(dataset.label_type.loader)(dataset, *arguments)
    return loader
