from abreast.data.survey import DataFacts
from abreast.models.facts import ModelFacts
from abreast.recipe import Recipe
from abreast.tasks.defaults import with_defaults


def recipe(**choices):
    """A whole recipe for a small model, with the product's own defaults."""
    model = ModelFacts({"image_size": (16, 16)}, False, 1, 1, False, False, True)
    given = {"data": "data", "model": "net", "holdout": 0.0, "slice_size": 1} | choices
    return Recipe(**with_defaults(given, DataFacts(100, 0, 32), model))
