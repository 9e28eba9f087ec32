"""`abreast report`: gathers what is known about some runs or scripts, and puts the page together.

A part that cannot be made is left out with the reason, and the rest of the page is still written.
"""

import dataclasses
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from abreast.config.errors import InputError, RunError
from abreast.config.plan import PlanOverrides
from abreast.data.dataset import Dataset
from abreast.data.listing import without_repeated_notes
from abreast.data.manifest import Manifest
from abreast.data.problems import limit_corrupt_images
from abreast.data.rng import Ints, Purpose, hashes
from abreast.engine.messages import CollectPredictions
from abreast.hardware.shared_memory import SharedArray
from abreast.launcher.diagnosis import why_run
from abreast.launcher.inference import evaluation_dataset, loaded_model
from abreast.launcher.label_check import check_labels, dataset_to_check, has_own_features, why_not_checked
from abreast.launcher.script_profile import diagnose_saved_profile
from abreast.launcher.stored_run import MANIFEST
from abreast.report.page.curves import training_curves
from abreast.report.page.document import Page, check_writable
from abreast.report.page.labels import LabelGalleries, label_galleries, labels_section
from abreast.report.page.ledger import run_timeline
from abreast.report.page.markup import Content, key_figures
from abreast.report.page.plan import plan_section, recipe_section
from abreast.report.page.review import mistakes_section, validation_section
from abreast.report.page.run_data import RunData, RunState
from abreast.report.text import duration
from abreast.runs.events import Event, EventSink, Note
from abreast.runs.files import opened_folder
from abreast.runs.folder import RunFolder, is_script_folder, open_run
from abreast.runs.history import read_history
from abreast.runs.lock import is_locked
from abreast.tasks.review import Caption, Missing, Review, with_thumbnails
from abreast.tasks.table import task_spec
from abreast.why.diagnosis import Diagnosis
from abreast.why.page import (
    compute_section,
    run_summary,
    scaling_section,
    script_profile_section,
    script_timeline,
    script_verdict_section,
    verdict_section,
)
from abreast.why.script.diagnosis import ScriptDiagnosis
from abreast.why.text import script_summary

Part = TypeVar("Part")

# The defaults of `--images`.
MAX_IMAGES = 10_000
MAX_IMAGES_WHILE_TRAINING = 500
# Without `--images`, the time for the label check's features. Those that the run has kept take little of it.
MAX_FEATURE_SECONDS = 30.0


@dataclasses.dataclass(frozen=True)
class ReportData(RunData):
    """All that the page shows about one run."""

    diagnosis: Diagnosis | Missing
    labels: LabelGalleries | Caption | Missing

    @property
    def left_out(self) -> dict[str, str]:
        """The reason for each part that is missing, by the part's name."""
        parts = {
            "verdict": self.diagnosis,
            "plan": self.plan,
            "mistakes": self.review,
            "suspects": self.labels,
        }
        return {name: part.reason for name, part in parts.items() if isinstance(part, Missing)}


def report(
    paths: Sequence[Path], out: Path, overrides: PlanOverrides, emit: EventSink, *, images: int | None = None
) -> list[ReportData]:
    """Writes a page about the runs to `out`. Each model is run on at most `images` validation images."""
    folders = {Path(os.path.abspath(path)): open_run(path) for path in paths}
    check_writable(out)
    parent = os.path.commonpath([path.parent for path in folders])
    with opened_folder(out.parent) as folder:  # which is usually the first run's
        runs = [
            _gather(str(path.relative_to(parent)), run, overrides, images, emit)
            for path, run in folders.items()
        ]
        _write_page(runs, folder / out.name)
    return runs


def _write_page(runs: Sequence[ReportData], out: Path) -> None:
    page = Page([data.name for data in runs])
    sections: dict[str, Content] = {
        "Verdict": (
            page.columns(verdict_section(data.diagnosis) for data in runs),
            key_figures([run_summary(data, data.diagnosis) for data in runs], page.headings),
        ),
        "Training": training_curves(runs),
        "Where the time went": page.columns(run_timeline(data.history, page.column_width) for data in runs),
        "Compute and start-up": page.columns(compute_section(data.diagnosis) for data in runs),
        "Scaling": page.columns(scaling_section(data.diagnosis) for data in runs),
        "Plan": page.columns(map(plan_section, runs)),
        "Validation": page.columns(map(validation_section, runs)),
        "Worst mistakes": page.columns(map(mistakes_section, runs)),
        "Suspect labels": page.columns(labels_section(data.labels) for data in runs),
        "Recipe": recipe_section([data.run.recipe for data in runs], page.headings),
    }
    page.write(out, sections)


def report_scripts(paths: Sequence[Path], out: Path) -> list[ScriptDiagnosis]:
    """Writes a page to `out` about the scripts that `abreast why --` has profiled into these folders."""
    for path in paths:
        if not is_script_folder(path):
            raise InputError(
                f"{path} is not a script's profile. A page shows scripts or runs, so make one of each."
            )
    by_name = {str(path): diagnose_saved_profile(path) for path in paths}
    check_writable(out)
    diagnoses = list(by_name.values())
    scripts = [diagnosis.run for diagnosis in diagnoses]
    page = Page(list(by_name))
    sections: dict[str, Content] = {
        "Verdict": (
            page.columns(map(script_verdict_section, diagnoses)),
            key_figures([script_summary(script) for script in scripts], page.headings),
        ),
        "Where the time went": page.columns(script_timeline(script, page.column_width) for script in scripts),
        "Compute and start-up": page.columns(map(compute_section, diagnoses)),
        "What was seen": page.columns(map(script_profile_section, scripts)),
    }
    page.write(out, sections)
    return diagnoses


