"""Train image models on every device you have, and see where every second went."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from abreast.errors import InputError, RunError
    from abreast.events import Saved, Scored, Stepped
    from abreast.library.loading import load
    from abreast.library.run import Run
    from abreast.library.training import resume, train
    from abreast.placement import Placement
    from abreast.placing.place import place

__all__ = [
    "InputError",
    "Placement",
    "Run",
    "RunError",
    "Saved",
    "Scored",
    "Stepped",
    "load",
    "place",
    "resume",
    "train",
]
__version__ = "0.1.0"

# Each is imported when it is first used: torch takes seconds, and the command does without it.
_MODULES = {
    **dict.fromkeys(("InputError", "RunError"), "errors"),
    **dict.fromkeys(("Saved", "Scored", "Stepped"), "events"),
    **dict.fromkeys(("resume", "train"), "library.training"),
    "Run": "library.run",
    "load": "library.loading",
    "Placement": "placement",
    "place": "placing.place",
}


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'abreast' has no attribute {name!r}")
    if "library" in _MODULES[name] and (
        refusal := importlib.import_module("abreast.errors").platform_refusal()
    ):
        raise refusal
    return getattr(importlib.import_module(f"abreast.{_MODULES[name]}"), name)
