"""The cores, memory and GPUs that this process may use."""

import os
import platform
import re
from dataclasses import dataclass
from pathlib import Path

import psutil

from abreast.hardware import cgroups


@dataclass(frozen=True)
class Gpu:
    index: int  # as CUDA numbers the visible devices
    name: str
    memory: int
    capability: tuple[int, int]


@dataclass(frozen=True)
class Machine:
    cores: tuple[tuple[int, ...], ...]  # the physical cores within our affinity, each with its processors
    quota: float | None
    memory: int
    gpus: tuple[Gpu, ...] = ()
    processor: str = ""
    fast_bf16: bool = False  # on the CPU
    fast_winograd: bool = False

    @property
    def usable_cores(self) -> int:
        """Threads beyond the quota get no more done, and are all stopped together when it runs out."""
        return max(1, min(len(self.cores), int(self.quota or len(self.cores))))


def this_machine(root: Path = Path("/")) -> Machine:
    """All but what only torch can tell: a replica adds the GPUs and what is fast here."""
    installed = psutil.virtual_memory().total
    memory = min(installed, cgroups.memory_limit(root) or installed)
    return Machine(_physical_cores(root), cgroups.cpu_quota(root), memory, processor=_processor_name())


def has_bf16_instructions() -> bool:
    """Without them bf16 is emulated, and several times slower than fp32."""
    try:
        flags = set(Path("/proc/cpuinfo").read_text().split())
    except OSError:
        return False
    return bool(flags & {"avx512_bf16", "amx_bf16", "bf16"})


def _processor_name() -> str:
    try:
        name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    except OSError:
        name = None
    return name[1] if name else platform.machine()


def _physical_cores(root: Path) -> tuple[tuple[int, ...], ...]:
    """Ordered by socket, so that neighbours in the list share memory."""
    if not hasattr(os, "sched_getaffinity"):
        return ((),) * (psutil.cpu_count(logical=False) or 1)
    cores: dict[tuple[int, str], list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        topology = root / f"sys/devices/system/cpu/cpu{cpu}/topology"
        try:
            socket = int((topology / "physical_package_id").read_text())
            siblings = (topology / "thread_siblings_list").read_text()
        except (OSError, ValueError):
            socket, siblings = 0, str(cpu)
        cores.setdefault((socket, siblings), []).append(cpu)
    return tuple(tuple(cores[core]) for core in sorted(cores, key=lambda core: core[0]))
