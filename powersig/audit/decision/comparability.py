"""Whether readings can be held against a reference at all: at its rate, of its quantity and in its unit."""

import math
import re
from collections.abc import Iterable

import numpy as np

from powersig.audit.decision.scale import Mask
from powersig.audit.decision.signature import Match
from powersig.audit.reference.contents import Reference
from powersig.dsp.numerics import PerRow
from powersig.features.extract import WindowFeatures, WindowTable
from powersig.features.feature_set import FeatureSet
from powersig.trace import format_rate

# Real logs stall for up to a third of a window. Dropping every second reading halves the rate.
_SAME_RATIO = 1.7
# A step of 1 s over an exporter that reads every 1.25 s repeats one reading in five.
_HELD_RATIO = 0.85
_FAST_HELD_RATIO = 0.4  # a GPU updates about as fast as such a meter polls, so real readings often repeat
_HELD = "these readings change far less often than the enrolled ones, as held ones do; have the sensor read more often"
# The mean of a meter's window does not depend on the rate. This is far beyond what separates runs of one workload.
_OTHER_LEVEL = 0.1
_OTHER_UNIT = 50  # no GPU spans so much from rest to its peak
_RESCALED = "these readings seem to be in another unit than the enrolled ones; for milliwatts, give --scale 0.001"
# A probe's features move by a fraction of the far limit between 38 and 200 kS/s.
_OTHER_WORK = 1.5


def quantity_of(channel: str, unit: str) -> str:
    """After the A100, NVIDIA's `power.draw` is a mean over a second, as is DCGM's power. Empty if it is not named."""
    if unit == "counts":
        return unit
    if "instant" in channel.lower():
        return "instant"
    return "averaged" if re.search(r"power[._ ]draw|power_usage|average", channel, re.IGNORECASE) else ""


class RateCheck:
    """Tells the windows whose rate a reference never saw. Another rate changes the features of the very same work."""

    def __init__(self, reference: Reference, feature_set: FeatureSet) -> None:
        self._is_meter, own_hz = feature_set.front_end.sensor == "meter", feature_set.front_end.rate_hz
        # Beyond this, more samples change nothing: a probe's are filtered away, and a meter's averaged.
        self._top_hz = 4 * own_hz if self._is_meter else own_hz
        self._is_known = bool(reference.rates_hz)
        # The first references did not keep their rate. Most likely it fed their features.
        rates_hz: tuple[float, ...] = reference.rates_hz or (own_hz if self._is_meter else 0.0, np.inf)
        self._low_hz, self._high_hz = rates_hz
        columns, self._levels_w = [each.name for each in reference.signature.columns], np.empty(0)
        self._is_watts = "meter_mean_w" in columns
        if self._is_watts:
            self._levels_w = np.sinh(reference.signature.examples.rows[:, columns.index("meter_mean_w")])
        self._range_w = (float(self._levels_w.min()), float(self._levels_w.max())) if self._is_watts else (0, math.inf)
        # Of a fast meter's excerpts, which are averaged, nothing shows how often the readings changed.
        excerpts = [each.excerpt for each in reference.workloads if each.excerpt_step_s * own_hz < 1.5]
        shares = [float(np.mean(np.diff(each) != 0)) for each in excerpts if len(each) > 1]
        ratio = _HELD_RATIO if own_hz <= 1 else _FAST_HELD_RATIO
        self._least_changes, self._own_hz = ratio * min(shares, default=0.0) * self._is_meter, own_hz

    def doubt(self, window: WindowFeatures, match: Match, other_quantity: str) -> str | None:
        """Why a window's distance decides nothing, if it does not."""
        if other_quantity == "counts":
            return "raw counts cannot be held against watts; give --scale and --offset"
        if match.distance > 1 and self._is_rescaled(window.features.get("meter_mean_w", 0)):
            return _RESCALED
        # An average hides what was enrolled, so its match clears nothing either.
        if other_quantity and (match.distance > 1 or other_quantity == "averaged"):
            detail = f"these readings are {other_quantity} and the enrolled ones were not; log the same column"
            return None if match.excused > 1 and self._is_other_work(window, match) else detail
        is_held = self._is_held(window.changing, window.raw_rate_hz)
        excess = match.excess if self._own_hz <= 1 else match.excused  # at 1 Hz, they could pass for another pace
        if is_held and excess > 1 and not (match.excused > 1 and self._is_other_work(window, match)):
            return _HELD
        rate_hz, is_slower = min(window.raw_rate_hz, self._top_hz), self._is_slower(window.raw_rate_hz)
        if not is_slower and rate_hz <= self._high_hz * _SAME_RATIO:
            return None
        # A slower meter sees less than was enrolled, so even a match clears nothing.
        if match.distance <= 1 and not (is_slower and self._is_meter and self._is_known):
            return None
        if match.excused > 1 and self._is_other_work(window, match):
            return None
        enrolled_hz = self._low_hz if is_slower else self._high_hz
        enrolled = f"was enrolled at {format_rate(enrolled_hz)}" if self._is_known else "does not say its own"
        return (
            f"the samples came at {format_rate(window.raw_rate_hz)} and the reference {enrolled}, so the two cannot "
            "be compared; log at the enrolled rate, or enrol this one"
        )

    def are_beyond_doubt(self, windows: WindowTable, are_matches: Mask, other_quantity: str) -> Mask:
        """Windows of which there is surely no `doubt`."""
        rates_hz, mean_w = (
            windows.raw_rates_hz,
            dict(zip(windows.names, windows.values.T, strict=True)).get("meter_mean_w", 0),
        )
        is_odd = self._is_held(windows.changing, rates_hz) | self._is_rescaled(mean_w) | bool(other_quantity)
        is_odd |= np.minimum(rates_hz, self._top_hz) > self._high_hz * _SAME_RATIO
        return np.asarray((are_matches | ~is_odd) & ~self._is_slower(rates_hz) & (other_quantity in ("", "instant")))

    def _is_slower(self, rate_hz: PerRow) -> PerRow:
        return (rate_hz > 0) & (rate_hz * _SAME_RATIO < min(self._low_hz, self._top_hz))

    def _is_held(self, changing: PerRow, rate_hz: PerRow) -> PerRow:
        """A logger's stall repeats readings too, and shows in the rate."""
        return (changing < self._least_changes) & (changing < self._least_changes * (rate_hz / self._own_hz))

    def _is_rescaled(self, mean_w: PerRow) -> PerRow:
        low_w, high_w = self._range_w
        return (mean_w > 0) & ((mean_w <= low_w / _OTHER_UNIT) | (mean_w >= high_w * _OTHER_UNIT))

    def _is_other_work(self, window: WindowFeatures, match: Match) -> bool:
        if not self._is_meter:
            return match.excused > _OTHER_WORK
        mean_w = window.features.get("meter_mean_w", 0)
        return self._is_watts and bool((np.abs(mean_w - self._levels_w) > _OTHER_LEVEL * self._levels_w).all())


def enrolled_rates(windows: Iterable[WindowFeatures]) -> tuple[float, ...]:
    """The range of rates at which the samples of nine in ten windows came. Empty for the rows of a table."""
    rates_hz = [each.raw_rate_hz for each in windows if each.raw_rate_hz]
    return tuple(np.quantile(rates_hz, [0.05, 0.95]).tolist()) if rates_hz else ()
