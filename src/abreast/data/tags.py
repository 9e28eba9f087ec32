"""Tags as people write them down: listed in a cell, marked in columns, or a row for each.

What a cell means can depend on all the others, so this sees a whole source before it yields anything.
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator

import numpy as np

from abreast.data.index import Index
from abreast.data.item import Item, Split, Tags
from abreast.data.sources.reading import Reading
from abreast.data.targets import BLANK, MOST_VALUES, label_text
from abreast.errors import InputError
from abreast.events import Note

SEPARATORS = ";|,"  # the likelier first. Only a comma is also usual within a name
CLEARLY_REPEATED = 0.2  # share of images with several labels. Fewer may be mistakes


def holds_tags(index: Index, data: str) -> bool:
    """Whether what was read as classes is clearly tags. Where it could be either, it is refused."""
    names = index.label_names if index.task == "classify" else ()
    for separator in SEPARATORS:
        if example := next((name for name in names if separator in name), None):
            recurs = _parts_recur(names, separator)
            if recurs and separator != ",":
                return True
            if recurs or separator != ",":
                parts = " and ".join(map(repr, _parts(example, separator)[:3]))
                raise two_readings(data, f"{example[:60]!r} is one class", f"it is the tags {parts}")
    several = _images_with_several_labels(index) if names else Counter()
    if len(several) >= CLEARLY_REPEATED * (len(index) - several.total() + len(several)):
        return bool(several)
    if several:
        raise two_readings(
            data,
            f"each image has one class, and the {len(several):,} that are listed under several, such as "
            f"{next(iter(several))}, are mistakes",
            "those have several tags",
        )
    return False


def two_readings(data: str, as_classes: str, as_tags: str) -> InputError:
    return InputError(
        f"{data} can be read in two ways. With --task classify, {as_classes}. With --task tag, {as_tags}. "
        "Add the flag that is right."
    )


def settle_tags(items: Iterable[Item], data: str, reading: Reading) -> Iterator[Item]:
    """One item for each image. One of which nothing is known has no target."""
    images: dict[tuple[object, ...], tuple[Item, list[Tags]]] = {}
    for item in items:
        if isinstance(item.target, Tags):
            images.setdefault((item.place, item.split), (item, []))[1].append(item.target)
        else:
            yield item
    rows = [row for _, own in images.values() for row in own]
    listed = _split_cells({row.cell for row in rows}, len(rows) >= 1.2 * len(images), data, reading)
    meaning = _meaning_of_marks({mark for row in rows for mark in row.marks.values()}, data, reading)
    settled = [(item, _joined(own, listed, meaning, item)) for item, own in images.values()]

    counts = [(item.split, sum(mark == 1 for mark in tags.marks.values())) for item, tags in settled]
    tagged_splits = {split for split, count in counts if count}
    if not reading.selection.task and {count for split, count in counts if split in tagged_splits} == {1}:
        raise two_readings(data, "each image has exactly one class", "any other image may have several tags")
    if bare := sum(
        tags.lists_all and not tags.marks and item.split in tagged_splits for item, tags in settled
    ):
        reading.tell(
            Note(f"No tag is listed for {bare:,} images, so they count as having none. `?` says unknown.")
        )
    for item, tags in settled:
        # A test split with no tag at all is one whose answers are withheld.
        is_withheld = item.split == Split.TEST and item.split not in tagged_splits
        is_known = tags.lists_all or not all(map(math.isnan, tags.marks.values()))
        yield item._replace(target=tags if is_known and not is_withheld else "")


def _joined(rows: list[Tags], listed: dict[str, Tags], meaning: dict[float, float], item: Item) -> Tags:
    marks: dict[str, float] = {}
    parts = [*rows, *(listed[row.cell] for row in rows)]
    for name, written in (pair for part in parts for pair in part.marks.items()):
        mark = meaning.get(written, written)
        if marks.get(name, math.nan) + mark == 1:
            raise InputError(
                f"{item.name} is listed twice, with and without {name!r}. Remove one of the rows."
            )
        marks[name] = marks.get(name, mark) if math.isnan(mark) else mark
    if len(marks) > MOST_VALUES:
        raise InputError(f"{item.name} has {len(marks):,} tags, over the limit of {MOST_VALUES:,}.")
    return Tags(marks, lists_all=all(part.lists_all for part in parts))


def _meaning_of_marks(marks: Collection[float], data: str, reading: Reading) -> dict[float, float]:
    """Something must say no. Where 0 does, a blank and -1 are unknown."""
    others = [mark for mark in (BLANK, -1.0) if mark in marks]
    if 0 in marks or not others:
        return dict.fromkeys(others, math.nan)
    if others[1:]:
        raise InputError(
            f"{data} has no 0, and both blanks and -1. Either could mean that an image lacks a tag, and the "
            "other that nobody knows. Write 0 for the first."
        )
    reading.tell(
        Note(
            f"No cell says 0, so {'a blank' if BLANK in others else '-1'} means that an image lacks the tag."
        )
    )
    return {others[0]: 0.0}


def _split_cells(cells: set[str], rows_repeat: bool, data: str, reading: Reading) -> dict[str, Tags]:
    """Each cell's tags. `name?` says that this one is unknown, and `?` alone that all others are."""
    plain = {cell: _without_brackets(cell) for cell in cells}
    texts = set(plain.values())
    separator = reading.selection.tag_separator or _separator(texts, rows_repeat, data)
    known = {part for text in texts for part in _parts(text, separator)}

    def tags_of(text: str) -> Tags:
        names = _parts(text, separator)
        if not reading.selection.tag_separator:  # whoever typed some of the rows may have used another
            names = [piece for name in names for piece in _known_pieces(name, known)]
        marks = {name.rstrip("? "): math.nan if name.endswith("?") else 1.0 for name in names if name != "?"}
        return Tags(marks, lists_all="?" not in names)

    return {cell: tags_of(text) for cell, text in plain.items()}


