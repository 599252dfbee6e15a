"""Unit-variance float32 noise from 16 random bits a sample. NumPy's normal variates cost several times as much."""

from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from powersig.dsp.loops import compiled
from powersig.trace import Floats


@cache
def _quantiles() -> Floats:
    """By 16 bits as a signed number, from the lowest on. As an unsigned one they count through the quantiles."""
    return np.roll(np.asarray(ndtri((np.arange(1 << 16) + 0.5) / (1 << 16)), np.float32), 1 << 15)


def gaussian(rng: np.random.Generator, count: int) -> Floats:
    """The bits pick one of 65,536 quantiles, so the tails end at 4.3."""
    bits = rng.bit_generator.random_raw(-(-count // 4)).view(np.int16)[:count]
    noise = np.empty(count, np.float32)
    _pick(_quantiles(), bits, noise)
    return noise


@compiled
def _pick(values: Floats, places: NDArray[np.int16], out: Floats) -> None:
    for n in range(len(out)):
        out[n] = values[int(places[n]) + 32768]


def uniform(rng: np.random.Generator, count: int) -> Floats:
    """Cheaper still, for noise that is filtered afterwards."""
    noise = rng.bit_generator.random_raw(-(-count // 4)).view(np.int16)[:count].astype(np.float32)
    noise *= 12**0.5 / (1 << 16)
    return noise
