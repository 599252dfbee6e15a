"""A shorter or slower copy of a trace that shows no better health, and no more time, than its original."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from powersig.dsp.checkup import Checkup
from powersig.dsp.decimation import decimated, is_averaged
from powersig.dsp.front_end import Window
from powersig.dsp.half import all_finite
from powersig.dsp.resample import Resampler
from powersig.dsp.spectrum import frames
from powersig.dsp.totals import Totals
from powersig.trace import Block, Note, Trace

_STUCK_SAMPLES = 128  # so many equal samples in a row are no chance, even from an 8-bit converter


def trimmed(trace: Trace, totals: Totals) -> Trace:
    """Say so if the trace's stretch is not all of it, and drop the notes on what comes after that stretch."""
    has_more = trace.end_s < math.inf and any(replace(trace, start_s=trace.end_s, end_s=math.inf).blocks())
    if not has_more and not (trace.start_s and totals.start_s):
        return trace
    later = [
        each for each in trace.notes if has_more and (each.kind == "cut-short" or (each.start_s or 0) >= trace.end_s)
    ]
    stretch = f"{totals.start_s:.6g} to {totals.end_s:.6g} s"
    return replace(
        trace,
        origin=f"{trace.origin}, {stretch}",
        notes=tuple(each for each in trace.notes if each not in later),
        warnings=tuple(text for text in trace.warnings if all(text != each.detail for each in later)),
    ).noting(Note("trimmed", f"holds only {stretch} of a longer recording"))


def resampled(trace: Trace, totals: Totals, rate_hz: float, checkup: Checkup, *, is_marked: bool) -> Trace:
    """Decimate a trace, as often as it is read.

    Filtering hides a probe's invalid, clipped and stuck samples. A copy that `is_marked` gets as large a share of
    invalid and over-range samples at the same times. Any other gets a note.
    """
    is_probe = trace.sensor == "probe"
    hidden = Checkup(
        tuple(each for each in checkup.troubled if each.problem and each.problem.kind in ("clipped", "flat"))
    )
    remarks = [f"in the original, {line}" for line in hidden.problems().values()]
    if lost := totals.invalid + totals.overrange:
        fate = "left out of the means" if not is_probe else "marked in proportion" if is_marked else "bridged"
        remarks.append(f"the original's {lost:,} invalid or over-range samples are {fate}")
    made_hz = rate_hz if is_averaged(trace, rate_hz) else Resampler(trace.rate_hz, rate_hz).rate_hz

    def read(_: float) -> Iterator[Block]:
        faults = _Faults(trace, totals, made_hz, hidden.troubled)
        watched = replace(trace, read=lambda _: map(faults.watch, trace.blocks())) if is_probe and is_marked else trace
        return map(faults.mark, decimated(watched, [made_hz])[0].blocks())

    origin = f"{trace.origin}, resampled from {trace.rate_hz:.10g} S/s"
    copy = replace(trace, rate_hz=made_hz, read=read, start_s=0.0, end_s=math.inf, origin=origin)
    return copy.noting(*(Note("lost-samples", text) if is_probe and not is_marked else text for text in remarks))


class _Faults:
    """Watches the blocks that go into a decimator, and marks those that come out."""

    def __init__(self, trace: Trace, totals: Totals, rate_hz: float, hidden: Sequence[Window]) -> None:
        self._trace, self._totals, self._rate_hz, self._hidden = trace, totals, rate_hz, hidden
        # Over-range samples, then invalid ones: how many were seen, and the times that are still to be marked.
        self._counts, self._due_s = [0, 0], [np.empty(0), np.empty(0)]

    def watch(self, block: Block) -> Block:
        samples, end_s = block.samples, self._trace.end_of(block)
        kinds = {w.problem.kind for w in self._hidden if w.problem and w.start_s < end_s and block.start_s < w.end_s}
        if not kinds and all_finite(samples):
            return block
        overrange, invalid = np.isinf(samples), np.isnan(samples)
        if "clipped" in kinds:
            overrange |= (samples == self._totals.low) | (samples == self._totals.high)
        if "flat" in kinds:
            runs = frames(samples, _STUCK_SAMPLES)
            is_stuck = (runs == runs[:, :1]).all(axis=1) & np.isfinite(runs[:, 0])
            invalid[: runs.size] |= np.repeat(is_stuck, runs.shape[1])
        for kind, places in enumerate(map(np.flatnonzero, (overrange, invalid))):
            # One mark is owed for the first fault, and another each time that the faults add up to one more output.
            owed = np.ceil((self._counts[kind] + np.arange(len(places) + 1)) * self._rate_hz / self._trace.rate_hz)
            times_s = block.start_s + (places[np.diff(owed) > 0] + 0.5) / self._trace.rate_hz
            self._due_s[kind] = np.append(self._due_s[kind], times_s)
            self._counts[kind] += len(places)
        return block

    def mark(self, block: Block) -> Block:
        with np.errstate(over="ignore"):
            samples = block.samples.astype(np.float32)
        for kind, value in enumerate((np.inf, np.nan)):
            places = ((self._due_s[kind] - block.start_s) * self._rate_hz).astype(np.int64)
            samples[places[places < len(samples)].clip(0)] = value
            self._due_s[kind] = self._due_s[kind][places >= len(samples)]
        return Block(samples, block.start_s, block.segment)
