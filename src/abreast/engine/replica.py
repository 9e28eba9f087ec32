"""A replica's process: `python -m abreast.engine.replica RANK`, with the launcher on stdin and stdout."""

import os
import pickle
import queue
import sys
import threading
import traceback
import warnings
from typing import Any, BinaryIO

from abreast.engine.orders import Done, Order
from abreast.errors import InputError, RunError
from abreast.hardware.process import keep_freed_memory


class Link:
    def __init__(self) -> None:
        self._out = os.fdopen(os.dup(1), "wb")
        self._lock = threading.Lock()
        self.orders: queue.SimpleQueue[Order[Any]] = queue.SimpleQueue()
        threading.Thread(target=self._receive, args=(os.fdopen(os.dup(0), "rb"),), daemon=True).start()
        # Whatever a user's code prints or reads must not reach the pipes.
        os.dup2(2, 1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        sys.stdout = sys.stderr

    def send(self, message: object) -> None:
        with self._lock:
            try:
                self._out.write(pickle.dumps(message))
                self._out.flush()
            except BrokenPipeError:
                os._exit(1)

    def _receive(self, pipe: BinaryIO) -> None:
        try:
            while True:
                self.orders.put(pickle.load(pipe))
        except EOFError:
            pass
        except BaseException:
            traceback.print_exc()
        os._exit(1)  # the launcher is gone, and the main thread may be waiting for a peer that went with it


def main() -> None:
    rank, link = int(sys.argv[1]), Link()
    warnings.filterwarnings("ignore", module="PIL")  # a damaged image is reported by path instead
    keep_freed_memory(2**28)  # until the plan says how much; trials must run as training will
    from abreast.engine.duties import Duties  # torch takes seconds, and the launcher may die meanwhile

    duties = Duties(rank, link.send)
    while True:
        order = link.orders.get()
        try:
            link.send(Done(duties.obey(order)))
        except (InputError, RunError) as error:
            link.send(error)
        except Exception as error:
            # It stays alive, so that the others wait rather than fail with errors of their own.
            link.send(RunError(f"Replica {rank} failed. {duties.explain(error)}"))


if __name__ == "__main__":
    main()
