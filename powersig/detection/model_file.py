"""The model file: one JSON document, safe to open whoever made it. docs/stored-files.md describes it.

Decoding builds only the class that the caller asks for and the stored scorers, so a file cannot name code. What
is read is checked to be well formed, so that no input can make it crash, hang or eat memory.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import msgspec
import numpy as np

from powersig.corpus.sources import SHIPPED_MODEL
from powersig.detection import scorers
from powersig.detection.model import Detector, Model, Needs
from powersig.detection.novelty import Neighbourhood
from powersig.detection.rules import GateRule, NoiseRule, Rescue, ThresholdRule, in_order
from powersig.detection.scorers import ClassScorer, Integers
from powersig.errors import InputError
from powersig.features.feature_set import Column, FeatureChoice, FeatureSet
from powersig.features.registry import get_feature_set
from powersig.features.rescue_rules import DIPS_SUFFIX
from powersig.features.structure import with_structure
from powersig.features.survey import SURVEY
from powersig.formats.document import DocumentKind
from powersig.trace import LABELS, Evidence, Floats

ModelChoice = Model | str | os.PathLike[str] | None

MODEL_FILE = DocumentKind("model", 2, "train")
# The last digits of its answers depend on the processor, so a model that was read keeps those of its file, and with
# them its hash. They are no field, so that a changed copy does not inherit them.
_AS_READ = "_answers_as_read"
_PART: dict[str, Any] = {"needs": Needs, "evidence": Evidence, "families": tuple[str, ...], "samples": Floats}
_SCORERS = {kind.__struct_config__.tag: kind for kind in scorers.StoredScorer.__subclasses__()}
# Scoring holds a few arrays of this many values for each row of a batch.
_MAX_WIDTH = 50_000
_MAX_COLUMNS = 5_000
_MAX_DEPTH = 500
_MAX_PARTS = 200
_MAX_NAME = 1000
_MAX_VALUE = 1e100  # so that a sum of squares stays finite


def load_model(path: str | os.PathLike[str] | None = None) -> Model:
    """Read a model, and check that it is whole and still gives the answers that it gave when it was saved.

    Parameters
    ----------
    path : str or path-like, optional
        A file that `train` or `save_model` wrote. By default, or as "shipped", it is the installed model.

    Returns
    -------
    Model

    Examples
    --------
    >>> load_model().needs.feature_set
    'survey'
    """
    return _shipped() if path is None or is_shipped(path) else _read(path, is_own=False)


def is_shipped(model: ModelChoice) -> bool:
    """Whether it is the word for the installed model. A file of that name is ./shipped."""
    return isinstance(model, str) and model == "shipped"


def save_model(model: Model, path: str | os.PathLike[str]) -> None:
    """Write a model atomically. One that was loaded is written with the very same bytes.

    Parameters
    ----------
    model : Model
        The `.model` of what `train` or `harden` returns, or a loaded one.
    path : str or path-like
        The file to write. If it exists, it has to be a model.

    Examples
    --------
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save_model(load_model(), f"{folder}/model.json")
    """
    MODEL_FILE.save(path, model_bytes(model))


def open_model(model: ModelChoice, feature_set: FeatureChoice | None) -> tuple[Model, FeatureSet]:
    """Load a model, by default the shipped one, and find the features that it needs."""
    given = None if feature_set is None else get_feature_set(feature_set)
    if isinstance(model, Model):
        return model, model.feature_set(given)
    loaded = load_model(model)
    try:
        return loaded, loaded.feature_set(given)
    except InputError as error:
        raise InputError(model or "the shipped model", error.cause, error.mend) from error


@dataclass(frozen=True)
class _StoredDetector:
    """A `Detector` as the file holds it, with a key for each kind of rule."""

    labels: tuple[str, ...]
    columns: tuple[Column, ...]
    scorer: ClassScorer
    neighbourhoods: tuple[Neighbourhood, ...]
    lookalikes: tuple[GateRule, ...]
    ai_can_be_noise: bool
    rescue: Rescue | None = None
    bars: tuple[float, ...] = ()

    @classmethod
    def of(cls, own: Detector) -> "_StoredDetector":
        gates = tuple(rule for rule in own.rules if isinstance(rule, GateRule))
        bars = next((rule.thresholds for rule in own.rules if isinstance(rule, ThresholdRule)), ())
        can_be_noise = not any(isinstance(rule, NoiseRule) for rule in own.rules)
        return cls(own.labels, own.columns, own.scorer, own.neighbourhoods, gates, can_be_noise, own.rescue, bars)

    def detector(self) -> Detector:
        threshold = ThresholdRule(self.bars) if self.bars else None
        rules = in_order(self.rescue, threshold, *self.lookalikes, None if self.ai_can_be_noise else NoiseRule())
        return Detector(self.labels, self.columns, self.scorer, self.neighbourhoods, rules)


def model_bytes(model: Model) -> bytes:
    """The content of a model's file, in the oldest version that holds it."""
    body: dict[str, Any] = {"card": model.card, **_encode_part(model)}
    if model.waveform:
        body["waveform"] = {key: value for key, value in _encode_part(model.waveform).items() if key != "needs"}
    kind = MODEL_FILE if model.waveform or "bars" in body["detector"] else replace(MODEL_FILE, version=1)
    return kind.encode({**body, "answers": vars(model).get(_AS_READ) or _answers(model)})


