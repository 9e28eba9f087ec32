"""One training step: this replica's slices, the gradient all-reduce, and the same update on every replica."""

import functools
import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from abreast.config.plan import Shares
from abreast.config.recipe import Recipe
from abreast.data.rng import slice_seed
from abreast.distributed.exchange import EXCHANGES
from abreast.engine.batch_gather import BatchGather, LocalSlice
from abreast.engine.checkpointer import MISSED_UPDATES
from abreast.engine.context import ReplicaContext
from abreast.engine.cuda_graph import make_runner
from abreast.engine.prepared_model import PreparedModel
from abreast.engine.randomness import PortableRandom, seed_everything
from abreast.engine.step_numbers import StepNumbers
from abreast.kernels.torch_internals import foreach_norm
from abreast.models.gather import gathering, refuse_gather
from abreast.models.trained_loss import parameters_behind
from abreast.models.weights import Tensors, add_prefix
from abreast.optim.ema import WeightAverage
from abreast.optim.optimizers import Optimizer
from abreast.optim.schedule import learning_rate
from abreast.optim.table import has_penalty, updates_every_parameter
from abreast.optim.user_optimizer import UserOptimizer
from abreast.optim.user_scheduler import UserScheduler
from abreast.runs.ledger import PhaseTimer
from abreast.tasks.spec import MAXIMIZE
from abreast.tasks.table import TASKS
from abreast.tasks.task import Forward, Inputs, Task

# Small gradients would underflow in fp16, so there the loss is scaled up as far as they do not overflow.
INITIAL_LOSS_SCALE = 2.0**12
MAX_LOSS_SCALE = 2**24
LOSS_SCALE_GROWTH_INTERVAL = 2000  # steps


