"""The training loop: the same for every task, device and number of replicas."""

import contextlib
import functools
import math
import time

from torch import nn

from abreast.engine.features import FeatureTable
from abreast.engine.feed import Inputs, picks, training_images
from abreast.engine.journal import Journal
from abreast.engine.orders import Train, Trained
from abreast.engine.scoring import Scorer
from abreast.engine.step import Stepper
from abreast.engine.worker import Worker
from abreast.events import Note
from abreast.ledger import Stopwatch, stepping_seconds
from abreast.models.weights import save_weights
from abreast.tasks.task import Forward

MOST_SCORINGS = 10
SAVE_SECONDS = 30.0  # the least between two saves before the last
WARM_UP_STEPS = 3  # kernels are chosen and memory is first touched in these


def train(worker: Worker, order: Train) -> Trained:
    recipe = worker.recipe
    watch = Stopwatch(worker.backend.mark, time.time() - order.began, worker.group.pulse.enter)
    with watch.phase("startup"):
        stepper, scorer, journal = Stepper(worker, watch), Scorer(worker), Journal(worker, watch, order.run)
        worker.group.meet()
    forward, inputs, precomputed = _choose_feed(worker, watch, journal)
    # Features that were computed beforehand are most of a run's work, so its speed must include them.
    warm_up = 0 if precomputed else min(WARM_UP_STEPS, recipe.steps // 2)
    warm_up_seconds = 0.0
    period, save_due, scored = _scoring_period(worker), time.monotonic() + SAVE_SECONDS, None

    with contextlib.closing(journal), contextlib.closing(inputs):
        for done in range(1, recipe.steps + 1):
            journal.stepped(done, stepper.step(done - 1, forward, inputs))
            if done == warm_up:
                warm_up_seconds = stepping_seconds(watch.read(wait=True))
            if (recipe.steps - done) % period == 0 and done >= min(period // 2, recipe.steps):
                journal.read_losses(up_to=done)
                with stepper.average.in_place():
                    # Saved first, so that nothing that goes wrong in scoring can cost the weights.
                    with watch.phase("checkpoint"):
                        if worker.group.leads and (done == recipe.steps or time.monotonic() > save_due):
                            save_weights(worker.model, order.weights)
                            save_due = time.monotonic() + SAVE_SECONDS
                        worker.group.meet()
                    with watch.phase("eval"):
                        if scored := scorer.score(done):
                            journal.record(scored)

    ledger = watch.read(wait=True)
    speed = (recipe.steps - warm_up) * recipe.batch_size / (stepping_seconds(ledger) - warm_up_seconds)
    return Trained(journal.loss, scored, speed, ledger)


def _choose_feed(worker: Worker, watch: Stopwatch, journal: Journal) -> tuple[Forward, Inputs, bool]:
    """What a step computes, what on, and whether a frozen backbone's part is already done."""
    if not worker.backbone:
        return worker.head, training_images(worker, watch), False
    with watch.phase("startup"):
        low = worker.backend.low_dtype
        backbone = worker.backbone.lowered(low) if low else worker.backbone
    if worker.recipe.views:
        table = FeatureTable(worker, backbone, watch)
        if table.bytes <= worker.plan.spare_bytes:
            table.fill(functools.partial(journal.progress, "features"))
            return worker.head, table.look_up(picks(worker)), True
        if worker.group.leads:
            need = f"{table.bytes / 2**30:.2g} GB"
            worker.tell(Note(f"The views' features would take {need}, so they are computed in every epoch."))
    return nn.Sequential(backbone, worker.head), training_images(worker, watch), False


def _scoring_period(worker: Worker) -> int:
    """In steps: an epoch or more, and long enough that scoring stays a small part of the run."""
    recipe, dataset = worker.recipe, worker.dataset
    images = max(len(dataset.train.array), 4 * len(dataset.val.array))
    return math.ceil(max(images / recipe.batch_size, recipe.steps / MOST_SCORINGS))
