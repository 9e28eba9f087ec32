"""The plan: where and how a recipe is computed. Of its parts only precision changes more than rounding."""

import dataclasses
import re
from typing import Any

from abreast import settings as s
from abreast.settings import setting


def _devices(value: Any) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,4}(,(cuda:)?[0-9]{1,4})*)?", str(value)):
        raise ValueError("auto, cpu, cuda, or a list such as cuda:0,1")
    return str(value)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pins:
    """The parts of a plan that the user has fixed. The planner picks whatever is None."""

    devices: str = setting(_devices, "auto|cpu|cuda|cuda:0,1", "where to compute", "auto")
    replicas: int | None = setting(s.whole(1, 256), "N", "processes; else one a GPU, or group of cores", None)
    threads: int | None = setting(s.whole(1, 1024), "N", "compute threads of each replica", None)
    loader_threads: int | None = setting(
        s.whole(0, 256), "N", "threads that read ahead for each replica", None
    )
    precision: str | None = setting(
        s.one_of("bf16", "fp16", "fp32", "fp64"), "bf16|fp16|fp32|fp64", "arithmetic of a training step", None
    )
    layout: str | None = setting(
        s.one_of("channels-last", "contiguous"), "channels-last|contiguous", "memory order", None
    )
    winograd: bool | None = setting(s.switch, "", "3x3 convolutions in fewer multiplications, on a CPU", None)
    exchange: str | None = setting(
        s.one_of("shared-memory", "all-reduce"), "shared-memory|all-reduce", "how gradients are summed", None
    )
    cache_size: int | None = setting(s.byte_size, "SIZE", "most disk for decoded images; 0 keeps none", None)
    resident: bool | None = setting(
        s.switch, "", "hold the training images on the device, and augment there", None
    )
    stall_limit: float = setting(s.positive, "SECONDS", "how long the replicas may make no progress", 600.0)
    exact: bool = setting(s.switch, "", "the same bytes on any number of replicas, at a cost in speed", False)
    port: int = setting(s.whole(0, 65535), "N", "loopback port where replicas meet; else a free one", 0)


PLAN_SETTINGS = s.settings_of(Pins)


@dataclasses.dataclass(frozen=True)
class Seat:
    """Where one replica works."""

    device: str  # "cpu" or "cuda:N"
    cpus: tuple[int, ...] = ()  # the processors that it is pinned to; none leaves it to the system


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    seats: tuple[Seat, ...]
    threads: int
    loader_threads: int
    precision: str
    layout: str
    winograd: bool
    exchange: str  # also "in-order", under --exact, and "none" for a replica that is alone
    exact: bool
    spare_bytes: (
        int  # a replica's bound on freed memory that it keeps, and on features or images that it holds
    )
    resident: bool = False

    @property
    def replicas(self) -> int:
        return len(self.seats)

    def share(self, rank: int, pieces: int) -> range:
        """Which of `pieces` pieces of work fall to a replica. They are dealt round, like cards."""
        return range(rank, pieces, self.replicas)

    def turns(self, pieces: int) -> int:
        """The size of the largest share."""
        return len(self.share(0, pieces))
