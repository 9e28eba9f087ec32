"""tf.Example."""

import struct
from collections.abc import Iterator

from abreast.data.sources.wire import fields, integers, joined, messages

Value = bytes | int | float


def parse_example(payload: bytes) -> dict[str, list[Value]]:
    """Raises ValueError if it is no tf.Example."""
    features: dict[str, list[Value]] = {}
    for container in messages(memoryview(payload), 1):
        for entry in messages(container, 1):
            key = bytes(joined(entry, 1)).decode(errors="replace")
            features[key] = [value for feature in messages(entry, 2) for value in _values(feature)]
    return features


def _values(feature: memoryview) -> Iterator[Value]:
    for kind, listing in fields(feature):
        if kind == 1:
            yield from map(bytes, messages(listing, 1))
        elif kind == 2:
            if len(content := joined(listing, 1)) % 4:
                raise ValueError("a list of floats is cut short")
            yield from struct.unpack(f"<{len(content) // 4}f", content)
        elif kind == 3:
            yield from integers(listing, 1)
