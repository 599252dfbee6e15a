"""Each fast routine against a slow textbook one."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

import powersig
from powersig.dsp.front_end import high_pass
from powersig.dsp.numerics import (
    all_finite,
    autocorrelation,
    decay_lag,
    envelope,
    percentiles,
    repetition,
    welch,
    widen,
)
from powersig.dsp.resample import HalfDecimator, LowPass, Resampler
from tests.signals import tone, work

EVERY_HALF = np.arange(1 << 16, dtype=np.uint16).view(np.float16)


def resampled(samples, rate_hz, wanted_hz, block=1 << 18, low_pass=None):
    resampler = Resampler(rate_hz, wanted_hz, low_pass)
    parts = [resampler.push(samples[n : n + block]) for n in range(0, len(samples), block)]
    return np.concatenate([*parts, resampler.finish()]), resampler.rate_hz


def gain_db(frequency_hz, rate_hz, wanted_hz=200_000):
    out, _ = resampled(tone(frequency_hz, rate_hz, round(rate_hz * 0.05)), rate_hz, wanted_hz)
    return 20 * np.log10(out.std())


def test_every_finite_float16_widens_exactly():
    finite = EVERY_HALF[np.isfinite(EVERY_HALF)]
    assert widen(finite).tobytes() == finite.astype(np.float32).tobytes()


def test_every_float16_is_known_as_finite_or_not():
    assert [all_finite(EVERY_HALF[n : n + 1]) for n in range(1 << 16)] == np.isfinite(EVERY_HALF).tolist()


@given(st.integers(8, 130), st.integers(1, 3000), st.integers(1, 4000))
def test_the_compiled_filter_is_a_convolution(step, block, count):
    rng = np.random.default_rng(count)
    samples, taps = rng.standard_normal(count).astype(np.float16), rng.standard_normal(8 * step + 1)
    decimator = HalfDecimator(taps, step)
    parts = [decimator.push(samples[n : n + block]) for n in range(0, count, block)]
    found = np.concatenate([*parts, decimator.push(np.zeros(decimator.lag))])
    expected = np.convolve(samples.astype(float), taps[::-1])[4 * step :][:count:step]
    np.testing.assert_allclose(found[: len(expected)], expected, atol=1e-4)


@given(st.integers(1, 3000), st.floats(0, 1, exclude_max=True), st.sampled_from([np.nan, np.inf, -np.inf]))
def test_a_block_with_any_bad_sample_is_refused_and_leaves_no_trace(count, where, bad):
    samples = np.random.default_rng(count).standard_normal(3 * count).astype(np.float16)
    first, second, third = np.split(samples, 3)
    spoilt = second.copy()
    spoilt[int(where * count)] = bad
    wary, plain = (Resampler(9_765_625, 200_000) for _ in range(2))
    found = [wary.push_if_finite(first)]
    assert wary.push_if_finite(spoilt) is None
    found += [wary.push_if_finite(second), wary.push_if_finite(third), wary.finish()]
    np.testing.assert_array_equal(
        np.concatenate(found), np.concatenate([*map(plain.push, (first, second, third)), plain.finish()])
    )


def test_float16_resamples_as_float32_does():
    samples = work(rate_hz=9_765_625, seconds=0.05).astype(np.float16)
    samples.flags.writeable = False
    narrow, wide = (resampled(each, 9_765_625, 200_000)[0] for each in (samples, samples.astype(np.float32)))
    np.testing.assert_allclose(narrow, wide, atol=1e-5)


def test_the_compiled_filter_reads_every_finite_float16_exactly():
    finite = EVERY_HALF[np.isfinite(EVERY_HALF)]
    decimator = HalfDecimator(np.eye(9)[4], 8)
    found = np.concatenate([decimator.push(finite.repeat(8)), decimator.push(np.zeros(decimator.lag))])
    np.testing.assert_array_equal(found[: len(finite)], finite)


def filter_in_a_new_process(prelude="", **environment):
    """Whether it loaded numba's whole compiler."""
    code = f"""
import sys, numpy
{prelude}
from powersig.dsp.resample import HalfDecimator
assert HalfDecimator(numpy.ones(9), 8).push(numpy.ones(999, "f2"))[9] == 9
print("numba.np.arraymath" in sys.modules)
"""
    command, folder = [sys.executable, "-c", code], Path(powersig.__file__).parent.parent
    return b"True" in subprocess.check_output(command, env=os.environ | environment, cwd=folder)


def test_only_the_first_process_pays_for_the_compiler(tmp_path):
    """This rests on private names of numba. It has to pass before pyproject.toml allows a newer version."""
    assert [filter_in_a_new_process(NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2)] == [True, False]


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_damaged_cache_is_made_again(tmp_path, suffix):
    filter_in_a_new_process(NUMBA_CACHE_DIR=str(tmp_path))
    (path,) = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(path.read_bytes()[:40])
    assert [filter_in_a_new_process(NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2)] == [True, False]


def test_the_filter_works_on_the_plainest_processor_where_nothing_can_be_written():
    read_only = "import tempfile\ndef refuse(**_): raise PermissionError\ntempfile.TemporaryFile = refuse"
    assert filter_in_a_new_process(read_only, NUMBA_CPU_NAME="generic")


