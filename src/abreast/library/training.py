"""`abreast.train` and `abreast.resume`."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from abreast.errors import InputError
from abreast.hardware.parcel import Parcel
from abreast.library.calling import Callback, call
from abreast.library.run import Place, Run, given_to, remembering, split_pins
from abreast.recipe import RECIPE_SETTINGS, override
from abreast.runs.claim import default_paths
from abreast.runs.recipe_file import read_choices

Data = Place | Dataset[Any] | Sequence[Any] | Callable[..., Any]
Model = str | nn.Module | Callable[..., nn.Module]


def train(
    data: Data,
    *,
    val: Data | None = None,
    model: Model | None = None,
    loss: str | Callable[[Any, Tensor], Tensor] | None = None,
    optimizer: str | Callable[[nn.Module], torch.optim.Optimizer] | None = None,
    metrics: str | Callable[[Tensor, Tensor], Mapping[str, float] | float] | None = None,
    callbacks: Sequence[Callback] = (),
    run: Place | None = None,
    recipe: Place | None = None,
    accept_changed_data: bool = False,
    quiet: bool = False,
    **settings: Any,
) -> Run:
    """Trains on every device. `settings` are the flags of `abreast train`, as in `batch_size=64`.

    The replicas train copies, so `model` itself stays as it is. `load` gives the trained one.
    """
    own = {"data": data, "val": val, "model": model, "loss": loss, "optimizer": optimizer, "metrics": metrics}
    choices, pins, parcel = split_pins(own | settings, RECIPE_SETTINGS)
    choices = override(read_choices(Path(recipe)) if recipe else {}, choices)
    if not choices.get("data"):
        raise InputError("`data` must name the images, or be a Dataset.")
    path = Path(run) if run else None
    if parcel and not path and "WORLD_SIZE" not in os.environ:
        # An unfinished run with these settings may well be that of other objects.
        path = next(path for path in default_paths(*map(_word, (data, model))) if not path.exists())
    finished = call(
        "train", parcel, choices, pins, path, accept_changed_data, quiet=quiet, callbacks=callbacks
    )
    return remembering(finished.run, parcel, quiet)


def resume(
    run: Place,
    *,
    callbacks: Sequence[Callback] = (),
    accept_changed_data: bool = False,
    quiet: bool = False,
    **settings: Any,
) -> Run:
    """Goes on with a run. `settings` are the flags of `abreast resume`, and the objects that it was given."""
    changes, pins, parcel = split_pins(settings, RECIPE_SETTINGS)
    parcel, path = Parcel(given_to(run) | parcel), Path(run)
    call("resume", parcel, changes, pins, path, accept_changed_data, quiet=quiet, callbacks=callbacks)
    return remembering(path, parcel, quiet)


def _word(value: Any) -> str:
    if isinstance(value, str | os.PathLike):
        return "" if "://" in str(value) else Path(value).name.partition(".")[0]
    return "" if value is None else getattr(value, "__name__", type(value).__name__)
