"""Who uses the processor, and how long others make us wait for it."""

import contextlib
import os
import time
from pathlib import Path

import psutil

from abreast.hardware.cards import User

SAMPLE_SECONDS = 0.3


def processor_users() -> tuple[User, ...]:
    """The busiest first. Here `busy` counts cores."""

    def seconds_used() -> dict[psutil.Process, float]:
        found = psutil.process_iter(["cpu_times"])
        return {
            p: sum(p.info["cpu_times"][:2]) for p in found if p.info["cpu_times"] and p.pid != os.getpid()
        }

    before, began = seconds_used(), time.monotonic()
    time.sleep(SAMPLE_SECONDS)
    after, passed = seconds_used(), time.monotonic() - began
    users = []
    for process in after.keys() & before.keys():
        if (cores := (after[process] - before[process]) / passed) >= 0.2:
            with contextlib.suppress(psutil.Error):
                users.append(User(process.pid, process.name(), process.memory_info().rss, cores))
    return tuple(sorted(users, key=lambda user: -(user.busy or 0)))


def seconds_queued() -> float:
    """How long this thread has been ready to run while others had its core. Only Linux tells."""
    try:
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    except (OSError, IndexError, ValueError):
        return 0.0