def _encode_part(model: Model) -> dict[str, Any]:
    detector = encode(_StoredDetector.of(model.detector))
    # The first files have none of these keys, and keep their bytes.
    later = {"bars": [detector], "only": detector["lookalikes"], "is_measured": detector["neighbourhoods"]}
    for key, holders in later.items():
        for holder in (each for each in holders if not each.get(key)):
            holder.pop(key, None)
    return {"detector": detector} | {key: encode(vars(model)[key]) for key in _PART}


def _decode_part(body: Mapping[str, Any]) -> Model:
    stored, card = decode(_StoredDetector, body["detector"]), decode(dict[str, Any], body["card"])
    model = Model(stored.detector(), card=card, **{key: decode(kind, body[key]) for key, kind in _PART.items()})
    _require(card.get("evidence") == model.evidence, "the evidence is")
    _require(all(len(family) <= _MAX_NAME for family in model.families), "a family's name is")
    _require(0 < len(model.samples) <= 64, "the stored inputs are")
    _check_detector(stored)
    return model


@cache
def _shipped() -> Model:
    return _read(SHIPPED_MODEL, is_own=True)


def _read(path: str | os.PathLike[str], *, is_own: bool) -> Model:
    with MODEL_FILE.opened(path, is_own=is_own) as body:
        model = _decode_part(body)
        if body.get("waveform") is not None:
            part = _decode_part({**body["waveform"], "needs": body["needs"], "card": model.card["waveform"]})
            suits = (model.needs.feature_set.removesuffix(DIPS_SUFFIX), model.needs.sensor) == (SURVEY.name, "probe")
            _require(suits and set(part.detector.features) <= set(with_structure(SURVEY).names), "the waveform part is")
            model = model.with_waveform(part)
        with np.errstate(all="ignore"):
            found, stored = np.array(_answers(model)), np.array(body["answers"], float)
        if found.shape != stored.shape or not np.allclose(found, stored, atol=1e-5):
            raise ValueError("it no longer gives its stored answers")
        vars(model)[_AS_READ] = body["answers"]
    return model


def _answers(model: Model) -> list[list[float]]:
    # The samples may hold more of a corpus's features than the detector takes. Any numbers serve for this check.
    parts = ((each.detector, each.samples) for each in (model, model.waveform) if each)
    found = (detector.predict(detector.features, rows[:, : len(detector.features)]) for detector, rows in parts)
    answers: list[list[float]] = np.vstack([np.c_[each.probabilities, each.novelty] for each in found]).tolist()
    return answers


def encode(value: Any) -> Any:
    """Make JSON values of a dataclass or a scorer, and all that it holds."""
    return msgspec.to_builtins(value, enc_hook=_array_to_list)


def _array_to_list(value: Any) -> Any:
    if hasattr(value, "estimator"):
        cause = f"a {type(value.estimator).__name__} can be evaluated, but not saved without pickle"
        mend = "Use a linear classifier, an RBF SVC, a tree, a forest or XGBoost, alone or after a StandardScaler"
        raise InputError("--recipe", cause, mend)
    return value.tolist()


def decode(kind: Any, value: Any) -> Any:
    """Build a value of a type from JSON values. Call it within `DocumentKind.opened`, which reports any misfit."""
    return msgspec.convert(value, kind, dec_hook=_scorer_or_array)


