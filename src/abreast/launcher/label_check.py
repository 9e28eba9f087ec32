"""`abreast eval --suspects`: chooses features that have not been trained on the labels, and checks those."""

import contextlib
import dataclasses
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from abreast.config.errors import InputError
from abreast.config.overrides import RecipeOverrides, only, overrides_of
from abreast.config.plan import PlanOverrides
from abreast.config.recipe import Recipe
from abreast.data.dataset import Dataset, for_training
from abreast.data.listing import without_repeated_notes
from abreast.data.pixel_survey import PIXEL_SETTINGS
from abreast.data.problems import limit_corrupt_images
from abreast.data.rng import Ints
from abreast.data.survey import survey
from abreast.data.user_code import is_reference
from abreast.engine import messages
from abreast.engine.replica_pool import ReplicaPool
from abreast.hardware.machine import this_machine
from abreast.hardware.shared_memory import SharedArray
from abreast.launcher.inference import evaluate_dataset, evaluation_dataset
from abreast.launcher.job import describe_model, find_machine, resolve_job_for
from abreast.launcher.stored_run import check_validation_images
from abreast.planner.devices import usable_devices
from abreast.planner.rules import choose_plan, likely_replicas, with_prefetching
from abreast.planner.speed_options import Context, switch_named
from abreast.runs.events import EventSink, Note, Scored
from abreast.runs.folder import RunFolder, open_run
from abreast.runs.history import read_history
from abreast.tasks.label_check import LabelCheck
from abreast.tasks.spec import linear_probe
from abreast.tasks.table import all_label_types, task_spec


class Checked(NamedTuple):
    scored: Scored | None  # None if the run has no validation images
    labels: LabelCheck


def evaluate_and_check(
    path: Path,
    settings: RecipeOverrides,
    overrides: PlanOverrides,
    emit: EventSink,
    *,
    test: bool = False,
    features: str = "",
) -> Checked:
    """Evaluates as `abreast eval` does, and checks the labels of all the data's splits."""
    run, emit = open_run(path), without_repeated_notes(emit)
    dataset = dataset_to_check(run, settings, overrides, emit)
    emit = limit_corrupt_images(emit, len(dataset.index))
    scored = None
    if test or len(dataset.val.array):
        evaluated = evaluation_dataset(run, settings, overrides, emit, test=True) if test else dataset
        with run.weights(emit) as weights:
            scored = evaluate_dataset(run, weights, evaluated, overrides, emit)
    return Checked(scored, check_labels(run, dataset, overrides, emit, features=features))


def suspects_document(
    path: Path, settings: RecipeOverrides, overrides: PlanOverrides, emit: EventSink, *, features: str = ""
) -> dict[str, Any]:
    """The check of the labels alone, as JSON."""
    run = open_run(path)
    dataset = dataset_to_check(run, settings, overrides, emit)
    return check_labels(run, dataset, overrides, emit, features=features).document()


def why_not_checked(recipe: Recipe) -> str:
    """Says why such a run's labels cannot be checked, or returns nothing."""
    spec = task_spec(recipe.task)
    if not spec.predicts_scores:
        return (
            f"Only classes and tags have suspects, and this run was trained to {spec.purpose}. "
            "`abreast report` shows its worst mistakes, and `abreast data` its identical images."
        )
    return (
        "A renderer's frames are not stored, so their labels cannot be checked." if recipe.data.frames else ""
    )


def dataset_to_check(
    run: RunFolder, settings: RecipeOverrides, overrides: PlanOverrides, emit: EventSink
) -> Dataset:
    """The data that `settings` name, or else the run's own, which need have no validation images."""
    recipe = run.recipe
    if (reason := why_not_checked(recipe)) and not (settings and task_spec(recipe.task).predicts_scores):
        raise InputError(reason)
    if settings or not recipe.data.source:
        return evaluation_dataset(run, settings, overrides, emit)
    holdout = recipe.validation.holdout
    dataset = for_training(recipe.data, all_label_types(), holdout, emit, outputs=run.outputs)
    check_validation_images(run, dataset)
    return dataset


