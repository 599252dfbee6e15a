"""Write a compact copy of a recording, or a WAV file to listen to."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from powersig.dsp.front_end import FrontEnd, Window
from powersig.dsp.half import all_finite
from powersig.dsp.meter import MeterConditioner
from powersig.dsp.resample import Resampler
from powersig.dsp.spectrum import frames
from powersig.errors import InputError
from powersig.features.survey import SURVEY
from powersig.formats import check_suffix, write_trace
from powersig.trace import Block, Evidence, Floats, ReadOptions, Trace, format_rate
from powersig.workflows.inspect import Recording, Totals, add_up, describe_problems, open_recording, troubled_windows

_AUDIO_RATE_HZ = 48_000.0
_SLOWEST_AUDIO_HZ = 1000.0
_STUCK_SAMPLES = 128
# The filter's length grows with the ratio of the rates.
_MAX_RATIO = 20_000


@dataclass(frozen=True)
class Conversion:
    """What was written. `origin` is stored in the copy."""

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


def convert(
    recording: Recording,
    out: str | os.PathLike[str],
    *,
    to_rate_hz: float | None = None,
    options: ReadOptions | None = None,
) -> Conversion:
    """Copy one channel to .npz, .npy, .csv, .csv.gz or .wav, in constant memory.

    By default a probe is decimated to 200 kS/s, or to 48 kS/s for WAV, and anything slower is copied as it is.
    Filtering would hide clipping and a stuck sensor, so the copy marks such samples as over range or invalid.
    """
    is_audio = check_suffix(out) == ".wav"
    trace = open_recording(recording, options, out=out)
    totals = add_up(trace)
    rate_hz = _choose_rate(trace, totals, to_rate_hz, is_audio=is_audio)
    origin = trace.origin or Path(trace.source).name
    if trace.start_s or trace.end_s < math.inf:
        origin += f", {totals.start_s:.6g} to {totals.end_s:.6g} s"
    copy = replace(trace, origin=origin)
    if rate_hz is not None:
        copy = _resampled(trace, totals, rate_hz, is_audio=is_audio)
        copy = replace(copy, origin=f"{origin}, resampled from {trace.rate_hz:.10g} S/s")
    written = write_trace(copy, out)
    return Conversion(
        source=trace.source,
        out=os.fspath(out),
        origin=written.origin,
        source_rate_hz=trace.rate_hz,
        rate_hz=written.rate_hz,
        samples=written.samples,
        segments=len(written.segments),
        unit=written.unit,
        evidence=written.evidence,
        size_bytes=Path(out).stat().st_size,
        warnings=written.warnings,
    )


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
    ratio = trace.rate_hz / wanted_hz
    if totals.longest_segment < ratio or (trace.sensor == "probe" and ratio > _MAX_RATIO):
        cause = f"is too short or too fast, at {own}, to resample to {format_rate(wanted_hz)}"
        raise InputError(trace.source, cause, f"Give a higher --to-rate; {trace.rate_hz:.6g} copies every sample")
    return wanted_hz


def _resampled(trace: Trace, totals: Totals, rate_hz: float, *, is_audio: bool) -> Trace:
    is_filtered = trace.sensor == "probe"
    hidden = [
        window
        for window in (troubled_windows(trace, totals) if is_filtered else ())
        if window.problem and window.problem.kind in ("clipped", "flat")
    ]
    warnings = [f"in the original, {line}" for line in describe_problems(hidden)]
    if lost := totals.invalid + totals.overrange:
        fate = "left out of the means" if not is_filtered else "bridged" if is_audio else "marked in proportion"
        warnings.append(f"the original's {lost:,} invalid or over-range samples are {fate}")

    def read(_: float) -> Iterator[Block]:
        for segment, blocks in groupby(trace.blocks(), key=lambda block: block.segment):
            stage = _Decimator(trace, totals, rate_hz, hidden, is_marked=not is_audio) if is_filtered else None
            yield from _segment(blocks, stage or MeterConditioner(trace, FrontEnd("meter", rate_hz)), segment)

    made_hz = Resampler(trace.rate_hz, rate_hz).rate_hz if is_filtered else rate_hz
    notes = (*trace.warnings, *warnings)
    return replace(trace, rate_hz=made_hz, read=read, start_s=0.0, end_s=math.inf, warnings=notes)


def _segment(blocks: Iterator[Block], stage: "_Decimator | MeterConditioner", segment: int) -> Iterator[Block]:
    block: Block | None = next(blocks)
    origin_s, count = block.start_s if block else 0.0, 0
    while True:
        with np.errstate(all="ignore"):
            samples = (stage.push(block) if block else stage.finish()).astype(np.float32)
        if len(samples):
            yield Block(samples, origin_s + count / stage.rate_hz, segment)
        if block is None:
            return
        block, count = next(blocks, None), count + len(samples)


class _Decimator:
    """Resamples one segment, and gives the output the same shares of invalid and over-range samples as the input."""

    def __init__(
        self, trace: Trace, totals: Totals, rate_hz: float, hidden: Sequence[Window], *, is_marked: bool
    ) -> None:
        self._resampler = Resampler(trace.rate_hz, rate_hz)
        self.rate_hz = self._resampler.rate_hz
        self._trace, self._totals, self._hidden, self._is_marked = trace, totals, hidden, is_marked
        self._last = totals.first or 0.0
        self._received = self._sent = 0
        self._faults = {"invalid": 0, "overrange": 0}
        self._marks = {kind: np.empty(0, np.int64) for kind in self._faults}

    def push(self, block: Block) -> Floats:
        samples = block.samples
        if self._is_marked:
            self._find_faults(block)
        if not all_finite(samples):
            latest = np.maximum.accumulate(np.where(np.isfinite(samples), np.arange(len(samples)), -1))
            samples = np.where(latest < 0, samples.dtype.type(self._last), samples[latest])
        self._last, self._received = float(samples[-1]), self._received + len(samples)
        return self._marked(self._resampler.push(samples))

    def finish(self) -> Floats:
        return self._marked(self._resampler.finish())

    def _find_faults(self, block: Block) -> None:
        samples, end_s = block.samples, block.start_s + len(block.samples) / self._trace.rate_hz
        kinds = {w.problem.kind for w in self._hidden if w.problem and w.start_s < end_s and block.start_s < w.end_s}
        if not kinds and all_finite(samples):
            return
        invalid, overrange = np.isnan(samples), np.isinf(samples)
        if "clipped" in kinds:
            overrange |= (samples == self._totals.low) | (samples == self._totals.high)
        if "flat" in kinds:
            runs = frames(samples, _STUCK_SAMPLES)
            invalid[: runs.size] |= np.repeat(
                (runs == runs[:, :1]).all(axis=1) & np.isfinite(runs[:, 0]), runs.shape[1]
            )
        self._note("invalid", invalid)
        self._note("overrange", overrange)

    def _note(self, kind: str, is_faulty: NDArray[np.bool_]) -> None:
        """Mark an output for the first fault, and another each time that the faults add up to one more."""
        share, places = self.rate_hz / self._trace.rate_hz, np.flatnonzero(is_faulty) + self._received
        owed = np.ceil((self._faults[kind] + np.arange(len(places) + 1)) * share)
        self._marks[kind] = np.append(self._marks[kind], (places[np.diff(owed) > 0] * share).astype(np.int64))
        self._faults[kind] += len(places)

    def _marked(self, samples: Floats) -> Floats:
        samples = samples.copy()
        for kind, mark in (("overrange", np.inf), ("invalid", np.nan)):
            is_due = self._marks[kind] < self._sent + len(samples)
            samples[np.maximum(self._marks[kind][is_due] - self._sent, 0)] = mark
            self._marks[kind] = self._marks[kind][~is_due]
        self._sent += len(samples)
        return samples
