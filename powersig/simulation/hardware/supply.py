"""From a schedule to the current that the board draws, and to what a sensor records of that."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import ndtri

from powersig.dsp.compiled import compiled
from powersig.dsp.front_end import COIL_CORNER_HZ
from powersig.dsp.resample import Resampler
from powersig.errors import InputError
from powersig.simulation.catalog import Gpu, choose
from powersig.simulation.kernels import Kind, Schedule, Scheduler
from powersig.trace import Block, Coupling, Floats, Trace, format_rate

RATE_HZ = 200_000.0
_BLOCK = 100_000
_SLOW = 10  # background noise is made at a tenth of the rate
# Poles at 25 Hz and 400 Hz with a zero between them: roughly the 1/f noise of an idle board, with unit variance.
_BACKGROUND = ([0.35, -0.336], [1, -1.874, 0.874944])
_CLOCK_MEMORY_S = 0.3
_QUANTILES: Floats = ndtri((np.arange(1 << 16) + 0.5) / (1 << 16)).astype(np.float32)
_ON_TENSOR_CORES = np.arange(len(Kind)) <= Kind.ATTENTION
# The clock sets the pace of arithmetic and not of memory.
_FOLLOWS_CLOCK = np.arange(len(Kind)) <= Kind.ARITHMETIC
_COUPLINGS: dict[str, Coupling] = {"coil": "ac", "clamp": "dc", "meter": "auto"}
_METER_RATES_HZ, _PROBE_RATES_HZ = (0.01, 10, 20_000), (1000, RATE_HZ, 9_765_625)  # the least, the usual, the most
_LEVELS_PER_AMPERE = 32  # 12 bits over 128 A
_PIECE = 5000  # of the current: at the highest rate it becomes a quarter of a million samples
_WARPED = float(np.tan(np.pi * COIL_CORNER_HZ / RATE_HZ))  # a first-order Butterworth filter
_HIGH_PASS = np.array([[1, -1], [1 + _WARPED, _WARPED - 1]]) / (1 + _WARPED)


def render(
    scheduler: Scheduler,
    gpu: Gpu,
    *,
    seconds: float,
    instrument: str = "coil",
    rate_hz: float | None = None,
    seed: int = 0,
    source: str = "simulation",
    recorded: bool = False,
) -> Trace:
    """Make the trace that an instrument would record. Nothing is computed until it is read.

    A `recorded` schedule has real times, which the GPU's clock leaves as they are.
    """
    coupling = choose(_COUPLINGS, "coil" if instrument == "probe" else instrument, "--sensor", "sensor")
    is_meter = instrument == "meter"
    slowest, usual, fastest = _METER_RATES_HZ if is_meter else _PROBE_RATES_HZ
    rate = usual if rate_hz is None else rate_hz
    if not slowest <= rate <= fastest:
        mend = f"Give {slowest:,.10g} to {fastest:,.10g}, or choose another --sensor"
        raise InputError("--rate", f"a {instrument} does not sample at {format_rate(rate)}", mend)
    if not 1 <= seconds * rate < math.inf:
        raise InputError("--seconds", f"{seconds:g} s hold no sample at {format_rate(rate)}", "Give a longer duration")
    if seed < 0:
        raise InputError("--seed", f"{seed} is negative", "Give a whole number from 0 up")

    def read(start_s: float) -> Iterator[Block]:
        # Each stage has its own generator, so that one seed is one current for any sensor and any rate.
        job_rng, gpu_rng, sensor_rng = map(np.random.default_rng, np.random.SeedSequence(seed).spawn(3))
        current = supply_current(scheduler(job_rng), gpu, gpu_rng, recorded=recorded)
        position, total = 0, round(seconds * rate)
        for samples in _meter(current, gpu, rate) if is_meter else _probe(current, gpu, rate, coupling, sensor_rng):
            if len(samples):
                yield Block(samples[: total - position], position / rate)
            position += len(samples)
            if position >= total:
                return

    trace = Trace(source, "simulation", rate, read, coupling=coupling, evidence="simulated")
    if is_meter:
        return replace(trace, unit="W", channel="power", sensor="meter")
    return replace(trace, unit="A", channel="current", sensor="probe")


def _probe(
    current: Iterator[Floats], gpu: Gpu, rate_hz: float, coupling: Coupling, rng: np.random.Generator
) -> Iterator[Floats]:
    """A probe's noise, an anti-alias filter, the regulator's line far above `RATE_HZ`, and a 12-bit converter."""
    resampler, position, high_pass = Resampler(RATE_HZ, rate_hz), 0, None
    line_a, lowest_a = gpu.regulator_load * (gpu.peak_w / gpu.supply_v), -64 if coupling == "ac" else -8
    for block in current:
        if coupling == "ac":  # a Rogowski coil passes nothing of the level, only its changes
            high_pass = high_pass or streamed_filter(_HIGH_PASS[0], _HIGH_PASS[1], level=float(block[:1000].mean()))
            block = high_pass(block)
        block += gaussian(rng, len(block)) * gpu.sensor_noise_a
        size = _PIECE if rate_hz > 5 * RATE_HZ else len(block)
        for first in range(0, len(block), size):
            samples = resampler.push(block[first : first + size])
            if gpu.regulator_hz < rate_hz / 2:
                turns = np.arange(position, position + len(samples)) * (gpu.regulator_hz / rate_hz)
                samples += line_a * np.sin(np.float32(2 * np.pi) * (turns - np.floor(turns)).astype(np.float32))
            position += len(samples)
            samples *= _LEVELS_PER_AMPERE
            np.rint(samples, out=samples)
            samples *= 1 / _LEVELS_PER_AMPERE
            yield np.clip(samples, lowest_a, lowest_a + 128, out=samples)


def _meter(current: Iterator[Floats], gpu: Gpu, rate_hz: float) -> Iterator[Floats]:
    """Each reading is the mean power over its own interval, to the hundredth of a watt that nvidia-smi prints."""
    interval = RATE_HZ / rate_hz
    next_end, open_sum = interval, 0.0
    for block in current:
        ends = np.arange(next_end, len(block) + 1e-6, interval)
        sums = np.concatenate([[0], np.cumsum(block, dtype=np.float64)])
        at_ends = np.interp(ends, np.arange(len(sums)), sums)
        yield np.round(np.diff(at_ends, prepend=-open_sum) * (gpu.supply_v / interval), 2)
        open_sum = sums[-1] - at_ends[-1] if len(ends) else open_sum + sums[-1]
        next_end += len(ends) * interval - len(block)


def supply_current(
    schedules: Iterable[Schedule], gpu: Gpu, rng: np.random.Generator, *, recorded: bool = False
) -> Iterator[Floats]:
    """Amperes at `RATE_HZ`: a schedule through the loads of its kernels, the power cap and the supply's response."""
    background, supply = streamed_filter(*_BACKGROUND), None
    for load, ripple in rasterise(_segments(schedules, gpu, rng, recorded), RATE_HZ, _BLOCK):
        supply = supply or streamed_filter(*_response(gpu), level=float(load[0]))
        ripple *= uniform(rng, _BLOCK)  # the supply's low-pass makes it Gaussian
        load += ripple
        load += np.repeat(background(uniform(rng, _BLOCK // _SLOW)) * gpu.background_load, _SLOW)
        yield supply(load)


@lru_cache(maxsize=8)
def _response(gpu: Gpu) -> tuple[Floats, Floats]:
    """The supply as a digital filter from load to amperes, with its poles and zeros where the analogue ones are."""
    resonance = np.roots([1, 1 / gpu.supply_q + 1e-4, 1]) * gpu.supply_hz  # never quite a double pole
    zeros, poles = [-gpu.supply_zero_hz, -gpu.bulk_hz * gpu.bulk_gain], [*resonance, -gpu.bulk_hz]
    above, below = (np.poly(np.exp(2 * np.pi * np.array(roots) / RATE_HZ)).real for roots in (zeros, poles))
    return above * (gpu.peak_w / gpu.supply_v) * below.sum() / above.sum(), below


def _segments(
    schedules: Iterable[Schedule], gpu: Gpu, rng: np.random.Generator, recorded: bool
) -> Iterator[tuple[Floats, Floats]]:
    """For each stretch, the times at which its gaps and kernels end in turn, and rows of their load and ripple."""
    tails_s = np.where(_ON_TENSOR_CORES, gpu.matrix_tail_s, gpu.memory_tail_s)
    ripples = np.where(_ON_TENSOR_CORES, gpu.matrix_ripple, gpu.memory_ripple)
    ripples[Kind.TRANSFER] = 0
    wander = rng.standard_normal()
    for schedule in schedules:
        kept = np.exp(-schedule.span_s / _CLOCK_MEMORY_S)
        wander = kept * wander + np.sqrt(1 - kept**2) * rng.standard_normal()
        filled, clock = _filled_and_capped(schedule, gpu)
        clock *= np.exp(gpu.clock_wander * wander)
        slowing = np.where(_FOLLOWS_CLOCK & (not recorded), 1 / clock, 1)
        # Power goes as frequency times voltage squared.
        by_kind = np.stack([slowing, tails_s, _loads(gpu) * clock**3, ripples], axis=1)
        yield compiled(_lay_out, is_strict=True)(
            schedule.kind, schedule.duration_s, schedule.gap_s, filled, by_kind, gpu.idle_load
        )


def _lay_out(
    kinds: NDArray[np.int8], duration_s: Floats, gap_s: Floats, filled: Floats, by_kind: Floats, idle_load: float
) -> tuple[Floats, Floats]:
    """A kernel's tail, in which the GPU is emptying, counts as part of a gap."""
    ends_s, levels, end_s = np.empty(2 * len(kinds)), np.empty((2, 2 * len(kinds)), np.float32), 0.0
    for n, kind in enumerate(kinds):
        slowing, longest_tail_s, load, ripple = by_kind[kind, 0], by_kind[kind, 1], by_kind[kind, 2], by_kind[kind, 3]
        own_s = slowing * duration_s[n]
        tail_s = min(longest_tail_s, own_s * 0.25)
        end_s += gap_s[n] + tail_s
        ends_s[2 * n], levels[0, 2 * n], levels[1, 2 * n] = end_s, idle_load, 0
        end_s += own_s - tail_s
        ends_s[2 * n + 1] = end_s
        levels[0, 2 * n + 1], levels[1, 2 * n + 1] = load * filled[n] + idle_load, ripple * filled[n]
    return ends_s, levels


def capped_span_s(schedule: Schedule, gpu: Gpu) -> float:
    """How long a stretch takes once the power cap has lowered the clock."""
    _, clock = _filled_and_capped(schedule, gpu)
    return schedule.span_s + float(schedule.duration_s[_FOLLOWS_CLOCK[schedule.kind]].sum()) * (1 / clock - 1)


@lru_cache(maxsize=8)
def _loads(gpu: Gpu) -> Floats:
    """The load of each kind of kernel, above idle."""
    return np.array([getattr(gpu, f"{kind.name.lower()}_load") - gpu.idle_load for kind in Kind])


def _filled_and_capped(schedule: Schedule, gpu: Gpu) -> tuple[Floats, float]:
    """The share of its kind's load that each kernel reaches, since a short one never fills the GPU. And the share of
    the full clock at which the stretch's mean load stays within the power cap."""
    filled = schedule.duration_s / (schedule.duration_s + gpu.ramp_s)
    mean_load = (_loads(gpu).take(schedule.kind) * filled) @ schedule.duration_s / max(schedule.span_s, 1e-12)
    room = gpu.power_cap_w / gpu.peak_w - gpu.idle_load
    return filled, float((room / mean_load) ** (1 / 3)) if mean_load > room else 1.0


def rasterise(stretches: Iterable[tuple[Floats, Floats]], rate_hz: float, size: int) -> Iterator[tuple[Floats, Floats]]:
    """Yield blocks of the load, averaged exactly over each sample, and of the ripple's size.

    Each stretch has the times at which its segments end, which are overwritten, and rows of their load and ripple.
    A gap of a microsecond is a fifth of a sample, and such gaps are all that a steady benchmark loop shows.
    """
    block, reached = np.zeros((2, size + 1), np.float32), 0.0
    for ends, (loads, ripples) in stretches:
        ends *= rate_hz
        ends += reached
        while len(ends):
            reached, done = compiled(_fill, is_strict=True)(ends, loads, ripples, reached, *block)
            ends, loads, ripples = ends[done:], loads[done:], ripples[done:]
            if len(ends):
                yield block[0, :size], block[1, :size]
                block, reached = np.zeros_like(block), 0.0
                ends -= size


def _fill(
    ends: Floats, loads: Floats, ripples: Floats, start: float, load: Floats, ripple: Floats
) -> tuple[float, int]:
    """Add segments to a block that has one spare sample. Return how far they reach, and how many end within it.

    Places count in samples. A sample has the ripple of the segment that it ends in.
    """
    size = len(load) - 1
    for n in range(len(ends)):
        end = min(ends[n], size)
        first, last = int(start), int(end)
        load[first] += (min(end, first + 1) - start) * loads[n]
        ripple[first] = ripples[n]
        if last > first:
            for sample in range(first + 1, last):
                load[sample], ripple[sample] = loads[n], ripples[n]
            load[last] = (end - last) * loads[n]
        if end == size:
            return end, n
        start = end
    return start, len(ends)


def streamed_filter(above: ArrayLike, below: ArrayLike, level: float = 0.0) -> Callable[[Floats], Floats]:
    """The filter `above / below`, block after block. It starts as if the input had always been `level`."""
    from scipy import signal  # it takes most of a second to import

    state = level * signal.lfilter_zi(above, below)

    def filtered(samples: Floats) -> Floats:
        passed, state[:] = signal.lfilter(above, below, samples, zi=state)
        return np.asarray(passed, np.float32)

    return filtered


def _random_bits(rng: np.random.Generator, count: int) -> NDArray[np.uint16]:
    """Noise is made from 16 bits a sample, since NumPy's normal variates cost several times as much."""
    return rng.bit_generator.random_raw(-(-count // 4)).view(np.uint16)[:count]


def gaussian(rng: np.random.Generator, count: int) -> Floats:
    """Noise of unit variance. The bits pick one of 65,536 quantiles, so the tails end at 4.3."""
    return _QUANTILES.take(_random_bits(rng, count))


def uniform(rng: np.random.Generator, count: int) -> Floats:
    """Cheaper still, for noise that is filtered afterwards."""
    return _random_bits(rng, count).view(np.int16) * np.float32(12**0.5 / (1 << 16))
