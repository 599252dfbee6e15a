"""The load as a sequence of pulses, counted and not timed.

Where the host cannot keep up, it blurs every rhythm, but the kernels still come in their order and at their sizes. A
backward pass has two products for each of the forward pass's, and its pulses grow where the other's shrank.
"""

import numpy as np

from powersig.features.statistics import percentiles
from powersig.features.structure.octaves import TINY, Octaves, cosine, deviation, skewness
from powersig.trace import Floats

_SERIES = ("high", "low", "swing")
_RUNS = (4, 16, 64, 256)
_TRAITS = (
    *("median", "p10", "p90", "p99", "lag1", "lag2", "levels", "doubled"),
    *(f"{what}{run}" for what in ("drift", "arrow") for run in _RUNS),
)
_LEAST_SWING = 0.3  # of a typical one
_BINS_PER_OCTAVE = 6

NAMES = ("pulses_count", "pulses_high_low", "pulses_low_high", *(f"pulses_{s}_{t}" for s in _SERIES for t in _TRAITS))


def describe(octaves: Octaves) -> list[float]:
    """Compute `NAMES`, from the logarithms of each pulse's width, of the time to the next one, and of its height."""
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
        return [0.0] * len(NAMES)
    widths = np.log(np.diff(turns[edges[firsts]]) + 0.5)
    high, low = widths[: len(widths) // 2 * 2].reshape(-1, 2).T
    height = np.log(np.add.reduceat(np.abs(swings[edges]), firsts)[: 2 * len(high) : 2] / typical)
    wide, apart = high - high.mean(), low - low.mean()
    traits = [value for series in (high, low, height) for value in _describe_series(series)]
    return [float(np.log(len(high))), cosine(wide, apart), cosine(wide[1:], apart[:-1]), *traits]


def _describe_series(values: Floats) -> list[float]:
    """Compute `_TRAITS`. Drift is the spread of means over runs of pulses, and the arrow their changes' skewness."""
    p10, median, p90, p99 = percentiles(values, (10, 50, 90, 99))
    centred = values - values.mean()
    sums = np.append(0, np.cumsum(centred, dtype=np.float64))
    means = [(sums[run:] - sums[:-run]) / run if len(values) > 3 * run else np.zeros(run + 1) for run in _RUNS]
    # Long pulses count for more, as they are the ones that the probe resolves.
    bins = ((values - values.min()) * (_BINS_PER_OCTAVE / np.log(2))).astype(np.intp)
    weights = np.bincount(bins, np.exp(centred / 2), 2 * _BINS_PER_OCTAVE)
    shares = weights / weights.sum()
    spread = deviation(centred) + TINY
    peaks = shares - np.convolve(shares, np.ones(5) / 5, "same")
    return [
        *(median, median - p10, p90 - median, p99 - p90),
        *(cosine(centred[lag:], centred[:-lag]) for lag in (1, 2)),
        -float(shares @ np.log(shares + TINY)),
        cosine(peaks[_BINS_PER_OCTAVE:], peaks[:-_BINS_PER_OCTAVE]),
        *(deviation(each) / spread for each in means),
        *(skewness(each[run:] - each[:-run]) for each, run in zip(means, _RUNS, strict=True)),
    ]
