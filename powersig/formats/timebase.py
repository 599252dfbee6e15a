"""Work out from time stamps how a recording was sampled: its rate, its gaps and whether it is even.

Stamps are often too coarse to tell samples apart, so the unit here is the *run*: consecutive samples with the same
stamp. A run's *pace* is the step to the next stamp, shared among its samples.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from powersig.errors import InputError
from powersig.formats.facts import settle_rate
from powersig.formats.streams import BLOCK_SAMPLES, Spool, even_blocks
from powersig.trace import Block, Note, format_rate

Doubles: TypeAlias = NDArray[np.float64]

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


def gap_s(pace_s: float) -> float:
    """The longest step from one sample to the next that is no gap."""
    return max(GAP_STEPS * pace_s, _STALL_S * (pace_s >= _POLLED_S))


@dataclass(frozen=True)
class Stamped:
    """Consecutive rows of a file. `places` holds each row's line or row number, for messages."""

    times_s: Doubles
    samples: Doubles
    places: NDArray[np.int64]


class Segmenter:
    """Cuts samples into blocks at their gaps, as they arrive. Without `is_timed` they are simply counted.

    Samples that share a stamp are spread up to the next one, so coarse stamps make the last run wait for that.
    With `is_single`, a stamp that is repeated marks a row that was written twice.
    """

    def __init__(self, pace_s: float, *, is_timed: bool, is_coarse: bool, is_single: bool) -> None:
        self._pace_s, self._is_timed, self._is_coarse, self._is_single = pace_s, is_timed, is_coarse, is_single
        self._stamps, self._samples = np.empty(0), np.empty(0)
        self._sent = self._segment = 0

    def feed(self, stamps: Doubles, samples: Doubles, *, is_last: bool = False) -> Iterator[Block]:
        """Take the next samples, with their seconds from the first of all."""
        if not self._is_timed:
            yield from [Block(samples, self._sent * self._pace_s)] * bool(len(samples))
            self._sent += len(samples)
            return
        stamps, samples = np.concatenate([self._stamps, stamps]), np.concatenate([self._samples, samples])
        firsts = np.flatnonzero(np.diff(stamps, prepend=-np.inf))
        if self._is_single:
            stamps, samples, firsts = stamps[firsts], samples[firsts], np.arange(len(firsts))
        counts, steps_s = np.diff(firsts, append=len(stamps)), np.diff(stamps[firsts], append=np.inf)
        # A first run may be partial, so the next one's count is allowed too.
        is_gap = steps_s > gap_s(self._pace_s) + 2 * (np.maximum(counts, np.append(counts[1:], 1)) - 1) * self._pace_s
        paces_s = np.repeat(np.where(is_gap, self._pace_s, steps_s / counts), counts)
        times_s = stamps + (np.arange(len(stamps)) - np.repeat(firsts, counts)) * paces_s
        last, cuts = int(firsts[-1]), firsts[1:][is_gap[:-1]].tolist()
        is_waiting = self._is_coarse and not is_last and counts[-1] < BLOCK_SAMPLES
        stop = last if is_waiting else len(stamps)
        for number, (first, end) in enumerate(pairwise([self._sent, *cuts, stop]), self._segment):
            if first < end:
                yield Block(samples[first:end], float(times_s[first]), number, times_s[first:end])
        last = max(last, len(stamps) - BLOCK_SAMPLES)
        self._stamps, self._samples, self._sent = stamps[last:], samples[last:], stop - last
        self._segment += len(cuts)

    def replay(self, times: Spool | None, samples: Spool) -> Iterator[Block]:
        """Take all that was collected."""
        for stamps, values in zip((times or samples)(), samples(), strict=True):
            yield from self.feed(stamps, values)

    def flush(self) -> Iterator[Block]:
        """Give up the run that was waiting."""
        return self.feed(np.empty(0), np.empty(0), is_last=True)


@dataclass(frozen=True)
class Timebase:
    """Samples with their timing worked out. `read` is as in Trace, and `segmenter` makes one for more such samples."""

    rate_hz: float
    length: int
    read: Callable[[float], Iterable[Block]]
    warnings: tuple[str, ...]
    segmenter: Callable[[], Segmenter]
    samples: Spool
    times: Spool | None = None


