"""How much of an image a recipe can use, which is all that is decoded and cached."""

import math

from abreast.data.cache import Demand
from abreast.data.decode import MAX_PIXELS
from abreast.data.survey import DataFacts
from abreast.recipe import Recipe
from abreast.tf_settings import VGG_SIDES


def least_side(recipe: Recipe, *, fitted: bool) -> int:
    """A short side at which even the smallest part that is cut out has the model's size."""
    if recipe.transform and not fitted:  # there is no telling how small a part it takes
        return MAX_PIXELS
    if recipe.has_preprocessing:  # two of slim's ways never resize
        sides = {"vgg": VGG_SIDES[1], "inception": 4 * max(recipe.image_size)}
        return max(sides.get(recipe.preprocessing, MAX_PIXELS), *recipe.image_size)
    zooms_in = not fitted and recipe.augment in ("crop", "zoom")
    smallest_part = math.sqrt(recipe.min_crop * 3 / 4) if zooms_in else recipe.centre
    return math.ceil((min if recipe.fit == "keep" else max)(recipe.image_size) / smallest_part)


def training_bytes(recipe: Recipe, data: DataFacts) -> int:
    """Roughly what the decoded training images take."""
    if recipe.fits_first:
        return data.train_images * math.prod(recipe.image_size) * 3
    side = min(data.typical_side, 1.5 * least_side(recipe, fitted=False))
    return int(data.train_images * side * side * 4 / 3 * 3)


def cache_demand(recipe: Recipe, data: DataFacts) -> Demand:
    size = 0 if recipe.random_dataset else training_bytes(recipe, data)
    size += data.val_images * math.prod(recipe.image_size) * 3
    shaping = (
        recipe.image_size,
        recipe.augment,
        recipe.min_crop,
        recipe.centre,
        recipe.fit,
        recipe.interpolation,
        recipe.preprocessing,
        recipe.fits_first,
        bool(recipe.transform),
    )
    return Demand(size, ascii((recipe.data, recipe.val, recipe.query, data, shaping)))
