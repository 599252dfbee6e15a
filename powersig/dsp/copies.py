"""Slower and shorter copies of a trace. One to keep shows no better health, and no more time, than its original."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby

import numpy as np

from powersig.dsp.front_end import FrontEnd, MeterConditioner, Window, hold_valid
from powersig.dsp.inspection import Checkup, Totals
from powersig.dsp.numerics import all_finite, frames, widen
from powersig.dsp.resample import Resampler
from powersig.trace import Block, Floats, Note, Trace

# Up to here a reading is a mean over its interval, as a meter's is. Above, it has passed an anti-alias filter.
METER_TOP_HZ = 100.0
_STUCK_SAMPLES = 128  # so many equal samples in a row are no chance, even from an 8-bit converter


def is_own_rate(trace: Trace, rate_hz: float) -> bool:
    """Whether a rate is the trace's but for rounding: nobody types 9765625, and polling is never quite on time."""
    return math.isclose(rate_hz, trace.rate_hz, rel_tol=1e-3 if trace.sensor == "probe" else 0.05)


def is_averaged(trace: Trace, rate_hz: float) -> bool:
    """A meter's readings are always averaged, as they may be unevenly spaced."""
    return trace.sensor == "meter" or rate_hz <= METER_TOP_HZ


def _interval_means(pieces: Iterator[Floats], length: float) -> Iterator[Floats]:
    """The mean of each `length` evenly spaced samples. `MeterConditioner` would time each of millions."""
    position = closed = open_count = 0
    open_sum = 0.0
    for samples in pieces:
        numbers = np.arange(closed + 1, (position + len(samples)) / length + 1)
        edges = np.rint(numbers * length).astype(np.intp) - position
        # An interval is closed once a sample lies beyond it, so the first part of a block may be empty.
        edges = np.concatenate([[0], edges[edges < len(samples)]])
        counts = np.diff(edges, append=len(samples))
        sums = np.where(counts, np.add.reduceat(widen(samples), edges, dtype=np.float64), 0)
        sums[0] += open_sum
        counts[0] += open_count
        position, closed = position + len(samples), closed + len(edges) - 1
        open_sum, open_count = float(sums[-1]), int(counts[-1])
        yield sums[:-1] / counts[:-1]
    if open_count > length / 2:
        yield np.array([open_sum / open_count])


def _decimate(trace: Trace, rate_hz: float, blocks: Iterator[Block]) -> Iterator[Block]:
    for segment, group in groupby(blocks, key=lambda block: block.segment):
        first, sent = next(group), 0
        for samples in filter(len, _decimate_segment(trace, rate_hz, chain([first], group))):
            yield Block(samples, first.start_s + sent / rate_hz, segment)
            sent += len(samples)


def _decimate_segment(trace: Trace, rate_hz: float, blocks: Iterator[Block]) -> Iterator[Floats]:
    if trace.sensor == "meter":
        bins = MeterConditioner(trace, FrontEnd("meter", rate_hz))
        yield from map(bins.push, blocks)
        yield bins.finish()
        return
    filled = (block.samples if all_finite(block.samples) else hold_valid(block.samples) for block in blocks)
    if is_averaged(trace, rate_hz):
        yield from _interval_means(filled, max(trace.rate_hz / rate_hz, 1))
    else:
        resampler = Resampler(trace.rate_hz, rate_hz)
        yield from map(resampler.push, filled)
        yield resampler.finish()


def decimated(trace: Trace, rates_hz: Sequence[float | None]) -> list[Trace]:
    """One trace for each rate, where None leaves the samples as they are. Each can be read only once.

    What one copy has read and another has not is kept, so read them abreast. A probe's invalid samples are filled in
    before filtering, and clipping does not survive it: judge health on the unchanged copy.
    """
    source, queues = trace.blocks(), [deque[Block]() for _ in rates_hz]

    def shared(own: deque[Block]) -> Iterator[Block]:
        """`itertools.tee` would hold on to dozens of blocks that all have read."""
        while True:
            while own:
                yield own.popleft()
            if (block := next(source, None)) is None:
                return
            for queue in queues:
                queue.append(block)

    def copy(rate_hz: float | None, blocks: Iterator[Block]) -> Trace:
        if not rate_hz or (is_own_rate(trace, rate_hz) and not is_averaged(trace, rate_hz)):
            rate_hz = trace.rate_hz
        else:
            blocks = _decimate(trace, rate_hz, blocks)
        return replace(trace, rate_hz=rate_hz, read=lambda _: blocks, start_s=0.0, end_s=math.inf)

    return list(map(copy, rates_hz, map(shared, queues)))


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
    hidden = tuple(each for each in checkup.troubled if each.problem and each.problem.kind in ("clipped", "flat"))
    remarks = [f"in the original, {line}" for line in Checkup(hidden).problems().values()]
    if lost := totals.invalid_samples + totals.overrange_samples:
        fate = "left out of the means" if not is_probe else "marked in proportion" if is_marked else "bridged"
        remarks.append(f"the original's {lost:,} invalid or over-range samples are {fate}")
    made_hz = rate_hz if is_averaged(trace, rate_hz) else Resampler(trace.rate_hz, rate_hz).rate_hz

    def read(_: float) -> Iterator[Block]:
        faults = _FaultMarker(trace, totals, made_hz, hidden)
        watched = replace(trace, read=lambda _: map(faults.watch, trace.blocks())) if is_probe and is_marked else trace
        return map(faults.mark, decimated(watched, [made_hz])[0].blocks())

    origin = f"{trace.origin}, resampled from {trace.rate_hz:.10g} S/s"
    copy = replace(trace, rate_hz=made_hz, read=read, start_s=0.0, end_s=math.inf, origin=origin)
    return copy.noting(*(Note("lost-samples", text) if is_probe and not is_marked else text for text in remarks))


class _FaultMarker:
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
            overrange |= (samples == self._totals.min) | (samples == self._totals.max)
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
