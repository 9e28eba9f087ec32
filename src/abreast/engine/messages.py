"""The launcher's requests to a replica, and their replies. They are plain data, so they need no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from abreast.config.overrides import RecipeOverrides
from abreast.config.plan import Plan
from abreast.config.recipe import Recipe
from abreast.config.time_limit import Deadline
from abreast.config.train_config import RunOptions
from abreast.data.cache import SharedCache
from abreast.data.dataset import Dataset
from abreast.data.live.ring import FrameChannel
from abreast.data.rng import Floats, Ints
from abreast.distributed.store_address import RendezvousResult, StoreAddress
from abreast.distributed.watchdog import HeartbeatTable, Wait
from abreast.hardware.cluster import NodeInfo
from abreast.hardware.machine import Gpu
from abreast.hardware.shared_memory import SharedArray
from abreast.models.export.formats import ExportResult
from abreast.models.facts import ModelFacts, ModelSpec
from abreast.runs.compute_profile import ComputeProfile
from abreast.runs.events import Scored, TimesReported
from abreast.runs.folder import RunFolder
from abreast.runs.ledger import LoadingTimes, Span
from abreast.runs.lock import LockedFolder
from abreast.tasks.calibration_goal import Calibrated
from abreast.tasks.label_check import LabelCheck

Reply = TypeVar("Reply")


class Request(Generic[Reply]):
    """A message from the launcher. Each subclass declares the type of its reply."""

    wait: ClassVar[Wait] = Wait.REPLY


@dataclass(frozen=True)
class Response(Generic[Reply]):
    """The last message for a request that has succeeded. Events may come before it."""

    value: Reply


@dataclass(frozen=True)
class Ping(Request[None]):
    """Reply as soon as the replica has started."""


@dataclass(frozen=True)
class FindGpus(Request[tuple[Gpu, ...]]):
    """List the GPUs as torch numbers them."""


@dataclass(frozen=True)
class MeasureCore(Request[float]):
    """Reply with the FLOP/s of one CPU core, in fp32."""


@dataclass(frozen=True)
class DescribeModel(Request[ModelFacts]):
    """Build a model, and reply with what the planner needs to know of it."""

    spec: ModelSpec
    settings: RecipeOverrides
    dataset: Dataset


@dataclass(frozen=True)
class DrawContactSheet(Request[bytes]):
    """Draw a contact sheet of augmented training images, and reply with the encoded picture."""

    recipe: Recipe
    dataset: Dataset


@dataclass(frozen=True)
class OpenStore(Request[StoreAddress]):
    """Host a store on the loopback interface, on any free port if `port` is 0."""

    port: int


@dataclass(frozen=True)
class Rendezvous(Request[RendezvousResult]):
    """Find the other machines, and exchange introductions with them."""

    wait = Wait.OTHER_MACHINES

    node: NodeInfo
    introduction: Any  # JSON


@dataclass(frozen=True)
class JoinGroup(Request[None]):
    """Leave the current process group, and join the plan's if that has a rank for this replica."""

    wait = Wait.LINK_SETUP

    plan: Plan
    machine: int
    backend: str  # torch.distributed's
    address: StoreAddress
    heartbeats: HeartbeatTable


@dataclass(frozen=True)
class TestLinks(Request[bool]):
    """Reply whether known numbers pass through the process group intact."""

    wait = Wait.LINK_TEST


@dataclass(frozen=True)
class Workload:
    """What the replicas are to work on, and under which plan."""

    plan: Plan
    recipe: Recipe
    dataset: Dataset
    cache: SharedCache | None = None
    weights: Path | None = None  # a model or a checkpoint; None starts afresh
    source_rank: int = 0  # the rank on whose machine that file is


@dataclass(frozen=True)
class Prepare(Request[None]):
    """Build the model and the loader. The requests below need that, except `Export`."""

    workload: Workload


@dataclass(frozen=True)
class BeginTrials(Request[None]):
    """Get ready for `Trial` requests."""

    images: int  # in the slice of the first trial


class Trial(Request[Reply]):
    """A measurement for the planner. It must come after `BeginTrials`."""


@dataclass(frozen=True)
class StepTimes:
    """One replica's seconds in each step of a trial."""

    warm_up: float  # all of the warm-up step, which the lists leave out
    slices: list[float]  # forward and backward
    update: list[float]
    all_reduce: list[float]  # the gradient all-reduce, including the wait for the other replicas


@dataclass(frozen=True)
class TimeSteps(Trial[StepTimes]):
    """Time steps that change no weight, with one slice of `images` real images for each replica."""

    plan: Plan
    images: int


@dataclass(frozen=True)
class TimeSlices(Trial[dict[int, float]]):
    """Reply with the seconds of a forward and backward pass, by slice size."""

    plan: Plan
    sizes: tuple[int, ...]
    passes: int  # for each size


