"""Splits a module into the smallest operations that still compute what it does, and profiles them.

A module that cannot be traced runs its own `forward`, and its children are the operations.
"""

import contextlib
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from abreast.config.errors import InputError
from abreast.kernels.torch_internals import tree_map_only
from abreast.models.freeze import eval_mode
from abreast.models.nested import Ref, map_refs, refs_in, tensors_in
from abreast.placement.devices import Device, to_device
from abreast.placement.op_profile import OpProfile, profile_ops
from abreast.placement.program import GetAttr, Inputs, Op, Program, UntraceableError, trace
from abreast.placement.snapshot import sandboxed

MAX_RELATIVE_ERROR = 0.05  # of a trace's output. It is loose because other devices and TF32 round differently


class ModuleTracer:
    """Traces one module. A submodule that proves untraceable becomes a leaf, as do all of its class."""

    def __init__(self, module: nn.Module, devices: Sequence[Device]) -> None:
        self._module = module
        self._leaf_classes: set[type] = set()
        self.devices = devices
        self.inlined: list[nn.Module] = []  # the modules whose `forward` has been replaced by a trace

    def trace(self, inputs: Inputs, *, timed: bool) -> tuple[Program, list[OpProfile], Any]:
        """Returns the program, a profile of each operation, and the program's output for these inputs.

        It raises `UntraceableError` only if making submodules into leaves does not help.
        """
        while True:
            try:
                return self._try(inputs, timed)
            except UntraceableError as error:
                culprit = type(self._module.get_submodule(error.module))
                if not error.module or culprit in self._leaf_classes:
                    raise
                self._leaf_classes.add(culprit)

    def _try(self, inputs: Inputs, timed: bool) -> tuple[Program, list[OpProfile], Any]:
        with torch.inference_mode(False), torch.enable_grad():
            program = trace(self._module, inputs, self._leaf_classes)
            tensors = [x.clone() if x.is_inference() else x for x in tensors_in(inputs)]
            profiles, output = profile_ops(program, tensors, self.devices, timed=timed)
        program = order_mutations(program, profiles)
        leaves = [op.target for op in program.ops if isinstance(op.target, nn.Module)]
        in_leaves = {id(part) for leaf in leaves for part in leaf.modules()}
        self.inlined += [
            m for m in self._module.modules() if id(m) not in in_leaves and m not in self.inlined
        ]
        return program, profiles, output


@dataclasses.dataclass(frozen=True)
class Analysis:
    """A module's operations with their timed profiles."""

    program: Program
    profiles: list[OpProfile]
    tracer: ModuleTracer | None  # None if it cannot be traced, and the operations are its children
    why_untraceable: str = ""


def analyze(module: nn.Module, inputs: Inputs, devices: Sequence[Device]) -> Analysis:
    """Traces a module and checks the trace against it. Failing that, it takes the module's children."""
    buffers = [(tensor, tensor.device) for tensor in module.buffers()]
    try:
        with sandboxed(module, buffers), eval_mode(module), torch.no_grad():
            expected = tensors_in(module(*inputs[0]))
    except Exception as error:
        raise InputError(
            f"The module fails on the example inputs: {type(error).__name__}: {error}"
        ) from error
    tracer = ModuleTracer(module, devices)
    try:
        with eval_mode(module):
            actual = tensors_in(tracer.trace(inputs, timed=False)[2])
        if len(actual) != len(expected) or not all(map(_is_close, actual, expected)):
            raise UntraceableError("", "its trace gives different outputs")
        program, profiles, _ = tracer.trace(inputs, timed=True)
        if not program.ops:
            raise InputError("The module computes nothing, so there is nothing to place.")
        return Analysis(program, profiles, tracer)
    except UntraceableError as error:
        reason = str(error).rstrip(".")
    with sandboxed(module, buffers):
        program, tensors = record_child_calls(module, inputs)
    try:
        if not program.ops:
            raise UntraceableError("", "it calls no child that has weights")
        profiles, _ = profile_ops(program, tensors, devices, timed=True)
    except UntraceableError as error:
        raise InputError(
            f"The module cannot be traced ({reason}), nor placed by its children: {error}."
        ) from None
    return Analysis(program, profiles, tracer=None, why_untraceable=reason)


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape or not expected.is_floating_point():
        return actual.shape == expected.shape
    actual, expected = (tensor.detach().cpu().double().nan_to_num(0, 0, 0) for tensor in (actual, expected))
    return bool((actual - expected).norm() <= MAX_RELATIVE_ERROR * expected.norm())


