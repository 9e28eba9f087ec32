"""From what a user has asked for to a whole recipe, by looking at the data, the model and the machine."""

import dataclasses
import os

from abreast.data.dataset import Dataset, for_training
from abreast.data.sources.catalogue import lasting_name
from abreast.data.sources.sql import with_rows
from abreast.data.survey import survey
from abreast.data.user_code import absolute_reference, is_reference
from abreast.engine import orders
from abreast.engine.team import Team
from abreast.events import Listener
from abreast.hardware.machine import Machine, this_machine
from abreast.models.facts import ModelFacts, ModelSpec
from abreast.plan import Pins
from abreast.planner.devices import select_devices, without_full_gpus
from abreast.planner.draft import Draft
from abreast.planner.slicing import default_slice_size
from abreast.recipe import SELECTION_SETTINGS, Choices, Recipe, Selection
from abreast.tasks.defaults import with_defaults, with_model


def draft(team: Team, choices: Choices, pins: Pins, tell: Listener, *, strict: bool = True) -> Draft:
    """The team imports torch while the data is being listed."""
    selection = select(choices)
    dataset = for_training(selection, choices.get("holdout"), tell, strict=strict)
    data = survey(dataset)
    choices = with_model(lasting(choices | dataclasses.asdict(selection)), data)
    machine, model = look(team, pins, choices, dataset, tell)
    devices = without_full_gpus(select_devices(pins.devices, machine), ":" in pins.devices, model, tell)
    choices = with_defaults(choices | {"holdout": dataset.holdout}, data, model)
    choices.setdefault("slice_size", default_slice_size(choices["batch_size"], model, devices))
    return Draft(Recipe(**choices), dataset, data, model, machine, devices)


def select(choices: Choices) -> Selection:
    return with_rows(Selection(**{name: choices[name] for name in SELECTION_SETTINGS if name in choices}))


def look(
    team: Team, pins: Pins, choices: Choices, dataset: Dataset, tell: Listener
) -> tuple[Machine, ModelFacts]:
    gpus = () if pins.devices == "cpu" else team.ask_leader(orders.FindGpus(), tell)
    machine = dataclasses.replace(this_machine(), gpus=gpus)
    spec = ModelSpec(
        choices["model"], len(dataset.classes), choices.get("image_size"), freeze=choices.get("freeze", "")
    )
    # One answer would do, but this way all import the model's library at the same time.
    return machine, team.ask_all(orders.Describe(spec), tell)[0]


def lasting(choices: Choices) -> Choices:
    """A stored recipe must work from any folder, and must hold no password."""
    names = {key: lasting_name(choices[key]) for key in ("data", "val") if choices.get(key)}
    if choices.get("image_root"):
        names["image_root"] = os.path.abspath(os.path.expanduser(choices["image_root"]))
    if is_reference(choices.get("model", "")):
        names["model"] = absolute_reference(choices["model"])
    return choices | names
