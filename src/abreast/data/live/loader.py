"""The loader for training on a renderer's frames."""

import dataclasses
import json
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Any

from abreast.config.errors import InputError
from abreast.config.recipe import Recipe
from abreast.data import augment
from abreast.data.cache import SharedCache
from abreast.data.dataset import Dataset
from abreast.data.decode import Pixels, reduce_like_decode
from abreast.data.label_space import FrameContext
from abreast.data.live.ring import EndReason, FrameChannel
from abreast.data.loader import Loader, Samples
from abreast.data.rng import Ints
from abreast.data.sources.saved_frames import list_saved_frames
from abreast.runs.events import EventSink, Note
from abreast.runs.ledger import LoadingTimes

POLL_SECONDS = 0.001


class LiveLoader(Loader):
    """Reads training images from the ring. `dataset` holds only the renderer's saved first frames."""

    def __init__(
        self,
        dataset: Dataset,
        recipe: Recipe,
        cache: SharedCache | None,
        emit: EventSink,
        heartbeat: Callable[[], None],
        channel: FrameChannel,
        local_rank: int,
    ) -> None:
        super().__init__(dataset, recipe, cache, emit, heartbeat)
        self._schedule = channel.schedule
        self._ring = channel.ring
        self._saved_frames = channel.saved_frames
        self._local_rank = local_rank
        self._interrupted = False
        self._emitted_notes: set[str] = set()
        self._context = FrameContext(dataset.outputs, recipe.data, self._note_once)
        self._parse_target = dataset.label_type.value_parser(recipe.data)
        # The first target that is read fixes the shape that all others must have.
        self._parse_target(json.loads(next(list_saved_frames(Path(recipe.data.frames), "train")).target))

    def sample_order(self, start: int, stop: int) -> tuple[Ints, Ints]:
        return self._schedule.frames_at(start, stop)

    def slice_shapes(self, step: int) -> None:
        """Returns None, since a frame's size is not known before it is rendered."""

    def wait_for_frames(self, step: int) -> EndReason:
        """Waits for the frames of `step`. Returns `EndReason.NONE`, or else why they will never come.

        Every replica waits for the whole batch, so that all of them agree on which step is the last.
        """
        positions = self._schedule.positions_for(step)
        self._ring.release(self._local_rank, positions.start)
        return EndReason.NONE if self._wait(positions, self._heartbeat) else self._ring.end

    def unused_images(self, step: int) -> int:
        """Returns the number of frames that came after the last whole batch."""
        rendered = self._ring.positions.start + round(self._ring.cost.frames)
        return max(0, rendered - self._schedule.positions_for(step).stop + self._recipe.batch_size)

    def interrupt(self, wanted: bool) -> None:
        self._interrupted = wanted

    def loading_times(self) -> LoadingTimes:
        cost = self._ring.cost
        return dataclasses.replace(
            super().loading_times(), frames=cost.frames, render=cost.seconds, render_cpu=cost.cpu
        )

    def _load_samples(self, samples: Ints, views: Ints) -> Samples:
        saved = len(self.dataset.train.array)
        images, targets = [], []
        for offset, frame in enumerate(samples.tolist()):
            sample = None if frame < self._saved_frames else self._read_frame(frame)
            if not sample:  # a saved frame also takes the place of one that has no class
                one = slice(offset, offset + 1)
                (image,), (target,), _ = super()._load_samples(samples[one] % saved, views[one])
                sample = image, target
            images.append(sample[0])
            targets.append(sample[1])
        return Samples(images, targets, samples)

    def _read_frame(self, number: int) -> tuple[Pixels, Any] | None:
        """Waits for a frame, and returns its pixels and its encoded target, or None if it has no class."""
        recipe = self._recipe
        position = self._schedule.position_of(number)
        with self.meter.stage("read"):
            # A prefetching thread sends no heartbeat, since it says nothing about whether the step is alive.
            if not self._wait(range(position, position + 1), heartbeat=lambda: None):
                raise CancelledError  # the thread has read ahead to a step that will never run
            frame = self._ring.frame(position)
        try:
            if (raw_target := self._parse_target(json.loads(frame.target))) == "":
                self._note_once("Some of the renderer's frames have no class. Others stand in for them.")
                return None
            target = self._label_type.encode_frame(raw_target, frame.pixels.shape[:2], self._context)
        except ValueError as error:
            index = self._schedule.first_index + number
            raise InputError(f"{recipe.data.source}, frame {index:,}: {error}.") from None
        pixels = reduce_like_decode(frame.pixels, self._decode_sides[self._fits_first])
        return augment.fit(pixels, recipe) if self._fits_first else pixels, target

    def _note_once(self, text: str) -> None:
        if self._local_rank == 0 and text not in self._emitted_notes:
            self._emitted_notes.add(text)
            self._emit(Note(text))

    def _wait(self, positions: range, heartbeat: Callable[[], None]) -> bool:
        """Waits until the ring has `positions`. Returns False if it ends first, or on an interrupt."""
        positions = range(max(positions.start, self._saved_frames), positions.stop)
        while not self._ring.has(positions):
            if self._interrupted or self._ring.end:
                return self._ring.has(positions)
            heartbeat()
            time.sleep(POLL_SECONDS)
        return True
