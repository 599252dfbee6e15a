"""A GPU, a probe and a host at random. No draw here knows the label of what will run."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from itertools import cycle, islice, repeat
from typing import TypeVar

import numpy as np

from powersig.dsp.front_end import COIL_CORNER_HZ
from powersig.simulation.catalog import Gpu
from powersig.simulation.hardware.supply import streamed_filter
from powersig.simulation.kernels import Kernels, Kind, Phase
from powersig.trace import Block, Floats, Trace

T = TypeVar("T")
Rng = np.random.Generator
# Each is drawn from this many times less to this many times more than on the fitted H200.
_BLURS = {
    "supply_hz": 1.6,
    "supply_q": 1.4,
    "bulk_hz": 2.0,
    "bulk_gain": 1.2,
    "ramp_s": 2.0,
    "matrix_tail_s": 2.5,
    "memory_tail_s": 2.5,
    "matrix_ripple": 2.0,
    "memory_ripple": 2.0,
    "background_load": 3.0,
    "sensor_noise_a": 3.0,
    "clock_wander": 2.5,
    "attention_load": 1.3,
    "arithmetic_load": 1.2,
    "memory_load": 1.25,
    "latency_load": 1.3,
    "sync_pause_s": 3.0,
    "step_pause_s": 3.0,
}
_HARMONICS = np.arange(1, 10)
_HUM_RATE_HZ = 20_000
_SWITCHING_BUMPS = 4
GENERAL = (Kind.ARITHMETIC, Kind.ARITHMETIC, Kind.MEMORY)
_VARIANTS = 6  # different steps that a loop takes its own from


def between(rng: Rng, low: float, high: float) -> float:
    """A number whose logarithm is uniform, so that every order of magnitude is as likely."""
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def size_in(rng: Rng, low: float, high: float, step: int = 1) -> int:
    """The same, rounded to a multiple of `step`."""
    return step * max(round(between(rng, low, high) / step), 1)


def pick(rng: Rng, *options: T) -> T:
    return options[rng.integers(len(options))]


def one_of(rng: Rng, weights: Mapping[T, float]) -> T:
    shares = np.array(list(weights.values()), float)
    return list(weights)[rng.choice(len(shares), p=shares / shares.sum())]


def draw_gpu(h200: Gpu, rng: Rng, *, any_speed: bool = True) -> Gpu:
    """A board like the H200, with other loads and another supply, and from a desktop card's speed to twice its own."""
    blurred = {name: getattr(h200, name) * between(rng, 1 / most, most) for name, most in _BLURS.items()}
    speed = between(rng, 0.06, 2) if any_speed else between(rng, 0.4, 1.5)
    return replace(
        h200,
        **blurred,
        matrix_tflops=h200.matrix_tflops * speed,
        bandwidth_tb_s=h200.bandwidth_tb_s * speed**0.8 * between(rng, 0.6, 1.4),
        launch_s=between(rng, 3e-6, pick(rng, 30e-6, 150e-6) if any_speed else 12e-6),
        gap_s=between(rng, 0.3e-6, 3e-6),
        jitter=between(rng, 0.001, 0.025),
        power_cap_w=h200.power_cap_w * rng.uniform(0.7, 1.2),
    )


