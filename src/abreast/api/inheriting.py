"""What a new run takes from the one that `--init` names, beside its weights."""

from collections.abc import Sequence
from pathlib import Path

from abreast.errors import InputError
from abreast.events import Listener, Note
from abreast.models.matching import kept_names
from abreast.models.tf_files.finding import find_files
from abreast.planner.draft import Draft
from abreast.recipe import Choices
from abreast.runs.folder import run_with
from abreast.viewing import WHOLE_FITS

MOST_NAMED = 8

_STRUCTURE = ("model", "backbone", "detector_options")
_FRAMING = ("fit", "centre")
_SCALING = ("mean", "std")
_INHERITED = (*_STRUCTURE, *_FRAMING, *_SCALING, "image_size", "interpolation", "preprocessing", "grey")


def inherited(choices: Choices) -> Choices:
    """Its model, and what that saw of an image, for whatever is unset. The task must be known by now."""
    names = set(_INHERITED) - choices.keys()
    if not (names and choices.get("init")):  # a run that goes on has them all, and needs the old one no more
        return choices
    if not (run := run_with(start := Path(choices["init"]))):
        if not start.exists():
            find_files(start)  # which refuses a mistyped name before another model is planned for
        return choices
    earlier, task = run.recipe, choices["task"]
    if (task == "detect") != (earlier.task == "detect"):
        raise InputError(
            f"{run.path} was trained to {earlier.task}, so its model cannot learn to {task}. "
            "Leave out --init."
        )
    if choices.get("model", earlier.model) != earlier.model:
        names -= {*_STRUCTURE}
    if task == "regress" != earlier.task:  # a crop would change what a position or a size means
        names -= {*_FRAMING, "preprocessing", "grey"}
    if choices.get("preprocessing", "none") != "none":  # which ends on a scale of its own
        names -= {*_SCALING}
    if (
        "fit" in names
        and earlier.fit in WHOLE_FITS
        and not choices.keys() & {"preset", "transform", "random_dataset"}
    ):
        names.add("augment")  # or such a fit would count as asked for, and end all cropping
    return {name: getattr(earlier, name) for name in names} | choices


def tell_of_inheritance(draft: Draft, tell: Listener) -> None:
    if not (draft.recipe.init and (run := run_with(Path(draft.recipe.init)))):
        return
    before, now = run.outputs, draft.dataset.outputs
    kept = kept_names(before, now)
    parts = {
        "kept": [name for name in now.names if name in kept],
        "new": [name for name in now.names if name not in kept],
        "gone": [name for name in before.names if name not in kept],
    }
    counts = "; ".join(f"{len(names):,} {fate} ({_some(names)})" for fate, names in parts.items() if names)
    but = ", but for what --init-skip names" * bool(draft.recipe.init_skip)
    tell(
        Note(
            f"The weights are those of {run.path}{but}. {'Classes' if now.classes else 'Targets'}: {counts}."
        )
    )


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:MOST_NAMED]) + ", ..." * (len(names) > MOST_NAMED)
