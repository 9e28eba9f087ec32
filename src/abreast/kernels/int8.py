"""Frozen linear layers and convolutions in int8, on x86 processors from AVX2 on.

Each pixel or token has its own scale for every 64 channels, found as it passes. So nothing is clipped, no
image affects another, and a transformer's few very large activations cost only their neighbours' precision.
"""

import copy
import ctypes
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..hardware.peak import Kernel, best_rate
from .attention import between_int8_layers
from .flops import conv_output_side
from .jit import custom_op, empty_channels_last, library, pair

HALF = 32  # channels whose products are summed in 16 bits without VNNI; two halves make a group
ZERO_POINT = 128  # of the inputs, which are unsigned
INT8_MAX, INT16_MAX = 2**7 - 1, 2**15 - 1
MAX_WEIGHT = 64  # without VNNI, so that two products with inputs of up to 255 fit in 16 bits
# The most that the norm of a half may be before rounding, which can add to it.
_ROUNDING = math.sqrt(HALF) / 2
MAX_WEIGHT_NORM = 160
MAX_INPUT_NORM = math.floor(INT16_MAX / (MAX_WEIGHT_NORM + _ROUNDING) - _ROUNDING)
# Added to each channel's variance, as a share of the mean one, since other images may vary in other channels.
VARIANCE_FLOOR = 1.0
# Winograd's transform of a kernel, for patches of 2x2 outputs. Larger patches would round too much.
_TO_POINTS = (1, 0, 0), (0.5, 0.5, 0.5), (0.5, -0.5, 0.5), (0, 0, 1)
MIN_WINOGRAD_PIXELS = 100  # of an image. With fewer, reading the larger weights takes the time that is saved


class PackedLayer(NamedTuple):
    """A layer as the kernel reads it. What is quantized is `(input - means) * factors`."""

    means: Tensor
    factors: Tensor
    panels: Tensor  # the bytes of the C++ `Weights`, by panel and tap
    units: Tensor  # for each output channel, what a scale of 1 in `panels` stands for
    bias: Tensor  # with the share of `means`

    def is_winograd(self, kernel: int) -> bool:
        return self.panels.shape[1] != kernel**2


def supports_weight(weight: Tensor) -> bool:
    if not (weight.ndim == 2 or (weight.ndim == 4 and weight.shape[2] == weight.shape[3])):
        return False
    out_channels, in_channels = weight.shape[:2]
    return in_channels > HALF and in_channels % HALF == 0 and out_channels % HALF == 0


