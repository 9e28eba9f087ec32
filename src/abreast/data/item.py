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


class Item(NamedTuple):
    name: str  # how messages speak of it
    file: str
    offset: int = 0
    size: int = WHOLE_FILE
    label: str = ""
    split: Split = Split.UNSAID
    key: str = ""  # decides its side of a holdout, so it must not change when the data moves or grows
