"""The feature sets: their definitions, and what must not move them."""

import doctest
from functools import cache
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import signal, stats
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier

import powersig
from benchmarks.baseline import survey as textbook_survey
from powersig import FeatureExtractor, InputError
from powersig.corpus.extraction import tables_feature_set
from powersig.corpus.sources import EMBEDDED_TABLES
from powersig.features.feature_set import column_values, features_of
from powersig.features.paper import BAND_EDGES_HZ
from powersig.features.registry import FEATURE_SETS, get_feature_set
from powersig.formats import Table
from tests.signals import features, read_rows, tone, work

PROBE_SETS = ("survey", "sub20k", "paper")
FAST_HZ = 1_500_000


@cache
def fast():
    return work(rate_hz=FAST_HZ, seconds=1, period_s=0.21)


@cache
def fast_features(name):
    return features(fast(), FAST_HZ, name, window_s=1)


def inputs(name, found):
    """What a classifier gets. Most are logarithms, so that an absolute tolerance is a relative one."""
    return column_values(FEATURE_SETS[name].columns, list(found), np.array([list(found.values())]))[0]


METERS = ("meter", "meter10", "meter1k")  # they share their statistics, and differ in their bands


@pytest.mark.parametrize("name", FEATURE_SETS)
def test_every_set_keeps_the_contract(name):
    feature_set = FEATURE_SETS[name]
    probe = feature_set.front_end.sensor == "probe"
    found = features(work(), 200_000, name) if probe else features(np.arange(60.0) % 7 + 100, 1, name)
    assert tuple(found) == feature_set.names
    assert np.isfinite(inputs(name, found)).all()
    others = [other for other in FEATURE_SETS if "+" not in other and other != name.partition("+")[0]]
    shared = {each for other in others for each in set(found) & set(FEATURE_SETS[other].names)}
    assert shared == (set() if probe else set(found).intersection(*(FEATURE_SETS[each].names for each in METERS)))
    assert tables_feature_set([Table("t", tuple(found), (), ())]).name == name


def test_the_sets_have_the_published_features():
    assert list(FEATURE_SETS["survey"].names) == list(read_rows(EMBEDDED_TABLES[0])[0])[6:]
    assert len(FEATURE_SETS["paper"].names) == 30


def test_classifiers_get_no_survey_feature_from_above_20_khz():
    unused = set(FEATURE_SETS["survey"].names) - set(features_of(FEATURE_SETS["survey"].columns))
    top_bands = {"wav_frac_20_50khz", "wav_frac_50_100khz"}
    assert unused == {*top_bands, "wav_spec_flatness", "wav_spec_centroid_hz", "wav_spec_rolloff95_hz"}


@pytest.mark.parametrize("label", ["training", "inference", "non-ai"])
def test_survey_follows_its_definition(label):
    samples = work(label)
    assert features(samples, 200_000, "survey") == pytest.approx(textbook_survey(samples), rel=1e-8)


def test_survey_of_a_full_rate_float16_trace_agrees_with_the_textbook():
    samples = work(rate_hz=9_765_625, seconds=2.1).astype(np.float16)
    expected = textbook_survey(signal.resample_poly(samples.astype(float), 64, 3125))
    assert features(samples, 9_765_625, "survey", window_s=2.1) == pytest.approx(expected, rel=0.01)


def test_sub20k_agrees_with_the_textbook():
    samples = work()
    narrow = signal.resample_poly(samples, 1, 5, window=signal.firwin(601, 17_500, window=("kaiser", 10), fs=200_000))
    frequency_hz, power = signal.welch(narrow, 40_000, window=np.hanning(16_384))
    frequency_hz, power = (each[(frequency_hz > 0) & (frequency_hz <= 16e3)] for each in (frequency_hz, power))
    envelope = narrow.reshape(-1, 80).std(axis=1)
    found = features(samples, 200_000, "sub20k")
    assert found["sub_env_cv"] == pytest.approx(stats.variation(envelope), rel=1e-3)
    assert found["sub_centroid_hz"] == pytest.approx(np.average(frequency_hz, weights=power), rel=1e-3)
    assert found["sub_flatness"] == pytest.approx(stats.gmean(power) / power.mean(), rel=1e-3)
    shares = np.histogram(frequency_hz, np.array([0, 34, 100, 300, 1e3, 3e3, 1e4, 16e3]) + 1e-6, weights=power)[0]
    np.testing.assert_allclose(list(found.values())[-7:], shares / power.sum(), rtol=1e-3)


def test_paper_agrees_with_welch_over_every_sample():
    rate_hz = 9_765_625
    samples = work("inference", rate_hz=rate_hz, seconds=2) + 0.05 * tone(260e3, rate_hz, 2 * rate_hz)
    frequency_hz, power = signal.welch(samples, rate_hz, window=np.hanning(3_200_000))
    bands = np.array([power[(frequency_hz > lo) & (frequency_hz <= hi)].sum() for lo, hi in pairwise(BAND_EDGES_HZ)])
    found = features(samples, rate_hz, "paper", window_s=2)
    np.testing.assert_allclose(list(found.values())[:14], bands / bands.sum(), rtol=0.03)
    above = frequency_hz > 20
    assert found["paper_centroid_hz"] == pytest.approx(np.average(frequency_hz[above], weights=power[above]), rel=0.02)
    assert found["paper_entropy"] == pytest.approx(stats.entropy(bands, base=14), rel=0.01)


def test_paper_reads_the_rhythm_of_training():
    found = features(work(period_s=0.5), 200_000, "paper")
    assert found["paper_env_repetition_hz"] == pytest.approx(2, abs=0.02)
    assert found["paper_env_idle_fraction"] == pytest.approx(0.35, abs=0.01)
    assert found["paper_env_duty_cycle"] == pytest.approx(0.65, abs=0.03)


