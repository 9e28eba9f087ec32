"""One replica, ready to work: its device, its peers, its way to the data and its copy of the model."""

import dataclasses
import itertools

import torch
from torch import nn

from abreast.data.loader import Loader
from abreast.engine.backend import Backend
from abreast.engine.cuda import CudaBackend
from abreast.engine.group import Group
from abreast.engine.orders import Work
from abreast.engine.randomness import seed_everything
from abreast.events import Listener
from abreast.hardware.process import keep_freed_memory, pin_to
from abreast.models.backbone import split_off_backbone
from abreast.models.catalogue import build
from abreast.models.describe import example_images
from abreast.models.facts import ModelSpec
from abreast.models.freeze import freeze
from abreast.models.weights import load_weights
from abreast.plan import Plan
from abreast.recipe import Recipe
from abreast.tasks.table import TASKS


def take_seat(plan: Plan, rank: int, recipe: Recipe) -> Backend:
    seat = plan.seats[rank]
    pin_to(seat.cpus)
    keep_freed_memory(plan.spare_bytes)
    torch.set_num_threads(plan.threads)
    if plan.exact:
        torch.use_deterministic_algorithms(True)
    device = torch.device(seat.device)
    return (CudaBackend if device.type == "cuda" else Backend)(device, plan, recipe)


class Worker:
    """Images pass through `backbone`, if part of the model is frozen and can run apart, and then `head`."""

    def __init__(self, work: Work, backend: Backend, group: Group, tell: Listener) -> None:
        self.plan, self.recipe, self.dataset = work.plan, work.recipe, work.dataset
        self.backend, self.group, self.tell = backend, group, tell
        self.task = TASKS[self.recipe.task](self.recipe, self.dataset.classes)
        self.loader = Loader(self.dataset, self.recipe, work.cache, tell, group.pulse.beat)
        self.model = self._build(work)
        example = example_images(self.recipe.image_size).to(backend.device, backend.dtype)
        freeze(self.model, self.recipe.freeze, example)
        parts = split_off_backbone(self.model, example) if self.recipe.freeze == "backbone" else None
        self.backbone = parts[0] if parts else None
        self.head = parts[1] if parts else self.model
        if self.backbone:
            backend.place(self.backbone)

    def _build(self, work: Work) -> nn.Module:
        """The leader alone reads weights, and the others take its model whatever they drew themselves."""
        recipe = self.recipe
        spec = ModelSpec(recipe.model, len(self.dataset.classes), recipe.image_size)
        if self.group.leads and not work.weights:
            spec = dataclasses.replace(spec, pretrained=recipe.pretrained)
        seed_everything(self.backend, recipe.seed)
        model = build(spec).module
        self.backend.place(model)
        if self.group.leads and work.weights:
            load_weights(model, work.weights)
        self.group.broadcast(itertools.chain(model.parameters(), model.buffers()))
        return model
