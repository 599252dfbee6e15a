"""`evaluate`: the protocol, the metrics, and the figures on the measured rows."""

from collections import defaultdict

import numpy as np
import pytest
from sklearn import metrics
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from xgboost import XGBClassifier

import powersig
from powersig import InputError
from powersig.corpus.sources import EMBEDDED_TABLES
from powersig.evaluation import protocol
from tests.signals import read_rows, write_rows

LLM, SMALL = EMBEDDED_TABLES
QUICK = {"recipe": GaussianNB(), "shuffles": 2, "control": False, "jobs": 1}


@pytest.fixture(scope="module")
def result():
    return powersig.evaluate(LLM)


def test_the_default_recipe_clears_its_floor_on_measured_rows(result):
    assert (result.evidence, result.recordings, len(result.macro_f1_by_shuffle)) == ("measured", 216, 8)
    assert result.macro_f1 >= 0.96  # 0.968
    assert result.baseline.score.macro_f1 >= 0.92  # 0.940
    assert result.inconclusive < 0.18  # 0.167, of which over half is too weak to clear
    assert result.calibration.error < 0.10  # 0.084
    assert result.control.macro_f1 < 0.45
    assert "Optimistic" in result.notes[0]
    assert "156 evasion" in result.warnings[0]


def test_the_metrics_agree_with_scikit_learn(result):
    shuffles = [[(p.label, p.predicted) for p in result.predictions if p.shuffle == n] for n in range(8)]

    def mean(metric, **options):
        return np.mean([metric(*zip(*pairs, strict=True), **options) for pairs in shuffles], axis=0)

    labels = list(result.recall)
    assert result.accuracy == pytest.approx(mean(metrics.accuracy_score))
    assert result.macro_f1 == pytest.approx(mean(metrics.f1_score, average="macro"))
    assert list(result.recall.values()) == pytest.approx(mean(metrics.recall_score, average=None, labels=labels))
    confusion = mean(metrics.confusion_matrix, labels=labels)
    np.testing.assert_allclose([list(row.values()) for row in result.confusion.values()], confusion)
    assert result.false_alarms["training"] == pytest.approx(confusion[1:, 0].sum() / confusion[1:].sum())
    assert {m.workload for m in result.mistakes} == {p.workload for p in result.predictions if p.label != p.predicted}


def test_no_held_out_family_reaches_a_fit(monkeypatch):
    fitted, pairs = {}, []
    fit, predict = protocol.fit_detector, protocol.predict_dataset

    def watched_fit(dataset, *rest):
        fitted["families"] = set(dataset.families)
        return fit(dataset, *rest)

    def watched_predict(detector, dataset):
        pairs.append((fitted["families"], set(dataset.families)))
        return predict(detector, dataset)

    monkeypatch.setattr(protocol, "fit_detector", watched_fit)
    monkeypatch.setattr(protocol, "predict_dataset", watched_predict)
    powersig.evaluate(LLM, **QUICK)
    assert len(pairs) == 20  # the recipe's folds and the baseline's
    assert all(not seen & held and len(seen | held) == 33 for seen, held in pairs)


def near_copies(rows):
    """Exact copies are refused."""
    return [row | {"wav_spec_centroid_hz": 1000.5 + number} for number, row in enumerate(rows)]


def test_a_corpus_that_can_only_be_memorised_scores_chance(tmp_path):
    rng, rows = np.random.default_rng(0), read_rows(LLM)
    made = defaultdict(lambda: rows[rng.integers(len(rows))])
    tags = ("workload", "capture", "label", "family", "kind", "strategy")
    table = write_rows(tmp_path / "t.csv", near_copies(made[r["workload"]] | {t: r[t] for t in tags} for r in rows))
    assert powersig.evaluate(table, shuffles=1, control=False).macro_f1 < 0.5


def test_more_captures_of_the_same_workloads_do_not_narrow_the_interval(tmp_path):
    model = powersig.train(SMALL, recipe=GaussianNB(), shuffles=1, jobs=1).model
    once = powersig.evaluate(LLM, model=model)
    tenfold = powersig.evaluate(write_rows(tmp_path / "t.csv", near_copies(read_rows(LLM) * 10)), model=model)
    low, high = once.intervals["accuracy"]
    assert low < once.accuracy < high
    assert tenfold.intervals["accuracy"] == pytest.approx((low, high))


@pytest.mark.parametrize(("fitted", "tried", "wrong"), [(LLM, SMALL, 0), (SMALL, LLM, 12)], ids=["llm", "small"])
def test_few_wrong_labels_are_given_on_the_other_table(fitted, tried, wrong):
    found = powersig.evaluate(tried, model=powersig.train(fitted, folds=2, shuffles=1, jobs=1).model)
    assert found.seen is None or list(found.seen.accuracy_by_family) == ["sort"]
    assert found.outcomes["wrong"] <= wrong + 1


@pytest.mark.parametrize(("fitted", "tried", "share"), [(LLM, SMALL, 1), (SMALL, LLM, 0.8)], ids=["llm", "small"])
def test_the_novelty_check_withholds_most_errors_of_a_fixed_classifier_on_the_other_table(fitted, tried, share):
    linear = make_pipeline(StandardScaler(), LogisticRegression())
    found = powersig.evaluate(tried, model=powersig.train(fitted, recipe=linear, folds=2, shuffles=1, jobs=1).model)
    withheld, given = found.outcomes["wrong_withheld"], found.outcomes["wrong"]
    assert withheld / (withheld + given) > share - 0.025


