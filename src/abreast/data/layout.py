"""What a tree of files says about its images: `[split/]class/.../image`, under any wrapping folders."""

import unicodedata
from collections.abc import Iterator, Sequence

from abreast.data.item import SPLIT_NAMES, Split

# HEIC and JPEG XL cannot be decoded. They are listed so that they get reported, not passed over.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".jp2", ".avif", ".heic", ".heif", ".jxl"),
)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def read_layout(paths: Sequence[str]) -> Iterator[tuple[Split, str, str]]:
    """For each relative path, with forward slashes: its split, its class, and the path from the class on.

    The class is empty where an image lies outside the class folders.
    """
    skip = len(_wrapping(paths))
    tops = {path[skip:].partition("/")[0] for path in paths if "/" in path[skip:]}
    splits = {top: SPLIT_NAMES[top.lower()] for top in tops if top.lower() in SPLIT_NAMES}
    # A class may be called "train". Split folders hold folders, or have no other kind beside them.
    nested = any(path[skip:].count("/") > 1 and path[skip:].partition("/")[0] in splits for path in paths)
    has_splits = bool(splits) and (nested or len(splits) == len(tops))
    for path in paths:
        # macOS spells é as two code points, and other systems as one.
        rest, split = unicodedata.normalize("NFC", path[skip:]), Split.UNSAID
        if has_splits:
            top, _, below = rest.partition("/")
            split = splits.get(top, Split.UNSAID)
            if not split:
                yield split, "", rest
                continue
            rest = below
        yield split, rest.rpartition("/")[0].partition("/")[0], rest


def _wrapping(paths: Sequence[str]) -> str:
    """The folders that hold everything and say nothing, as an archive's top folder does."""
    prefix = ""
    while paths:
        top = paths[0][len(prefix) :].partition("/")[0]
        inside = f"{prefix}{top}/"
        if top.lower() in SPLIT_NAMES or not all(path.startswith(inside) for path in paths):
            break
        if not any("/" in path[len(inside) :] for path in paths):
            break  # it is the only class
        prefix = inside
    return prefix
