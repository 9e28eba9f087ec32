"""The cores, memory and GPUs that this process may use."""

import os
import platform
import re
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from . import cgroups
from .gpu_status import GpuStatus

APPLE_SILICON = "Apple silicon"


@dataclass(frozen=True)
class Gpu:
    """A GPU that torch can use."""

    index: int  # as CUDA numbers the visible devices
    name: str
    memory: int
    capability: tuple[int, int]
    status: GpuStatus | None = None  # the driver's report, if NVML works
    kind: str = "cuda"  # or "mps", which is Apple's
    local_cpus: tuple[int, ...] = ()  # the logical CPUs of its NUMA node, if known
    uuid: str = ""

    @property
    def device(self) -> str:
        return f"{self.kind}:{self.index}"


@dataclass(frozen=True)
class Machine:
    """The hardware of one machine, as far as this process may use it."""

    cores: tuple[tuple[int, ...], ...]  # the physical cores in our affinity mask, each as its logical CPUs
    quota: float | None  # the cgroup's limit on CPU time, in cores
    memory: int
    gpus: tuple[Gpu, ...] = ()
    processor: str = ""
    bf16: bool = False  # the processor has instructions for it; emulated, it is far slower than fp32
    amx: bool = False  # Intel's matrix unit, which multiplies bf16 many times as fast as its vector units
    compiler: bool = False  # there is one that can build our kernels
    avx2: bool = False  # which the int8 kernel needs

    @property
    def usable_cores(self) -> int:
        """How many threads can run at once. More than the quota gain nothing, and are all throttled."""
        return max(1, min(len(self.cores), int(self.quota or len(self.cores))))


def this_machine(root: Path = Path("/")) -> Machine:
    """Describes this machine without its GPUs, which only torch can enumerate."""
    import psutil  # not at the top: `abreast run` imports this module in a script's own Python

    installed = psutil.virtual_memory().total
    try:
        cpuinfo = (root / "proc/cpuinfo").read_text()
    except OSError:
        cpuinfo = ""
    name = re.search(r"model name\s*: (.*)", cpuinfo)
    return Machine(
        cores=_physical_cores(root),
        quota=cgroups.cpu_quota(root),
        memory=min(installed, cgroups.memory_limit(root) or installed),
        processor=name[1] if name else _architecture(),
        bf16=bool(re.search(r"\b(avx512_|amx_)?bf16\b", cpuinfo)),
        amx="amx_bf16" in cpuinfo,
        compiler=bool(compiler_command()),
        avx2="avx2" in cpuinfo,
    )


def is_amd_processor() -> bool:
    try:
        with open("/proc/cpuinfo", encoding="ascii", errors="replace") as cpuinfo:
            return "AuthenticAMD" in cpuinfo.read(1000)
    except OSError:
        return False


def _architecture() -> str:
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        return APPLE_SILICON
    return platform.machine()


def _physical_cores(root: Path) -> tuple[tuple[int, ...], ...]:
    """The logical CPUs of each physical core, ordered by socket so that neighbours share local memory."""
    if not hasattr(os, "sched_getaffinity"):
        import psutil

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


def cpus_near_pci_device(domain: int, bus: int, device: int, root: Path = Path("/")) -> tuple[int, ...]:
    """The logical CPUs of the NUMA node to which a PCI device is attached, or nothing if that is unknown."""
    try:
        text = (root / f"sys/bus/pci/devices/{domain:04x}:{bus:02x}:{device:02x}.0/local_cpulist").read_text()
    except OSError:
        return ()
    ranges = re.findall(r"(\d+)(?:-(\d+))?", text)  # such as 0-15,32-47
    return tuple(cpu for first, last in ranges for cpu in range(int(first), int(last or first) + 1))


def compiler_command() -> tuple[str, ...]:
    """The command of the C++ compiler that can build our kernels, or nothing.

    There is none outside Linux, because the kernels share torch's OpenMP runtime there, which is GCC's.
    """
    try:
        command = shlex.split(os.environ.get("CXX") or "g++")
    except ValueError:
        return ()
    return tuple(command) if sys.platform == "linux" and command and shutil.which(command[0]) else ()
