"""This machine's rate of matrix multiplication, with all devices at work."""

import time
from concurrent.futures import ThreadPoolExecutor

import torch
from lineup import CORES, GPUS
from stock import DTYPES


def matmul_rate(precision):
    """Operations a second. Each core has a product of its own, which is faster than sharing one."""
    side = 8192 if GPUS else 1024
    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"

    def rate(number):
        torch.set_num_threads(1)
        device = f"cuda:{number}" if GPUS else "cpu"
        square, seconds = torch.randn(side, side, device=device).to(DTYPES.get(precision, torch.float32)), []
        for _ in range(30):
            began = time.perf_counter()
            (square @ square)[0, 0].item()
            seconds.append(time.perf_counter() - began)
        torch.cuda.empty_cache()
        return 2 * side**3 / min(seconds)

    with ThreadPoolExecutor(GPUS or CORES) as pool:
        return sum(pool.map(rate, range(GPUS or CORES)))
