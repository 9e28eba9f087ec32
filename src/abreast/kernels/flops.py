"""The FLOPs of our kernels, from their arguments as a profiler's trace records them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Shapes = Sequence[Sequence[int]]  # of an operator's arguments; empty for one that is no tensor
Values = Sequence[Any]  # of its arguments; None for a tensor


class Flops(NamedTuple):
    """A multiplication and an addition count as two."""

    executed: float
    direct: float  # that a direct convolution would take


def conv_output_side(side: int, kernel: int, stride: int, padding: int, dilation: int) -> int:
    return (side + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1


def attention_flops(query: Sequence[int], key: Sequence[int], value: Sequence[int]) -> float:
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def attention_backward_flops(query: Sequence[int], key: Sequence[int], value: Sequence[int]) -> float:
    """Five matmuls for the forward pass's two, since the attention weights are computed again."""
    return 2.5 * attention_flops(query, key, value)


def _winograd(inputs: Sequence[int], out_channels: int, kernel: int) -> Flops:
    """A tile of 4x4 outputs takes one multiplication for each of its inputs. Transforms are not counted."""
    batch, in_channels, height, width = inputs
    pairs = 2 * batch * in_channels * out_channels
    tiles = math.ceil(height / 4) * math.ceil(width / 4)
    return Flops(pairs * tiles * (kernel + 3) ** 2, pairs * height * width * kernel**2)


def _depthwise(shapes: Shapes, values: Values) -> Flops:
    (batch, *_), weight = shapes[:2]
    height, width, _, _, _, input_dilation = values[3:9]
    flops = 2 * batch * height * width * math.prod(weight) / input_dilation**2
    return Flops(flops, flops)


def _depthwise_weight_grad(shapes: Shapes, values: Values) -> Flops:
    flops = 2 * math.prod(shapes[1]) * values[2] ** 2
    return Flops(flops, flops)


def _matmul(shapes: Shapes, values: Values) -> Flops:
    """Also a 1x1 convolution, whose second argument is its matrix."""
    flops = 2 * math.prod(shapes[0]) * shapes[1][1]
    return Flops(flops, flops)


def _dense_conv_weight_grad(shapes: Shapes, values: Values) -> Flops:
    flops = 2 * shapes[0][1] * math.prod(shapes[1]) * values[2] ** 2
    return Flops(flops, flops)


def _int8_conv(shapes: Shapes, values: Values) -> Flops:
    (batch, channels, *sides), (_, taps, _), (out_channels,) = shapes[0], shapes[3], shapes[4]
    sides, kernel = [conv_output_side(side, *values[6]) for side in sides], values[6][0]
    tile = 1 if taps == kernel**2 else 2  # Winograd's has 2x2 outputs
    pairs, tiles = 2 * batch * channels * out_channels, math.prod(math.ceil(side / tile) for side in sides)
    return Flops(pairs * tiles * taps, pairs * math.prod(sides) * kernel**2)


def _int8_linear(shapes: Shapes, values: Values) -> Flops:
    flops = 2 * math.prod(shapes[0]) * shapes[4][0]
    return Flops(flops, flops)


def _attention(shapes: Shapes, values: Values) -> Flops:
    flops = attention_flops(*shapes[:3])
    return Flops(flops, flops)


def _attention_backward(shapes: Shapes, values: Values) -> Flops:
    flops = attention_backward_flops(*shapes[1:4])
    return Flops(flops, flops)


# Patterns for the names of these operators and of their callers.
OWN_CONVOLUTIONS = "winograd|depthwise|(int8|pointwise|dense)_?conv"
OWN_MATMULS = "int8_linear|::matmul$|^Matmul(Backward)?$"
OWN_FORMULAS: dict[str, Callable[[Shapes, Values], Flops]] = {
    "abreast::winograd": lambda shapes, _: _winograd(shapes[0], shapes[1][0], shapes[1][2]),
    "abreast::winograd_weight_grad": lambda shapes, values: _winograd(shapes[0], shapes[1][1], values[2]),
    "abreast::depthwise": _depthwise,
    "abreast::depthwise_weight_grad": _depthwise_weight_grad,
    "abreast::matmul": _matmul,
    "abreast::pointwise_conv": _matmul,
    "abreast::dense_conv_weight_grad": _dense_conv_weight_grad,
    "abreast::attention": _attention,
    "abreast::attention_bf16": _attention,
    "abreast::attention_backward": _attention_backward,
    "abreast::int8_conv": _int8_conv,
    "abreast::int8_linear": _int8_linear,
}
