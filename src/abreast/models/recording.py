"""A forward pass as the flat list of its calls to torch, which can be repeated without the model's Python.

Unlike torch.fx's tracer, recording patches nothing that other threads could see, and follows any branch.
"""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from abreast.hardware.random_state import RandomState
from abreast.kernels.torch_internals import tensor_version, tree_leaves
from abreast.models.nested import Ref, refs_in, resolve_refs, tensors_in

_COMPARABLE = bool, int, float, str, type(None), torch.Size, torch.dtype, torch.device

# Given a function, its args and its kwargs, this may return another function to call, and its arguments.
Substitute = Callable[[Any, Any, Any], tuple[Callable[..., Tensor], tuple[Tensor, ...]] | None]


class Call(NamedTuple):
    """Each tensor is a `Ref`, except those that the pass has not computed, such as weights."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    results: tuple[Any, ...]  # flattened


class Recording:
    """Repeats the calls for another input, which is `Ref(0)`. Any number of threads may call it at once.

    The model's code may have branched on any result that is no tensor, such as a shape or an `item()`. So if
    one of those comes out differently, this raises ValueError.
    """

    def __init__(self, calls: Sequence[Call], output: Any, layouts: Mapping[Ref, object]) -> None:
        self.calls = calls
        self.output = output
        self.layouts = layouts  # each tensor's shape, strides and dtype
        last_use = {index: n for n, call in enumerate(calls) for index in refs_in(call[1:])}
        self._freed_after = collections.defaultdict(list)
        for index in last_use.keys() - refs_in(output):
            self._freed_after[last_use[index]].append(index)

    def operands(self) -> list[Any]:
        """Returns the arguments of each call, and then the output."""
        return [*((call.args, call.kwargs) for call in self.calls), self.output]

    def __call__(self, x: Tensor) -> Any:
        values = {0: x}
        for n, (function, args, kwargs, expected) in enumerate(self.calls):
            args, kwargs = resolve_refs((args, kwargs), values)
            for found, recorded in zip(_flatten(function(*args, **kwargs)), expected, strict=True):
                if isinstance(recorded, Ref):
                    values[recorded.index] = found
                elif not (isinstance(recorded, _COMPARABLE) and found == recorded):
                    raise ValueError(f"{function} does not return what was recorded")
            for index in self._freed_after.get(n, ()):
                del values[index]
        return resolve_refs(self.output, values)


def record(forward: Callable[[Tensor], Any], example: Tensor, substitute: Substitute) -> Recording:
    """Raises ValueError if `forward` draws random numbers, or reads a tensor that is no true constant.

    Such a tensor is one that it changes, or makes by calls that cannot be seen, as in TorchScript. A Python
    number from such a call is not noticed, so check the recording on another input.
    """
    random_state = RandomState.capture()
    first = _record_once(forward, example.clone(), substitute)
    constants = _constants(first)
    if _constants(_record_once(forward, example.clone(), substitute)) != constants:
        raise ValueError("the pass makes or changes a tensor that would be recorded as a constant")
    if RandomState.capture() != random_state:
        raise ValueError("the pass draws random numbers")
    return first


def _constants(recording: Recording) -> list[tuple[int, int]]:
    return [(id(tensor), tensor_version(tensor)) for tensor in tensors_in(recording.operands())]


def _record_once(forward: Callable[[Tensor], Any], example: Tensor, substitute: Substitute) -> Recording:
    recorder = _Recorder(substitute)
    recorder.new_ref(example)
    with recorder:
        example.size()  # an input of another shape then raises
        output = forward(example)
    return Recording(recorder.calls, recorder.with_refs(output), recorder.layouts)


def _flatten(result: Any) -> Sequence[Any]:
    return [result] if isinstance(result, Tensor) else tree_leaves(result)


class _Recorder(TorchFunctionMode):
    def __init__(self, substitute: Substitute) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.layouts: dict[Ref, object] = {}
        self._substitute = substitute
        self._refs = WeakIdKeyDictionary()  # by tensor. One that is changed in place gets a new one

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if substitute := self._substitute(func, args, kwargs):
            func, args, kwargs = *substitute, {}
        arguments = self.with_refs((args, kwargs))
        result = func(*args, **kwargs)
        results = (self.new_ref(each) if isinstance(each, Tensor) else each for each in _flatten(result))
        self.calls.append(Call(func, arguments[0], arguments[1], tuple(results)))
        return result

    def new_ref(self, tensor: Tensor) -> Ref:
        ref = self._refs[tensor] = Ref(len(self.layouts))
        is_strided = tensor.layout == torch.strided and not tensor.is_nested
        self.layouts[ref] = (tensor.shape, tensor.stride(), tensor.dtype) if is_strided else None
        return ref

    def with_refs(self, value: Any) -> Any:
        return map_aggregate(value, lambda x: self._refs.get(x, x) if isinstance(x, Tensor) else x)
