"""An index, divided into what is trained on and what is scored, with labels turned into targets."""

import dataclasses
import itertools
import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from abreast.data.damage import check_damage
from abreast.data.draws import Ints, Purpose, uniforms
from abreast.data.index import Index
from abreast.data.item import Item, Place, Split
from abreast.data.layout import is_image
from abreast.data.passwords import without_passwords
from abreast.data.sources.catalogue import read_source
from abreast.data.sources.folder import file_paths
from abreast.data.sources.reading import Reading
from abreast.errors import InputError
from abreast.events import Event, Listener, Note, Problem, Working
from abreast.hardware.shared_memory import SharedArray
from abreast.recipe import Recipe, Selection

DEFAULT_HOLDOUT = 0.2
ENOUGH_TO_SCORE = 10_000  # the default holdout of a large data set stops growing here


@dataclasses.dataclass(frozen=True)
class Dataset:
    index: Index
    classes: tuple[str, ...]
    targets: SharedArray  # for each row of the index, its place in `classes`, or -1
    train: SharedArray  # rows of the index
    val: SharedArray
    holdout: float = 0.0


def for_training(
    selection: Selection, holdout: float | None, tell: Listener, *, strict: bool = True
) -> Dataset:
    """Validates on `val`; else on DATA's validation split; else on its test split; else on a holdout.

    Unless it is `strict`, no amount of damage is too much.
    """
    data = without_passwords(selection.data)
    items = _usable(selection, "data", tell, strict)
    if selection.val:
        items = itertools.chain(
            (item for item in items if item.split <= Split.TRAIN),
            _as_validation(_usable(selection, "val", tell, strict)),
        )
    index = Index(items)
    train = np.flatnonzero(index.splits <= Split.TRAIN)
    if not len(train):
        raise InputError(f"{data} has a validation or test split, but no training split. Add a train split.")
    classes = _in_order([index.label_names[label] for label in np.unique(index.labels[train])], tell)
    if len(classes) < 2:
        raise InputError(
            f"{data} has only one class to train on, {classes[0]!r}. A classifier needs at least two: "
            "give a folder that has one subfolder for each class, or a table with a column of labels."
        )
    scored = _scoring_rows(index)
    if len(scored):
        holdout = 0.0
        _check_groups(index, train, scored, selection.group_by)
    else:
        if holdout is None:
            holdout = min(DEFAULT_HOLDOUT, float(f"{ENOUGH_TO_SCORE / len(train):.1g}"))
        train, scored = _hold_out(index, train, holdout)
    return _dataset(index, classes, train, scored, tell, holdout)


def for_scoring(selection: Selection, classes: Sequence[str], tell: Listener) -> Dataset:
    """DATA's validation split; else its test split; else all of it."""
    index = Index(_usable(selection, "data", tell, strict=True))
    rows = _scoring_rows(index)
    return _dataset(index, tuple(classes), rows[:0], rows if len(rows) else np.arange(len(index)), tell)


def for_rescoring(recipe: Recipe, classes: Sequence[str], tell: Listener) -> Dataset:
    """The images that a run was validated on."""
    split = for_training(recipe, recipe.holdout, tell)
    rows = split.val.array
    if not len(rows):
        raise InputError("The run has no validation images. Name some to score on: abreast eval RUN DATA.")
    return _dataset(split.index, tuple(classes), rows[:0], rows, tell)


def for_predicting(paths: Sequence[str], classes: Sequence[str]) -> Dataset:
    def items() -> Iterator[Item]:
        for given in paths:
            if not os.path.exists(given):
                raise InputError(f"{given} does not exist. Give image files, or folders of them.")
            files = [given]
            if os.path.isdir(given):
                files = [str(Path(given, inside)) for inside in file_paths(Path(given)) if is_image(inside)]
            if not files:
                raise InputError(f"{given} holds no images.")
            yield from (Item(file, Place(file)) for file in files)

    index = Index(items())
    rows = np.arange(len(index))
    share = SharedArray.of
    return Dataset(index, tuple(classes), share(np.full_like(rows, -1)), share(rows[:0]), share(rows))


def _usable(selection: Selection, role: str, tell: Listener, strict: bool) -> Iterator[Item]:
    data, said = getattr(selection, role), set()

    def tell_once(event: Event) -> None:  # what holds of one shard holds of them all
        if not isinstance(event, Note) or event not in said:
            tell(event)
        if isinstance(event, Note):
            said.add(event)

    damaged, unlabelled, count, due = [], [], 0, time.monotonic() + 1
    for count, item in enumerate(read_source(data, Reading(selection, tell_once), role), 1):
        if item.damage:
            damaged.append(Problem(item.name, item.damage))
        elif item.label:
            yield item
        else:
            unlabelled.append(item.name)
        if not count % 64 and time.monotonic() > due:
            due = time.monotonic() + 0.25
            tell(Working("listing images", count))
    if damaged and (strict or len(damaged) == count):
        check_damage(len(damaged), count, damaged[0])
    if len(damaged) + len(unlabelled) == count:
        what = f"{len(unlabelled):,} images, but none has a class" if unlabelled else "no images"
        raise InputError(
            f"{without_passwords(data)} holds {what}. Give a folder that has one subfolder of images for "
            "each class, or a table of images and labels."
        )
    for problem in itertools.chain(damaged, (Problem(name, "it has no class") for name in unlabelled)):
        tell(problem)


def _as_validation(source: Iterable[Item]) -> Iterator[Item]:
    items = list(source)
    present = {item.split for item in items}
    wanted = next(({split} for split in (Split.VAL, Split.TEST) if split in present), present)
    yield from (item._replace(split=Split.VAL) for item in items if item.split in wanted)


def _in_order(names: list[str], tell: Listener) -> tuple[str, ...]:
    """Classes that are all numbers go by value, so that class 10 is the model's output 10."""
    spellings = Counter(name.casefold() for name in names)
    if alike := sorted((name for name in names if spellings[name.casefold()] > 1), key=str.casefold):
        tell(Note(f"These differ only in case, and are taken as different classes: {_some(alike)}."))
    by_value = all(name.isdecimal() for name in names)
    return tuple(sorted(names, key=lambda name: (len(name) * by_value, name)))


def _scoring_rows(index: Index) -> Ints:
    rows = np.flatnonzero(index.splits == Split.VAL)
    return rows if len(rows) else np.flatnonzero(index.splits == Split.TEST)


def _check_groups(index: Index, train: Ints, scored: Ints, column: str) -> None:
    leaked = scored[np.isin(index.keys[scored], index.keys[train])] if column else scored[:0]
    if len(leaked):
        raise InputError(
            f"The given split has the same {column} on both sides: {len(leaked):,} validation images are "
            f"affected, such as {index.name(leaked[0])}. Mend the split, or leave it out to have one made."
        )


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
