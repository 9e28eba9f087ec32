"""Max pooling whose gradient is written in one pass, without eight-byte indices."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from abreast.kernels.building import call
from abreast.kernels.tensors import are_images, dense, empty_images, operator, pair

STRIDE = 2
LEAST_VALUES = 2**17  # a smaller model should not wait for the kernel to be built


def max_pool2d(
    times: float,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: Literal[False] = False,
) -> Any:
    """`F.max_pool2d`. A call that wants indices is another function to torch."""
    x, moves = input, [pair(value) for value in (kernel_size, stride or kernel_size, padding, dilation)]
    side, step, rim, gap = (down for down, _ in moves)
    if (
        are_images(x)
        and times * x.numel() >= LEAST_VALUES
        and all(down == across for down, across in moves)
        and side in (2, 3)
        and rim in (0, 1)
        and (step, gap) == (STRIDE, 1)
        and min(x.shape[2:]) >= side
        and not ceil_mode
    ):
        return _MaxPool.apply(x, side, rim)
    return F.max_pool2d(x, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, side: int, padding: int) -> Tensor:
        y, winners = _pool(x, side, padding)
        ctx.save_for_backward(winners)
        ctx.sizes = x.shape[2], x.shape[3], side, padding
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _unpool(grad, *ctx.saved_tensors, *ctx.sizes), None, None


def _empty_outputs(x: Tensor, side: int, padding: int) -> tuple[Tensor, Tensor]:
    shape = *x.shape[:2], *((size + 2 * padding - side) // STRIDE + 1 for size in x.shape[2:])
    return empty_images(x, *shape), empty_images(x, *shape)


@operator(_empty_outputs)
def _pool(x: Tensor, side: int, padding: int) -> tuple[Tensor, Tensor]:
    y, winners = _empty_outputs(x, side, padding)
    call("pooling", "pool", side, dense(x), y, winners, *x.shape, *y.shape[2:], padding)
    return y, winners


def _empty_gradient(grad: Tensor, winners: Tensor, height: int, width: int, *_: int) -> Tensor:
    return empty_images(grad, *grad.shape[:2], height, width)


@operator(_empty_gradient)
def _unpool(grad: Tensor, winners: Tensor, height: int, width: int, side: int, padding: int) -> Tensor:
    gradient = _empty_gradient(grad, winners, height, width)
    sizes = *gradient.shape, *grad.shape[2:], padding
    call("pooling", "unpool", side, gradient, dense(grad), dense(winners), *sizes)
    return gradient