def test_a_fixed_model_is_scored_apart_on_the_families_it_has_seen(tmp_path):
    rows = [row for row in read_rows(LLM) if row["family"] not in ("llama8b", "cumsum")]
    model = powersig.train(write_rows(tmp_path / "t.csv", rows), folds=2, shuffles=1, jobs=1).model
    found = powersig.evaluate(LLM, model=model)
    assert list(found.unseen.accuracy_by_family) == ["cumsum", "llama8b"]
    assert (found.seen.recordings, found.unseen.recordings, found.folds) == (201, 15, None)
    with pytest.raises(InputError, match=r"^--recipe"):
        powersig.evaluate(LLM, model=model, recipe="forest")


def test_the_baseline_beside_a_score_is_the_recipe_of_that_name(run):
    beside = powersig.evaluate(LLM, **QUICK).baseline
    alone = powersig.evaluate(LLM, **QUICK | {"recipe": "baseline"})
    assert (beside.score.macro_f1_by_shuffle, alone.baseline) == (alone.macro_f1_by_shuffle, None)
    assert "kernel minus baseline" in run("evaluate", SMALL, "--shuffles", 1, "--no-control", "--jobs", 1).out


def test_two_recipes_are_compared_on_the_same_folds():
    found = powersig.evaluate(LLM, **QUICK, compare=LinearDiscriminantAnalysis())
    other = found.comparison
    assert other.macro_f1_difference == pytest.approx(found.macro_f1 - other.score.macro_f1)
    assert all(found.accuracy_by_family[f] < other.score.accuracy_by_family[f] for f in other.families_worse)
    assert other.families_worse
    assert powersig.evaluate(LLM, **QUICK, compare=GaussianNB()).comparison.difference_interval == (0, 0)


def test_the_seed_decides_the_result_and_the_cores_do_not():
    first = powersig.evaluate(LLM, **QUICK)
    assert powersig.evaluate(LLM, **QUICK | {"jobs": 2}).macro_f1_by_shuffle == first.macro_f1_by_shuffle
    assert powersig.evaluate(LLM, **QUICK, seed=1).macro_f1_by_shuffle != first.macro_f1_by_shuffle


def test_plots_folds_and_predictions_are_saved(tmp_path):
    found = powersig.evaluate(LLM, **QUICK, compare=GaussianNB(), out=tmp_path / "new")
    predictions = read_rows(tmp_path / "new" / "predictions.csv")
    assert np.mean([row["label"] == row["predicted"] for row in predictions]) == pytest.approx(found.accuracy)
    assert len(read_rows(tmp_path / "new" / "folds.csv")) == 2 * 33
    for name in ("confusion", "families", "calibration"):
        assert (tmp_path / "new" / f"{name}.png").read_bytes().startswith(b"\x89PNG")


def test_raw_meter_logs_run_to_metrics_and_come_with_a_caution(data):
    found = powersig.evaluate(data / "meter-runs" / "manifest.csv", control=False)
    assert (found.feature_set, found.recordings, found.folds) == ("meter", 140, 4)
    assert list(found.recall) == ["training", "inference"]
    assert "about chance" in found.notes[-1]
    assert not found.errors


def test_a_few_families_without_an_error_leave_a_wide_interval(corpus):
    found = powersig.evaluate(corpus, shuffles=1, control=False, jobs=1)
    assert (found.accuracy, found.false_alarms["training"]) == (1, 0)
    assert found.intervals["training"] == pytest.approx((0.025 ** (1 / 3), 1))
    assert found.false_alarm_intervals["training"] == pytest.approx((0, 1 - 0.025 ** (1 / 6)))


def test_evaluate_counts_what_classify_would_say(corpus, tmp_path):
    model, good = powersig.train(corpus, shuffles=1, jobs=1).model, np.load(corpus.parent / "training-0.npy")
    for name, samples in (("good", good), ("stuck", np.append(good, np.zeros(2 * len(good)))), ("short", good[:999])):
        np.save(tmp_path / f"{name}.npy", samples)
    rows = [
        {"path": f"{n}.npy", "label": "training", "family": n, "rate_hz": 40_000} for n in ("good", "stuck", "short")
    ]
    found = powersig.evaluate(write_rows(tmp_path / "m.csv", rows), model=model)
    assert (found.outcomes["right"], found.outcomes["inconclusive"], found.unusable) == (1, 1, 1)
    labels = [each.label for each in powersig.classify(tmp_path / "m.csv", model=model).results]
    assert labels == ["training", "inconclusive", "inconclusive"]


def test_one_window_in_two_families_is_a_leak(tmp_path):
    copy = write_rows(tmp_path / "t.csv", [row | {"family": row["family"] + "2"} for row in read_rows(SMALL)])
    with pytest.raises(InputError, match="leaks"):
        powersig.evaluate([SMALL, copy], **QUICK)


@pytest.mark.parametrize(
    ("estimator", "accuracy"),
    [
        (make_pipeline(StandardScaler(), SVC(decision_function_shape="ovo")), 0.940),
        (make_pipeline(StandardScaler(), SVC(class_weight={"training": 1, "inference": 3, "non-ai": 2})), 0.954),
        (GridSearchCV(LinearDiscriminantAnalysis(solver="lsqr"), {"shrinkage": [0.1, 0.5]}, cv=GroupKFold(2)), 0.894),
        (make_pipeline(StandardScaler(), XGBClassifier(n_estimators=5, n_jobs=1)), 0.907),
    ],
    ids=["pairwise margins", "named weights", "search by family", "numbered labels"],
)
def test_a_researchers_estimator_is_fitted_as_it_expects(estimator, accuracy):
    assert powersig.evaluate(LLM, **QUICK | {"recipe": estimator, "shuffles": 1}).accuracy > accuracy - 0.025


def test_an_estimator_that_fails_is_bad_input():
    with pytest.raises(InputError, match=r"^SVC"):
        powersig.evaluate(LLM, **QUICK | {"recipe": SVC(C=-1)})
