"""The most operations that the GPUs of an audit could have done, whatever they ran. docs/ceiling.md gives the bound."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from decimal import ROUND_CEILING, Context
from math import inf
from operator import itemgetter
from typing import Any

from powersig.audit.declaration import Declaration
from powersig.audit.node.calendar import SLOWEST_POLL_S, ZONE_SHIFTS_S
from powersig.audit.node.draw import CHEAPEST, METER_ERROR, MOST_OF_ONE_GPU_W
from powersig.audit.node.timeline import Device, Node, extent_of
from powersig.audit.rating import Rating, unknown
from powersig.audit.spans import Interval, Span, clipped, holes, union
from powersig.audit.verdict import Ceiling, Finding
from powersig.formats.files import listing

# After these, no reading of the device can be trusted to be of its time. A replay may be found only in part.
_DISTRUSTED = ("replay", "conflicting-logs", "lost-samples", "misdated", "undated", "unknown-zone")
# Polls can miss brief work by chance. With each hit counted twice, this many more cover that 799 times in 800.
_MISSED_POLLS = 7
_SURGE = 1.5  # no GPU draws so many times its rated power for two readings in a row
_LASTING, _LASTING_S, _LASTING_POLLS = 1.1, 10.0, 10  # nor so many on average, for that long
_ROUNDING_S = 1e-3


def ceiling_of(node: Node, devices: Sequence[Device], findings: Sequence[Finding], declared: Declaration) -> Ceiling:
    """All of each device's time counts at the peak rate, less what its readings rule out."""
    logged = [row.course.metered.names for row in node.rows if row.error is None]
    names = list(dict.fromkeys(filter(None, (declared.device, *(name for own in logged for name in own)))))
    rating = declared.rating_with(names) if declared.device or declared.rating or all(logged) else None
    if rating is None:
        mend = "Give its `rating` in the declaration" if unknown(names) else "Name it as `device` in the declaration"
        return _none(f"{listing(unknown(names), 3) or 'the model of GPU'} is not known. {mend}", declared)
    if reason := _uncounted(node, rating, declared):
        return _none(reason, declared)
    each_feeds = len(declared.gpus or ()) if declared.whole_server else 1
    period_s = node.length_s if declared.period_s else 0.0
    total_s = each_feeds * sum(_device_s(each, period_s) for each in devices)
    distrusted = {each.device for each in findings if each.kind in _DISTRUSTED and each.verdict != "consistent"}
    trusted = [each for each in devices if distrusted.isdisjoint((each.name, None))]
    periods = _periods(node) if period_s else [(-inf, inf)]
    spared_s = min(sum(_spared_s(each, period) for each in trusted) for period in periods)
    return _counted(rating, names, declared, each_feeds * len(devices), total_s, spared_s)


def unseen(declared: Declaration) -> Ceiling:
    """The ceiling of a node of which nothing could be read."""
    rating, period = declared.rating_with(()), declared.period_s
    if not (rating and period and declared.gpus):
        mend = "Declare `device`, `gpus`, `start` and `end`, so that it counts at the peak"
        return _none(f"it could not be audited. {mend}", declared)
    names, gpus = [declared.device] if declared.device else [], len(declared.gpus)
    return _counted(rating, names, declared, gpus, gpus * (period[1] - period[0]), 0.0)


def _counted(
    rating: Rating, names: Sequence[str], declared: Declaration, gpus: int, total_s: float, spared_s: float
) -> Ceiling:
    open_s, name = max(total_s - spared_s, 0.0), " or ".join(names) or "the declared GPU"
    ceiling = Ceiling(
        operations=1e12 * rating.peak_tflops * open_s,
        fastest_operations=1e12 * rating.fastest_tflops * open_s,
        operations_at_peak=1e12 * rating.peak_tflops * total_s,
        fastest_format=rating.fastest_format,
        gpus=gpus,
        gpu_hours=total_s / 3600,
        basis=tuple(_basis(name, rating, is_own=bool(declared.rating), is_metered=spared_s > 0)),
        has_period=bool(declared.period_s),
    )
    return _stated(ceiling, declared.max_operations)


