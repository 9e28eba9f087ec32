"""The recipe: everything that decides what is computed, and nothing that decides only how fast."""

import dataclasses
import itertools
import math
from typing import Any

from abreast import settings as s
from abreast.errors import InputError
from abreast.settings import Setting, setting
from abreast.tf_settings import TF_OPTIMIZERS, TfSettings

Size = tuple[int, int]  # height, width

# Each task's metrics that can pick the best checkpoint, the usual one first, with the sign of an improvement.
METRICS = {
    "classify": {"top1": 1, "top5": 1},
    "regress": {"relative_mae": -1, "mae": -1, "rmse": -1},
    "detect": {"map": 1, "map50": 1},
}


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

    task: str = setting(
        s.one_of(*METRICS), "|".join(METRICS), "what the model learns; else as the data is", ""
    )
    targets: tuple[str, ...] = setting(s.names, "A,B", "the columns or keys to regress; else all numbers", ())
    angles: tuple[str, ...] = setting(s.names, "A,B", "the targets that wrap round", ())
    angle_unit: str = setting(
        s.one_of("auto", "degrees", "radians"), "auto|degrees|radians", "auto is radians if all fit", "auto"
    )
    label_map: str = setting(s.text, "FILE", "names for the classes in records; else the .pbtxt there", "")
    box_frame: str = setting(
        s.one_of("auto", "upright", "stored"),
        "auto|upright|stored",
        "whether boxes were drawn after EXIF rotation, or before",
        "auto",
    )

    classes: tuple[str, ...] = setting(
        s.names, "A,B", "all the classes, in the model's order; else found", ()
    )
    val_frames: int = setting(s.whole(1, 10**6), "N", "a renderer's first frames, to validate on", 256)
    frames: str = setting(s.text, "FILE", "a run's copy of those frames, in place of new ones", "")

    @property
    def wanted_task(self) -> str:
        """Empty if it is left to the data."""
        return self.task or ("regress" if self.targets or self.angles else "")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe(TfSettings, Selection):
    """Fields without a default here get one from the data and the model (see `tasks.defaults`)."""

    holdout: float = setting(s.below_one, "SHARE", "share held out where there is no validation split")

    model: str = setting(s.text, "NAME", "a timm model, a detector, cifarnet, lenet, or file.py:function")
    backbone: str = setting(s.text, "NAME", "the timm model inside a detector", "")
    detector_options: str = setting(s.text, "NAME=N,...", "its anchors, thresholds and loss weights", "")
    pretrained: bool = setting(s.switch, "", "start from the model's published weights, where it has any")
    freeze: str = setting(
        s.text, "backbone|PATTERN", "all but the classifier, or layers such as conv1,layer[12]", ""
    )
    freeze_norm: bool = setting(s.switch, "", "keep every batch norm as it was pretrained", False)

    image_size: Size = setting(s.height_and_width, "N|HxW", "the model's input size")
    mean: tuple[float, ...] = setting(s.three_numbers, "R,G,B", "subtracted from pixels scaled to 0-1")
    std: tuple[float, ...] = setting(s.three_positives, "R,G,B", "what pixels are then divided by")
    interpolation: str = setting(s.one_of("bilinear", "bicubic"), "bilinear|bicubic", "resizing filter")
    fit: str = setting(
        s.one_of("crop", "squash", "keep"), "crop|squash|keep", "how an image gets its shape, or keeps it"
    )
    centre: float = setting(s.up_to_one, "SHARE", "share of each side that an unaugmented image keeps")

    augment: str = setting(
        s.one_of("crop", "shift", "zoom", "none"), "crop|shift|zoom|none", "how training images are moved"
    )
    min_crop: float = setting(s.up_to_one, "SHARE", "smallest share of the area that a random crop keeps")
    flip: bool = setting(s.switch, "", "mirror half of the training images")
    jitter: float = setting(s.below_one, "SHARE", "most change to brightness, contrast and tint", 0.0)
    reuse: int = setting(s.whole(1, 1000), "K", "times that each of a renderer's frames is trained on", 1)
    views: int = setting(s.whole(0, 1000), "K", "fixed augmented views of each image; 0 draws fresh ones")
    mixup: float = setting(s.not_negative, "ALPHA", "blend pairs of images; 0 is off", 0.0)
    cutmix: float = setting(s.not_negative, "ALPHA", "paste a patch of one image into another; 0 is off", 0.0)
    label_smoothing: float = setting(s.below_one, "SHARE", "share of a label spread over all classes", 0.1)
    loss: str = setting(s.one_of("l2", "l1", "huber"), "l2|l1|huber", "of a regression", "huber")
    target_weights: str = setting(s.weights, "A=W,B=W", "how much each target counts in it; else 1", "")

    batch_size: int = setting(s.whole(1, 2**20), "N", "images a step, over all devices together")
    slice_size: int = setting(s.whole(1, 2**20), "N", "most images that pass through the model together")
    steps: int = setting(s.whole(1), "N", "length of the run, in steps")

    optimizer: str = setting(
        s.one_of("sgd", "adamw", "rmsprop", *TF_OPTIMIZERS),
        "NAME",
        "sgd, adamw, rmsprop, or TensorFlow's, as tf-adam",
    )
    lr: float = setting(s.positive, "RATE", "peak learning rate")
    momentum: float = setting(s.below_one, "M", "momentum, or AdamW's first beta", 0.9)
    weight_decay: float = setting(s.not_negative, "W", "on weights, never on biases or norms")
    schedule: str = setting(
        s.one_of("cosine", "step", "exponential", "linear", "manual", "constant"),
        "cosine|step|exponential|linear|manual|constant",
        "how the rate falls after warm-up",
        "cosine",
    )
    warmup_steps: int = setting(s.whole(0), "N", "steps over which the rate rises to its peak")
    decay_steps: int = setting(s.whole(1), "N", "period of the step, exponential and linear schedules")
    decay_rate: float = setting(s.up_to_one, "FACTOR", "what the rate is multiplied by in one period", 0.1)
    clip: float = setting(s.not_negative, "NORM", "largest norm of the whole gradient; 0 is off", 0.0)
    ema: float = setting(
        s.below_one, "DECAY", "score and save a moving average of the weights; 0 is off", 0.0
    )
    metric: str = setting(
        s.one_of(*itertools.chain(*METRICS.values())),
        "NAME",
        "what makes a checkpoint the best, such as top1",
    )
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
        mixed, boxes = self.mixup or self.cutmix, self.task == "detect"
        conflicts = {
            "Mixup and cutmix need fresh images, not fixed views. Add --views 0.": mixed and self.views,
            "Mixup and cutmix are for --task classify.": mixed and self.task != "classify",
            "--target-weights is for --task regress.": self.target_weights and self.task != "regress",
            "--backbone is for --task detect. Name the model with --model.": self.backbone and not boxes,
            "--detector-options is for --task detect.": self.detector_options and not boxes,
            "--preprocessing does all the augmenting, and not for boxes. Add --preprocessing none.": (
                self.has_preprocessing and (boxes or self.augment != "none" or self.flip or self.jitter)
            ),
            "--grey goes with one of slim's ways of --preprocessing.": self.grey
            and not self.has_preprocessing,
            "--schedule manual and --rates go together.": bool(self.rates) != (self.schedule == "manual"),
            "The other --init flags need --init itself.": not self.init
            and (self.init_skip or self.init_may_lack or self.init_averages or self.init_step),
            "--frozen-layers-run goes with --trainable, and not with --freeze.": self.frozen_layers_run
            and self.freeze,
            "--fit keep and --augment zoom are for --task detect.": (
                (self.fit == "keep" or self.augment == "zoom") and not boxes
            ),
            "A detector is scored on whole images: leave out --fit crop and --centre.": (
                boxes and (self.fit == "crop" or self.centre < 1)
            ),
            "--reuse is for a renderer. Stored images come again in every epoch.": (
                self.reuse > 1 and not self.frames
            ),
            "A renderer's frames do not come back, so they have no --views. Try --reuse.": (
                self.views and self.frames
            ),
            f"--metric must be one of {', '.join(METRICS.get(self.task, ()))} for --task {self.task}.": (
                self.metric not in METRICS.get(self.task, ())
            ),
        }
        if message := next(filter(conflicts.get, conflicts), None):
            raise InputError(message)

    def merit(self, metrics: dict[str, float]) -> float:
        """Higher is better."""
        return METRICS[self.task][self.metric] * metrics[self.metric]

    @property
    def varies(self) -> bool:
        return views_differ(vars(self))

    @property
    def has_penalty(self) -> bool:
        """To TensorFlow, weight decay is a term of the loss."""
        return self.optimizer in TF_OPTIMIZERS and self.weight_decay > 0

    @property
    def can_be_resident(self) -> bool:
        return not (self.task == "detect" or self.frames or self.has_preprocessing)

    @property
    def crops(self) -> bool:
        """Whether training cuts its own window out of each image, rather than taking it as it is scored."""
        return self.augment == "crop" or self.task == "detect" or self.has_preprocessing

    @property
    def slices(self) -> list[slice]:
        """A batch's slices: as few as the slice size allows, and as even as can be."""
        count = -(-self.batch_size // self.slice_size)
        edges = [-(-self.batch_size * i // count) for i in range(count + 1)]
        return [slice(start, stop) for start, stop in itertools.pairwise(edges)]

    @property
    def scoring_chunk(self) -> int:
        """Images that are scored together: no more than are known to fit, and all of one shape."""
        return 1 if self.fit == "keep" else min(self.slice_size, 128)


# Checked values for some of the settings below: what a user has asked for.
Choices = dict[str, Any]

# The settings that name a file of which a run keeps a copy, and the copy's name.
KEPT = {"rows": "rows.sqlite", "frames": "frames.tar"}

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
    # What a run has kept answers only the old question.
    if changes.keys() & {"data", "val", "query", "val_query", "val_frames"}:
        base = {name: value for name, value in base.items() if name not in KEPT}
    return base | changes


def views_differ(choices: Choices) -> bool:
    """Whether augmentation can make two of one image."""
    is_drawn = choices.get("preprocessing", "none") not in ("none", "lenet")
    return bool(choices["augment"] != "none" or choices["flip"] or choices.get("jitter") or is_drawn)
