"""The rhythms of the layers, and whether they are those of a forward and a backward pass.

A frame's period is found as a pitch is (McLeod and Wyvill, 2005): the first peak of its normalised square difference
function that is nearly the highest.

Passes: both cross the same number of layers, in turns. And a backward layer runs the forward layer's kernels in
reverse, so its waveform matches the other's best when that is played backwards. Two batch sizes of inference also make
two rhythms, but those match as they are.

Direction: a backward pass on half the batch lasts as long as a forward pass on all of it, so the two make one rhythm.
They still run the kernels in opposite orders. So single periods from all over the window are held against each other,
as they are and reversed. Inference matches itself as it is, at any batch.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from powersig.dsp.compiled import compiled
from powersig.dsp.numerics import percentiles
from powersig.features.segmentation import commonest, runs
from powersig.features.structure.octaves import RATE_HZ, TINY, Octaves, cosine, deviation, least_loud, mean, mean_of
from powersig.trace import Floats

FRAME = 128
RHYTHM_SCALES = range(9)  # frames of 5 ms to 1.3 s
RHYTHM_SCALE_NAMES = tuple(
    f"rhythm_{name}" for name in ("clarity", "unevenness", "first", "second", "variety", "persistence")
)
_MOST_FRAMES = 256  # which bounds the time
_NEARLY, _CLEAR = 0.87, 0.45
_APART = 0.07  # as a logarithm: LoRA's backward pass is little slower than its forward pass

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Rhythms:
    """The loud frames of one scale: where each `starts`, its similarity at each lag, and its best lag and peak.

    `first` marks those that share the commonest period, and `second` those that share the next.
    """

    scale: int
    hop: int
    starts: NDArray[np.intp]
    curves: Floats
    lags: Floats
    peaks: Floats
    first: Mask
    second: Mask

    def mean_lag(self, frames: Mask) -> float:
        return mean_of(self.lags, frames)

    def period_ms(self, frames: Mask) -> float:
        return 1e3 * self.mean_lag(frames) * (1 << self.scale) / RATE_HZ

    def summary(self) -> list[float]:
        """Compute `RHYTHM_SCALE_NAMES`."""
        clarity = mean(self.peaks), deviation(self.peaks)
        return [*clarity, _share(self.first), _share(self.second), *_variety(self.curves, FRAME // self.hop)]


def _share(frames: Mask) -> float:
    return np.count_nonzero(frames) / len(frames)


@compiled
def _variety(curves: Floats, apart: int) -> tuple[float, float]:
    """The variance of the curves from the second lag on, and how far frames so far `apart` vary alike."""
    count, width = curves.shape
    means, squares, products = np.zeros(width), 0.0, 0.0
    for n in range(count):
        for lag in range(width):
            means[lag] += curves[n, lag] / count
    for n in range(count):
        for lag in range(2, width):
            own = curves[n, lag] - means[lag]
            squares += own * own
            products += own * (curves[n - apart, lag] - means[lag]) if n >= apart else 0.0
    return squares / count / (width - 2), products / (squares + TINY)


def find_rhythms(octaves: Octaves, scale: int) -> Rhythms:
    hop = FRAME // 2 if scale < 4 else FRAME // 4
    starts = _loud_starts(octaves, scale, hop)
    curves = frame_similarities(octaves.load[scale], starts)
    lags, peaks = _periods(curves)
    clear = (peaks > _CLEAR) & (lags > (5 if scale else 2))  # a finer scale measures shorter lags better
    first = second = commonest(lags, clear)
    if first.any():
        second = commonest(lags, _others(curves, lags, peaks, mean_of(lags, first)) & clear & ~first)
    return Rhythms(scale, hop, starts, curves, lags, peaks, first, second)


@compiled
def frame_similarities(load: Floats, starts: NDArray[np.intp]) -> Floats:
    """`segmentation.similarity` of the frames at `starts`. They are so short that plain sums take half an FFT's time.

    Half of each sample is first taken from the next, or a slow change of load would hide the layers.
    """
    lags = FRAME // 2
    curves, row = np.zeros((len(starts), lags), np.float32), np.zeros(FRAME + lags, np.float32)
    energies = np.empty(lags, np.float32)
    for n in range(len(starts)):
        frame, curve, energy = load[starts[n] :], curves[n], 0.0
        row[0] = total = frame[0] / 2
        for k in range(1, FRAME):
            row[k] = frame[k] - frame[k - 1] * np.float32(0.5)
            total += row[k]
        for k in range(FRAME):
            row[k] -= np.float32(total / FRAME)
            energy += 2 * row[k] ** 2
        for lag in range(lags):
            energies[lag], energy = max(energy, 1e-20) / 2, energy - (row[lag] ** 2 + row[FRAME - 1 - lag] ** 2)
        for first in range(0, FRAME, 8):  # eight samples stay in registers, while a vector holds several lags
            rest = row[first:]
            for lag in range(lags):
                products = curve[lag]
                for k in range(8):
                    products += rest[k] * rest[k + lag]
                curve[lag] = products
        for lag in range(lags):
            curve[lag] /= energies[lag]
    return curves


@compiled
def vertex(before: float, at: float, after: float) -> float:
    """Where the parabola through a peak and its neighbours is highest, in samples from the peak."""
    return min(max((before - after) / (2 * min(before - 2 * at + after, -1e-6)), -0.5), 0.5)


@compiled
def _periods(curves: Floats) -> tuple[Floats, Floats]:
    """Each frame's period, and its best similarity at a peak beyond the first fall below zero."""
    count, width = curves.shape
    lags, peaks = np.empty(count), np.empty(count, np.float32)
    places, heights = np.empty(width, np.intp), np.empty(width)
    for n in range(count):
        curve, fall, found, best, chosen = curves[n], 1, 0, 0.0, 1
        while fall < width and curve[fall] >= 0:
            fall += 1
        for lag in range(fall, width - 1):
            places[found] = lag  # without a branch, which noise would make unpredictable
            found += (curve[lag] > curve[lag - 1]) & (curve[lag] >= curve[lag + 1])
        for k in range(found):
            before, top, after = curve[places[k] - 1], curve[places[k]], curve[places[k] + 1]
            heights[k] = top - (before - after) * vertex(before, top, after) / 4
            best = max(best, heights[k])
        for k in range(found - 1, -1, -1):
            chosen = places[k] if heights[k] >= _NEARLY * best > 0 else chosen
        lags[n], peaks[n] = chosen + vertex(curve[chosen - 1], curve[chosen], curve[chosen + 1]), best
    return lags, peaks


