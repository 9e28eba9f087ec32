"""Giving a run another length than it began with."""

from abreast.api.resuming import result_of
from abreast.errors import InputError
from abreast.events import Listener, Note
from abreast.optim.schedule import learning_rate
from abreast.recipe import Choices, Recipe, override, steps_in
from abreast.runs.folder import Run
from abreast.tasks.defaults import decay_period

EXTENDABLE = ("steps", "decay_steps", "patience")


def extension(run: Run, changes: Choices) -> Choices:
    """`changes`, with any length as steps and with what follows from it."""
    changes, recipe = override({}, changes), run.recipe
    if "epochs" in changes:
        if recipe.frames:
            raise InputError("A renderer's frames have no epochs. Give the length of the run as --steps.")
        changes["steps"] = steps_in(changes.pop("epochs"), run.header.train_images, recipe.batch_size)
    if (steps := changes.get("steps", recipe.steps)) == recipe.steps:
        return changes
    # A period that followed from the length goes on doing so, or the added steps would have next to no rate.
    has_period = recipe.schedule in ("step", "exponential", "linear")
    if has_period and recipe.decay_steps == decay_period(recipe.steps):
        changes["decay_steps"] = decay_period(steps)
    # Its scorings without a new best still count, and would end it again at once.
    if (finished := result_of(run)) and finished.steps < recipe.steps:
        changes["patience"] = 2 * recipe.patience
    return changes


def tell_of_rate(before: Recipe, now: Recipe, step: int, tell: Listener) -> None:
    if 0 < step < now.steps:
        was, rate = learning_rate(before, step - 1), learning_rate(now, step)
        tell(Note(f"After step {step:,} the learning rate goes from {was:.2g} to {rate:.2g}."))
