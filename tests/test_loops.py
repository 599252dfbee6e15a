"""Compiled loops give what the same functions give as plain Python."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import powersig
from powersig.dsp import loops
from powersig.dsp.loops import compiled
from powersig.simulation import launch, noise, raster, recursive, supply


def mixed(values, flags, places, scale, rows, out):
    """Every kind of expression."""
    total = 0.0
    highest = 0
    for row in range(rows):
        for n in range(len(values)):
            total = values[n] if flags[n] else total + values[n] * scale
            highest = max(highest, int(places[n]))
            out[n] += np.float32(min(total, 1.5) / 3.0 - row) + int(highest * 0.5)


MIXED = compiled(mixed)


@given(st.integers(0, 50), st.integers(0, 3), st.sampled_from([np.int8, np.int16, np.int32, np.int64]))
def test_a_compiled_loop_is_its_python(count, rows, whole):
    rng = np.random.default_rng(count)
    given = rng.standard_normal(count), rng.random(count) < 0.3, rng.integers(-99, 99, count).astype(whole), 0.7, rows
    found, expected = np.zeros(count), np.zeros(count)
    MIXED(*given, found)
    mixed(*given, expected)
    np.testing.assert_allclose(found, expected, rtol=1e-6)


@compiled
def mark(places, out):
    for n in range(len(places)):
        out[places[n]] = 1.0


@pytest.mark.parametrize("place", [-1, 4, 2**40])
def test_an_index_out_of_bounds_is_an_error_and_writes_nothing(place):
    room = np.zeros(12)
    with pytest.raises(IndexError, match="mark"):
        mark(np.array([place]), room[4:8])
    assert not room.any()


def test_an_array_with_strides_is_refused():
    with pytest.raises(ValueError, match="flat"):
        mark(np.arange(4)[::2], np.zeros(4))


def test_threads_may_race_to_compile():
    racing = compiled(mark.__wrapped__)

    def marked(place):
        racing(np.array([place]), out := np.zeros(8))
        return out.argmax()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(marked, range(8))) == list(range(8))


@pytest.mark.parametrize("workload", ["decode", "full"])
def test_a_simulation_is_the_same_where_nothing_can_be_compiled(workload, monkeypatch):
    expected = powersig.simulate(workload, seconds=0.3).trace.samples()
    monkeypatch.setattr(loops, "processor", lambda: None)
    for module in (launch, noise, raster, recursive, supply):
        for name, each in list(vars(module).items()):
            if getattr(each, "__code__", None) is MIXED.__code__:
                monkeypatch.setattr(module, name, compiled(each.__wrapped__))
    found = powersig.simulate(workload, seconds=0.3).trace.samples()
    assert np.mean(found != expected) < 1e-3
    np.testing.assert_allclose(found, expected, atol=1 / 32)


@given(st.lists(st.lists(st.floats(0, 30), max_size=25), min_size=1, max_size=6), st.integers(1, 40))
def test_a_sample_is_the_mean_load_over_its_time(stretches, size):
    rng = np.random.default_rng(size)
    levels = [rng.random((2, len(each))).astype(np.float32) for each in stretches]
    blocks = list(raster.rasterise(zip(map(np.cumsum, stretches), levels, strict=True), 1.0, size))
    found = np.concatenate([[], *(load for load, _ in blocks)])
    lengths = np.concatenate(stretches)
    assert lengths.sum() - size - 1e-9 < len(found) <= lengths.sum() + 1e-9
    integral = np.cumsum(np.append(0, lengths * np.concatenate(levels, axis=1)[0]))
    expected = np.diff(np.interp(np.arange(len(found) + 1), np.cumsum(np.append(0, lengths)), integral))
    np.testing.assert_allclose(found, expected, atol=1e-5)