def _uncounted(node: Node, rating: Rating, declared: Declaration) -> str | None:
    """Why the inputs may be of more or larger GPUs than can be counted."""
    is_listed = declared.gpus and len(declared.gpus) >= len(node.devices)  # or else it may be of yet another machine
    if any(row.error for row in node.rows) and not (is_listed and declared.period_s):
        return "an input could not be read. Declare all `gpus`, `start` and `end`, so that it counts at the peak"
    if not declared.period_s and not all(row.course.spans for row in node.rows):
        return "an input could not be examined, so its length is not known. Declare `start` and `end`"
    if declared.whole_server:
        return None if declared.gpus else "the sensor is a whole server's. Declare how many `gpus` it feeds"
    highest_w = max(row.course.metered.highest_w for row in node.rows)
    may_feed = len(declared.gpus or "1") if len(node.devices) == 1 else 1
    lasting = (
        span.power_w or 0.0
        for row in node.rows
        for span in row.course.spans
        if span.seconds >= max(_LASTING_S, _LASTING_POLLS * row.course.metered.poll_s)
    )
    for watts, factor in ((highest_w, _SURGE), (max(lasting, default=0.0), _LASTING)):
        if watts > may_feed * (factor * rating.rated_w or MOST_OF_ONE_GPU_W):
            mend = "Correct the `device` or the unit (--scale), or declare `whole_server` and its `gpus`"
            return f"no such GPU draws {watts:,.0f} W. {mend}"
    return None


def _periods(node: Node) -> list[Interval]:
    """Where the period may lie. Stamps with no zone may be in any in which they cover it as well as they do in UTC."""
    extents = union(extent_of(row) for row in node.rows if row.error is None)
    lacking_s = {
        shift_s: sum(end_s - start_s for start_s, end_s in holes(extents, shift_s, shift_s + node.length_s))
        for shift_s in (ZONE_SHIFTS_S if node.has_assumed_zone else [0])
    }
    return [(each, each + node.length_s) for each in lacking_s if lacking_s[each] <= lacking_s[0] + SLOWEST_POLL_S]


def _device_s(device: Device, period_s: float) -> float:
    """Recordings that differ and share a time may be of two GPUs with one name, so each counts."""
    own = defaultdict[str, list[Span]](list)
    for row in device.rows:
        spans = (span.later(row.offset_s) for span in row.course.spans)
        own[row.course.content] += clipped(spans, 0, period_s) if period_s else spans
    apart_s = sum(end_s - start_s for spans in own.values() for start_s, end_s in union(span[:2] for span in spans))
    return max(period_s, apart_s, sum(span.seconds for span in device.spans))


def _spared_s(device: Device, period: Interval) -> float:
    """The seconds at the peak rate that a device's readings rule out within the period. Each moment counts once."""
    taken: list[Interval] = []
    spared_s = poll_s = 0.0
    for row in device.rows:
        if knots := row.course.metered.spared:
            for start_s, end_s in holes(taken, *period):
                first = bisect_left(knots, start_s - row.offset_s - _ROUNDING_S, key=itemgetter(0))
                last = bisect_right(knots, end_s - row.offset_s + _ROUNDING_S, key=itemgetter(0)) - 1
                spared_s += knots[last][1] - knots[first][1] if first < last else 0.0
            taken = union([*taken, (row.offset_s + knots[0][0], row.offset_s + knots[-1][0])])
            poll_s = max(poll_s, row.course.metered.poll_s)
    # Whole jobs fit between the readings of a slower log, with no need to time them.
    return max(spared_s - _MISSED_POLLS * poll_s, 0.0) * SLOWEST_POLL_S / max(poll_s, SLOWEST_POLL_S)


def _basis(name: str, rating: Rating, *, is_own: bool, is_metered: bool) -> Iterator[str]:
    yield (
        f"One {name} does at most {rating.peak_tflops:,g} trillion dense 16-bit matrix operations a second, and "
        f"{rating.fastest_tflops:,g} trillion in {rating.fastest_format}, by "
        + ("the declaration's own rating." if is_own else "its maker's figures at its highest clock.")
    )
    yield "Time with no readings in watts, or with replayed or stuck ones, counts at that rate."
    if is_metered:
        yield (
            f"Each operation takes {CHEAPEST * rating.cost_pj:.2g} pJ or more above {rating.floor_w:g} W. Up to "
            f"{rating.idle_w:g} W, where this GPU can be at rest, it takes {rating.cost_pj:g} pJ, as on real data."
        )
        yield (
            f"The meter sees all of one GPU's power, reads at most {METER_ERROR:.0%} low, and is not fooled: no work "
            "was timed to fall between its readings."
        )


