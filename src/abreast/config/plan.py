"""The plan: where and how a recipe is computed. But for the precision and int8, it changes only rounding."""

import dataclasses
import heapq
import re
from collections.abc import Sequence
from typing import Any

from abreast.config import settings as s
from abreast.config.settings import setting

Shares = tuple[int, ...]  # how many of a step's slices each replica computes, by rank

BATCHES_PER_WORKER = 2  # so that a loader worker has its next job when it finishes one

_GPU_LIST = r"cuda:[0-9]{1,4}(,(cuda:)?[0-9]{1,4})*"


def _read_devices(value: Any) -> str:
    if not re.fullmatch(f"auto|cpu|mps|cuda|{_GPU_LIST}", str(value)):
        raise ValueError("auto, cpu, mps, cuda, or a list such as cuda:0,1")
    return str(value)


def _read_gpus(value: Any) -> str:
    if not re.fullmatch(_GPU_LIST, str(value)):
        raise ValueError("a list such as cuda:1 or cuda:2,3")
    return str(value)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlanOverrides:
    """The parts of a plan that the user has fixed. The planner picks whatever is None."""

    # fmt: off
    devices: str = setting("devices", _read_devices, "auto|cpu|mps|cuda|cuda:0,1", default="auto",
        help="devices to compute on (default: auto, which is all GPUs, or else the CPU)")
    replicas: int | None = setting("replicas", s.integer(1, 256), "N", default=None,
        help="processes, each with a copy of the model (default: up to one per GPU or core)")
    threads: int | None = setting("threads", s.integer(1, 1024), "N", default=None,
        help="compute threads per replica (default: its share of the cores; 1 on a GPU)")
    loader_threads: int | None = setting("loader_threads", s.integer(0, 256), "N", default=None,
        help="data loading threads per replica; 0 loads between steps (default: as needed)")
    loader_workers: int | None = setting("loader_workers", s.integer(0, 256), "N", default=None,
        help="processes per replica that run your Dataset and --transform, as a DataLoader's num_workers "
             "(default: as many as make it faster)")
    precision: str | None = setting("precision", s.OneOf("bf16", "fp16", "tf32", "fp32", "fp64"),
        default=None,
        help="number format of a training step (default: the fastest that passes a check)")
    layout: str | None = setting("layout", s.OneOf("channels-last", "contiguous"), default=None,
        help="memory format of images and weights (default: the faster)")
    kernels: bool | None = setting("kernels", s.boolean, default=None,
        help="use abreast's CPU kernels for depthwise convolutions, batch norm, pooling, attention "
             "and, on AMD, matmuls (default: if faster)")
    winograd: bool | None = setting("winograd", s.boolean, default=None,
        help="use Winograd's algorithm for 3x3 and 5x5 convolutions on a CPU (default: if faster)")
    int8: bool | None = setting("int8", s.boolean, default=None,
        help="run frozen layers in int8 on a CPU (default: if faster and close enough, unless --precision is "
             "given)")
    compile: bool | None = setting("compile", s.boolean, default=None,
        help="compile the model with torch.compile (default: if the run is long enough to gain)")
    graphs: bool | None = setting("graphs", s.boolean, default=None,
        help="capture the training step as CUDA graphs (default: if faster; on without trials)")
    exchange: str | None = setting("exchange", s.OneOf("shared-memory", "all-reduce", "host"), default=None,
        help="how replicas sum their gradients; host also keeps the weights and the optimizer in host memory "
             "(default: shared-memory on a CPU, all-reduce on GPUs, or host if faster)")
    bf16_gradients: bool | None = setting("bf16_gradients", s.boolean, default=None,
        help="all-reduce gradients in bf16: half the bytes, but more rounding (default: off)")
    memory_limit: int | None = setting("memory_limit", s.byte_size, "SIZE", default=None,
        help="memory that a replica may use beyond an idle one's, such as 8GB (default: all of its device's)")
    recompute: bool | None = setting("recompute", s.boolean, default=None,
        help="activation checkpointing: saves memory, costs time (default: as far as memory requires)")
    shard: bool | None = setting("shard", s.boolean, default=None,
        help="shard the weights and the optimizer across replicas, with FSDP (default: if memory requires)")
    log_placement: bool | None = setting("log_placement", s.boolean, default=None,
        help="show each block's device, time and memory (default: off)")
    rebalance: bool | None = setting("rebalance", s.boolean, default=None,
        help="give slower replicas fewer slices (default: on)")
    cache_size: int | None = setting("cache_size", s.byte_size, "SIZE", default=None,
        help="disk space for decoded images and a frozen backbone's features; 0 turns the cache off "
             "(default: up to 32GB)")
    resident: bool | None = setting("resident", s.boolean, default=None,
        help="keep the training images on the device, and augment them there "
             "(default: on a GPU, if they fit and loading would hold it up)")
    gpu_decode: bool | None = setting("gpu_decode", s.boolean, default=None,
        help="decode training JPEGs on the GPU, with nvJPEG (default: if the cores cannot keep up)")
    tune: bool | None = setting("tune", s.boolean, default=None,
        help="--tune repeats the timing trials; --no-tune skips them and plans by rules of thumb "
             "(default: run only the trials that are not cached)")
    stall_limit: float | None = setting("stall_limit", s.positive, "SECONDS", default=None,
        help="time without progress after which replicas are restarted "
             "(default: at least 60; 600 in slow phases such as start-up)")
    exact: bool | None = setting("exact", s.boolean, default=None,
        help="give bit-identical results on any number of replicas, at a cost in speed (default: off)")
    renderers: int | None = setting("renderers", s.integer(1, 256), "N", default=None,
        help="processes that render a live source's frames (default: enough to keep up)")
    render_devices: str | None = setting("render_devices", _read_gpus, "cuda:N,M", default=None,
        help="GPUs reserved for the renderers, and not used for training (default: none)")
    renderer_memory: int | None = setting("renderer_memory", s.byte_size, "SIZE", default=None,
        help="memory use at which a renderer is restarted (default: once it has doubled)")
    scoring: str | None = setting("scoring", s.OneOf("inline", "beside"), default=None,
        help="validate in a pause, or in the background "
             "(default: in the background if it is slow and a device is idle)")
    port: int = setting("port", s.integer(0, 65535), "N", default=0,
        help="loopback port for the replicas' rendezvous (default: any free port)")
    # fmt: on

    def with_defaults(self, defaults: dict[str, Any]) -> "PlanOverrides":
        """Returns these overrides, with values from `defaults` for those that are unset."""
        unset = {name: value for name, value in defaults.items() if getattr(self, name) in (None, "auto")}
        return dataclasses.replace(self, **unset)


