"""What a replica does on each order."""

import traceback
from typing import Any

import torch

from abreast.data.loader import Loader
from abreast.data.sheet import contact_sheet
from abreast.data.user_code import blame, is_reference
from abreast.engine import orders
from abreast.engine.group import Group, open_meeting_place
from abreast.engine.inspection import inspect
from abreast.engine.loop import train
from abreast.engine.scoring import Scorer
from abreast.engine.worker import Worker, take_seat
from abreast.events import Listener
from abreast.models.describe import describe


class Duties:
    def __init__(self, rank: int, tell: Listener) -> None:
        self._rank = rank
        self._tell = tell
        self._store: torch.distributed.Store | None = None
        self._worker: Worker | None = None

    def obey(self, order: orders.Order[Any]) -> Any:
        match order, self._worker:
            case orders.Inspect() as order, _:
                return inspect(order.machine, order.look_for_gpus)
            case orders.Describe() as order, _:
                return describe(order.spec)
            case orders.Listen() as order, _:
                self._store, port = open_meeting_place(order.port)
                return port
            case orders.DrawSheet() as order, _:
                return contact_sheet(
                    Loader(order.dataset, order.recipe, None, lambda _: None), order.recipe.seed
                )
            case orders.Prepare(work=work) as order, _:
                backend = take_seat(work.plan, self._rank, work.recipe)
                group = Group(self._rank, work.plan, order.port, self._store, order.pulses.of(self._rank))
                self._worker = Worker(work, backend, group, self._tell)
                return None
            case orders.Train() as order, Worker() as worker:
                return train(worker, order)
            case orders.Score(), Worker() as worker:
                return Scorer(worker).score(worker.recipe.steps)
            case orders.Predict(), Worker() as worker:
                return Scorer(worker).predict()
        raise AssertionError(f"{order} came out of turn")

    def explain(self, error: Exception) -> str:
        """One sentence where the cause is known, and the traceback where it may be ours."""
        if self._worker:
            recipe = self._worker.recipe
            if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate" in str(error):
                return (
                    f"A slice of {recipe.slice_size} images does not fit in its memory. Try --slice-size "
                    f"{max(1, recipe.slice_size // 2)}: the batch stays the same."
                )
            if is_reference(recipe.model) and recipe.model.rpartition(":")[0] in traceback.format_exc():
                return blame(recipe.model, error)
        return "\n" + traceback.format_exc().rstrip()