def _gather(
    name: str, run: RunFolder, overrides: PlanOverrides, images: int | None, emit: EventSink
) -> ReportData:
    state = _state_of(run)
    if state == "training" and overrides == PlanOverrides():
        # The training has the devices and all of their memory.
        overrides = PlanOverrides(devices="cpu", replicas=1, threads=1, loader_threads=0)
    seconds = MAX_FEATURE_SECONDS if images is None else math.inf
    if images is None:
        images = MAX_IMAGES_WHILE_TRAINING if state == "training" else MAX_IMAGES
    history = read_history(run.path)
    caveats: list[str] = []
    emit = without_repeated_notes(emit)

    def emit_and_keep_notes(event: Event) -> None:
        if isinstance(event, Note) and event.text not in history.notes:
            caveats.append(event.text)
        emit(event)

    plan = _or_missing(run.plan)
    diagnosis = _or_missing(lambda: why_run(run.path, emit))
    review: Review | Missing
    if history.attempts and not history.attempts[-1].start.val_images:
        review = Missing("The run has no validation images. --val or --holdout gives a new run some.")
    elif not run.recipe.has_images:
        review = Missing("Only your step knows what the outputs mean. Its numbers are among the curves.")
    elif not images:
        review = Missing("--images 0 was given.")
    else:
        review = _or_missing(lambda: _review(run, overrides, images, emit_and_keep_notes))
    labels = _or_missing(lambda: _labels(run, overrides, images, seconds, emit))
    data = ReportData(
        name,
        run,
        state,
        history,
        plan=plan,
        review=review,
        caveats=tuple(caveats),
        diagnosis=diagnosis,
        labels=labels,
    )
    for part, reason in data.left_out.items():
        emit(Note(f"The page leaves out the {part} of {name}. {reason}"))
    return data


def _state_of(run: RunFolder) -> RunState:
    if run.is_finished:
        return "finished"
    return "training" if is_locked(run.path) else "stopped"


def _or_missing(make: Callable[[], Part]) -> Part | Missing:
    try:
        return make()
    except (InputError, RunError) as error:
        return Missing(str(error))


def _review(run: RunFolder, overrides: PlanOverrides, images: int, emit: EventSink) -> Review:
    """Runs the model on its validation images, and has its task review the predictions."""
    with run.weights(emit) as weights:
        try:
            dataset = evaluation_dataset(run, {}, overrides, emit)
        except InputError as error:
            raise InputError(f"Its validation images cannot be read. {error}") from None
        _note_data_changes(run, dataset, emit)
        dataset = _subsample(dataset, images, emit)
        emit = limit_corrupt_images(emit, len(dataset.val.array))
        with loaded_model(run, weights, dataset, overrides, emit) as pool:
            replies = pool.request_all(CollectPredictions(), emit)
    records = np.concatenate([batch for batches in replies for batch in batches])
    review = task_spec(run.recipe.task).display.review(dataset, records[records[:, 0].argsort(kind="stable")])
    return with_thumbnails(review, dataset.index, run.recipe.image.pixel_format)


def _labels(
    run: RunFolder, overrides: PlanOverrides, images: int, seconds: float, emit: EventSink
) -> LabelGalleries | Caption:
    """Checks the labels of all splits, unless that would take a model which the run has not used."""
    if why_not_checked(run.recipe):
        return Caption("Only the classes or tags of stored images are checked.")
    if not images:
        return Caption("--images 0 was given.")
    if not has_own_features(run.recipe):
        return Caption(
            "This backbone has learnt the labels. `abreast eval RUN --suspects` checks them with a "
            "pretrained one."
        )
    dataset = dataset_to_check(run, {}, overrides, emit)
    rows = _sample(np.arange(len(dataset.index)), images)
    check = check_labels(run, dataset, overrides, emit, rows=rows, seconds=seconds)
    used, total = len(rows) - check.skipped, len(dataset.index)
    if check.skipped:
        emit(
            Note(
                f"Labels are checked on {used:,} of {total:,} images, whose features took {seconds:g} s. "
                f"`abreast eval {run.path} --suspects` checks all, and may take about "
                f"{duration(seconds * total / used)}."
            )
        )
    return label_galleries(check, used < total, dataset.index, run.recipe.image.pixel_format)


def _note_data_changes(run: RunFolder, dataset: Dataset, emit: EventSink) -> None:
    """Changed data would explain why the page's figures differ from those that the run logged."""
    stored = _or_missing(lambda: Manifest.read(run.path / MANIFEST))
    if isinstance(stored, Manifest):
        current = Manifest.of(dataset, is_rendered=bool(run.recipe.data.frames))
        if changes := current.changes_since(stored, dataset):
            emit(Note(f"The data has changed since the run: {'; '.join(changes)}."))


def _subsample(dataset: Dataset, images: int, emit: EventSink) -> Dataset:
    """Keeps at most so many validation images, and the same ones for every run on this data."""
    rows = dataset.val.array
    if len(rows) <= images:
        return dataset
    emit(Note(f"This is from {images:,} of the {len(rows):,} validation images. Raise --images to use more."))
    return dataclasses.replace(dataset, val=SharedArray.of(_sample(rows, images)))


def _sample(rows: Ints, images: int) -> Ints:
    return np.sort(rows[hashes(Purpose.SUBSTITUTE, rows).argsort()[:images]])
