"""A window at every scale: its load, and the power in each octave that is faster than a frame (a Haar pyramid)."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from powersig.dsp.coupling import COIL_CORNER_HZ
from powersig.dsp.resample import LowPass, Resampler
from powersig.features.statistics import percentiles
from powersig.trace import Floats

RATE_HZ = 25_000.0
DEPTH = 12
PAUSE_SCALE = 5  # frames of 1.3 ms
TINY = 1e-12
_LOW_PASS = LowPass.between(9e3, 14e3, 60)
_LOUD = 0.12  # of the power that is typical of the work: 9 dB below it


@dataclass(frozen=True)
class Octaves:
    """At scale k a frame holds 2**k samples. `load[k]` is each frame's mean, and `power[k]` has a row for each of the
    k octaves within it, the fastest first."""

    load: tuple[Floats, ...]
    power: tuple[Floats, ...]

    @classmethod
    def of(cls, samples: Floats, rate_hz: float) -> "Octaves":
        resampler = Resampler(rate_hz, RATE_HZ, _LOW_PASS)
        return cls.of_thinned(np.concatenate([resampler.push(samples), resampler.finish()]))

    @classmethod
    def of_thinned(cls, samples: Floats) -> "Octaves":
        load = [_restored(samples)]
        power: list[Floats] = [np.zeros((0, len(samples)), np.float32)]
        for _ in range(DEPTH):
            coarser, finer = halve(load[-1], power[-1])
            load.append(coarser)
            power.append(finer)
        return cls(tuple(load), tuple(power))

    @cached_property
    def pauses(self) -> tuple[NDArray[np.bool_], int]:
        """Mark the pauses at `PAUSE_SCALE`, and give the sign that makes the load rise from them.

        A pause is as quiet as the quietest frames, and far below the loudest. Where the GPU never rests, a long and
        even kernel passes for one.
        """
        loudness, load = np.log(self.power[PAUSE_SCALE][:3].sum(axis=0) + TINY), self.load[PAUSE_SCALE]
        floor, top = percentiles(loudness, (1, 98))
        quiet = loudness < min(floor + 1, top - 1.5)
        quiet[1:-1] |= quiet[2:] & quiet[:-2] & (loudness[1:-1] < floor + 1.6)
        return quiet, -1 if quiet.any() and load[quiet].mean() > load.mean() else 1


def halve(load: Floats, power: Floats) -> tuple[Floats, Floats]:
    """Join frames in pairs. What differs within each pair becomes one more octave."""
    stop = len(load) // 2 * 2
    first, second = load[:stop:2], load[1:stop:2]
    joined = np.empty((len(power) + 1, stop // 2), np.result_type(load, power))
    np.add(power[:, :stop:2], power[:, 1:stop:2], out=joined[:-1])
    np.square(first - second, out=joined[-1])
    joined[-1] *= 0.5
    joined *= 0.5
    return (first + second) * 0.5, joined


def _restored(samples: Floats) -> Floats:
    """Undo the coil's high-pass, whose droop would give every pulse a direction in time. The result has unit variance.

    A probe may be clamped on either way round, so the sign is chosen to make the skewness of the samples negative.
    """
    centred = samples.astype(np.float64)
    centred -= samples.mean()
    load = centred * centred
    sign = -1 if load @ centred > 0 else 1
    # Two arrays serve throughout, as fresh ones of this size cost more than the arithmetic.
    turn = 2 * np.pi * COIL_CORNER_HZ / RATE_HZ
    np.cumsum(centred, out=load)
    load *= turn / (1 - turn / 2)
    load += centred
    ramp = _ramp(len(load))  # the integral of an offset
    load -= np.multiply(ramp, ramp @ load, out=centred)
    load -= load.mean()
    load *= sign / (math.sqrt(load @ load / len(load)) + TINY / (1 - turn / 2))
    return np.asarray(load, np.float32)


@lru_cache(maxsize=2)
def _ramp(length: int) -> Floats:
    """A straight line with zero mean and unit norm."""
    ramp = np.linspace(-1, 1, length)
    return np.asarray(ramp / np.linalg.norm(ramp))


def band_sums(power: Floats, firsts: tuple[int, ...]) -> Floats:
    """Add up the octaves from each of `firsts` to the next, as `numpy.add.reduceat` does far more slowly."""
    return np.asarray(_members(firsts, len(power)) @ power)


@lru_cache(maxsize=64)
def _members(firsts: tuple[int, ...], octaves: int) -> Floats:
    return np.add.reduceat(np.eye(octaves, dtype=np.float32), firsts)


def loud_frames(power: Floats) -> NDArray[np.bool_]:
    """Mark the frames that hold work. Its typical power is a median weighted by power, which no pause can move."""
    ordered = np.sort(power)
    running = np.cumsum(ordered)
    return np.asarray(power >= _LOUD * ordered[running.searchsorted(0.4 * running[-1])])


def relative_log(power: Floats, floor: float) -> Floats:
    """The logarithm of each row over its mean. The floor keeps the probe's own noise from mattering."""
    return np.asarray(np.log(power / (power.mean(axis=-1, keepdims=True) + TINY**2) + floor))


def deviation(values: Floats) -> float:
    """The standard deviation of a series, at a third of the cost of `numpy.std`."""
    centred = values - values.sum() / len(values)
    return math.sqrt(float(centred @ centred) / len(values))


def skewness(values: Floats) -> float:
    """The third moment about zero over the second to the power 1.5."""
    squares = values * values
    return float(squares @ values) / len(values) / math.pow(float(squares.sum()) / len(values) + TINY, 1.5)


def cosine(first: Floats, second: Floats) -> float:
    """The correlation of two arrays about zero."""
    return float(np.vdot(first, second)) / math.sqrt(
        float(np.vdot(first, first)) * float(np.vdot(second, second)) + TINY
    )


def vertex(before: Floats, at: Floats, after: Floats) -> Floats:
    """Where the parabola through a peak and its neighbours is highest, in samples from the peak."""
    offsets = (before - after) / (2 * np.minimum(before - 2 * at + after, -1e-6))
    return np.asarray(np.minimum(np.maximum(offsets, -0.5), 0.5))
