"""Say which of a window's traits speak most for its label.

The method is occlusion (Zeiler and Fergus, 2014), by groups of columns: a trait's columns are replaced by those of
examples of the other labels, and the trait counts by how far that lowers the label's log-odds. It asks nothing of the
classifier but its scores, so it serves every recipe and every stored model.
"""

from collections.abc import Mapping

import numpy as np

from powersig.detection.detector import Detector
from powersig.detection.scorers import log_softmax
from powersig.features.clues import clues_of
from powersig.features.columns import column_values

_CONTRASTS = 12  # examples of each other label
_FEWEST, _MOST = 2, 3
_WORTH_SAYING = 0.15  # of the strongest trait's weight


def explain(detector: Detector, features: Mapping[str, float], label: str) -> tuple[str, ...]:
    """Two or three clauses in plain words, the weightiest first. A trait that speaks against the label is never one."""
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
