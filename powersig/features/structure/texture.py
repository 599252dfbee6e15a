"""Band envelopes, and how they change while the GPU works.

A pause lowers all bands together. A change of pass alters their balance, so most of this is taken over loud frames.
The skewness of increments is the usual test of whether a series looks the same backwards (Ramsey and Rothman, 1996).
"""

import math

import numpy as np
from numpy.typing import NDArray

from powersig.features.statistics import percentiles
from powersig.features.structure.octaves import (
    DEPTH,
    TINY,
    Octaves,
    band_sums,
    cosine,
    deviation,
    loud_frames,
    relative_log,
    skewness,
)
from powersig.trace import Floats

SCALES = range(5, 12)  # frames of 1.3 to 82 ms
_EDGE_SCALES = (0, 2, 4, 6)
_PERCENTS = (2, 10, 25, 50, 75, 90, 98)
_BANDS = 4
_FAST_OCTAVES = 8  # down to 50 Hz, below which coils differ

NAMES = (
    *(f"kernels_octave_{n}" for n in range(DEPTH)),
    *(f"kernels_load_p{percent}" for percent in _PERCENTS),
    *(f"kernels_edges_{scale}" for scale in _EDGE_SCALES),
    *(f"arrow_load_{scale}" for scale in _EDGE_SCALES),
)
SCALE_NAMES = (
    *("lulls_loud_share", "lulls_swing", "lulls_depth"),
    *("texture_loudness", "texture_balance", "texture_load"),
    *(f"texture_{what}_lag{lag}" for what in ("loudness", "balance") for lag in (1, 4)),
    *("arrow_tilt", "arrow_loudness", "arrow_lead"),
)


def describe(octaves: Octaves) -> list[float]:
    """Compute `NAMES`."""
    power = octaves.power[-1].mean(axis=1)
    low, *inner, high = percentiles(octaves.load[2][::3], (0.2, *_PERCENTS, 99.8))
    loads = [octaves.load[scale] for scale in _EDGE_SCALES]
    changes = [np.abs(np.diff(load)) for load in loads]
    return [
        *np.log(power / (power[:_FAST_OCTAVES].sum() + TINY) + 1e-6),
        *((each - low) / (high - low + TINY) for each in inner),
        *(float(each.mean()) / (float(each @ each) / len(each) + TINY) ** 0.5 for each in changes),
        *(skewness(load[2:] - load[:-2]) for load in loads),
    ]


def describe_scale(octaves: Octaves, scale: int) -> list[float]:
    """Compute `SCALE_NAMES` for frames of one length."""
    power, load = octaves.power[scale][:-1], octaves.load[scale]
    bands = relative_log(band_sums(power, tuple(round(n * len(power) / _BANDS) for n in range(_BANDS))), 0.02)
    total, loudness = power.sum(axis=0), bands.mean(axis=0)
    loud = loud_frames(total)
    working, quiet = _within(loud), _within(~loud)
    weights = (working if working.sum() >= 4 else loud).astype(np.float32)
    count = float(weights.sum())

    def centred(values: Floats) -> Floats:
        return np.asarray((values - (values @ weights / count)[..., np.newaxis]) * weights)

    def spread(values: Floats) -> float:
        return math.sqrt(float(np.vdot(values, values)) / count)

    own, moved = centred(bands), centred(load)
    common = own.mean(axis=0)
    balance, tilt = own - common, own[0] - own[-1]
    swing = (float(total @ weights) / count + spread(moved) ** 2) ** 0.5 + TINY
    depth = abs(float(load[quiet].mean() - load @ weights / count)) / swing if quiet.any() else 0.0
    varying = loudness - loudness.mean()
    return [
        *(np.count_nonzero(loud) / len(loud), deviation(loudness), depth),
        *(spread(common), spread(balance) / _BANDS**0.5, spread(moved) / swing),
        *(cosine(each[..., lag:], each[..., :-lag]) for each in (common, balance) for lag in (1, 4)),
        *(skewness(tilt[2:] - tilt[:-2]), skewness(np.diff(loudness))),
        cosine(tilt[1:], varying[:-1]) - cosine(tilt[:-1], varying[1:]),
    ]


def _within(marked: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """The marked frames whose neighbours are marked too. The others hold an edge."""
    inner = marked.copy()
    inner[1:] &= marked[:-1]
    inner[:-1] &= marked[1:]
    return inner
