"""`TaskSpec`: all that the launcher knows of a task. It needs no torch; `Task` is the part that does."""

import pkgutil
from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar

from abreast.config.errors import InputError
from abreast.config.overrides import RecipeOverrides
from abreast.config.recipe import Recipe, steps_in
from abreast.config.sections import VAL_LOSS, ValidationConfig
from abreast.data.dataset import Dataset
from abreast.data.labels import LabelType
from abreast.data.survey import DataFacts
from abreast.data.user_code import is_reference
from abreast.runs.events import EventSink
from abreast.tasks.display import TaskDisplay

if TYPE_CHECKING:
    from abreast.models.adapter import ModelAdapter
    from abreast.tasks.task import Task

MAXIMIZE, MINIMIZE = 1, -1
DIRECTIONS = {"max": MAXIMIZE, "min": MINIMIZE}  # by --metric-mode

SMALL_SIDE = 64  # images up to this size are shifted rather than cropped, and come in larger batches
MIN_STEPS = 100
MIN_BATCH_NORM_IMAGES = 16  # in a slice; with fewer, its statistics are too noisy


class TaskSpec:
    """The defaults here suit a model that gives one vector for each image."""

    name: ClassVar[str]
    # The metrics that can pick the best checkpoint, the default one first, each with its direction.
    metrics: ClassVar[Mapping[str, int]]
    # How its targets are read, stored and batched.
    labels: ClassVar[LabelType]
    # How its data, metrics and predictions are shown.
    display: ClassVar[TaskDisplay]
    # Its `Task`, as "module:class". Only replicas import it.
    implementation: ClassVar[str]
    # Its `ModelAdapter`, in the same form.
    adapter: ClassVar[str] = "abreast.models.adapter:ModelAdapter"

    # Settings that differ from the general defaults and from the model's.
    defaults: ClassVar[RecipeOverrides] = {}
    # Settings that a recipe must have, but that mean nothing for this task, and so are not stored.
    fixed: ClassVar[RecipeOverrides] = {}
    # The keys of the settings that only its built-in loss reads.
    loss_settings: ClassVar[tuple[str, ...]] = ()
    # Whether `Task.validation_loss` works, which adds val_loss to the metrics.
    has_validation_loss: ClassVar[bool] = True
    # Whether an augmentation preset may rotate the images.
    presets_rotate: ClassVar[bool] = True
    # Whether a frozen backbone can run apart from the head, so that its features can be cached.
    splits_backbone: ClassVar[bool] = True
    # `--init` carries a model from one task to another only within a family.
    model_family: ClassVar[str] = "vector"
    # Settings that `--init` does not carry over from a run of another task.
    not_inherited: ClassVar[tuple[str, ...]] = ()
    # Whether predictions have a score for each class (`--all-scores`, `calibrate`).
    predicts_scores: ClassVar[bool] = False
    # Which it takes of the flags that only some tasks do, such as "--min-score" or "--augment zoom".
    own_flags: ClassVar[tuple[str, ...]] = ()
    # The fewest images in a default slice, if the model has batch norm.
    min_batch_norm_images: ClassVar[int] = MIN_BATCH_NORM_IMAGES

    @property
    def purpose(self) -> str:
        """Completes the phrase "was trained to"."""
        return self.name

    def is_implied_by(self, settings: RecipeOverrides) -> bool:
        """Whether settings other than the data's ask for this task."""
        return False

    def make_task(self, recipe: Recipe, dataset: Dataset) -> "Task":
        task: Task = pkgutil.resolve_name(self.implementation)(recipe, dataset)
        return task

    def make_adapter(self, model: str) -> "ModelAdapter":
        """The adapter for the model of this name."""
        adapter: ModelAdapter = pkgutil.resolve_name(self.adapter)()
        return adapter

    @property
    def builtin_metrics(self) -> dict[str, int]:
        """`metrics`, and the validation loss if the task has one."""
        return {**self.metrics, **({VAL_LOSS: MINIMIZE} if self.has_validation_loss else {})}

    def direction(self, config: ValidationConfig) -> int:
        """That of the metric which picks the best checkpoint. The user's own is maximized by default."""
        return DIRECTIONS.get(config.metric_mode) or self.builtin_metrics.get(config.metric, MAXIMIZE)

    def can_be_resident(self, recipe: Recipe) -> bool:
        """Whether the training images can be held, and augmented, on the device."""
        is_8_bit_rgb = recipe.image.channels == 3 and not recipe.image.pixel_format.ranges
        user_code = recipe.augment.transform or recipe.augment.random_dataset
        return is_8_bit_rgb and not (
            self.labels.is_spatial or recipe.data.frames or recipe.image.has_preprocessing or user_code
        )

    def with_model(self, settings: RecipeOverrides, data: DataFacts) -> RecipeOverrides:
        """Names a model if the user has not. This one trains whole, and is fast on a CPU."""
        if "model" in settings:
            return settings
        default: RecipeOverrides = {"model": "resnet18"}
        if data.typical_side <= SMALL_SIDE:
            # At 224 pixels it would spend twelve times as long on detail that the images do not have.
            default |= {"image_size": (SMALL_SIDE, SMALL_SIDE), "centre": 1.0}
        return default | settings

    def with_data_defaults(
        self, settings: RecipeOverrides, dataset: Dataset, data: DataFacts, emit: EventSink
    ) -> RecipeOverrides:
        """Fills in the settings that depend on the labels. It runs before the model is first built."""
        return settings

    def with_training_defaults(self, settings: RecipeOverrides, is_pretrained: bool) -> RecipeOverrides:
        """Fills in the settings that depend on whether the model starts from trained weights."""
        return settings

    def default_batch_size(self, images: int, are_small: bool) -> int:
        """Larger for more data, which has steps to spare and more devices to feed."""
        by_data = 32 if images < 10_000 else 64 if images < 20_000 else 128 if images < 200_000 else 256
        return max(2, min(images, max(by_data, 64 if are_small else 32)))

    def default_steps(self, epochs: float, images: int, batch_size: int) -> int:
        """`epochs` is the usual length for this kind of model and optimizer."""
        return max(MIN_STEPS, steps_in(epochs, images, batch_size))

    def fine_tuning_lr_factor(self, has_batch_norm: bool) -> float:
        """Scales the learning rate of pretrained layers. Transformers soon lose their pretraining."""
        return 2 if has_batch_norm else 1 / 5

    def error_of(self, metric: str, value: float) -> float | None:
        """How far a metric is from perfect, on a scale of 0 to about 1. None if it has no such scale."""
        return 1 - value if self.metrics.get(metric) == MAXIMIZE else None

    def check(self, recipe: Recipe) -> None:
        """Refuses a recipe for this task that asks for something which the task cannot do."""

    def check_dataset(self, recipe: Recipe, dataset: Dataset) -> None:
        """Refuses settings that do not match the labels."""

    def refuse_own_settings(self, recipe: Recipe) -> None:
        """Refuses a recipe for another task that uses a setting which only this task has."""

    def refuse_own_model(self, model: str) -> None:
        """Refuses the name of a model for another task, if only this task has such a model."""

    def calibration_targets(self, dataset: Dataset) -> tuple[dict[str, int], list[str]]:
        """The number of validation images of each class, and the classes that an unnamed goal is for."""
        raise NotImplementedError

    def check_thresholds(self, classes: list[str]) -> None:
        """Refuses thresholds for these classes if they cannot all hold at once."""

    def check_metric(self, recipe: Recipe) -> None:
        config, builtin = recipe.validation, self.builtin_metrics
        if config.metrics:  # which may return any name, a built-in one too
            return
        if config.metric not in builtin:
            raise InputError(f"--metric must be one of {', '.join(builtin)} for --task {self.name}.")
        if self.direction(config) != builtin[config.metric]:
            better = "higher" if builtin[config.metric] == MAXIMIZE else "lower"
            raise InputError(
                f"A {better} {config.metric} is better, so --metric-mode {config.metric_mode} would keep the "
                "worst model. Leave it out, or name another --metric."
            )


