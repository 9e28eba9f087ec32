"""What a replica does on each order."""

import contextlib
import dataclasses
import gc
from typing import Any

from abreast.data.loader import Loader
from abreast.data.sheet import contact_sheet
from abreast.engine import orders
from abreast.engine.causes import explain
from abreast.engine.examining import examine
from abreast.engine.exporting import export
from abreast.engine.group import Group
from abreast.engine.inspection import find_gpus
from abreast.engine.loop import train
from abreast.engine.predicting import predict
from abreast.engine.proving import Prover
from abreast.engine.scoring import Scorer, score_saved
from abreast.engine.venue import Stores
from abreast.engine.worker import Worker, backend_kind, take_seat
from abreast.errors import ReplicaError
from abreast.events import Listener
from abreast.models.describe import describe
from abreast.models.weights import Stream, save_weights
from abreast.recipe import Recipe
from abreast.tasks.calibration import calibrate


class Duties:
    def __init__(self, place: int, tell: Listener) -> None:
        """`place` is its number on this machine."""
        self._place = self._rank = place
        self._tell = tell
        self._stores = Stores()
        self._device, self._idle = "cpu", 0
        self._recipe: Recipe | None = None
        self._group: Group | None = None
        self._worker: Worker | None = None
        self._prover: Prover | None = None

    def obey(self, order: orders.Order[Any]) -> Any:
        match order, self._group, self._worker:
            case orders.Wake(), _, _:
                return None
            case orders.FindGpus(), _, _:
                return find_gpus()
            case orders.Describe(spec), _, _:
                return describe(spec)
            case orders.DrawSheet(recipe, dataset), _, _:
                return contact_sheet(Loader(dataset, recipe, None, lambda _: None), recipe)
            case orders.Listen(port), _, _:
                return self._stores.listen(port)
            case orders.Convene(membership, introduction), _, _:
                return self._stores.convene(membership, introduction)
            case orders.Meet() as order, _, _:
                return self._meet(order)
            case orders.Prepare(work), Group() as group, earlier:
                group.pulse.enter("startup")
                backbone = earlier.backbone if earlier else None
                earlier = self._worker = self._prover = None
                gc.collect()  # or two models would take memory at once
                self._idle = backend_kind(work.plan).forget_peak()
                self._recipe = work.recipe
                self._worker = Worker(work, group, self._tell, backbone)
                return None
            case orders.BeginTrials(images), _, Worker() as worker:
                self._prover = Prover(worker, images)
                return None
            case orders.Trial() as order, Group() as group, _:
                assert self._prover
                return self._prover.obey(order, group)
            case orders.Train() as order, _, Worker() as worker:
                trained = train(worker, order)
                return dataclasses.replace(trained, memory=max(0, worker.backend.peak_memory() - self._idle))
            case orders.Score() as order, _, Worker() as worker:
                return score_saved(worker, order)
            case orders.Examine(), _, Worker() as worker:
                return examine(worker)
            case orders.Calibrate(goals), Group() as group, Worker() as worker:
                seen = Scorer(worker).outputs_and_targets()
                return calibrate(worker.recipe, worker.dataset, *seen, goals) if group.leads else None
            case orders.Keep(path), _, Worker() as worker:
                return save_weights(Stream(worker.model.state_dict()), path)
            case orders.Predict(dataset, all_scores), _, Worker() as worker:
                return predict(worker, dataset, all_scores)
            case orders.Export() as order, _, _:
                return export(order)
        raise AssertionError(f"{order} came out of turn")

    def explain(self, error: Exception) -> ReplicaError:
        gpu = None
        with contextlib.suppress(RuntimeError):  # CUDA itself may be what is broken
            if self._device != "cpu":
                gpu = find_gpus()[int(self._device.partition(":")[2])]
        return explain(error, self._rank, self._recipe, gpu)

    def _meet(self, order: orders.Meet) -> bool:
        if self._group:
            self._group.close()
            self._group = None
        ranks = order.plan.ranks_on(order.machine)
        if self._place >= len(ranks):
            return True
        self._rank = ranks[self._place]
        self._device = order.plan.seats[self._rank].device
        take_seat(order.plan, self._rank)
        store = self._stores.at(order.venue)
        self._group = Group(self._rank, order.plan, order.venue, store, order.pulses.of(self._place))
        return self._group.size == 1 or self._group.carries_true()
