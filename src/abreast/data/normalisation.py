"""The Normalize that the user's code ends in. It is undone, so that all images travel as 8-bit pixels.

It is found by watching a call, since it may be in any attribute, wrapper or global, or be a bare function.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import numpy as np

Result = TypeVar("Result")


class Scale(NamedTuple):
    """Of levels from 0 to 1, for each channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


UNSCALED = Scale((0.0,) * 3, (1.0,) * 3)


def with_scale(work: Callable[[], Result]) -> tuple[Result, Scale]:
    """Its result, and what the last Normalize that it called was given."""
    scales, tracer = [UNSCALED], sys.gettrace()

    def on_call(frame: FrameType, event: str, argument: Any) -> None:
        scales.extend(filter(None, [_scale_in(frame)]))

    sys.settrace(on_call)
    try:
        return work(), scales[-1]
    finally:
        sys.settrace(tracer)


def _scale_in(frame: FrameType) -> Scale | None:
    """A function named `normalize…` with a mean and a std, or a method of a `Normalize` that has them."""
    given, own = frame.f_locals, frame.f_locals.get("self")
    if type(own).__name__ == "Normalize":
        given = getattr(own, "__dict__", {})
    elif not frame.f_code.co_name.startswith("normalize"):
        return None
    if not any(getattr(value, "ndim", 0) == 3 for value in frame.f_locals.values()):
        return None  # it is given no image: targets are normalised too
    try:
        mean, std = (np.broadcast_to(np.ravel(np.asarray(given[name])), 3) for name in Scale._fields)
        # Seven digits are all that a float32 has, and keep 0.485 as it was written.
        scale = Scale(*(tuple(float(f"{x:.7g}") for x in values.tolist()) for values in (mean, std)))
    except (KeyError, TypeError, ValueError):
        return None
    return scale if min(scale.std) > 0 else None
