"""An index, divided into what is trained on and what is scored, with labels turned into targets."""

import bisect
import dataclasses
from collections.abc import Iterable, Iterator

import numpy as np

from abreast.data.boxes import settle_boxes
from abreast.data.damage import holding_problems
from abreast.data.draws import Floats, Ints, Purpose, uniforms
from abreast.data.index import Index
from abreast.data.item import Boxes, Item, Split, task_of
from abreast.data.listing import usable_items
from abreast.data.meanings import are_measurements, find_outputs, targets_for
from abreast.data.passwords import without_passwords
from abreast.errors import InputError
from abreast.events import Listener, Note
from abreast.hardware.shared_memory import SharedArray
from abreast.outputs import Outputs
from abreast.recipe import Recipe
from abreast.selection import Selection

DEFAULT_HOLDOUT = 0.2
ENOUGH_TO_SCORE = 10_000  # the default holdout of a large data set stops growing here


@dataclasses.dataclass(frozen=True)
class Dataset:
    index: Index
    outputs: Outputs
    # Each row's place in the classes or -1; or each row's values; or each box's place in the classes.
    targets: SharedArray
    train: SharedArray  # rows of the index
    val: SharedArray
    holdout: float = 0.0

    def boxes(self, row: int) -> Floats:
        """A line for each: left, top, right, bottom, class, and whether it is a crowd."""
        records = self.index.records
        # numpy's own search would first copy the whole column.
        start, stop = (bisect.bisect_left(records[:, 0], edge) for edge in (row, row + 1))
        own, classes = records[start:stop], self.targets.array[start:stop]
        return np.column_stack([own[:, 2:6], classes, own[:, 6]])[classes >= 0]


def for_training(
    selection: Selection,
    holdout: float | None,
    tell: Listener,
    *,
    strict: bool = True,
    outputs: Outputs | None = None,
) -> Dataset:
    """Validates on `val`; else on DATA's validation split; else on its test split; else on a holdout.

    Unless it is `strict`, no amount of damage is too much. `outputs` are those of a model that exists.
    """
    listen, problems = holding_problems(tell)
    index = Index(_both_sides(selection, listen, strict))
    if not selection.wanted_task and are_measurements(index):
        tell(Note("The labels are numbers with fractions, so they are regressed. --task classify says no."))
        as_numbers = dataclasses.replace(selection, task="regress")
        return for_training(as_numbers, holdout, tell, strict=strict, outputs=outputs)
    for problem in problems:
        tell(problem)
    train = np.flatnonzero(index.splits <= Split.TRAIN)
    if not len(train):
        data = without_passwords(selection.data)
        raise InputError(f"{data} has a validation or test split, but no training split. Add a train split.")
    scored = _scoring_rows(index)
    if len(scored):
        holdout = 0.0
        _check_groups(index, train, scored, selection.group_by)
    else:
        if holdout is None:
            holdout = min(DEFAULT_HOLDOUT, float(f"{ENOUGH_TO_SCORE / len(train):.1g}"))
        train, scored = _hold_out(index, train, holdout)
    outputs = outputs or find_outputs(index, train, selection, tell)
    return _dataset(index, outputs, train, scored, tell, holdout)


def for_scoring(selection: Selection, outputs: Outputs, tell: Listener) -> Dataset:
    """DATA's validation split; else its test split; else all of it."""
    index = Index(usable_items(selection, "data", tell, strict=True))
    rows = _scoring_rows(index)
    return _dataset(index, outputs, rows[:0], rows if len(rows) else np.arange(len(index)), tell)


def for_rescoring(recipe: Recipe, outputs: Outputs, tell: Listener) -> Dataset:
    """The images that a run was validated on."""
    if not recipe.data:
        raise InputError(
            "The run's weights were imported. Name some images to score on: abreast eval RUN DATA."
        )
    dataset = for_training(recipe, recipe.holdout, tell, outputs=outputs)
    if not len(dataset.val.array):
        raise InputError("The run has no validation images. Name some to score on: abreast eval RUN DATA.")
    return dataset


def for_predicting(items: Iterable[Item], task: str, outputs: Outputs) -> Dataset:
    """Whatever targets they have are dropped."""
    bare = (item._replace(target=Boxes() if task == "detect" else "") for item in items)
    # Boxes are given in an image's own pixels, so its size must be known.
    index = Index(settle_boxes(bare, "upright", lambda _: None) if task == "detect" else bare)
    rows, share = np.arange(len(index)), SharedArray.of
    return Dataset(index, outputs, share(np.full_like(rows, -1)), share(rows[:0]), share(rows))


def _both_sides(selection: Selection, tell: Listener, strict: bool) -> Iterator[Item]:
    if not selection.val:
        yield from usable_items(selection, "data", tell, strict)
        return
    for item in usable_items(selection, "data", tell, strict):
        if item.split <= Split.TRAIN:
            yield item
    selection = dataclasses.replace(selection, task=task_of(item.target))
    yield from _as_validation(usable_items(selection, "val", tell, strict))


def _as_validation(source: Iterable[Item]) -> Iterator[Item]:
    items = list(source)
    present = {item.split for item in items}
    wanted = next(({split} for split in (Split.VAL, Split.TEST) if split in present), present)
    yield from (item._replace(split=Split.VAL) for item in items if item.split in wanted)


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
        lowest, highest = np.ones(labels.max() + 1), np.zeros(labels.max() + 1)
        np.minimum.at(lowest, labels, lots)
        np.maximum.at(highest, labels, lots)
        held |= np.isin(lots, lowest)
        held &= ~np.isin(lots, highest)
    return rows[~held], rows[held]


def _dataset(
    index: Index, outputs: Outputs, train: Ints, val: Ints, tell: Listener, holdout: float = 0.0
) -> Dataset:
    targets, val = targets_for(index, outputs, val, tell)
    return Dataset(
        index, outputs, SharedArray.of(targets), SharedArray.of(train), SharedArray.of(val), holdout
    )
