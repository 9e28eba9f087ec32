"""Installs the hooks in a script's process, and switches its options between one step and the next."""

import hashlib
import json
import os
from typing import Any

import torch
from torch.utils import data

from ..why.profiler.probe.edit_points import find_edit_points
from ..why.profiler.probe.patches import Patcher, PostHook
from ..why.profiler.probe.sites import SiteFinder
from ..why.profiler.probe.steps import StepCounter
from .host import Allocator, CudnnSearch, Pinning, Threads
from .loaders import Loaders
from .messages import SETTINGS_FILE, Choice, Settings, Verdict
from .models import ModelCalls
from .optimizers import FusedOptimizer
from .option import Option, StepTimes
from .ranks import Ranks
from .script import Script
from .search import Search


def install(folder: str) -> None:
    """Starts to tune this process, with the settings that the launcher has left in `folder`."""
    with open(os.path.join(folder, SETTINGS_FILE), encoding="utf-8") as file:
        Tuner(folder, Settings(**json.load(file))).install()


class Tuner:
    def __init__(self, folder: str, settings: Settings) -> None:
        self._folder = folder
        self._script = script = Script(settings)
        self._patcher = Patcher(on_error=self._give_up)
        self._sites = SiteFinder(settings.cwd)
        self._clock = script.clock
        self._models = models = ModelCalls(script, self._patcher, self._sites)
        self._loaders = Loaders(script, self._patcher, self._sites)
        self._fused = FusedOptimizer(script)
        self._cudnn = CudnnSearch(script)
        options = [
            models.kernels,
            models.layout,
            self._fused,
            Allocator(script),
            self._cudnn,
            Threads(script),
            Pinning(script),
            models.precision,
            models.compile,
            self._loaders.workers,
            self._loaders.pinned_memory,
        ]
        self._options = [option for option in options if option.name not in settings.without]
        self._steps = 0
        self._stepping: torch.optim.Optimizer | None = None  # the outermost optimizer that is in its step
        self._step_counter = StepCounter()
        self._signature = ""
        self._reported: object = None

    def install(self) -> None:
        patcher = self._patcher
        self._models.install()
        self._models.on_training_call = self._on_training_call
        self._loaders.install()
        self._fused.install(patcher)
        patcher.wrap(torch.autograd, "backward", self._on_backward)
        patcher.wrap(torch.autograd, "_engine_run_backward", self._on_gradients)  # also for `autograd.grad`
        patcher.wrap(torch.cuda.CUDAGraph, "capture_begin", self._on_capture)
        patcher.wrap(torch.optim.Optimizer, "__init__", self._on_optimizer_init)
        patcher.wrap_optimizer_steps(self._before_optimizer_step, self._after_optimizer_step)
        os.register_at_fork(after_in_child=self._after_fork)

    def _on_training_call(self) -> None:
        self._loaders.on_training_call()
        if not self._steps and self._cudnn in self._options:
            self._cudnn.start_early()

    def _on_backward(self, *_: Any, **__: Any) -> PostHook:
        return lambda _: self._clock.end_backward()

    def _on_gradients(self, *args: Any, **_: Any) -> None:
        self._script.creates_graph |= any(args[3:4])  # the position of `create_graph`
        if self._steps:
            self._ranks.begin_backward(self._steps + 1)

    def _on_capture(self, *_: Any, **__: Any) -> None:
        """The clock and the checks wait for the GPU, which would invalidate the capture."""
        raise RuntimeError("the script captures a CUDA graph")

    def _on_optimizer_init(self, *_: Any, **__: Any) -> None:
        if not self._steps:
            self._script.optimizer_site = self._sites.current()

    def _after_fork(self) -> None:
        """A child forked after the first step is a worker, and is ignored. An earlier one may be a rank."""
        if self._steps:
            self._patcher.is_disabled = True

    def _before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if data.get_worker_info():  # a dataset that runs an optimizer is not training the model
            self._patcher.is_disabled = True
        self._stepping = self._stepping or optimizer

    def _after_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer is not self._stepping:
            return
        self._stepping = None
        if not self._step_counter.counts(optimizer):
            return
        self._steps += 1
        self._models.end_step()
        times = self._clock.end_step()
        if self._steps == 1:
            self._start(optimizer)
        self._choose(times if self._steps > 1 else None)

    def _start(self, optimizer: torch.optim.Optimizer) -> None:
        script = self._script
        weights = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        devices = (weight.device for weight in weights if weight.device.type != "cpu")
        script.device = self._clock.device = next(devices, torch.device("cpu"))
        self._options = [option for option in self._options if option.applies()]
        self._ranks = Ranks()
        self._edit_points = find_edit_points(self._sites)
        facts = (
            torch.__version__,
            torch.cuda.get_device_name(script.device) if script.device.type == "cuda" else script.device.type,
            self._ranks.world_size,
            torch.get_num_threads(),
            type(optimizer).__name__,
            [(weight.shape, weight.dtype) for weight in weights],
            script.input_shapes,
            script.uses_autocast,
            sorted(script.settings.allow),
            script.loader is not None and script.loader.num_workers,
            [option.name for option in self._options],
        )
        self._signature = hashlib.sha256(repr(facts).encode()).hexdigest()[:24]
        self._remembered = script.settings.remembered.get(self._signature, {})
        self._search = Search(self._options, self._remembered)
        self._decisions = self._search.steps()

    def _choose(self, times: StepTimes | None) -> None:
        """Sets the options of the next step."""
        ranks = self._ranks
        for option in self._options:
            if option.is_on:
                option.after_step()
        names = frozenset(option.name for option in self._options if option.is_on)
        if ranks.exchanges_after(self._steps):
            ranks.share_failures(self._options)
            if ranks.rank:
                names = ranks.follow(self._steps)
            else:
                names = self._decisions.send(times)
                ranks.announce(self._steps, names, self._search.is_settled)
                self._clock.is_timing = not self._search.is_settled
        for option in self._options:
            if (is_on := option.name in names and not option.failure) != option.is_on:
                option.switch(is_on)
        if not ranks.rank:
            self._report()

    def _report(self) -> None:
        search, script = self._search, self._script
        failures = [option.failure for option in self._options]
        state = search.is_settled, search.chosen, len(search.gains), failures, script.needs_reshape
        if state != self._reported:
            self._reported = state
            choice = Choice(
                self._signature,
                tuple(filter(None, map(self._verdict, self._options))),
                search.gains,
                search.total_gain,
                self._edit_points,
                on_gpu=script.device.type == "cuda",
                needs_reshape=script.needs_reshape,
                is_settled=search.is_settled,
            )
            self._write(choice)

    def _verdict(self, option: Option) -> Verdict | None:
        """Returns None for an option that has had no trial, and of which there is nothing to say."""
        is_used, gain = option.name in self._search.chosen, self._search.gains.get(option.name)
        if not (is_used or option.failure or option.is_offered or option.name in self._search.measured):
            return None
        if not is_used and any(other.name == option.needs and other.failure for other in self._options):
            return Verdict(option.name, False, reason=f"{option.needs} is needed")
        return Verdict(
            option.name,
            is_used,
            gain=None if option.failure else gain,
            reason=option.failure or option.unmeasured,
            count=option.count,
            site=option.site(),
            is_offered=option.is_offered,
            is_remembered=option.name in self._remembered,
        )

    def _give_up(self, error: Exception) -> None:
        """A hook has failed, so the script goes on as if it had been started plainly."""
        for option in self._options:
            if option.is_on:
                option.switch(False)
        self._write(Choice(self._signature, error=repr(error)))

    def _write(self, choice: Choice) -> None:
        path = os.path.join(self._folder, str(os.getpid()))
        with open(f"{path}.partial", "w", encoding="utf-8") as file:
            file.write(json.dumps(choice, default=vars))
        os.replace(f"{path}.partial", f"{path}.json")