@dataclass(frozen=True)
class _Survey:
    """What one pass over the runs finds. `segments` holds each one's first index and start time."""

    segments: list[tuple[int, float]]
    rate_hz: float
    long_steps: int
    longest_step_s: float


class Collector:
    """Keeps one device's rows on disk. `is_clock` says that their times are those of a clock, which can be set back."""

    def __init__(self, path: Path, *, is_timed: bool = True, is_clock: bool = False, place: str = "line") -> None:
        self._path, self.is_timed, self._is_clock, self._place = path, is_timed, is_clock, place
        self._times, self._samples = Spool(), Spool()
        self._origin_s, self._shortest_s, self._longest_s = 0.0, math.inf, 0.0
        self._recent_s, self._steps_back = np.empty(0), 0
        self.count = 0
        self.notes: list[Note] = []

    def add(self, batch: Stamped) -> None:
        """Keep the next rows."""
        if len(batch.samples):
            times_s = self.elapsed(batch)
            self._times.append(times_s if self.is_timed else times_s[:0])
            self._samples.append(batch.samples)

    def elapsed(self, batch: Stamped) -> Doubles:
        """Count the next rows, and give their times from the first row of all. These never fall."""
        stamps, known = batch.times_s, len(self._recent_s)
        if not -_LATEST_S < stamps.min() <= stamps.max() < _LATEST_S:
            where = f"{self._place} {batch.places[(np.abs(stamps) < _LATEST_S).argmin()]}"
            raise InputError(self._path, f"has no valid time at {where}", "Correct that row")
        self._origin_s = self._origin_s if self.count else float(stamps[0])
        self.count += len(stamps)
        times_s = np.concatenate([self._recent_s, stamps - self._origin_s])
        steps_s = np.diff(times_s)
        for row in np.flatnonzero(steps_s < 0):
            step_s = self._step_over(times_s[: row + 2], f"{self._place} {batch.places[row + 1 - known]}")
            self._origin_s -= step_s - steps_s[row]
            times_s[row + 1 :] += step_s - steps_s[row]
            steps_s[row] = step_s
        self._shortest_s, self._longest_s = steps_s.min(initial=self._shortest_s), steps_s.max(initial=self._longest_s)
        self._recent_s = times_s[-16:].copy()
        return times_s[known:]

    def _step_over(self, times_s: Doubles, where: str) -> float:
        """Give the step to take in place of the last, which runs backwards, if a clock that was set explains it."""
        back_s, self._steps_back = times_s[-2] - times_s[-1], self._steps_back + 1
        is_set_back = back_s <= _SET_BACK_S or _HOUR_BACK_S[0] <= back_s <= _HOUR_BACK_S[1]
        # Rows that start again from the very first stamp, or keep stepping back, are of several series.
        if not (self._is_clock and is_set_back and times_s[-1] and self._steps_back <= 2 + self.count / 50):
            mend = "Check for a change of unit, a reset clock, rows out of order or several recordings in one file"
            raise InputError(self._path, f"time runs backwards at {where}", mend)
        steps_s = np.diff(times_s[-17:])
        step_s = float(np.median(steps_s[steps_s > 0])) if (steps_s > 0).any() else 0.0
        if len(self.notes) < _MAX_STEP_NOTES:
            detail = f"the clock steps back by {back_s + step_s:.4g} s at {where}; time is counted on from there"
            self.notes.append(Note("clock-stepped", detail, round(float(times_s[-2]) + step_s, 6)))
        return step_s

    def timeline(self, *, stated_hz: float | None, given_hz: float | None) -> Timebase:
        """Work out the timing so far. A stated rate wins over stamps that agree with it, since those are rounded."""
        path, times, samples, warnings = self._path, self._times, self._samples, tuple[str, ...]()
        if not samples.length:
            raise InputError(path, "holds no samples", "Check that the recording was saved")
        # Most files have no repeat, gap or missing row, and need no search for them.
        is_steady = 0 < self._longest_s < _LONG_STEP * self._shortest_s
        if is_single := self._shortest_s == 0 < self._longest_s and _are_copies(times, samples):
            times, samples = _once_each(times, samples)
            warnings += ("some rows are written more than once, with the same time stamp; each is read once",)
        pace_s, longest_run = (float(self._recent_s[-1]) / (times.length - 1), 1) if is_steady else _usual_pace(times)
        if longest_run == 2 and _are_extremes(times, samples):
            if self._is_clock and pace_s >= _POLLED_S:
                cause = "has two readings at each time, one always the higher, as of two GPUs with one name"
                raise InputError(path, cause, "Add a column `host` or `uuid` that tells them apart")
            times, samples, pace_s, longest_run = _midpoints(times), _midpoints(samples), 2 * pace_s, 1
            warnings += (
                "each time stamp holds a minimum and a maximum, as in peak-detect mode; reading their midpoint",
            )
        if not pace_s or longest_run >= BLOCK_SAMPLES:
            rate_hz, notes = settle_rate(path, found_hz=stated_hz, given_hz=given_hz)
            notes += ("the time stamps hardly advance, so they are ignored",) * (times.length > 1)
            read = partial(even_blocks, samples, rate_hz, [(0, 0.0)])
            counter = partial(Segmenter, 1 / rate_hz, is_timed=False, is_coarse=False, is_single=False)
            return Timebase(rate_hz, samples.length, read, notes, counter, samples, times if self.is_timed else None)

        segmenter = partial(Segmenter, pace_s, is_timed=True, is_coarse=longest_run > 1, is_single=is_single)
        uneven = partial(_uneven_blocks, segmenter, times, samples)
        survey = _Survey([(0, 0.0)], 1 / pace_s, 0, 0) if is_steady else _survey(path, uneven(0), times, pace_s)
        # One rounded stamp at each end is all that separates the measured rate from the true one.
        slack = 0.01 + (longest_run * len(survey.segments) / times.length if longest_run > 1 else 0)
        # Steps so alike that their differences cannot add up to a quarter of one need no second look.
        is_exact = is_steady and (self._longest_s - self._shortest_s) * times.length < 0.25 * pace_s
        is_even, found_hz = is_exact or _is_even(times, survey, longest_run), survey.rate_hz
        if stated_hz is not None and not math.isclose(stated_hz, found_hz, rel_tol=slack if is_even else 0.05):
            both = f"the header says {format_rate(stated_hz)} but the time stamps say {format_rate(found_hz)}"
            warnings += (f"{both}; the time stamps are used",)
        elif stated_hz is not None and is_even:
            found_hz = stated_hz
        if not is_even and given_hz and math.isclose(given_hz * pace_s, 1, rel_tol=0.05):
            given_hz = None  # it names the rate of polling, which missing rows bring down
        rate_hz, notes = settle_rate(path, found_hz=found_hz, given_hz=given_hz, tolerance=slack if is_even else 0.05)
        if longest_run > 1 and rate_hz != stated_hz:
            notes += ("time stamps repeat, probably for lack of digits; the rate is taken from their whole span",)
        if not is_even and survey.long_steps:
            notes += (
                f"samples are unevenly spaced: usually {pace_s:.3g} s apart, at most {survey.longest_step_s:.3g} s",
            )
        read = partial(even_blocks, samples, rate_hz, survey.segments) if is_even else uneven
        return Timebase(rate_hz, times.length, read, warnings + notes, segmenter, samples, times)


