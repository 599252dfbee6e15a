"""A window at every scale, as its load and the power in each octave (a Haar pyramid), and what that shows at once.

Texture: a pause lowers all bands together, and a change of pass alters their balance, so most of it is taken over loud
frames. The skewness of increments tests whether a series looks the same backwards (Ramsey and Rothman, 1996).

Pulses are counted and not timed. Where the host cannot keep up, it blurs every rhythm, but the kernels still come in
their order and at their sizes. A backward pass has two products for each of the forward pass's, and its pulses grow
where the other's shrank.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from powersig.dsp.front_end import COIL_CORNER_HZ
from powersig.dsp.numerics import percentiles
from powersig.dsp.resample import LowPass, Resampler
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
        load = [_restored(Resampler(rate_hz, RATE_HZ, _LOW_PASS).whole(samples))]
        power: list[Floats] = [np.zeros((0, len(load[0])), np.float32)]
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
    summed = np.vstack([power[:, :stop:2] + power[:, 1:stop:2], np.square(first - second) * 0.5])
    return (first + second) * 0.5, summed * 0.5


def _restored(samples: Floats) -> Floats:
    """Undo the coil's high-pass, whose droop would give every pulse a direction in time. The result has unit variance.

    A probe may be clamped on either way round, so the sign is chosen to make the skewness of the samples negative.
    """
    centred, turn = samples.astype(np.float64) - samples.mean(), 2 * np.pi * COIL_CORNER_HZ / RATE_HZ
    load = np.cumsum(centred) * (turn / (1 - turn / 2)) + centred
    ramp = np.linspace(-1, 1, len(load))  # the integral of an offset
    load -= ramp * (ramp @ load / (ramp @ ramp)) + load.mean()
    sign = -1 if (centred * centred) @ centred > 0 else 1
    return np.asarray(load * (sign / (math.sqrt(load @ load / len(load)) + TINY)), np.float32)


def band_sums(power: Floats, firsts: tuple[int, ...]) -> Floats:
    """Add up the octaves from each of `firsts` to the next, as `numpy.add.reduceat` would do far more slowly."""
    return np.asarray(np.add.reduceat(np.eye(len(power), dtype=np.float32), firsts) @ power)


def loud_frames(power: Floats) -> NDArray[np.bool_]:
    """Mark the frames that hold work. Its typical power is a median weighted by power, which no pause can move."""
    ordered = np.sort(power)
    running = np.cumsum(ordered)
    return np.asarray(power >= _LOUD * ordered[running.searchsorted(0.4 * running[-1])])


def relative_log(power: Floats, floor: float) -> Floats:
    """The logarithm of each row over its mean. The floor keeps the probe's own noise from mattering."""
    return np.asarray(np.log(power / (power.mean(axis=-1, keepdims=True) + TINY**2) + floor))


def skewness(values: Floats) -> float:
    """The third moment about zero over the second to the power 1.5."""
    squares = values * values
    return float(squares @ values) / len(values) / math.pow(float(squares.sum()) / len(values) + TINY, 1.5)


def cosine(first: Floats, second: Floats) -> float:
    """The correlation of two arrays about zero."""
    norms = float(np.vdot(first, first)) * float(np.vdot(second, second))
    return float(np.vdot(first, second)) / math.sqrt(norms + TINY)


def vertex(before: Floats, at: Floats, after: Floats) -> Floats:
    """Where the parabola through a peak and its neighbours is highest, in samples from the peak."""
    offsets = (before - after) / (2 * np.minimum(before - 2 * at + after, -1e-6))
    return np.asarray(np.minimum(np.maximum(offsets, -0.5), 0.5))


TEXTURE_SCALES = range(5, 12)  # frames of 1.3 to 82 ms
_EDGE_SCALES = (0, 2, 4, 6)
_PERCENTS = (2, 10, 25, 50, 75, 90, 98)
_BANDS = 4
_FAST_OCTAVES = 8  # down to 50 Hz, below which coils differ

TEXTURE_NAMES = (
    *(f"kernels_octave_{n}" for n in range(DEPTH)),
    *(f"kernels_load_p{percent}" for percent in _PERCENTS),
    *(f"kernels_edges_{scale}" for scale in _EDGE_SCALES),
    *(f"arrow_load_{scale}" for scale in _EDGE_SCALES),
)
TEXTURE_SCALE_NAMES = (
    *("lulls_loud_share", "lulls_swing", "lulls_depth"),
    *("texture_loudness", "texture_balance", "texture_load"),
    *(f"texture_{what}_lag{lag}" for what in ("loudness", "balance") for lag in (1, 4)),
    *("arrow_tilt", "arrow_loudness", "arrow_lead"),
)


def describe_texture(octaves: Octaves) -> list[float]:
    """Compute `TEXTURE_NAMES`."""
    power = octaves.power[-1].mean(axis=1)
    low, *inner, high = percentiles(octaves.load[2][::3], (0.2, *_PERCENTS, 99.8))
    loads = [octaves.load[scale] for scale in _EDGE_SCALES]
    changes = [np.abs(np.diff(load)) for load in loads]
    return [
        *np.log(power / (power[:_FAST_OCTAVES].sum() + TINY) + 1e-6),
        *((each - low) / (high - low + TINY) for each in inner),
        *(float(each.mean()) / (float(each @ each) / len(each) + TINY) ** 0.5 for each in changes),
        *(skewness(load[2:] - load[:-2]) for load in loads),
    ]


