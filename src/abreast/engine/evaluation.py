"""The model in eval mode: predictions, validation metrics over all replicas' images, and early stopping.

Validation, prediction and the report all use the same batches, in full precision. The recipe alone fixes
those batches, so the three agree on every image under any plan. The exception is a frozen backbone during
training, which treats validation images as it does training images.
"""

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from abreast.config.errors import InputError
from abreast.config.recipe import Recipe
from abreast.config.sections import VAL_LOSS
from abreast.data.dataset import Dataset
from abreast.data.loader import Loader
from abreast.data.rng import Floats, Ints, slice_seed
from abreast.data.user_code import describe_error, is_available
from abreast.distributed.group import ProcessGroup
from abreast.distributed.params import ReplicatedParams
from abreast.engine.context import ReplicaContext
from abreast.engine.features import FrozenFeatures
from abreast.engine.feed import staged_batches, to_device
from abreast.engine.prepared_model import PreparedModel
from abreast.engine.randomness import PortableRandom, seed_everything
from abreast.models.freeze import eval_mode
from abreast.models.trained_loss import predictions_from
from abreast.models.weights import Tensors, add_prefix, host_copy
from abreast.runs.events import Metrics, Preparing, Scored
from abreast.tasks.table import TASKS
from abreast.tasks.task import Inputs, Prediction, user_metrics


class EvalBatch(NamedTuple):
    inputs: Inputs  # for the head, and so the backbone's features if there is a backbone
    targets: Tensor
    rows: Ints


