"""The finest program that still does what a module does."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from abreast.placing.devices import Device
from abreast.placing.effects import with_effects_in_order
from abreast.placing.program import Program, UntraceableError, tensors_in
from abreast.placing.rehearsal import Conduct, rehearse
from abreast.placing.tracing import Inputs, trace


class Reader:
    def __init__(self, module: nn.Module, devices: Sequence[Device]) -> None:
        self._module, self.devices = module, devices
        self._whole: set[type] = set()
        self.opened: list[nn.Module] = []  # those whose own `forward` a trace has replaced

    def read(self, inputs: Inputs, *, timed: bool) -> tuple[Program, list[Conduct], Any]:
        """With its steps' conduct and its output. Only the module itself can prove untraceable."""
        while True:
            try:
                with torch.inference_mode(False), torch.enable_grad():
                    program = trace(self._module, inputs, self._whole)
                    tensors = [x.clone() if x.is_inference() else x for x in tensors_in(inputs)]
                    conducts, output = rehearse(program, tensors, self.devices, timed=timed)
                program = with_effects_in_order(program, conducts)
                steps = {
                    id(part)
                    for s in program.steps
                    if isinstance(s.call, nn.Module)
                    for part in s.call.modules()
                }
                self.opened += [
                    m for m in self._module.modules() if id(m) not in steps and m not in self.opened
                ]
                return program, conducts, output
            except UntraceableError as error:
                kind = type(self._module.get_submodule(error.module))
                if not error.module or kind in self._whole:
                    raise
                self._whole.add(kind)
