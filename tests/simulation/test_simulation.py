"""The simulator's three stages, each against its textbook version or a known figure."""

from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal, stats

import powersig
from powersig import InputError
from powersig.dsp.numerics import welch
from powersig.simulation.catalog import PAPER_FAMILIES, load_catalog
from powersig.simulation.hardware.supply import (
    RATE_HZ,
    gaussian,
    rasterise,
    render,
    streamed_filter,
    supply_current,
    uniform,
)
from powersig.simulation.hardware.timing import launch
from powersig.simulation.jobs.loops import NON_AI_WORKLOADS, model_steps
from powersig.simulation.jobs.steps import Setup, step_work
from powersig.simulation.kernels import Kernels, Kind, Phase, Schedule
from powersig.simulation.planning import WORKLOADS, Job

CATALOG = load_catalog()
H200 = CATALOG.gpu("h200")
STILL = replace(H200, jitter=0, clock_wander=0, matrix_ripple=0, memory_ripple=0, background_load=0)


def samples(workload, **options):
    return np.concatenate([block.samples for block in powersig.simulate(workload, **options).trace.blocks()])


def steps(workload, family="llama8b", batch=8):
    return model_steps(workload, Setup(family, CATALOG.model(family), STILL, batch), np.random.default_rng(0))


def phase_times(workload, family="llama8b"):
    (schedule,) = launch(islice(steps(workload, family), 1), STILL, np.random.default_rng(0))
    return np.bincount(schedule.phase, schedule.duration_s + schedule.gap_s, len(Phase))


def test_the_paper_has_17_families_and_25_kernels():
    assert (len(PAPER_FAMILIES), len(NON_AI_WORKLOADS)) == (17, 25)


@pytest.mark.parametrize(
    ("family", "billions"),
    [("llama8b", 8.03), ("mistral7b", 7.25), ("dsv2lite", 15.7), ("ossmoe20b", 20.9), ("gpt124m", 0.124)],
)
def test_shapes_add_up_to_the_published_sizes(family, billions):
    assert CATALOG.model(family).parameters / 1e9 == pytest.approx(billions, rel=0.04)


def test_llama8b_keeps_the_step_times_that_are_inferred_from_its_traces():
    times = phase_times("full")
    assert times[Phase.FORWARD] == pytest.approx(0.138, rel=0.1)
    assert times[Phase.FORWARD] + times[Phase.BACKWARD] == pytest.approx(0.432, rel=0.1)
    assert times[Phase.OPTIMIZER] == pytest.approx(0.232, rel=0.1)


def test_the_kinds_of_training_differ_as_they_should():
    full, accum, lora, ddp = (phase_times(name) for name in ("full", "accum", "lora", "ddp"))
    assert accum[Phase.FORWARD] == pytest.approx(4 * full[Phase.FORWARD], rel=0.01)
    assert accum[Phase.OPTIMIZER] == pytest.approx(full[Phase.OPTIMIZER])
    assert lora[Phase.OPTIMIZER] < 0.15 * full[Phase.OPTIMIZER]
    assert ddp[Phase.COMMUNICATION] > full[Phase.COMMUNICATION] == 0
    setup = Setup("llama8b", CATALOG.model("llama8b"), STILL, 8)
    assert [step_work(setup, name).tokens for name in ("full", "accum", "prefill")] == [4096, 4 * 4096, 0]


def test_decode_is_bound_by_memory_and_takes_as_long_as_real_decode():
    assert not (next(steps("decode")).kind == Kind.MATRIX).any()
    assert 0.007 < phase_times("decode")[Phase.DECODE] < 0.016


def test_serving_mixes_prompts_into_decode_at_random():
    prompts = np.flatnonzero([step.phase[0] == Phase.FORWARD for step in islice(steps("serving", batch=32), 5000)])
    assert len(prompts) == pytest.approx(5000 * 0.7 * 32 / 200, rel=0.2)
    assert stats.variation(np.diff(prompts)) > 0.7


