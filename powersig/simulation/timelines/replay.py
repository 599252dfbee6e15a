"""Make a schedule of a real timeline, looping its whole steps if it is shorter than the recording that is wanted.

A profile holds no counters, so a kernel's name is all there is to go by: for its kind, and for unmarked steps.
"""

import math
import re
from collections import Counter
from dataclasses import dataclass
from functools import cache
from itertools import pairwise, repeat

import numpy as np
from numpy.typing import NDArray

from powersig.simulation.kernels import Indices, Kind, Phase, Schedule, Scheduler
from powersig.simulation.timelines.files import Events
from powersig.trace import Floats

_STRETCH_KERNELS = 20_000
_STRETCH_S = 0.2
# The first match counts.
_KIND_PATTERNS = (
    # Inductor names a pointwise or reducing kernel after its neighbours too, as triton_poi_fused_convolution_relu.
    (Kind.MEMORY, r"triton_(poi|red|per)_"),
    (Kind.TRANSFER, r"nccl|rccl|memcpy.*(htod|dtoh|ptop|h2d|d2h|host|peer)|cross_device_reduce|all_?reduce"),
    # These only move data for attention or a matrix product, whose name they carry.
    (Kind.MEMORY, r"reshape_and_cache|rotary_embedding|winograd_nonfused|finalize_matmul|moe.*finalize"),
    (Kind.ATTENTION, r"flash|fmha|attention|attn|sdpa|sage_fwd"),
    (Kind.MEMORY, r"gemv|nchwtonhwc|nhwctonchw|splitkreduce"),
    (
        Kind.MATRIX,
        r"gemm|cutlass(?!::(b?float|half))|xmma|cijk_|nvjet|matmul|conv(?!e[rc])|winograd|[wd]grad(?!ient)|s\d+cudnn"
        r"|scudnn|wmma|_tensorop|^bmm|triton_(tem_|b?mm)",
    ),
    (Kind.LATENCY, r"embedding|index|gather|scatter|atomic|histogram"),
    (
        Kind.MEMORY,
        r"elementwise|reduce|norm|softmax|copy|memcpy|memset|fill|concat|pool|bn_|multi_tensor|triton|transpos|sort"
        r"|scan|(?<![a-z])(cat|act)|activation|silu|gelu|rotary|rope|cache|upsample|dropout|at::native|axpy|stencil"
        r"|laplac|quant(?!um)|topk|im2(d2)?col|col2im|tensorop|packedtensor",
    ),
)
# For finding steps. These are round numbers that follow from how models are built. None is fitted.
_UNEVEN = 0.25  # by how much a step's number of kernels may differ from the usual one
_EXACT = 0.02  # less than an embedding and a head add to a layer
_ALIKE = 0.7  # the share of kernels that neighbouring turns must have in common
_ALIKE_IF_FEW, _FEW = 0.95, 3  # two or three even distances may be chance
_COMPARED_TURNS = 8
# One layer has at most two attentions (self and cross) and seven weight matrices. Where attention is written out with
# softmax, its products and any adapters count as well.
_LAYER_ATTENTIONS, _LAYER_MATRICES, _LAYER_MATRICES_WITH_SOFTMAX = 2, 7, 23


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
        begun, ended = (np.sort(each[kinds == kind]).searchsorted(times[:-1], "right") for each in (start_s, end_s))
        winner[begun > ended] = kind
    # A kernel is not cut in two by the start or end of a lighter one beside it.
    edges = np.concatenate([[True], winner[1:] != winner[:-1], [True]])
    at = times.searchsorted(start_s).clip(max=len(winner) - 1)
    edges[at[winner[at] == kinds]] = True
    marks = np.flatnonzero(edges)
    busy = winner[marks[:-1]] < len(Kind)
    starts, ends, kept = times[marks[:-1]][busy], times[marks[1:]][busy], winner[marks[:-1]][busy]
    gap_s = starts - np.concatenate([starts[:1], ends[:-1]])
    return Schedule(kept.astype(np.int8), np.full(len(kept), Phase.OTHER, np.int8), ends - starts, gap_s)


