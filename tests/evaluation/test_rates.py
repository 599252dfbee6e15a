"""Decimation to several rates at once, the slow features, and `evaluate --rates`."""

import json
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy import signal, stats
from sklearn.naive_bayes import GaussianNB

from powersig import InputError, ReadOptions, Window, evaluate, evaluate_rates, trace_from_array
from powersig.corpus.rates import extract_at_rates
from powersig.corpus.records import Entry
from powersig.corpus.sources import EMBEDDED_TABLES
from powersig.dsp.copies import decimated
from powersig.evaluation.protocol import CrossValidation
from powersig.features.paper import slow_features
from powersig.features.survey import SUB20K
from powersig.trace import Block
from tests.signals import features, in_blocks, read_rows, tone, work, write_rows

QUICK = {"recipe": GaussianNB(), "control": False, "jobs": 1}


def joined(trace):
    return np.concatenate([block.samples for block in trace.blocks()])


def at_rates(trace, rates_hz, window_s=5.0):
    fast = SUB20K.with_window(window_s)
    sets = {rate: fast if rate >= 38_000 else slow_features(rate, window_s, level=False) for rate in rates_hz}
    return extract_at_rates(Entry("made up", trace), trace, sets=list(sets.items()))


def slow(samples, rate_hz, *, level=False):
    return slow_features(rate_hz, 5, level=level).compute(Window(0, 5, samples, rate_hz))


@pytest.mark.parametrize("block", [999, 2000, 1 << 18])
def test_copies_are_filtered_or_averaged_as_the_textbook_does(block):
    samples = work(rate_hz=40_000, seconds=3) + 2 * tone(3, 40_000, 120_000) + 5
    same, filtered, averaged = map(joined, decimated(in_blocks(samples, 40_000, block), [40_000, 10_000, 10]))
    np.testing.assert_array_equal(same, samples)
    expected = signal.resample_poly(samples, 1, 4, window=signal.firwin(103, 0.25, window=("kaiser", 8)))
    np.testing.assert_allclose(filtered[20:-20], expected[20:-20], atol=0.01)
    np.testing.assert_allclose(averaged, samples.reshape(30, -1).mean(axis=1))


def test_means_over_a_fractional_number_of_samples_do_not_drift():
    samples = np.random.default_rng(0).random(10_000).astype(np.float16)
    parts = np.split(samples.astype(float), np.rint(np.arange(1, 70) * 1000 / 7).astype(int))
    np.testing.assert_allclose(joined(decimated(in_blocks(samples, 1000, 97), [7])[0]), [part.mean() for part in parts])


def test_a_tone_above_the_new_nyquist_rate_does_not_fold_down():
    (copy,) = decimated(trace_from_array(tone(1100, 200_000, 200_000), rate_hz=200_000), [1000])
    assert joined(copy).std() < 1e-3


def test_uneven_meter_readings_are_averaged_by_their_times():
    times_s = np.array([0, 0.3, 0.5, 1.1, 1.6, 2.2])
    trace = replace(trace_from_array(times_s, rate_hz=2.5), read=lambda _: [Block(np.arange(6.0), 0, 0, times_s)])
    assert joined(decimated(trace, [1])[0]).tolist() == [1, 3.5, 5]


def test_gaps_and_times_survive():
    samples = work(rate_hz=40_000, seconds=6)
    blocks = [Block(samples, 0.0), Block(samples, 100.0, 1)]
    trace = replace(trace_from_array(samples, rate_hz=40_000), read=lambda _: blocks, start_s=1.0)
    for recording in at_rates(trace, [38_000, 1000, 1]):
        assert [window.start_s for window in recording.windows if not window.problem] == pytest.approx([1, 100])


