"""Which of a renderer's frames each step trains on, and where in the ring they are."""

import dataclasses
import functools

import numpy as np

from abreast.data.draws import Ints
from abreast.data.live.ring import Ring

REUSED_TOGETHER = 4  # batches. A frame comes back after so many steps, in other company


@dataclasses.dataclass(frozen=True)
class Timetable:
    """Frame `n * batch_size + place` is that place of the n-th batch that is drawn.

    A frame keeps its place whenever it is used, so each machine has to draw only its own slices' places.
    """

    batch_size: int
    reuse: int
    places: tuple[int, ...]  # of this machine, in order
    first_index: int = 0  # that a replayable renderer is asked for frame 0

    @property
    def block(self) -> int:
        return REUSED_TOGETHER if self.reuse > 1 else 1

    def frames_at(self, start: int, stop: int) -> tuple[Ints, Ints]:
        """For some positions of the training stream: the frames, and how often each has been used before."""
        steps, places = np.divmod(np.arange(start, stop), self.batch_size)
        blocks, within = np.divmod(steps, self.block * self.reuse)
        uses = within // self.block
        batches = blocks * self.block + (within + uses * places) % self.block
        return batches * self.batch_size + places, uses

    def positions_for(self, step: int) -> range:
        """In the ring. No later step needs any before them."""
        block, within = divmod(step, self.block * self.reuse)
        first, count = block * self.block, min(within + 1, self.block)
        return range(first * len(self.places), (first + count) * len(self.places))

    def position_of(self, frame: int) -> int:
        batch, place = divmod(frame, self.batch_size)
        return batch * len(self.places) + self._ranks[place]

    def index_at(self, position: int) -> int:
        batch, rank = divmod(position, len(self.places))
        return self.first_index + batch * self.batch_size + self.places[rank]

    @functools.cached_property
    def _ranks(self) -> dict[int, int]:
        return {place: rank for rank, place in enumerate(self.places)}


@dataclasses.dataclass(frozen=True)
class Supply:
    """What renderers are to draw, and where readers find it."""

    ring: Ring
    timetable: Timetable
    seed: int | None  # None for the opening, which is the same for every seed
    barred: frozenset[int] = frozenset()  # the marks of validation frames, which a stream may give again
    backlog: int = 0  # a stream's first frames, which are trained on from the data set and not from the ring
