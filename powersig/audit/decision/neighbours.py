"""Find the examples that lie nearest to each of many points."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from powersig.detection.scorers import Integers
from powersig.dsp.compiled import compiled
from powersig.trace import Floats

# No single odd example vouches for a window, and the mean of a few follows a job through its phases.
NEAREST, AVERAGED = 3, 8
_CACHED_PAIRS, _AT_ONCE = 1 << 16, 160
_ROUNDING = 2.4e-5  # of the squares that are summed: more than single precision can lose
_NAN = 2**31 - 1  # the bits of one, and the greatest of all
Bits = NDArray[np.int32]
More = Callable[[slice], Floats] | None


class Neighbours(NamedTuple):
    """By rank and point: the squared distances, which are infinite to what is hidden, and the examples' numbers."""

    squares: Floats
    numbers: Integers

    def distance(self) -> Floats:
        """The mean distance to the nearest few."""
        nearest = np.sqrt(self.squares[:NEAREST])
        return np.asarray(np.where(np.isfinite(nearest), nearest, nearest[0]).mean(axis=0))

    def of(self, values: Floats) -> Floats:
        """By rank and point, what belongs to each neighbour."""
        return values.take(self._shared(), axis=0)

    def from_mean(self, points: Floats, examples: Floats) -> Floats:
        """How far each point lies from the mean of its neighbours."""
        return _from_mean(points, examples, self._shared())

    def _shared(self) -> Integers:
        """As many ranks as all points have."""
        return self.numbers[: max(np.count_nonzero(self.squares.max(axis=1, initial=0) < np.inf), 1)]


def in_cache(points: int, examples: int) -> list[slice]:
    """Parts of some points whose distances to all examples fit the processor's cache."""
    size = _CACHED_PAIRS // examples + 1
    return [slice(first, first + size) for first in range(0, points, size)]


class Cloud:
    """Examples that are ready to be searched. Single precision finds the few that can be nearest, in half the time,
    and double precision then ranks those."""

    def __init__(self, examples: Floats) -> None:
        self.examples = np.ascontiguousarray(examples)

    @cached_property
    def _box(self) -> tuple[Floats, Floats]:
        columns = self.examples.T.copy()  # NumPy is slow across short rows
        return columns.min(axis=1), columns.max(axis=1)

    @cached_property
    def _terms(self) -> tuple[Floats, Floats]:
        """The centre, and by example what a point is multiplied by to give its score."""
        centred = self.examples - (centre := (self._box[0] + self._box[1]) / 2)
        return centre, np.column_stack([-2 * centred, np.ones(len(centred)), np.vecdot(centred, centred)]).astype(
            np.float32
        )

    def from_box(self, points: Floats) -> Floats:
        """The distance to the box round the examples. Neither they nor any mean of theirs lie nearer."""
        return _from_box(np.ascontiguousarray(points), *self._box)

    @np.errstate(all="ignore")  # a point beyond single precision is held against every example
    def nearest(self, points: Floats, count: int = AVERAGED, more: More = None) -> Neighbours:
        """`more` gives what is added to the squared distances of a part of the points."""
        points, known, (centre, terms) = np.ascontiguousarray(points), len(self.examples), self._terms
        found = Neighbours(*(np.empty((min(count, known), len(points)), kind) for kind in (float, np.intp)))
        ours, added = np.ones((len(points), terms.shape[1]), np.float32), np.empty((0, 0))
        np.subtract(points, centre, out=ours[:, :-2])
        ours[:, -2] = sizes = np.einsum("pk,pk->p", ours[:, :-2], ours[:, :-2])
        for part in (slice(first, first + _AT_ONCE) for first in range(0, len(points), _AT_ONCE)):
            scores = terms @ ours[part].T
            if more:
                added = np.array(np.broadcast_to(more(part), scores.T.shape), float, order="C")
                scores += added.T
            _rank(scores, added, points, self.examples, sizes, part.start, *found)
        return found


