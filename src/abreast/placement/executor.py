"""Runs a program on several devices at once, forward and backward.

Autograd would run the whole backward pass of CPU tensors on one thread. So the program is cut into segments.
Each has a small autograd graph of its own, which its device's thread runs once its gradients arrive.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future, wait
from typing import Any

import torch
from torch import Tensor
from torch.fx.immutable_collections import immutable_dict, immutable_list

from abreast.kernels.torch_internals import backward_retains_graph, tree_map_only
from abreast.models.nested import refs_in, resolve_refs, tensors_in
from abreast.placement.devices import Device, to_device
from abreast.placement.program import GetAttr, Program
from abreast.placement.snapshot import hooks_muted

_Values = dict[int, Any]  # by index
_Gradients = list[tuple[Tensor, Tensor]]  # pairs of a tensor and a contribution to its gradient


@dataclasses.dataclass
class Segment:
    """Operations that one device runs in a row, without waiting for another device or keeping one waiting."""

    device: Device
    waits_for: set[int]  # other segments
    ops: list[int] = dataclasses.field(default_factory=list)
    # The values that it takes, each with the segment that produces it, or None for the program's inputs.
    inputs: dict[int, int | None] = dataclasses.field(default_factory=dict)
    outputs: set[int] = dataclasses.field(default_factory=set)  # the values that are used outside it


class Executor:
    """A program cut into segments, given the device of each operation and the order in which they start."""

    def __init__(self, program: Program, devices: Sequence[Device], order: Sequence[int]) -> None:
        self.program = program
        self.refs = [refs_in(op.arguments) for op in program.ops]
        self.last_use = {value: index for index in order for value in self.refs[index]}
        self.segments: list[Segment] = []

        remote_needs = [  # for each operation, those on other devices that it must wait for
            {
                n
                for n in (*self.refs[index], *op.after)
                if n < len(program.ops) and devices[n] != devices[index]
            }
            for index, op in enumerate(program.ops)
        ]
        awaited = set().union(*remote_needs)
        segment_of: dict[int, int] = {}
        open_segments: dict[Device, int] = {}
        for index in order:
            device = devices[index]
            waits_for = {segment_of[n] for n in remote_needs[index]}
            if device not in open_segments or not waits_for <= self.segments[open_segments[device]].waits_for:
                open_segments[device] = len(self.segments)
                self.segments.append(Segment(device, waits_for))
            current = segment_of[index] = open_segments[device]
            if index in awaited:
                del open_segments[device]
            self.segments[current].ops.append(index)
            self.segments[current].inputs |= {
                value: segment_of.get(value) for value in self.refs[index] if segment_of.get(value) != current
            }
        for value in (*refs_in(program.output), *(n for segment in self.segments for n in segment.inputs)):
            if value in segment_of:
                self.segments[segment_of[value]].outputs.add(value)

    def __call__(self, inputs: Sequence[Tensor], io_device: torch.device) -> Any:
        """Runs the forward pass, and returns its output on `io_device`."""
        run = _Pass(self, inputs)
        output = run.forward()
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(output)):
            inner = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
            outer = iter(_PassFunction.apply(run, inner, *run.sources()))
            output = tree_map_only(Tensor, lambda x: next(outer) if x.requires_grad else x, output)
        return _plain_containers(to_device(output, io_device))


class _Pass:
    """One forward pass through all segments, with the autograd graphs that its backward pass needs."""

    def __init__(self, executor: Executor, inputs: Sequence[Tensor]) -> None:
        self._executor = executor
        self._inputs = dict(enumerate(inputs, len(executor.program.ops)))
        # For each segment: its graph's leaves, each with the tensor that it stands for, and its outputs.
        self._leaves: list[list[tuple[Tensor, Tensor]]] = [[] for _ in executor.segments]
        self._outputs: list[list[Tensor]] = [[] for _ in executor.segments]

    def forward(self) -> Any:
        futures: list[Future[_Values]] = []
        for index, segment in enumerate(self._executor.segments):
            futures.append(segment.device.submit(self._forward_segment, index, futures))
        wait(futures)
        values = self._inputs | {n: value for future in futures for n, value in future.result().items()}
        return resolve_refs(self._executor.program.output, values)

    def sources(self) -> list[Tensor]:
        """The inputs and parameters that need gradients."""
        weights = (leaf for leaves in self._leaves for leaf, tensor in leaves if leaf is tensor)
        return list({id(x): x for x in (*self._inputs.values(), *weights) if x.requires_grad}.values())

    def backward(
        self, given: _Gradients, sources: Sequence[Tensor], retain_graph: bool
    ) -> list[Tensor | None]:
        """The gradients of `sources`, given those of the program's outputs."""
        segments = self._executor.segments
        consumers: dict[int | None, set[int]] = defaultdict(set)
        for index, segment in enumerate(segments):
            for producer in segment.inputs.values():
                consumers[producer].add(index)
        futures: dict[int, Future[_Gradients]] = {}
        with hooks_muted(sources):
            for index in reversed(range(len(segments))):
                later = [futures[consumer] for consumer in sorted(consumers[index])]
                futures[index] = segments[index].device.submit(
                    self._backward_segment, index, given, later, retain_graph
                )
            wait(futures.values())
        return _sum_gradients(
            [*given, *(pair for future in futures.values() for pair in future.result())], sources
        )

    def _forward_segment(self, index: int, futures: Sequence[Future[_Values]]) -> _Values:
        executor = self._executor
        segment = executor.segments[index]
        device = segment.device.torch_device
        leaves = self._leaves[index]

        def cut_from_graph(tensor: Tensor) -> Tensor:
            if not (tensor.requires_grad and torch.is_grad_enabled()):
                return tensor
            leaf = tensor.detach().requires_grad_()
            leaf.register_post_accumulate_grad_hook(_refuse_outside_backward)
            leaves.append((leaf, tensor))
            return _NonLeafAlias.apply(leaf)  # type: ignore[no-any-return]

        for other in segment.waits_for:
            futures[other].result()
        inputs = {
            value: self._inputs[value] if producer is None else futures[producer].result()[value]
            for value, producer in segment.inputs.items()
        }
        values = to_device(tree_map_only(Tensor, cut_from_graph, inputs), device)
        weights: dict[int, Tensor] = {}
        for n in segment.ops:
            op = executor.program.ops[n]
            values[n] = op.run(values)
            if isinstance(op.target, GetAttr):  # a view, so that it is not mistaken for the parameter itself
                values[n] = to_device(tree_map_only(Tensor, lambda x: x.view_as(x), values[n]), device)
            weights |= {id(tensor): tensor for tensor in op.weights() if tensor.requires_grad}
            for used in executor.refs[n]:
                if executor.last_use[used] == n and used not in segment.outputs:
                    del values[used]
        leaves += [(tensor, tensor) for tensor in weights.values()]
        outputs = {value: values[value] for value in segment.outputs}
        self._outputs[index] = list({id(x): x for x in tensors_in(outputs) if x.requires_grad}.values())
        return outputs

    def _backward_segment(
        self, index: int, given: _Gradients, later: Sequence[Future[_Gradients]], retain_graph: bool
    ) -> _Gradients:
        outputs, leaves = self._outputs[index], self._leaves[index]
        totals = _sum_gradients([*given, *(pair for future in later for pair in future.result())], outputs)
        reached = [
            (output, total) for output, total in zip(outputs, totals, strict=True) if total is not None
        ]
        if not (reached and leaves):
            return []
        roots, root_grads = zip(*reached, strict=True)
        grads = torch.autograd.grad(
            roots, [leaf for leaf, _ in leaves], root_grads, retain_graph=retain_graph, allow_unused=True
        )
        return [(tensor, grad) for (_, tensor), grad in zip(leaves, grads, strict=True) if grad is not None]


