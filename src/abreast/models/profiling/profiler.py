"""Records passes with torch's profiler, which watches the operators and changes none of them."""

import contextlib
import dataclasses
import os
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from ...hardware.peak import measure_peaks
from ...kernels import int8
from ...kernels.torch_internals import RecordFunction, stop_recording_operators
from ...runs.compute_profile import ComputeProfile
from .operators import flops_of, has_flops
from .trace import NO_LAYER, Layer, Mark, Operator, summarise

MAX_LAYERS = 2000  # modules that are called after so many others count towards their parent

_MARK = "abreast mark "
_LOG_LEVEL = "KINETO_LOG_LEVEL"
_DTYPES = {"c10::BFloat16": "bfloat16", "c10::Half": "float16", "double": "float64"}


class ComputeProfiler:
    """Profiles from `start` to `stop`, but counts only the time between `resume` and `pause`."""

    def __init__(self, device: torch.device, *, by_layer: bool, model: nn.Module | None = None) -> None:
        """`by_layer` needs hooks on all modules, for which a compiled model would be compiled again.

        Layers are named by their path in `model`, or else in the outermost module that is called.
        """
        self._device = device
        self._by_layer = by_layer
        self._thread = threading.get_ident()
        self._hooks = contextlib.ExitStack()
        self._paths = {id(module): path for path, module in model.named_modules()} if model else {}
        self._architecture = ""
        self._image_side = 0
        self._stack = [NO_LAYER]
        self._is_counting = False
        self._numbers: dict[Layer | None, int] = {None: 0, NO_LAYER: 1}  # by which a mark names its layer
        self._trace = torch.autograd.profiler.profile(
            use_kineto=True, record_shapes=True, use_device="cuda" if device.type == "cuda" else None
        )

    def start(self) -> None:
        with _quiet_kineto():
            self._trace.__enter__()
        if self._by_layer:
            self._hooks.enter_context(register_module_forward_pre_hook(self._enter_layer))
            self._hooks.enter_context(register_module_forward_hook(self._leave_layer, always_call=True))

    def resume(self) -> None:
        self._is_counting = True
        self._mark(self._stack[-1])

    def pause(self) -> None:
        self._is_counting = False
        self._mark(None)

    def stop(self) -> None:
        self.pause()
        self._hooks.close()
        self._trace.__exit__(None, None, None)

    def stop_in_child(self) -> None:
        """A forked process inherits the profiler, which would record for as long as the process lives."""
        self._hooks.close()
        stop_recording_operators()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        self.start()
        try:
            self.resume()
            yield
        finally:
            self.stop()

    def result(self, other_dtypes: Iterable[str] = ()) -> ComputeProfile | None:
        """Adds the trace up, and measures the peak in the model's dtype and in `other_dtypes`.

        Returns None if nothing was recorded, as on a GPU that another profiler is attached to.
        """
        profile = summarise(self._events(), on_gpu=self._device.type == "cuda")
        if not profile.seconds:
            return None
        if profile.precision == "int8":
            peaks = {"int8": int8.measure_peak()}
        else:
            peaks = measure_peaks(self._device, [profile.precision, *other_dtypes])
        return dataclasses.replace(
            profile, peaks=peaks, architecture=self._architecture, image_side=self._image_side
        )

    def _enter_layer(self, module: nn.Module, _: object) -> None:
        if not self._is_own_call():
            return
        if id(module) not in self._paths and len(self._stack) == 1:
            for path, child in module.named_modules():
                self._paths.setdefault(id(child), path)
        if isinstance(config := vars(module).get("pretrained_cfg"), dict):
            self._architecture = str(config.get("architecture", ""))
        layer = self._paths.get(id(module), ""), type(module).__name__
        has_room = layer in self._numbers or len(self._numbers) < MAX_LAYERS
        self._stack.append(layer if has_room else self._stack[-1])
        if self._is_counting:
            self.resume()

    def _leave_layer(self, *_: object) -> None:
        if self._is_own_call() and len(self._stack) > 1:
            self._stack.pop()
            if self._is_counting:
                self.resume()

    def _is_own_call(self) -> bool:
        return not torch.compiler.is_compiling() and threading.get_ident() == self._thread

    def _mark(self, layer: Layer | None) -> None:
        with RecordFunction(f"{_MARK}{self._numbers.setdefault(layer, len(self._numbers))}"):
            pass

    def _events(self) -> Iterator[Mark | Operator]:
        """Reads the raw events, since torch's own post-processing takes about ten times as long."""
        results: Any = self._trace.kineto_results
        origin, layers, events = results.trace_start_ns(), list(self._numbers), results.events()
        on_host = [event for event in events if event.device_type().name == "CPU"]
        host_names = {event.name() for event in on_host}
        kernel_seconds: defaultdict[int, float] = defaultdict(float)
        for event in events:
            # A GPU's timeline also repeats the host's named ranges. NCCL's kernels overlap with the others.
            if event.name() not in host_names and not event.name().startswith("nccl"):
                kernel_seconds[event.linked_correlation_id()] += event.duration_ns() / 1e9
        for event in on_host:
            name, start, thread = event.name(), (event.start_ns() - origin) / 1e9, event.start_thread_id()
            if name.startswith(_MARK):
                yield Mark(start, thread, layers[int(name.removeprefix(_MARK))])
            elif not (event.is_async() or event.linked_correlation_id()):  # the latter are calls into CUDA
                end, seconds = start + event.duration_ns() / 1e9, kernel_seconds[event.correlation_id()]
                operator = Operator(start, end, thread, name, event.sequence_nr(), seconds)
                if has_flops(name):
                    flops = flops_of(name, event.shapes(), event.concrete_inputs())
                    dtype = "int8" if "::int8_" in name else _DTYPES.get(event.dtypes()[0], "float32")
                    operator = operator._replace(flops=flops, dtype=dtype)
                if name == "aten::convolution" and not self._image_side:
                    self._image_side = min(event.shapes()[0][2:], default=0)
                yield operator


@contextlib.contextmanager
def _quiet_kineto() -> Iterator[None]:
    """torch's profiler logs to stderr, at a level that it reads from the environment when it first starts."""
    own = os.environ.get(_LOG_LEVEL)  # even at 5, which Ultralytics sets, it logs each start and stop
    os.environ[_LOG_LEVEL] = "6"
    try:
        yield
    finally:
        if own is None:
            del os.environ[_LOG_LEVEL]
        else:
            os.environ[_LOG_LEVEL] = own