def test_meter_keeps_the_level():
    power_w = np.tile([300.0, 300, 300, 300, 100], 12)
    found = features(power_w, 1, "meter")
    assert (found["meter_mean_w"], found["meter_p50_w"], found["meter_std_w"]) == pytest.approx((260, 300, 80))
    assert found["meter_dip_fraction"] == pytest.approx(0.2)
    assert found["meter_skew"] == pytest.approx(stats.skew(power_w))
    assert found["meter_ac_peak"] == pytest.approx(55 / 60)


@pytest.mark.parametrize("name", PROBE_SETS)
@settings(max_examples=10)
@given(decades=st.floats(-60, 60), sign=st.sampled_from([-1, 1]), offset=st.floats(-1e4, 1e4))
def test_gain_sign_and_offset_move_nothing(name, decades, sign, offset):
    changed = features((fast() + offset) * sign * 10**decades, FAST_HZ, name, window_s=1)
    assert changed == pytest.approx(fast_features(name), rel=1e-6)


@pytest.mark.parametrize("name", PROBE_SETS)
@settings(max_examples=10)
@given(block=st.integers(200, 2_000_000), dtype=st.sampled_from([np.float16, np.float32, np.float64]))
def test_the_block_size_moves_nothing(name, block, dtype):
    samples = fast().astype(dtype)
    whole = features(samples, FAST_HZ, name, window_s=1, block=len(samples))
    assert features(samples, FAST_HZ, name, window_s=1, block=block) == pytest.approx(whole, rel=1e-4)


@pytest.mark.parametrize("name", ["survey", "sub20k"])
@pytest.mark.parametrize("line_hz", [260e3, 504e3])
@pytest.mark.parametrize("rate_hz", [FAST_HZ, 9_765_625])
def test_a_regulator_line_as_strong_as_the_signal_moves_nothing(name, line_hz, rate_hz):
    samples = work(rate_hz=rate_hz, seconds=0.5, period_s=0.11)
    clean = features(samples, rate_hz, name, window_s=0.5)
    lined = features(samples + tone(line_hz, rate_hz, len(samples)), rate_hz, name, window_s=0.5)
    assert lined == pytest.approx(clean, rel=2e-3)


@given(st.floats(20e3, 95e3))
def test_a_tone_above_20_khz_ten_times_the_signal_does_not_move_sub20k(tone_hz):
    loud = features(fast() + 10 * tone(tone_hz, FAST_HZ, len(fast())), FAST_HZ, "sub20k", window_s=1)
    assert loud == pytest.approx(fast_features("sub20k"), rel=2e-3)


@pytest.mark.parametrize(("up", "down"), [(19, 100), (6, 25)], ids=["38 kS/s", "48 kS/s"])
def test_sub20k_is_the_same_at_slow_rates(up, down):
    samples = work()
    slow = features(signal.resample_poly(samples, up, down), 200_000 * up / down, "sub20k")
    np.testing.assert_allclose(
        inputs("sub20k", slow), inputs("sub20k", features(samples, 200_000, "sub20k")), atol=0.02
    )


@pytest.mark.parametrize("coupling", ["auto", "dc"])
def test_a_dc_clamp_gives_the_features_of_a_coil(coupling):
    current = work() + np.where(np.arange(1_000_000) / 200_000 % 0.6 < 0.39, 8, 4)
    coil = signal.lfilter(*signal.butter(1, 34, "highpass", fs=200_000), current - 8)
    found = features(current, 200_000, "survey", coupling=coupling)
    assert found == pytest.approx(textbook_survey(coil), rel=0.01)
    assert features(coil, 200_000, "survey") == pytest.approx(textbook_survey(coil))


def test_a_probe_that_is_declared_ac_coupled_is_left_alone():
    samples = work() + 3 * tone(1, 200_000, 1_000_000)
    assert features(samples, 200_000, "survey", coupling="ac") == pytest.approx(textbook_survey(samples))


def test_a_model_of_a_set_that_is_not_listed_still_opens_and_classifies(corpus, tmp_path):
    powersig.train(corpus, feature_set="phases", rescue=True, out=(path := tmp_path / "model.json"))
    model = powersig.load_model(path)
    assert model.needs.feature_set == "phases+dips" not in FEATURE_SETS
    (result,) = powersig.classify(
        corpus.parent / "training-0.npy", model=model, options=powersig.ReadOptions(40_000)
    ).results
    assert result.label == "training"


@pytest.mark.parametrize("name", ["Column", "FeatureExtractor", "FeatureSet", "FrontEnd", "Window", "open_source"])
def test_the_examples_run(name):
    (example,) = doctest.DocTestFinder(recurse=False).find(getattr(powersig, name))
    found = doctest.DocTestRunner().run(example)
    assert found.attempted and not found.failed


def test_an_unknown_set_lists_the_known_ones():
    with pytest.raises(InputError, match="sub20k"):
        get_feature_set("sub30k")


def test_the_extractor_works_in_a_scikit_learn_pipeline():
    labels = ["training", "non-ai"] * 3
    recordings = [work(label, rate_hz=40_000, seed=seed) for seed, label in enumerate(labels)]
    pipeline = make_pipeline(FeatureExtractor(rate_hz=40_000), DecisionTreeClassifier(random_state=0))
    assert list(pipeline.fit(recordings[:4], labels[:4]).predict(recordings[4:])) == labels[4:]
    assert list(pipeline[0].get_feature_names_out()) == list(FEATURE_SETS["sub20k"].names)
    with pytest.raises(InputError, match="rate_hz"):
        FeatureExtractor().transform(recordings)
