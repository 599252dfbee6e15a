"""The rhythm of a model's layers, and whether two rhythms take turns as a forward and a backward pass do.

Every layer launches the same kernels, so the current repeats once a layer. Going backward a layer takes longer: about
twice as long with all gradients, and a little longer with LoRA's few. Both passes cross the same number of layers.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from powersig.dsp.spectrum import FRAME_S
from powersig.features.dips import Dip, outside, runs
from powersig.trace import Floats

# A frame has to hold two layers and fit into a pass. No one length does that for both 100M and 20B parameters.
_FRAMES_S = (0.0512, 0.0128)
_HOPS = 6  # in a frame
_CLEAR = 0.5  # the least similarity that counts as a repeat
_NEARLY = 0.9  # of the best similarity: the shortest such lag is the period, and the others are its multiples
_SAME = 0.04  # periods this close, as a logarithm, differ only by the wander of the clock
_RATIOS = (1.08, 4.0)
_OWN_RHYTHM = 0.7  # the most that a backward pass repeats at the forward period, as a share of at its own
_LEAST_SHARE = 0.08
_LEAST_LAYERS = 6
_COUNT_MISMATCH = 1.6


@dataclass(frozen=True)
class LayerRhythm:
    """`period_s` is the commonest layer period, or 0, and `clarity` how well the loud frames repeat, up to 1.

    `second_share` is the share of the loud frames that keep another period. Where the two take turns as passes do,
    `backward` marks the envelope's frames that sound like the slower one, and `layers` counts those of a pass.
    """

    period_s: float = 0.0
    clarity: float = 0.0
    second_share: float = 0.0
    forward_s: float = 0.0
    backward_s: float = 0.0
    layers: float = 0.0
    backward: NDArray[np.bool_] | None = None


def similarity(rows: Floats) -> Floats:
    """For each row and each lag k up to half its length: 2 sum(x[n] x[n+k]) / sum(x[n]^2 + x[n+k]^2), mean removed."""
    count, length = rows.shape
    size, lags = length * 3 // 2, length // 2
    # NumPy transforms several rows at once only if it does not have to pad them itself.
    padded = np.zeros((count, size), rows.dtype)
    centred = np.subtract(rows, rows.mean(axis=1, keepdims=True), out=padded[:, :length])
    spectra = np.fft.rfft(padded, norm="ortho")
    spectra *= spectra.conj()
    products = np.fft.irfft(spectra, size, norm="ortho")[:, :lags] * (2 * size**0.5)
    squares, energy = centred * centred, np.zeros((count, lags), rows.dtype)
    np.cumsum(squares[:, : lags - 1] + squares[:, :-lags:-1], axis=1, out=energy[:, 1:])
    np.subtract(2 * squares.sum(axis=1, keepdims=True), energy, out=energy)
    products /= np.maximum(energy, 1e-20, out=energy)
    return np.asarray(products)


def find_rhythm(samples: Floats, rate_hz: float, dips: Sequence[Dip]) -> LayerRhythm:
    """Find the layer rhythms outside the dips of a window that has unit variance."""
    coarse, fine = (round(frame_s * rate_hz) for frame_s in _FRAMES_S)
    found = _at_scale(samples, rate_hz, dips, coarse)
    if found.backward is None and (brief := _at_scale(samples, rate_hz, dips, fine)).backward is not None:
        return brief
    return found


def beyond_layers(dips: Sequence[Dip], layer_s: float) -> list[Dip]:
    """The dips that outlast a layer by more than the envelope's blur. The others are lulls within one."""
    return [dip for dip in dips if dip.duration_s > layer_s + 2 * FRAME_S]


