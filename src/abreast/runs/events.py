"""The events that a run emits. The display, the event log and a caller's callbacks all receive them."""

from collections.abc import Callable
from dataclasses import dataclass, field

from abreast.config.outputs import Outputs
from abreast.config.plan import Decision, Plan, Shares
from abreast.config.recipe import Recipe
from abreast.runs.cpu_load import CpuLoad
from abreast.runs.ledger import Ledger, PhaseTimes
from abreast.runs.placement import Placement

Metrics = dict[str, float]


@dataclass(frozen=True)
class Note:
    """Something that the user should know, in a sentence or two."""

    text: str
    turns_off: str = ""  # the field of the plan's switch that a replica goes on without
    is_warning: bool = False  # the run very likely does something else than the user means


@dataclass(frozen=True)
class Problem:
    """An image that is left out of the data, or a fault in its boxes."""

    path: str
    reason: str
    kind: str = "damaged"  # or "unlabelled"; or "boxes", and then the image is still used


@dataclass(frozen=True)
class Preparing:
    """The progress of a long preparation, such as indexing the data or running trials."""

    what: str
    done: int
    total: int | None = None


@dataclass(frozen=True)
class Started:
    """Training has started or resumed."""

    run: str
    recipe: Recipe
    plan: Plan
    outputs: Outputs
    source: str  # "stored" for files, or else the kind of renderer
    train_images: int
    val_images: int
    step: int  # above 0 on a resume, which rolls back whatever was logged of later steps
    decisions: tuple[Decision, ...]
    planning_seconds: float
    placement: Placement | None = None
    labels_text: str = ""  # the task, and where the labels are from
    splits_text: str = ""


@dataclass(frozen=True)
class Progress:
    """One replica's progress, emitted a few times a second and never logged."""

    replica: int
    stage: str  # "features" or "training"
    done: int  # images, over all replicas
    total: int
    ledger: Ledger


@dataclass(frozen=True)
class Stepped:
    """The mean training loss since the last such event. It is emitted at fixed steps, never by the clock."""

    step: int
    images: int
    loss: float
    lr: float
    # The means of the other numbers that a step of the user's own has returned.
    metrics: Metrics = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Scored:
    """The metrics of a validation or an evaluation, and the number of images that it covered."""

    step: int
    images: int
    metrics: Metrics


@dataclass(frozen=True)
class Saved:
    """A checkpoint has been written."""

    step: int
    to_score: bool = False  # it waits to be validated in the background


@dataclass(frozen=True)
class LengthChanged:
    """To fit `--time`, the run has so many `steps` from `step` on. It is stored in the recipe."""

    step: int
    steps: int


@dataclass(frozen=True)
class TimesReported:
    """Each replica's times since the last start, which was `steps` steps ago."""

    steps: int
    shares: Shares
    times: tuple[PhaseTimes, ...]
    images_per_second: float  # that the steps take, whether as images or as cached features
    startup_parts: dict[str, float] | None = None  # seconds by `StartupPart`, which the launcher adds
    load: CpuLoad | None = None  # on the launcher's machine, which it adds too

    @property
    def backbone_images_per_second(self) -> float | None:
        """The speed at which a frozen backbone has computed the cached features, if there are any.

        It is 0 if an earlier run has computed all of them.
        """
        images = sum(times.images for times in self.times)
        if self.steps and not images:
            return 0.0
        seconds = max((times.features for times in self.times), default=0)
        return images / seconds if seconds else None


@dataclass(frozen=True)
class Finished:
    """The result of a run, as `abreast train --json` prints it."""

    run: str
    steps: int
    images: int
    seconds: float
    images_per_second: float
    replicas: int
    loss: float
    metrics: Metrics
    ledger: Ledger
    memory: int = 0  # a replica's peak bytes beyond an idle one's, where that can be measured
    placement: Placement | None = None  # under --log-placement
    test_metrics: Metrics = field(default_factory=dict)  # of a test split, if no choice was made on it
    backbone_images_per_second: float | None = None  # if `images_per_second` is that of cached features


Event = (
    Note
    | Problem
    | Preparing
    | Started
    | Progress
    | Stepped
    | Scored
    | Saved
    | LengthChanged
    | TimesReported
    | Finished
)
EventSink = Callable[[Event], None]
