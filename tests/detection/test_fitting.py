"""The default recipe's machine, the weights of a mixed corpus, and the gates that simulation may add."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import minimize
from sklearn.datasets import make_moons
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import rbf_kernel

from powersig.corpus.dataset import load_corpus
from powersig.corpus.sources import EMBEDDED_TABLES
from powersig.detection import estimators
from powersig.detection.estimators import LANDMARKS, fit_baseline, fit_kernel, ridge_logistic
from powersig.detection.recipes import fit_detector, get_recipe, row_weights
from powersig.detection.rules import GateRule
from powersig.evaluation.protocol import predict_dataset
from powersig.features.survey import SURVEY
from powersig.trace import LABELS

RECIPE = get_recipe(None, SURVEY, 0)


@pytest.fixture(scope="module")
def measured():
    return load_corpus(EMBEDDED_TABLES[0], None, evasions=True).dataset


def simulated(dataset, label, kind):
    """Some rows as if the simulator had made them, each a workload of its own."""
    count = len(dataset.labels)
    tags = {"labels": label, "kinds": kind, "strategies": "", "evidences": "simulated"}
    tags = {name: np.full(count, value) for name, value in tags.items()}
    return replace(dataset, workloads=np.array([f"{kind}{n}" for n in range(count)]), **tags)


def answers(detector, dataset):
    probabilities, conclusive = predict_dataset(detector, dataset)
    return np.where(conclusive, np.array(LABELS)[probabilities.argmax(axis=1)], "inconclusive")


@pytest.mark.parametrize("gap", [1, 30], ids=["overlapping", "separable"])
def test_newtons_method_agrees_with_scikit_learn(gap):
    rng, classes = np.random.default_rng(0), np.arange(90) % 2
    rows, weights = rng.standard_normal((90, 5)) + gap * classes[:, None], rng.uniform(0.1, 2, 90)
    theirs = LogisticRegression(C=7, solver="newton-cholesky", tol=1e-12).fit(rows, classes, weights)
    expected = [*theirs.coef_[0], *theirs.intercept_]
    np.testing.assert_allclose(ridge_logistic(rows, classes, weights, 7), expected, atol=1e-3)


def test_with_every_row_a_landmark_it_is_the_textbook_kernel_machine():
    rng, classes = np.random.default_rng(0), np.arange(24) % 2
    rows = rng.standard_normal((24, 4)) + classes[:, None]
    kernel = rbf_kernel(rows / rows.std(axis=0), gamma=1 / 4)

    def loss(at):
        margins = (2 * classes - 1) * (kernel @ at[:-1] + at[-1])
        return np.logaddexp(0, -margins).sum() + at[:-1] @ kernel @ at[:-1] / (2 * estimators._PENALTY)

    best = minimize(loss, np.zeros(25)).x
    found = np.diff(fit_kernel([range(4)], 0, rows, classes, np.arange(24), np.ones(24)).scores(rows))[:, 0]
    np.testing.assert_allclose(found, kernel @ best[:-1] + best[-1], atol=0.02)


def test_a_large_corpus_makes_no_larger_machine():
    rows, classes = make_moons(8000, noise=0.1, random_state=0)
    given = rows, classes, np.arange(8000), np.ones(8000)
    ours, plain = fit_kernel([range(2)], 0, *given), fit_baseline(0, *given)
    assert len(ours.scorer.vectors) == LANDMARKS
    assert min(np.mean(each.scores(rows).argmax(axis=1) == classes) for each in (ours, plain)) > 0.99


def test_one_class_is_refused(measured):
    with pytest.raises(ValueError, match="classes"):
        fit_detector(measured.select(measured.labels == "training"), SURVEY.columns, RECIPE)


def test_a_workload_weighs_one_and_simulation_does_not_drown_measurement(measured):
    honest = measured.select(measured.labels == "inference")
    made = simulated(measured, "inference", "inference")
    weights = row_weights(honest.join(honest).join(made), 0.1)
    assert (weights[:78].sum(), weights[78:].sum()) == pytest.approx((13, 1.3))
    # One measured workload says too little of a label to silence the simulator.
    weights = row_weights(honest.select(honest.families == "phi4").join(made), 0.1)
    assert (weights[:3].sum(), weights[3:].sum()) == pytest.approx((1, 7))
    assert row_weights(made, 0.1) == pytest.approx(1)


def test_hardening_learns_an_evasion_that_passes_for_inference(measured):
    held = np.isin(measured.families, ["granite8b", "olmo13b", "llama8b"])
    tested = measured.select(held & ((measured.strategies == "lora_dilute") | (measured.labels == "inference")))
    linear = get_recipe(LinearDiscriminantAnalysis(), SURVEY, 0)  # a fixed classifier that the evasion fools
    detectors = [
        fit_detector(measured.select(~held & known), SURVEY.columns, recipe)
        for recipe, known in ((linear, measured.genuine), (linear, True), (RECIPE, True))
    ]
    plain, hardened, default = (np.array(LABELS)[predict_dataset(each, tested)[0].argmax(axis=1)] for each in detectors)
    assert "training" not in plain
    assert list(hardened) == list(default) == list(tested.labels)
    assert set(answers(detectors[-1], tested)[tested.labels == "training"]) == {"training"}


@pytest.mark.parametrize("kind", ["inference", "serving"])
def test_simulated_inference_withholds_an_accusation_of_its_like(measured, kind):
    # These rows stand in for honest work with pauses, which no measured table has.
    paused = simulated(measured.select(np.isin(measured.strategies, ["throttle", "chunked_opt"])), "inference", kind)
    genuine = measured.select(measured.genuine)
    without, given = (fit_detector(each, SURVEY.columns, RECIPE) for each in (genuine, genuine.join(paused)))
    assert (predict_dataset(without, paused)[0].argmax(axis=1) == LABELS.index("training")).all()
    assert [any(isinstance(rule, GateRule) for rule in each.rules) for each in (without, given)] == [False, True]
    assert np.mean(answers(given, paused) == "training") < 0.02  # 0
    assert np.mean(answers(given, genuine) == answers(without, genuine)) > 0.98
