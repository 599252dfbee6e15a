"""Metrics from confusion matrices, and their resampling by family."""

from dataclasses import dataclass

import numpy as np

from powersig.corpus.dataset import Dataset
from powersig.detection.folds import family_strata
from powersig.evaluation.intervals import RESAMPLES
from powersig.evaluation.protocol import Trial
from powersig.trace import LABELS, Floats

_BINS = 5  # fewer than the usual 10 to 15, as a corpus has only some dozens of independent workloads


def family_confusions(dataset: Dataset, trial: Trial) -> Floats:
    """Counts indexed by family (in sorted order), shuffle, true label and predicted label."""
    names, family = np.unique(dataset.families, return_inverse=True)
    counts = np.zeros((len(names), len(trial.truth), len(LABELS), len(LABELS)))
    np.add.at(counts, (family, np.arange(len(trial.truth))[:, None], trial.truth, trial.predicted), 1)
    return counts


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


def resample_families(dataset: Dataset, confusions: Floats) -> Floats:
    """Confusion matrices, by resample and shuffle, of the corpora that `family_weights` draws."""
    return np.tensordot(family_weights(dataset), confusions, 1)


def family_weights(dataset: Dataset) -> Floats:
    """How often each family, in sorted order, is in each corpus that is drawn from them with replacement.

    Model families and non-AI kernels are drawn apart, so that every label stays in. The draws are the same for any
    trial on a dataset, which makes differences between trials paired.
    """
    rng = np.random.default_rng(0)
    weights = np.zeros((RESAMPLES, len(np.unique(dataset.families))))
    for stratum in family_strata(dataset.families, dataset.labels):
        weights[:, stratum] = rng.multinomial(len(stratum), np.full(len(stratum), 1 / len(stratum)), RESAMPLES)
    return weights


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


def calibration(trial: Trial) -> Calibration:
    """Compare confidence with accuracy, in bins that each hold as many predictions.

    The scores are Brier's (1950), and the expected calibration error: the mean gap between the two, over the bins.
    """
    brier = float(((trial.probabilities - np.eye(len(LABELS))[trial.truth]) ** 2).sum(axis=2).mean())
    confidence, right = trial.probabilities.max(axis=2).ravel(), (trial.predicted == trial.truth).ravel()
    bins = tuple(
        ConfidenceBin(len(part) / len(right), float(confidence[part].mean()), float(right[part].mean()))
        for part in np.array_split(np.argsort(confidence, kind="stable"), min(_BINS, len(right)))
    )
    return Calibration(brier, sum(each.share * abs(each.confidence - each.accuracy) for each in bins), bins)
