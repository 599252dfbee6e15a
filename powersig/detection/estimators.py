"""Fit powersig's own classifiers or any scikit-learn one, and turn what was fitted into a scorer.

Once its settings are bound, each classifier is a `Fit`: it takes rows with their labels, their families as `groups`,
and their weights. Weights bear on `fit_kernel` and on calibration. The others count rows, as their methods do.
"""

import json
from collections.abc import Callable, Sequence
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar
from scipy.special import expit
from sklearn.base import clone
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV, RidgeClassifier, SGDClassifier
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, LinearSVC
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils.validation import has_fit_parameter

from powersig.corpus.dataset import Indices
from powersig.detection.scorers import (
    Cascade,
    ClassScorer,
    KernelMachine,
    Linear,
    Scaled,
    Trees,
    Weighted,
    log_softmax,
    per_class,
    scores_from_probabilities,
    softmax,
    squared_distances,
)
from powersig.trace import Floats

Keys = NDArray[Any]
Views = Sequence[Sequence[int]]
Fit = Callable[[Floats, Keys, Keys, Floats], ClassScorer]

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
# The linear classifiers that can be exported.
_LOGISTIC = (LogisticRegression, LogisticRegressionCV)
_LINEAR = (*_LOGISTIC, LinearDiscriminantAnalysis, LinearSVC, RidgeClassifier, SGDClassifier)


def fit_library(estimator: Any, rows: Floats, labels: Keys, groups: Keys, weights: Floats) -> ClassScorer:
    """Fit any scikit-learn classifier, with the families if it takes them, as a search over its settings does."""
    takes_groups = has_fit_parameter(estimator, "groups") or isinstance(estimator, GridSearchCV | RandomizedSearchCV)
    extra = {"groups": groups} if takes_groups else {}
    fitted = clone(estimator)
    try:
        fitted.fit(rows, labels, **extra)
    except ValueError:
        fitted = clone(estimator)  # XGBoost, also inside a pipeline, takes only 0, 1 and 2 for labels
        fitted.fit(rows, np.unique(labels, return_inverse=True)[1], **extra)
    return to_scorer(fitted, rows)


def fit_stages(first: Fit, second: Fit, rows: Floats, labels: Keys, groups: Keys, weights: Floats) -> ClassScorer:
    """Is it AI, by the `first` classifier? Then is it training or inference, by the `second`? Two classes need one."""
    names, classes = np.unique(labels, return_inverse=True)
    if len(names) < 3:
        return (first if "non-ai" in names else second)(rows, classes, groups, weights)
    is_ai = labels != "non-ai"
    other_or_ai = first(rows, (~is_ai).astype(int), groups, weights)
    which_ai = second(rows[is_ai], (labels[is_ai] == "training").astype(int), groups[is_ai], weights[is_ai])
    return Cascade(names.tolist().index("non-ai"), other_or_ai, which_ai, balanced=False)


def fit_mean(fits: Sequence[Fit], rows: Floats, labels: Keys, groups: Keys, weights: Floats) -> ClassScorer:
    """The mean of several classifiers' scores."""
    return Weighted(np.full(len(fits), 1 / len(fits)), tuple(fit(rows, labels, groups, weights) for fit in fits))


