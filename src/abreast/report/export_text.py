"""An export in words: what it takes, what it gives, and how it was checked."""

from typing import Any

from abreast.models.exported import Exported
from abreast.report.text import count

MOST_NAMES = 12


def export_lines(exported: Exported, path: str) -> list[str]:
    description, check = exported.description, exported.check
    names = description.get("classes") or list(map(_target_text, description["targets"]))
    more = f", and {len(names) - MOST_NAMES:,} more" * (len(names) > MOST_NAMES)
    sizes = ", ".join(map(str, check.batch_sizes))
    images = count(check.images, "image") + " of the run" if check.images else "noise"
    parts = {
        "wrote": [path],
        "input": [_tensor_text(description["input"]), *description["preprocessing"]["steps"]],
        "output": [f"{_tensor_text(output)}. {output['meaning']}" for output in description["outputs"]],
        "then": [_suppression_text(**description["suppression"])] if "suppression" in description else [],
        "classes" if "classes" in description else "targets": [", ".join(names[:MOST_NAMES]) + more],
        "checked": [
            f"in {check.runtime} on {images}, in batches of {sizes}: off by at most {check.error:.1g}"
        ],
    }
    return [f"{title * (not n):<8}{line}" for title, lines in parts.items() for n, line in enumerate(lines)]


def _tensor_text(tensor: dict[str, Any]) -> str:
    return f"{tensor['name']}: {tensor['dtype']}, {' x '.join(map(str, tensor['shape']))}"


def _target_text(target: dict[str, Any]) -> str:
    wraps = " (an angle from {:g} to {:g})".format(*target["wraps"]) if "wraps" in target else ""
    return f"{target['name']}{wraps}"


def _suppression_text(min_score: float, nms_overlap: float, max_boxes: int) -> str:
    return (
        f"Keep the scores over {min_score:g}, suppress within each class at an IoU over {nms_overlap:g}, "
        f"and take the best {max_boxes}."
    )