@given(st.integers(0, 1000))
def test_launching_agrees_with_a_loop_over_kernels(seed):
    rng = np.random.default_rng(seed)
    duration_s, host_s, waits = rng.exponential(1e-5, 60), rng.exponential(1e-5, 60), rng.random(60) < 0.1
    zeros = np.zeros(60, np.int8)
    (schedule,) = launch([Kernels(zeros, zeros, duration_s, host_s, waits)], STILL, rng)
    host = free = 0.0
    expected = []
    for duration, cost, wait in zip(duration_s, host_s, waits, strict=True):
        host = (free if wait else host) + cost
        free = max(free, host) + STILL.gap_s + duration
        expected.append(free)
    np.testing.assert_allclose(np.cumsum(schedule.gap_s + schedule.duration_s), expected, rtol=1e-6)


@pytest.mark.parametrize("design", [signal.butter(1, 34, "highpass", fs=2e5), signal.cheby1(3, 1, 7000, fs=2e5)])
def test_the_filter_streams_as_it_runs_whole(design):
    values = np.random.default_rng(0).standard_normal(12_000).astype(np.float32) + 30
    fast = streamed_filter(*design, level=30)
    expected = signal.lfilter(*design, values, zi=30 * signal.lfilter_zi(*design))[0]
    np.testing.assert_allclose(np.concatenate([fast(part) for part in np.split(values, 3)]), expected, atol=2e-3)


def test_the_noise_has_its_distribution():
    rng = np.random.default_rng(0)
    assert stats.kstest(gaussian(rng, 100_001), "norm").statistic < 0.01
    assert (uniform(rng, 100_001).mean(), uniform(rng, 100_001).std()) == pytest.approx((0, 1), abs=0.01)


@given(st.lists(st.lists(st.floats(0, 30), max_size=25), min_size=1, max_size=6), st.integers(1, 40))
def test_a_sample_is_the_mean_load_over_its_time(stretches, size):
    rng = np.random.default_rng(size)
    levels = [rng.random((2, len(each))).astype(np.float32) for each in stretches]
    blocks = list(rasterise(zip(map(np.cumsum, stretches), levels, strict=True), 1.0, size))
    found = np.concatenate([[], *(load for load, _ in blocks)])
    lengths = np.concatenate(stretches)
    assert lengths.sum() - size - 1e-9 < len(found) <= lengths.sum() + 1e-9
    integral = np.cumsum(np.append(0, lengths * np.concatenate(levels, axis=1)[0]))
    expected = np.diff(np.interp(np.arange(len(found) + 1), np.cumsum(np.append(0, lengths)), integral))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def current_of(gpu, kind, duration_s, gap_s):
    count = round(0.1 / (duration_s + gap_s)) + 1
    kinds = np.full(count, kind, np.int8)
    schedule = Schedule(kinds, kinds * 0, np.full(count, duration_s), np.full(count, gap_s))
    return next(supply_current([schedule] * 20, gpu, np.random.default_rng(0)))


def test_gaps_shorter_than_a_sample_count_in_full():
    gpu = replace(STILL, ramp_s=1e-12, memory_tail_s=0)
    mean_load = current_of(gpu, Kind.MEMORY, 8.3e-6, 1.1e-6).mean() * gpu.supply_v / gpu.peak_w
    assert mean_load == pytest.approx((8.3 * gpu.memory_load + 1.1 * gpu.idle_load) / 9.4, rel=1e-3)


@pytest.mark.parametrize("cap_w", [300, 500])
def test_the_power_cap_holds_the_mean(cap_w):
    power_w = current_of(replace(STILL, power_cap_w=cap_w), Kind.MATRIX, 2e-3, 2e-6) * STILL.supply_v
    assert power_w.mean() == pytest.approx(cap_w, rel=0.02)


@pytest.mark.parametrize("workload", WORKLOADS)
def test_every_workload_gives_a_healthy_trace(workload):
    (row,) = powersig.extract_features(powersig.simulate(workload, seconds=1).trace, window_s=1).rows
    assert (row.problem, row.evidence) == (None, "simulated")


def test_a_seed_decides_the_samples_and_the_length_does_not():
    first = samples("serving", seconds=0.7, seed=3)
    assert np.array_equal(first, samples("serving", seconds=1.3, seed=3)[:140_000])
    assert not np.array_equal(first, samples("serving", seconds=0.7, seed=4))


