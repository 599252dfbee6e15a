"""The one route from an entry to the windows of its devices. `extraction` adds the cache and many files at a time."""

import math
from dataclasses import replace
from pathlib import Path

from powersig.corpus.records import Entry, Recording
from powersig.features.extract import Extractor, Windowing
from powersig.formats import open_trace, open_traces
from powersig.formats.registry import with_options
from powersig.trace import PROBE_MIN_RATE_HZ, Note, ReadOptions, Trace


def open_entry(entry: Entry, folder: Path) -> Trace:
    """Open an entry's chosen device, or else its first. A relative path counts from `folder`."""
    if isinstance(entry.recording, Trace):
        return entry.recording
    return _as_listed(open_trace(_path(entry.recording, folder), entry.options), entry)


def open_devices(entry: Entry, folder: Path) -> list[Trace]:
    """Open every device of an entry, unless its options choose one."""
    if isinstance(entry.recording, Trace):
        return [entry.recording]
    traces = open_traces(_path(entry.recording, folder), entry.options)
    if entry.device and len(traces) > 1:
        # The manifest names one of the file's devices, or else the machine that they are in.
        if own := [trace for trace in traces if trace.device == entry.device]:
            others = tuple(trace.device for trace in traces if trace not in own)
            note = Note("left-out", f"holds {len(traces)} devices; reading only {entry.device}", devices=others)
            return [_as_listed(own[0].noting(note), entry)]
        return [_as_listed(trace, replace(entry, device=f"{entry.device} {trace.device}")) for trace in traces]
    return [_as_listed(trace, entry) for trace in traces]


def as_meter(trace: Trace) -> Trace:
    """A Hall sensor or a shunt reads in amperes or volts, like a probe, and is too slow to be one."""
    return replace(trace, sensor="meter") if trace.rate_hz < PROBE_MIN_RATE_HZ else trace


def with_stretch(trace: Trace, start_s: float | None, end_s: float | None) -> Trace:
    """Note that the user chose a stretch, if they did."""
    if not start_s and end_s is None:
        return trace
    stretch = f"from {start_s or 0:g} s to " + ("the end" if end_s is None else f"{end_s:g} s")
    detail = f"only the stretch {stretch} was examined, and the verdict says nothing of the rest"
    return replace(trace, notes=(*trace.notes, Note("trimmed", detail)))


def as_asked(trace: Trace, options: ReadOptions) -> Trace:
    """Apply the options to a trace that is open already. They can only narrow its stretch."""
    if options == ReadOptions():
        return trace
    start_s = max(trace.start_s, options.start_s or 0)
    end_s = min(trace.end_s, math.inf if options.end_s is None else options.end_s)
    return replace(with_options(trace, options), start_s=start_s, end_s=end_s)


def record(entry: Entry, trace: Trace, windowing: Windowing) -> Recording:
    """All the windows of one of an entry's devices."""
    extractor = Extractor(trace, windowing)
    windows = tuple(extractor)
    notes = trace.notes_within(windows[-1].end_s + (windowing.hop_s or windowing.feature_set.window_s))
    evidence = entry.evidence or trace.evidence
    return Recording(entry.source, entry.tags, windows, evidence, extractor.warnings, trace.sensor, notes)


def _path(name: str, folder: Path) -> str | Path:
    return name if folder == Path.cwd() else folder / name


def _as_listed(trace: Trace, entry: Entry) -> Trace:
    listed = replace(trace, source=entry.source, device=entry.device or trace.device)
    return with_stretch(listed, entry.options.start_s, entry.options.end_s)