def order_mutations(program: Program, profiles: Sequence[OpProfile]) -> Program:
    """Adds the dependencies of in-place operations, which a traced graph does not show.

    Such an operation waits for all earlier readers of its value, and later readers take the value from it.
    """
    ops = list(program.ops)
    replaced_by: dict[int, int] = {}  # a mutated value -> the operation that returned it
    invalidated_by: dict[int, int] = {}  # a value -> the operation that mutated it without returning it
    aliases: dict[int, set[int]] = defaultdict(set)  # values that share storage
    readers: dict[int, set[int]] = defaultdict(set)

    def current(value: int) -> int:
        while value in replaced_by:
            value = replaced_by[value]
        if value in invalidated_by:
            culprit = ops[invalidated_by[value]]
            raise UntraceableError(culprit.owner, f"{culprit.name} changes a tensor through a view of it")
        return value

    def current_ref(ref: Ref) -> Ref:
        return Ref(current(ref.index))

    for index, (op, profile) in enumerate(zip(program.ops, profiles, strict=True)):
        arguments = map_refs(op.arguments, current_ref)
        mutated = set(map(current, profile.mutates))
        aliased = set(map(current, profile.aliases))
        affected = mutated.union(*(aliases[value] for value in mutated))
        if any(value < len(ops) and isinstance(ops[value].target, GetAttr) for value in affected):
            raise UntraceableError(op.owner, f"{op.name} changes a parameter or a buffer")
        earlier_readers = set().union(*(readers[value] for value in affected))
        ops[index] = dataclasses.replace(op, arguments=arguments, after=tuple(sorted(earlier_readers)))
        for value in refs_in(arguments):
            readers[value].add(index)
        if profile.returns in profile.mutates:
            replaced_by[current(profile.returns)] = index
        invalidated_by |= dict.fromkeys(affected - replaced_by.keys(), index)
        group = {index, *aliased}.union(*(aliases[value] for value in aliased))
        aliases |= dict.fromkeys(group, group)
    return Program(tuple(ops), map_refs(program.output, current_ref))


# Is called in place of a child's `forward`, with the child's name, that `forward` and its inputs.
Interceptor = Callable[[str, Callable[..., Any], Inputs], Any]


def children_of(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yields the children that have parameters, with their names. Containers are replaced by their items."""
    for name, child in module.named_children():
        if type(child) in (nn.Sequential, nn.ModuleList, nn.ModuleDict):
            yield from children_of(child, f"{prefix}{name}.")
        elif next(child.parameters(), None) is not None:
            yield prefix + name, child


def record_child_calls(module: nn.Module, inputs: Inputs) -> tuple[Program, list[Tensor]]:
    """Runs a module, and returns the calls of its children as a sequential program, and its inputs."""
    calls: list[tuple[str, Inputs]] = []

    def record(name: str, forward: Callable[..., Any], given: Inputs) -> Any:
        copies = tree_map_only(Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), given)
        calls.append((name, copies))
        return forward(*given[0], **given[1])

    # There is no backward pass, so the activations are dropped rather than saved.
    with _intercepted(module, record), torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda x: x):
        module(*inputs[0], **inputs[1])
    tensors = tensors_in([given for _, given in calls])
    refs = {id(tensor): Ref(index) for index, tensor in enumerate(tensors, len(calls))}
    ops = []
    for index, (name, given) in enumerate(calls):
        arguments = tree_map_only(Tensor, lambda x: refs[id(x)], given)
        ops.append(Op(name, "", module.get_submodule(name), arguments, after=(index - 1,) if index else ()))
    return Program(tuple(ops), None), tensors


def run_by_children(
    module: nn.Module, inputs: Inputs, devices: Mapping[str, Device], io_device: torch.device
) -> Any:
    """Runs each child on its device. Results return to `io_device`, where the module's own code runs."""

    def run_on_its_device(name: str, forward: Callable[..., Any], given: Inputs) -> Any:
        if not (device := devices.get(name)):
            return forward(*given[0], **given[1])
        args, kwargs = to_device(given, device.torch_device)
        return to_device(device.submit(functools.partial(forward, *args, **kwargs)).result(), io_device)

    with _intercepted(module, run_on_its_device):
        args, kwargs = to_device(inputs, io_device)
        return module(*args, **kwargs)


@contextlib.contextmanager
def _intercepted(module: nn.Module, interceptor: Interceptor) -> Iterator[None]:
    running: list[str] = []

    def call(name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if running:  # one child calls another, which then shares its device
            return forward(*args, **kwargs)
        running.append(name)
        try:
            return interceptor(name, forward, (args, kwargs))
        finally:
            running.pop()

    with contextlib.ExitStack() as undo:
        for name, child in children_of(module):
            attributes = vars(child)
            if "forward" in attributes:
                undo.callback(attributes.update, forward=attributes["forward"])
            else:
                undo.callback(attributes.pop, "forward")
            attributes["forward"] = functools.partial(call, name, child.forward)
        yield
