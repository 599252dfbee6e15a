"""Tell from the stamps and the readings that rows are of several GPUs in turn, where no column says so."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from powersig.formats.streams import Doubles

_MOST_NODES = 32
# Steps under this show the ticks of the system's timer, which make a pattern too.
_FASTEST_S = 0.012
# One GPU's periodic work comes down to 0.3 in real logs.
_OWN_COURSE = 0.2


def find_period(times_s: Doubles, watts: Doubles, *, is_polled: bool, digit_s: float) -> int:
    """Count the GPUs of a log with no index column, from its bursts of rows. 0 if it has none.

    One poll prints a row for each GPU within milliseconds. Rounded stamps repeat too, and a sensor may send its samples
    in packets. So unless the stamps are a poller's, each reading must also be nearer to the last poll's than to its
    neighbour. `digit_s` is what the stamps' last digit stands for.
    """
    steps_s = np.diff(times_s)
    if len(steps_s) < 3 or not np.isfinite(steps_s).all():
        return 0
    is_long = steps_s > max((longest_s := np.quantile(steps_s, 0.96, method="higher")) / 2, 0)
    # A slow query splits a poll in two, and still a pause comes after each poll.
    is_pause = steps_s > max(10 * np.median(steps_s), longest_s / 20)
    counts = range(2, min(16, len(times_s) // 4) + 1)
    if period := next((n for n in counts if is_pause[n - 1 :: n].mean() > 0.6 and is_pause.mean() < 2.2 / n), 0):
        is_long = np.arange(len(steps_s)) % period == period - 1
    firsts = np.flatnonzero([True, *is_long])
    sizes, is_clear = np.diff(firsts, append=len(times_s)), bool(period)
    period = int(np.bincount(sizes[:-1], minlength=1).argmax())
    if not 2 <= period <= min(16, len(times_s) // 2) or np.mean(sizes[:-1] == period) < 0.7 or sizes[-1] > 2 * period:
        return 0
    polls = watts[firsts[sizes == period, None] + np.arange(period)]
    between, within = np.quantile(steps_s[is_long], 0.1), np.quantile(steps_s[~is_long], 0.9)
    is_rounding = between < 1.5 * digit_s or digit_s == 1
    is_clear |= bool(between > (2 if (sizes[:-1] == period).all() else 10) * within)
    is_levelled = len(polls) > 3 and 3 * np.abs(np.diff(polls, axis=0)).mean() < np.abs(np.diff(polls)).mean()
    return period * bool(is_clear and (is_levelled or (is_polled and not is_rounding)))


def misses_polls(times_s: Doubles) -> bool:
    """Say whether the pauses may be polls that one GPU missed: rows are too far apart for one poll, or keep a beat."""
    if not len(steps_s := np.diff(times_s)) or not (usual_s := np.quantile(steps_s, 0.25)) > 0.009:
        return False
    beats = steps_s / np.median(steps_s[steps_s < 1.5 * usual_s])
    pauses = beats[beats > 1.5]
    return bool(
        usual_s > 0.24 or np.mean((pauses < 12) & (abs(pauses - pauses.round()) < 0.3) if len(pauses) else 0) > 0.8
    )


def in_bursts(times_s: Doubles, digit_s: float) -> bool:
    """Say whether most rows follow another at once, and not because their stamps lack digits."""
    if len(times_s) < 24:
        return False
    short_s, long_s = np.quantile(np.diff(times_s), [0.4, 0.92], method="higher")
    return bool(long_s > max(20 * short_s, 5 * digit_s, 0.015))


def in_turns(cells: Sequence[str]) -> bool:
    """Say whether cells mostly follow each other in one order, as GPUs do even where some rows are missing."""
    followers: dict[str, int] = {}
    for (cell, after), count in Counter(pairwise(cells)).items():
        followers[cell] = max(followers.get(cell, 0), count * (cell != after))
    return sum(followers.values()) >= 0.7 * (len(cells) - 1) > 0


def alternation(watts: Doubles, *, is_paced: bool) -> int:
    """Find the period with which bare readings jump among levels, as those of several GPUs would. 0 if they do not.

    Readings that are `is_paced`, each with a stamp of its own at even steps, may be of one GPU's periodic work. That
    drifts against the polls, so then the place in the period has to explain nearly all of their variance.
    """
    is_valid = np.isfinite(watts)
    rows, valid = np.flatnonzero(is_valid), watts[is_valid]
    if not is_paced and (period := _own_courses(watts)):
        return period
    if len(valid) < 24 or not np.abs(np.diff(valid)).mean() > abs(valid.mean()) / 20:
        return 0
    for period in range(2, 3 if is_paced else min(16, len(valid) // 8) + 1):
        levels = np.bincount(rows % period, valid) / np.maximum(np.bincount(rows % period), 1)
        if levels[rows % period].var() > (0.8 if is_paced else 0.2 + 6 * period / len(valid)) * valid.var():
            return period
    return 0


def _own_courses(watts: Doubles) -> int:
    """GPUs that draw alike still each follow a course of their own, so a reading is far nearest to the last poll's."""
    if len(watts) < 200:
        return 0
    changes = [_change(watts, lag) for lag in range(1, 18)]
    return next((n for n in range(2, 17) if 0 < changes[n - 1] < _OWN_COURSE * min(*changes[: n - 1], changes[n])), 0)


def _change(values: Doubles, lag: int) -> float:
    return float(np.nansum(np.abs(values[lag:] - values[:-lag]))) / (len(values) - lag)


def _rows_in_pattern(steps_s: Doubles) -> int:
    """Count the uneven steps after which they repeat. 0 if they are even, or do not."""
    if len(steps_s) < 23 or not (uneven_s := _change(steps_s, 1)) > 0.05 * steps_s.mean():
        return 0
    counts = range(2, min(_MOST_NODES, len(steps_s) // 8) + 1)
    return next((n for n in counts if _change(steps_s, n) < 0.3 * uneven_s), 0)


def is_staggered(times_s: Doubles) -> bool:
    """Say whether steps repeat a pattern, as those of several loggers do. One that stalls keeps its pace between."""
    if not _rows_in_pattern(steps_s := np.diff(times_s)) or steps_s.mean() < _FASTEST_S:
        return False
    return bool(np.isclose(steps_s, np.median(steps_s), rtol=0.1).mean() < 0.8)


def merged_nodes(times_s: Doubles, watts: Doubles) -> int:
    """Count the GPUs that share one index, as in the merged logs of several nodes. 0 if the rows may be one GPU's.

    Their steps repeat a pattern, as those of rounded stamps do too. So either no rounding gives such stamps, or each
    reading is nearer to the one of the last poll than to its neighbour.
    """
    if not (count := _rows_in_pattern(steps_s := np.diff(times_s))):
        return 0
    is_tied, poll_s = steps_s == 0, float(np.median(times_s[count:] - times_s[:-count]))
    is_unrounded = poll_s > 1.5 and not 55 < poll_s < 65 and np.count_nonzero(np.diff(watts)[is_tied]) > len(watts) / 4
    return count * bool(is_unrounded or _change(watts, 1) > (1.25 + 4 / len(watts) ** 0.5) * _change(watts, count))
