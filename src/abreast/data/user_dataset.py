"""The user's own torch Dataset, from `file.py:function`. Each process that reads it makes its own."""

import contextlib
import functools
import random
import sys
import threading
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from abreast.data.decode import UnreadableError, as_rgb, raw_image
from abreast.data.item import Place
from abreast.data.user_code import blame, find_function
from abreast.errors import InputError

_lock = threading.Lock()  # a Dataset is written for worker processes, not for threads


@functools.cache
def datasets(reference: str) -> dict[str, Any]:
    """By the name of their split. The function gives one Dataset, a (train, val) pair, or a dict."""
    with contextlib.redirect_stdout(sys.stderr):
        function = find_function(reference)
        # So that a random split comes out the same in every process.
        random.seed(0)
        np.random.seed(0)
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(0)
        try:
            made = function()
        except Exception as error:
            raise InputError(f"{reference} failed: {blame(reference, error)}") from None
    if isinstance(made, tuple):
        made = dict(zip(("train", "val", "test"), made, strict=False))
    found = dict(made) if isinstance(made, Mapping) else {"": made}
    for dataset in found.values():
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise InputError(
                f"{reference} must return a Dataset that has a length and can be indexed, "
                f"not a {type(dataset).__name__}."
            )
    return found


def dataset_at(file: str) -> tuple[str, Any]:
    """The reference and the Dataset that a place's `file.py:function#split` names."""
    reference, _, split = file.rpartition("#")
    return reference, datasets(reference)[split]


def sample_at(file: str, position: int) -> tuple[Any, Any]:
    """An image, and its target as a plain value."""
    reference, dataset = dataset_at(file)
    try:
        with _lock:
            sample = dataset[position]
    except Exception as error:
        raise UnreadableError(blame(reference, error)) from None
    if isinstance(sample, Mapping) and {"image", "label"} <= sample.keys():
        sample = sample["image"], sample["label"]
    if not (isinstance(sample, tuple | list) and len(sample) >= 2):
        raise InputError(f"Each sample of {reference} must be an (image, label) pair, or a dict of the two.")
    return sample[0], plain(sample[1])


def image_at(place: Place) -> bytes:
    image, target = sample_at(place.file, place.offset)
    if target_checksum(target) != place.checksum:
        raise InputError(
            f"Sample {place.offset} of {dataset_at(place.file)[0]} has another label than when it was "
            "listed. The function must give the same samples in the same order every time."
        )
    return encode(image)


def plain(target: Any) -> Any:
    return target.tolist() if hasattr(target, "tolist") else target


def target_checksum(target: Any) -> int:
    return zlib.crc32(repr(target).encode())


def encode(image: Any) -> bytes:
    if isinstance(image, bytes):
        return image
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
    if pixels.dtype != np.uint8 or pixels.shape[2:] not in ((1,), (3,)):
        raise InputError(
            "A Dataset's images must be PIL images, or grey or RGB arrays of uint8 or of floats from 0 to 1, "
            f"not {pixels.dtype} of shape {pixels.shape}. Leave out Normalize: abreast does that itself."
        )
    return raw_image(pixels.tobytes(), *pixels.shape[:2])
