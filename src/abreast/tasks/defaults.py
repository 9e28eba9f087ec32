"""Defaults for the settings that a user leaves out. They depend on the data and model, never the machine."""

import math
import statistics

from abreast.config.errors import InputError
from abreast.config.overrides import PRESETS, RecipeOverrides, only, views_differ, with_preset
from abreast.config.plugins import PluginTable
from abreast.config.recipe import steps_in
from abreast.data.live.ring import REUSE_BLOCK_BATCHES
from abreast.data.pipelines import find_pipeline
from abreast.data.survey import DataFacts
from abreast.data.user_code import is_reference
from abreast.models.facts import ModelFacts
from abreast.tasks.spec import MANY_SMALL_IMAGES, SMALL_SIDE, TaskSpec
from abreast.tasks.table import DEFAULT_TASK, task_spec

RENDERER_STEPS = 1000
HEAD_EPOCHS, PRETRAINED_EPOCHS = 20, 6
# On large data, a head takes fewer epochs than that: these steps, or else one epoch.
_ENOUGH_HEAD_STEPS = 4000
# So does fine-tuning: one epoch, within these limits. It is by far the more costly stage.
_ENOUGH_FINE_TUNING_IMAGES, _MAX_FINE_TUNING_IMAGES = 32_000, 256_000
# Where images look alike, a head has large weights, and one step at a third of the peak rate would undo it.
MIN_FINE_TUNING_WARMUP = 50
MAX_TRIAL_STEPS = 500
# Layers under a trained head have less to learn than under a new one.
_LR_FACTOR_AFTER_HEAD = 0.2

_IMAGENET_PREPROCESSING: RecipeOverrides = {
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
    "interpolation": "bilinear",
    "fit": "crop",
    "centre": 0.875,
    "flip": True,
}
# At a batch size of 32: for a new head, for pretrained layers, and from scratch.
_LEARNING_RATES = {
    "adamw": (3e-3, 5e-4, 1e-3),
    "muon": (3e-3, 5e-4, 2.5e-3),
    "sgd": (0.05, 0.01, 0.0125),
    "rmsprop": (3e-4, 5e-5, 1e-4),
}


def with_defaults(given: RecipeOverrides, data: DataFacts, model: ModelFacts) -> RecipeOverrides:
    """Fills in every setting but the slice size."""
    # Only its author knows whether a model of the user's own has been trained.
    if given.get("pretrained") and not (model.has_weights or is_reference(given["model"])):
        name = given.get("backbone") or given["model"]
        raise InputError(f"{name} has no published weights. Leave out --pretrained.")
    spec = task_spec(given.get("task") or DEFAULT_TASK)
    settings: RecipeOverrides = {
        "pretrained": model.has_weights and not given.get("init"),
        "metric": next(iter(spec.metrics)),
        "optimizer": "adamw",
    }
    settings |= _IMAGENET_PREPROCESSING | model.defaults | _pipeline_defaults(model.defaults | given)
    settings |= spec.defaults | with_preset(given, rotates=spec.presets_rotate) | {"task": spec.name}
    if settings.get("channels", 3) != 3:  # the model's normalisation is for red, green and blue
        mean, std = (round(statistics.fmean(values), 4) for values in (settings["mean"], settings["std"]))
        settings |= RecipeOverrides(mean=(mean,), std=(std,)) | only(given, ("mean", "std"))
    are_small = max(settings["image_size"]) <= SMALL_SIDE
    head_only = settings.get("freeze") == "backbone" and spec.splits_backbone
    is_pretrained = bool(settings["pretrained"] or settings.get("init"))
    is_muon = settings["optimizer"] == "muon"  # whose steps cost more, and each get further

    if are_small and "centre" not in given:
        settings["centre"] = 1.0
    settings.setdefault("augment", "shift" if are_small else "crop")
    settings.setdefault("min_crop", 0.7 if head_only and data.typical_side <= SMALL_SIDE else 0.35)
    if settings.get("fine_tune"):  # the head may do without
        settings.setdefault("fine_tune_augment", settings["augment"])
        settings.setdefault("fine_tune_flip", settings["flip"])
    needs_fresh_images = data.renderer or any(map(settings.get, ("mixup", "cutmix", "progressive")))
    if head_only and not needs_fresh_images:
        if not _asks_for_augmentation(given):  # a head learns as much from each image as it is
            settings |= PRESETS["none"]
        settings.setdefault("views", 2 if views_differ(settings) else 1)
    settings.setdefault("views", 0)

    batch_size = spec.default_batch_size(data.train_images, are_small)
    if is_muon and data.train_images >= MANY_SMALL_IMAGES:
        batch_size *= 4
    settings.setdefault("batch_size", max(batch_size, settings.get("slice_size", 1)))
    settings = spec.with_training_defaults(settings, is_pretrained)

    epochs: float = PRETRAINED_EPOCHS if is_pretrained else 8 if is_muon else 30
    if head_only and settings["views"]:
        epochs = _head_epochs(HEAD_EPOCHS, settings, data)
    elif settings.get("fine_tune"):
        epochs = _head_epochs(epochs, settings, data)
    _set_fine_tuning(settings, spec, data, model)
    _set_length(settings, spec, data, epochs)
    _set_optimizer(settings, spec, model, head_only, is_pretrained)
    return settings


def with_implied_fine_tuning(settings: RecipeOverrides) -> RecipeOverrides:
    """Any setting of fine-tuning asks for it, unless it is turned off."""
    if any(key.startswith("fine_tune_") for key in settings):
        return RecipeOverrides(fine_tune=settings.get("fine_tune_steps") != 0) | settings
    return settings