@compiled
def _others(curves: Floats, lags: Floats, peaks: Floats, lag: float) -> Mask:
    """Mark the frames of another period than `lag`. One that also repeats at that has only been given a multiple."""
    marked = np.empty(len(lags), np.bool_)
    for n in range(len(lags)):
        times = lags[n] / lag
        is_multiple = times > 1.5 and abs(times - round(times)) < 0.06 and curves[n, round(lag)] > 0.72 * peaks[n]
        marked[n] = not (is_multiple or math.exp(-_APART) <= times <= math.exp(_APART))
    return marked


def _loud_starts(octaves: Octaves, scale: int, hop: int) -> NDArray[np.intp]:
    """Frames that are loud in both halves. Of too many, the briefest are kept in a row and the others evenly."""
    power = _weaker_halves(octaves.power[scale + 3][scale:], hop // 8)
    kept = np.flatnonzero(power >= np.float32(0.3) * least_loud(power))
    if (extra := len(kept) - _MOST_FRAMES) > 0:
        kept = kept[extra // 2 :][:_MOST_FRAMES] if scale < 2 else _evenly(kept, _MOST_FRAMES)
    return kept * hop


@compiled
def _weaker_halves(cells: Floats, hop: int) -> Floats:
    """The power in the weaker half of each frame, given that of three octaves in cells of eight samples."""
    half = FRAME // 16
    power = np.empty((cells.shape[1] - 2 * half) // hop + 1, np.float32)
    for n in range(len(power)):
        first = second = np.float32(0)
        for octave in range(3):
            frame = cells[octave, n * hop :]
            for k in range(half):
                first, second = first + frame[k], second + frame[half + k]
        power[n] = min(first, second)
    return power


def _evenly(places: NDArray[np.intp], count: int) -> NDArray[np.intp]:
    """So many of the places, evenly from the first to the last. `numpy.linspace` takes several times as long."""
    picked = places[(np.arange(count) * ((len(places) - 1) / (count - 1))).astype(np.intp)]
    picked[-1] = places[-1]
    return picked


_ABSENT = -2.0  # stands for every number of a pair or a layer that is not there
_POINTS = 64
_ORDERS = np.arange(1, 24)  # the harmonics that describe a period
_LIFT = _ORDERS.repeat(2) ** 0.35  # the lowest harmonics alone would match anything
_EXAMPLES = 10
_SHIFTS = (2, 4, 6, 9, 12, 16, 21, 26)  # of a layer's 64 points
_SHIFTED = np.arange(_POINTS) - np.array(_SHIFTS)[:, None]
_PAIR_NAMES = (
    *(f"passes{{}}_{name}" for name in ("strength", "fast_ms", "ratio", "fast_share", "slow_share", "layers_ratio")),
    *(f"passes{{}}_{name}" for name in ("fast_clarity", "slow_clarity", "fast_as_slow", "slow_as_fast", "alike")),
    *(f"passes{{}}_{name}" for name in ("alike_stretched", "loudness_ratio", "load_step")),
    *(f"passes{{}}_{name}" for name in ("fast_layers", "slow_layers", "layers_mismatch", "gap_to_slow", "gap_to_fast")),
    *(f"reversal{{}}_{name}" for name in ("forwards", "backwards", "gain", "arrows", "fast_skew", "slow_skew")),
)
_LAYER_NAMES = (
    *("layer_strength", "layer_ms", "layer_skew"),
    *(f"layer_arrow_{shift}" for shift in _SHIFTS),
    *(f"layer_harmonic_{n}" for n in range(1, 7)),
)
PASSES_NAMES = (*(name.format(rank) for rank in (1, 2) for name in _PAIR_NAMES), *_LAYER_NAMES)

Harmonics = NDArray[np.complex128]


class _RhythmPair:
    """The two rhythms of a scale, the faster first: their frames, their mean periods and their mean curves.

    `repeats` is how well the frames of each (rows) repeat at each period (columns). The pair is strong if both rhythms
    are common, and each keeps its own period and not the other's.
    """

    def __init__(self, rhythms: Rhythms) -> None:
        self.rhythms, self.groups = rhythms, sorted((rhythms.first, rhythms.second), key=rhythms.mean_lag)
        self.lags = [rhythms.mean_lag(frames) for frames in self.groups]
        self.curves = [each.astype(np.float32) @ rhythms.curves / int(np.count_nonzero(each)) for each in self.groups]
        self.repeats = [[curve.item(round(lag)) for lag in self.lags] for curve in self.curves]
        exclusive = sum(max(self.repeats[n][n] - max(self.repeats[n][1 - n], 0), 0) for n in (0, 1))
        self.strength: float = _share(rhythms.second) ** 0.5 * _share(rhythms.first) ** 0.25 * exclusive


def describe_passes(octaves: Octaves, scales: Sequence[Rhythms]) -> list[float]:
    """Compute `PASSES_NAMES`, for the two scales with the strongest pairs of rhythms and that with the clearest."""
    paired = [_RhythmPair(each) for each in scales if np.count_nonzero(each.second) >= 2]
    paired.sort(key=lambda each: each.strength, reverse=True)
    pairs = [value for each in paired[:2] for value in _describe_pair(octaves, each)]
    return [*pairs, *[_ABSENT] * (2 * len(_PAIR_NAMES) - len(pairs)), *_describe_layer(octaves, scales)]


def _describe_pair(octaves: Octaves, pair: _RhythmPair) -> list[float]:
    rhythms, groups, repeats = pair.rhythms, pair.groups, pair.repeats
    (fast, slow), (fast_curve, slow_curve), ratio = groups, pair.curves, pair.lags[1] / pair.lags[0]
    lags = np.arange(1, int(len(fast_curve) / ratio))
    load = octaves.load[rhythms.scale]
    (fast_level, fast_power), (slow_level, slow_power) = (_levels(load, rhythms.starts[frames]) for frames in groups)
    forward, backward = (_layer(octaves, rhythms, frames) for frames in groups)
    # Conjugating one spectrum correlates two waveforms. Leaving it as it is correlates one with the other's reverse.
    forwards, backwards = (float(_waveform(forward * each, 128).max()) * 64 for each in (backward.conj(), backward))
    (fast_skew, fast_arrow), (slow_skew, slow_arrow) = _asymmetry(forward), _asymmetry(backward)
    return [
        *(pair.strength, rhythms.period_ms(fast), ratio),
        *(_share(fast), _share(slow), _share(slow) / _share(fast) / ratio),
        *(mean_of(rhythms.peaks, fast), mean_of(rhythms.peaks, slow), repeats[0][1], repeats[1][0]),
        cosine(fast_curve[1:], slow_curve[1:]),
        cosine(fast_curve[lags].astype(np.float64), np.interp(lags * ratio, np.arange(len(slow_curve)), slow_curve)),
        math.log(slow_power / fast_power),
        abs(slow_level - fast_level) / math.sqrt((fast_power + slow_power) / 2),
        *_describe_turns(rhythms, fast, slow, pair.lags),
        *(forwards, backwards, backwards - forwards, cosine(fast_arrow, slow_arrow), fast_skew, slow_skew),
    ]


@compiled
def _levels(load: Floats, starts: NDArray[np.intp]) -> tuple[float, float]:
    """The mean load of some frames, and their mean variance."""
    level, power = 0.0, 0.0
    for start in starts:
        frame, total, squares = load[start:], 0.0, 0.0
        for k in range(FRAME):
            total, squares = total + frame[k], squares + np.float64(frame[k]) ** 2
        level, power = level + total / FRAME, power + max(squares / FRAME - (total / FRAME) ** 2, 0.0)
    return level / len(starts), power / len(starts) + TINY


def _describe_turns(rhythms: Rhythms, fast: Mask, slow: Mask, lags: Sequence[float]) -> list[float]:
    """The layers in a turn of each rhythm, how far those of successive turns differ, and the frames between turns."""
    starts, is_slow = rhythms.starts[fast | slow].tolist(), slow[fast | slow]
    (spacing,), turns = percentiles(np.diff(rhythms.starts).astype(float), (50,)), runs(is_slow)
    own = int(is_slow[0])  # the rhythm of the first turn, and of every second one from there
    layers = [((stop - first) * spacing + FRAME / 2) / lags[(own + n) % 2] for n, (first, stop) in enumerate(turns)]
    gaps = [(starts[first] - starts[first - 1]) / FRAME for first, _ in turns[1:]]
    mismatches = [abs(math.log(after / before)) for before, after in pairwise(layers)]
    parts = (layers[own::2], layers[1 - own :: 2], mismatches, gaps[own::2], gaps[1 - own :: 2])
    return [percentiles(np.array(each), (50,))[0] if each else _ABSENT for each in parts]


def clearest(scales: Sequence[Rhythms]) -> tuple[Rhythms | None, float]:
    """The scale whose commonest period is clearest and commonest, if any has one, and that strength."""
    best, strength = None, 0.0
    for each in scales:
        # A longer period has to be clearly better, or a whole step would be taken for a layer.
        if (own := float(each.peaks @ each.first) / len(each.first)) > 1.15 * strength:
            best, strength = each, own
    return best, strength


def _describe_layer(octaves: Octaves, scales: Sequence[Rhythms]) -> list[float]:
    best, strength = clearest(scales)
    if best is None:
        return [_ABSENT] * len(_LAYER_NAMES)
    layer = _layer(octaves, best, best.first)
    skew, arrow = _asymmetry(layer)
    return [strength, best.period_ms(best.first), skew, *arrow, *np.abs(layer[:6])]


def period_shapes(octaves: Octaves, rhythms: Rhythms, chosen: NDArray[np.intp]) -> Harmonics:
    """For each chosen frame, the harmonics of the period in its middle, with unit norm."""
    finer = max(rhythms.scale - 2, 0)
    zoom = 2 ** (rhythms.scale - finer)
    points = _sampled(octaves.load[finer], rhythms.starts[chosen], rhythms.lags[chosen], zoom)
    parts = points @ _waves(_POINTS) * _LIFT
    parts /= np.sqrt(np.vecdot(parts, parts))[:, np.newaxis] + TINY
    return np.asarray(parts.view(np.complex128))


@compiled
def _sampled(load: Floats, starts: NDArray[np.intp], lags: Floats, zoom: int) -> Floats:
    """Interpolate the period in the middle of each frame, from a load that is `zoom` times as fine as theirs."""
    points = np.empty((len(starts), _POINTS))
    for n in range(len(starts)):
        for k in range(_POINTS):
            place = (starts[n] + FRAME / 2 + lags[n] * (k / _POINTS - 0.5)) * zoom
            whole = int(place)
            points[n, k] = load[whole] + (load[whole + 1] - load[whole]) * (place - whole)
    return points


@cache
def _waves(points: int) -> Floats:
    """The Fourier transform for `_ORDERS`, with a row for each point. At such sizes a product is faster than an FFT.

    Complex numbers lie in memory as pairs of real ones, so the real part of a product is a real dot product.
    """
    return np.asarray(np.exp(-2j * np.pi * np.arange(points)[:, None] * _ORDERS / points).view(np.float64))


def _layer(octaves: Octaves, rhythms: Rhythms, frames: Mask) -> Harmonics:
    """The harmonics of one period, with unit norm: the mean over the clearest frames, once they are aligned."""
    chosen = frames.nonzero()[0][(-rhythms.peaks[frames]).argsort(kind="stable")[:_EXAMPLES]]
    spectra = period_shapes(octaves, rhythms, chosen)
    delays = _waveform(spectra * spectra[0].conj(), 128).argmax(axis=1)
    layer = np.vecdot(_waves(128)[delays].view(np.complex128).T, spectra.T) / len(spectra)
    return np.asarray(layer / (math.sqrt(np.vdot(layer, layer).real) + TINY))


def _waveform(harmonics: Harmonics, points: int) -> Floats:
    return np.asarray(harmonics.view(np.float64) @ _waves(points).T * (2 / points))


def _asymmetry(layer: Harmonics) -> tuple[float, Floats]:
    """A layer's skewness, and the part of its third moments that changes sign when it is played backwards."""
    wave = _waveform(layer, _POINTS)
    wave /= math.sqrt(wave @ wave / _POINTS) + TINY  # it has no mean
    shifted, squares = wave[_SHIFTED], wave * wave
    return float(squares @ wave) / _POINTS, (shifted @ squares - shifted**2 @ wave) / _POINTS


_PERIODS, _FEWEST = 40, 6
_VERY_CLEAR = 0.6  # the least similarity of a frame to itself a period later
_COMMON = 0.25  # the share of its frames that have to be clear for the finest scale to count
_TURNS = 96
# Half a period later, the odd harmonics have changed sign and the even ones have not. So half of the turns tell all.
_ODD, _EVEN = (_waves(_TURNS).view(complex)[: _TURNS // 2, n::2].astype(np.complex64).view(np.float32) for n in (0, 1))
_pairings = cache(np.triu_indices)
_DIRECTION_TRAITS = (
    *("clear", "forwards_p10", "forwards_p50", "gain_p50", "gain_p75", "gain_p95", "unlike_backwards", "unlike_gain"),
    *("odd_forwards", "odd_gain", "symmetry", "runs", "pace_spread", "pace_step"),
)
DIRECTION_NAMES = tuple(f"direction{rank}_{trait}" for rank in (1, 2) for trait in _DIRECTION_TRAITS)


def describe_direction(octaves: Octaves, scales: Sequence[Rhythms]) -> list[float]:
    """Compute `DIRECTION_NAMES`: 1 is the scale with the clearest rhythm, and 2 the finest at which one is common."""
    best = clearest(scales)[0]
    finest = next((each for each in scales if _share(each.peaks > _VERY_CLEAR) > _COMMON), best)
    first = _direction_at(octaves, best)
    return [*first, *(first if finest is best else _direction_at(octaves, finest))]


def _direction_at(octaves: Octaves, rhythms: Rhythms | None) -> list[float]:
    if rhythms is None or len(clear := np.flatnonzero(rhythms.peaks > _VERY_CLEAR)) < _FEWEST:
        return [_ABSENT] * len(_DIRECTION_TRAITS)
    chosen = _evenly(clear, min(len(clear), _PERIODS))
    shapes, paces = period_shapes(octaves, rhythms, chosen).astype(np.complex64), np.log(rhythms.lags[chosen])
    forwards, backwards = _matches(shapes, shapes.conj()), _matches(shapes, shapes)
    one, other = _pairings(len(chosen), 1)
    alike, reversed_ = forwards[one, other], backwards[one, other]
    gains, by_period = reversed_ - alike, forwards.mean(axis=1)
    unlike = alike.argsort(kind="stable")[: len(alike) // 4]
    odd = by_period.argsort(kind="stable")[:2]  # a rare pass has only a period or two here
    slow, fast = percentiles(paces, (90, 10))
    return [
        *(len(clear) / len(rhythms.peaks), *percentiles(alike, (10, 50)), *percentiles(gains, (50, 75, 95))),
        *(mean(reversed_[unlike]), mean(gains[unlike])),
        *(mean(by_period[odd]), mean((backwards[odd] - forwards[odd]).ravel()), mean(backwards.diagonal().copy())),
        # Noise makes neighbours as unlike as any two periods. Passes that take turns do not.
        mean(forwards.diagonal(1).copy()) - mean(alike),
        *(slow - fast, *percentiles(np.abs(paces[one[unlike]] - paces[other[unlike]]), (50,))),
    ]


def _matches(shapes: NDArray[np.complex64], others: NDArray[np.complex64]) -> Floats:
    """The best circular correlation of each period with each other: conjugated as it is, and if not, reversed."""
    one, other = _pairings(len(shapes), 0)
    odd, even = ((shapes[:, n::2].take(one, 0) * others[:, n::2].take(other, 0)).view(np.float32).T for n in (0, 1))
    matches, sums = np.empty((len(shapes), len(shapes)), np.float32), np.abs(_ODD @ odd)
    sums += _EVEN @ even
    matches[one, other] = matches[other, one] = sums.max(axis=0)
    return matches
