"""Settings of this process that make it compute faster. Each does nothing where the system lacks it."""

import contextlib
import ctypes
import os
import platform
from collections.abc import Sequence

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def pin_to(cpus: Sequence[int]) -> None:
    if cpus:
        for thread in psutil.Process().threads():  # affinity belongs to a thread, not to its process
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, cpus)


def keep_freed_memory(most_bytes: int) -> None:
    """Have glibc reuse freed pages, and return them to the system only past `most_bytes`.

    By default it maps each large block afresh and unmaps it when it is freed. A training step frees
    all its activations, so every step would pay again to have their pages faulted in and zeroed.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, min(most_bytes, 2**31 - 1))
