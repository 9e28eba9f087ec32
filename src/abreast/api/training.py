"""Training a model."""

import time
from pathlib import Path

from abreast.api.drafting import draft
from abreast.data.cache import share_cache
from abreast.data.damage import limit_damage
from abreast.data.resolution import cache_demand
from abreast.engine import orders
from abreast.engine.team import Team
from abreast.events import Finished, Listener, Note, Started
from abreast.hardware.machine import this_machine
from abreast.ledger import mean_ledger
from abreast.plan import Pins
from abreast.planner.choose import choose_plan, likely_replicas, with_resident_data
from abreast.planner.slicing import check_slices, slice_advice
from abreast.recipe import Choices
from abreast.runs.folder import check_free, create_run, new_run_path
from abreast.runs.logs import EventLog


def train(choices: Choices, pins: Pins, path: Path | None, tell: Listener) -> Finished:
    """Nothing is written until the data, the model and its weights have all proved sound."""
    began = time.time()
    if path:
        check_free(path)
    log = EventLog(tell)
    with Team(likely_replicas(pins, this_machine())) as team:
        work = draft(team, choices, pins, log)
        recipe, dataset = work.recipe, work.dataset
        train_images, val_images = len(dataset.train.array), len(dataset.val.array)
        tell = limit_damage(log, train_images + val_images)

        check_slices(recipe, work.model)
        plan = choose_plan(pins, work.machine, work.devices, work.model, len(recipe.slices))
        plan = with_resident_data(plan, pins, work.devices, recipe, work.data)
        for text in slice_advice(recipe, work.model, work.devices, pins.replicas):
            tell(Note(text))
        if (unseen := train_images - recipe.steps * recipe.batch_size) > 0:
            share = f"{unseen:,} of {train_images:,} training images"
            tell(Note(f"The run is shorter than one epoch: {share} are never used."))

        cache = share_cache(len(dataset.index), cache_demand(recipe, work.data), pins.cache_size, tell)
        team.prepare(orders.Work(plan, recipe, dataset, cache), pins, tell)

        path = path or new_run_path(Path(recipe.data).name.partition(".")[0], recipe.model.rpartition(":")[2])
        run = create_run(path, recipe, plan, dataset.classes)
        log.write_to(run.path)
        tell(Started(str(path), recipe, plan, len(dataset.classes), train_images, val_images))
        results = team.ask_all(orders.Train(run.path, run.weights, began), tell)

    finished = Finished(
        run=str(path),
        steps=recipe.steps,
        images=recipe.steps * recipe.batch_size,
        seconds=time.time() - began,
        images_per_second=min(result.images_per_second for result in results),
        replicas=plan.replicas,
        loss=results[0].loss,
        metrics=results[0].scored.metrics if results[0].scored else {},
        ledger=mean_ledger([result.ledger for result in results]),
    )
    tell(finished)
    return finished
