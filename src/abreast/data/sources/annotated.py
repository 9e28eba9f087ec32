"""Images with boxes, known by the layout of their folder or archive. A new form is one line in `FORMS`."""

import dataclasses
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

from abreast.data.decode import UnreadableError
from abreast.data.fetch import fetch
from abreast.data.item import WHOLE_FILE, Item, Split, split_named
from abreast.data.sources.coco import read_coco
from abreast.data.sources.columns import box_columns
from abreast.data.sources.members import Tree
from abreast.data.sources.reading import Reading
from abreast.data.sources.text_table import TITLE_LINES, read_text_table
from abreast.data.sources.voc import read_voc
from abreast.data.sources.yolo import read_yolo
from abreast.errors import InputError
from abreast.events import Event, Note

_MOST_TABLES = 100  # that are looked into


def _read_tables(tree: Tree, reading: Reading) -> list[Item]:
    paths = [
        path for path in tree.with_suffix(".csv", ".tsv")[:_MOST_TABLES] if _has_boxes(tree, path, reading)
    ]
    paths = list(filter(split_named, paths)) or paths
    if len(paths) > 1 and not split_named(paths[0]):
        raise InputError(f"{tree.root} has several tables of boxes, such as {paths[0]}. Give one as DATA.")
    items = []
    with tempfile.TemporaryDirectory() as folder:
        for path in paths:
            place = tree.files[path]
            file = Path(place.file)
            if place.size != WHOLE_FILE:
                (file := Path(folder, os.path.basename(path))).write_bytes(fetch(place))
            split = split_named(path) if len(paths) > 1 else Split.UNSAID
            own = read_text_table(file, dataclasses.replace(reading, tree=tree), tree.root + path)
            items += [item._replace(split=item.split or split) for item in own]
    return items


def _has_boxes(tree: Tree, path: str, reading: Reading) -> bool:
    try:
        start = fetch(tree.files[path], start_only=2**16).replace(b"\0", b"").decode("ascii", "ignore")
    except UnreadableError:
        return False
    found = (box_columns(re.split("[,;\t|]", line)) for line in start.splitlines()[:TITLE_LINES])
    # x, y, width and height may as well be the targets of a regression, which the table's reader decides.
    return any(box and (box[0] == "corners" or reading.selection.task) for box in found)


FORMS: dict[str, Callable[[Tree, Reading], list[Item]]] = {
    "COCO JSON": read_coco,
    "VOC XML": read_voc,
    "YOLO text": read_yolo,
    "CSV": _read_tables,
}


def read_annotated(tree: Tree, reading: Reading) -> list[Item]:
    """Of several forms, the first that says which images are for validation; else the first. Or nothing."""
    if reading.selection.wanted_task not in ("", "detect") or not tree.images:
        return []
    found = {}
    for form, read in FORMS.items():
        events: list[Event] = []
        if items := read(tree, dataclasses.replace(reading, tell=events.append)):
            found[form] = items, events
            if len({max(item.split, Split.TRAIN) for item in items}) > 1:
                break
    else:
        form = next(iter(found), "")
    if len(found) > 1:
        reading.tell(
            Note(f"{tree.root} has boxes as {' and as '.join(found)}. They are read from the {form}.")
        )
    items, events = found.get(form, ([], []))
    for event in events:
        reading.tell(event)
    if items and reading.selection.group_by and form != "CSV":
        raise InputError(f"--group-by names a column, and {form} has none. List the boxes in a table.")
    return items
