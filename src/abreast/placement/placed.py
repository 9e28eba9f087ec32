"""The module that `place` returns."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from abreast.config.errors import InputError
from abreast.kernels.torch_internals import MODULE_REGISTRY_ATTRIBUTES, tree_flatten
from abreast.models.nested import refs_in, tensors_in
from abreast.placement.analysis import ModuleTracer, run_by_children
from abreast.placement.devices import Device, to_device
from abreast.placement.executor import Executor
from abreast.placement.op_profile import OpProfile
from abreast.placement.program import Inputs, Program, UntraceableError
from abreast.placement.snapshot import generators_kept, trace_guard
from abreast.runs.placement import Placement

MAX_CACHED_TRACES = 8


@dataclasses.dataclass
class Dispatcher:
    """Runs a module's operations on their devices. It traces again for a call that no earlier trace fits."""

    module: nn.Module
    tracer: ModuleTracer | None  # None if the module cannot be traced
    weight_devices: list[tuple[Tensor, Device]]  # each parameter and buffer, with its device
    op_devices: dict[str, Device]  # by the operations' names, in the order in which they start
    io_device: torch.device  # where the inputs come from and the outputs go
    _executors: dict[Hashable, Executor] = dataclasses.field(default_factory=dict)

    def __call__(self, inputs: Inputs) -> Any:
        first, *others = {*self.op_devices.values(), *(device for _, device in self.weight_devices)}
        if not others and not first.cores:  # a whole device needs neither a trace nor a thread of ours
            args, kwargs = to_device(inputs, first.torch_device)
            return to_device(self.module(*args, **kwargs), self.io_device)
        if not self.tracer:
            return run_by_children(self.module, inputs, self.op_devices, self.io_device)
        if not (executor := self._executors.get(_cache_key(self.tracer, inputs))):
            if len(self._executors) >= MAX_CACHED_TRACES:
                self._executors.clear()
            executor = self._build_executor(self.tracer, inputs)
            # The key is computed again, because the new trace may have inlined more modules.
            self._executors[_cache_key(self.tracer, inputs)] = executor
        return executor(tensors_in(inputs), self.io_device)

    def _build_executor(self, tracer: ModuleTracer, inputs: Inputs) -> Executor:
        """Traces this call, which may have operations that the example inputs did not lead to.

        An operation goes to the device of its weights, else to the one that was scheduled for its name, else
        to that of an operation that it depends on.
        """
        try:
            with generators_kept(tracer.devices):
                program, profiles, _ = tracer.trace(inputs, timed=False)
        except UntraceableError as error:
            raise InputError(
                f"The module cannot be traced as it is now called: {error}. Place it again."
            ) from None
        scheduled_at = {name: position for position, name in enumerate(self.op_devices)}
        weight_devices = {id(tensor): device for tensor, device in self.weight_devices}
        devices: list[Device] = []
        positions: list[int] = []
        for op in program.ops:
            earlier = [n for n in (*refs_in(op.arguments), *op.after) if n < len(program.ops)]
            candidates = [
                *(weight_devices.get(id(tensor)) for tensor in op.weights()),
                self.op_devices.get(op.name),
                *(devices[n] for n in earlier),
                *self.op_devices.values(),
            ]
            device = next(filter(None, candidates))
            for tensor in op.weights():
                if id(tensor) not in weight_devices:  # it belongs to a child that was added after placing
                    tensor.data = tensor.data.to(device.torch_device)
                    weight_devices[id(tensor)] = device
            devices.append(device)
            positions.append(max([scheduled_at.get(op.name, 0), *(positions[n] for n in earlier)]))
        order = sorted(range(len(program.ops)), key=positions.__getitem__)
        return Executor(_order_random_ops(program, profiles, devices, order), devices, order)


def _cache_key(tracer: ModuleTracer, inputs: Inputs) -> Hashable:
    """All that a trace bakes in: arguments that are not tensors, and attributes such as `training`."""
    leaves, spec = tree_flatten(inputs)
    constants = (None if isinstance(leaf, Tensor) else repr(leaf) for leaf in leaves)
    return spec, *constants, *map(trace_guard, tracer.inlined)


def _order_random_ops(
    program: Program, profiles: Sequence[OpProfile], devices: Sequence[Device], order: Sequence[int]
) -> Program:
    """Makes operations that share a generator run in turn, so that a seed always gives the same numbers.

    All groups of cores share the CPU's generator.
    """
    ops = list(program.ops)
    previous: dict[torch.device, int] = {}
    for index in order:
        if profiles[index].uses_rng:
            device = devices[index].torch_device
            if device in previous:
                ops[index] = dataclasses.replace(ops[index], after=(*ops[index].after, previous[device]))
            previous[device] = index
    return Program(tuple(ops), program.output)


class Placed(nn.Module):
    """A module that runs on several devices. `placement` says what runs where.

    It shares the original's parameters, buffers and children, under the same names.
    """

    def __init__(self, dispatcher: Dispatcher, placement: Placement) -> None:
        super().__init__()
        self._dispatcher = dispatcher
        self.placement = placement
        for shared in (*MODULE_REGISTRY_ATTRIBUTES, "training"):
            vars(self)[shared] = vars(dispatcher.module)[shared]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._dispatcher((args, kwargs))

    def train(self, mode: bool = True) -> Self:
        self._dispatcher.module.train(mode)
        self.training = mode
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_dispatcher" not in vars(self):
            raise AttributeError(name)
        return getattr(self._dispatcher.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or "placement" not in vars(self):
            super().__setattr__(name, value)
        else:  # the original's `forward` looks for it there
            setattr(self._dispatcher.module, name, value)
