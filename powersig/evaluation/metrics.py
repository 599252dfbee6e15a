"""Metrics of confusion matrices and of scores, and their bounds where they rest on few families.

Intervals are percentile intervals of a cluster bootstrap, with the family as the cluster (Efron and Tibshirani, "An
Introduction to the Bootstrap", 1993). They cover the choice of families, and not the refitting of the classifier. The
exact binomial bounds are those of Clopper and Pearson (Biometrika 26, 1934). Joining the two is powersig's own device,
and only ever widens. The level, 95%, is the customary one.
"""

from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

import numpy as np

from powersig.corpus.dataset import Indices, Mask
from powersig.trace import LABELS, Floats

Interval: TypeAlias = tuple[float, float]
RESAMPLES = 2000  # which leaves 50 beyond each end of an interval
_BINS = 5  # fewer than the usual 10 to 15, as a corpus has only some dozens of independent workloads
FALSE_ALARM_RATES = (0.01, 0.05, 0.1)
_MOST_STEPS = 256  # for resampling and for the points that are kept; the figures themselves use every step


def interval(resampled: Floats) -> Interval:
    """The central 95% of a metric's mean over shuffles."""
    low, high = np.quantile(resampled.mean(axis=1), [0.025, 0.975])
    return float(low), float(high)


def share_interval(resampled: Floats, families: int) -> Interval:
    """The same for a metric between 0 and 1, widened for the kinds of family that so few may have missed.

    Resampling shows no doubt where no family had an error. Yet n families cannot rule out that a share
    1 - 0.025 ** (1 / n) of all would go the other way (Clopper and Pearson).
    """
    low, high = interval(resampled)
    value, alike = float(resampled.mean()), 0.025 ** (1 / families) if families else 0.0
    return min(low, value * alike), max(high, 1 - (1 - value) * alike)


@cache
def upper_bound(errors: float, count: int) -> float | None:
    """Clopper and Pearson's one-sided 95% bound on a share, which is a quantile of a beta distribution.

    Its density is summed over the log odds, to seven digits. SciPy takes longer to import than most audits to run.
    """
    if errors >= count:
        return 1.0 if count else None
    a, b = errors + 1, count - errors
    edges = np.log(a / b) + np.sqrt(1 / a + 1 / b) * np.sinh(np.linspace(-5, 5, 20_001))
    middles = (edges[1:] + edges[:-1]) / 2
    logs = a * middles - (a + b) * np.logaddexp(0, middles)
    below = np.cumsum(np.exp(logs - logs.max()) * np.diff(edges))
    return float(1 / (1 + np.exp(-np.interp(0.95 * below[-1], below, edges[1:]))))


def draw_families(count: int, rng: np.random.Generator) -> Floats:
    """How often each of some families is in each corpus that is drawn from them with replacement."""
    return rng.multinomial(count, np.full(count, 1 / count), RESAMPLES).astype(float)


def _ratio(above: Floats, below: Floats) -> Floats:
    return np.asarray(above / np.maximum(below, 1))


def accuracy(confusion: Floats) -> Floats:
    """Of matrices in the last two axes, true labels down and predicted ones across, as are the next."""
    return _ratio(np.trace(confusion, axis1=-2, axis2=-1), confusion.sum(axis=(-2, -1)))


def recall(confusion: Floats) -> Floats:
    """For each label, the share of its recordings that got it."""
    return _ratio(np.diagonal(confusion, axis1=-2, axis2=-1), confusion.sum(axis=-1))


def false_alarms(confusion: Floats) -> Floats:
    """For each label, the share of the other recordings that got it."""
    others = confusion.sum(axis=(-2, -1))[..., None] - confusion.sum(axis=-1)
    return _ratio(confusion.sum(axis=-2) - np.diagonal(confusion, axis1=-2, axis2=-1), others)


def macro_f1(confusion: Floats) -> Floats:
    """The mean F1 over the labels that truly occur."""
    true, predicted = confusion.sum(axis=-1), confusion.sum(axis=-2)
    f1 = _ratio(2 * np.diagonal(confusion, axis1=-2, axis2=-1), true + predicted)
    return np.asarray(f1.sum(axis=-1) / (true > 0).sum(axis=-1))


@dataclass(frozen=True)
class ConfidenceBin:
    """Predictions of similar confidence: their share of all, their mean confidence and how often they were right."""

    share: float
    confidence: float
    accuracy: float


@dataclass(frozen=True)
class Calibration:
    """The Brier score over all labels, and the expected calibration error of the chosen one. Lower is better."""

    brier: float
    error: float
    bins: tuple[ConfidenceBin, ...]


def calibration(probabilities: Floats, truth: Indices) -> Calibration:
    """Compare confidence with accuracy, in bins that each hold as many predictions.

    The scores are Brier's (1950), and the expected calibration error: the mean gap between the two, over the bins.
    """
    brier = float(((probabilities - np.eye(len(LABELS))[truth]) ** 2).sum(axis=2).mean())
    confidence, right = probabilities.max(axis=2).ravel(), (probabilities.argmax(axis=2) == truth).ravel()
    bins = tuple(
        ConfidenceBin(len(part) / len(right), float(confidence[part].mean()), float(right[part].mean()))
        for part in np.array_split(np.argsort(confidence, kind="stable"), min(_BINS, len(right)))
    )
    return Calibration(brier, sum(each.share * abs(each.confidence - each.accuracy) for each in bins), bins)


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


def roc_of(scores: Floats, is_own: Mask, family: Indices, weights: Floats) -> Roc:
    """`scores` are by shuffle and recording, and `weights` by resample and family. No score counts as the lowest.

    The area is the Mann-Whitney statistic, with ties counting half (Hanley and McNeil, Radiology 143, 1982). A
    detection rate is the best that any threshold gives without passing a false-alarm rate. That threshold is chosen on
    the very scores that it is tried on, so a threshold that is fixed beforehand does a little worse.
    """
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


def _steps(scores: Floats, is_own: Mask) -> Indices:
    """Rank from the highest score down. Neighbours of one side share a rank, which leaves the curve as it is."""
    rank = np.unique(-np.nan_to_num(scores, nan=-np.inf), return_inverse=True)[1]
    share = np.bincount(rank, is_own) / np.bincount(rank)
    goes_on = (share[1:] == share[:-1]) & (share[1:] % 1 == 0)
    return np.asarray(np.append(0, np.cumsum(~goes_on))[rank])


def _thinned(step: Indices) -> Indices:
    return step // (int(step.max()) // _MOST_STEPS + 1)


def _counts(step: Indices, side: Mask, group: Indices) -> Floats:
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
