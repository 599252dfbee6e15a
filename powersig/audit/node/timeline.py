"""Lay a node's recordings on one axis of time, count each moment once, and find what they leave out."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import product
from zoneinfo import ZoneInfo

from powersig.audit.decision.rules import STALL_S
from powersig.audit.declaration import IDLE, Declaration, seconds_of
from powersig.audit.spans import UNEXPLAINED, UNOBSERVED, Interval, Span, changed, clipped, holes, layered, union
from powersig.audit.terms import Terms
from powersig.audit.verdict import Finding, RowVerdict, TimeAccount, severity, worst
from powersig.formats.channels import rail_owner
from powersig.trace import Trace

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_FARTHEST_ZONE_S = 14 * 3600
_ZONE_STEP_S, _SAME_START_S = 900, 120  # zones differ by quarters of an hour, and a watch is read to a minute or two
_FIRST_GPU_S = 946_684_800  # a clock that shows less than the year 2000 was never set
_ONE_POLL_S = 0.1  # over which a logger staggers the rows of a node's GPUs
# No GPU of today draws this much: the GB300 is rated at 1,400 W.
_MOST_OF_ONE_GPU_W = 1500.0
WHOLE_FEED = (
    "this sensor is on a whole server's feed and counts as one device. It cannot show which GPU did what, and one GPU "
    "can hide among the others, the processors and the fans"
)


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
                moment = datetime.fromisoformat(lacking + wall).replace(tzinfo=ZoneInfo(zone) if zone else UTC)
                yield from (cls(moment.replace(fold=fold).timestamp(), bool(zone)) for fold in (0, 1))

    def may_begin_at(self, time_s: float) -> bool:
        """Whether this clock's zero is that time in a zone that it can be in. One that was never set fits any."""
        shift_s = time_s - self.origin_s
        is_near = abs(shift_s) <= _FARTHEST_ZONE_S * (not self.is_zoned) + _SAME_START_S
        return self.origin_s < _FIRST_GPU_S or (is_near and abs(math.remainder(shift_s, _ZONE_STEP_S)) <= _SAME_START_S)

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
            min((each.origin_s for each in clocks if not each.is_zoned or each.origin_s < _FIRST_GPU_S), default=None),
        )

    def clock(self, started: str | None, offset_s: float | None, stamped: Sequence[str] = ()) -> Clock | None:
        """A recording's clock. One with no date that may have begun at `recording_start` gives its `offset_s`.

        A recording's own dates stand. `recording_start` can only add their zone, and what `stamped` leaves open.
        """
        own, word = Clock.of(started), self.declaration.recording_start
        if word is None or (own and own.is_zoned and own.origin_s > _FIRST_GPU_S):
            return own
        if own:
            earliest_s = self.earliest_s or own.origin_s
            fits = Clock(earliest_s, is_zoned=False).may_begin_at(seconds_of(word))
            return Clock(own.origin_s + (seconds_of(word) - earliest_s)) if fits else own
        if offset_s is None:
            return None
        readings = list(Clock.readings(stamped, said_s := seconds_of(word) + offset_s))
        if not readings or any(each.may_begin_at(said_s) for each in readings):
            return Clock(said_s)
        return min(readings, key=lambda each: abs(each.origin_s - said_s))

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
        if reach_s <= (slack_s if clock.is_zoned else -_FARTHEST_ZONE_S):
            detail = f"outside the declared period: {finding.detail}"
            return replace(dated, verdict="consistent", detail=detail, is_outside=True)
        is_within = period[0] <= clock.origin_s + finding.start_s + terms.hop_s and end_s <= period[1] + terms.hop_s
        if finding.verdict == "violation" and reach_s < terms.window_s and not is_within:
            doubt = "at the edge of" if reach_s > slack_s else "if the stamps are in UTC, outside"
            detail = f"{doubt} the declared period: {finding.detail}"
            return replace(dated, kind="weak-match", verdict="inconclusive", detail=detail)
        return dated


@dataclass(frozen=True)
class Device:
    """One device's rows, and its spans in the audit's time. `undated_s` of those were judged without a date."""

    name: str
    rows: tuple[RowVerdict, ...]
    spans: tuple[Span, ...]
    time: TimeAccount
    undated_s: float


@dataclass(frozen=True)
class Node:
    """The audit's time runs from 0 to `length_s`: the declared period, or else all that was recorded.

    `clock` dates it. Each row has its findings dated, and its `offset_s` in that time.
    """

    rows: tuple[RowVerdict, ...]
    devices: tuple[Device, ...]
    clock: Clock | None
    length_s: float
    dated: tuple[bool, ...]
    has_assumed_zone: bool


