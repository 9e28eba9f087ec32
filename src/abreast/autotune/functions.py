"""The options that change how single functions inside a model are computed: the layout, and our kernels."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..kernels.attention import supports_attention
from ..kernels.matmul import supports_linear
from ..kernels.substitutes import cpu_kernels
from ..runs.process_profile import SourceLine
from .checks import call_problem
from .layout import CONVOLUTIONS, RANDOM_FUNCTIONS, PlainLayouts
from .option import Option
from .script import Script

MIN_CONVOLUTIONS = 2  # a transformer's single one gains nothing
SAMPLE_ROWS = 100  # of a linear layer's input and of its weight, which are checked
_IMAGE_FUNCTIONS = frozenset((*CONVOLUTIONS, F.batch_norm, F.max_pool2d))
_ATTENTION = F.scaled_dot_product_attention
_VIEW = frozenset([Tensor.view])  # the compiler can look a method up in a set, but cannot trace `is` on it


class CheckedOption(Option):
    """Checks each kind of call against fp64 before it first computes one."""

    part = "compute"
    is_likely = True

    def __init__(self, script: Script) -> None:
        self._script = script
        self._is_right: dict[object, bool] = {}

    def compute(self, function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        raise NotImplementedError

    def is_right_for(self, function: Callable[..., Tensor], args: Any, kwargs: Any) -> bool:
        """The answer for a call never changes, so that activation checkpointing recomputes it alike."""
        if torch.compiler.is_compiling():  # the compiled model is checked as a whole
            return True
        images = args[0]
        key = (
            function,
            images.dtype,
            images.shape[1],
            images.shape[2:].numel().bit_length(),  # a detector's images all differ in size
            *(
                each.shape if isinstance(each, Tensor) else str(each)
                for each in (*args[1:], *kwargs.values())
            ),
        )
        if key not in self._is_right:
            try:
                with self._script.clock.paused():
                    problem = call_problem(function, functools.partial(self._check, function), args, kwargs)
                if problem:
                    self.fail(f"in {function.__name__}, {problem}")
            except Exception as error:
                self.fail(error)
            self._is_right[key] = not self.failure
        return self._is_right[key]

    def _check(self, function: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self.compute(function, x.to(memory_format=torch.channels_last), *args, **kwargs)


class ChannelsLast(CheckedOption):
    name = "channels-last"

    def applies(self) -> bool:
        return any(
            layouts.convolutions >= MIN_CONVOLUTIONS and not layouts.is_channels_last
            for layouts in self._script.layouts
        )

    def compute(self, function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        return function(*args, **kwargs)


class Kernels(CheckedOption):
    name = "kernels"

    def __init__(self, script: Script, layout: ChannelsLast) -> None:
        super().__init__(script)
        self._layout = layout
        self._kernels = cpu_kernels(emit=self._on_build_error)
        # A sample must get the kernels of a whole batch.
        self._sample_kernels = cpu_kernels(emit=self._on_build_error, batch_scale=2**20)

    def applies(self) -> bool:
        script = self._script
        is_convnet = any(each.convolutions >= MIN_CONVOLUTIONS for each in script.layouts)
        has_large_linear = any(each.has_large_linear for each in script.layouts)
        if script.device.type != "cpu" or not (is_convnet or has_large_linear):
            return False
        if self._layout.applies() and not (has_large_linear and self._layout.failure):
            self.needs = self._layout.name
        if not script.settings.has_compiler:
            self.fail("they need Linux and g++")
        return True

    def compute(self, function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        return self._kernels.__torch_function__(function, (), args, kwargs)  # type: ignore[no-any-return]

    def takes_linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> bool:
        if not supports_linear(input, weight, bias, **options):
            return False
        matrix = input[(0,) * (input.ndim - 2)]
        sample = [each[:SAMPLE_ROWS] for each in (matrix, weight, bias) if each is not None]
        return self.is_right_for(F.linear, sample, {})

    def takes_attention(self, *args: Any, **kwargs: Any) -> bool:
        if len(args) < 3 or not supports_attention(1.0, *args, **kwargs):
            return False
        sample = [each[:1, :1] for each in args[:3]]
        return self.is_right_for(_ATTENTION, sample, {"scale": kwargs.get("scale")})

    def site(self) -> SourceLine | None:
        return self._script.forward_site

    def _check(self, function: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        args = x.to(memory_format=torch.channels_last) if function in _IMAGE_FUNCTIONS else x, *args
        return self._sample_kernels.__torch_function__(function, (), args, kwargs)  # type: ignore[no-any-return]

    def _on_build_error(self, text: str) -> None:
        self.fail(f"they cannot be built: {text.partition(': ')[2].removesuffix('.')}")


class FastFunctions(TorchFunctionMode):
    """Applies those of the two options that it is given. The model's weights stay as they are."""

    def __init__(self, layouts: PlainLayouts, layout: ChannelsLast | None, kernels: Kernels | None) -> None:
        super().__init__()
        self._layouts = layouts
        self._layout = layout
        self._kernels = kernels

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in RANDOM_FUNCTIONS and self._layout:
            return self._layouts.draw(func, args, kwargs)
        if func in _VIEW and torch.compiler.is_compiling() and not isinstance(args[-1], torch.dtype):
            return args[0].reshape(*args[1:], **kwargs)  # compiled code cannot catch its failure
        if func is F.linear and self._kernels and self._kernels.takes_linear(*args, **kwargs):
            return self._kernels.compute(func, *args, **kwargs)
        if func is _ATTENTION and self._kernels and self._kernels.takes_attention(*args, **kwargs):
            return self._kernels.compute(func, *args, **kwargs)
        if func in _IMAGE_FUNCTIONS and args and type(args[0]) is Tensor and _is_batch(args[0]):
            # The kernels' check covers the layout too, also in the calls that they leave to torch.
            option = self._kernels or self._layout
            if option and option.is_right_for(func, args, kwargs):
                images = args[0]
                if self._layout and func in CONVOLUTIONS:
                    images = images.to(memory_format=torch.channels_last)
                return option.compute(func, images, *args[1:], **kwargs)
        return func(*args, **kwargs)


def _is_batch(tensor: Tensor) -> bool:
    return (
        tensor.ndim == 4 and tensor.is_floating_point() and tensor.numel() > 0 and tensor.device.type != "mps"
    )
