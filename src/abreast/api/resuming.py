"""Finding the run that a command continues, and making sure that it is the same run."""

import dataclasses
import hashlib
from collections.abc import Collection
from pathlib import Path

from abreast.api.drafting import lasting
from abreast.data.live.opening import changed_frames
from abreast.data.live.studio import Studio
from abreast.data.manifest import Manifest
from abreast.data.user_code import is_at_hand, not_given
from abreast.errors import InputError
from abreast.events import Finished, Listener, Note
from abreast.plan import HABIT_SETTINGS, Pins
from abreast.planner.choose import has_tf32, quick_precision
from abreast.planner.draft import Draft
from abreast.recipe import KEPT, Choices, steps_in
from abreast.runs.checkpoints import newest_sound
from abreast.runs.claim import Claim, default_paths, unwritable
from abreast.runs.folder import WEIGHTS, Run, open_run
from abreast.runs.history import last_result

MANIFEST = "data.safetensors"
LOCATIONS = (
    "data",
    "val",
    "image_root",
    "label_map",
)  # may differ if the images are the same: they may have moved


def asked_digest(choices: Choices) -> str:
    return hashlib.sha256(ascii(sorted(lasting(choices).items())).encode()).hexdigest()[:16]


def claim_default(choices: Choices, *, shared: bool) -> Claim:
    """The unfinished run of this very command, or else a new folder.

    Commands that train together may see one file system, and must then come to the same name.
    """
    asked = asked_digest(choices)
    words = Path(lasting(choices)["data"]).name.partition(".")[0], choices.get("model", "").rpartition(":")[2]
    if shared:
        return Claim(next(default_paths(*words, asked[:6])))
    for path in default_paths(*words):
        if path.exists() and not _awaits(path, asked):
            continue
        claim = Claim(path)
        if claim.held:
            return claim
        claim.close()
    raise AssertionError("there is no end to the names")


def _awaits(path: Path, asked: str) -> bool:
    try:
        run = open_run(path)
    except InputError:
        return False
    return run.header.asked == asked and not result_of(run)


def result_of(run: Run) -> Finished | None:
    """If it is finished."""
    finished = last_result(run.path) if (run.path / WEIGHTS).is_file() else None
    return finished and dataclasses.replace(finished, run=str(run.path))


def _stored_choices(run: Run, given: Choices, amendable: Collection[str]) -> Choices:
    """The run's recipe, unless the command asks for another in more than what is `amendable`."""
    stored = dataclasses.asdict(run.recipe)
    # The very command that made it needs no comparing, though the data may have overruled its --holdout.
    given = {} if given and not amendable and asked_digest(given) == run.header.asked else lasting(given)
    given = {name: value for name, value in given.items() if name not in KEPT}
    if run.recipe.backbone and given.get("model") == run.recipe.backbone:
        del given["model"]
    if "epochs" in given:
        given["steps"] = steps_in(given.pop("epochs"), run.header.train_images, run.recipe.batch_size)
    is_over = (finished := result_of(run)) and given.get("steps", 0) <= finished.steps
    movable = () if run.recipe.rows or is_over else LOCATIONS
    differences = [
        f"{name} is {stored[name]!r} there and {value!r} here"
        for name, value in given.items()
        if value != stored[name] and name not in movable and name not in amendable
    ]
    if differences:
        raise InputError(
            f"{run.path} already holds a run with another recipe, which is left as it is: "
            f"{'; '.join(differences)}. Name another folder with --run, or go on with `abreast resume "
            f"{run.path}`."
        )
    return stored | given


