"""Where files are kept that can be made again."""

import contextlib
import dataclasses
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

import platformdirs

from abreast.errors import InputError

PURPOSES = {
    "images": "decoded images",
    "spools": "unpacked archives and tables",
    "downloads": "data sets that were fetched by name",
    "plans": "what the planner's trials have measured",
    "sheets": "pictures from `abreast data`",
    "demo": "the demo's scenes",
    "trials": "scratch files of `abreast why`",
}


@dataclasses.dataclass(frozen=True)
class Part:
    name: str
    size: int


def cache_root() -> Path:
    return Path(os.environ.get("ABREAST_CACHE") or platformdirs.user_cache_dir("abreast")).absolute()


def cache_folder(purpose: str) -> Path:
    """Its first part is one of `PURPOSES`."""
    root = cache_root()
    try:
        # Private, because it holds copies of the user's images.
        (root / purpose).mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot write to the cache in {root} ({error.strerror}). Set ABREAST_CACHE to another folder."
        ) from None
    return root / purpose


def contents() -> list[Part]:
    return [Part(name, size) for name in PURPOSES if (size := _size(cache_root() / name))]


def clear(purposes: Iterable[str]) -> None:
    """Nothing else is touched: ABREAST_CACHE may name a folder that holds other things."""
    for folder in (cache_root() / purpose for purpose in purposes):
        try:
            if folder.exists():
                shutil.rmtree(folder)
        except OSError as error:
            raise InputError(f"Cannot clear {folder}: {error.strerror or error}.") from None


def _size(folder: Path) -> int:
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):  # a run may be at work in it
                size += os.lstat(os.path.join(parent, name)).st_size
    return size
