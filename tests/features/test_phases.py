"""The phases feature set and the `phases` command."""

import tracemalloc
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from scipy import signal

from benchmarks.phase_accuracy import named, simulate
from powersig import InputError, ReadOptions, find_phases, trace_from_array
from powersig.features.feature_set import column_values
from powersig.features.phases import PHASES, octave_spectrogram
from powersig.features.segmentation import find_cadence, find_dips, loudness, similarity
from powersig.simulation.catalog import load_catalog
from powersig.simulation.planning import Job
from powersig.trace import Block
from tests.signals import features, tone, work

RATE_HZ = 40_000
LAYERS = 30
TRAINING = (("forward", 0.004), ("backward", 0.008), ("update", 0.15))
STEP_S = LAYERS * 0.012 + 0.15


def steps(parts=TRAINING, *, seconds=5.0, rate_hz=RATE_HZ, pause_s=0.0):
    """Made-up steps and each sample's phase. A pass repeats one pattern per layer; an update is faint noise."""
    rng = np.random.default_rng(0)
    narrow = signal.butter(4, 3000, fs=rate_hz, output="sos")
    layers = {name: np.tile(rng.standard_normal(round(time_s * rate_hz)), LAYERS) for name, time_s in parts}
    pieces, names = [], []
    while sum(map(len, pieces)) < seconds * rate_hz:
        for name, time_s in parts:
            quiet = 0.1 * rng.standard_normal(round((time_s + pause_s * rng.random()) * rate_hz))
            pieces.append(quiet if name == "update" else layers[name])
            names.append(name)
    count = round(seconds * rate_hz)
    samples = signal.sosfilt(narrow, np.concatenate(pieces))[:count]
    truth = np.repeat(names, list(map(len, pieces)))[:count]
    return samples / samples.std() + 0.01 * rng.standard_normal(count), truth


def phases_of(samples, **options):
    return find_phases(trace_from_array(samples, rate_hz=RATE_HZ), **options)


def agreement(found, truth):
    said = np.full(len(truth), "", truth.dtype)
    for each in found.stretches:
        said[round(each.start_s * RATE_HZ) : round(each.end_s * RATE_HZ)] = each.phase
    return np.mean(said == truth)


@cache
def fast():
    return steps(seconds=2, rate_hz=200_000)[0]


def inputs(samples, rate_hz=200_000, **options):
    found = features(samples, rate_hz, "phases", window_s=2, **options)
    assert found["phase_layer_ratio"] == pytest.approx(2, rel=0.01)
    return column_values(PHASES.columns, list(found), np.array([list(found.values())]))[0]


def test_loudness_is_a_running_median():
    envelope = np.random.default_rng(0).random(200)
    smooth = signal.medfilt(np.pad(envelope, 2, "reflect"), 5)[2:-2]
    np.testing.assert_allclose(loudness(envelope), smooth / np.percentile(smooth, 90))


def test_a_dip_outlasts_a_lull_and_survives_a_spike():
    envelope = np.full(500, 3.0)
    envelope[50:52] = envelope[100:200] = envelope[490:] = 0.3
    envelope[150], envelope[300:350] = 9, 2
    dips = find_dips(envelope)
    assert [(dip.first, dip.stop) for dip in dips] == [(100, 200), (490, 500)]
    assert dips[0].duration_s == pytest.approx(0.2)
    assert len(find_dips(np.where(envelope == 2, 1, envelope))) == 3
    assert find_dips(np.zeros(50)) == ()


def test_similarity_follows_its_definition():
    rows = np.random.default_rng(0).standard_normal((3, 64)) + 5
    for row, found in zip(rows - rows.mean(axis=1, keepdims=True), similarity(rows), strict=True):
        pairs = [(row[: 64 - lag], row[lag:]) for lag in range(32)]
        np.testing.assert_allclose(found, [2 * (a @ b) / (a @ a + b @ b) for a, b in pairs], atol=1e-12)


def test_the_spectrogram_agrees_with_the_textbook():
    samples = work(rate_hz=RATE_HZ, seconds=1)
    frequency_hz, _, power = signal.spectrogram(samples, RATE_HZ, np.hanning(2048), noverlap=1024, detrend=False)
    octaves = np.log2(frequency_hz[1:] / 62.5)
    expected = np.array([np.maximum(1 - np.abs(octaves - n), 0) @ power[1:] for n in range(8)]).T
    found = octave_spectrogram(samples, RATE_HZ)
    np.testing.assert_allclose(found / found.sum(), expected / expected.sum(), rtol=1e-9)


