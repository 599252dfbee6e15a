"""Cut a trace into sliding windows, in one pass and in constant memory."""

from collections.abc import Callable, Iterator
from itertools import groupby

from powersig.dsp import health
from powersig.dsp.backlog import Backlog
from powersig.dsp.front_end import Conditioner, FrontEnd, Window
from powersig.dsp.meter import MeterConditioner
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


def sliding_windows(
    trace: Trace,
    front_end: FrontEnd,
    *,
    window_s: float,
    hop_s: float | None = None,
    cover_end: bool = False,
    condition: Callable[[Trace, FrontEnd], Conditioner] | None = None,
) -> Iterator[Window]:
    """Yield windows that account for the whole trace: what cannot be used comes as a window with a problem.

    No window spans a gap. `hop_s` defaults to the window's length. With `cover_end`, what is left at the end of a
    segment gets one more window, which overlaps the one before. `condition` stands in for the sensor's own.
    """
    hop_s = check_hop(front_end, window_s, hop_s)
    if problem := health.check_sensor(trace, front_end.sensor):
        yield Window(trace.start_s, trace.start_s, problem=problem)
        return
    length, hop = round(window_s * front_end.rate_hz), round(hop_s * front_end.rate_hz)
    condition = condition or (ProbeConditioner if front_end.sensor == "probe" else MeterConditioner)
    # A stretch that is too short is held back until it is known whether a gap is to blame.
    short: Window | None = None
    segments = 0
    for _, blocks in groupby(trace.blocks(), key=lambda block: block.segment):
        segments += 1
        for window in _segment_windows(blocks, condition(trace, front_end), length, hop, cover_end):
            if short:
                yield _explain(short, window_s, beside_gap=True)
                short = None
            if window.samples is None and window.problem is None:
                short = window
            else:
                yield window
    if short or not segments:
        yield _explain(short or Window(trace.start_s, trace.start_s), window_s, beside_gap=segments > 1)


def _explain(short: Window, window_s: float, *, beside_gap: bool) -> Window:
    problem = health.check_length(short.end_s - short.start_s, window_s, beside_gap=beside_gap)
    return Window(short.start_s, short.end_s, problem=problem)


def _segment_windows(
    blocks: Iterator[Block], conditioner: Conditioner, length: int, hop: int, cover_end: bool
) -> Iterator[Window]:
    """Yield one segment's windows, and then a bare window for any stretch that is left over."""
    block: Block | None = next(blocks)
    origin_s = block.start_s if block else 0.0
    backlog = Backlog()
    first = covered = 0

    def cut(start: int) -> Window:
        return conditioner.window(backlog.take(start, start + length), start, origin_s + start / conditioner.rate_hz)

    while True:
        backlog.append(conditioner.push(block) if block else conditioner.finish())
        while first + length <= backlog.end:
            yield cut(first)
            first, covered = first + hop, first + length
        if block is None:
            break
        backlog.forget(backlog.end - length)
        block = next(blocks, None)

    left, slack = backlog.end - covered, _SHORTFALL * length
    if covered and left <= 0.001 * length:
        return  # a matter of rounding, not a stretch of signal
    if backlog.end - first >= length - slack or (cover_end and covered):
        yield cut(max(backlog.end - length, 0))
    else:
        yield Window(origin_s + covered / conditioner.rate_hz, origin_s + backlog.end / conditioner.rate_hz)
