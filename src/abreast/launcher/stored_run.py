"""Finding the stored run that a command continues, and checking that it is the same run."""

import dataclasses
import hashlib
import math
from collections.abc import Collection
from pathlib import Path

from abreast.config.errors import InputError
from abreast.config.overrides import RecipeOverrides, only, override, overrides_of, without
from abreast.config.plan import PlanOverrides
from abreast.config.recipe import COPIED_FILES, Recipe, steps_in
from abreast.config.time_limit import TimeLimit
from abreast.config.train_config import RUN_SETTINGS, TrainConfig
from abreast.data.dataset import Dataset
from abreast.data.live.first_frames import replay_difference
from abreast.data.live.renderer_pool import RendererPool
from abreast.data.manifest import Manifest
from abreast.data.user_code import is_available, missing_object_error
from abreast.launcher.job import with_absolute_paths
from abreast.optim.schedule import learning_rate
from abreast.planner.job import ResolvedJob
from abreast.planner.speed_options import Context, fastest_precision, has_tf32, switch_named
from abreast.runs.checkpoints import list_checkpoints, newest_valid
from abreast.runs.events import EventSink, Finished, Note
from abreast.runs.folder import RunFolder, open_run
from abreast.runs.lock import RunLock, default_paths
from abreast.runs.logs import last_result
from abreast.tasks.defaults import decay_period

MANIFEST = "data.safetensors"
# These may differ from the stored recipe's, as long as the images are the same: the data may have moved.
LOCATIONS = ("data", "val", "image_root", "label_map")
_MAY_BE_MISREAD = (
    "If the files are unchanged, then release 1, which began this run, misread them. `abreast data` shows "
    "how they are read now, and --init starts a new run from this one's model."
)
# What `resume` may change, to give a run another length.
EXTENDABLE = (
    *("steps", "decay_steps", "patience", "length_changes"),
    *("fine_tune", "fine_tune_steps", "fine_tune_trial"),
)
# The plan overrides that hold on any devices, and so carry over to a resume.
_PORTABLE_OVERRIDES = (
    "scoring",
    "exact",
    "bf16_gradients",
    "cache_size",
    "memory_limit",
    "stall_limit",
    "loader_workers",
    "renderers",
    "renderer_memory",
)


def settings_digest(settings: RecipeOverrides, limit: TimeLimit | None = None) -> str:
    """Stored in run.json, so that repeating a command finds its run. The formula is part of the format."""
    given = {**with_absolute_paths(settings), **({"time": limit.seconds} if limit else {})}
    return hashlib.sha256(ascii(sorted(given.items())).encode()).hexdigest()[:16]


def lock_default_folder(settings: RecipeOverrides, digest: str, *, shared: bool) -> RunLock:
    """Locks the unfinished run of this very command under runs/, or else a new folder there.

    Machines that train together may have a `shared` file system, and must then arrive at the same name.
    """
    data = Path(with_absolute_paths(settings)["data"]).name.partition(".")[0]
    model = settings.get("model", "").rpartition(":")[2]
    if shared:
        return RunLock(next(default_paths(data, model, digest[:6])))
    for path in default_paths(data, model):
        if path.exists() and not _is_unfinished_run_of(digest, path):
            continue
        lock = RunLock(path)
        if lock.held:
            return lock
        lock.close()
    raise AssertionError("default_paths never ends")


def _is_unfinished_run_of(digest: str, path: Path) -> bool:
    try:
        run = open_run(path)
    except InputError:
        return False
    return run.header.settings_digest == digest and not run.is_finished


def result_of(run: RunFolder) -> Finished | None:
    """The run's result, or None if it is not finished."""
    if not run.is_finished:
        return None
    saved_step = max((checkpoint.step for checkpoint in list_checkpoints(run.path)), default=0)
    # The logged result is an earlier model's if the log could not be written while the run was extended.
    if (logged := last_result(run.path)) and logged.steps >= saved_step:
        return dataclasses.replace(logged, run=str(run.path))
    return _unlogged_result(run, saved_step)


