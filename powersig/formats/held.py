"""Tell a log that repeats each reading until the next, and read each once.

A query with a step of 1 s over an exporter that reads every 30 s has the rate of the exporter. An idle GPU's readings
repeat too, but for times of every length, where held ones last about equally long.
"""

import math

import numpy as np

from powersig.formats.streams import BLOCK_SAMPLES, Collector, Doubles, Timebase
from powersig.trace import ReadOptions, infer_sensor

# The least time and the fewest rows for which a reading has to last. A query's stamps are exactly even. A poller's
# are not, and pollers commonly ask somewhat faster than a sensor updates.
_LEAST_QUERIED, _LEAST_POLLED = (0.9, 1.9), (2.5, 4.5)
# Fewer runs than this are alike by chance, unless each lasts for a whole number of readings.
_MANY_RUNS = 20


def may_be_held(rows: Collector) -> bool:
    """Say whether the first rows of a log that still grows are a query's, and change too seldom to tell yet."""
    if rows.count >= 400 or not rows.is_timed or not 0 < rows.longest_s < 1.0001 * rows.shortest_s:
        return False
    changes = int(np.count_nonzero(np.diff(rows.samples.take(0, rows.count))))
    return changes <= (_MANY_RUNS if 2 * changes <= rows.count < 150 else 3)


def meter_timebase(
    rows: Collector, unit: str, options: ReadOptions, stated_hz: float | None
) -> tuple[Timebase, "Hold | None"]:
    """Give the timebase of some rows or, if they are a meter's and are held, that of their readings."""
    if (options.sensor or infer_sensor(0, unit)) != "meter" or not (hold := _find_hold(rows)):
        return Timebase(rows, stated_hz=stated_hz, given_hz=options.rate_hz), None
    kept = Collector(rows.path, is_clock=rows.is_clock)
    for times_s, values in map(hold.thin, rows.times(), rows.samples()):
        kept.add(times_s, values, np.arange(len(values)))
    timebase = Timebase(kept, stated_hz=None, given_hz=None)
    timebase.warnings.append(hold.warning)
    return timebase, hold


def _find_hold(rows: Collector) -> "Hold | None":
    """Find for how long each reading is repeated. None if the rows are readings of their own."""
    if not rows.is_timed:
        return None
    times_s, values = rows.times.take(0, BLOCK_SAMPLES), rows.samples.take(0, BLOCK_SAMPLES)
    changes = np.flatnonzero((values[1:] < values[:-1]) | (values[1:] > values[:-1])) + 1
    if not 2 <= len(changes) <= 0.55 * len(values) or times_s[-1] <= 0:
        return None
    # Neither a square wave nor the last digit of an idle GPU is a series of readings.
    is_slight = len(changes) == 2 or np.abs(values[changes] - values[changes - 1]).max() <= 1
    is_rounding = is_slight and (values[changes] % 1 == 0).all()
    if is_rounding or len({*values[changes].tolist()}) < min(len(changes), 5):
        return None
    steps_s, runs_s = np.diff(times_s), np.diff(times_s[changes])
    step_s, hold_s = float(np.median(steps_s[steps_s > 0])), float(np.median(runs_s))
    least_s, least_rows = _LEAST_QUERIED if np.mean(np.abs(steps_s - step_s) < 1e-4 * step_s) > 0.95 else _LEAST_POLLED
    if len(runs_s) >= _MANY_RUNS:
        shortest_s = float(np.quantile(runs_s, 0.05, method="lower"))
        is_regular = shortest_s >= max(0.45 * hold_s, least_rows * step_s)
    else:
        ends_s = max(times_s[changes[0]], times_s[-1] - times_s[changes[-1]])
        counts = np.maximum(np.round(runs_s / hold_s), 1)
        is_exact = np.abs(runs_s - counts * hold_s).max() <= 0.1 * hold_s
        is_regular = is_exact and (np.sum(counts == 1) > 3 or (counts.max() == 1 and ends_s <= 1.1 * hold_s))
    return Hold(hold_s) if is_regular and hold_s >= max(least_s, least_rows * step_s) else None


class Hold:
    """Keeps the first row of each reading, as rows arrive. A value that lasts for several readings counts as those."""

    def __init__(self, hold_s: float) -> None:
        self._hold_s, self._value, self._since_s, self._repeats = hold_s, math.inf, 0.0, 0.0
        self.warning = f"each reading is repeated for {hold_s:.3g} s and is read once; have the sensor read more often"

    def thin(self, times_s: Doubles, values: Doubles) -> tuple[Doubles, Doubles]:
        before = np.append(self._value, values[:-1])
        is_new = (values != before) & ~(np.isnan(values) & np.isnan(before))
        since_s = np.maximum.accumulate(np.where(is_new, times_s, self._since_s))
        # A reading may come a little late, so the same value counts again only half a hold after it was due.
        repeats = np.maximum((times_s - since_s) / self._hold_s - 0.5, 0) // 1
        is_kept = is_new | (np.diff(repeats, prepend=self._repeats) > 0)
        self._value, self._since_s, self._repeats = values[-1], since_s[-1], repeats[-1]
        return times_s[is_kept], values[is_kept]