def test_all_rates_come_from_one_pass_in_constant_memory():
    samples, passes = work(rate_hz=40_000, seconds=0.5).astype(np.float32), []

    def peak(blocks):
        def read(_):
            passes.append(blocks)
            return (Block(samples.copy(), n / 2) for n in range(blocks))

        tracemalloc.start()
        found = at_rates(replace(trace_from_array(samples, rate_hz=40_000), read=read), [38_000, 1000, 10], 1)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert [len(recording.windows) for recording in found] == [blocks // 2] * 3
        return most

    assert peak(20) * 1.2 > peak(80)
    assert passes == [20, 80]


def test_the_recorded_rate_gives_the_usual_features():
    samples = work()
    own, lower = at_rates(trace_from_array(samples, rate_hz=200_000), [200_000, 38_000])
    assert own.windows[0].features == features(samples, 200_000, "sub20k")
    assert lower.windows[0].features == pytest.approx(own.windows[0].features, rel=0.02)


@pytest.mark.parametrize(("damage", "kind"), [(np.sign, "clipped"), (lambda x: x * np.nan, "non-finite")])
def test_a_fault_that_filtering_would_hide_is_marked_at_every_rate(damage, kind):
    samples = work(rate_hz=80_000, seconds=10)
    samples[500_000:600_000] = damage(samples[500_000:600_000]) * 20
    for recording in at_rates(trace_from_array(samples, rate_hz=80_000), [38_000, 1000, 1]):
        assert [window.problem and window.problem.kind for window in recording.windows] == [None, kind]


def test_slow_features_agree_with_the_textbook():
    samples = work(rate_hz=40_000)[::40] ** 2
    found = slow(samples, 1000, level=True)
    frequency_hz, power = signal.periodogram(samples, 1000, np.hanning(5000))
    expected = {
        "slow_skew": stats.skew(samples),
        "slow_p90": np.percentile(stats.zscore(samples), 90),
        "slow_frac_0.5_2hz": power[(frequency_hz > 0.5) & (frequency_hz <= 2)].sum() / power[1:].sum(),
        "slow_env_cv": stats.variation(samples.reshape(-1, 8).std(axis=1)),
        "slow_mean": samples.mean(),
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("rate_hz", "groups"), [(1000, ["shape", "spectrum", "envelope"]), (10, ["shape", "spectrum"]), (1, ["shape"])]
)
def test_a_coils_slow_features_ignore_gain_sign_and_offset(rate_hz, groups):
    samples = np.random.default_rng(0).exponential(size=5 * rate_hz)
    assert slow(7 - 1e3 * samples, rate_hz) == pytest.approx(slow(samples, rate_hz))
    assert list(slow_features(rate_hz, 5, level=False).views) == groups


def test_every_rate_has_the_same_folds_and_the_fastest_is_plain_evaluate(corpus, monkeypatch):
    runs, original = [], CrossValidation.run
    monkeypatch.setattr(CrossValidation, "run", lambda self, recipe: runs.append(self) or original(self, recipe))
    study = evaluate_rates(corpus, [1, 40_000, 1000, 1000], folds=3, shuffles=2, **QUICK)
    plain = evaluate(corpus, folds=3, shuffles=2, **QUICK)
    described = [(each.rate_hz, each.decimation, each.feature_set) for each in study.rates]
    assert described == [(40_000, "none", "sub20k"), (1000, "filtered", "slow"), (1, "averaged", "slow")]
    assert [each.plan.tolist() for each in runs] == [runs[-1].plan.tolist()] * 5  # evaluate adds its baseline
    fastest, *_, slowest = study.rates
    assert (fastest.confusion, fastest.intervals) == (plain.confusion, plain.intervals)
    assert slowest.macro_f1_change == pytest.approx(slowest.macro_f1 - fastest.macro_f1)
    assert slowest.macro_f1_change < 0
    assert study.majority_accuracy == pytest.approx(1 / 3)


def test_only_a_sensor_that_passes_dc_gets_the_level(corpus):
    coil, clamp = (evaluate_rates(corpus, [1], options=ReadOptions(coupling=c), **QUICK) for c in ("auto", "dc"))
    assert (coil.rates[0].groups, clamp.rates[0].groups) == (("shape",), ("shape", "level"))
    assert "--coupling dc" in " ".join(coil.notes)


def test_meter_logs_are_studied_on_their_level(tmp_path):
    rng, rows = np.random.default_rng(0), []
    for family in range(4):
        for label, level_w in (("training", 600), ("inference", 300)):
            np.save(tmp_path / f"{label}{family}.npy", rng.normal(level_w, 10, 1800))
            rows.append({"path": f"{label}{family}.npy", "label": label, "family": family, "rate_hz": 10})
    study = evaluate_rates(write_rows(tmp_path / "manifest.csv", rows), [10, 0.5], **QUICK)
    assert (study.window_s, [each.accuracy for each in study.rates]) == (60, [1, 1])


def test_a_bad_file_stops_no_other_and_is_missing_at_every_rate(corpus, tmp_path):
    rows = [{**row, "path": corpus.parent / row["path"]} for row in read_rows(corpus)]
    np.save(tmp_path / "clipped.npy", work(rate_hz=40_000).clip(-1, 1))
    rows += [{**rows[0], "path": name} for name in ("clipped.npy", "missing.npy")]
    study = evaluate_rates(write_rows(tmp_path / "manifest.csv", rows), [38_000, 10], **QUICK)
    assert [each.recordings for each in study.rates] == [9, 9]
    assert [Path(error.source).name for error in study.errors] == ["missing.npy"]
    assert "clipped.npy" in " ".join(study.warnings)


def test_the_command_prints_and_saves(run, corpus, tmp_path):
    arguments = ("evaluate", corpus, "--rates", "38k,10", "--folds", 3, "--shuffles", 1, "--jobs", 1)
    done = run(*arguments, "--out", tmp_path)
    assert done.code == 0
    assert all(text in done.out for text in ("38 kS/s", "slow: shape, spectrum", "0.946", "false alarms"))
    assert (tmp_path / "rates.png").read_bytes().startswith(b"\x89PNG")
    saved = json.loads((tmp_path / "rates.json").read_text())
    assert run(*arguments, "--json", "--no-control").json == {**saved, "control": None}
    accuracies = [float(row["accuracy"]) for row in read_rows(tmp_path / "rates.csv")]
    assert accuracies == pytest.approx([each["accuracy"] for each in saved["rates"]])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["200k"], "40 kS/s"),
        (["fast"], "'fast'"),
        ([","], "--rates"),
        (["10,0"], "range"),
        (["10,nan"], "range"),
        (["0.5"], "2 samples"),
        (["10", "--window", -1], "--window"),
        (["10", "--set", "phases"], "--set"),
        (["10", "--model", "model.json"], "--model"),
    ],
)
def test_bad_rates_are_refused(run, corpus, arguments, message):
    done = run("evaluate", corpus, "--rates", *arguments)
    assert done.code == 2
    assert message in done.err


@pytest.mark.parametrize(("corpora", "message"), [(None, "^--rates"), (EMBEDDED_TABLES[0], "feature table")])
def test_features_cannot_be_decimated(corpora, message):
    with pytest.raises(InputError, match=message):
        evaluate_rates(corpora, [1000])
