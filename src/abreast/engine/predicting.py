"""A replica's answers for its share of some images, in the chunks and precision of scoring."""

from typing import Any

import torch

from abreast.data.dataset import Dataset
from abreast.data.loader import Loader
from abreast.engine.feed import on_device, staged
from abreast.engine.worker import Worker
from abreast.models.freeze import evaluating
from abreast.tasks.table import TASKS


@torch.no_grad()
def predict(worker: Worker, dataset: Dataset) -> dict[int, dict[str, Any]]:
    """By row. The worker was prepared with the model, and `dataset` is another each time."""
    recipe, pulse = worker.recipe, worker.group.pulse
    loader, task = Loader(dataset, recipe, None, worker.tell, pulse.beat), TASKS[recipe.task](recipe, dataset)
    rows, size = dataset.val.array, recipe.scoring_chunk
    mine = worker.plan.share(worker.group.rank, -(-len(rows) // size))
    answers: dict[int, dict[str, Any]] = {}
    with evaluating(worker.model):
        for batch in staged(worker, loader.plain, (rows[n * size : (n + 1) * size] for n in mine)):
            pulse.enter("eval")
            if len(batch.rows):
                inputs, _ = on_device(worker, batch)
                outputs = worker.head(worker.backbone(inputs) if worker.backbone else inputs)
                answers.update(
                    zip(batch.rows.tolist(), task.answers(outputs, inputs, batch.rows), strict=True)
                )
    return answers
