"""Optimizers by name, fused where torch has a fused kernel."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn, optim

from abreast.recipe import Recipe

Groups = list[dict[str, Any]]

OPTIMIZERS: dict[str, Callable[[Groups, Recipe], optim.Optimizer]] = {
    "sgd": lambda groups, r: optim.SGD(groups, r.lr, momentum=r.momentum, fused=True),
    "adamw": lambda groups, r: optim.AdamW(groups, r.lr, betas=(r.momentum, 0.999), fused=True),
    "rmsprop": lambda groups, r: optim.RMSprop(groups, r.lr, alpha=0.9, eps=1e-3, momentum=r.momentum),
}


def make_optimizer(parameters: Sequence[nn.Parameter], recipe: Recipe) -> optim.Optimizer:
    groups: Groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": recipe.weight_decay},
        {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
    ]
    return OPTIMIZERS[recipe.optimizer]([group for group in groups if group["params"]], recipe)
