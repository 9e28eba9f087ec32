"""Machines that are about to train together agree on the recipe, the plan and the checkpoint.

Each says what it has, all hear the same list, and each draws the same conclusions from it.
"""

import dataclasses
import json
from typing import Any

from abreast.api.resuming import LOCATIONS
from abreast.engine.orders import Convene
from abreast.engine.team import Team
from abreast.errors import InputError, ReplicaError
from abreast.events import Listener
from abreast.hardware.machine import Machine
from abreast.hardware.membership import Membership
from abreast.plan import Pins, Plan, Seat
from abreast.planner.arrangements import arrangements, room_of
from abreast.planner.choose import choose_exchange, choose_plan, with_kernel_search, with_resident_data
from abreast.planner.draft import Draft
from abreast.planner.rendering import with_renderers
from abreast.planner.slicing import default_slice_size
from abreast.recipe import KEPT
from abreast.runs.claim import Claim
from abreast.runs.records import DAMAGE, revive

# What decides which collective comes when, or what its numbers mean.
_COMMON_PINS = (
    "exact",
    "exchange",
    "bf16_gradients",
    "rebalance",
    "compile",
    "graphs",
    "layout",
    "kernels",
    "winograd",
    "memory_limit",
    "recompute",
    "shard",
    "save_every",
    "eval_every",
    "log_every",
)


@dataclasses.dataclass(frozen=True)
class Introduction:
    recipe: dict[str, Any]  # without paths, which may differ, and without the slice size
    data: str  # a digest
    images: tuple[int, int]
    slice_size: int | None  # if it is given or stored
    step: int  # of its newest checkpoint
    pins: dict[str, Any]
    plan: Plan  # for all its devices
    devices: int
    memory: int
    room: int  # for each of its replicas
    token: str


@dataclasses.dataclass(frozen=True)
class Agreed:
    draft: Draft
    pins: Pins
    plan: Plan
    step: int
    source: int  # the replica that has that step's checkpoint


