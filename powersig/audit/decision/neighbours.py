"""Find the examples that lie nearest to each of many points."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from powersig.detection.scorers import Integers
from powersig.trace import Floats

# No single odd example vouches for a window, and the mean of a few follows a job through its phases.
NEAREST, AVERAGED = 3, 8
_CACHED_PAIRS, _MANY = 1 << 16, 400
_ROUNDING = 1.2e-5  # of the squares that are summed: more than single precision can lose


class Neighbours(NamedTuple):
    """By rank and point: the squared distances, which are infinite to what is hidden, and the examples' numbers."""

    squares: Floats
    numbers: Integers

    def distance(self) -> Floats:
        """The mean distance to the nearest few."""
        nearest = np.sqrt(self.squares[:NEAREST])
        return np.asarray(np.where(np.isfinite(nearest), nearest, nearest[0]).mean(axis=0))

    def of(self, values: Floats) -> Floats:
        """By rank and point, what belongs to each neighbour, for as many ranks as all points have."""
        return values.take(self.numbers[: max(np.isfinite(self.squares).all(axis=1).sum(), 1)], axis=0)


def in_cache(points: int, examples: int) -> list[slice]:
    """Parts of some points whose distances to all examples fit the processor's cache."""
    size = _CACHED_PAIRS // examples + 1
    return [slice(first, first + size) for first in range(0, points, size)]


def neighbours(
    points: Floats, examples: Floats, count: int = AVERAGED, more: Callable[[slice], Floats] | None = None
) -> Neighbours:
    """`more` gives what is added to the squared distances of a part of the points.

    Among many examples, single precision finds them in half the time. Double precision then settles the close calls.
    """
    if more or len(examples) < _MANY or len(points) * len(examples) < _CACHED_PAIRS:
        return _searched(points, examples, count, more)
    ours, theirs = ((each - examples.mean(axis=0)).astype(np.float32) for each in (points, examples))
    rough, numbers = _searched(ours, theirs, count + 1, None)
    is_close = ~(np.diff(rough, axis=0).min(axis=0) > _ROUNDING * (np.vecdot(ours, ours) + rough[-1]))
    numbers[:-1, is_close] = _searched(points[is_close], examples, count, None).numbers
    apart = examples.take(numbers[:-1], axis=0) - points
    return Neighbours(np.vecdot(apart, apart), numbers[:-1])


def _searched(points: Floats, examples: Floats, count: int, more: Callable[[slice], Floats] | None) -> Neighbours:
    """For so few, taking out the least again and again is several times as fast as `argpartition`."""
    shape = min(count, len(examples)), len(points)
    squares, numbers = np.empty(shape), np.empty(shape, np.intp)
    ours = np.ones((len(points), points.shape[1] + 1), points.dtype)
    theirs = np.vstack([-2 * examples.T, np.vecdot(examples, examples)])
    ours[:, :-1] = points
    for part in in_cache(len(points), len(examples) * points.itemsize // 8 + 1):
        scores = ours[part] @ theirs
        if more:
            scores += more(part)
        flat, firsts = scores.ravel(), np.arange(0, scores.size, len(examples))
        for least, chosen in zip(squares[:, part], numbers[:, part], strict=True):
            places = firsts + scores.argmin(axis=1, out=chosen)
            least[:], flat[places] = flat[places], np.inf
    return Neighbours(np.maximum(squares + np.vecdot(points, points), 0), numbers)
