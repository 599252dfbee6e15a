"""Classifiers, their export as arrays, calibration and folds."""

import json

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

from powersig.detection.calibration import fit_sharpness
from powersig.detection.codec import decode, encode
from powersig.detection.estimators import Baseline, Calibrated, Committee, KernelLogistic, TwoStage
from powersig.detection.export import Live, to_scorer
from powersig.detection.folds import family_folds
from powersig.detection.scorers import Scorer, softmax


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
    stored = decode(Scorer, json.loads(json.dumps(encode(to_scorer(fitted, rows)))))
    every = np.vstack([rows, fresh])  # XGBoost's thresholds are training values, so these test the ties
    np.testing.assert_allclose(softmax(stored.scores(every)), softmax(Live(fitted).scores(every)), atol=1e-5)


def test_another_classifier_stays_usable():
    rows, labels, fresh, _ = problem(3)
    fitted = KNeighborsClassifier(1).fit(rows, labels)
    assert list(to_scorer(fitted, rows).scores(fresh).argmax(axis=1)) == list(fitted.predict(fresh))


@pytest.mark.parametrize(
    ("estimator", "accuracy"),
    [
        (TwoStage(Committee([[0, 1, 2]])), 0.83),
        (TwoStage(Calibrated(SVC())), 0.82),
        (Calibrated(SVC()), 0.83),
        (Committee(), 0.845),
        (TwoStage(Calibrated(KernelLogistic()), second=KernelLogistic([range(8), [0, 1]])), 0.81),
        (Baseline(), 0.835),
    ],
)
def test_the_estimators_follow_scikit_learn(estimator, accuracy):
    rows, labels, fresh, truth = problem(3)
    names = np.array(["inference", "non-ai", "training"])
    fitted = clone(estimator).fit(rows, names[labels], groups=np.arange(200) // 10)
    probabilities = fitted.predict_proba(fresh)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    assert list(fitted.predict(fresh)) == list(fitted.classes_[probabilities.argmax(axis=1)])
    assert fitted.score(fresh, names[truth]) > accuracy - 0.025


def test_the_committee_trusts_the_view_that_generalises():
    rng = np.random.default_rng(0)
    labels, family = np.arange(120) % 2, np.arange(120) // 10
    rows = np.column_stack([labels + 0.2 * rng.standard_normal(120), rng.standard_normal((120, 30))])
    weights = Committee([[0], [1, 2]]).fit(rows, labels, groups=family).scorer_.weights.reshape(3, 2).sum(axis=1)
    assert weights[1] > 0.62 * weights.sum()  # 0.643


def test_calibration_undoes_overconfidence():
    rng = np.random.default_rng(0)
    margins = 2 * rng.standard_normal(5000)
    labels = (rng.random(5000) < 1 / (1 + np.exp(-margins))).astype(int)
    factor, _ = fit_sharpness(np.column_stack([np.zeros(5000), 4 * margins]), labels, np.arange(5000))
    assert factor == pytest.approx(0.25, rel=0.1)


def test_a_few_families_without_an_error_do_not_give_certainty():
    labels = np.arange(40) % 2
    scores = np.column_stack([np.zeros(40), 2 * labels - 1.0])
    factor, _ = fit_sharpness(scores, labels, np.arange(40) // 10)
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
    assert list(TwoStage(forest).fit(rows, names).predict(fresh)) == list(expected)
