"""Puts our kernels in place of torch's functions, in any model and without changing it."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..hardware.compiler import BuildError
from . import depthwise, int8, matmul, winograd
from .attention import attention
from .jit import MIN_CHANNELS, autocast, is_supported_batch, pair
from .norm import batch_norm
from .pooling import max_pool2d

if TYPE_CHECKING:
    from ..config.plan import Plan

MIN_INT8_SHARE = 0.05  # of a model's parameters. A network's early layers have few, and much of its work


def cpu_kernels(*, emit: Callable[[str], object] = warnings.warn, batch_scale: float = 1.0) -> "Substitutes":
    """Returns a reusable context in which any model runs on abreast's CPU kernels.

    They need any images channels-last, and leave all other calls to torch. `emit` is told if they cannot
    be built. They are chosen as if each batch were `batch_scale` times as large.
    """
    return Substitutes(kernels=True, winograd=True, emit=emit, batch_scale=batch_scale)


def for_plan(
    plan: "Plan", emit: Callable[[str], object], batch_scale: float = 1.0
) -> contextlib.AbstractContextManager[object]:
    """Returns a reusable context in which the model runs on the kernels that the plan has switched on.

    The choice of a kernel depends on the batch size. With `batch_scale`, a trial on a few images gets the
    kernels of a batch that many times as large.
    """
    if not (plan.kernels or plan.winograd):
        return contextlib.nullcontext()
    return Substitutes(kernels=plan.kernels, winograd=plan.winograd, emit=emit, batch_scale=batch_scale)


def usable_kernels(model: nn.Module) -> tuple[str, ...]:
    """Returns the plan's fields for those of our kernels that some layer of the model may be able to use."""
    convolutions = [module for module in model.modules() if isinstance(module, nn.Conv2d)]
    fields = []
    # Pooling and norms may be plain function calls, so any feature map that is wide enough counts.
    has_feature_maps = any(p.ndim == 4 and len(p) >= MIN_CHANNELS for p in model.parameters())
    if has_feature_maps or any(map(matmul.may_support_weight, model.parameters())):
        fields.append("kernels")
    if any(conv.groups == 1 and winograd.supports_weight(conv.weight, conv.stride) for conv in convolutions):
        fields.append("winograd")
    weights = (each.weight for each in model.modules() if isinstance(each, nn.Linear | nn.Conv2d))
    frozen = sum(each.numel() for each in weights if not each.requires_grad and int8.supports_weight(each))
    if frozen > MIN_INT8_SHARE * sum(each.numel() for each in model.parameters()):
        fields.append("int8")
    return tuple(fields)


class Substitutes(TorchFunctionMode):
    """Routes the calls that our kernels support to them. All others, invalid ones too, go to torch."""

    def __init__(
        self, *, kernels: bool, winograd: bool, emit: Callable[[str], object], batch_scale: float = 1.0
    ) -> None:
        super().__init__()
        self._use_kernels = kernels
        self._use_winograd = winograd
        self._emit = emit
        self._batch_scale = batch_scale
        replacements: dict[Any, Callable[..., Any]] = {F.conv2d: self._conv2d}
        if kernels:
            replacements[F.batch_norm] = functools.partial(batch_norm, batch_scale)
            replacements[F.max_pool2d] = functools.partial(max_pool2d, batch_scale)
            replacements[F.scaled_dot_product_attention] = functools.partial(attention, batch_scale)
            replacements[F.linear] = self._linear
        self._replacements = replacements

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in self._replacements and not any(map(_is_tensor_subclass, (*args, *kwargs.values()))):
            try:
                return self._replacements[func](*args, **kwargs)
            except BuildError as error:
                self._replacements.clear()
                self._emit(f"Our kernels cannot be built here, so torch's do the work: {error}.")
        return func(*args, **kwargs)

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Any:
        if matmul.supports_linear(input, weight, bias, batch_scale=self._batch_scale, **options):
            return matmul.Matmul.apply(input, weight, bias)
        return F.linear(input, weight, bias, **options)

    def _conv2d(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Any:
        x = autocast(input)
        if (
            is_supported_batch(x)
            and _is_valid_square_conv(x, weight, bias, groups)
            and pair(dilation) == (1, 1)
        ):
            kernel, strides, pads = weight.shape[2], pair(stride), pair(padding)
            if padding == "same" and kernel % 2 and strides == (1, 1):
                pads = kernel // 2, kernel // 2
            if (
                self._use_winograd
                and groups == 1
                and winograd.supports(x, weight, strides, pads, self._batch_scale)
            ):
                return winograd.Winograd.apply(x, weight, bias)
            if (
                self._use_kernels
                and isinstance(pads[0], int)
                and depthwise.supports(x, weight, strides, pads)
            ):
                return depthwise.Depthwise.apply(x, weight, bias, strides[0], *pads)
            if (
                self._use_kernels
                and groups == 1
                and matmul.supports_conv(x, weight, bias, strides, pads, self._batch_scale)
            ):
                return matmul.DenseConv.apply(x, weight, bias, strides[0])
        return F.conv2d(x, weight, bias, stride, padding, dilation, groups)


def _is_tensor_subclass(value: object) -> bool:
    """Whether this is a subclass such as DTensor, which may have no memory of its own to point to."""
    return isinstance(value, Tensor) and type(value) not in (Tensor, nn.Parameter)


def _is_valid_square_conv(x: Tensor, weight: Tensor, bias: Tensor | None, groups: int) -> bool:
    """Whether the kernel is square and matches its input. The C++ would read out of bounds otherwise."""
    return (
        weight.ndim == 4
        and weight.device == x.device
        and weight.shape[1] * groups == x.shape[1]
        and weight.shape[2] == weight.shape[3]
        and (bias is None or (bias.shape == weight.shape[:1] and bias.device == x.device))
    )
