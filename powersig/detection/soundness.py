"""Check that a detector from a file is well formed, so that no input can make it crash, hang or eat memory."""

import numpy as np

from powersig.detection.detector import Detector
from powersig.detection.model import Model
from powersig.detection.scorers import Cascade, Gated, Kernel, Linear, Scaled, Scorer, Trees, Weighted
from powersig.features.rescue_rules import DIPS_SUFFIX
from powersig.features.structure import with_structure
from powersig.features.survey import SURVEY
from powersig.trace import LABELS

# Scoring holds a few arrays of this many values for each row of a batch.
_MAX_WIDTH = 50_000
_MAX_COLUMNS = 5_000
_MAX_DEPTH = 500
_MAX_PARTS = 200
_MAX_NAME = 1000


def _require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(f"{what} malformed")


def check_model(model: Model) -> None:
    """Raise ValueError unless all parts fit together."""
    if model.waveform:
        known = set(model.waveform.detector.features) <= set(with_structure(SURVEY).names)
        suits = (model.needs.feature_set.removesuffix(DIPS_SUFFIX), model.needs.sensor) == (SURVEY.name, "probe")
        _require(known and suits and isinstance(model.card.get("waveform"), dict), "the waveform part is")
        check_model(model.part_for())
    _require(model.card.get("evidence") == model.evidence, "the evidence is")
    _require(all(len(family) <= _MAX_NAME for family in model.families), "a family's name is")
    _require(0 < len(model.samples) <= 64, "the stored inputs are")
    scorers = [model.detector.scorer, *(other.gate for other in model.detector.lookalikes)]
    _require(sum(map(_parts, scorers)) <= _MAX_PARTS, "the classifier has too many parts or is")
    _check_detector(model.detector)


def _parts(scorer: Scorer) -> int:
    inner = (each for value in vars(scorer).values() for each in (value if isinstance(value, tuple) else (value,)))
    return 1 + sum(_parts(each) for each in inner if hasattr(each, "scores"))


def _check_detector(detector: Detector) -> None:
    labels, width = detector.labels, len(detector.columns)
    _require(len(set(labels)) == len(labels) >= 2 and set(labels) <= set(LABELS), "the labels are")
    _require(0 < width <= _MAX_COLUMNS and len(detector.features) <= _MAX_COLUMNS, "the columns are")
    _require(all(0 < len(each.times) + len(each.over) <= 100 for each in detector.columns), "the columns are")
    _require(_classes(detector.scorer, width) == len(labels), "the classifier is")
    _require(all(each.label in labels and _classes(each.gate, width) == 2 for each in detector.lookalikes), "a gate is")
    _require(len(detector.bars) in (0, len(labels)) and all(0 <= bar <= 1 for bar in detector.bars), "the bars are")
    if rescue := detector.rescue:
        rule = rescue.rule
        sound = rescue.scale.shape == (len(rule.signs),) and (rescue.scale > 0).all() and len(rule.columns) <= 100
        sound = sound and bool(rule.signs and rule.gates) and {"training", "inference"} <= set(labels)
        _require(sound and all(0 < len(c.times) + len(c.over) <= 100 for c in rule.columns), "the rescue rule is")
    known = [near.label for near in detector.neighbourhoods]
    _require(set(known) == set(labels) and len(known) <= _MAX_PARTS, "the novelty check is")
    for near in detector.neighbourhoods:
        shapes = near.scale.shape == (width,) and near.examples.shape == (len(near.workloads), width)
        sound = shapes and 0 < len(near.workloads) <= _MAX_WIDTH and near.limit > 0 and (near.scale > 0).all()
        _require(sound and max(map(len, near.workloads)) <= _MAX_NAME, "the novelty check is")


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
        case Gated(inner, gates, targets):
            count = _classes(inner, width)
            _require(all(_classes(gate, width) == 2 for gate in gates) and targets.shape == (len(gates),), "a gate is")
            _require(((targets >= 0) & (targets < count)).all(), "a gate is")
            return count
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
        if len(level) == 0:
            break
        level = level[~leaf[level]]
        level = np.concatenate([trees.left[level], trees.right[level]])
    _require(len(level) == 0, "a tree is too deep or")