@cache
def kind_of(name: str) -> Kind:
    """Guess a kernel's kind from its name. An unknown kernel is taken for general arithmetic."""
    lowered = name.lower()
    return next((kind for kind, pattern in _KIND_PATTERNS if re.search(pattern, lowered)), Kind.ARITHMETIC)


def is_linear(name: str) -> bool:
    """Whether it applies a layer's weights, even if memory limits it."""
    return kind_of(name) == Kind.MATRIX or "gemv" in name.lower()


def is_update(name: str) -> bool:
    """Whether it is an optimizer's own kernel. An update that is written tensor by tensor has none."""
    return re.search(r"(?<!had)adam|sgd|multi_tensor_apply(?!.*copy)", name.lower()) is not None


@dataclass(frozen=True)
class _KernelLoop:
    """`places` are those of the name that proposed it, `length` apart on average. `edges` bound its whole turns."""

    places: Indices
    length: float
    edges: Indices
    turns: int
    share: float


def find_steps(events: Events) -> tuple[int, ...]:
    """The first event of each whole step, and the one after the last. What holds no loop is one step.

    A name that recurs at even distances proposes a loop, which stands if its turns hold much the same kernels and make
    up most of the timeline. The layers of a network pass that test too. They are told from steps by what one turn
    holds: a step has several layers or an update, and a layer has an embedding or a head outside its loop.
    """
    names, codes = np.unique(events.names, return_inverse=True)
    updates = np.flatnonzero(np.array([is_update(name) for name in names])[codes])
    each_name = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    proposed = [_loop(_even_run(places), codes, events) for places in each_name if len(places) > 1]
    loops = [loop for loop in proposed if loop is not None and not _splits_an_update_cycle(loop, updates)]
    exact = [loop for loop in loops if np.ptp(np.diff(loop.places)) <= _EXACT * loop.length]
    loops = [loop for loop in loops if not any(_divides(finer, loop) for finer in exact)]
    turns = [events.names[loop.edges[loop.turns // 2] : loop.edges[loop.turns // 2 + 1]] for loop in loops]
    if passes := [loop for loop, turn in zip(loops, turns, strict=True) if _is_whole_pass(turn)]:
        # Many kernels run once in a step, and few once in every other.
        votes = {loop.turns: sum(other.share for other in passes if other.turns == loop.turns) for loop in passes}
        return tuple(max(passes, key=lambda loop: (votes[loop.turns], loop.turns, loop.share)).edges.tolist())
    # In a network, any other loop with something beside it runs over layers, or over the tensors of an update.
    attends = any(kind_of(name) == Kind.ATTENTION for name in names)
    neural = attends or any(map(is_linear, names))
    others = [loop for loop in loops if not neural or _explains_everything(loop, codes, cut=not attends)]
    if not others:
        return 0, len(codes)
    return tuple(max(others, key=lambda loop: (round(loop.length), loop.share)).edges.tolist())


def _even_run(places: Indices) -> Indices:
    """The longest run of places at about their usual distance. A prompt or a warm-up may lie outside it."""
    # A name counts once where it comes many times in a row, as an optimizer's does.
    places = np.append(places[0], places[1:][np.diff(places) > _EXACT * np.diff(places).max()])
    distances = np.diff(places)
    usual = np.quantile(distances, 0.5, method="lower")
    breaks = np.concatenate([[-1], np.flatnonzero(np.abs(distances - usual) > _UNEVEN * usual), [len(distances)]])
    longest = int(np.argmax(np.diff(breaks)))
    return places[breaks[longest] + 1 : breaks[longest + 1] + 1]


def _loop(places: Indices, codes: Indices, events: Events) -> _KernelLoop | None:
    edges = _edges(places, codes)
    turns = len(edges) - 1
    span_s = events.end_s[edges[-1] - 1] - events.start_s[edges[0]]
    share = max(float(span_s / events.end_s.max()), float(edges[-1] - edges[0]) / len(codes))
    if share < 0.5 or turns < 2:
        return None
    first = max((turns - _COMPARED_TURNS) // 2, 0)
    held = [Counter(codes[a:b].tolist()) for a, b in pairwise(edges[first : first + _COMPARED_TURNS + 1])]
    alike = np.median([(a & b).total() / max(a.total(), b.total()) for a, b in pairwise(held)])
    loop = _KernelLoop(places, float(np.diff(places).mean()), edges, turns, share)
    return loop if alike >= (_ALIKE if turns > _FEW else _ALIKE_IF_FEW) else None


def _edges(places: Indices, codes: Indices) -> Indices:
    """Bound the turns. The name lies somewhere within each, so one turn is split over what precedes and follows it."""
    distances = np.diff(places)
    before, after, length = int(places[0]), len(codes) - int(places[-1]), int(distances[-1])
    slack = min(2 * np.ptp(distances), _UNEVEN * length) + _EXACT * length
    if abs(before + after - np.median(distances)) <= slack:
        inner = places[1:] - before if before < after else places[:-1] + after
        return np.concatenate([[0], inner, [len(codes)]])
    if before + after < length:
        return places - min(before, int(distances.min()) - 1)
    # Split it so that as many kernels as possible are those of the neighbouring turn.
    back, on = np.arange(1, min(before, length - 1, int(distances[0])) + 1), np.arange(min(after, length))
    matches_back = np.cumsum(np.append(0, codes[places[0] - back] == codes[places[1] - back]))
    matches_on = np.cumsum(np.append(0, codes[places[-1] + on] == codes[places[-2] + on]))
    leads = np.arange(len(back), min(length - len(on), len(back)) - 1, -1)
    lead = int(leads[np.argmax(matches_back[leads] + matches_on[np.minimum(length - leads, len(on))])])
    return np.append(places - lead, min(places[-1] + length - lead, len(codes)))


def _splits_an_update_cycle(loop: _KernelLoop, updates: Indices) -> bool:
    """Whether its turns are the micro-batches of accumulated gradients, most of which end with no update."""
    later = updates[updates >= loop.edges[0]]
    return len(later) > 0 and 2 * len(np.unique(loop.edges.searchsorted(later, "right"))) <= loop.turns


def _divides(finer: _KernelLoop, loop: _KernelLoop) -> bool:
    """Whether a turn is only several of a finer loop's, as where every sixth layer has another attention."""
    spans = finer.edges[0] <= loop.places[0] and loop.places[-1] < finer.edges[-1]
    return bool(spans and 1.5 * finer.length < loop.length)


def _is_whole_pass(turn: tuple[str, ...]) -> bool:
    """Whether one turn holds more than a layer can."""
    counts = Counter(turn)
    attentions = max((n for name, n in counts.items() if kind_of(name) == Kind.ATTENTION), default=0)
    softmaxes = max((n for name, n in counts.items() if "softmax" in name.lower()), default=0)
    matrices = sum(n for name, n in counts.items() if is_linear(name))
    if any(map(is_update, counts)) or (attentions or softmaxes) > _LAYER_ATTENTIONS:
        return True
    # A layer of experts has any number of matrices, so they count only where no kernel shows attention.
    return not attentions and matrices > (_LAYER_MATRICES_WITH_SOFTMAX if softmaxes else _LAYER_MATRICES)


def _explains_everything(loop: _KernelLoop, codes: Indices, *, cut: bool) -> bool:
    """Whether all that lies outside the whole turns is a `cut` turn, and no embedding or head.

    A transformer's head starts just as its layers do, so there a cut turn proves nothing.
    """
    edges = loop.edges
    before, after = np.arange(edges[0]), np.arange(edges[-1], len(codes))
    return bool(
        (cut or len(before) + len(after) == 0)
        and np.isin(codes, codes[loop.places[0] : loop.places[-1]]).all()
        and np.array_equal(codes[before], codes[before + edges[1] - edges[0]])
        and np.array_equal(codes[after], codes[after - (edges[-1] - edges[-2])])
    )
