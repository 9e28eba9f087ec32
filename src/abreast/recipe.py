"""The recipe: everything that decides what is computed, and nothing that decides only how fast."""

import dataclasses
import itertools
import math
from typing import Any

from abreast import settings as s
from abreast.errors import InputError
from abreast.settings import Setting, setting

Size = tuple[int, int]  # height, width


@dataclasses.dataclass(frozen=True, kw_only=True)
class Selection:
    """The part of a recipe that says which images there are."""

    data: str = setting(s.text, "DATA", "the images to train on")
    val: str = setting(s.text, "DATA", "the images to validate on; else DATA's own split, or a holdout", "")
    query: str = setting(s.text, "SQL", "the rows to use, where DATA is a database", "")
    val_query: str = setting(s.text, "SQL", "the rows to validate on", "")
    rows: str = setting(s.text, "FILE", "a run's copy of those rows, to use in place of the database", "")
    image_column: str = setting(s.text, "NAME", "a table's column of paths or image bytes", "")
    label_column: str = setting(s.text, "NAME", "its column of classes", "")
    split_column: str = setting(s.text, "NAME", "its column that says train, val or test", "")
    group_by: str = setting(
        s.text, "NAME", "its column of groups, such as patients, that no split may divide", ""
    )
    image_root: str = setting(s.text, "DIR", "what its paths are relative to; else found near the table", "")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe(Selection):
    """Fields without a default here get one from the data and the model (see `tasks.defaults`)."""

    holdout: float = setting(s.below_one, "SHARE", "share held out where there is no validation split")
    task: str = setting(s.one_of("classify"), "classify", "what the model learns", "classify")

    model: str = setting(s.text, "NAME", "a timm model, cifarnet, lenet, smallnet, or file.py:function")
    pretrained: bool = setting(s.switch, "", "start from the model's published weights, where it has any")
    freeze: str = setting(
        s.text, "backbone|PATTERN", "all but the classifier, or layers such as conv1,layer[12]", ""
    )

    image_size: Size = setting(s.height_and_width, "N|HxW", "the model's input size")
    mean: tuple[float, ...] = setting(s.three_numbers, "R,G,B", "subtracted from pixels scaled to 0-1")
    std: tuple[float, ...] = setting(s.three_positives, "R,G,B", "what pixels are then divided by")
    interpolation: str = setting(s.one_of("bilinear", "bicubic"), "bilinear|bicubic", "resizing filter")
    fit: str = setting(s.one_of("crop", "squash"), "crop|squash", "how an unaugmented image gets its shape")
    centre: float = setting(s.up_to_one, "SHARE", "share of each side that an unaugmented image keeps")

    augment: str = setting(
        s.one_of("crop", "shift", "none"), "crop|shift|none", "random crops, or small shifts"
    )
    min_crop: float = setting(s.up_to_one, "SHARE", "smallest share of the area that a random crop keeps")
    flip: bool = setting(s.switch, "", "mirror half of the training images")
    views: int = setting(s.whole(0, 1000), "K", "fixed augmented views of each image; 0 draws fresh ones")
    mixup: float = setting(s.not_negative, "ALPHA", "blend pairs of images; 0 is off", 0.0)
    cutmix: float = setting(s.not_negative, "ALPHA", "paste a patch of one image into another; 0 is off", 0.0)
    label_smoothing: float = setting(s.below_one, "SHARE", "share of a label spread over all classes", 0.1)

    batch_size: int = setting(s.whole(1, 2**20), "N", "images a step, over all devices together")
    slice_size: int = setting(s.whole(1, 2**20), "N", "most images that pass through the model together")
    steps: int = setting(s.whole(1), "N", "length of the run, in steps")

    optimizer: str = setting(s.one_of("sgd", "adamw", "rmsprop"), "sgd|adamw|rmsprop", "the update rule")
    lr: float = setting(s.positive, "RATE", "peak learning rate")
    momentum: float = setting(s.below_one, "M", "momentum, or AdamW's first beta", 0.9)
    weight_decay: float = setting(s.not_negative, "W", "on weights, never on biases or norms")
    schedule: str = setting(
        s.one_of("cosine", "step", "exponential", "constant"),
        "cosine|step|exponential|constant",
        "how the rate falls after warm-up",
        "cosine",
    )
    warmup_steps: int = setting(s.whole(0), "N", "steps over which the rate rises to its peak")
    decay_steps: int = setting(s.whole(1), "N", "period of the step and exponential schedules")
    decay_rate: float = setting(s.up_to_one, "FACTOR", "what the rate is multiplied by in one period", 0.1)
    clip: float = setting(s.not_negative, "NORM", "largest norm of the whole gradient; 0 is off", 0.0)
    ema: float = setting(
        s.below_one, "DECAY", "score and save a moving average of the weights; 0 is off", 0.0
    )
    metric: str = setting(s.one_of("top1", "top5"), "top1|top5", "what makes a checkpoint the best", "top1")
    patience: int = setting(
        s.whole(0, 10**6), "N", "stop after so many scorings with no new best, and keep the best; 0 is off", 0
    )
    seed: int = setting(s.whole(0, 2**32 - 1), "N", "decides every random draw", 0)

    def __post_init__(self) -> None:
        if self.slice_size > self.batch_size:
            raise InputError(
                f"A slice of {self.slice_size} is larger than the batch of {self.batch_size}, which is the "
                "total over all devices. Lower --slice-size or raise --batch-size."
            )
        if self.views and (self.mixup or self.cutmix):
            raise InputError("Mixup and cutmix need fresh images, not fixed views. Add --views 0.")

    @property
    def slices(self) -> list[slice]:
        """A batch's slices: as few as the slice size allows, and as even as can be."""
        count = -(-self.batch_size // self.slice_size)
        edges = [-(-self.batch_size * i // count) for i in range(count + 1)]
        return [slice(start, stop) for start, stop in itertools.pairwise(edges)]

    @property
    def scoring_chunk(self) -> int:
        """Images that are scored together: no more than are known to fit."""
        return min(self.slice_size, 128)


# Checked values for some of the settings below: what a user has asked for.
Choices = dict[str, Any]

SELECTION_SETTINGS = s.settings_of(Selection)
RECIPE_SETTINGS = s.settings_of(Recipe) | {
    "epochs": Setting(s.positive, "N", "length of the run, in passes over the training images"),
}


def steps_in(epochs: float, images: int, batch_size: int) -> int:
    return max(1, math.ceil(round(epochs * images / batch_size, 6)))


def override(base: Choices, changes: Choices) -> Choices:
    """`base` with `changes` applied. Steps and epochs are two ways to give one length."""
    for choices in (base, changes):
        if "steps" in choices and "epochs" in choices:
            raise InputError("Give the length of the run as --steps or as --epochs, not both.")
    if "steps" in changes or "epochs" in changes:
        base = {name: value for name, value in base.items() if name not in ("steps", "epochs")}
    if changes.keys() & {"data", "val", "query", "val_query"}:  # kept rows answer only the old question
        base = {name: value for name, value in base.items() if name != "rows"}
    return base | changes