@dataclass(frozen=True)
class Probe:
    """A coil that passes `corner_hz` to `bandwidth_hz`, and picks up mains harmonics of these amplitudes.

    The cable's `resonance` is its frequency, quality and gain. A slow `line`, as of a fan, is a frequency and amperes.
    The regulator's noise folds down at `switching` times the signal's size, where no filter precedes the converter.
    """

    corner_hz: float
    bandwidth_hz: float
    mains_hz: float
    hum_a: tuple[complex, ...]
    resonance: tuple[float, float, float] | None
    line: tuple[float, complex] | None
    switching: float
    seed: int

    def listen(self, current: Trace) -> Trace:
        """Its recording of a current, which a clamp took at the simulator's own rate."""
        from scipy import signal

        rate_hz = current.rate_hz
        high = signal.butter(1, self.corner_hz, "highpass", fs=rate_hz)
        low = signal.butter(1, self.bandwidth_hz, fs=rate_hz)
        above, below = map(np.convolve, high, low)
        if self.resonance:
            peak, poles = signal.iirpeak(*self.resonance[:2], fs=rate_hz)
            above, below = np.convolve(above, poles + self.resonance[2] * peak), np.convolve(below, poles)

        def read(start_s: float) -> Iterator[Block]:
            band, noise = None, None
            for block in current.read(start_s):
                band = band or streamed_filter(above, below, level=float(block.samples[:1000].mean()))
                samples = band(block.samples)
                if self.switching:
                    noise = self._switching(rate_hz) * samples.std() if noise is None else noise
                    samples += np.resize(np.roll(noise, -round(block.start_s * rate_hz)), len(samples))
                if self.hum_a or self.line:
                    samples += self._lines(block.start_s, len(samples), rate_hz)
                yield Block(samples, block.start_s)

        return replace(current, read=read, coupling="ac")

    def _lines(self, start_s: float, count: int, rate_hz: float) -> Floats:
        times_s = np.arange(0, count / rate_hz + 1 / _HUM_RATE_HZ, 1 / _HUM_RATE_HZ)
        turns = 2j * np.pi * (start_s + times_s)
        lines = np.polynomial.polynomial.polyval(np.exp(self.mains_hz * turns), (0, *self.hum_a))
        if self.line:
            lines += self.line[1] * np.exp(self.line[0] * turns)
        return np.interp(np.arange(count) / rate_hz, times_s, lines.real).astype(np.float32)

    def _switching(self, rate_hz: float) -> Floats:
        """Lines and bumps on a floor, in bursts. The stretch repeats, as noise does that follows another GPU's loop."""
        from scipy.fft import next_fast_len

        rng = np.random.default_rng(self.seed)
        count = next_fast_len(size_in(rng, 0.01 * rate_hz, rate_hz), real=True)
        hz = np.fft.rfftfreq(count, 1 / rate_hz)
        power = 1 / (1 + hz / between(rng, 5e3, 2e5))
        for _ in range(_SWITCHING_BUMPS):
            centre_hz, width_hz = between(rng, 2e3, rate_hz / 2), between(rng, 20, 3e3)
            power += between(rng, 300, 3e4) / width_hz / (1 + ((hz - centre_hz) / width_hz) ** 2)
        levels = np.exp(rng.uniform(0, 0.6) * rng.standard_normal(size_in(rng, 1, 30)))
        noise = np.fft.irfft(np.fft.rfft(rng.standard_normal(count)) * power**0.5, count)
        noise *= levels[np.arange(count) * len(levels) // count]
        return np.asarray(noise * (self.switching / noise.std()), np.float32)


def draw_probe(rng: Rng) -> Probe:
    """Half have the published coil's corner, as the front end gives to a DC probe."""
    corner_hz = COIL_CORNER_HZ if rng.random() < 0.5 else between(rng, 8, 100)
    lines = rng.standard_normal((len(_HARMONICS), 2)) @ [1, 1j] / _HARMONICS ** rng.uniform(0.5, 2)
    hums, rings, sways, switches = rng.random(4) < (0.2, 0.3, 0.25, 0.3)
    return Probe(
        corner_hz,
        between(rng, 8e3, 90e3),
        rng.choice([50, 60]) + rng.uniform(-0.1, 0.1),
        tuple((lines * between(rng, 0.01, 1.0)).tolist()) if hums else (),
        (between(rng, 600, 15e3), between(rng, 1, 15), between(rng, 0.5, 10)) if rings else None,
        (between(rng, 1, 30), between(rng, 0.01, 1.0) * np.exp(2j * np.pi * rng.random())) if sways else None,
        between(rng, 0.05, 1.2) * switches,
        int(rng.integers(1 << 32)),
    )


def assorted(rng: Rng, count: int, usual_s: float, kinds: tuple[Kind, ...] = GENERAL, waits: float = 0.0) -> Kernels:
    """So many different kernels, whose times scatter round the usual one. The host waits before a share of them."""
    duration_s = usual_s * np.exp(rng.uniform(0.2, 1.8) * rng.standard_normal(count)) + 1.5e-6
    kind, waiting = rng.choice(kinds, count), rng.random(count) < waits
    return Kernels.of(kind, Phase.OTHER, duration_s, 4e-6 + waiting * between(rng, 3e-6, 3e-4), waiting)


@dataclass(frozen=True)
class Host:
    """Before each step it pauses for `pause_s` times a log-normal factor of spread `pause_scatter`.

    A share `stalls` of the pauses lasts `stall_s` longer, as when a loader runs dry. Then it copies data for `copy_s`.
    Each of the `chores` is some kernels, and the share of the step after which they run. A step's size scatters by
    `size_scatter`, the host's pace within it by `pace_scatter`, and from one part of the code to the next by
    `pace_drift`. `syncs` times in each it waits for the GPU, and then for `sync_s` more, as for another GPU or for
    Python. With a `cycle`, so many steps recur, as when a few batches are used over and over.
    """

    pause_s: float
    pause_scatter: float
    stalls: float
    stall_s: float
    copy_s: float
    chores: tuple[tuple[Kernels, float], ...]
    size_scatter: float
    pace_scatter: float
    pace_drift: float
    syncs: int
    sync_s: float
    cycle: int

    def steps(self, work: Callable[[float], Kernels], rng: Rng) -> Iterator[Kernels]:
        """Run a loop, in which `work(size)` makes a step of `size` times the usual."""
        sized, places = cache(work), rng.random(self.syncs)
        paces = self.pace_drift * rng.standard_normal(size_in(rng, 2, 12))

        @cache
        def variant(number: int) -> Kernels:
            kernels = self._around(sized(float(np.exp(self.size_scatter * rng.standard_normal()))))
            count = len(kernels.kind)
            # Python's pace varies from one launch to the next, and drifts over hundreds of them.
            drift = np.interp(np.arange(count), np.linspace(0, count, 6), rng.standard_normal(6))
            pace = self.pace_scatter * (rng.standard_normal(count) + drift / 2)
            pace += paces[np.arange(count) * len(paces) // count]
            paced = replace(kernels, host_s=kernels.host_s * np.exp(pace))
            return paced.delayed(self.sync_s * rng.exponential(size=self.syncs), (places * count).astype(np.intp))

        def step() -> Kernels:
            pause_s = self.pause_s * np.exp(self.pause_scatter * rng.standard_normal())
            pause_s += self.stall_s * rng.uniform(0.5, 1.5) * (rng.random() < self.stalls)
            return variant(int(rng.integers(_VARIANTS))).delayed(pause_s)

        steps = (step() for _ in repeat(None))
        yield from cycle(islice(steps, self.cycle)) if self.cycle else steps

    def _around(self, kernels: Kernels) -> Kernels:
        launch_s, count = max(float(np.median(kernels.host_s)), 5e-6), len(kernels.kind)
        for chore, share in self.chores:
            after = np.full(len(chore.kind), round(share * count) - 1)
            kernels = kernels.with_inserted(replace(chore, host_s=chore.host_s + launch_s), after)
        return Kernels.join([Kernels.of(Kind.TRANSFER, Phase.OTHER, [self.copy_s], launch_s), kernels])


def _draw_chore(step_s: float, rng: Rng) -> tuple[Kernels, float]:
    """Small kernels one after another, as on each buffer of a model, or the assorted work of preparing a batch."""
    count = size_in(rng, 2, 400)
    if rng.random() < 0.5:
        chore = assorted(rng, size_in(rng, 1, 4), 1e-6, (Kind.MEMORY,), pick(rng, 0, 0, 0.3))
        chore = chore.repeated(count // len(chore.kind) + 1)
    else:
        kinds = (Kind.MEMORY, Kind.MEMORY, pick(rng, *Kind), pick(rng, *Kind))
        chore = assorted(rng, count, step_s * between(rng, 0.003, 0.25) / count, kinds, between(rng, 0.01, 0.3))
    return chore, pick(rng, 0, 0, 1, 1, rng.random())


def draw_host(step_s: float, rng: Rng) -> Host:
    """It knows only how long a step takes, so the share of pauses says nothing of the label."""
    loading_s = min(step_s * between(rng, 0.02, 4), 1.0)
    return Host(
        pause_s=one_of(rng, {between(rng, 2e-5, 1e-3): 5, loading_s: 3.5, between(rng, 1e-3, 0.6): 1.5}),
        pause_scatter=one_of(rng, {0.0: 3, between(rng, 0.02, 0.3): 4, rng.uniform(0.3, 1): 2}),
        stalls=one_of(rng, {0.0: 6, between(rng, 0.02, 0.3): 1}),
        stall_s=between(rng, 0.005, 2),
        copy_s=min(step_s * between(rng, 1e-3, 0.4), 0.2),
        chores=tuple(_draw_chore(step_s, rng) for _ in range(one_of(rng, {0: 4, 1: 3, 2: 2, size_in(rng, 3, 8): 1}))),
        size_scatter=one_of(rng, {0.0: 4, between(rng, 0.05, 0.8): 0.6}),
        pace_scatter=between(rng, 0.03, 0.7),
        pace_drift=one_of(rng, {0.0: 1, rng.uniform(0.1, 0.9): 1}),
        syncs=one_of(rng, {0: 3, size_in(rng, 1, 40): 2}),
        sync_s=min(step_s * between(rng, 1e-3, 0.2), 0.05),
        cycle=one_of(rng, {0: 5, 1: 2.5, size_in(rng, 2, 8): 2}),
    )