def _unlogged_result(run: RunFolder, saved_step: int) -> Finished:
    """The little that is known of a finished run whose log lacks its result."""
    recipe = run.recipe
    may_end_early = recipe.validation.patience or recipe.data.frames or recipe.fine_tuning.is_on
    steps = saved_step if may_end_early and saved_step else recipe.steps
    return Finished(
        run=str(run.path),
        steps=steps,
        images=steps * recipe.batch_size,
        seconds=0.0,
        images_per_second=0.0,
        replicas=0,
        loss=math.nan,
        metrics={},
        ledger={},
    )


def has_checkpoint_of(run: RunFolder, step: int) -> bool:
    """Whether the newest valid checkpoint is that of `step`."""
    newest = newest_valid(run.path, lambda _: None)
    return bool(newest and newest.step == step)


def extension(run: RunFolder, changes: RecipeOverrides) -> RecipeOverrides:
    """`changes` with any new length given in steps, and with the settings that must follow that length."""
    changes, recipe = override({}, changes), run.recipe
    if changes.get("fine_tune") and not recipe.fine_tuning.is_on:
        raise InputError(f"{run.path} has no fine-tuning. Train a new run with --fine-tune.")
    if changes.get("fine_tune") is False and _is_fine_tuning(run):
        return _end_of_fine_tuning(run, without(changes, ("fine_tune",)))
    if "epochs" in changes:
        if recipe.data.frames:
            raise InputError("A renderer's frames have no epochs. Give the length of the run as --steps.")
        changes["steps"] = steps_in(changes.pop("epochs"), run.header.train_images, recipe.batch_size)
        if _is_fine_tuning(run):  # as in `train`, each stage counts its own epochs
            changes["steps"] += recipe.steps
    if "steps" in changes and _is_fine_tuning(run):
        return _longer_fine_tuning(run, changes)
    if (steps := changes.get("steps", recipe.steps)) == recipe.steps:
        return changes
    # A default decay period grows with the run, or the added steps would have next to no learning rate.
    has_period = recipe.schedule.name in ("step", "exponential", "linear")
    if has_period and recipe.schedule.decay_steps == decay_period(recipe.lengths[0].end):
        changes["decay_steps"] = decay_period(steps)
    # After early stopping, the validations without a new best still count, and would end the run at once.
    if (finished := last_result(run.path) or result_of(run)) and finished.steps < recipe.steps:
        changes["patience"] = 2 * recipe.validation.patience
    return changes


def _is_fine_tuning(run: RunFolder) -> bool:
    """Whether the run has got past its head."""
    return run.recipe.fine_tuning.is_on and any(
        checkpoint.step > run.recipe.steps for checkpoint in list_checkpoints(run.path)
    )


def _longer_fine_tuning(run: RunFolder, changes: RecipeOverrides) -> RecipeOverrides:
    """The head's steps are over, so the new length goes to fine-tuning, which no trial then stops."""
    recipe = run.recipe
    if (steps := changes.pop("steps") - recipe.steps) <= 0:
        raise InputError(f"{run.path} is fine-tuning already, after {recipe.steps:,} steps for its head.")
    if (finished := result_of(run)) and finished.steps < recipe.fine_tuning_stage().steps:
        changes["patience"] = 2 * recipe.validation.patience
    return changes | {"fine_tune_steps": steps, "fine_tune_trial": 0}


def _end_of_fine_tuning(run: RunFolder, changes: RecipeOverrides) -> RecipeOverrides:
    """Makes the next step the last, as `--time` would, so that the recipe still describes the run."""
    if changes.keys() & {"steps", "epochs"}:
        raise InputError(f"{run.path} is fine-tuning already. Give either a new length or --no-fine-tune.")
    stage, newest = run.recipe.fine_tuning_stage(), newest_valid(run.path, lambda _: None)
    step = max(stage.first_step, newest.step if newest else 0)
    if run.is_finished or step >= stage.steps:
        return changes
    stage = stage.with_length(step, step + 1)
    return changes | {"fine_tune_steps": stage.fine_tuning.steps, "length_changes": stage.length_changes}


def _last_step(run: RunFolder, settings: RecipeOverrides) -> int:
    """Where the stage that the run is in would end with these settings, or 0 if they give no length."""
    if "fine_tune_steps" in settings and _is_fine_tuning(run):
        return run.recipe.steps + settings["fine_tune_steps"]
    return settings.get("steps", 0)


