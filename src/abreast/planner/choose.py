"""The plan for some work on some machine."""

import dataclasses

from abreast.data.resolution import training_bytes
from abreast.data.survey import DataFacts
from abreast.errors import InputError
from abreast.hardware.machine import Machine
from abreast.models.facts import ModelFacts
from abreast.plan import Pins, Plan, Seat
from abreast.planner.devices import Devices
from abreast.recipe import Recipe

MOST_LOADER_THREADS = 16  # past this they queue for the interpreter lock


def likely_replicas(pins: Pins, machine: Machine) -> int:
    """How many to start before there is a plan. One too many costs less than one started late."""
    return min(pins.replicas or machine.usable_cores, 8)


def choose_plan(pins: Pins, machine: Machine, devices: Devices, model: ModelFacts, pieces: int) -> Plan:
    """`pieces` is how many parts the work has at one time: a replica beyond that would be idle."""
    replicas = min(pins.replicas or _fewest_as_fast(pins, machine, devices, pieces), pieces)
    cores_each = max(1, machine.usable_cores // replicas)
    if pins.exact and pins.threads not in (None, 1):
        raise InputError("--exact computes each slice on one thread. Leave out --threads.")
    if pins.exact and pins.exchange:
        raise InputError("--exact sums the slices in their own order. Leave out --exchange.")
    if devices.gpus and pins.exchange == "shared-memory":
        raise InputError("--exchange shared-memory is for replicas on the CPU. GPUs use all-reduce.")
    if pins.layout == "channels-last" and not model.takes_channels_last:
        raise InputError("The model fails in channels-last memory, often at a `view`. Leave out --layout.")

    if devices.gpus:
        seats = tuple(Seat(f"cuda:{devices.gpus[rank % devices.count].index}") for rank in range(replicas))
        threads, exchange = 1, "all-reduce"
        loader_threads = max(1, min(cores_each - 1, MOST_LOADER_THREADS))
    else:
        seats = _cpu_seats(machine, replicas)
        threads, exchange = 1 if pins.exact else cores_each, "shared-memory"
        # On a single core, a thread could only take turns with the training that it feeds.
        loader_threads = 0 if cores_each == 1 else max(1, cores_each // 4)
    precision = pins.precision or _precision(pins, machine, devices)
    layout = pins.layout or ("channels-last" if model.takes_channels_last else "contiguous")
    can_winograd = not devices.gpus and precision in ("fp32", "fp64") and layout == "channels-last"
    if pins.winograd and not can_winograd:
        raise InputError("--winograd needs --devices cpu, --precision fp32 and --layout channels-last.")
    winograd = can_winograd and model.suits_winograd and machine.fast_winograd and not pins.exact
    return Plan(
        seats=seats,
        threads=pins.threads or threads,
        loader_threads=loader_threads if pins.loader_threads is None else pins.loader_threads,
        precision=precision,
        layout=layout,
        winograd=winograd if pins.winograd is None else pins.winograd,
        exchange="in-order" if pins.exact else "none" if replicas == 1 else pins.exchange or exchange,
        exact=pins.exact,
        spare_bytes=min(devices.memory, machine.memory // replicas) // 4,
    )


def with_resident_data(plan: Plan, pins: Pins, devices: Devices, recipe: Recipe, data: DataFacts) -> Plan:
    """On a GPU, images that fit and are used more than once stay on the card."""
    if pins.resident and pins.exact:
        raise InputError("--exact augments on the host. Leave out --resident.")
    resident = (
        bool(devices.gpus)
        and not (pins.exact or (recipe.views and recipe.freeze == "backbone"))
        and recipe.steps * recipe.batch_size >= 2 * data.train_images
        and training_bytes(recipe, data) <= plan.spare_bytes
    )
    return dataclasses.replace(plan, resident=resident if pins.resident is None else pins.resident)


def _fewest_as_fast(pins: Pins, machine: Machine, devices: Devices, pieces: int) -> int:
    """Four slices take three replicas two turns, and so they do two."""
    most = devices.count
    if pins.threads and not devices.gpus:
        most = max(1, min(most, machine.usable_cores // pins.threads))
    turns = -(-pieces // most)
    return -(-pieces // turns)


def _cpu_seats(machine: Machine, replicas: int) -> tuple[Seat, ...]:
    cores = machine.cores
    # Under a quota the cores are shared with strangers, and the system knows best which are free.
    if machine.usable_cores < len(cores) or replicas > len(cores):
        return (Seat("cpu"),) * replicas
    groups = (
        cores[len(cores) * rank // replicas : len(cores) * (rank + 1) // replicas] for rank in range(replicas)
    )
    return tuple(Seat("cpu", tuple(cpu for core in group for cpu in core)) for group in groups)


def _precision(pins: Pins, machine: Machine, devices: Devices) -> str:
    if pins.exact:
        return "fp32"
    if not devices.gpus:
        return "bf16" if machine.fast_bf16 else "fp32"
    # Tensor cores came with capability 7, and bf16 with 8. Older cards only emulate them.
    oldest = min(gpu.capability for gpu in devices.gpus)
    # The GTX 16 series is capability 7.5 without tensor cores, and is known to give NaN in fp16.
    if oldest < (7, 0) or any("GTX 16" in gpu.name for gpu in devices.gpus):
        return "fp32"
    return "bf16" if oldest >= (8, 0) else "fp16"
