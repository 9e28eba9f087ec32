"""The learning rate, as a function of the step alone: no number of devices can speed it up."""

import math

from abreast.recipe import Recipe


def learning_rate(recipe: Recipe, step: int) -> float:
    """The rate of the update that follows `step` finished steps."""
    if step < recipe.warmup_steps:
        return recipe.lr * (step + 1) / (recipe.warmup_steps + 1)
    since = step - recipe.warmup_steps
    match recipe.schedule:
        case "cosine":
            return recipe.lr * (1 + math.cos(math.pi * since / (recipe.steps - recipe.warmup_steps))) / 2
        case "step":
            return recipe.lr * recipe.decay_rate ** (since // recipe.decay_steps)
        case "exponential":
            return recipe.lr * math.pow(recipe.decay_rate, since / recipe.decay_steps)
    return recipe.lr
