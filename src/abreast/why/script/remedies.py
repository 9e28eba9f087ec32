"""The edits that would make a script's `compute` take less time, each with its predicted gain."""

from collections.abc import Iterator, Sequence

from abreast.runs.compute_profile import COMPILED, LayerTime
from abreast.why import savings
from abreast.why.finding import Finding
from abreast.why.savings import Saving
from abreast.why.script.edits import Change
from abreast.why.script.measurements import ScriptMeasurements

SMALLER_SIDE = 0.75
SIDE_MULTIPLE = 32  # the stride of most backbones
MIN_BACKBONE_LAYERS = 40  # a smaller model is unlikely to be pretrained


def compute_remedies(script: ScriptMeasurements) -> Iterator[Finding]:
    """Leaves a wrong precision or memory format to `script.compute`, which reports those as findings."""
    compute, model = script.compute, script.model
    if not ((profile := compute.profile) and model):
        return

    def finding(saving: Saving, change: Change, value: object = True, more: str = "") -> Finding:
        edit = script.editor.edit({change: value}, model.site)
        return Finding(
            "compute",
            saving.basis,
            f"{edit.text} {more}".rstrip(),
            script.gain(saving.seconds),
            changes_recipe=change not in ("compile", "cuda_graphs"),
            site=edit.site,
        )

    if savings.waits_for_launches(compute):
        yield finding(savings.no_launch_wait(compute), "cuda_graphs", more="A larger batch helps too.")
        return
    if script.on_cpu and savings.faster_dtype(compute) == "bfloat16" and script.editor.can_make("bf16"):
        yield finding(savings.other_precision(compute, "bfloat16"), "bf16")
    if compute.layers and not compute.seconds_in(COMPILED):
        more = "It pays only in a run of many minutes. `abreast run` tries it without an edit."
        yield finding(savings.compilation(compute), "compile", more=more)
    if savings.is_convolutional(compute) and profile.image_side >= savings.MIN_SIDE:
        side = SIDE_MULTIPLE * round(SMALLER_SIDE * profile.image_side / SIDE_MULTIPLE)
        yield finding(savings.fewer_pixels(compute, (side / profile.image_side) ** 2), "image_size", side)
    if compute.backward_seconds > compute.forward_seconds and len(profile.layers) >= MIN_BACKBONE_LAYERS:
        more = "That needs pretrained weights, and data that is like the pretraining's."
        saving = savings.frozen_backbone(compute, head=_head(profile.layers))
        yield finding(saving, "freeze_backbone", more=more)
    if cheaper := savings.cheaper_model(compute, profile.architecture, on_cpu=script.on_cpu):
        name, saving = cheaper
        yield finding(saving, "timm_model", name)


def _head(layers: Sequence[LayerTime]) -> list[LayerTime]:
    """Returns the layers of the model's last part, which in a detector is large. Half or more is no head."""
    if not (paths := [layer.name.split(".") for layer in layers if layer.name]):
        return []
    depth = 0
    while all(len(path) > depth and path[depth] == paths[0][depth] for path in paths):
        depth += 1  # the parts may all be inside one module
    last = paths[-1][: depth + 1]
    head = [layer for layer in layers if layer.name.split(".")[: len(last)] == last]
    return head if 2 * len(head) < len(layers) else []
