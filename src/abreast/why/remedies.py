"""The flags that would make a run's `compute` take less time, each with its predicted gain."""

import math
import statistics
from collections.abc import Iterator
from typing import cast

from abreast.config.errors import InputError
from abreast.config.overrides import overrides_of
from abreast.config.recipe import growing_sizes
from abreast.planner.compilation import LAYER_SECONDS, START_SECONDS
from abreast.planner.compute_profile import DTYPES
from abreast.planner.speed_options import (
    INT8_SET_UP_SECONDS,
    LIKELY_INT8_GAIN,
    flags_allow_int8,
    switch_named,
)
from abreast.tasks.table import make_recipe, task_spec
from abreast.why import savings
from abreast.why.finding import Finding, RemedySettings, flag_finding
from abreast.why.measurements import RunMeasurements
from abreast.why.savings import Saving

HEAD_STEP_SECONDS = 1e-3  # of a step on cached features
MIN_INT8_SHARE_OF_PEAK = 0.4  # a model that does less arithmetic than this, as a MobileNet, gains nothing


def compute_remedies(run: RunMeasurements) -> Iterator[Finding]:
    if not run.compute.profile:
        return
    if savings.waits_for_launches(run.compute):
        yield from _fewer_launches(run)
        return
    yield from _faster_plans(run)
    if not run.mean.features:
        yield from _smaller_images(run)
        yield from _frozen_backbone(run)
    if task_spec(run.recipe.task).splits_backbone and (
        cheaper := savings.cheaper_model(run.compute, run.recipe.model.name, on_cpu=not run.plan.on_gpus)
    ):
        name, saving = cheaper
        yield _finding(run, saving, {"model": name}, "a cheaper model of the same published accuracy")


def _finding(
    run: RunMeasurements,
    saving: Saving,
    settings: RemedySettings,
    effect: str,
    *,
    same_result: bool = False,
    loaded_share: float = 1.0,
) -> Finding:
    seconds, basis = saving
    # A GPU cannot get ahead of the cores that load its images.
    loading = loaded_share * run.mean.cpu / max(1, run.cores_per_replica - 1) if run.plan.on_gpus else 0.0
    if seconds > (most := max(0.0, run.seconds - loading)):
        seconds, basis = most, f"{basis} Loading the images would then be the limit."
    return flag_finding("compute", basis, settings, effect, run.gain(seconds), changes_recipe=not same_result)


def _is_untried(run: RunMeasurements, option: str) -> bool:
    """Whether a flag has kept the planner from considering a speed option. Its trial beats any estimate."""
    return not (run.plan.exact or any(decision.option == option for decision in run.plan.decisions))


def _fewer_launches(run: RunMeasurements) -> Iterator[Finding]:
    saving, plan = savings.no_launch_wait(run.compute), run.plan
    if run.recipe.has_images and not plan.graphs and _is_untried(run, switch_named("graphs").name):
        yield _finding(run, saving, {"graphs": True}, "launch a whole slice at once", same_result=True)
    else:
        remedy = "A larger --slice-size, with a larger --batch-size if need be, gives each kernel more work."
        yield Finding("compute", saving.basis, remedy, run.gain(saving.seconds), changes_recipe=True)


def _faster_plans(run: RunMeasurements) -> Iterator[Finding]:
    compute, plan = run.compute, run.plan
    assert compute.profile
    dtype = "" if plan.int8 else savings.faster_dtype(compute)  # --precision would turn int8 off
    for precision in (name for name in DTYPES if DTYPES[name] == dtype and _is_untried(run, name)):
        saving = savings.other_precision(compute, dtype)
        yield _finding(run, saving, {"precision": precision}, f"compute in {dtype}")
    # In float32, a GPU is no faster in channels-last.
    gains_from_layout = not plan.on_gpus or plan.precision in ("bf16", "fp16")
    if plan.overrides.layout == "contiguous" and gains_from_layout and not plan.exact:
        settings: RemedySettings = {"layout": "channels-last"}
        effect = "the memory format that the convolution kernels work in"
        yield _finding(run, savings.channels_last(compute), settings, effect, same_result=True)
    can_compile = plan.model.compiled_shapes and not (plan.checkpointed_blocks or plan.int8)
    if can_compile and not plan.compile and _is_untried(run, switch_named("compile").name):
        seconds, basis = savings.compilation(compute)
        cost = (START_SECONDS + LAYER_SECONDS * len(compute.profile.layers)) * plan.model.compiled_shapes
        if seconds * run.recipe.steps / run.reported.steps > cost:
            saving = Saving(seconds, f"{basis} Compiling may add {cost:,.0f} s to start-up.")
            yield _finding(run, saving, {"compile": True}, "use torch.compile", same_result=True)