def neighbours(points: Floats, examples: Floats, count: int = AVERAGED, more: More = None) -> Neighbours:
    return Cloud(examples).nearest(points, count, more)


@compiled
def _folded(bits: Bits, rows: int) -> Bits:
    """The least of the rows whose numbers leave the same remainder. Only long loops over whole numbers use vectors."""
    least, flat = np.full(rows * bits.shape[1], _NAN, np.int32), bits.ravel()
    for first in range(0, len(flat), len(least)):
        part = flat[first : first + len(least)]
        for n in range(len(part)):
            least[n] = min(least[n], part[n])
    return least.reshape(rows, -1)


@compiled
def _ranked(bits: Bits, rank: int) -> Bits:
    """What has a rank in each column, from 1 for the least."""
    lowest = np.full((rank + 1, bits.shape[1]), _NAN, np.int32)
    lowest[0] = 0
    for row in range(len(bits)):
        for n in range(min(rank, row + 1), max(rank + row - len(bits), 0), -1):
            for k in range(bits.shape[1]):
                lowest[n, k] = min(lowest[n, k], max(lowest[n - 1, k], bits[row, k]))
    return np.asarray(lowest[rank])


@compiled
def _rank(
    scores: Floats,
    added: Floats,
    points: Floats,
    examples: Floats,
    sizes: Floats,
    first: int,
    squares: Floats,
    numbers: Integers,
) -> None:
    """Fill in the neighbours of the points from the `first` on, from rough squares by example and point.

    The examples fall into groups. If so many groups have a score within some bound, no neighbour lies beyond it, and
    the other groups need no second look. Branches that a processor cannot foresee cost most, so there are few.
    """
    (known, width), count = scores.shape, len(squares)
    size = 2 * count * (int(math.sqrt(known / count / 8)) + 1)
    bits = _folded(scores.view(np.int32), size)  # which are ordered as the squares are
    least, bounds = bits.view(np.float32), _ranked(_folded(bits, 2 * count), count).view(np.float32)
    groups, due, exact = np.empty(size + 1, np.uintp), np.empty(known + 1, np.uintp), np.empty(known)
    for row in range(width):
        point, limit = points[first + row], np.float32(bounds[row] + _ROUNDING * (sizes[first + row] + bounds[row]))
        chosen = held = np.uintp(0)
        for group in range(size):
            groups[chosen] = group
            chosen += np.uintp(not least[group, row] > limit)
        for n in range(chosen):
            number = groups[n]
            while number < np.uintp(known):
                due[held] = number
                held += np.uintp(not scores[number, row] > limit)
                number += np.uintp(size)
        for n in range(held):
            total = added[row, due[n]] if len(added) else 0.0
            for k in range(len(point)):
                total += (point[k] - examples[due[n], k]) ** 2
            exact[n] = total if total < math.inf else math.inf
        for n in range(held):
            rank = 0
            for other in range(held):
                rank += (exact[other] < exact[n]) | ((exact[other] == exact[n]) & (due[other] < due[n]))
            if rank < count:
                squares[rank, first + row], numbers[rank, first + row] = exact[n], due[n]


@compiled
def _from_mean(points: Floats, examples: Floats, numbers: Integers) -> Floats:
    found, sums, share = np.empty(len(points)), np.zeros(points.shape[1]), 1 / len(numbers)
    for row in range(len(points)):
        for rank in range(len(numbers)):
            for k in range(len(sums)):
                sums[k] += examples[np.uintp(numbers[rank, row]), k]
        total = 0.0
        for k in range(len(sums)):
            total, sums[k] = total + (points[row, k] - sums[k] * share) ** 2, 0.0
        found[row] = math.sqrt(total)
    return found


@compiled
def _from_box(points: Floats, low: Floats, high: Floats) -> Floats:
    found = np.empty(len(points))
    for row in range(len(points)):
        total = 0.0
        for k in range(len(low)):
            total += max(low[k] - points[row, k], points[row, k] - high[k], 0.0) ** 2
        found[row] = math.sqrt(total)
    return found
