"""Whether all layers have one shape and run one way, whatever their periods.

A backward pass on half the batch lasts as long as a forward pass on all of it, so the two make one rhythm. They still
run the layer's kernels in opposite orders. Here single periods from all over the window are held against each other,
as they are and reversed. Inference matches itself as it is, at any batch.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from powersig.features.statistics import percentiles
from powersig.features.structure.octaves import Octaves
from powersig.features.structure.passes import ABSENT, ORDERS, clearest, period_shapes
from powersig.features.structure.rhythm import Rhythms
from powersig.trace import Floats

_PERIODS, _FEWEST = 40, 6
_CLEAR = 0.6  # the least similarity of a frame to itself a period later
_COMMON = 0.25  # the share of its frames that have to be clear for the finest scale to count
_SHIFTS = 96
# Complex numbers lie in memory as pairs of real ones, so the real part of a product is a real dot product.
_BASIS = np.exp(-2j * np.pi * np.arange(_SHIFTS)[:, None] * ORDERS / _SHIFTS).astype(np.complex64).view(np.float32)
_TRAITS = (
    *("clear", "forwards_p10", "forwards_p50", "gain_p50", "gain_p75", "gain_p95", "unlike_backwards", "unlike_gain"),
    *("odd_forwards", "odd_gain", "symmetry", "runs", "pace_spread", "pace_step"),
)
NAMES = tuple(f"direction{rank}_{trait}" for rank in (1, 2) for trait in _TRAITS)


def describe(octaves: Octaves, scales: Sequence[Rhythms]) -> list[float]:
    """Compute `NAMES`: 1 is the scale with the clearest rhythm, and 2 the finest at which a rhythm is common."""
    best = clearest(scales)[0]
    finest = next((each for each in scales if (each.peaks > _CLEAR).mean() > _COMMON), best)
    first = _describe_scale(octaves, best)
    return [*first, *(first if finest is best else _describe_scale(octaves, finest))]


def _describe_scale(octaves: Octaves, rhythms: Rhythms | None) -> list[float]:
    if rhythms is None or len(clear := np.flatnonzero(rhythms.peaks > _CLEAR)) < _FEWEST:
        return [ABSENT] * len(_TRAITS)
    chosen = clear[np.linspace(0, len(clear) - 1, min(len(clear), _PERIODS)).astype(np.intp)]
    shapes, paces = period_shapes(octaves, rhythms, chosen).astype(np.complex64), np.log(rhythms.lags[chosen])
    forwards, backwards = _matches(shapes, shapes.conj()), _matches(shapes, shapes)
    one, other = _pairs(len(chosen), 1)
    alike, gains = forwards[one, other], (backwards - forwards)[one, other]
    low, middle = percentiles(alike, (10, 50))
    unlike = np.argsort(alike, kind="stable")[: len(alike) // 4]
    odd = np.argsort(forwards.mean(axis=1), kind="stable")[:2]  # a rare pass has only a period or two here
    slow, fast = percentiles(paces, (90, 10))
    return [
        *(len(clear) / len(rhythms.peaks), low, middle, *percentiles(gains, (50, 75, 95))),
        *(float(backwards[one, other][unlike].mean()), float(gains[unlike].mean())),
        *(float(forwards[odd].mean()), float((backwards - forwards)[odd].mean()), float(backwards.diagonal().mean())),
        # Noise makes neighbours as unlike as any two periods. Passes that take turns do not.
        float(forwards.diagonal(1).mean() - alike.mean()),
        *(slow - fast, percentiles(np.abs(paces[one] - paces[other])[unlike], (50,))[0]),
    ]


def _matches(shapes: NDArray[np.complex64], others: NDArray[np.complex64]) -> Floats:
    """The best circular correlation of each period with each other: conjugated as it is, and if not, reversed."""
    one, other = _pairs(len(shapes), 0)
    matches = np.empty((len(shapes), len(shapes)), np.float32)
    products = np.ascontiguousarray(shapes[one] * others[other], np.complex64)
    matches[one, other] = matches[other, one] = (_BASIS @ products.view(np.float32).T).max(axis=0)
    return matches


@cache
def _pairs(count: int, least_apart: int) -> tuple[NDArray[np.intp], ...]:
    return np.triu_indices(count, least_apart)
