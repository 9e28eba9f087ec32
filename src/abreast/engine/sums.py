"""What a step adds up over its slices: gradients, changes to running statistics, and the loss.

All of it lies in one flat tensor, so that one exchange between the replicas covers it.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

_ALIGNMENT = 16  # elements; vectorised kernels round differently from an unaligned start


class Sums:
    def __init__(self, model: nn.Module, allocate: Callable[[int], Tensor]) -> None:
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._floats, self._counters = _running_buffers(model)
        self._floats_before = [tensor.clone() for tensor in _now(self._floats)]
        self._counters_before = [tensor.clone() for tensor in _now(self._counters)]

        # Last layer first, which is the order in which the backward pass finishes them.
        shaped_like: list[Tensor] = [*reversed(self.parameters), *self._floats_before]
        edges = [0]
        for tensor in shaped_like:
            edges.append(edges[-1] + -(-tensor.numel() // _ALIGNMENT) * _ALIGNMENT)
        self.flat = allocate(edges[-1] + 1)
        views = [
            self.flat[start:].as_strided(tensor.shape, torch.empty_like(tensor, device="meta").stride())
            for start, tensor in zip(edges, shaped_like, strict=False)
        ]
        count = len(self.parameters)
        self.gradient_ends = dict(zip(reversed(self.parameters), edges[1:], strict=False))
        for parameter, view in zip(reversed(self.parameters), views, strict=False):
            parameter.grad = view
        self.gradients = self.flat[: edges[count]]
        self._changes = views[count:]
        self.loss = self.flat[-1]

    def trained_tensors(self) -> list[Tensor]:
        return [*self.parameters, *_now(self._floats)]

    @torch.no_grad()
    def begin_step(self) -> None:
        self.flat.zero_()
        _copy(self._floats_before, _now(self._floats))
        _copy(self._counters_before, _now(self._counters))

    @torch.no_grad()
    def begin_slice(self) -> None:
        """Every slice counts from the same start, so a counter ends the step one further on."""
        _copy(_now(self._counters), self._counters_before)

    @torch.no_grad()
    def end_slice(self, loss: Tensor, weight: float) -> None:
        """Books how the slice moved the running statistics, and moves them back."""
        self.loss.add_(loss, alpha=weight)
        if floats := _now(self._floats):
            torch._foreach_add_(self._changes, torch._foreach_sub(floats, self._floats_before), alpha=weight)
            _copy(floats, self._floats_before)

    @torch.no_grad()
    def end_step(self) -> None:
        if floats := _now(self._floats):
            torch._foreach_add_(floats, self._changes)


# A buffer is found through its module each time, because a model may replace it rather than change it.
_Place = tuple[nn.Module, str]


def _running_buffers(model: nn.Module) -> tuple[list[_Place], list[_Place]]:
    """The saved buffers of layers that are not frozen: numbers that are averaged, and counters."""
    floats: list[_Place] = []
    counters: list[_Place] = []
    saved = model.state_dict().keys()
    for path, buffer in model.named_buffers():
        owner, _, name = path.rpartition(".")
        module = model.get_submodule(owner)
        # A buffer that holds infinities is a fixed mask, and its change would be no number.
        if module.training and path in saved and buffer.isfinite().all():
            (floats if buffer.is_floating_point() else counters).append((module, name))
    return floats, counters


def _now(places: list[_Place]) -> list[Tensor]:
    return [getattr(module, name) for module, name in places]


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)