class TrainStep:
    """Runs training steps, and owns the optimizer's state. No step makes the host wait for the device."""

    def __init__(
        self,
        context: ReplicaContext,
        recipe: Recipe,
        model: PreparedModel,
        task: Task,
        timer: PhaseTimer,
        *,
        is_trial: bool = False,
    ) -> None:
        plan, backend = context.plan, context.backend
        self._context = context
        self.recipe = recipe  # whose length may be corrected between two steps
        self._params = model.params
        self.task = task
        self._timer = timer
        self._exchange = EXCHANGES[plan.exchange](
            model=model.trained,
            params=model.params,
            group=context.group,
            plan=plan,
            recipe=recipe,
            device=backend.device,
            dtype=backend.dtype,
        )
        self._buffer = self._exchange.buffer
        self.numbers = self._buffer.numbers  # after a step, the sums of `StepNumbers` over the whole batch
        self._numbers = StepNumbers(context, recipe.step.log_keys, self.numbers)
        self._gather: BatchGather | None = None  # during a step that gathers
        self._rng = PortableRandom(backend, plan.compile)
        self._runner = make_runner(context, model.module, self._rng, is_trial=is_trial)
        self.user_optimizer = self.scheduler = None
        if "optimizer" in recipe.user_code:
            self.user_optimizer = UserOptimizer(recipe, model.module, self._buffer.parameters)
        if recipe.schedule.scheduler and not is_trial:
            groups = self.user_optimizer.groups if self.user_optimizer else 1
            maximizes = TASKS[recipe.task].direction(recipe.validation) == MAXIMIZE
            self.scheduler = UserScheduler(recipe, groups, "max" if maximizes else "min")
        self.average = WeightAverage(self._buffer.trained_tensors, recipe.optimizer.ema)
        self._scales_loss = plan.precision == "fp16"
        self._loss_scale = torch.tensor(INITIAL_LOSS_SCALE, device=backend.device)
        self.updates = torch.tensor(0, device=backend.device)  # the steps that were not skipped
        # For each trained parameter, those among them in which it had no gradient.
        self._missed_updates = self.updates.new_zeros(len(self._buffer.parameters))
        self._updates_all = updates_every_parameter(recipe)
        # Those that the first slice's loss depends on, and that nothing trains. FSDP would seem to have some.
        self.outside_parameters: set[Tensor] = set()
        self._looks_outside = bool(recipe.user_code) and not plan.sharded
        self.consecutive_failures = torch.zeros_like(self.updates)
        self.is_in_progress = False  # `state` is then that of neither this step nor the next

    def state(self) -> Tensors:
        """Returns the live tensors that the next step depends on, under names that no plan changes."""
        state = add_prefix("model", self._params.local_state_dict())
        state |= add_prefix("average", self.average.averages)
        for name, flat in self._exchange.optimizer_state.items():
            state |= add_prefix(f"optimizer/{name}", self._buffer.layout.views(flat))
        if self.user_optimizer:
            state |= add_prefix("optimizer", self.user_optimizer.state())
        if self.scheduler:
            state |= self.scheduler.state()
        state[MISSED_UPDATES] = self._missed_updates
        return state | {"optimizer/updates": self.updates, "optimizer/loss_scale": self._loss_scale}

    def start(self, step: int = 0) -> None:
        """Sets up the optimizer. Call this before the first step, after restoring the `state` of `step`."""
        updates = (self.updates - self._missed_updates).tolist()
        if self.user_optimizer:
            self.user_optimizer.begin(updates)
        self._optimizer = self.user_optimizer or Optimizer(
            self._exchange.optimizer_tensors(), self.recipe, updates
        )
        if self.scheduler:
            position, beat = int(self.recipe.schedule_step(step)), self._context.group.heartbeat.beat
            self.scheduler.start(self._optimizer.for_scheduler(), position, beat)
        if self.user_optimizer:
            self.user_optimizer.restore_numbers()
        self._captures_update = self._context.plan.graphs and self._optimizer.keep_lr_on_device()
        self._exchange.before_training()

    @property
    def lr(self) -> float:
        """The learning rate of the latest step."""
        return self._optimizer.lr

    def unused_parameters(self) -> list[str]:
        """Returns the names of the parameters that have never had a gradient. It waits for the device."""
        is_unused = (self._missed_updates == self.updates) & (self.updates > 0)
        return list(itertools.compress(self._buffer.parameters, is_unused.tolist()))[::-1]

    def close(self) -> None:
        self._exchange.close()
        del self._runner  # its CUDA graphs hold as much memory as a step does

    @torch.no_grad()
    def weight_penalty(self) -> Tensor | float:
        """Returns the L2 term of the reported loss. It is 0 unless the optimizer defines weight decay so."""
        recipe, exchange = self.recipe, self._exchange
        if not (has_penalty(recipe) and exchange.decayed_parameters):
            return 0.0
        with self._timer.phase("update"):
            norms = torch.stack(foreach_norm([*exchange.decayed_parameters.values()]))
            return exchange.sum_over_shards(norms.square().sum()) * (recipe.optimizer.weight_decay / 2)

    def run(
        self,
        step: int,
        shares: Shares,
        slice_indices: list[int],
        forward: Forward,
        inputs: Iterator[tuple[Inputs, Tensor]],
    ) -> Tensor:
        """Takes one item from `inputs` for each of this replica's slices, and then updates the weights.

        Returns the mean loss of the whole batch, still on the device.
        """
        plan, timer, exchange = self._context.plan, self._timer, self._exchange
        if self.scheduler:  # first, so that the state can still be saved if it fails
            self.scheduler.advance_to(int(self.recipe.schedule_step(step)))
        self.is_in_progress = True
        with timer.phase("update"):
            self._runner.run("begin", self._buffer.begin_step)
            self.task.begin_step(step, self._context.backend.device)
        if self.recipe.step.gathers:  # the first slice's loss needs the inputs of all
            batches = [self._next_input(inputs) for _ in slice_indices]
            self._begin_gathering(step, forward, dict(zip(slice_indices, batches, strict=True)))
            inputs = iter(batches)
        for round_index in range(max(shares)):
            if round_index < len(slice_indices):
                if round_index == len(slice_indices) - 1:
                    exchange.before_last_slice()
                batch = self._next_input(inputs)
                self._accumulate(step, slice_indices[round_index], forward, *batch)
            elif plan.sharded:  # the others need this replica's shards, so it repeats its last slice
                self._accumulate(step, slice_indices[-1], forward, *batch, is_dummy=True)
            if exchange.reduces_each_round:
                with timer.phase("peers"):
                    exchange.after_round(round_index)
        self._gather = None
        if plan.exchange != "none":
            with timer.phase("peers"):
                exchange.reduce()
        with timer.phase("update"):
            self._update(step, self._doubtful_parameters(has_slices=bool(slice_indices)))
            if not min(shares):  # a replica without a slice has not advanced its batch norm counters
                self._buffer.broadcast_counters(self._context.group, shares.index(max(shares)))
        self.is_in_progress = False
        return self._buffer.loss

    def _begin_gathering(
        self, step: int, forward: Forward, batches: dict[int, tuple[Inputs, Tensor]]
    ) -> None:
        recipe = self.recipe
        slices = [
            LocalSlice(
                index,
                len(inputs) / recipe.batch_size,
                slice_seed(recipe.seed, step, index),
                functools.partial(self.task.loss, forward, inputs, targets),
            )
            for index, (inputs, targets) in batches.items()
        ]
        scale = self._loss_scale if self._scales_loss else 1.0
        model = self._exchange.model
        self._gather = BatchGather(self._context, model, self._timer, len(recipe.slices), slices, scale)
        if not slices:
            with self._timer.phase("slices"):
                self._gather.without_slices()

    def _next_input(self, inputs: Iterator[tuple[Inputs, Tensor]]) -> tuple[Inputs, Tensor]:
        """If the input fails, this goes back to the state before the step, so that it can be saved."""
        try:
            return next(inputs)
        except Exception:
            self._buffer.begin_slice()  # the counters are all that the earlier slices have changed
            self.is_in_progress = False
            raise

    def _accumulate(
        self, step: int, index: int, forward: Forward, inputs: Inputs, targets: Tensor, is_dummy: bool = False
    ) -> None:
        """Adds one slice's gradient, loss and running statistics to the buffer. A dummy slice adds zeros."""
        context, recipe = self._context, self.recipe
        seed = slice_seed(recipe.seed, step, index)
        weight = 0.0 if is_dummy else len(inputs) / recipe.batch_size
        if recipe.model.statistics == "mean":
            statistics_weight = weight
        else:  # the first slice alone moves them
            statistics_weight = 1.0 if index == 0 and not is_dummy else 0.0

        def accumulate(inputs: Inputs, targets: Tensor) -> None:
            def task_loss() -> Tensor:
                loss = self.task.loss(forward, inputs, targets)
                self._numbers.add(self.task.numbers, weight)
                return loss

            self._buffer.begin_slice()
            self._exchange.begin_slice(self._runner.call_when_reached)
            scale = self._loss_scale * weight if self._scales_loss else weight
            compute_loss = (
                functools.partial(self._gather.loss, index, task_loss) if self._gather else task_loss
            )
            with gathering(refuse_gather):
                loss = forward_backward(context, self._rng, compute_loss, scale)
            self._buffer.end_slice(loss, weight, statistics_weight)
            if self._looks_outside:
                self._looks_outside = False
                self.outside_parameters = parameters_behind(loss) - {*self._buffer.parameters.values()}

        with self._timer.phase("slices"):
            if recipe.image.progressive:
                inputs = context.backend.resize(inputs, recipe.size_at(step))
            inputs = self.task.begin_slice(inputs, seed)
            seed_everything(context.backend, seed)
            # Both weights are constants in a CUDA graph. The input shapes fix one, so the other is its name.
            self._runner.run(statistics_weight, accumulate, inputs, targets)

    def _doubtful_parameters(self, has_slices: bool) -> frozenset[int]:
        """Returns the positions of the parameters of which only the device knows if they have a gradient."""
        if self._updates_all:
            return frozenset()
        return self._buffer.sometimes_unused if has_slices else frozenset(range(len(self._missed_updates)))

    def _update(self, step: int, doubtful: frozenset[int]) -> None:
        if not self.scheduler:
            self._optimizer.set_lr(learning_rate(self.recipe, step))
        if self._captures_update:
            self._runner.run(("update", doubtful), functools.partial(self._apply_gradients, doubtful))
        else:
            self._apply_gradients(doubtful)
        self.average.update(step - self.recipe.first_step)
        if self._scales_loss and (step + 1) % LOSS_SCALE_GROWTH_INTERVAL == 0:
            self._loss_scale.mul_(2).clamp_(max=MAX_LOSS_SCALE)

    def _apply_gradients(self, doubtful: frozenset[int]) -> None:
        """Unscales, clips and applies the gradients, or skips the update if they or the loss are not finite.

        All replicas hold the same sums, so they skip the same steps without communicating.
        """
        clip, gradients = self.recipe.optimizer.clip, self._exchange.gradients
        norm = self._exchange.squared_norm().sqrt()
        forward_failed = ~self._buffer.tail.sum().isfinite()
        skip = forward_failed | ~norm.isfinite()
        if self._scales_loss:
            norm /= self._loss_scale
            gradients.div_(self._loss_scale.to(gradients.device))
        if clip:
            gradients.mul_((clip / (norm + 1e-6)).clamp(max=1).to(gradients.device))
        self._optimizer.step(skip, self._buffer.has_gradient, doubtful)
        if doubtful:
            self._missed_updates += (self._buffer.has_gradient == 0) & ~skip
        self._exchange.after_update()
        self._buffer.end_step(skip)

        self.updates += ~skip
        # In fp16, a gradient that overflows is no failure as long as the loss scale can still be lowered.
        failed = forward_failed | (skip & (self._loss_scale <= 1)) if self._scales_loss else skip
        self.consecutive_failures.add_(1).mul_(failed)
        if self._scales_loss:
            self._loss_scale.mul_(torch.where(skip, 0.5, 1.0)).clamp_(min=1)


def forward_backward(
    context: ReplicaContext, rng: PortableRandom, compute_loss: Callable[[], Tensor], scale: Tensor | float
) -> Tensor:
    """Adds the gradient of `scale` times the loss to each `.grad`, and returns the unscaled loss.

    `rng` and the plan's kernels stay active in the backward pass, where checkpointed blocks run again.
    """
    with context.backend.tf32_if_planned(), context.kernels, rng, context.group.refusing_other_collectives():
        with context.backend.autocast():
            loss = compute_loss()
        scaled = loss * scale
        # Given the tensor rather than its gradient edge, torch would suspend the function modes for the pass.
        # Given a gradient too, it would import SymPy to check its shape, and so delay the first slice.
        torch.autograd.backward([get_gradient_edge(scaled)])
    return loss
