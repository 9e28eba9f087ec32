"""Runs a program one operation at a time, to measure the cost and the side effects of each.

Only one operation is on a device at any moment, so a model that fits on none of them can be measured.
"""

import dataclasses
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from abreast.kernels.torch_internals import tensor_version, tree_leaves, tree_map_only
from abreast.models.nested import refs_in, resolve_refs, tensors_in
from abreast.placement.devices import Device, to_device
from abreast.placement.program import GetAttr, Op, Program, UntraceableError
from abreast.placement.snapshot import generator_states, sandboxed

OP_TIMING_SECONDS = 0.05
MAX_TIMINGS = 5
MIN_OP_SECONDS = 1e-5  # the overhead of Python and autograd


@dataclasses.dataclass
class OpProfile:
    """What running one operation has shown. Its inputs and its result are given by their value indices."""

    output_bytes: int
    saved_bytes: int  # saved for the backward pass, other than its inputs, its result and its weights
    saves: set[int]  # the inputs, and perhaps the result, that it saves for the backward pass
    mutates: set[int]  # the inputs that it changes in place
    aliases: set[int]  # the inputs whose storage its result shares
    returns: int | None  # the input that is itself the result
    uses_rng: bool
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)  # by kind of device


def profile_ops(
    program: Program, inputs: Sequence[Tensor], devices: Sequence[Device], *, timed: bool
) -> tuple[list[OpProfile], Any]:
    """Returns a profile of each operation, and the program's output.

    An operation that fails on some kind of device gets an infinite time there.
    """
    ops = program.ops
    one_of_each_kind = list({device.kind: device for device in devices}.values())
    values = dict(enumerate(map(_on_host, inputs), len(ops)))
    last_use = {ref: index for index, op in enumerate(ops) for ref in refs_in(op.arguments)}
    last_use |= dict.fromkeys(refs_in(program.output), len(ops))
    timings: dict[tuple[str, str], float] = {}
    profiles = []
    for index, op in enumerate(ops):
        given = {ref: values[ref] for ref in refs_in(op.arguments)}
        profile, values[index] = _profile_on_any(op, index, given, one_of_each_kind)
        if timed:
            for device in one_of_each_kind:
                if (key := (device.kind, _signature(op, given))) not in timings:
                    timings[key] = device.submit(_time_op, op, given, device, bool(profile.mutates)).result()
                profile.seconds[device.kind] = timings[key]
        profiles.append(profile)
        if profile.returns in profile.mutates:
            values[profile.returns] = values[index]
        for ref in given:
            if last_use[ref] == index:
                del values[ref]
    return profiles, resolve_refs(program.output, values)


def median_seconds(function: Callable[[], object], devices: Sequence[Device], budget: float) -> float:
    """The median time of `function`, over as many calls as fit in `budget` seconds after a warm-up."""
    times: list[float] = []
    while len(times) < 2 or (len(times) <= MAX_TIMINGS and sum(times[1:]) < budget):
        began = time.perf_counter()
        function()
        for device in devices:
            device.synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median_low(times[1:])


def run_backward(result: Any, leaves: Sequence[Tensor]) -> None:
    """Runs the backward pass from `result` to `leaves`, without setting any `.grad`."""
    outputs = [tensor for tensor in tensors_in(result) if tensor.requires_grad]
    if outputs and (inputs := [leaf for leaf in leaves if leaf.requires_grad]):
        torch.autograd.grad(outputs, inputs, [tensor.detach() for tensor in outputs], allow_unused=True)


def _profile_on_any(
    op: Op, index: int, given: Mapping[int, Any], devices: list[Device]
) -> tuple[OpProfile, Any]:
    """Profiles an operation on the first of `devices` that can run it."""
    first, *others = devices
    try:
        return first.submit(_profile, op, index, given, first).result()
    except UntraceableError:
        raise
    except Exception as error:
        if not others:
            raise UntraceableError(op.owner, f"{op.name} fails as traced: {error}".splitlines()[0]) from None
    return _profile_on_any(op, index, given, others)


