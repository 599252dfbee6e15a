"""Stream samples in blocks, so that memory does not grow, and work out from their stamps the rate and the gaps.

Stamps are often too coarse to tell samples apart, so the unit here is the *run*: consecutive samples with the same
stamp. A run's *pace* is the step to the next stamp, shared among its samples.
"""

import math
import tempfile
import threading
import weakref
from bisect import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, pairwise, zip_longest
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from powersig.errors import InputError
from powersig.formats.facts import settle_rate
from powersig.trace import Block, Floats, Note, format_rate

BLOCK_SAMPLES = 262_144
Doubles: TypeAlias = NDArray[np.float64]
Reader: TypeAlias = Callable[[int], Iterable[NDArray[Any]]]
"""Yields the values from an index onwards, in pieces of bounded size."""

_IN_MEMORY_BYTES = 1 << 19
# Real nvidia-smi logs stall for up to seven polling intervals and carry on.
GAP_STEPS = 10
# A logger's stalls do not shorten as it polls faster. A pace under this is an instrument's, which never stalls.
_STALL_S, _POLLED_S = 3.5, 0.015
_LONG_STEP = 1.75
# Nothing that polls is this fast, so above it a stamp within one step of its place has merely been rounded.
_CLOCKED_HZ = 1000.0
_LATEST_S = 1e15
_MAX_SEGMENTS = 1_000_000
# A time server sets a clock back by seconds, and the end of daylight saving by an hour less one polling interval.
_SET_BACK_S, _HOUR_BACK_S = 120, (3000, 3720)
_MAX_STEP_NOTES = 100
_NOTHING = np.empty(0)


def as_floats(values: NDArray[Any], scale: float = 1.0, offset: float = 0.0) -> Floats:
    """Give stored values as floats. Native floats that need no scaling pass untouched, however narrow."""
    if values.dtype.kind == "f" and values.itemsize <= 8 and (scale, offset) == (1, 0):
        return values.astype(values.dtype.newbyteorder("="), copy=False)
    with np.errstate(all="ignore"):
        if (scale, offset) == (1, 0):
            return values.astype(np.float32 if values.itemsize <= 2 else np.float64)
        return values.astype(np.float64) * scale + offset


def even_blocks(
    values: Reader, rate_hz: float, segments: Sequence[tuple[int, float]], start_s: float
) -> Iterator[Block]:
    """Stream evenly spaced samples from about `start_s`. `segments` gives each one's first index and start time."""
    firsts, starts_s = [first for first, _ in segments] + [2**63], [time_s for _, time_s in segments]
    segment = max(bisect(starts_s, start_s) - 1, 0)
    position = firsts[segment] + int(min(max(start_s - starts_s[segment], 0) * rate_hz, 2.0**62))
    for samples in values(position := min(position, firsts[segment + 1])):
        while len(samples):
            segment = bisect(firsts, position) - 1
            count = min(len(samples), firsts[segment + 1] - position)
            yield Block(samples[:count], starts_s[segment] + (position - firsts[segment]) / rate_hz, segment)
            samples, position = samples[count:], position + count


class Spool:
    """An array that grows at its end, so that a file is parsed only once. Past half a megabyte it lives on disk."""

    def __init__(self, pieces: Iterable[NDArray[Any]] = (), dtype: DTypeLike = np.float64) -> None:
        self.dtype = np.dtype(dtype)
        self.length = 0
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)
        for values in pieces:
            self.append(values)

    def append(self, values: NDArray[Any]) -> None:
        """Add values. All appending comes before any reading."""
        self._file.write(np.ascontiguousarray(values, self.dtype).view(np.uint8).data)
        self.length += len(values)

    def take(self, first: int, count: int) -> NDArray[Any]:
        values = np.empty(max(min(count, self.length - first), 0), self.dtype)
        with self._lock:
            self._file.seek(first * self.dtype.itemsize)
            self._file.readinto(values.view(np.uint8).data)
        return values

    def __call__(self, first: int = 0, size: int = BLOCK_SAMPLES) -> Iterator[NDArray[Any]]:
        for start in range(first, self.length, size):
            yield self.take(start, size)


