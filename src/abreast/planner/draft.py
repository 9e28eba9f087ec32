"""All that is known of some training before it has a plan."""

from dataclasses import dataclass

from abreast.data.dataset import Dataset
from abreast.data.survey import DataFacts
from abreast.hardware.machine import Machine
from abreast.models.facts import ModelFacts
from abreast.planner.devices import Devices
from abreast.recipe import Recipe


@dataclass(frozen=True)
class Draft:
    recipe: Recipe
    dataset: Dataset
    data: DataFacts
    model: ModelFacts
    machine: Machine
    devices: Devices

    @property
    def images_to_load(self) -> int:
        """Over the whole run. A frozen backbone sees each fixed view only once."""
        recipe = self.recipe
        images = recipe.steps * recipe.batch_size
        precomputed = recipe.freeze == "backbone" and recipe.views
        return min(images, recipe.views * self.data.train_images) if precomputed else images
