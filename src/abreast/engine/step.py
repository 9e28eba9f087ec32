"""One step: this replica's slices, the exchange, and the update that all replicas make alike."""

import torch

from abreast.data.draws import slice_seed
from abreast.engine.exchange import EXCHANGES
from abreast.engine.feed import Inputs
from abreast.engine.randomness import PortableDraws, seed_everything
from abreast.engine.worker import Worker
from abreast.ledger import Stopwatch
from abreast.optim.average import WeightAverage
from abreast.optim.optimizers import make_optimizer
from abreast.optim.schedule import learning_rate
from abreast.tasks.task import Forward


class Stepper:
    def __init__(self, worker: Worker, watch: Stopwatch) -> None:
        self._worker, self._watch = worker, watch
        self._exchange = EXCHANGES[worker.plan.exchange](worker, watch)
        self._sums = self._exchange.sums
        self._optimizer = make_optimizer(self._sums.parameters, worker.recipe)
        self._scaler = torch.GradScaler(worker.backend.device.type, enabled=worker.plan.precision == "fp16")
        self._draws = PortableDraws(worker.backend)
        self.average = WeightAverage(self._sums.trained_tensors, worker.recipe.ema)

    def step(self, step: int, forward: Forward, inputs: Inputs) -> torch.Tensor:
        """Returns the batch's mean loss, which stays on the device."""
        plan, slices = self._worker.plan, len(self._worker.recipe.slices)
        mine = plan.share(self._worker.group.rank, slices)
        with self._watch.phase("compute"):
            self._sums.begin_step()
        for turn in range(plan.turns(slices)):
            if turn < len(mine):
                if turn == len(mine) - 1:
                    self._exchange.before_last_slice()
                self._add_slice(
                    slice_seed(self._worker.recipe.seed, step, mine[turn]), forward, *next(inputs)
                )
            self._exchange.after_turn(turn)
        self._exchange.finish()
        with self._watch.phase("compute"):
            self._update(step)
        return self._sums.loss

    def _add_slice(self, seed: int, forward: Forward, inputs: torch.Tensor, targets: torch.Tensor) -> None:
        worker = self._worker
        weight = len(inputs) / worker.recipe.batch_size
        with self._watch.phase("compute"):
            self._sums.begin_slice()
            seed_everything(worker.backend, seed)
            with worker.backend.mixed_precision(), self._draws:
                loss = worker.task.loss(forward, inputs, targets, seed)
            self._scaler.scale(loss * weight).backward()
            self._sums.end_slice(loss, weight)

    def _update(self, step: int) -> None:
        recipe = self._worker.recipe
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate(recipe, step)
        if recipe.clip:
            self._scaler.unscale_(self._optimizer)
            gradients = self._sums.gradients
            gradients.mul_((recipe.clip / (gradients.norm() + 1e-6)).clamp(max=1))
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._sums.end_step()
        self.average.update(step)
