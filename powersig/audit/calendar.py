"""Put recordings on the calendar, and hold findings against a declared period."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

from powersig.audit.declaration import Declaration, seconds_of
from powersig.audit.verdict import Finding
from powersig.trace import Trace

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_FARTHEST_ZONE_S = 14 * 3600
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
        return cls(declaration, min((each.origin_s for each in clocks if not each.is_zoned), default=None))

    def clock(self, started: str | None, offset_s: float | None) -> Clock | None:
        """A recording's clock. One with no date that may have begun at `recording_start` gives its `offset_s`."""
        own, word = Clock.of(started), self.declaration.recording_start
        if word is None or (own and own.is_zoned):
            return own
        if own:
            return Clock(seconds_of(word) + own.origin_s - (self.earliest_s or own.origin_s))
        return None if offset_s is None else Clock(seconds_of(word) + offset_s)

    def place(self, finding: Finding, clock: Clock | None, overlap_s: float = 0.0) -> Finding:
        """Date a finding. What happened wholly outside the declared period says nothing about the claim.

        For `overlap_s` at either end, a finding about work shares its time with windows that agree.
        """
        if clock is None:
            return finding
        dated = replace(finding, start=clock.date(finding.start_s), end=clock.date(finding.end_s))
        period = self.declaration.period_s
        if period is None or (finding.verdict == "consistent" and not finding.is_about_work) or finding.start_s is None:
            return dated
        slack_s = overlap_s if finding.is_about_work else _ONE_POLL_S * (finding.end_s is not None)
        margin_s = -slack_s if clock.is_zoned else _FARTHEST_ZONE_S
        is_before = finding.end_s is not None and clock.origin_s + finding.end_s + margin_s <= period[0]
        if is_before or clock.origin_s + finding.start_s - margin_s >= period[1]:
            detail = f"outside the declared period: {finding.detail}"
            return replace(dated, verdict="consistent", detail=detail, is_outside=True)
        return dated
