"""A page about some runs. A part that cannot be had is left out, with the reason, and the rest is written."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, TypeVar

import numpy as np

from abreast.api.explaining import why_run
from abreast.api.resuming import MANIFEST
from abreast.api.using import labelled, model_at_work
from abreast.data.damage import limit_damage
from abreast.data.dataset import Dataset
from abreast.data.draws import Floats, Purpose, hashes
from abreast.data.manifest import Manifest
from abreast.engine.orders import Examine
from abreast.errors import InputError, RunError
from abreast.events import Event, Listener, Note
from abreast.hardware.shared_memory import SharedArray
from abreast.plan import Pins
from abreast.report.dossier import Dossier, Missing, Review
from abreast.report.page.file import check_place, write_page
from abreast.report.review.confusion import confusion
from abreast.report.review.errors import errors
from abreast.report.review.precision import precision
from abreast.report.review.ranks import tagging
from abreast.runs.claim import is_claimed
from abreast.runs.folder import WEIGHTS, Run, open_run
from abreast.runs.history import read_history

Part = TypeVar("Part")

MOST_IMAGES = 10_000
MOST_IMAGES_MEANWHILE = 500

_REVIEWS: dict[str, Callable[[Dataset, Floats], Review]] = {
    "classify": confusion,
    "tag": tagging,
    "regress": errors,
    "detect": precision,
}


def report(
    paths: Sequence[Path], out: Path, pins: Pins, tell: Listener, *, images: int | None = None
) -> list[Dossier]:
    """Each model is shown at most `images` of its validation images."""
    runs = {Path(os.path.abspath(path)): open_run(path) for path in paths}
    check_place(out)
    common = os.path.commonpath([path.parent for path in runs])
    dossiers = [
        _dossier(str(path.relative_to(common)), run, pins, images, tell) for path, run in runs.items()
    ]
    write_page(out, dossiers)
    return dossiers


def _dossier(name: str, run: Run, pins: Pins, images: int | None, tell: Listener) -> Dossier:
    state: Literal["finished", "training", "stopped"] = "finished"
    if not (run.path / WEIGHTS).is_file():
        state = "training" if is_claimed(run.path) else "stopped"
    if state == "training" and pins == Pins():  # the training has the devices, and all of their memory
        pins = Pins(devices="cpu", replicas=1, threads=1, loader_threads=0)
    if images is None:
        images = MOST_IMAGES_MEANWHILE if state == "training" else MOST_IMAGES
    history, caveats = read_history(run.path), list[str]()

    def listen(event: Event) -> None:
        if isinstance(event, Note) and event.text not in history.notes:
            caveats.append(event.text)
        tell(event)

    plan, diagnosis = _or_missing(run.plan), _or_missing(lambda: why_run(run.path, tell))
    review: Review | Missing
    if history.stints and not history.stints[-1].start.val_images:
        review = Missing("The run has no validation images. --val or --holdout gives a new run some.")
    elif not images:
        review = Missing("--images 0 was given.")
    else:
        review = _or_missing(lambda: _review(run, pins, images, listen))
    dossier = Dossier(name, run, state, history, plan, diagnosis, review, tuple(caveats))
    for part, why in dossier.left_out.items():
        tell(Note(f"The page leaves out the {part} of {name}. {why}"))
    return dossier


def _or_missing(make: Callable[[], Part]) -> Part | Missing:
    try:
        return make()
    except (InputError, RunError) as error:
        return Missing(str(error))


def _review(run: Run, pins: Pins, images: int, tell: Listener) -> Review:
    with run.weights(tell) as weights:
        try:
            dataset = labelled(run, {}, pins, tell)
        except InputError as error:
            raise InputError(f"Its validation images cannot be read. {error}") from None
        _tell_of_changes(run, dataset, tell)
        dataset = _sample(dataset, images, tell)
        tell = limit_damage(tell, len(dataset.val.array))
        with model_at_work(run, weights, dataset, pins, tell) as team:
            lines = np.concatenate([chunk for share in team.ask_all(Examine(), tell) for chunk in share])
    return _REVIEWS[run.recipe.task](dataset, lines[lines[:, 0].argsort(kind="stable")])


def _tell_of_changes(run: Run, dataset: Dataset, tell: Listener) -> None:
    """They would explain why the page's figures are not those that the run logged."""
    then = _or_missing(lambda: Manifest.read(run.path / MANIFEST))
    if isinstance(then, Manifest):
        now = Manifest.of(dataset, is_drawn=bool(run.recipe.frames))
        if changes := now.changes_since(then, dataset):
            tell(Note(f"The data has changed since the run: {'; '.join(changes)}."))


def _sample(dataset: Dataset, images: int, tell: Listener) -> Dataset:
    """The same for every run on this data, so that they can be compared."""
    rows = dataset.val.array
    if len(rows) <= images:
        return dataset
    tell(Note(f"This is from {images:,} of the {len(rows):,} validation images. --images takes more."))
    chosen = rows[hashes(Purpose.STAND_IN, rows).argsort()[:images]]
    return dataclasses.replace(dataset, val=SharedArray.of(np.sort(chosen)))