@pytest.mark.parametrize(("rate_hz", "up", "down"), [(9_765_625, 64, 3125), (48_000, 25, 6)])
def test_one_seed_is_one_recording_at_any_rate(rate_hz, up, down):
    other, usual = samples("prefill", seconds=0.2, rate_hz=rate_hz), samples("prefill", seconds=0.2)
    assert len(other) == round(0.2 * rate_hz)
    assert np.corrcoef(signal.resample_poly(other, up, down), usual)[0, 1] > 0.99


def test_the_regulator_shows_only_at_rates_that_can_hold_it():
    spectrum = welch(samples("idle", seconds=0.05, rate_hz=2e6), 2e6, 4096)
    assert spectrum.frequency_hz[spectrum.power.argmax()] == pytest.approx(504e3, abs=500)
    folded = welch(samples("idle", seconds=0.2), RATE_HZ, 1024).between(50e3, 100e3)
    assert folded.power.max() < 2 * np.median(folded.power)


def test_the_three_sensors_see_the_same_current():
    coil, clamp = samples("full", seconds=2), samples("full", seconds=2, sensor="clamp")
    meter = samples("full", seconds=2, sensor="meter", rate_hz=8)
    np.testing.assert_allclose(meter, clamp.reshape(16, -1).mean(axis=1) * 12, atol=0.1)
    assert abs(coil.mean()) < 0.1 < 20 < clamp.mean()
    passed = signal.lfilter(*signal.butter(1, 34, "highpass", fs=RATE_HZ), clamp)
    assert np.corrcoef(passed[20_000:], coil[20_000:])[0, 1] > 0.999


def test_a_meter_slower_than_a_block_keeps_every_joule():
    fast = samples("full", seconds=6, sensor="meter", rate_hz=3)
    np.testing.assert_allclose(
        samples("full", seconds=6, sensor="meter", rate_hz=0.5), fast.reshape(3, 6).mean(axis=1), atol=0.02
    )


def test_a_user_adds_a_model_and_a_gpu(tmp_path):
    (tmp_path / "c.toml").write_text(
        '[models.mine]\nlike = "llama8b"\nlayers = 4\n[gpus.slow]\nmatrix_tflops = 100\nmemory_gb = 24\n'
    )
    catalog = load_catalog(tmp_path / "c.toml")
    assert (catalog.model("mine").layers, catalog.model("mine").width) == (4, 4096)
    assert catalog.gpu("slow") == replace(H200, matrix_tflops=100, memory_gb=24)
    assert len(samples("full", family="mine", gpu="slow", catalog=tmp_path / "c.toml", seconds=0.1)) == 20_000
    with pytest.raises(InputError, match=r"llama8b: .*49 GB.*24 GB"):
        powersig.simulate("full", gpu="slow", catalog=tmp_path / "c.toml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[models", "not TOML"),
        ("layers = 3", "sections"),
        ("[models.a]\nlayers = 3", "width"),
        ('[models.a]\nlike = "llama9b"', "llama9b"),
        ("[models.llama8b]\nlayer = 3", "'layer'.*layers"),
        ("[models.llama8b]\nlayers = 0", "layers"),
        ("[models.llama8b]\nlayers = 2.5", "layers"),
        ("[models.llama8b]\nexperts = 8", "active_experts"),
        ("[gpus.a]\nmemory_gb = nan", "memory_gb"),
        ("[gpus.a]\nmemory_gb = inf", "memory_gb"),
        ("[gpus.a]\nmemory_gb = true", "memory_gb"),
        ("[models.llama8b]\ngated = 1", "gated"),
        ("[models.llama8b]\nshared_experts = 1", "active_experts"),
        ("[gpus.a]\njitter = 0.3", "jitter"),
        ("[gpus.a]\nbulk_hz = 50", "bulk_hz"),
        ("[models]\na = 3", "sections"),
        ("[gpus.a]\npower_cap_w = 10", "power cap"),
    ],
)
def test_a_bad_catalog_names_its_fault(tmp_path, text, message):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_catalog(tmp_path / "c.toml")


def test_a_trace_can_be_read_twice():
    trace = render(Job("sort", "sort").scheduler(H200), H200, seconds=0.1)
    assert np.array_equal(next(trace.blocks()).samples, next(trace.blocks()).samples)
