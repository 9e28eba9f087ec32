"""Creating and opening a run folder, and the folder of a profiled script, which holds only script.json."""

import contextlib
import dataclasses
import filecmp
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from abreast import __version__
from abreast.config.errors import InputError
from abreast.config.outputs import OperatingPoint, Outputs
from abreast.config.plugins import TASK_TABLE
from abreast.config.recipe import COPIED_FILES, Recipe
from abreast.config.settings import changed
from abreast.config.wording import format_bytes
from abreast.runs.checkpoints import list_checkpoints, newest_valid
from abreast.runs.events import EventSink, Note, Stepped
from abreast.runs.files import atomic_write, flush_to_disk, shown
from abreast.runs.lock import LockedFolder, write_error
from abreast.runs.logs import read_events
from abreast.runs.recipe_file import read_overrides, recipe_text
from abreast.runs.records import PlanRecord, RunHeader, ScriptProfile
from abreast.runs.serialization import check_format, read_record, write_record

FORMAT = 1
WEIGHTS_FILE = "model.safetensors"
OPERATING_POINT_FILE = "operating-point.json"
# It is there from each start until the result is logged. A model without it is final, whatever else is gone.
UNFINISHED_FILE = "unfinished.txt"


@dataclasses.dataclass(frozen=True)
class RunFolder:
    """An opened run: its recipe and header, and access to its other files."""

    path: Path
    recipe: Recipe
    header: RunHeader

    @property
    def has_model(self) -> bool:
        """A run that is being extended keeps its earlier model until the new one replaces it."""
        return (self.path / WEIGHTS_FILE).is_file()

    @property
    def is_finished(self) -> bool:
        return self.has_model and not (self.path / UNFINISHED_FILE).exists()

    @property
    def outputs(self) -> Outputs:
        point = read_operating_point(self.path, self.header.classes) if self.has_model else None
        return Outputs(self.header.classes, self.header.quantities, point)

    @property
    def last_stage(self) -> Recipe:
        """The recipe of the stage that the run has reached, which its plan and its ledger are about."""
        if not self.recipe.fine_tuning.is_on:
            return self.recipe
        last = next(read_events(self.path, Stepped, newest_first=True), None)
        return self.recipe.stage_at(last.step if last else 0)

    def plan(self) -> PlanRecord:
        return read_record(self.path / "plan.json", PlanRecord)

    @contextlib.contextmanager
    def weights(self, emit: EventSink) -> Iterator[Path]:
        """Yields the file of the model, or else a copy of the newest valid checkpoint."""
        if self.has_model:
            if not self.is_finished:
                emit(Note("The run is not finished, so this is the model that it last ended with."))
            yield self.path / WEIGHTS_FILE
            return
        if not (checkpoint := newest_valid(self.path, emit)):
            raise InputError(
                f"{self.path} has no {WEIGHTS_FILE}, and no checkpoint: it has saved no weights yet."
            )
        emit(Note(f"The run is not finished, so this is the model of step {checkpoint.step:,}."))
        with checkpoint.temporary_copy() as copy:
            yield copy or checkpoint.path


def is_run_folder(path: Path) -> bool:
    return os.path.isfile(path / "run.json")


def run_of_weights(weights: Path) -> RunFolder | None:
    """Opens the run that `weights` names, be it the folder, its model or one of its checkpoints."""
    folder = weights.parent if weights.name == WEIGHTS_FILE else weights
    if weights.match("checkpoints/step-*.safetensors"):
        folder = weights.parents[1]
    return open_run(folder) if is_run_folder(folder) else None


def write_run(
    path: Path, recipe: Recipe, plan: PlanRecord, outputs: Outputs, images: int, settings_digest: str
) -> None:
    """Writes the files that describe a run. On a resume it rewrites only those that may have changed."""
    try:
        for name, file in _copied_files(recipe).items():
            if not (is_run_folder(path) and (path / file).exists()):
                with atomic_write(path / file) as partial:
                    shutil.copyfile(getattr(recipe.data, name), partial)
        # Until the first checkpoint, the slice size may still prove too large and be lowered.
        if not (is_run_folder(path) and list_checkpoints(path)):
            _write_recipe(path, recipe)
        write_record(path / "plan.json", plan)
        if not is_run_folder(path):
            header = RunHeader(
                format=FORMAT,
                abreast=__version__,
                classes=outputs.classes,
                train_images=images,
                settings_digest=settings_digest,
                quantities=outputs.quantities,
            )
            write_record(path / "run.json", header)
    except OSError as error:
        raise write_error(path, error) from None


def mark_unfinished(path: Path, amended: Recipe | None) -> None:
    """Marks the run as training, and only then stores a changed recipe, which its model does not match."""
    try:
        if not (path / UNFINISHED_FILE).exists():
            with atomic_write(path / UNFINISHED_FILE) as partial:
                partial.write_text("This run has not finished. `abreast resume` goes on with it.\n")
        if amended:
            _write_recipe(path, amended)
    except OSError as error:
        raise write_error(path, error) from None


