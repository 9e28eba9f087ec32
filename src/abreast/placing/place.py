"""Trace, measure, schedule, and check the schedule against the clock."""

import dataclasses
import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from abreast.errors import InputError
from abreast.hardware.cards import gigabytes
from abreast.models.freeze import evaluating
from abreast.placement import Placement, Spot, Transfer
from abreast.placing.children import recorded
from abreast.placing.devices import Device, default_devices, device_named, named_devices
from abreast.placing.placed import Dispatcher, Placed
from abreast.placing.pricing import costs_of, with_round_trips
from abreast.placing.program import Program, UntraceableError, tensors_in
from abreast.placing.reading import Reader
from abreast.placing.rehearsal import Conduct, backward_from, rehearse, typical_seconds
from abreast.placing.schedule import Costs, Schedule, schedule
from abreast.placing.tracing import Inputs
from abreast.placing.untouched import generators_kept, on_loan
from abreast.settings import byte_size

LEAST_GAIN = 1.05  # for which a model is spread
STEP_TIMING_SECONDS = 1.0
MOST_DIFFERENCE = 0.05  # between a trace's output and the module's; other devices and TF32 round otherwise


def place(
    module: nn.Module,
    example_inputs: Any,
    devices: Sequence[str | torch.device] | None = None,
    *,
    pins: Mapping[str, str | torch.device] | None = None,
    memory_limit: int | str | None = None,
) -> Placed:
    """Spreads a module's operations over devices, by their measured times and within their memory.

    The result is called and trained like `module`, and shares its parameters, which are moved. Print its
    `placement` to see what went where.

    Args:
        module: In the mode in which it will mostly be called.
        example_inputs: A tuple of its arguments, or its only one. Outputs come back to their device.
        devices: Such as "cuda:0", "cpu", one core as "cpu:0", or some as "cpu:0-3". Else all that there are.
        pins: Devices for operations or whole modules, by name. A name may have wildcards.
        memory_limit: For each device, in bytes or as "8GB". Else what it has free.

    Raises:
        InputError: If it does not fit, cannot be taken apart, or a device or a pin names nothing.
    """
    if not isinstance(module, nn.Module) or any(isinstance(part, Placed) for part in module.modules()):
        raise InputError("Give a torch.nn.Module that is not placed yet, in whole or in part.")
    inputs: Inputs = (example_inputs if isinstance(example_inputs, tuple) else (example_inputs,)), {}
    pinned = {name: device_named(str(device)) for name, device in (pins or {}).items()}
    together, instead = _devices(devices, pinned)
    everywhere, limit = [*together, *instead], _limit(memory_limit)
    with generators_kept(everywhere), torch.enable_grad():
        reader, program, conducts, remark = _read(module, inputs, everywhere)
        capacities = [min(device.free_memory(everywhere), limit) for device in everywhere]
        costs = costs_of(program, conducts, everywhere, pinned, capacities)
        home = next((tensor.device for tensor in tensors_in(inputs)), torch.device("cpu"))
        if not reader:
            costs = with_round_trips(costs, next((n for n, d in enumerate(together) if d.home == home), None))
        timed = {}
        for found in _contenders(costs, len(together)):
            dispatcher = _dispatcher(
                module, reader, program, [everywhere[d] for d in found.devices], found, home
            )
            timed[found] = _step_seconds(dispatcher, inputs, everywhere), dispatcher
    best = min(timed, key=lambda found: timed[found][0] * (1 if _is_alone(found) else LEAST_GAIN))
    seconds, dispatcher = timed[best]
    for tensor, device in dispatcher.homes:
        tensor.data = tensor.data.to(device.home)
        tensor.grad = None if tensor.grad is None else tensor.grad.to(device.home)

    summary = _summary(
        best, {found: seconds for found, (seconds, _) in timed.items()}, everywhere, bool(pinned)
    )
    if _is_alone(best) and len(together) > 1 and not pinned:
        logging.getLogger("abreast").warning("abreast.place: %s", summary)
    placement = _placement(program, costs, best, everywhere)
    return Placed(
        dispatcher, dataclasses.replace(placement, measured_seconds=seconds, summary=summary + remark)
    )


def _devices(
    names: Sequence[str | torch.device] | None, pinned: Mapping[str, Device]
) -> tuple[list[Device], list[Device]]:
    if names is not None:
        together, instead = (
            named_devices([names] if isinstance(names, str | torch.device) else names),
            list[Device](),
        )
    else:
        together, instead = default_devices()
    if strangers := [device for device in pinned.values() if device not in together]:
        if names is None:
            return named_devices([*dict.fromkeys(device.name for device in pinned.values())]), []
        raise InputError(f"A pin names {strangers[0].name}, which is not among the devices.")
    return together, instead


def _limit(memory_limit: int | str | None) -> int:
    try:
        return 2**62 if memory_limit is None else byte_size(memory_limit)
    except ValueError as wanted:
        raise InputError(f"memory_limit must be {wanted}, not {memory_limit!r}.") from None