def _profile(op: Op, index: int, given: Mapping[int, Any], device: Device) -> tuple[OpProfile, Any]:
    saved: dict[int, int] = {}  # the size of each storage that autograd saves, by its address
    alive: list[Tensor] = []  # so that no address is used twice

    def on_save(tensor: Tensor) -> None:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        alive.append(tensor.detach())

    with sandboxed(op.target, [(tensor, device.torch_device) for tensor in op.weights()]):
        inputs = _clones(_on_device(given, device))
        versions = {ref: _versions(value) for ref, value in inputs.items()}
        rng_before = generator_states(device)
        with torch.autograd.graph.saved_tensors_hooks(on_save, lambda nothing: nothing):
            result = op.run(inputs)
        objects = (leaf for leaf in tree_leaves(result) if not isinstance(leaf, Tensor))
        if any(tensors_in(getattr(leaf, "__dict__", {})) for leaf in objects):
            raise UntraceableError(op.owner, f"{op.name} returns tensors inside a {type(result).__name__}")
        storages = {ref: _addresses(value) for ref, value in (inputs | {index: result}).items()}
        intermediates = saved.keys() - _addresses(op.weights()).union(*storages.values())
        profile = OpProfile(
            output_bytes=sum(tensor.nbytes for tensor in tensors_in(result)),
            saved_bytes=sum(saved[address] for address in intermediates),
            saves={ref for ref, addresses in storages.items() if addresses & saved.keys()},
            mutates={ref for ref, value in inputs.items() if _versions(value) != versions[ref]},
            aliases={ref for ref in inputs if storages[ref] & storages[index]},
            returns=next((ref for ref, value in inputs.items() if value is result), None),
            uses_rng=generator_states(device) != rng_before,
        )
        return profile, _on_host(result)


def _time_op(op: Op, given: Mapping[int, Any], device: Device, in_place: bool) -> float:
    """The seconds of an operation's forward and backward pass on a device."""
    if isinstance(op.target, GetAttr):
        return 0.0
    # Launches overlap with a GPU's work in a real step, so it is synchronised only after several.
    repeats = 4 if device.torch_device.type == "cuda" else 1
    try:
        with sandboxed(op.target, [(tensor, device.torch_device) for tensor in op.weights()]):
            inputs = _on_device(given, device)
            leaves = [*tensors_in(inputs), *op.weights()]

            def seconds_of(run: Callable[[Mapping[int, Any]], Any]) -> float:
                def repeated() -> None:
                    for _ in range(repeats):
                        run_backward(run(_clones(inputs) if in_place else inputs), leaves)

                return median_seconds(repeated, [device], OP_TIMING_SECONDS) / repeats

            # The identity measures the overhead of cloning the inputs and starting a backward pass.
            return max(seconds_of(op.run) - seconds_of(lambda values: values), MIN_OP_SECONDS)
    except (RuntimeError, NotImplementedError):
        return math.inf


def _on_device(value: Any, device: Device) -> Any:
    return _as_leaves(to_device(value, device.torch_device))


def _on_host(value: Any) -> Any:
    return _as_leaves(tree_map_only(Tensor, Tensor.cpu, value))


def _as_leaves(value: Any) -> Any:
    return tree_map_only(Tensor, lambda x: x.detach().requires_grad_(x.requires_grad), value)


def _clones(value: Any) -> Any:
    """Copies that are not autograd leaves, so that an operation may change them in place."""
    return tree_map_only(Tensor, Tensor.clone, value)


def _signature(op: Op, given: Mapping[int, Any]) -> str:
    """A key that is equal for operations that take the same time, so that only one of them is timed."""
    if isinstance(op.target, GetAttr):
        return ""
    shapes = tree_map_only(Tensor, lambda x: f"{x.shape}{x.stride()}{x.dtype}{x.requires_grad}", dict(given))
    trainable = [tensor.requires_grad for tensor in op.weights()]
    training = isinstance(op.target, nn.Module) and op.target.training
    return repr((op.target, training, trainable, resolve_refs(op.arguments, shapes)))


def _addresses(value: Any) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors_in(value) if tensor.numel()}


def _versions(value: Any) -> list[int]:
    return [tensor_version(tensor) for tensor in tensors_in(value)]
