"""Put recordings on the calendar, and hold findings against a declared period."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from itertools import product

from powersig.audit.declaration import Declaration, seconds_of
from powersig.audit.terms import Terms
from powersig.audit.verdict import Finding
from powersig.formats.zones import tzinfo_of
from powersig.trace import Trace

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
FARTHEST_ZONE_S = 14 * 3600
_ZONE_STEP_S, SAME_START_S = 900, 120  # zones differ by quarters of an hour, and a watch is read to a minute or two
ZONE_SHIFTS_S = range(-FARTHEST_ZONE_S, FARTHEST_ZONE_S + 1, _ZONE_STEP_S)
FIRST_GPU_S = 946_684_800  # a clock that shows less than the year 2000 was never set
SLOWEST_POLL_S = 75.0  # a loop that sleeps for a minute takes a little longer
_ONE_POLL_S = 0.1  # over which a logger staggers the rows of a node's GPUs


@dataclass(frozen=True)
class Clock:
    """A recording's time zero in seconds since 1970. Unless it `is_zoned`, that takes its stamps for UTC."""

    origin_s: float
    is_zoned: bool = True

    @classmethod
    def of(cls, started: str | None) -> "Clock | None":
        """The clock of a trace that says when it `started`."""
        with suppress(OverflowError, TypeError, ValueError):  # a recorder's note is free-form
            moment = datetime.fromisoformat(started or "")
            return cls((moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH).total_seconds(), bool(moment.tzinfo))
        return None

    @classmethod
    def readings(cls, stamped: Iterable[str], *near_s: float) -> Iterator["Clock"]:
        """The clocks that a trace's `stamped` can mean. A year or date that it lacks is taken from near some times."""
        for text, time_s, days in product(stamped, near_s, (-1, 0, 1)):
            wall, _, zone = text.partition(" ")
            with suppress(OverflowError, ValueError):  # few years have a 29 February
                lacking = (_EPOCH + timedelta(days, time_s)).isoformat()[: 10 - wall.index("T")]
                moment = datetime.fromisoformat(lacking + wall).replace(tzinfo=tzinfo_of(zone) if zone else UTC)
                yield from (cls(moment.replace(fold=fold).timestamp(), bool(zone)) for fold in (0, 1))

    def may_begin_at(self, time_s: float) -> bool:
        """Whether this clock's zero is that time in a zone that it can be in. One that was never set fits any."""
        shift_s = time_s - self.origin_s
        is_near = abs(shift_s) <= FARTHEST_ZONE_S * (not self.is_zoned) + SAME_START_S
        return self.origin_s < FIRST_GPU_S or (is_near and abs(math.remainder(shift_s, _ZONE_STEP_S)) <= SAME_START_S)

    @classmethod
    def origin_of(cls, trace: Trace) -> float:
        """A trace's time zero, on an axis that the other GPUs of its node share."""
        clock = cls.of(trace.started)
        return clock.origin_s if clock else trace.offset_s

    def date(self, time_s: float | None) -> str | None:
        """A time in ISO 8601: in UTC if the zone is known, and else as the stamps have it."""
        with suppress(OverflowError):
            if time_s is not None:
                moment = _EPOCH + timedelta(seconds=round(self.origin_s + time_s, 3))
                digits = "milliseconds" if moment.microsecond else "seconds"
                return moment.replace(tzinfo=UTC if self.is_zoned else None).isoformat(timespec=digits)
        return None


@dataclass(frozen=True)
class Calendar:
    """Dates the recordings of one audit. `earliest_s` is the first of their stamps that name no zone."""

    declaration: Declaration
    earliest_s: float | None = None

    @classmethod
    def of(cls, declaration: Declaration, starts: Iterable[str | None]) -> "Calendar":
        clocks = filter(None, map(Clock.of, starts))
        return cls(
            declaration,
            min((each.origin_s for each in clocks if not each.is_zoned or each.origin_s < FIRST_GPU_S), default=None),
        )

    def clock(self, started: str | None, offset_s: float | None, stamped: Sequence[str] = ()) -> Clock | None:
        """A recording's clock. One with no date that may have begun at `recording_start` gives its `offset_s`.

        A recording's own dates stand. `recording_start` can only add their zone, and what `stamped` leaves open.
        """
        own, word = Clock.of(started), self.declaration.recording_start
        if not own and (word is None or offset_s is None):
            return self._nearest_to_period(stamped)
        if word is None or (own and own.is_zoned and own.origin_s > FIRST_GPU_S):
            return own
        if own:
            earliest_s = self.earliest_s or own.origin_s
            fits = Clock(earliest_s, is_zoned=False).may_begin_at(seconds_of(word))
            return Clock(own.origin_s + (seconds_of(word) - earliest_s)) if fits else own
        readings = list(Clock.readings(stamped, said_s := seconds_of(word) + (offset_s or 0)))
        if not readings or any(each.may_begin_at(said_s) for each in readings):
            return Clock(said_s)
        return min(readings, key=lambda each: abs(each.origin_s - said_s))

    def _nearest_to_period(self, stamped: Sequence[str]) -> Clock | None:
        """The period supplies a year or the order of day and month, if one fits best. A time of day fits any day."""
        if not (period := self.declaration.period_s) or any(text.startswith("T") for text in stamped):
            return None
        readings = {each for each in Clock.readings(stamped, *period) if each.origin_s > FIRST_GPU_S}
        away_s = {each: max(period[0] - each.origin_s, each.origin_s - period[1], 0) for each in readings}
        nearest = [each for each in readings if away_s[each] == min(away_s.values())]
        return nearest[0] if len(nearest) == 1 else None

    def place(self, finding: Finding, clock: Clock | None, terms: Terms) -> Finding:
        """Date a finding. What happened wholly outside the declared period says nothing about the claim.

        The first and last windows of a finding about work reach beyond that work, by up to their length.
        """
        if finding.kind == "unknown-zone":
            return replace(finding, verdict="inconclusive" if self.declaration.period_s else "consistent")
        if clock is None:
            return finding
        dated = replace(finding, start=clock.date(finding.start_s), end=clock.date(finding.end_s))
        period = self.declaration.period_s
        if period is None or (finding.verdict == "consistent" and not finding.is_about_work) or finding.start_s is None:
            return dated
        end_s = math.inf if finding.end_s is None else clock.origin_s + finding.end_s
        reach_s = min(end_s - period[0], period[1] - clock.origin_s - finding.start_s)
        slack_s = terms.window_s - terms.hop_s if finding.is_about_work else _ONE_POLL_S * (finding.end_s is not None)
        if reach_s <= (slack_s if clock.is_zoned else -FARTHEST_ZONE_S):
            detail = f"outside the declared period: {finding.detail}"
            return replace(dated, verdict="consistent", detail=detail, is_outside=True)
        is_within = period[0] <= clock.origin_s + finding.start_s + terms.hop_s and end_s <= period[1] + terms.hop_s
        if finding.verdict == "violation" and reach_s < terms.window_s and not is_within:
            doubt = "at the edge of" if reach_s > slack_s else "if the stamps are in UTC, outside"
            detail = f"{doubt} the declared period: {finding.detail}"
            return replace(dated, kind="weak-match", verdict="inconclusive", detail=detail)
        return dated
