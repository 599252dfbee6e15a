"""A device's course over time, much finer than its windows: watts for a meter, and loudness for a probe.

It places the edges of a piece of work, counts energy, shows lockstep and is drawn in reports. It is kept on disk.
"""

import math
import tempfile
import weakref
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from powersig.audit.spans import Interval
from powersig.dsp.compiled import compiled
from powersig.dsp.front_end import FrontEnd, MeterConditioner
from powersig.dsp.numerics import frames, widen
from powersig.trace import Block, Floats, Trace

_IN_MEMORY_BYTES = 1 << 16
_CHUNK = 1 << 16
_PROBE_STEP_S = 0.02
_PROBE_PICKS_HZ = 10_000  # enough samples to show how loud a step is


@dataclass
class _Segment:
    start_s: float
    first: int
    count: int = 0


@compiled
def _add_up(values: Floats, first: float, step: float, sums: Floats, counts: Floats) -> None:
    """Add the valid values to the steps that they fall in. The `first` step begins at that place among them."""
    start = max(int(-first / step) - 1, 0)
    high = math.ceil(first + start * step)
    for number in range(start, min(int((len(values) - first) / step) + 2, len(sums))):
        low, high, total, count = high, math.ceil(first + (number + 1) * step), 0.0, 0.0
        for n in range(max(low, 0), min(high, len(values))):
            is_valid = not math.isnan(values[n])
            total, count = total + (values[n] if is_valid else 0.0), count + is_valid
        sums[number], counts[number] = sums[number] + total, counts[number] + count


class Series:
    """One value every `step_s` within each segment of a trace. `digest` tells a copy of the same samples."""

    def __init__(self, trace: Trace) -> None:
        self._trace: Trace | None = trace
        self._thinning = max(int(trace.rate_hz / _PROBE_PICKS_HZ), 1)
        self._frame = max(round(trace.rate_hz / self._thinning * _PROBE_STEP_S), 2)
        self._is_meter, self.is_watts = trace.sensor == "meter", trace.sensor == "meter" and trace.unit in ("W", "")
        self.step_s = self._frame * self._thinning / trace.rate_hz
        if self._is_meter:
            self.step_s = 0.1 if trace.rate_hz >= 7.5 else max(1.0, 0.25 / trace.rate_hz)
        self.poll_s = 1 / trace.rate_hz if trace.rate_hz < 0.5 else self.step_s  # a slow reading fills several steps
        self._pieces: list[_Segment] = []
        self._segment: int | None = None
        self._bins: MeterConditioner | None = None
        self._left: Floats = np.empty(0, np.float32)
        self._seen, self._hash = 0, xxhash.xxh3_128()
        self.digest = ""
        self._open()

    def push(self, block: Block) -> None:
        assert self._trace is not None
        if block.segment != self._segment:
            self._end_segment()
            last = self._pieces[-1] if self._pieces else _Segment(0, 0)
            self._pieces.append(_Segment(block.start_s, last.first + last.count))
            self._segment, self._seen, self._left = block.segment, 0, self._left[:0]
            self._bins = MeterConditioner(self._trace, FrontEnd("meter", 1 / self.step_s)) if self._is_meter else None
        with np.errstate(all="ignore"):
            self._append(self._bins.push(block) if self._bins else self._loudness(block.samples))

    def finish(self) -> None:
        self._end_segment()
        self.digest, self._trace = self._hash.hexdigest(), None

    def means(self, start_s: float, count: int, step_s: float) -> Floats:
        """The mean over each of `count` steps from a time on. NaN where there is no value."""
        parts = self._between(start_s, start_s + count * step_s)
        if step_s == self.step_s:  # a value to each step
            found = np.full(count, np.nan)
            for first_s, values in parts:
                first = math.floor((first_s - start_s) / step_s + 0.5)
                values = values[max(-first, 0) : max(count - first, 0)]
                found[max(first, 0) :][: len(values)] = values
            return found
        sums, counts = np.zeros(count), np.zeros(count)
        for first_s, values in parts:
            _add_up(values, (start_s - first_s) / self.step_s - 0.5, step_s / self.step_s, sums, counts)
        with np.errstate(invalid="ignore"):
            return np.divide(sums, counts, out=sums)

    def stretches(self) -> list[Interval]:
        """The times that have values."""
        return [(each.start_s, each.start_s + each.count * self.step_s) for each in self._pieces]

    def excerpt(self, start_s: float, end_s: float, most: int = 300) -> tuple[float, tuple[float, ...]]:
        """A stretch for a picture: its step, and the values that it has."""
        step_s = max(self.step_s, (end_s - start_s) / most)
        values = self.means(start_s, max(round((end_s - start_s) / step_s), 1), step_s)
        return step_s, tuple(float(f"{value:.4g}") for value in values[np.isfinite(values)])

    def energy_j(self, start_s: float, end_s: float) -> float | None:
        if not self.is_watts:
            return None
        total_w, count = np.zeros(1), np.zeros(1)
        for _, values in self._between(start_s, max(end_s, start_s + self.step_s)):
            _add_up(values, 0.0, float(len(values)), total_w, count)
        return total_w.item() / max(count.item(), 1) * (end_s - start_s)

    def _between(self, start_s: float, end_s: float) -> Iterator[tuple[float, Floats]]:
        """The values whose middles lie between two times, in parts that each come with their start."""
        place = max(bisect_right(self._pieces, start_s, key=lambda piece: piece.start_s) - 1, 0)
        while place < len(self._pieces) and (piece := self._pieces[place]).start_s < end_s:
            place += 1
            stop = min(math.ceil((end_s - piece.start_s) / self.step_s - 0.5), piece.count)
            for first in range(max(round((start_s - piece.start_s) / self.step_s), 0), stop, _CHUNK):
                self._file.seek(4 * (piece.first + first))
                data = self._file.read(4 * min(_CHUNK, stop - first))
                yield piece.start_s + first * self.step_s, np.frombuffer(data, np.float32)

    def _loudness(self, samples: Floats) -> Floats:
        picks = np.concatenate([self._left, widen(samples[-self._seen % self._thinning :: self._thinning])])
        rows = frames(picks, self._frame)
        self._seen, self._left = self._seen + len(samples), picks[rows.size :]
        return np.asarray(rows.std(axis=1, dtype=np.float64))

    def _end_segment(self) -> None:
        if self._bins:
            self._append(self._bins.finish())
            self._bins = None

    def _append(self, values: Floats) -> None:
        with np.errstate(over="ignore"):
            narrow = values.astype(np.float32)
        narrow[np.isinf(narrow)] = np.nan
        data = narrow.tobytes()
        self._file.seek(0, 2)
        self._file.write(data)
        self._hash.update(data)
        self._pieces[-1].count += len(values)

    def _open(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def __getstate__(self) -> dict[str, Any]:
        """A finished series can come back from a worker process."""
        self._file.seek(0)
        return vars(self) | {"_file": self._file.read(), "_hash": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open()
        self._file.write(state["_file"])
