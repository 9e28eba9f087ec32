"""Fitting a recipe into memory without changing it: whole replicas, recomputed activations, or shards."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from abreast.errors import InputError
from abreast.hardware.cards import gigabytes
from abreast.plan import Pins, Plan
from abreast.planner.devices import CONTEXT_BYTES
from abreast.planner.draft import Draft
from abreast.planner.footprint import footprint
from abreast.settings import flag

IDLE_REPLICA_BYTES = 2**29  # Python with torch
MOST_REPLICAS_ADVISED = 64
LEAST_SPARED = 0.001  # of the activations. A lone batch norm spares only its statistics
# These keep a second copy of something, or take the model for one piece.
_NEED_ROOM = ("compile", "graphs", "kernels", "winograd")


def room_of(plan: Plan, pins: Pins, draft: Draft) -> int:
    """What each of one machine's replicas may take."""
    if plan.on_gpus:
        sharing = -(-plan.replicas // draft.devices.count)
        room = draft.devices.memory // sharing - CONTEXT_BYTES
    else:
        room = draft.machine.memory // plan.replicas - IDLE_REPLICA_BYTES
    return room if pins.memory_limit is None else min(room, pins.memory_limit)


def arrangements(plan: Plan, pins: Pins, draft: Draft, room: int) -> list[Plan]:
    """Whole replicas if those fit. Else each other way that does, the likely cheapest first."""
    _check(plan, pins, draft)
    fitting = []
    for start in _starts(plan, pins, draft):
        # Each is made of the one before it, so the first that fits recomputes least.
        if found := next((p for p in _recomputing(start, pins, draft) if _need(p, draft) <= room), None):
            fitting.append(_settled(found, pins, draft, room))
            if not (found.sharded or (found.recomputed and not pins.recompute)):
                break
    if not fitting:
        raise InputError(_shortfall(plan, pins, draft, room))
    return fitting


def arrangement_text(plan: Plan) -> str:
    count = len(plan.recomputed)
    parts = ["sharded weights" * plan.sharded, f"{count} block{'s' * (count > 1)} recomputed" * bool(count)]
    return " and ".join(filter(None, parts)) or "whole replicas"


def _need(plan: Plan, draft: Draft) -> int:
    return footprint(plan, draft.recipe, draft.model).peak


def _starts(plan: Plan, pins: Pins, draft: Draft) -> Iterator[Plan]:
    if not pins.shard:
        yield plan
    if pins.shard is not False and not _against_sharding(plan, pins, draft):
        units = tuple(name for name, _ in draft.model.anatomy.units)
        yield dataclasses.replace(plan, exchange="sharded", units=units, layout="contiguous", rebalance=False)


def _recomputing(plan: Plan, pins: Pins, draft: Draft) -> Iterator[Plan]:
    """More and more blocks, first those that spare the most memory for their work."""
    least = LEAST_SPARED * draft.model.activation_bytes
    blocks = [block for block in draft.model.anatomy.blocks if block.spared_bytes > least]
    blocks.sort(key=lambda block: block.operations / block.spared_bytes)
    most = 0 if pins.recompute is False or pins.compile or pins.graphs else len(blocks)
    for count in range(most if pins.recompute else 0, most + 1):
        yield dataclasses.replace(plan, recomputed=tuple(block.modules for block in blocks[:count]))


def _settled(plan: Plan, pins: Pins, draft: Draft, room: int) -> Plan:
    found = footprint(plan, draft.recipe, draft.model)
    # A checkpoint is copied to the host. A limit must also hold through trials, which are in full precision.
    ample = found.peak + found.state * (not plan.on_gpus)
    ample += (2 * found.peak + found.state) * (pins.memory_limit is not None)
    frugal = bool(plan.sharded or plan.recomputed or ample > room)
    plan = dataclasses.replace(
        plan,
        frugal=frugal,
        memory_limit=pins.memory_limit or 0,
        memory_need=found.peak,
        spare_bytes=min(plan.spare_bytes, (room - (found.peak if frugal else ample)) // 2),
    )
    if not frugal:
        return plan
    # In shared memory each replica also maps a part of every other's gradients.
    exchange = "all-reduce" if plan.exchange == "shared-memory" and not pins.exchange else plan.exchange
    return dataclasses.replace(
        plan, exchange=exchange, kernels=bool(pins.kernels), winograd=bool(pins.winograd)
    )


def _against_sharding(plan: Plan, pins: Pins, draft: Draft) -> str:
    reasons = {
        "there is only one replica": plan.replicas == 1,
        "some replicas have no slice": plan.replicas > len(draft.recipe.slices),
        "the model has a parameter that is a single number": draft.model.anatomy.has_scalars,
        "shards cannot be channels-last": pins.layout == "channels-last",
    }
    for name in ("exact", "exchange", "bf16_gradients", "rebalance", *_NEED_ROOM):
        reasons[f"that does not go with {flag(name)}"] = bool(getattr(pins, name))
    return next((reason for reason, holds in reversed(reasons.items()) if holds), "")


def _check(plan: Plan, pins: Pins, draft: Draft) -> None:
    if pins.shard and (reason := _against_sharding(plan, pins, draft)):
        raise InputError(f"The weights cannot be sharded: {reason}. Leave out --shard.")
    if pins.recompute and (pins.compile or pins.graphs):
        raise InputError("--recompute does not go with --compile or --graphs. Leave one out.")


def _least(plan: Plan, pins: Pins, draft: Draft) -> Plan:
    every = (p for start in _starts(plan, pins, draft) for p in _recomputing(start, pins, draft))
    return min(every, key=lambda p: _need(p, draft))


def _shortfall(plan: Plan, pins: Pins, draft: Draft, room: int) -> str:
    best = _least(plan, pins, draft)
    found, is_limit = footprint(best, draft.recipe, draft.model), room == pins.memory_limit
    remedies = list(_remedies(plan, pins, draft, room))
    if is_limit:
        remedies.append(f"--memory-limit {-(-found.peak // 2**20)}MB")
    reason = "" if pins.shard is False else _against_sharding(plan, pins, draft)
    return (
        f"This does not fit: {gigabytes(found.peak - room)} is missing. At the least, with "
        f"{arrangement_text(best)}, each replica needs {gigabytes(found.peak)} ({gigabytes(found.state)} for "
        f"weights, gradients and optimizer, {gigabytes(found.activations)} for a slice's activations), and "
        f"{'--memory-limit allows' if is_limit else 'its device has'} {gigabytes(max(0, room))}. "
        + f"The weights are not sharded: {reason}. " * bool(reason)
        + f"What would help: {'; or '.join(remedies) or 'a smaller --model or --image-size'}."
    )


def _remedies(plan: Plan, pins: Pins, draft: Draft, room: int) -> Iterator[str]:
    """Each is enough alone."""
    recipe = draft.recipe

    def fits(plan: Plan = plan, pins: Pins = pins, **changes: Any) -> bool:
        changed = dataclasses.replace(draft, recipe=dataclasses.replace(recipe, **changes))
        return _need(_least(plan, pins, changed), changed) <= room

    for name in ("recompute", "shard", "exact", "exchange", "layout", *_NEED_ROOM):
        unset: dict[str, Any] = {name: None}
        if (pinned := getattr(pins, name)) is not None and fits(pins=dataclasses.replace(pins, **unset)):
            yield f"leaving out {flag(name if pinned else f'no_{name}')}"
    sizes = (-(-recipe.slice_size // 2**halvings) for halvings in range(1, recipe.slice_size.bit_length()))
    if size := next((n for n in sizes if n > draft.model.live_norm and fits(slice_size=n)), None):
        yield f"--slice-size {size}"
    for count in range(plan.replicas + 1, min(recipe.batch_size, MOST_REPLICAS_ADVISED) + 1):
        size = min(recipe.slice_size, recipe.batch_size // count)
        if fits(dataclasses.replace(plan, seats=plan.seats[:1] * count), slice_size=size):
            if plan.on_gpus or room == pins.memory_limit:  # a CPU's replicas divide one memory
                slices = f" with --slice-size {size}" * (size < recipe.slice_size)
                yield f"{count} {'GPUs' if plan.on_gpus else 'replicas'}{slices}"
            break
    if plan.precision == "fp32" and plan.on_gpus and fits(dataclasses.replace(plan, precision="bf16")):
        yield "--precision bf16"
    if recipe.optimizer in ("adamw", "rmsprop") and fits(optimizer="sgd"):
        yield "--optimizer sgd"
    alone = dataclasses.replace(plan, seats=plan.seats[:1])
    if not plan.on_gpus and plan.replicas > 1 and _need(alone, draft) <= room_of(alone, pins, draft):
        yield "--replicas 1"
