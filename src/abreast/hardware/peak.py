"""Measures the FLOP/s that a device reaches on a large matmul or convolution, in about 20 ms for each dtype.

A profiled script's Python imports this, so it needs only Python 3.10 and torch. It draws no random numbers.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F

SIZES = (128, 256, 512, 1024, 2048, 4096)
LONG_CALL_SECONDS = 1e-3  # a call that takes this long is large enough to keep the device busy
REPEATS = 3
QUEUED_CALLS = 8  # on a GPU, so that the wait for it is a small part of the time

Kernel = tuple[Callable[[], object], int]  # a call, and its FLOPs


def measure_peaks(device: torch.device, dtypes: Iterable[str]) -> dict[str, float]:
    """Returns the FLOP/s by dtype, with the current threads and TF32 settings.

    A dtype is left out if the device has no kernel for it, or no memory for the operands.
    """
    peaks = {}
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        for dtype in dict.fromkeys(dtypes):
            ones = functools.partial(torch.ones, dtype=getattr(torch, dtype), device=device)
            with contextlib.suppress(RuntimeError):
                # Each has its own library, and which of them is faster depends on the processor.
                peaks[dtype] = max(
                    best_rate(functools.partial(kernel, ones), device) for kernel in (_matmul, _convolution)
                )
    return peaks


def _matmul(ones: Callable[..., torch.Tensor], size: int) -> Kernel:
    matrix = ones(size, size)
    return lambda: matrix @ matrix, 2 * size**3


def _convolution(ones: Callable[..., torch.Tensor], size: int) -> Kernel:
    channels, images, side = size // 4, max(2, size // 256), 16
    x = ones(images, side, side, channels).permute(0, 3, 1, 2)
    weight = ones(channels, 3, 3, channels).permute(0, 3, 1, 2)
    return lambda: F.conv2d(x, weight, padding=1), 2 * images * side**2 * weight.numel()


def best_rate(kernel_of_size: Callable[[int], Kernel], device: torch.device) -> float:
    """Returns the highest FLOP/s over growing sizes."""
    best = 0.0
    for size in SIZES:
        call, flops = kernel_of_size(size)
        seconds = min(_seconds(call, device) for _ in range(REPEATS))
        best = max(best, flops / seconds)
        if seconds >= LONG_CALL_SECONDS:
            break
    return best


def _seconds(call: Callable[[], object], device: torch.device) -> float:
    is_gpu = device.type == "cuda"
    calls = QUEUED_CALLS if is_gpu else 1
    start = time.perf_counter()
    for _ in range(calls):
        call()
    if is_gpu:
        torch.cuda.synchronize(device)
    return (time.perf_counter() - start) / calls