def extent_of(row: RowVerdict) -> Interval:
    """The audit's time that a row was read over."""
    return row.offset_s + row.start_s, row.offset_s + row.start_s + row.time.read_s


def in_order(names: Iterable[str]) -> list[str]:
    """GPU 2 comes before GPU 10."""
    return sorted(set(names), key=lambda name: [part.zfill(9 * part.isdecimal()) for part in re.split(r"(\d+)", name)])


def lay_out(rows: Sequence[RowVerdict], terms: Terms) -> Node:
    declaration = terms.declaration
    rows = _named(rows, declaration)
    calendar = Calendar.of(declaration, (row.started for row in rows))
    # The auditor's word on when the recording began can date only one recording of each device.
    contents = Counter(device for device, _ in {(row.device, row.course.content) for row in rows})
    clocks = [
        calendar.clock(row.started, row.course.offset_s if contents[row.device] == 1 else None, row.course.stamped)
        for row in rows
    ]
    placed = [_placed(row, calendar, clock, terms) for row, clock in zip(rows, clocks, strict=True)]
    starts_s = [clock.origin_s + row.start_s for row, clock in zip(rows, clocks, strict=True) if clock]
    period, is_zoned = declaration.period_s, all(clock.is_zoned for clock in clocks if clock)
    zero_s = period[0] if period else min(starts_s, default=0.0)
    placed = [replace(r, offset_s=c.origin_s - zero_s) if c else r for r, c in zip(placed, clocks, strict=True)]
    by_device = defaultdict[str, list[int]](list)
    for number, row in enumerate(placed):
        if row.error is None:
            by_device[row.device].append(number)
    for numbers in by_device.values():
        _line_up(placed, [n for n in numbers if clocks[n]], [n for n in numbers if not clocks[n]], period)
    length_s = period[1] - period[0] if period else max(extent_of(row)[1] for row in placed)
    devices = tuple(
        _device(name, [(placed[n], bool(clocks[n])) for n in by_device[name]], length_s if period else None)
        for name in in_order(by_device)
    )
    clock = Clock(zero_s, is_zoned or bool(period)) if starts_s else None
    return Node(tuple(placed), devices, clock, length_s, tuple(map(bool, clocks)), not is_zoned)


def _named(rows: Sequence[RowVerdict], declaration: Declaration) -> Sequence[RowVerdict]:
    """A recording that names no device is of the declared GPU, if only one is declared."""
    if len(declaration.gpus or ()) != 1 or any(row.device for row in rows):
        return rows
    (name,) = declaration.gpus or ()
    return [replace(row, device=name, findings=tuple(replace(f, device=name) for f in row.findings)) for row in rows]


def _placed(row: RowVerdict, calendar: Calendar, clock: Clock | None, terms: Terms) -> RowVerdict:
    """Date a row's findings, and let them have their say on its spans."""
    spans, timed = list(row.course.spans), [each for each in row.findings if each.end_s is not None]

    def during(findings: Iterable[Finding]) -> Iterator[Interval]:
        return ((each.start_s or 0, each.end_s or 0) for each in findings)

    # An operator can copy samples, and what ran meanwhile is then unknown.
    for kind, label in ((IDLE, IDLE), ("replay", UNOBSERVED), ("stall", UNOBSERVED), ("gaps", UNOBSERVED)):
        booked = partial(Span._replace, label=label, workload="", rival=None, power_w=None, is_judged=label == IDLE)
        spans = changed(spans, during(each for each in timed if each.kind == kind), booked)
    if doubted := union(during(each for each in timed if each.is_about_work)):
        spans = changed(spans, doubted, _unforgiven)
        spans = changed(
            spans, _around(doubted, (row.start_s, row.start_s + row.time.read_s), terms), partial(_doubted, terms)
        )
    unjudged = during(each for each in timed if each.verdict == "inconclusive" and not each.is_about_work)
    spans = changed(spans, unjudged, partial(Span._replace, is_judged=False))
    findings = tuple(calendar.place(each, clock, terms) for each in row.findings)
    course = replace(row.course, spans=tuple(spans))
    return replace(row, findings=findings, verdict=worst(each.verdict for each in findings), course=course)


def _around(findings: Sequence[Interval], whole: Interval, terms: Terms) -> Iterator[Interval]:
    """The time of some findings, and all that matches only briefly beside them.

    A finding's first and last windows reach into the work around it. Where that lasts, its edge is placed more finely.
    """
    lasting = (each for each in holes(findings, *whole) if each[1] - each[0] >= terms.stretch_s)
    return holes(union((start_s - terms.window_s, end_s + terms.window_s) for start_s, end_s in lasting), *whole)


