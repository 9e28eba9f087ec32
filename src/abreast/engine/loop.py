"""The training loop, which is the same for every task, device and number of replicas."""

import contextlib
import functools
import math
import time

from abreast.config.errors import InputError, RunError
from abreast.config.plan import Shares
from abreast.config.wording import count
from abreast.data.live.loader import LiveLoader
from abreast.data.live.ring import EndReason
from abreast.data.loader import Loader
from abreast.engine.context import ReplicaContext
from abreast.engine.features import FeatureCache, FrozenFeatures
from abreast.engine.feed import Feed, InputSource, image_source
from abreast.engine.hooks import TrainingHooks
from abreast.engine.messages import Train, TrainResult, Workload
from abreast.engine.metrics_logger import MetricsLogger
from abreast.engine.periodic_sync import PeriodicSync, SyncResult
from abreast.engine.prepared_model import PreparedModel
from abreast.engine.step import TrainStep
from abreast.engine.user_code_checks import report_optimization, report_untrained_parameters
from abreast.hardware.signals import STOP_SIGNALS, set_handler
from abreast.runs.events import LengthChanged
from abreast.runs.ledger import PhaseTimer
from abreast.tasks.table import TASKS
from abreast.tasks.task import Forward

MAX_CONSECUTIVE_FAILURES = 25


