"""Say what is in a recording, and what would keep it from being judged."""

import os

from powersig.dsp.health import add_up
from powersig.errors import InputError
from powersig.features.inspection import Inspection, describe
from powersig.formats import open_trace
from powersig.trace import ReadOptions, Trace

Recording = Trace | str | os.PathLike[str]


def inspect(
    recording: Recording, *, plot: str | os.PathLike[str] | None = None, options: ReadOptions | None = None
) -> Inspection:
    """Describe a recording in constant memory. `plot` names a picture of its waveform, envelope and spectrum."""
    trace = open_recording(recording, options, out=plot)
    totals = add_up(trace)
    found = describe(trace, totals)
    if plot is not None:
        from powersig.report.figures import save_figure
        from powersig.report.trace_plots import overview_of, plot_trace

        save_figure(plot_trace(trace, overview_of(trace, (totals.start_s, totals.end_s), totals.longest_segment)), plot)
    return found


def open_recording(recording: Recording, options: ReadOptions | None, *, out: str | os.PathLike[str] | None) -> Trace:
    """Open a file, unless it is the one about to be written. A trace is taken as it is."""
    source = recording.source if isinstance(recording, Trace) else recording
    if out is not None and os.path.realpath(out) == os.path.realpath(source):
        raise InputError(out, "is the input", "Write to another file")
    return recording if isinstance(recording, Trace) else open_trace(recording, options or ReadOptions())