class InferenceRunner:
    """Runs the model on this replica's share of the loader's validation images."""

    def __init__(self, context: ReplicaContext, recipe: Recipe, model: PreparedModel, loader: Loader) -> None:
        self._context = context
        self._model = model
        self._loader = loader
        self._batch_size = recipe.eval_batch_size
        self._rows = loader.dataset.val.array
        self._seed = recipe.seed
        self.task = TASKS[recipe.task].make_task(recipe, loader.dataset)

    @property
    def total_batches(self) -> int:
        """The number of batches of all replicas together."""
        return -(-len(self._rows) // self._batch_size)

    def batches(self, features: FrozenFeatures | None = None) -> Iterator[EvalBatch]:
        """Yields this replica's batches, without their unreadable images. Pass them to `run`.

        `features` takes the place of the backbone in full precision.
        """
        context, backbone, size = self._context, self._model.backbone, self._batch_size
        indices = context.plan.round_robin(context.group.rank, self.total_batches)
        jobs = (self._rows[index * size : (index + 1) * size] for index in indices)
        for batch in staged_batches(context, self._loader.evaluation_batch, jobs):
            if len(batch.rows) and features:
                yield EvalBatch(features(batch), context.backend.upload(batch.targets), batch.rows)
            elif len(batch.rows):
                inputs, targets = to_device(context.backend, batch)
                if backbone:
                    with context.kernels:
                        inputs = backbone(inputs)
                yield EvalBatch(inputs, targets, batch.rows)

    def run(self, batches: Iterable[EvalBatch]) -> Iterator[tuple[Any, EvalBatch]]:
        """Yields the outputs for each batch, with the batch."""
        return ((self.outputs_in(returned), batch) for returned, batch in self.forward(batches))

    def outputs_in(self, returned: Any) -> Any:
        return self.task.select_outputs(predictions_from(returned, self._model.loss))

    def forward(self, batches: Iterable[EvalBatch]) -> Iterator[tuple[Any, EvalBatch]]:
        """Yields all that the model returns for each batch, with the batch."""
        with eval_mode(self._model.module), eval_mode(self._model.trained), torch.no_grad():
            for batch in batches:
                with self._random_numbers(batch):
                    returned = self.task.infer(self._run_model, batch.inputs)
                yield returned, batch
        # Every replica must run a sharded model equally often, and none knows how often that will be.
        while self._context.plan.sharded and not self._are_all_done(is_done=True):
            self._model.dummy_forward(self._context.backend)

    def _random_numbers(self, batch: EvalBatch) -> contextlib.AbstractContextManager[object]:
        """They are the same in each validation, so that two can be compared."""
        if not self.task.is_random_in_eval:
            return contextlib.nullcontext()
        seed_everything(self._context.backend, slice_seed(self._seed, 0, int(batch.rows[0])))
        return PortableRandom(self._context.backend)

    def _run_model(self, *arguments: Any) -> Any:
        context = self._context
        context.group.heartbeat.enter_phase("eval")
        if context.plan.sharded:
            self._are_all_done(is_done=False)
        with context.kernels, context.group.refusing_other_collectives():
            return self._model.head(*arguments)

    def _are_all_done(self, *, is_done: bool) -> bool:
        return bool(self._context.group.all_reduce_min([is_done])[0])

    def predict(self, all_scores: bool) -> dict[int, Prediction]:
        """Returns the predictions by row."""
        by_row: dict[int, Prediction] = {}
        for outputs, batch in self.run(self.batches()):
            predictions = self.task.predictions(outputs, batch.inputs, batch.rows, all_scores)
            by_row.update(zip(batch.rows.tolist(), predictions, strict=True))
        return by_row

    def review_tables(self) -> list[Floats]:
        """Returns the task's `review_table` of each batch."""
        group = self._context.group
        tables: list[Floats] = []
        for outputs, batch in self.run(self.batches()):
            if group.is_local_rank0:
                done = len(tables) * group.size * self._batch_size
                self._context.emit(Preparing("looking for mistakes", done, len(self._rows)))
            tables.append(self.task.review_table(outputs, batch.inputs, batch.targets, batch.rows))
        return tables


MAX_VALIDATIONS = 10  # in a run without --eval-every or --patience
SLOW_VALIDATION_BATCHES = 30
SAMPLE_SECONDS = 0.25  # of validation, from which the time of all of it is estimated


class ValidationSchedule:
    """Says after which steps of a run to validate."""

    def __init__(
        self, recipe: Recipe, dataset: Dataset, eval_every: int | None, sets_lr: bool = False
    ) -> None:
        """With `sets_lr`, the learning rate depends on the results, so none may be left out."""
        train_images, val_images = len(dataset.train.array), len(dataset.val.array)
        if recipe.image.fit == "tile":  # an image is then as much work as all its tiles
            val_images = int(
                dataset.index.sizes[dataset.val.array].prod(1).sum() / math.prod(recipe.image.size)
            )
        # By default at least an epoch, and long enough that validation stays a small part of the run.
        interval = max(train_images, 4 * val_images) / recipe.batch_size
        self.recipe = recipe  # whose length may be corrected between two steps
        self.min_interval = eval_every or math.ceil(interval)
        self._is_limited = not (eval_every or recipe.validation.patience or sets_lr)
        if self._is_limited:
            interval = max(interval, (recipe.lengths[0].end - recipe.first_step) / MAX_VALIDATIONS)
        self._interval = eval_every or math.ceil(interval)
        self._trial = (recipe.first_step, recipe.trial_end) if recipe.is_fine_tuning_stage else ()
        self.is_slow = val_images >= SLOW_VALIDATION_BATCHES * recipe.batch_size

    def is_due(self, step: int) -> bool:
        """Counts back from the last step, so that the last two validations are a whole interval apart."""
        recipe = self.recipe
        if step in self._trial:
            return True
        if (length := recipe.length_at(step)) != recipe.lengths[0]:
            return self._is_due_by_progress(step, length.end)
        return (length.end - step) % self._interval == 0 and step - recipe.first_step >= self._interval // 2

    def most_left(self, step: int) -> int | None:
        """How many validations may come between this step and the last, if there is a limit."""
        return MAX_VALIDATIONS - 1 - int(self._parts_done(step)) if self._is_limited else None

    def _is_due_by_progress(self, step: int, last_step: int) -> bool:
        """The last step of a run whose length gets corrected moves, so this counts from the first."""
        if (step - self.recipe.first_step) % self.min_interval or last_step - step <= self.min_interval // 2:
            return False
        before, now = self._parts_done(step - self.min_interval), self._parts_done(step)
        return not self._is_limited or (int(before) < int(now) and now < MAX_VALIDATIONS - 0.5)

    def _parts_done(self, step: int) -> float:
        return MAX_VALIDATIONS * self.recipe.progress(step)


class Evaluator:
    """Evaluates on the loader's validation images. All replicas call it together, and get the same result."""

    def __init__(
        self,
        context: ReplicaContext,
        recipe: Recipe,
        model: PreparedModel,
        loader: Loader,
        features: FrozenFeatures | None = None,
    ) -> None:
        self._context = context
        self._features = features
        self._config = recipe.validation
        self._model = model
        self._runner = InferenceRunner(context, recipe, model, loader)
        self._task = self._runner.task
        self._cached_batches: list[EvalBatch] = []
        self.last_statistics: Any = None  # what `Task.metrics` was last given
        self._user_loss = recipe.user_code.get("loss", "")
        self._computes_loss = TASKS[recipe.task].has_validation_loss and is_available(self._user_loss)

    def evaluate(self, step: int) -> Scored | None:
        """Returns the metrics of the model's current weights, or None if no image is readable."""
        config, task = self._config, self._task
        has_user_metrics = bool(config.metrics) and is_available(config.metrics)
        statistics, for_user, losses = _BatchTensors(), _BatchTensors(), _BatchTensors()
        local_images = 0
        for returned, (inputs, targets, rows) in self._forward():
            outputs = self._runner.outputs_in(returned)
            found = task.batch_statistics(outputs, inputs, targets)
            statistics.add(rows, found if isinstance(found, dict) else {"": found.cpu().double()})
            if has_user_metrics and task.has_large_outputs:
                for pair in task.image_outputs(outputs, targets):
                    of_image = user_metrics(config.metrics, *pair).items()
                    for_user.add(rows, {name: torch.tensor([x], dtype=torch.float64) for name, x in of_image})
            elif has_user_metrics:
                for_user.add_pair(rows, *task.metric_arguments(outputs, targets))
            # Last, because a user's loss may change the outputs in place.
            if (loss := self._loss(returned, inputs, targets)) is not None:
                losses.add(rows, {"": loss.cpu().double().view(1) * len(rows)})
            local_images += len(rows)
        group = self._context.group
        counts, have_losses = zip(*group.all_gather([local_images, self._computes_loss]), strict=True)
        if not (images := int(sum(counts))):
            return None
        gathered = statistics.all_gather(group)
        self.last_statistics = gathered[""].numpy() if "" in gathered else gathered
        metrics = task.metrics(self.last_statistics, images)
        if all(have_losses):
            metrics[VAL_LOSS] = float(losses.all_gather(group)[""].sum() / images)
        if has_user_metrics and task.has_large_outputs:
            metrics |= {name: float(each.nanmean()) for name, each in for_user.all_gather(group).items()}
        elif has_user_metrics:
            metrics |= user_metrics(config.metrics, *for_user.all_gather(group).values())
        if config.metric not in metrics and is_available(config.metrics) and is_available(self._user_loss):
            known = ", ".join(name for name in metrics if "/" not in name)
            raise InputError(f"--metric is {config.metric}, and this run has only {known}.")
        return Scored(step, images, metrics)

    def estimate_seconds(self) -> float:
        """Estimates this replica's time in `evaluate` from its first few batches. All call it together."""
        runner, times = self._runner, [time.monotonic()]

        def first_batches() -> Iterator[EvalBatch]:
            for batch in self._cached_batches or runner.batches(self._features):
                yield batch
                self._context.backend.mark().wait()
                times.append(time.monotonic())
                # The first is slowed by warming up, unless a batch takes long anyway.
                if times[-1] - times[0] > (SAMPLE_SECONDS if len(times) > 2 else 4 * SAMPLE_SECONDS):
                    return

        for returned, (inputs, targets, _) in runner.forward(first_batches()):
            self._task.batch_statistics(runner.outputs_in(returned), inputs, targets)
        warm = times[1:] if len(times) > 2 else times
        batches = math.ceil(runner.total_batches / self._context.group.size)
        return batches * (warm[-1] - warm[0]) / max(1, len(warm) - 1)

    def outputs_and_targets(self) -> tuple[Tensor, Tensor]:
        """Returns the raw outputs and the targets of all replicas' images, on the CPU."""
        task, pairs = self._task, _BatchTensors()
        for returned, (_, targets, rows) in self._forward():
            pairs.add_pair(rows, self._runner.outputs_in(returned).cpu().double(), task.host_targets(targets))
        outputs, targets = pairs.all_gather(self._context.group).values()
        return outputs, targets

    def _loss(self, returned: Any, inputs: Tensor, targets: Tensor) -> Tensor | None:
        """A user's loss may need what a model returns only in training mode, which must not end the run."""
        if not self._computes_loss:
            return None
        try:
            return self._task.validation_loss(returned, inputs, targets)
        except Exception as error:
            if not self._user_loss:
                raise
            cause = describe_error(self._user_loss, error)
        self._computes_loss = False
        self._context.note(f"There is no {VAL_LOSS}, because your loss fails in eval mode. {cause}")
        return None

    def _forward(self) -> Iterator[tuple[Any, EvalBatch]]:
        return self._runner.forward(self._cached_batches or self._load_and_cache())

    def _load_and_cache(self) -> Iterator[EvalBatch]:
        """A frozen backbone's features never change, so they are cached if all of them fit."""
        batches = []
        free_bytes = self._context.plan.spare_bytes
        for batch in self._runner.batches(self._features):
            if self._model.backbone:
                free_bytes -= batch.inputs.nbytes
                if free_bytes >= 0:
                    batches.append(batch)
            yield batch
        if free_bytes >= 0:
            self._cached_batches = batches


class _BatchTensors:
    """Named tensors from each of this replica's batches, to be joined with the other replicas'."""

    def __init__(self) -> None:
        self._tensors: Tensors = {}  # by "the batch's first row/a running number/name"

    def add(self, rows: Ints, tensors: Tensors) -> None:
        for name, tensor in tensors.items():
            key = f"{rows[0]:020}/{len(self._tensors):020}/{name}"
            self._tensors[key] = tensor.detach().to("cpu", copy=True).contiguous()

    def add_pair(self, rows: Ints, outputs: Tensor, targets: Tensor) -> None:
        self.add(rows, {"outputs": outputs, "targets": targets})

    def all_gather(self, group: ProcessGroup) -> Tensors:
        """Concatenates each name's tensors in the order of the batches, which no plan changes."""
        tensors = self._tensors
        if group.size > 1:
            files = group.all_gather_bytes(safetensors.torch.save(tensors))
            tensors = {key: tensor for file in files for key, tensor in safetensors.torch.load(file).items()}
        by_name: dict[str, list[Tensor]] = defaultdict(list)
        for key in sorted(tensors):
            by_name[key.split("/", 2)[2]].append(tensors[key])
        return {name: torch.cat(parts) for name, parts in by_name.items()}


class EarlyStopping:
    """Always tracks the best step. If the recipe `keeps_best`, it also has a copy of that step's weights.

    All of it is part of a checkpoint, so a run ends on the same weights however often it is resumed.
    """

    def __init__(self, recipe: Recipe, params: ReplicatedParams) -> None:
        self.recipe = recipe  # whose length may be corrected between two steps
        self._params = params
        self._patience = recipe.validation.patience
        self._metric = recipe.validation.metric
        self._direction = TASKS[recipe.task].direction(recipe.validation)
        self._progress = torch.tensor([-math.inf, 0, 0, 0], dtype=torch.float64)
        # These are views. The value is signed so that higher is better.
        self._best_value, self._best_step, self._validated_step, self._validations_since_best = self._progress
        self._best_weights = host_copy(params.local_state_dict()) if recipe.keeps_best else {}

    def state(self) -> Tensors:
        """Returns the live tensors, under their names in a checkpoint."""
        return {"standing": self._progress} | add_prefix("best", self._best_weights)

    @property
    def should_stop(self) -> bool:
        return 0 < self._patience <= int(self._validations_since_best)

    @property
    def keeps_best_weights(self) -> bool:
        return bool(self._best_weights)

    @property
    def best_value(self) -> float:
        return self._direction * float(self._best_value)

    def has_validated(self, step: int) -> bool:
        return step <= int(self._validated_step)

    def update(self, step: int, metrics: Metrics | None) -> bool:
        """Records a validation of the model's current weights, and returns whether it is the best so far.

        `metrics` is None if there was no image to validate on.
        """
        self._validated_step.fill_(step)
        if metrics is None:
            return False
        value = self._direction * metrics[self._metric]
        if not value > self._best_value:  # which NaN never is
            self._validations_since_best += 1
            return False
        self._best_value.fill_(value)
        self._best_step.fill_(step)
        self._validations_since_best.zero_()
        if self._best_weights:
            _copy(self._params.local_state_dict(), into=self._best_weights)
        return True

    def restore_best_weights(self) -> int | None:
        """Loads the best weights into the model and returns their step, or returns None if none are kept."""
        if not (self._best_weights and self._best_step):
            return None
        _copy(self._best_weights, into=self._params.local_state_dict())
        return int(self._best_step)

    def result_text(self, step: int, best_step: int) -> str:
        """Tells the user which weights training has ended with, after `step` steps."""
        return f"The model is that of step {best_step:,}, which did best in validation."


@torch.no_grad()
def _copy(sources: Tensors, *, into: Tensors) -> None:
    for name, target in into.items():
        target.copy_(sources[name])
