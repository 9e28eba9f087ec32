"""A sample as the user's code gives it: a Dataset, a transform or a renderer. Each raises ValueError."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from abreast.data.decode import Pixels, UnreadableError, as_rgb
from abreast.data.normalisation import Scale
from abreast.data.targets import plain

_IMAGE_KEYS = ("image", "img", "pixel_values")
# Of the range, on average. Noise and a bicubic resize overshoot by less, and a wrong scale by far more.
_MOST_CLIPPED = 0.01


def image_and_target(sample: Any) -> tuple[Any, Any]:
    if isinstance(sample, Mapping) and (key := next((key for key in _IMAGE_KEYS if key in sample), None)):
        rest = {name: value for name, value in sample.items() if name != key}
        names = ("label", "target") if "boxes" in rest else ("label", "target", "labels")
        sample = sample[key], next((rest[name] for name in names if name in rest), rest)
    if not (isinstance(sample, tuple | list) and len(sample) >= 2):
        raise ValueError("each sample must be an (image, label) pair, or a dict of the two")
    return sample[0], plain(sample[1])


def pixels_of(image: Any, scale: Scale | None = None) -> Pixels:
    """With one channel or three. Floats are from 0 to 1, or else were nearly so before they got a `scale`."""
    if isinstance(image, Image.Image):
        try:
            image = as_rgb(ImageOps.exif_transpose(image))
        except Exception as error:  # Pillow decodes only now
            raise UnreadableError(f"damaged: {error}") from None
    pixels = np.atleast_3d(np.asarray(image))
    if pixels.ndim == 3 and pixels.shape[0] in (1, 3) and pixels.shape[2] not in (1, 3):
        pixels = pixels.transpose(1, 2, 0)
    is_picture = pixels.shape[2:] in ((1,), (3,)) and pixels.size
    if is_picture and pixels.dtype.kind == "f":
        pixels = _unscaled(pixels, scale) if scale else pixels
        if 0 <= pixels.min() <= pixels.max() <= 1:
            pixels = np.rint(pixels * 255).astype(np.uint8)
    if pixels.dtype != np.uint8 or not is_picture:
        raise ValueError(
            "images must be PIL images, or grey or RGB arrays of uint8 or of floats from 0 to 1, not "
            f"{pixels.dtype} of shape {pixels.shape}"
        )
    return pixels


def _unscaled(values: NDArray[Any], scale: Scale) -> NDArray[Any]:
    mean, std = np.array(scale, np.float32)[:, : values.shape[2]]
    levels = values * std + mean
    clipped: NDArray[Any] = levels.clip(0, 1)
    if not np.abs(levels - clipped).mean() <= _MOST_CLIPPED:
        raise ValueError(
            f"images run from {values.min():.3g} to {values.max():.3g}, and no Normalize accounts for that. "
            "Give floats from 0 to 1, or end in torchvision's Normalize, which abreast can undo"
        )
    return clipped
