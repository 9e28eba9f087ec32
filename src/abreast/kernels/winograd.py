"""3x3 convolutions in a quarter of the multiplications, and 5x5 ones in a sixth.

The vendor's kernels already run near the processor's peak, so only less arithmetic is faster.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from abreast.kernels.building import call
from abreast.kernels.tensors import dense, empty_images, operator, real

CHANNELS = 32  # that the matmul takes at once
# Below these, changing the basis costs more than the products save.
LEAST_TILES = 32
LEAST_FILL = 0.5  # the share of the tiles' area that the image covers


def suits_weights(weight: Tensor, stride: tuple[int, ...]) -> bool:
    outputs, inputs, *sides = weight.shape
    return sides in ([3, 3], [5, 5]) and stride == (1, 1) and inputs % CHANNELS == outputs % CHANNELS == 0


def suits(x: Tensor, weight: Tensor, stride: tuple[int, ...], padding: tuple[int, ...], times: float) -> bool:
    count, _, height, width = x.shape
    tiles = -(-height // 4) * -(-width // 4)
    return (
        suits_weights(weight, stride)
        and padding == (weight.shape[2] // 2,) * 2
        and times * count * tiles >= LEAST_TILES
        and height * width >= LEAST_FILL * 16 * tiles
    )


class Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return _winograd(x, weight, bias, False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needs, grad = ctx.saved_tensors, ctx.needs_input_grad, dense(grad)
        return (
            _winograd(grad, weight.transpose(0, 1), None, True) if needs[0] else None,
            _winograd_gradient(x, grad, weight.shape[2]) if needs[1] else None,
            grad.sum((0, 2, 3)) if needs[2] else None,
        )


def _empty_output(x: Tensor, weight: Tensor, *_: object) -> Tensor:
    return empty_images(x, len(x), len(weight), *x.shape[2:])


@operator(_empty_output)
def _winograd(x: Tensor, weight: Tensor, bias: Tensor | None, turned: bool) -> Tensor:
    y, (count, inputs, height, width) = _empty_output(x, weight), x.shape
    weight, bias = weight.to(real(x)), None if bias is None else bias.to(real(x)).contiguous()
    sizes = count, height, width, inputs, len(weight)
    call("winograd", "convolve", weight.shape[2], dense(x), weight, bias, y, *sizes, *weight.stride(), turned)
    return y


def _empty_gradient(x: Tensor, grad: Tensor, side: int) -> Tensor:
    return empty_images(x, grad.shape[1], x.shape[1], side, side, dtype=real(x))


@operator(_empty_gradient)
def _winograd_gradient(x: Tensor, grad: Tensor, side: int) -> Tensor:
    gradient, (count, inputs, height, width) = _empty_gradient(x, grad, side).zero_(), x.shape
    sizes = count, height, width, inputs, grad.shape[1]
    call("winograd", "add_weight_gradient", side, dense(x), dense(grad.to(x.dtype)), gradient, *sizes)
    return gradient