def fit_baseline(seed: int, rows: Floats, labels: Keys, groups: Keys, weights: Floats) -> ClassScorer:
    """One scaled, class-balanced, untuned support vector machine. Of a large corpus it gets a sample of each class."""
    names, classes = np.unique(labels, return_inverse=True)
    if len(rows) > _BASELINE_ROWS:
        order, each = np.random.default_rng(seed).permutation(len(rows)), len(names)
        chosen = np.concatenate([order[classes[order] == n][: _BASELINE_ROWS // each] for n in range(each)])
        rows, classes = rows[chosen], classes[chosen]
    return to_scorer(make_pipeline(StandardScaler(), SVC(class_weight="balanced")).fit(rows, classes), rows)


def fit_calibrated(fit: Fit, seed: int, rows: Floats, labels: Keys, groups: Keys, weights: Floats) -> ClassScorer:
    """Any classifier, with its confidence scaled to what it achieves on held-out families. No label changes.

    The method is temperature scaling (Guo, Pleiss, Sun and Weinberger, "On Calibration of Modern Neural Networks",
    2017): one factor on all scores, fitted to scores from a cross-validation by family.
    """
    names, classes = np.unique(labels, return_inverse=True)
    scores = np.full((len(rows), len(names)), np.nan)  # and so they stay where the other folds lack a class
    folds = family_folds(groups, classes, INNER_FOLDS, np.random.default_rng(seed))
    for known in (folds != fold for fold in np.unique(folds)):
        if len(np.unique(classes[known])) == len(names):
            scores[~known] = fit(rows[known], labels[known], groups[known], weights[known]).scores(rows[~known])
    factor = fit_inverse_temperature(scores, classes, groups, weights)
    return Weighted(np.array([factor]), (fit(rows, labels, groups, weights),))


def fit_inverse_temperature(scores: Floats, classes: Indices, groups: Keys, weights: Floats) -> float:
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


def family_strata(families: Keys, labels: Keys) -> list[Indices]:
    """Group the families, as positions in `numpy.unique(families)`, by the set of labels that each holds."""
    names, family = np.unique(families, return_inverse=True)
    kinds, label = np.unique(labels, return_inverse=True)
    holds = np.zeros((len(names), len(kinds)), bool)
    holds[family, label] = True
    return [np.flatnonzero((holds == pattern).all(axis=1)) for pattern in np.unique(holds, axis=0)]


def family_folds(families: Keys, labels: Keys, count: int, rng: np.random.Generator) -> Indices:
    """Give each row the fold of its family: stratified, grouped k-fold cross-validation, as in the paper's protocol.

    Every fold gets its share of model families and of non-AI kernels.
    scikit-learn's `StratifiedGroupKFold` places groups greedily by size, so its shuffles differ less than these.
    """
    order = np.concatenate([rng.permutation(stratum) for stratum in family_strata(families, labels)])
    fold = np.empty(len(order), np.intp)
    fold[order] = np.arange(len(order)) % count
    return fold[np.unique(families, return_inverse=True)[1]]


def fit_kernel(views: Views, seed: int, rows: Floats, labels: Keys, groups: Keys, weights: Floats) -> ClassScorer:
    """Kernel logistic regression for two classes, which count alike. Within one, each row counts by its weight.

    It rests on a bounded number of landmarks L, so that fitting time is linear in the rows. Nystroem's method maps a
    row x to k(x, L) K(L, L)^(-1/2), where k(x, y) = exp(-D(x, y)), and D is a weighted mean of the squared differences
    of the standardised inputs. Ridge-penalised logistic regression on that map is the kernel machine itself if every
    row is a landmark, and otherwise the best one that rests on the landmarks. See Williams and Seeger, "Using the
    Nystroem Method to Speed Up Kernel Machines", 2001. The landmarks are drawn at random by weight. D has a mean of 2
    between two rows, which is the width that scikit-learn's `gamma="scale"` gives.

    A view is a list of input positions. Each has an equal say in D, however few its inputs.
    """
    classes = np.unique(labels, return_inverse=True)[1]
    shares = np.mean([np.isin(np.arange(rows.shape[1]), view) / len(view) for view in views], axis=0)
    weights = weights * weights.sum() / (2 * np.bincount(classes, weights)[classes])
    inputs, rng = np.flatnonzero(shares), np.random.default_rng(seed)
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


class LiveEstimator:
    """A classifier that has no form as plain arrays. It can be evaluated, and cannot be saved."""

    def __init__(self, estimator: Any, *, trust_margins: bool = True) -> None:
        self.estimator, self.trust_margins = estimator, trust_margins

    def scores(self, rows: Floats) -> Floats:
        if self.trust_margins and hasattr(self.estimator, "decision_function"):
            return per_class(np.asarray(self.estimator.decision_function(rows), float))
        if hasattr(self.estimator, "predict_proba"):
            return scores_from_probabilities(np.asarray(self.estimator.predict_proba(rows), float))
        return np.asarray(self.estimator.predict(rows)[:, None] == self.estimator.classes_, float)


def to_scorer(estimator: Any, rows: Floats) -> ClassScorer:
    """Export a fitted classifier, if the export gives the classifier's own scores on `rows`. Else keep it live."""
    live, exported, some = LiveEstimator(estimator), _export(estimator), rows[:50]
    own = live.scores(some)
    if np.mean(estimator.classes_[own.argmax(axis=1)] == estimator.predict(some)) < 0.9:
        return LiveEstimator(estimator, trust_margins=False)  # its margins are for pairs of classes, not for classes
    return exported if exported and np.allclose(softmax(exported.scores(some)), softmax(own), atol=1e-4) else live


def _export(estimator: Any) -> ClassScorer | None:
    kind = type(estimator)
    if kind is Pipeline:
        return _pipeline([step for _, step in estimator.steps])
    if kind in _LINEAR:
        weights = np.atleast_2d(estimator.coef_)
        return Linear(weights, np.zeros(len(weights)) + estimator.intercept_)
    if kind is SVC and estimator.kernel == "rbf":
        return _kernel_machine(estimator)
    if kind in (DecisionTreeClassifier, ExtraTreesClassifier, RandomForestClassifier):
        trees = [each.tree_ for each in getattr(estimator, "estimators_", [estimator])]
        nodes = [(t.feature, t.threshold, t.children_left, t.children_right, t.value[:, 0] / len(trees)) for t in trees]
        return _join(nodes, np.zeros(len(estimator.classes_)), boosted=False)
    if kind.__name__ == "XGBClassifier":  # by name, as importing xgboost takes a second
        return _booster(estimator)
    return None


def _pipeline(steps: list[Any]) -> ClassScorer | None:
    scorer = _export(steps[-1])
    for step in reversed(steps[:-1]):
        if scorer is None or type(step) is not StandardScaler:
            return None
        count = step.n_features_in_
        centre = step.mean_ if step.with_mean else np.zeros(count)
        scorer = Scaled(np.arange(count), centre, step.scale_ if step.with_std else np.ones(count), scorer)
    return scorer


def _kernel_machine(machine: Any) -> KernelMachine:
    """Export a fitted `SVC` with a Gaussian kernel."""
    gamma, classes = float(machine._gamma), len(machine.classes_)
    if classes == 2:
        return KernelMachine(machine.support_vectors_, machine.dual_coef_, machine.intercept_, gamma)
    # libsvm packs each vector's weights against the other classes into one column, positive for the first of a pair.
    owner = np.repeat(np.arange(classes), machine.n_support_)
    packed = machine.dual_coef_
    weights = [
        np.select([owner == first, owner == second], [packed[second - 1], packed[first]])
        for first, second in combinations(range(classes), 2)
    ]
    return KernelMachine(machine.support_vectors_, -np.array(weights), -machine.intercept_, gamma)


def _booster(estimator: Any) -> Trees | None:
    # XGBoost's own files load in other versions without warning and with other answers, so its trees are copied out.
    booster = json.loads(estimator.get_booster().save_raw("json"))["learner"]["gradient_booster"]
    if booster["name"] != "gbtree":
        return None
    classes = len(estimator.classes_)
    nodes = []
    for tree, group in zip(booster["model"]["trees"], booster["model"]["tree_info"], strict=True):
        conditions = np.array(tree["split_conditions"], np.float32)  # a leaf's is its value
        values = np.zeros((len(conditions), classes))
        values[:, 1 if classes == 2 else group] = conditions
        below = np.nextafter(conditions, np.float32(-np.inf)).astype(float)  # XGBoost goes left if strictly less
        left, right = np.array(tree["left_children"]), np.array(tree["right_children"])
        nodes.append((np.array(tree["split_indices"]), below, left, right, values))
    # How the base score is stored varies between versions. What the trees leave unexplained is the same in all.
    origin = np.zeros((1, estimator.n_features_in_))
    reached = sum(values[int(leaf)] for (*_, values), leaf in zip(nodes, estimator.apply(origin).ravel(), strict=True))
    return _join(nodes, per_class(estimator.predict(origin, output_margin=True))[0] - reached, boosted=True)


def _join(trees: list[tuple[Any, Any, Any, Any, Any]], bias: Floats, *, boosted: bool) -> Trees:
    sizes = [len(tree[0]) for tree in trees]
    roots = np.cumsum([0, *sizes[:-1]])
    inputs, thresholds, left, right, values = (np.concatenate(part) for part in zip(*trees, strict=True))
    offset, leaf = np.repeat(roots, sizes), left < 0
    leaves, numbers = np.unique(values[leaf], axis=0, return_inverse=True)
    right = right + offset
    right[leaf] = numbers.ravel()
    inputs[leaf], thresholds[leaf], left = 0, 0, np.where(leaf, -1, left + offset)
    return Trees(roots, inputs, thresholds, left, right, leaves, bias, boosted)
