"""What works on many windows at once, each against a slow and plain way."""

import hashlib
from dataclasses import replace

import numpy as np
import pytest
from scipy import signal, stats

import powersig
from powersig.audit.decision.neighbours import neighbours
from powersig.audit.decision.readings import Readings, Worst
from powersig.audit.node import inputs
from powersig.audit.node.copies import BLOCK, SeenReadings
from powersig.audit.node.examine import Examination, examine_trace
from powersig.audit.node.lockstep import Peers, Track
from powersig.audit.node.replay import Fingerprints, ReplayWatch
from powersig.audit.opening import open_criteria
from powersig.audit.series import Series
from powersig.audit.verdict import Reading
from powersig.corpus.records import open_devices
from powersig.features.registry import FEATURE_SETS
from powersig.trace import Block

LEVELS_W = (200, 300, 330, 500)


def meter(watts):
    return powersig.trace_from_array(watts, rate_hz=1, unit="W")


@pytest.fixture(scope="module")
def criteria():
    rng = np.random.default_rng(0)
    known = [meter(rng.normal(level, 5, 600)) for level in LEVELS_W * 4] + [meter(rng.normal(62, 0.3, 600))]
    reference = powersig.enroll(known, declared="inference,idle").reference
    return open_criteria("inference,idle", model=None, reference=reference, feature_set=None)


def test_neighbours_are_those_of_a_full_sort():
    rng = np.random.default_rng(0)
    points, examples, more = rng.normal(size=(300, 5)), rng.normal(size=(700, 5)), rng.random((300, 700))
    squares = ((points[:, None] - examples) ** 2).sum(axis=2) + more
    found = neighbours(points, examples, 8, more.__getitem__)
    assert (squares.argsort()[:, :8] == found.numbers.T).all()
    assert found.distance() == pytest.approx(np.sqrt(np.sort(squares)[:, :3]).mean(axis=1))


@pytest.mark.parametrize("spread", [0, 1e3])
def test_single_precision_changes_no_neighbour(spread):
    """Each example has a near twin, and two clusters far apart leave few digits."""
    rng = np.random.default_rng(0)
    points, examples = (rng.normal(size=(n, 5)) + spread * rng.integers(2, size=(n, 1)) for n in (300, 600))
    examples = np.vstack([examples, examples[:100] + rng.normal(0, 1e-5, (100, 5))])
    squares, found = ((points[:, None] - examples) ** 2).sum(axis=2), neighbours(points, examples)
    assert (squares.argsort()[:, :8] == found.numbers.T).all()
    assert found.squares == pytest.approx(np.sort(squares)[:, :8].T)


def test_the_bound_on_the_fixed_scale_changes_no_match(criteria):
    """With a mask of hidden examples, every distance is searched for."""
    rng, matcher = np.random.default_rng(1), criteria.matcher
    rows = matcher.signature.examples.rows
    rows = rows + rng.normal(size=rows.shape) * rng.choice([0.001, 0.01, 0.05], (len(rows), 1))
    lockstep = rng.choice([0, 0.1, 0.6], len(rows))
    both = [matcher.match(rows, lockstep, hidden) for hidden in (None, np.zeros(len(rows), bool))]
    for each in both:
        matcher.excuse(each, lockstep)
    bounded, full = (each.fields for each in both)
    assert 0.1 < (full["distance"] <= 1).mean() < 0.9
    for name in ("distance", "excess", "excused", "paused", "is_strong", "is_plain", "cause"):
        assert bounded[name].tolist() == pytest.approx(full[name].tolist())


def test_lockstep_is_the_correlation_of_changes_in_each_window():
    rng = np.random.default_rng(6)
    watts, tracks = 300 + rng.normal(0, 5, (3, 400)) + rng.normal(0, 4, 400), []
    for name, own in zip("abc", watts, strict=True):
        tracks.append(Track(name, series := Series(meter(own)), 0.0))
        series.push(Block(own, 0.0))
        series.finish()
    starts, stops = np.array([(0, 60), (20, 80), (40, 107), (300, 360)]).T
    steps = (np.diff(watts[:, start:stop]) for start, stop in zip(starts, stops, strict=True))
    correlations = np.array([x[1:] @ x[0] / np.linalg.norm(x[1:], axis=1) / np.linalg.norm(x[0]) for x in steps])
    expected = np.linalg.norm((correlations - 0.2).clip(0), axis=1)
    assert Peers(tracks).lockstep(tracks[0], starts * 1.0, stops * 1.0) == pytest.approx(expected, abs=1e-4)


