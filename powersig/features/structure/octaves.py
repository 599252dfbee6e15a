"""A window at every scale, as its load and the power in each octave (a Haar pyramid), and what that shows at once.

Texture: a pause lowers all bands together, and a change of pass alters their balance, so most of it is taken over loud
frames. The skewness of increments tests whether a series looks the same backwards (Ramsey and Rothman, 1996).

Pulses are counted and not timed. Where the host cannot keep up, it blurs every rhythm, but the kernels still come in
their order and at their sizes. A backward pass has two products for each of the forward pass's, and its pulses grow
where the other's shrank.
"""

import math
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from numpy.typing import NDArray

from powersig.dsp.compiled import compiled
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
        slower = Resampler(rate_hz, RATE_HZ, _LOW_PASS).whole(samples)
        load = [_restored(slower, float(slower.mean()), 2 * np.pi * COIL_CORNER_HZ / RATE_HZ)]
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
        return quiet, -1 if quiet.any() and mean_of(load, quiet) > mean(load) else 1


@compiled
def halve(load: Floats, power: Floats) -> tuple[Floats, Floats]:
    """Join frames in pairs. What differs within each pair becomes one more octave."""
    coarser, summed = np.empty(len(load) // 2, np.float32), np.empty((len(power) + 1, len(load) // 2), np.float32)
    for n in range(len(coarser)):
        first, second = load[2 * n], load[2 * n + 1]
        coarser[n], summed[-1, n] = (first + second) / 2, (first - second) ** 2 / 4
    for octave in range(len(power)):
        for n in range(len(coarser)):
            summed[octave, n] = (power[octave, 2 * n] + power[octave, 2 * n + 1]) / 2
    return coarser, summed


@compiled
def _restored(samples: Floats, level: float, turn: float) -> Floats:
    """Undo the coil's high-pass, whose droop would give every pulse a direction in time. The result has unit variance.

    `turn` is its corner, in radians to a sample. A probe may be clamped on either way round, so the sign is chosen to
    make the skewness of the samples negative.
    """
    count, middle, gain = len(samples), (len(samples) - 1) / 2, turn / (1 - turn / 2)
    load, cubes, offset, slope, running, squares = np.empty(count), 0.0, 0.0, 0.0, 0.0, 0.0
    # An offset's integral is a line. Each sample's part in it is known beforehand, so this loop can use vectors.
    for n in range(count):
        centred, place = samples[n] - level, np.float64(np.int32(n))  # AVX2 converts no longer integers
        cubes, offset = cubes + centred**3, offset + centred * (1 + gain * (count - place))
        slope += centred * (place - middle + gain * place * (count - place) / 2)
    slope *= 12 / count / (count**2 - 1.0)
    offset = offset / count - slope * middle
    for n in range(count):
        centred = samples[n] - level
        running += centred
        load[n] = value = running * gain + centred - (offset + slope * n)
        squares += value * value
    scale, scaled = (-1 if cubes > 0 else 1) / (math.sqrt(squares / count) + TINY), np.empty(count, np.float32)
    for n in range(count):
        scaled[n] = load[n] * scale
    return scaled


def band_sums(power: Floats, firsts: tuple[int, ...]) -> Floats:
    """Add up the octaves from each of `firsts` to the next, as `numpy.add.reduceat` would do far more slowly."""
    return np.asarray(_bands(len(power), firsts) @ power)


@cache
def _bands(octaves: int, firsts: tuple[int, ...]) -> Floats:
    return np.add.reduceat(np.eye(octaves, dtype=np.float32), firsts)


def least_loud(power: Floats) -> float:
    """The least power of the frames that hold work. Its typical power is a weighted median, which no pause moves."""
    ordered = np.sort(power)
    return float(ordered[ordered.searchsorted(_LOUD * ordered[_reaching(ordered, 0.4)])])


@compiled
def _reaching(weights: Floats, share: float) -> int:
    """The first place at which the running sum of some weights reaches a share of their total."""
    running, total, place = np.empty_like(weights), np.float32(0), 0
    for n in range(len(weights)):
        running[n] = total = total + weights[n]
    for n in range(len(weights)):
        place += running[n] < np.float32(share) * total
    return place


def relative_log(power: Floats, floor: float) -> Floats:
    """The logarithm of each row over its mean. The floor keeps the probe's own noise from mattering."""
    relative = power / (power.sum(axis=-1, keepdims=True) / power.shape[-1] + TINY**2)
    relative += floor
    return np.asarray(np.log(relative, out=relative))


# A window takes hundreds of these sums, most of them over so few values that NumPy's time would go on the calls.
@compiled
def mean_of(values: Floats, marked: NDArray[np.bool_]) -> float:
    """The mean of the marked values, or NaN if there are none."""
    total, count = 0.0, 0
    for n in range(len(values)):
        total, count = total + (values[n] if marked[n] else 0.0), count + marked[n]
    return total / count


@compiled
def mean(values: Floats) -> float:
    """The mean, in double precision."""
    total = 0.0
    for n in range(len(values)):
        total += values[n]
    return total / len(values)


@compiled
def _dot(first: Floats, second: Floats) -> float:
    total = 0.0
    for n in range(len(first)):
        total += np.float64(first[n]) * second[n]
    return total


@compiled
def _rms(values: Floats, count: int) -> float:
    return math.sqrt(_dot(values, values) / count)


@compiled
def deviation(values: Floats) -> float:
    """The population standard deviation."""
    level, total = mean(values), 0.0
    for n in range(len(values)):
        total += (values[n] - level) ** 2
    return math.sqrt(total / len(values))


@compiled
def cosine(first: Floats, second: Floats) -> float:
    """The correlation about zero of two series of one length."""
    return _dot(first, second) / math.sqrt(_dot(first, first) * _dot(second, second) + TINY)


@compiled
def _increments(values: Floats, lag: int) -> tuple[float, float]:
    """Of the changes over `lag` values: their mean size over their RMS, and their skewness about zero."""
    later, sizes, squares, cubes = values[lag:], 0.0, 0.0, 0.0
    for n in range(len(later)):
        change = np.float64(later[n] - values[n])
        sizes, squares, cubes = sizes + abs(change), squares + change**2, cubes + change**3
    rms = math.sqrt(squares / len(later) + TINY)
    return sizes / len(later) / rms, cubes / len(later) / rms**3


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
    return [
        *np.log(power / (power[:_FAST_OCTAVES].sum() + TINY) + 1e-6),
        *((each - low) / (high - low + TINY) for each in inner),
        *(_increments(load, 1)[0] for load in loads),
        *(_increments(load, 2)[1] for load in loads),
    ]


def describe_scale(octaves: Octaves, scale: int) -> tuple[float, ...]:
    """Compute `TEXTURE_SCALE_NAMES` for frames of one length."""
    power, load = octaves.power[scale][:-1], octaves.load[scale]
    bands = relative_log(band_sums(power, tuple(round(n * len(power) / _BANDS) for n in range(_BANDS))), 0.02)
    total = power.sum(axis=0)
    loud = total >= least_loud(total)
    working = _within(loud)
    used = working if np.count_nonzero(working) >= 4 else loud
    return np.count_nonzero(loud) / len(loud), *_describe_frames(bands, total, load, used, _within(~loud))


@compiled
def _describe_frames(
    bands: Floats, total: Floats, load: Floats, used: NDArray[np.bool_], quiet: NDArray[np.bool_]
) -> tuple[float, ...]:
    """All but the first of `TEXTURE_SCALE_NAMES`. Frames that are not `used` count as the mean of the others."""
    loudness, common, moved, tilt = np.zeros(len(load)), np.zeros(len(load)), np.empty(len(load)), np.empty(len(load))
    level, means, count = mean_of(load, used), np.empty(_BANDS), 0
    for band in range(_BANDS):
        means[band] = own = mean_of(bands[band], used)
        for n in range(len(load)):
            loudness[n] += bands[band, n] / _BANDS
            common[n] += (bands[band, n] - own) * used[n] / _BANDS
    balance, usual = np.empty(len(load) * _BANDS), mean(loudness)
    for n in range(len(load)):
        for band in range(_BANDS):
            balance[n * _BANDS + band] = (bands[band, n] - means[band]) * used[n] - common[n]
        tilt[n] = balance[n * _BANDS] - balance[n * _BANDS + _BANDS - 1]
        moved[n], loudness[n], count = (load[n] - level) * used[n], loudness[n] - usual, count + used[n]
    swing, rest = math.sqrt(mean_of(total, used) + _rms(moved, count) ** 2) + TINY, mean_of(load, quiet)
    return (
        deviation(loudness),
        0.0 if math.isnan(rest) else abs(rest - level) / swing,
        _rms(common, count),
        _rms(balance, count * _BANDS),
        _rms(moved, count) / swing,
        cosine(common[1:], common[:-1]),
        cosine(common[4:], common[:-4]),
        cosine(balance[_BANDS:], balance[:-_BANDS]),
        cosine(balance[4 * _BANDS :], balance[: -4 * _BANDS]),
        _increments(tilt, 2)[1],
        _increments(loudness, 1)[1],
        cosine(tilt[1:], loudness[:-1]) - cosine(tilt[:-1], loudness[1:]),
    )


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
_SMOOTHING = np.ones(5) / 5

_PULSES = ("count", "high_low", "low_high", *(f"{series}_{trait}" for series in _SERIES for trait in _PULSE_TRAITS))
PULSES_NAMES = tuple(f"pulses_{name}" for name in _PULSES)


def describe_pulses(octaves: Octaves) -> list[float]:
    """Compute `PULSES_NAMES`, from the logarithms of each pulse's width, its height, and the time to the next one."""
    turns, swings = _swings(octaves.load[1] * octaves.pauses[1])
    sizes = np.abs(swings)
    ordered = np.sort(sizes)
    typical = ordered[_reaching(ordered**2, 0.5)] if len(swings) else 1
    edges = np.flatnonzero(sizes > _LEAST_SWING * typical)
    # Edges in one direction make one, and the first has to rise.
    firsts = np.flatnonzero(np.diff(swings[edges] > 0, prepend=False))
    if len(firsts) < 9:
        return [0.0] * len(PULSES_NAMES)
    widths = np.log(np.diff(turns[edges[firsts]]) + 0.5)
    high, low = widths[: len(widths) // 2 * 2].reshape(-1, 2).T.copy()
    height = np.log(np.add.reduceat(sizes[edges], firsts)[: 2 * len(high) : 2] / typical)
    wide, apart = high - mean(high), low - mean(low)
    traits = [value for series in (high, low, height) for value in _describe_series(series)]
    return [math.log(len(high)), cosine(wide, apart), cosine(wide[1:], apart[:-1]), *traits]


@compiled
def _swings(load: Floats) -> tuple[NDArray[np.uint32], Floats]:
    """Where the load turns, and how far it moves from each turn to the next."""
    turns, count, was_rising = np.empty(len(load), np.uint32), 0, load[1] > load[0]
    for n in range(len(load) - 1):
        turns[count], is_rising = n, load[n + 1] > load[n]  # without a branch, which noise would make unpredictable
        count, was_rising = count + (is_rising != was_rising), is_rising
    swings = np.empty(max(count - 1, 0), np.float32)
    for n in range(len(swings)):
        swings[n] = load[turns[n + 1]] - load[turns[n]]
    return turns[:count], swings


def _describe_series(values: Floats) -> list[float]:
    """Compute `_PULSE_TRAITS`. Drift is the spread of means over runs of pulses, and arrow their changes' skew."""
    least, p10, median, p90, p99 = percentiles(values, (0, 10, 50, 90, 99))
    centred = values - values.mean()
    # Long pulses count for more, as they are the ones that the probe resolves.
    bins = ((values - least) * (_BINS_PER_OCTAVE / np.log(2))).astype(np.intp)
    weights = np.bincount(bins, np.exp(centred / 2), 2 * _BINS_PER_OCTAVE)
    shares, centred = weights / weights.sum(), centred.astype(np.float64, copy=False)
    peaks = shares - np.correlate(shares, _SMOOTHING, "same")
    return [
        *(median, median - p10, p90 - median, p99 - p90),
        *(cosine(centred[lag:], centred[:-lag]) for lag in (1, 2)),
        -float(shares @ np.log(shares + TINY)),
        cosine(peaks[_BINS_PER_OCTAVE:], peaks[:-_BINS_PER_OCTAVE]),
        *_drifts_and_arrows(centred).tolist(),
    ]


@compiled
def _drifts_and_arrows(values: Floats) -> Floats:
    found, sums, total = np.zeros(2 * len(_RUNS)), np.zeros(len(values) + 1), 0.0
    for n in range(len(values)):
        sums[n + 1] = total = total + values[n]
    spread = deviation(values) + TINY
    for place, run in enumerate(_RUNS):
        if len(values) > 3 * run:
            later, means = sums[run:], np.empty(len(sums) - run)
            for n in range(len(means)):
                means[n] = (later[n] - sums[n]) / run
            found[place], found[len(_RUNS) + place] = deviation(means) / spread, _increments(means, run)[1]
    return found
