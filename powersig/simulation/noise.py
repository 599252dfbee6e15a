"""Gaussian noise at a fifth of the cost of NumPy's, which would take half of a simulation's time."""

from functools import cache

import numpy as np
from scipy.special import ndtri

from powersig.trace import Floats


@cache
def _quantiles() -> Floats:
    return np.asarray(ndtri((np.arange(1 << 16) + 0.5) / (1 << 16)), np.float32)


def gaussian(rng: np.random.Generator, count: int) -> Floats:
    """Unit-variance float32 noise: 16 random bits pick one of 65,536 quantiles, so the tails end at 4.3."""
    bits = rng.bit_generator.random_raw(-(-count // 4)).view(np.uint16)[:count]
    return _quantiles().take(bits, mode="wrap")
