"""What it costs to cut kernels into pieces, and to fuse pieces into one launch."""

from dataclasses import replace

import numpy as np

from powersig.simulation.catalog import Gpu
from powersig.simulation.hardware.timing import SHORTEST_S
from powersig.simulation.kernels import NOTHING, Indices, Kernels, Kind, Mask, Phase
from powersig.trace import Floats

_LOOK_UP_S = 0.5e-6  # assumed: one read of memory, in which a piece finds where to go on


def cut_costs_s(gpu: Gpu) -> Floats:
    """By kind, what each further piece of a kernel loses. One of a product ends in a part-filled wave of tiles."""
    return _LOOK_UP_S + gpu.matrix_tail_s * (np.arange(len(Kind)) <= Kind.ATTENTION)


def are_merged(kernels: Kernels) -> Mask:
    """Which run inside the launch before them. A copy can run beside any kind, as it has an engine of its own."""
    may_merge = kernels.fused & ~kernels.waits
    may_merge[:1] = False
    places = np.where(may_merge & (kernels.kind == Kind.TRANSFER), 0, np.arange(len(may_merge)))
    return np.asarray(may_merge & (np.diff(kernels.kind[np.maximum.accumulate(places)], prepend=NOTHING) == 0))


def as_launched(kernels: Kernels, is_merged: Mask, launch_s: float) -> Kernels:
    """Merge each fused piece into the kernel before it, and give every other further piece a launch of its own."""
    is_decoy = kernels.phase == Phase.DECOY
    is_extra = (np.bincount(ticket := np.where(is_decoy, 0, kernels.ticket)) > 1)[ticket] & (ticket > 0) & ~is_merged
    if not (is_merged.any() or is_extra.any()):
        return kernels
    heads = np.flatnonzero(~is_merged)
    return replace(
        kernels.part(heads),
        phase=np.where(is_decoy[heads], np.minimum.reduceat(kernels.phase, heads), kernels.phase[heads]),
        duration_s=np.add.reduceat(kernels.duration_s + SHORTEST_S * is_extra, heads),
        host_s=np.where(is_extra, np.maximum(kernels.host_s, launch_s), kernels.host_s)[heads],
    )


def surcharge_s(kernels: Kernels, is_merged: Mask, is_further: Mask, awaited: Indices, gpu: Gpu) -> float:
    """The time that the pieces lose beyond what `as_launched` shows. A launch's decoys may stand for its losses.

    The last two arrays are of the pieces that are no decoys: whether each `is_further` than its kernel's first, and
    the place among them of the one that it needs. If that is in the same launch, the whole GPU has to wait for it at a
    barrier, which takes as long as the gap between two launches. A further piece that follows only a decoy pays for
    the launch's start, as it would without one.
    """
    launch, is_own = np.cumsum(~is_merged) - 1, kernels.phase != Phase.DECOY
    own = launch[is_own]
    cuts_s = cut_costs_s(gpu)[kernels.kind[is_own]] * is_further
    barriers_s = gpu.gap_s * ((awaited != NOTHING) & (own[awaited] == own))
    starts_s = SHORTEST_S * (is_further & is_merged[is_own] & (np.diff(own, prepend=NOTHING) > 0))
    lost_s = np.bincount(own, cuts_s + barriers_s + starts_s, launch[-1] + 1) - np.bincount(
        launch, kernels.duration_s * ~is_own
    )
    return float(lost_s.clip(0).sum())
