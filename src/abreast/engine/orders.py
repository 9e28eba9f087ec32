"""What the launcher can ask of a replica. Plain data: the launcher itself never imports torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from abreast.data.cache import CacheShare
from abreast.data.dataset import Dataset
from abreast.data.draws import Floats
from abreast.data.live.supply import Supply
from abreast.engine.pulse import Pulses
from abreast.events import Accounted, Scored
from abreast.hardware.machine import Gpu
from abreast.hardware.membership import Membership
from abreast.ledger import Loading, Span
from abreast.models.exported import Exported
from abreast.models.facts import ModelFacts, ModelSpec
from abreast.plan import Habits, Plan
from abreast.recipe import Recipe
from abreast.runs.folder import Run
from abreast.tasks.goal import Calibrated

Answer = TypeVar("Answer")


class Order(Generic[Answer]):
    """Each kind of order names the type of its answer."""


@dataclass(frozen=True)
class Wake(Order[None]):
    """Answer once you are ready for orders."""


@dataclass(frozen=True)
class FindGpus(Order[tuple[Gpu, ...]]):
    pass


@dataclass(frozen=True)
class Describe(Order[ModelFacts]):
    spec: ModelSpec


@dataclass(frozen=True)
class DrawSheet(Order[bytes]):
    recipe: Recipe
    dataset: Dataset


@dataclass(frozen=True)
class Venue:
    """Where replicas find each other."""

    host: str
    port: int
    interface: str  # that their traffic takes
    round: str = ""  # keeps one group's keys from an earlier one's


@dataclass(frozen=True)
class Listen(Order[Venue]):
    """Open a venue on the loopback interface."""

    port: int


@dataclass(frozen=True)
class Convene(Order[tuple[Venue, list[Any]]]):
    """Find the other machines, and swap introductions with them. Those travel as JSON."""

    membership: Membership
    introduction: Any


@dataclass(frozen=True)
class Meet(Order[bool]):
    """Leave the last group, and join a new one if there is a seat. The answer is whether its links work."""

    plan: Plan
    machine: int
    venue: Venue
    pulses: Pulses


@dataclass(frozen=True)
class Work:
    plan: Plan
    recipe: Recipe
    dataset: Dataset
    cache: CacheShare | None = None
    weights: Path | None = None  # a model or a checkpoint; None starts afresh
    source: int = 0  # the replica on whose machine that file is


@dataclass(frozen=True)
class Prepare(Order[None]):
    """Build the model."""

    work: Work


@dataclass(frozen=True)
class BeginTrials(Order[None]):
    images: int  # of the first that will be timed


class Trial(Order[Answer]):
    """These come after `BeginTrials`."""


@dataclass(frozen=True)
class StepTimes:
    """One replica's seconds in each step of a trial."""

    first: float  # the whole of an untimed step before the others
    slices: list[float]
    update: list[float]
    meeting: list[float]


@dataclass(frozen=True)
class TimeSteps(Trial[StepTimes]):
    """Steps that change no weight, with one slice of `images` real images for each replica."""

    plan: Plan
    images: int


@dataclass(frozen=True)
class TimeBlocks(Trial[list[float]]):
    """The seconds that each takes for a slice, forward and backward."""

    plan: Plan
    blocks: tuple[tuple[str, ...], ...]


@dataclass(frozen=True)
class Compare(Trial[tuple[float, float]]):
    """The relative errors of one plan's outputs and gradient, with another's taken as the truth."""

    plan: Plan
    truth: Plan
    images: int


@dataclass(frozen=True)
class TimeInput(Trial[tuple[Loading, float, float]]):
    """What one image costs to load at first, and its seconds once it is cached: on one thread, and on all."""


@dataclass(frozen=True)
class Trained:
    rank: int
    steps: int
    stopped: bool  # by a signal, before the end
    loss: float
    scored: Scored | None
    tested: Scored | None
    accounted: Accounted
    spans: list[Span]
    memory: int = 0  # the most that it has taken beyond an idle replica's


@dataclass(frozen=True)
class Train(Order[Trained]):
    run: Path | None  # None if another launcher writes this folder
    habits: Habits
    began: float  # by `time.time`; all since then is start-up
    step: int = 0  # of the checkpoint that the work was prepared from
    supply: Supply | None = None  # of a renderer's frames


@dataclass(frozen=True)
class Score(Order[Scored | None]):
    """The answer is None if there was no readable image."""

    step: int
    weights: Path | None = None  # in place of those that the work was prepared with
    board: Path | None = None  # the run whose TensorBoard curves get the score


@dataclass(frozen=True)
class Examine(Order[list[Floats]]):
    """The answer is lines of numbers for this replica's share. Each begins with its image's row.

    classify: the class that is given, its score, that of the true class, and all scores unless they are many.
    tag: each tag's score, and then whether each is given.
    regress: the values, in the targets' own units.
    detect: corners, class and score of each box; and for each image one line whose class is negative.
    """


@dataclass(frozen=True)
class Calibrate(Order[Calibrated | None]):
    """The leader answers."""

    goals: dict[str, tuple[str, float]]  # as `Goal.by_class` gives them


@dataclass(frozen=True)
class Keep(Order[None]):
    """Write the model's weights as they are."""

    path: Path


@dataclass(frozen=True)
class Predict(Order[dict[int, dict[str, Any]]]):
    """Answers by row, for this replica's share."""

    dataset: Dataset  # the next few images
    all_scores: bool = False


@dataclass(frozen=True)
class Export(Order[Exported]):
    """Write a run's model, read it back, and compare the two."""

    run: Run
    weights: Path
    format: str
    path: Path
    samples: Dataset  # to compare on; it may be empty


@dataclass(frozen=True)
class Done:
    answer: Any
