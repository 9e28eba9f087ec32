"""Dataclass fields that describe and check themselves, so that a flag and a key in a file are one thing."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from abreast.errors import InputError, did_you_mean

# Takes a flag's text or a file's value. Raises ValueError with what it expected.
Reader = Callable[[Any], Any]

CALL = "the call"  # the origin of keyword arguments
GIVEN = "python:"  # stands in for an object that a Python caller gave
REFERENCE = re.compile(rf"(.+\.py:|{GIVEN})\w+")


@dataclasses.dataclass(frozen=True)
class Setting:
    read: Reader
    metavar: str
    help: str


def setting(read: Reader, metavar: str, help: str, default: Any = dataclasses.MISSING) -> Any:
    return dataclasses.field(default=default, metadata={"setting": Setting(read, metavar, help)})


def settings_of(owner: type) -> dict[str, Setting]:
    return {field.name: field.metadata["setting"] for field in dataclasses.fields(owner)}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def read_all(given: Mapping[str, Any], known: Mapping[str, Setting], origin: str = "") -> dict[str, Any]:
    """Check every value. `origin` names the file that they come from; without one they are flags."""
    values = {}
    for name, value in given.items():
        if name not in known:
            raise InputError(
                f"{origin if origin not in ('', CALL) else 'The call'} has an unknown setting "
                f"{name!r}.{did_you_mean(name, known)}"
            )
        try:
            values[name] = known[name].read(value)
        except ValueError as expected:
            where = f"{name} in {origin}" if origin else flag(name)
            raise InputError(f"{where} must be {expected}, not {value!r}.") from None
    return values


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("text")
    return value


def switch(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false")
    return value


def one_of(*options: str) -> Reader:
    def read(value: Any) -> str:
        if value not in options:
            raise ValueError("one of " + ", ".join(options))
        return str(value)

    return read


def own_or(*options: str) -> Reader:
    """Or the user's own function."""

    def read(value: Any) -> str:
        if value not in options and not REFERENCE.fullmatch(str(value)):
            raise ValueError(" or ".join(filter(None, (", ".join(options), "file.py:function"))))
        return str(value)

    return read


def whole(least: int, most: int = 10**12) -> Reader:
    def read(value: Any) -> int:
        if not re.fullmatch(r"[0-9]{1,20}", str(value)) or not least <= int(value) <= most:
            raise ValueError(f"a whole number from {least} to {most:,}")
        return int(value)

    return read


def number(wanted: str, accept: Callable[[float], bool]) -> Reader:
    def read(value: Any) -> float:
        try:
            parsed = float(str(value))
        except ValueError:
            parsed = math.nan
        if not (math.isfinite(parsed) and accept(parsed)):
            raise ValueError(wanted)
        return parsed

    return read


finite = number("a number", lambda x: True)
positive = number("a number above 0", lambda x: x > 0)
not_negative = number("a number, 0 or more", lambda x: x >= 0)
below_one = number("a number from 0 up to, but not, 1", lambda x: 0 <= x < 1)
up_to_one = number("a number above 0 and at most 1", lambda x: 0 < x <= 1)


def _repeated(read: Reader, count: int, separator: str, wanted: str) -> Reader:
    """`count` values, or one that stands for all of them."""

    def read_each(value: Any) -> tuple[Any, ...]:
        parts = list(value) if isinstance(value, list | tuple) else str(value).lower().split(separator)
        try:
            values = tuple(read(part) for part in parts)
        except ValueError:
            values = ()
        if len(values) not in (1, count):
            raise ValueError(wanted)
        return values * (count // len(values))

    return read_each


height_and_width = _repeated(whole(4, 8192), 2, "x", "a size such as 224 or 240x320, from 4 to 8192 a side")
three_numbers = _repeated(finite, 3, ",", "three numbers, one a channel")
three_positives = _repeated(positive, 3, ",", "three numbers above 0, one a channel")


def period(value: Any) -> str:
    """A number of steps, or a time. Either way as text, the time in seconds and ending in `s`."""
    match = re.fullmatch(r"([1-9][0-9]{0,11})|([0-9]{1,10}(?:\.[0-9]{1,3})?) ?(s|m|min|h)", str(value))
    if not match:
        raise ValueError("a number of steps, or a time such as 60s or 10m")
    return match[1] or f"{float(match[2]) * 60 ** 'smh'.index(match[3][0]):.14g}s"


def byte_size(value: Any) -> int:
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?([kmgt]?)i?b?", str(value).lower())
    if not match:
        raise ValueError("a size such as 500MB or 8GB")
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))


def names(value: Any) -> tuple[str, ...]:
    parts = value.split(",") if isinstance(value, str) else value
    if not isinstance(parts, list | tuple) or not all(isinstance(part, str) for part in parts):
        raise ValueError("names with commas between them")
    found = tuple(filter(None, map(str.strip, parts)))
    if len(set(found)) < len(found):
        raise ValueError("names that all differ")
    return found


def weights(value: Any) -> str:
    """As text, in one spelling, so that a recipe stays a flat list."""
    try:
        pairs = (part.rpartition("=") for part in names(value))
        found = {name.strip(): not_negative(weight) for name, _, weight in pairs}
    except ValueError:
        found = {"": 0.0}
    if "" in found:
        raise ValueError("names with weights of 0 or more, such as x=1,yaw=2")
    return ",".join(f"{name}={weight}" for name, weight in found.items())
