"""All that the engine knows of a task."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

from abreast.data.draws import Floats, Ints
from abreast.events import Metrics

Forward = Callable[..., Any]


class Task(Protocol):
    def loss(self, forward: Forward, inputs: Tensor, targets: Tensor, seed: int) -> Tensor:
        """The mean over one slice. Any random choice comes from `seed`."""

    def tally(self, outputs: Any, inputs: Tensor, targets: Tensor) -> Tensor:
        """Lines of numbers that say all that the metrics need to know of some images."""

    def metrics(self, tallies: Floats, images: int) -> Metrics:
        """From all the lines, in the order of the images."""

    def answers(self, outputs: Any, inputs: Tensor, rows: Ints) -> list[dict[str, Any]]:
        """What `predict` says of each image."""
