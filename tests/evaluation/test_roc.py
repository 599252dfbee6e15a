"""ROC curves against scikit-learn's."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score, roc_curve

from powersig.corpus.sources import EMBEDDED_TABLES
from powersig.evaluation.metrics import roc_of


@pytest.mark.parametrize("count, digits", [(60, 1), (60, 9), (3000, 9)])
def test_the_figures_are_the_textbooks(count, digits):
    rng = np.random.default_rng(count + digits)
    is_own, family = rng.random(count) < 0.4, np.arange(count) % 12
    scores = (rng.normal(size=count) + is_own).round(digits)
    weights = rng.multinomial(12, np.full(12, 1 / 12), 400)
    found = roc_of(scores[np.newaxis], is_own, family, weights)
    accused, caught, _ = roc_curve(is_own, scores, drop_intermediate=False)
    assert found.auc == pytest.approx(roc_auc_score(is_own, scores))
    for each in found.detection:
        assert each.detection_rate == pytest.approx(caught[accused <= each.false_alarm_rate].max())
    assert np.trapezoid(*np.array(found.points).T[::-1]) == pytest.approx(found.auc, abs=0.002)
    low, high = np.quantile([roc_auc_score(is_own, scores, sample_weight=w[family]) for w in weights], [0.025, 0.975])
    assert found.auc_interval[0] <= low + 0.002 and high - 0.002 <= found.auc_interval[1]


def test_copies_within_a_family_do_not_narrow_the_interval():
    rng = np.random.default_rng(0)
    is_own, family, weights = np.arange(40) < 20, np.arange(40), rng.multinomial(40, np.full(40, 1 / 40), 400)
    scores = rng.normal(size=40) + is_own
    once, often = (
        roc_of(np.repeat(scores, n)[None], np.repeat(is_own, n), np.repeat(family, n), weights) for n in (1, 50)
    )
    assert often.auc_interval == pytest.approx(once.auc_interval)


def test_evaluate_gives_them_by_label(run, tmp_path):
    given = ("evaluate", EMBEDDED_TABLES[0], "--recipe", "baseline", "--shuffles", 1, "--no-control")
    found = run(*given, "--json").json
    assert found["auc"].keys() == {"training", "inference", "non-ai"}
    assert all(each["auc_interval"][0] < each["auc"] <= each["auc_interval"][1] for each in found["roc"].values())
    assert "AUC" in run(*given, "--out", tmp_path).out
    assert (tmp_path / "roc.png").exists()
