"""Divides `compute` by pass, kind of operation and layer, and compares it with the device's peak.

The ledger says how long the passes took, and the profile only how that time divides. So neither the
profiler's overhead nor a busy moment on the machine changes the totals.
"""

import dataclasses
from collections.abc import Iterable

from abreast.runs.compute_profile import ComputeProfile, LayerTime
from abreast.runs.ledger import PhaseTimes

# Parts of `compute` that belong to no layer and to no kind of operation.
UPDATE = "update"
LAUNCH_WAIT = "waiting for kernel launches"
CACHED_STEPS = "steps on cached features"

NEAR_PEAK = 0.7  # every model also normalises and activates, so few get much further


@dataclasses.dataclass(frozen=True)
class Part:
    """A share of a phase's time. The field names are the keys that `--json` prints."""

    name: str
    share: float


@dataclasses.dataclass(frozen=True)
class ComputeBreakdown:
    """All seconds and FLOPs are one rank's, over the whole run."""

    times: PhaseTimes
    profile: ComputeProfile | None = None
    repeats: float = 0.0  # how many times the run did the work that was profiled
    # The profile has the times of the very GPU kernels that the run launched, and not of uncompiled ones.
    has_kernel_times: bool = False

    @property
    def seconds(self) -> float:
        return max(1e-9, self.times.ledger["compute"])

    @property
    def launch_wait(self) -> float | None:
        """The seconds of the forward and backward pass in which the GPU had no kernel to run."""
        if not (self.profile and self.has_kernel_times):
            return None
        return max(0.0, self._model_seconds - self.repeats * self.profile.seconds)

    @property
    def scale(self) -> float:
        """The run's seconds for each second of the profile."""
        if not self.profile:
            return 0.0
        return (self._model_seconds - (self.launch_wait or 0)) / self.profile.seconds

    def seconds_in(self, *kinds: str) -> float:
        """Returns the run's time in these kinds of operation."""
        operations = self.profile.operations if self.profile else {}
        return self.scale * sum(operations.get(kind, 0.0) for kind in kinds)

    @property
    def backward_seconds(self) -> float:
        return self.scale * sum(layer.backward for layer in self._layers)

    @property
    def forward_seconds(self) -> float:
        return self.scale * sum(layer.forward for layer in self._layers)

    @property
    def peak(self) -> float | None:
        """The device's measured FLOP/s, in the dtype that the model computes in."""
        return self.profile.peaks.get(self.profile.precision) if self.profile else None

    @property
    def flops_per_second(self) -> float | None:
        return self.repeats * self.profile.flops / self.seconds if self.profile else None

    @property
    def share_of_peak(self) -> float | None:
        """The peak is measured in a moment, in which the machine may have been slower. So this is capped."""
        if self.flops_per_second is None or not self.peak:
            return None
        return min(1.0, self.flops_per_second / self.peak)

    @property
    def direct_share_of_peak(self) -> float | None:
        """If our kernels saved multiplications, the share that direct convolutions would need instead."""
        if not (self.profile and self.peak and self.profile.direct_flops > self.profile.flops):
            return None
        return self.repeats * self.profile.direct_flops / self.seconds / self.peak

    @property
    def is_near_peak(self) -> bool:
        return (self.share_of_peak or 0) >= NEAR_PEAK or (self.direct_share_of_peak or 0) >= 1

    # Each of the next three adds up to 1, and has the largest part first.

    @property
    def passes(self) -> list[Part]:
        if not self.profile:
            return self._parts([("forward and backward", self._model_seconds)])
        return self._parts([("forward", self.forward_seconds), ("backward", self.backward_seconds)])

    @property
    def operations(self) -> list[Part]:
        if not self.profile:
            return []
        return self._parts((kind, self.seconds_in(kind)) for kind in self.profile.operations)

    @property
    def layers(self) -> list[Part]:
        """Empty for a compiled script, whose layers cannot be told apart."""
        if not any(layer.module_class for layer in self._layers):
            return []
        return self._parts(
            (_layer_name(layer), self.scale * (layer.forward + layer.backward)) for layer in self._layers
        )

    @property
    def _layers(self) -> tuple[LayerTime, ...]:
        return self.profile.layers if self.profile else ()

    @property
    def _model_seconds(self) -> float:
        """The time of the passes that the profile stands for."""
        return self.times.features or self.times.slices

    def _parts(self, of_model: Iterable[tuple[str, float]]) -> list[Part]:
        others = {
            UPDATE: self.times.update,
            LAUNCH_WAIT: self.launch_wait or 0,
            CACHED_STEPS: self.times.slices - self._model_seconds,
        }
        return shares_of([*of_model, *others.items()], self.seconds)


def shares_of(seconds: Iterable[tuple[str, float]], total: float) -> list[Part]:
    """Returns the parts that took any time, the largest first."""
    return sorted((Part(name, each / total) for name, each in seconds if each > 0), key=lambda p: -p.share)


def _layer_name(layer: LayerTime) -> str:
    if not layer.module_class:
        return "the loss and other code outside the layers"
    return f"{layer.name} ({layer.module_class})" if layer.name else layer.module_class
