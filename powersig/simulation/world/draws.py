"""The two kinds of draw that the world is made of."""

import math
from collections.abc import Mapping
from typing import TypeVar

import numpy as np

T = TypeVar("T")


def between(rng: np.random.Generator, low: float, high: float) -> float:
    """A number whose logarithm is uniform, so that every order of magnitude is as likely."""
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def one_of(rng: np.random.Generator, weights: Mapping[T, float]) -> T:
    shares = np.array(list(weights.values()), float)
    return list(weights)[rng.choice(len(shares), p=shares / shares.sum())]
