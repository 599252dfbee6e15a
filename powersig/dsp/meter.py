"""The front end for power meters: average the readings into an even grid, and check each window."""

import numpy as np

from powersig.dsp import health
from powersig.dsp.front_end import FrontEnd, Window
from powersig.trace import Block, Floats, Trace


class MeterConditioner:
    """A `Conditioner` for one segment of a meter log, evenly spaced or not.

    A bin is the mean of its valid readings, or NaN if it has only invalid ones. A bin with none repeats the last.
    """

    def __init__(self, trace: Trace, front_end: FrontEnd) -> None:
        self._raw_rate_hz = trace.rate_hz
        self.rate_hz = front_end.rate_hz
        self._origin_s: float | None = None
        self._open_bin = 0
        self._sum = self._count = 0.0

    def push(self, block: Block) -> Floats:
        if self._origin_s is None:
            # Half a step early, so that jitter in the polling does not move readings between bins.
            self._origin_s = block.start_s - 0.5 / max(self._raw_rate_hz, self.rate_hz)
        times_s = block.times_s
        if times_s is None:
            times_s = block.start_s + np.arange(len(block.samples)) / self._raw_rate_hz
        bins = np.maximum(((times_s - self._origin_s) * self.rate_hz).astype(np.int64) - self._open_bin, 0)
        valid = np.isfinite(block.samples)
        sums, counts = np.bincount(bins, np.where(valid, block.samples, 0)), np.bincount(bins, valid)
        sums[0] += self._sum
        counts[0] += self._count
        means = np.divide(sums, counts, out=np.full(len(sums), np.nan), where=counts > 0)
        latest = np.maximum.accumulate(np.where(np.bincount(bins) > 0, np.arange(len(sums)), 0))
        self._open_bin += len(sums) - 1
        self._sum, self._count = float(sums[-1]), float(counts[-1])
        return np.asarray(means[latest][:-1])

    def finish(self) -> Floats:
        return np.array([self._sum / self._count if self._count else np.nan])

    def window(self, samples: Floats, first: int, start_s: float) -> Window:
        end_s = start_s + len(samples) / self.rate_hz
        valid = ~np.isnan(samples)
        problem = health.check_invalid(1 - float(valid.mean()), "meter") or health.check_flat(samples[valid][None])
        if problem:
            return Window(start_s, end_s, problem=problem)
        if valid.all():
            return Window(start_s, end_s, samples, self.rate_hz)
        bridged = np.interp(np.arange(len(samples)), np.flatnonzero(valid), samples[valid])
        return Window(start_s, end_s, bridged, self.rate_hz, notes=("invalid readings were interpolated",))
