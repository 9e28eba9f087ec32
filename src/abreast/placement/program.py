"""A forward pass as a flat list of operations, and the torch.fx tracer that produces one.

Every value has an index: first the result of each operation, in order, and then the input tensors.
The tracer raises `UntraceableError` for whatever a trace would get wrong.
"""

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn

from abreast.kernels.torch_internals import MODULE_HOOK_ATTRIBUTES, tree_flatten, tree_unflatten
from abreast.models.nested import Ref, resolve_refs, tensors_in
from abreast.placement.snapshot import ModuleSnapshot, generator_states


@dataclasses.dataclass(frozen=True)
class GetAttr:
    """The target of an operation that reads a parameter or a buffer. It looks it up anew on each call."""

    module: nn.Module
    name: str

    def __call__(self) -> Any:
        return getattr(self.module, self.name)


@dataclasses.dataclass(frozen=True)
class Op:
    """One call of a function, a method or a leaf module."""

    name: str
    owner: str  # the path of the module whose `forward` makes the call
    target: Callable[..., Any]
    arguments: tuple[Any, Any]  # args and kwargs, with a `Ref` in place of each value
    after: tuple[int, ...] = ()  # operations that must run first, although it takes no value from them

    def run(self, values: Mapping[int, Any]) -> Any:
        args, kwargs = resolve_refs(self.arguments, values)
        return self.target(*args, **kwargs)

    def weights(self) -> list[Tensor]:
        """The parameters and buffers that it uses."""
        if isinstance(self.target, nn.Module):
            return list(itertools.chain(self.target.parameters(), self.target.buffers()))
        return tensors_in(self.target()) if isinstance(self.target, GetAttr) else []


@dataclasses.dataclass(frozen=True)
class Program:
    ops: tuple[Op, ...]
    output: Any  # the structure that `forward` returns, with a `Ref` in place of each value


class UntraceableError(Exception):
    """A trace of `module` would not behave as the module does, so it must be treated as one operation."""

    def __init__(self, module: str, reason: str) -> None:
        super().__init__(reason)
        self.module = module


Inputs = tuple[tuple[Any, ...], dict[str, Any]]  # args and kwargs


def trace(module: nn.Module, inputs: Inputs, leaf_classes: Collection[type]) -> Program:
    """Traces `module`. A submodule that has hooks, or is of one of `leaf_classes`, becomes one operation."""
    if any(getattr(module, hooks) for hooks in MODULE_HOOK_ATTRIBUTES):
        raise UntraceableError("", "it has hooks")
    root = _FlatInputs(module, inputs)
    tracer = _Tracer(leaf_classes)
    snapshots = {name: ModuleSnapshot(part) for name, part in module.named_modules()}
    try:
        graph = tracer.trace(root)
        for name, snapshot in snapshots.items():
            if snapshot.has_changed():
                raise UntraceableError(name, "it changes its own attributes")
    except (NotImplementedError, fx.proxy.TraceError) as error:  # raised for the module's return value
        raise UntraceableError("", str(error)) from None
    finally:
        for snapshot in snapshots.values():
            snapshot.restore()

    nodes = [node for node in graph.nodes if node.op != "placeholder"]
    input_nodes = nodes[: root.tensor_count]
    *op_nodes, output = nodes[root.tensor_count :]
    refs: dict[fx.Node, Any] = {node: Ref(index) for index, node in enumerate([*op_nodes, *input_nodes])}
    calls: Counter[str] = Counter()
    ops = []
    for node in op_nodes:
        name = _path(str(node.target)) if node.op in ("call_module", "get_attr") else node.name
        unique_name = f"{name}@{calls[name]}" if calls[name] else name
        calls[name] += 1
        arguments = fx.map_arg((node.args, node.kwargs), refs.__getitem__)
        ops.append(Op(unique_name, node.meta["owner"], _target(root, node), arguments))
    return Program(tuple(ops), fx.map_arg(output.args[0], refs.__getitem__))


class _FlatInputs(nn.Module):
    """Wraps a module of any signature, to take all its tensors as one list. Other arguments are constants."""

    def __init__(self, module: nn.Module, inputs: Inputs) -> None:
        super().__init__()
        self.module = module
        self.tensor_count = len(tensors_in(inputs))
        self._flatten = functools.partial(tree_flatten, inputs)

    def forward(self, tensors: Any) -> Any:
        leaves, spec = self._flatten()
        proxies = iter([tensors[n] for n in range(self.tensor_count)])
        args, kwargs = tree_unflatten([next(proxies) if isinstance(x, Tensor) else x for x in leaves], spec)
        return self.module(*args, **kwargs)


class _Tracer(fx.Tracer):
    """Records the module that each node belongs to, and blames that one for whatever cannot be traced."""

    proxy_buffer_attributes = True  # otherwise whatever is computed from buffers alone becomes a constant

    def __init__(self, leaf_classes: Collection[type]) -> None:
        super().__init__()
        self._leaf_classes = leaf_classes
        self._module_stack = [""]
        self._modes = _modes()

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        is_submodule = bool(_path(module_qualified_name))
        if is_submodule and (
            type(m) in self._leaf_classes or any(getattr(m, h) for h in MODULE_HOOK_ATTRIBUTES)
        ):
            return True
        return super().is_leaf_module(m, module_qualified_name)

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        path = self.path_of_module(m)
        if self.is_leaf_module(m, path):
            return super().call_module(m, forward, args, kwargs)
        self._module_stack.append(name := _path(path))
        before = generator_states()
        try:
            result = super().call_module(m, forward, args, kwargs)
        except UntraceableError:
            raise
        except Exception as error:
            raise UntraceableError(name, f"{type(error).__name__}: {error}".splitlines()[0]) from None
        if generator_states() != before:
            raise UntraceableError(name, "it draws random numbers that a trace would turn into constants")
        self._module_stack.pop()
        return result

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        if _modes() != self._modes:  # a trace records no change of these modes
            raise UntraceableError(
                self._module_stack[-1], "it uses no_grad, autocast or an autograd.Function"
            )
        node = super().create_node(*args, **kwargs)
        node.meta["owner"] = self._module_stack[-1]
        return node

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, Tensor) and a.grad_fn:
            raise UntraceableError(
                self._module_stack[-1], "it computes with parameters that it has not read by name"
            )
        return super().create_arg(a)

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)


class _Proxy(fx.Proxy):
    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("data", "grad", "requires_grad"):
            raise fx.proxy.TraceError(f"it sets a tensor's {name}")
        super().__setattr__(name, value)


def _modes() -> tuple[bool, ...]:
    return torch.is_grad_enabled(), *map(torch.is_autocast_enabled, ("cpu", "cuda"))


def _path(path_in_root: str) -> str:
    """Converts a path in the `_FlatInputs` wrapper to a path in the user's module."""
    return path_in_root.removeprefix("module").removeprefix(".")


def _target(root: nn.Module, node: fx.Node) -> Callable[..., Any]:
    if not isinstance(node.target, str):
        return node.target
    if node.op == "call_module":
        return root.get_submodule(node.target)
    if node.op == "get_attr":
        owner, _, name = node.target.rpartition(".")
        return GetAttr(root.get_submodule(owner), name)
    return functools.partial(_call_method, node.target)


def _call_method(name: str, target: Any, *args: Any, **kwargs: Any) -> Any:
    return getattr(target, name)(*args, **kwargs)