def gap_s(pace_s: float) -> float:
    """The longest step from one sample to the next that is no gap."""
    return max(GAP_STEPS * pace_s, _STALL_S * (pace_s >= _POLLED_S))


class Segmenter:
    """Cuts samples into blocks at their gaps, as they arrive. Without `is_timed` they are simply counted.

    Samples that share a stamp are spread up to the next one, so coarse stamps make the last run wait for that.
    With `is_single`, a stamp that is repeated marks a row that was written twice.
    """

    def __init__(self, pace_s: float, is_timed: bool, is_coarse: bool, is_single: bool) -> None:
        self._pace_s, self._is_timed, self._is_coarse, self._is_single = pace_s, is_timed, is_coarse, is_single
        self._stamps = self._samples = _NOTHING
        self._sent = self._segment = 0

    def feed(self, stamps: Doubles = _NOTHING, samples: Doubles = _NOTHING) -> Iterator[Block]:
        """Take the next samples, with their seconds from the first of all. With none, give up the run that waits."""
        is_last = not len(samples)
        if not self._is_timed:
            yield from [Block(samples, self._sent * self._pace_s)] * bool(len(samples))
            self._sent += len(samples)
            return
        stamps, samples = np.concatenate([self._stamps, stamps]), np.concatenate([self._samples, samples])
        if self._is_single:
            is_first = np.diff(stamps, prepend=-np.inf) > 0
            stamps, samples = stamps[is_first], samples[is_first]
        times_s, cuts, last = self._spread(stamps)
        is_waiting = self._is_coarse and not is_last and len(stamps) - last < BLOCK_SAMPLES
        stop = last if is_waiting else len(stamps)
        for number, (first, end) in enumerate(pairwise([self._sent, *cuts, stop]), self._segment):
            if first < end:
                yield Block(samples[first:end], float(times_s[first]), number, times_s[first:end])
        last = max(last, len(stamps) - BLOCK_SAMPLES)
        self._stamps, self._samples, self._sent = stamps[last:], samples[last:], stop - last
        self._segment += len(cuts)

    def _spread(self, stamps: Doubles) -> tuple[Doubles, list[int], int]:
        """The samples' times, the numbers of those that follow a gap, and that of the first with the last stamp."""
        if (steps_s := np.diff(stamps)).all():  # as in nearly every log, for which the rest takes ten times as long
            return stamps, (np.flatnonzero(steps_s > gap_s(self._pace_s)) + 1).tolist(), len(stamps) - 1
        firsts = np.flatnonzero(np.append(True, steps_s))
        counts, steps_s = np.diff(firsts, append=len(stamps)), np.diff(stamps[firsts], append=np.inf)
        # A first run may be partial, so the next one's count is allowed too.
        is_gap = steps_s > gap_s(self._pace_s) + 2 * (np.maximum(counts, np.append(counts[1:], 1)) - 1) * self._pace_s
        paces_s = np.repeat(np.where(is_gap, self._pace_s, steps_s / counts), counts)
        times_s = stamps + (np.arange(len(stamps)) - np.repeat(firsts, counts)) * paces_s
        return times_s, firsts[1:][is_gap[:-1]].tolist(), int(firsts[-1])