PLAN_SETTINGS = s.settings_of(PlanOverrides)


@dataclasses.dataclass(frozen=True)
class RankAssignment:
    """The device, processors and machine of one replica."""

    device: str  # "cpu", "cuda:N" or "mps:0"
    cpus: tuple[int, ...] = ()  # its CPU affinity; empty leaves that to the system
    machine: int = 0
    gpu_uuid: str = ""  # which counts, since CUDA numbers the GPUs anew in each process


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """How a recipe is computed: on which replicas, with which speed options, and in how much memory."""

    assignments: tuple[RankAssignment, ...]  # by rank; each machine's ranks are consecutive
    threads: int
    loader_threads: int
    precision: str
    layout: str
    exchange: str  # a value of --exchange; or "in-order" under --exact, "sharded", or "none" for one replica
    # The most that a replica may hold of freed memory, and of cached features or resident images.
    spare_bytes: int
    exact: bool = False
    kernels: bool = False
    winograd: bool = False
    int8: bool = False  # for frozen layers
    compile: bool = False
    # Under `compile`, the blocks that are compiled separately, as module names. Empty means the whole model.
    compiled_blocks: tuple[tuple[str, ...], ...] = ()
    graphs: bool = False
    cudnn_benchmark: bool = False  # torch.backends.cudnn.benchmark
    bf16_gradients: bool = False
    rebalance: bool = False
    image_seconds: tuple[float, ...] = ()  # per image, by rank, if known; they set the first shares
    cache: bool = True  # of decoded images
    feature_store_bytes: int = 0  # of disk, for a frozen backbone's features between runs
    resident: bool = False
    gpu_decode: bool = False
    loader_workers: int = 0  # processes for each replica
    validation_device: str = ""  # the device that validates in the background, if any
    checkpointed_blocks: tuple[tuple[str, ...], ...] = ()  # under activation checkpointing, as module names
    shard_units: tuple[str, ...] = ()  # under sharding, the modules whose weights are gathered separately
    low_memory: bool = False  # memory is tight: freed memory is returned at once, and saving makes no copy
    memory_limit: int = 0
    memory_estimate: int = 0  # the estimated peak of each replica
    renderers: int = 0  # on each machine
    renderer_cannot_be_copied: bool = False  # a second renderer would only repeat the first one's frames

    @property
    def replicas(self) -> int:
        return len(self.assignments)

    @property
    def machines(self) -> int:
        return self.assignments[-1].machine + 1

    @property
    def device_kind(self) -> str:
        return self.assignments[0].device.partition(":")[0]

    @property
    def on_gpus(self) -> bool:
        return self.device_kind != "cpu"

    @property
    def prefetch_threads(self) -> int:
        """The threads that load batches, or that each wait for one from a loader worker."""
        return max(self.loader_threads, BATCHES_PER_WORKER * self.loader_workers)

    @property
    def sharded(self) -> bool:
        return self.exchange == "sharded"

    def ranks_on(self, machine: int) -> list[int]:
        return [rank for rank, assignment in enumerate(self.assignments) if assignment.machine == machine]

    def round_robin(self, rank: int, items: int) -> range:
        """Returns the indices that a replica gets when `items` pieces of work are assigned round-robin."""
        return range(rank, items, self.replicas)


