"""Scoring and predicting: each image once, in full precision, in chunks that no plan can change."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from abreast.data.draws import Ints
from abreast.engine.feed import on_device, staged
from abreast.engine.orders import Score
from abreast.engine.worker import Worker
from abreast.events import Scored
from abreast.models.weights import load_weights
from abreast.runs.logs import TensorBoardLog

_Chunk = tuple[Tensor, Tensor, Ints]  # inputs or outputs, targets, rows


class Scorer:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._features: list[_Chunk] | None = None

    def score(self, step: int) -> Scored | None:
        """All replicas call this together, and all get the total."""
        worker, backend = self._worker, self._worker.backend
        nothing = torch.empty((0, len(worker.dataset.classes)), device=backend.device)
        tally = worker.task.tally(nothing, nothing[:, 0].long()).double()
        images = 0
        for outputs, targets, rows in self._outputs():
            tally += worker.task.tally(outputs, targets)
            images += len(rows)
        sums = torch.cat([tally.cpu(), torch.tensor([images])])
        worker.group.sum(sums)
        *totals, count = sums.tolist()
        return Scored(step, int(count), worker.task.metrics(totals, int(count))) if count else None

    def predict(self) -> dict[int, dict[str, Any]]:
        answers: dict[int, dict[str, Any]] = {}
        for outputs, _, rows in self._outputs():
            answers.update(zip(rows.tolist(), self._worker.task.answers(outputs), strict=True))
        return answers

    def _outputs(self) -> Iterator[_Chunk]:
        with _evaluating(self._worker.model), torch.no_grad():
            for inputs, targets, rows in self._features or self._head_inputs():
                self._worker.group.pulse.enter("eval")
                yield self._worker.head(inputs), targets, rows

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
    if scored and order.board:
        with contextlib.closing(TensorBoardLog(order.board)) as board:
            board(scored)
    return scored


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """`model.train()` afterwards would thaw the frozen layers."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training
