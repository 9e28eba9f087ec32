"""How well scores rank the images that have a label above the rest, and where to draw the line."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from abreast.data.draws import Floats

MOST_LISTED_CLASSES = 200  # beyond that, every image's scores would be too many to gather at each scoring

Flags = NDArray[np.bool_]


class Ranking(NamedTuple):
    """For each score that occurs, from the highest down: what comes of taking all images from it up."""

    thresholds: Floats  # halfway to the next score, so that rounding moves no image across
    precision: Floats
    recall: Floats

    @classmethod
    def of(cls, scores: Floats, truth: Flags) -> "Ranking":
        """Some of `truth` must hold."""
        order = np.argsort(-np.nan_to_num(scores), kind="stable")
        ranked, hits = np.nan_to_num(scores[order]), truth[order].cumsum()
        ends = np.flatnonzero(np.diff(ranked, append=-np.inf))
        halfway = (ranked[ends] + np.append(ranked[ends[1:]], 0)) / 2
        return cls(halfway, hits[ends] / (ends + 1), hits[ends] / hits[-1])

    @property
    def average_precision(self) -> float:
        """Without interpolation, as scikit-learn has it."""
        return float(np.diff(self.recall, prepend=0) @ self.precision)

    @property
    def best_threshold(self) -> float:
        return float(self.thresholds[f1(self.precision, self.recall).argmax()])


def f1(precision: Floats, recall: Floats) -> Floats:
    scores: Floats = 2 * precision * recall / np.maximum(precision + recall, 1e-300)
    return scores


def rates(hits: NDArray[Any], given: NDArray[Any], true: NDArray[Any]) -> dict[str, Floats]:
    """From counts of images, for each class. A class that is never given has a precision of 0."""
    precision, recall = hits / np.maximum(given, 1), hits / np.maximum(true, 1)
    return {"precision": precision, "recall": recall, "f1": f1(precision, recall)}
