"""Tasks by name."""

from collections.abc import Callable

from abreast.data.dataset import Dataset
from abreast.recipe import Recipe
from abreast.tasks.classify import Classify
from abreast.tasks.detect import Detect
from abreast.tasks.regress import Regress
from abreast.tasks.tag import Tag
from abreast.tasks.task import Task

TASKS: dict[str, Callable[[Recipe, Dataset], Task]] = {
    "classify": Classify,
    "tag": Tag,
    "regress": Regress,
    "detect": Detect,
}
