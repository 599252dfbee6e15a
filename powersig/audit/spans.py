"""Stretches of a device's time, each booked to one label, and the arithmetic on them."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

UNEXPLAINED, UNOBSERVED = "unexplained", "unobserved"
Interval: TypeAlias = tuple[float, float]


class Span(NamedTuple):
    """`workload` is the enrolled one, if any. `rival` is a label that the time may belong to instead.

    Training that a deciding classifier found is its own rival: the label is sure, and yet the time is not cleared.
    `power_w` is None where the sensor cannot tell. Time that `is_judged` counts towards a declared period.
    """

    start_s: float
    end_s: float
    label: str
    workload: str = ""
    rival: str | None = None
    power_w: float | None = None
    is_judged: bool = True

    @property
    def seconds(self) -> float:
        return self.end_s - self.start_s

    @property
    def is_cleared(self) -> bool:
        return (
            self.is_judged
            and self.rival not in (UNEXPLAINED, self.label)
            and self.label not in (UNEXPLAINED, UNOBSERVED)
        )

    def within(self, start_s: float, end_s: float) -> "Span":
        return Span(max(self.start_s, start_s), min(self.end_s, end_s), *self[2:])

    def later(self, shift_s: float) -> "Span":
        return Span(self.start_s + shift_s, self.end_s + shift_s, *self[2:])


def union(intervals: Iterable[Interval]) -> list[Interval]:
    """The same time as intervals in order that do not touch."""
    joined: list[Interval] = []
    for start_s, end_s in sorted(intervals):
        if joined and start_s <= joined[-1][1]:
            joined[-1] = (joined[-1][0], max(joined[-1][1], end_s))
        elif start_s < end_s:
            joined.append((start_s, end_s))
    return joined


def holes(joined: Sequence[Interval], start_s: float, end_s: float) -> Iterator[Interval]:
    """The parts of a stretch that a `union` leaves free."""
    place = bisect_right(joined, start_s, key=lambda each: each[1])
    while start_s < end_s:
        low_s, high_s = joined[place] if place < len(joined) else (math.inf, math.inf)
        if start_s < low_s:
            yield start_s, min(low_s, end_s)
        start_s, place = high_s, place + 1


def changed(spans: Iterable[Span], where: Iterable[Interval], change: Callable[[Span], Span]) -> list[Span]:
    """Spans with a change made to their parts that lie in some intervals."""
    joined, parts = union(where), []
    if not joined:
        return [span for span in spans if span.start_s < span.end_s]
    for span in spans:
        reached_s = span.start_s
        for start_s, end_s in (*holes(joined, span.start_s, span.end_s), (span.end_s, span.end_s)):
            if reached_s < start_s:
                parts.append(change(span.within(reached_s, start_s)))
            if start_s < end_s:
                parts.append(span if (start_s, end_s) == span[:2] else span.within(start_s, end_s))
            reached_s = end_s
    return parts


def clipped(spans: Iterable[Span], start_s: float, end_s: float) -> list[Span]:
    return [span.within(start_s, end_s) for span in spans if span.end_s > start_s and span.start_s < end_s]


def layered(layers: Iterable[Sequence[Span]]) -> list[Span]:
    """Count each moment once: by the first layer that judged it, or else by the first that has it at all."""
    layers, kept = list(layers), list[Span]()
    if len(layers) == 1:
        return list(layers[0])
    taken: list[Interval] = []
    for is_judged in (True, False):
        for layer in layers:
            own = [span for span in layer if span.is_judged == is_judged]
            kept += [span.within(*hole) for span in own for hole in holes(taken, span.start_s, span.end_s)]
            taken = union([*taken, *(span[:2] for span in own)])
    return sorted(kept, key=lambda span: span.start_s)
