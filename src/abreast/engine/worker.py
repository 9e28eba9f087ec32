"""One replica, ready to work: its device, its peers, its way to the data and its copy of the model."""

import dataclasses
import itertools
from pathlib import Path

import torch
from torch import nn

from abreast.data.live.loader import LiveLoader
from abreast.data.live.supply import Supply
from abreast.data.loader import Loader
from abreast.engine.backend import Backend
from abreast.engine.cuda import CudaBackend
from abreast.engine.group import Group
from abreast.engine.orders import Work
from abreast.engine.randomness import seed_everything
from abreast.events import Listener
from abreast.hardware.process import keep_freed_memory, pin_to
from abreast.models.backbone import Backbone, split_off_backbone
from abreast.models.catalogue import build
from abreast.models.describe import example_images
from abreast.models.facts import ModelSpec
from abreast.models.freeze import freeze
from abreast.models.start import AVERAGE, check_state, load_start
from abreast.models.weights import load_weights
from abreast.optim.optimizers import OPTIMIZERS
from abreast.plan import Plan
from abreast.tasks.table import TASKS
from abreast.tasks.task import Forward


def take_seat(plan: Plan, rank: int) -> torch.device:
    seat = plan.seats[rank]
    pin_to(seat.cpus)
    keep_freed_memory(plan.spare_bytes)
    torch.set_num_threads(plan.threads)
    if plan.exact:
        torch.set_deterministic_debug_mode(
            "error"
        )  # use_deterministic_algorithms, less importing the compiler
    if plan.on_gpus:
        torch.cuda.set_device(seat.device)
    return torch.device(seat.device)


class Worker:
    """Images pass through `backbone`, if part of the model is frozen and can run apart, and then `head`."""

    def __init__(self, work: Work, group: Group, tell: Listener, backbone: Backbone | None = None) -> None:
        """A `backbone` that trials have used saves splitting it off again. Nothing in it ever changes."""
        self.recipe, self.dataset, self.tell = work.recipe, work.dataset, tell
        self.weights, self.source = work.weights, work.source
        self._sit(work.plan, group)
        self.task = TASKS[self.recipe.task](self.recipe, self.dataset)
        self._loading = self.dataset, self.recipe, work.cache, tell, lambda: self.group.pulse.beat()
        self.loader = Loader(*self._loading)
        spec = ModelSpec.of(vars(self.recipe), self.dataset.outputs.width)
        self.model = self._build(work, spec)
        example = example_images(self.recipe.image_size).to(self.backend.device, self.backend.dtype)
        freeze(self.model, spec, example)
        if self.recipe.init_step and self.group.leads and not (work.weights or work.source):
            slots = OPTIMIZERS[self.recipe.optimizer].slots + (AVERAGE,) * bool(self.recipe.ema)
            check_state(self.model, Path(self.recipe.init), slots)
        if self.recipe.freeze == "backbone" and self.recipe.task != "detect":
            backbone = backbone or split_off_backbone(self.model, example)
        self.backbone = backbone
        self.head = backbone.head_of(self.model) if backbone else self.model
        if backbone:
            self.backend.place(backbone)

    def follow(self, plan: Plan, group: Group) -> None:
        """Another plan for the same device, in a trial."""
        self._sit(plan, group)
        for module in filter(None, (self.model, self.backbone)):
            self.backend.place(module)

    def take_frames(self, supply: Supply) -> None:
        """Until now the renderer's first frames have stood in for the rest."""
        self.loader = LiveLoader(*self._loading, supply, self.group.place)

    def heavy_part(self) -> Forward:
        """The backbone, or else the whole model, as the plan has it run in training."""
        module, low = self.backbone or self.model, self.backend.low_dtype
        if self.backbone and low:
            module = self.backbone.lowered(low)
        if not self.plan.compile:
            return module
        # Left alone, the compiler would draw other random numbers than the plain model.
        return torch.compile(module, dynamic=False, options={"fallback_random": True})

    def forward(self) -> Forward:
        heavy = self.heavy_part()
        return (lambda images: self.head(heavy(images))) if self.backbone else heavy

    def _sit(self, plan: Plan, group: Group) -> None:
        self.plan, self.group = plan, group
        self.backend = (CudaBackend if plan.on_gpus else Backend)(
            take_seat(plan, group.rank), plan, self.recipe
        )

    def _build(self, work: Work, spec: ModelSpec) -> nn.Module:
        """The leader alone reads weights, and the others take its model whatever they drew themselves."""
        recipe, starts = self.recipe, self.group.leads and not (work.weights or work.source)
        seed_everything(self.backend, recipe.seed)
        model = build(dataclasses.replace(spec, pretrained=recipe.pretrained and starts)).module
        self.backend.place(model)
        if starts and recipe.init:
            load_start(model, recipe, self.tell)
        if work.weights and self.group.rank == work.source:
            load_weights(model, work.weights)
        self.group.broadcast(itertools.chain(model.parameters(), model.buffers()), work.source)
        return model
