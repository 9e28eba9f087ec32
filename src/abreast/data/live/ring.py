"""Frames on their way from the renderers to their readers, in shared memory of a fixed size.

Frames are numbered by position, and position n lies in slot n modulo the size. A slot is written again only
once every reader has said that it is past that frame, so a fast renderer waits and memory stays flat.
"""

import contextlib
import enum
import fcntl
from collections.abc import Iterator
from typing import NamedTuple

import google_crc32c
import numpy as np

from abreast.data.decode import Pixels
from abreast.hardware.shared_memory import SharedArray

MOST_RENDERERS = 256

_NEXT, _END = range(2)
_NO_CLAIM = -1


class End(enum.IntEnum):
    """Once it is set no frame is added, so all readers come to the same view of what there is."""

    NONE = 0
    FINISHED = 1
    CUT_SHORT = 2  # by a fault or a signal, so that the run is to be resumed


class Frame(NamedTuple):
    pixels: Pixels
    target: bytes  # as JSON

    @property
    def mark(self) -> int:
        return int(google_crc32c.extend(google_crc32c.value(self.target), self.pixels.tobytes()))


class Cost(NamedTuple):
    frames: float = 0.0
    seconds: float = 0.0  # without any waiting for room, or for a core
    cpu: float = 0.0


class Ring:
    def __init__(self, positions: range, slots: int, slot_bytes: int, readers: int) -> None:
        """The system gives a slot only the pages that its frames touch, so `slot_bytes` can be generous."""
        self.positions, self.slots, self.slot_bytes = positions, slots, slot_bytes
        self._contents = SharedArray((slots, slot_bytes), np.uint8)
        self._heads = SharedArray.of(np.full((slots, 4), -1))  # position, height, width, the target's length
        self._state = SharedArray.of(np.array([positions.start, End.NONE]))
        self._needed = SharedArray.of(np.full(readers, positions.start))
        self._claims = SharedArray.of(np.full(MOST_RENDERERS, _NO_CLAIM))
        self._cost = SharedArray((len(Cost._fields),), np.float64)

    def claim(self, renderer: int) -> int | None:
        """The position to draw next, if there is room. A successor gets the claim of one that has died."""
        claims = self._claims.array
        if claims[renderer] == _NO_CLAIM and self._has_room():
            with self._locked():
                if self._has_room():
                    claims[renderer] = self._state.array[_NEXT]
                    self._state.array[_NEXT] += 1
        return None if claims[renderer] == _NO_CLAIM else int(claims[renderer])

    def put(self, renderer: int, frame: Frame, cost: Cost) -> None:
        """At the position that it has claimed."""
        position = int(self._claims.array[renderer])
        self._write(position, frame)
        with self._locked():
            self._publish(position, cost)
            self._claims.array[renderer] = _NO_CLAIM

    def append(self, frame: Frame, cost: Cost) -> bool:
        """At the next position, if there is room. All under the lock, so that a death leaves no gap."""
        if not self._has_room():
            return False
        with self._locked():
            if has_room := self._has_room():
                self._write(position := int(self._state.array[_NEXT]), frame)
                self._publish(position, cost)
                self._state.array[_NEXT] += 1
        return has_room

    def has(self, positions: range) -> bool:
        wanted = np.arange(positions.start, positions.stop)
        return bool((self._heads.array[wanted % self.slots, 0] == wanted).all())

    def frame(self, position: int) -> Frame:
        """Its pixels last only until it is released."""
        _, height, width, length = self._heads.array[position % self.slots].tolist()
        content, size = self._contents.array[position % self.slots], height * width * 3
        return Frame(content[:size].reshape(height, width, 3), content[size : size + length].tobytes())

    def release(self, reader: int, before: int) -> None:
        self._needed.array[reader] = max(before, self.positions.start)

    @property
    def fill(self) -> int:
        """Frames that have been begun, and not yet released."""
        return int(self._state.array[_NEXT] - self._needed.array.min())

    @property
    def cost(self) -> Cost:
        return Cost(*self._cost.array.tolist())

    @property
    def end(self) -> End:
        return End(self._state.array[_END])

    def close(self, end: End) -> None:
        """Once no renderer is left."""
        self._state.array[_END] = end

    def _has_room(self) -> bool:
        return self.fill < self.slots and self._state.array[_NEXT] < self.positions.stop

    def _write(self, position: int, frame: Frame) -> None:
        content, size = self._contents.array[position % self.slots], frame.pixels.size
        content[:size].reshape(frame.pixels.shape)[...] = frame.pixels
        content[size : size + len(frame.target)] = np.frombuffer(frame.target, np.uint8)
        self._heads.array[position % self.slots, 1:] = *frame.pixels.shape[:2], len(frame.target)

    def _publish(self, position: int, cost: Cost) -> None:
        self._heads.array[position % self.slots, 0] = position
        self._cost.array[:] += cost

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """A file lock, which the system releases when its holder dies."""
        with open(self._state.path, "rb", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield
