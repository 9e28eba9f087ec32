"""The settings that a user leaves unsaid, from the data and the model. Never from the machine."""

import math

from abreast.data.survey import DataFacts
from abreast.errors import InputError
from abreast.models.facts import ModelFacts
from abreast.recipe import Choices, steps_in

SMALL_SIDE = 64  # images up to this are shifted rather than cropped, and come in larger batches

_IMAGENET_PREPROCESSING: Choices = {
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
    "interpolation": "bilinear",
    "fit": "crop",
    "centre": 0.875,
}

# optimizer -> rate at a batch of 32 for a new head, for pretrained layers, and from scratch
_RATES = {"adamw": (3e-3, 5e-4, 1e-3), "sgd": (0.05, 0.01, 0.0125), "rmsprop": (3e-4, 5e-5, 1e-4)}


def with_model(choices: Choices, data: DataFacts) -> Choices:
    """Names a model if the user has not: one that learns from few images and is quick on a CPU."""
    if "model" in choices:
        return choices
    if data.typical_side <= SMALL_SIDE:
        # At 224 pixels it would spend twelve times as long on detail that the images do not have.
        return {"model": "resnet18", "image_size": (SMALL_SIDE, SMALL_SIDE), "centre": 1.0} | choices
    return {"model": "resnet18"} | choices


def with_defaults(choices: Choices, data: DataFacts, model: ModelFacts) -> Choices:
    """Every setting but the slice size."""
    if choices.get("pretrained") and not model.has_weights:
        raise InputError(f"{choices['model']} has no published weights. Leave out --pretrained.")
    c: Choices = {"pretrained": model.has_weights, "flip": True}
    c |= _IMAGENET_PREPROCESSING | model.customs | choices
    small = max(c["image_size"]) <= SMALL_SIDE
    head_only = c.get("freeze") == "backbone"
    mixed = c.get("mixup") or c.get("cutmix")
    if small and "centre" not in choices:
        c["centre"] = 1.0

    c.setdefault("augment", "shift" if small else "crop")
    c.setdefault("min_crop", 0.35)
    c.setdefault("views", 2 if head_only and not mixed else 0)
    c.setdefault("batch_size", max(_batch_size(data.train_images, small), c.get("slice_size", 1)))

    steps_an_epoch = data.train_images / c["batch_size"]
    if "epochs" in c:
        c["steps"] = steps_in(c.pop("epochs"), data.train_images, c["batch_size"])
    epochs = 20 if head_only and c["views"] else 6 if c["pretrained"] else 30
    c.setdefault("steps", max(100, math.ceil(epochs * steps_an_epoch)))
    c.setdefault("warmup_steps", c["steps"] // 20)
    c.setdefault("decay_steps", math.ceil(c["steps"] / 3))

    c.setdefault("optimizer", "adamw")
    rate = _RATES[c["optimizer"]][0 if head_only else 1 if c["pretrained"] else 2]
    # Plain gradient descent scales with the batch, and the adaptive rules with its root.
    rate *= (c["batch_size"] / 32) ** (1 if c["optimizer"] == "sgd" else 0.5)
    if c["pretrained"] and not head_only and not model.live_norm:
        rate /= 5  # transformers and their kin lose their pretraining at a ResNet's rate
    c.setdefault("lr", float(f"{rate:.2g}"))
    c.setdefault("weight_decay", 0.05 if c["optimizer"] == "adamw" else 5e-4)
    return c


def _batch_size(images: int, small: bool) -> int:
    """Larger for more data, which has steps to spare and more devices to feed."""
    by_data = 32 if images < 5_000 else 128 if images < 200_000 else 256
    return max(2, min(images, max(by_data, 64 if small else 32)))