def _at_scale(samples: Floats, rate_hz: float, dips: Sequence[Dip], length: int) -> LayerRhythm:
    if len(samples) < length:
        return LayerRhythm()
    hop = length // _HOPS
    loud = outside(dips, len(samples) // round(rate_hz * FRAME_S))
    rows = sliding_window_view(samples, length)[::hop]
    centres = (np.arange(len(rows)) * hop + length / 2) / (rate_hz * FRAME_S)
    kept = np.flatnonzero(loud[np.minimum(centres.astype(np.intp), len(loud) - 1)])
    if not len(kept):
        return LayerRhythm()
    batches = np.array_split(kept, -(-len(kept) * length // (1 << 17)))
    curves = np.concatenate([similarity(rows[batch]) for batch in batches])
    lags, heights = _periods(curves)
    clarity, clear = float(heights.mean()), heights > _CLEAR
    if (first := commonest(lags, clear)).mean() < _LEAST_SHARE:
        return LayerRhythm(clarity=clarity)
    period_s = float(lags[first].mean()) / rate_hz
    second = commonest(lags, clear & (np.abs(np.log(lags / rate_hz / period_s)) > np.log(_RATIOS[0])))
    single = LayerRhythm(period_s, clarity, float(second.mean()))
    if second.mean() < _LEAST_SHARE:
        return single
    fast, slow = sorted((first, second), key=lambda chosen: float(lags[chosen].mean()))
    forward_s, backward_s = (float(lags[chosen].mean()) / rate_hz for chosen in (fast, slow))
    shapes = [curves[chosen].mean(axis=0) for chosen in (fast, slow)]
    # Where odd and even layers differ a little, the period flips between one layer and two. That is one rhythm.
    if shapes[1][round(forward_s * rate_hz)] > _OWN_RHYTHM * shapes[1][round(backward_s * rate_hz)]:
        return single
    # Frames with no clear period of their own still resemble one pass more than the other.
    leaning = curves @ (shapes[1] / np.linalg.norm(shapes[1]) - shapes[0] / np.linalg.norm(shapes[0]))
    loud = outside(beyond_layers(dips, backward_s), len(loud))
    backward = _assign(leaning, centres[kept], loud, length / (rate_hz * FRAME_S))
    layers = _layers(backward, loud, forward_s, backward_s)
    if not layers or backward_s > _RATIOS[1] * forward_s:
        return single
    return LayerRhythm(period_s, clarity, single.second_share, forward_s, backward_s, layers, backward)


def _periods(curves: Floats) -> tuple[NDArray[np.intp], Floats]:
    """Each frame's period in samples, and its best similarity at a peak beyond the first fall below zero."""
    inner = curves[:, 1:-1]
    is_peak = (inner > curves[:, :-2]) & (inner >= curves[:, 2:]) & np.logical_or.accumulate(inner < 0, axis=1)
    peaks = np.where(is_peak, np.maximum(inner, 0), 0)
    best = peaks.max(axis=1)
    return (peaks >= _NEARLY * best[:, None]).argmax(axis=1) + 1, best


def commonest(lags: NDArray[np.intp] | Floats, among: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """The largest group of frames that share a period."""
    if not among.any():
        return among
    logs = np.sort(np.log(lags[among]))
    centre = logs[(logs.searchsorted(logs + _SAME) - logs.searchsorted(logs - _SAME)).argmax()]
    return np.asarray(among & (np.abs(np.log(lags) - centre) < _SAME))


def _assign(leaning: Floats, centres: Floats, loud: NDArray[np.bool_], reach: float) -> NDArray[np.bool_]:
    """Give each loud frame of the envelope to a pass. A turn briefer than `reach` frames is only an edge's blur."""
    backward = np.interp(np.arange(len(loud)) + 0.5, centres, leaning) > 0
    for first, stop in runs(loud):
        part = backward[first:stop]
        while loud[first] and len(turns := runs(part)) > 1:
            start, end = min(turns, key=lambda turn: turn[1] - turn[0])
            if end - start >= reach * 0.75:
                break
            part[start:end] = ~part[start:end]
    return np.asarray(backward & loud)


def _layers(backward: NDArray[np.bool_], loud: NDArray[np.bool_], forward_s: float, backward_s: float) -> float:
    """The layers in a pass if both rhythms agree on it, turn after turn, and otherwise 0."""
    order = backward[loud]
    # The window cuts the first and the last turn short.
    turns = runs(order)[1:-1]
    counts = np.array([(stop - first) * FRAME_S / (backward_s if order[first] else forward_s) for first, stop in turns])
    if len(counts) < 2:
        return 0.0
    agree = np.abs(np.diff(np.log(counts))) < np.log(_COUNT_MISMATCH)
    layers = float(np.median(counts))
    return layers if agree.mean() >= 0.7 and layers >= _LEAST_LAYERS else 0.0
