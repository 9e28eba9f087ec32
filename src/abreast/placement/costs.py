"""Turns the profiles of a program's operations into the costs that the scheduler works with."""

import dataclasses
import fnmatch
import functools
import math
from collections.abc import Mapping, Sequence

import torch

from abreast.config.errors import InputError, did_you_mean
from abreast.models.nested import Ref, refs_in
from abreast.placement.devices import Device
from abreast.placement.executor import Executor
from abreast.placement.op_profile import OpProfile, median_seconds, run_backward
from abreast.placement.program import Op, Program
from abreast.placement.schedule import Costs, LinkCost, OpCost

COPIES_OF_A_PARAMETER = 4  # itself, its gradient, and Adam's two moments
WORKSPACE_OUTPUTS = 3  # the backward pass needs room for this many of the largest output
MAX_NAMES_SHOWN = 12

# For measuring a link.
_HOPS = 4
_SMALL_BYTES = 4
_LARGE_BYTES = 2**22
_TIMING_SECONDS = 0.05


def estimate_costs(
    program: Program,
    profiles: Sequence[OpProfile],
    devices: Sequence[Device],
    pins: Mapping[str, Device],
    capacities: Sequence[int],
) -> Costs:
    """A weight or an activation that several operations keep counts towards the memory of the first."""
    ops = program.ops
    pinned = _pinned_ops(ops, pins)
    weight_groups = _weight_groups(ops)
    counted_weights: set[int] = set()
    counted_values: set[int] = set()
    op_costs = []
    for index, (op, profile) in enumerate(zip(ops, profiles, strict=True)):
        weights = {id(t): t for t in op.weights() if id(t) not in counted_weights}
        weight_bytes = sum(
            t.nbytes * (COPIES_OF_A_PARAMETER if t.requires_grad else 1) for t in weights.values()
        )
        activations = profile.saves - counted_values - profile.aliases
        activation_bytes = sum(profiles[value].output_bytes for value in activations if value < len(ops))
        counted_weights |= weights.keys()
        counted_values |= profile.saves
        op_costs.append(
            OpCost(
                seconds=tuple(
                    profile.seconds[d.kind] if pinned.get(index, d) == d else math.inf for d in devices
                ),
                inputs=tuple(value for value in refs_in(op.arguments) if value < len(ops)),
                output_bytes=profile.output_bytes,
                memory=weight_bytes + activation_bytes + profile.saved_bytes,
                after=op.after,
                weight_group=weight_groups[index],
            )
        )
    workspace = WORKSPACE_OUTPUTS * max((profile.output_bytes for profile in profiles), default=0)
    links = tuple(
        tuple(_measure_link(*sorted((a, b), key=lambda d: d.name)) for b in devices) for a in devices
    )
    return Costs(tuple(op_costs), links, tuple(capacity - workspace for capacity in capacities))


def _pinned_ops(ops: Sequence[Op], pins: Mapping[str, Device]) -> dict[int, Device]:
    """The device of each operation that a pin matches. A later pin overrides an earlier one."""
    pinned: dict[int, Device] = {}
    for pattern, device in pins.items():
        globs = pattern, f"{pattern}.*", f"{pattern}@*"  # itself, its submodules, and its later calls
        matches = [
            index
            for index, op in enumerate(ops)
            if any(fnmatch.fnmatchcase(name, glob) for name in (op.name, op.owner) for glob in globs)
        ]
        if not matches:
            names = [op.name for op in ops]
            more = " and so on" if len(names) > MAX_NAMES_SHOWN else ""
            raise InputError(
                f"The pin {pattern!r} matches no operation.{did_you_mean(pattern, names)} They are "
                f"{', '.join(names[:MAX_NAMES_SHOWN])}{more}."
            )
        pinned |= dict.fromkeys(matches, device)
    return pinned


def _weight_groups(ops: Sequence[Op]) -> list[int]:
    """For each operation, the index of the first that it shares a weight with, directly or through others."""
    groups = list(range(len(ops)))
    first_user: dict[int, int] = {}
    for index, op in enumerate(ops):
        joined = {groups[first_user.setdefault(id(tensor), index)] for tensor in op.weights()} | {index}
        if len(joined) > 1:
            groups = [min(joined) if group in joined else group for group in groups]
    return groups


@functools.cache
def _measure_link(first: Device, second: Device) -> LinkCost:
    """Times a tensor that goes back and forth between two devices, by the same code as a placed module."""
    if first == second:
        return LinkCost()
    # A chain of negations, the first of which takes the program's input.
    ops = tuple(Op("", "", torch.neg, ((Ref(value),), {})) for value in (_HOPS + 1, *range(_HOPS)))
    program = Program(ops, Ref(_HOPS))
    order = range(len(ops))

    def chain_seconds(devices: Sequence[Device], size: int) -> float:
        value = torch.ones(size // 4, device=first.torch_device, requires_grad=True)
        executor = Executor(program, devices, order)
        return median_seconds(
            lambda: run_backward(executor([value], devices[-1].torch_device), [value]),
            devices,
            _TIMING_SECONDS,
        )

    def hop_seconds(size: int) -> float:
        staying = sum(chain_seconds([device] * len(ops), size) for device in (first, second)) / 2
        alternating = chain_seconds([second if index % 2 else first for index in order], size)
        return max(0.0, alternating - staying) / _HOPS

    with torch.enable_grad():
        latency = hop_seconds(_SMALL_BYTES)
        return LinkCost(latency, max(0.0, hop_seconds(_LARGE_BYTES) - latency) / _LARGE_BYTES)


def with_round_trips(costs: Costs, io_device: int) -> Costs:
    """Adds a transfer from `io_device` and back to each operation, for a module placed by its children."""
    op_costs = (
        dataclasses.replace(
            op,
            seconds=tuple(
                seconds + 2 * link.seconds(op.output_bytes)
                for seconds, link in zip(op.seconds, costs.links[io_device], strict=True)
            ),
        )
        for op in costs.operations
    )
    return dataclasses.replace(costs, operations=tuple(op_costs))
