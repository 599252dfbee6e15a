"""The period of each short frame, and the two commonest periods at one scale.

A frame's period is found as a pitch is (McLeod and Wyvill, 2005): the first peak of its normalised square difference
function that is nearly the highest.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from powersig.dsp.spectrum import frames, overlapping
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
