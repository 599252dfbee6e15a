"""What a node's recordings leave out: declared GPUs, parts of the period, and time in which others went on."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from powersig.audit.decision.rules import STALL_S
from powersig.audit.declaration import seconds_of
from powersig.audit.node.calendar import FARTHEST_ZONE_S, FIRST_GPU_S, SAME_START_S, Clock
from powersig.audit.node.draw import MOST_OF_ONE_GPU_W
from powersig.audit.node.timeline import Device, Node, extent_of, in_order
from powersig.audit.spans import UNEXPLAINED, UNOBSERVED, Interval, Span, holes, union
from powersig.audit.terms import Terms
from powersig.audit.verdict import Finding, RowVerdict, TimeAccount
from powersig.formats.channels import rail_owner

WHOLE_FEED = (
    "this sensor is on a whole server's feed and counts as one device. It cannot show which GPU did what, and one GPU "
    "can hide among the others, the processors and the fans"
)


def judged_s(device: Device) -> float:
    return sum(span.seconds for span in device.spans if span.is_judged)


def booked_spans(device: Device) -> list[Span]:
    """Its spans, and the time in which recordings that differ overlap: they may be of two GPUs with one name."""
    if len({row.course.content for row in device.rows}) < 2:
        return list(device.spans)
    own = defaultdict[str, list[Interval]](list)
    for row in device.rows:
        own[row.course.content] += (
            each.later(row.offset_s)[:2] for each in row.course.spans if each.label != UNOBSERVED
        )
    counted, taken, again = union(span[:2] for span in device.spans), list[Interval](), list[Interval]()
    for intervals in map(union, own.values()):
        shared = (part for each in intervals for part in _common(taken, each))
        again += (part for each in shared for part in _common(counted, each))
        taken = union([*taken, *intervals])
    return [*device.spans, *(Span(*each, UNOBSERVED, rival=UNEXPLAINED, is_judged=False) for each in again)]


def _common(joined: Sequence[Interval], interval: Interval) -> Iterator[Interval]:
    return holes(list(holes(joined, *interval)), *interval)


def by_host(names: Iterable[str]) -> dict[str, list[str]]:
    """The devices of each machine, where there are several and every name begins with its own, as `a GPU 0` does."""
    hosts = defaultdict[str, list[str]](list)
    for name in names:
        hosts[match[1] if (match := re.match(r"(.+?) GPU\b", name)) else ""].append(name)
    return {} if "" in hosts or len(hosts) < 2 else hosts


def cover(node: Node, terms: Terms) -> tuple[list[Device], list[Finding]]:
    """Every device, declared ones included, with its unobserved time filled in; and the findings on that time."""
    declaration = terms.declaration
    devices, has_period = {each.name: each for each in node.devices}, declaration.period_s is not None
    missing, findings = _missing(node, terms), list(_remarks(node, terms))
    expected, least_s = _expected(node), terms.hop_s / 20  # one poll reaches a node's GPUs at slightly different times
    slack_s = max([min(terms.hop_s, STALL_S), *(row.course.metered.poll_s for row in node.rows if row.course.is_bare)])
    for name in missing:
        devices[name] = Device(name, (), (), TimeAccount(0.0, 0.0, {}), 0.0)
        findings.append(Finding("device-missing", "inconclusive", f"{name} is declared, and in no input", device=name))
    for name, device in devices.items():
        due = [(0.0, node.length_s)] if has_period or name in missing else expected[name]
        seen = union(span[:2] for span in device.spans)
        absent = [hole for interval in due for hole in holes(seen, *interval) if hole[1] - hole[0] > least_s]
        spans = map(_not_cleared, device.spans) if has_period and device.undated_s else device.spans
        filled = (*spans, *(Span(*hole, UNOBSERVED, is_judged=False) for hole in absent))
        devices[name] = replace(device, spans=tuple(sorted(filled, key=lambda span: span.start_s)))
        if name in missing:
            continue
        if not has_period:
            detail = "no input has samples of this device for this time"
            long = (hole for hole in absent if hole[1] - hole[0] > terms.window_s)
            findings += (_during(node, Finding("gaps", "inconclusive", detail, device=name), hole) for hole in long)
        elif node.length_s - judged_s(device) - _stalled_s(device) > slack_s:
            detail = f"{judged_s(device):,.0f} s were judged of the {node.length_s:,.0f} s of the declared period"
            if device.time.used_s and not device.spans:
                first_s = min(extent_of(row)[0] for row in device.rows)
                detail += f"; the recording begins at {node.clock.date(first_s) if node.clock else 'another time'}"
            findings.append(Finding("period-not-covered", "inconclusive", detail, device=name))
    return [devices[name] for name in in_order(devices)], findings


def _not_cleared(span: Span) -> Span:
    return span if span.label in (UNEXPLAINED, UNOBSERVED) else span._replace(rival=UNEXPLAINED)


def _stalled_s(device: Device) -> float:
    stalls = (each for row in device.rows for each in row.findings if each.kind == "stall")
    return sum((each.end_s or 0) - (each.start_s or 0) for each in stalls)


def _during(node: Node, finding: Finding, interval: Interval) -> Finding:
    start, end = (node.clock.date(each) if node.clock else None for each in interval)
    return replace(finding, start_s=interval[0], end_s=interval[1], start=start, end=end)


def _missing(node: Node, terms: Terms) -> list[str]:
    """Declared GPUs that are in no input. Devices with other names, such as UUIDs or columns, stand in for as many.

    Rails count as the GPU that they name. Those that name none are one GPU's, and may be those of any other device.
    With several machines, a count that is nearer to one's GPUs than to all of them is that of each.
    """
    if terms.declaration.whole_server:
        return []
    declared = terms.declaration.gpus or ()
    rails = {each.name: rail_owner(each.name) for each in node.devices if each.name not in declared}
    names = (f"{rail.host} {rail.gpu}" if (rail := rails.get(each.name)) else each.name for each in node.devices)
    found = {name.strip().casefold() for name in names if name != " "} or {""}
    hosts = by_host(each.name for each in node.devices)
    if len(declared) ** 2 < len(found) * max(map(len, hosts.values()), default=0):
        own = {host: {name.casefold().removeprefix(f"{host.casefold()} ") for name in hosts[host]} for host in hosts}
        numbered = [name for name in declared if name.startswith("GPU ")]
        named = _absent([name for name in declared if name not in numbered], found)
        return [*named, *(f"{host} {name}" for host in hosts for name in _absent(numbered, own[host]))]
    return _absent(declared, found)


def _absent(declared: Sequence[str], found: set[str]) -> list[str]:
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
        start_s, slack_s = clock.origin_s + row.start_s, FARTHEST_ZONE_S * (not clock.is_zoned)
        if period[0] - slack_s - row.time.read_s < start_s < period[1] + slack_s or clock.origin_s < FIRST_GPU_S:
            return False
    return True


def _remarks(node: Node, terms: Terms) -> Iterator[Finding]:
    declaration = terms.declaration
    for device in (each for each in node.devices if declaration.period_s and each.undated_s):
        detail = "the readings have no date, so they may be of any day; `recording_start` dates a GPU's only file"
        yield Finding("undated", "inconclusive", detail, device=device.name)
    word, read = (
        declaration.recording_start,
        [pair for pair in zip(node.rows, node.dated, strict=True) if not pair[0].error],
    )
    partly = (row for row, is_dated in read if row.course.stamped and not (is_dated and word))
    if (period := declaration.period_s) and (stray := next((row for row in partly if _is_outside(row, period)), None)):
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
        if not first_s - SAME_START_S <= said_s <= last_s:
            detail = f"recording_start is {word}, and the recording's own stamps begin at {node.clock.date(first_s)}"
            yield Finding("misdated", "inconclusive", detail)
    if node.has_assumed_zone:
        yield Finding("assumed-utc", "consistent", "the time stamps name no zone and count as UTC; --timezone names it")
    for device in node.devices:
        if declaration.whole_server or any((span.power_w or 0) > MOST_OF_ONE_GPU_W for span in device.spans):
            yield Finding("whole-feed", "consistent", WHOLE_FEED, device=device.name)