def amended_choices(run: Run, given: Choices, amendable: Collection[str]) -> tuple[Choices, list[str]]:
    """With the changes in words. A run that is finished takes none, unless it is to go further."""
    choices, stored, finished = _stored_choices(run, given, amendable), vars(run.recipe), result_of(run)
    choices["slice_size"] = min(choices["slice_size"], choices["batch_size"])
    changed = [name for name in amendable if choices[name] != stored[name]]
    if not changed or (finished and choices["steps"] <= finished.steps):
        return choices | {name: stored[name] for name in changed}, []
    newest = newest_sound(run.path, lambda _: None)
    if finished and not (newest and newest.step == finished.steps):
        raise InputError(
            f"{run.path} has no sound checkpoint of its last step to go on from. A run in another folder can "
            f"start from its model, with --init {run.path}."
        )
    if newest and newest.step > choices["steps"]:
        raise InputError(f"{run.path} is at step {newest.step:,} already, past {choices['steps']:,}.")
    return choices, [f"{name} from {stored[name]} to {choices[name]}" for name in changed]


def stored_pins(run: Run, pins: Pins) -> Pins:
    """Those that are no matter of devices stand for whatever the command leaves unset."""
    plan = run.plan()
    names = [
        *HABIT_SETTINGS,
        "exact",
        "bf16_gradients",
        "cache_size",
        "memory_limit",
        "stall_limit",
        "renderers",
        "renderer_memory",
    ]
    pins = pins.over({name: getattr(plan.pins, name) for name in names})
    arithmetic = {"precision": plan.precision, "layout": plan.layout}
    return pins.over(arithmetic if pins.exact else {"precision": plan.pins.precision})


def with_stored_precision(run: Run, pins: Pins, draft: Draft, tell: Listener) -> Pins:
    stored, quick = run.plan().precision, quick_precision(draft.machine, draft.devices)
    if stored == "tf32":  # which is chosen where a lower precision will not do
        return pins.over({"precision": stored if has_tf32(draft.devices) else "fp32"})
    if stored in ("fp32", "fp64", quick) or (draft.devices.gpus and quick == "bf16"):
        return pins.over({"precision": stored})
    if not pins.precision:
        tell(
            Note(
                f"The run has been in {stored}, which these devices would only emulate. It goes on in "
                f"{quick}."
            )
        )
    return pins.over({"precision": quick})


def check_code(run: Run) -> None:
    for role, code in run.recipe.own_code.items():
        if not is_at_hand(code):
            raise not_given(role)


def check_data(run: Run, draft: Draft, manifest: Manifest, accept: bool, tell: Listener) -> None:
    if (was := run.outputs.names) != (now := draft.dataset.outputs.names):
        changed = ", ".join(map(repr, sorted(set(was) ^ set(now))[:8]))
        raise InputError(
            f"The {'classes' if run.outputs.classes else 'targets'} have changed since {run.path} began: "
            f"{f'{changed} came or went' if changed else 'they come in another order'}, so its model does "
            "not fit. Restore the data, or name another folder with --run."
        )
    if accept and not (run.path / MANIFEST).exists():
        return
    if changes := "; ".join(manifest.changes_since(Manifest.read(run.path / MANIFEST), draft.dataset)):
        if not accept:
            raise InputError(
                f"The data has changed since {run.path} began: {changes}. Restore it, or go on with "
                "--accept-changed-data."
            )
        tell(Note(f"The data has changed, so the order of the images does too: {changes}."))


def check_renderer(draft: Draft, studio: Studio, must_match: bool, tell: Listener) -> None:
    """Says whether a run from a renderer could be made again."""
    if not (opening := draft.data.opening):
        return
    name, differing = draft.recipe.data, changed_frames(Path(draft.recipe.frames), studio, tell)
    if not opening.is_replayable:
        tell(Note(f"A {opening.form} is not replayable: another run, or a resume, may see other frames."))
    elif differing == "targets" and must_match:
        raise InputError(
            f"{name} gives other targets than when the run began. Restore it, or go on with "
            "--accept-changed-data."
        )
    elif differing:
        tell(
            Note(
                f"{name} gives other {differing} when it is asked for a frame again, so this run is not "
                "replayable. All that varies should come from `index` and `rng`."
            )
        )


def write_manifest(path: Path, manifest: Manifest) -> None:
    try:
        manifest.write(path / MANIFEST)
    except OSError as error:
        raise unwritable(path, error) from None
