"""Make a schedule of a real timeline, looping its whole steps if it is shorter than the recording that is wanted."""

import math
from dataclasses import dataclass
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from powersig.simulation.jobs import Scheduler
from powersig.simulation.kernel_names import kind_of
from powersig.simulation.schedule import Kind, Phase, Schedule
from powersig.simulation.timeline_events import Events
from powersig.simulation.timeline_steps import find_steps
from powersig.trace import Floats

__all__ = ["Replay", "kind_of", "replay_of"]

_STRETCH_KERNELS = 20_000
_STRETCH_S = 0.2


@dataclass(frozen=True)
class Replay:
    """`steps` counts the whole steps that are looped: 1 where none repeats, and None if there is no loop.

    `left_out` counts the events before and after those steps.
    """

    schedule: Schedule
    steps: int | None
    left_out: int = 0

    @property
    def scheduler(self) -> Scheduler:
        schedule = self.schedule
        times = min(math.ceil(_STRETCH_S / schedule.span_s), math.ceil(1e6 / len(schedule.kind)))
        whole = schedule.repeated(times)
        stretches = [whole.part(slice(n, n + _STRETCH_KERNELS)) for n in range(0, len(whole.kind), _STRETCH_KERNELS)]
        return lambda rng: (stretch for _ in repeat(None) for stretch in stretches)


def replay_of(events: Events, seconds: float) -> Replay:
    """Prepare to render a timeline for some time."""
    kinds = np.array([kind_of(name) for name in events.names])
    if events.end_s.max() >= seconds:
        return Replay(_flatten(events.start_s, events.end_s, kinds), None)
    edges = events.marked_steps or find_steps(events)
    steps, whole = len(edges) - 1, slice(edges[0], edges[-1])
    start_s, end_s = events.start_s[whole], events.end_s[whole]
    # A long prompt before a few tokens is most of the work, and no mere warm-up.
    minor = not events.marked_steps and 2 * (end_s.max() - start_s[0]) < events.end_s.max()
    if minor or (end_s == start_s).all():
        whole = slice(None)
    schedule = _flatten(events.start_s[whole], events.end_s[whole], kinds[whole])
    schedule.gap_s[0] = max(_pause_s(events, edges, schedule.span_s), float(np.median(schedule.gap_s)))
    return Replay(schedule, steps, len(kinds) - len(kinds[whole]))


def _pause_s(events: Events, edges: tuple[int, ...], span_s: float) -> float:
    """The pause between the last step and the first, which is not in the file.

    It is the mean of those between steps. A lone step takes the pause beside it, or else the host's time for it.
    """
    known = np.array(edges[1:-1] or [edge for edge in edges if 0 < edge < len(events.names)], np.intp)
    if len(known) == 0:
        return events.marked_s - span_s
    return float(np.maximum(events.start_s[known] - np.maximum.accumulate(events.end_s)[known - 1], 0).mean())


def _flatten(start_s: Floats, end_s: Floats, kinds: NDArray[np.int64]) -> Schedule:
    """Make one sequence of several streams. Where kernels overlap, the kind with the highest load counts."""
    times = np.unique(np.concatenate([start_s, end_s]))
    winner = np.full(len(times) - 1, len(Kind))
    for kind in reversed(Kind):
        own = kinds == kind
        running = np.sort(start_s[own]).searchsorted(times[:-1], "right") - np.sort(end_s[own]).searchsorted(
            times[:-1], "right"
        )
        winner[running > 0] = kind
    # A kernel is not cut in two by the start or end of a lighter one beside it.
    edges = np.zeros(len(times), bool)
    edges[[0, -1]] = True
    edges[1:-1] = winner[1:] != winner[:-1]
    for kind in Kind:
        at = times.searchsorted(start_s[kinds == kind]).clip(max=len(winner) - 1)
        edges[at[winner[at] == kind]] = True
    marks = np.flatnonzero(edges)
    busy = winner[marks[:-1]] < len(Kind)
    starts, ends, kept = times[marks[:-1]][busy], times[marks[1:]][busy], winner[marks[:-1]][busy]
    gap_s = starts - np.concatenate([starts[:1], ends[:-1]])
    return Schedule(kept.astype(np.int8), np.full(len(kept), Phase.OTHER, np.int8), ends - starts, gap_s)
