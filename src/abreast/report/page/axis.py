"""From values to pixels, with round ticks."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self


def number(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if max(size, 1e4) <= abs(value) < 1e12:
            return f"{value / size:.7g}{suffix}"
    return f"{value:,.7g}"


def percent(value: float) -> str:
    return f"{100 * value:.4g}%"


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    title: str = ""
    text: Callable[[float], str] = number
    step: float = 0.0  # between ticks; else a round one

    @classmethod
    def over(cls, values: Iterable[float], title: str = "", text: Callable[[float], str] = number) -> Self:
        """Out to the next tick on each side."""
        finite = list(filter(math.isfinite, values)) or [0.0]
        low, high = min(finite), max(finite)
        if high - low <= 1e-9 * abs(high):
            high = low + (abs(low) / 10 or 1)
        step = round_step(high - low)
        return cls(
            math.floor(low / step + 1e-9) * step, math.ceil(high / step - 1e-9) * step, title, text, step
        )

    @classmethod
    def counting(cls, high: float, title: str) -> Self:
        return cls(0, max(1, high), title, step=max(1, round_step(max(1, high))))

    def share(self, value: float) -> float:
        return (value - self.low) / (self.high - self.low)

    @property
    def ticks(self) -> list[float]:
        step = self.step or round_step(self.high - self.low)
        first, last = math.ceil(self.low / step - 1e-6), math.floor(self.high / step + 1e-6)
        return [n * step for n in range(first, last + 1)]


def round_step(span: float, most_steps: int = 6) -> float:
    unit = 10.0 ** math.floor(math.log10(span / most_steps))
    return next((unit * n for n in (1, 2, 5) if span <= unit * n * most_steps), unit * 10)
