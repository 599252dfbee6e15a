"""The front end for power meters: average the readings into an even grid, and check each window."""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from powersig.dsp import health
from powersig.dsp.backlog import Backlog
from powersig.dsp.front_end import FrontEnd, Window
from powersig.trace import Block, Floats, Trace


class MeterConditioner:
    """Averages one segment of a meter log, evenly spaced or not, into even bins.

    A bin is the mean of its valid readings, or NaN if it has only invalid ones. A bin with none repeats the last.
    """

    def __init__(self, trace: Trace, front_end: FrontEnd) -> None:
        self._raw_rate_hz = trace.rate_hz
        self.rate_hz = front_end.rate_hz
        self._origin_s: float | None = None
        self._open_bin = 0
        self._sum = self._count = 0.0
        self._counted: Floats = np.empty(0)  # the valid readings in each bin that was last returned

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
        self._counted = counts[:-1].astype(np.float64)
        return np.asarray(means[latest][:-1])

    def finish(self) -> Floats:
        self._counted = np.array([self._count])
        return np.array([self._sum / self._count if self._count else np.nan])


class MeterWindows(MeterConditioner):
    """A `Conditioner` that also counts the readings behind each window, as a logger can slow down on the way."""

    def __init__(self, trace: Trace, front_end: FrontEnd) -> None:
        super().__init__(trace, front_end)
        self._counts = Backlog()

    def push(self, block: Block) -> Floats:
        means = super().push(block)
        self._counts.append(self._counted)
        return means

    def finish(self) -> Floats:
        means = super().finish()
        self._counts.append(self._counted)
        return means

    def windows(self, samples: Floats, starts: range, origin_s: float) -> Iterator[Window]:
        """The windows that begin at some positions and together hold the `samples`. A day has thousands."""
        length = len(samples) - (starts[-1] - starts[0])
        rows = sliding_window_view(samples, length)[:: starts.step]
        counts = sliding_window_view(self._counts.take(starts[0], starts[-1] + length), length)[:: starts.step]
        # An invalid reading makes both comparisons false.
        are_sound, rates_hz = rows.min(axis=1) < rows.max(axis=1), counts.mean(axis=1) * self.rate_hz
        for first, row, is_sound, raw_hz in zip(starts, rows, are_sound.tolist(), rates_hz.tolist(), strict=True):
            start_s = origin_s + first / self.rate_hz
            if is_sound:
                yield Window(start_s, start_s + length / self.rate_hz, row.copy(), self.rate_hz, raw_rate_hz=raw_hz)
            else:
                yield self.window(row, first, start_s)
        self._counts.forget(starts[-1])

    def window(self, samples: Floats, first: int, start_s: float) -> Window:
        end_s = start_s + len(samples) / self.rate_hz
        valid = ~np.isnan(samples)
        problem = health.check_invalid(1 - float(valid.mean()), "meter") or health.check_flat(samples[valid][None])
        if problem:
            return Window(start_s, end_s, problem=problem)
        bridged = np.interp(np.arange(len(samples)), np.flatnonzero(valid), samples[valid])
        notes = () if valid.all() else ("invalid readings were interpolated",)
        raw_hz = float(self._counts.take(first, first + len(samples)).mean()) * self.rate_hz
        return Window(start_s, end_s, bridged, self.rate_hz, notes=notes, raw_rate_hz=raw_hz)
