"""Protocol buffers as they are stored, for schemas too small to need their compiler. All raise ValueError."""

from collections.abc import Iterator

_VARINT, _BYTES = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def integers(message: memoryview, wanted: int) -> Iterator[int]:
    """They may come packed or one by one, and here the two look alike."""
    for content in messages(message, wanted):
        at = 0
        while at < len(content):
            number, at = varint(content, at)
            yield (number + 2**63) % 2**64 - 2**63


def integer(message: memoryview, wanted: int) -> int:
    """A field that is zero is left out."""
    return next(integers(message, wanted), 0)


def joined(message: memoryview, wanted: int) -> memoryview:
    parts = list(messages(message, wanted))
    return parts[0] if len(parts) == 1 else memoryview(b"".join(parts))


def messages(message: memoryview, wanted: int) -> Iterator[memoryview]:
    return (content for number, content in fields(message) if number == wanted)


def fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    at = 0
    while at < len(message):
        tag, start = varint(message, at)
        if tag & 7 == _VARINT:
            _, at = varint(message, start)
        elif tag & 7 == _BYTES:
            length, start = varint(message, start)
            at = start + length
        elif tag & 7 in _FIXED_SIZES:
            at = start + _FIXED_SIZES[tag & 7]
        else:
            raise ValueError("a field is of no known type")
        if at > len(message):
            raise ValueError("a field is cut short")
        yield tag >> 3, message[start:at]


def varint(message: memoryview, start: int) -> tuple[int, int]:
    number = 0
    for place, byte in enumerate(message[start : start + 10]):
        number |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return number, start + place + 1
    raise ValueError("a number is cut short")
