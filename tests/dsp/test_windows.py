"""Sliding windows and the health checks."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from powersig import FrontEnd, InputError, Trace, trace_from_array
from powersig.dsp.front_end import SlidingWindows
from powersig.dsp.inspection import CHECKED_AT
from powersig.features.registry import FEATURE_SETS
from powersig.trace import Block
from tests.signals import in_blocks, tone, work

RATE_HZ = 40_000
PROBE, METER = FrontEnd("probe", RATE_HZ), FrontEnd("meter", 1.0)


def windows(samples, rate_hz=RATE_HZ, front_end=PROBE, window_s=5, **options):
    trace = samples if isinstance(samples, Trace) else trace_from_array(samples, rate_hz=rate_hz)
    return list(SlidingWindows(trace, front_end, window_s=window_s, **options))


def outline(found):
    return [(round(w.start_s, 2), round(w.end_s, 2), w.problem and w.problem.kind) for w in found]


def healthy(seconds=5):
    return work(rate_hz=RATE_HZ, seconds=seconds)


def spoil(where, value):
    samples = healthy()
    samples[where] = value
    return samples


def test_what_is_left_at_the_end_is_reported_or_covered():
    assert outline(windows(healthy(12))) == [(0, 5, None), (5, 10, None), (10, 12, "too-short")]
    assert outline(windows(healthy(12), cover_end=True)) == [(0, 5, None), (5, 10, None), (7, 12, None)]


def test_overlapping_windows_hold_the_right_samples():
    samples = healthy(7)
    found = windows(in_blocks(samples, RATE_HZ, 7001), hop_s=1)
    assert outline(found) == [(0, 5, None), (1, 6, None), (2, 7, None)]
    last = samples[2 * RATE_HZ :]
    np.testing.assert_allclose(found[2].samples, (last - last.mean()) / last.std())


def test_a_capture_that_falls_just_short_is_used():
    assert outline(windows(healthy(4.95))) == [(0, 4.95, None)]


def test_trimming_keeps_the_times_of_the_recording():
    trace = replace(in_blocks(healthy(12), RATE_HZ, 30_000), start_s=3, end_s=8)
    assert outline(windows(trace)) == [(3, 8, None)]


def test_no_window_spans_a_gap():
    blocks = [Block(healthy(3), 0, 0), Block(healthy(5), 4, 1), Block(healthy(3), 10, 2)]
    trace = Trace("gappy", "test", RATE_HZ, lambda _: blocks)
    assert outline(windows(trace)) == [(0, 3, "gaps"), (4, 9, None), (10, 13, "gaps")]


@pytest.mark.parametrize("hop_s", [0, -1, 6, float("nan")])
def test_a_hop_that_skips_signal_or_stands_still_is_refused(hop_s):
    with pytest.raises(InputError, match="--hop"):
        windows(healthy(), hop_s=hop_s)


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        ("too-short", lambda: healthy(4)),
        ("too-short", lambda: np.ones(1)),
        ("flat", lambda: np.full(5 * RATE_HZ, 0.25)),
        ("flat", lambda: spoil(slice(60_000, 160_000), 0)),
        ("flat", lambda: spoil(np.arange(5 * RATE_HZ) % (2 * RATE_HZ) < RATE_HZ // 10, 0)),
        ("flat", lambda: spoil(slice(60_000, 60_800), 0.3)),
        ("clipped", lambda: healthy().clip(-1.5, 1.5)),
        ("clipped", lambda: healthy().clip(None, 1.5).astype(np.float16)),
        ("clipped", lambda: np.round(healthy() * 80).clip(-128, 127).astype(np.int8)),
        ("clipped", lambda: spoil(slice(None, None, 50), np.inf)),
        ("clipped", lambda: spoil(slice(0, 100_000), -np.inf)),
        ("non-finite", lambda: spoil(slice(1000, 3000), np.nan)),
        ("non-finite", lambda: spoil(slice(None), np.nan).astype(np.float16)),
        ("mains-hum", lambda: healthy() + 2 * tone(50.07, RATE_HZ, 5 * RATE_HZ)),
        ("mains-hum", lambda: healthy() + tone(60, RATE_HZ, 5 * RATE_HZ) + tone(180, RATE_HZ, 5 * RATE_HZ)),
    ],
)
def test_an_unhealthy_recording_gets_its_true_reason(kind, make):
    assert [window.problem.kind for window in windows(make())] == [kind]


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.round(healthy() * 4),
        lambda: healthy() + 0.2 * tone(50, RATE_HZ, 5 * RATE_HZ),
        lambda: healthy() + 3 * tone(250, RATE_HZ, 5 * RATE_HZ),
        lambda: np.round(90 * tone(1234.5, RATE_HZ, 5 * RATE_HZ)),
    ],
    ids=["coarse converter", "slight hum", "layer rhythm", "quantised sine"],
)
def test_a_healthy_recording_is_not_accused(make):
    assert outline(windows(make())) == [(0, 5, None)]


@pytest.mark.parametrize("block", [999, 1 << 18])
def test_a_few_invalid_samples_are_bridged_with_a_note(block):
    (window,), (clean,) = windows(in_blocks(spoil([0, 999, 50_000], np.nan), RATE_HZ, block)), windows(healthy())
    assert window.problem is None
    assert "replaced" in window.notes[0]
    assert np.count_nonzero(np.abs(window.samples - clean.samples) > 1e-3) <= 3


def test_a_fault_spoils_only_its_own_window():
    samples = healthy(15)
    samples[6 * RATE_HZ : 7 * RATE_HZ] = np.nan
    assert outline(windows(samples)) == [(0, 5, None), (5, 10, "non-finite"), (10, 15, None)]


def test_the_sensor_and_its_rate_are_checked():
    assert windows(healthy(), rate_hz=10_000)[0].problem.kind == "too-slow"
    assert windows(healthy(), front_end=METER, window_s=60)[0].problem.kind == "wrong-sensor"
    assert windows(healthy(), rate_hz=0.1, front_end=METER, window_s=60)[0].problem.kind == "too-slow"


@pytest.mark.parametrize("block", [1, 7, 1000])
def test_a_fast_meter_is_averaged_into_seconds(block):
    power_w = np.random.default_rng(0).uniform(100, 300, 600)
    (window,) = windows(in_blocks(power_w, 10, block), front_end=METER, window_s=60)
    np.testing.assert_allclose(window.samples, power_w.reshape(60, 10).mean(axis=1))


def test_an_uneven_meter_is_placed_by_its_time_stamps():
    times_s = np.delete(np.arange(60) + np.random.default_rng(0).uniform(-0.2, 0.2, 60), 20)
    power_w = 100 + np.round(times_s)
    power_w[40] = np.nan
    trace = Trace("log", "test", 1.0, lambda _: [Block(power_w, times_s[0], 0, times_s)], sensor="meter")
    (window,) = windows(trace, front_end=METER, window_s=60)
    np.testing.assert_allclose(window.samples, 100 + np.where(np.arange(60) == 20, 19, np.arange(60)))
    assert window.notes == ("invalid readings were interpolated",)


def test_a_stuck_or_failing_meter_is_reported():
    failing = np.where(np.arange(60) < 20, np.nan, np.arange(60.0))
    assert windows(np.full(60, 46.19), 1, METER, 60)[0].problem.kind == "flat"
    assert windows(failing, 1, METER, 60)[0].problem.kind == "non-finite"


def test_a_stream_is_not_kept():
    second = healthy(1)

    def peak(seconds):
        trace = Trace("long", "test", RATE_HZ, lambda _: (Block(second.copy(), n) for n in range(seconds)))
        tracemalloc.start()
        assert sum(1 for _ in SlidingWindows(trace, PROBE, window_s=5)) == seconds // 5
        _, size = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return size

    assert peak(200) < 1.2 * peak(20)


def test_a_fault_just_outside_a_window_does_not_condemn_it():
    samples = healthy(15)
    samples[: 5 * RATE_HZ] = samples[10 * RATE_HZ :] = np.nan
    assert outline(windows(samples)) == [(0, 5, "non-finite"), (5, 10, None), (10, 15, "non-finite")]


def test_a_large_offset_that_was_not_filtered_is_pointed_out():
    assert "--coupling dc" in windows(healthy() + 40)[0].notes[0]


@pytest.mark.parametrize("name", ["survey", "meter"])
def test_inspect_checks_the_windows_that_the_features_get(name):
    usual = FEATURE_SETS[name]
    assert CHECKED_AT[usual.front_end.sensor] == (usual.front_end.rate_hz, usual.window_s)
