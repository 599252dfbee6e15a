"""Say what is in a recording, and what would keep it from being judged."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from powersig.dsp import health, mains
from powersig.dsp.front_end import Window
from powersig.dsp.half import all_finite, widen
from powersig.dsp.windows import sliding_windows
from powersig.errors import InputError
from powersig.features.meter import METER
from powersig.features.survey import SURVEY
from powersig.formats import open_trace
from powersig.trace import Coupling, Evidence, ReadOptions, Sensor, Trace

Recording = Trace | str | os.PathLike[str]


@dataclass(frozen=True)
class Inspection:
    """One channel of a recording. `first`, `min` and `max` are over the valid samples, and None if there are none.

    `samples` counts time points, valid or not. `duration_s` includes any gaps. `problems` holds the kinds of the
    health problems, which `warnings` describes after those from reading the file, and before any hum that was removed.
    """

    source: str
    format: str
    channel: str
    channels: tuple[str, ...]
    unit: str
    sensor: Sensor
    coupling: Coupling
    evidence: Evidence
    origin: str
    rate_hz: float
    samples: int
    duration_s: float
    segments: int
    uneven: bool
    first: float | None
    min: float | None
    max: float | None
    invalid_samples: int
    overrange_samples: int
    problems: tuple[str, ...]
    warnings: tuple[str, ...]


@dataclass
class Totals:
    """What one pass over the samples finds."""

    samples: int = 0
    invalid: int = 0
    overrange: int = 0
    segments: int = 0
    longest_segment: int = 0
    uneven: bool = False
    start_s: float = 0.0
    end_s: float = 0.0
    first: float | None = None
    low: float = math.inf
    high: float = -math.inf


def inspect(
    recording: Recording, *, plot: str | os.PathLike[str] | None = None, options: ReadOptions | None = None
) -> Inspection:
    """Describe a recording in constant memory. `plot` names a picture of its waveform, envelope and spectrum."""
    trace = open_recording(recording, options, out=plot)
    totals = add_up(trace)
    notes: Counter[str] = Counter()
    troubled = troubled_windows(trace, totals, notes)
    if plot is not None:
        from powersig.report.figures import save_figure
        from powersig.report.inspect_plot import plot_trace
        from powersig.report.overview import overview_of

        span_s = (totals.start_s, totals.end_s)
        save_figure(plot_trace(trace, overview_of(trace, span_s, totals.longest_segment)), plot)
    has_values = totals.first is not None
    return Inspection(
        source=trace.source,
        format=trace.format,
        channel=trace.channel,
        channels=trace.channels,
        unit=trace.unit,
        sensor=trace.sensor,
        coupling=trace.coupling,
        evidence=trace.evidence,
        origin=trace.origin,
        rate_hz=trace.rate_hz,
        samples=totals.samples,
        duration_s=totals.end_s - totals.start_s,
        segments=totals.segments,
        uneven=totals.uneven,
        first=totals.first,
        min=totals.low if has_values else None,
        max=totals.high if has_values else None,
        invalid_samples=totals.invalid,
        overrange_samples=totals.overrange,
        problems=tuple(dict.fromkeys(window.problem.kind for window in troubled if window.problem)),
        warnings=(
            *trace.warnings,
            *describe_problems(troubled),
            *(f"{_windows(n)}: {note}" for note, n in notes.items()),
        ),
    )


def open_recording(recording: Recording, options: ReadOptions | None, *, out: str | os.PathLike[str] | None) -> Trace:
    """Open a file, unless it is the one about to be written. A trace is taken as it is."""
    source = recording.source if isinstance(recording, Trace) else recording
    if out is not None and os.path.realpath(out) == os.path.realpath(source):
        raise InputError(out, "is the input", "Write to another file")
    return recording if isinstance(recording, Trace) else open_trace(recording, options or ReadOptions())


def add_up(trace: Trace) -> Totals:
    """Count the samples and find their range."""
    totals, segment, run = Totals(), None, 0
    for block in trace.blocks():
        values = block.samples
        if segment is None:
            totals.start_s = block.start_s
        if block.segment != segment:
            totals.segments, segment, run = totals.segments + 1, block.segment, 0
        totals.samples, run = totals.samples + len(values), run + len(values)
        totals.longest_segment = max(totals.longest_segment, run)
        totals.uneven |= block.times_s is not None
        last_s = block.start_s + (len(values) - 1) / trace.rate_hz if block.times_s is None else block.times_s[-1]
        totals.end_s = float(last_s) + 1 / trace.rate_hz
        if not all_finite(values):
            totals.invalid += int(np.count_nonzero(np.isnan(values)))
            totals.overrange += int(np.count_nonzero(np.isinf(values)))
            values = values[np.isfinite(values)]
        if len(values := widen(values)):
            totals.first = float(values[0]) if totals.first is None else totals.first
            totals.low, totals.high = min(totals.low, float(values.min())), max(totals.high, float(values.max()))
    if not totals.samples:
        raise InputError(trace.source, "has no samples in the chosen stretch of time", "Check --start and --end")
    return totals


def _windows(count: int) -> str:
    return f"{count:,} window" + "s" * (count != 1)


def troubled_windows(trace: Trace, totals: Totals, notes: Counter[str] | None = None) -> list[Window]:
    """Run the health checks that `classify` would, and return the stretches that fail them, without samples.

    `notes` counts the other windows by what is said of the hum that was removed from them.
    """
    needs = SURVEY if trace.sensor == "probe" else METER
    longest_s = totals.longest_segment / trace.rate_hz
    unfit = health.check_sensor(trace, trace.sensor)
    if not unfit and longest_s >= needs.window_s / 2:
        with np.errstate(all="ignore"):
            troubled = []
            for each in sliding_windows(trace, needs.front_end, window_s=needs.window_s, cover_end=True):
                if each.problem:
                    troubled.append(Window(each.start_s, each.end_s, problem=each.problem))
                elif notes is not None:
                    notes.update(note for note in each.notes if note in mains.NOTES.values())
        if longest_s >= needs.window_s:
            return troubled
        problems = [window.problem for window in troubled]
    else:
        problems = [unfit or health.check_length(longest_s, needs.window_s, beside_gap=totals.segments > 1)]
    # No window fits, yet whoever made a trial capture wants to know whether the next one will be any good.
    problems.append(health.check_invalid(totals.invalid / totals.samples, trace.sensor))
    head = next(trace.blocks()).samples
    if len(head := widen(head[np.isfinite(head)])) > 1:
        problems.append(health.check_flat(np.array([[totals.low, totals.high]])))
        if trace.sensor == "probe":
            problems.append(health.check_clipping(head, totals.overrange / totals.samples))
    return [Window(totals.start_s, totals.end_s, problem=problem) for problem in problems if problem]


def describe_problems(troubled: Sequence[Window]) -> list[str]:
    """Give one line for each kind of problem, with where it first occurs."""
    counts = Counter(window.problem.kind for window in troubled if window.problem)
    lines: dict[str, str] = {}
    for window in troubled:
        if window.problem and window.problem.kind not in lines:
            more = counts[window.problem.kind] - 1
            where = f"{window.start_s:.6g} to {window.end_s:.6g} s" + (f", and {more:,} more" if more else "")
            lines[window.problem.kind] = f"{window.problem} ({where})"
    return list(lines.values())
