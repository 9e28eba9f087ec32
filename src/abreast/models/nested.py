"""Finding the tensors in the tuples, lists and dicts that modules take and return, and referring to them."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.fx.node import map_aggregate

from ..kernels.torch_internals import tree_leaves


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def auxiliary_outputs(outputs: Any) -> list[Tensor]:
    """The further outputs in a tuple that have the shape of the main one, such as Inception's."""
    others = outputs[1:] if isinstance(outputs, tuple) else ()
    return [
        other
        for other in others
        if isinstance(other, Tensor) and other.shape == getattr(outputs[0], "shape", None)
    ]


def main_output(outputs: Any) -> Any:
    """The prediction among a model's outputs: a dict's `logits`, or else the first item of a container."""
    if isinstance(outputs, Mapping) and outputs:
        return outputs.get("logits", next(iter(outputs.values())))
    return outputs[0] if isinstance(outputs, tuple | list) and outputs else outputs


@dataclasses.dataclass(frozen=True)
class Ref:
    """Stands for a value of a forward pass, in an operation's arguments or in the output."""

    index: int


def resolve_refs(template: Any, values: Mapping[int, Any]) -> Any:
    """A copy of a nested structure, with each `Ref` replaced by its value."""
    return map_refs(template, lambda ref: values[ref.index])


def map_refs(template: Any, replace: Callable[[Ref], Any]) -> Any:
    return map_aggregate(template, lambda part: replace(part) if isinstance(part, Ref) else part)


def refs_in(template: Any) -> list[int]:
    """The indices of the values that a nested structure refers to, in order and without repeats."""
    indices: list[int] = []
    map_refs(template, lambda ref: indices.append(ref.index))
    return list(dict.fromkeys(indices))
