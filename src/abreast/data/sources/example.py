"""tf.Example, whose schema is small enough to read straight from the protobuf wire format."""

import struct
from collections.abc import Iterator

Value = bytes | int | float

_VARINT, _BYTES = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def parse_example(payload: bytes) -> dict[str, list[Value]]:
    """Raises ValueError if it is no tf.Example."""
    features: dict[str, list[Value]] = {}
    for container in _messages(memoryview(payload), 1):
        for entry in _messages(container, 1):
            key = b"".join(_messages(entry, 1)).decode(errors="replace")
            features[key] = [value for feature in _messages(entry, 2) for value in _values(feature)]
    return features


def _values(feature: memoryview) -> Iterator[Value]:
    """Numbers may come packed or one by one, and here the two look alike."""
    for kind, listing in _fields(feature):
        for content in _messages(listing, 1):
            if kind == 1:
                yield bytes(content)
            elif kind == 2:
                if len(content) % 4:
                    raise ValueError("a list of floats is cut short")
                yield from struct.unpack(f"<{len(content) // 4}f", content)
            elif kind == 3:
                at = 0
                while at < len(content):
                    number, at = _varint(content, at)
                    yield (number + 2**63) % 2**64 - 2**63


def _messages(message: memoryview, wanted: int) -> Iterator[memoryview]:
    return (content for number, content in _fields(message) if number == wanted)


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    at = 0
    while at < len(message):
        tag, start = _varint(message, at)
        if tag & 7 == _VARINT:
            _, at = _varint(message, start)
        elif tag & 7 == _BYTES:
            length, start = _varint(message, start)
            at = start + length
        elif tag & 7 in _FIXED_SIZES:
            at = start + _FIXED_SIZES[tag & 7]
        else:
            raise ValueError("a field is of no known type")
        if at > len(message):
            raise ValueError("a field is cut short")
        yield tag >> 3, message[start:at]


def _varint(message: memoryview, start: int) -> tuple[int, int]:
    number = 0
    for place, byte in enumerate(message[start : start + 10]):
        number |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return number, start + place + 1
    raise ValueError("a number is cut short")