def has_own_features(recipe: Recipe) -> bool:
    """Whether the run's model can be had as it was before its backbone learnt anything from the labels."""
    return _stayed_frozen(recipe) or (recipe.model.pretrained and not recipe.init.path)


def _stayed_frozen(recipe: Recipe) -> bool:
    return recipe.model.freeze == "backbone" and not (recipe.model.trainable or recipe.fine_tuning.is_on)


def check_labels(
    run: RunFolder,
    dataset: Dataset,
    overrides: PlanOverrides,
    emit: EventSink,
    *,
    features: str = "",
    rows: Ints | None = None,
    seconds: float = math.inf,
) -> LabelCheck:
    """Checks `rows`, or else all images. `features` names a pretrained model to use in place of the run's.

    A trained backbone has memorised the wrong labels with the right ones, so its features would hide them.
    The images whose features cannot be had within so many `seconds` are skipped.
    """
    rows = np.arange(len(dataset.index)) if rows is None else rows
    emit = limit_corrupt_images(emit, len(rows))
    uses_own_model = not features and has_own_features(run.recipe)
    batches = -(-len(rows) // run.recipe.eval_batch_size)
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(
            ReplicaPool(min(batches, likely_replicas(overrides, this_machine())), overrides)
        )
        weights = None
        if not uses_own_model:
            recipe = _recipe_with(features, run.recipe, dataset, pool, overrides, emit)
        elif _stayed_frozen(recipe := run.recipe):
            weights = stack.enter_context(run.weights(emit))
        else:
            frozen = dataclasses.replace(recipe.model, freeze="backbone", trainable=())
            recipe = dataclasses.replace(recipe, model=frozen)
        machine = find_machine(pool, overrides, emit)
        model = describe_model(pool, overrides_of(recipe) | {"fine_tune": False}, dataset, emit)
        devices = usable_devices(overrides, machine, model, emit)
        if uses_own_model:
            overrides = _with_arithmetic_of(run, Context(overrides, machine, devices, model))
        plan = with_prefetching(choose_plan(overrides, machine, devices, model, batches), overrides, dataset)
        pool.prepare(messages.Workload(plan, recipe, dataset, weights=weights), emit)
        check = pool.request_all(messages.CheckLabels(rows, seconds), emit)[0]
    assert check
    return check


def _recipe_with(
    model: str, own: Recipe, dataset: Dataset, pool: ReplicaPool, overrides: PlanOverrides, emit: EventSink
) -> Recipe:
    """A recipe for a head on this pretrained model, or else on the default one, with its preprocessing."""
    if is_reference(model):
        raise InputError("--features takes the name of a pretrained timm model, such as resnet50.")
    dataset = dataclasses.replace(dataset, train=SharedArray.of(np.arange(len(dataset.index))))
    data = survey(dataset)
    default = linear_probe({}, data)
    assert default, "it suits any stored images, if no setting rules it out"
    if not model:
        model = default["model"]
        emit(Note(f"The run's backbone has learnt these labels, so the features of {model} are used."))
    settings = default | only(overrides_of(own), ("data", "group_by", *PIXEL_SETTINGS))
    settings |= RecipeOverrides(model=model, pretrained=True, fine_tune=False)
    # Its notes would be about a training that does not take place.
    return resolve_job_for(dataset, data, pool, settings, overrides, lambda _: None).recipe


def _with_arithmetic_of(run: RunFolder, context: Context) -> PlanOverrides:
    """Features are kept by their precision, so only with the run's are those that it has computed found."""
    overrides = context.overrides
    if not run.recipe.data.source:  # its weights were imported, and it has no plan
        return overrides
    plan = run.plan()
    if plan.on_gpus != bool(context.devices.gpus) or plan.precision == "tf32":
        return overrides
    # The stored plan of a fine-tuned run is that of its second stage, which has no frozen layers.
    is_fine_tuned = run.recipe.fine_tuning.is_on and read_history(run.path).step > run.recipe.steps
    int8 = (plan.int8 or is_fine_tuned) and not switch_named("int8").obstacle(context)
    return dataclasses.replace(overrides, precision=plan.precision, int8=int8)
