"""Depthwise convolutions. For many shapes the vendor's backward pass is a very slow general one."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from abreast.kernels.building import call
from abreast.kernels.tensors import dense, empty_images, operator, real

LARGEST_SIDE = 13


def suits(x: Tensor, weight: Tensor, stride: tuple[int, ...], padding: tuple[int, ...]) -> bool:
    side = weight.shape[2]
    return (
        weight.shape[:2] == (x.shape[1], 1)
        and 1 < side <= LARGEST_SIDE
        and stride in ((1, 1), (2, 2))
        and all(0 <= rim < side <= size + 2 * rim for size, rim in zip(x.shape[2:], padding, strict=True))
    )


class Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, top: int, left: int
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.moves = stride, top, left
        side = weight.shape[2]
        height, width = (
            (size - side) // stride + 1 for size in (x.shape[2] + 2 * top, x.shape[3] + 2 * left)
        )
        return _depthwise(x, weight, bias, height, width, top, left, stride, 1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (stride, top, left), needs = ctx.saved_tensors, ctx.moves, ctx.needs_input_grad
        grad, side = dense(grad), weight.shape[2]
        turned = x.shape[2], x.shape[3], side - 1 - top, side - 1 - left, 1, stride
        return (
            _depthwise(grad, weight.flip(2, 3), None, *turned) if needs[0] else None,
            _depthwise_gradient(x, grad, side, top, left, stride) if needs[1] else None,
            grad.sum((0, 2, 3)) if needs[2] else None,
            *[None] * 3,
        )


def _empty_output(x: Tensor, weight: Tensor, bias: Tensor | None, height: int, width: int, *_: int) -> Tensor:
    return empty_images(x, *x.shape[:2], height, width)


@operator(_empty_output)
def _depthwise(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    height: int,
    width: int,
    top: int,
    left: int,
    stride: int,
    gap: int,
) -> Tensor:
    y, kernels = _empty_output(x, weight, bias, height, width), weight.flatten(1).T.to(real(x)).contiguous()
    bias = None if bias is None else bias.to(real(x)).contiguous()
    sizes = *x.shape, height, width, top, left, stride, gap
    call("depthwise", "convolve", weight.shape[2], dense(x), kernels, bias, y, *sizes)
    return y


@operator(lambda x, grad, side, *_: x.new_empty(x.shape[1], 1, side, side, dtype=real(x)))
def _depthwise_gradient(x: Tensor, grad: Tensor, side: int, top: int, left: int, stride: int) -> Tensor:
    gradients = x.new_empty(len(x), side * side, x.shape[1], dtype=real(x))
    sizes = *x.shape, *grad.shape[2:], top, left, stride
    call("depthwise", "kernel_gradients", side, dense(x), dense(grad.to(x.dtype)), gradients, *sizes)
    return gradients.sum(0).T.contiguous().view(-1, 1, side, side)
