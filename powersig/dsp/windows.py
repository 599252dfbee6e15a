"""Cut a trace into sliding windows, in one pass and in constant memory, and sum up their health."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from powersig.dsp import health
from powersig.dsp.front_end import Backlog, FrontEnd, MeterWindows, ProbeConditioner, Window
from powersig.dsp.half import widen
from powersig.dsp.health import Totals
from powersig.dsp.mains import HUM_NOTES
from powersig.errors import InputError
from powersig.trace import Block, Floats, Trace

# Instruments round their rate and length, so a "5 s" capture often falls a little short.
_SHORTFALL = 0.02


def check_hop(front_end: FrontEnd, window_s: float, hop_s: float | None) -> float:
    """Return the time between windows, by default their length. A longer one would skip signal."""
    shortest_s = max(1 / front_end.rate_hz, window_s / 1000)
    if hop_s is not None and not shortest_s <= hop_s <= window_s:
        cause = f"{hop_s:g} s does not suit a window of {window_s:g} s"
        raise InputError("--hop", cause, f"Give a hop from {shortest_s:g} to {window_s:g} s")
    return window_s if hop_s is None else hop_s


class Cutter:
    """Takes a trace's blocks as they come, and gives windows that account for all of it.

    What cannot be used comes as a window with a problem, and no window spans a gap. `hop_s` defaults to the window's
    length. With `cover_end`, what is left at the end of a segment gets one more window, which overlaps the one
    before. `condition` stands in for the sensor's own. With a `refusal`, no block will be of use.
    """

    def __init__(
        self,
        trace: Trace,
        front_end: FrontEnd,
        *,
        window_s: float,
        hop_s: float | None = None,
        cover_end: bool = False,
        condition: type[ProbeConditioner] | None = None,
    ) -> None:
        self._hop = round(check_hop(front_end, window_s, hop_s) * front_end.rate_hz)
        self._length = round(window_s * front_end.rate_hz)
        make = condition or (ProbeConditioner if front_end.sensor == "probe" else MeterWindows)
        self._condition: Callable[[], ProbeConditioner | MeterWindows] = partial(make, trace, front_end)
        self._origin_s, self._window_s, self._cover_end = trace.start_s, window_s, cover_end
        self.refusal = health.check_sensor(trace, front_end.sensor)
        self._segment: int | None = None
        self._has_gap = False

    def push(self, block: Block) -> Iterator[Window]:
        if self.refusal:
            return
        if self._segment != block.segment:
            if self._segment is not None:
                self._has_gap = True
                yield from self.finish()
            self._segment, self._origin_s, self._conditioner = block.segment, block.start_s, self._condition()
            self._stream, self._next, self._covered = Backlog(), 0, 0
        yield from self._cut(self._conditioner.push(block))

    def finish(self) -> Iterator[Window]:
        """End the segment. Any stretch that is left over comes as a last window, with samples or with a problem."""
        if self._segment is None:
            problem = self.refusal or health.check_length(0, self._window_s, beside_gap=False)
            yield Window(self._origin_s, self._origin_s, problem=problem)
            return
        yield from self._cut(self._conditioner.finish())
        end, length = self._stream.end, self._length
        if self._covered and end - self._covered <= 0.001 * length:
            return  # a matter of rounding, not a stretch of signal
        if end - self._next >= length - _SHORTFALL * length or (self._cover_end and self._covered):
            last = max(end - length, 0)
            yield from self._conditioner.windows(self._stream, range(last, last + 1), length, self._origin_s)
        else:
            start_s, end_s = (self._origin_s + each / self._conditioner.rate_hz for each in (self._covered, end))
            problem = health.check_length(end_s - start_s, self._window_s, beside_gap=self._has_gap)
            yield Window(start_s, end_s, problem=problem)

    def _cut(self, samples: Floats) -> Iterator[Window]:
        """Yield the windows that some more samples complete."""
        stream, length = self._stream, self._length
        stream.forget(stream.end - length)
        stream.append(samples)
        if starts := range(self._next, stream.end - length + 1, self._hop):
            self._next, self._covered = starts[-1] + self._hop, starts[-1] + length
            yield from self._conditioner.windows(stream, starts, length, self._origin_s)


def sliding_windows(
    trace: Trace, front_end: FrontEnd, *, window_s: float, hop_s: float | None = None, cover_end: bool = False
) -> Iterator[Window]:
    """Stream a whole trace through a `Cutter`."""
    cutter = Cutter(trace, front_end, window_s=window_s, hop_s=hop_s, cover_end=cover_end)
    for block in () if cutter.refusal else trace.blocks():
        yield from cutter.push(block)
    yield from cutter.finish()


@dataclass(frozen=True)
class Checkup:
    """The stretches that fail a check, without their samples, and a line for each kind of hum that was removed."""

    troubled: tuple[Window, ...]
    hum: tuple[str, ...] = ()

    def problems(self) -> dict[str, str]:
        """Give one line for each kind of problem, with where it first occurs."""
        counts = Counter(window.problem.kind for window in self.troubled if window.problem)
        lines: dict[str, str] = {}
        for window in self.troubled:
            if window.problem and window.problem.kind not in lines:
                more = counts[window.problem.kind] - 1
                where = f"{window.start_s:.6g} to {window.end_s:.6g} s" + (f", and {more:,} more" if more else "")
                lines[window.problem.kind] = f"{window.problem} ({where})"
        return lines


def check_up(trace: Trace, totals: Totals, front_end: FrontEnd, window_s: float) -> Checkup:
    """Check each window as `classify` would, or the trace as a whole if no window fits."""
    longest_s, troubled, hums = totals.longest_segment / trace.rate_hz, [], Counter[str]()
    unfit = health.check_sensor(trace, trace.sensor)
    if unfit or longest_s < window_s / 2:
        problems = [unfit or health.check_length(longest_s, window_s, beside_gap=totals.segments > 1)]
    else:
        with np.errstate(all="ignore"):
            for each in sliding_windows(trace, front_end, window_s=window_s, cover_end=True):
                if each.problem:
                    troubled.append(Window(each.start_s, each.end_s, problem=each.problem))
                else:
                    hums.update(note for note in each.notes if note in HUM_NOTES.values())
        problems = [window.problem for window in troubled if window.problem]
    if unfit or longest_s < window_s:
        problems += _whole_problems(trace, totals)
        troubled = [Window(totals.start_s, totals.end_s, problem=problem) for problem in problems]
    return Checkup(tuple(troubled), tuple(f"{n:,} window{'s' * (n != 1)}: {hum}" for hum, n in hums.items()))


def _whole_problems(trace: Trace, totals: Totals) -> list[health.Problem]:
    """Whoever made a trial capture that is too short wants to know whether the next one will be any good."""
    found = [health.check_invalid(totals.invalid / totals.samples, trace.sensor)]
    head = next(trace.blocks()).samples
    if len(head := widen(head[np.isfinite(head)])) > 1:
        found.append(health.check_flat(np.array([[totals.low, totals.high]])))
        if trace.sensor == "probe":
            found.append(health.check_clipping(head, totals.overrange / totals.samples))
    return [problem for problem in found if problem]
