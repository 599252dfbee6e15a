"""Date a file that begins in the hour which autumn repeats, and whose stamps name no zone.

The readers take it for the first of the two hours. Its own later stamps may show that it is the second, and else only
its neighbours can. A trace that is still in doubt has a `repeated-hour` note.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

import numpy as np

from powersig.errors import InputError
from powersig.formats.streams import Doubles, gap_s
from powersig.formats.zones import settle_zone, tzinfo_of
from powersig.trace import Block, DeviceStream, Note, ReadOptions, Trace

# Files that follow each other meet within this time. No clock goes back by more than two hours.
_SEAM_S, _MOST_REPEAT_S = 30.0, 7200.0
_DOUBT = "begins in the hour that daylight saving repeats, so its dates are ambiguous, and are taken as of the"
_FIRST, _SECOND = (Note("repeated-hour", f"{_DOUBT} {hour} one; log in UTC") for hour in ("first", "second"))


def _moment(trace: Trace, time_s: float = 0.0) -> datetime:
    return datetime.fromisoformat(trace.started or "").astimezone(UTC) + timedelta(seconds=time_s)


def _repeat_s(trace: Trace, zone: str | None, time_s: float = 0.0) -> float:
    """Say how much later the zone's clocks show a trace's time again. 0 if they never do."""
    if not ((zone := settle_zone(trace.zone_said, zone)) and trace.started and "1970" < trace.started < "3000"):
        return 0.0
    local = _moment(trace, time_s).astimezone(tzinfo_of(zone))
    return local.replace(fold=1).timestamp() - local.timestamp()


def is_twofold(trace: Trace) -> bool:
    """Say whether a trace is dated to the first hour only for lack of evidence."""
    return _FIRST in trace.notes


@dataclass(frozen=True)
class Placing:
    """How much later a file is than it was read, and whether that is known."""

    later_s: float = 0.0
    is_sure: bool = False

    def of(self, trace: Trace) -> Trace:
        if not is_twofold(trace) or self == Placing():
            return trace
        notes = tuple(each for each in trace.notes if each != _FIRST)
        warnings = tuple(each for each in trace.warnings if each != _FIRST.detail)
        placed = replace(trace, started=_moment(trace, self.later_s).isoformat(), notes=notes, warnings=warnings)
        return placed if self.is_sure else placed.noting(_SECOND)


def open_dated(reader: Callable[[ReadOptions], list[Trace]], options: ReadOptions) -> list[Trace]:
    """Open a file, and if it begins in the repeated hour, again without the zone, to see what its stamps do."""
    first = min(traces := reader(options), key=lambda each: each.offset_s)
    zone = settle_zone(first.zone_said, options.timezone)
    # Arrays get their zone only later.
    is_local = bool(first.started and zone and not datetime.fromisoformat(first.started).tzinfo)
    first = _zoned(first, zone, 0) if is_local else first
    if not _repeat_s(first, zone):
        return traces
    try:
        plain = reader(replace(options, timezone=""))
    except InputError:  # the stamps go back, which only the zone explains
        return traces
    wall = min(plain, key=lambda each: each.offset_s)
    if not wall.started or datetime.fromisoformat(wall.started).tzinfo or len(wall.notes) > len(first.notes):
        return traces
    last_s = max(wall.end_of(block) for block in wall.blocks()) - 1.5 / wall.rate_hz
    if _repeat_s(first, zone, max(last_s, 0)):
        return [trace if is_twofold(trace) else trace.noting(_FIRST) for trace in traces]
    # Stamps that leave the hour without ever going back are of the second.
    return [replace(_zoned(trace, zone, 1), zone_said=first.zone_said) for trace in plain]


def _zoned(trace: Trace, zone: str | None, fold: int) -> Trace:
    if not (trace.started and zone):
        return trace
    local = datetime.fromisoformat(trace.started).replace(tzinfo=tzinfo_of(zone), fold=fold)
    return replace(trace, started=local.astimezone(UTC).isoformat())


@dataclass(frozen=True)
class _Readings:
    """A file's first device near the repeated hour, in seconds since 1970. `is_sure` is said of those times."""

    devices: frozenset[str]
    times_s: Doubles
    samples: Doubles
    is_sure: bool

    def distance_s(self, other: "_Readings") -> float:
        """From the end of either to the start of the other, which is negative if they overlap."""
        return float(max(self.times_s[0] - other.times_s[-1], other.times_s[0] - self.times_s[-1]))

    def contradicts(self, other: "_Readings") -> bool:
        if self.distance_s(other) > -_SEAM_S or self.devices.isdisjoint(other.devices):
            return False
        _, ours, theirs = np.intersect1d(self.times_s.round(1), other.times_s.round(1), return_indices=True)
        return not (len(ours) and np.allclose(self.samples[ours], other.samples[theirs], equal_nan=True))

    def is_twin(self, other: "_Readings") -> bool:
        """Say whether the two begin with the same stamp and yet differ, so that only their names can order them."""
        return abs(self.times_s[0] - other.times_s[0]) < _SEAM_S and self.contradicts(other)


