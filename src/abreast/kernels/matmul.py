"""Linear layers and convolutions by a matmul of our own, for AMD's processors.

MKL's matmul falls well short of the peak there, and so does oneDNN's gradient of some convolutions' weights.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..hardware.machine import is_amd_processor
from .jit import (
    MIN_CHANNELS,
    call,
    channels_last,
    custom_op,
    differentiable_conv_gradients,
    empty_channels_last,
    library,
)
from .torch_internals import is_intercepted

SUITS_PROCESSOR = is_amd_processor()
MIN_ROWS = 256  # for fewer, packing the weight costs more than the kernel gains
MIN_MULTIPLICATIONS = 2**24  # a smaller model should not wait for the kernel to be built
MIN_STRIDED_CHANNELS = 128  # of the output; for fewer, copying the windows costs more than the kernel gains
# A small product of long rows is summed in parts, so that every thread has work.
_MIN_PART = 1024
_MAX_PARTIAL_ELEMENTS = 2**20
_MANY_ROWS = 4096


def may_support_weight(weight: Tensor) -> bool:
    """Whether a linear layer with this weight is large enough, given a slice with a few thousand tokens."""
    return SUITS_PROCESSOR and weight.ndim == 2 and _is_large(_MANY_ROWS, weight)


def supports_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, out: object = None, batch_scale: float = 1.0
) -> bool:
    return (
        out is None
        and suits_tensors(x, weight, bias)
        and x.ndim > 1
        and weight.ndim == 2
        and x.shape[-1] == weight.shape[1]
        and (bias is None or bias.shape == weight.shape[:1])
        and _is_large(batch_scale * math.prod(x.shape[:-1]), weight)
    )


def supports_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: tuple[int, ...],
    padding: tuple[int, ...],
    batch_scale: float,
) -> bool:
    """The convolution must be valid, and have no groups. It may be 1x1, or 3x3 with stride 2."""
    geometry = weight.shape[2], stride, padding
    is_strided = geometry == (3, (2, 2), (1, 1)) and weight.requires_grad and torch.is_grad_enabled()
    return (
        (geometry == (1, (1, 1), (0, 0)) or (is_strided and len(weight) >= MIN_STRIDED_CHANNELS))
        and suits_tensors(x, weight, bias)
        and _is_large(batch_scale * x.numel() / x.shape[1] / math.prod(stride), weight)
    )


def suits_tensors(x: Tensor, *others: Tensor | None) -> bool:
    """In lower precisions torch uses oneDNN, which is as fast on every processor."""
    return (
        SUITS_PROCESSOR
        and x.dtype in (torch.float32, torch.float64)
        and not torch.is_autocast_enabled("cpu")
        and (torch.compiler.is_compiling() or not is_intercepted())
        and all(each is None or (_is_dense(each) and each.dtype == x.dtype) for each in (x, *others))
    )


def _is_dense(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_nested
    return is_plain and tensor.device.type == "cpu" and tensor.layout == torch.strided


def _is_large(rows: float, weight: Tensor) -> bool:
    return (
        min(weight.shape[:2]) >= MIN_CHANNELS
        and rows >= MIN_ROWS
        and rows * weight.numel() >= MIN_MULTIPLICATIONS
    )


class Matmul(torch.autograd.Function):
    """A linear layer."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        needs_x, needs_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None)
        return _matmul(x, weight.T, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        rows = grad.flatten(0, -2)
        multiply = torch.matmul if torch.is_grad_enabled() else _matmul
        return (
            multiply(rows, weight).unflatten(0, grad.shape[:-1]) if needs_x else None,
            multiply(rows.T, x.flatten(0, -2)) if needs_weight else None,
            rows.sum(0) if needs_bias else None,
        )


class DenseConv(torch.autograd.Function):
    """Of a strided convolution, only the weight's gradient is ours."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.input_shape = x.shape
        ctx.stride = stride
        if stride == 1:
            return _pointwise_conv(x, weight.flatten(1).T, bias)
        if not torch.compiler.is_compiling():
            library("matmul", x.dtype, 0)  # if it cannot be built, torch can take over only now
        return F.conv2d(x, weight, bias, stride, weight.shape[2] // 2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        kernel, stride = weight.shape[2], ctx.stride
        padding = kernel // 2
        if torch.is_grad_enabled():
            return *differentiable_conv_gradients(ctx, grad, x, weight, stride=stride, padding=padding), None
        needs_x, needs_weight, needs_bias, _ = ctx.needs_input_grad
        grad = channels_last(grad)
        grad_x = None
        if needs_x and stride == 1:
            grad_x = _pointwise_conv(grad, weight.flatten(1), None)
        elif needs_x:
            unread = [(size - 1) % stride for size in ctx.input_shape[2:]]
            grad_x = F.conv_transpose2d(grad, weight, None, stride, padding, unread)
        return (
            grad_x,
            _dense_conv_weight_grad(x, grad, kernel, stride) if needs_weight else None,
            grad.sum((0, 2, 3)) if needs_bias else None,
            None,
        )


def _multiply(left: Tensor, right: Tensor, bias: Tensor | None, result: Tensor) -> None:
    """Writes `left @ right + bias` to the memory of `result`. The parts depend on the shapes alone."""
    (rows, depth), columns = left.shape, right.shape[1]
    most_parts = max(1, min(depth // _MIN_PART, _MAX_PARTIAL_ELEMENTS // (rows * columns)))
    part = -(-depth // most_parts)
    results = result if most_parts == 1 else left.new_empty(-(-depth // part), rows * columns)
    bias = None if bias is None else bias.contiguous()
    sizes = rows, depth, columns, part, *left.stride(), *right.stride()
    call("matmul", "matmul", 0, left, right, bias, results, *sizes)
    if results is not result:
        torch.sum(results, 0, out=result.as_strided([rows * columns], [1]))


def _pixels(images: Tensor) -> Tensor:
    """Returns a matrix with a row for each pixel."""
    return images.permute(0, 2, 3, 1).flatten(0, 2)


def _empty_product(left: Tensor, right: Tensor, *_: object) -> Tensor:
    return left.new_empty(*left.shape[:-1], right.shape[1])


@custom_op(_empty_product)
def _matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    product = _empty_product(left, right)
    _multiply(left.flatten(0, -2), right, bias, product)
    return product


def _empty_output(x: Tensor, matrix: Tensor, *_: object) -> Tensor:
    return empty_channels_last(x, len(x), matrix.shape[1], *x.shape[2:])


@custom_op(_empty_output)
def _pointwise_conv(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    y = _empty_output(x, matrix)
    _multiply(_pixels(x), matrix, bias, y)
    return y


def _empty_weight_grad(x: Tensor, grad: Tensor, kernel: int, *_: int) -> Tensor:
    return empty_channels_last(x, grad.shape[1], x.shape[1], kernel, kernel)


@custom_op(_empty_weight_grad)
def _dense_conv_weight_grad(x: Tensor, grad: Tensor, kernel: int, stride: int) -> Tensor:
    padded = F.pad(x, [kernel // 2] * 4) if kernel > 1 else x
    windows = padded.unfold(2, kernel, stride).unfold(3, kernel, stride).permute(0, 2, 3, 4, 5, 1)
    grad_weight = _empty_weight_grad(x, grad, kernel)
    _multiply(_pixels(grad).T, windows.reshape(-1, kernel**2 * x.shape[1]), None, grad_weight)
    return grad_weight