def test_the_files_of_a_node_are_parsed_once(tmp_path, criteria, monkeypatch):
    watts, opened = np.random.default_rng(7).normal(300, 5, 1200), []
    lines = [f"{1_772_323_200 + second},{each:.2f}\n" for second, each in enumerate(watts)]
    for number in range(2):
        (tmp_path / f"{number}.csv").write_text("".join(["time,power_w\n", *lines[600 * number :][:600]]))
    monkeypatch.setattr(inputs, "open_devices", lambda *given: opened.append(given) or open_devices(*given))
    result = powersig.verify(sorted(tmp_path.glob("*.csv")), declared="inference", reference=criteria.reference)
    assert (len(opened), len(result.rows), result.time.used_s) == (2, 1, pytest.approx(1200))


def test_patterns_that_are_passed_over_change_no_match(criteria):
    rng, matcher = np.random.default_rng(1), criteria.matcher
    rows = matcher.signature.examples.rows + rng.normal(0, 0.03, matcher.signature.examples.rows.shape)
    rows[:, :4] += rng.normal(0, 0.2, (len(rows), 1))
    alone = [replace(matcher, signature=replace(matcher.signature, patterns=(p,))) for p in matcher.signature.patterns]
    assert len(alone) >= 3
    for name in ("distance", "excess"):
        least = np.min([each.match(rows).fields[name] for each in alone], axis=0)
        assert matcher.match(rows).fields[name] == pytest.approx(least)


@pytest.mark.parametrize(("seed", "noise_w"), [(2, 5), (3, 5.8), (4, 6.5)])
def test_windows_that_are_judged_in_runs_give_what_single_ones_do(criteria, seed, noise_w):
    """More noise than was enrolled keeps the sums near their thresholds."""
    rng = np.random.default_rng(seed)
    levels = rng.choice([*LEVELS_W, 62, 900], 40).repeat(rng.integers(30, 2500, 40))
    watts = rng.normal(levels, np.where(levels > 62, noise_w, 0.3))
    watts[15_000:22_000] *= 1 + 0.1 * (np.arange(7000) % 400 < 25)
    watts[5000:5003], watts[9000:9300], watts[12_000:12_200] = np.nan, np.nan, 300
    trace = meter(watts)
    whole, live = examine_trace(trace, criteria), Examination(trace, criteria, live=True)
    steps = [*(step for block in trace.blocks() for step in live.push(block)), *live.finish()]
    live.settle()
    assert {"reference-mismatch", "non-finite", "flat"} <= {each.kind for each in whole.findings}
    assert (whole.findings, whole.course.spans) == (live.row().findings, live.row().course.spans)
    assert whole.time.used_s == pytest.approx(live.time.used_s)
    singles = {each.start_s: each for each, _ in steps if each}
    for each in whole.readings:
        assert replace(each, distance=pytest.approx(each.distance)) == singles[each.start_s]


@pytest.mark.parametrize("batch", [7, 1999, 9001])
def test_the_worst_of_each_group_is_kept_however_readings_come(batch):
    rng, kept = np.random.default_rng(3), Worst()
    states = rng.choice(["agrees", "unjudged", "disagrees"], 9001, p=[0.9, 0.05, 0.05]).tolist()
    readings = [Reading(n, n + 3, state, distance=rng.random()) for n, state in enumerate(states)]
    for first in range(0, len(readings), batch):
        list(part := Readings.of(readings[first : first + batch]))
        kept.add(part)
    order = {"agrees": 0, "unjudged": 1, "disagrees": 2}
    groups = (readings[first : first + 16] for first in range(0, len(readings), 16))
    assert list(kept.bare()) == [max(own, key=lambda each: (order[each.state], each.distance)) for own in groups]


