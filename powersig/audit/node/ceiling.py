"""The most operations that the GPUs of an audit could have done, whatever they ran. docs/ceiling.md gives the bound."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from decimal import ROUND_CEILING, Context
from math import inf
from typing import Any

from powersig.audit.declaration import Declaration
from powersig.audit.node.draw import CHEAPEST, METER_ERROR, MOST_OF_ONE_GPU_W
from powersig.audit.node.timeline import Device, Node
from powersig.audit.rating import Rating, unknown
from powersig.audit.spans import Interval, Span, clipped, holes, union
from powersig.audit.verdict import Ceiling, Finding
from powersig.formats.files import listing

# After these, no reading of the device can be trusted to be of its time. A replay may be found only in part.
_DISTRUSTED = ("replay", "conflicting-logs", "lost-samples", "misdated", "unknown-zone")
# Polls can miss brief work by chance. With each hit counted twice, this many more cover that 799 times in 800.
_MISSED_POLLS = 7
_SURGE = 1.5  # no GPU draws so many times its rated power for two readings in a row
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
    spared_s = sum(_spared_s(each, period_s) for each in devices if distrusted.isdisjoint((each.name, None)))
    open_s, name = max(total_s - spared_s, 0.0), " or ".join(names) or "the declared GPU"
    ceiling = Ceiling(
        operations=1e12 * rating.peak_tflops * open_s,
        fastest_operations=1e12 * rating.fastest_tflops * open_s,
        operations_at_peak=1e12 * rating.peak_tflops * total_s,
        fastest_format=rating.fastest_format,
        gpus=each_feeds * len(devices),
        gpu_hours=total_s / 3600,
        basis=tuple(_basis(name, rating, is_own=bool(declared.rating), is_metered=spared_s > 0)),
    )
    return _stated(ceiling, declared.max_operations)


def _uncounted(node: Node, rating: Rating, declared: Declaration) -> str | None:
    """Why the inputs may be of more or larger GPUs than can be counted."""
    if any(row.error for row in node.rows) and not (declared.gpus and declared.period_s):
        return "an input could not be read. Declare `gpus`, `start` and `end`, so that it counts at the peak"
    if not declared.period_s and not all(row.course.spans for row in node.rows):
        return "an input could not be examined, so its length is not known. Declare `start` and `end`"
    if declared.whole_server:
        return None if declared.gpus else "the sensor is a whole server's. Declare how many `gpus` it feeds"
    highest_w = max(row.course.metered.highest_w for row in node.rows)
    may_feed = len(declared.gpus or "1") if len(node.devices) == 1 else 1
    if highest_w > may_feed * (_SURGE * rating.rated_w or MOST_OF_ONE_GPU_W):
        return f"no such GPU draws {highest_w:,.0f} W. Correct the `device`, or declare `whole_server` and its `gpus`"
    return None


def _device_s(device: Device, period_s: float) -> float:
    """Recordings that differ and share a time may be of two GPUs with one name, so each counts."""
    own = defaultdict[str, list[Span]](list)
    for row in device.rows:
        spans = (span.later(row.offset_s) for span in row.course.spans)
        own[row.course.content] += clipped(spans, 0, period_s) if period_s else spans
    apart_s = sum(end_s - start_s for spans in own.values() for start_s, end_s in union(span[:2] for span in spans))
    return max(period_s, apart_s, sum(span.seconds for span in device.spans))


def _spared_s(device: Device, period_s: float) -> float:
    """The seconds at the peak rate that a device's readings rule out within the period. Each moment counts once."""
    taken: list[Interval] = []
    spared_s = poll_s = 0.0
    for row in device.rows:
        if knots := row.course.metered.spared:
            times_s = [row.offset_s + time_s for time_s, _ in knots]
            within = (0.0, period_s) if period_s else (-inf, inf)
            for start_s, end_s in holes(taken, *within):
                first, last = (
                    bisect_left(times_s, start_s - _ROUNDING_S),
                    bisect_right(times_s, end_s + _ROUNDING_S) - 1,
                )
                spared_s += knots[last][1] - knots[first][1] if first < last else 0.0
            taken, poll_s = union([*taken, (times_s[0], times_s[-1])]), max(poll_s, row.course.metered.poll_s)
    return max(spared_s - _MISSED_POLLS * poll_s, 0.0)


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


def summed(nodes: Mapping[str, Ceiling], limit: float | None) -> Ceiling:
    """A fleet has a ceiling only if each of its nodes has."""
    known = [each for each in nodes.values() if each.operations is not None]
    added = ("operations", "fastest_operations", "operations_at_peak", "gpus", "gpu_hours")
    sums: dict[str, Any] = {name: sum(getattr(each, name) for each in known) for name in added}
    formats = {each.fastest_format for each in known}
    ceiling = Ceiling(
        basis=tuple(dict.fromkeys(line for each in known for line in each.basis)),
        fastest_format=formats.pop() if len(formats) == 1 else "the fastest number format of each",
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
    held = (
        f", which is {'within' if is_within else 'above'} the limit of {in_figures(limit, 6)}"
        if limit is not None
        else ""
    )
    statement = f"Whatever ran, {whose} did at most {in_figures(ceiling.operations)} operations in this period{held}."
    return replace(ceiling, limit=limit, is_within=is_within, reason=None, statement=statement)


def limit_findings(ceiling: Ceiling) -> Iterator[Finding]:
    """The operations may not have been done, so a ceiling accuses nobody."""
    if ceiling.is_within is False:
        why = ceiling.reason or f"the ceiling is {in_figures(ceiling.operations or 0)}"
        yield Finding("over-ceiling", "inconclusive", f"the limit is {in_figures(ceiling.limit or 0, 6)}, and {why}")
