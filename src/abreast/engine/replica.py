"""A replica's process: `python -m abreast.engine.replica PLACE`, with the launcher on stdin and stdout."""

import gc
import os
import pickle
import queue
import signal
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
                _leave()

    def _receive(self, pipe: BinaryIO) -> None:
        try:
            while True:
                self.orders.put(pickle.load(pipe))
        except EOFError:
            pass
        except BaseException:
            traceback.print_exc()
        _leave()


def _leave() -> None:
    """The launcher is gone, and the main thread may be waiting for a peer that went with it."""
    os.killpg(os.getpid(), signal.SIGKILL)  # our own group, with any compiler that we have started


def main() -> None:
    place, link = int(sys.argv[1]), Link()
    warnings.filterwarnings("ignore", module="PIL")  # a damaged image is reported by path instead
    keep_freed_memory(2**28)  # until the plan says how much; trials must run as training will
    gc.disable()  # torch makes a million objects that will never be garbage
    from abreast.engine.duties import Duties  # which takes seconds, and the launcher may die meanwhile

    gc.freeze()
    gc.enable()
    duties = Duties(place, link.send)
    while True:
        order = link.orders.get()
        try:
            link.send(Done(duties.obey(order)))
        except (InputError, RunError) as error:
            link.send(error)
        except Exception as error:
            # It stays alive, so that the others wait rather than fail with errors of their own.
            link.send(duties.explain(error))


if __name__ == "__main__":
    main()
