"""`--time` in the launcher: picks a recipe that can fit the time, and gives each stage its deadline.

Without it, the same estimates tell the user early if the default model will take long.
"""

import dataclasses
import math
import statistics

from abreast.config.errors import InputError
from abreast.config.overrides import RecipeOverrides, overrides_of, without
from abreast.config.recipe import Recipe
from abreast.config.settings import flag
from abreast.config.time_limit import UNLIMITED_STEPS, Deadline, TimeLimit
from abreast.config.train_config import TrainConfig
from abreast.config.wording import count, listed
from abreast.engine import messages
from abreast.engine.replica_pool import ReplicaPool
from abreast.launcher.job import describe_model
from abreast.launcher.supervisor import RunContext
from abreast.planner.job import ResolvedJob
from abreast.planner.time_estimates import (
    ASSUMED_PEAKS,
    MIN_FIRST_LENGTH,
    Estimates,
    after_trials,
    size_that_fits,
)
from abreast.report.text import duration
from abreast.runs.events import EventSink, Finished, Note
from abreast.tasks.defaults import with_defaults
from abreast.tasks.spec import sprintnet_side
from abreast.tasks.table import make_recipe

LONG_RUN_SECONDS = 600
_FOLLOW_THE_LENGTH = ("warmup_steps", "decay_steps", "weight_decay", "fine_tune_warmup")


def check_for_time(config: TrainConfig, *, has_other_machines: bool) -> None:
    """Refuses what cannot be fitted to a time."""
    if has_other_machines:
        raise InputError(
            "--time works on one machine only: when a machine joins or leaves, the others start again, and "
            "would lose track of the time. Give --steps or --epochs."
        )
    if config.plan.scoring == "beside":
        raise InputError("With --scoring beside, validation could go on after --time. Leave one out.")
    in_steps = [flag(key) for key in ("decay_steps", "rates") if config.recipe.get(key)]
    if in_steps and not config.recipe.keys() & {"steps", "epochs"}:
        raise InputError(
            f"With --time the number of steps is not known, so a schedule by {listed(in_steps)} might not be "
            "completed. Also give --steps: the schedule is then compressed if so many do not fit."
        )


def with_deadlines(pool: ReplicaPool, context: RunContext, emit: EventSink, *, is_new: bool) -> RunContext:
    """Fits a new run's recipe to the time. One that is resumed keeps its recipe, and can only get shorter."""
    config, job = context.config, context.job
    limit, given = config.time_limit, config.recipe  # for a resumed run, every setting counts as given
    assert limit
    estimates = Estimates(job, _peak(pool, context, emit))
    if is_new:
        estimates = _made_cheaper(pool, estimates, given, limit, emit)
    job = estimates.job
    is_fine_tuning = job.recipe.fine_tuning.is_on and context.saved_step > job.recipe.steps
    _check_time(estimates.fine_tuning if is_fine_tuning else estimates, limit)

    def limit_on(key: str, steps: int) -> int:
        return steps if given.keys() & {key, "epochs"} else UNLIMITED_STEPS

    recipe, renderer = job.recipe, job.data_facts.renderer
    is_head = recipe.caches_features or recipe.fine_tuning.is_on  # which more steps would overfit
    max_steps = recipe.steps if is_head or (renderer and renderer.ended) else limit_on("steps", recipe.steps)
    max_fine_tuning_steps = limit_on("fine_tune_steps", recipe.fine_tuning.steps)
    if is_new:
        job = dataclasses.replace(job, recipe=_with_first_lengths(estimates, given, limit, max_steps))
    if (max_fine_tuning_steps if recipe.fine_tuning.is_on else max_steps) == UNLIMITED_STEPS:
        text = "The number of steps is an estimate, which is corrected as the run trains."
    else:
        text = "The run is shortened if its steps do not fit."
    if is_head and not (recipe.fine_tuning.is_on or given.keys() & {"steps", "epochs"}):
        text += " It may end early, because more steps would overfit the head. --fine-tune uses more time."
    emit(Note(f"--time leaves {duration(limit.seconds_left())}. {text}"))
    fixed = given if is_new else RecipeOverrides()
    return dataclasses.replace(
        context,
        job=job,
        config=config.with_values({"scoring": "inline"}),
        deadline=Deadline(limit, max_steps, fixed.get("warmup_steps", 0), estimates.fine_tuning_seconds),
        fine_tuning_deadline=Deadline(limit, max_fine_tuning_steps, fixed.get("fine_tune_warmup", 0)),
    )


def closing_note(limit: TimeLimit, finished: Finished) -> Note:
    text = (
        f"In {duration(limit.seconds - limit.seconds_left())} of {duration(limit.seconds)}, the run took "
        f"{count(finished.steps, 'step')}. --recipe {finished.run}/recipe.toml repeats them without a clock."
    )
    if limit.seconds_left() >= 0:
        return Note(text)
    return Note(f"{text} It is late, because starting and validating cannot be cut short.")


def note_long_run(pool: ReplicaPool, context: RunContext, emit: EventSink) -> None:
    """The default model is the most accurate, and not the quickest. Whoever names a model has chosen it."""
    given, job = context.config.recipe, context.job
    is_default = job.recipe.model.freeze and not given.keys() & {"model", "freeze", "init"}
    if is_default and (text := long_run_text(Estimates(job, _peak(pool, context, emit)))):
        emit(Note(text))


