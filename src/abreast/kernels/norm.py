"""Batch norm in training, with its sums held in registers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from abreast.kernels.building import call
from abreast.kernels.tensors import are_images, dense, real

LEAST_VALUES = 2**17  # fewer take torch less time than this takes Python
_VALUES_IN_CACHE = 2**13


def batch_norm(
    times: float,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`F.batch_norm`. The compiler does better with torch's, which it fuses with what follows."""
    x, given = input, [t for t in (running_mean, running_var, weight, bias) if t is not None]
    if (
        torch.compiler.is_compiling()
        or not (training and are_images(x) and times * x.numel() >= LEAST_VALUES and x.numel() > x.shape[1])
        or any(t.shape != x.shape[1:2] or t.dtype != real(x) for t in given)
    ):
        return F.batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps)
    x, pixels = dense(x), x.numel() // x.shape[1]
    with torch.no_grad():
        # Squares around a rough mean lose nothing when the true one is taken off.
        centre = x.permute(0, 2, 3, 1).flatten(0, 2)[:: pixels // 61 + 1].mean(0, dtype=real(x))
        offset, square = _moments(x, centre, x, centre).div_(pixels)
        mean, variance = centre + offset, square.addcmul(offset, offset, value=-1).clamp_(min=0)
        if running_mean is not None and running_var is not None:
            # As in torch's, their versions must not move: an earlier call may have saved them.
            running_mean.data.lerp_(mean, momentum)
            running_var.data.lerp_(variance * (pixels / (pixels - 1)), momentum)
    return _Normalise.apply(x, weight, bias, mean, variance.add_(eps).rsqrt_())  # type: ignore[no-any-return]


class _Normalise(torch.autograd.Function):
    """The gradient takes into account that the statistics are those of `x`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, inverse: Tensor
    ) -> Tensor:
        scale = inverse if weight is None else inverse * weight
        ctx.save_for_backward(x, mean, inverse, scale)
        return _blend(x, mean, scale, torch.zeros_like(mean) if bias is None else bias.contiguous())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, mean, inverse, scale), needs, grad = ctx.saved_tensors, ctx.needs_input_grad, dense(grad)
        bias_gradient, products = _moments(grad, torch.zeros_like(mean), x, mean)
        weight_gradient, each = products * inverse, scale * (-x.shape[1] / x.numel())
        return (
            _blend(x, mean, each * weight_gradient * inverse, each * bias_gradient, grad, scale),
            weight_gradient if needs[1] else None,
            bias_gradient if needs[2] else None,
            *[None] * 2,
        )


def _moments(a: Tensor, a_centre: Tensor, b: Tensor, b_centre: Tensor) -> Tensor:
    channels = a.shape[1]
    pixels, run = a.numel() // channels, max(32, _VALUES_IN_CACHE // channels)
    sums = a_centre.new_empty(-(-pixels // run), 2, channels)
    call("norm", "moments", 0, a, a_centre, b, b_centre, sums, pixels, channels, run)
    return sums.sum(0)


def _blend(
    x: Tensor,
    centre: Tensor,
    scale: Tensor,
    shift: Tensor,
    other: Tensor | None = None,
    other_scale: Tensor | None = None,
) -> Tensor:
    result, channels = torch.empty_like(x), x.shape[1]
    call(
        "norm",
        "blend",
        0,
        x,
        centre,
        scale,
        shift,
        other,
        other_scale,
        result,
        x.numel() // channels,
        channels,
    )
    return result
