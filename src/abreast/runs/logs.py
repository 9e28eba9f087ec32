"""A run's history: events.jsonl for programs, and TensorBoard's own file."""

import dataclasses
import json
import time
from pathlib import Path

from abreast.errors import RunError
from abreast.events import Event, Listener, Progress, Scored, Started, Stepped, Working

PROGRESS_SECONDS = 10.0  # a day on eight GPUs stays near 20 MB


class EventLog:
    """Passes events on. Those that come before there is a run folder are written once there is one."""

    def __init__(self, tell: Listener) -> None:
        self._tell = tell
        self._path: Path | None = None
        self._unwritten: list[str] = []
        self._progress_due: dict[int, float] = {}

    def write_to(self, run: Path) -> None:
        self._path = run / "events.jsonl"

    def __call__(self, event: Event) -> None:
        self._tell(event)
        now = time.time()
        if isinstance(event, Working):
            return
        if isinstance(event, Progress):
            if now < self._progress_due.get(event.replica, 0) and event.done < event.total:
                return
            self._progress_due[event.replica] = now + PROGRESS_SECONDS
        fields = dataclasses.asdict(event)
        if isinstance(event, Started):
            del fields["recipe"], fields["plan"]  # each has a file of its own
        self._unwritten.append(
            json.dumps({"event": type(event).__name__.lower(), "time": now} | fields) + "\n"
        )
        if self._path:
            try:
                with self._path.open("a", encoding="utf-8") as file:
                    file.writelines(self._unwritten)
            except OSError as error:
                raise RunError(f"Cannot write {self._path}: {error.strerror}.") from None
            self._unwritten.clear()


class TensorBoardLog:
    """Kept by the leading replica: tensorboardX imports torch, which the launcher does without."""

    def __init__(self, run: Path) -> None:
        from tensorboardX.event_file_writer import EventsWriter

        self._writer = EventsWriter(str(run.absolute() / "events"))
        self._flush_due = 0.0

    def __call__(self, event: Stepped | Scored) -> None:
        from tensorboardX.proto.event_pb2 import Event as Record
        from tensorboardX.summary import scalar

        if isinstance(event, Stepped):
            values = {"train/loss": event.loss, "train/lr": event.lr}
        else:
            values = {f"val/{name}": value for name, value in event.metrics.items()}
        now = time.time()
        for tag, value in values.items():
            self._writer.write_event(Record(wall_time=now, step=event.step, summary=scalar(tag, value)))
        if now > self._flush_due:
            self._writer.flush()
            self._flush_due = now + PROGRESS_SECONDS

    def close(self) -> None:
        self._writer.close()
