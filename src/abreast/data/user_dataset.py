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

from abreast.data.decode import UnreadableError, raw_image
from abreast.data.item import Place
from abreast.data.samples import image_and_target, pixels_of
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
                f"not a {type(dataset).__name__}. A function that draws images takes (index, rng), or yields."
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
    try:
        return image_and_target(sample)
    except ValueError as error:
        raise InputError(f"{reference}: {error}.") from None


def image_at(place: Place) -> bytes:
    image, target = sample_at(place.file, place.offset)
    if target_checksum(target) != place.checksum:
        raise InputError(
            f"Sample {place.offset} of {dataset_at(place.file)[0]} has another label than when it was "
            "listed. The function must give the same samples in the same order every time."
        )
    return encode(image)


def target_checksum(target: Any) -> int:
    return zlib.crc32(repr(target).encode())


def encode(image: Any) -> bytes:
    if isinstance(image, bytes):
        return image
    try:
        pixels = pixels_of(image)
    except ValueError as error:
        raise InputError(f"A Dataset's {error}. Leave out Normalize: abreast does that itself.") from None
    return raw_image(pixels.tobytes(), *pixels.shape[:2])
