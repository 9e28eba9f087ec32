"""Scoring: each image once, in full precision, in chunks that no plan can change."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from abreast.data.draws import Ints
from abreast.data.loader import Loader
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
        for answered in outputs_of(worker, self._features or self._keeping_features()):
            turns -= 1
            yield answered
        for _ in range(turns * worker.plan.sharded):
            worker.pass_idly()

    def _keeping_features(self) -> Iterator[_Chunk]:
        """A frozen backbone's answers never change, so they are kept if there is room."""
        worker = self._worker
        kept, room = [], worker.plan.spare_bytes
        for chunk in head_inputs(worker, worker.loader):
            if worker.backbone and (room := room - chunk[0].nbytes) >= 0:
                kept.append(chunk)
            yield chunk
        if room >= 0:
            self._features = kept


def head_inputs(worker: Worker, loader: Loader) -> Iterator[_Chunk]:
    """This replica's share of the loader's validation images, for `outputs_of`."""
    rows, size = loader.dataset.val.array, worker.recipe.scoring_chunk
    mine = worker.plan.share(worker.group.rank, -(-len(rows) // size))
    for batch in staged(worker, loader.plain, (rows[n * size : (n + 1) * size] for n in mine)):
        if len(batch.rows):
            inputs, targets = on_device(worker, batch)
            yield worker.backbone(inputs) if worker.backbone else inputs, targets, batch.rows


def outputs_of(worker: Worker, chunks: Iterable[_Chunk]) -> Iterator[tuple[Any, _Chunk]]:
    with evaluating(worker.model), torch.no_grad():
        for chunk in chunks:
            worker.group.pulse.enter("eval")
            yield worker.head(chunk[0]), chunk


def score_saved(worker: Worker, order: Score) -> Scored | None:
    if order.weights:
        load_weights(worker.model, order.weights)
    scored = Scorer(worker).score(order.step)
    if scored and order.board and worker.group.leads:
        with contextlib.closing(TensorBoardLog(order.board)) as board:
            board(scored)
    return scored
