"""What the kernels ask of a tensor, and how one becomes an operator that torch's compiler can call."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from abreast.kernels.building import DTYPES

Compute = TypeVar("Compute", bound=Callable[..., Any])

LEAST_CHANNELS = 16  # the widest vector
_OPERATORS = torch.library.Library("abreast", "DEF")


def are_images(x: Tensor) -> bool:
    """In channels-last memory, with enough channels to fill a vector."""
    return (
        x.ndim == 4
        and x.device.type == "cpu"
        and x.dtype in DTYPES
        and x.shape[1] >= LEAST_CHANNELS
        and x.numel() > 0
        and x.stride(1) == 1
    )


def dense(images: Tensor) -> Tensor:
    return images.contiguous(memory_format=torch.channels_last)


def empty_images(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty(
        shape, dtype=dtype or like.dtype, device=like.device, memory_format=torch.channels_last
    )


def real(x: Tensor) -> torch.dtype:
    """The dtype of a kernel's arithmetic, and so of its weights."""
    return torch.promote_types(x.dtype, torch.float32)


def autocast(x: Tensor) -> Tensor:
    """What mixed precision does to the input of a convolution or a matmul."""
    is_cast = torch.is_autocast_enabled("cpu") and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype("cpu")) if is_cast else x


def pair(value: Any) -> tuple[Any, ...]:
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    return values * 2 if len(values) == 1 else values


def operator(empty_result: Callable[..., Any]) -> Callable[[Compute], Compute]:
    """`torch.library.custom_op` would import the compiler, which takes seconds."""

    def register(compute: Compute) -> Compute:
        name = compute.__name__.lstrip("_")
        _OPERATORS.define(name + torch.library.infer_schema(compute, mutates_args=()))
        _OPERATORS.impl(name, compute, "CPU")
        _OPERATORS.impl(name, empty_result, "Meta")
        return getattr(torch.ops.abreast, name).default  # type: ignore[no-any-return]

    return register
