"""Pascal VOC: an XML file for each image."""

import os
import re
from xml.etree import ElementTree

from abreast.data.decode import UnreadableError
from abreast.data.item import Box, Boxes, Item, Place, Split, split_named
from abreast.data.sources.members import Tree, stem_of
from abreast.data.sources.reading import Reading
from abreast.data.targets import is_number, label_text, number_in
from abreast.events import Note

_SAMPLE = 20


def read_voc(tree: Tree, reading: Reading) -> list[Item]:
    paths = tree.with_suffix(".xml")
    if not any(_is_annotation(tree, path) for path in paths[:: len(paths) // _SAMPLE + 1]):
        return []
    listed, items = tree.listed_splits(), []
    for path in paths:
        if item := _item(tree, path):
            stem = stem_of(item.name if not item.damage else path[:-4])
            items.append(item._replace(split=listed.get(stem, item.split)))
    if listed and (unlisted := sum(not item.split for item in items)):
        reading.tell(
            Note(f"{unlisted:,} annotated images are in none of the lists of splits, and are not used.")
        )
        return [item for item in items if item.split]
    return (
        items if len({item.split for item in items}) > 1 else [i._replace(split=Split.UNSAID) for i in items]
    )


def _is_annotation(tree: Tree, path: str) -> bool:
    try:
        return "<bndbox" in tree.text(path)
    except UnreadableError:
        return False


def _item(tree: Tree, path: str) -> Item | None:
    split = split_named(os.path.dirname(path))
    try:
        if "<!ENTITY" in (text := tree.text(path)):  # they can expand without bound
            raise ValueError("it declares entities")
        # It is text by now, whatever its declaration says. Tools also write a path's & unescaped.
        root = ElementTree.fromstring(re.sub(r"&(?!#?\w+;)", "&amp;", re.sub(r"^\s*<\?xml[^>]*>", "", text)))
        if root.tag != "annotation":
            return None
        boxes = tuple(map(_box, root.findall("object")))
    except (UnreadableError, ElementTree.ParseError, ValueError) as error:
        return Item(tree.root + path, Place(""), split=split, damage=f"it is not sound VOC: {error}")
    # The name inside is often that from before the files were renamed, and may now be another image's.
    own = path[: -len(".xml")]
    name = own if tree.has_image(own) else (root.findtext("filename") or own).strip()
    if not (found := tree.find_image(name, path)):
        return Item(tree.root + path, Place(""), split=split, damage=tree.lack_of(name))
    sides = [root.findtext(f"size/{side}") for side in ("height", "width")]
    size = (number_in(sides[0], ""), number_in(sides[1], "")) if all(map(is_number, sides)) else None
    return Item(
        tree.root + found, tree.files[found], Boxes(boxes, size=size), split, found.rpartition("/")[2]
    )


def _box(element: ElementTree.Element) -> Box:
    corners = (
        number_in(element.findtext(f"bndbox/{side}"), side) for side in ("xmin", "ymin", "xmax", "ymax")
    )
    return Box(
        label_text(element.findtext("name")), tuple(corners), label_text(element.findtext("difficult")) == "1"
    )