def own_part(pins: Pins, member: Membership, machine: Machine) -> Pins:
    """Where torchrun has started several commands on one machine, each takes its share of the devices."""
    if pins.exchange == "host" or pins.scoring == "beside" or pins.log_placement:
        raise InputError(
            "--exchange host, --scoring beside and --log-placement work on one machine only. Leave them out."
        )
    if member.siblings == 1:
        return pins
    threads = 1 if pins.exact else max(1, machine.usable_cores // member.siblings)
    return pins.over({"replicas": 1, "threads": threads})


def agree(
    team: Team,
    member: Membership,
    draft: Draft,
    pins: Pins,
    claim: Claim,
    own: tuple[str, int | None, int],
    tell: Listener,
) -> Agreed:
    """`own` is this machine's digest of the data, its fixed slice size, and its newest step."""
    if draft.data.opening and not draft.data.opening.is_replayable:
        raise InputError(
            "Several machines can share only a renderer that can be replayed: `def render(index, rng)`."
        )
    if draft.devices.gpus and member.siblings > 1:
        gpu = draft.devices.gpus[member.sibling % draft.devices.count]
        draft = dataclasses.replace(draft, devices=dataclasses.replace(draft.devices, gpus=(gpu,), count=1))
    venue, heard = team.ask_leader(
        Convene(member, dataclasses.asdict(_introduce(member, draft, pins, claim, *own))), tell
    )
    try:
        everyone = [revive(Introduction, said) for said in heard]
    except DAMAGE:
        raise InputError("The machines run different versions of abreast. Install the same on all.") from None
    if not claim.held and claim.holder() not in {other.token for other in everyone}:
        raise claim.refusal()
    first = max(everyone, key=lambda other: other.step)
    _check_alike(member, everyone, first)
    team.join_machines(member.rank, venue)

    recipe = dataclasses.replace(draft.recipe, slice_size=_slice_size(member, draft, everyone, first))
    draft = dataclasses.replace(draft, recipe=recipe)
    counts = _replicas([other.plan.replicas for other in everyone], len(recipe.slices))
    precisions = {other.plan.precision for other in everyone}
    precision = first.plan.precision if first.step or len(precisions) == 1 else "fp32"
    common = dataclasses.replace(pins, **first.pins)
    pins = dataclasses.replace(common, precision=precision, layout=first.plan.layout)
    local = choose_plan(
        dataclasses.replace(pins, replicas=counts[member.rank]),
        draft.machine,
        draft.devices,
        draft.model,
        counts[member.rank],
    )
    seats = tuple(
        Seat(seat.device, seat.cpus, number)
        for number, other in enumerate(everyone)
        for seat in (local if number == member.rank else other.plan).seats[: counts[number]]
    )
    plan = dataclasses.replace(
        with_renderers(with_kernel_search(local, draft), pins, draft),
        # A machine's renderers draw only its own slices, and must know beforehand which those are.
        rebalance=local.rebalance and not recipe.frames,
        seats=seats,
        exchange=choose_exchange(pins, local.on_gpus, len(seats)),
        spare_bytes=min(other.plan.spare_bytes for other in everyone),
    )
    # From what all know alike, or some might shard and others not.
    loaders = max(other.plan.loader_threads for other in everyone)
    room = min(other.room for other in everyone)
    arranged = arrangements(dataclasses.replace(plan, loader_threads=loaders), common, draft, room)[0]
    plan = with_resident_data(dataclasses.replace(arranged, loader_threads=plan.loader_threads), pins, draft)
    return Agreed(draft, pins, plan, first.step, plan.ranks_on(everyone.index(first))[0] if first.step else 0)


def _introduce(
    member: Membership, draft: Draft, pins: Pins, claim: Claim, data: str, slice_size: int | None, step: int
) -> Introduction:
    recipe = json.loads(json.dumps(dataclasses.asdict(draft.recipe)))
    for name in (*LOCATIONS, *KEPT, "init", "slice_size"):
        del recipe[name]
    recipe |= {
        name: code.rpartition("/")[2] for name, code in draft.recipe.own_code.items() if name in recipe
    }
    devices = draft.devices
    plan = choose_plan(pins, draft.machine, devices, draft.model, pins.replicas or devices.count)
    return Introduction(
        recipe,
        data,
        (draft.data.train_images, draft.data.val_images),
        slice_size,
        step,
        {name: getattr(pins, name) for name in _COMMON_PINS},
        plan,
        devices.count if devices.gpus else max(1, devices.count // member.siblings),
        devices.memory,
        room_of(plan, pins, draft),
        claim.token,
    )


def _check_alike(member: Membership, everyone: list[Introduction], first: Introduction) -> None:
    """One that differs is turned away. The others go on without it, if there are enough of them."""
    odd = {number: text for number, other in enumerate(everyone) if (text := _difference(other, first))}
    if not odd:
        return
    number = member.rank if member.rank in odd else min(odd)
    message = f"Machine {number} differs from machine {everyone.index(first)}: {odd[number]}."
    if member.rank in odd or not 0 < member.fewest <= member.size - len(odd):
        raise InputError(f"{message} All need the same command and the same data.")
    raise ReplicaError(message, None, "lost")


def _difference(other: Introduction, first: Introduction) -> str:
    if other.data != first.data:
        if other.images == first.images:
            return "it has as many images, but their names, classes, sizes or order differ"
        return "it has {:,} training and {:,} validation images, not {:,} and {:,}".format(
            *other.images, *first.images
        )
    if other.plan.on_gpus != first.plan.on_gpus:
        return "one trains on GPUs and the other on its CPU"
    ours, theirs = (
        each.recipe | {"slice_size": each.slice_size or other.slice_size or first.slice_size}
        for each in (other, first)
    )
    return "; ".join(
        f"its {name} is {ours.get(name)!r}, not {value!r}"
        for name, value in theirs.items()
        if ours.get(name) != value
    )


def _slice_size(member: Membership, draft: Draft, everyone: list[Introduction], first: Introduction) -> int:
    count, memory = sum(other.devices for other in everyone), min(other.memory for other in everyone)
    # Each machine knows only its own cards, and all must come to the same size.
    devices = dataclasses.replace(draft.devices, gpus=(), count=count, memory=memory)
    fixed = next(filter(None, (other.slice_size for other in (first, *everyone))), None)
    return fixed or default_slice_size(
        draft.recipe.batch_size, draft.model, devices, elastic=member.fewest < member.most
    )


def _replicas(wanted: list[int], slices: int) -> list[int]:
    """No more than there are slices, except that each machine keeps one, to keep its copy of the run."""
    counts = list(wanted)
    while sum(counts) > slices and max(counts) > 1:
        counts[counts.index(max(counts))] -= 1
    return counts