# With this many small images, a network made for them learns as much from scratch as a pretrained ResNet.
MANY_SMALL_IMAGES = 20_000

# Label smoothing would keep the logits so small that the head's random initial weights still showed in them.
_LINEAR_PROBE = RecipeOverrides(model="vit_small_patch14_dinov2", freeze="backbone", label_smoothing=0.0)
_PHOTO_SIZE: RecipeOverrides = {"image_size": (224, 224)}
_SMALL_IMAGE_SIZE: RecipeOverrides = {"image_size": (112, 112), "centre": 1.0}
_NEED_WEIGHTS = ("pretrained", "freeze", "trainable", "init")
_RULE_OUT_LINEAR_PROBE = {*_NEED_WEIGHTS, "image_size", "mixup", "cutmix", "progressive"}


def linear_probe(settings: RecipeOverrides, data: DataFacts) -> RecipeOverrides | None:
    """Adds the strongest default, a head on DINOv2 and then fine-tuning, or returns None if it does not suit.

    The number of images plays no part, so that more of them never give a weaker model.
    """
    # A frozen first layer could not learn what other bands mean.
    are_photos = settings.get("channels", 3) in (1, 3)
    if "model" in settings or data.renderer or not are_photos or settings.keys() & _RULE_OUT_LINEAR_PROBE:
        return None
    sets_own_rates = settings.get("scheduler") or is_reference(settings.get("optimizer", ""))
    fine_tunes = bool(data.val_images) and not ("steps" in settings or sets_own_rates)
    size = _PHOTO_SIZE if data.typical_side > SMALL_SIDE else _SMALL_IMAGE_SIZE
    return _LINEAR_PROBE | size | RecipeOverrides(fine_tune=fine_tunes) | settings


def sprintnet_side(data: DataFacts) -> int | None:
    """The image size for sprintnet, or None unless the images are many and small."""
    if data.typical_side > SMALL_SIDE or data.train_images < MANY_SMALL_IMAGES:
        return None
    return 32 if data.typical_side <= 40 else SMALL_SIDE


class ClassScoresSpec(TaskSpec):
    """A task whose model gives a score for each class."""

    predicts_scores = True

    def with_model(self, settings: RecipeOverrides, data: DataFacts) -> RecipeOverrides:
        if probe := linear_probe(settings, data):
            return probe
        side = sprintnet_side(data)
        if side and not (data.renderer or any(map(settings.get, ("model", *_NEED_WEIGHTS)))):
            return RecipeOverrides(model="sprintnet", image_size=(side, side)) | settings
        return super().with_model(settings, data)
