"""What every source yields: where one image's bytes are, and what is known about it."""

import enum
import re
from typing import NamedTuple

WHOLE_FILE = -1


class Split(enum.IntEnum):
    UNSAID = 0
    TRAIN = 1
    VAL = 2
    TEST = 3


SPLIT_NAMES = {
    "train": Split.TRAIN,
    "training": Split.TRAIN,
    "val": Split.VAL,
    "valid": Split.VAL,
    "validation": Split.VAL,
    "dev": Split.VAL,
    "test": Split.TEST,
    "testing": Split.TEST,
}


_IN_FILE_NAMES = SPLIT_NAMES | {
    "trainval": Split.TRAIN,
    "eval": Split.VAL,
    "minival": Split.VAL,
    "testdev": Split.TEST,
}


def split_named(path: str) -> Split:
    """By the last word in it that names one."""
    words = reversed(re.findall("train[_-]?val(?![a-z])|[a-z]+", path.lower()))
    return next(filter(None, (_IN_FILE_NAMES.get(re.sub("[_-]", "", word)) for word in words)), Split.UNSAID)


class Packing(enum.IntEnum):
    PLAIN = 0
    ZIPPED = 1  # the offset is that of a zip member's own header
    ASKED = 2  # the file is a `file.py:function` with a split, the offset a position in its Dataset


class Place(NamedTuple):
    file: str
    offset: int = 0
    size: int = WHOLE_FILE
    packing: Packing = Packing.PLAIN
    checksum: int = 0


class Box(NamedTuple):
    label: str
    corners: tuple[float, ...]  # left, top, right, bottom
    crowd: bool = False  # finding it is neither rewarded nor punished


class Boxes(NamedTuple):
    """As an annotation gives them. Once `settle_boxes` has seen the image, they are in its upright pixels."""

    boxes: tuple[Box, ...] = ()
    fractions: bool = False  # of the image's sides, and not pixels
    size: tuple[float, float] | None = None  # height and width
    classes: tuple[str, ...] = ()  # all that the source declares, whether or not they occur
    ignores_exif: bool = False  # the format is known to


class Tags(NamedTuple):
    """As a source gives them. Once `settle_tags` has seen them all, each is 1, 0, or NaN for unknown."""

    marks: dict[str, float]
    cell: str = ""  # that lists some, and is yet to be split
    lists_all: bool = True  # so that the image lacks any other. Else those are unknown


Values = dict[str, float]  # NaN where one is missing
Target = str | Tags | Values | Boxes  # an empty class is none

TARGET_KINDS: dict[str, type] = {"classify": str, "tag": Tags, "regress": dict, "detect": Boxes}
_TASKS = {kind: task for task, kind in TARGET_KINDS.items()}


def task_of(target: Target) -> str:
    return _TASKS.get(type(target), "classify")


class Item(NamedTuple):
    name: str  # how messages speak of it
    place: Place
    target: Target = ""
    split: Split = Split.UNSAID
    key: str = ""  # decides its side of a holdout, so it must not change when the data moves or grows
    damage: str = ""  # why it cannot be used, where listing it has already shown that
