"""ROC curves of one label against the rest, with intervals by family.

The area is the Mann-Whitney statistic, with ties counting half (Hanley and McNeil, Radiology 143, 1982). A detection
rate is the best that any threshold gives without passing a false-alarm rate. That threshold is chosen on the very
scores that it is tried on, so a threshold that is fixed beforehand does a little worse.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from powersig.corpus.dataset import Dataset
from powersig.evaluation.intervals import Interval, share_interval
from powersig.evaluation.metrics import family_weights
from powersig.evaluation.protocol import Trial
from powersig.trace import LABELS, Floats

FALSE_ALARM_RATES = (0.01, 0.05, 0.1)
_MOST_STEPS = 256  # for resampling and for the points that are kept; the figures themselves use every step


@dataclass(frozen=True)
class Detection:
    """The share of a label's recordings that is caught while at most `false_alarm_rate` of the others are."""

    false_alarm_rate: float
    detection_rate: float
    interval: Interval


@dataclass(frozen=True)
class Roc:
    """Figures are means over the shuffles. `points` are the false-alarm and detection rates of all shuffles pooled."""

    auc: float
    auc_interval: Interval
    detection: tuple[Detection, ...]
    points: tuple[tuple[float, float], ...]


def rocs_by_label(dataset: Dataset, trial: Trial) -> Mapping[str, Roc]:
    """A curve for each label that has both recordings of its own and others."""
    family, weights = np.unique(dataset.families, return_inverse=True)[1], family_weights(dataset)
    return {
        label: roc_of(trial.probabilities[..., n], dataset.labels == label, family, weights)
        for n, label in enumerate(LABELS)
        if 0 < (dataset.labels == label).sum() < len(dataset.labels)
    }


def roc_of(scores: Floats, is_own: NDArray[np.bool_], family: NDArray[np.intp], weights: Floats) -> Roc:
    """`scores` are by shuffle and recording, and `weights` by resample and family. No score counts as the lowest."""
    exact, resampled = [], []
    for shuffle in scores:
        step = _steps(shuffle, is_own)
        exact.append(_figures(*(_counts(step, side, 0 * family) for side in (is_own, ~is_own))))
        step = _thinned(step)
        resampled.append(_figures(*(weights @ _counts(step, side, family) for side in (is_own, ~is_own))))
    values, drawn = np.mean(exact, axis=(0, 1)).tolist(), np.stack(resampled, axis=1)
    drawn = drawn[np.isfinite(drawn).all(axis=(1, 2))]  # a draw may lack a side
    intervals = [share_interval(drawn[..., n], len(set(family[is_own]))) for n in range(len(values))]
    pooled = np.tile(is_own, len(scores))
    step = _thinned(_steps(scores.ravel(), pooled))
    rates = (_rates(_counts(step, side, 0 * step))[0].tolist() for side in (~pooled, pooled))
    detection = tuple(map(Detection, FALSE_ALARM_RATES, values[1:], intervals[1:]))
    return Roc(values[0], intervals[0], detection, tuple(zip(*rates, strict=True)))


def _steps(scores: Floats, is_own: NDArray[np.bool_]) -> NDArray[np.intp]:
    """Rank from the highest score down. Neighbours of one side share a rank, which leaves the curve as it is."""
    rank = np.unique(-np.nan_to_num(scores, nan=-np.inf), return_inverse=True)[1]
    share = np.bincount(rank, is_own) / np.bincount(rank)
    goes_on = (share[1:] == share[:-1]) & (share[1:] % 1 == 0)
    return np.asarray(np.append(0, np.cumsum(~goes_on))[rank])


def _thinned(step: NDArray[np.intp]) -> NDArray[np.intp]:
    return step // (int(step.max()) // _MOST_STEPS + 1)


def _counts(step: NDArray[np.intp], side: NDArray[np.bool_], group: NDArray[np.intp]) -> Floats:
    counts = np.zeros((group.max() + 1, step.max() + 1))
    np.add.at(counts, (group[side], step[side]), 1)
    return counts


def _rates(counts: Floats) -> Floats:
    running = np.pad(counts, ((0, 0), (1, 0))).cumsum(axis=1)
    with np.errstate(invalid="ignore"):
        return np.asarray(running / running[:, -1:])


def _figures(own: Floats, others: Floats) -> Floats:
    """For each row of counts by step: the area, and the detection rate at each of `FALSE_ALARM_RATES`."""
    caught, accused = _rates(own), _rates(others)
    detection = (np.where(accused <= most + 1e-12, caught, 0).max(axis=1) for most in FALSE_ALARM_RATES)
    return np.column_stack([np.trapezoid(caught, accused, axis=1), *detection])
