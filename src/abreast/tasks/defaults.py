"""The settings that a user leaves unsaid, from the data and the model. Never from the machine."""

import math
from collections.abc import Sequence

from abreast.data.draws import Ints
from abreast.data.live.supply import REUSED_TOGETHER
from abreast.data.skew import is_skewed
from abreast.data.survey import DataFacts
from abreast.data.user_code import is_reference
from abreast.errors import InputError
from abreast.events import Listener, Note
from abreast.models.facts import DETECTORS, TORCHVISION_DETECTORS, ModelFacts
from abreast.recipe import METRICS, Choices, steps_in
from abreast.tasks.ranking import MOST_LISTED_CLASSES
from abreast.tf_settings import PREPROCESSING, TF_OPTIMIZERS
from abreast.viewing import views_differ, with_preset

SMALL_SIDE = 64  # images up to this are shifted rather than cropped, and come in larger batches

# From so few, a new head on strong features learns more than a whole small network does, and sooner.
FEW_PHOTOS = 5000
_FOR_FEW_PHOTOS: Choices = {
    "model": "vit_small_patch14_dinov2",
    "image_size": (224, 224),
    "freeze": "backbone",
}
_ABOUT_THE_MODEL = {
    "pretrained",
    "freeze",
    "trainable",
    "init",
    "image_size",
    "mixup",
    "cutmix",
    "progressive",
}
# From so many small images, a net made for them learns as much from scratch as a pretrained one, and sooner.
MANY_SMALL_IMAGES = 20_000

_IMAGENET_PREPROCESSING: Choices = {
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
    "interpolation": "bilinear",
    "fit": "crop",
    "centre": 0.875,
    "flip": True,
}

# optimizer -> rate at a batch of 32 for a new head, for pretrained layers, and from scratch
_RATES = {
    "adamw": (3e-3, 5e-4, 1e-3),
    "muon": (3e-3, 5e-4, 2.5e-3),
    "sgd": (0.05, 0.01, 0.0125),
    "rmsprop": (3e-4, 5e-5, 1e-4),
}

_OF_TASKS: dict[str, Choices] = {
    "classify": {},
    # A crop could cut away what a tag stands for.
    "tag": {"fit": "squash", "centre": 1.0, "min_crop": 0.8},
    # Nothing that could change what a pose, a size or a brightness means.
    "regress": {"fit": "squash", "centre": 1.0, "augment": "none", "flip": False, "min_crop": 0.8},
    "detect": {"augment": "zoom", "jitter": 0.2, "views": 0, "clip": 10.0},
}
_BALANCES = {
    "sampling": "Rare classes are drawn more often (--balance)",
    "weights": "Rare classes weigh more in the loss",
    "none": "Every image counts alike",
}
DETECTION_BATCH = 8
LEAST_FOR_BATCH_NORM = 16
LIVE_STEPS = 1000


def with_model(choices: Choices, data: DataFacts) -> Choices:
    """Names a model if the user has not: one that learns from few images and is quick on a CPU."""
    if choices.get("task") == "detect":
        model = choices.get("model", DETECTORS[0])
        if model in DETECTORS:
            return {"model": model, "backbone": "resnet18"} | choices
        if choices.get("backbone"):
            raise InputError(f"--backbone goes with --model {', '.join(DETECTORS)}, and not with {model}.")
        is_backbone = not (is_reference(model) or model.startswith(TORCHVISION_DETECTORS))
        return choices | {"model": DETECTORS[0], "backbone": model} if is_backbone else choices
    if "model" in choices:
        return choices
    has_labels = choices.get("task") in ("classify", "tag") and not data.opening
    if data.typical_side <= SMALL_SIDE:
        wants_weights = any(map(choices.get, ("pretrained", "freeze", "trainable", "init")))
        if has_labels and data.train_images >= MANY_SMALL_IMAGES and not wants_weights:
            side = 32 if data.typical_side <= 40 else SMALL_SIDE
            return {"model": "sprintnet", "image_size": (side, side)} | choices
        # At 224 pixels it would spend twelve times as long on detail that the images do not have.
        return {"model": "resnet18", "image_size": (SMALL_SIDE, SMALL_SIDE), "centre": 1.0} | choices
    if has_labels and data.train_images < FEW_PHOTOS and not choices.keys() & _ABOUT_THE_MODEL:
        return _FOR_FEW_PHOTOS | choices
    return {"model": "resnet18"} | choices


