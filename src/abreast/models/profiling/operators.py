"""The kind of each operator in a trace, and its FLOPs."""

import functools
import math
import re
from collections.abc import Callable, Sequence

from ...kernels.flops import (
    OWN_CONVOLUTIONS,
    OWN_FORMULAS,
    OWN_MATMULS,
    Flops,
    Shapes,
    Values,
    attention_backward_flops,
    attention_flops,
    conv_output_side,
)
from ...runs import compute_profile as kinds

# The first match counts. These also match autograd functions, such as those of our own kernels.
_KINDS = {
    kinds.ELEMENTWISE: r"^aten::.*(log_softmax|loss|cross_entropy)",
    kinds.CONVOLUTION: f"conv(olution|[123]d|_transpose)|{OWN_CONVOLUTIONS}",
    kinds.ATTENTION: r"attention|softmax",
    kinds.MATMUL: (
        rf"^aten::(_?(add|b|badd)?mm(_|_activation)?|linear|matmul|einsum)$|mkl.*::_.*linear|{OWN_MATMULS}"
    ),
    kinds.NORMALISATION: r"(batch|layer|group|instance|rms)_?norm",
    kinds.POOLING: r"pool|roi_?align",
    kinds.COPIES: r"^aten::(to|_to_copy|copy_|clone|contiguous|cat|stack|reshape|(constant_)?pad(_nd)?)$",
}
_COMPILED = re.compile(r"Compiled(Function| Region|FxGraph)|^triton")


@functools.cache
def kind_of(name: str) -> str:
    """Returns "" for a range that only contains operators, such as most nodes of the backward pass."""
    if _COMPILED.search(name):
        return kinds.COMPILED
    matches = (kind for kind, pattern in _KINDS.items() if re.search(pattern, name, re.IGNORECASE))
    return next(matches, kinds.ELEMENTWISE if name.startswith("aten::") else "")


def has_flops(name: str) -> bool:
    return name in _FORMULAS or name in OWN_FORMULAS


def flops_of(name: str, shapes: Shapes, values: Values) -> Flops:
    """A call that the formula does not fit counts as none."""
    try:
        if name in OWN_FORMULAS:
            return OWN_FORMULAS[name](shapes, values)
        flops = _FORMULAS[name](shapes, values)
    except (IndexError, TypeError, ValueError):  # a nested tensor has no shape, for example
        flops = 0
    return Flops(flops, flops)


def _matmul(left: Sequence[int], right: Sequence[int]) -> float:
    return 2 * math.prod(left) * right[-1]


def _convolution(shapes: Shapes, values: Values) -> float:
    (batch, _, *sides), weight = shapes[:2]
    if not values[6]:  # in a transposed one, the whole weight is applied to each pixel of the input instead
        # An argument with a single value applies to every side.
        settings = ((setting * len(sides))[: len(sides)] for setting in values[3:6])
        sides = [conv_output_side(*each) for each in zip(sides, weight[2:], *settings, strict=True)]
    return 2 * batch * math.prod(sides) * math.prod(weight)


def _convolution_backward(shapes: Shapes, values: Values) -> float:
    grad, inputs, weight = shapes[:3]
    batch, _, *sides = inputs if values[7] else grad
    gradients: int = sum(values[10][:2])  # of the input and of the weight, each if it is needed
    return 2 * batch * math.prod(sides) * math.prod(weight) * gradients


_FUSED_ATTENTION = [
    f"aten::_scaled_dot_product_{kernel}"
    for kernel in ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
]
# One of these may call another, as a convolution may call matmuls. `trace` counts only the outer one.
_FORMULAS: dict[str, Callable[[Shapes, Values], float]] = {
    **dict.fromkeys(("aten::mm", "aten::bmm"), lambda shapes, _: _matmul(*shapes[:2])),
    **dict.fromkeys(("aten::addmm", "aten::baddbmm"), lambda shapes, _: _matmul(*shapes[1:3])),
    "aten::convolution": _convolution,
    "aten::convolution_backward": _convolution_backward,
    **dict.fromkeys(_FUSED_ATTENTION, lambda shapes, _: attention_flops(*shapes[:3])),
    **{
        f"{name}_backward": lambda shapes, _: attention_backward_flops(*shapes[1:4])
        for name in _FUSED_ATTENTION
    },
}
