"""What a model says of a window and of a recording, and which traits speak most for that."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from powersig.corpus.records import Recording
from powersig.detection.model import BOTH, TABLE, WAVEFORM, Model, Predictions, pool
from powersig.detection.scorers import log_softmax
from powersig.dsp.health import Problem
from powersig.features.clues import clues_of
from powersig.features.extract import WindowFeatures, healthy_share
from powersig.features.feature_set import column_values
from powersig.trace import INCONCLUSIVE, LABELS, Evidence, Floats, combine_evidence

_METER_ADVICE = (
    "No classifier ships for power meters, because on slow logs one is no better than chance on unseen model families. "
    "Record with a current probe instead; or check the log against earlier ones with `powersig enroll` and `verify`; "
    "or run `powersig train` on a manifest of logs and pass the result as --model"
)
_SPEAKERS: dict[tuple[str, ...], str] = {
    (WAVEFORM, TABLE): "both parts of the model say so",
    (WAVEFORM,): "the waveform part says so, and the table part cannot tell",
    (TABLE,): "the table part says so from measured examples, and the waveform part has never seen the like",
}
_CONTRASTS = 12  # examples of each other label
_FEWEST, _MOST = 2, 3
_WORTH_SAYING = 0.15  # of the strongest trait's weight


@dataclass(frozen=True)
class WindowLabel:
    """What a model says of one window. `novelty` above 1 is unfamiliar; None where nothing could be computed.

    Of a model with two parts, `part` names the one that answered, or is `both`.
    """

    start_s: float
    end_s: float
    label: str
    probabilities: Mapping[str, float | None]
    novelty: float | None = None
    nearest: str | None = None
    problem: Problem | None = None
    part: str = ""


@dataclass(frozen=True)
class Classification:
    """A label or `inconclusive`, and why. `error` is set where the input could not be read at all.

    `clues` are the two or three things that speak most for the label. `judged_by` names the parts of a model that
    answered, if it has two and could use both, and `model_evidence` is theirs.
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
    judged_by: tuple[str, ...] = ()


def by_label(probabilities: Floats | None = None) -> dict[str, Any]:
    """Name probabilities. Where there are none, each label gets None."""
    if probabilities is None or np.isnan(probabilities).any():
        return dict.fromkeys(LABELS)
    return dict(zip(LABELS, probabilities.tolist(), strict=True))


def label_windows(model: Model, windows: Sequence[WindowFeatures]) -> tuple[WindowLabel, ...]:
    """Label each window by itself."""
    predictions = model.predict_windows(windows)
    return tuple(_label_window(each, predictions, number) for number, each in enumerate(windows))


def classify_recording(model: Model, recording: Recording) -> Classification:
    """Label each window, and then the recording by the mean probabilities of its healthy, familiar windows."""
    predictions = model.predict_windows(recording.windows)
    windows = tuple(_label_window(each, predictions, number) for number, each in enumerate(recording.windows))
    healthy = np.flatnonzero([each.problem is None for each in recording.windows])
    probabilities, conclusive = pool(predictions, healthy, healthy_share(recording.windows))
    label = LABELS[int(probabilities.argmax())] if conclusive else INCONCLUSIVE
    alike = sorted((w.probabilities[label], n) for n, w in enumerate(windows) if conclusive and w.label == label)
    clues = explain(model, recording.windows[alike[len(alike) // 2][1]].features, label) if alike else ()
    spoke = {each.part for each in windows if each.part and (each.label == label or not conclusive)}
    judged_by = tuple(part for part in (WAVEFORM, TABLE) if spoke & {part, BOTH})
    evidences: list[Evidence] = [(model.part_for() if part == WAVEFORM else model).evidence for part in judged_by]
    reason = _reason(label, windows, clues) + (f"; {_SPEAKERS[judged_by]}" if conclusive and judged_by else "")
    if model.needs.sensor == "probe" and label == "non-ai":
        reason += "; an idle GPU and a detached probe get this label too"
    if model.needs.sensor == "probe" and recording.sensor == "meter":
        reason += f". {_METER_ADVICE}"
    named, tags = by_label(probabilities), recording.tags.columns()
    evidence = combine_evidence(evidences or [model.evidence])
    return Classification(recording.source, label, named, reason, evidence, windows, tags, None, clues, judged_by)


def _label_window(window: WindowFeatures, predictions: Predictions, number: int) -> WindowLabel:
    probabilities, novelty = predictions.probabilities[number], float(predictions.novelty[number])
    if not np.isfinite(novelty):
        fault = window.problem or Problem("non-finite", "a feature has an impossible value")
        return WindowLabel(window.start_s, window.end_s, INCONCLUSIVE, by_label(), problem=fault)
    problem, nearest = predictions.doubts[number], str(predictions.nearest[number])
    if novelty > 1 and not problem:
        detail = f"unlike anything in the model's corpus (novelty {novelty:.2f}, where 1 is the limit)"
        problem = Problem("unfamiliar", detail)
    label = INCONCLUSIVE if problem else LABELS[int(probabilities.argmax())]
    part = str(predictions.parts[number])
    return WindowLabel(window.start_s, window.end_s, label, by_label(probabilities), novelty, nearest, problem, part)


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


def explain(model: Model, features: Mapping[str, float], label: str) -> tuple[str, ...]:
    """Two or three clauses in plain words, the weightiest first. A trait that speaks against the label is never one.

    The method is occlusion (Zeiler and Fergus, 2014), by groups of columns: a trait's columns are replaced by those of
    examples of the other labels, and the trait counts by how far that lowers the label's log-odds. It asks nothing of
    the classifier but its scores, so it serves every recipe and every stored model.
    """
    (said,) = label_windows(model, [WindowFeatures(0, model.needs.window_s, features)])
    detector = model.detector if said.part == TABLE else model.part_for(features).detector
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