class Collector:
    """Keeps one device's rows on disk. `is_clock` says that their times are those of a clock, which can be set back."""

    def __init__(self, path: Path, *, is_timed: bool = True, is_clock: bool = False, place: str = "line") -> None:
        self.path, self.is_timed, self.is_clock, self._place = path, is_timed, is_clock, place
        self.times, self.samples, self.count = Spool(), Spool(), 0
        self.shortest_s, self.longest_s = math.inf, 0.0
        self.notes: list[Note] = []
        self._origin_s, self._recent_s, self._steps_back = 0.0, np.empty(0), 0

    def add(self, stamps: Doubles, samples: Doubles, places: NDArray[np.int64]) -> None:
        """Keep the next rows. `places` holds each one's line or row number, for messages."""
        if len(samples):
            times_s = self.elapsed(stamps, places)
            self.times.append(times_s if self.is_timed else _NOTHING)
            self.samples.append(samples)

    def elapsed(self, stamps: Doubles, places: NDArray[np.int64]) -> Doubles:
        """Count the next rows, and give their times from the first row of all. These never fall."""
        if not -_LATEST_S < stamps.min() <= stamps.max() < _LATEST_S:
            where = f"{self._place} {places[(np.abs(stamps) < _LATEST_S).argmin()]}"
            raise InputError(self.path, f"has no valid time at {where}", "Correct that row")
        self._origin_s = self._origin_s if self.count else float(stamps[0])
        self.count += len(stamps)
        times_s, known = np.concatenate([self._recent_s, stamps - self._origin_s]), len(self._recent_s)
        steps_s = np.diff(times_s)
        for row in np.flatnonzero(steps_s < 0):
            step_s = self._step_over(times_s[: row + 2], f"{self._place} {places[row + 1 - known]}")
            self._origin_s -= step_s - steps_s[row]
            times_s[row + 1 :] += step_s - steps_s[row]
            steps_s[row] = step_s
        self.shortest_s, self.longest_s = steps_s.min(initial=self.shortest_s), steps_s.max(initial=self.longest_s)
        self._recent_s = times_s[-16:].copy()
        return times_s[known:]

    def _step_over(self, times_s: Doubles, where: str) -> float:
        """Give the step to take in place of the last, which runs backwards, if a clock that was set explains it."""
        back_s, self._steps_back = times_s[-2] - times_s[-1], self._steps_back + 1
        is_set_back = back_s <= _SET_BACK_S or _HOUR_BACK_S[0] <= back_s <= _HOUR_BACK_S[1]
        # Rows that start again from the very first stamp, or keep stepping back, are of several series.
        if not (self.is_clock and is_set_back and times_s[-1] and self._steps_back <= 2 + self.count / 50):
            mend = "Check for a change of unit, a reset clock, rows out of order or several recordings in one file"
            raise InputError(self.path, f"time runs backwards at {where}", mend)
        steps_s = np.diff(times_s[-17:])
        step_s = float(np.median(steps_s[steps_s > 0])) if (steps_s > 0).any() else 0.0
        if len(self.notes) < _MAX_STEP_NOTES:
            detail = f"the clock steps back by {back_s + step_s:.4g} s at {where}; time is counted on from there"
            self.notes.append(Note("clock-stepped", detail, round(float(times_s[-2]) + step_s, 6)))
        return step_s


