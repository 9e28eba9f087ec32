"""The contents of a run folder's JSON files. `runs.formats` has their keys."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from abreast.config.outputs import Quantity
from abreast.config.plan import Decision, Plan, PlanOverrides
from abreast.config.train_config import RunOptions
from abreast.hardware.machine import Machine
from abreast.runs.compute_profile import ComputeProfile
from abreast.runs.cpu_load import CpuLoad
from abreast.runs.ledger import Span
from abreast.runs.process_profile import ProcessProfile


@dataclass(frozen=True)
class Versioned:
    """The one field that every release can read, whatever else has changed in the file."""

    format: int


@dataclass(frozen=True)
class RunHeader(Versioned):
    """run.json. It is written last, so a folder that has it has the run's other files too."""

    abreast: str  # the version that wrote it
    classes: tuple[str, ...]  # in the order of the model's outputs
    train_images: int
    settings_digest: str  # of the settings that were given, by which the same command finds the run again
    quantities: tuple[Quantity, ...] = ()  # a regression has these in place of classes


@dataclass(frozen=True)
class ModelSize:
    """What the cost model must know of the model to estimate a step on other devices."""

    trainable_bytes: int  # of the trainable parameters
    updates_norm_stats: bool  # some batch norm updates its running statistics
    max_slice_size: int = 0  # the images that are estimated to fit on one device; 0 if that is not known
    compiled_shapes: int = 0  # of slices, that `torch.compile` would compile for; 0 if it cannot be used


@dataclass(frozen=True)
class SliceCost:
    """The seconds that a slice's forward and backward pass takes: a fixed cost, and a cost for each image."""

    fixed: float
    per_image: float
    # How many times as long both take while all of a machine's replicas compute as while one does. They share
    # its memory bandwidth, its caches and its power, and two virtual cores may be one real one.
    contention: float = 1.0

    @classmethod
    def fit(cls, seconds_by_size: Mapping[int, float]) -> Self:
        """Fits a line to two measurements. Noise and caches may tilt it, but neither cost is negative."""
        (small, small_seconds), (large, large_seconds) = sorted(seconds_by_size.items())
        slope = (large_seconds - small_seconds) / (large - small)
        fixed = min(max(0.0, large_seconds - slope * large), large_seconds)
        return cls(fixed, (large_seconds - fixed) / large)

    def seconds(self, images: float) -> float:
        return self.fixed + self.per_image * images

    def fixed_share(self, images: float) -> float:
        return self.fixed / self.seconds(images)


@dataclass(frozen=True, kw_only=True)
class StoredOverrides(PlanOverrides, RunOptions):
    """The flags that were not part of the recipe. plan.json keeps them in one flat object."""


@dataclass(frozen=True, kw_only=True)
class PlanRecord(Plan):
    """plan.json: the latest plan, and what it was made from."""

    overrides: StoredOverrides
    decisions: tuple[Decision, ...]
    machine: Machine
    devices: int  # how many GPUs, or else cores, the run could have used
    model: ModelSize
    slice_cost: SliceCost | None = None  # under this plan, if it has been measured
    compute_profile: ComputeProfile | None = None  # likewise
    cache_bytes: int = 0  # that all the decoded images are estimated to need; 0 if unknown


@dataclass(frozen=True)
class Timeline:
    """timeline.json: the most recent spans of each replica on this machine, by rank."""

    spans: dict[int, list[Span]]


@dataclass(frozen=True)
class StartRecord:
    """The fields that are read back from a logged `Started` event, which is not stored whole."""

    step: int
    val_images: int


@dataclass(frozen=True)
class ScriptProfile(Versioned):
    """script.json: what `abreast why -- COMMAND` has measured of a user's script."""

    abreast: str  # the version that wrote it
    command: str  # for display only: it is never run from this file
    machine: Machine
    processes: tuple[ProcessProfile, ...]  # those that train together, by rank
    other_processes: int = 0  # how many other processes took optimizer steps
    measured_gains: dict[str, float] = field(default_factory=dict)  # the speedup of each remedy tried
    load: CpuLoad | None = None  # during the profiled steps