def _usual_pace(times: Spool) -> tuple[float, int]:
    """Find the median pace, which is 0 if the stamps never advance, and the longest run."""
    paces, weights, longest_run = [], [], 1
    for stamps in times():
        firsts = np.flatnonzero(np.diff(stamps, prepend=-np.inf))
        longest_run = max(longest_run, int(np.diff(firsts, append=len(stamps)).max()))
        if len(firsts) > 1:
            paces.append(np.quantile(np.diff(stamps[firsts]) / np.diff(firsts), 0.5, method="lower"))
            weights.append(len(firsts))
    return float(np.quantile(paces, 0.5, weights=weights, method="inverted_cdf")) if paces else 0.0, longest_run


def _uneven_blocks(make: Callable[[], Segmenter], times: Spool, samples: Spool, start_s: float) -> Iterator[Block]:
    segmenter = make()
    yield from segmenter.replay(times, samples)
    yield from segmenter.flush()


def _survey(path: Path, blocks: Iterable[Block], times: Spool, pace_s: float) -> _Survey:
    segments, position, long_steps, longest_step_s, last_s = [(0, 0.0)], 0, 0, 0.0, 0.0
    for block in blocks:
        assert block.times_s is not None
        if block.segment == len(segments):
            segments.append((position, last_s := block.start_s))
        if len(segments) > _MAX_SEGMENTS:
            raise InputError(path, f"has more than {_MAX_SEGMENTS:,} gaps", "Check its time column")
        steps_s, last_s = np.diff(block.times_s, prepend=last_s), block.times_s[-1]
        long_steps += int(np.count_nonzero(steps_s > _LONG_STEP * pace_s))
        longest_step_s, position = max(longest_step_s, float(steps_s.max())), position + len(steps_s)
    ends = [first for first, _ in segments[1:]] + [position]
    span_s = sum(float(times.take(end - 1, 1)[0]) - start_s for (_, start_s), end in zip(segments, ends, strict=True))
    return _Survey(segments, (position - len(segments)) / span_s if span_s else 1 / pace_s, long_steps, longest_step_s)


