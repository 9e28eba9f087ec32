"""What a remedy would save of `compute`, and what that figure rests on. Runs and scripts share these."""

import dataclasses
import re
from collections.abc import Collection
from typing import NamedTuple

from abreast.runs import compute_profile as kinds
from abreast.runs.compute_profile import LayerTime
from abreast.why.breakdown import ComputeBreakdown
from abreast.why.finding import MIN_SHARE

MIN_PEAK_RATIO = 1.2  # by which a lower precision must be faster. Two short timings may differ by less
# Rules of thumb: the share of their time that some kinds of operation save.
CHANNELS_LAST_SAVING = 0.15
FUSION_SAVING = 0.5
# On a CPU: the share of the peak at which large convolutions and matmuls run, and what the transforms
# in our convolution kernels cost, as a share of the multiplications that they save.
MATRIX_EFFICIENCY = 0.85
TRANSFORM_OVERHEAD = 0.15
MIN_SIDE = 128  # of an image that is worth shrinking

_MATRIX_KINDS = (kinds.CONVOLUTION, kinds.MATMUL, kinds.ATTENTION)


class Saving(NamedTuple):
    seconds: float  # of one rank's, over the whole run
    basis: str  # a sentence or two that say how it was estimated


def waits_for_launches(compute: ComputeBreakdown) -> bool:
    """Whether the GPU is so often idle that faster or smaller kernels would only leave it idle for longer."""
    return (compute.launch_wait or 0) >= MIN_SHARE * compute.seconds


def no_launch_wait(compute: ComputeBreakdown) -> Saving:
    seconds = compute.launch_wait or 0
    return Saving(
        seconds,
        f"The GPU waits for kernel launches for {_share(compute, seconds)}: Python cannot queue such short "
        "kernels fast enough. The gain is that of no wait at all.",
    )


def faster_dtype(compute: ComputeBreakdown) -> str:
    """Returns the dtype in which the device was measured to be clearly faster, or "". fp16 comes last."""
    peaks, now = compute.profile.peaks if compute.profile else {}, compute.peak
    for dtype in ("bfloat16", "float16", "float32"):
        if now and peaks.get(dtype, 0) >= MIN_PEAK_RATIO * now:
            return dtype
    return ""


def other_precision(compute: ComputeBreakdown, dtype: str) -> Saving:
    assert compute.profile
    assert compute.peak
    ratio = compute.profile.peaks[dtype] / compute.peak
    seconds = compute.seconds_in(*_MATRIX_KINDS)
    return Saving(
        seconds * (1 - 1 / ratio),
        f"This device's peak was measured to be {ratio:.1f} times as high in {dtype} as in "
        f"{compute.profile.precision}. The gain assumes the same for convolutions, matmuls and attention, "
        f"which take {_share(compute, seconds)}.",
    )


def channels_last(compute: ComputeBreakdown) -> Saving:
    seconds = compute.seconds_in(kinds.CONVOLUTION, kinds.NORMALISATION, kinds.POOLING)
    return Saving(
        CHANNELS_LAST_SAVING * seconds,
        f"Convolutions, normalisation and pooling take {_share(compute, seconds)}. As a rule of thumb, "
        f"channels-last saves {CHANNELS_LAST_SAVING:.0%} of that.",
    )


def compilation(compute: ComputeBreakdown) -> Saving:
    seconds = compute.seconds_in(kinds.ELEMENTWISE, kinds.NORMALISATION, kinds.COPIES)
    return Saving(
        FUSION_SAVING * seconds,
        f"Elementwise operations, normalisation and copies take {_share(compute, seconds)}. As a rule of "
        f"thumb, the compiler saves {FUSION_SAVING:.0%} of that by fusing them.",
    )


def is_convolutional(compute: ComputeBreakdown) -> bool:
    """Whether the model is likely to take images of any size. A transformer or an MLP does not."""
    convolutions = compute.seconds_in(kinds.CONVOLUTION)
    return convolutions > 0.1 * compute.seconds and compute.seconds_in(kinds.ATTENTION) < 0.01 * convolutions


def fewer_pixels(compute: ComputeBreakdown, pixel_share: float, fixed_share: float = 0.0) -> Saving:
    """`fixed_share` is that of the passes' time which does not depend on how much work they do."""
    operators = compute.forward_seconds + compute.backward_seconds - compute.seconds_in(kinds.PYTHON)
    seconds = min(operators, (1 - fixed_share) * compute.times.slices)
    return Saving(
        seconds * (1 - pixel_share),
        f"The gain assumes that {_share(compute, seconds)} shrinks with the number of pixels, to "
        f"{pixel_share:.0%}. Accuracy usually falls with it.",
    )


def frozen_backbone(
    compute: ComputeBreakdown, *, head: Collection[LayerTime] = (), folds_batch_norm: bool = False
) -> Saving:
    """The `head` goes on being trained. It can be left out if it is as small as a classifier."""
    assert compute.profile
    frozen = [layer for layer in compute.profile.layers if layer not in head]
    backward = compute.scale * sum(map(_backward_seconds, frozen)) + compute.times.update
    basis = f"The backward pass and the update of all but the head take {_share(compute, backward)}."
    norms = compute.scale * sum(layer.forward for layer in frozen if "BatchNorm" in layer.module_class)
    if not (folds_batch_norm and norms):
        return Saving(backward, basis)
    return Saving(backward + norms, f"{basis} Folding batch norm saves {_share(compute, norms)}.")


