"""Random sizes that the families share."""

import math
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

T = TypeVar("T")


def pick(rng: np.random.Generator, *options: T) -> T:
    return options[rng.integers(len(options))]


def between(rng: np.random.Generator, low: float, high: float, step: int = 1) -> int:
    """A multiple of `step`, with every order of magnitude as likely as the next."""
    return step * max(round(math.exp(rng.uniform(math.log(low), math.log(high))) / step), 1)


@dataclass(frozen=True)
class Stack:
    layers: int
    width: int
    heads: int


def draw_stack(rng: np.random.Generator, widths: tuple[int, int], most_layers: int, largest: float = 2e10) -> Stack:
    """A transformer of at most `largest` parameters, at about 12 x width^2 to a layer.

    Published models are 40 to 200 times as wide as they are deep: GPT-2 small has 64, and Llama 3 8B has 128.
    """
    width = between(rng, *widths, step=128)
    if width > 1024:
        width = 256 * round(width / 256)
    layers = min(width // between(rng, 40, 200), most_layers, int(largest / 12 / width**2))
    head = 128 if width > 2048 else pick(rng, 64, 64, 128 if width > 512 else 32)
    return Stack(max(layers, 2), width, width // head)
