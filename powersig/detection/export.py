"""Turn a fitted scikit-learn or XGBoost classifier into a scorer."""

import json
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV, RidgeClassifier, SGDClassifier
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, LinearSVC
from sklearn.tree import DecisionTreeClassifier

from powersig.detection.scorers import (
    ClassScorer,
    KernelMachine,
    Linear,
    Scaled,
    Trees,
    per_class,
    scores_from_probabilities,
    softmax,
)
from powersig.trace import Floats

_LINEAR = (
    LinearDiscriminantAnalysis,
    LinearSVC,
    LogisticRegression,
    LogisticRegressionCV,
    RidgeClassifier,
    SGDClassifier,
)
_FORESTS = (ExtraTreesClassifier, RandomForestClassifier)


@dataclass(frozen=True)
class LiveEstimator:
    """A classifier that has no form as plain arrays. It can be evaluated, and cannot be saved."""

    estimator: Any
    trust_margins: bool = True

    def scores(self, rows: Floats) -> Floats:
        if self.trust_margins and hasattr(self.estimator, "decision_function"):
            return per_class(np.asarray(self.estimator.decision_function(rows), float))
        if hasattr(self.estimator, "predict_proba"):
            return scores_from_probabilities(np.asarray(self.estimator.predict_proba(rows), float))
        return np.asarray(self.estimator.predict(rows)[:, None] == self.estimator.classes_, float)


def to_scorer(estimator: Any, rows: Floats) -> ClassScorer:
    """Export a classifier, if the export gives the classifier's own scores on `rows`. Else keep it `Live`."""
    live, exported = LiveEstimator(estimator), _export(estimator)
    agreement = estimator.classes_[live.scores(rows[:50]).argmax(axis=1)] == estimator.predict(rows[:50])
    if agreement.mean() < 0.9:
        return LiveEstimator(estimator, trust_margins=False)  # its margins are for pairs of classes, not for classes
    if exported is None:
        return live
    same = np.allclose(softmax(exported.scores(rows[:50])), softmax(live.scores(rows[:50])), atol=1e-4)
    return exported if same else live


def _export(estimator: Any) -> ClassScorer | None:
    kind = type(estimator)
    if kind is Pipeline:
        return _pipeline([step for _, step in estimator.steps])
    if kind in _LINEAR:
        weights = np.atleast_2d(estimator.coef_)
        return Linear(weights, np.zeros(len(weights)) + estimator.intercept_)
    if kind is SVC and estimator.kernel == "rbf":
        return _kernel_machine(estimator)
    if kind in _FORESTS or kind is DecisionTreeClassifier:
        return _forest([tree.tree_ for tree in getattr(estimator, "estimators_", [estimator])])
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


def _forest(trees: list[Any]) -> Trees:
    nodes = [
        (tree.feature, tree.threshold, tree.children_left, tree.children_right, tree.value[:, 0] / len(trees))
        for tree in trees
    ]
    return _join(nodes, np.zeros(trees[0].value.shape[2]), boosted=False)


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
