"""Pack training into a *mould*: the kernels of honest work, each of which becomes a slot for work of its kind.

The method is list scheduling. Whatever is ready goes into the next slot of its kind, and a decoy pads what is left.
"""

from collections.abc import Callable
from dataclasses import replace
from heapq import heappop, heappush

import numpy as np
from numpy.typing import NDArray

from powersig.dsp.compiled import compiled
from powersig.simulation.evasions.charges import cut_costs_s
from powersig.simulation.evasions.interface import Stage
from powersig.simulation.hardware.timing import SHORTEST_S
from powersig.simulation.kernels import NOTHING, Indices, Kernels, Kind, Mask, Phase
from powersig.trace import Floats

_SAMPLE_S = 1.0  # of the mould, which shows what slots it has
_SPARE = 1.5  # times the mould that a perfect packing would need
_SCARCE = 12  # a kind whose slots would make a step so many times as long runs between them, as itself
_ANY_SLOT, _NO_SLOT = len(Kind), len(Kind) + 1  # the queues of copies, and of kinds that lack slots


def packed(stage: Stage, mould: Callable[[float], Kernels], stretch: float) -> Kernels:
    """The next training in the next steps of a mould, of which `mould(seconds)` gives about so many.

    All slots but those of the mould's main kind are `stretch` times as long. What earlier evasions planned is kept, and
    their order and decoys are not.
    """
    drawn = stage.train()
    pieces = drawn.part(drawn.phase != Phase.DECOY)
    _, firsts, whose = np.unique(pieces.ticket, return_index=True, return_inverse=True)
    duration_s, host_s = (np.bincount(whose, each).astype(float) for each in (pieces.duration_s, pieces.host_s))
    whole = replace(pieces.part(firsts), duration_s=duration_s, host_s=host_s)
    steps = stage.tasks(whole).step
    return Kernels.join([_packed_step(stage, whole.part(steps == n), mould, stretch) for n in np.unique(steps)])


def _packed_step(stage: Stage, work: Kernels, mould: Callable[[float], Kernels], stretch: float) -> Kernels:
    tasks, cuts_s, sample = stage.tasks(work), cut_costs_s(stage.setup.gpu), mould(_SAMPLE_S)
    holds_a_piece = sample.duration_s > cuts_s[sample.kind] + 2 * SHORTEST_S
    room_s = np.bincount(sample.kind, sample.duration_s * holds_a_piece, len(Kind))
    longer = np.where(np.arange(len(Kind)) == room_s.argmax(), 1, stretch)
    by_time = np.bincount(work.kind, work.duration_s, len(Kind)) / (room_s + 1e-12)
    # A chain of kernels needs another slot each time that it comes back to a kind.
    runs = np.bincount(work.kind[np.diff(work.kind, prepend=NOTHING) != 0], minlength=len(Kind))
    needed_s = np.maximum(by_time, runs / (np.bincount(sample.kind, minlength=len(Kind)) + 1e-12)) * sample.seconds
    has_slots = needed_s < _SCARCE * work.seconds
    queue = np.where(work.kind == Kind.TRANSFER, _ANY_SLOT, np.where(has_slots[work.kind], work.kind, _NO_SLOT))

    needs = np.where(tasks.needs > 0, tasks.needs - work.ticket[0], NOTHING)
    # Memory for all of a forward pass is set aside as it starts, or several half-done ones could block each other.
    starts = np.flatnonzero((needs == NOTHING) & ~tasks.needs_all)
    reserved = np.add.reduceat(tasks.stash.clip(0), starts)
    waiting = (needs, tasks.needs_all, starts, reserved, -tasks.stash.clip(None, 0))
    is_filler = tasks.is_weight_gradient | tasks.needs_all
    costs = (cuts_s[work.kind], float(stage.setup.gpu.gap_s))

    slots, seconds = sample, _SPARE * needed_s[has_slots].max() - sample.seconds
    while True:
        slots = Kernels.join([slots, mould(seconds)]) if seconds > 0 else slots
        grown = replace(slots, duration_s=slots.duration_s * longer[slots.kind])
        slot, kernel, piece_s = compiled(_fill, is_strict=True)(
            grown.kind, grown.duration_s, queue, work.duration_s, is_filler, *waiting, *costs
        )
        # The turn ends with a step of the mould, and holds the training's own pauses.
        is_end = slots.waits & (np.cumsum(slots.pauses_s) - slots.pauses_s >= work.pauses_s.sum())
        if len(slot) and len(ends := np.flatnonzero(is_end[slot[-1] + 1 :])):
            return _launches(grown.part(slice(slot[-1] + 1 + ends[0])), work, queue, slot, kernel, piece_s)
        seconds = slots.seconds


