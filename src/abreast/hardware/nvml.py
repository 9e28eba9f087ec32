"""This machine's cards, from NVIDIA's management library. Asking it makes no CUDA context."""

import contextlib
import os
import time
from collections.abc import Callable
from typing import Any

import psutil
import pynvml as nvml

from abreast.hardware.cards import Card, User

_PATHS = {0: "PIX", 10: "PIX", 20: "PXB", 30: "PHB", 40: "NODE", 50: "SYS"}  # by nvmlGpuTopologyLevel_t
# Not the power cap, at which a healthy card runs under any full load.
_SLOWDOWNS = (
    nvml.nvmlClocksEventReasonHwSlowdown
    | nvml.nvmlClocksEventReasonSwThermalSlowdown
    | nvml.nvmlClocksEventReasonHwThermalSlowdown
    | nvml.nvmlClocksEventReasonHwPowerBrakeSlowdown
)
_RECENT_SECONDS = 2


def live_cards() -> tuple[Card, ...]:
    """None without a driver. A card that does not answer, having fallen off the bus, is left out."""
    try:
        nvml.nvmlInit()
    except nvml.NVMLError:
        return ()
    try:
        count = _ask(nvml.nvmlDeviceGetCount) or 0
        found = {index: _ask(nvml.nvmlDeviceGetHandleByIndex, index) for index in range(count)}
        handles = {index: handle for index, handle in found.items() if handle is not None}
        return tuple(_card(index, handles) for index in handles)
    finally:
        _ask(nvml.nvmlShutdown)


def _ask(function: Callable[..., Any], *arguments: Any) -> Any:
    """Any one question may be unsupported by a card, a driver or a container."""
    try:
        return function(*arguments)
    except nvml.NVMLError:
        return None


def _card(index: int, handles: dict[int, Any]) -> Card:
    handle = handles[index]
    others = {number: other for number, other in handles.items() if number != index}
    # The first version counts the driver's own reserve as used.
    memory = _ask(nvml.nvmlDeviceGetMemoryInfo, handle, nvml.nvmlMemory_v2) or _ask(
        nvml.nvmlDeviceGetMemoryInfo, handle
    )
    rates = _ask(nvml.nvmlDeviceGetUtilizationRates, handle)
    reasons = _ask(nvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle)
    paths = {number: _path(handle, other) for number, other in others.items()}
    peers = {
        number: _peers(handle, other, nvml.NVML_P2P_CAPS_INDEX_WRITE) for number, other in others.items()
    }
    return Card(
        index,
        name=_ask(nvml.nvmlDeviceGetName, handle),
        uuid=_ask(nvml.nvmlDeviceGetUUID, handle),
        memory=memory.total if memory else None,
        memory_used=memory.used if memory else None,
        busy=rates.gpu / 100 if rates else None,
        lanes=_ask(nvml.nvmlDeviceGetCurrPcieLinkWidth, handle),
        most_lanes=_ask(nvml.nvmlDeviceGetMaxPcieLinkWidth, handle),
        generation=_ask(nvml.nvmlDeviceGetMaxPcieLinkGeneration, handle),
        throttled=None if reasons is None else bool(reasons & _SLOWDOWNS),
        users=_users(handle),
        paths={number: path for number, path in paths.items() if path} or None,
        peers={number: works for number, works in peers.items() if works is not None} or None,
    )


def _peers(handle: Any, other: Any, capability: int) -> bool | None:
    status = _ask(nvml.nvmlDeviceGetP2PStatus, handle, other, capability)
    return None if status in (None, nvml.NVML_P2P_STATUS_UNKNOWN) else status == nvml.NVML_P2P_STATUS_OK


def _path(handle: Any, other: Any) -> str | None:
    if _peers(handle, other, nvml.NVML_P2P_CAPS_INDEX_NVLINK):
        return "NV"
    return _PATHS.get(_ask(nvml.nvmlDeviceGetTopologyCommonAncestor, handle, other))


def _users(handle: Any) -> tuple[User, ...] | None:
    computing = _ask(nvml.nvmlDeviceGetComputeRunningProcesses, handle)
    if computing is None:
        return None
    since = int((time.time() - _RECENT_SECONDS) * 1e6)
    samples = _ask(nvml.nvmlDeviceGetProcessUtilization, handle, since)
    users = {}
    for graphics, processes in (
        (True, _ask(nvml.nvmlDeviceGetGraphicsRunningProcesses, handle)),
        (False, computing),
    ):
        for process in processes or ():
            own = [sample.smUtil / 100 for sample in samples or () if sample.pid == process.pid]
            busy = max(own, default=0.0) if samples else None
            users[process.pid] = User(process.pid, _name(process.pid), process.usedGpuMemory, busy, graphics)
    return tuple(users.values())


def _name(pid: int) -> str:
    """The program and its script, but no other argument: those may hold passwords."""
    with contextlib.suppress(psutil.Error):  # it may be in another container
        process = psutil.Process(pid)
        scripts = [os.path.basename(word) for word in process.cmdline()[1:] if word.endswith(".py")]
        return " ".join([process.name(), *scripts[:1]])
    return ""
