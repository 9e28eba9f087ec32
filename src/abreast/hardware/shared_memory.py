"""Arrays that the processes of one machine share, and that end with them."""

import contextlib
import functools
import math
import mmap
import os
import re
import tempfile
import weakref
from typing import Any

import numpy as np
import psutil
from numpy.typing import DTypeLike, NDArray


class SharedArray:
    """A zeroed array. Sending it to another process sends a way to map it, not its contents.

    On Linux the memory has no name in any file system: it does not count against a container's small
    /dev/shm, and not even SIGKILL can leave it behind. Elsewhere it is a temporary file, which after
    SIGKILL the next command removes. Its maker must keep it until the receivers have it.
    """

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike, path: str | None = None) -> None:
        count = math.prod(shape)
        size = max(1, count * np.dtype(dtype).itemsize)
        self.path = path or self._make_file(size)
        with open(self.path, "r+b") as file:
            memory = mmap.mmap(file.fileno(), size)
        self.array: NDArray[Any] = np.frombuffer(memory, dtype, count).reshape(shape)

    @classmethod
    def of(cls, values: NDArray[Any]) -> "SharedArray":
        shared = cls(values.shape, values.dtype)
        shared.array[...] = values
        return shared

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedArray, (self.array.shape, self.array.dtype, self.path)

    def _make_file(self, size: int) -> str:
        try:
            os.stat("/proc/self/fd")
            descriptor = os.memfd_create("abreast")
            path = f"/proc/{os.getpid()}/fd/{descriptor}"
        except (AttributeError, OSError):  # another system, or a sandbox that forbids it
            _remove_orphans()
            descriptor, path = tempfile.mkstemp(prefix=f"abreast-shared-{os.getpid()}-")
            weakref.finalize(self, _remove, path)
        weakref.finalize(self, os.close, descriptor)
        os.ftruncate(descriptor, size)
        return path


@functools.cache
def _remove_orphans() -> None:
    for name in os.listdir(folder := tempfile.gettempdir()):
        if (maker := re.match(r"abreast-shared-([0-9]{1,9})-", name)) and not psutil.pid_exists(
            int(maker[1])
        ):
            _remove(os.path.join(folder, name))


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
