"""`abreast.load`: a run's model in the caller's own process."""

import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from abreast.data import augment
from abreast.data.decode import UnreadableError, decode, raw_image
from abreast.data.resolution import least_side
from abreast.data.samples import pixels_of
from abreast.data.slim_preprocessing import preprocessed
from abreast.data.user_code import is_given, not_given
from abreast.errors import InputError
from abreast.events import Event, Note
from abreast.library.packing import bare_copy
from abreast.library.run import Place, given_to
from abreast.library.training import Model
from abreast.models.deployed import Units
from abreast.models.trained import trained_model
from abreast.recipe import Recipe
from abreast.runs.folder import open_run


def load(run: Place, *, model: Model | None = None) -> nn.Module:
    """The trained model, on the CPU and in eval mode, with `classes` and `preprocess` as attributes.

    A `model` that was given to `train` is given again, and is not changed. A regression gives its targets'
    own units, and its `classes` are their names.
    """
    stored, parcel = open_run(Path(run)), given_to(run)
    if isinstance(model, str) or (model is not None and not is_given(stored.recipe.model)):
        raise InputError(f"{stored.path} names its model, {stored.recipe.model}. Leave out `model`.")
    if model is None and is_given(stored.recipe.model):
        if "model" not in parcel:
            raise not_given("model")
        model = parcel.open("model")
    make = (lambda: bare_copy(model)) if isinstance(model, nn.Module) else model
    with stored.weights(_warn) as weights, torch.random.fork_rng([]):
        trained = trained_model(stored, weights, make)
    if stored.outputs.quantities:
        trained.register_forward_hook(Units(stored.outputs.quantities).as_hook)
    for name, value in {"classes": stored.outputs.names, "preprocess": Preprocess(stored.recipe)}.items():
        if hasattr(trained, name):
            _warn(Note(f"The model has a `{name}` of its own, which is left as it is."))
        else:
            setattr(trained, name, value)
    return trained


class Preprocess:
    """An image -> the model's input, without a batch dimension: the very numbers that scoring gives it."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe

    def __call__(self, image: Any) -> Tensor:
        """A path, a file's bytes, a PIL image, or an array."""
        recipe, is_path = self._recipe, isinstance(image, str | os.PathLike)
        try:
            encoded = Path(image).read_bytes() if is_path else _encoded(image)
            pixels = decode(encoded, least_side(recipe, fitted=not recipe.has_preprocessing))
        except (UnreadableError, ValueError) as reason:
            raise InputError(f"{image if is_path else 'The image'} cannot be read: {reason}.") from None
        if recipe.has_preprocessing:
            fitted = preprocessed([pixels], None, recipe)[0]
        else:
            fitted = torch.from_numpy(np.array(augment.fit(pixels, recipe)))
        return (
            ((fitted / 255 - torch.tensor(recipe.mean)) / torch.tensor(recipe.std))
            .permute(2, 0, 1)
            .contiguous()
        )


def _encoded(image: Any) -> bytes:
    if isinstance(image, bytes):
        return image
    pixels = pixels_of(image)
    return raw_image(pixels.tobytes(), *pixels.shape[:2])


def _warn(event: Event) -> None:
    if isinstance(event, Note):
        warnings.warn(event.text, stacklevel=3)
