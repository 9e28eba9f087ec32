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
from abreast.data.user_code import absolute_reference, may_be_renderer
from abreast.errors import InputError
from abreast.events import Listener, Working
from abreast.hardware.machine import Gpu, this_machine
from abreast.selection import Selection

SAMPLE_FRAMES = 256  # that show the targets' scale and classes, and feed the planner's trials
MOST_FRAME_BYTES = 64 * 2**20
WORTH_MORE_RENDERERS = 10.0  # seconds that one alone would still take

_SLOTS = 32
_TRIED_AGAIN = 2
_IN_ORDER = Timetable(batch_size=1, reuse=1, places=(0,))

_Drawn = tuple[Still, int, int]  # with its size in the ring, and its mark


def with_frames(
    selection: Selection,
    studio: Studio,
    seed: int,
    gpus: Sequence[Gpu],
    tell: Listener,
    *,
    to_score: bool = False,
) -> Selection:
    """If the data is a renderer: the selection with its opening, and the studio ready to go on from that."""
    opened = desks.Opened(desks.DATASET, False)
    if may_be_renderer(selection.data) and not Path(selection.data).exists():
        opened = studio.open(absolute_reference(selection.data), seed, gpus, tell, to_score=to_score)
    if selection.frames and opened.form != (was := opening_of(Path(selection.frames)).form):
        raise InputError(f"{selection.data} is not the renderer, a {was} one, that drew {selection.frames}.")
    if selection.frames or opened.form == desks.DATASET:
        return selection
    if selection.task == "tag":
        raise InputError(
            "--task tag needs stored images. Save the renderer's frames, and list them in a table."
        )
    val = _drawn_apart(selection, studio, gpus, tell)
    wanted = 0 if selection.val else selection.val_frames
    positions = range(wanted + SAMPLE_FRAMES * (not to_score))
    drawn, cost = _draw(studio, opened, positions, tell)
    if len(drawn) < (1 if to_score else 2):
        raise InputError(f"{selection.data} ended after {len(drawn)} frames, which is too few.")
    ended, (stills, sizes, marks) = len(drawn) < len(positions), zip(*drawn, strict=True)
    held_out = min(wanted, math.ceil(len(drawn) / (5 if ended and not to_score else 1)))
    # Where frames recur by nature, as in a scene with few states, that is no leak to guard against.
    is_guarded = opened.form != desks.REPLAYABLE and len(set(marks)) == len(marks)
    opening = Opening(
        form=opened.form,
        takes_rng=opened.takes_rng,
        frames=len(drawn),
        held_out=held_out,
        ended=ended,
        fingerprint=int(studio.desks.array[0, desks.FINGERPRINT]),
        largest_bytes=max(sizes),
        seconds=cost.seconds,
        cpu=cost.cpu,
        memory=studio.memory(),
        barred=marks[:held_out] if is_guarded else (),
    )
    frames = keep_frames(opening, {"val": val or stills[:held_out], "train": stills[held_out:]})
    return dataclasses.replace(selection, frames=str(frames), val="" if val else selection.val)


def changed_frames(frames: Path, studio: Studio, tell: Listener) -> str:
    """What differs when a replayable renderer is asked for some frames again: "targets" or "pixels"."""
    opening = opening_of(frames)
    if not opening.is_replayable:
        return ""
    studio.close()  # a fresh process shows up a scene that is built at random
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
    if not may_be_renderer(selection.val):
        return []
    with contextlib.closing(Studio(studio.pins)) as other:
        opened = other.open(absolute_reference(selection.val), 0, gpus, tell, to_score=True)
        if opened.form == desks.DATASET:
            return []
        if not (drawn := _draw(other, opened, range(selection.val_frames), tell)[0]):
            raise InputError(f"{selection.val} ended without a frame.")
        return [still for still, _, _ in drawn]


def _draw(
    studio: Studio, opened: desks.Opened, positions: range, tell: Listener
) -> tuple[list[_Drawn], Cost]:
    """With what one costs once the scene is built."""
    supply, early = _supply_of(studio, positions, 1), Cost()
    drawn, cores = list[_Drawn](), this_machine().usable_cores
    for each in map_ahead(_still, _frames(studio, supply, tell), min(cores, 8)):
        drawn.append(each)
        tell(Working("drawing the first frames", len(drawn), len(positions)))
        if len(drawn) == 1:
            early = supply.ring.cost
        is_slow = _mean_cost(supply.ring.cost, early).seconds * len(positions) > WORTH_MORE_RENDERERS
        if len(drawn) == _SLOTS // 2 and opened.form == desks.REPLAYABLE and is_slow:
            studio.draw(supply, studio.pins.renderers or min(max(2, cores), 4))
    return drawn, _mean_cost(supply.ring.cost, early)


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


def _still(frame: Frame) -> _Drawn:
    encoded = io.BytesIO()
    Image.fromarray(frame.pixels).save(encoded, "png", compress_level=1)
    return (encoded.getvalue(), frame.target), frame.pixels.size + len(frame.target), frame.mark
