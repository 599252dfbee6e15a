"""Make a schedule of a real timeline, looping its whole steps if it is shorter than the recording that is wanted."""

import math
import re
from dataclasses import dataclass
from functools import cache
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from powersig.simulation.jobs import Scheduler
from powersig.simulation.schedule import Kind, Phase, Schedule
from powersig.simulation.timeline_files import Events
from powersig.trace import Floats

# A profile holds no counters, so a kernel's name has to tell its kind. The first match counts.
_KIND_PATTERNS = (
    (Kind.TRANSFER, r"nccl|rccl|memcpy.*(htod|dtoh|ptop|h2d|d2h|host)|cross_device_reduce|all_?reduce"),
    (Kind.ATTENTION, r"flash|fmha|attention|attn|sdpa"),
    (Kind.MEMORY, r"gemv|nchwtonhwc|nhwctonchw|splitkreduce"),
    (
        Kind.MATRIX,
        r"gemm|cutlass|xmma|cijk_|nvjet|matmul|conv(?!er)|winograd|[wd]grad|s\d+cudnn|scudnn|wmma|tensorop|^bmm",
    ),
    (Kind.LATENCY, r"embedding|index|gather|scatter|atomic|histogram"),
    (
        Kind.MEMORY,
        r"elementwise|reduce|norm|softmax|copy|memcpy|memset|fill|cat|pool|bn_|multi_tensor|triton|transpos|sort|scan"
        r"|act|silu|gelu|rotary|rope|cache|upsample|dropout|at::native|axpy|stencil|laplac",
    ),
)


_STRETCH_KERNELS = 20_000
_STRETCH_S = 0.2


@dataclass(frozen=True)
class Replay:
    """`steps` counts the whole steps that are looped: 1 where none repeats, and None if there is no loop."""

    schedule: Schedule
    steps: int | None

    @property
    def scheduler(self) -> Scheduler:
        schedule = self.schedule
        times = min(math.ceil(_STRETCH_S / schedule.span_s), math.ceil(1e6 / len(schedule.kind)))
        whole = schedule.repeated(times)
        stretches = [whole.part(slice(n, n + _STRETCH_KERNELS)) for n in range(0, len(whole.kind), _STRETCH_KERNELS)]
        return lambda rng: (stretch for _ in repeat(None) for stretch in stretches)


@cache
def kind_of(name: str) -> Kind:
    """Guess a kernel's kind from its name. An unknown kernel is taken for general arithmetic."""
    lowered = name.lower()
    return next((kind for kind, pattern in _KIND_PATTERNS if re.search(pattern, lowered)), Kind.ARITHMETIC)


def replay_of(events: Events, seconds: float) -> Replay:
    """Prepare to render a timeline for some time."""
    kinds = np.array([kind_of(name) for name in events.names])
    if events.end_s.max() >= seconds:
        return Replay(_flatten(events.start_s, events.end_s, kinds), None)
    steps, kernels, period_s = _whole_steps(events)
    schedule = _flatten(events.start_s[:kernels], events.end_s[:kernels], kinds[:kernels])
    # The pause between the last step and the first is not in the file, so it is taken from the other steps.
    schedule.gap_s[0] = max(steps * period_s - schedule.span_s, float(np.median(schedule.gap_s)))
    return Replay(schedule, steps)


def _whole_steps(events: Events) -> tuple[int, int, float]:
    """Count the whole steps and their kernels, and give their period, by the rarest name that recurs evenly."""
    _, name, counts = np.unique(events.names, return_inverse=True, return_counts=True)
    total = len(name)
    duration_s = events.end_s - events.start_s
    for count in np.unique(counts[counts > 1]):
        # With more than a trace of rarer kernels, what recurs is a layer and not a step.
        if duration_s[counts[name] < count - 1 + (count == 2)].sum() > 0.005 * duration_s.sum():
            break
        for candidate in np.flatnonzero(counts == count)[:20]:
            places = np.flatnonzero(name == candidate)
            spacing = float(np.median(np.diff(places)))
            if np.abs(np.diff(places) - spacing).max() <= 0.02 * spacing and (count + 1) * spacing > total:
                steps = int(total / spacing + 0.02)
                kernels = min(round(steps * spacing), total)
                period_s = float(np.diff(events.start_s[places]).mean())
                return steps, kernels, float(events.start_s[kernels]) / steps if kernels < total else period_s
    return 1, total, 0.0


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
