"""The ledger: every second of a replica's wall time, attributed to one phase.

The profiler imports this into users' scripts, so it needs only the standard library of Python 3.10.
"""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, Protocol, get_args

if TYPE_CHECKING:
    from typing import Self

Phase = Literal["startup", "input", "copy", "compute", "exchange", "peers", "eval", "checkpoint", "other"]
PHASES: tuple[Phase, ...] = get_args(Phase)

# Time is recorded by account. Three phases have two accounts each, because their remedies differ.
# These names are stored in timeline.json, and each is a field of `PhaseTimes`.
Account = Literal[
    "startup",
    "input",
    "copy",
    "slices",
    "update",
    "exchange",
    "peers",
    "eval",
    "last_eval",
    "checkpoint",
    "last_save",
    "other",
]
PHASE_OF: Mapping[str, Phase] = {
    **{phase: phase for phase in PHASES if phase != "compute"},
    "slices": "compute",
    "update": "compute",
    "last_eval": "eval",
    "last_save": "checkpoint",
}
MAX_SPANS = 2000  # the most recent are kept for the timeline

# These two are read from files, in which a later release may have added names. So they take any string.
Ledger = dict[str, float]  # seconds by phase
Span = tuple[str, float, float]  # account, start in seconds since the command began, and duration


@dataclasses.dataclass(frozen=True)
class LoadingTimes:
    """The seconds spent on making training batches, whether or not training had to wait for them."""

    read: float = 0.0
    decode: float = 0.0
    augment: float = 0.0
    idle: float = 0.0  # the part of those three that was spent neither computing nor waiting for a core
    cpu: float = 0.0
    reads: float = 0.0  # images read
    decodes: float = 0.0  # images decoded
    frames: float = 0.0  # frames drawn by this machine's renderers
    render: float = 0.0  # the renderers' wall time for those
    render_cpu: float = 0.0  # and their CPU time


@dataclasses.dataclass(frozen=True)
class PhaseTimes(LoadingTimes):
    """One replica's seconds by account, and its counters. All are floats, so one all-gather collects them."""

    startup: float = 0.0
    input: float = 0.0
    copy: float = 0.0
    slices: float = 0.0  # forward and backward passes, which shrink with the replica's share of the batch
    update: float = 0.0  # the rest of the compute phase, which does not
    exchange: float = 0.0
    peers: float = 0.0
    eval: float = 0.0
    last_eval: float = 0.0
    checkpoint: float = 0.0
    last_save: float = 0.0
    other: float = 0.0
    cpu_wait: float = 0.0  # seconds for which it was ready to run while another thread had the core
    images: float = 0.0  # images that it has passed through the model
    features: float = 0.0  # the part of `slices` in which it computed a frozen backbone's cached features

    def __sub__(self, earlier: Self) -> Self:
        return type(self)(**{name: value - getattr(earlier, name) for name, value in vars(self).items()})

    @property
    def ledger(self) -> Ledger:
        ledger: Ledger = dict.fromkeys(PHASES, 0.0)
        for account, phase in PHASE_OF.items():
            ledger[phase] += getattr(self, account)
        return ledger

    @property
    def slice_seconds(self) -> float:
        """The seconds that grow with the replica's share of the slices."""
        return self.input + self.copy + self.slices


def mean_times(times: Sequence[PhaseTimes]) -> PhaseTimes:
    return PhaseTimes(**{name: sum(getattr(t, name) for t in times) / len(times) for name in vars(times[0])})


def training_seconds(ledger: Ledger) -> float:
    """The time over which throughput is measured: all but start-up, validation and checkpointing."""
    return sum(ledger.values()) - ledger["startup"] - ledger["eval"] - ledger["checkpoint"]


class TimeMark(Protocol):
    """A point in a device's queue of work, such as a CUDA event. The device may not have reached it yet."""

    def reached(self) -> bool: ...
    def wait(self) -> None: ...
    def seconds_until(self, later: Self) -> float: ...


class HostMark:
    """The `TimeMark` of a CPU, which runs synchronously and so has always reached it."""

    def __init__(self) -> None:
        self._time = time.perf_counter()

    def reached(self) -> bool:
        return True

    def wait(self) -> None:
        pass

    def seconds_until(self, later: Self) -> float:
        return later._time - self._time


class PhaseTimer:
    """Attributes time to accounts, on the device's own timeline.

    Each change of account records a mark, and the time between two marks is counted once the device has
    passed both. So the totals may lag behind, but keeping them never makes the host wait.

    A replica cannot tell by itself how much of a collective it spent waiting for the others. But the last
    to arrive waited for nobody, so its time is what the communication took. Collectives are counted as
    `peers` until that time is known, and is moved to `exchange`.
    """

    def __init__(
        self, mark: Callable[[], TimeMark], startup: float, announce: Callable[[Phase], None]
    ) -> None:
        """`startup` is the seconds that have passed already. `announce` is called with each new phase."""
        self._mark = mark
        self._announce = announce
        self._seconds = dict.fromkeys(PHASE_OF, 0.0) | {"startup": startup}
        self._marks: deque[tuple[Account, TimeMark]] = deque([("other", mark())])
        self._clock = startup
        self.collective_seconds: list[float] = []  # of each collective that is still all in `peers`
        self.spans: deque[Span] = deque(maxlen=MAX_SPANS)

    def phase(self, account: Account) -> contextlib.AbstractContextManager[None]:
        """Times a block. The outermost block wins: reading images for validation counts as `eval`."""
        return self.interruption("other", account)

    @contextlib.contextmanager
    def interruption(self, of: Account, account: Account) -> Iterator[None]:
        """Times a block that lies within a phase `of` another account, and is no part of that."""
        if self._marks[-1][0] != of:
            yield
            return
        self._change_to(account)
        try:
            yield
        finally:
            self._change_to(of)

    def _change_to(self, account: Account) -> None:
        self._announce(PHASE_OF[account])
        self.enter(account, self._mark())

    def enter(self, account: Account, mark: TimeMark) -> None:
        """Records a change of account at `mark`, which may be in the past but must follow all others."""
        self._marks.append((account, mark))

    def read(self, *, wait: bool = False) -> PhaseTimes:
        """The totals as far as the device has got or, with `wait`, up to this moment."""
        self.enter(self._marks[-1][0], self._mark())
        return self.read_completed(wait=wait)

    def read_completed(self, *, wait: bool = False) -> PhaseTimes:
        """Like `read`, but only up to the last change of account."""
        if wait:
            self._marks[-1][1].wait()
        while len(self._marks) > 1 and self._marks[1][1].reached():
            account, start = self._marks.popleft()
            seconds = start.seconds_until(self._marks[0][1])
            self._seconds[account] += seconds
            if account == "peers":
                self.collective_seconds.append(seconds)
            if account != "other":
                self.spans.append((account, self._clock, seconds))
            self._clock += seconds
        return PhaseTimes(**self._seconds)

    def move_to_exchange(self, seconds: float) -> None:
        """Moves the `seconds` that the collectives so far spent communicating from `peers` to `exchange`."""
        self._seconds["peers"] = max(0.0, self._seconds["peers"] - seconds)
        self._seconds["exchange"] += seconds
        self.collective_seconds.clear()
