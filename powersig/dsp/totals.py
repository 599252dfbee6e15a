"""Count a trace's samples and find their range, in one pass."""

import math
from dataclasses import dataclass

import numpy as np

from powersig.dsp.half import all_finite, widen
from powersig.errors import InputError
from powersig.trace import Trace


@dataclass
class Totals:
    """`first`, `low` and `high` are over the valid samples, and `longest_segment` counts samples."""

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
            totals.invalid += int(np.count_nonzero(np.isnan(values)))
            totals.overrange += int(np.count_nonzero(np.isinf(values)))
            values = values[np.isfinite(values)]
        if len(values := widen(values)):
            totals.first = float(values[0]) if totals.first is None else totals.first
            totals.low, totals.high = min(totals.low, float(values.min())), max(totals.high, float(values.max()))
    if not totals.samples:
        raise InputError(trace.source, "has no samples in the chosen stretch of time", "Check --start and --end")
    return totals