def _is_even(times: Spool, survey: _Survey, longest_run: int) -> bool:
    """Say whether every stamp lies as near to its place on a grid as rounding would leave it."""
    # Rounding makes long steps often or never. A rare one is a missing row.
    if longest_run == 1 and 0 < survey.long_steps < max(3, 0.02 * times.length):
        return False
    tolerance = longest_run + 1 if longest_run > 1 else 1.0 if survey.rate_hz >= _CLOCKED_HZ else 0.25
    grid_s = np.arange(min(BLOCK_SAMPLES, times.length)) / survey.rate_hz
    stops = [first for first, _ in survey.segments[1:]] + [times.length]
    for (first, start_s), stop in zip(survey.segments, stops, strict=True):
        for position in range(first, stop, BLOCK_SAMPLES):
            errors_s = times.take(position, min(BLOCK_SAMPLES, stop - position))
            errors_s -= grid_s[: len(errors_s)]
            due_s = start_s + (position - first) / survey.rate_hz
            if max(errors_s.max() - due_s, due_s - errors_s.min()) * survey.rate_hz > tolerance:
                return False
    return True


def _are_copies(times: Spool, samples: Spool) -> bool:
    """Tell rows that were written again from stamps that lack digits: the reading moves only with the stamp."""
    repeats = unlike = moves = 0
    for stamps, values in zip(times(), samples(), strict=True):
        is_repeat, is_move = stamps[1:] == stamps[:-1], (values[1:] < values[:-1]) | (values[1:] > values[:-1])
        repeats, unlike, moves = repeats + is_repeat.sum(), unlike + (is_repeat & is_move).sum(), moves + is_move.sum()
    return bool((repeats == 1 and times.length > 4) or (not unlike and moves >= max((times.length - repeats) / 2, 3)))


def _once_each(times: Spool, samples: Spool) -> tuple[Spool, Spool]:
    kept, last_s = (Spool(), Spool()), -np.inf
    for stamps, values in zip(times(), samples(), strict=True):
        is_first, last_s = np.diff(stamps, prepend=last_s) > 0, stamps[-1]
        kept[0].append(stamps[is_first])
        kept[1].append(values[is_first])
    return kept


def _are_extremes(times: Spool, samples: Spool) -> bool:
    """Tell minimum and maximum pairs from stamps that are rounded to two samples: the pairs are always in order."""
    rises = falls = 0
    for stamps, values in zip(times(), samples(), strict=True):
        paired = len(stamps) // 2 * 2
        if (stamps[:paired:2] != stamps[1:paired:2]).any():
            return False
        rises += int(np.count_nonzero(values[:paired:2] < values[1:paired:2]))
        falls += int(np.count_nonzero(values[:paired:2] > values[1:paired:2]))
    return min(rises, falls) == 0 and rises + falls >= 8


def _midpoints(pairs: Spool) -> Spool:
    middles = Spool()
    with np.errstate(invalid="ignore"):
        for values in pairs():
            middles.append(values[: len(values) // 2 * 2 : 2] / 2 + values[1::2] / 2)
    return middles


def epoch_scale(stamp: float) -> float | None:
    """Give the seconds per unit of a number that is a Unix time since 2001, in s, ms, us or ns; else None."""
    return next((scale for scale in (1.0, 1e-3, 1e-6, 1e-9) if 1e9 <= stamp * scale < 5e9), None)
