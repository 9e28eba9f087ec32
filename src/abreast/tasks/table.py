"""Tasks by name."""

from collections.abc import Callable, Sequence

from abreast.recipe import Recipe
from abreast.tasks.classify import Classify
from abreast.tasks.task import Task

TASKS: dict[str, Callable[[Recipe, Sequence[str]], Task]] = {"classify": Classify}
