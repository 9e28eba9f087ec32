"""What the model makes of each validation image, where scoring gives only the totals."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from abreast.data.draws import Floats, Ints
from abreast.engine.feed import on_device, staged
from abreast.engine.worker import Worker
from abreast.events import Working
from abreast.models.freeze import evaluating


@torch.no_grad()
def examine(worker: Worker) -> list[Floats]:
    """In the chunks that scoring takes, so that the two agree to the image."""
    rows, size = worker.dataset.val.array, worker.recipe.scoring_chunk
    mine, lines = worker.plan.share(worker.group.rank, -(-len(rows) // size)), []
    batches = staged(worker, worker.loader.plain, (rows[n * size : (n + 1) * size] for n in mine))
    with evaluating(worker.model):
        for number, batch in zip(mine, batches, strict=True):
            worker.group.pulse.enter("eval")
            if len(batch.rows):
                inputs, targets = on_device(worker, batch)
                outputs = worker.head(worker.backbone(inputs) if worker.backbone else inputs)
                lines.append(_lines(worker, outputs, inputs, targets, batch.rows))
            if worker.group.speaks:
                worker.tell(Working("looking for mistakes", number * size, len(rows)))
    return lines


def _lines(worker: Worker, outputs: Any, inputs: Tensor, targets: Tensor, rows: Ints) -> Floats:
    if worker.recipe.task == "detect":
        return worker.task.tally(outputs, inputs, targets).numpy()
    if worker.recipe.task == "regress":
        answers = worker.task.answers(outputs, inputs, rows)
        return np.column_stack([rows, [list(answer["values"].values()) for answer in answers]])
    likeliest = outputs.topk(min(5, outputs.shape[1])).indices[:, :1]  # which breaks ties as scoring does
    chances = outputs.softmax(1).gather(1, torch.cat([likeliest, targets[:, None]], 1))
    return np.column_stack([rows, likeliest.cpu().numpy(), chances.nan_to_num().cpu().numpy()])
