"""The order to go over the validation images and say what the model makes of each."""

from dataclasses import dataclass

from abreast.data.draws import Floats
from abreast.engine.orders import Order


@dataclass(frozen=True)
class Examine(Order[list[Floats]]):
    """The answer is lines of numbers for this replica's share. Each begins with its image's row.

    classify: the likeliest class, its probability, and that of the true class.
    regress: the values, in the targets' own units.
    detect: corners, class and score of each box; and for each image one line whose class is negative.
    """
