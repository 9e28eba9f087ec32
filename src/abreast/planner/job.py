"""What is known about a training job before it has a plan."""

import functools
from dataclasses import dataclass

import numpy as np

from abreast.config.recipe import Recipe
from abreast.data.dataset import Dataset
from abreast.data.resolution import input_sizes
from abreast.data.survey import DataFacts
from abreast.hardware.machine import Gpu, Machine
from abreast.models.facts import ModelFacts

SAMPLED_SIZES = 2000


@dataclass(frozen=True)
class Devices:
    """The devices that a command may compute on."""

    gpus: tuple[Gpu, ...]  # empty for the CPU
    count: int  # of GPUs, or of cores, or of groups of cores
    memory: int  # bytes, of the smallest device

    @property
    def noun(self) -> str:
        return "GPU" if self.gpus else "core"

    @property
    def kind(self) -> str:
        return self.gpus[0].kind if self.gpus else "cpu"


@dataclass(frozen=True)
class ResolvedJob:
    """A complete recipe, with the facts about its data, model and machine that the planner needs."""

    recipe: Recipe
    dataset: Dataset
    data_facts: DataFacts
    model_facts: ModelFacts
    machine: Machine
    devices: Devices
    launcher_bytes: int = 0  # it has built the user's Dataset, so a loader worker would take about as much

    @functools.cached_property
    def image_shapes(self) -> int:
        """How many sizes the model gets the training images at, going by a sample of them."""
        if self.recipe.image.fit != "keep" or self.recipe.data.frames:
            return 1
        rows = self.dataset.train.array
        sizes = self.dataset.index.sizes[rows[:: len(rows) // SAMPLED_SIZES + 1]]
        return len(np.unique(input_sizes(sizes, self.recipe), axis=0))

    @property
    def images_to_load(self) -> int:
        """The images that the whole run loads. A frozen backbone sees each fixed view only once."""
        recipe = self.recipe
        images = (recipe.steps - recipe.first_step) * recipe.batch_size
        if recipe.caches_features:
            return min(images, recipe.augment.views * self.data_facts.train_images)
        return images
