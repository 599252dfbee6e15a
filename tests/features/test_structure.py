"""The `structure` features, on made-up layers whose right values are known."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.signal import butter, detrend, find_peaks, lfilter

import powersig
from powersig.dsp.front_end import Window
from powersig.features.extract import Extractor, Windowing, extract
from powersig.features.registry import get_feature_set
from powersig.features.segmentation import similarity
from powersig.features.structure import (
    STRUCTURE_NAMES,
    octaves,
    rhythm,
    step,
    structure_features,
    with_structure,
    without_structure,
)
from powersig.features.survey import SURVEY

RATE_HZ = 50_000
LAYER = np.repeat([1.0, 0.5, 1.0, 0.6, 0.3, 0.8, 0.5], [70, 10, 15, 45, 8, 32, 20])  # 4 ms
BOTH = get_feature_set("survey+structure")


def features(one_step, pause_s=0.0, ripple=0.1):
    load = np.resize(np.append(one_step, np.zeros(round(pause_s * RATE_HZ))), 5 * RATE_HZ)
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


@pytest.fixture(scope="module")
def pyramid():
    samples = np.resize(LAYER, 100_001) + 0.2 * np.random.default_rng(0).standard_normal(100_001)
    return octaves.Octaves.of((samples * (np.arange(len(samples)) % 30_000 > 6000)).astype(np.float32), RATE_HZ)


def cosine(first, second):
    return np.vdot(first, second) / np.linalg.norm(first) / np.linalg.norm(second)


def skewness(changes):
    return np.mean(changes**3) / np.mean(changes**2) ** 1.5


def test_the_load_is_the_samples_and_their_integral_without_a_trend():
    samples = np.random.default_rng(0).exponential(size=999).astype(np.float32)
    load = detrend(samples - 0.5 + np.cumsum(samples - 0.5, dtype=float) * 0.1 / 0.95)
    assert_allclose(octaves._restored(samples, 0.5, 0.1), -load / load.std(), atol=1e-6)


def test_the_octaves_of_a_frame_add_up_to_its_variance(pyramid):
    frames = pyramid.load[0][: len(pyramid.load[6]) * 64].reshape(-1, 64)
    assert_allclose(pyramid.load[6], frames.mean(axis=1), atol=1e-6)
    assert_allclose(pyramid.power[6].sum(axis=0), frames.var(axis=1), rtol=1e-4)


def test_texture_follows_its_definition(pyramid):
    power, load = pyramid.power[5][:-1].astype(float), pyramid.load[5].astype(float)
    bands, total = np.log(power / power.mean(axis=1, keepdims=True) + 0.02), power.sum(axis=0)
    loud = total >= 0.12 * np.quantile(total, 0.4, weights=total, method="inverted_cdf")
    used, quiet = (np.convolve(~each, np.ones(3), "same") == 0 for each in (loud, ~loud))
    own, loudness = (bands - bands[:, used].mean(axis=1, keepdims=True)) * used, bands.mean(axis=0) - bands.mean()
    common, balance, tilt = own.mean(axis=0), own - own.mean(axis=0), own[0] - own[-1]
    swing = np.sqrt(total[used].mean() + load[used].var())
    expected = [
        *(loud.mean(), loudness.std(), abs(load[quiet].mean() - load[used].mean()) / swing),
        *(common[used].std(), balance[:, used].std(), load[used].std() / swing),
        *(cosine(each[..., lag:], each[..., :-lag]) for each in (common, balance) for lag in (1, 4)),
        *(skewness(tilt[2:] - tilt[:-2]), skewness(np.diff(loudness))),
        cosine(tilt[1:], loudness[:-1]) - cosine(tilt[:-1], loudness[1:]),
    ]
    assert_allclose(octaves.describe_scale(pyramid, 5), expected, atol=1e-5)


def test_swings_and_drifts_follow_their_definitions():
    load = np.random.default_rng(0).integers(0, 9, 700).astype(np.float32)
    turns = np.flatnonzero(np.diff(np.diff(load) > 0)) + 1
    np.testing.assert_equal(octaves._swings(load), (turns, np.diff(load[turns])))
    means = {run: np.convolve(load, np.ones(run) / run, "valid") for run in (4, 16, 64)}  # too short for runs of 256
    drifts = [each.std() / load.std() for each in means.values()]
    arrows = [skewness(each[run:] - each[:-run]) for run, each in means.items()]
    assert_allclose(octaves._drifts_and_arrows(load.astype(float)), [*drifts, 0, *arrows, 0], atol=1e-6)


@pytest.mark.parametrize("scale", [0, 2, 5])
def test_rhythms_follow_their_definitions(pyramid, scale):
    found = rhythm.find_rhythms(pyramid, scale)
    rows = pyramid.load[scale][found.starts[:, None] + np.arange(rhythm.FRAME)].astype(float)
    assert_allclose(found.curves, similarity(rows - np.c_[rows[:, 0], rows[:, :-1]] / 2), atol=1e-5)
    for curve, lag, peak in zip(found.curves, found.lags, found.peaks, strict=True):
        places = [place for place in find_peaks(curve)[0] if curve[:place].min() < 0]
        parabolas = [np.polyfit([-1, 0, 1], curve[place - 1 : place + 2], 2) for place in places]
        tops = [(place - b / 2 / a, c - b * b / 4 / a) for place, (a, b, c) in zip(places, parabolas, strict=True)]
        assert peak == pytest.approx(max([0, *(height for _, height in tops)]), abs=1e-5)
        assert not peak or lag == pytest.approx(next(at for at, height in tops if height >= 0.87 * peak), abs=1e-3)
    own, apart = found.curves[:, 2:] - found.curves[:, 2:].mean(axis=0), rhythm.FRAME // found.hop
    assert_allclose(
        found.summary()[-2:], [own.var(), np.vdot(own[apart:], own[:-apart]) / np.vdot(own, own)], atol=1e-5
    )


def test_a_period_has_the_harmonics_that_an_fft_gives(pyramid):
    found, chosen = rhythm.find_rhythms(pyramid, 3), np.arange(9)
    places = 4 * (found.starts[chosen, None] + 64 + found.lags[chosen, None] * np.linspace(-0.5, 0.5, 65)[:-1])
    lines = np.fft.rfft(np.interp(places, np.arange(len(pyramid.load[1])), pyramid.load[1]))[:, 1:24]
    lines *= np.arange(1, 24) ** 0.35
    assert_allclose(
        rhythm.period_shapes(pyramid, found, chosen), lines / np.linalg.norm(lines, axis=1)[:, None], atol=1e-5
    )


@pytest.mark.parametrize("length", [21, 48, 95])
def test_the_sums_of_a_step_follow_their_definitions(length):
    tracks = np.random.default_rng(0).standard_normal((3, length)).astype(np.float32)
    own = (tracks - tracks.mean(axis=1, keepdims=True)) * [[0.6], [0.6], [1]]
    found = step._covariance(tracks[:2], tracks[2])
    assert_allclose(
        found, [np.vdot(own[:, n:], own[:, : length - n]) / (length - n) for n in range(len(found))], atol=1e-6
    )
    width = max(length // 32, 1)
    lowest = sum(np.roll(tracks[-1], -n) for n in range(width)).argmin()
    parts = np.roll(tracks, -(lowest + width // 2 + 1), axis=1).repeat(48, axis=1).reshape(3, 48, -1).mean(axis=2)
    assert_allclose(step._in_parts(tracks), parts - parts.mean(axis=1, keepdims=True), atol=1e-5)