def amended_settings(
    run: RunFolder, given: RecipeOverrides, amendable: Collection[str]
) -> tuple[RecipeOverrides, list[str]]:
    """The stored recipe with the `amendable` settings as given, and a phrase for each that changed.

    A finished run accepts no change, unless it is to take more steps.
    """
    stored, finished = overrides_of(run.recipe), result_of(run)
    settings = stored | _checked_against(run, given, amendable)
    settings["slice_size"] = min(settings["slice_size"], settings["batch_size"])
    changes = [key for key in amendable if settings.get(key) != stored.get(key)]
    last_step = _last_step(run, settings)
    if finished and (not changes or last_step <= finished.steps):
        return settings | only(stored, changes), []
    if not (changes or run.has_model):
        return settings, []
    # A model is replaced only by going on from where it ended, never by training it again.
    newest = newest_valid(run.path, lambda _: None)
    if run.has_model and (not newest or (finished and newest.step != finished.steps)):
        raise InputError(
            f"{run.path} has no valid checkpoint of its last step to resume from. A run in another folder "
            f"can start from its model, with --init {run.path}."
        )
    if newest and newest.step > last_step:
        raise InputError(f"{run.path} is at step {newest.step:,} already, past {last_step:,}.")
    named = (key for key in changes if key != "length_changes" or len(changes) == 1)  # it follows the length
    return settings, [f"{key} from {stored.get(key)} to {settings.get(key)}" for key in named]


def _checked_against(run: RunFolder, given: RecipeOverrides, amendable: Collection[str]) -> RecipeOverrides:
    """`given` as a recipe would store it. Refuses any difference from the run's that is not `amendable`."""
    # The command that made the run needs no comparison, though the data may have overruled its --holdout.
    if given and not amendable and settings_digest(given) == run.header.settings_digest:
        return {}
    given = without(with_absolute_paths(given), COPIED_FILES)
    if run.recipe.model.backbone and given.get("model") == run.recipe.model.backbone:
        del given["model"]
    if "epochs" in given:
        given["steps"] = steps_in(given.pop("epochs"), run.header.train_images, run.recipe.batch_size)
    is_over = (finished := result_of(run)) and _last_step(run, given) <= finished.steps
    movable = () if run.recipe.data.rows or is_over else LOCATIONS
    stored = overrides_of(run.recipe)
    differences = [
        f"{key} is {stored.get(key)!r} there and {value!r} here"
        for key, value in without(given, (*movable, *amendable)).items()
        if value != stored.get(key)
    ]
    if differences:
        raise InputError(
            f"{run.path} already holds a run with another recipe, which is left as it is: "
            f"{'; '.join(differences)}. Name another folder with --run, or go on with `abreast resume "
            f"{run.path}`."
        )
    return given


def with_stored_options(run: RunFolder, config: TrainConfig) -> TrainConfig:
    """Fills in what the command leaves unset from the run's earlier flags, except those about devices."""
    plan = run.plan()
    config = config.with_fallbacks(
        {key: getattr(plan.overrides, key) for key in (*RUN_SETTINGS, *_PORTABLE_OVERRIDES)}
    )
    if config.plan.exact:
        return config.with_fallbacks({"precision": plan.precision, "layout": plan.layout})
    return config.with_fallbacks({"precision": plan.overrides.precision})


def with_stored_precision(
    run: RunFolder, overrides: PlanOverrides, job: ResolvedJob, emit: EventSink
) -> PlanOverrides:
    """Keeps the precision that the run has trained in, unless these devices would only emulate it."""
    overrides = _with_stored_int8(run, overrides, job, emit)
    if overrides.precision:
        return overrides
    stored, fastest = run.plan().precision, fastest_precision(job.machine, job.devices)
    if stored == "tf32":  # which was chosen because a lower precision would not do
        precision = stored if has_tf32(job.devices) else "fp32"
    elif stored in ("fp32", "fp64", fastest) or (job.devices.gpus and fastest == "bf16"):
        precision = stored
    else:
        precision = fastest
        emit(
            Note(
                f"The run has been in {stored}, which these devices would only emulate. It goes on in "
                f"{fastest}."
            )
        )
    return dataclasses.replace(overrides, precision=precision)


