"""What a model says of one recording, and which of its traits speak most for that."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np

from powersig.corpus.records import Recording
from powersig.detection.model import Detector, Model, Predictions, pool
from powersig.detection.scorers import log_softmax
from powersig.dsp.health import Problem
from powersig.features.clues import clues_of
from powersig.features.extract import WindowFeatures, healthy_share
from powersig.features.feature_set import column_values
from powersig.trace import INCONCLUSIVE, LABELS, Evidence, Floats

_METER_ADVICE = (
    "No classifier ships for power meters, because on slow logs one is no better than chance on unseen model families. "
    "Record with a current probe instead; or check the log against earlier ones with `powersig enroll` and `verify`; "
    "or run `powersig train` on a manifest of logs and pass the result as --model"
)
_CONTRASTS = 12  # examples of each other label
_FEWEST, _MOST = 2, 3
_WORTH_SAYING = 0.15  # of the strongest trait's weight


@dataclass(frozen=True)
class WindowLabel:
    """What a model says of one window. `novelty` above 1 is unfamiliar; None where nothing could be computed."""

    start_s: float
    end_s: float
    label: str
    probabilities: Mapping[str, float | None]
    novelty: float | None = None
    nearest: str | None = None
    problem: Problem | None = None


@dataclass(frozen=True)
class Classification:
    """A label or `inconclusive`, and why. `error` is set where the input could not be read at all.

    `clues` are the two or three things that speak most for the label. `model_evidence` is that of the part that judged.
    """

    source: str
    label: str
    probabilities: Mapping[str, float | None]
    reason: str
    model_evidence: Evidence
    windows: tuple[WindowLabel, ...] = ()
    tags: Mapping[str, str] = field(default_factory=dict)
    error: str | None = None
    clues: tuple[str, ...] = ()


def by_label(probabilities: Floats | None = None) -> dict[str, Any]:
    """Name probabilities. Where there are none, each label gets None."""
    if probabilities is None or np.isnan(probabilities).any():
        return dict.fromkeys(LABELS)
    return dict(zip(LABELS, probabilities.tolist(), strict=True))


def label_windows(model: Model, windows: Sequence[WindowFeatures]) -> tuple[WindowLabel, ...]:
    """Label each window by itself."""
    return _predict(model.part_for(*(each.features for each in windows)), windows)[0]


def _predict(model: Model, given: Sequence[WindowFeatures]) -> tuple[tuple[WindowLabel, ...], Predictions]:
    detector = model.detector
    features = detector.features
    healthy = [window for window in given if window.problem is None]
    values = np.array([[window.features[name] for name in features] for window in healthy]).reshape(-1, len(features))
    predictions = detector.predict(features, values, [window.noise_only for window in healthy])
    numbers = count()
    windows = tuple(
        WindowLabel(each.start_s, each.end_s, INCONCLUSIVE, by_label(), problem=each.problem)
        if each.problem
        else _label_window(each.start_s, each.end_s, predictions, next(numbers))
        for each in given
    )
    return windows, predictions


def classify_recording(model: Model, recording: Recording) -> Classification:
    """Label each window, and then the recording by the mean probabilities of its healthy, familiar windows."""
    model = model.part_for(*(each.features for each in recording.windows))
    windows, predictions = _predict(model, recording.windows)
    every = np.arange(len(predictions.novelty))
    probabilities, conclusive = pool(predictions, every, healthy_share(recording.windows))
    label = LABELS[int(probabilities.argmax())] if conclusive else INCONCLUSIVE
    alike = sorted(
        (each.probabilities[label], n) for n, each in enumerate(windows) if conclusive and each.label == label
    )
    clues = explain(model.detector, recording.windows[alike[len(alike) // 2][1]].features, label) if alike else ()
    reason = _reason(label, windows, clues)
    if model.needs.sensor == "probe" and label == "non-ai":
        reason += "; an idle GPU and a detached probe get this label too"
    if model.needs.sensor == "probe" and recording.sensor == "meter":
        reason += f". {_METER_ADVICE}"
    named, tags = by_label(probabilities), recording.tags.columns()
    return Classification(recording.source, label, named, reason, model.evidence, windows, tags, clues=clues)


def _label_window(start_s: float, end_s: float, predictions: Predictions, number: int) -> WindowLabel:
    probabilities, novelty = predictions.probabilities[number], float(predictions.novelty[number])
    if not np.isfinite(novelty):
        impossible = Problem("non-finite", "a feature has an impossible value")
        return WindowLabel(start_s, end_s, INCONCLUSIVE, by_label(), problem=impossible)
    label, problem = LABELS[int(probabilities.argmax())], None
    if predictions.doubts[number]:
        label, problem = INCONCLUSIVE, predictions.doubts[number]
    elif novelty > 1:
        detail = f"unlike anything in the model's corpus (novelty {novelty:.2f}, where 1 is the limit)"
        label, problem = INCONCLUSIVE, Problem("unfamiliar", detail)
    nearest = str(predictions.nearest[number])
    return WindowLabel(start_s, end_s, label, by_label(probabilities), novelty, nearest, problem)


def _reason(label: str, windows: tuple[WindowLabel, ...], clues: tuple[str, ...]) -> str:
    counts = Counter(window.problem.kind if window.problem else window.label for window in windows)
    tally = f"{len(windows)} windows: " + ", ".join(f"{times} {what}" for what, times in counts.most_common())
    if label == INCONCLUSIVE:
        problems = [window.problem for window in windows if window.problem]
        main = str(max(problems, key=lambda problem: counts[problem.kind]))
    else:
        nearest = Counter(window.nearest for window in windows if window.label == label)
        main = f"nearest to {nearest.most_common(1)[0][0]} in the model's corpus" if nearest else "the windows disagree"
        main = "; ".join((*clues, main))
    return main if len(windows) == 1 else f"{main}; {tally}"


def explain(detector: Detector, features: Mapping[str, float], label: str) -> tuple[str, ...]:
    """Two or three clauses in plain words, the weightiest first. A trait that speaks against the label is never one.

    The method is occlusion (Zeiler and Fergus, 2014), by groups of columns: a trait's columns are replaced by those of
    examples of the other labels, and the trait counts by how far that lowers the label's log-odds. It asks nothing of
    the classifier but its scores, so it serves every recipe and every stored model.
    """
    names, own = detector.features, detector.labels.index(label)
    row = column_values(detector.columns, names, np.array([[features[name] for name in names]]))
    contrasts = []
    for other in (each for each in detector.labels if each != label):
        examples = np.vstack([near.examples * near.scale for near in detector.neighbourhoods if near.label == other])
        contrasts.append(examples[np.linspace(0, len(examples) - 1, _CONTRASTS).astype(int)])
    # A trait's words put it in one of two classes, and can argue the other way than its many columns do.
    found, others = clues_of(detector.columns, features).items(), np.vstack(contrasts)
    clues = {clause.text: places for clause, places in found if clause.is_training in (None, label == "training")}
    hidden = [np.where(np.isin(np.arange(row.shape[1]), places), others, row) for places in clues.values()]
    logs = log_softmax(detector.scorer.scores(np.vstack([row, *hidden])))
    odds = logs[:, own] - np.logaddexp.reduce(np.delete(logs, own, axis=1), axis=1)
    weights = odds[0] - odds[1:].reshape(len(clues), -1).mean(axis=1)
    ranked = sorted(zip(weights.tolist(), clues, strict=True), reverse=True)[:_MOST]
    return tuple(
        words
        for rank, (weight, words) in enumerate(ranked)
        if weight > (0 if rank < _FEWEST else _WORTH_SAYING * ranked[0][0])
    )