def _launches(
    slots: Kernels, work: Kernels, queue: Indices, slot: Indices, kernel: Indices, piece_s: Floats
) -> Kernels:
    """Each slot is launched as a decoy, with its pieces fused into it. The decoy's time covers their charges."""
    pieces, is_first = work.part(kernel), np.zeros(len(kernel), bool)
    is_first[np.unique(kernel, return_index=True)[1]] = True
    fused, waits = queue[kernel] != _NO_SLOT, np.zeros_like(is_first)
    host_s = pieces.host_s * is_first
    left_s = np.maximum(slots.duration_s - np.bincount(slot, piece_s * fused, len(slots.kind)), 0)
    pieces = replace(pieces, duration_s=piece_s, host_s=host_s, waits=waits, fused=fused)
    return replace(slots, duration_s=left_s).with_inserted(pieces, slot)


def _fill(
    slot_kinds: NDArray[np.int8],
    slots_s: Floats,
    queue: Indices,
    work_s: Floats,
    is_filler: Mask,
    needs: Indices,
    needs_all: Mask,
    starts: Indices,
    reserved: Floats,
    freed: Floats,
    cut_s: Floats,
    barrier_s: float,
) -> tuple[Indices, Indices, Floats]:
    """Give the slot, the kernel and the seconds of each piece, or none if the slots run out.

    The oldest kernel that is ready goes first, but a filler, which no pass waits for, only where there is no other.
    """
    count = len(work_s)
    child, sibling = np.full(count, NOTHING), np.full(count, NOTHING)
    for n in range(count):
        if needs[n] != NOTHING and not needs_all[n]:
            sibling[n], child[needs[n]] = child[needs[n]], n
    updates, rank = np.flatnonzero(needs_all), np.arange(count) + count * is_filler
    ready = [[np.int64(n) for n in range(0)] for _ in range(_NO_SLOT + 1)]  # numba has to see the items' type
    left_s, ready_in = work_s.copy(), np.full(count, NOTHING)
    most = count + len(slots_s)
    slot, kernel, piece_s = np.empty(most, np.intp), np.empty(most, np.intp), np.empty(most)
    pieces = done = started = updated = 0
    held = 0.0
    for place in range(len(slots_s)):
        while started < len(starts) and held + reserved[started] <= 1 + 1e-9:
            heappush(ready[queue[starts[started]]], rank[starts[started]])
            held, started = held + reserved[started], started + 1
        room_s, start_s = slots_s[place], SHORTEST_S
        for own in (np.int64(slot_kinds[place]), _ANY_SLOT, _NO_SLOT):
            room_s = np.inf if own == _NO_SLOT else room_s
            while ready[own]:
                n = int(ready[own][0] % count)
                is_cut = left_s[n] < work_s[n]
                room_s -= (cut_s[n] + start_s) * is_cut + barrier_s * (ready_in[n] == place)
                if room_s <= 0 or (not is_cut and room_s < min(left_s[n], cut_s[n])):  # a cut would lose more
                    break
                slot[pieces], kernel[pieces], piece_s[pieces] = place, n, min(left_s[n], room_s)
                room_s, left_s[n], pieces = room_s - piece_s[pieces], left_s[n] - piece_s[pieces], pieces + 1
                start_s = 0.0
                if left_s[n] > 0:
                    break
                heappop(ready[own])
                held, left_s[n], after = held - freed[n], -1.0, child[n]
                while after != NOTHING:
                    heappush(ready[queue[after]], rank[after])
                    ready_in[after], after = place, sibling[after]
                while done < count and left_s[done] < 0:
                    done += 1
                while updated < len(updates) and needs[updates[updated]] < done:
                    heappush(ready[queue[updates[updated]]], rank[updates[updated]])
                    ready_in[updates[updated]], updated = place, updated + 1
        if done == count:
            return slot[:pieces], kernel[:pieces], piece_s[:pieces]
    return slot[:0], kernel[:0], piece_s[:0]
