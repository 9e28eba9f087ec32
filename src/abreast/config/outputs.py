"""What a model's outputs mean. The data determines it, and the run folder stores it."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Quantity:
    """One target of a regression, with its statistics over the training set."""

    name: str
    mean: float
    std: float  # the standard deviation
    period: float = 0.0  # for an angle, a full turn in its unit; otherwise 0
    range_start: float = 0.0  # the lower end of an angle's range

    @property
    def width(self) -> int:
        """Its number of outputs. An angle is learnt as sine and cosine, which do not jump where it wraps."""
        return 2 if self.period else 1


@dataclass(frozen=True)
class OperatingPoint:
    """How a finished model's outputs become scores and labels. The defaults change nothing."""

    temperature: float = 1.0  # divides the logits
    offsets: tuple[float, ...] = ()  # are then added, one for each class
    thresholds: dict[str, float] = field(default_factory=dict)  # the lowest score that predicts a class
    adjustments: tuple[float, ...] = ()  # added to a classifier's logits only to pick the class

    @property
    def is_calibrated(self) -> bool:
        """Whether `abreast calibrate` has fitted it. Training fits only thresholds and adjustments."""
        return self.temperature != 1 or bool(self.offsets)


@dataclass(frozen=True)
class Outputs:
    """What a model predicts: classes, of images or of boxes, or else the targets of a regression."""

    classes: tuple[str, ...] = ()
    quantities: tuple[Quantity, ...] = ()
    point: OperatingPoint | None = None

    @property
    def names(self) -> tuple[str, ...]:
        return self.classes or tuple(quantity.name for quantity in self.quantities)

    @property
    def width(self) -> int:
        """The number of outputs."""
        return len(self.classes) or sum(quantity.width for quantity in self.quantities)
