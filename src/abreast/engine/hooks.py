"""What the training loop does around its steps: restoring, saving, validating, and writing the model."""

import contextlib
import dataclasses
from collections.abc import Iterator

from abreast.config.errors import RunError
from abreast.config.outputs import OperatingPoint
from abreast.config.recipe import Recipe
from abreast.data.loader import Loader, make_loader
from abreast.engine.checkpointer import Checkpointer, restore_state
from abreast.engine.context import ReplicaContext
from abreast.engine.evaluation import EarlyStopping, Evaluator, ValidationSchedule
from abreast.engine.features import FrozenFeatures
from abreast.engine.fine_tuning import FineTuningTrial
from abreast.engine.messages import Train, Workload
from abreast.engine.metrics_logger import MetricsLogger
from abreast.engine.pacing import Pacer
from abreast.engine.periodic_sync import SyncResult
from abreast.engine.prepared_model import PreparedModel
from abreast.engine.step import TrainStep
from abreast.engine.user_code_checks import check_plateau_scheduler
from abreast.models.weights import Tensors, save_model
from abreast.runs.events import Saved, Scored
from abreast.runs.ledger import PhaseTimer


class TrainingHooks:
    """All replicas construct it and call it together. `step` is the number of steps completed."""

    def __init__(
        self,
        context: ReplicaContext,
        workload: Workload,
        request: Train,
        model: PreparedModel,
        loader: Loader,
        features: FrozenFeatures | None,
        train_step: TrainStep,
        logger: MetricsLogger,
        timer: PhaseTimer,
    ) -> None:
        """Restores the checkpoint of the request's step, and starts `train_step` from there."""
        recipe, dataset, group, options = workload.recipe, workload.dataset, context.group, request.options
        self._context = context
        self._recipe = recipe
        self._model = model
        self._loader = loader
        self._train_step = train_step
        self._logger = logger
        self._timer = timer
        self._first_step = request.step
        self._run = request.run if group.is_local_rank0 else None
        self.checkpointer = Checkpointer(context, model.params, request.run, options.save_every, request.step)
        self._evaluator = Evaluator(context, recipe, model, loader, features)
        stopping = FineTuningTrial if recipe.is_fine_tuning_stage else EarlyStopping
        self._early_stopping = stopping(recipe, model.params)
        if request.step > recipe.first_step:
            restore_state(self._state(), request.step, workload, model, group)
        train_step.start(request.step)
        sets_lr = check_plateau_scheduler(context, recipe, train_step, dataset)
        self._schedule = ValidationSchedule(recipe, dataset, options.eval_every, sets_lr)
        self.pacer = None
        if request.deadline and request.step < recipe.steps:
            size = sum(tensor.nbytes for tensor in self._state().values())
            size *= group.size if context.plan.sharded else 1
            self.pacer = Pacer(request.deadline, group, dataset, self._evaluator, self._schedule, size)

    @property
    def should_stop(self) -> bool:
        """Whether validation has shown that further steps would not pay."""
        return self._early_stopping.should_stop

    def change_length(self, recipe: Recipe) -> None:
        self._recipe = self._schedule.recipe = self._early_stopping.recipe = recipe

    def save_and_validate(self, step: int, agreed: SyncResult) -> None:
        """Saves a checkpoint and validates, if either is due between this step and the next."""
        if agreed.stop or agreed.finish or not 0 < step < self._recipe.steps:
            return
        validates = self._schedule.is_due(step) and not self._early_stopping.has_validated(step)
        # Background validation is another process, which reads the checkpoint.
        in_background = validates and bool(self._context.plan.validation_device)
        saves = (
            agreed.save
            or self.checkpointer.is_due_by_steps(step)
            or in_background
            # Signals are handled only between steps, and a scheduler may not wait out a slow validation.
            or (validates and self._schedule.is_slow)
            # If validation fails, no replica could save a sharded model alone.
            or (validates and self._context.plan.sharded)
            # After this, the run no longer depends on the files of --init.
            or (step == 1 and self._recipe.init.path)
        )
        if saves:
            with self._timer.phase("checkpoint"):
                if not self._train_step.consecutive_failures:  # such checkpoints must not push out good ones
                    self._save(Saved(step, to_score=in_background))
        if validates and not in_background:
            with self.saving_on_failure(step), self._timer.phase("eval"):
                self._validate(step)

    @contextlib.contextmanager
    def saving_on_failure(self, step: int) -> Iterator[None]:
        """Saves `step` if the block fails and leaves its state intact, as the input and validation do."""
        try:
            yield
        except Exception:
            # The block's own error is the one to report, also if it has left the device unusable.
            with contextlib.suppress(Exception), self._timer.phase("last_save"):
                is_intact = not (self._train_step.is_in_progress or self._train_step.consecutive_failures)
                if is_intact and step > self._first_step:
                    self._logger.flush(up_to=step)
                    self.checkpointer.save_alone(step, self._state)
            raise

    def save_before_stopping(self, step: int) -> None:
        with self._timer.phase("last_save"):
            self._save(Saved(step))
            if failure := self.checkpointer.flush():
                raise RunError(f"{failure} The earlier checkpoints are intact.")

    def finish(self, step: int) -> tuple[Scored | None, Scored | None]:
        """Writes the final model, and returns its validation and test results."""
        params, early_stopping = self._model.params, self._early_stopping
        with self._timer.phase("last_save"):  # first, so that a failure in validation cannot lose the weights
            self._save(Saved(step))
            self.checkpointer.flush()
            self._context.group.barrier()
        if early_stopping.keeps_best_weights:  # if this step proves the best, an extended run must know
            self.checkpointer.allow_saving_again()
        with self._timer.phase("last_eval"):
            validation = None if early_stopping.has_validated(step) else self._validate(step)
        with self._train_step.average.swapped_in():
            if best_step := early_stopping.restore_best_weights():
                self._context.note(early_stopping.result_text(step, best_step))
                validation = validation if best_step == step else None
            with self._timer.phase("last_eval"):
                validation = validation or self._evaluator.evaluate(step)
                validation, point = self._fit_operating_point(validation)
                test = self._test(step, point)
            with self._timer.phase("last_save"):
                self.checkpointer.flush()
                weights = params.stream(params.local_state_dict())
                if self._run:
                    save_model(weights, self._run, point)
                weights.drain()
                self._context.group.barrier()
        return validation, test

    def _state(self) -> Tensors:
        """Returns all that a checkpoint holds, as the live tensors."""
        return self._train_step.state() | self._logger.state() | self._early_stopping.state()

    def _save(self, event: Saved) -> None:
        self._logger.flush(up_to=event.step)
        self.checkpointer.save(event, self._state)

    def _validate(self, step: int) -> Scored | None:
        self._logger.flush(up_to=step)
        timing = self.pacer.timing_validation() if self.pacer else contextlib.nullcontext()
        with timing, self._train_step.average.swapped_in():
            if result := self._evaluator.evaluate(step):
                self._logger.log(result)
            is_best = self._early_stopping.update(step, result.metrics if result else None)
        if result and self._train_step.scheduler:
            self._train_step.scheduler.observe(result.metrics)
        if is_best and not self._train_step.consecutive_failures:  # or it would pass for the last good one
            self.checkpointer.save_best(step, self._state)
        return result

    def _fit_operating_point(self, validation: Scored | None) -> tuple[Scored | None, OperatingPoint | None]:
        """Returns the last validation as it is at the model's operating point, and that point."""
        task, statistics = self._train_step.task, self._evaluator.last_statistics
        if not (validation and (fitted := task.fit_operating_point(validation.metrics, statistics))):
            return validation, None
        if fitted.note:
            self._context.note(fitted.note)
        return dataclasses.replace(validation, metrics=fitted.metrics), fitted.point

    def _test(self, step: int, point: OperatingPoint | None) -> Scored | None:
        """Evaluates on the test split. Unreadable images get a note, and never keep a run from finishing."""
        context = self._context
        dataset = self._loader.dataset.with_test_as_val(point)
        if not (images := len(dataset.val.array)):
            return None
        loader = make_loader(dataset, self._recipe, None, lambda _: None, context.group.heartbeat.beat)
        result = Evaluator(context, self._recipe, self._model, loader).evaluate(step)
        if unreadable := images - (result.images if result else 0):
            context.note(
                f"{unreadable:,} of {images:,} test images cannot be read. `abreast data` lists them."
            )
        return result