def _doubted(terms: Terms, span: Span) -> Span:
    is_classified = terms.reference is None or terms.declaration.allow_unenrolled
    is_sure = is_classified and (span.label, span.workload, span.rival) == ("training", "", None)
    return span._replace(rival=span.label if is_sure else UNEXPLAINED) if span.is_cleared else span


def _unforgiven(span: Span) -> Span:
    """Within an alarm, a slight mismatch is no longer taken for an outlier."""
    if span.rival != UNEXPLAINED or not span.workload:
        return span
    return span._replace(label=UNEXPLAINED, workload="", rival=span.label)


def _line_up(rows: list[RowVerdict], dated: list[int], undated: list[int], period: Interval | None) -> None:
    """Undated recordings get the benefit of the doubt: they follow each other, after any that have a date."""
    ends_s = (extent_of(rows[n])[1] for n in dated)
    reached_s = max((end_s for end_s in ends_s if not period or 0 < end_s < period[1] - period[0]), default=0.0)
    by_content = defaultdict[str, list[int]](list)
    for number in undated:
        by_content[rows[number].course.content].append(number)
    for numbers in by_content.values():
        shift_s = reached_s + rows[numbers[0]].course.offset_s - min(rows[n].start_s for n in numbers)
        for number in numbers:
            rows[number] = replace(rows[number], offset_s=shift_s)
        reached_s = max(extent_of(rows[n])[1] for n in numbers)


def _device(name: str, rows: list[tuple[RowVerdict, bool]], period_s: float | None) -> Device:
    worst_first = sorted(rows, key=lambda pair: -severity(pair[0].verdict))
    dated, undated = (
        layered([span.later(row.offset_s) for span in row.course.spans] for row, has in worst_first if has == is_dated)
        for is_dated in (True, False)
    )
    spans = [*(dated if period_s is None else clipped(dated, 0, period_s)), *undated]
    undated_s = sum(span.seconds for span in undated if span.is_judged)
    own = tuple(row for row, _ in rows)
    return Device(name, own, tuple(sorted(spans, key=lambda span: span.start_s)), _time(own), undated_s)


def _time(rows: Sequence[RowVerdict]) -> TimeAccount:
    """Each row counts by the share of its time that no fuller row has."""
    taken: list[Interval] = []
    parts = []
    for row in sorted(rows, key=lambda row: -row.time.used_s):
        if row.time.read_s:
            free = list(holes(taken, *extent_of(row)))
            share = 1 if free == [extent_of(row)] else sum(end - start for start, end in free) / row.time.read_s
            parts.append(row.time.scaled(share))
            taken = union([*taken, extent_of(row)])
    return TimeAccount.total(parts)


def judged_s(device: Device) -> float:
    return sum(span.seconds for span in device.spans if span.is_judged)


def cover(node: Node, terms: Terms) -> tuple[list[Device], list[Finding]]:
    """Every device, declared ones included, with its unobserved time filled in; and the findings on that time."""
    declaration = terms.declaration
    devices, has_period = {each.name: each for each in node.devices}, declaration.period_s is not None
    missing, findings = _missing(node, terms), list(_remarks(node, terms))
    expected, least_s = _expected(node), terms.hop_s / 20  # one poll reaches a node's GPUs at slightly different times
    for name in missing:
        devices[name] = Device(name, (), (), TimeAccount(0.0, 0.0, {}), 0.0)
        findings.append(Finding("device-missing", "inconclusive", f"{name} is declared, and in no input", device=name))
    for name, device in devices.items():
        due = [(0.0, node.length_s)] if has_period or name in missing else expected[name]
        seen = union(span[:2] for span in device.spans)
        absent = [hole for interval in due for hole in holes(seen, *interval) if hole[1] - hole[0] > least_s]
        filled = (*device.spans, *(Span(*hole, UNOBSERVED, is_judged=False) for hole in absent))
        devices[name] = replace(device, spans=tuple(sorted(filled, key=lambda span: span.start_s)))
        if name in missing:
            continue
        if not has_period:
            detail = "no input has samples of this device for this time"
            long = (hole for hole in absent if hole[1] - hole[0] > terms.window_s)
            findings += (_during(node, Finding("gaps", "inconclusive", detail, device=name), hole) for hole in long)
        elif node.length_s - judged_s(device) - _stalled_s(device) > min(terms.hop_s, STALL_S):
            detail = f"{judged_s(device):,.0f} s were judged of the {node.length_s:,.0f} s of the declared period"
            if device.time.used_s and not device.spans:
                first_s = min(extent_of(row)[0] for row in device.rows)
                detail += f"; the recording begins at {node.clock.date(first_s) if node.clock else 'another time'}"
            findings.append(Finding("period-not-covered", "inconclusive", detail, device=name))
    return [devices[name] for name in in_order(devices)], findings