def _backward_seconds(layer: LayerTime) -> float:
    """A layer with weights does two thirds of its arithmetic in the backward pass.

    That says more than its timing in a small slice, by which a ResNet's share may be from 55% to 80%.
    """
    if layer.backward and re.search(r"Conv\dd|Linear", layer.module_class):
        return (layer.forward + layer.backward) * 2 / 3
    return layer.backward


@dataclasses.dataclass(frozen=True)
class PublishedModel:
    """A model's figures at 224 pixels. The accuracy and the speed are those that timm has published."""

    architecture: str
    tag: str  # of the weights
    top1: float  # on ImageNet-1k
    gmacs: float
    activations: float  # the millions of values that its convolutions and linear layers output
    images_per_second: int  # in training on an RTX 3090, with AMP and channels-last
    remaining_share: float = 1.0  # of a cheap model's multiplications, those that remain with our kernels

    @property
    def name(self) -> str:
        return f"{self.architecture}.{self.tag}"


_CHEAP_MODELS = (
    PublishedModel("lcnet_100", "ra2_in1k", 72.1, 0.16, 2.5, 5355),
    PublishedModel("gernet_s", "idstcv_in1k", 76.9, 0.75, 2.7, 4165, remaining_share=0.92),
    PublishedModel("gernet_m", "idstcv_in1k", 80.7, 3.0, 5.2, 1822, remaining_share=0.64),
    PublishedModel("deit3_small_patch16_224", "fb_in22k_ft_in1k", 83.1, 4.6, 8.2, 987),
)
COMMON_MODELS = (  # each with its default weights
    PublishedModel("resnet18", "a1_in1k", 71.5, 1.8, 2.5, 3482),
    PublishedModel("resnet34", "a1_in1k", 76.4, 3.7, 3.7, 2037),
    PublishedModel("resnet50", "a1_in1k", 80.4, 4.1, 11.1, 1218),
    PublishedModel("resnet101", "a1h_in1k", 81.9, 7.8, 16.2, 748),
    PublishedModel("resnet152", "a1h_in1k", 82.8, 11.6, 22.6, 501),
    PublishedModel("wide_resnet50_2", "racm_in1k", 81.5, 11.4, 14.4, 669),
    PublishedModel("vgg16", "tv_in1k", 71.6, 15.5, 13.6, 546),
    PublishedModel("vgg19", "tv_in1k", 72.4, 19.6, 14.9, 457),
    PublishedModel("vit_tiny_patch16_224", "augreg_in21k_ft_in1k", 75.5, 1.3, 4.1, 2300),
    PublishedModel("deit_small_patch16_224", "fb_in1k", 79.8, 4.6, 8.2, 1051),
)


def cheaper_model(compute: ComputeBreakdown, name: str, *, on_cpu: bool) -> tuple[str, Saving] | None:
    """Returns the fastest model that is published as at least as accurate as the one of that name."""
    now = next((m for m in COMMON_MODELS if name in (m.architecture, m.name)), None)
    if not (now and compute.peak):
        return None
    price = _other_model_on_cpu if on_cpu else _other_model_on_gpu
    priced = ((model, price(compute, now, model)) for model in _CHEAP_MODELS if model.top1 >= now.top1)
    best, (seconds, basis) = max(priced, key=lambda pair: pair[1].seconds)
    accuracy = f"timm lists {best.name} at {best.top1}% on ImageNet, and {now.name} at {now.top1}%."
    return best.name, Saving(seconds, f"{accuracy} {basis}")


def _other_model_on_cpu(compute: ComputeBreakdown, now: PublishedModel, other: PublishedModel) -> Saving:
    """Arithmetic runs near the peak. The rest of the time goes into reading and writing activations."""
    assert compute.profile
    assert compute.peak
    flops, direct = compute.profile.flops, compute.profile.direct_flops

    def work(remaining_share: float) -> float:
        return remaining_share + TRANSFORM_OVERHEAD * (1 - remaining_share)

    work_now, other_work = (work(flops / direct), work(other.remaining_share)) if direct > flops else (1, 1)
    # The peak is that of a core that nothing else takes.
    running = max(
        0.05, 1 - compute.times.cpu_wait / (sum(compute.times.ledger.values()) - compute.times.startup)
    )
    arithmetic = compute.repeats * direct * work_now / (MATRIX_EFFICIENCY * compute.peak * running)
    arithmetic = min(arithmetic, compute.seconds_in(*_MATRIX_KINDS))
    rest = compute.forward_seconds + compute.backward_seconds - arithmetic
    return Saving(
        arithmetic * (1 - other.gmacs * other_work / (now.gmacs * work_now))
        + rest * (1 - other.activations / now.activations),
        f"At 224 pixels it does {other.gmacs:g} GMACs for {now.gmacs:g}, and has {other.activations:g} "
        f"million activations for {now.activations:g}. Arithmetic takes {_share(compute, arithmetic)} at "
        "this CPU's rate. The gain scales that by the GMACs, and the rest by the activations.",
    )


def _other_model_on_gpu(compute: ComputeBreakdown, now: PublishedModel, other: PublishedModel) -> Saving:
    ratio = other.images_per_second / now.images_per_second
    return Saving(
        (compute.forward_seconds + compute.backward_seconds) * (1 - 1 / ratio),
        f"The gain assumes that it trains {ratio:.1f} times as fast, as it does for timm on an RTX 3090.",
    )


def _share(compute: ComputeBreakdown, seconds: float) -> str:
    return f"{seconds / compute.seconds:.0%} of compute"