def _separator(cells: set[str], rows_repeat: bool, data: str) -> str:
    for separator in SEPARATORS:
        is_within_names = separator == "," and rows_repeat and not _parts_recur(cells, separator)
        if any(separator in cell for cell in cells) and not is_within_names:
            return separator
    if not rows_repeat and _parts_recur(cells, " "):
        example = min(cell for cell in cells if " " in cell)
        raise InputError(
            f"{data} can be read in two ways. With --tag-separator ' ', {example[:60]!r} is several tags. "
            "With --tag-separator ';' it is one. Add the flag that is right."
        )
    return SEPARATORS[0]


def _known_pieces(name: str, known: set[str]) -> list[str]:
    pieces = [label_text(piece) for piece in re.split(f"[{SEPARATORS}]", name) if piece.strip()]
    return pieces if known.issuperset(pieces) else [name]


def _without_brackets(cell: str) -> str:
    """A list as pandas writes it."""
    if not (cell.startswith("[") and cell.endswith("]")):
        return cell
    return ";".join(
        "".join(found) for found in re.findall(r"""'([^']*)'|"([^"]*)"|([^,\s][^,]*)""", cell[1:-1])
    )


def _parts(cell: str, separator: str) -> list[str]:
    return [name for part in cell.split(separator) if (name := label_text(part))]


def _parts_recur(cells: Collection[str], separator: str) -> bool:
    """Tags come again in other company, and the parts of a name seldom do."""
    uses = Counter(part for cell in cells for part in set(_parts(cell, separator)))
    parts = [part for cell in cells if separator in cell for part in _parts(cell, separator)]
    return bool(parts) and 2 * sum(uses[part] > 1 for part in parts) >= len(parts)


def _images_with_several_labels(index: Index) -> Counter[str]:
    """How many each has, by its name."""
    order = np.lexsort((index.labels, index.keys))
    keys, labels = index.keys[order], index.labels[order]
    suspects = np.isin(index.keys, keys[1:][(keys[1:] == keys[:-1]) & (labels[1:] != labels[:-1])])
    pairs = dict.fromkeys((index.name(row), index.labels[row]) for row in np.flatnonzero(suspects).tolist())
    return Counter({name: count for name, count in Counter(name for name, _ in pairs).items() if count > 1})
