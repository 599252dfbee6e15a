"""Classifiers, their export as arrays, calibration and folds."""

import json
from functools import partial

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.datasets import make_classification
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, LinearSVC
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

from powersig.detection.estimators import (
    LiveEstimator,
    family_folds,
    fit_baseline,
    fit_calibrated,
    fit_inverse_temperature,
    fit_kernel,
    fit_library,
    fit_stages,
    to_scorer,
)
from powersig.detection.model_file import decode, encode
from powersig.detection.scorers import ClassScorer, softmax

SVM = partial(fit_calibrated, partial(fit_library, SVC()), 0)
KERNEL = partial(fit_calibrated, partial(fit_kernel, [range(8)], 0), 0)


def problem(classes):
    rows, labels = make_classification(400, 8, n_informative=5, n_classes=classes, random_state=0)
    return rows[:200], labels[:200], rows[200:], labels[200:]


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    "estimator",
    [
        RandomForestClassifier(20),
        ExtraTreesClassifier(20, min_samples_leaf=3, class_weight="balanced"),
        DecisionTreeClassifier(),
        XGBClassifier(n_estimators=20, n_jobs=1),
        LogisticRegression(),
        LinearSVC(),
        LinearDiscriminantAnalysis(),
        make_pipeline(StandardScaler(), SVC(class_weight="balanced")),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_a_stored_classifier_scores_as_its_library_does(estimator, classes):
    rows, labels, fresh, _ = problem(classes)
    fitted = clone(estimator).fit(rows, labels)
    stored = decode(ClassScorer, json.loads(json.dumps(encode(to_scorer(fitted, rows)))))
    every = np.vstack([rows, fresh])  # XGBoost's thresholds are training values, so these test the ties
    np.testing.assert_allclose(softmax(stored.scores(every)), softmax(LiveEstimator(fitted).scores(every)), atol=1e-5)


def test_another_classifier_stays_usable():
    rows, labels, fresh, _ = problem(3)
    fitted = KNeighborsClassifier(1).fit(rows, labels)
    assert list(to_scorer(fitted, rows).scores(fresh).argmax(axis=1)) == list(fitted.predict(fresh))


@pytest.mark.parametrize(
    ("fit", "accuracy"),
    [
        (partial(fit_stages, SVM, SVM), 0.82),
        (SVM, 0.83),
        (partial(fit_stages, KERNEL, partial(fit_kernel, [range(8), [0, 1]], 0)), 0.81),
        (partial(fit_baseline, 0), 0.835),
    ],
)
def test_each_estimator_learns_three_classes(fit, accuracy):
    rows, labels, fresh, truth = problem(3)
    names = np.array(["inference", "non-ai", "training"])
    scores = fit(rows, names[labels], np.arange(200) // 10, np.ones(200)).scores(fresh)
    assert np.mean(scores.argmax(axis=1) == truth) > accuracy - 0.025


def test_calibration_undoes_overconfidence():
    rng = np.random.default_rng(0)
    margins = 2 * rng.standard_normal(5000)
    labels = (rng.random(5000) < 1 / (1 + np.exp(-margins))).astype(int)
    factor = fit_inverse_temperature(
        np.column_stack([np.zeros(5000), 4 * margins]), labels, np.arange(5000), np.ones(5000)
    )
    assert factor == pytest.approx(0.25, rel=0.1)


def test_a_few_families_without_an_error_do_not_give_certainty():
    labels = np.arange(40) % 2
    scores = np.column_stack([np.zeros(40), 2 * labels - 1.0])
    factor = fit_inverse_temperature(scores, labels, np.arange(40) // 10, np.ones(40))
    assert softmax(factor * scores).max() == pytest.approx(0.9, abs=0.01)


def test_folds_keep_families_whole_and_spread_both_kinds():
    families = np.array([f"model{n}" for n in range(10)] * 2 + [f"kernel{n}" for n in range(15)])
    labels = np.array(["training"] * 10 + ["inference"] * 10 + ["non-ai"] * 15)
    first, second = (family_folds(families, labels, 5, np.random.default_rng(seed)) for seed in (0, 1))
    assert list(first[:10]) == list(first[10:20])
    assert list(np.bincount(first[:10])) == [2] * 5
    assert list(np.bincount(first[20:])) == [3] * 5
    assert list(first) != list(second)


def test_the_papers_stages_decide_in_turn():
    rows, labels, fresh, _ = problem(3)
    names = np.array(["inference", "non-ai", "training"])[labels]
    forest = RandomForestClassifier(11, random_state=0)
    other, ai = clone(forest).fit(rows, names == "non-ai"), clone(forest).fit(rows[labels != 1], names[labels != 1])
    expected = np.where(other.predict(fresh), "non-ai", ai.predict(fresh))
    stage = partial(fit_library, forest)
    found = fit_stages(stage, stage, rows, names, np.arange(200), np.ones(200)).scores(fresh).argmax(axis=1)
    assert list(np.unique(names)[found]) == list(expected)
