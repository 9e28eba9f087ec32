"""What the launcher can ask of a replica. Plain data: the launcher itself never imports torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from abreast.data.cache import CacheShare
from abreast.data.dataset import Dataset
from abreast.engine.pulse import Pulses
from abreast.events import Scored
from abreast.hardware.machine import Machine
from abreast.ledger import Ledger
from abreast.models.facts import ModelFacts, ModelSpec
from abreast.plan import Plan
from abreast.recipe import Recipe

Answer = TypeVar("Answer")


class Order(Generic[Answer]):
    """Each kind of order names the type of its answer."""


@dataclass(frozen=True)
class Inspect(Order[Machine]):
    """Add what only torch can tell about the machine."""

    machine: Machine
    look_for_gpus: bool


@dataclass(frozen=True)
class Describe(Order[ModelFacts]):
    spec: ModelSpec


@dataclass(frozen=True)
class Listen(Order[int]):
    """Open the place where the replicas meet, and answer with its port."""

    port: int


@dataclass(frozen=True)
class DrawSheet(Order[bytes]):
    recipe: Recipe
    dataset: Dataset


@dataclass(frozen=True)
class Work:
    plan: Plan
    recipe: Recipe
    dataset: Dataset
    cache: CacheShare | None = None
    weights: Path | None = None  # None starts afresh


@dataclass(frozen=True)
class Prepare(Order[None]):
    """Take a seat, meet the others and build the model."""

    work: Work
    port: int
    pulses: Pulses


@dataclass(frozen=True)
class Trained:
    loss: float
    scored: Scored | None
    images_per_second: float
    ledger: Ledger


@dataclass(frozen=True)
class Train(Order[Trained]):
    run: Path
    weights: Path
    began: float  # by `time.time`; all since then is start-up


@dataclass(frozen=True)
class Score(Order[Scored | None]):
    """None if there was no readable image."""


@dataclass(frozen=True)
class Predict(Order[dict[int, dict[str, Any]]]):
    """Answers by row, for this replica's share."""


@dataclass(frozen=True)
class Done:
    answer: Any