def _with_stored_int8(
    run: RunFolder, overrides: PlanOverrides, job: ResolvedJob, emit: EventSink
) -> PlanOverrides:
    if overrides.int8 is not None:
        return overrides
    in_int8 = run.plan().int8 and "int8" in job.model_facts.usable_kernels  # which needs frozen layers
    if in_int8 and (obstacle := switch_named("int8").obstacle(Context.of(overrides, job))):
        emit(Note(f"The run goes on without its int8 layers: {obstacle}."))
        in_int8 = False
    return dataclasses.replace(overrides, int8=in_int8)


def note_lr_change(before: Recipe, now: Recipe, step: int, emit: EventSink) -> None:
    before, now = before.stage_at(step), now.stage_at(step)
    if not 0 < step < now.steps:
        return
    if now.schedule.scheduler:
        emit(Note(f"Your scheduler is made again for {now.steps:,} steps, and goes on from step {step:,}."))
        return
    old, new = learning_rate(before, step - 1), learning_rate(now, step)
    unit = " times your optimizer's own" if "optimizer" in now.user_code else ""
    emit(Note(f"After step {step:,} the learning rate goes from {old:.2g} to {new:.2g}{unit}."))


def check_user_code(run: RunFolder) -> None:
    """Refuses to resume a run without the Python objects that it was started with."""
    for role, code in run.recipe.user_code.items():
        if not is_available(code):
            raise missing_object_error(role)


def check_data(run: RunFolder, job: ResolvedJob, manifest: Manifest, accept: bool, emit: EventSink) -> None:
    """Refuses other classes or targets, and any other change to the data unless told to `accept` it."""
    before, now = run.outputs.names, job.dataset.outputs.names
    or_misread = f" {_MAY_BE_MISREAD}" if run.recipe.data.is_release_1 else ""
    if before != now:
        names = ", ".join(map(repr, sorted(set(before) ^ set(now))[:8]))
        difference = f"{names} came or went" if names else "they come in another order"
        raise InputError(
            f"The {'classes' if run.outputs.classes else 'targets'} have changed since {run.path} began: "
            f"{difference}, so its model does not fit. Restore the data, or name another folder with --run."
            + or_misread
        )
    if accept and not (run.path / MANIFEST).exists():
        return
    if changes := "; ".join(manifest.changes_since(Manifest.read(run.path / MANIFEST), job.dataset)):
        if not accept:
            raise InputError(
                f"The data has changed since {run.path} began: {changes}. Restore it, or go on with "
                f"--accept-changed-data.{or_misread}"
            )
        emit(Note(f"The data has changed, so the order of the images does too: {changes}."))


def check_validation_images(run: RunFolder, dataset: Dataset) -> None:
    """Refuses to validate a run of release 1 on images that it trained on."""
    if not (run.recipe.data.is_release_1 and (run.path / MANIFEST).exists()):
        return
    if len(rows := Manifest.read(run.path / MANIFEST).trained_rows(dataset)):
        raise InputError(
            f"{run.path} was trained on {len(rows):,} of the images that its data now has for validation, "
            f"such as {dataset.index.name(rows[0])}. Name others to evaluate on: abreast eval RUN DATA. "
            + _MAY_BE_MISREAD
        )


def check_renderer(job: ResolvedJob, renderers: RendererPool, must_match: bool, emit: EventSink) -> None:
    """Renders the first frames again, and says so if the run could not be replayed."""
    if not (renderer := job.data_facts.renderer):
        return
    name = job.recipe.data.source
    differing = replay_difference(Path(job.recipe.data.frames), renderers, emit)
    if not renderer.is_replayable:
        emit(Note(f"A {renderer.form} is not replayable: another run, or a resume, may see other frames."))
    elif differing == "targets" and must_match:
        raise InputError(
            f"{name} gives other targets than when the run began. Restore it, or go on with "
            "--accept-changed-data."
        )
    elif differing:
        emit(
            Note(
                f"{name} gives other {differing} when it is asked for a frame again, so this run is not "
                "replayable. All that varies should come from `index` and `rng`."
            )
        )
