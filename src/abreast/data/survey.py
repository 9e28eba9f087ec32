"""A quick look at a data set, before any work is planned on it."""

import statistics
from dataclasses import dataclass

import numpy as np

from abreast.data.dataset import Dataset
from abreast.data.decode import UnreadableError, decode
from abreast.errors import InputError
from abreast.events import Event, Listener, Problem

SAMPLE = 16


@dataclass(frozen=True)
class DataFacts:
    train_images: int
    typical_side: int  # the median short side of a sample


def survey(dataset: Dataset) -> DataFacts:
    rows = dataset.train.array
    sides, failure = [], ""
    for row in rows[np.linspace(0, len(rows) - 1, min(SAMPLE, len(rows))).astype(int)]:
        try:
            # Only "small or not" matters, so a large photo need not be decoded in full.
            sides.append(min(decode(dataset.index.read(row), 256).shape[:2]))
        except UnreadableError as reason:
            failure = f"{dataset.index.names[row]}: {reason}"
    if not sides:
        raise InputError(f"None of a sample of the images can be read. For example {failure}.")
    return DataFacts(len(rows), int(statistics.median(sides)))


def limit_damage(tell: Listener, images: int) -> Listener:
    """Passes each problem on once, whoever finds it, and stops the work when there are too many."""
    most = min(images // 2, max(10, images // 20))
    seen: set[str] = set()

    def listen(event: Event) -> None:
        if isinstance(event, Problem):
            if event.path in seen:
                return
            seen.add(event.path)
            if len(seen) > most:
                raise InputError(
                    f"Too many images cannot be read: {len(seen):,} so far, of {images:,}. "
                    f"The last was {event.path}: {event.reason}. Mend or remove them."
                )
        tell(event)

    return listen
