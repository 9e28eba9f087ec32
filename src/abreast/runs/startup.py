"""Divides the ledger's `startup` into parts."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Literal

from abreast.runs.events import Event, EventSink, Preparing

# These names are stored, and `--json` prints them.
StartupPart = Literal[
    "imports",
    "downloads",
    "compilation",
    "first steps",
    "other",
    # Only in a run.
    "listing",
    "first frames",
    "trials",
    "kernel checks",
    "profiling",
    "connecting",
    "model",
    "weights",
    "restarts",
    # Only in a script.
    "first batches",
    "script",
]

LOADING_WEIGHTS = "loading pretrained weights"
# Work that the launcher sees only by its progress, by the first words of its `Preparing` events.
_PARTS_BY_PROGRESS: dict[str, StartupPart] = {"downloading": "downloads", LOADING_WEIGHTS: "weights"}


class StartupTimer:
    """Times the launcher's work outside the training."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)  # of the blocks that have ended
        self._part: StartupPart | None = None
        self._since = time.monotonic()

    @contextlib.contextmanager
    def part(self, part: StartupPart) -> Iterator[None]:
        """Times a block. The innermost block wins."""
        outer = self._part
        self._change_to(part)
        try:
            yield
        finally:
            self._change_to(outer)

    def watching(self, emit: EventSink) -> EventSink:
        """Returns a sink that also gives the time between two reports of a download to the download."""
        previous = ""

        def watch(event: Event) -> None:
            nonlocal previous
            if isinstance(event, Preparing):
                for words, part in _PARTS_BY_PROGRESS.items():
                    if event.what.startswith(words):
                        self._count(part if event.what == previous else self._part)
                previous = event.what
            emit(event)

        return watch

    def _change_to(self, part: StartupPart | None) -> None:
        self._count(self._part)
        self._part = part

    def _count(self, part: StartupPart | None) -> None:
        now = time.monotonic()
        if part:
            self.seconds[part] += now - self._since
        self._since = now
