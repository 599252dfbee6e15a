"""`classify`, from recordings and from tables."""

import numpy as np
import pytest
from scipy.signal import lfilter

import powersig
from powersig import ReadOptions, Trace, trace_from_array
from powersig.corpus.sources import EMBEDDED_TABLES
from powersig.trace import Block
from tests.signals import read_rows, tone, work, write_rows

LLM = EMBEDDED_TABLES[0]
RATE_HZ = 40_000


@pytest.fixture(scope="module")
def model(corpus):
    return powersig.train(corpus, shuffles=1, jobs=1).model


def classified(samples, model=None, rate_hz=RATE_HZ):
    (result,) = powersig.classify(trace_from_array(samples, rate_hz=rate_hz), model=model).results
    return result


def stretches(*labels):
    return np.concatenate([work(label, rate_hz=RATE_HZ, seed=90 + n) for n, label in enumerate(labels)])


@pytest.mark.parametrize("label", ["training", "inference", "non-ai"])
def test_a_model_from_recordings_labels_new_ones(model, label):
    result = classified(stretches(label), model)
    assert result.label == label == max(result.probabilities, key=result.probabilities.get)
    assert sum(result.probabilities.values()) == pytest.approx(1)


def test_a_minority_of_windows_is_named_in_the_reason(model):
    result = classified(stretches("inference", "training", "inference"), model)
    assert result.label == "inference"
    assert [window.label for window in result.windows] == ["inference", "training", "inference"]
    assert "1 training" in result.reason


def test_a_recording_that_is_mostly_unhealthy_is_inconclusive(model):
    result = classified(np.concatenate([stretches("training"), np.zeros(10 * RATE_HZ)]), model)
    assert (result.label, result.reason[:4]) == ("inconclusive", "flat")


def test_one_window_does_not_speak_for_a_recording_of_scraps(model):
    whole = stretches("training")
    blocks = [Block(whole, 0), *(Block(whole[:RATE_HZ], 10 * n, n) for n in range(1, 20))]
    (result,) = powersig.classify(Trace("scraps", "test", RATE_HZ, lambda _: blocks), model=model).results
    assert (result.label, result.reason[:4]) == ("inconclusive", "gaps")


@pytest.mark.parametrize(
    "make",
    [
        lambda noise: tone(1000, 200_000, len(noise)) + 0.01 * noise,
        lambda noise: np.sin(np.linspace(0, 450, len(noise)) ** 2) + 0.01 * noise,
        lambda noise: noise * np.where(np.arange(len(noise)) % 250_000 < 200, 1000, 1),
    ],
    ids=["tone", "sweep", "clicks"],
)
def test_the_shipped_model_abstains_on_what_is_no_gpu(make):
    result = classified(make(np.random.default_rng(0).standard_normal(1_000_000)), rate_hz=200_000)
    assert (result.label, result.reason[:10]) == ("inconclusive", "unfamiliar")


def test_noise_alone_is_never_called_ai_and_comes_with_a_caution():
    result = classified(np.random.default_rng(0).standard_normal(1_000_000), rate_hz=200_000)
    assert result.label == "non-ai"
    assert "detached probe" in result.reason


def test_the_shipped_model_takes_38_kilosamples():
    (window,) = classified(work(rate_hz=38_000), rate_hz=38_000).windows
    assert window.novelty is not None


def test_the_shipped_model_needs_only_its_twenty_columns(tmp_path):
    used = powersig.load_model(LLM.parent.parent / "models" / "h200.json").card["features"]
    bare = write_rows(tmp_path / "t.csv", [{name: row[name] for name in used} for row in read_rows(LLM)])
    full, found = powersig.classify(LLM).results, powersig.classify(bare).results
    assert len(found) == 372
    assert [each.probabilities for each in found] == [each.probabilities for each in full]


def test_a_recording_and_its_table_get_the_same_answer(corpus, tmp_path):
    np.save(tmp_path / "clipped.npy", stretches("training").clip(-1, 1))
    inputs, options = [corpus, tmp_path / "clipped.npy"], ReadOptions(rate_hz=RATE_HZ)
    powersig.extract_features(inputs, feature_set="survey+structure", options=options, out=tmp_path / "t.csv")
    direct, stored = powersig.classify(inputs, options=options), powersig.classify(tmp_path / "t.csv")
    assert [(r.label, r.reason, r.probabilities) for r in stored.results] == [
        (r.label, r.reason, r.probabilities) for r in direct.results
    ]
    assert direct.results[-1].reason.startswith("clipped")


def test_the_real_h100_captures_are_too_short(data):
    results = powersig.classify(data / "sidecapture-h100").results
    assert [each.label for each in results] == ["inconclusive"] * 4
    for each, seconds in zip(results, ("0.015", "0.11", "0.11", "0.11"), strict=True):
        assert each.windows[0].problem.kind == "too-short" and f"{seconds} s" in each.reason


def test_the_real_a100_meter_traces_are_too_slow(data):
    results = powersig.classify(sorted((data / "shunt").glob("*.csv"))).results
    assert [each.label for each in results] == ["inconclusive"] * 2
    assert all(each.windows[0].problem.kind == "too-slow" and "4.78" in each.reason for each in results)


def test_a_meter_log_is_told_what_to_do_instead(data):
    log = data / "meter-runs" / "training" / "gnmt_PyTorch_nvidia_smi_1.txt"
    (result,) = powersig.classify(log, options=ReadOptions(rate_hz=1)).results
    assert result.label == "inconclusive"
    assert "meters" in result.reason
    assert "powersig train" in result.reason


@pytest.mark.parametrize("pole", [0.85, 0.94, 0.974, 0.99])
def test_coloured_noise_is_never_called_ai(pole, tmp_path):
    noise = trace_from_array(lfilter([1], [1, -pole], np.random.default_rng(0).standard_normal(1_000_000)), rate_hz=2e5)
    for name in ("survey+structure", "survey"):
        powersig.extract_features(noise, feature_set=name, out=tmp_path / f"{name}.csv")
    inputs = [noise, tmp_path / "survey+structure.csv", tmp_path / "survey.csv"]
    *labels, by_table_part = (each.label for each in powersig.classify(inputs).results)
    assert labels in (["non-ai"] * 2, ["inconclusive"] * 2)
    assert by_table_part in ("non-ai", "inconclusive")


def test_a_bad_row_stops_no_other(corpus, tmp_path):
    rows = read_rows(LLM)[:3]
    rows[0]["label"], rows[1]["env_cv"] = "unknown", "#DIV/0!"
    listed = [row | {"path": corpus.parent / row["path"]} for row in read_rows(corpus)[:2]]
    listed[1]["rate_hz"] = "fast"
    found = powersig.classify([write_rows(tmp_path / "t.csv", rows), write_rows(tmp_path / "m.csv", listed)])
    assert [each.error is None for each in found.results] == [True, False, True, True, False]
