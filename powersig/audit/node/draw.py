"""What a meter's readings show with nothing to compare them to: the work that they rule out, and when a GPU was busy.

docs/ceiling.md gives the bound and its reasons.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from powersig.audit.decision.criteria import Criteria
from powersig.audit.decision.rules import MISSED_SHARE, STALL_S
from powersig.audit.decision.scale import Mask
from powersig.audit.declaration import IDLE
from powersig.audit.node.calendar import SLOWEST_POLL_S
from powersig.audit.series import Series
from powersig.audit.spans import UNEXPLAINED, UNOBSERVED, Interval, Span
from powersig.audit.verdict import Finding, Metered, RowVerdict, TimeAccount, worst
from powersig.detection.scorers import Integers
from powersig.formats.channels import rail_owner
from powersig.trace import Block, Floats, Trace

METER_ERROR = 0.05
CHEAPEST = 1 / 3  # of an operation's rated cost: operands of zero halve it, and a low voltage takes off more
MOST_OF_ONE_GPU_W = 1500.0  # the GB300 is rated at 1,400 W
_LATE = 1.75  # a step of more polls than this has missed one
_FEW_POLLS = 20
_SENSOR_S = 0.1  # a GPU's own reading changes no faster
_STUCK_S, _STUCK_POLLS = 60.0, 6
_LEAST_HOLE_S = 2.0  # briefer ones count at the peak too, and are not listed
_MOST_KNOTS, _MOST_STEPS, _MOST_SPANS = 2048, 1 << 19, 4000
_UNKNOWN_IDLE_W = 140.0
_MOST_BARE_W = 20_000  # with no unit, more is likelier a GPU's milliwatts than a server's watts
_ABOVE_LOWEST = 1.8  # an H100 rests at 68 W, and at up to 122 W with a model loaded
# A resting GPU leaps by such a share when a model is loaded or freed, and not so often within so many polls.
_LEAP, _RESTLESS_LEAPS, _RESTLESS_POLLS = 0.15, 6, 60
_BOOKINGS = (IDLE, UNEXPLAINED, UNOBSERVED)


class Draw:
    """Takes a meter's blocks as they come. Each step counts at the higher of the readings at its ends."""

    def __init__(self, trace: Trace, criteria: Criteria) -> None:
        declaration = criteria.declaration
        self._rate_hz, self._source, self._names = trace.rate_hz, trace.source, trace.hardware
        self._poll_s = max(1 / trace.rate_hz, _SENSOR_S)
        self._is_watts = trace.unit in ("W", "") and not (rail_owner(trace.device) or rail_owner(trace.channel))
        self._is_server = declaration.whole_server
        self._most_w = math.inf if trace.unit or self._is_server else _MOST_BARE_W
        self._rating = declaration.rating_with(trace.hardware) if self._is_watts and not self._is_server else None
        self._is_needed = bool(self._rating) or criteria.reference is None
        self._last: Floats = np.empty((2, 0))
        self._held, self._since_s, self._is_whole = math.nan, -math.inf, True
        self._lowest, self._highest, self._kept_w, self._lost_s = math.inf, 0.0, 0.0, 0.0
        self._knots: Floats = np.empty((0, 2))
        self._every_s, self._spared_s = 1.0, 0.0
        self._holes: list[Interval] = []

    def push(self, block: Block) -> None:
        if not self._is_needed:
            return
        times_s = block.times(self._rate_hz)
        if not len(self._knots):
            self._knots = np.array([[times_s[0], 0.0]])
            if len(times_s) > _FEW_POLLS:  # a log's rate is a mean, which missed polls lower
                usual_s = float(np.median(np.diff(times_s[:_MOST_KNOTS])))
                self._poll_s = max(min(self._poll_s, usual_s), _SENSOR_S)
        times_s, watts = np.hstack([self._last, [times_s, self._trusted(times_s, block.samples)]])
        self._last, steps_s = np.array([times_s[-1:], watts[-1:]]), np.diff(times_s)
        seen_s = np.where(steps_s > _LATE * self._poll_s, self._poll_s, steps_s) * ~np.isnan(watts[:-1])
        if len(lost := np.flatnonzero(seen_s < steps_s)):
            self._add_holes(times_s[lost] + seen_s[lost], times_s[lost + 1])
        self._kept_w = float(np.fmax.reduce(np.minimum(watts[:-1], watts[1:]), initial=self._kept_w))
        spared_s = self._spared_s + np.cumsum(seen_s * self._spared(np.fmax(watts[:-1], watts[1:])))
        self._spared_s = float(spared_s[-1]) if len(spared_s) else self._spared_s
        while times_s[-1] - self._knots[0, 0] > _MOST_KNOTS * self._every_s:
            self._every_s *= 2
            self._knots = self._knots[np.diff(np.floor(self._knots[:, 0] / self._every_s), prepend=-math.inf) > 0]
        marked = np.flatnonzero(np.diff(np.floor(times_s / self._every_s)))
        self._knots = np.vstack([self._knots, np.column_stack([times_s[marked + 1], spared_s[marked]])])

    def metered(self) -> Metered:
        """A sensor that never changed has ruled nothing out."""
        if not self._spared_s or self._lowest >= self._highest:
            return Metered(self._names, self._kept_w, self._poll_s)
        knots = (*map(tuple, self._knots.tolist()), (float(self._last[0, 0]), self._spared_s))
        return Metered(self._names, self._kept_w, self._poll_s, knots)

    def _trusted(self, times_s: Floats, samples: Floats) -> Floats:
        """NaN for an impossible value, and for a stuck one. In whole watts, an idle GPU does stand still."""
        watts = samples.astype(np.float64)
        watts[np.isinf(watts) | (watts <= (self._rating.floor_w / 2 if self._rating else 0))] = np.nan
        self._lowest = float(np.fmin.reduce(watts, initial=self._lowest))
        self._highest = float(np.fmax.reduce(watts, initial=self._highest))
        self._is_whole = self._is_whole and not (watts > np.floor(watts)).any()
        is_new = watts != np.append(self._held, watts[:-1])
        since_s = np.maximum.accumulate(np.where(is_new, times_s, self._since_s))
        self._since_s, self._held = float(since_s[-1]), float(watts[-1])
        if not self._is_whole:
            watts[times_s - since_s > max(_STUCK_S, _STUCK_POLLS * self._poll_s)] = np.nan
        return watts

    def _spared(self, watts: Floats) -> Floats | float:
        """The share of the peak rate that each power rules out."""
        if not ((rating := self._rating) and rating.cost_pj):
            return 0.0
        full_w = rating.peak_tflops * rating.cost_pj / (1 + METER_ERROR) * np.where(watts > rating.idle_w, CHEAPEST, 1)
        return np.asarray(1 - np.fmax(np.fmin((watts - rating.floor_w) / full_w, 1), 0))

    def _add_holes(self, starts_s: Floats, ends_s: Floats) -> None:
        self._lost_s += float((ends_s - starts_s).sum())
        if self._holes:
            starts_s, ends_s = np.vstack([self._holes.pop(), np.column_stack([starts_s, ends_s])]).T
        is_apart = starts_s[1:] > ends_s[:-1]
        starts_s, ends_s = starts_s[np.append(True, is_apart)], ends_s[np.append(is_apart, True)]
        kept = np.append((ends_s - starts_s)[:-1] >= _LEAST_HOLE_S, True)  # the last may yet grow
        self._holes += zip(starts_s[kept].tolist(), ends_s[kept].tolist(), strict=True)

    def without_reference(self, row: RowVerdict, series: Series) -> RowVerdict:
        """Book as busy or idle the time of a row that nothing could judge."""
        if not self._last.size:
            return row
        start_s, end_s = float(self._knots[0, 0]), float(self._last[0, 0]) + 1 / self._rate_hz
        holes = [each for each in self._holes if each[1] - each[0] >= _LEAST_HOLE_S]
        spans = tuple(self._spans(series, start_s, end_s, holes))
        seconds = {label: sum(each.seconds for each in spans if each.label == label) for label in _BOOKINGS}
        found = [each for each in row.findings if each.kind not in ("too-slow", "wrong-sensor")]
        detail = "there are no readings for this time, or only impossible or stuck ones"
        long = [each for each in holes if each[1] - each[0] > STALL_S]
        found += (Finding("gaps", "inconclusive", detail, self._source, *each, row.device) for each in long)
        if self._lost_s - sum(end - start for start, end in long) > MISSED_SHARE * (end_s - start_s):
            detail = f"over {MISSED_SHARE:.0%} of the polls are missing, and what they would have shown is unknown"
            found.append(Finding("gaps", "inconclusive", detail, self._source, device=row.device))
        if doubt := self._doubt(seconds[UNEXPLAINED]):
            found.append(Finding(doubt[0], "inconclusive", doubt[1], self._source, device=row.device))
        dropped_s = {"gaps": seconds[UNOBSERVED]} if seconds[UNOBSERVED] else {}
        return replace(
            row,
            verdict=worst(each.verdict for each in found),
            findings=tuple(found),
            time=TimeAccount(end_s - start_s, seconds[IDLE] + seconds[UNEXPLAINED], dropped_s),
            readings=(),
            start_s=start_s,
            course=replace(row.course, spans=spans, is_bare=True),
        )

    @property
    def _idle_w(self) -> float:
        """0 if the model of GPU is not known, or whole jobs would fit between the readings."""
        return self._rating.idle_w if self._rating and self._poll_s <= SLOWEST_POLL_S else 0.0

    def _doubt(self, busy_s: float) -> tuple[str, str] | None:
        if self._lowest >= self._highest:
            return "flat", "the readings never change, as those of a stuck sensor do"
        if self._kept_w > self._most_w:
            return "no-reference", "the readings have no unit and are too high for watts; for mW, give --scale 0.001"
        if busy_s or self._highest > self._idle_w > 0:
            return "no-reference", "it was busy, and without a reference a meter cannot tell with what"
        if not self._idle_w:
            return (
                "no-reference",
                "it seems idle. To clear that takes a known `device`, its own meter and a reading a minute",
            )
        return None

    def _spans(self, series: Series, start_s: float, end_s: float, holes: list[Interval]) -> Iterator[Span]:
        step_s = max(series.step_s, min(1.0, end_s - start_s), (end_s - start_s) / _MOST_STEPS)
        watts = series.means(start_s, count := max(round((end_s - start_s) / step_s), 1), step_s)
        watts = watts[np.maximum.accumulate(np.arange(count) * np.isfinite(watts))]  # a reading lasts until the next
        for hole in holes:
            watts[slice(*(round((each - start_s) / step_s) for each in hole))] = np.nan
        is_seen = np.isfinite(watts) & (self._lowest < self._highest)
        is_busy = watts > self._idle_below(watts[is_seen])
        is_busy |= _are_restless(watts, is_busy, round(_RESTLESS_POLLS * max(self._poll_s / step_s, 1)))
        states = np.where(is_seen, is_busy, 2)
        if np.count_nonzero(np.diff(states)) > _MOST_SPANS:
            # Like time is put together within short stretches, which keeps the hours and the energy.
            seen = np.flatnonzero(is_seen)
            order = seen[np.lexsort([states[seen], seen * (_MOST_SPANS // 2) // count])]
            watts[seen], states[seen] = watts[order], states[order]
        for first, stop in pairwise([*np.flatnonzero(np.diff(states, prepend=-1)).tolist(), count]):
            label, until_s = _BOOKINGS[states[first]], end_s if stop == count else start_s + stop * step_s
            has_watts = series.is_watts and label != UNOBSERVED and self._kept_w <= self._most_w
            mean_w = float(watts[first:stop].mean()) if has_watts else None
            rival = UNEXPLAINED if label == IDLE and not self._idle_w else None
            yield Span(start_s + first * step_s, until_s, label, "", rival, mean_w, label != UNOBSERVED)

    def _idle_below(self, watts: Floats) -> float:
        """Near the log's lowest level, if that is one at which this GPU can rest."""
        if not (self._is_watts and len(watts)):
            return -math.inf
        low_w, high_w = np.quantile(watts, [0.01, 0.99]).tolist()
        share = 0.4 if self._is_server or high_w > MOST_OF_ONE_GPU_W else 0.25
        return min(self._idle_w or max(_UNKNOWN_IDLE_W, share * high_w), _ABOVE_LOWEST * low_w + 10)


def _are_restless(watts: Floats, is_busy: Mask, width: int) -> Mask:
    """Which readings lie in a stretch of that `width` that is never busy, yet leaps up and down as light work does."""

    def among_last(marks: Mask) -> Integers:
        counts = np.cumsum(marks)
        return counts - np.pad(counts, (width, 0))[: len(counts)]

    leaps = np.append(False, np.abs(np.diff(watts)) > _LEAP * watts[1:])
    ends = (among_last(leaps) >= _RESTLESS_LEAPS) & (among_last(is_busy) == 0)
    return among_last(ends[::-1])[::-1] > 0