@pytest.mark.parametrize(
    ("rate_hz", "up", "down"),
    [(9_765_625, 64, 3125), (10e6, 1, 50), (1.5e6, 2, 15), (250_000, 4, 5), (48_000, 25, 6), (38_000, 100, 19)],
)
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_resampling_agrees_with_resample_poly(rate_hz, up, down, dtype):
    samples = work(rate_hz=rate_hz, seconds=0.05).astype(dtype)
    found, _ = resampled(samples, rate_hz, 200_000)
    expected = signal.resample_poly(samples.astype(float), up, down)
    assert len(found) == len(expected)
    np.testing.assert_allclose(found[100:-100], expected[100:-100], atol=0.01)


@given(st.floats(38e3, 2e7), st.sampled_from([40_000, 200_000, 9_765_625]))
def test_any_rate_keeps_a_tone_in_place(rate_hz, wanted_hz):
    found, true_hz = resampled(tone(5000, rate_hz, round(rate_hz * 0.02)), rate_hz, wanted_hz)
    assert true_hz == pytest.approx(wanted_hz, rel=2e-4 * max(wanted_hz / rate_hz, 1))
    inner = slice(len(found) // 8, -len(found) // 8)
    np.testing.assert_allclose(found[inner], tone(5000, true_hz, len(found))[inner], atol=2e-3)


@pytest.mark.parametrize("rate_hz", [9_765_625, 1e6, 400_000])
def test_the_filter_has_the_slope_of_the_survey(rate_hz):
    assert gain_db(70e3, rate_hz) == pytest.approx(0, abs=0.01)
    assert gain_db(90e3, rate_hz) == pytest.approx(-0.7, abs=0.05)
    assert gain_db(110e3, rate_hz) == pytest.approx(-23, abs=0.6)


def test_nothing_above_the_band_folds_into_it():
    assert max(gain_db(hz, 9_765_625) for hz in np.geomspace(121e3, 4.8e6, 60)) < -70


@pytest.mark.parametrize("count", [1, 2, 30, 200])
def test_a_few_samples_resample_to_the_right_length(count):
    assert len(resampled(np.ones(count), 1e6, 200_000, low_pass=LowPass.between(16e3, 19e3, 100))[0]) == -(-count // 5)


@pytest.mark.parametrize(("count", "points"), [(5000, 1024), (5000, 333), (700, 1024)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_welch_agrees_with_scipy(count, points, dtype):
    samples = np.random.default_rng(0).standard_normal(count).astype(dtype) + 3
    frequency_hz, power = signal.welch(samples.astype(float), 500, window=np.hanning(min(points, count)))
    found = welch(samples, 500, points)
    np.testing.assert_allclose(found.frequency_hz, frequency_hz[1:])
    np.testing.assert_allclose(found.power, power[1:] * frequency_hz[1], rtol=1e-3)


def test_the_envelope_is_the_deviation_of_whole_frames():
    samples = work(seconds=0.101) + 5
    np.testing.assert_allclose(
        envelope(samples, 200_000), [np.std(samples[n : n + 400]) for n in range(0, 20_000, 400)]
    )


def test_autocorrelation_agrees_with_its_sum():
    values = np.random.default_rng(0).random(301)
    centred = values - values.mean()
    expected = [centred[lag:] @ centred[: len(values) - lag] / (centred @ centred) for lag in range(len(values))]
    np.testing.assert_allclose(autocorrelation(values), expected, atol=1e-12)
    np.testing.assert_allclose(autocorrelation(values, 83), expected[:83], atol=1e-12)


def test_percentiles_agree_with_numpy():
    values = np.random.default_rng(0).random(37)
    np.testing.assert_allclose(percentiles(values, (0, 10, 50, 99, 100)), np.percentile(values, (0, 10, 50, 99, 100)))


def test_rows_get_what_each_would_get_alone():
    rows = np.random.default_rng(0).random((4, 150)) * np.arange(4)[:, np.newaxis]
    np.testing.assert_allclose(percentiles(rows, (10, 50)), np.percentile(rows, (10, 50), axis=1))
    np.testing.assert_allclose(welch(rows, 10, 64).share(0.5, 2), [welch(row, 10, 64).share(0.5, 2) for row in rows])


def test_repetition_and_decay_of_known_correlations():
    assert repetition(np.array([1, 0.9, -0.1, 0.2, 0.5, 0.3, 0.8, 0, 0, 0, 0, 0])) == (0.5, 4)
    assert repetition(np.array([1, 0.5, -0.1, -0.2, 0.7, 0, 0, 0])) == (0, 0)
    assert decay_lag(np.exp(-np.arange(100) / 12.5)) == pytest.approx(12.5, abs=0.02)


def test_the_high_pass_agrees_with_a_recursive_filter():
    samples = np.repeat([5.0, 9, 2, 7], 20_000) + 0.01 * work(rate_hz=40_000, seconds=2)
    samples = signal.lfilter([0.1], [1, -0.9], samples - 5) + 5
    expected = signal.lfilter(*signal.butter(1, 34, "highpass", fs=40_000), samples - 5)
    np.testing.assert_allclose(high_pass(samples, 40_000), expected, atol=5e-3)


def test_gigasample_rates_are_brought_down_in_stages():
    found, true_hz = resampled(tone(5000, 2.5e9, 2_500_000), 2.5e9, 200_000)
    np.testing.assert_allclose(found[20:-20], tone(5000, true_hz, 200)[20:-20], atol=2e-3)