@pytest.mark.parametrize("level", [0, 300])
def test_a_fingerprint_is_the_hash_of_a_stable_order(level):
    """Stored references hold these."""
    watch = ReplayWatch(meter(watts := np.random.default_rng(4).normal(level, 3, 3000).round()))
    watch.push(Block(watts, 0.0))
    found = watch.fingerprints(1000)
    orders = (watts[at : at + 24].argsort(kind="stable").astype(np.uint8).tobytes() for at in found.positions)
    assert len(found.hashes) > 100
    assert found.hashes.tolist() == [int.from_bytes(hashlib.blake2b(each, digest_size=6).digest()) for each in orders]


def test_a_noisy_copy_is_found_wherever_its_rises_lead_to_it():
    rng = np.random.default_rng(8)
    blocks = rng.normal(200, 1.5, (4, BLOCK)).round(2)
    copy = blocks + rng.normal(0, 0.2, blocks.shape)
    flips = (np.diff(blocks) > 0) != (np.diff(copy) > 0)
    starts = [(n, at) for n in range(4) for at in range(0, 144, 2) if not flips[n, at : at + 18].any()]
    found = SeenReadings([Fingerprints("known", np.empty(0), np.empty(0), blocks)]).compare(copy, 0, None)
    assert len(found) >= len({(n, at // 24) for n, at in starts}) > 15
    assert {(owner, lag - BLOCK * number) for number, owner, lag in found} == {("known", 0)}


@pytest.mark.parametrize(("name", "length"), [("meter", 60), ("meter10", 150), ("meter10", 149), ("meter1k", 15_000)])
def test_a_meters_features_are_the_textbook_ones(name, length):
    compute, rate_hz = FEATURE_SETS[name].compute, FEATURE_SETS[name].front_end.rate_hz
    rng = np.random.default_rng(9)
    rows = rng.gamma(3, 20, (5, length)) + 200 * (np.arange(length) % 7 < 4)
    for row, found in zip(rows, compute.of_rows(rows, rate_hz), strict=True):
        centred, points = row - row.mean(), min(compute.points, length)
        correlation = signal.correlate(centred, centred)[length - 1 :][: length // 2] / (centred @ centred)
        lag = np.argmax(correlation <= 1 / np.e)
        frequency_hz, power = signal.welch(row, rate_hz, np.hanning(points))
        expected = [row.mean(), *np.percentile(row, [10, 50, 90]), row.std(), np.abs(np.diff(row)).mean()]
        expected += [stats.skew(row), stats.kurtosis(row), np.mean(row < 0.8 * expected[3]), correlation[1]]
        expected += [correlation[np.argmax(correlation <= 0) :].max()]
        expected += [np.interp(1 / np.e, correlation[[lag, lag - 1]], [lag, lag - 1]) / rate_hz]
        bands = ((low < frequency_hz) & (frequency_hz <= high) for low, high in compute.bands_hz.values())
        assert found == pytest.approx([*expected, *(power[each].sum() / power[1:].sum() for each in bands)])


@pytest.mark.parametrize(("start_s", "step_s"), [(-7.2, 1.0), (40.4, 1.0), (-7.25, 3.7), (95.3, 31.0)])
def test_a_series_gives_each_value_to_the_step_that_holds_its_middle(start_s, step_s):
    watts, times_s = np.random.default_rng(5).normal(300, 5, 200), np.r_[0:100, 150:250].astype(float)
    watts[20:30] = np.nan
    series = Series(meter(watts))
    series.push(Block(watts[:100], 0.0))
    series.push(Block(watts[100:], 150.0, 1))
    series.finish()
    parts = [watts[np.isfinite(watts) & ((times_s + 0.5 - start_s) // step_s == n)] for n in range(170)]
    expected = [each.mean() if len(each) else np.nan for each in parts]
    assert series.means(start_s, 170, step_s) == pytest.approx(expected, nan_ok=True)
