"""What instruments make of a supply current."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from powersig.dsp.front_end import COIL_CORNER_HZ
from powersig.dsp.resample import Resampler
from powersig.errors import InputError
from powersig.simulation.catalog import Gpu, choose
from powersig.simulation.hardware.supply import RATE_HZ, Current, gaussian, streamed_filter, supply_current
from powersig.simulation.kernels import Scheduler
from powersig.trace import Block, Coupling, Floats, Sensor, Trace, format_rate

MAX_RATE_HZ = 9_765_625.0
_LEVELS_PER_AMPERE = 32  # 12 bits over 128 A
_PIECE = 5000  # of the current: at the highest rate it becomes a quarter of a million samples
_WARPED = float(np.tan(np.pi * COIL_CORNER_HZ / RATE_HZ))  # a first-order Butterworth filter
_HIGH_PASS = np.array([[1, -1], [1 + _WARPED, _WARPED - 1]]) / (1 + _WARPED)
Observer = Callable[[Current, float, float, np.random.Generator], Iterator[Floats]]


@dataclass(frozen=True)
class Instrument:
    """`observe(current, rate_hz, noise_a, rng)` streams its readings."""

    observe: Observer
    sensor: Sensor
    unit: str
    coupling: Coupling
    default_rate_hz: float
    rates_hz: tuple[float, float]


def _coil(current: Current, rate_hz: float, noise_a: float, rng: np.random.Generator) -> Iterator[Floats]:
    """A Rogowski coil passes nothing of the level, only its changes."""

    def passed() -> Iterator[Floats]:
        high_pass = None
        for block in current.blocks():
            high_pass = high_pass or streamed_filter(_HIGH_PASS[0], _HIGH_PASS[1], level=float(block[:1000].mean()))
            yield high_pass(block)

    return _convert(passed(), current, rate_hz, noise_a, rng, lowest_a=-64)


def _clamp(current: Current, rate_hz: float, noise_a: float, rng: np.random.Generator) -> Iterator[Floats]:
    return _convert(current.blocks(), current, rate_hz, noise_a, rng, lowest_a=-8)


def _convert(
    blocks: Iterator[Floats], current: Current, rate_hz: float, noise_a: float, rng: np.random.Generator, lowest_a: int
) -> Iterator[Floats]:
    """The probe's noise, an anti-alias filter and a 12-bit converter."""
    resampler, position = Resampler(RATE_HZ, rate_hz), 0
    for block in blocks:
        noise = gaussian(rng, len(block))
        noise *= noise_a
        block += noise
        size = _PIECE if rate_hz > 5 * RATE_HZ else len(block)
        for first in range(0, len(block), size):
            samples = resampler.push(block[first : first + size])
            if current.line_hz < rate_hz / 2:
                turns = np.arange(position, position + len(samples)) * (current.line_hz / rate_hz)
                samples += current.line_a * np.sin(np.float32(2 * np.pi) * (turns - np.floor(turns)).astype(np.float32))
            position += len(samples)
            samples *= _LEVELS_PER_AMPERE
            np.rint(samples, out=samples)
            samples *= 1 / _LEVELS_PER_AMPERE
            yield np.clip(samples, lowest_a, lowest_a + 128, out=samples)


def _meter(current: Current, rate_hz: float, noise_a: float, rng: np.random.Generator) -> Iterator[Floats]:
    """Each reading is the mean power over its own interval, to the hundredth of a watt that nvidia-smi prints."""
    interval = RATE_HZ / rate_hz
    next_end, open_sum = interval, 0.0
    for block in current.blocks():
        ends = np.arange(next_end, len(block) + 1e-6, interval)
        sums = np.concatenate([[0], np.cumsum(block, dtype=np.float64)])
        at_ends = np.interp(ends, np.arange(len(sums)), sums)
        yield np.round(np.diff(at_ends, prepend=-open_sum) * (current.supply_v / interval), 2)
        open_sum = sums[-1] - at_ends[-1] if len(ends) else open_sum + sums[-1]
        next_end += len(ends) * interval - len(block)


INSTRUMENTS = {
    "coil": Instrument(_coil, "probe", "A", "ac", RATE_HZ, (1000, MAX_RATE_HZ)),
    "clamp": Instrument(_clamp, "probe", "A", "dc", RATE_HZ, (1000, MAX_RATE_HZ)),
    "meter": Instrument(_meter, "meter", "W", "auto", 10, (0.01, 20_000)),
}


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
    chosen = choose(INSTRUMENTS, "coil" if instrument == "probe" else instrument, "--sensor", "sensor")
    rate = chosen.default_rate_hz if rate_hz is None else rate_hz
    slowest, fastest = chosen.rates_hz
    if not slowest <= rate <= fastest:
        mend = f"Give {slowest:,.10g} to {fastest:,.10g}, or choose another --sensor"
        raise InputError("--rate", f"a {instrument} does not sample at {format_rate(rate)}", mend)
    if not 1 <= seconds * rate < math.inf:
        raise InputError("--seconds", f"{seconds:g} s hold no sample at {format_rate(rate)}", "Give a longer duration")
    if seed < 0:
        raise InputError("--seed", f"{seed} is negative", "Give a whole number from 0 up")
    job_seed, gpu_seed, sensor_seed = np.random.SeedSequence(seed).spawn(3)
    current = supply_current(lambda: scheduler(np.random.default_rng(job_seed)), gpu, gpu_seed, recorded=recorded)
    total = round(seconds * rate)

    def read(start_s: float) -> Iterator[Block]:
        position = 0
        for samples in chosen.observe(current, rate, gpu.sensor_noise_a, np.random.default_rng(sensor_seed)):
            if len(samples):
                yield Block(samples[: total - position], position / rate)
            position += len(samples)
            if position >= total:
                return

    return Trace(
        source,
        "simulation",
        rate,
        read,
        unit=chosen.unit,
        channel="power" if chosen.sensor == "meter" else "current",
        sensor=chosen.sensor,
        coupling=chosen.coupling,
        evidence="simulated",
    )