def _stalled_s(device: Device) -> float:
    stalls = (each for row in device.rows for each in row.findings if each.kind == "stall")
    return sum((each.end_s or 0) - (each.start_s or 0) for each in stalls)


def _during(node: Node, finding: Finding, interval: Interval) -> Finding:
    start, end = (node.clock.date(each) if node.clock else None for each in interval)
    return replace(finding, start_s=interval[0], end_s=interval[1], start=start, end=end)


def _missing(node: Node, terms: Terms) -> list[str]:
    """Declared GPUs that are in no input. Devices with other names, such as UUIDs or columns, stand in for as many.

    Rails count as the GPU that they name. Those that name none are one GPU's, and may be those of any other device.
    """
    if terms.declaration.whole_server:
        return []
    declared = terms.declaration.gpus or ()
    rails = {each.name: rail_owner(each.name) for each in node.devices if each.name not in declared}
    names = (f"{rail.host} {rail.gpu}" if (rail := rails.get(each.name)) else each.name for each in node.devices)
    found = {name.strip().casefold() for name in names if name != " "} or {""}
    absent = [name for name in declared if name.casefold() not in found]
    stand_ins = [name for name in found - set(map(str.casefold, declared)) if not name.startswith("gpu ")]
    return absent[len(stand_ins) :] if all(name.startswith("GPU ") for name in absent) else absent


def _expected(node: Node) -> defaultdict[str, list[Interval]]:
    """Without a period, a device is due for as long as any recording that belongs with its own goes on."""
    together = defaultdict[tuple[str, bool], list[tuple[str, Interval]]](list)
    for row, is_dated in zip(node.rows, node.dated, strict=True):
        if row.time.read_s:
            scope = row.course.scope if is_dated else row.course.scope or row.source
            together[scope, is_dated].append((row.device, extent_of(row)))
    expected = defaultdict[str, list[Interval]](list)
    for rows in together.values():
        whole = min(extent[0] for _, extent in rows), max(extent[1] for _, extent in rows)
        for name in {name for name, _ in rows}:
            expected[name] = union([*expected[name], whole])
    return expected


def _is_outside(row: RowVerdict, period: Interval) -> bool:
    """Whether no reading of a row's incomplete stamps reaches the period."""
    for clock in Clock.readings(row.course.stamped, *period):
        start_s, slack_s = clock.origin_s + row.start_s, _FARTHEST_ZONE_S * (not clock.is_zoned)
        if period[0] - slack_s - row.time.read_s < start_s < period[1] + slack_s or clock.origin_s < _FIRST_GPU_S:
            return False
    return True


def _remarks(node: Node, terms: Terms) -> Iterator[Finding]:
    declaration = terms.declaration
    if declaration.period_s and any(each.undated_s for each in node.devices):
        detail = "the input does not say when it began, so only its length was held against the declared period"
        yield Finding("undated", "consistent", detail)
    word, read = (
        declaration.recording_start,
        [pair for pair in zip(node.rows, node.dated, strict=True) if not pair[0].error],
    )
    undated = (row for row, is_dated in read if row.course.stamped and not is_dated)
    if (period := declaration.period_s) and (stray := next((row for row in undated if _is_outside(row, period)), None)):
        detail = f"however its stamps are read, {stray.source} lies outside the declared period"
        yield Finding("misdated", "inconclusive", detail)
    if (
        word
        and node.clock
        and all(is_dated and (Clock.of(row.started) or row.course.stamped) for row, is_dated in read)
    ):
        extents = [extent_of(row) for row in node.rows if row.error is None]
        first_s, said_s = min(extents)[0], seconds_of(word) - node.clock.origin_s
        first_s, last_s = min(first_s, *(row.offset_s for row in node.rows)), max(end_s for _, end_s in extents)
        if not first_s - _SAME_START_S <= said_s <= last_s:
            detail = f"recording_start is {word}, and the recording's own stamps begin at {node.clock.date(first_s)}"
            yield Finding("misdated", "inconclusive", detail)
    if node.has_assumed_zone:
        yield Finding("assumed-utc", "consistent", "the time stamps name no zone and count as UTC; --timezone names it")
    for device in node.devices:
        if declaration.whole_server or any((span.power_w or 0) > _MOST_OF_ONE_GPU_W for span in device.spans):
            yield Finding("whole-feed", "consistent", WHOLE_FEED, device=device.name)
