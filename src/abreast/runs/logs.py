"""A run's history: events.jsonl for programs, and TensorBoard's own file.

A full disk must not end a run that could still save later, so neither gives up on one.
"""

import contextlib
import dataclasses
import json
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from abreast.events import Event, Listener, Progress, Scored, Started, Stepped, Working
from abreast.runs.records import DAMAGE, revive

Kind = TypeVar("Kind", bound=Event)

FLUSH_SECONDS = 10.0
MOST_UNWRITTEN = 100_000
MAX_LINE = 16 * 2**20


class EventLog:
    """Passes events on, from any thread. Those that cannot be written yet are written when they can."""

    def __init__(self, tell: Listener) -> None:
        self._tell = tell
        self._path: Path | None = None
        self._unwritten: deque[str] = deque(maxlen=MOST_UNWRITTEN)
        self._lock = threading.Lock()

    def write_to(self, run: Path) -> None:
        self._path = run / "events.jsonl"

    def __call__(self, event: Event) -> None:
        with self._lock:
            self._tell(event)
            if isinstance(event, Working | Progress):
                return
            fields = dataclasses.asdict(event)
            if isinstance(event, Started):
                del fields["recipe"], fields["plan"], fields["decisions"]  # they have files of their own
            self._unwritten.append(
                json.dumps({"event": _name(type(event)), "time": time.time()} | fields) + "\n"
            )
            if self._path:
                with contextlib.suppress(OSError):
                    _append(self._path, "".join(self._unwritten).encode())
                    self._unwritten.clear()


def _append(path: Path, lines: bytes) -> None:
    with path.open("a+b", buffering=0) as file:
        end = file.tell()
        if end and os.pread(file.fileno(), 1, end - 1) != b"\n":  # a power cut has torn the last line
            lines = b"\n" + lines
        if file.write(lines) < len(lines):
            file.truncate(end)
            raise OSError("the disk is full")


def read_events(run: Path, kind: type[Kind]) -> Iterator[Kind]:
    """A line that is torn or damaged is passed over."""
    start = json.dumps({"event": _name(kind)})[:-1].encode()
    with contextlib.suppress(FileNotFoundError), (run / "events.jsonl").open("rb") as file:
        while line := file.readline(MAX_LINE):
            if line.startswith(start):
                with contextlib.suppress(*DAMAGE):
                    yield revive(kind, json.loads(line))


def last_event(run: Path, kind: type[Kind]) -> Kind | None:
    return next(iter(deque(read_events(run, kind), maxlen=1)), None)


def _name(kind: type) -> str:
    return kind.__name__.lower()


class TensorBoardLog:
    """Kept by a replica: tensorboardX imports torch, which the launcher does without."""

    def __init__(self, run: Path) -> None:
        from tensorboardX.event_file_writer import EventsWriter

        self._writer = None
        with contextlib.suppress(OSError):
            self._writer = EventsWriter(str(run.absolute() / "events"))
        self._flush_due = 0.0

    def __call__(self, event: Stepped | Scored) -> None:
        from tensorboardX.proto.event_pb2 import Event as Record
        from tensorboardX.summary import scalar

        if not self._writer:
            return
        if isinstance(event, Stepped):
            values = {"train/loss": event.loss, "train/lr": event.lr}
        else:
            values = {f"val/{name}": value for name, value in event.metrics.items()}
        now = time.time()
        with contextlib.suppress(OSError):
            for tag, value in values.items():
                self._writer.write_event(Record(wall_time=now, step=event.step, summary=scalar(tag, value)))
            if now > self._flush_due:
                self._flush_due = now + FLUSH_SECONDS
                self._writer.flush()

    def close(self) -> None:
        if self._writer:
            with contextlib.suppress(OSError):
                self._writer.close()
