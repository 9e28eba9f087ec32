"""Which column of a table is which, and what its cells mean."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from abreast.data.item import SPLIT_NAMES, Split
from abreast.data.sources.reading import Reading
from abreast.errors import InputError, did_you_mean
from abreast.events import Note

# The likelier first. Case, spaces and punctuation do not count.
USUAL_NAMES = {
    "image": (
        *(
            "image",
            "image/encoded",
            "path",
            "image_path",
            "file_path",
            "img_path",
            "file_name",
            "file",
            "img",
        ),
        *("image_file", "image_name", "image_bytes", "photo", "picture", "jpg", "png", "image_id"),
    ),
    "label": (
        *("label", "class", "class_name", "label_name", "category", "target", "labels", "fine_label", "cls"),
        *("class_id", "label_id", "image/class/synset", "image/class/text", "image/class/label"),
    ),
    "split": ("split", "subset", "set", "partition"),
}

# How spreadsheets and data frames write an empty cell. "None" is a usual name for a class, so it stays one.
_NO_VALUE = {"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "\\N", "<NA>", "-"}


@dataclass(frozen=True)
class Columns:
    image: int
    label: int
    split: int | None
    group: int | None


def plain_name(name: str) -> str:
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def names_for(role: str, reading: Reading) -> list[str]:
    given = getattr(reading.selection, f"{role}_column")
    return [plain_name(name) for name in ([given] if given else USUAL_NAMES[role])]


def find_columns(header: Sequence[str], origin: str, reading: Reading) -> Columns:
    selection, plain = reading.selection, [plain_name(name) for name in header]

    def find(names: Sequence[str], what: str, flag: str, given: str, needed: bool) -> int | None:
        present = [name for name in names if name in plain]
        if not present and (given or needed):
            wanted = f"named {given!r}.{did_you_mean(given, header)}" if given else f"for the {what}."
            listed = ", ".join(repr(name[:40]) for name in header[:20]) or "none"
            raise InputError(
                f"{origin} has no column {wanted} It has {listed}. Name the right one with {flag}."
            )
        if not present:
            return None
        found, *others = (plain.index(name) for name in present)
        if plain.count(present[0]) > 1:
            raise InputError(f"{origin} has two columns named {header[found]!r}. Rename one of them.")
        if others and not header[found].startswith("image/"):
            choice = f"{header[found]!r}, not from {header[others[0]]!r}"
            reading.tell(Note(f"The {what} is taken from the column {choice}. {flag} names another."))
        return found

    image, label, split = (
        find(names_for(role, reading), role, f"--{role}-column", getattr(selection, f"{role}_column"), needed)
        for role, needed in (("image", True), ("label", True), ("split", False))
    )
    assert image is not None
    assert label is not None
    groups = [plain_name(selection.group_by)] if selection.group_by else []
    return Columns(image, label, split, find(groups, "group", "--group-by", selection.group_by, False))


def refuse_groups(origin: str, reading: Reading) -> None:
    if reading.selection.group_by:
        raise InputError(f"--group-by names a column, and {origin} has none. List the images in a table.")


def label_text(value: Any) -> str:
    """A class's name; empty if there is none. 3, 3.0 and "3" are one class."""
    if isinstance(value, list | tuple) and len(value) <= 1:
        value = value[0] if value else None
    if isinstance(value, list | tuple | dict):
        raise ValueError(f"{str(value)[:40]} is several values, and an image can have only one class")
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    text = re.sub(r"\0|\x1b\[[0-9;]*m", "", text)  # padding of fixed-width exports; a terminal's colours
    text = unicodedata.normalize("NFC", " ".join(text.split()))
    return "" if text in _NO_VALUE else re.sub(r"^(-?\d+)[.,]00?$", r"\1", text)


def split_of(value: Any) -> Split:
    text = label_text(value).lower()
    if text and text not in SPLIT_NAMES:
        raise ValueError(
            f"the split {text[:40]!r} is not train, val or test; --split-column names its column"
        )
    return SPLIT_NAMES.get(text, Split.UNSAID)


def class_names(by_number: Mapping[int, str]) -> dict[str, str]:
    """Classes are told apart by name, and ImageNet has two that are called crane."""
    names = {
        str(number): unicodedata.normalize("NFC", str(name).strip()) for number, name in by_number.items()
    }
    uses = Counter(names.values())
    return {
        number: name if name and uses[name] == 1 else f"{name} ({number})" for number, name in names.items()
    }
