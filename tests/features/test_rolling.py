"""The rolling path against `extract`, which works on every window from scratch."""

import tracemalloc
from dataclasses import replace
from itertools import count, islice

import numpy as np
import pytest

from powersig import trace_from_array
from powersig.features.extract import Extractor, Windowing, extract
from powersig.features.feature_set import features_of
from powersig.features.registry import get_feature_set
from powersig.trace import Block
from tests.signals import in_blocks, tone, work

SURVEY = get_feature_set("survey")
RATE = 200_000


def agreeing(trace, feature_set=SURVEY, hop_s=1.0):
    """Compare the two paths, and return the windows."""
    extractor = Extractor(trace, Windowing(feature_set, hop_s, True, features_of(feature_set.columns)))
    rolled = list(extractor)
    plain = Extractor(trace, Windowing(feature_set, hop_s, True))
    for ours, theirs in zip(rolled, plain, strict=True):
        assert replace(ours, features={}) == replace(theirs, features={})
        assert bool(ours.features) == bool(theirs.features)
        for name in features_of(feature_set.columns) if theirs.features else ():
            floor = 2e-4 if name.endswith(("skew", "kurtosis", "lag1", "peak")) else 1e-6 if "_over_" in name else 1e-9
            assert ours.features[name] == pytest.approx(theirs.features[name], rel=3e-4, abs=floor), name
    assert extractor.warnings == plain.warnings
    return rolled


def stepped(seconds=7.3):
    """What a DC-coupled probe sees: the load's level as well as its changes."""
    samples = work(seconds=seconds)
    return samples + 40 + 8 * (np.arange(len(samples)) / RATE % 0.6 < 0.39)


@pytest.mark.parametrize(
    ("label", "dtype", "hop_s"),
    [("training", "f4", 1), ("inference", "f2", 0.5), ("non-ai", "f8", 1), ("training", "f4", 0.7001)],
)
def test_survey_numbers_are_those_of_extract(label, dtype, hop_s):
    windows = agreeing(in_blocks(work(label, seconds=7.3).astype(dtype), RATE, 30_011), hop_s=hop_s)
    assert len(windows) >= 4
    assert not any(window.problem for window in windows)
    assert "wav_spec_flatness" not in windows[0].features


@pytest.mark.parametrize("rate_hz", [38_147, 1_953_125])
def test_other_rates(rate_hz):
    agreeing(trace_from_array(work(rate_hz=rate_hz, seconds=6.1).astype("f4"), rate_hz=rate_hz))


@pytest.mark.parametrize("coupling", ["auto", "dc", "ac"])
def test_a_dc_coupled_probe(coupling):
    agreeing(in_blocks(stepped().astype("f4"), RATE, 1 << 18, coupling=coupling))


@pytest.mark.parametrize("gain", [1e-30, 1e-6, 1e25])
def test_any_gain(gain):
    agreeing(trace_from_array((work(seconds=6) * gain).astype("f4"), rate_hz=RATE))


def test_a_strong_line_above_the_band_does_not_fold_into_it():
    samples = work(seconds=6)
    agreeing(trace_from_array(samples + 3 * tone(49_940, RATE, len(samples)), rate_hz=RATE))


@pytest.mark.parametrize("kind", ["clipped", "flat", "non-finite", "mains-hum", "noise"])
def test_faults_come_and_go_in_the_same_windows(kind):
    samples = work(seconds=14).astype("f4")
    spell = samples[6 * RATE : 8 * RATE]
    if kind == "clipped":
        np.clip(samples, -5, 5, out=samples)
        spell[:] = np.clip(spell * 9, -5, 5)
    elif kind == "mains-hum":
        spell += 9 * tone(50, RATE, len(spell))
    elif kind == "noise":
        samples[6 * RATE :] = np.random.default_rng(1).standard_normal(8 * RATE)
    else:
        spell[:] = np.nan if kind == "non-finite" else 0.25
    windows = agreeing(trace_from_array(samples, rate_hz=RATE))
    found = ["noise" if each.noise_only else each.problem and each.problem.kind for each in windows]
    assert found[0] is None
    assert kind in found


def test_gaps_and_short_ends():
    samples = work(seconds=13).astype("f4")
    cuts = [(0, 6.5, 0), (6.5, 8, 20), (8, 12.95, 30)]
    blocks = [Block(samples[int(a * RATE) : int(b * RATE)], at, n) for n, (a, b, at) in enumerate(cuts)]
    windows = agreeing(replace(trace_from_array(samples, rate_hz=RATE), read=lambda _: blocks))
    assert [window.problem and window.problem.kind for window in windows] == [None, None, None, "gaps", None]


def test_other_sets_and_other_windows():
    trace = trace_from_array(work(seconds=6).astype("f4"), rate_hz=RATE)
    for feature_set in (get_feature_set("sub20k"), SURVEY.with_window(2), SURVEY.with_window(0.3)):
        agreeing(replace(trace, end_s=feature_set.window_s + 1), feature_set, hop_s=feature_set.window_s / 5)
    watts = 200 + 30 * np.random.default_rng(0).standard_normal(200)
    agreeing(trace_from_array(watts, rate_hz=1, unit="W"), get_feature_set("meter"), hop_s=10)


def test_features_above_20_khz_are_there_when_needed():
    trace = trace_from_array(work().astype("f4"), rate_hz=RATE)
    assert tuple(Extractor(trace, Windowing(SURVEY, 1, needed=SURVEY.names))) == extract(trace, SURVEY)


def test_an_endless_trace_takes_constant_memory():
    second = work(seconds=1).astype("f4")
    trace = replace(trace_from_array(second, rate_hz=RATE), read=lambda _: (Block(second, n) for n in count()))
    windows, held = iter(Extractor(trace, Windowing(SURVEY, hop_s=1, needed=()))), []
    tracemalloc.start()
    for _ in range(2):
        assert len(list(islice(windows, 30))) == 30
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held[1] < held[0] + 100_000