def describe_scale(octaves: Octaves, scale: int) -> list[float]:
    """Compute `TEXTURE_SCALE_NAMES` for frames of one length."""
    power, load = octaves.power[scale][:-1], octaves.load[scale]
    bands = relative_log(band_sums(power, tuple(round(n * len(power) / _BANDS) for n in range(_BANDS))), 0.02)
    total, loudness = power.sum(axis=0), bands.mean(axis=0)
    loud = loud_frames(total)
    working, quiet = _within(loud), _within(~loud)
    weights = (working if working.sum() >= 4 else loud).astype(np.float32)
    count = float(weights.sum())

    def centred(values: Floats) -> Floats:
        return np.asarray((values - (values @ weights / count)[..., np.newaxis]) * weights)

    def spread(values: Floats) -> float:
        return math.sqrt(float(np.vdot(values, values)) / count)

    own, moved = centred(bands), centred(load)
    common = own.mean(axis=0)
    balance, tilt = own - common, own[0] - own[-1]
    swing = (float(total @ weights) / count + spread(moved) ** 2) ** 0.5 + TINY
    depth = abs(float(load[quiet].mean() - load @ weights / count)) / swing if quiet.any() else 0.0
    varying = loudness - loudness.mean()
    return [
        *(np.count_nonzero(loud) / len(loud), loudness.std(), depth),
        *(spread(common), spread(balance) / _BANDS**0.5, spread(moved) / swing),
        *(cosine(each[..., lag:], each[..., :-lag]) for each in (common, balance) for lag in (1, 4)),
        *(skewness(tilt[2:] - tilt[:-2]), skewness(np.diff(loudness))),
        cosine(tilt[1:], varying[:-1]) - cosine(tilt[:-1], varying[1:]),
    ]


def _within(marked: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """The marked frames whose neighbours are marked too. The others hold an edge."""
    inner = marked.copy()
    inner[1:] &= marked[:-1]
    inner[:-1] &= marked[1:]
    return inner


_SERIES = ("high", "low", "swing")
_RUNS = (4, 16, 64, 256)
_PULSE_TRAITS = (
    *("median", "p10", "p90", "p99", "lag1", "lag2", "levels", "doubled"),
    *(f"{what}{run}" for what in ("drift", "arrow") for run in _RUNS),
)
_LEAST_SWING = 0.3  # of a typical one
_BINS_PER_OCTAVE = 6

_PULSES = ("count", "high_low", "low_high", *(f"{series}_{trait}" for series in _SERIES for trait in _PULSE_TRAITS))
PULSES_NAMES = tuple(f"pulses_{name}" for name in _PULSES)


def describe_pulses(octaves: Octaves) -> list[float]:
    """Compute `PULSES_NAMES`, from the logarithms of each pulse's width, its height, and the time to the next one."""
    load = octaves.load[1] * octaves.pauses[1]
    turns = np.flatnonzero(np.diff(np.diff(load) > 0)) + 1
    swings = np.diff(load[turns])
    ordered = np.sort(np.abs(swings))
    running = np.cumsum(ordered**2)
    typical = ordered[running.searchsorted(running[-1] / 2)] if len(swings) else 1
    edges = np.flatnonzero(np.abs(swings) > _LEAST_SWING * typical)
    # Edges in one direction make one, and the first has to rise.
    firsts = np.flatnonzero(np.diff(swings[edges] > 0, prepend=False))
    if len(firsts) < 9:
        return [0.0] * len(PULSES_NAMES)
    widths = np.log(np.diff(turns[edges[firsts]]) + 0.5)
    high, low = widths[: len(widths) // 2 * 2].reshape(-1, 2).T
    height = np.log(np.add.reduceat(np.abs(swings[edges]), firsts)[: 2 * len(high) : 2] / typical)
    wide, apart = high - high.mean(), low - low.mean()
    traits = [value for series in (high, low, height) for value in _describe_series(series)]
    return [float(np.log(len(high))), cosine(wide, apart), cosine(wide[1:], apart[:-1]), *traits]


def _describe_series(values: Floats) -> list[float]:
    """Compute `_PULSE_TRAITS`. Drift is the spread of means over runs of pulses, and arrow their changes' skew."""
    p10, median, p90, p99 = percentiles(values, (10, 50, 90, 99))
    centred = values - values.mean()
    sums = np.append(0, np.cumsum(centred, dtype=np.float64))
    means = [(sums[run:] - sums[:-run]) / run if len(values) > 3 * run else np.zeros(run + 1) for run in _RUNS]
    # Long pulses count for more, as they are the ones that the probe resolves.
    bins = ((values - values.min()) * (_BINS_PER_OCTAVE / np.log(2))).astype(np.intp)
    weights = np.bincount(bins, np.exp(centred / 2), 2 * _BINS_PER_OCTAVE)
    shares = weights / weights.sum()
    spread = float(centred.std()) + TINY
    peaks = shares - np.convolve(shares, np.ones(5) / 5, "same")
    return [
        *(median, median - p10, p90 - median, p99 - p90),
        *(cosine(centred[lag:], centred[:-lag]) for lag in (1, 2)),
        -float(shares @ np.log(shares + TINY)),
        cosine(peaks[_BINS_PER_OCTAVE:], peaks[:-_BINS_PER_OCTAVE]),
        *(each.std() / spread for each in means),
        *(skewness(each[run:] - each[:-run]) for each, run in zip(means, _RUNS, strict=True)),
    ]
