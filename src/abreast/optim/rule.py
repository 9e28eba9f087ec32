"""What an update rule is given, and what it keeps."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from abreast.recipe import Recipe


class Group(NamedTuple):
    weights: list[Tensor]
    gradients: list[Tensor]
    slots: list[list[Tensor]]
    counts: list[Tensor]  # of updates
    recipe: Recipe
    weight_decay: float


class Rule(NamedTuple):
    apply: Callable[[Group, float, Tensor | None], None]
    slots: tuple[str, ...]  # what it keeps of each weight, by the names that its framework gives them
    first_slot_starts: Callable[[Recipe], float] = lambda _: 0.0
    is_fused: bool = False  # its kernel reads the rate, and whether to skip, from the device