def with_defaults(choices: Choices, data: DataFacts, model: ModelFacts) -> Choices:
    """Every setting but the slice size."""
    # Only its maker knows whether a model of the user's own has been trained.
    if choices.get("pretrained") and not (model.has_weights or is_reference(choices["model"])):
        name = choices.get("backbone") or choices["model"]
        raise InputError(f"{name} has no published weights. Leave out --pretrained.")
    task = choices.get("task") or "classify"
    c: Choices = {
        "pretrained": model.has_weights and not choices.get("init"),
        "metric": next(iter(METRICS[task])),
    }
    c |= _IMAGENET_PREPROCESSING | model.customs | _of_slim(model.customs | choices) | _OF_TASKS[task]
    c |= with_preset(choices) | {"task": task}
    small = max(c["image_size"]) <= SMALL_SIDE
    head_only = c.get("freeze") == "backbone" and task != "detect"
    is_trained = bool(c["pretrained"] or c.get("init"))
    if small and "centre" not in choices:
        c["centre"] = 1.0

    c.setdefault("augment", "shift" if small else "crop")
    c.setdefault("min_crop", 0.35)
    fresh = c.get("mixup") or c.get("cutmix") or c.get("progressive") or data.opening
    c.setdefault("views", (2 if views_differ(c) else 1) if head_only and not fresh else 0)
    is_muon = c.get("optimizer") == "muon"  # whose steps are dear, and each get further
    batch_size = _batch_size(task, data.train_images, small) * (
        4 if is_muon and data.train_images >= MANY_SMALL_IMAGES else 1
    )
    c.setdefault("batch_size", max(batch_size, c.get("slice_size", 1)))
    if task == "detect":  # statistics of a few large images are too noisy to normalise by
        c.setdefault("freeze_norm", is_trained and c.get("slice_size", 1) < LEAST_FOR_BATCH_NORM)
    _set_length(c, data, 20 if head_only and c["views"] else 6 if is_trained else 8 if is_muon else 30)

    if is_reference(c.setdefault("optimizer", "adamw")):
        return {"lr": 1.0, "weight_decay": 0.0} | c  # it has its own rates, and `lr` multiplies them
    rule = _rule_like(c["optimizer"])
    rate = _RATES[rule][0 if head_only else 1 if is_trained else 2] * rate_growth(rule, c["batch_size"] / 32)
    if is_trained and not (head_only or task == "detect"):
        rate *= 2 if model.live_norm else 1 / 5  # transformers and their kin soon lose their pretraining
    c.setdefault("lr", float(f"{rate:.2g}"))
    if is_muon:
        c.setdefault("momentum", 0.8)
        if not is_trained:  # so that the weights forget at the pace of a quarter of the run
            c.setdefault("weight_decay", float(f"{min(1, 4 / (c['lr'] * c['steps'])):.2g}"))
    c.setdefault("weight_decay", 0.05 if c["optimizer"] in ("adamw", "muon") else 5e-4)
    return c


def with_balance(choices: Choices, classes: Sequence[str], counts: Ints, tell: Listener) -> Choices:
    """Where always answering the commonest class would score well, and be learnt."""
    if not is_skewed(counts):
        return choices
    # Between two classes, false alarms can cost a weak model more F1 than never finding the rare one.
    metric = "pr_auc" if len(classes) <= MOST_LISTED_CLASSES else "macro_f1"
    choices = {"balance": "sampling", "metric": metric} | choices
    sizes = {name: count for name, count in zip(classes, counts.tolist(), strict=True) if count}
    most, least = (pick(sizes, key=sizes.__getitem__) for pick in (max, min))
    tell(
        Note(
            f"The classes are skewed, from {sizes[most]:,} images of {most!r} down to {sizes[least]:,} of "
            f"{least!r}: always answering {most!r} is right for {sizes[most] / counts.sum():.1%}. "
            f"{_BALANCES[choices['balance']]}, and the best checkpoint is by {choices['metric']}."
        )
    )
    return choices


def decay_period(steps: int) -> int:
    return math.ceil(steps / 3)


def rate_growth(optimizer: str, batch_growth: float) -> float:
    """Plain gradient descent scales with the batch, and the adaptive rules with its root."""
    return batch_growth if _rule_like(optimizer) == "sgd" else math.sqrt(batch_growth)


def target_weights(given: str, names: Sequence[str]) -> list[float]:
    weights = {name: float(weight) for name, _, weight in (p.rpartition("=") for p in given.split(",") if p)}
    if stranger := next((name for name in weights if name not in names), None):
        raise InputError(f"--target-weights names {stranger!r}, but the targets are {', '.join(names[:20])}.")
    if given and not any(weights.get(name, 1) for name in names):
        raise InputError("--target-weights gives every target a weight of 0, which leaves nothing to learn.")
    return [weights.get(name, 1.0) for name in names]


def _of_slim(choices: Choices) -> Choices:
    """Its ways of preprocessing do their own augmenting, and end on their own scale."""
    if choices.get("preprocessing") not in PREPROCESSING:
        return {}
    mean, scale = PREPROCESSING[choices["preprocessing"]]
    return {"mean": tuple(m / 255 for m in mean), "std": (scale / 255,) * 3, "augment": "none", "flip": False}


def _set_length(c: Choices, data: DataFacts, epochs: int) -> None:
    if data.opening:
        if "epochs" in c:
            raise InputError("A renderer's frames have no epochs. Give the length of the run as --steps.")
        if data.opening.ended and data.train_images < c["batch_size"]:
            raise InputError(
                f"{c['data']} ends after {data.train_images} frames to train on, which is less than one "
                f"batch of {c['batch_size']}. Lower --batch-size."
            )
        blocks, rest = divmod(data.train_images // c["batch_size"], REUSED_TOGETHER)
        available = blocks * REUSED_TOGETHER * c.get("reuse", 1) + rest
        c.setdefault("steps", available if data.opening.ended else LIVE_STEPS)
    elif "epochs" in c:
        c["steps"] = steps_in(c.pop("epochs"), data.train_images, c["batch_size"])
    fewest = 100
    if c["task"] == "detect":  # most of a detector's layers are new, however good its backbone is
        epochs, fewest = 2 * epochs, steps_in(30, min(data.train_images, 160), c["batch_size"])
    c.setdefault("steps", max(fewest, steps_in(epochs, data.train_images, c["batch_size"])))
    c.setdefault("warmup_steps", c["steps"] // 20)
    c.setdefault("decay_steps", decay_period(c["steps"]))


def _batch_size(task: str, images: int, small: bool) -> int:
    """Larger for more data, which has steps to spare and more devices to feed."""
    if task == "detect":
        return min(DETECTION_BATCH, images)
    by_data = 32 if images < 5_000 else 128 if images < 200_000 else 256
    return max(2, min(images, max(by_data, 64 if small else 32)))


def _rule_like(optimizer: str) -> str:
    """With slim's epsilon of 1, even its adaptive rules take steps of about the size of plain descent's."""
    return "sgd" if optimizer in TF_OPTIMIZERS else optimizer