@dataclass(frozen=True)
class ProfileSlice(Trial[ComputeProfile | None]):
    """Profile the forward and backward pass of a slice, and measure the device's peak."""

    plan: Plan
    images: int
    passes: int  # after a warm-up. The fastest is kept, since another program may have interrupted the others
    fastest_dtype: str  # that the device has; its peak is measured too


@dataclass(frozen=True)
class TimeBlocks(Trial[list[float]]):
    """Reply with the seconds that each block takes for a slice, forward and backward."""

    plan: Plan
    blocks: tuple[tuple[str, ...], ...]


@dataclass(frozen=True)
class RelativeErrors:
    outputs: float
    gradient: float


@dataclass(frozen=True)
class CompareNumerics(Trial[RelativeErrors]):
    """Measure how far one plan's outputs and gradient are from those of a baseline plan."""

    plan: Plan
    baseline: Plan
    images: int


@dataclass(frozen=True)
class Int8Error:
    share: float  # of how much the images' features differ from each other


@dataclass(frozen=True)
class CompareInt8(Trial[Int8Error]):
    """Measure how far the frozen layers' outputs are in int8 from those in fp32."""

    plan: Plan
    images: int


@dataclass(frozen=True)
class InputCost:
    """What loading one image costs."""

    cold: LoadingTimes  # before it is cached
    cached_seconds: float  # on one thread
    threaded_seconds: float = 0.0  # cached, with all loader threads at work; measured only for a GPU


@dataclass(frozen=True)
class TimeInput(Trial[InputCost]):
    """Time the input pipeline alone."""


@dataclass(frozen=True)
class GpuDecodeCost:
    """What loading one image costs if the GPU decodes it."""

    seconds: float  # with the loader threads of all replicas at work
    error: float  # the mean absolute difference from the host's pixels, which run from 0 to 255


@dataclass(frozen=True)
class TimeGpuDecode(Trial[GpuDecodeCost]):
    """Time the input pipeline with decoding on the GPU, and compare its pixels with the host's."""

    plan: Plan


@dataclass(frozen=True)
class TrainResult:
    """One replica's account of a `Train` request."""

    rank: int
    steps: int
    interrupted: bool  # by a signal, before the end
    loss: float
    validation: Scored | None
    test: Scored | None
    times: TimesReported
    spans: list[Span]
    peak_memory: int = 0  # bytes beyond those of an idle replica
    ended_by_caller: bool = False  # through `Train.finish_flag`


@dataclass(frozen=True)
class Train(Request[TrainResult]):
    """Train until the recipe ends or a stop is requested."""

    run: LockedFolder | None  # None if another launcher writes this folder
    options: RunOptions
    start_time: float  # the command's start, by `time.time`; the time since then counts as start-up
    step: int = 0  # of the checkpoint that the workload was prepared from
    frames: FrameChannel | None = None  # the renderers' frames, if the data is live
    finish_flag: SharedArray | None = None  # which a Python caller sets to end the run early
    deadline: Deadline | None = None

    def longest(self, recipe: Recipe) -> Recipe:
        """The recipe up to whose end the input must be ready to read ahead."""
        if not self.deadline:
            return recipe
        return recipe.with_length(recipe.first_step, recipe.first_step + self.deadline.max_steps)


@dataclass(frozen=True)
class Evaluate(Request[Scored | None]):
    """Compute the metrics on the validation images. The reply is None if none is readable."""

    step: int
    weights: Path | None = None  # to load in place of the current ones
    tensorboard_run: Path | None = None  # the run whose TensorBoard curves get the metrics


@dataclass(frozen=True)
class CollectPredictions(Request[list[Floats]]):
    """Reply with the task's `review_table` for each of this replica's batches of validation images."""


@dataclass(frozen=True)
class Calibrate(Request[Calibrated | None]):
    """Fit an operating point on the validation images. All but rank 0 reply None."""

    goals: dict[str, tuple[str, float]]  # as `Goal.by_class` gives them


@dataclass(frozen=True)
class CheckLabels(Request[LabelCheck | None]):
    """Look for wrong labels and near-duplicates, with the frozen backbone. All but rank 0 reply None."""

    rows: Ints
    seconds: float  # for their features. The other rows are skipped


@dataclass(frozen=True)
class SaveWeights(Request[None]):
    """Write the model's current weights, as the run's model."""

    run: LockedFolder


@dataclass(frozen=True)
class Predict(Request[dict[int, dict[str, Any]]]):
    """Reply with a JSON object for each of this replica's images, by row."""

    dataset: Dataset  # the next few images
    all_scores: bool = False


@dataclass(frozen=True)
class Export(Request[ExportResult]):
    """Write a run's model, read it back, and compare the two."""

    run: RunFolder
    weights: Path
    format: str
    path: Path
    samples: Dataset  # images to compare on; there may be none
    int8_data: Dataset | None = None  # to quantize the file, and to check that
