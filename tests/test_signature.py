"""The signature against a textbook version, and how it follows load."""

import numpy as np
import pytest
from powersig.detection.signature import NEIGHBOURS
from powersig.detection.signature_fit import Prior, fit_pattern, whitening_of
from scipy import stats
from scipy.spatial.distance import mahalanobis

import powersig
from powersig.audit.decision.fitting import Sample
from powersig.audit.decision.signature import Pattern, Signature
from powersig.features.feature_set import Column
from tests.audits import RATE_HZ, as_trace, samples
from tests.node_logs import as_meter, readings
from tests.signals import write_rows

PRIOR = Prior(np.full(4, 0.1), 0.0, 0.3, 3)


def correlated(count, seed):
    return np.random.default_rng(seed).standard_normal((count, 4)) @ np.triu(np.ones((4, 4))) + 100


def sample(rows, recordings):
    owners = np.arange(len(rows)) * recordings // len(rows)
    return Sample(rows, owners, owners, 1)


def test_the_distance_is_mahalanobis_from_the_mean_of_the_nearest():
    examples, rows = correlated(50, 0), correlated(600, 1)[::60] * 1.01
    inverse = np.linalg.inv(np.cov(examples.T))
    expected = []
    for row in rows:
        nearest = sorted(examples, key=lambda each, row=row: mahalanobis(row, each, inverse))[:NEIGHBOURS]
        expected.append(mahalanobis(row, np.mean(nearest, axis=0), inverse) / np.sqrt(4) / 1.7)
    near, far = (Pattern(n, examples + s, whitening_of(np.cov(examples.T)), 1.7) for n, s in (("near", 0), ("far", 50)))
    signature = Signature(tuple(Column(name, (name,)) for name in "abcd"), (far, near))
    distances, names = signature.measure_rows(np.vstack([rows, np.full(4, np.nan)]))
    assert distances[:-1] == pytest.approx(expected) and np.isnan(distances[-1])
    assert set(names[:-1]) == {"near"}


def test_with_one_window_the_limit_is_students_prediction_bound_of_the_prior():
    pattern = fit_pattern("", sample(correlated(1, 0), 1), PRIOR, 0.01, 0.01).pattern
    assert np.log(pattern.limit) == pytest.approx(stats.t.ppf(0.99, 2) * 0.3 * np.sqrt(1 + 1 / 3))


@pytest.mark.parametrize(("rate", "most", "shift", "caught"), [(0.1, 0.1, 4, 0.903), (0.01, 0.012, 6, 0.931)])
def test_fresh_windows_pass_the_limit_no_more_often_than_asked_and_shifted_ones_do(rate, most, shift, caught):
    """A prediction bound holds on average over enrolments."""
    patterns = [fit_pattern("", sample(correlated(400, seed), 10), PRIOR, rate, rate).pattern for seed in range(10)]
    fresh = correlated(4000, 99)
    assert np.mean([each.distances(fresh) > 1 for each in patterns]) < most  # 0.086 and 0.011
    assert np.mean([each.distances(fresh + np.array([0, 0, 0, shift])) > 1 for each in patterns]) > caught - 0.025


def test_two_loads_in_one_pattern_do_not_widen_it_in_every_direction():
    rows = correlated(200, 0) + np.repeat([[0, 0, 0, 0], [12, 0, 0, 0]], 100, axis=0)
    pattern = fit_pattern("", sample(rows, 2), PRIOR, 0.01, 0.01).pattern
    assert np.mean(pattern.distances(correlated(100, 1)) > 1) <= 0.02  # 0
    assert np.mean(pattern.distances(correlated(100, 1) + np.array([0, 0, 0, 15])) > 1) >= 0.98  # 1


def serving(prompt_tokens, seconds):
    given = {"prompt_tokens": prompt_tokens, "seconds": seconds, "rate_hz": RATE_HZ, "seed": prompt_tokens}
    return as_trace(powersig.simulate("serving", **given).trace.samples(), f"prompt{prompt_tokens}")


def test_the_prompts_between_those_enrolled_are_covered_and_training_is_not():
    traces = [serving(prompt, 15) for prompt in (150, 500, 1500)]
    made = powersig.enroll(traces, declared="inference", accept_training_like=True).reference
    tried = [serving(280, 8), serving(900, 8), as_trace(samples("full:share_serving", 8, 80))]
    verdicts = [powersig.verify(each, declared="inference", reference=made).verdict for each in tried]
    assert verdicts == ["consistent", "consistent", "violation"]
    assert any("between prompt150 and prompt500 are thin" in each for each in made.advice)


@pytest.mark.parametrize(("workload", "between"), [("chat", "consistent"), ("", "violation")])
def test_a_meter_follows_load_where_the_manifest_names_one_workload(run, tmp_path, workload, between):
    rows = []
    for seed, (rate_hz, level_w) in enumerate([(2, 200), (8, 400)] * 2):
        powersig.formats.write_trace(as_meter(readings(level_w, 900, seed)), tmp_path / f"{seed}.npy")
        rows.append({"path": f"{seed}.npy", "workload": workload, "request_rate_hz": rate_hz})
    done = run("enroll", write_rows(tmp_path / "m.csv", rows), "--declared", "inference", "--out", tmp_path / "r.json")
    assert ("Record request_rate_hz 4" in done.out) == bool(workload)
    tried = [readings(290, 900, 9), 290 + 8 * (readings(290, 900, 9) - 290), readings(580, 900, 9)]
    found = [powersig.verify(as_meter(each), declared="inference", reference=tmp_path / "r.json") for each in tried]
    assert [each.verdict for each in found] == [between, "violation", "violation"]


def started(seconds, warm_s, seed):
    return readings(300, seconds, seed) + 100 * np.clip((warm_s - np.arange(seconds)) / 20, 0, 1)


def test_warm_up_is_covered_however_often_it_comes_but_not_for_ever():
    traces = [as_meter(started(900, 50 + 5 * seed, seed), f"run{seed}") for seed in range(4)]
    made = powersig.enroll(traces, declared="inference").reference
    restarts = np.concatenate([started(607, 55, seed) for seed in range(10, 34)])
    unsettled = np.concatenate([started(67, 55, seed) for seed in range(40, 70)])
    found = [powersig.verify(as_meter(each), declared="inference", reference=made) for each in (restarts, unsettled)]
    assert [each.verdict for each in found] == ["consistent", "violation"]
