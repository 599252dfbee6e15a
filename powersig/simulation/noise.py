"""Unit-variance float32 noise from 16 random bits a sample. NumPy's normal variates cost several times as much."""

from functools import cache

import numpy as np
from scipy.special import ndtri

from powersig.trace import Floats


@cache
def _quantiles() -> Floats:
    return np.asarray(ndtri((np.arange(1 << 16) + 0.5) / (1 << 16)), np.float32)


def gaussian(rng: np.random.Generator, count: int) -> Floats:
    """The bits pick one of 65,536 quantiles, so the tails end at 4.3."""
    bits = rng.bit_generator.random_raw(-(-count // 4)).view(np.uint16)[:count]
    return _quantiles().take(bits.astype(np.intp))


def uniform(rng: np.random.Generator, count: int) -> Floats:
    """Cheaper still, for noise that is filtered afterwards."""
    noise = rng.bit_generator.random_raw(-(-count // 4)).view(np.int16)[:count].astype(np.float32)
    noise *= 12**0.5 / (1 << 16)
    return noise
