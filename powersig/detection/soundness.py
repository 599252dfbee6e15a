"""Check that a detector from a file is well formed, so that no input can make it crash, hang or eat memory."""

import numpy as np

from powersig.detection.detector import Detector
from powersig.detection.scorers import Cascade, Kernel, Linear, Scaled, Scorer, Trees, Weighted
from powersig.trace import LABELS

# Scoring holds a few arrays of this many values for each row of a batch.
_MAX_WIDTH = 50_000
_MAX_COLUMNS = 5_000
_MAX_DEPTH = 500


def _require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(f"{what} malformed")


def check_detector(detector: Detector) -> None:
    """Raise ValueError unless all parts fit together."""
    labels, width = detector.labels, len(detector.columns)
    _require(len(set(labels)) == len(labels) >= 2 and set(labels) <= set(LABELS), "the labels are")
    _require(0 < width <= _MAX_COLUMNS and len(detector.features) <= _MAX_COLUMNS, "the columns are")
    _require(all(0 < len(each.times) + len(each.over) <= 100 for each in detector.columns), "the columns are")
    _require(_classes(detector.scorer, width) == len(labels) == len(detector.neighbourhoods), "the classifier is")
    for near in detector.neighbourhoods:
        shapes = near.scale.shape == (width,) and near.examples.shape == (len(near.workloads), width)
        sound = shapes and 0 < len(near.workloads) <= _MAX_WIDTH and near.limit > 0 and (near.scale > 0).all()
        _require(sound and max(map(len, near.workloads)) <= 1000, "the novelty check is")


def _classes(scorer: Scorer, width: int) -> int:
    """Check a scorer that gets `width` inputs, and count its classes."""
    match scorer:
        case Scaled(inputs, centre, scale, inner):
            _require(inputs.shape == centre.shape == scale.shape == (inputs.size,), "a scaler is")
            _require(inputs.size <= width and ((inputs >= 0) & (inputs < width) & (scale > 0)).all(), "a scaler is")
            return _classes(inner, inputs.size)
        case Linear(weights, bias):
            _require(bias.shape in ((1,), (3,)) and weights.shape == (len(bias), width), "a linear classifier is")
            return max(len(bias), 2)
        case Kernel(vectors, weights, bias, gamma):
            shapes = vectors.shape == (len(vectors), width) and weights.shape == (len(bias), len(vectors))
            _require(shapes and bias.shape in ((1,), (3,)) and len(vectors) <= _MAX_WIDTH and gamma > 0, "an SVM is")
            return max(len(bias), 2)
        case Weighted(weights, members):
            counts = {_classes(member, width) for member in members}
            _require(weights.shape == (len(members),) and len(counts) == 1, "a committee is")
            return counts.pop()
        case Cascade(split, first, second):
            _require(0 <= split <= 2 and _classes(first, width) == _classes(second, width) == 2, "a stage is")
            return 3
        case Trees():
            _check_trees(scorer, width)
            return len(scorer.bias)
    raise ValueError("a classifier is of no known kind")


def _check_trees(trees: Trees, width: int) -> None:
    count = len(trees.left)
    shapes = {array.shape for array in (trees.inputs, trees.thresholds, trees.left, trees.right)} == {(count,)}
    _require(shapes and trees.bias.shape in ((2,), (3,)) and trees.leaves.shape[1:] == trees.bias.shape, "a tree is")
    _require(trees.roots.ndim == 1 and 0 < len(trees.roots) <= _MAX_WIDTH, "a forest is")
    _require(trees.boosted or ((trees.leaves >= 0).all() and (trees.bias >= 0).all()), "a forest is")
    _require(((trees.inputs >= 0) & (trees.inputs < width)).all(), "a tree is")
    leaf = trees.left < 0
    _require(((trees.right[leaf] >= 0) & (trees.right[leaf] < len(trees.leaves))).all(), "a leaf is")
    # If every node is the child of one other at most, and no root is, then no path can loop.
    children = np.concatenate([trees.roots, trees.left[~leaf], trees.right[~leaf]])
    _require(np.array_equal(np.sort(children), np.arange(count)), "a tree is")
    level = trees.roots
    for _ in range(_MAX_DEPTH):
        level = level[~leaf[level]]
        level = np.concatenate([trees.left[level], trees.right[level]])
    _require(len(level) == 0, "a tree is too deep or")
