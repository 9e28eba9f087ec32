"""One place where time may be going, and the look that finds it."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from abreast.diagnosis.finding import Finding, flags_text
from abreast.diagnosis.observed import Observed

LEAST_SHARE = 0.15  # of a run. Every run loses a little everywhere, and that is no finding
LEAST_GAIN = 1.05


class Suspect(NamedTuple):
    lost: float  # seconds
    finding: Finding


Look = Callable[[Observed], Iterator[Suspect]]


def with_flags(
    phase: str,
    text: str,
    settings: dict[str, Any],
    why: str,
    gain: float | None,
    *,
    changes_recipe: bool = False,
) -> Finding:
    why += "; --steps takes the place of any --epochs" * ("steps" in settings)
    return Finding(phase, text, f"{flags_text(settings)}: {why}.", gain, settings, changes_recipe)
