"""Tell readings of power from what loggers write in their place: blank codes, and counters that wrapped."""

import numpy as np

from powersig.formats.channels import Channel, is_power
from powersig.trace import Floats, ReadOptions, infer_sensor

IMPOSSIBLE = "no possible power, so counted as invalid"
# DCGM's least blank value is 2**31 - 16, in milliwatts or watts. No rack draws a tenth of that.
_MOST_MILLIWATTS = 2e9
# No server draws this, and 65,535 is the least of the codes. A rack gets there, but in no single leap this large.
# With no unit the numbers may be one GPU's milliwatts, which leap further.
_SERVER_W, _MOST_LEAP, _MOST_BARE_LEAP = 50_000, 20, 100


def is_metered(channel: Channel, options: ReadOptions, stated_hz: float | None, times_s: Floats) -> bool:
    """Say whether a channel is power, by its name or by being a GPU's. A probe's samples may be called so too."""
    span_s = float(times_s[-1]) - float(times_s[0]) if len(times_s) else 0.0
    rate_hz = stated_hz or options.rate_hz or (len(times_s) / span_s if span_s > 0 else 0.0)
    is_meter = (options.sensor or infer_sensor(rate_hz, channel.unit.symbol)) == "meter"
    return is_meter and (is_power(channel) or bool(channel.owner[1] and not channel.unit.symbol))


class Sieve:
    """Marks as invalid what cannot be one meter's readings, given its `first` ones."""

    def __init__(self, channel: Channel, first: Floats) -> None:
        is_watts = channel.unit.symbol == "W"
        self._high, self._leap = (
            (_MOST_MILLIWATTS / 1000, _MOST_LEAP) if is_watts else (_MOST_MILLIWATTS, _MOST_BARE_LEAP)
        )
        # Power that swings about zero has had its mean removed.
        self._low = -self._high * (len({*first[first < 0].tolist()}) > max(3, len(first) / 10))
        usual = np.sort(first[first > 0])
        self._last = float(usual[len(usual) // 2]) if len(usual) and not self._low else np.inf

    def sift(self, samples: Floats) -> tuple[Floats, list[int]]:
        """Give the next samples with the impossible ones invalid, and the places of those."""
        if self._low <= float(samples.min()) <= float(samples.max()) < _SERVER_W and samples[-1] > 0:
            self._last = float(samples[-1])
            return samples, []
        wide = samples.astype(np.float64)
        is_wrong = ((wide < self._low) | (wide >= self._high)) & np.isfinite(wide)
        rows = np.flatnonzero((wide > 0) & (wide < self._high) & (self._low == 0))
        levels = np.concatenate([[self._last], wide[rows]])
        leaps = np.flatnonzero(levels[1:] > np.maximum(self._leap * levels[:-1], _SERVER_W))
        first = int(leaps[0]) if len(leaps) else len(rows)
        self._last = float(levels[first])
        for row, level in zip(rows[first:].tolist(), levels[first + 1 :].tolist(), strict=True):
            is_wrong[row] = level > max(self._leap * self._last, _SERVER_W)
            self._last = self._last if is_wrong[row] else level
        return np.where(is_wrong, np.nan, samples), np.flatnonzero(is_wrong).tolist()
