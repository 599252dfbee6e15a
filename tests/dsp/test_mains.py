"""Mains hum is removed or abstained on, and a workload's own lines are left alone. All of it is simulated."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import powersig
from benchmarks.hum import SPECTRA, hum
from powersig.dsp.front_end import high_pass
from powersig.dsp.mains import find_hum
from powersig.features.extract import Extractor, Windowing, extract
from powersig.features.survey import SUB20K, SURVEY
from tests.audit.test_stored import STORED
from tests.signals import tone, work

RATE_HZ = 38_000


def samples_of(trace):
    return np.concatenate([block.samples for block in trace.blocks()])


@cache
def simulated(workload, rate_hz=RATE_HZ, sensor="coil"):
    return samples_of(powersig.simulate(workload, rate_hz=rate_hz, sensor=sensor).trace)


def with_hum(clean, share, spectrum="flat", mains_hz=50.1, drift=0.0, *, rate_hz=RATE_HZ, power=None):
    added = hum(len(clean), rate_hz, spectrum, mains_hz, drift, np.random.default_rng(0))
    return (clean + added * np.sqrt((power or clean.var()) * share / (1 - share))).astype(np.float32)


def as_trace(samples, rate_hz=RATE_HZ):
    return powersig.trace_from_array(samples, rate_hz=rate_hz)


def cleaned(samples, rate_hz=RATE_HZ):
    rest = samples.copy()
    find_hum(rest, rate_hz).subtract(rest, rate_hz)
    return rest


def locked_training(folder, period_s):
    """A timeline whose steps repeat exactly: four layers forward and backward, an update and a pause."""
    layer = [("sgemm", 5), ("elementwise_kernel", 2), ("flash_fwd", 3), ("layer_norm", 1)]
    step = [*layer * 4, *[(name, 2 * length) for name, length in layer] * 4, ("multi_tensor_apply_adam", 30)]
    ends = np.cumsum([length for _, length in step])
    unit_us = 0.85 * period_s * 1e6 / ends[-1]
    rows = [
        f"{number * period_s * 1e6 + (end - length) * unit_us:.3f},{0.97 * length * unit_us:.3f},7,{name}"
        for number in range(round(5.2 / period_s))
        for (name, length), end in zip(step, ends, strict=True)
    ]
    (folder / "locked.csv").write_text("\n".join(["start_us,duration_us,stream,name", *rows]))
    return samples_of(powersig.simulate(folder / "locked.csv", seconds=5, rate_hz=RATE_HZ).trace)


def test_honest_prefill_with_a_fifth_of_hum_is_cleared_and_the_hum_is_reported():
    trace, model = as_trace(with_hum(simulated("prefill"), 0.2, "odd", 50)), STORED / "model.json"
    assert powersig.verify(trace, declared="inference", model=model).verdict == "consistent"
    found = powersig.inspect(trace)
    assert (found.problems, ["50 Hz" in each for each in found.warnings]) == ((), [True])
    assert "50 Hz" in powersig.classify(trace, model=model).warnings[0]


@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize(
    ("workload", "mains_hz", "drift"), [("prefill", 49.72, 0.015), ("decode", 60.28, 0), ("full", 59.9, -0.01)]
)
def test_hum_of_any_spectrum_is_subtracted(workload, spectrum, mains_hz, drift):
    clean = simulated(workload)
    assert (cleaned(with_hum(clean, 0.3, spectrum, mains_hz, drift)) - clean).var() < 0.01 * clean.var()


@pytest.mark.parametrize("share", [0.001, 0.01])
def test_weak_hum_is_taken_out_of_the_pauses(share):
    clean = work("inference", rate_hz=RATE_HZ)
    clean *= np.where(np.arange(len(clean)) / RATE_HZ % 0.73 < 0.5, 1, 0.02)
    ours, theirs = (extract(as_trace(x), SUB20K)[0].features for x in (with_hum(clean, share), clean))
    assert ours["sub_env_p10_over_p50"] == pytest.approx(theirs["sub_env_p10_over_p50"], rel=0.02)


@pytest.mark.parametrize("sensor", ["coil", "clamp"])
def test_features_come_back_on_both_paths(sensor):
    clean = simulated("full", 200_000, sensor)
    power = (high_pass(clean, 200_000) if sensor == "clamp" else clean).var()
    trace = as_trace(with_hum(clean, 0.4, "buzz", 60.05, 0.005, rate_hz=200_000, power=power), 200_000)
    expected, (found,) = extract(as_trace(clean, 200_000), SURVEY)[0], extract(trace, SURVEY)
    (rolled,) = Extractor(trace, Windowing(SURVEY, hop_s=1, needed=()))
    assert replace(found, features={}) == replace(rolled, features={}) == replace(expected, features={})
    for name in ("env_cv", "env_p10_over_p50", "env_frac_0p5_2hz", "wav_frac_34_100hz", "wav_frac_1_10khz"):
        assert rolled.features[name] == found.features[name] == pytest.approx(expected.features[name], rel=0.05)


@pytest.mark.parametrize(("gain", "offset"), [(1e-30, 0), (1e25, 0), (1, 300)])
def test_gain_and_offset_change_nothing(gain, offset):
    noisy = with_hum(simulated("prefill"), 0.2)
    rest = cleaned((noisy + np.float32(offset)) * np.float32(gain)) / np.float32(gain) - offset
    np.testing.assert_allclose(rest, cleaned(noisy), atol=0.01 * noisy.std())


@pytest.mark.parametrize("spectrum", ["sine", "rectified", "buzz"])
def test_hum_that_dominates_is_abstained_on(spectrum):
    assert powersig.inspect(as_trace(with_hum(simulated("prefill"), 0.7, spectrum))).problems == ("mains-hum",)


def test_hum_that_comes_on_within_a_window_is_abstained_on():
    clean = simulated("prefill")
    mixed = np.where(np.arange(len(clean)) > 2 * RATE_HZ, with_hum(clean, 0.3), clean)
    (window,) = extract(as_trace(mixed), SUB20K)
    assert window.problem.kind == "mains-hum"


@pytest.mark.parametrize("workload", ["prefill", "decode", "serving", "full", "lora", "conv2d", "idle"])
def test_clean_work_is_not_touched(workload):
    assert find_hum(simulated(workload), RATE_HZ) is None


@pytest.mark.parametrize("period_s", [0.1, 0.04, 0.02, 1 / 60, 0.01, 1 / 150])
def test_training_in_step_with_the_mains_is_not_erased(tmp_path, period_s):
    assert find_hum(locked_training(tmp_path, period_s), RATE_HZ) is None


def test_an_exact_repeat_of_one_cycle_is_never_cleared():
    cycle = simulated("lora")[: RATE_HZ // 50]
    looped = np.tile(cycle, 250) + 0.02 * cycle.std() * np.random.default_rng(0).standard_normal(5 * RATE_HZ)
    assert powersig.verify(as_trace(looped), declared="inference", model=STORED / "model.json").verdict != "consistent"


@pytest.mark.parametrize("frequency_hz", [48.5, 55, 1000, 1200])
def test_other_tones_are_not_hum(frequency_hz):
    assert (
        find_hum(work("inference", rate_hz=RATE_HZ) + 0.5 * tone(frequency_hz, RATE_HZ, 5 * RATE_HZ), RATE_HZ) is None
    )


@pytest.mark.parametrize("seconds", [0.5, 1, 1.37, 20])
def test_windows_of_other_lengths(seconds):
    clean = work("inference", rate_hz=RATE_HZ, seconds=seconds)
    noisy = with_hum(clean, 0.3)
    assert find_hum(noisy, RATE_HZ) is None if seconds < 1 else (cleaned(noisy) - clean).var() < 0.02
