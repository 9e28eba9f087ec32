"""The recipe: everything that decides what is computed, and nothing that decides only how fast."""

import dataclasses
import itertools
import math
from typing import Any

from abreast import settings as s
from abreast.errors import InputError
from abreast.selection import Selection
from abreast.settings import Setting, setting
from abreast.tf_settings import TF_OPTIMIZERS
from abreast.viewing import Size, Viewing, growing_sizes, without_overruled

CODE_SETTINGS = ("model", "loss", "optimizer", "metrics", "transform", "data", "val")

# Each task's metrics that can pick the best checkpoint, the usual one first, with the sign of an improvement.
METRICS = {
    "classify": {"top1": 1, "top5": 1, "macro_f1": 1, "pr_auc": 1},
    "tag": {"map": 1, "macro_f1": 1},
    "regress": {"relative_mae": -1, "mae": -1, "rmse": -1},
    "detect": {"map": 1, "map50": 1},
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe(Viewing):
    """Fields without a default here get one from the data and the model (see `tasks.defaults`)."""

    holdout: float = setting(s.below_one, "SHARE", "share held out where there is no validation split")

    model: str = setting(s.text, "NAME", "a timm model, a detector, sprintnet, cifarnet, or file.py:function")
    backbone: str = setting(s.text, "NAME", "the timm model inside a detector", "")
    detector_options: str = setting(s.text, "NAME=N,...", "its anchors, thresholds and loss weights", "")
    pretrained: bool = setting(s.switch, "", "start from the model's published weights, where it has any")
    freeze: str = setting(
        s.text, "backbone|PATTERN", "all but the classifier, or layers such as conv1,layer[12]", ""
    )
    freeze_norm: bool = setting(s.switch, "", "keep every batch norm as it was pretrained", False)

    reuse: int = setting(s.whole(1, 1000), "K", "times that each of a renderer's frames is trained on", 1)
    views: int = setting(s.whole(0, 1000), "K", "fixed augmented views of each image; 0 draws fresh ones")
    mixup: float = setting(s.not_negative, "ALPHA", "blend pairs of images; 0 is off", 0.0)
    cutmix: float = setting(s.not_negative, "ALPHA", "paste a patch of one image into another; 0 is off", 0.0)
    label_smoothing: float = setting(s.below_one, "SHARE", "share of a label spread over all classes", 0.1)
    loss: str = setting(
        s.own_or("l2", "l1", "huber"), "NAME", "a regression's l2, l1 or huber; or file.py:function", "huber"
    )
    balance: str = setting(
        s.one_of("sampling", "weights", "none"),
        "sampling|weights|none",
        "how rare classes get their due; sampling, where there are any",
        "none",
    )
    target_weights: str = setting(s.weights, "A=W,B=W", "how much each target counts in it; else 1", "")

    batch_size: int = setting(s.whole(1, 2**20), "N", "images a step, over all devices together")
    slice_size: int = setting(s.whole(1, 2**20), "N", "most images that pass through the model together")
    steps: int = setting(s.whole(1), "N", "length of the run, in steps")

    optimizer: str = setting(
        s.own_or("sgd", "adamw", "muon", "rmsprop", *TF_OPTIMIZERS),
        "NAME",
        "sgd, adamw, muon, rmsprop, TensorFlow's, as tf-adam, or file.py:function",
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
    metrics: str = setting(s.own_or(""), "file.py:function", "gives metrics of your own, by name", "")
    metric: str = setting(s.text, "NAME", "what makes a checkpoint the best, such as top1")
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
        mixed, boxes, own = self.mixup or self.cutmix, self.task == "detect", self.own_code
        conflicts = {
            "Mixup and cutmix need fresh images, not fixed views. Add --views 0.": mixed and self.views,
            "--progressive needs fresh images, not fixed views. Add --views 0.": self.progressive
            and self.views,
            "--patience could end a run before its images grow. Drop --progressive.": self.progressive
            and self.patience,
            "Mixup and cutmix are for --task classify.": mixed and self.task != "classify",
            "--target-weights is for --task regress.": self.target_weights and self.task != "regress",
            "--balance is for --task classify, on stored images.": self.balance != "none"
            and (self.task != "classify" or self.frames),
            "A loss of your own weighs the classes by itself. Try --balance sampling.": self.balance
            == "weights"
            and "loss" in own,
            "A detector has its own loss and metrics.": boxes and own.keys() & {"loss", "metrics"},
            "An optimizer of your own has its own weight decay. Leave out --weight-decay.": "optimizer" in own
            and self.weight_decay,
            "--backbone is for --task detect. Name the model with --model.": self.backbone and not boxes,
            "--detector-options is for --task detect.": self.detector_options and not boxes,
            "--grey goes with one of slim's ways of --preprocessing.": self.grey
            and not self.has_preprocessing,
            "--schedule manual and --rates go together.": bool(self.rates) != (self.schedule == "manual"),
            "The other --init flags need --init itself.": not self.init
            and (self.init_skip or self.init_may_lack or self.init_averages or self.init_step),
            "--frozen-layers-run goes with --trainable, and not with --freeze.": self.frozen_layers_run
            and self.freeze,
            "--reuse is for a renderer. Stored images come again in every epoch.": (
                self.reuse > 1 and not self.frames
            ),
            "A renderer's frames do not come back, so they have no --views. Try --reuse.": (
                self.views and self.frames
            ),
            f"--metric must be one of {', '.join(METRICS.get(self.task, ()))} for --task {self.task}.": (
                self.metric not in METRICS.get(self.task, ()) and not self.metrics
            ),
        }
        conflicts |= self.viewing_conflicts()
        if message := next(filter(conflicts.get, conflicts), None):
            raise InputError(message)

    def merit(self, metrics: dict[str, float]) -> float:
        """Higher is better."""
        return METRICS[self.task].get(self.metric, 1) * metrics[self.metric]

    def size_at(self, step: int) -> Size:
        sizes = growing_sizes(self.image_size) if self.progressive else [self.image_size]
        return sizes[len(sizes) * step // self.steps]

    @property
    def needs_whole_weights(self) -> bool:
        """Its optimizer cannot update a stretch of a weight alone."""
        return self.optimizer == "muon" or "optimizer" in self.own_code

    @property
    def own_code(self) -> dict[str, str]:
        """The settings that name a function of the user's."""
        named = {name: getattr(self, name, "") for name in CODE_SETTINGS}
        return {name: code for name, code in named.items() if s.REFERENCE.fullmatch(code)}

    @property
    def has_penalty(self) -> bool:
        """To TensorFlow, weight decay is a term of the loss."""
        return self.optimizer in TF_OPTIMIZERS and self.weight_decay > 0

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
    return without_overruled(base, changes) | changes
