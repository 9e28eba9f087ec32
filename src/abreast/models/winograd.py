"""3x3 convolutions with a quarter of the multiplications, for fp32 on the CPU.

The CPU's own kernels already run near the processor's peak, so only less arithmetic is faster.
Winograd's F(4x4, 3x3) takes each 6x6 tile of the input, and each kernel, into a basis where the
convolution is 36 independent products, and takes the products back to a 4x4 tile of the output
(Lavin and Gray, 2016). Every stage is a linear map, so the backward pass is their transposes.
"""

import functools
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

# With infinity, the points where polynomials are evaluated. These round less than the usual 0, ±1, ±2.
_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)

# Below these, changing the basis costs more than the products save.
LEAST_CHANNELS = 48
LEAST_TILES = 48
LEAST_FILL = 0.6  # the share of the tiles' area that the image covers

TILES_IN_CACHE = 400  # about what a thread can take through all the stages without going to main memory


def suits_winograd(module: nn.Module) -> bool:
    return (
        isinstance(module, nn.Conv2d)
        and (module.kernel_size, module.stride, module.padding) == ((3, 3), (1, 1), (1, 1))
        and (module.dilation, module.groups, module.padding_mode) == ((1, 1), 1, "zeros")
        and min(module.in_channels, module.out_channels) >= LEAST_CHANNELS
        and type(module)._conv_forward is nn.Conv2d._conv_forward
    )


def use_winograd(model: nn.Module, wanted: bool = True) -> None:
    """The model keeps its classes, parameters and hooks. Each call decides by its own shape."""
    for module in filter(suits_winograd, model.modules()):
        vars(module).pop("_conv_forward", None)
        if wanted:
            module._conv_forward = convolve  # type: ignore[assignment]


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.conv2d` with a padding of 1."""
    height, width = x.shape[-2:]
    tiles = _tiles(height) * _tiles(width)
    if x.ndim < 4 or len(x) * tiles < LEAST_TILES or height * width < LEAST_FILL * 16 * tiles:
        return F.conv2d(x, weight, bias, padding=1)
    images_at_once = max(1, TILES_IN_CACHE * torch.get_num_threads() // tiles)
    y: Tensor = _Winograd.apply(x, weight, images_at_once)
    return y if bias is None else y.add_(bias[:, None, None])


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, images_at_once: int) -> Tensor:
        to_inputs, to_kernels, to_outputs = _bases(x.dtype)
        kernels = _change(to_kernels, weight.permute(2, 3, 0, 1).flatten(0, 1))
        y = _empty_images(x, len(weight))
        kept = []
        for x_part, y_part in zip(x.split(images_at_once), y.split(images_at_once), strict=True):
            inputs = _change(to_inputs, _cut(x_part, 6))
            _join(_change(to_outputs, inputs @ kernels.mT), y_part)
            if ctx.needs_input_grad[1]:
                kept.append(inputs)
        ctx.save_for_backward(kernels, *kept)
        ctx.images_at_once = images_at_once
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        kernels, *kept = ctx.saved_tensors
        to_inputs, to_kernels, to_outputs = _bases(grad.dtype)
        x_grad = _empty_images(grad, kernels.shape[2]) if ctx.needs_input_grad[0] else None
        kernels_grad = torch.empty_like(kernels)
        for number, part in enumerate(grad.split(ctx.images_at_once)):
            products = _change(to_outputs.T, _cut(part, 4))
            if x_grad is not None:
                into = x_grad.narrow(0, number * ctx.images_at_once, len(part))
                _join_overlapping(_change(to_inputs.T, products @ kernels), into)
            if kept:
                kernels_grad.baddbmm_(products.mT, kept[number], beta=min(number, 1))
        if not kept:
            return x_grad, None, None
        return x_grad, _change(to_kernels.T, kernels_grad).unflatten(0, (3, 3)).permute(2, 3, 0, 1), None


@functools.cache
def _bases(dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Toom-Cook in one dimension, and then its square, so that each change of basis is one matmul."""

    def evaluate(terms: int) -> np.typing.NDArray[np.float64]:
        return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])

    in_one_dimension = np.linalg.inv(evaluate(6)).T, evaluate(3), evaluate(4).T
    return tuple(torch.from_numpy(np.kron(matrix, matrix)).to(dtype) for matrix in in_one_dimension)


def _change(basis: Tensor, tiles: Tensor) -> Tensor:
    return (basis @ tiles.flatten(1)).view(len(basis), *tiles.shape[1:])


def _tiles(pixels: int) -> int:
    return -(-pixels // 4)


def _empty_images(like: Tensor, channels: int) -> Tensor:
    shape = (len(like), channels, *like.shape[2:])
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last)


def _cut(images: Tensor, side: int) -> Tensor:
    """Tiles that begin four pixels apart, as place in the tile x tile x channel."""
    _, channels, height, width = images.shape
    images, rim = images.permute(0, 2, 3, 1), (side - 4) // 2
    if any(padding := (0, 0, rim, rim + -width % 4, rim, rim + -height % 4)):
        images = F.pad(images, padding)
    tiles = images.unfold(1, side, 4).unfold(2, side, 4)
    return tiles.permute(4, 5, 0, 1, 2, 3).reshape(side * side, -1, channels)


def _join(tiles: Tensor, into: Tensor) -> None:
    count, channels, height, width = into.shape
    rows, columns = _tiles(height), _tiles(width)
    tiles = tiles.view(4, 4, count, rows, columns, channels).permute(2, 3, 0, 4, 1, 5)
    into = into.permute(0, 2, 3, 1)
    if height % 4 or width % 4:
        into.copy_(tiles.reshape(count, 4 * rows, 4 * columns, channels)[:, :height, :width])
    else:
        into.view(tiles.shape).copy_(tiles)


def _join_overlapping(tiles: Tensor, into: Tensor) -> None:
    """Each 6x6 tile hands its rim to the neighbours that own those pixels."""
    count, channels, height, width = into.shape
    tiles = tiles.view(6, 6, count, _tiles(height), _tiles(width), channels)
    tiles[4, :, :, :-1].add_(tiles[0, :, :, 1:])
    tiles[1, :, :, 1:].add_(tiles[5, :, :, :-1])
    tiles[1:5, 4, :, :, :-1].add_(tiles[1:5, 0, :, :, 1:])
    tiles[1:5, 1, :, :, 1:].add_(tiles[1:5, 5, :, :, :-1])
    _join(tiles[1:5, 1:5], into)
