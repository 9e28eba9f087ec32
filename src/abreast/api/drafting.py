"""From what a user has asked for to a whole recipe, by looking at the data, the model and the machine."""

import dataclasses
import os

from abreast.api.inheriting import inherited
from abreast.data.cache import CacheShare, share_cache
from abreast.data.dataset import Dataset, for_training
from abreast.data.implied import with_own_code
from abreast.data.live.opening import with_frames
from abreast.data.resolution import cache_demand
from abreast.data.sources.catalogue import lasting_name
from abreast.data.sources.sql import with_rows
from abreast.data.survey import DataFacts, survey
from abreast.data.user_code import absolute_reference, is_reference
from abreast.engine import orders
from abreast.engine.team import Team
from abreast.errors import InputError
from abreast.events import Listener
from abreast.hardware.machine import Machine, this_machine
from abreast.models.facts import ModelFacts, ModelSpec
from abreast.outputs import Outputs
from abreast.plan import Pins
from abreast.planner.devices import render_gpus, usable_devices
from abreast.planner.draft import Draft
from abreast.planner.slicing import default_slice_size
from abreast.recipe import CODE_SETTINGS, SELECTION_SETTINGS, Choices, Recipe
from abreast.selection import Selection
from abreast.settings import flag
from abreast.tasks.defaults import target_weights, with_balance, with_defaults, with_model


def draft(
    team: Team,
    choices: Choices,
    pins: Pins,
    tell: Listener,
    *,
    strict: bool = True,
    outputs: Outputs | None = None,
) -> Draft:
    """The team imports torch while the data is being listed. `outputs` are those of a run that goes on."""
    drawing = render_gpus(pins, find_machine(team, pins, tell)) if pins.render_devices else ()
    selection = with_frames(select(choices), team.studio, choices.get("seed", 0), drawing, tell)
    if not selection.frames:
        _refuse_render_flags(pins)
    chooses = bool(choices.get("patience"))
    dataset = for_training(selection, choices.get("holdout"), tell, strict=strict, chooses=chooses)
    if outputs and outputs.names == dataset.outputs.names:  # the scale of its targets must stay as it was
        dataset = dataclasses.replace(dataset, outputs=dataclasses.replace(outputs, point=None))
    return draft_for(dataset, survey(dataset, selection.frames), team, choices | vars(selection), pins, tell)


def draft_for(
    dataset: Dataset, data: DataFacts, team: Team, choices: Choices, pins: Pins, tell: Listener
) -> Draft:
    choices = with_own_code(lasting(choices | {"task": dataset.index.task}), dataset, tell)
    choices = with_model(inherited(choices), data)
    machine, model = find_machine(team, pins, tell), describe(team, choices, dataset, tell)
    devices = usable_devices(pins, machine, model, tell)
    if dataset.index.task == "classify" and not data.opening:
        choices = with_balance(choices, dataset.outputs.classes, dataset.class_counts, tell)
    choices = with_defaults(choices | {"holdout": dataset.holdout}, data, model)
    if choices.get("freeze_norm"):
        model = dataclasses.replace(model, live_norm=False, needs_pairs=False)
    choices.setdefault("slice_size", default_slice_size(choices["batch_size"], model, devices))
    recipe = Recipe(**choices)
    target_weights(recipe.target_weights, dataset.outputs.names)
    return Draft(recipe, dataset, data, model, machine, devices)


def select(choices: Choices) -> Selection:
    return with_rows(Selection(**{name: choices[name] for name in SELECTION_SETTINGS if name in choices}))


def find_machine(team: Team, pins: Pins, tell: Listener) -> Machine:
    needs_gpus = pins.devices != "cpu" or pins.render_devices
    return dataclasses.replace(
        this_machine(), gpus=team.ask_leader(orders.FindGpus(), tell) if needs_gpus else ()
    )


def describe(team: Team, choices: Choices, dataset: Dataset, tell: Listener) -> ModelFacts:
    spec = ModelSpec.of(choices, dataset.outputs.width)
    # One answer would do, but this way all import the model's library at the same time.
    return team.ask_all(orders.Describe(spec), tell)[0]


def shared_cache(draft: Draft, pins: Pins, tell: Listener) -> CacheShare | None:
    return share_cache(
        len(draft.dataset.index), cache_demand(draft.recipe, draft.data), pins.cache_size, tell
    )


def _refuse_render_flags(pins: Pins) -> None:
    for name in ("renderers", "render_devices", "renderer_memory"):
        if getattr(pins, name):
            raise InputError(f"{flag(name)} is for a renderer, as in scene.py:render, and DATA is none.")


def lasting(choices: Choices) -> Choices:
    """A stored recipe must work from any folder, and must hold no password."""
    names = {key: lasting_name(choices[key]) for key in ("data", "val") if choices.get(key)}
    paths = (key for key in ("image_root", "label_map", "frames", "init") if choices.get(key))
    names |= {key: os.path.abspath(os.path.expanduser(choices[key])) for key in paths}
    code = (key for key in CODE_SETTINGS if key not in names and is_reference(choices.get(key, "")))
    names |= {key: absolute_reference(choices[key]) for key in code}
    return choices | names
