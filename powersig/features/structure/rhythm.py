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

import numpy as np
from numpy.typing import NDArray

from powersig.dsp.numerics import frames, overlapping, percentiles
from powersig.features.segmentation import commonest, similarity
from powersig.features.structure.octaves import RATE_HZ, TINY, Octaves, cosine, loud_frames, vertex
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
        return float(self.lags[frames].mean())

    def period_ms(self, frames: Mask) -> float:
        return 1e3 * self.mean_lag(frames) * (1 << self.scale) / RATE_HZ

    def summary(self) -> list[float]:
        """Compute `RHYTHM_SCALE_NAMES`."""
        own, apart = self.curves[:, 2:] - self.curves[:, 2:].mean(axis=0), FRAME // self.hop
        total = float(np.vdot(own, own))
        shares = [self.peaks.mean(), self.peaks.std(), self.first.mean(), self.second.mean()]
        return [*map(float, shares), total / own.size, float(np.vdot(own[apart:], own[:-apart])) / (total + TINY)]


def find_rhythms(octaves: Octaves, scale: int) -> Rhythms:
    hop = FRAME // 2 if scale < 4 else FRAME // 4
    starts = _loud_starts(octaves, scale, hop)
    load = octaves.load[scale]
    # Without this emphasis, a slow change of load would hide the layers.
    rows = overlapping(np.append(load[:1], load[1:] - load[:-1] * 0.5), FRAME)[starts]
    rows[:, 0] = load[starts] * 0.5
    curves = similarity(rows)
    lags, peaks = _periods(curves)
    clear = (peaks > _CLEAR) & (lags > (5 if scale else 2))  # a finer scale measures shorter lags better
    first = second = commonest(lags, clear)
    if first.any():
        lag = float(lags[first].mean())
        times = lags / lag
        # A frame that also repeats at the first period has only been given a multiple of it.
        multiple = (times > 1.5) & (np.abs(times - np.round(times)) < 0.06) & (curves[:, round(lag)] > 0.72 * peaks)
        second = commonest(lags, clear & (np.abs(np.log(times)) > _APART) & ~multiple & ~first)
    return Rhythms(scale, hop, starts, curves, lags, peaks, first, second)


def _periods(curves: Floats) -> tuple[Floats, Floats]:
    """Each frame's period, and its best similarity at a peak beyond the first fall below zero."""
    (count, width), flat = curves.shape, curves.ravel()
    is_below = curves < 0
    is_below[:, -1] = True
    is_peak = np.arange(width) >= is_below.argmax(axis=1)[:, np.newaxis]
    is_peak[:, 0] = is_peak[:, -1] = False
    is_peak.ravel()[1:-1] &= (flat[1:-1] > flat[:-2]) & (flat[1:-1] >= flat[2:])
    at, heights = np.flatnonzero(is_peak), np.zeros_like(curves)
    before, top, after = flat[at - 1], flat[at], flat[at + 1]
    heights.ravel()[at] = np.maximum(top - (before - after) * vertex(before, top, after) / 4, 0)
    firsts = np.arange(count) * width
    peaks = heights.ravel()[firsts + heights.argmax(axis=1)]
    chosen = np.maximum((heights >= _NEARLY * peaks[:, np.newaxis]).argmax(axis=1), 1)
    at = firsts + chosen
    return chosen + vertex(flat[at - 1], flat[at], flat[at + 1]), peaks


