"""What is in a whole recording, and what would keep its features from being computed."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, fields

import numpy as np

from powersig.dsp import health
from powersig.dsp.front_end import FrontEnd, SlidingWindows, Window
from powersig.dsp.mains import HUM_NOTES
from powersig.dsp.numerics import all_finite, widen
from powersig.errors import InputError
from powersig.trace import Coupling, Evidence, Note, Sensor, Trace

# The rate and the window of the `survey` and `meter` features.
CHECKED_AT = {"probe": (200_000.0, 5.0), "meter": (1.0, 60.0)}


@dataclass(frozen=True)
class Inspection:
    """One channel of a recording. `first`, `min` and `max` are over the valid samples, and None if there are none.

    `samples` counts time points, valid or not. `duration_s` includes any gaps. `problems` holds the kinds of the
    health problems, which `warnings` describes after those from reading the file, and before any hum that was removed.
    `devices` names this channel's `device`, and then the source's others. Those that were read too are in `others`, and
    `warnings` covers them all.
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
    device: str = ""
    devices: tuple[str, ...] = ()
    started: str | None = None
    notes: tuple[Note, ...] = ()
    others: tuple["Inspection", ...] = ()


@dataclass
class Totals:
    """What one pass over the samples gives of an `Inspection`. `longest_segment` counts samples."""

    samples: int = 0
    invalid_samples: int = 0
    overrange_samples: int = 0
    segments: int = 0
    longest_segment: int = 0
    uneven: bool = False
    start_s: float = 0.0
    end_s: float = 0.0
    first: float | None = None
    min: float = np.inf
    max: float = -np.inf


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
        totals.end_s = trace.end_of(block)
        if not all_finite(values):
            totals.invalid_samples += int(np.count_nonzero(np.isnan(values)))
            totals.overrange_samples += int(np.count_nonzero(np.isinf(values)))
            values = values[np.isfinite(values)]
        if len(values := widen(values)):
            totals.first = float(values[0]) if totals.first is None else totals.first
            totals.min, totals.max = min(totals.min, float(values.min())), max(totals.max, float(values.max()))
    if not totals.samples:
        raise InputError(trace.source, "has no samples in the chosen stretch of time", "Check --start and --end")
    return totals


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


@np.errstate(all="ignore")
def checkup_of(trace: Trace, totals: Totals) -> Checkup:
    """Check each window as `classify` would, or the trace as a whole if no window fits."""
    (rate_hz, window_s), longest_s = CHECKED_AT[trace.sensor], totals.longest_segment / trace.rate_hz
    windows = SlidingWindows(trace, FrontEnd(trace.sensor, rate_hz), window_s=window_s, cover_end=True)
    troubled, hums = [], Counter[str]()
    if windows.refusal or longest_s < window_s / 2:
        problem = windows.refusal or health.check_length(longest_s, window_s, beside_gap=totals.segments > 1)
        troubled.append(Window(totals.start_s, totals.end_s, problem=problem))
    else:
        for each in windows:
            if each.problem:
                troubled.append(Window(each.start_s, each.end_s, problem=each.problem))
            else:
                hums.update(note for note in each.notes if note in HUM_NOTES.values())
    if windows.refusal or longest_s < window_s:
        problems = [*(window.problem for window in troubled), *_whole_problems(trace, totals)]
        troubled = [Window(totals.start_s, totals.end_s, problem=each) for each in problems if each]
    return Checkup(tuple(troubled), tuple(f"{n:,} window{'s' * (n != 1)}: {hum}" for hum, n in hums.items()))


def _whole_problems(trace: Trace, totals: Totals) -> Iterator[health.Problem | None]:
    """Whoever made a trial capture that is too short wants to know whether the next one will be any good."""
    yield health.check_invalid(totals.invalid_samples / totals.samples, trace.sensor)
    head = next(trace.blocks()).samples
    if len(head := widen(head[np.isfinite(head)])) > 1:
        yield health.check_flat(np.array([[totals.min, totals.max]]))
        if trace.sensor == "probe":
            yield health.check_clipping(head, totals.overrange_samples / totals.samples)


def describe(trace: Trace, totals: Totals) -> Inspection:
    checkup = checkup_of(trace, totals)
    known = vars(trace.noting(*checkup.problems().values(), *checkup.hum)) | vars(totals)
    known |= {"min": None, "max": None} if totals.first is None else {}
    known |= {"duration_s": totals.end_s - totals.start_s, "problems": tuple(checkup.problems())}
    known["devices"] = tuple(filter(None, [trace.device, *(name for note in trace.notes for name in note.devices)]))
    return Inspection(**{field.name: known[field.name] for field in fields(Inspection) if field.name in known})
