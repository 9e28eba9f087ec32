"""The learning rate, as a function of the step alone: no number of devices can speed it up."""

import math

from abreast.recipe import Recipe
from abreast.tf_settings import rates_in


def learning_rate(recipe: Recipe, step: int) -> float:
    """The rate of the update that follows `step` finished steps."""
    if recipe.warmup_caps:
        cap = recipe.lr * step / recipe.warmup_steps if step < recipe.warmup_steps else math.inf
        return min(cap, _scheduled(recipe, step, 0))
    if step < recipe.warmup_steps:
        return recipe.lr * (step + 1) / (recipe.warmup_steps + 1)
    return _scheduled(recipe, step, recipe.warmup_steps)


def _scheduled(recipe: Recipe, step: int, start: int) -> float:
    since = step - start
    match recipe.schedule:
        case "cosine":
            return recipe.lr * (1 + math.cos(math.pi * since / (recipe.steps - start))) / 2
        case "step":
            return recipe.lr * recipe.decay_rate ** (since // recipe.decay_steps)
        case "exponential":
            return recipe.lr * math.pow(recipe.decay_rate, since / recipe.decay_steps)
        case "linear":
            return recipe.lr + (recipe.end_lr - recipe.lr) * min(1, since / recipe.decay_steps)
        case "manual":
            return [recipe.lr, *(rate for first, rate in rates_in(recipe.rates) if first <= step)][-1]
    return recipe.lr
