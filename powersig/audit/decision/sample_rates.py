"""A logger that runs at another rate changes the features of the very same work. That must not accuse anyone."""

from collections.abc import Iterable

import numpy as np

from powersig.audit.decision.signature import Match
from powersig.audit.reference import Reference
from powersig.features.extract import WindowFeatures
from powersig.features.feature_set import FeatureSet
from powersig.trace import format_rate

# Real logs stall for up to a third of a window. Dropping every second reading halves the rate.
_SAME_RATIO = 1.7
# The mean of a meter's window does not depend on the rate. This is far beyond what separates runs of one workload.
_OTHER_LEVEL = 0.1
# A probe's features move by a fraction of the far limit between 38 and 200 kS/s.
_OTHER_WORK = 1.5


def enrolled_rates(windows: Iterable[WindowFeatures]) -> tuple[float, ...]:
    """The range of rates at which the samples of nine in ten windows came. Empty for the rows of a table."""
    rates_hz = [each.raw_rate_hz for each in windows if each.raw_rate_hz]
    return tuple(np.quantile(rates_hz, [0.05, 0.95]).tolist()) if rates_hz else ()


class RateCheck:
    """Tells the windows that a reference cannot judge, because it never saw their rate."""

    def __init__(self, reference: Reference, feature_set: FeatureSet) -> None:
        self._is_meter, own_hz = feature_set.front_end.sensor == "meter", feature_set.front_end.rate_hz
        # Beyond this, more samples change nothing: a probe's are filtered away, and a meter's averaged.
        self._top_hz = 4 * own_hz if self._is_meter else own_hz
        self._is_known = bool(reference.rates_hz)
        # The first references did not keep their rate. Most likely it fed their features.
        rates_hz: tuple[float, ...] = reference.rates_hz or (own_hz if self._is_meter else 0.0, np.inf)
        self._low_hz, self._high_hz = rates_hz
        columns, self._levels_w = [each.name for each in reference.signature.columns], np.empty(0)
        if "meter_mean_w" in columns:
            self._levels_w = np.sinh(reference.signature.examples.rows[:, columns.index("meter_mean_w")])

    def doubt(self, window: WindowFeatures, match: Match) -> str | None:
        """Why a window's distance decides nothing, if it does not."""
        rate_hz = min(window.raw_rate_hz, self._top_hz)
        is_slower = 0 < rate_hz * _SAME_RATIO < min(self._low_hz, self._top_hz)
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

    def _is_other_work(self, window: WindowFeatures, match: Match) -> bool:
        if not self._is_meter:
            return match.excused > _OTHER_WORK
        mean_w = window.features.get("meter_mean_w", 0)
        return len(self._levels_w) > 0 and bool((np.abs(mean_w - self._levels_w) > _OTHER_LEVEL * self._levels_w).all())
