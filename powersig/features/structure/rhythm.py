"""The period of each short frame, and the two commonest periods at one scale.

A frame's period is found as a pitch is (McLeod and Wyvill, 2005): the first peak of its normalised square difference
function that is nearly the highest.
"""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from powersig.features.layer_rhythm import commonest, similarity
from powersig.features.structure.octaves import TINY, Octaves, loud_frames, vertex
from powersig.trace import Floats

FRAME = 128
SCALES = range(9)  # frames of 5 ms to 1.3 s
SCALE_NAMES = tuple(f"rhythm_{name}" for name in ("clarity", "unevenness", "first", "second", "variety", "persistence"))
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

    def describe(self) -> list[float]:
        """Compute `SCALE_NAMES`."""
        own, apart = self.curves[:, 2:] - self.curves[:, 2:].mean(axis=0), FRAME // self.hop
        total = float(np.vdot(own, own))
        shares = [self.peaks.mean(), self.peaks.std(), self.first.mean(), self.second.mean()]
        return [*map(float, shares), total / own.size, float(np.vdot(own[apart:], own[:-apart])) / (total + TINY)]


def find_rhythms(octaves: Octaves, scale: int) -> Rhythms:
    hop = FRAME // 2 if scale < 4 else FRAME // 4
    starts = _loud_starts(octaves, scale, hop)
    rows = sliding_window_view(octaves.load[scale], FRAME)[starts]
    # Without this emphasis, a slow change of load would hide the layers.
    curves = similarity(np.hstack([rows[:, :1] / 2, rows[:, 1:] - rows[:, :-1] / 2]))
    before, inner, after = curves[:, :-2], curves[:, 1:-1], curves[:, 2:]
    is_peak = (inner > before) & (inner >= after) & np.logical_or.accumulate(inner < 0, axis=1)
    offsets = vertex(before, inner, after)
    heights = np.maximum(inner - (before - after) * offsets / 4, 0) * is_peak
    peaks = heights.max(axis=1)
    chosen = (heights >= _NEARLY * peaks[:, np.newaxis]).argmax(axis=1)
    lags = chosen + 1 + offsets[np.arange(len(chosen)), chosen]
    clear = (peaks > _CLEAR) & (lags > (5 if scale else 2))  # a finer scale measures shorter lags better
    first = second = commonest(lags, clear)
    if first.any():
        lag = float(lags[first].mean())
        times = lags / lag
        # A frame that also repeats at the first period has only been given a multiple of it.
        multiple = (times > 1.5) & (np.abs(times - np.round(times)) < 0.06) & (curves[:, round(lag)] > 0.72 * peaks)
        second = commonest(lags, clear & (np.abs(np.log(times)) > _APART) & ~multiple & ~first)
    return Rhythms(scale, hop, starts, curves, lags, peaks, first, second)


def _loud_starts(octaves: Octaves, scale: int, hop: int) -> NDArray[np.intp]:
    """Frames that are loud in both halves. Of too many, the briefest are kept in a row and the others evenly."""
    cells = octaves.power[scale + 3][scale:].sum(axis=0)  # of eight samples each
    halves = sliding_window_view(cells, FRAME // 8)[:: hop // 8].reshape(-1, 2, FRAME // 16)
    power = halves.mean(axis=2).min(axis=1)
    kept = np.flatnonzero(power >= 0.3 * power[loud_frames(power)].min())
    if (extra := len(kept) - _MOST_FRAMES) > 0:
        evenly = np.linspace(0, len(kept) - 1, _MOST_FRAMES).astype(int)
        kept = kept[extra // 2 + np.arange(_MOST_FRAMES) if scale < 2 else evenly]
    return kept * hop