@dataclasses.dataclass(frozen=True)
class Decision:
    """Whether the planner took one speed option, and why."""

    option: str
    taken: bool
    gain: float | None = None  # the measured speed-up over the best plan without it
    reason: str = ""  # why it was not taken


def balanced_shares(slices: int, slice_seconds: Sequence[float]) -> Shares:
    """Returns the shares that end a step soonest, given the time that each replica takes for one slice."""
    shares = [0] * len(slice_seconds)
    next_finish = [(seconds, rank) for rank, seconds in enumerate(slice_seconds)]
    heapq.heapify(next_finish)
    for _ in range(slices):
        _, rank = next_finish[0]
        shares[rank] += 1
        heapq.heapreplace(next_finish, ((shares[rank] + 1) * slice_seconds[rank], rank))
    return tuple(shares)


def equal_shares(slices: int, replicas: int) -> Shares:
    return balanced_shares(slices, [1.0] * replicas)


def slowest_replica_seconds(shares: Shares, slice_seconds: Sequence[float]) -> float:
    """Returns the time that the last replica to finish takes for its slices."""
    return max(share * seconds for share, seconds in zip(shares, slice_seconds, strict=True))


def slice_indices(shares: Shares, rank: int, costs: Sequence[float] | None = None) -> list[int]:
    """Returns the indices of a replica's slices. They are assigned round-robin, until each has its share.

    With `costs`, they are those of `balanced_slices`.
    """
    if costs is not None:
        return balanced_slices(shares, costs)[rank]
    owners = [owner for turn in range(max(shares)) for owner, share in enumerate(shares) if turn < share]
    return [index for index, owner in enumerate(owners) if owner == rank]


def balanced_slices(shares: Shares, costs: Sequence[float]) -> list[list[int]]:
    """Returns each replica's slices. The costliest that remains goes to the lowest load for its share."""
    assigned: list[list[int]] = [[] for _ in shares]
    loads = [0.0] * len(shares)
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        unfilled = (r for r, share in enumerate(shares) if len(assigned[r]) < share)
        owner = min(unfilled, key=lambda r: (loads[r] + costs[index]) / shares[r])
        assigned[owner].append(index)
        loads[owner] += costs[index]
    return list(map(sorted, assigned))
