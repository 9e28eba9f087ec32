"""A model may return several things, and one of them is its answer."""

from collections.abc import Mapping
from typing import Any


def main_output(outputs: Any) -> Any:
    """The first of a tuple, a list or a dict; but a dict's `logits`, if it has those."""
    if isinstance(outputs, Mapping) and outputs:
        return outputs.get("logits", next(iter(outputs.values())))
    return outputs[0] if isinstance(outputs, tuple | list) and outputs else outputs
