"""An index, divided into what is trained on and what is scored, with labels turned into targets."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from abreast.data.draws import Ints, Purpose, uniforms
from abreast.data.index import Index
from abreast.data.item import Item, Split
from abreast.data.sources import read_source
from abreast.data.sources.folder import image_paths
from abreast.errors import InputError
from abreast.events import Listener, Note, Problem
from abreast.hardware.shared_memory import SharedArray
from abreast.recipe import Recipe

DEFAULT_HOLDOUT = 0.2
ENOUGH_TO_SCORE = 10_000  # the default holdout of a large data set stops growing here


@dataclass(frozen=True)
class Dataset:
    index: Index
    classes: tuple[str, ...]
    targets: SharedArray  # for each row of the index, its place in `classes`, or -1
    train: SharedArray  # rows of the index
    val: SharedArray
    holdout: float = 0.0


def for_training(data: str, val: str, holdout: float | None, tell: Listener) -> Dataset:
    """Validates on `val`; else on DATA's validation split; else on its test split; else on a holdout."""
    items = _labelled(data, tell)
    if val:
        items = itertools.chain(
            (item for item in items if item.split <= Split.TRAIN),
            _as_validation(list(_labelled(val, tell))),
        )
    index = Index(items)
    train = np.flatnonzero(index.splits <= Split.TRAIN)
    if not len(train):
        raise InputError(f"{data} has a validation or test split, but no training split. Add a train folder.")
    classes = tuple(sorted(index.label_names[label] for label in np.unique(index.labels[train])))
    if len(classes) < 2:
        raise InputError(
            f"{data} has only one class to train on, {classes[0]!r}. A classifier needs at least two: "
            "give the folder that holds one subfolder for each class."
        )
    scored = _scoring_rows(index)
    if len(scored):
        holdout = 0.0
    else:
        if holdout is None:
            holdout = min(DEFAULT_HOLDOUT, float(f"{ENOUGH_TO_SCORE / len(train):.1g}"))
        train, scored = _hold_out(index, train, holdout)
    return _dataset(index, classes, train, scored, tell, holdout)


def for_scoring(data: str, classes: Sequence[str], tell: Listener) -> Dataset:
    """DATA's validation split; else its test split; else all of it."""
    index = Index(_labelled(data, tell))
    rows = _scoring_rows(index)
    return _dataset(index, tuple(classes), rows[:0], rows if len(rows) else np.arange(len(index)), tell)


def for_rescoring(recipe: Recipe, classes: Sequence[str], tell: Listener) -> Dataset:
    """The images that a run was validated on."""
    split = for_training(recipe.data, recipe.val, recipe.holdout, tell)
    rows = split.val.array
    if not len(rows):
        raise InputError("The run has no validation images. Name some to score on: abreast eval RUN DATA.")
    return _dataset(split.index, tuple(classes), rows[:0], rows, tell)


def for_predicting(paths: Sequence[str], classes: Sequence[str]) -> Dataset:
    def items() -> Iterator[Item]:
        for given in paths:
            path = Path(given)
            if not path.exists():
                raise InputError(f"{given} does not exist. Give image files, or folders of them.")
            files = [str(path / inside) for inside in image_paths(path)] if path.is_dir() else [given]
            if not files:
                raise InputError(f"{given} holds no images.")
            yield from (Item(file, file) for file in files)

    index = Index(items())
    rows = np.arange(len(index))
    share = SharedArray.of
    return Dataset(index, tuple(classes), share(np.full_like(rows, -1)), share(rows[:0]), share(rows))


def _labelled(data: str, tell: Listener) -> Iterator[Item]:
    found = False
    unlabelled = []
    for item in read_source(data):
        if item.label:
            found = True
            yield item
        else:
            unlabelled.append(item.name)
    if not found:
        what = f"{len(unlabelled):,} images, but none has a class" if unlabelled else "no images"
        raise InputError(
            f"{data} holds {what}. Give a folder that has one subfolder of images for each class."
        )
    for name in unlabelled:
        tell(Problem(name, "it has no class"))


def _as_validation(items: list[Item]) -> Iterable[Item]:
    present = {item.split for item in items}
    wanted = next(({split} for split in (Split.VAL, Split.TEST) if split in present), present)
    return (item._replace(split=Split.VAL) for item in items if item.split in wanted)


def _scoring_rows(index: Index) -> Ints:
    rows = np.flatnonzero(index.splits == Split.VAL)
    return rows if len(rows) else np.flatnonzero(index.splits == Split.TEST)


def _hold_out(index: Index, rows: Ints, share: float) -> tuple[Ints, Ints]:
    """Each image's own key decides its side, so adding or removing others does not move it.

    The exception is a class so small that chance left it wholly on one side.
    """
    lots = uniforms(Purpose.HOLDOUT, index.keys[rows])
    held = lots < share
    if share:
        labels = index.labels[rows]
        lowest, highest = np.ones(len(index.label_names)), np.zeros(len(index.label_names))
        np.minimum.at(lowest, labels, lots)
        np.maximum.at(highest, labels, lots)
        held |= np.isin(lots, lowest)
        held &= ~np.isin(lots, highest)
    return rows[~held], rows[held]


def _dataset(
    index: Index, classes: tuple[str, ...], train: Ints, val: Ints, tell: Listener, holdout: float = 0.0
) -> Dataset:
    """Labels are matched by name, since each split may have other folders than the next."""
    place = {name: number for number, name in enumerate(classes)}
    targets = np.array([place.get(name, -1) for name in index.label_names], np.int64)[index.labels]
    known = targets[val] >= 0
    if strangers := Counter(index.label_names[label] for label in index.labels[val[~known]]):
        listed = _some([f"{name!r} ({count:,})" for name, count in sorted(strangers.items())])
        if not known.any():
            raise InputError(
                f"None of the classes to score on, {listed}, is among the model's: "
                f"{_some([repr(name) for name in classes])}. Classes are matched by name."
            )
        tell(Note(f"Not scored, because the model has no such class: {listed}."))
    share = SharedArray.of
    return Dataset(index, classes, share(targets), share(train), share(val[known]), holdout)


def _some(names: Sequence[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
