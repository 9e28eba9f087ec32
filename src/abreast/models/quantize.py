"""Running a model's frozen layers in int8. The model itself, and so what gets saved, stays as it is."""

import contextlib
import copy
import math
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from abreast.config.errors import ReplicaError
from abreast.config.sections import ImageConfig
from abreast.hardware.compiler import BuildError
from abreast.hardware.random_state import preserve_random_state
from abreast.kernels.int8 import Int8Layers
from abreast.kernels.torch_internals import is_profiling
from abreast.models.freeze import Backbone, eval_mode
from abreast.models.fusion import fuse
from abreast.models.recording import Recording, record

CALIBRATION_PIXELS = 2 * 224 * 224
MAX_CALIBRATION_IMAGES = 16

_calibrated: weakref.WeakKeyDictionary[nn.Module, Int8Layers] = weakref.WeakKeyDictionary()
_recorded: weakref.WeakKeyDictionary[Backbone, Recording | None] = weakref.WeakKeyDictionary()


def calibration_images(image: ImageConfig) -> Tensor:
    """Normalised images with edges and textures at every scale, as photos have.

    They serve as well as photos, and unlike those they make the int8 layers the same for any data.
    """
    count = min(MAX_CALIBRATION_IMAGES, -(-CALIBRATION_PIXELS // (image.size[0] * image.size[1])))
    generator = torch.Generator().manual_seed(0)

    def noise(channels: int, cells: int) -> Tensor:
        grid = torch.randn(count, channels, cells, cells, generator=generator)
        return F.interpolate(grid, image.size, mode="bicubic")

    pixels = torch.full((count, image.channels, *image.size), 0.45)
    for cells in (2, 4, 8, 16, 32, 64, 128):
        patches = (3 * noise(1, cells)).tanh() * (0.5 + 0.3 * noise(1, cells))
        pixels += (patches + 0.35 * noise(image.channels, cells)) * 0.17 * cells**-0.15
    mean, std = (torch.tensor(values)[:, None, None] for values in (image.mean, image.std))
    return ((pixels.clamp(0, 1) - mean) / std).contiguous(memory_format=torch.channels_last)


def int8_layers(model: nn.Module, image: ImageConfig) -> Int8Layers:
    """Returns the context in which the model's frozen layers run in int8. It is made on first use."""
    if model not in _calibrated:
        layers, threads = Int8Layers(), torch.get_num_threads()
        torch.set_num_threads(1)  # so that every plan rounds the weights alike
        try:
            with eval_mode(model), preserve_random_state():
                layers.calibrate(lambda: model(calibration_images(image)))
        except BuildError as error:
            cause = f"The int8 kernel cannot be built: {error}."
            raise ReplicaError(cause, None, "error", "Add --no-int8.") from None
        finally:
            torch.set_num_threads(threads)
        _calibrated[model] = layers
    return _calibrated[model]


def with_int8_layers(model: nn.Module, image: ImageConfig) -> Callable[..., Any]:
    """Returns the forward pass of a model that is partly frozen."""
    layers = int8_layers(model, image)

    def forward(*args: Any, **kwargs: Any) -> Any:
        with layers:
            return model(*args, **kwargs)

    return forward


@torch.no_grad()
def fused_recording(backbone: Backbone, image: ImageConfig) -> Recording | None:
    """Returns the int8 pass for one image without the model's Python, or None if that changes any bit."""
    if backbone not in _recorded:
        layers, example = int8_layers(backbone, image), calibration_images(image)[:1]
        other = example.flip(2, 3) / 2  # with another mean and range too
        with torch.autocast("cpu", enabled=False), preserve_random_state():
            with layers:
                expected = backbone(_aligned(other))
            _recorded[backbone] = None
            with contextlib.suppress(ValueError, TypeError, RuntimeError):
                recording = fuse(record(backbone, _aligned(example), layers.substitute))
                if recording(_aligned(other)).equal(expected):
                    _recorded[backbone] = recording
    return _recorded[backbone]


def _aligned(image: Tensor) -> Tensor:
    """Returns a copy, because an image's alignment in memory can change the order of a sum."""
    return image.clone(memory_format=torch.channels_last)


class Int8Backbone:
    """A backbone's forward pass in int8, one image at a time on each thread.

    The least difference in fp32 rounding changes how some values are quantized, and grows from there. This
    way an image's features are the same, bit for bit, in any batch and with any number of threads. Its
    activations also stay in the processor's cache.
    """

    def __init__(
        self, backbone: Backbone, image: ImageConfig, kernels: contextlib.AbstractContextManager[object]
    ) -> None:
        """`kernels` is the context that it will be called in, which other threads do not inherit."""
        self._image = image
        self._kernels = kernels
        self._copies = [backbone]  # for each thread, since a module may keep things while it runs

    def __call__(self, images: Tensor) -> Tensor:
        backbone, threads = self._copies[0], torch.get_num_threads()
        layers = int8_layers(backbone, self._image)
        recording = fused_recording(backbone, self._image)
        if is_profiling():  # which tells the layers apart by their modules
            recording = None

        def features_of(own: Backbone, image: Tensor) -> Any:
            if recording:
                with contextlib.suppress(ValueError):  # the model's code may take another path for this image
                    return recording(_aligned(image))
            with layers:
                return own(_aligned(image))

        def run(own: Backbone, part: Tensor) -> Tensor:
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                return torch.cat([features_of(own, each) for each in part.split(1)])

        def run_in_thread(own: Backbone, part: Tensor) -> Tensor:
            torch.set_num_threads(1)
            with self._kernels:
                return run(own, part)

        if threads == 1:
            return run(backbone, images)
        parts = images.tensor_split(min(threads, len(images)))
        while len(self._copies) < len(parts):
            shared = {id(each): each for each in backbone.parameters()}
            self._copies.append(copy.deepcopy(backbone, shared))
        with ThreadPoolExecutor(len(parts)) as pool:
            features = torch.cat(list(pool.map(run_in_thread, self._copies, parts)))
        torch.set_num_threads(threads)  # torch also keeps the last number that any thread has set
        return features


@torch.no_grad()
def int8_error(model: nn.Module, image: ImageConfig, images: Tensor) -> float:
    """Returns the error that int8 causes, as a share of how much these images differ from each other.

    It is measured on a backbone's features, and in any other model on the output of the last int8 layer.
    """
    layers = int8_layers(model, image)
    outputs: list[Tensor] = []

    def keep(_: nn.Module, inputs: object, output: Tensor) -> None:
        if len(output) == len(images):  # a detector's later layers have a row for each box
            outputs[:] = [output.clone()]

    with contextlib.ExitStack() as stack:
        stack.enter_context(eval_mode(model))
        quantized = (m for m in model.modules() if isinstance(m, nn.Linear | nn.Conv2d))
        watched = (
            [model] if isinstance(model, Backbone) else [m for m in quantized if layers.has_weight(m.weight)]
        )
        for module in watched:
            stack.enter_context(module.register_forward_hook(keep))
        with torch.DisableTorchFunction():  # none of our kernels is in the reference
            model(images)
        if not outputs:
            return 0.0
        expected = outputs.pop()
        with layers:
            model(images)
    error = float((outputs[0] - expected).norm() / (expected - expected.mean(0)).norm())
    return error if math.isfinite(error) else math.inf
