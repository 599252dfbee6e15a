"""Find the steps of a timeline that has no step marks, from the order of its kernels' names.

Method: a name that recurs at even distances proposes a loop, which stands if its turns hold much the same kernels
and make up most of the timeline. The layers of a network pass that test too. They are told from steps by what one
turn holds: a step has several layers or an update, and a layer has an embedding or a head outside its loop.

The constants are round numbers that follow from how models are built. None is fitted.
"""

from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from powersig.simulation.kernel_names import is_linear, is_update, kind_of
from powersig.simulation.schedule import Kind
from powersig.simulation.timeline_events import Events

_UNEVEN = 0.25  # by how much a step's number of kernels may differ from the usual one
_EXACT = 0.02  # less than an embedding and a head add to a layer
_ALIKE = 0.7  # the share of kernels that neighbouring turns must have in common
_ALIKE_IF_FEW, _FEW = 0.95, 3  # two or three even distances may be chance
_COMPARED_TURNS = 8
# One layer has at most two attentions (self and cross) and seven weight matrices. Where attention is written out with
# softmax, its products and any adapters count as well.
_LAYER_ATTENTIONS, _LAYER_MATRICES, _LAYER_MATRICES_WITH_SOFTMAX = 2, 7, 23

_Indices = NDArray[np.intp]


@dataclass(frozen=True)
class _Loop:
    """`places` are those of the name that proposed it, and `edges` bound its whole turns."""

    places: _Indices
    edges: _Indices
    share: float

    @property
    def turns(self) -> int:
        return len(self.edges) - 1

    @property
    def length(self) -> float:
        return float(self.places[-1] - self.places[0]) / (len(self.places) - 1)


def find_steps(events: Events) -> tuple[int, ...]:
    """The first event of each whole step, and the one after the last. What holds no loop is one step."""
    names, codes = np.unique(events.names, return_inverse=True)
    updates = np.flatnonzero(np.array([is_update(name) for name in names])[codes])
    each_name = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    proposed = [_loop(_even_run(_bursts(places)), codes, events) for places in each_name if len(places) > 1]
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


def _bursts(places: _Indices) -> _Indices:
    """Count a name once where it comes many times in a row, as an optimizer's does."""
    distances = np.diff(places)
    return np.append(places[0], places[1:][distances > _EXACT * distances.max()])


def _even_run(places: _Indices) -> _Indices:
    """The longest run of places at about their usual distance. A prompt or a warm-up may lie outside it."""
    distances = np.diff(places)
    usual = np.quantile(distances, 0.5, method="lower")
    breaks = np.concatenate([[-1], np.flatnonzero(np.abs(distances - usual) > _UNEVEN * usual), [len(distances)]])
    longest = int(np.argmax(np.diff(breaks)))
    return places[breaks[longest] + 1 : breaks[longest + 1] + 1]


def _loop(places: _Indices, codes: _Indices, events: Events) -> _Loop | None:
    edges = _edges(places, codes)
    turns = len(edges) - 1
    span_s = events.end_s[edges[-1] - 1] - events.start_s[edges[0]]
    share = max(float(span_s / events.end_s.max()), float(edges[-1] - edges[0]) / len(codes))
    if share < 0.5 or turns < 2:
        return None
    first = max((turns - _COMPARED_TURNS) // 2, 0)
    held = [Counter(codes[a:b].tolist()) for a, b in pairwise(edges[first : first + _COMPARED_TURNS + 1])]
    alike = np.median([(a & b).total() / max(a.total(), b.total()) for a, b in pairwise(held)])
    return _Loop(places, edges, share) if alike >= (_ALIKE if turns > _FEW else _ALIKE_IF_FEW) else None


def _edges(places: _Indices, codes: _Indices) -> _Indices:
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


def _splits_an_update_cycle(loop: _Loop, updates: _Indices) -> bool:
    """Whether its turns are the micro-batches of accumulated gradients, most of which end with no update."""
    later = updates[updates >= loop.edges[0]]
    return len(later) > 0 and 2 * len(np.unique(loop.edges.searchsorted(later, "right"))) <= loop.turns


def _divides(finer: _Loop, loop: _Loop) -> bool:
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


def _explains_everything(loop: _Loop, codes: _Indices, *, cut: bool) -> bool:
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
