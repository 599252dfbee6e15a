"""Write a compact copy of a recording, or a WAV file to listen to."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from powersig.dsp.copies import resampled, trimmed
from powersig.dsp.inspection import Checkup, Totals, add_up, checkup_of
from powersig.errors import InputError
from powersig.features.survey import SURVEY
from powersig.formats.channels import left_out
from powersig.formats.own import check_suffix, write_traces
from powersig.trace import Evidence, Note, Trace, format_rate

_AUDIO_RATE_HZ = 48_000.0
_SLOWEST_AUDIO_HZ = 1000.0


@dataclass(frozen=True)
class Conversion:
    """What was written. `origin`, `started`, `device` and `notes` are stored in the copy.

    Of several `devices`, `samples` and `segments` count all, and the other fields are those of the first.
    """

    source: str
    out: str
    origin: str
    source_rate_hz: float
    rate_hz: float
    samples: int
    segments: int
    unit: str
    evidence: Evidence
    size_bytes: int
    warnings: tuple[str, ...]
    started: str | None = None
    device: str = ""
    notes: tuple[Note, ...] = ()
    devices: tuple[str, ...] = ()


def write_copy(
    traces: Sequence[Trace], out: str | os.PathLike[str], to_rate_hz: float | None, *, is_audio: bool
) -> Conversion:
    """Without a rate, a probe gets that of the survey features or of audio, and anything slower keeps its own."""
    first = traces[0]
    if check_suffix(out) != ".npz" and not any(each.sensor == "meter" or "GPU" in each.device for each in traces):
        # An oscilloscope's other channels are seldom GPUs.
        traces = [first.noting(*left_out([each.device for each in traces[1:]]))]
    written = write_traces([_copy_of(trace, to_rate_hz, is_audio=is_audio) for trace in traces], out)
    found: dict[str, Any] = vars(written[0]) | {
        "source": first.source,
        "source_rate_hz": first.rate_hz,
        "samples": sum(each.samples for each in written),
        "segments": sum(len(each.segments) for each in written),
        "warnings": tuple(dict.fromkeys(warning for each in written for warning in each.warnings)),
        "devices": tuple(each.device for each in written),
    }
    found |= {"out": os.fspath(out), "size_bytes": Path(out).stat().st_size}
    return Conversion(**{field.name: found[field.name] for field in fields(Conversion)})


def _copy_of(trace: Trace, to_rate_hz: float | None, *, is_audio: bool) -> Trace:
    totals = add_up(trace)
    rate_hz = _choose_rate(trace, totals, to_rate_hz, is_audio=is_audio)
    copy = trimmed(replace(trace, origin=trace.origin or Path(trace.source).name), totals)
    if rate_hz is None:
        return copy
    checkup = checkup_of(trace, totals) if trace.sensor == "probe" else Checkup(())
    return resampled(copy, totals, rate_hz, checkup, is_marked=not is_audio)


def _choose_rate(trace: Trace, totals: Totals, wanted_hz: float | None, *, is_audio: bool) -> float | None:
    """Give the rate to resample to, or None for a plain copy."""
    own = format_rate(trace.rate_hz)
    if wanted_hz is None:
        usual_hz = _AUDIO_RATE_HZ if is_audio else SURVEY.front_end.rate_hz
        wanted_hz = min(usual_hz, trace.rate_hz) if is_audio or trace.sensor == "probe" else trace.rate_hz
    elif not 0 < wanted_hz <= trace.rate_hz * 1.001:
        raise InputError("--to-rate", f"{wanted_hz:g} is not between 0 and the recording's {own}", "Give a lower rate")
    if is_audio and wanted_hz < _SLOWEST_AUDIO_HZ:
        raise InputError(trace.source, f"is too slow to hear at {format_rate(wanted_hz)}", "Write .npz or .csv instead")
    if math.isclose(wanted_hz, trace.rate_hz, rel_tol=1e-3) and not (is_audio and totals.uneven):
        return None
    if totals.longest_segment < trace.rate_hz / wanted_hz:
        cause = f"is too short, at {own}, to resample to {format_rate(wanted_hz)}"
        raise InputError(trace.source, cause, f"Give a higher --to-rate; {trace.rate_hz:.6g} copies every sample")
    return wanted_hz