def long_run_text(estimates: Estimates) -> str:
    """How long the stages would take, and the flags for a quicker run. It is empty for a short run."""
    recipe, data = estimates.job.recipe, estimates.job.data_facts
    config, seconds = recipe.fine_tuning, estimates.seconds_for(recipe.steps)
    text = f"By a rough estimate, the head is ready to use after {duration(seconds)} on these devices"
    remedies = ["--time 10m fits the run to that time"]
    if config.is_on:
        seconds += (more := estimates.fine_tuning.seconds_for(config.steps, validations=3))
        text += f". Fine-tuning then takes up to {duration(more)}"
        if config.trial_steps:
            trial = estimates.fine_tuning.seconds_for(config.trial_steps, validations=3)
            text += f", or {duration(trial)} if its trial shows no gain"
        remedies.append("--no-fine-tune ends it after the head")
    if side := sprintnet_side(data):
        remedies.append(f"--model sprintnet --image-size {side} trains a small, fast network instead")
    return f"{text}. {listed(remedies)}." if seconds >= LONG_RUN_SECONDS else ""


def _peak(pool: ReplicaPool, context: RunContext, emit: EventSink) -> float:
    """The FLOP/s of all the devices together."""
    job, overrides = context.job, context.config.plan
    if job.devices.gpus:
        return ASSUMED_PEAKS[job.devices.kind] * min(job.devices.count, overrides.replicas or math.inf)
    cores = job.machine.usable_cores
    if overrides.threads:
        cores = min(cores, overrides.threads * (overrides.replicas or cores))
    with pool.startup.part("trials"):
        return cores * statistics.fmean(pool.request_all(messages.MeasureCore(), emit))


def _made_cheaper(
    pool: ReplicaPool, estimates: Estimates, given: RecipeOverrides, limit: TimeLimit, emit: EventSink
) -> Estimates:
    """Takes fewer views and then smaller images, as far as the time needs and the user has left them open."""
    recipe, seconds = estimates.job.recipe, after_trials(limit.seconds_left())
    needed, changes = estimates.useful_seconds, []
    if needed > seconds and recipe.augment.views > 1 and "views" not in given:
        estimates = estimates.with_views(1)
        changes.append(f"--views 1 in place of {recipe.augment.views}")
    is_size_open = not ("image_size" in given or recipe.init.path or "model" in recipe.user_code)
    if is_size_open and recipe.image.fit != "tile" and not recipe.image.has_preprocessing:
        size = size_that_fits(estimates, seconds)
        if size != recipe.image.size and (job := _at_size(pool, estimates.job, size)):
            estimates = Estimates(job, estimates.peak)
            changes.append("--image-size {}x{} in place of {}x{}".format(*size, *recipe.image.size))
    if changes:
        text = f"To learn anything, the usual settings would need about {duration(needed)} after start-up."
        emit(Note(f"{text} To fit --time, the run has {listed(changes)}."))
    return estimates


def _at_size(pool: ReplicaPool, job: ResolvedJob, size: tuple[int, int]) -> ResolvedJob | None:
    """Returns None if the model does not take images of that size."""
    settings = overrides_of(job.recipe) | {"image_size": size}
    try:
        model = describe_model(pool, settings, job.dataset, lambda _: None)
        return dataclasses.replace(job, recipe=make_recipe(settings), model_facts=model)
    except InputError:
        return None


def _check_time(estimates: Estimates, limit: TimeLimit) -> None:
    if estimates.least_seconds <= (left := limit.seconds_left()):
        return
    spent, recipe = limit.seconds - left, estimates.job.recipe
    raise InputError(
        f"--time is too short: starting has taken {duration(spent)} of {duration(limit.seconds)}, which "
        f"leaves too little for a few steps of {recipe.model.name} and one validation. To learn anything, "
        f"it needs about --time {math.ceil(1.2 * (spent + estimates.useful_seconds))}s."
    )


def _with_first_lengths(
    estimates: Estimates, given: RecipeOverrides, limit: TimeLimit, max_steps: int
) -> Recipe:
    """The lengths that the plan and the schedules are made for. A head's steps take little of the time."""
    job, seconds = estimates.job, after_trials(limit.seconds_left())
    recipe = job.recipe
    settings = without(overrides_of(recipe), set(_FOLLOW_THE_LENGTH) - given.keys())
    if recipe.fine_tuning.is_on:
        if not given.keys() & {"fine_tune_steps", "epochs"}:
            steps = estimates.fine_tuning.steps_in(seconds - estimates.seconds_for(recipe.steps))
            settings["fine_tune_steps"] = max(MIN_FIRST_LENGTH, steps)
        # The time is there to be used, and the head is kept unless later weights do better.
        settings["fine_tune_trial"] = given.get("fine_tune_trial", 0)
    elif max_steps == UNLIMITED_STEPS:
        steps = max(MIN_FIRST_LENGTH, 2 * given.get("warmup_steps", 0), estimates.steps_in(seconds))
        settings["steps"] = steps
    recipe = make_recipe(with_defaults(settings, job.data_facts, job.model_facts))
    return recipe if recipe.length_changes else recipe.with_length(0, recipe.steps)
