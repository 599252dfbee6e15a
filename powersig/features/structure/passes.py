"""Whether two rhythms are a forward and a backward pass, and the shape of the clearest one's layer.

Both passes cross the same number of layers, in turns. And a backward layer runs the forward layer's kernels in reverse,
so its waveform matches the other's best when that is played backwards. Two batch sizes of inference also make two
rhythms, but those match as they are.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from powersig.dsp.spectrum import overlapping
from powersig.features.statistics import percentiles
from powersig.features.structure.octaves import RATE_HZ, TINY, Octaves, cosine
from powersig.features.structure.rhythm import FRAME, Mask, Rhythms
from powersig.trace import Floats

ABSENT = -2.0  # stands for every number of a pair or a layer that is not there
_POINTS = 64
ORDERS = np.arange(1, 24)  # the harmonics that describe a period
_LIFT = ORDERS**0.35  # the lowest harmonics alone would match anything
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
NAMES = (*(name.format(rank) for rank in (1, 2) for name in _PAIR_NAMES), *_LAYER_NAMES)

Harmonics = NDArray[np.complex128]


class _Pair(NamedTuple):
    """The two rhythms of a scale, the faster first: their frames, their mean periods and their mean curves.

    `repeats` is how well the frames of each (rows) repeat at each period (columns).
    """

    rhythms: Rhythms
    groups: list[Mask]
    lags: list[float]
    curves: list[Floats]
    repeats: Floats
    strength: float


def describe(octaves: Octaves, scales: Sequence[Rhythms]) -> list[float]:
    """Compute `NAMES`, for the two scales with the strongest pairs of rhythms and the one with the clearest rhythm."""
    paired = [_pair(each) for each in scales if np.count_nonzero(each.second) >= 2]
    paired.sort(key=lambda each: each.strength, reverse=True)
    pairs = [value for each in paired[:2] for value in _describe_pair(octaves, each)]
    return [*pairs, *[ABSENT] * (2 * len(_PAIR_NAMES) - len(pairs)), *_describe_layer(octaves, scales)]


def _pair(rhythms: Rhythms) -> _Pair:
    """It is strong if both rhythms are common, and each keeps its own period and not the other's."""
    groups = [rhythms.first, rhythms.second]
    first_share, second_share = (np.count_nonzero(frames) / len(frames) for frames in groups)
    lags = [float(rhythms.lags[frames].mean()) for frames in groups]
    if lags[1] < lags[0]:
        groups, lags = groups[::-1], lags[::-1]
    curves = [rhythms.curves[frames].mean(axis=0) for frames in groups]
    repeats = np.array([[curve[round(lag)] for lag in lags] for curve in curves])
    exclusive = sum(max(float(repeats[n, n] - max(repeats[n, 1 - n], 0)), 0) for n in (0, 1))
    return _Pair(rhythms, groups, lags, curves, repeats, second_share**0.5 * first_share**0.25 * exclusive)


def _describe_pair(octaves: Octaves, pair: _Pair) -> list[float]:
    rhythms, groups, (fast_lag, slow_lag), (fast_curve, slow_curve), repeats, strength = pair
    (fast, slow), ratio = groups, slow_lag / fast_lag
    lags = np.arange(1, int(len(fast_curve) / ratio))
    rows = overlapping(octaves.load[rhythms.scale], FRAME)
    fast_rows, slow_rows = (rows[rhythms.starts[frames]] for frames in groups)
    fast_power, slow_power = (float(each.var(axis=1).mean()) + TINY for each in (fast_rows, slow_rows))
    forward, backward = (_layer(octaves, rhythms, frames) for frames in groups)
    # Conjugating one spectrum correlates two waveforms. Leaving it as it is correlates one with the other's reverse.
    forwards, backwards = (float(_waveform(forward * each, 128).max()) * 64 for each in (backward.conj(), backward))
    (fast_skew, fast_arrow), (slow_skew, slow_arrow) = _asymmetry(forward), _asymmetry(backward)
    return [
        *(strength, _milliseconds(fast_lag, rhythms.scale), ratio, fast.mean(), slow.mean()),
        slow.sum() / fast.sum() / ratio,
        *(rhythms.peaks[fast].mean(), rhythms.peaks[slow].mean(), repeats[0, 1], repeats[1, 0]),
        cosine(fast_curve[1:], slow_curve[1:]),
        cosine(fast_curve[lags], np.interp(lags * ratio, np.arange(len(slow_curve)), slow_curve)),
        math.log(slow_power / fast_power),
        abs(float(slow_rows.mean() - fast_rows.mean())) / math.sqrt((fast_power + slow_power) / 2),
        *_describe_turns(rhythms, fast, slow, np.array([fast_lag, slow_lag])),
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
    return [percentiles(each, (50,))[0] if len(each) else ABSENT for each in parts]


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
        return [ABSENT] * len(_LAYER_NAMES)
    layer = _layer(octaves, best, best.first)
    skew, arrow = _asymmetry(layer)
    return [strength, _milliseconds(float(best.lags[best.first].mean()), best.scale), skew, *arrow, *np.abs(layer[:6])]


def _milliseconds(lag: float, scale: int) -> float:
    return 1e3 * lag * (1 << scale) / RATE_HZ


def period_shapes(octaves: Octaves, rhythms: Rhythms, chosen: NDArray[np.intp]) -> Harmonics:
    """For each chosen frame, the harmonics of the period in its middle, with unit norm."""
    finer = max(rhythms.scale - 2, 0)
    places = rhythms.starts[chosen, None] + FRAME / 2 + rhythms.lags[chosen, None] * _PHASES
    places *= 2 ** (rhythms.scale - finer)
    load, whole = octaves.load[finer], places.astype(np.intp)
    below = load[whole]
    spectra = np.fft.rfft(below + (load[whole + 1] - below) * (places - whole))[:, 1 : len(ORDERS) + 1] * _LIFT
    return np.asarray(spectra / (np.linalg.norm(spectra, axis=1, keepdims=True) + TINY))


def _layer(octaves: Octaves, rhythms: Rhythms, frames: Mask) -> Harmonics:
    """The harmonics of one period, with unit norm: the mean over the clearest frames, once they are aligned."""
    chosen = np.flatnonzero(frames)[np.argsort(-rhythms.peaks[frames], kind="stable")[:_EXAMPLES]]
    spectra = period_shapes(octaves, rhythms, chosen)
    delays = _waveform(spectra * spectra[0].conj(), 128).argmax(axis=1) / 128
    mean = (spectra * np.exp(2j * np.pi * delays[:, None] * ORDERS)).mean(axis=0)
    return np.asarray(mean / (np.linalg.norm(mean) + TINY))


def _waveform(harmonics: Harmonics, points: int) -> Floats:
    spectra = np.zeros((*harmonics.shape[:-1], points // 2 + 1), harmonics.dtype)
    spectra[..., 1 : len(ORDERS) + 1] = harmonics
    return np.fft.irfft(spectra, points)


def _asymmetry(layer: Harmonics) -> tuple[float, Floats]:
    """A layer's skewness, and the part of its third moments that changes sign when it is played backwards."""
    wave = _waveform(layer, _POINTS)
    wave /= math.sqrt(wave @ wave / _POINTS) + TINY  # it has no mean
    shifted, squares = wave[_SHIFTED], wave * wave
    return float(squares @ wave) / _POINTS, (shifted @ squares - shifted**2 @ wave) / _POINTS
