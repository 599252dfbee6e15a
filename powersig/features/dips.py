"""Find the dips in a probe's envelope.

A pass through the layers alternates matrix and memory-bound kernels, which is loud. An optimizer update is evenly
memory-bound, which is quiet. So are a pause and one long kernel, such as the output layer's: a dip is no proof.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from powersig.dsp.spectrum import FRAME_S
from powersig.features.statistics import percentiles
from powersig.trace import Floats

# Measured updates lie at 11-14% of the loud level. The margin is for noisier probes and smaller tensors.
DIP_LEVEL = 0.4
_LOUD_PERCENT = 90
# A median over this many frames drops what lasts under 6 ms: the lulls within a layer, and the spike at a load step.
_MEDIAN_FRAMES = 5


@dataclass(frozen=True)
class Dip:
    """The envelope's frames from `first` up to `stop`. `level` is their median as a share of the loud level."""

    first: int
    stop: int
    level: float

    @property
    def duration_s(self) -> float:
        return (self.stop - self.first) * FRAME_S


def runs(values: NDArray[np.generic]) -> list[tuple[int, int]]:
    """The first and the stop position of each run of equal values."""
    edges = (np.flatnonzero(values[1:] != values[:-1]) + 1).tolist()
    return list(zip([0, *edges], [*edges, len(values)], strict=True))


def loudness(envelope: Floats) -> Floats:
    """The running median of a 2 ms envelope, over its own 90th percentile."""
    padded = np.pad(envelope, _MEDIAN_FRAMES // 2, mode="reflect")
    smooth = np.sort(sliding_window_view(padded, _MEDIAN_FRAMES))[:, _MEDIAN_FRAMES // 2]
    (loud,) = percentiles(smooth, (_LOUD_PERCENT,))
    return np.asarray(smooth / loud if loud > 0 else np.ones(len(smooth)))


def find_dips(envelope: Floats, *, level: float = DIP_LEVEL) -> tuple[Dip, ...]:
    """Find where a 2 ms envelope stays under `level` times its loud level, for 6 ms or longer."""
    relative = loudness(envelope)
    quiet = relative < level
    return tuple(
        Dip(first, stop, percentiles(relative[first:stop], (50,))[0])
        for first, stop in runs(quiet)
        if quiet[first] and stop - first > _MEDIAN_FRAMES // 2
    )


def outside(dips: Iterable[Dip], frames: int) -> NDArray[np.bool_]:
    """Mark the frames of an envelope that are in none of the dips."""
    loud = np.ones(frames, bool)
    for dip in dips:
        loud[dip.first : dip.stop] = False
    return loud
