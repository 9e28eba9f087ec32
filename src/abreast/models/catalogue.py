"""Models by name: our small ones, the user's own, and all of timm's."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from abreast.data.user_code import blame, find_function, is_reference
from abreast.errors import InputError, did_you_mean
from abreast.models.facts import ModelSpec
from abreast.models.small import CifarNet, LeNet, SmallNet
from abreast.recipe import Choices, Size

_SMALL_IMAGES = {"image_size": (32, 32), "mean": (0.5,) * 3, "std": (0.25,) * 3, "centre": 1.0}
_DIGITS = {"image_size": (28, 28), "mean": (0.5,) * 3, "std": (0.5,) * 3, "centre": 1.0, "flip": False}

BUILT_IN: dict[str, tuple[Callable[[int, Size], nn.Module], Choices]] = {
    "cifarnet": (CifarNet, _SMALL_IMAGES),
    "lenet": (LeNet, _DIGITS),
    "smallnet": (SmallNet, _SMALL_IMAGES),
}


class Built(NamedTuple):
    module: nn.Module
    customs: Choices
    has_weights: bool = False


def build(spec: ModelSpec) -> Built:
    if spec.name in BUILT_IN:
        make, customs = BUILT_IN[spec.name]
        return Built(make(spec.classes, spec.image_size or customs["image_size"]), customs)
    return _build_own(spec) if is_reference(spec.name) else _build_timm(spec)


def _build_own(spec: ModelSpec) -> Built:
    function = find_function(spec.name)
    try:
        module = function(spec.classes) if inspect.signature(function).parameters else function()
    except Exception as error:
        raise InputError(f"{spec.name} failed: {blame(spec.name, error)}") from None
    if not isinstance(module, nn.Module):
        raise InputError(f"{spec.name} must return a torch.nn.Module, not {type(module).__name__}.")
    return Built(module, {})


def _build_timm(spec: ModelSpec) -> Built:
    import timm  # takes seconds, which the other models need not wait for

    options: dict[str, Any] = {"num_classes": spec.classes}
    if not spec.name.startswith(("hf-hub:", "local-dir:")):
        if not timm.is_model(spec.name):
            close = did_you_mean(spec.name, [*timm.list_models(), *BUILT_IN])
            raise InputError(
                f"There is no model named {spec.name!r}.{close} "
                f"Name a timm model, one of {', '.join(BUILT_IN)}, or your own as file.py:function."
            )
        try:
            known = timm.models.get_pretrained_cfg(spec.name)
        except RuntimeError:
            tags = timm.list_pretrained(spec.name.partition(".")[0] + ".*")
            raise InputError(
                f"timm has no weights named {spec.name!r}.{did_you_mean(spec.name, tags)}"
            ) from None
        if known and known.fixed_input_size and spec.image_size:
            options["img_size"] = spec.image_size
    try:
        module = timm.create_model(spec.name, pretrained=spec.pretrained, **options)
    except OSError as error:
        raise InputError(
            f"The weights of {spec.name} are not on this machine and cannot be fetched from the Hugging Face "
            f"hub ({type(error).__name__}). Check the network, or train from scratch with --no-pretrained."
        ) from None
    except (AssertionError, TypeError, ValueError) as error:
        raise InputError(f"timm cannot build {spec.name} with {options}: {error}") from None
    config: Any = module.pretrained_cfg
    customs = {
        "image_size": tuple(config["input_size"][1:]),
        "mean": tuple(config["mean"]),
        "std": tuple(config["std"]),
        "interpolation": "bilinear" if config.get("interpolation") == "bilinear" else "bicubic",
        "fit": "squash" if config.get("crop_mode") == "squash" else "crop",
        "centre": min(1.0, config.get("crop_pct") or 0.875),
    }
    return Built(module, customs, any(config.get(source) for source in ("hf_hub_id", "url", "file")))
