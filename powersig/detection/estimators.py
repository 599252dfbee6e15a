"""powersig's own classifiers, and the fitting of any scikit-learn one. A fit gives a scorer.

`groups` names each row's family. `weights` bear on `KernelLogistic` and on calibration. The others count rows, as the
methods that they stand for do.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar
from scipy.special import expit
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.utils.validation import has_fit_parameter

from powersig.corpus.dataset import Indices, Mask
from powersig.detection.export import to_scorer
from powersig.detection.scorers import (
    Cascade,
    ClassScorer,
    KernelMachine,
    Scaled,
    Weighted,
    log_softmax,
    squared_distances,
)
from powersig.trace import Floats

INNER_FOLDS = 5  # as many as the paper's outer folds; not tuned
# An exact support vector machine takes quadratic time or more. On this many rows it takes about a second.
_BASELINE_ROWS = 5000
# The cost of a fit grows with the square of this. It exceeds the number of workloads in the paper's corpus.
LANDMARKS = 200
# scikit-learn's C, where a workload weighs 1. Chosen on the measured rows, among values from 6 to 300.
_PENALTY = 60.0
# Captures of one workload are near copies, which leave the landmarks' kernel matrix with directions of mere noise.
_SMALLEST_EIGENVALUE = 1e-4
# A fit ends when one more step would lower the loss by less than this share of it, which takes five to ten steps.
_TOLERANCE = 1e-6


def fit_scorer(
    estimator: Any,
    rows: Floats,
    labels: NDArray[Any],
    groups: NDArray[Any] | None = None,
    weights: Floats | None = None,
) -> ClassScorer:
    """Fit any classifier, with the families if it takes them, as a search over its settings does."""
    if isinstance(estimator, TwoStage | Baseline | Calibrated | KernelLogistic):
        if not 2 <= (count := len(np.unique(labels))) <= 3:
            raise ValueError(f"two or three classes are needed, and there are {count}")
        groups = np.arange(len(rows)) if groups is None else groups
        return estimator.fit(rows, labels, groups, np.ones(len(rows)) if weights is None else weights)
    takes_groups = has_fit_parameter(estimator, "groups") or isinstance(estimator, GridSearchCV | RandomizedSearchCV)
    extra = {"groups": groups} if takes_groups else {}
    fitted = clone(estimator)
    try:
        fitted.fit(rows, labels, **extra)
    except ValueError:
        fitted = clone(estimator)  # XGBoost, also inside a pipeline, takes only 0, 1 and 2 for labels
        fitted.fit(rows, np.unique(labels, return_inverse=True)[1], **extra)
    return to_scorer(fitted, rows)


@dataclass(frozen=True)
class TwoStage:
    """Is it AI, by the `first` classifier? Then is it training or inference, by the `second`? Two classes need one."""

    first: Any
    second: Any

    def fit(self, rows: Floats, labels: NDArray[Any], groups: NDArray[Any], weights: Floats) -> ClassScorer:
        names, classes = np.unique(labels, return_inverse=True)
        if len(names) == 2:
            return fit_scorer(self.first if "non-ai" in names else self.second, rows, classes, groups, weights)
        split = names.tolist().index("non-ai")
        rest = classes != split
        first = fit_scorer(self.first, rows, (~rest).astype(int), groups, weights)
        sides = (classes[rest] == classes[rest].max()).astype(int)
        second = fit_scorer(self.second, rows[rest], sides, groups[rest], weights[rest])
        return Cascade(split, first, second, balanced=False)


@dataclass(frozen=True)
class Baseline:
    """One scaled, class-balanced, untuned support vector machine. Of a large corpus it gets a sample of each class."""

    seed: int = 0

    def fit(self, rows: Floats, labels: NDArray[Any], groups: NDArray[Any], weights: Floats) -> ClassScorer:
        names, classes = np.unique(labels, return_inverse=True)
        if len(rows) > _BASELINE_ROWS:
            order, each = np.random.default_rng(self.seed).permutation(len(rows)), len(names)
            chosen = np.concatenate([order[classes[order] == n][: _BASELINE_ROWS // each] for n in range(each)])
            rows, classes = rows[chosen], classes[chosen]
        return fit_scorer(make_pipeline(StandardScaler(), SVC(class_weight="balanced")), rows, classes)


@dataclass(frozen=True)
class Calibrated:
    """Any classifier, with its confidence scaled to what it achieves on held-out families. No label changes.

    The method is temperature scaling (Guo, Pleiss, Sun and Weinberger, "On Calibration of Modern Neural Networks",
    2017): one factor on all scores, fitted to scores from a cross-validation by family.
    """

    estimator: Any
    seed: int = 0

    def fit(self, rows: Floats, labels: NDArray[Any], groups: NDArray[Any], weights: Floats) -> ClassScorer:
        names, classes = np.unique(labels, return_inverse=True)

        def fit(chosen: Mask) -> ClassScorer:
            return fit_scorer(self.estimator, rows[chosen], labels[chosen], groups[chosen], weights[chosen])

        scores = np.full((len(rows), len(names)), np.nan)  # and so they stay where the other folds lack a class
        folds = family_folds(groups, classes, INNER_FOLDS, np.random.default_rng(self.seed))
        for held in (folds == fold for fold in np.unique(folds)):
            if len(np.unique(classes[~held])) == len(names):
                scores[held] = fit(~held).scores(rows[held])
        factor = fit_inverse_temperature(scores, classes, groups, weights)
        return Weighted(np.array([factor]), (fit(np.ones(len(rows), bool)),))


def fit_inverse_temperature(scores: Floats, classes: Indices, groups: NDArray[Any], weights: Floats) -> float:
    """Find the factor on held-out scores with the least log loss.

    Classes weigh alike, as their shares in a corpus say nothing of their shares in the field. The targets stop half a
    family short of certainty: a dozen families without an error do not show that there will never be one. Platt (1999)
    softens his targets for the same reason. The amount here is the Jeffreys estimate of an error rate after no error
    in n families, 0.5 / (n + 1). The search's bounds, e^-5 to e^3, only keep it finite.
    """
    known = ~np.isnan(scores[:, 0])
    if not known.any():
        return 1.0
    scores, classes, weights = scores[known], classes[known], weights[known]
    doubt = 0.5 / (len(np.unique(groups)) + 1)
    targets = np.where(classes[:, None] == np.arange(scores.shape[1]), 1 - doubt, doubt / (scores.shape[1] - 1))
    weights = weights / np.bincount(classes, weights)[classes]
    targets *= weights[:, None] / weights.sum()

    def loss(log_factor: float) -> float:
        return -float((targets * log_softmax(np.exp(log_factor) * scores)).sum())

    return float(np.exp(minimize_scalar(loss, bounds=(-5, 3), method="bounded", options={"xatol": 1e-4}).x))


def family_strata(families: NDArray[Any], labels: NDArray[Any]) -> list[Indices]:
    """Group the families, as positions in `numpy.unique(families)`, by the set of labels that each holds."""
    names, family = np.unique(families, return_inverse=True)
    kinds, label = np.unique(labels, return_inverse=True)
    holds = np.zeros((len(names), len(kinds)), bool)
    holds[family, label] = True
    return [np.flatnonzero((holds == pattern).all(axis=1)) for pattern in np.unique(holds, axis=0)]


def family_folds(families: NDArray[Any], labels: NDArray[Any], count: int, rng: np.random.Generator) -> Indices:
    """Give each row the fold of its family: stratified, grouped k-fold cross-validation, as in the paper's protocol.

    Every fold gets its share of model families and of non-AI kernels.
    scikit-learn's `StratifiedGroupKFold` places groups greedily by size, so its shuffles differ less than these.
    """
    order = np.concatenate([rng.permutation(stratum) for stratum in family_strata(families, labels)])
    fold = np.empty(len(order), np.intp)
    fold[order] = np.arange(len(order)) % count
    return fold[np.unique(families, return_inverse=True)[1]]


@dataclass(frozen=True)
class KernelLogistic:
    """Kernel logistic regression for two classes, which count alike. Within one, each row counts by its weight.

    It rests on a bounded number of landmarks L, so that fitting time is linear in the rows. Nystroem's method maps a
    row x to k(x, L) K(L, L)^(-1/2), where k(x, y) = exp(-D(x, y)), and D is a weighted mean of the squared differences
    of the standardised inputs. Ridge-penalised logistic regression on that map is the kernel machine itself if every
    row is a landmark, and otherwise the best one that rests on the landmarks. See Williams and Seeger, "Using the
    Nystroem Method to Speed Up Kernel Machines", 2001. The landmarks are drawn at random by weight. D has a mean of 2
    between two rows, which is the width that scikit-learn's `gamma="scale"` gives.

    A view is a list of input positions. Each has an equal say in D, however few its inputs.
    """

    views: Sequence[Sequence[int]] = ()
    seed: int = 0

    def fit(self, rows: Floats, labels: NDArray[Any], groups: NDArray[Any], weights: Floats) -> ClassScorer:
        names, classes = np.unique(labels, return_inverse=True)
        if len(names) > 2:
            raise ValueError("two classes are needed; wrap it in TwoStage for three")
        every = np.arange(rows.shape[1])
        shares = np.mean([np.isin(every, view) / len(view) for view in self.views or [range(len(every))]], axis=0)
        weights = weights * weights.sum() / (2 * np.bincount(classes, weights)[classes])
        inputs, rng = np.flatnonzero(shares), np.random.default_rng(self.seed)
        rows = rows[:, inputs]
        centre = np.average(rows, axis=0, weights=weights)
        scale = np.sqrt(np.average((rows - centre) ** 2, axis=0, weights=weights))
        scale[scale < 1e-12] = 1
        scale /= np.sqrt(shares[inputs])
        rows = (rows - centre) / scale
        landmarks = rows[np.sort(rng.choice(len(rows), min(LANDMARKS, len(rows)), False, weights / weights.sum()))]
        landmarks = landmarks.round(3)  # any points will do, and short numbers make a model quicker to load

        values, vectors = np.linalg.eigh(np.exp(-squared_distances(landmarks, landmarks)))
        kept = values > _SMALLEST_EIGENVALUE
        whitening = vectors[:, kept] / np.sqrt(values[kept])
        linear = ridge_logistic(np.exp(-squared_distances(rows, landmarks)) @ whitening, classes, weights, _PENALTY)
        machine = KernelMachine(landmarks, (whitening @ linear[:-1])[np.newaxis], linear[-1:], 1.0)
        return Scaled(inputs, centre, scale, machine)


def ridge_logistic(rows: Floats, classes: Indices, weights: Floats, penalty: float) -> Floats:
    """The coefficients, and last the intercept, that minimise the weighted log loss + |coefficients|^2 / (2 penalty).

    Newton's method, halving any step that fails to descend. scikit-learn's gives the same, but on a corpus of the
    paper's size its checks take several times as long as the fit, and an evaluation makes hundreds of fits.
    """
    rows = np.column_stack([rows, np.ones(len(rows))])
    ridge, signs = np.append(np.full(rows.shape[1] - 1, 1 / penalty), 0), 2 * classes - 1

    def loss(at: Floats) -> float:
        return float(weights @ np.logaddexp(0, -signs * (rows @ at)) + ridge @ at**2 / 2)

    found = np.zeros(rows.shape[1])
    while True:
        chances, now = expit(rows @ found), loss(found)
        downhill = rows.T @ (weights * (classes - chances)) - ridge * found
        curved = rows * np.sqrt(weights * chances * (1 - chances))[:, np.newaxis]
        step = np.linalg.solve(curved.T @ curved + np.diag(ridge), downhill)
        if not downhill @ step / 2 > _TOLERANCE * now:
            return np.asarray(found + step)
        while loss(found + step) > now:
            step /= 2
        found += step
