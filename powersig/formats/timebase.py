"""Work out from time stamps how a recording was sampled: its rate, its gaps and whether it is even.

Stamps are often too coarse to tell samples apart, so the unit here is the *run*: consecutive samples with the same
stamp. A run's *pace* is the step to the next stamp, shared among its samples.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from powersig.errors import InputError
from powersig.formats.facts import settle_rate
from powersig.formats.limits import BLOCK_SAMPLES
from powersig.formats.spool import Spool
from powersig.formats.stored import even_blocks
from powersig.trace import Block, format_rate

Doubles: TypeAlias = NDArray[np.float64]

# Real nvidia-smi logs stall for up to seven polling intervals and carry on.
GAP_STEPS = 10
_LONG_STEP = 1.75
# Nothing that polls is this fast, so above it a stamp within one step of its place has merely been rounded.
_CLOCKED_HZ = 1000.0
_LATEST_S = 1e15
_MAX_SEGMENTS = 1_000_000


@dataclass(frozen=True)
class Stamped:
    """Consecutive rows of a file. `places` holds each row's line or row number, for messages."""

    times_s: Doubles
    samples: Doubles
    places: NDArray[np.int64]


@dataclass(frozen=True)
class Timeline:
    """Samples with their timing worked out. `read` is as in Trace."""

    rate_hz: float
    length: int
    read: Callable[[float], Iterable[Block]]
    warnings: tuple[str, ...]
    samples: Spool
    times: Spool | None = None


@dataclass(frozen=True)
class _Survey:
    """What one pass over the runs finds. `segments` holds each one's first index and start time."""

    segments: list[tuple[int, float]]
    rate_hz: float
    long_steps: int
    longest_step_s: float


def build_timeline(
    path: Path, rows: Iterable[Stamped], *, stated_hz: float | None, given_hz: float | None, place: str = "line"
) -> Timeline:
    """Consume stamped rows. A stated rate wins over stamps that agree with it, since those are rounded."""
    times, samples, shortest_s, longest_s = _spool(path, rows, place)
    span_s = float(times.take(times.length - 1, 1)[0])
    # Most files have no repeat, gap or missing row, and need no search for them.
    is_steady = 0 < longest_s < _LONG_STEP * shortest_s
    pace_s, longest_run = (span_s / (times.length - 1), 1) if is_steady else _usual_pace(times)
    warnings: tuple[str, ...] = ()
    if longest_run == 2 and _are_extremes(times, samples):
        times, samples, pace_s, longest_run = _midpoints(times), _midpoints(samples), 2 * pace_s, 1
        warnings += ("each time stamp holds a minimum and a maximum, as in peak-detect mode; reading their midpoint",)
    if not pace_s or longest_run > BLOCK_SAMPLES:
        rate_hz, _ = settle_rate(path, found_hz=stated_hz, given_hz=given_hz)
        warnings += ("the time stamps hardly advance, so they are ignored",) if times.length > 1 else ()
        return Timeline(
            rate_hz, times.length, partial(even_blocks, samples, rate_hz, [(0, 0.0)]), warnings, samples, times
        )

    survey = _Survey([(0, 0.0)], 1 / pace_s, 0, longest_s) if is_steady else _survey(path, times, pace_s)
    # One rounded stamp at each end is all that separates the measured rate from the true one.
    slack = 0.01 + (longest_run * len(survey.segments) / times.length if longest_run > 1 else 0)
    # Steps so alike that their differences cannot add up to a quarter of one need no second look.
    is_exact = is_steady and (longest_s - shortest_s) * times.length < 0.25 * pace_s
    is_even = is_exact or _is_even(times, survey, longest_run)
    found_hz = survey.rate_hz
    if stated_hz is not None and not math.isclose(stated_hz, found_hz, rel_tol=slack if is_even else 0.05):
        both = f"the header says {format_rate(stated_hz)} but the time stamps say {format_rate(found_hz)}"
        warnings += (f"{both}; the time stamps are used",)
    elif stated_hz is not None and is_even:
        found_hz = stated_hz
    rate_hz, notes = settle_rate(path, found_hz=found_hz, given_hz=given_hz, tolerance=slack if is_even else 0.05)
    if longest_run > 1 and rate_hz != stated_hz:
        notes += ("time stamps repeat, probably for lack of digits; the rate is taken from their whole span",)
    if not is_even and survey.long_steps:
        notes += (f"samples are unevenly spaced: usually {pace_s:.3g} s apart, at most {survey.longest_step_s:.3g} s",)
    if is_even:
        read = partial(even_blocks, samples, rate_hz, survey.segments)
    else:
        read = partial(_uneven_blocks, times, samples, pace_s)
    return Timeline(rate_hz, times.length, read, warnings + notes, samples, times)


def _spool(path: Path, rows: Iterable[Stamped], place: str) -> tuple[Spool, Spool, float, float]:
    """Store times, counted from the first, and samples. Also returns the shortest and the longest step."""
    times, samples = Spool(), Spool()
    origin_s = last_s = math.nan
    shortest_s, longest_s = math.inf, 0.0
    for batch in rows:
        if not len(batch.times_s):
            continue
        if not times.length:
            origin_s = last_s = float(batch.times_s[0])
        stamps = batch.times_s
        with np.errstate(all="ignore"):
            steps_s = stamps[1:] - stamps[:-1]
            joins_s = [float(stamps[0]) - last_s] if times.length else []
        shortest_s = float(np.min([shortest_s, steps_s.min(initial=math.inf), *joins_s]))
        longest_s = float(np.max([longest_s, steps_s.max(initial=0), *joins_s]))
        if not (shortest_s >= 0 and max(abs(origin_s), abs(stamps[-1])) < _LATEST_S):
            raise _time_error(path, batch, last_s, place)
        last_s = float(stamps[-1])
        times.append(stamps - origin_s if origin_s else stamps)
        samples.append(batch.samples)
    if not times.length:
        raise InputError(path, "holds no samples", "Check that the recording was saved")
    return times, samples, shortest_s, longest_s


