"""A row's cells -> its target."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from abreast.data.item import Box, Boxes, Item, Target
from abreast.data.sources.columns import Columns
from abreast.data.sources.reading import Reading
from abreast.data.targets import UNNAMED_OBJECT, TargetReader, is_number, label_text, number_in
from abreast.errors import InputError
from abreast.events import Note

ClassNames = Mapping[str, str] | None  # by their numbers


def confirmed(columns: Columns, sample: Sequence[Sequence[Any]], reading: Reading) -> Columns:
    """Of columns that may be a regression's targets, those that mostly hold numbers."""
    if not (columns.doubt and sample):
        return columns
    target, fractions, has_classes = {}, False, False
    for name, column in columns.target.items():
        cells = [part for row in sample for part in _parts(row[column]) if _is_filled(part)]
        numbers = [number_in(cell, name) for cell in cells if is_number(cell) and not isinstance(cell, bool)]
        if 2 * len(numbers) > len(cells):
            target[name] = column
            fractions |= any(number % 1 for number in numbers)
        else:
            has_classes |= 1 < len(set(map(str, cells))) <= len(cells) / 2
    # Whole numbers, or a few texts that repeat, may as well be classes under a name that is not a usual one.
    if not target or not ((fractions and not has_classes) or reading.selection.wanted_task):
        raise InputError(columns.doubt)
    reading.tell(Note(f"The targets are the columns {', '.join(target)}. --targets names others."))
    return dataclasses.replace(columns, target=target)


def target_reader(columns: Columns, names: ClassNames, reading: Reading) -> Callable[[Sequence[Any]], Target]:
    """It takes the cells of `columns.target`, and raises ValueError."""
    if not reading.labelled:
        return lambda _: ""
    if columns.task == "regress":
        reader = TargetReader(reading.selection)
        return lambda cells: reader.values(dict(zip(columns.target, cells, strict=True)))

    # A table has few different labels, and may have millions of rows.
    @functools.lru_cache(maxsize=2**16, typed=True)
    def named(value: Any) -> str:
        text = label_text(value)
        if names is None or text in ("", "-1"):
            return text if names is None else ""
        if text not in names:
            raise ValueError(f"the label {text} is not among the {len(names)} that have names")
        return names[text]

    def label_of(cell: Any) -> str:
        return named(label_text(cell) if isinstance(cell, list | dict) else cell)

    if columns.task == "detect":
        return lambda cells: _boxes(dict(zip(columns.target, cells, strict=True)), columns.box_form, label_of)
    return lambda cells: label_of(cells[0])


def joined_boxes(items: Iterable[Item]) -> Iterator[Item]:
    """A row for each box -> an item for each image. Where most lie within 1.5, they are fractions."""
    images: dict[tuple[object, ...], tuple[Item, list[Box]]] = {}
    for item in items:
        if isinstance(item.target, Boxes):
            images.setdefault((item.place, item.split), (item, []))[1].extend(item.target.boxes)
        else:
            yield item
    small = [max(box.corners) <= 1.5 for _, boxes in images.values() for box in boxes]
    fractions = 2 * sum(small) > len(small)
    for item, boxes in images.values():
        assert isinstance(item.target, Boxes)
        yield item._replace(target=item.target._replace(boxes=tuple(boxes), fractions=fractions))


def corners_of(form: str, a: float, b: float, c: float, d: float) -> tuple[float, ...]:
    if form == "centre":
        return a - c / 2, b - d / 2, a + c / 2, b + d / 2
    return (a, b, c, d) if form == "corners" else (a, b, a + c, b + d)


def _boxes(cells: dict[str, Any], form: str, label_of: Callable[[Any], str]) -> Boxes:
    """The cells hold one box's numbers, or lists with all of an image's."""
    sides = [[number_in(part, "a box's side") for part in _parts(cells[role])] for role in "abcd"]
    count = len(sides[0])
    labels = list(map(label_of, _parts(cells["label"]))) if "label" in cells else [UNNAMED_OBJECT] * count
    crowds = [label_text(part).lower() in ("1", "true", "yes") for part in _parts(cells.get("crowd"))]
    if {len(labels), *map(len, sides)} != {count}:
        raise ValueError("its lists of corners and classes differ in length")
    boxes = tuple(
        Box(label, corners_of(form, *numbers), crowd)
        for label, crowd, *numbers in zip(labels, crowds + [False] * count, *sides, strict=False)
        if not all(map(math.isnan, numbers))  # as in the row of an image that has no objects
    )
    size = [number_in(cells[side], side) for side in ("height", "width") if is_number(cells.get(side))]
    return Boxes(boxes, size=(size[0], size[1]) if len(size) == 2 else None)


def _parts(cell: Any) -> list[Any]:
    return cell if isinstance(cell, list) else [cell]


def _is_filled(cell: Any) -> bool:
    return isinstance(cell, list | dict) or label_text(cell) != ""