class _NonLeafAlias(torch.autograd.Function):
    """Returns the same memory as neither a leaf nor a view, so that an operation may change it in place."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class _PassFunction(torch.autograd.Function):
    """Makes a forward pass that has already run into one node of the caller's autograd graph."""

    @staticmethod
    def forward(ctx: Any, run: _Pass, outputs: list[Tensor], *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.state = run, outputs, sources
        return tuple(output.detach() for output in outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if not ctx.state:
            raise RuntimeError("To go backward through a placed module twice, give retain_graph=True.")
        run, outputs, sources = ctx.state
        retain_graph = backward_retains_graph()
        if not retain_graph:
            ctx.state = None
        given = [pair for pair in zip(outputs, gradients, strict=True) if pair[1] is not None]
        return None, None, *run.backward(given, sources, retain_graph)


def _refuse_outside_backward(_: Tensor) -> None:
    """Only a backward pass other than ours accumulates into a segment's leaf, and it would stop there."""
    raise RuntimeError(
        "The loss uses a tensor from inside a placed module, taken by a hook or from an attribute, and its "
        "gradient cannot reach the other devices. Have `forward` return that tensor."
    )


def _sum_gradients(gradients: _Gradients, tensors: Sequence[Tensor]) -> list[Tensor | None]:
    """The total gradient of each of `tensors`, or None for one that has received none."""
    totals: dict[int, Tensor | None] = dict.fromkeys(map(id, tensors))
    for tensor, gradient in gradients:
        if id(tensor) in totals:
            total = totals[id(tensor)]
            totals[id(tensor)] = gradient if total is None else total + gradient
    return [totals[id(tensor)] for tensor in tensors]


def _plain_containers(value: Any) -> Any:
    """Replaces the immutable lists and dicts of torch.fx by ordinary ones."""
    if isinstance(value, immutable_dict):
        return {key: _plain_containers(part) for key, part in value.items()}
    if isinstance(value, immutable_list):
        return [_plain_containers(part) for part in value]
    if type(value) is tuple:
        return tuple(_plain_containers(part) for part in value)
    return value
