"""`LabelCheck`: the images of a data set that deserve a second look, as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from abreast.data.audit import Copy

Label = str | list[str]  # a class, or an image's tags


@dataclass(frozen=True)
class Suspect:
    """An image whose label is likely to be wrong."""

    row: int  # in the index
    path: str
    split: str
    label: Label
    likely: Label
    score: float  # from 0.5, where both are as likely, to 1


@dataclass(frozen=True)
class Duplicate:
    """An image of one split, and its near-duplicate in an earlier one."""

    rows: tuple[int, int]
    images: tuple[Copy, Copy]
    similarity: float


@dataclass(frozen=True)
class LabelCheck:
    images: int  # whose labels were checked
    unchecked: int  # readable images with a label that too few others have
    suspects: Sequence[Suspect]  # the likeliest wrong label first
    duplicates: Sequence[Duplicate]  # the most alike first
    skipped: int = 0  # images whose features there was no time to compute

    def document(self) -> dict[str, Any]:
        """The keys that `eval --suspects --json` adds."""
        return {
            "checked": self.images,
            "suspects": [_without(vars(each), "row") for each in self.suspects],
            "duplicates": [
                {"images": list(map(vars, each.images)), "similarity": each.similarity}
                for each in self.duplicates
            ],
        }


def label_text(label: Label) -> str:
    return label if isinstance(label, str) else ", ".join(label) or "no tag"


def _without(fields: dict[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name != key}
