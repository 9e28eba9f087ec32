"""A tree of files -> items, the same whether it lies in a folder or in an archive."""

import json
from collections.abc import Iterator, Mapping

from abreast.data.decode import UnreadableError
from abreast.data.fetch import fetch
from abreast.data.item import Item, Place
from abreast.data.layout import is_image, read_layout
from abreast.data.sources.cifar import CIFAR_NAME, read_cifar
from abreast.data.sources.columns import USUAL_NAMES, label_text, refuse_groups
from abreast.data.sources.idx import IDX_NAME, read_idx
from abreast.data.sources.reading import Reading


def is_benchmark_file(path: str) -> bool:
    return bool(CIFAR_NAME.search(path) or IDX_NAME.search(path))


def read_tree(root: str, files: Mapping[str, Place], reading: Reading) -> Iterator[Item]:
    """`root` goes before a path to make its name in messages."""
    refuse_groups(root, reading)
    images = list(filter(is_image, files))
    others = {path for path in files if not is_image(path)}
    if any(map(CIFAR_NAME.search, others)):
        yield from read_cifar(root, files, reading)
        return
    if any(map(IDX_NAME.search, others)):
        yield from read_idx(root, files, reading)
        return
    layout = list(read_layout(images))
    # A .json beside an image is often about something else, so it speaks only where the folders do not.
    suffixes = (".cls",) if len({label for _, label, _ in layout} - {""}) > 1 else (".cls", ".json")
    notes = {path for path in others if path.endswith(suffixes)}
    labelled_by_notes = any(path.endswith(".cls") for path in notes)
    for path, (split, label, key) in zip(images, layout, strict=True):
        damage = ""
        if notes:
            try:
                note = next(filter(notes.__contains__, _notes_on(path, suffixes)), None)
                said = _label_in(note, files[note], reading) if note else ""
                label = said or ("" if labelled_by_notes else label)
            except (UnreadableError, ValueError, RecursionError) as error:
                damage = f"its label cannot be read: {error}"
        yield Item(root + path, files[path], label, split, key, damage)


def _notes_on(path: str, suffixes: tuple[str, ...]) -> list[str]:
    """WebDataset's rule: the files of one sample share their name up to its first dot."""
    folder, slash, name = path.rpartition("/")
    stems = (name.rpartition(".")[0], name.partition(".")[0])
    return [folder + slash + stem + suffix for suffix in suffixes for stem in stems]


def _label_in(note: str, place: Place, reading: Reading) -> str:
    text = fetch(place).decode("utf-8-sig")
    if note.endswith(".cls"):
        return label_text(text)
    fields = json.loads(text)
    names = [reading.selection.label_column] if reading.selection.label_column else USUAL_NAMES["label"]
    return next(
        (label_text(fields[name]) for name in names if isinstance(fields, dict) and name in fields), ""
    )
