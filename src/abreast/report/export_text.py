"""The text that `abreast export` prints: the model's input and outputs, and how the file was checked."""

from typing import Any

from abreast.config.wording import count
from abreast.models.export.formats import ExportCheck, ExportResult, Int8Check
from abreast.report.text import LABEL_WIDTH

MAX_NAMES = 12
USUAL_INT8_SPEEDUP = 1.3


def export_lines(exported: ExportResult, path: str) -> list[str]:
    description = exported.description
    sections = {
        "wrote": [path],
        "input": [_tensor_text(description["input"]), *description["preprocessing"]["steps"]],
        "output": [f"{_tensor_text(output)}. {output['meaning']}" for output in description["outputs"]],
    }
    if "suppression" in description:
        sections["then"] = [_suppression_text(**description["suppression"])]
    if "classes" in description:
        sections["classes"] = [_names_text(description["classes"])]
    else:
        sections["targets"] = [_names_text([_target_text(target) for target in description["targets"]])]
    sections["checked"] = [_check_text(exported.check)]
    if exported.check.int8:
        sections["in int8"] = [_int8_text(exported.check.int8), _speed_text(exported.check.int8.speedup)]
    return [
        (label if number == 0 else "").ljust(LABEL_WIDTH) + line
        for label, lines in sections.items()
        for number, line in enumerate(lines)
    ]


def _tensor_text(tensor: dict[str, Any]) -> str:
    return f"{tensor['name']}: {tensor['dtype']}, {' x '.join(map(str, tensor['shape']))}"


def _names_text(names: list[str]) -> str:
    more = f", and {len(names) - MAX_NAMES:,} more" if len(names) > MAX_NAMES else ""
    return ", ".join(names[:MAX_NAMES]) + more


def _target_text(target: dict[str, Any]) -> str:
    angle = " (an angle from {:g} to {:g})".format(*target["wraps"]) if "wraps" in target else ""
    return f"{target['name']}{angle}"


def _suppression_text(min_score: float, nms_overlap: float, max_boxes: int) -> str:
    return (
        f"Keep the scores over {min_score:g}, suppress within each class at an IoU over {nms_overlap:g}, "
        f"and take the best {max_boxes}."
    )


def _int8_text(check: Int8Check) -> str:
    changed = "" if check.changed is None else f", and {check.changed:.1%} of the labels change"
    return f"on {count(check.images, 'validation image')}: off by {check.error:.1%} on average{changed}"


def _speed_text(speedup: float) -> str:
    text = f"{speedup:.2f} times as fast as in fp32, on this CPU"
    if speedup >= USUAL_INT8_SPEEDUP:
        return text
    return f"{text}. The gain depends on the processor, so time it where it is to run."


def _check_text(check: ExportCheck) -> str:
    inputs = f"{count(check.images, 'image')} of the run" if check.images else "noise"
    batch_sizes = ", ".join(map(str, check.batch_sizes))
    return f"in {check.runtime} on {inputs}, in batches of {batch_sizes}: off by at most {check.error:.1g}"
