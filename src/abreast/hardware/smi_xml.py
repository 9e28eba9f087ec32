"""What `nvidia-smi -q -x` prints."""

import re
from collections.abc import Iterator
from xml.etree import ElementTree

from abreast.hardware.cards import Card, User
from abreast.hardware.smi_text import MIB

_START, _END = "<nvidia_smi_log>", "</nvidia_smi_log>"
_SLOWDOWN = re.compile(r"clocks_(throttle|event)_reason_\w*slowdown")


def read_xml(text: str) -> Iterator[Card]:
    """The last log in the text. Raises ValueError if that is not whole."""
    if _START not in text:
        return
    # Starting at the root element leaves out the document type, and with it any entities to expand.
    log, end, _ = text[text.rindex(_START) :].partition(_END)
    try:
        # nvidia-smi does not escape an ampersand in a program's name.
        root = ElementTree.fromstring(re.sub(r"&(?!(amp|lt|gt|quot|apos|#\d+);)", "&amp;", log) + end)
    except ElementTree.ParseError as error:
        raise ValueError(f"its XML is cut short or damaged ({error})") from None
    # Cards come in the order of their indices. `minor_number` is that of a file in /dev, and may differ.
    for index, gpu in enumerate(root.findall("gpu")):
        busy = _number(gpu, "utilization/gpu_util")
        reasons = [_text(reason, ".") for reason in gpu.iter() if _SLOWDOWN.fullmatch(reason.tag)]
        yield Card(
            index,
            name=_text(gpu, "product_name") or None,
            uuid=_text(gpu, "uuid") or None,
            memory=_number(gpu, "fb_memory_usage/total", MIB),
            memory_used=_number(gpu, "fb_memory_usage/used", MIB),
            busy=None if busy is None else busy / 100,
            lanes=_number(gpu, ".//current_link_width"),
            most_lanes=_number(gpu, ".//max_link_width"),
            generation=_number(gpu, ".//max_link_gen"),
            throttled="Active" in reasons if reasons else None,
            users=tuple(map(_user, gpu.findall("processes/process_info"))),
        )


def _user(process: ElementTree.Element) -> User:
    return User(
        _number(process, "pid") or 0,
        _text(process, "process_name"),
        _number(process, "used_memory", MIB),
        graphics=_text(process, "type") == "G",
    )


def _text(element: ElementTree.Element, path: str) -> str:
    return element.findtext(path, "").strip()


def _number(element: ElementTree.Element, path: str, unit: int = 1) -> int | None:
    digits = re.match(r"[0-9]{1,12}", _text(element, path))
    return int(digits[0]) * unit if digits else None
