"""Cut a trace into sliding windows, in one pass and in constant memory."""

from collections.abc import Callable, Iterator
from functools import partial

from powersig.dsp import health
from powersig.dsp.backlog import Backlog
from powersig.dsp.digest import DigestingConditioner
from powersig.dsp.front_end import Conditioner, FrontEnd, Window
from powersig.dsp.meter import MeterWindows
from powersig.dsp.probe import ProbeConditioner
from powersig.errors import InputError
from powersig.trace import Block, Trace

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
        condition: Callable[[Trace, FrontEnd], Conditioner] | None = None,
    ) -> None:
        hop = round(check_hop(front_end, window_s, hop_s) * front_end.rate_hz)
        make = condition or (ProbeConditioner if front_end.sensor == "probe" else MeterWindows)
        self._condition, self._steps = partial(make, trace, front_end), (round(window_s * front_end.rate_hz), hop)
        self._start_s, self._window_s, self._cover_end = trace.start_s, window_s, cover_end
        self.refusal = health.check_sensor(trace, front_end.sensor)
        self._segment: _Segment | None = None
        self._has_gap = False

    def push(self, block: Block) -> Iterator[Window]:
        if self.refusal:
            return
        if self._segment and self._segment.number != block.segment:
            self._has_gap = True
            yield from self._close(self._segment)
            self._segment = None
        self._segment = self._segment or _Segment(self._condition(), block, *self._steps)
        yield from self._segment.push(block)

    def finish(self) -> Iterator[Window]:
        if self._segment:
            yield from self._close(self._segment)
        else:
            problem = self.refusal or health.check_length(0, self._window_s, beside_gap=False)
            yield Window(self._start_s, self._start_s, problem=problem)

    def _close(self, segment: "_Segment") -> Iterator[Window]:
        yield from segment.push(None)
        if isinstance(rest := segment.rest(cover=self._cover_end), Window):
            yield rest
        elif rest:
            yield Window(
                *rest, problem=health.check_length(rest[1] - rest[0], self._window_s, beside_gap=self._has_gap)
            )


class _Segment:
    def __init__(self, conditioner: Conditioner, first: Block, length: int, hop: int) -> None:
        self.number, self._origin_s = first.segment, first.start_s
        self._conditioner, self._length, self._hop = conditioner, length, hop
        self._backlog, self._first, self._covered = Backlog(), 0, 0

    def push(self, block: Block | None) -> Iterator[Window]:
        """Yield the windows that a block completes. None ends the segment."""
        conditioner, backlog, length = self._conditioner, self._backlog, self._length
        backlog.forget(backlog.end - length)
        backlog.append(conditioner.push(block) if block else conditioner.finish())
        if not (starts := range(self._first, backlog.end - length + 1, self._hop)):
            return
        self._first, self._covered = starts[-1] + self._hop, starts[-1] + length
        if isinstance(conditioner, MeterWindows):
            yield from conditioner.windows(backlog.take(starts[0], self._covered), starts, self._origin_s)
        else:
            yield from map(self._cut, starts)

    def rest(self, *, cover: bool) -> Window | tuple[float, float] | None:
        """A last window, or else the start and end of any stretch that is left over."""
        end, length = self._backlog.end, self._length
        if self._covered and end - self._covered <= 0.001 * length:
            return None  # a matter of rounding, not a stretch of signal
        if end - self._first >= length - _SHORTFALL * length or (cover and self._covered):
            return self._cut(max(end - length, 0))
        return self._time_s(self._covered), self._time_s(end)

    def _cut(self, start: int) -> Window:
        if isinstance(self._conditioner, DigestingConditioner):
            return self._conditioner.window_of(self._backlog, start, self._time_s(start))
        return self._conditioner.window(self._backlog.take(start, start + self._length), start, self._time_s(start))

    def _time_s(self, position: int) -> float:
        return self._origin_s + position / self._conditioner.rate_hz


def sliding_windows(
    trace: Trace, front_end: FrontEnd, *, window_s: float, hop_s: float | None = None, cover_end: bool = False
) -> Iterator[Window]:
    """Stream a whole trace through a `Cutter`."""
    cutter = Cutter(trace, front_end, window_s=window_s, hop_s=hop_s, cover_end=cover_end)
    for block in () if cutter.refusal else trace.blocks():
        yield from cutter.push(block)
    yield from cutter.finish()
