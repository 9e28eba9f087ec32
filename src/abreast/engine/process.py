"""One replica's process, from the launcher's side.

It is a fresh interpreter on a pair of pipes. So no CUDA state is inherited, the user's script is not run
again, and it learns of the launcher's death, however sudden, from its closed pipe.
"""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from typing import Any

from abreast.engine.orders import Order

Inbox = queue.SimpleQueue[tuple["ReplicaProcess", Any]]  # with what it has said; None when it has ended

# Libraries size their pools from the host's cores when they are imported. The plan comes later.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
_DEFAULTS = {
    # Huge pages for the heap: far fewer faults and TLB misses. glibc reads this only when a process starts.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    "TORCH_CPP_LOG_LEVEL": "ERROR",  # or each survivor of a fault prints a stack of its own
}


class ReplicaProcess:
    def __init__(self, place: int, inbox: Inbox, environment: Mapping[str, str]) -> None:
        self.place = place
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "abreast.engine.replica", str(place)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**_DEFAULTS, **os.environ, **_ONE_THREAD, **environment},
            process_group=0,  # Ctrl-C is for the launcher to answer
        )
        threading.Thread(target=self._forward, args=(inbox,), daemon=True).start()

    def send(self, order: Order[Any]) -> None:
        assert self.process.stdin
        with contextlib.suppress(BrokenPipeError):  # `_forward` reports the death
            self.process.stdin.write(pickle.dumps(order))
            self.process.stdin.flush()

    def kill(self) -> None:
        """With whatever it has started, such as a compiler. Its number stays ours until `end` reaps it."""
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)

    def end(self) -> int:
        """Its exit status."""
        assert self.process.stdin
        self.kill()
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.close()
        return self.process.wait()

    def _forward(self, inbox: Inbox) -> None:
        assert self.process.stdout
        with self.process.stdout as pipe, contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                inbox.put((self, pickle.load(pipe)))
        inbox.put((self, None))