class Timebase:
    """The rate, the gaps and the evenness of the rows that a collector has so far, with warnings about them."""

    def __init__(self, rows: Collector, *, stated_hz: float | None, given_hz: float | None) -> None:
        self._rows, self.times, self.samples, self.warnings = rows, rows.times, rows.samples, list[str]()
        if not self.samples.length:
            raise InputError(rows.path, "holds no samples", "Check that the recording was saved")
        self._segments, self._is_even = [(0, 0.0)], True
        self._long_steps, self._longest_step_s = 0, 0.0
        # Most files have no repeat, gap or missing row, and need no search for them.
        self._is_steady = 0 < rows.longest_s < _LONG_STEP * rows.shortest_s
        self._is_single = rows.shortest_s == 0 < rows.longest_s and self._drop_copies()
        self._pace_s, self._longest_run = self._usual_pace()
        if self._longest_run == 2:
            self._join_extremes()
        self._is_timed = self._pace_s > 0 and self._longest_run < BLOCK_SAMPLES
        if self._is_timed:
            self.rate_hz = self._settled_hz(stated_hz, given_hz)
        else:
            self.rate_hz, remarks = settle_rate(rows.path, found_hz=stated_hz, given_hz=given_hz)
            remarks += ("the time stamps hardly advance, so they are ignored",) * (self.times.length > 1)
            self.warnings = list(remarks)
            self._pace_s = 1 / self.rate_hz

    def read(self, start_s: float) -> Iterator[Block]:
        """As in `Trace`."""
        if self._is_even:
            yield from even_blocks(partial(self.samples, size=self._size), self.rate_hz, self._segments, start_s)
        else:
            yield from self.replay(segmenter := self.segmenter())
            yield from segmenter.feed()

    def segmenter(self) -> Segmenter:
        return Segmenter(self._pace_s, self._is_timed, self._longest_run > 1, self._is_single)

    def replay(self, segmenter: Segmenter) -> Iterator[Block]:
        """Pass all the rows through a segmenter, which can then go on with later ones."""
        for stamps, values in self._pieces(self._size):
            yield from segmenter.feed(stamps, values)

    @property
    def _size(self) -> int:
        """The GPUs of a node are read abreast, and each holds a block meanwhile."""
        return BLOCK_SAMPLES // (16 if self._pace_s >= _POLLED_S else 1)

    def _pieces(self, size: int = BLOCK_SAMPLES) -> Iterator[tuple[Doubles, Doubles]]:
        return zip_longest(self.times(size=size), self.samples(size=size), fillvalue=_NOTHING)

    def _drop_copies(self) -> bool:
        """Tell rows that were written again from stamps that lack digits: the reading moves only with the stamp."""
        repeats = unlike = moves = 0
        for stamps, values in self._pieces():
            is_repeat, is_move = stamps[1:] == stamps[:-1], (values[1:] < values[:-1]) | (values[1:] > values[:-1])
            repeats, moves = repeats + is_repeat.sum(), moves + is_move.sum()
            unlike += (is_repeat & is_move).sum()
        count = self.times.length
        if not ((repeats == 1 and count > 4) or (not unlike and moves >= max((count - repeats) / 2, 3))):
            return False
        pieces, self.times, self.samples, last_s = self._pieces(), Spool(), Spool(), -np.inf
        for stamps, values in pieces:
            is_first, last_s = np.diff(stamps, prepend=last_s) > 0, stamps[-1]
            self.times.append(stamps[is_first])
            self.samples.append(values[is_first])
        self.warnings.append("some rows are written more than once, with the same time stamp; each is read once")
        return True

    def _usual_pace(self) -> tuple[float, int]:
        """Find the median pace, which is 0 if the stamps never advance, and the longest run."""
        if self._is_steady:
            return float(self.times.take(self.times.length - 1, 1)[0]) / (self.times.length - 1), 1
        paces, weights, longest_run = [], [], 1
        for stamps in self.times():
            if not (paces_s := np.diff(stamps)).all():
                firsts = np.flatnonzero(np.append(True, paces_s))
                longest_run = max(longest_run, int(np.diff(firsts, append=len(stamps)).max()))
                paces_s = np.diff(stamps[firsts]) / np.diff(firsts)
            if len(paces_s):
                paces.append(np.sort(paces_s)[(len(paces_s) - 1) // 2])
                weights.append(len(paces_s) + 1)
        return float(np.quantile(paces, 0.5, weights=weights, method="inverted_cdf")) if paces else 0.0, longest_run

    @np.errstate(invalid="ignore")
    def _join_extremes(self) -> None:
        """Tell minimum and maximum pairs from stamps that are rounded to two samples: the pairs are always in order."""
        rises = falls = 0
        for stamps, values in self._pieces():
            if (stamps[:-1:2] != stamps[1::2]).any():
                return
            rises += int(np.count_nonzero(values[:-1:2] < values[1::2]))
            falls += int(np.count_nonzero(values[:-1:2] > values[1::2]))
        if min(rises, falls) or rises + falls < 8:
            return
        if self._rows.is_clock and self._pace_s >= _POLLED_S:
            cause = "has two readings at each time, one always the higher, as of two GPUs with one name"
            raise InputError(self._rows.path, cause, "Add a column `host` or `uuid` that tells them apart")
        self.times = Spool(stamps[1::2] for stamps in self.times())
        self.samples = Spool(values[:-1:2] / 2 + values[1::2] / 2 for values in self.samples())
        self._pace_s, self._longest_run = 2 * self._pace_s, 1
        remark = "each time stamp holds a minimum and a maximum, as in peak-detect mode; reading their midpoint"
        self.warnings.append(remark)

    def _settled_hz(self, stated_hz: float | None, given_hz: float | None) -> float:
        """A stated rate wins over stamps that agree with it, since those are rounded."""
        rows, pace_s, run = self._rows, self._pace_s, self._longest_run
        found_hz = 1 / pace_s if self._is_steady else self._survey()
        # Steps so alike that their differences cannot add up to a quarter of one need no second look.
        is_exact = self._is_steady and (rows.longest_s - rows.shortest_s) * self.times.length < 0.25 * pace_s
        self._is_even = is_even = is_exact or self._fits_grid(found_hz)
        # One rounded stamp at each end is all that separates the measured rate from the true one.
        slack = 0.01 + (run > 1) * run * len(self._segments) / self.times.length if is_even else 0.05
        if stated_hz is not None and not math.isclose(stated_hz, found_hz, rel_tol=slack):
            both = f"the header says {format_rate(stated_hz)} but the time stamps say {format_rate(found_hz)}"
            self.warnings.append(f"{both}; the time stamps are used")
        elif stated_hz is not None and is_even:
            found_hz = stated_hz
        if not is_even and given_hz and math.isclose(given_hz * pace_s, 1, rel_tol=0.05):
            given_hz = None  # it names the rate of polling, which missing rows bring down
        rate_hz, remarks = settle_rate(rows.path, found_hz=found_hz, given_hz=given_hz, tolerance=slack)
        self.warnings += remarks
        if run > 1 and rate_hz != stated_hz:
            remark = "time stamps repeat, probably for lack of digits; the rate is taken from their whole span"
            self.warnings.append(remark)
        if not is_even and self._long_steps:
            steps = f"usually {pace_s:.3g} s apart, at most {self._longest_step_s:.3g} s"
            self.warnings.append(f"samples are unevenly spaced: {steps}")
        return rate_hz

    def _survey(self) -> float:
        """Find the segments and the long steps, and give the mean rate within segments."""
        segments, position, last_s, segmenter = self._segments, 0, 0.0, self.segmenter()
        for block in chain(self.replay(segmenter), segmenter.feed()):
            assert block.times_s is not None
            if block.segment == len(segments):
                segments.append((position, last_s := block.start_s))
            if len(segments) > _MAX_SEGMENTS:
                raise InputError(self._rows.path, f"has more than {_MAX_SEGMENTS:,} gaps", "Check its time column")
            steps_s, last_s = np.diff(block.times_s, prepend=last_s), block.times_s[-1]
            self._long_steps += int(np.count_nonzero(steps_s > _LONG_STEP * self._pace_s))
            self._longest_step_s, position = max(self._longest_step_s, float(steps_s.max())), position + len(steps_s)
        bounds = pairwise([*segments, (position, 0.0)])
        span_s = sum(float(self.times.take(end - 1, 1)[0]) - start_s for (_, start_s), (end, _) in bounds)
        return (position - len(segments)) / span_s if span_s else 1 / self._pace_s

    def _fits_grid(self, rate_hz: float) -> bool:
        """Say whether every stamp lies as near to its place on a grid as rounding would leave it."""
        # Rounding makes long steps often or never. A rare one is a missing row.
        if self._longest_run == 1 and 0 < self._long_steps < max(3, 0.02 * self.times.length):
            return False
        tolerance = self._longest_run + 1 if self._longest_run > 1 else 1.0 if rate_hz >= _CLOCKED_HZ else 0.25
        grid_s = np.arange(min(BLOCK_SAMPLES, self.times.length)) / rate_hz
        blocks = even_blocks(self.times, rate_hz, self._segments, -1)
        errors_s = (block.samples - grid_s[: len(block.samples)] - block.start_s for block in blocks)
        return all(np.abs(each).max() * rate_hz <= tolerance for each in errors_s)


def epoch_scale(stamp: float) -> float | None:
    """Give the seconds per unit of a number that is a Unix time since 2001, in s, ms, us or ns; else None."""
    return next((scale for scale in (1.0, 1e-3, 1e-6, 1e-9) if 1e9 <= stamp * scale < 5e9), None)
