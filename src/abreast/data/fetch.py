"""A place -> the bytes that are there."""

import os
import struct
import zlib
from typing import BinaryIO

from abreast.data import user_dataset
from abreast.data.decode import MAX_FILE_BYTES, UnreadableError, too_large
from abreast.data.item import WHOLE_FILE, Packing, Place

_ZIP_HEADER = struct.Struct("<8xH16xHH")  # method, and the lengths of the two fields before the content


def fetch(place: Place, *, start_only: int | None = None, limit: int = MAX_FILE_BYTES) -> bytes:
    """With `start_only`, it may stop after so many bytes."""
    if place.packing == Packing.ASKED:
        return user_dataset.image_at(place)
    try:
        with open(place.file, "rb", 0, opener=_without_waiting) as file:
            size = os.fstat(file.fileno()).st_size if place.size == WHOLE_FILE else place.size
            if size > limit:
                raise too_large(size, limit)
            if place.packing == Packing.ZIPPED:
                return _unzip(file, place)
            return os.pread(file.fileno(), min(size, start_only or size), place.offset)
    except OSError as error:
        raise UnreadableError(error.strerror or str(error)) from None
    except (ValueError, struct.error, zlib.error) as error:
        raise UnreadableError(f"damaged: {error}") from None


def _without_waiting(path: str, flags: int) -> int:
    """Or a named pipe among the images would hang the run."""
    return os.open(path, flags | os.O_NONBLOCK)


def _unzip(file: BinaryIO, place: Place) -> bytes:
    """Without `zipfile`, which would hold the whole directory as objects in every replica."""
    method, *lengths = _ZIP_HEADER.unpack(os.pread(file.fileno(), _ZIP_HEADER.size, place.offset))
    content = os.pread(file.fileno(), place.size, place.offset + _ZIP_HEADER.size + sum(lengths))
    if method:
        content = zlib.decompressobj(-zlib.MAX_WBITS).decompress(content, MAX_FILE_BYTES)
    if zlib.crc32(content) != place.checksum:
        raise UnreadableError("damaged: it does not match its checksum in the archive")
    return content
