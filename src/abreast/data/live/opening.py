"""Drawing a renderer's first frames, before anything is planned."""

import contextlib
import dataclasses
import io
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from abreast.data.ahead import map_ahead
from abreast.data.decode import decode
from abreast.data.fetch import fetch
from abreast.data.live import desks
from abreast.data.live.ring import Cost, Frame, Ring
from abreast.data.live.studio import Studio
from abreast.data.live.supply import Supply, Timetable
from abreast.data.sources.frames import Opening, Still, keep_frames, opening_of, stills_of
from abreast.data.user_code import absolute_reference, is_reference
from abreast.errors import InputError
from abreast.events import Listener, Working
from abreast.hardware.machine import Gpu, this_machine
from abreast.recipe import Selection

SAMPLE_FRAMES = 256  # that show the targets' scale and classes, and feed the planner's trials
MOST_FRAME_BYTES = 64 * 2**20
WORTH_MORE_RENDERERS = 10.0  # seconds that one alone would still take

_SLOTS = 32
_TRIED_AGAIN = 2
_IN_ORDER = Timetable(batch_size=1, reuse=1, places=(0,))


def with_frames(
    selection: Selection, studio: Studio, seed: int, gpus: Sequence[Gpu], tell: Listener
) -> Selection:
    """If the data is a renderer: the selection with its opening, and the studio ready to go on from that."""
    if not is_reference(selection.data) or Path(selection.data).exists():
        return selection
    opened = studio.open(absolute_reference(selection.data), seed, gpus, tell)
    if selection.frames:
        if opened.form != (was := opening_of(Path(selection.frames)).form):
            raise InputError(
                f"{selection.data} is no longer the {was} renderer that drew {selection.frames}."
            )
        return selection
    if opened.form == desks.DATASET:
        return selection
    val = _drawn_apart(selection, studio, gpus, tell)
    wanted = 0 if selection.val else selection.val_frames
    stills, sizes, cost = _draw(studio, opened, range(wanted + SAMPLE_FRAMES), tell)
    if len(stills) < 2:
        raise InputError(f"{selection.data} ended after {len(stills)} frames, which is too few to train on.")
    ended = len(stills) < wanted + SAMPLE_FRAMES
    held_out = min(wanted, math.ceil(len(stills) / 5)) if ended else wanted
    fingerprint = int(studio.desks.array[0, desks.FINGERPRINT])
    opening = Opening(
        opened.form, opened.takes_rng, len(stills), held_out, ended, fingerprint, max(sizes), *cost[1:]
    )
    frames = keep_frames(opening, {"val": val or stills[:held_out], "train": stills[held_out:]})
    return dataclasses.replace(selection, frames=str(frames), val="" if val else selection.val)


def changed_frames(frames: Path, studio: Studio, tell: Listener) -> str:
    """What differs when a replayable renderer is asked for some frames again: "targets" or "pixels"."""
    opening = opening_of(frames)
    if not opening.is_replayable:
        return ""
    indices = range(opening.held_out, opening.held_out + _TRIED_AGAIN)
    again = zip(
        _frames(studio, _supply_of(studio, indices, 1), tell), stills_of(frames, "train"), strict=False
    )
    alike = [
        (
            json.dumps(_rounded(frame.target)) == json.dumps(_rounded(target)),
            np.array_equal(frame.pixels, decode(fetch(place))),
        )
        for frame, (place, target) in again
    ]
    return (
        "targets" if not all(same for same, _ in alike) else "pixels" * (not all(same for _, same in alike))
    )


def _rounded(target: bytes) -> object:
    """Another processor may round a sine differently."""
    return json.loads(target, parse_float=lambda text: f"{float(text):.5g}")


def _drawn_apart(selection: Selection, studio: Studio, gpus: Sequence[Gpu], tell: Listener) -> list[Still]:
    """The frames of `--val`, if that is a renderer too."""
    if not is_reference(selection.val):
        return []
    with contextlib.closing(Studio(studio.pins)) as other:
        opened = other.open(
            absolute_reference(selection.val), 2**32, gpus, tell
        )  # which no run has as its seed
        if opened.form == desks.DATASET:
            return []
        if not (stills := _draw(other, opened, range(selection.val_frames), tell)[0]):
            raise InputError(f"{selection.val} ended without a frame.")
        return stills


def _draw(
    studio: Studio, opened: desks.Opened, positions: range, tell: Listener
) -> tuple[list[Still], list[int], Cost]:
    """With their sizes, and what one costs once the scene is built."""
    supply, early = _supply_of(studio, positions, 1), Cost()
    stills, sizes, threads = [], [], this_machine().usable_cores
    for still, size in map_ahead(_still, _frames(studio, supply, tell), min(threads, 8)):
        stills.append(still)
        sizes.append(size)
        tell(Working("drawing the first frames", len(stills), len(positions)))
        if len(stills) == 1:
            early = supply.ring.cost
        is_slow = _mean_cost(supply.ring.cost, early).seconds * len(positions) > WORTH_MORE_RENDERERS
        if len(stills) == _SLOTS // 2 and opened.form == desks.REPLAYABLE and is_slow:
            studio.draw(supply, studio.pins.renderers or min(max(2, threads), _SLOTS // 2))
    return stills, sizes, _mean_cost(supply.ring.cost, early)


def _mean_cost(total: Cost, early: Cost) -> Cost:
    since = np.subtract(total, early) if total.frames > early.frames else np.array(total)
    return Cost(*(since / max(1.0, since[0])).tolist())


def _supply_of(studio: Studio, positions: range, renderers: int) -> Supply:
    supply = Supply(Ring(positions, _SLOTS, MOST_FRAME_BYTES, readers=1), _IN_ORDER, seed=None)
    studio.draw(supply, renderers)
    return supply


def _frames(studio: Studio, supply: Supply, tell: Listener) -> Iterator[Frame]:
    ring = supply.ring
    for position in ring.positions:
        studio.check(tell)
        while not ring.has(wanted := range(position, position + 1)):
            if ring.end and not ring.has(wanted):
                return
            studio.check(tell, wait=0.002)
        frame = ring.frame(position)
        frame = frame._replace(pixels=frame.pixels.copy())
        ring.release(0, position + 1)
        yield frame


def _still(frame: Frame) -> tuple[Still, int]:
    encoded = io.BytesIO()
    Image.fromarray(frame.pixels).save(encoded, "png", compress_level=1)
    return (encoded.getvalue(), frame.target), frame.pixels.size + len(frame.target)
