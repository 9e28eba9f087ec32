"""Out-of-fold predictions from frozen features, and near-duplicates among those features.

An image is judged by a linear head that has seen neither it nor a copy of it, and so cannot have memorised
its label. It is cross-validation as in confident learning (Northcutt et al., 2021).
"""

import abc
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from abreast.data.rng import Ints, Purpose, hashes
from abreast.tasks.label_check import Label
from abreast.tasks.precision_recall import UNKNOWN

FOLDS = 5
MIN_EXAMPLES = 4  # of a class in the other folds. With fewer, a head doubts its labels for want of them
MAX_COMPONENTS = 256
MAX_EXACT_WIDTH = 2048  # of the features. The time of `eigh` grows with its cube
MIN_SIMILARITY = 0.8  # of near-duplicates

_BASIS_IMAGES = 1024
_WEIGHT_DECAY = 1.0  # against the summed loss, for features of unit length
_MAX_ITERATIONS = 60
_BLOCK_VALUES = 2**24  # the most scores or similarities that are held at once

Heartbeat = Callable[[], None]


class Projection:
    """The principal components of some images' features, which bound the cost of all that follows."""

    def __init__(self, features: Tensor) -> None:
        self._mean = features.mean(0)
        centred = features - self._mean
        basis = None
        if features.shape[1] > MAX_EXACT_WIDTH:  # the components are then sought in the span of some images
            basis = torch.linalg.qr(centred[:: -(-len(centred) // _BASIS_IMAGES)].T).Q
            centred = centred @ basis
        variances, axes = torch.linalg.eigh((centred.T @ centred).cpu().double() / len(features))
        axes = axes[:, -MAX_COMPONENTS:].to(features)
        self._axes: Tensor = axes if basis is None else basis @ axes
        variances = variances[-MAX_COMPONENTS:].to(features).clamp(min=0)
        self._length: Tensor = variances.sum().sqrt().clamp(min=1e-12)
        # The mean keeps components that are mere noise from being enlarged.
        mean_variance = variances.sum() / min(features.shape[1], MAX_COMPONENTS)
        self._spreads = (variances + mean_variance).sqrt().clamp(min=1e-12)

    def for_head(self, features: Tensor) -> Tensor:
        """Returns components whose mean squared length is 1."""
        return (features - self._mean) @ self._axes / self._length

    def for_matching(self, features: Tensor) -> Tensor:
        """Returns whitened unit vectors, in which an image's details count as much as its class."""
        return F.normalize((features - self._mean) @ self._axes / self._spreads)


class Matches(NamedTuple):
    queries: Ints
    nearest: Ints  # the position of each one's most similar candidate
    similarities: list[float]


def near_duplicates(queries: Tensor, candidates: Tensor | None, heartbeat: Heartbeat) -> Matches:
    """Finds the `queries` that have a near-duplicate among `candidates`, or else among the queries before."""
    others = queries if candidates is None else candidates
    best = torch.full((len(queries),), -1.0, device=queries.device)
    nearest = torch.zeros(len(queries), dtype=torch.int64, device=queries.device)
    side = int(_BLOCK_VALUES**0.5)
    for top, left in itertools.product(range(0, len(queries), side), range(0, len(others), side)):
        if candidates is None and left > top:
            continue
        block = slice(top, top + side)
        similarities = queries[block].float() @ others[left : left + side].float().T
        values, positions = (
            similarities.tril(-1) if candidates is None and left == top else similarities
        ).max(1)
        nearest[block] = torch.where(values > best[block], positions + left, nearest[block])
        best[block] = torch.maximum(values, best[block])
        heartbeat()
    found = (best >= MIN_SIMILARITY).nonzero()[:, 0]
    return Matches(found.cpu().numpy(), nearest[found].cpu().numpy(), best[found].clamp(max=1).tolist())


def assign_folds(groups: Ints, strata: Ints, copies: Matches) -> Ints:
    """Keeps each group and each set of near-duplicates in one fold, and spreads each stratum evenly.

    Where images are so alike that they form long chains, a set grows only to a fold's share of its stratum.
    Otherwise one fold would get a whole class, and no head could learn it.
    """
    distinct, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    limits = np.maximum(np.bincount(strata)[strata] // FOLDS, 2)
    parents = np.arange(len(distinct))

    def root(group: int) -> int:
        while parents[group] != group:
            parents[group] = parents[parents[group]]
            group = int(parents[group])
        return group

    for _, query, nearest in sorted(
        zip(copies.similarities, copies.queries, copies.nearest, strict=True), reverse=True
    ):
        one, other = root(groups[query]), root(groups[nearest])
        if one != other and sizes[one] + sizes[other] <= max(limits[query], limits[nearest]):
            parents[one] = other
            sizes[other] += sizes[one]
    roots = np.array([root(group) for group in groups.tolist()], np.int64)
    distinct_roots, firsts, joined = np.unique(roots, return_index=True, return_inverse=True)
    order = np.lexsort((hashes(Purpose.HOLDOUT, distinct[distinct_roots]), strata[firsts]))
    folds: Ints = (order.argsort() % FOLDS)[joined]
    return folds


class Head(abc.ABC):
    """Logistic regression for one kind of label."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names

    @abc.abstractmethod
    def examples(self, targets: Tensor) -> Tensor:
        """Counts the images of each class or tag."""

    @abc.abstractmethod
    def prior(self, shares: Tensor) -> Tensor:
        """Returns the logits that stand for these shares of the images."""

    @abc.abstractmethod
    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Returns the summed negative log-likelihood."""

    @abc.abstractmethod
    def judge(self, logits: Tensor, targets: Tensor, is_learnt: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the scores, which are NaN where no label `is_learnt`, and the likely targets."""

    @abc.abstractmethod
    def label(self, target: Tensor) -> Label: ...


class ClassHead(Head):
    def examples(self, targets: Tensor) -> Tensor:
        return targets.bincount(minlength=len(self.names))

    def prior(self, shares: Tensor) -> Tensor:
        return shares.log()

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(logits, targets, reduction="sum")

    def judge(self, logits: Tensor, targets: Tensor, is_learnt: Tensor) -> tuple[Tensor, Tensor]:
        """The score is the likeliest class's share of the probability that it and the label have together."""
        highest, likely = logits.max(1)
        scores = (highest - logits.gather(1, targets[:, None])[:, 0]).sigmoid()
        return scores.where(is_learnt[targets], torch.nan), likely

    def label(self, target: Tensor) -> Label:
        return self.names[int(target)]


class TagHead(Head):
    def examples(self, targets: Tensor) -> Tensor:
        return (targets == 1).sum(0)

    def prior(self, shares: Tensor) -> Tensor:
        return shares.logit()

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        positive, known = (targets == 1).float(), (targets != UNKNOWN).float()
        return F.binary_cross_entropy_with_logits(logits, positive, known, reduction="sum")

    def judge(self, logits: Tensor, targets: Tensor, is_learnt: Tensor) -> tuple[Tensor, Tensor]:
        """The score is the highest probability, over the tags, of the opposite of what the labels say."""
        is_judged = is_learnt & (targets != UNKNOWN)
        doubts = logits.where(targets == 0, -logits).sigmoid() * is_judged
        return doubts.amax(1).where(is_judged.any(1), torch.nan), targets.where(doubts <= 0.5, 1 - targets)

    def label(self, target: Tensor) -> Label:
        return [self.names[index] for index in (target == 1).nonzero()[:, 0].tolist()]


class Judged(NamedTuple):
    """What one head makes of some images that it was not fitted on. The tensors are on the CPU."""

    positions: Ints
    scores: Tensor  # over 0.5 where another label is likelier; NaN where the head cannot tell
    targets: Tensor
    likely: Tensor


def judge_out_of_fold(
    head: Head, features: Tensor, targets: Tensor, folds: Ints, heartbeat: Heartbeat
) -> Iterator[Judged]:
    """Yields every image once, a block at a time, unless all images are in one fold."""
    size = max(1, _BLOCK_VALUES // len(head.names))
    for fold in range(FOLDS):
        held_out, others = (
            torch.from_numpy(np.flatnonzero(is_in)) for is_in in (folds == fold, folds != fold)
        )
        if not (len(held_out) and len(others)):
            continue
        blocks = [(features[block], targets[block].to(features.device)) for block in others.split(size)]
        examples = head.examples(targets[others])
        weight, bias = _fit(head, blocks, ((examples + 0.5) / (len(others) + 1)).to(features), heartbeat)
        for block in held_out.split(size):
            logits = torch.addmm(bias, features[block], weight).cpu().double()
            scores, likely = head.judge(logits, targets[block], examples >= MIN_EXAMPLES)
            yield Judged(block.numpy(), scores, targets[block], likely)


def _fit(
    head: Head, blocks: list[tuple[Tensor, Tensor]], shares: Tensor, heartbeat: Heartbeat
) -> tuple[Tensor, Tensor]:
    """Returns the weight and the bias for these blocks of features and targets.

    The bias loses half of what it owes to the classes' `shares`. With all of it, rare classes would be
    doubted just for being rare, and with none, common ones for resembling a rare class.
    """
    images, prior = sum(len(features) for features, _ in blocks), head.prior(shares)
    weight = shares.new_zeros((blocks[0][0].shape[1], len(shares)), requires_grad=True)
    bias = torch.zeros_like(shares, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weight, bias], max_iter=_MAX_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    )

    def backward(loss: Tensor) -> float:
        (loss / images).backward()
        return loss.item() / images

    def closure() -> float:
        optimizer.zero_grad()
        total = backward(_WEIGHT_DECAY / 2 * weight.square().sum())
        for features, targets in blocks:
            total += backward(head.loss(torch.addmm(bias + prior, features, weight), targets))
            heartbeat()
        return total

    optimizer.step(closure)
    return weight.detach(), (bias + prior / 2).detach()