class Trainer:
    """Carries out one `Train` request. All replicas construct and run it together.

    Throughout, `step` is the number of steps completed, and so also the index of the next.
    """

    def __init__(
        self,
        context: ReplicaContext,
        workload: Workload,
        model: PreparedModel,
        loader: Loader,
        request: Train,
    ) -> None:
        recipe, group, options = workload.recipe, context.group, request.options
        self._context = context
        self._recipe = recipe
        self._model = model
        self._first_step = request.step
        self._longest = request.longest(recipe)
        self._finish_flag = request.finish_flag
        self._has_reported_skips = self._has_checked_gradients = False
        self._timer = PhaseTimer(
            context.backend.mark, time.time() - request.start_time, group.heartbeat.enter_phase
        )
        with self._timer.phase("startup"):
            self._live_loader = None
            if request.frames:  # until now, the renderer's first frames have stood in for its stream
                arguments = workload.dataset, recipe, workload.cache, context.emit, group.heartbeat.beat
                loader = self._live_loader = LiveLoader(*arguments, request.frames, group.local_rank)
            self._loader = loader
            task = TASKS[recipe.task].make_task(recipe, workload.dataset)
            self._train_step = train_step = TrainStep(context, recipe, model, task, self._timer)
            folder = request.run.path if request.run and group.is_local_rank0 else None
            self._logger = MetricsLogger(context, recipe, loader, self._timer, folder, options.log_every)
            self._features = features = FrozenFeatures(context, recipe, model) if model.backbone else None
            self._hooks = TrainingHooks(
                context, workload, request, model, loader, features, train_step, self._logger, self._timer
            )
            self._pacer = self._hooks.pacer
            report_optimization(context, model, train_step)
            group.barrier()

    def train(self) -> TrainResult:
        group, hooks, pacer, step = self._context.group, self._hooks, self._pacer, self._first_step
        forward, source, cached_images = self._choose_inputs()
        steps = self._change_length(step, pacer.start(self._recipe, step)) if pacer else self._recipe.steps
        feed = Feed(self._context, self._longest, self._loader, source)
        sync = PeriodicSync(
            self._context, self._recipe, self._loader, self._timer, step, cached_images, self._finish_flag
        )
        # A scheduler signals every process of a job, and all must go on until they have saved.
        set_handler(STOP_SIGNALS, lambda _: group.heartbeat.request_stop())

        agreed = SyncResult()
        stream_end = EndReason.NONE
        with contextlib.closing(self._logger), contextlib.closing(feed), contextlib.closing(self._train_step):
            hooks.save_and_validate(step, agreed)  # a checkpoint is saved before its step is validated
            while step < steps and not (agreed.stop or agreed.finish or hooks.should_stop):
                if stream_end := self._wait_for_frames(step):
                    break
                self._run_step(step, forward, feed, sync.shares)
                step += 1
                if pacer and pacer.is_due(step) and step < steps:
                    steps = self._change_length(step, pacer.check(self._recipe, step))
                agreed = SyncResult()
                if sync.is_due(step) or step == steps:
                    agreed = sync.sync(step, hooks.checkpointer.is_due_by_time())
                    self._check_for_divergence(step)
                    self._check_gradients_once(step)
                hooks.save_and_validate(step, agreed)

            if stream_end == EndReason.FINISHED:
                self._report_short_stream(step)
            elif agreed.finish and step < steps:
                self._end_early(step, f"A callback has stopped training after {step:,} of {steps:,} steps.")
            ends_early = agreed.finish or hooks.should_stop or stream_end == EndReason.FINISHED
            interrupted = step < steps and not ends_early
            if interrupted:
                hooks.save_before_stopping(step)
                validation = test = None
            else:
                validation, test = hooks.finish(step)

        sync.gather_times(step)
        # No machine may leave before the others have its times. Once they have, losing it is no error.
        with contextlib.suppress(RuntimeError):
            group.barrier()
        return TrainResult(
            rank=group.rank,
            steps=step,
            interrupted=interrupted,
            loss=self._logger.loss,
            validation=validation,
            test=test,
            times=sync.report(),
            spans=list(self._timer.spans),
            ended_by_caller=agreed.finish,
        )

    def _choose_inputs(self) -> tuple[Forward, InputSource, int | None]:
        """Returns a step's forward pass and the source of its inputs, which are images or cached features.

        For cached features, the third result is the number of images that this replica has computed them for.
        """
        context, recipe, model = self._context, self._recipe, self._model
        if self._features and recipe.augment.views and self._first_step < recipe.steps:
            cache = FeatureCache(context, recipe, self._loader, self._timer, self._features)
            if cache.nbytes <= context.plan.spare_bytes:
                fill = functools.partial(cache.fill, functools.partial(self._logger.log_progress, "features"))
                if not self._pacer:
                    return model.head, cache.look_up, fill(lambda steps: steps >= recipe.steps)
                with self._timer.phase("last_eval"):
                    is_enough = self._pacer.begin_features(self._first_step)
                computed = fill(is_enough)
                if cache.max_steps < recipe.steps:
                    context.note(f"--time allows the features for only {count(cache.max_steps, 'step')}.")
                    self._pacer.max_steps = cache.max_steps
                return model.head, cache.look_up, computed
            size = f"{cache.nbytes / 2**30:.2g} GB"
            context.note(f"The views' features would take {size}, so they are computed in every epoch.")
        with self._timer.phase("startup"):
            forward = model.training_forward(context)
        return forward, image_source(context, recipe, self._loader, self._timer), None

    def _change_length(self, step: int, steps: int) -> int:
        """Has the run end after so many `steps`, from this `step` on. Returns them."""
        if steps != self._recipe.steps:
            self._recipe = self._recipe.with_length(step, steps)
            self._train_step.recipe = self._logger.recipe = self._recipe
            self._hooks.change_length(self._recipe)
            if self._context.group.is_local_rank0:
                self._context.emit(LengthChanged(step, steps))
        return steps

    def _wait_for_frames(self, step: int) -> EndReason:
        """Waits until a renderer has drawn the step's frames, or returns how its stream has ended."""
        if not self._live_loader:
            return EndReason.NONE
        with self._timer.phase("input"):
            return self._live_loader.wait_for_frames(step)

    def _run_step(self, step: int, forward: Forward, feed: Feed, shares: Shares) -> None:
        plan, size_at = self._context.plan, self._recipe.size_at
        penalty = self._train_step.weight_penalty() if self._logger.is_due(step + 1) else 0.0
        # The compiler and cuDNN's benchmarking do their work in the first step at each image size.
        is_new_size = step == self._first_step or size_at(step) != size_at(step - 1)
        has_new_shape = plan.compile and feed.has_new_shape(step, shares)
        is_warm_up = has_new_shape or (is_new_size and (plan.compile or plan.on_gpus))
        phase = self._timer.phase("startup") if is_warm_up else contextlib.nullcontext()
        with self._hooks.saving_on_failure(step), phase:
            indices = feed.slice_indices(step, shares)
            loss = self._train_step.run(step, shares, indices, forward, feed.inputs(step, shares))
        self._context.group.heartbeat.mark_training_started()
        self._logger.log_step(step + 1, loss, penalty, self._train_step.lr, self._train_step.numbers)

    def _check_for_divergence(self, step: int) -> None:
        """Reads counters from the device, so it runs only after a periodic sync, which has waited anyway."""
        failures = int(self._train_step.consecutive_failures)
        first_step = self._recipe.first_step
        if failures >= min(MAX_CONSECUTIVE_FAILURES, math.ceil((self._recipe.steps - first_step) / 2)):
            self._hooks.checkpointer.flush()
            lr_flag = "--fine-tune-lr" if self._recipe.is_fine_tuning_stage else "--lr"
            raise RunError(
                f"Training diverged: no step since {step - failures:,} has had a finite loss and gradient. "
                f"The last good checkpoint is kept. Try a lower {lr_flag}, or --clip 1."
            )
        skipped = step - first_step - int(self._train_step.updates)
        if skipped and not self._has_reported_skips and self._context.plan.precision != "fp16":
            self._has_reported_skips = True
            self._context.note(
                f"All replicas skip a step whose loss or gradient is not finite: {skipped} so far."
            )

    def _check_gradients_once(self, step: int) -> None:
        if not self._has_checked_gradients:
            self._has_checked_gradients = True
            report_untrained_parameters(self._context, self._train_step, step - self._recipe.first_step)

    def _report_short_stream(self, step: int) -> None:
        """Handles a renderer whose frames have run out before the steps did."""
        recipe, unused = self._recipe, self._loader.unused_images(step)
        if not step:
            raise InputError(
                f"{recipe.data.source} ended before one batch of {recipe.batch_size}. Lower --batch-size."
            )
        remainder = f"; its last {unused:,} frames made no whole batch" if unused else ""
        self._end_early(
            step,
            f"The stream has ended after {step:,} of {recipe.steps:,} steps{remainder}. "
            f"With --steps {step} the learning rate would have come to the end of its schedule.",
        )

    def _end_early(self, step: int, reason: str) -> None:
        self._logger.end_interval(step)
        self._logger.flush(up_to=step)
        self._context.note(reason)