def store_recipe(path: Path, recipe: Recipe) -> None:
    """Replaces the recipe of a run that is training."""
    try:
        _write_recipe(path, recipe)
    except OSError as error:
        raise write_error(path, error) from None


def mark_finished(path: Path, emit: EventSink) -> None:
    try:
        (path / UNFINISHED_FILE).unlink(missing_ok=True)
        flush_to_disk(path)
    except OSError as error:
        emit(Note(f"The model is saved, but {shown(path)} is still marked as unfinished: {error.strerror}."))


@contextlib.contextmanager
def write_model(run: LockedFolder, point: OperatingPoint | None) -> Iterator[Path]:
    """Yields a temporary path to save the model to, and then puts it in place with its operating point.

    At no instant does a model have the operating point of other weights. Equal weights keep theirs only if
    the user has calibrated it: one from training may have been fitted in int8, or to other images.
    """
    model = run.path / WEIGHTS_FILE
    with atomic_write(model) as partial:
        yield partial
        flush_to_disk(partial)
        point_file = run.path / OPERATING_POINT_FILE
        if point_file.exists():
            is_same = model.exists() and filecmp.cmp(partial, model, shallow=False)
            if not (is_same and read_record(point_file, OperatingPoint).is_calibrated):
                point_file.unlink()
    if point and not point_file.exists():
        write_record(point_file, point)


def _write_recipe(path: Path, recipe: Recipe) -> None:
    with atomic_write(path / "recipe.toml") as partial:
        partial.write_text(recipe_text(changed(recipe, **_copied_files(recipe))), encoding="utf-8")


def _copied_files(recipe: Recipe) -> dict[str, str]:
    """The name in the run folder of each file that is copied there, by the setting that gives it."""
    return {name: file for name, file in COPIED_FILES.items() if getattr(recipe.data, name)}


def check_disk_space(path: Path, checkpoint_bytes: int, keep: int, emit: EventSink) -> None:
    """Refuses a disk with no room for a checkpoint, and warns if there is none for all that are kept."""
    free = shutil.disk_usage(path).free
    # A new checkpoint is written before an old one is deleted, and the model is written beside them.
    if free < (minimum := 2 * checkpoint_bytes + 2**20):
        raise InputError(
            f"The disk of {shown(path)} has {format_bytes(free)} free, and the run needs at least "
            f"{format_bytes(minimum)} to save its work. Free some, or name another folder with --run."
        )
    if free < (wanted := (keep + 3 - len(list_checkpoints(path))) * checkpoint_bytes):
        text = f"Checkpoints may take {format_bytes(wanted)}, and only {format_bytes(free)} is free."
        emit(Note(f"{text} --keep 2 takes less."))


def open_run(path: Path) -> RunFolder:
    if not is_run_folder(path):
        cause = "has no run.json" if path.is_dir() else "is not a folder"
        raise InputError(f"{path} {cause}, so it is not a run. Give the folder that `abreast train` wrote.")
    check_format(path / "run.json", FORMAT)
    try:
        recipe: Recipe = TASK_TABLE["make_recipe"](read_overrides(path / "recipe.toml"))
    except TypeError as error:
        raise InputError(f"{path / 'recipe.toml'} is incomplete ({error}). Restore it from a copy.") from None
    return RunFolder(path, recipe, read_record(path / "run.json", RunHeader))


def read_operating_point(run: Path, classes: tuple[str, ...]) -> OperatingPoint | None:
    """Reads the operating point, if there is one, and checks that it fits a model with these classes."""
    if not (run / OPERATING_POINT_FILE).exists():
        return None
    point = read_record(run / OPERATING_POINT_FILE, OperatingPoint)
    lengths = {len(point.offsets), len(point.adjustments)}
    fits = lengths <= {0, len(classes)} and point.thresholds.keys() <= set(classes)
    if not (fits and point.temperature > 0):
        raise InputError(
            f"{run / OPERATING_POINT_FILE} does not fit the model. Remove it, and run `abreast calibrate "
            f"{run}`."
        )
    return point


def check_no_stray_weights(path: Path) -> None:
    """Refuses to start a run where another has left its weights, and only its run.json has gone."""
    if (path / WEIGHTS_FILE).exists() or list_checkpoints(path):
        raise InputError(
            f"{path} has the weights of a run, but no run.json. It is left as it is. Restore that file, or "
            "name another folder with --run."
        )


SCRIPT_FORMAT = 1
SCRIPT_FILE = "script.json"


def is_script_folder(path: Path) -> bool:
    return os.path.isfile(path / SCRIPT_FILE)


def write_script_profile(path: Path, profile: ScriptProfile) -> None:
    try:
        write_record(path / SCRIPT_FILE, profile)
    except OSError as error:
        raise write_error(path, error) from None


def read_script_profile(path: Path) -> ScriptProfile:
    check_format(path / SCRIPT_FILE, SCRIPT_FORMAT)
    profile = read_record(path / SCRIPT_FILE, ScriptProfile)
    if not profile.processes or min(process.steps for process in profile.processes) < 1:
        raise InputError(
            f"{path / SCRIPT_FILE} is damaged: it holds no step. Run `abreast why` on the script again."
        )
    return profile
