"""Lay the recordings of a node on one axis of time, device by device, counting each moment once."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from powersig.audit.declaration import IDLE, Declaration
from powersig.audit.node.calendar import Calendar, Clock
from powersig.audit.spans import UNEXPLAINED, UNOBSERVED, Interval, Span, changed, clipped, holes, layered, union
from powersig.audit.terms import Terms
from powersig.audit.verdict import Finding, RowVerdict, TimeAccount, severity, worst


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
        spans = changed(spans, _middles(timed, terms.window_s), partial(_doubted, terms))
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


def _middles(findings: Iterable[Finding], window_s: float) -> Iterator[Interval]:
    """A window's length of each accusation. Of a brief one, the windows on either side could else clear it all."""
    for each in findings:
        if each.is_about_work and each.verdict == "violation":
            middle_s = ((each.start_s or 0) + (each.end_s or 0)) / 2
            yield middle_s - window_s / 2, middle_s + window_s / 2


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
