"""All that the engine knows of a task."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

from abreast.events import Metrics

Forward = Callable[[Tensor], Tensor]


class Task(Protocol):
    def loss(self, forward: Forward, inputs: Tensor, targets: Tensor, seed: int) -> Tensor:
        """The mean over one slice. Any random choice comes from `seed`."""

    def tally(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Sums over some images, which can be added to those over others. Also for no images."""

    def metrics(self, tally: list[float], images: int) -> Metrics: ...

    def answers(self, outputs: Tensor) -> list[dict[str, Any]]:
        """What `predict` says of each image."""
