"""Say what is in a recording, and what would keep it from being judged."""

import os
from dataclasses import dataclass, fields

from powersig.dsp.checkup import check_up
from powersig.dsp.totals import add_up
from powersig.errors import InputError
from powersig.features.meter import METER
from powersig.features.survey import SURVEY
from powersig.formats import open_trace
from powersig.trace import Coupling, Evidence, Note, ReadOptions, Sensor, Trace

Recording = Trace | str | os.PathLike[str]


@dataclass(frozen=True)
class Inspection:
    """One channel of a recording. `first`, `min` and `max` are over the valid samples, and None if there are none.

    `samples` counts time points, valid or not. `duration_s` includes any gaps. `problems` holds the kinds of the
    health problems, which `warnings` describes after those from reading the file, and before any hum that was removed.
    `devices` names this channel's `device`, and then the source's others.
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


def inspect(
    recording: Recording, *, plot: str | os.PathLike[str] | None = None, options: ReadOptions | None = None
) -> Inspection:
    """Describe a recording in constant memory. `plot` names a picture of its waveform, envelope and spectrum."""
    trace = open_recording(recording, options, out=plot)
    totals, needs = add_up(trace), SURVEY if trace.sensor == "probe" else METER
    checkup = check_up(trace, totals, needs.front_end, needs.window_s)
    if plot is not None:
        from powersig.report.figures import save_figure
        from powersig.report.inspect_plot import plot_trace
        from powersig.report.overview import overview_of

        save_figure(plot_trace(trace, overview_of(trace, (totals.start_s, totals.end_s), totals.longest_segment)), plot)
    described = trace.noting(*checkup.problems().values(), *checkup.hum)
    return Inspection(
        **{field.name: getattr(described, field.name) for field in fields(Inspection) if field.name in vars(trace)},
        samples=totals.samples,
        duration_s=totals.end_s - totals.start_s,
        segments=totals.segments,
        uneven=totals.uneven,
        first=totals.first,
        min=None if totals.first is None else totals.low,
        max=None if totals.first is None else totals.high,
        invalid_samples=totals.invalid,
        overrange_samples=totals.overrange,
        problems=tuple(checkup.problems()),
        devices=tuple(filter(None, [trace.device, *(name for note in trace.notes for name in note.devices)])),
    )


def open_recording(recording: Recording, options: ReadOptions | None, *, out: str | os.PathLike[str] | None) -> Trace:
    """Open a file, unless it is the one about to be written. A trace is taken as it is."""
    source = recording.source if isinstance(recording, Trace) else recording
    if out is not None and os.path.realpath(out) == os.path.realpath(source):
        raise InputError(out, "is the input", "Write to another file")
    return recording if isinstance(recording, Trace) else open_trace(recording, options or ReadOptions())
