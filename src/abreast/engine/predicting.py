"""A replica's answers for its share of some images, in the chunks and precision of scoring."""

from typing import Any

from abreast.data.dataset import Dataset
from abreast.data.loader import Loader
from abreast.engine.scoring import head_inputs, outputs_of
from abreast.engine.worker import Worker
from abreast.tasks.classify import Classify
from abreast.tasks.table import TASKS


def predict(worker: Worker, dataset: Dataset, all_scores: bool) -> dict[int, dict[str, Any]]:
    """By row. The worker was prepared with the model, and `dataset` is another each time."""
    recipe, pulse = worker.recipe, worker.group.pulse
    loader, task = Loader(dataset, recipe, None, worker.tell, pulse.beat), TASKS[recipe.task](recipe, dataset)
    answers: dict[int, dict[str, Any]] = {}
    for outputs, (inputs, _, rows) in outputs_of(worker, head_inputs(worker, loader)):
        answers.update(zip(rows.tolist(), task.answers(outputs, inputs, rows), strict=True))
        if all_scores and isinstance(task, Classify):
            for row, scores in zip(rows.tolist(), task.decider.on_host(outputs)[0].tolist(), strict=True):
                answers[row]["scores"] = dict(zip(dataset.outputs.classes, scores, strict=True))
    return answers