def at_peak(ceiling: Ceiling) -> Ceiling:
    """The same without trusting any reading."""
    if not (ceiling.operations and ceiling.fastest_operations and ceiling.operations_at_peak):
        return ceiling
    fastest = ceiling.fastest_operations * ceiling.operations_at_peak / ceiling.operations
    return _stated(replace(ceiling, operations=ceiling.operations_at_peak, fastest_operations=fastest), ceiling.limit)


def lengthened(ceiling: Ceiling, seconds: float) -> Ceiling:
    """The same with so much more time of each GPU, at the peak rate."""
    if not (ceiling.operations and ceiling.fastest_operations and ceiling.operations_at_peak and ceiling.gpu_hours):
        return ceiling
    hours = (ceiling.gpus or 0) * seconds / 3600
    more = ceiling.operations_at_peak * hours / ceiling.gpu_hours
    longer = replace(
        ceiling,
        operations=ceiling.operations + more,
        fastest_operations=ceiling.fastest_operations * (1 + more / ceiling.operations),
        operations_at_peak=ceiling.operations_at_peak + more,
        gpu_hours=ceiling.gpu_hours + hours,
        basis=(*ceiling.basis, "A node counts at the peak rate for the time in which only other nodes have readings."),
    )
    return _stated(longer, ceiling.limit)


def as_part(ceiling: Ceiling) -> Ceiling:
    """That one part of a fleet is within the fleet's limit says nothing."""
    return _stated(ceiling, None) if ceiling.is_within else ceiling


def summed(nodes: Mapping[str, Ceiling], limit: float | None) -> Ceiling:
    """A fleet has a ceiling only if each of its nodes has."""
    known = [each for each in nodes.values() if each.operations is not None]
    added = ("operations", "fastest_operations", "operations_at_peak", "gpus", "gpu_hours")
    sums: dict[str, Any] = {name: sum(getattr(each, name) for each in known) for name in added}
    formats = {each.fastest_format for each in known}
    ceiling = Ceiling(
        basis=tuple(dict.fromkeys(line for each in known for line in each.basis)),
        fastest_format=formats.pop() if len(formats) == 1 else "the fastest number format of each",
        has_period=all(each.has_period for each in known),
        **sums,
    )
    if lacking := [name for name, each in nodes.items() if each.operations is None]:
        others = f". The other nodes come to {in_figures(ceiling.operations or 0)} operations" * bool(known)
        return _stated(Ceiling(reason=f"for {listing(lacking, 3)}, {nodes[lacking[0]].reason}{others}"), limit)
    return _stated(ceiling, limit)


def in_figures(operations: float, digits: int = 2) -> str:
    """Rounded up, as 3.2 x 10^20."""
    rounded = Context(digits, ROUND_CEILING).create_decimal(f"{operations:.12e}").normalize()
    return f"{rounded:e}".replace("e+", " x 10^")


def _none(reason: str, declared: Declaration) -> Ceiling:
    return _stated(Ceiling(reason=reason), declared.max_operations)


def _stated(ceiling: Ceiling, limit: float | None) -> Ceiling:
    if ceiling.operations is None:
        statement = f"There is no ceiling on operations: {ceiling.reason}."
        return replace(ceiling, limit=limit, is_within=None if limit is None else False, statement=statement)
    is_within = None if limit is None else ceiling.operations <= limit
    whose = "this GPU" if ceiling.gpus == 1 else f"these {ceiling.gpus:,} GPUs"
    when = "this period" if ceiling.has_period else "the time that the readings span"
    held = ", which is within the limit of {}" if is_within else ", so the limit of {} may have been exceeded"
    held = "" if limit is None else held.format(in_figures(limit, 6))
    statement = f"Whatever ran, {whose} did at most {in_figures(ceiling.operations)} operations in {when}{held}."
    return replace(ceiling, limit=limit, is_within=is_within, reason=None, statement=statement)


def limit_findings(ceiling: Ceiling) -> Iterator[Finding]:
    """The operations may not have been done, so a ceiling accuses nobody."""
    if ceiling.is_within is False:
        why = ceiling.reason or f"the ceiling is {in_figures(ceiling.operations or 0)}"
        yield Finding("over-ceiling", "inconclusive", f"the limit is {in_figures(ceiling.limit or 0, 6)}, and {why}")
