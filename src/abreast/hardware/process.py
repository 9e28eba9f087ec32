"""This process's CPU affinity and memory, and the other processes that compete with it for the CPU.

Each function does nothing on a system that lacks the feature.
"""

import contextlib
import ctypes
import gc
import os
import platform
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from .gpu_status import ProcessUsage

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from glibc's malloc.h


def set_affinity(cpus: Sequence[int]) -> None:
    if cpus:
        for thread in os.listdir("/proc/self/task"):  # affinity belongs to a thread, not to its process
            with contextlib.suppress(OSError):  # it has ended, or a scheduler has confined it to other CPUs
                os.sched_setaffinity(int(thread), cpus)


@contextlib.contextmanager
def long_lived_objects() -> Iterator[None]:
    """For importing libraries. Their million objects never become garbage, so the collector skips them."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def keep_freed_memory(max_bytes: int) -> None:
    """Makes glibc reuse freed pages, and return them only past `max_bytes`, or never if that is -1.

    By default it maps each large block afresh and unmaps it when it is freed. A training step frees
    all its activations, so every step would pay again to have their pages faulted in and zeroed.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, min(max_bytes, 2**31 - 1))


def trim_freed_memory() -> None:
    """Returns the pages that are free now to the system."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def return_freed_memory(min_bytes: int = 2**17) -> None:
    """Makes glibc return freed blocks of `min_bytes` at once, which saves memory and costs page faults."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)
        settings = {_M_MMAP_MAX: 2**16, _M_MMAP_THRESHOLD: min_bytes, _M_TRIM_THRESHOLD: 8 * min_bytes}
        for setting, value in settings.items():
            libc.mallopt(setting, value)


def peak_memory() -> int:
    """The peak resident bytes, less mapped files such as libraries, whose pages the system can reclaim."""
    try:
        status = dict(re.findall(r"(\w+):\s+(\d+) kB", Path("/proc/self/status").read_text()))
        return 1024 * (int(status["VmHWM"]) - int(status["RssFile"]))
    except (OSError, KeyError):
        return 0


def reset_peak_memory() -> int:
    """Resets the peak to the memory that is in use now, and returns that."""
    trim_freed_memory()
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
    return peak_memory()


SAMPLE_SECONDS = 0.3
MIN_CORES = 0.2


def cpu_processes() -> tuple[ProcessUsage, ...]:
    """Samples the other processes, and returns those that use a notable share of a core, busiest first."""

    import psutil  # not at the top: `abreast run` imports this module in a script's own Python

    def seconds_used() -> dict[psutil.Process, float]:
        found = psutil.process_iter(["cpu_times"])
        return {
            p: sum(p.info["cpu_times"][:2]) for p in found if p.info["cpu_times"] and p.pid != os.getpid()
        }

    before, began = seconds_used(), time.monotonic()
    time.sleep(SAMPLE_SECONDS)
    after, elapsed = seconds_used(), time.monotonic() - began
    busy = []
    for process in after.keys() & before.keys():
        if (cores := (after[process] - before[process]) / elapsed) >= MIN_CORES:
            with contextlib.suppress(psutil.Error):
                memory = process.memory_info().rss
                busy.append(ProcessUsage(process.pid, process.name(), memory=memory, utilization=cores))
    return tuple(sorted(busy, key=lambda usage: -(usage.utilization or 0)))


def cpu_wait_seconds() -> float:
    """How long this thread has been ready to run while others had its core. It is 0 outside Linux."""
    try:
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    except (OSError, IndexError, ValueError):
        return 0.0
