"""The training loop: the same for every task, device and number of replicas."""

import contextlib
import functools
import signal
import time
from pathlib import Path

import torch

from abreast.data.live.loader import LiveLoader
from abreast.data.live.ring import End
from abreast.engine.features import FeatureTable
from abreast.engine.feed import Feed, Source, training_images
from abreast.engine.huddle import Agreement, Huddle
from abreast.engine.journal import Journal
from abreast.engine.orders import Train, Trained
from abreast.engine.pauses import Pauses
from abreast.engine.step import Stepper
from abreast.engine.worker import Worker
from abreast.events import Note
from abreast.ledger import Stopwatch
from abreast.models.start import is_kept_by_tensorflow, tensorflow_state
from abreast.models.weights import Tensors, changed_model, read_tensors
from abreast.tasks.task import Forward


def train(worker: Worker, order: Train) -> Trained:
    group, steps, done = worker.group, worker.recipe.steps, order.step
    watch = Stopwatch(worker.backend.mark, time.time() - order.began, group.pulse.enter)
    with watch.account("startup"):
        if order.supply:
            worker.take_frames(order.supply)
        stepper = Stepper(worker, watch)
        journal = Journal(worker, watch, order.run if group.speaks else None, order.habits.log_every)
        pauses = Pauses(worker, order, watch, stepper, journal)
        if done:
            _restore(worker, pauses.state(), done)
        stepper.begin()
        group.meet()
    forward, source, precomputed = _choose_source(worker, watch, journal, done < steps)
    feed, huddle, agreed = Feed(worker, source), Huddle(worker, watch, done, precomputed), Agreement()
    end = End.NONE
    # A scheduler sends this to every process of a job, and all must go on until they have saved.
    signal.signal(signal.SIGTERM, lambda *_: group.pulse.ask_to_stop())
    # The compiler and cuDNN's search for kernels do their work in the first step at each size.
    prepares, size_at = worker.plan.compile or worker.plan.on_gpus, worker.recipe.size_at

    with contextlib.closing(journal), contextlib.closing(feed), contextlib.closing(stepper):
        pauses.after_step(done, agreed)
        while done < steps and not (agreed.stop or pauses.out_of_patience):
            if isinstance(worker.loader, LiveLoader):
                with watch.account("input"):
                    if end := worker.loader.wait_for(done):
                        break
            penalty = stepper.penalty() if journal.reports(done + 1) else 0.0
            is_first = done == order.step or size_at(done) != size_at(done - 1)
            with watch.account("startup") if prepares and is_first else contextlib.nullcontext():
                shares = huddle.shares
                loss = stepper.step(done, shares, feed.numbers(done, shares), forward, feed.at(done, shares))
            done, agreed = done + 1, Agreement()
            group.pulse.begin_stepping()
            journal.stepped(done, loss, penalty)
            if huddle.is_due(done) or done == steps:
                agreed = huddle.meet(done, pauses.wants_to_save())
                pauses.check_numbers(done)
            pauses.after_step(done, agreed)

        if end == End.FINISHED:
            pauses.run_dry(done)
        stopped = done < steps and not (pauses.out_of_patience or end == End.FINISHED)
        if stopped:
            pauses.stop(done)
        scores = (None, None) if stopped else pauses.finish(done)
    huddle.pool(done)
    with contextlib.suppress(RuntimeError):
        group.meet()  # no machine may leave before the others have its books; after that, any may
    return Trained(group.rank, done, stopped, journal.loss, *scores, huddle.accounted(), list(watch.spans))


@torch.no_grad()
def _restore(worker: Worker, state: Tensors, step: int) -> None:
    """One replica reads the checkpoint, so that machines need share no files."""
    path, recipe, reads = worker.weights, worker.recipe, worker.group.rank == worker.source
    if step == recipe.init_step:  # the model has its weights already
        state = {name: tensor for name, tensor in state.items() if is_kept_by_tensorflow(name)}
    saved, likes = Tensors(), worker.holding.wholes(state)
    if reads and path:
        saved = read_tensors(path)
        for name, like in likes.items():
            if name not in saved or saved[name].shape != like.shape:
                raise changed_model(path, f"It has no {name} of shape {tuple(like.shape)}.")
    elif reads:
        saved = tensorflow_state(worker.model, likes, Path(recipe.init), step)
    worker.holding.fill(state, saved.__getitem__, worker.source)


def _choose_source(
    worker: Worker, watch: Stopwatch, journal: Journal, has_steps_left: bool
) -> tuple[Forward, Source, int | None]:
    """What a step computes, what on, and how many images have passed a frozen backbone beforehand."""
    if worker.backbone and worker.recipe.views and has_steps_left:
        table = FeatureTable(worker, worker.backbone.example_features.shape[1:], watch)
        if table.bytes <= worker.plan.spare_bytes:
            return worker.head, table.look_up, table.fill(functools.partial(journal.progress, "features"))
        if worker.group.speaks:
            need = f"{table.bytes / 2**30:.2g} GB"
            worker.tell(Note(f"The views' features would take {need}, so they are computed in every epoch."))
    with watch.account("startup"):
        forward = worker.forward()
    return forward, training_images(worker, watch), None
