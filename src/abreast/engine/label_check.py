"""Checks a data set's labels, and looks for near-duplicates across its splits, from frozen features."""

import itertools
import time
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from abreast.config.errors import InputError
from abreast.config.recipe import Recipe
from abreast.data.audit import copy_at, split_name
from abreast.data.item import Split
from abreast.data.loader import Loader
from abreast.data.rng import Ints, Purpose, hashes
from abreast.engine.context import ReplicaContext
from abreast.engine.features import RowFeatures, features_of_rows
from abreast.engine.prepared_model import PreparedModel
from abreast.runs.events import Preparing
from abreast.tasks.label_check import Duplicate, LabelCheck, Suspect
from abreast.tasks.out_of_fold import (
    ClassHead,
    Projection,
    TagHead,
    assign_folds,
    judge_out_of_fold,
    near_duplicates,
)

# A larger data set is cross-validated in random parts, so that memory is bounded and time is linear.
MAX_PART_IMAGES, MAX_PART_VALUES = 50_000, 2**27


class LabelChecker:
    """All replicas call it together. They share the backbone's work, and each does all of the rest."""

    def __init__(self, context: ReplicaContext, recipe: Recipe, model: PreparedModel, loader: Loader) -> None:
        if not model.backbone:
            raise InputError(
                "The model is not a backbone followed by one classifier, so it has no features to compare. "
                "Name another model with `abreast eval RUN --suspects --features MODEL`."
            )
        self._width = model.backbone.example_features[0].numel()
        self._context = context
        self._recipe = recipe
        self._model = model
        self._loader = loader
        self._dataset = loader.dataset
        self._splits = loader.dataset.splits
        names = loader.dataset.outputs.classes
        self._head = ClassHead(names) if loader.dataset.label_type.one_class_per_image else TagHead(names)
        self._beat = context.group.heartbeat.beat

    def check(self, rows: Ints, seconds: float) -> LabelCheck:
        """Checks as many of the `rows` as it can get the features of in so many `seconds`."""
        projection, suspects, checked, labelled, skipped = None, [], 0, 0, 0
        seen_rows, seen_vectors = [], []
        for part, features, left_out in self._parts(rows, time.monotonic() + seconds):
            skipped += left_out
            projection = projection or Projection(features)
            vectors = projection.for_matching(features)
            seen_rows.append(part)
            seen_vectors.append(vectors.half())
            has_label = self._has_label(part)
            labelled += int(has_label.sum())
            kept = np.flatnonzero(has_label).tolist()
            for images, found in self._judge(part[kept], projection.for_head(features[kept]), vectors[kept]):
                checked += images
                suspects += found
        suspects.sort(key=lambda suspect: (-suspect.score, suspect.row))
        duplicates = list(self._duplicates(np.concatenate(seen_rows), torch.cat(seen_vectors)))
        duplicates.sort(key=lambda duplicate: (-duplicate.similarity, duplicate.rows))
        return LabelCheck(checked, labelled - checked, suspects, duplicates, skipped)

    def _parts(self, rows: Ints, deadline: float) -> Iterator[RowFeatures]:
        """Yields the readable rows of each part, with their features."""
        context, done = self._context, 0

        def report_progress(images: int, _: int) -> None:
            if context.group.is_local_rank0:
                context.emit(Preparing("checking labels", done + images, len(rows)))

        shuffled = rows[hashes(Purpose.HOLDOUT, rows).argsort()]
        part_size = max(1, min(MAX_PART_IMAGES, MAX_PART_VALUES // self._width))
        for part in np.array_split(shuffled, -(-len(rows) // part_size)):
            readable, features, skipped = features_of_rows(
                context, self._recipe, self._model, self._loader, np.sort(part), report_progress, deadline
            )
            if not features.isfinite().all():
                raise InputError("The backbone's features are not finite, so the labels cannot be checked.")
            done += len(part)
            yield RowFeatures(readable, features.flatten(1).float(), skipped)

    def _has_label(self, rows: Ints) -> NDArray[np.bool_]:
        """A class that the model lacks, or the placeholder of a withheld label, is encoded as negative."""
        known: NDArray[np.bool_] = self._dataset.targets.array[rows].reshape(len(rows), -1).max(1) >= 0
        return known

    def _judge(self, rows: Ints, features: Tensor, vectors: Tensor) -> Iterator[tuple[int, list[Suspect]]]:
        """Yields, for each block of images, how many could be checked and the suspects among those."""
        if not len(rows):
            return
        index = self._dataset.index
        groups = index.keys[rows] if self._recipe.data.group_by else rows
        copies = near_duplicates(vectors, None, self._beat)
        folds = assign_folds(groups, index.label_type.strata(index, rows), copies)
        targets = torch.from_numpy(self._dataset.targets.array[rows])
        for judged in judge_out_of_fold(self._head, features, targets, folds, self._beat):
            found = []
            for each in (judged.scores > 0.5).nonzero()[:, 0].tolist():
                row, score = int(rows[judged.positions[each]]), float(judged.scores[each])
                label, likely = self._head.label(judged.targets[each]), self._head.label(judged.likely[each])
                found.append(
                    Suspect(row, index.name(row), split_name(self._splits[row]), label, likely, score)
                )
            yield int(judged.scores.isfinite().sum()), found

    def _duplicates(self, rows: Ints, vectors: Tensor) -> Iterator[Duplicate]:
        index, splits = self._dataset.index, self._splits
        for earlier, later in itertools.combinations((Split.TRAIN, Split.VAL, Split.TEST), 2):
            originals, queries = (np.flatnonzero(splits[rows] == split) for split in (earlier, later))
            matches = near_duplicates(vectors[queries.tolist()], vectors[originals.tolist()], self._beat)
            for query, nearest, similarity in zip(*matches, strict=True):
                one, other = int(rows[queries[query]]), int(rows[originals[nearest]])
                copies = copy_at(index, one, splits), copy_at(index, other, splits)
                yield Duplicate((one, other), copies, round(similarity, 3))
