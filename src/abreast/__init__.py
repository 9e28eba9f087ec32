"""Train image models on every device you have, and see where every second went."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from abreast.errors import InputError
    from abreast.placement import Placement
    from abreast.placing.place import place

__all__ = ["InputError", "Placement", "place"]
__version__ = "0.1.0"

# Each is imported when it is first used: torch takes seconds, and the command does without it.
_MODULES = {"InputError": "errors", "Placement": "placement", "place": "placing.place"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'abreast' has no attribute {name!r}")
    return getattr(importlib.import_module(f"abreast.{_MODULES[name]}"), name)
