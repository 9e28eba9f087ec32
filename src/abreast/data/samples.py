"""A sample as the user's code gives it, from a Dataset or a renderer. Each function raises ValueError."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from abreast.data.decode import Pixels, UnreadableError, as_rgb
from abreast.data.targets import plain


def image_and_target(sample: Any) -> tuple[Any, Any]:
    if isinstance(sample, Mapping) and "image" in sample:
        rest = {key: value for key, value in sample.items() if key != "image"}
        sample = sample["image"], rest.get("label", rest.get("target", rest))
    if not (isinstance(sample, tuple | list) and len(sample) >= 2):
        raise ValueError("each sample must be an (image, label) pair, or a dict of the two")
    return sample[0], plain(sample[1])


def pixels_of(image: Any) -> Pixels:
    """With one channel or three."""
    if isinstance(image, Image.Image):
        try:
            image = as_rgb(ImageOps.exif_transpose(image))
        except Exception as error:  # Pillow decodes only now
            raise UnreadableError(f"damaged: {error}") from None
    pixels = np.atleast_3d(np.asarray(image))
    if pixels.ndim == 3 and pixels.shape[0] in (1, 3) and pixels.shape[2] not in (1, 3):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.dtype.kind == "f" and pixels.size and 0 <= pixels.min() <= pixels.max() <= 1:
        pixels = np.rint(pixels * 255).astype(np.uint8)
    if pixels.dtype != np.uint8 or pixels.shape[2:] not in ((1,), (3,)) or not pixels.size:
        raise ValueError(
            "images must be PIL images, or grey or RGB arrays of uint8 or of floats from 0 to 1, not "
            f"{pixels.dtype} of shape {pixels.shape}"
        )
    return pixels
