"""What the model makes of each validation image, where scoring gives only the totals."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from abreast.data.draws import Floats, Ints
from abreast.engine.scoring import head_inputs, outputs_of
from abreast.engine.worker import Worker
from abreast.events import Working
from abreast.tasks.classify import Classify
from abreast.tasks.ranking import MOST_LISTED_CLASSES
from abreast.tasks.tag import Tag


def examine(worker: Worker) -> list[Floats]:
    """In the chunks that scoring takes, so that the two agree to the image."""
    lines: list[Floats] = []
    for outputs, chunk in outputs_of(worker, head_inputs(worker, worker.loader)):
        if worker.group.speaks:
            done = len(lines) * worker.group.size * worker.recipe.scoring_chunk
            worker.tell(Working("looking for mistakes", done, len(worker.dataset.val.array)))
        lines.append(_lines(worker, outputs, *chunk))
    return lines


def _lines(worker: Worker, outputs: Any, inputs: Tensor, targets: Tensor, rows: Ints) -> Floats:
    if worker.recipe.task == "detect":
        return worker.task.tally(outputs, inputs, targets).numpy()
    if worker.recipe.task == "regress":
        answers = worker.task.answers(outputs, inputs, rows)
        return np.column_stack([rows, [list(answer["values"].values()) for answer in answers]])
    assert isinstance(worker.task, Classify | Tag)
    scores, given = worker.task.decider.on_host(outputs)
    if isinstance(worker.task, Tag):
        return np.column_stack([rows, scores.nan_to_num(), given])
    chances = scores.gather(1, torch.column_stack([given, targets.cpu()]))
    listed = scores if scores.shape[1] <= MOST_LISTED_CLASSES else scores[:, :0]
    return np.column_stack([rows, given, chances.nan_to_num(), listed])