def _usual_pace(times: Spool) -> tuple[float, int]:
    """Find the median pace, which is 0 if the stamps never advance, and the longest run."""
    paces, weights, longest_run = [], [], 1
    for _, _, counts, steps_s in _runs(times):
        longest_run = max(longest_run, int(counts.max()))
        thinned = steps_s[:: len(counts) // 4096 + 1] / counts[:: len(counts) // 4096 + 1]
        if len(thinned := np.sort(thinned[thinned > 0])):
            paces.append(thinned[(len(thinned) - 1) // 2])
            weights.append(len(counts))
    pace_s = float(np.quantile(paces, 0.5, weights=weights, method="inverted_cdf")) if paces else 0.0
    return pace_s, longest_run


def _time_error(path: Path, batch: Stamped, last_s: float, place: str) -> InputError:
    is_absurd = ~(np.abs(batch.times_s) < _LATEST_S)
    if is_absurd.any():
        return InputError(path, f"has no valid time at {place} {batch.places[is_absurd.argmax()]}", "Correct that row")
    where = batch.places[(np.diff(batch.times_s, prepend=last_s) < 0).argmax()]
    mend = "Check for a change of unit, a clock that was reset, rows out of order or several recordings in one file"
    return InputError(path, f"time runs backwards at {place} {where}", mend)


def _runs(times: Spool) -> Iterator[tuple[NDArray[np.int64], Doubles, NDArray[np.int64], Doubles]]:
    """Yield whole runs as arrays: first index, stamp, count, and step to the next stamp (0 for the very last)."""
    position = 0
    while position < times.length:
        stamps = times.take(position, BLOCK_SAMPLES + 2)
        steps_s = np.diff(stamps, append=stamps[-1])
        is_final = position + len(stamps) == times.length
        if steps_s[:-1].all():
            count = len(stamps) - (not is_final)
            yield np.arange(position, position + count), stamps[:count], np.ones(count, np.int64), steps_s[:count]
            position += count
            continue
        lasts = np.flatnonzero(steps_s)
        if is_final or not len(lasts):
            lasts = np.append(lasts, len(stamps) - 1)
        counts = np.diff(lasts, prepend=-1)
        yield position + lasts + 1 - counts, stamps[lasts], counts, steps_s[lasts]
        position += int(lasts[-1]) + 1


def _gaps_after(counts: NDArray[np.int64], steps_s: Doubles, pace_s: float) -> NDArray[np.intp]:
    """Find the runs that a gap follows. A first run may be partial, so the next one's count is allowed too."""
    suspects = np.flatnonzero(steps_s > GAP_STEPS * pace_s)
    sharers = np.maximum(counts[suspects], counts[np.minimum(suspects + 1, len(counts) - 1)])
    return suspects.compress(steps_s[suspects] > (GAP_STEPS + 2 * (sharers - 1)) * pace_s)


def _survey(path: Path, times: Spool, pace_s: float) -> _Survey:
    segments, span_s, long_steps, longest_step_s = [(0, 0.0)], 0.0, 0, 0.0
    for firsts, stamps, counts, steps_s in _runs(times):
        gaps = _gaps_after(counts, steps_s, pace_s)
        segments += zip((firsts[gaps] + counts[gaps]).tolist(), (stamps[gaps] + steps_s[gaps]).tolist(), strict=True)
        if len(segments) > _MAX_SEGMENTS:
            raise InputError(path, f"has more than {_MAX_SEGMENTS:,} gaps", "Check its time column")
        steps_s[gaps] = 0
        span_s += float(steps_s.sum())
        suspects = np.flatnonzero(steps_s > _LONG_STEP * pace_s)
        long_steps += int(np.count_nonzero(steps_s[suspects] > _LONG_STEP * pace_s * counts[suspects]))
        longest_step_s = max(longest_step_s, float(steps_s.max()))
    return _Survey(segments, (times.length - len(segments)) / span_s, long_steps, longest_step_s)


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


def _uneven_blocks(times: Spool, samples: Spool, pace_s: float, start_s: float) -> Iterator[Block]:
    segment = 0
    for firsts, stamps, counts, steps_s in _runs(times):
        gaps = _gaps_after(counts, steps_s, pace_s)
        # Samples that share a stamp are spread up to the next one, so that times always rise.
        paces_s = np.where(steps_s > 0, steps_s / counts, pace_s)
        paces_s[gaps] = pace_s
        count, ranks = int(counts.sum()), firsts - firsts[0]
        times_s = np.repeat(stamps, counts) + (np.arange(count) - np.repeat(ranks, counts)) * np.repeat(paces_s, counts)
        values, cuts = samples.take(int(firsts[0]), count), ranks[gaps] + counts[gaps]
        for number, (part, part_s) in enumerate(zip(np.split(values, cuts), np.split(times_s, cuts), strict=True)):
            if len(part) and part_s[-1] >= start_s:
                yield Block(part, float(part_s[0]), segment + number, part_s)
        segment += len(gaps)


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