def _read(
    module: nn.Module, inputs: Inputs, devices: Sequence[Device]
) -> tuple[Reader | None, Program, list[Conduct], str]:
    own = [(tensor, tensor.device) for tensor in module.buffers()]
    try:
        with on_loan(module, own), evaluating(module), torch.no_grad():
            wanted = tensors_in(module(*inputs[0]))
    except Exception as error:
        raise InputError(
            f"The module fails on the example inputs: {type(error).__name__}: {error}"
        ) from error
    reader = Reader(module, devices)
    try:
        with evaluating(module):
            found = tensors_in(reader.read(inputs, timed=False)[2])
        if len(found) != len(wanted) or not all(map(_agree, found, wanted)):
            raise UntraceableError("", "its trace gives other outputs than it does")
        program, conducts, _ = reader.read(inputs, timed=True)
        if not program.steps:
            raise InputError("The module computes nothing, so there is nothing to place.")
        return reader, program, conducts, ""
    except UntraceableError as error:
        reason = str(error).rstrip(".")
    with on_loan(module, own):
        program, tensors = recorded(module, inputs)
    try:
        if not program.steps:
            raise UntraceableError("", "it calls no child that has weights")
        conducts, _ = rehearse(program, tensors, devices, timed=True)
    except UntraceableError as error:
        raise InputError(
            f"The module cannot be traced ({reason}), nor placed by its children: {error}."
        ) from None
    return (
        None,
        program,
        conducts,
        " It is placed by its children, which run in turn; their times include transfers. It cannot be "
        f"traced: {reason}.",
    )


def _agree(found: Tensor, wanted: Tensor) -> bool:
    if found.shape != wanted.shape or not wanted.is_floating_point():
        return found.shape == wanted.shape
    found, wanted = (tensor.detach().cpu().double().nan_to_num(0, 0, 0) for tensor in (found, wanted))
    return bool((found - wanted).norm() <= MOST_DIFFERENCE * wanted.norm())


def _contenders(costs: Costs, together: int) -> list[Schedule]:
    """The best on the first so many devices, and the best on any one alone."""
    singles = filter(None, (schedule(costs, [device]) for device in range(len(costs.capacities))))
    best = schedule(costs, range(together)), min(singles, key=lambda found: found.seconds, default=None)
    if contenders := list({found.devices: found for found in best if found}.values()):
        return contenders
    need, room = sum(o.memory for o in costs.operations), sum(max(0, c) for c in costs.capacities[:together])
    largest = max(operation.memory for operation in costs.operations)
    if need > room or largest > max(costs.capacities):
        missing = max(need - room, largest - max(costs.capacities))
        raise InputError(
            f"The module does not fit: {gigabytes(missing)} is missing. Training it takes "
            f"{gigabytes(need)}, and {gigabytes(largest)} for one operation; the devices have "
            f"{gigabytes(room)} for that. More devices, a smaller batch or frozen layers would help."
        )
    raise InputError(
        "No placement keeps the pins, keeps shared weights on one device, and fits each device's memory."
    )


def _is_alone(found: Schedule) -> bool:
    return len(set(found.devices)) == 1


def _dispatcher(
    module: nn.Module,
    reader: Reader | None,
    program: Program,
    devices: Sequence[Device],
    found: Schedule,
    home: torch.device,
) -> Dispatcher:
    homes = {
        id(t): (t, device)
        for step, device in zip(program.steps, devices, strict=True)
        for t in step.tensors()
    }
    if reader or _is_alone(found):
        rest = devices[0]
    else:  # what the module's own `forward` uses is where its inputs are
        rest = next((device for device in devices if device.home == home), device_named(str(home)))
    for tensor in itertools.chain(module.parameters(), module.buffers()):
        homes.setdefault(id(tensor), (tensor, rest))
    by_name = {program.steps[number].name: devices[number] for number in found.order}
    return Dispatcher(module, reader, list(homes.values()), by_name, home)


def _step_seconds(dispatcher: Dispatcher, inputs: Inputs, devices: Sequence[Device]) -> float:
    weights = [tensor for tensor, _ in dispatcher.homes]
    with on_loan(dispatcher.module, [(tensor, device.home) for tensor, device in dispatcher.homes]):
        return typical_seconds(
            lambda: backward_from(dispatcher(inputs), weights), devices, STEP_TIMING_SECONDS
        )


def _summary(best: Schedule, timed: Mapping[Schedule, float], devices: Sequence[Device], pinned: bool) -> str:
    names = ", ".join(devices[number].name for number in sorted(set(best.devices)))
    other = next((found for found in timed if _is_alone(found) != _is_alone(best)), None)
    ratio = timed[other or best] / timed[best]
    if _is_alone(best):
        if other:
            return f"Everything stays on {names}: spread, a step took {ratio:.2f} times as long."
        has_choice = len(devices) > 1 and not pinned
        return f"Everything stays on {names}{': spreading it would be no faster' * has_choice}."
    if other:
        return f"Spread over {names}, it is {ratio:.2f} times as fast as on {devices[other.devices[0]].name}."
    return f"It is spread over {names}, " + ("as pinned." if pinned else "because no one device can hold it.")


def _placement(program: Program, costs: Costs, found: Schedule, devices: Sequence[Device]) -> Placement:
    steps, operations, on = program.steps, costs.operations, found.devices
    spots = (
        Spot(step.name, devices[d].name, operation.seconds[d], operation.memory)
        for step, operation, d in zip(steps, operations, on, strict=True)
    )
    crossings = dict.fromkeys((n, on[m]) for m in found.order for n in operations[m].inputs if on[n] != on[m])
    transfers = (
        Transfer(
            steps[n].name, devices[on[n]].name, devices[to].name, size, costs.links[on[n]][to].seconds(size)
        )
        for n, to in crossings
        for size in [operations[n].output_bytes]
    )
    return Placement(tuple(spots), tuple(transfers), found.seconds)