def _smaller_images(run: RunMeasurements) -> Iterator[Finding]:
    image = run.recipe.image
    if min(image.size) < savings.MIN_SIDE or image.fit not in ("crop", "squash", "pad"):
        return
    if image.progressive or not savings.is_convolutional(run.compute):
        return
    sizes = growing_sizes(image.size)
    shares = [math.prod(size) / math.prod(image.size) for size in sizes]
    height, width = sizes[1]
    size = cast(RemedySettings, {"image_size": height if height == width else f"{height}x{width}"})
    saving = savings.fewer_pixels(run.compute, shares[1], run.fixed_share)
    yield _finding(run, saving, size, "train and predict on smaller images")
    try:
        make_recipe(overrides_of(run.recipe) | {"progressive": True})
    except InputError:
        return
    saving = savings.fewer_pixels(run.compute, statistics.fmean(shares), run.fixed_share)
    yield _finding(run, saving, {"progressive": True}, "begin with small images, and end at the full size")


def _frozen_backbone(run: RunMeasurements) -> Iterator[Finding]:
    recipe, model = run.recipe, run.recipe.model
    if model.freeze or model.trainable or not (model.pretrained or recipe.init.path):
        return
    if not task_spec(recipe.task).splits_backbone:  # such a model's head is a large part of it
        return
    saved, basis = savings.frozen_backbone(run.compute, folds_batch_norm=True)
    mean, settings = run.mean, RemedySettings(freeze="backbone")
    forward, passed_share, head_steps = run.compute.seconds - saved, 1.0, 0.0
    outside_compute = mean.exchange  # the head has few gradients
    if not (recipe.data.frames or recipe.augment.mixes or recipe.image.progressive):  # these need new images
        settings |= {"views": 2, "steps": recipe.steps}  # a frozen backbone would get more steps by default
        passed_share = min(1.0, 2 * run.train_images / (recipe.steps * recipe.batch_size))
        head_steps = HEAD_STEP_SECONDS * run.reported.steps
        # The validation images too pass through the backbone only once.
        outside_compute += mean.eval + (1 - passed_share) * (mean.input + mean.copy)
    if passed_share < 1:
        basis += (
            f" With cached features, only {passed_share:.0%} of the images are loaded and passed forward."
        )
    forward *= passed_share
    if _would_use_int8(run, forward):
        forward /= LIKELY_INT8_GAIN
        basis += f" As a rule of thumb, int8 makes the frozen layers {LIKELY_INT8_GAIN:g} times as fast."
    share_saved = 1 - (forward + head_steps) / run.compute.seconds
    seconds = share_saved * (run.compute.seconds + mean.peers) + outside_compute
    saving = Saving(seconds, f"{basis} It suits data that is like the pretraining's.")
    yield _finding(run, saving, settings, "train only the head", loaded_share=passed_share)


def _would_use_int8(run: RunMeasurements, forward_seconds: float) -> bool:
    """Whether the planner would try int8 on the frozen backbone, and is likely to find it faster."""
    plan = run.plan
    is_possible = not plan.on_gpus and plan.machine.avx2 and plan.machine.compiler and plan.machines == 1
    is_ruled_out = plan.exact or not flags_allow_int8(plan.overrides)
    if not is_possible or is_ruled_out or (plan.precision, plan.layout) != ("fp32", "channels-last"):
        return False
    saved = forward_seconds * (1 - 1 / LIKELY_INT8_GAIN) * run.recipe.steps / run.reported.steps
    share_of_peak = run.compute.direct_share_of_peak or run.compute.share_of_peak or 0
    return saved > 2 * INT8_SET_UP_SECONDS and share_of_peak >= MIN_INT8_SHARE_OF_PEAK
