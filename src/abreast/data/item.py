"""What every source yields: where one image's bytes are, and what is known about it."""

import enum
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


class Item(NamedTuple):
    name: str  # how messages speak of it
    place: Place
    label: str = ""
    split: Split = Split.UNSAID
    key: str = ""  # decides its side of a holdout, so it must not change when the data moves or grows
    damage: str = ""  # why it cannot be used, where listing it has already shown that
