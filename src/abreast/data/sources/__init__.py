"""Where images come from. A source is a generator of items."""

from collections.abc import Iterator
from pathlib import Path

from abreast.data.item import Item
from abreast.data.sources.folder import read_folder
from abreast.errors import InputError


def read_source(data: str) -> Iterator[Item]:
    path = Path(data).expanduser()
    if not path.is_dir():
        cause = "is not a folder" if path.exists() else "does not exist"
        raise InputError(f"{data} {cause}. Give a folder that has one subfolder of images for each class.")
    return read_folder(path)


def lasting_name(data: str) -> str:
    """A name for `data` that still finds it from another working directory."""
    return str(Path(data).expanduser().resolve())
