"""CRC-32C, which processors compute at the speed of memory."""

import functools
from pathlib import Path

import google_crc32c


def file_crc(path: Path) -> str:
    with path.open("rb", buffering=0) as file:
        chunks = iter(functools.partial(file.read, 2**18), b"")
        return f"{functools.reduce(google_crc32c.extend, chunks, 0):08x}"


def masked_crc(content: bytes) -> int:
    """As TFRecords and TensorBoard's files have it."""
    crc: int = google_crc32c.value(content)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
