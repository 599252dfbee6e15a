"""The pace of a workload's steps, from the times between events.

A spectral line or an autocorrelation peak fades once the steps vary in length, which costs an operator nothing. The
intervals between one event and the next only spread.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from powersig.dsp.spectrum import FRAME_S
from powersig.features.statistics import percentiles

_MAX_STRIDE = 4
# Events at random have 38% of their intervals within this factor of the median, and steps nearly all.
_TOLERANCE = 1.75
_LEAST_REGULARITY = 0.8
_NORMAL_IQR = 1.349


@dataclass(frozen=True)
class Cadence:
    """The median time between events, and its wander: a robust standard deviation as a share of that.

    `regularity` is the share of the intervals that are near the median, and `steps_s` the start and end of each.
    """

    period_s: float = 0.0
    wander: float = 0.0
    regularity: float = 0.0
    steps_s: tuple[tuple[float, float], ...] = ()

    @property
    def is_regular(self) -> bool:
        return self.regularity >= _LEAST_REGULARITY


def wander_of(quartiles: Sequence[float]) -> float:
    """The standard deviation that a normal distribution with these quartiles has, over its median."""
    low, median, high = quartiles
    return (high - low) / _NORMAL_IQR / median


def find_cadence(times_s: Sequence[float], *, fewest: int = 2) -> Cadence:
    """Find the period of rising event times, given `fewest` intervals or more. A step may hold several events.

    Over k events, chance variation adds up, while a fixed pattern of k cancels.
    """
    if len(times_s) <= fewest:
        return Cadence()
    # Times are whole frames, which makes a slight pattern of its own.
    if (single_s := _spread_s(times_s, 1)) > 4 * FRAME_S:
        for stride in range(2, min(_MAX_STRIDE, (len(times_s) - 1) // 4) + 1):
            if _spread_s(times_s, stride) < single_s / 3:
                return _cadence(times_s[::stride])
    return _cadence(times_s)


def _spread_s(times_s: Sequence[float], stride: int) -> float:
    low, high = percentiles(np.subtract(times_s[stride:], times_s[:-stride]), (10, 90))
    return high - low


def _cadence(times_s: Sequence[float]) -> Cadence:
    intervals_s = np.diff(times_s)
    quartiles = percentiles(intervals_s, (25, 50, 75))
    near = np.abs(np.log(intervals_s / quartiles[1])) < np.log(_TOLERANCE)
    steps_s = tuple((times_s[n], times_s[n + 1]) for n in range(len(intervals_s)))
    return Cadence(quartiles[1], wander_of(quartiles), float(near.mean()), steps_s)
