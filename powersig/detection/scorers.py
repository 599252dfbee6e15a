"""Fitted classifiers as plain arrays, which is how a model file holds them.

A scorer maps rows of inputs to one score for each class. The softmax of the scores gives probabilities.
"""

from itertools import combinations
from typing import Any, Protocol, runtime_checkable

import msgspec
import numpy as np

from powersig.dsp.compiled import compiled
from powersig.trace import Floats

# Not `NDArray`, which from NumPy 2.5 on is an alias that reaches the codec unwrapped, and so unlike itself.
Integers = np.ndarray[Any, np.dtype[np.int64]]

_PROBABILITY_FLOOR = 1e-3


@runtime_checkable
class ClassScorer(Protocol):
    def scores(self, rows: Floats) -> Floats:
        """One row of class scores for each row of inputs."""


class StoredScorer(msgspec.Struct, frozen=True):
    """The tags and the field names of its subclasses are the file format. Add to them, and never change one."""


def log_softmax(scores: Floats) -> Floats:
    return np.asarray(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True))


def softmax(scores: Floats) -> Floats:
    return np.exp(log_softmax(scores))


def scores_from_probabilities(probabilities: Floats) -> Floats:
    """Scores that stay finite where a forest is unanimous."""
    return np.asarray(np.log(probabilities + _PROBABILITY_FLOOR))


def per_class(margins: Floats) -> Floats:
    """Write a two-class margin as two scores. More classes have one each already."""
    margins = margins.reshape(len(margins), -1)
    return np.concatenate([np.zeros_like(margins), margins], axis=1) if margins.shape[1] == 1 else margins


def squared_distances(rows: Floats, others: Floats) -> Floats:
    return np.asarray(np.maximum(np.vecdot(rows, rows)[:, None] + np.vecdot(others, others) - 2 * rows @ others.T, 0))


class Scaled(StoredScorer, frozen=True, tag="scaled"):
    """Another scorer, on some of the inputs after standardising them."""

    inputs: Integers
    centre: Floats
    scale: Floats
    scorer: ClassScorer

    def scores(self, rows: Floats) -> Floats:
        return self.scorer.scores((rows[:, self.inputs] - self.centre) / self.scale)


class Linear(StoredScorer, frozen=True, tag="linear"):
    """A linear classifier, with a row of `weights` for each margin."""

    weights: Floats
    bias: Floats

    def scores(self, rows: Floats) -> Floats:
        return per_class(rows @ self.weights.T + self.bias)


class KernelMachine(StoredScorer, frozen=True, tag="kernel"):
    """A support vector machine with a Gaussian kernel, with a row of `weights` for each pair of classes.

    A pair's margin is positive for its second class. More than two classes vote, as in scikit-learn.
    """

    vectors: Floats
    weights: Floats
    bias: Floats
    gamma: float

    def scores(self, rows: Floats) -> Floats:
        margins = np.exp(-self.gamma * squared_distances(rows, self.vectors)) @ self.weights.T + self.bias
        if margins.shape[1] == 1:
            return per_class(margins)
        votes, sums = np.zeros((2, len(rows), 3))
        for margin, (first, second) in zip(margins.T, combinations(range(3), 2), strict=True):
            votes[:, first] += margin <= 0
            votes[:, second] += margin > 0
            sums[:, first] -= margin
            sums[:, second] += margin
        return np.asarray(votes + sums / (3 * (np.abs(sums) + 1)))


class Trees(StoredScorer, frozen=True, tag="trees"):
    """Decision trees with their nodes in shared arrays. A row goes `left` if its input is at most the threshold.

    A leaf has -1 for `left`, and `right` names its row of `leaves`. The leaves that a row reaches add up, with `bias`,
    to probabilities, or if `boosted` to scores.
    """

    roots: Integers
    inputs: Integers
    thresholds: Floats
    left: Integers
    right: Integers
    leaves: Floats
    bias: Floats
    boosted: bool

    def scores(self, rows: Floats) -> Floats:
        # Both libraries split on single precision.
        single = np.ascontiguousarray(rows, np.float32)
        total = _leaf_sums(single, self.roots, self.inputs, self.thresholds, self.left, self.right, self.leaves)
        total += self.bias
        return scores_from_probabilities(softmax(total) if self.boosted else total)

    def times_odds(self, factor: float) -> "Trees":
        """Boosted trees for two classes, with the odds of the second multiplied."""
        return msgspec.structs.replace(self, bias=self.bias + np.log([1, factor]))


@compiled
def _leaf_sums(
    rows: Floats, roots: Integers, inputs: Integers, thresholds: Floats, left: Integers, right: Integers, leaves: Floats
) -> Floats:
    """A file's trees were checked on loading, so every path ends and no index is out of range."""
    sums = np.zeros((len(rows), leaves.shape[1]))
    for root in roots:
        for n in range(len(rows)):
            node = root
            while left[node] >= 0:
                node = left[node] if rows[n, inputs[node]] <= thresholds[node] else right[node]
            for k in range(leaves.shape[1]):
                sums[n, k] += leaves[right[node], k]
    return sums


class Weighted(StoredScorer, frozen=True, tag="weighted"):
    """The weighted sum of other scorers. With one member, the weight is an inverse temperature."""

    weights: Floats
    members: tuple[ClassScorer, ...]

    def scores(self, rows: Floats) -> Floats:
        return np.asarray(sum(w * member.scores(rows) for w, member in zip(self.weights, self.members, strict=True)))


class Cascade(StoredScorer, frozen=True, tag="cascade"):
    """Two stages for three classes. `first` scores the others against the class at `split`; `second` divides them.

    Stages that weigh their two sides alike are `balanced`: their probabilities multiply, and the others, being two
    classes, get twice the weight. Otherwise each stage decides in turn, as in the paper.
    """

    split: int
    first: ClassScorer
    second: ClassScorer
    balanced: bool

    def scores(self, rows: Floats) -> Floats:
        first, second = log_softmax(self.first.scores(rows)), log_softmax(self.second.scores(rows))
        others = second + first[:, :1] + (np.log(2) if self.balanced else -second.max(axis=1, keepdims=True))
        return np.concatenate([others[:, : self.split], first[:, 1:], others[:, self.split :]], axis=1)


class Gated(StoredScorer, frozen=True, tag="gated"):
    """A scorer, and two-class gates that each know one further form of a class. `targets` names each one's class.

    Each form counts for as much as one of the scorer's own classes.
    """

    scorer: ClassScorer
    gates: tuple[ClassScorer, ...]
    targets: Integers

    def scores(self, rows: Floats) -> Floats:
        scores = log_softmax(self.scorer.scores(rows))
        for gate, target in zip(self.gates, self.targets, strict=True):
            against, found = gate.scores(rows).T
            scores[:, target] = np.logaddexp(scores[:, target], found - against - np.log(scores.shape[1]))
        return scores