def test_cadence_tolerates_wander_and_not_chance():
    rng = np.random.default_rng(0)
    wandering = find_cadence(np.cumsum(rng.normal(0.5, 0.1, 1000)))
    assert wandering.is_regular
    assert (wandering.period_s, wandering.wander) == pytest.approx((0.5, 0.2), rel=0.1)
    assert not find_cadence(np.cumsum(rng.exponential(0.5, 1000))).is_regular
    assert not find_cadence([1.0, 2.0]).is_regular


def test_a_step_may_hold_two_events_but_chance_makes_no_pattern():
    rng = np.random.default_rng(0)
    assert all(len(find_cadence(np.cumsum(rng.uniform(0.5, 0.9, 14))).steps_s) == 13 for _ in range(200))
    assert find_cadence(np.cumsum([0.2, 0.3] * 10)).period_s == pytest.approx(0.5)


def test_the_features_read_a_made_up_step():
    found = features(steps()[0], RATE_HZ, "phases")
    expected = {
        "phase_step_ms": 1e3 * STEP_S,
        "phase_step_regularity": 1,
        "phase_dip_longest_ms": 150,
        "phase_layer_ms": 8,
        "phase_layer_ratio": 2,
        "phase_backward_share": 0.48,
        "phase_update_share": 0.28,
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize(("gain", "offset"), [(1e-50, 0), (-1, 0), (-1e40, 1e4)])
def test_gain_sign_and_offset_move_nothing(gain, offset):
    np.testing.assert_allclose(inputs((fast() + offset) * gain), inputs(fast()), atol=1e-6)


@pytest.mark.parametrize(("block", "dtype"), [(777, np.float16), (50_001, np.float32), (200, np.float64)])
def test_the_block_size_moves_nothing(block, dtype):
    samples = fast().astype(dtype)
    np.testing.assert_allclose(inputs(samples, block=block), inputs(samples, block=len(samples)), atol=1e-4)


@pytest.mark.parametrize("tone_hz", [20e3, 41e3, 95e3])
def test_a_tone_above_20_khz_ten_times_the_signal_moves_nothing(tone_hz):
    np.testing.assert_allclose(inputs(fast() + 10 * tone(tone_hz, 200_000, len(fast()))), inputs(fast()), atol=2e-3)


@pytest.mark.parametrize(("up", "down"), [(19, 100), (6, 25)], ids=["38 kS/s", "48 kS/s"])
def test_slow_rates_give_the_same_features(up, down):
    slow = inputs(signal.resample_poly(fast(), up, down), 200_000 * up / down)
    np.testing.assert_allclose(slow, inputs(fast()), atol=0.02)


def test_the_shortest_window_has_features():
    assert tuple(features(fast(), 200_000, "phases", window_s=0.05)) == PHASES.names


@pytest.mark.parametrize("seconds", [2, 13])
def test_the_stretches_are_the_true_ones_across_windows(seconds):
    samples, truth = steps(seconds=seconds)
    found = phases_of(samples, window_s=4)
    assert agreement(found, truth) > 0.97  # 0.992
    assert found.stretch_count == 1 + np.count_nonzero(truth[1:] != truth[:-1])
    assert found.examined_s == pytest.approx(sum(found.seconds.values())) == seconds
    assert (found.step.period_s, found.step.count) == (pytest.approx(STEP_S, abs=0.002), int(seconds / STEP_S) - 1)
    assert abs(found.passes.layers - LAYERS) <= 1
    assert (found.passes.forward_layer_s, found.passes.backward_layer_s) == pytest.approx((0.004, 0.008), rel=0.01)


def test_the_wander_is_that_of_the_true_steps():
    samples, truth = steps(seconds=12, pause_s=0.4)
    true_s = np.diff(np.flatnonzero((truth[:-1] == "update") & (truth[1:] != "update"))) / RATE_HZ
    low, median, high = np.percentile(true_s, [25, 50, 75])
    step = phases_of(samples).step
    assert (step.period_s, step.wander) == pytest.approx((median, (high - low) / 1.349 / median), rel=0.03)


def test_with_accumulation_a_step_runs_from_update_to_update():
    step = phases_of(steps((*TRAINING[:2] * 3, TRAINING[2]))[0]).step
    assert (step.period_s, step.mark) == (pytest.approx(3 * STEP_S - 0.3, abs=0.004), "updates")


def test_without_a_visible_update_the_passes_mark_the_steps():
    found = phases_of(steps(TRAINING[:2])[0])
    assert (found.step.period_s, found.step.mark) == (pytest.approx(STEP_S - 0.15, abs=0.004), "passes")
    assert set(found.seconds) == {"forward", "backward"}


def test_one_rhythm_with_pauses_is_not_called_training():
    found = phases_of(steps((TRAINING[0], TRAINING[2]))[0])
    assert (set(found.seconds), found.passes) == ({"busy", "quiet"}, None)
    assert (found.step.period_s, found.step.mark) == (pytest.approx(0.27, abs=0.002), "dips")


def test_two_rhythms_of_unequal_layer_counts_are_not_passes():
    assert phases_of(steps((*[TRAINING[0]] * 3, *TRAINING[1:]))[0]).passes is None


@pytest.mark.parametrize("workload", ["full", "accum", "prefill"])
def test_the_simulators_schedule_is_recovered(workload):
    catalog = load_catalog()
    trace, truth, period_s = simulate(Job(workload, "llama8b", catalog.model("llama8b")), catalog.gpu("h200"), 7, 0)
    found = find_phases(trace)
    said = named(found, len(truth))
    if workload == "prefill":
        assert not said.any()
    else:
        assert np.mean(said == truth) > 0.92  # 0.947 and 0.936
        assert found.step.period_s == pytest.approx(period_s, rel=0.03)


def test_no_stretch_or_step_spans_a_gap_or_a_fault():
    samples = steps(seconds=3)[0]
    blocks = [Block(samples, 0.0), Block(np.zeros(len(samples)), 10.0, 1), Block(samples, 20.0, 2)]
    found = find_phases(replace(trace_from_array(samples, rate_hz=RATE_HZ), read=lambda _: blocks))
    assert found.examined_s == pytest.approx(6)
    assert all(each.end_s <= 3 or each.start_s >= 20 for each in found.stretches)
    assert found.step.wander < 0.01
    assert "flat" in found.warnings[0]


def test_memory_does_not_grow_with_length(monkeypatch):
    monkeypatch.setattr("powersig.features.phases.MAX_LISTED", 20)
    samples = steps(seconds=2 * STEP_S)[0].astype(np.float32)

    def peak_and_result(blocks):
        def read(_):
            return (Block(samples.copy(), n * 2 * STEP_S) for n in range(blocks))

        tracemalloc.start()
        found = find_phases(replace(trace_from_array(samples, rate_hz=RATE_HZ), read=read), window_s=2)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak, found

    (short, _), (long, found) = peak_and_result(12), peak_and_result(36)
    assert long < 1.1 * short
    assert (len(found.stretches), found.stretch_count) == (20, 36 * 2 * 3)


def test_the_command_prints_and_plots(run, tmp_path):
    np.save(path := tmp_path / "steps.npy", steps()[0])
    done = run("phases", path, "--rate", RATE_HZ, "--plot", tmp_path / "steps.png")
    assert done.code == 0
    assert "0.51 s, wander" in done.out
    assert (tmp_path / "steps.png").read_bytes().startswith(b"\x89PNG")
    found = run("phases", path, "--rate", RATE_HZ, "--start", 1, "--json", "--quiet").json
    assert found["step"]["period_s"] == pytest.approx(STEP_S, abs=0.002)
    assert (found["stretches"][0]["start_s"], found["stretches"][-1]["end_s"]) == (1, 5)


def test_steady_work_has_none(run, tmp_path):
    np.save(path := tmp_path / "steady.npy", work("non-ai", rate_hz=RATE_HZ, seconds=2))
    assert run("phases", path, "--rate", RATE_HZ, "--plot", tmp_path / "steady.svg").out.count("none found") == 3
    found = find_phases(path, options=ReadOptions(rate_hz=RATE_HZ))
    assert (found.step, found.passes, found.stretches) == (None, None, ())


@pytest.mark.parametrize(
    ("samples", "rate_hz", "options", "message"),
    [
        (np.arange(100.0), 10, {}, "too slow"),
        (np.arange(100.0), RATE_HZ, {}, "0.1 s"),
        (np.zeros(RATE_HZ), RATE_HZ, {}, "flat"),
        (np.zeros(RATE_HZ), RATE_HZ, {"window_s": 60}, "--window"),
    ],
)
def test_what_shows_no_phases_is_refused(samples, rate_hz, options, message):
    with pytest.raises(InputError, match=message):
        find_phases(trace_from_array(samples, rate_hz=rate_hz), **options)


def test_layers_of_two_alternating_kinds_are_one_rhythm():
    rng = np.random.default_rng(0)
    count = 5 * RATE_HZ
    layers, pairs = (np.resize(rng.standard_normal(length), count) for length in (160, 320))
    # Odd and even layers differ for two thirds of the time, as a backward pass would last.
    samples = layers + 0.45 * pairs * (np.arange(count) % 14_400 >= 4800)
    assert phases_of(signal.sosfilt(signal.butter(4, 3000, fs=RATE_HZ, output="sos"), samples)).passes is None
