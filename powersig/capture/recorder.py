"""Write a live source to a file for each device, and say what went wrong with the samples on the way."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from powersig import __version__
from powersig.capture.source import Source, utc_text
from powersig.dsp.half import all_finite
from powersig.errors import InputError
from powersig.formats.psrec_writer import RecordingWriter
from powersig.trace import Block, Note, Trace


@dataclass
class Tally:
    """What was written. `lost_s` is the time within its `gaps`, and `error` what ended it early."""

    started: str = ""
    samples: int = 0
    seconds: float = 0.0
    gaps: int = 0
    lost_s: float = 0.0
    overrange_samples: int = 0
    invalid_samples: int = 0
    size_bytes: int = 0
    error: InputError | None = None

    def warnings(self) -> list[str]:
        found = [f"the samples break off {self.gaps} times, and {self.lost_s:.3g} s are lost"] if self.gaps else []
        found += [f"{self.overrange_samples:,} samples were over range"] if self.overrange_samples else []
        found += [f"{self.invalid_samples:,} readings failed"] if self.invalid_samples else []
        return found + ([f"the recording ended early: {self.error.cause}"] if self.error else [])


class _File:
    """One device's recording, which appears with its first block."""

    def __init__(self, path: Path, trace: Trace, notes: Mapping[str, Any]) -> None:
        self._path, self._trace, self._notes = path, trace, notes
        self._writer: RecordingWriter | None = None
        self._segment = 0
        self.tally = Tally()

    def append(self, block: Block, began: float) -> None:
        tally = self.tally
        if self._writer is None:
            tally.started = utc_text(began + self._trace.offset_s)
            trace = replace(self._trace, started=tally.started, offset_s=0.0)
            self._writer = RecordingWriter(self._path, trace, {**self._notes, "started": tally.started})
        try:
            self._writer.append(block)
        except OSError as error:
            mend = "Free some space; the samples up to here can be read"
            raise InputError(self._path, f"cannot be written ({error.strerror})", mend) from error
        if block.segment != self._segment:
            self._segment, tally.gaps = block.segment, tally.gaps + 1
            tally.lost_s += max(block.start_s - tally.seconds, 0)
        if not all_finite(block.samples):
            tally.overrange_samples += int(np.isinf(block.samples).sum())
            tally.invalid_samples += int(np.isnan(block.samples).sum())
        tally.samples, tally.seconds = tally.samples + len(block.samples), self._trace.end_of(block)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close({"samples": self.tally.samples, "warnings": self.tally.warnings()})
            self.tally.size_bytes = self._writer.size_bytes


def record_source(
    source: Source, paths: Sequence[Path], notes: Mapping[str, Any], goes_on: Callable[[Tally], bool]
) -> list[Tally]:
    """Write each device to its path until the source ends or `goes_on`, which is asked after each block, says no.

    Once there are samples, a failing source, a full disk and Ctrl-C all leave sound files with all that came before.
    """
    files = [
        _File(path, _among(trace, source.traces), {"powersig_version": __version__, **notes, "instrument": instrument})
        for path, trace, instrument in zip(paths, source.traces, source.instruments, strict=True)
    ]
    began: float | None = None
    with ExitStack() as stack:
        for file in files:
            stack.callback(file.close)
        try:
            for place, item in stack.enter_context(closing(source.stream())):
                began = began or source.began(place, item)
                if isinstance(item, InputError):
                    files[place].tally.error = item
                    continue
                files[place].append(item, began)
                if not goes_on(files[place].tally):
                    break
        except InputError as error:
            if not any(file.tally.samples for file in files):
                raise
            for file in files:
                file.tally.error = file.tally.error or error
    if not any(file.tally.samples for file in files):
        raise InputError(source.traces[0].source, "gave no samples", "Check the source and --seconds")
    return [file.tally for file in files]


def _among(trace: Trace, traces: Sequence[Trace]) -> Trace:
    """Note the other devices, so that an audit of this one's file alone does not pass for one of the node."""
    others = tuple(each.device for each in traces if each is not trace)
    detail = f"holds {trace.device} alone; {', '.join(others)} went into files beside it"
    return trace.noting(Note("left-out", detail, devices=others)) if others else trace
