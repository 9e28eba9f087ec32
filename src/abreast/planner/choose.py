"""A plan by rules of thumb. Tuning starts from its seats, and where there is no tuning it is the plan."""

import dataclasses

from abreast.data.resolution import training_bytes
from abreast.errors import InputError
from abreast.hardware.machine import Machine
from abreast.models.facts import ModelFacts
from abreast.plan import Pins, Plan, Seat
from abreast.planner.costs import MOST_BUSY_THREADS
from abreast.planner.devices import Devices
from abreast.planner.draft import Draft

# Operations, counted as for training, that take about a second to score. Less does not repay a process.
WORTH_SCORING_BESIDE = {"cpu": 3e11, "cuda": 3e13}
WORTH_A_KERNEL_SEARCH = 3e16  # operations on each GPU: five minutes on the fastest


def likely_replicas(pins: Pins, machine: Machine) -> int:
    """How many to start before there is a plan. One too many costs less than one started late."""
    return min(pins.replicas or machine.usable_cores, 8)


def choose_plan(pins: Pins, machine: Machine, devices: Devices, model: ModelFacts, pieces: int) -> Plan:
    """`pieces` is how many parts the work has at one time: a replica beyond that would be idle."""
    _check(pins, devices, model)
    replicas = min(pins.replicas or _fewest_as_fast(pins, machine, devices, pieces), pieces)
    cores_each = max(1, machine.usable_cores // replicas)
    if devices.gpus:
        seats = tuple(Seat(devices.gpus[rank % devices.count].device) for rank in range(replicas))
        threads = max(1, cores_each // 2) if pins.exchange == "host" else 1
        loader_threads = max(1, min(cores_each - 1, MOST_BUSY_THREADS))
    else:
        seats = _cpu_seats(machine, replicas)
        threads = 1 if pins.exact else cores_each
        # On a single core, a thread could only take turns with the training that it feeds.
        loader_threads = 0 if cores_each == 1 else max(1, cores_each // 4)
    precision = pins.precision or ("fp32" if pins.exact else quick_precision(machine, devices))
    # On MPS, batch norm's backward pass fails in channels-last memory in many of torch's releases.
    takes_channels_last = model.takes_channels_last and devices.kind != "mps"
    layout = pins.layout or ("channels-last" if takes_channels_last else "contiguous")
    obstacle = against_kernels(
        dataclasses.replace(pins, layout=layout, precision=precision), machine, devices
    )
    if obstacle and (pinned := "kernels" if pins.kernels else "winograd" if pins.winograd else ""):
        raise InputError(f"Our own kernels cannot be used: {obstacle}. Leave out --{pinned}.")
    winograd = not obstacle and model.suits_winograd and not (machine.amx and precision == "bf16")
    return Plan(
        seats=seats,
        threads=pins.threads or threads,
        loader_threads=loader_threads if pins.loader_threads is None else pins.loader_threads,
        precision=precision,
        layout=layout,
        exchange=choose_exchange(pins, bool(devices.gpus), replicas),
        spare_bytes=min(devices.memory, machine.memory // replicas) // 4,
        exact=bool(pins.exact),
        kernels=not obstacle if pins.kernels is None else pins.kernels,
        winograd=winograd if pins.winograd is None else pins.winograd,
        compile=bool(pins.compile),
        graphs=bool(pins.graphs),
        bf16_gradients=bool(pins.bf16_gradients),
        rebalance=pins.rebalance is not False and not pins.exact,
        cache=pins.cache_size != 0,
    )


def reseated(plan: Plan, pins: Pins, draft: Draft) -> Plan:
    """The same arithmetic on the replicas that `pins` asks for."""
    ruled = choose_plan(pins, draft.machine, draft.devices, draft.model, len(draft.recipe.slices))
    parts = {part: getattr(ruled, part) for part in ("seats", "threads", "loader_threads", "exchange")}
    return dataclasses.replace(plan, **parts)


def choose_exchange(pins: Pins, on_gpus: bool, replicas: int) -> str:
    if pins.exact or replicas == 1:
        return "in-order" if pins.exact else "none"
    return pins.exchange or ("all-reduce" if on_gpus or pins.bf16_gradients else "shared-memory")


def quick_precision(machine: Machine, devices: Devices) -> str:
    if not devices.gpus:
        return "bf16" if machine.bf16 else "fp32"
    if devices.kind == "mps":  # where no trial can check a lower one
        return "fp32"
    # Tensor cores came with capability 7, and bf16 with 8. Older cards only emulate them.
    oldest = min(gpu.capability for gpu in devices.gpus)
    # The GTX 16 series is capability 7.5 without tensor cores, and is known to give NaN in fp16.
    if oldest < (7, 0) or any("GTX 16" in gpu.name for gpu in devices.gpus):
        return "fp32"
    return "bf16" if oldest >= (8, 0) else "fp16"


def with_resident_data(plan: Plan, pins: Pins, draft: Draft) -> Plan:
    """On a GPU, images that fit and are used more than once stay on the card."""
    recipe = draft.recipe
    if pins.resident and not recipe.can_be_resident:
        raise InputError(
            "--resident is not for boxes, a renderer's frames, slim's preprocessing, --transform or a "
            "Dataset with random transforms. Leave it out."
        )
    resident = (
        plan.device_kind == "cuda"
        and recipe.can_be_resident
        and not (pins.exact or (recipe.views and recipe.freeze == "backbone"))
        and draft.images_to_load >= 2 * draft.data.train_images
        and training_bytes(recipe, draft.data) <= plan.spare_bytes
    )
    return dataclasses.replace(plan, resident=resident if pins.resident is None else pins.resident)


def with_kernel_search(plan: Plan, draft: Draft) -> Plan:
    """cuDNN's takes a quarter of a minute for ResNet-50, and is made again for every new shape."""
    is_long = draft.images_to_load * draft.model.operations >= WORTH_A_KERNEL_SEARCH * plan.replicas
    searches = plan.device_kind == "cuda" and is_long and not plan.exact and draft.recipe.fit != "keep"
    return dataclasses.replace(plan, searches_kernels=searches)


def against_kernels(pins: Pins, machine: Machine, devices: Devices) -> str:
    reasons = {
        "they are for a CPU": devices.gpus,
        "--exact uses only torch's": pins.exact,
        "they need channels-last memory": pins.layout == "contiguous",
        "they are not for fp16": pins.precision == "fp16",
        "they need Linux and g++": not machine.compiler,
    }
    return next(filter(reasons.get, reasons), "")


def has_tf32(devices: Devices) -> bool:
    return devices.kind == "cuda" and all(gpu.capability >= (8, 0) for gpu in devices.gpus)


def against_graphs(draft: Draft) -> str:
    """Why its steps cannot be recorded as CUDA graphs, as far as is known without trying."""
    if not draft.devices.gpus:
        return "they need a GPU"
    if draft.model.detects:
        return "a detector's shapes change with every image"
    return "mixup and cutmix choose anew on the host" * bool(draft.recipe.mixup or draft.recipe.cutmix)


def with_scorer(plan: Plan, pins: Pins, draft: Draft) -> Plan:
    """A device that the training leaves idle scores beside it. Else all replicas pause and share the work."""
    if pins.scoring == "beside" and draft.recipe.patience:
        raise InputError("With --patience the training waits for each score. Leave out --scoring beside.")
    if plan.on_gpus:
        idle = [gpu.device for gpu in draft.devices.gpus if Seat(gpu.device) not in plan.seats]
    else:
        idle = ["cpu"] * (draft.machine.usable_cores - plan.replicas * plan.threads)
    worth = (
        draft.data.val_images * draft.model.operations
        >= WORTH_SCORING_BESIDE["cuda" if plan.on_gpus else "cpu"]
    )
    # Devices that flags have left idle are not ours to use.
    unasked = idle and worth and not (draft.recipe.patience or pins.replicas or pins.scoring)
    beside = draft.data.val_images and (unasked or pins.scoring == "beside")
    return dataclasses.replace(plan, scorer=[*idle, "cpu"][0] if beside else "")


def _check(pins: Pins, devices: Devices, model: ModelFacts) -> None:
    conflicts = {
        "--exact computes each slice on one thread. Leave out --threads.": pins.threads not in (None, 1),
        "--exact sums the slices in their own order. Leave out --exchange.": pins.exchange,
        "--exact sums the slices without rounding them. Leave out --bf16-gradients.": pins.bf16_gradients,
        "--exact deals the slices in turn. Leave out --rebalance.": pins.rebalance,
        "--exact uses torch's own kernels. Leave out --compile.": pins.compile,
        "--exact augments on the host. Leave out --resident.": pins.resident,
    }
    for message, conflicting in conflicts.items():
        if pins.exact and conflicting:
            raise InputError(message)
    if pins.precision == "tf32" and not has_tf32(devices):
        raise InputError("--precision tf32 needs NVIDIA GPUs from Ampere on. Try fp32.")
    if pins.compile and model.detects:
        raise InputError(
            "A detector's shapes change with every image, so it is not compiled. Leave out --compile."
        )
    if pins.bf16_gradients and pins.exchange not in (None, "all-reduce"):
        raise InputError("--bf16-gradients is for --exchange all-reduce.")
    if devices.gpus and pins.exchange == "shared-memory":
        raise InputError("--exchange shared-memory is for replicas on the CPU. GPUs use all-reduce or host.")
    if pins.layout == "channels-last" and not model.takes_channels_last:
        raise InputError("The model fails in channels-last memory, often at a `view`. Leave out --layout.")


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
