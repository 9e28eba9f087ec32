"""Signs of life, which the launcher can read even when a replica is stopped or stuck."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import psutil

from abreast.errors import RunError
from abreast.hardware.shared_memory import SharedArray
from abreast.ledger import PHASES

_BEATS, _PHASE, _WAITING = range(3)


class Pulses:
    def __init__(self, replicas: int) -> None:
        self._table = SharedArray((replicas, 8), np.int64)  # a cache line each

    def of(self, rank: int) -> "Pulse":
        return Pulse(self._table.array[rank])

    def beats(self) -> int:
        return int(self._table.array[:, _BEATS].sum())

    def phase(self, rank: int) -> str:
        return PHASES[self._table.array[rank, _PHASE]]

    def is_waiting(self, rank: int) -> bool:
        return bool(self._table.array[rank, _WAITING])


class Pulse:
    def __init__(self, numbers: np.typing.NDArray[np.int64]) -> None:
        self._numbers = numbers.data

    def beat(self) -> None:
        self._numbers[_BEATS] += 1

    def enter(self, phase: str) -> None:
        self._numbers[_PHASE] = PHASES.index(phase)
        self.beat()

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """For the other replicas, so a stall is not this one's doing."""
        self._numbers[_WAITING] = 1
        try:
            yield
        finally:
            self._numbers[_WAITING] = 0


class Watchdog:
    """Counts quiet spells rather than reading a clock, so that a suspended machine wakes to no alarm."""

    SECONDS = 0.25  # of one spell

    def __init__(self, pulses: Pulses, processes: Sequence[int], limit: float) -> None:
        self._pulses, self._processes, self._limit = pulses, processes, limit
        self._beats, self._quiet = 0, 0.0

    def check(self, busy: Sequence[int]) -> None:
        """Called after a spell without a message. While any replica makes progress, the others may wait."""
        beats = self._pulses.beats()
        self._beats, self._quiet = beats, self._quiet + self.SECONDS if beats == self._beats else 0
        if self._quiet < self._limit:
            return
        stopped = [
            rank for rank in busy if psutil.Process(self._processes[rank]).status() == psutil.STATUS_STOPPED
        ]
        rank = (stopped or [rank for rank in busy if not self._pulses.is_waiting(rank)] or busy)[0]
        raise RunError(
            f"Replica {rank} has {'been stopped' if stopped else 'made no progress'} for {self._limit:g} s, "
            f"in the phase `{self._pulses.phase(rank)}`. If it is only slow, raise --stall-limit."
        )