def place_files(
    files: Iterable[tuple[list[Trace], str | None]],
    doubts_s: Sequence[float],
    starts_s: Sequence[float],
    period_s: Sequence[float],
) -> list[Placing]:
    """Give each twofold file the hour in which it contradicts no other and lies nearest to one.

    `files` holds each one's devices and zone, `doubts_s` the dates of the twofold ones, and `starts_s` any moment at
    which a file is known to begin. Of two files with the same stamps, the one whose name comes first is the earlier.
    Files that stay in doubt are laid so as to leave the least time out, between them and of any `period_s`.
    """
    known = [_Readings(frozenset(), np.array([start_s]), np.zeros(1), is_sure=True) for start_s in starts_s]
    placings, waiting = list[Placing](), list[tuple[str, int, _Readings, float]]()
    for number, (traces, zone) in enumerate(files):
        placings.append(Placing())
        origin_s = _moment(traces[0]).timestamp()
        from_s, to_s = min(doubts_s) - _MOST_REPEAT_S - origin_s, max(doubts_s) + 2 * _MOST_REPEAT_S - origin_s
        near = replace(traces[0], start_s=max(from_s, 0), end_s=max(to_s, 0))
        devices = frozenset(str(each.identity.hardware if each.identity else each.device) for each in traces)
        times_s = near.times_s().astype(np.float64) + origin_s
        readings = _Readings(devices, times_s, near.samples().astype(np.float64), is_sure=True)
        if is_twofold(near):
            waiting.append((near.source, number, readings, _repeat_s(near, zone)))
        elif len(times_s):
            known.append(readings)
    hours = {}
    for name, number, own, repeat_s in waiting:
        twins = [other for other, _, theirs, _ in waiting if own.is_twin(theirs)]
        for later_s in [repeat_s * (min(twins) < name)] if twins else [0.0, repeat_s]:
            hours[number, later_s] = replace(own, times_s=own.times_s + later_s)
    best, least = _spread(hours, known, period_s)
    firsts_s = {n: hours[n, 0.0].times_s[0] for n, each in best.items() if (n, 0.0) in hours and not each.is_sure}
    free = {number for number, later_s in hours if later_s and number in firsts_s}
    # Any of them may be the first of all, and then those with earlier stamps are of the second hour.
    for start_s in [*sorted({each // _SEAM_S * _SEAM_S for each in firsts_s.values()})[1:], math.inf] if free else ():
        if least == (False, 0):
            break
        left = {
            (n, later_s): hour
            for (n, later_s), hour in hours.items()
            if later_s or n not in free or firsts_s[n] >= start_s
        }
        best, least = min((best, least), _spread(left, known, period_s), key=lambda pair: pair[1])
    return [best.get(number, each) for number, each in enumerate(placings)]


def _spread(
    hours: Mapping[tuple[int, float], _Readings], given: Sequence[_Readings], period_s: Sequence[float]
) -> tuple[dict[int, Placing], tuple[bool, int]]:
    """Choose one of each file's `hours`. Also say whether any is contradicted, and how much time is left out."""
    known, placings, is_contradicted = list(given), dict[int, Placing](), False
    misfits = {choice: _misfit(hour, known) for choice, hour in hours.items()}
    # The file that fits best goes first, so that what is known spreads from one file to the next.
    while misfits:
        number, later_s = best = min(misfits, key=lambda choice: (misfits[choice], hours[choice].times_s[0]))
        sure = [each for each in known if each.is_sure]
        fit = _misfit(hours[best], sure)
        others = [_misfit(hours[each], sure) for each in misfits if each[0] == number and each != best]
        is_sure = any(fit < other and (fit == (False, _SEAM_S) or other[0]) for other in others)
        placings[number], is_contradicted = Placing(later_s, is_sure), is_contradicted or misfits[best][0]
        known.append(replace(hours[best], is_sure=is_sure))
        misfits = {each: _misfit(hours[each], known[-1:], *old) for each, old in misfits.items() if each[0] != number}
    extents = np.array(sorted([*((each.times_s[0], each.times_s[-1]) for each in known), *((s, s) for s in period_s)]))
    holes_s = extents[1:, 0] - np.maximum.accumulate(extents[:-1, 1])
    return placings, (is_contradicted, round(holes_s[holes_s > _SEAM_S].sum() / _SEAM_S))


def _misfit(
    readings: _Readings, others: Sequence[_Readings], is_contradicted: bool = False, distance_s: float = math.inf
) -> tuple[bool, float]:
    """Say whether any other file contradicts these readings, and how far the nearest is, given that of earlier ones."""
    distance_s = min([distance_s, *map(readings.distance_s, others)])
    return is_contradicted or any(map(readings.contradicts, others)), max(distance_s, _SEAM_S)


def dated_on(
    stream: DeviceStream, zone: str | None, reopen: Callable[[], list[Trace]], after_s: float | None
) -> DeviceStream:
    """Date the stream of a file that begins at or `after_s`, in seconds since 1970. `reopen` reads the file whole."""
    placed, ends_s, later_s = dict[str, Trace](), dict[str, float](), dict[str, float]()
    closed = set[str]()
    for trace, item in stream:
        if (name := trace.device) not in placed:
            placed[name] = _dated_after(trace, zone, reopen, after_s) if _repeat_s(trace, zone) else trace
            later_s[name] = _repeat_s(trace, zone) - _repeat_s(placed[name], zone)
        # The reader, which counts from the first hour, puts a gap where the stamps leave it.
        if isinstance(item, Block) and later_s[name] and not _repeat_s(trace, zone, item.start_s):
            start_s = item.start_s - later_s[name]
            if start_s - ends_s.pop(name, -math.inf) < gap_s(1 / trace.rate_hz):
                closed.add(name)
            times_s = None if item.times_s is None else item.times_s - later_s[name]
            yield placed[name], Block(item.samples, start_s, item.segment - (name in closed), times_s)
        else:
            ends_s |= {name: trace.end_of(item)} if isinstance(item, Block) else {}
            yield placed[name], item


def _dated_after(trace: Trace, zone: str | None, reopen: Callable[[], list[Trace]], after_s: float | None) -> Trace:
    whole = next((each for each in reopen() if each.device == trace.device), trace)
    if not is_twofold(whole):
        return replace(trace, started=whole.started)
    trace, repeat_s = trace if is_twofold(trace) else trace.noting(_FIRST), _repeat_s(trace, zone)
    late_s = math.inf if after_s is None else after_s - _moment(trace).timestamp()
    if _SEAM_S < late_s <= repeat_s + _SEAM_S:
        return Placing(repeat_s, is_sure=True).of(trace)
    return Placing(is_sure=abs(late_s) <= _SEAM_S).of(trace)
