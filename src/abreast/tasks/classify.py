"""One class for each image."""

import math
import random
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from abreast.data.dataset import Dataset
from abreast.data.draws import Floats, Ints
from abreast.events import Metrics
from abreast.recipe import Recipe
from abreast.tasks.task import Forward, with_auxiliary


class Classify:
    def __init__(self, recipe: Recipe, dataset: Dataset) -> None:
        self._recipe = recipe
        self._classes = dataset.outputs.classes

    def loss(self, forward: Forward, inputs: Tensor, targets: Tensor, seed: int) -> Tensor:
        recipe = self._recipe
        own = 1.0
        if recipe.mixup or recipe.cutmix:
            inputs, own = mix(inputs, recipe.mixup, recipe.cutmix, random.Random(seed))

        def loss_of(scores: Tensor) -> Tensor:
            loss = F.cross_entropy(scores, targets, label_smoothing=recipe.label_smoothing)
            if own < 1:
                partners = F.cross_entropy(scores, targets.roll(1), label_smoothing=recipe.label_smoothing)
                loss = own * loss + (1 - own) * partners
            return loss

        return with_auxiliary(loss_of, forward(inputs))

    def tally(self, outputs: Tensor, inputs: Tensor, targets: Tensor) -> Tensor:
        hits = outputs.topk(min(5, len(self._classes))).indices == targets[:, None]
        return torch.stack([hits[:, 0].sum(), hits.sum()])[None]

    def metrics(self, tallies: Floats, images: int) -> Metrics:
        return dict(zip(("top1", "top5"), (tallies.sum(0) / images).tolist(), strict=True))

    def answers(self, outputs: Tensor, inputs: Tensor, rows: Ints) -> list[dict[str, Any]]:
        scores, places = outputs.softmax(1).max(1)
        return [
            {"label": self._classes[place], "score": score}
            for place, score in zip(places.tolist(), scores.tolist(), strict=True)
        ]


def mix(images: Tensor, mixup: float, cutmix: float, rng: random.Random) -> tuple[Tensor, float]:
    """Mixes each image with the one before it in the slice. Returns the share that is still its own."""
    partners = images.roll(1, 0)
    if not cutmix or (mixup and rng.random() < 0.5):
        own = rng.betavariate(mixup, mixup)
        return partners.lerp(images, own), own
    height, width = images.shape[2:]
    side = math.sqrt(1 - rng.betavariate(cutmix, cutmix))
    rows, columns = round(side * height), round(side * width)
    top, left = rng.randint(0, height - rows), rng.randint(0, width - columns)
    patch = (..., slice(top, top + rows), slice(left, left + columns))
    mixed = images.clone()
    mixed[patch] = partners[patch]
    return mixed, 1 - rows * columns / (height * width)
