"""How much of an image a recipe can use, which is all that is decoded and cached."""

import math

from abreast.recipe import Recipe


def least_side(recipe: Recipe, *, cropped: bool) -> int:
    """A short side at which even the smallest part that is cut out has the model's size."""
    smallest_part = math.sqrt(recipe.min_crop * 3 / 4) if cropped else recipe.centre
    return math.ceil(max(recipe.image_size) / smallest_part)


def cached_bytes(recipe: Recipe, train: int, val: int, typical_side: int) -> int:
    """Roughly what the decoded images will take."""
    fitted = math.prod(recipe.image_size) * 3
    if recipe.augment != "crop":
        return (train + val) * fitted
    side = min(typical_side, 1.5 * least_side(recipe, cropped=True))
    return int(train * side * side * 4 / 3 * 3) + val * fitted