def _scorer_or_array(kind: Any, value: Any) -> Any:
    if kind is ClassScorer:
        return decode(_SCORERS[value["type"]], value)
    array = np.array(value, np.int64 if kind == Integers else np.float64)
    if not 0 < array.ndim <= 2 or not (np.abs(array) < _MAX_VALUE).all():
        raise ValueError("expected a vector or a matrix of finite numbers")
    return array


def _require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(f"{what} malformed")


def _parts(scorer: Any) -> int:
    fields = msgspec.structs.astuple(scorer)
    inner = (each for value in fields for each in (value if isinstance(value, tuple) else (value,)))
    return 1 + sum(_parts(each) for each in inner if hasattr(each, "scores"))


def _check_detector(detector: _StoredDetector) -> None:
    parts = _parts(detector.scorer) + sum(_parts(rule.gate) for rule in detector.lookalikes)
    _require(parts <= _MAX_PARTS, "the classifier has too many parts or is")
    labels, width, whole = detector.labels, len(detector.columns), detector.detector()
    _require(len(set(labels)) == len(labels) >= 2 and set(labels) <= set(LABELS), "the labels are")
    _require(0 < width <= _MAX_COLUMNS and len(whole.features) <= _MAX_COLUMNS, "the columns are")
    _require(all(0 < len(each.times) + len(each.over) <= 100 for each in whole.all_columns), "the columns are")
    _require(_classes(detector.scorer, width) == len(labels), "the classifier is")
    _require(all(each.label in labels and _classes(each.gate, width) == 2 for each in detector.lookalikes), "a gate is")
    _require(len(detector.bars) in (0, len(labels)) and all(0 <= bar <= 1 for bar in detector.bars), "a threshold is")
    if rescue := detector.rescue:
        rule = rescue.rule
        sound = rescue.scale.shape == (len(rule.signs),) and (rescue.scale > 0).all() and len(rule.columns) <= 100
        _require(sound and rule.signs and rule.gates and {"training", "inference"} <= set(labels), "the rescue rule is")
    known = [near.label for near in detector.neighbourhoods]
    _require(set(known) == set(labels) and len(known) <= _MAX_PARTS, "the novelty check is")
    for near in detector.neighbourhoods:
        shapes = near.scale.shape == (width,) and near.examples.shape == (len(near.workloads), width)
        sound = shapes and 0 < len(near.workloads) <= _MAX_WIDTH and near.limit > 0 and (near.scale > 0).all()
        _require(sound and max(map(len, near.workloads)) <= _MAX_NAME, "the novelty check is")


def _classes(scorer: ClassScorer, width: int) -> int:
    """Check a scorer that gets `width` inputs, and count its classes."""
    match scorer:
        case scorers.Scaled(inputs, centre, scale, inner):
            _require(inputs.shape == centre.shape == scale.shape == (inputs.size,), "a scaler is")
            _require(inputs.size <= width and ((inputs >= 0) & (inputs < width) & (scale > 0)).all(), "a scaler is")
            return _classes(inner, inputs.size)
        case scorers.Linear(weights, bias):
            _require(bias.shape in ((1,), (3,)) and weights.shape == (len(bias), width), "a linear classifier is")
            return max(len(bias), 2)
        case scorers.KernelMachine(vectors, weights, bias, gamma):
            shapes = vectors.shape == (len(vectors), width) and weights.shape == (len(bias), len(vectors))
            _require(shapes and bias.shape in ((1,), (3,)) and len(vectors) <= _MAX_WIDTH and gamma > 0, "an SVM is")
            return max(len(bias), 2)
        case scorers.Weighted(weights, members):
            counts = {_classes(member, width) for member in members}
            _require(weights.shape == (len(members),) and len(counts) == 1, "an ensemble is")
            return counts.pop()
        case scorers.Cascade(split, first, second):
            _require(0 <= split <= 2 and _classes(first, width) == _classes(second, width) == 2, "a stage is")
            return 3
        case scorers.Gated(inner, gates, targets):
            count = _classes(inner, width)
            _require(all(_classes(gate, width) == 2 for gate in gates) and targets.shape == (len(gates),), "a gate is")
            _require(((targets >= 0) & (targets < count)).all(), "a gate is")
            return count
        case scorers.Trees():
            _check_trees(scorer, width)
            return len(scorer.bias)
    raise ValueError("a classifier is of no known kind")


def _check_trees(trees: scorers.Trees, width: int) -> None:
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
            return
        level = level[~leaf[level]]
        level = np.concatenate([trees.left[level], trees.right[level]])
    _require(len(level) == 0, "a tree is too deep or")