def _loud_starts(octaves: Octaves, scale: int, hop: int) -> NDArray[np.intp]:
    """Frames that are loud in both halves. Of too many, the briefest are kept in a row and the others evenly."""
    cells = octaves.power[scale + 3][scale:].sum(axis=0)  # of eight samples each
    hops, apart = frames(cells, hop // 8) @ np.ones(hop // 8, cells.dtype), FRAME // 2 // hop
    halves = hops if apart == 1 else hops[:-1] + hops[1:]
    power = np.minimum(halves[:-apart], halves[apart:])
    kept = np.flatnonzero(power >= 0.3 * power[loud_frames(power)].min())
    if (extra := len(kept) - _MOST_FRAMES) > 0:
        evenly = np.linspace(0, len(kept) - 1, _MOST_FRAMES).astype(int)
        kept = kept[extra // 2 + np.arange(_MOST_FRAMES) if scale < 2 else evenly]
    return kept * hop


_ABSENT = -2.0  # stands for every number of a pair or a layer that is not there
_POINTS = 64
_ORDERS = np.arange(1, 24)  # the harmonics that describe a period
_LIFT = _ORDERS**0.35  # the lowest harmonics alone would match anything
_PHASES = np.arange(_POINTS) / _POINTS - 0.5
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
        self.curves = [rhythms.curves[frames].mean(axis=0) for frames in self.groups]
        self.repeats = np.array([[curve[round(lag)] for lag in self.lags] for curve in self.curves])
        exclusive = sum(max(float(self.repeats[n, n] - max(self.repeats[n, 1 - n], 0)), 0) for n in (0, 1))
        self.strength: float = rhythms.second.mean() ** 0.5 * rhythms.first.mean() ** 0.25 * exclusive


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
    rows = overlapping(octaves.load[rhythms.scale], FRAME)
    fast_rows, slow_rows = (rows[rhythms.starts[frames]] for frames in groups)
    fast_power, slow_power = (float(each.var(axis=1).mean()) + TINY for each in (fast_rows, slow_rows))
    forward, backward = (_layer(octaves, rhythms, frames) for frames in groups)
    # Conjugating one spectrum correlates two waveforms. Leaving it as it is correlates one with the other's reverse.
    forwards, backwards = (float(_waveform(forward * each, 128).max()) * 64 for each in (backward.conj(), backward))
    (fast_skew, fast_arrow), (slow_skew, slow_arrow) = _asymmetry(forward), _asymmetry(backward)
    return [
        *(pair.strength, rhythms.period_ms(fast), ratio, fast.mean(), slow.mean(), slow.sum() / fast.sum() / ratio),
        *(rhythms.peaks[fast].mean(), rhythms.peaks[slow].mean(), repeats[0, 1], repeats[1, 0]),
        cosine(fast_curve[1:], slow_curve[1:]),
        cosine(fast_curve[lags], np.interp(lags * ratio, np.arange(len(slow_curve)), slow_curve)),
        math.log(slow_power / fast_power),
        abs(float(slow_rows.mean() - fast_rows.mean())) / math.sqrt((fast_power + slow_power) / 2),
        *_describe_turns(rhythms, fast, slow, np.array(pair.lags)),
        *(forwards, backwards, backwards - forwards, cosine(fast_arrow, slow_arrow), fast_skew, slow_skew),
    ]


def _describe_turns(rhythms: Rhythms, fast: Mask, slow: Mask, lags: Floats) -> list[float]:
    """The layers in a turn of each rhythm, how far those of successive turns differ, and the frames between turns."""
    starts, is_slow = rhythms.starts[fast | slow], slow[fast | slow]
    changes = np.flatnonzero(np.diff(is_slow)) + 1
    counts, turn_is_slow = np.diff(changes, prepend=0, append=len(starts)), is_slow[np.append(0, changes)]
    spacing = percentiles(np.diff(rhythms.starts).astype(float), (50,))[0]
    layers = (counts * spacing + FRAME / 2) / lags[turn_is_slow.astype(int)]
    gaps = (starts[changes] - starts[changes - 1]) / FRAME
    mismatches, to_slow = np.abs(np.diff(np.log(layers))), turn_is_slow[1:]
    parts = (layers[~turn_is_slow], layers[turn_is_slow], mismatches, gaps[to_slow], gaps[~to_slow])
    return [percentiles(each, (50,))[0] if len(each) else _ABSENT for each in parts]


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
    places = rhythms.starts[chosen, None] + FRAME / 2 + rhythms.lags[chosen, None] * _PHASES
    places *= 2 ** (rhythms.scale - finer)
    load, whole = octaves.load[finer], places.astype(np.intp)
    below = load[whole]
    spectra = np.fft.rfft(below + (load[whole + 1] - below) * (places - whole))[:, 1 : len(_ORDERS) + 1] * _LIFT
    return np.asarray(spectra / (np.linalg.norm(spectra, axis=1, keepdims=True) + TINY))


def _layer(octaves: Octaves, rhythms: Rhythms, frames: Mask) -> Harmonics:
    """The harmonics of one period, with unit norm: the mean over the clearest frames, once they are aligned."""
    chosen = np.flatnonzero(frames)[np.argsort(-rhythms.peaks[frames], kind="stable")[:_EXAMPLES]]
    spectra = period_shapes(octaves, rhythms, chosen)
    delays = _waveform(spectra * spectra[0].conj(), 128).argmax(axis=1) / 128
    mean = (spectra * np.exp(2j * np.pi * delays[:, None] * _ORDERS)).mean(axis=0)
    return np.asarray(mean / (np.linalg.norm(mean) + TINY))


def _waveform(harmonics: Harmonics, points: int) -> Floats:
    spectra = np.zeros((*harmonics.shape[:-1], points // 2 + 1), harmonics.dtype)
    spectra[..., 1 : len(_ORDERS) + 1] = harmonics
    return np.fft.irfft(spectra, points)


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
# Complex numbers lie in memory as pairs of real ones, so the real part of a product is a real dot product.
_BASIS = np.exp(-2j * np.pi * np.arange(_TURNS)[:, None] * _ORDERS / _TURNS).astype(np.complex64).view(np.float32)
_pairings = cache(np.triu_indices)
_DIRECTION_TRAITS = (
    *("clear", "forwards_p10", "forwards_p50", "gain_p50", "gain_p75", "gain_p95", "unlike_backwards", "unlike_gain"),
    *("odd_forwards", "odd_gain", "symmetry", "runs", "pace_spread", "pace_step"),
)
DIRECTION_NAMES = tuple(f"direction{rank}_{trait}" for rank in (1, 2) for trait in _DIRECTION_TRAITS)


def describe_direction(octaves: Octaves, scales: Sequence[Rhythms]) -> list[float]:
    """Compute `DIRECTION_NAMES`: 1 is the scale with the clearest rhythm, and 2 the finest at which one is common."""
    best = clearest(scales)[0]
    finest = next((each for each in scales if (each.peaks > _VERY_CLEAR).mean() > _COMMON), best)
    first = _direction_at(octaves, best)
    return [*first, *(first if finest is best else _direction_at(octaves, finest))]


def _direction_at(octaves: Octaves, rhythms: Rhythms | None) -> list[float]:
    if rhythms is None or len(clear := np.flatnonzero(rhythms.peaks > _VERY_CLEAR)) < _FEWEST:
        return [_ABSENT] * len(_DIRECTION_TRAITS)
    chosen = clear[np.linspace(0, len(clear) - 1, min(len(clear), _PERIODS)).astype(np.intp)]
    shapes, paces = period_shapes(octaves, rhythms, chosen).astype(np.complex64), np.log(rhythms.lags[chosen])
    forwards, backwards = _matches(shapes, shapes.conj()), _matches(shapes, shapes)
    one, other = _pairings(len(chosen), 1)
    alike, gains = forwards[one, other], (backwards - forwards)[one, other]
    low, middle = percentiles(alike, (10, 50))
    unlike = np.argsort(alike, kind="stable")[: len(alike) // 4]
    odd = np.argsort(forwards.mean(axis=1), kind="stable")[:2]  # a rare pass has only a period or two here
    slow, fast = percentiles(paces, (90, 10))
    return [
        *(len(clear) / len(rhythms.peaks), low, middle, *percentiles(gains, (50, 75, 95))),
        *(float(backwards[one, other][unlike].mean()), float(gains[unlike].mean())),
        *(float(forwards[odd].mean()), float((backwards - forwards)[odd].mean()), float(backwards.diagonal().mean())),
        # Noise makes neighbours as unlike as any two periods. Passes that take turns do not.
        float(forwards.diagonal(1).mean() - alike.mean()),
        *(slow - fast, percentiles(np.abs(paces[one] - paces[other])[unlike], (50,))[0]),
    ]


def _matches(shapes: NDArray[np.complex64], others: NDArray[np.complex64]) -> Floats:
    """The best circular correlation of each period with each other: conjugated as it is, and if not, reversed."""
    one, other = _pairings(len(shapes), 0)
    matches = np.empty((len(shapes), len(shapes)), np.float32)
    products = np.ascontiguousarray(shapes[one] * others[other], np.complex64)
    matches[one, other] = matches[other, one] = (_BASIS @ products.view(np.float32).T).max(axis=0)
    return matches
