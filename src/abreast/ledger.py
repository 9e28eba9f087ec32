"""The ledger: every second of a replica's wall time, booked to one phase."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, Self

PHASES = ("startup", "input", "copy", "compute", "exchange", "peers", "eval", "checkpoint", "other")

Ledger = dict[str, float]  # seconds by phase


def mean_ledger(ledgers: Sequence[Ledger]) -> Ledger:
    return {phase: sum(ledger[phase] for ledger in ledgers) / len(ledgers) for phase in PHASES}


def stepping_seconds(ledger: Ledger) -> float:
    """The time that speed is reckoned over: all but start-up and the pauses to score and save."""
    return sum(ledger.values()) - ledger["startup"] - ledger["eval"] - ledger["checkpoint"]


class Mark(Protocol):
    """A point in a device's queue of work, which the device may not have reached yet."""

    def reached(self) -> bool: ...
    def wait(self) -> None: ...
    def seconds_until(self, later: Self) -> float: ...


class HostMark:
    """The CPU has no queue: it is always where the program is."""

    def __init__(self) -> None:
        self._time = time.perf_counter()

    def reached(self) -> bool:
        return True

    def wait(self) -> None:
        pass

    def seconds_until(self, later: Self) -> float:
        return later._time - self._time


class Stopwatch:
    """Keeps a ledger on a device's own timeline.

    A change of phase leaves a mark, and the time between two marks is booked once the device has
    passed both. So the books may lag behind, but keeping them never makes the host wait.
    """

    def __init__(self, mark: Callable[[], Mark], startup: float, announce: Callable[[str], None]) -> None:
        self._mark, self._announce = mark, announce
        self._ledger = dict.fromkeys(PHASES, 0.0) | {"startup": startup}
        self._marks = deque([("other", mark())])

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """The outermost phase wins: reading images in order to score them is `eval`."""
        if self._marks[-1][0] != "other":
            yield
            return
        self._change_to(name)
        try:
            yield
        finally:
            self._change_to("other")

    def _change_to(self, phase: str) -> None:
        self._announce(phase)
        self._marks.append((phase, self._mark()))

    def read(self, *, wait: bool = False) -> Ledger:
        """The books as far as the device has got, or with `wait` up to this moment."""
        self._marks.append((self._marks[-1][0], self._mark()))
        if wait:
            self._marks[-1][1].wait()
        while len(self._marks) > 1 and self._marks[1][1].reached():
            phase, start = self._marks.popleft()
            self._ledger[phase] += start.seconds_until(self._marks[0][1])
        return dict(self._ledger)
