"""The launcher's side of the replicas: starting them, giving orders, and leaving none behind.

Each replica is a fresh interpreter on a pair of pipes. So no CUDA state is inherited, the user's script
is not run again, and a replica learns of the launcher's death, however sudden, from its closed pipe.
"""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from typing import Any, Self

from abreast.engine.orders import Answer, Done, Listen, Order, Prepare, Work
from abreast.engine.pulse import Pulses, Watchdog
from abreast.errors import InputError, RunError
from abreast.events import Listener
from abreast.plan import Pins

# Libraries size their pools from the host's cores when they are imported. The plan comes later.
_ENVIRONMENT = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")

# Huge pages for the heap: far fewer faults and TLB misses. glibc reads this only when a process starts.
_TUNABLES = "glibc.malloc.hugetlb=1"


class _Replica:
    def __init__(self, rank: int, inbox: "queue.SimpleQueue[tuple[_Replica, Any]]") -> None:
        self.rank = rank
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "abreast.engine.replica", str(rank)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"GLIBC_TUNABLES": _TUNABLES} | os.environ | _ENVIRONMENT,
            process_group=0,  # Ctrl-C is for the launcher to answer
        )
        threading.Thread(target=self._forward, args=(inbox,), daemon=True).start()

    def send(self, order: Order[Any]) -> None:
        assert self.process.stdin
        with contextlib.suppress(BrokenPipeError):  # `_forward` reports the death
            self.process.stdin.write(pickle.dumps(order))
            self.process.stdin.flush()

    def end(self) -> None:
        assert self.process.stdin
        self.process.kill()
        self.process.wait()
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.close()

    def _forward(self, inbox: "queue.SimpleQueue[tuple[_Replica, Any]]") -> None:
        assert self.process.stdout
        with self.process.stdout as pipe, contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                inbox.put((self, pickle.load(pipe)))
        inbox.put((self, self.death(self.process.wait())))

    def death(self, status: int) -> RunError:
        if status >= 0:
            return RunError(f"Replica {self.rank} left with exit status {status}.")
        hint = " The system does that when memory runs out; a smaller --slice-size needs less."
        return RunError(
            f"Replica {self.rank} was killed by {signal.Signals(-status).name}."
            + hint * (-status == signal.SIGKILL)
        )


class Team:
    def __init__(self, size: int) -> None:
        self._replicas: list[_Replica] = []
        self._inbox: queue.SimpleQueue[tuple[_Replica, Any]] = queue.SimpleQueue()
        self._watchdog: Watchdog | None = None
        self.resize(size)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.resize(0)

    def resize(self, size: int) -> None:
        # All are stopped before any is waited for, or the last would complain of the first's absence.
        for replica in self._replicas[size:]:
            replica.process.kill()
        while len(self._replicas) > size:
            self._replicas.pop().end()
        while len(self._replicas) < size:
            self._replicas.append(_Replica(len(self._replicas), self._inbox))

    def prepare(self, work: Work, pins: Pins, tell: Listener) -> None:
        """Seats the replicas as the plan says. From then on they must keep making progress."""
        self.resize(work.plan.replicas)
        pulses = Pulses(work.plan.replicas)
        self.ask_all(Prepare(work, self.ask_leader(Listen(pins.port), tell), pulses), tell)
        self._watchdog = Watchdog(
            pulses, [replica.process.pid for replica in self._replicas], pins.stall_limit
        )

    def ask_leader(self, order: Order[Answer], tell: Listener) -> Answer:
        return self._ask(self._replicas[:1], order, tell)[0]

    def ask_all(self, order: Order[Answer], tell: Listener) -> list[Answer]:
        return self._ask(self._replicas, order, tell)

    def _ask(self, asked: list[_Replica], order: Order[Answer], tell: Listener) -> list[Answer]:
        """Passes events on until all have answered. The first error ends the wait."""
        for replica in asked:
            replica.send(order)
        answers: dict[int, Answer] = {}
        while len(answers) < len(asked):
            try:
                replica, message = self._inbox.get(timeout=Watchdog.SECONDS)
            except queue.Empty:
                if self._watchdog:
                    self._watchdog.check(
                        busy=[replica.rank for replica in asked if replica.rank not in answers]
                    )
                continue
            if replica not in self._replicas:
                continue
            if isinstance(message, Done):
                answers[replica.rank] = message.answer
            elif isinstance(message, InputError):
                raise message
            elif isinstance(message, RunError):
                raise self._cause_of(message)
            else:
                tell(message)
        return [answers[replica.rank] for replica in asked]

    def _cause_of(self, error: RunError) -> RunError:
        """When a replica dies, another's complaint of a lost connection may well arrive first."""
        for replica in self._replicas:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return replica.death(replica.process.wait(0.2 / len(self._replicas)))
        return error
