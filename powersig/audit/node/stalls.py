"""Carry a meter's windows across the moments at which its logger stalled, so that a stall costs only its own time."""

from bisect import bisect_left
from dataclasses import replace

import numpy as np

from powersig.audit.decision.rules import MISSED_POLLS, MISSED_SHARE, STALL_S, STALL_SHARE
from powersig.audit.spans import Interval
from powersig.audit.verdict import Change, Finding, TimeAccount
from powersig.dsp.numerics import percentiles
from powersig.features.extract import WindowTable
from powersig.trace import Block, Floats, Trace

_FASTEST_POLL_S = 0.05  # a GPU's own reading changes no faster


class Stalls:
    """Closes up every gap that is no longer than a window, and opens it again in the times of the windows."""

    def __init__(self, trace: Trace, window_s: float) -> None:
        self._trace, self._longest_s = trace, window_s if trace.sensor == "meter" else 0.0
        self._segment, self._own_segment, self._first_s, self._end_s = -1, -1, 0.0, 0.0
        self._seams_s, self._shifts_s = list[float](), [0.0]
        self._last_two_s = np.full(2, np.nan)
        self._usual_steps_s: Floats = np.empty(0)
        self._holes_s = self._holes_since_s = 0.0
        self._thin: Interval | None = None
        self._lost_s = {"stall": 0.0, "gaps": 0.0}
        self._changes: list[Change] = []

    def bridged(self, block: Block) -> Block:
        """The block as it lies without the stalls before it."""
        if self._segment < 0:
            self._segment, self._first_s = 0, block.start_s
        elif block.segment != self._own_segment:
            self._last_two_s = np.full(2, np.nan)
            if 0 < block.start_s - self._end_s <= self._longest_s:
                self._close_up(self._end_s, block.start_s)
            else:
                self._segment += 1
        self._own_segment, self._end_s = block.segment, self._trace.end_of(block)
        if block.times_s is None or not self._longest_s:
            self._last_two_s = np.array([self._end_s - polls / self._trace.rate_hz for polls in (2, 1)])
            return Block(block.samples, block.start_s - self._shifts_s[-1], self._segment, block.times_s)
        times_s = self._without_stalls(block.times_s)
        return Block(block.samples, float(times_s[0]), self._segment, times_s)

    def _without_stalls(self, times_s: Floats) -> Floats:
        """A reader ends a segment only after ten polls are missed. Long steps in a row are a slower rate."""
        pace_s, joined_s = 1 / self._trace.rate_hz, np.concatenate([self._last_two_s, times_s])
        steps_s, self._last_two_s, closed_s = np.diff(joined_s), joined_s[-2:], times_s - self._shifts_s[-1]
        is_long = (steps_s > MISSED_POLLS * max(pace_s, 1.0)) & (steps_s <= self._longest_s)
        for number in np.flatnonzero(is_long[1:] & ~is_long[:-1]).tolist():
            self._close_up(float(joined_s[number + 1]) + pace_s, float(times_s[number]))
            closed_s[number:] = times_s[number:] - self._shifts_s[-1]
        self._count_holes(times_s, np.fmax(steps_s[1:] * ~is_long[1:], 0))
        return closed_s

    def _count_holes(self, times_s: Floats, steps_s: Floats) -> None:
        """Holes too brief to be stalls add up. Wherever they come to a stall's worth too quickly, the log is thin."""
        usual_s = np.append(self._usual_steps_s, steps_s)
        pace_s, self._usual_steps_s = max(percentiles(usual_s, (40,))[0], _FASTEST_POLL_S), usual_s[-200:]
        for number in np.flatnonzero(steps_s > 1.75 * pace_s).tolist():
            now_s = float(times_s[number])
            self._holes_since_s = self._holes_since_s if self._holes_s else now_s - float(steps_s[number])
            self._holes_s += float(steps_s[number]) - pace_s
            if self._holes_s >= STALL_S:
                if self._holes_s > MISSED_SHARE * (now_s - self._holes_since_s):
                    self._thin = (self._thin or (self._holes_since_s,))[0], now_s
                else:
                    self.end_thin()
                self._holes_s = 0.0

    def end_thin(self) -> None:
        if self._thin:
            detail = f"over {MISSED_SHARE:.0%} of the polls are missing, and what they would have shown is unknown"
            self._changes.append(Change(Finding("gaps", "inconclusive", detail, self._trace.source, *self._thin), True))
            self._thin = None

    def restored(self, windows: WindowTable) -> WindowTable:
        if not self._seams_s:
            return windows
        first = bisect_left(self._seams_s, windows.starts_s[0])  # a long log has thousands before
        seams_s, shifts_s = np.array(self._seams_s[first:]), np.array(self._shifts_s[first:])
        starts_s = windows.starts_s + shifts_s[seams_s.searchsorted(windows.starts_s, "right")]
        return replace(
            windows, starts_s=starts_s, ends_s=windows.ends_s + shifts_s[seams_s.searchsorted(windows.ends_s)]
        )

    def take(self) -> list[Change]:
        """The findings since the last call."""
        changes, self._changes = self._changes, []
        return changes

    def deducted(self, time: TimeAccount) -> TimeAccount:
        """An account of the windows' time, less the stalls within them."""
        used_s, dropped_s = time.used_s, dict(time.dropped_s)
        for kind, lost_s in self._lost_s.items():
            if lost_s := min(lost_s, used_s):
                used_s, dropped_s[kind] = used_s - lost_s, dropped_s.get(kind, 0.0) + lost_s
        return TimeAccount(time.read_s, used_s, dropped_s)

    def _close_up(self, start_s: float, end_s: float) -> None:
        length_s, source = end_s - start_s, self._trace.source
        self._seams_s.append(start_s - self._shifts_s[-1])
        self._shifts_s.append(self._shifts_s[-1] + length_s)
        if length_s <= STALL_S and self._shifts_s[-1] <= STALL_S + STALL_SHARE * (end_s - self._first_s):
            detail = f"the logger stalled for {length_s:.1f} s, which were not cleared and may have been anything"
            finding = Finding("stall", "consistent", detail, source, start_s, end_s)
        else:
            finding = Finding("gaps", "inconclusive", "there are no samples for this time", source, start_s, end_s)
        self._lost_s[finding.kind] += length_s
        self._changes.append(Change(finding, is_closed=True))