@torch.no_grad()
def pack(weight: Tensor, bias: Tensor | None, typical: Tensor, *, winograd: bool) -> PackedLayer:
    """Quantizes a layer for inputs whose channels, on the last axis, have about the ranges of `typical`.

    With batch norm folded in, channels differ a hundredfold, and many vary little around a large mean.
    Taking out the means, and sharing each channel's range evenly between the input and the weights, divides
    the error of ResNet-50's features by five.
    """
    outputs, channels = weight.shape[:2]
    kernel = library("int8", torch.float32, 0)
    panel = kernel.panel_width()
    taps = weight.movedim(1, -1).reshape(outputs, -1, channels).contiguous()
    typical = typical.reshape(-1, channels)
    means = typical.mean(0)
    variances, powers = (typical - means).square().mean(0), taps.square().sum((0, 1))
    factors = (_with_floor(powers, 1e-12) / _with_floor(variances, VARIANCE_FLOOR)).pow(1 / 4)
    bias = F.linear(means, taps.sum(1), bias)
    if winograd:
        to_points = taps.new_tensor(_TO_POINTS)
        taps = torch.kron(to_points, to_points) @ taps
    halves = F.pad(taps / factors, (0, -channels % (2 * HALF))).view(outputs, -1, 2, HALF)
    units, scales, starts = (_round_for_32_bits if kernel.has_vnni() else _round_for_16_bits)(halves)
    words = [  # each is outputs x groups x count, with four bytes in an element
        starts.view(torch.int32),
        halves.to(torch.int8).view(outputs, -1, 4, HALF // 2).mT.contiguous().view(torch.int32)[..., 0],
        scales.view(torch.int32),
    ]
    panels = torch.cat(words, 2).view(outputs // panel, panel, -1).mT.contiguous()
    return PackedLayer(means, factors, panels.view(len(panels), taps.shape[1], -1), units, bias)


def _round_for_32_bits(halves: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Rounds weights in place, and returns the units, and each group's scale and the start of its sum."""
    groups = halves.flatten(2)
    scales = groups.abs().amax(2, keepdim=True).clamp(min=1e-30) / INT8_MAX
    starts = -ZERO_POINT * groups.div_(scales).round_().sum(2, keepdim=True)
    return halves.new_ones(len(halves)), scales, starts.int()


def _round_for_16_bits(halves: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The same with a scale and a start for each half, whose norm is bounded."""
    steps = torch.maximum(halves.abs().amax(3) / MAX_WEIGHT, halves.norm(dim=3) / MAX_WEIGHT_NORM)
    units = steps.amax((1, 2), keepdim=True).clamp(min=1e-30) / INT16_MAX
    scales = (steps / units).ceil().clamp(1, INT16_MAX)
    starts = -ZERO_POINT * halves.div_((scales * units)[..., None]).round_().sum(3)
    return units.flatten(), scales.short(), starts.int().short()  # the sums wrap around, and so may these


def _with_floor(values: Tensor, floor: float) -> Tensor:
    """Scales the values to a mean of 1, unless all are zero, and adds `floor`."""
    return values / values.mean().clamp(min=1e-30) + floor


class Int8Call:
    """A layer, for inputs of one shape. It prepares the arguments once, since layers are many and short."""

    def __init__(self, layer: PackedLayer, shape: torch.Size, geometry: list[int] | None = None) -> None:
        """A convolution's `geometry` is its kernel's size, stride, padding and dilation, along both sides."""
        self.has_relu = False
        self._layer = layer  # which owns the memory that the pointers refer to
        channels, out_channels = len(layer.means), len(layer.units)
        self._shape, self._output_shape = shape, _output_shape(shape, out_channels, geometry)
        self._format = torch.channels_last if geometry else torch.contiguous_format
        if geometry:
            sizes = [shape[0], *shape[2:], channels, *self._output_shape[2:], out_channels, *geometry]
        else:
            tokens = math.prod(shape[:-1])
            sizes = [1, 1, tokens, channels, 1, tokens, out_channels, 1, 1, 0, 1]
        is_winograd = layer.is_winograd(geometry[0] if geometry else 1)
        fields = *(each.data_ptr() for each in layer), *sizes, is_winograd, MAX_INPUT_NORM
        self._fields = (ctypes.c_int64 * len(fields))(*fields)  # the C++ `Layer`
        self._convolve = library("int8", torch.float32, 0).convolve

    def with_relu(self) -> "Int8Call":
        fused = copy.copy(self)
        fused.has_relu = True
        return fused

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """`residual` is added to the output, before the ReLU."""
        with torch.DisableTorchFunction():
            if x.shape != self._shape or (residual is not None and residual.shape != self._output_shape):
                raise ValueError("the layer was prepared for another shape")
            x = x.float().contiguous(memory_format=self._format)
            if residual is not None:
                residual = residual.float().contiguous(memory_format=self._format)
            y = torch.empty(self._output_shape, dtype=x.dtype, device=x.device, memory_format=self._format)
            pointers = x.data_ptr(), None if residual is None else residual.data_ptr(), y.data_ptr()
            if self._convolve(*map(ctypes.c_void_p, pointers), ctypes.c_int64(self.has_relu), self._fields):
                raise MemoryError("int8 cannot allocate memory")
        return y


def measure_peak() -> float:
    """Returns the kernel's operations a second on a large linear layer. torch's own int8 is no guide."""

    def linear(size: int) -> Kernel:
        matrix = torch.ones(size, size)
        layer = Int8Call(pack(matrix, None, matrix, winograd=False), matrix.shape)
        return lambda: layer(matrix), 2 * size**3

    return best_rate(linear, torch.device("cpu"))


def _output_shape(shape: torch.Size, channels: int, geometry: list[int] | None) -> tuple[int, ...]:
    if not geometry:
        return *shape[:-1], channels
    return shape[0], channels, *(conv_output_side(side, *geometry) for side in shape[2:])


def _empty_tokens(x: Tensor, *layer: Tensor) -> Tensor:
    return x.new_empty(_output_shape(x.shape, len(layer[-1]), None))


@custom_op(_empty_tokens)
def _int8_linear(
    x: Tensor, means: Tensor, factors: Tensor, panels: Tensor, units: Tensor, bias: Tensor
) -> Tensor:
    return Int8Call(PackedLayer(means, factors, panels, units, bias), x.shape)(x)


def _empty_images(x: Tensor, *arguments: Any) -> Tensor:
    *_, bias, geometry = arguments
    return empty_channels_last(x, *_output_shape(x.shape, len(bias), geometry))


@custom_op(_empty_images)
def _int8_conv(
    x: Tensor,
    means: Tensor,
    factors: Tensor,
    panels: Tensor,
    units: Tensor,
    bias: Tensor,
    geometry: list[int],
) -> Tensor:
    return Int8Call(PackedLayer(means, factors, panels, units, bias), x.shape, geometry)(x)


_Substitute = tuple[Callable[..., Tensor], tuple[Tensor, ...]]
_Match = tuple[Tensor, PackedLayer, list[int] | None]  # a call's input, layer and geometry


class Int8Layers(TorchFunctionMode):
    """A reusable context in which frozen layers run in int8, unless a gradient has to pass through them.

    Only the layers that have run in `calibrate` do, with the weights that they had then.
    """

    def __init__(self) -> None:
        super().__init__()
        self._layers = WeakIdKeyDictionary()  # by weight: the bias, and the `PackedLayer`
        self._is_calibrating = False
        self._matchers: dict[Any, Callable[..., _Match | None]] = {
            F.linear: self._linear,
            F.conv2d: self._conv2d,
        }

    def calibrate(self, forward: Callable[[], object]) -> None:
        """Quantizes each frozen layer that `forward` runs. Raises BuildError if there is no kernel."""
        self._is_calibrating = True
        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=False), self:
                forward()
        finally:
            self._is_calibrating = False

    def has_weight(self, weight: Tensor) -> bool:
        return weight in self._layers

    def substitute(self, func: Any, args: Any, kwargs: Any) -> _Substitute | None:
        """Returns what takes the place of a call to torch, and its inputs, or None if nothing does."""
        if match := self._match(func, args, kwargs):
            x, layer, geometry = match
            return Int8Call(layer, x.shape, geometry), (x,)
        return _attention_substitute(func, args, kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not (match := self._match(func, args, kwargs)):
            substitute = _attention_substitute(func, args, kwargs)
            return substitute[0](*substitute[1]) if substitute else func(*args, **kwargs)
        x, layer, geometry = match
        with torch.DisableTorchFunction():  # as operators, so that a profile shows them
            return _int8_conv(x.float(), *layer, geometry) if geometry else _int8_linear(x.float(), *layer)

    def _match(self, func: Any, args: Any, kwargs: Any) -> _Match | None:
        if not (matcher := self._matchers.get(func)):
            return None
        with torch.DisableTorchFunction():  # or an enclosing mode would be called for every `.shape`
            return matcher(*args, **kwargs)

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> _Match | None:
        if weight.ndim == 2 and input.ndim and (layer := self._layer(input, -1, weight, bias)):
            return input, layer, None
        return None

    def _conv2d(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> _Match | None:
        if input.ndim == weight.ndim == 4 and groups == 1:
            down, across = zip(weight.shape[2:], pair(stride), pair(padding), pair(dilation), strict=False)
            kernel, step, pad, gap = down
            is_plain = down == across and isinstance(pad, int) and pad >= 0 and min(step, gap) > 0
            fits = is_plain and min(input.shape[2:]) + 2 * pad > gap * (kernel - 1)
            allows_winograd = (kernel, step, gap) == (3, 1, 1)
            winograd = allows_winograd and math.prod(input.shape[2:]) >= MIN_WINOGRAD_PIXELS
            layer = self._layer(input, 1, weight, bias, winograd) if fits else None
            if layer and (allows_winograd or not layer.is_winograd(kernel)):
                return input, layer, list(down)
        return None

    def _layer(
        self, x: Tensor, axis: int, weight: Tensor, bias: Tensor | None, winograd: bool = False
    ) -> PackedLayer | None:
        """Returns None if the call is for torch. The C++ would read out of bounds for a wrong one."""
        is_plain = type(x) is Tensor and x.is_cpu and x.is_floating_point() and not x.is_nested
        if not (is_plain and x.numel() and x.shape[axis] == weight.shape[1]) or x.requires_grad:
            return None
        if not (_is_frozen(weight) and (bias is None or _is_frozen(bias))):
            return None
        if self._is_calibrating and weight not in self._layers and supports_weight(weight):
            self._layers[weight] = bias, pack(weight, bias, x.movedim(axis, -1).float(), winograd=winograd)
        packed_bias, layer = self._layers.get(weight, (None, None))
        return layer if bias is packed_bias else None


def _attention_substitute(func: Any, args: Any, kwargs: Any) -> _Substitute | None:
    if func is F.scaled_dot_product_attention and library("int8", torch.float32, 0).has_bf16():
        with torch.DisableTorchFunction():
            return between_int8_layers(*args, **kwargs)
    return None


def _is_frozen(tensor: Tensor) -> bool:
    """A tensor that is no parameter may be computed anew for every call."""
    return type(tensor) is nn.Parameter and not tensor.requires_grad and tensor.dtype == torch.float32
