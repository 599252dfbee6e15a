"""The GPU events of a real timeline, and the mending of what profilers get wrong, whichever wrote the file."""

import math
import os
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from powersig.errors import InputError
from powersig.formats.faults import excerpt
from powersig.trace import Floats

# Real kernels of one stream overlap by up to 11 us in 51 public timelines, and none outlasts the next.
_OVERLAP_US = 100.0
# On a clock that has run this long, a start of exactly 0 is a stamp that was never written.
_RUNNING_CLOCK_US = 1e9


@dataclass(frozen=True)
class Events:
    """Kernels and copies in the order of their start, which counts from the first.

    Where the profiler marked steps, `marked_steps` has the first event of each and the one after the last, and
    `marked_s` is the host's time for a lone step.
    """

    start_s: Floats
    end_s: Floats
    names: tuple[str, ...]
    warnings: tuple[str, ...]
    marked_steps: tuple[int, ...] = ()
    marked_s: float = 0.0


class Event(NamedTuple):
    """An event as its file has it. A time that is missing is NaN, and a `stream` that is unknown is None.

    `mark_us` is its time on the clock of the step marks. It is -inf if it was launched before the profile began.
    """

    start_us: float
    duration_us: float
    name: str
    device: str = ""
    stream: Hashable = None
    mark_us: float = -math.inf
    line: int | None = None


class Timeline(NamedTuple):
    """One GPU's events. `marks_us` has the start of each marked step, and the end of the last."""

    events: list[Event]
    warnings: tuple[str, ...]
    marks_us: tuple[float, ...] = ()


def mended(path: str | os.PathLike[str], events: list[Event], warnings: tuple[str, ...] = ()) -> Timeline:
    """The busiest GPU's events in order, less those that have no times, and with none that overruns its stream."""
    earliest_us = min((each.start_us for each in events if each.start_us > 0), default=0.0)
    by_device, untimed = defaultdict[str, list[Event]](list), list[Event]()
    for each in events:
        is_unstamped = each.start_us == 0 and (each.duration_us == 0 or earliest_us > _RUNNING_CLOCK_US)
        is_timed = math.isfinite(each.start_us) and 0 <= each.duration_us < math.inf and not is_unstamped
        (by_device[each.device] if is_timed else untimed).append(each)
    if untimed:
        first = f"line {untimed[0].line}" if untimed[0].line else excerpt(untimed[0].name)
        cause = f"{len(untimed):,} of its {len(events):,} GPU events have no start or no duration (the first: {first})"
        if not by_device:
            raise InputError(path, cause, "Profile again, with a profiler that is as new as the GPU's driver")
        warnings += (f"{cause}; they are left out, so the GPU was busier than is shown",)
    if not any(each.duration_us >= 0.001 for own in by_device.values() for each in own):
        raise InputError(path, "holds no GPU events", "Profile with ProfilerActivity.CUDA, while the GPU is working")
    cuts = {device: _cut_overruns(own) for device, own in by_device.items()}
    busiest = max(by_device, key=lambda device: sum(each.duration_us for each in by_device[device]))
    if len(by_device) > 1:
        warnings += (f"holds {len(by_device)} GPUs; device {excerpt(busiest)}, the busiest, is used",)
    if cut := cuts[busiest]:
        worst = max(cut, key=lambda each: each.duration_us)
        warnings += (
            f"{len(cut):,} of its kernels outlast a later one on the same stream, and are cut where the next starts "
            f"(the longest, {excerpt(worst.name)}, claims {worst.duration_us / 1e6:.3g} s)",
        )
    return Timeline(by_device[busiest], warnings)


def _cut_overruns(events: list[Event]) -> list[Event]:
    """Sort the events, shorten those that a stream cannot have run, and return these as they were."""
    events.sort(key=lambda each: each[:3])
    by_stream, overruns = defaultdict[Hashable, list[int]](list), []
    for place, each in enumerate(events):
        by_stream[each.stream].append(place)
    by_stream.pop(None, None)
    for places in by_stream.values():
        for place, following in pairwise(places):
            own, later = events[place], events[following]
            if own.start_us + own.duration_us > later.start_us + later.duration_us + _OVERLAP_US:
                overruns.append(own)
                events[place] = own._replace(duration_us=later.start_us - own.start_us)
    return overruns


def events_of(timeline: Timeline) -> Events:
    """Count a mended timeline's times from its first event, and place its steps."""
    events, warnings, marks_us = timeline
    # A profiler often catches one stray kernel long before the work. Looped, that pause would be most of the trace.
    if len(events) > 100 and (pause_us := events[1][0] - sum(events[0][:2])) > 10 * (events[-1][0] - events[1][0]) > 0:
        warnings += (f"its first event lies {pause_us / 1e6:.3g} s before the others and is left out",)
        events = events[1:]
    starts_us, durations_us, times_us = np.array([(each.start_us, each.duration_us, each.mark_us) for each in events]).T
    start_s = (starts_us - starts_us[0]) * 1e-6
    edges = _marked_steps(times_us, marks_us)
    marked_s = (marks_us[-1] - marks_us[0]) * 1e-6 if edges and len(marks_us) == 2 and marks_us[-1] < math.inf else 0.0
    return Events(
        start_s, start_s + durations_us * 1e-6, tuple(each.name for each in events), warnings, edges, marked_s
    )


def _marked_steps(times_us: Floats, marks_us: tuple[float, ...]) -> tuple[int, ...]:
    """A step begins with the first event that belongs to it."""
    edges = np.unique(np.maximum.accumulate(times_us).searchsorted(marks_us))
    if len(edges) < 2:
        return ()
    # Profiling may begin or end within a marked step.
    counts = np.diff(edges)
    whole = np.flatnonzero(2 * counts >= np.median(counts))
    return tuple(edges[whole[0] : whole[-1] + 2].tolist())
