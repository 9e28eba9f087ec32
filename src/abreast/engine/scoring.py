"""Scoring: each image once, in full precision, in chunks that no plan can change."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from abreast.data.draws import Ints
from abreast.engine.feed import on_device, staged
from abreast.engine.orders import Score
from abreast.engine.worker import Worker
from abreast.events import Scored
from abreast.models.freeze import evaluating
from abreast.models.weights import load_weights
from abreast.runs.logs import TensorBoardLog

_Chunk = tuple[Tensor, Tensor, Ints]  # inputs, targets, rows


class Scorer:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._features: list[_Chunk] | None = None

    def score(self, step: int) -> Scored | None:
        """All replicas call this together, and all get the total."""
        worker, tallies, images = self._worker, [], 0
        for outputs, (inputs, targets, rows) in self._outputs():
            tallies.append((int(rows[0]), worker.task.tally(outputs, inputs, targets)))
            images += len(rows)
        # Each line leads with its chunk, so that they can be put in an order that no plan changes.
        lines = [F.pad(tally.double().cpu(), (1, 0), value=chunk) for chunk, tally in tallies]
        if not (count := int(sum(own for (own,) in worker.group.gather([images])))):
            return None
        joined = worker.group.join(torch.cat(lines) if lines else torch.empty(0, 0)).numpy()
        return Scored(
            step, count, worker.task.metrics(joined[joined[:, 0].argsort(kind="stable"), 1:], count)
        )

    def _outputs(self) -> Iterator[tuple[Any, _Chunk]]:
        worker = self._worker
        turns = -(-len(worker.dataset.val.array) // (worker.recipe.scoring_chunk * worker.group.size))
        with evaluating(worker.model), torch.no_grad():
            for chunk in self._features or self._head_inputs():
                worker.group.pulse.enter("eval")
                turns -= 1
                yield worker.head(chunk[0]), chunk
        for _ in range(turns * worker.plan.sharded):
            worker.pass_idly()

    def _head_inputs(self) -> Iterator[_Chunk]:
        """A frozen backbone's answers never change, so they are kept if there is room."""
        worker = self._worker
        rows, size = worker.dataset.val.array, worker.recipe.scoring_chunk
        mine = worker.plan.share(worker.group.rank, -(-len(rows) // size))
        kept, room = [], worker.plan.spare_bytes
        for batch in staged(worker, worker.loader.plain, (rows[n * size : (n + 1) * size] for n in mine)):
            if len(batch.rows):
                inputs, targets = on_device(worker, batch)
                if worker.backbone:
                    inputs = worker.backbone(inputs)
                    if (room := room - inputs.nbytes) >= 0:
                        kept.append((inputs, targets, batch.rows))
                yield inputs, targets, batch.rows
        if room >= 0:
            self._features = kept


def score_saved(worker: Worker, order: Score) -> Scored | None:
    if order.weights:
        load_weights(worker.model, order.weights)
    scored = Scorer(worker).score(order.step)
    if scored and order.board and worker.group.leads:
        with contextlib.closing(TensorBoardLog(order.board)) as board:
            board(scored)
    return scored