def with_head_first(settings: RecipeOverrides) -> RecipeOverrides:
    return RecipeOverrides(freeze="backbone") | settings if settings.get("fine_tune") else settings


def decay_period(steps: int) -> int:
    return math.ceil(steps / 3)


def lr_growth(optimizer: str, batch_growth: float) -> float:
    """SGD's learning rate scales with the batch size, and adaptive optimizers' with its square root."""
    return batch_growth if _tuned_like(optimizer) == "sgd" else math.sqrt(batch_growth)


def _asks_for_augmentation(given: RecipeOverrides) -> bool:
    has_preset = given.get("preset", "auto") != "auto"
    return has_preset or views_differ(given) or bool(given.keys() & {"views", "min_crop"})


def _pipeline_defaults(settings: RecipeOverrides) -> RecipeOverrides:
    """A `--preprocessing` pipeline does its own augmentation, and has its own normalisation."""
    if not (pipeline := find_pipeline(settings.get("preprocessing", "none"))):
        return {}
    mean, scale = pipeline.mean, pipeline.std
    return {"mean": tuple(m / 255 for m in mean), "std": (scale / 255,) * 3, "augment": "none", "flip": False}


def _head_epochs(usual: float, settings: RecipeOverrides, data: DataFacts) -> float:
    return min(usual, max(1, _ENOUGH_HEAD_STEPS * settings["batch_size"] / data.train_images))


def _set_fine_tuning(settings: RecipeOverrides, spec: TaskSpec, data: DataFacts, model: ModelFacts) -> None:
    if not settings.get("fine_tune"):
        settings["fine_tune_steps"] = 0
        return
    images, batch_size, optimizer = data.train_images, settings["batch_size"], settings["optimizer"]
    if "epochs" in settings:
        steps = steps_in(settings["epochs"], images, batch_size)
    else:
        enough = min(max(images, _ENOUGH_FINE_TUNING_IMAGES), _MAX_FINE_TUNING_IMAGES)
        steps = spec.default_steps(min(PRETRAINED_EPOCHS, enough / images), images, batch_size)
    if not settings.setdefault("fine_tune_steps", steps):
        settings["fine_tune"] = False
        return
    tenth, growth = settings["fine_tune_steps"] // 10, lr_growth(optimizer, batch_size / 32)
    # A larger batch has a higher peak rate, and must rise to it no faster.
    settings.setdefault("fine_tune_warmup", max(tenth, math.ceil(MIN_FINE_TUNING_WARMUP * max(1, growth))))
    trial = min(max(tenth, MIN_FINE_TUNING_WARMUP), MAX_TRIAL_STEPS, settings["fine_tune_steps"])
    settings.setdefault("fine_tune_trial", trial if data.val_images else 0)
    if not (settings.get("fine_tune_lr") or is_reference(optimizer)):
        lr = _LEARNING_RATES[_tuned_like(optimizer)][1] * growth
        lr *= spec.fine_tuning_lr_factor((model.unfrozen or model).trains_batch_norm) * _LR_FACTOR_AFTER_HEAD
        settings["fine_tune_lr"] = float(f"{lr:.2g}")


def _set_length(settings: RecipeOverrides, spec: TaskSpec, data: DataFacts, epochs: float) -> None:
    images, batch_size = data.train_images, settings["batch_size"]
    if data.renderer:
        if "epochs" in settings:
            raise InputError("A renderer's frames have no epochs. Give the length of the run as --steps.")
        if data.renderer.ended and images < batch_size:
            raise InputError(
                f"{settings['data']} ends after {images} frames to train on, which is less than one "
                f"batch of {batch_size}. Lower --batch-size."
            )
        blocks, rest = divmod(images // batch_size, REUSE_BLOCK_BATCHES)
        available = blocks * REUSE_BLOCK_BATCHES * settings.get("reuse", 1) + rest
        settings.setdefault("steps", available if data.renderer.ended else RENDERER_STEPS)
    elif "epochs" in settings:
        settings["steps"] = steps_in(settings.pop("epochs"), images, batch_size)
    settings.setdefault("steps", spec.default_steps(epochs, images, batch_size))
    settings.setdefault("warmup_steps", settings["steps"] // 20)
    settings.setdefault("decay_steps", decay_period(settings["steps"]))


def _set_optimizer(
    settings: RecipeOverrides, spec: TaskSpec, model: ModelFacts, head_only: bool, is_pretrained: bool
) -> None:
    optimizer = settings["optimizer"]
    if is_reference(optimizer):  # it has its own learning rates, which `lr` multiplies
        settings.setdefault("lr", 1.0)
        settings.setdefault("weight_decay", 0.0)
        return
    for_head, for_pretrained, from_scratch = _LEARNING_RATES[_tuned_like(optimizer)]
    lr = for_head if head_only else for_pretrained if is_pretrained else from_scratch
    lr *= lr_growth(optimizer, settings["batch_size"] / 32)
    if is_pretrained and not head_only:
        lr *= spec.fine_tuning_lr_factor(model.trains_batch_norm)
    settings.setdefault("lr", float(f"{lr:.2g}"))
    if optimizer == "muon":
        settings.setdefault("momentum", 0.8)
        if not is_pretrained:  # so that the weights decay with a time constant of a quarter of the run
            decay = min(1, 4 / (settings["lr"] * settings["steps"]))
            settings.setdefault("weight_decay", float(f"{decay:.2g}"))
    settings.setdefault("weight_decay", 0.05 if optimizer in ("adamw", "muon") else 5e-4)


def _tuned_like(optimizer: str) -> str:
    """A plugin's optimizers take steps of about the size of SGD's, so they get its learning rates."""
    return "sgd" if optimizer in PluginTable("optimizers") else optimizer
