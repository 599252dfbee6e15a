"""The `structure` features, on made-up layers whose right values are known."""

import numpy as np
import pytest
from scipy.signal import butter, lfilter

import powersig
from powersig.dsp.front_end import Window
from powersig.features.extract import Extractor, Windowing, extract
from powersig.features.registry import get_feature_set
from powersig.features.structure import STRUCTURE_NAMES, structure_features, with_structure, without_structure
from powersig.features.survey import SURVEY

RATE_HZ = 50_000
LAYER = np.repeat([1.0, 0.5, 1.0, 0.6, 0.3, 0.8, 0.5], [70, 10, 15, 45, 8, 32, 20])  # 4 ms
BOTH = get_feature_set("survey+structure")


def features(step, pause_s=0.0, ripple=0.1):
    load = np.resize(np.append(step, np.zeros(round(pause_s * RATE_HZ))), 5 * RATE_HZ)
    load *= 1 + ripple * np.random.default_rng(1).standard_normal(len(load))  # a kernel's ripple
    coil = lfilter(*butter(1, 34, "highpass", fs=RATE_HZ), load - load[0])
    return of(coil + 0.005 * np.random.default_rng(0).standard_normal(len(load)))


def of(samples):
    return structure_features(Window(0, 5, ((samples - samples.mean()) / samples.std()).astype(np.float32), RATE_HZ))


@pytest.mark.parametrize("pause_s", [0.005, 0.2])
def test_a_backward_pass_is_a_slower_rhythm_of_as_many_layers_in_reverse(pause_s):
    found = features(np.append(np.tile(LAYER, 24), np.tile(np.repeat(LAYER[::-1], 9)[::4], 24)), pause_s)
    assert (found["passes1_fast_ms"], found["passes1_ratio"]) == pytest.approx((4, 2.25), rel=0.02)
    assert found["passes1_layers_ratio"] == pytest.approx(1, rel=0.25)
    assert found["reversal1_backwards"] > 0.96 > 0.43 > found["reversal1_forwards"]  # 0.986 and 0.40


def test_a_larger_batch_is_a_slower_rhythm_that_is_not_in_reverse():
    found = features(np.append(np.tile(LAYER, 24), np.tile(np.repeat(LAYER, 2), 24)))
    assert found["passes1_ratio"] == pytest.approx(2, rel=0.02)
    assert found["reversal1_forwards"] > 0.97 > 0.45 > found["reversal1_backwards"]  # 0.992 and 0.419


def test_a_backward_pass_at_the_forward_pace_makes_one_rhythm_but_two_directions():
    forward = np.tile(LAYER, 24)
    mirror, plain = features(np.concatenate([forward, forward[::-1], forward[::-1]])), features(forward)
    assert mirror["rhythm_second_in_step"] < 0.05
    assert mirror["direction1_unlike_backwards"] > 0.9 and mirror["direction1_unlike_gain"] > 0.51  # 0.925 and 0.537
    assert plain["direction1_gain_p95"] < -0.44  # -0.473
    # Single periods are compared, so ripple that a mean over many would lose lowers their match.
    assert plain["direction1_forwards_p10"] > mirror["direction1_forwards_p10"] + 0.48  # 0.900 and 0.386
    assert features(forward, ripple=0.02)["direction1_forwards_p10"] > 0.95


@pytest.mark.parametrize("pause_s", [0.005, 0.05, 0.3])
def test_a_pause_makes_no_second_rhythm(pause_s):
    found = features(np.tile(LAYER, 24), pause_s)
    assert found["layer_ms"] in [pytest.approx(each, rel=0.02) for each in (4, 96 + 1e3 * pause_s)]  # layer or pass
    assert found["lulls_busy_share"] == pytest.approx(0.096 / (0.096 + pause_s), abs=0.04)
    assert found["rhythm_second_in_step"] < 0.05


@pytest.mark.parametrize("seed", [0, 1])
def test_unlike_layers_that_come_back_in_reverse_make_a_lopsided_mirror(seed):
    rng = np.random.default_rng(seed)
    forward = np.concatenate([np.resize(np.repeat([1, 0.5], width), 400) for width in rng.integers(3, 60, 12)])
    mirrored, straight = (features(np.append(forward, np.repeat(each, 2)), 0.02) for each in (forward[::-1], forward))
    assert mirrored["mirror_coarse_lopsided2"] > straight["mirror_coarse_lopsided2"] + 0.05
    assert (mirrored["mirror_coarse_at"], mirrored["step_ms"]) == pytest.approx((1 / 3, 288), rel=0.05)


def test_pulses_are_measured_whatever_the_gaps_between_them():
    gaps = np.random.default_rng(0).integers(100, 600, 200)
    found = features(np.concatenate([np.repeat([1.0, 0.0], [80, gap]) for gap in gaps]))
    assert np.exp(found["pulses_high_median"]) * 4 / RATE_HZ == pytest.approx(80 / RATE_HZ, rel=0.15)
    assert found["pulses_high_p90"] < 0.15 < found["pulses_low_p90"]


def test_gain_sign_and_offset_change_nothing():
    samples = np.concatenate([block.samples for block in powersig.simulate("lora", rate_hz=RATE_HZ).trace.blocks()])
    plain, changed = (
        extract(powersig.trace_from_array(each, rate_hz=RATE_HZ), BOTH)[0].features
        for each in (samples, 0.25 - 4 * samples)
    )
    assert changed == pytest.approx(plain, rel=0.02, abs=0.02)


def test_a_stream_gets_the_numbers_of_a_file():
    trace = powersig.simulate("full").trace
    (whole,), (streamed,) = extract(trace, BOTH), Extractor(trace, Windowing(BOTH, hop_s=1, needed=()))
    close = [streamed.features[name] == pytest.approx(whole.features[name], 0.05, 0.02) for name in STRUCTURE_NAMES]
    assert np.mean(close) > 0.97  # 1


@pytest.mark.parametrize(
    "make",
    [
        lambda t: np.sin(2 * np.pi * 1000 * t),
        lambda t: t,
        lambda t: (t > 4.99).astype(float),
        lambda t: (np.arange(len(t)) == 777).astype(float),
        lambda t: np.sign(np.sin(2 * np.pi * 0.3 * t)),
        lambda t: np.random.default_rng(0).standard_normal(len(t)) * (t < 0.01),
    ],
    ids=["tone", "ramp", "step", "click", "square", "burst"],
)
def test_every_number_is_finite_on_what_is_no_gpu(make):
    assert np.isfinite(list(of(make(np.arange(5 * RATE_HZ) / RATE_HZ)).values())).all()


def test_too_short_a_window_is_a_problem_and_no_crash():
    (window,) = extract(powersig.simulate("full", seconds=1).trace, BOTH.with_window(1))
    assert window.problem.kind == "non-finite"


def test_the_addition_comes_off_again():
    assert with_structure(BOTH) == BOTH
    assert without_structure(BOTH) == SURVEY
