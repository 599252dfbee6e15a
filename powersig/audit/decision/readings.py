"""The readings of many windows. Most windows of a long log only repeat the one before, and need none of their own."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from powersig.audit.decision.scale import Mask
from powersig.audit.verdict import Reading
from powersig.trace import Floats

_MOST_KEPT = 2000
_STATES = {"agrees": 0, "unjudged": 1, "disagrees": 2}
# A window's state and score are the parts of its rank, as complex numbers are ordered like pairs.
_SUMMARY = np.dtype([("rank", complex), ("start_s", float), ("end_s", float), ("like", object)])


class Readings:
    """Each is made by `read` when it is first asked for.

    `repeats` marks the windows that overlap the one before and, if that agrees, differ from it only in their `numbers`:
    the start, the end and the distance.
    """

    def __init__(self, read: Callable[[int], Reading], numbers: Sequence[Floats], repeats: Mask) -> None:
        self._read, self._numbers, self._repeats, self._made = read, numbers, repeats, dict[int, Reading]()

    @classmethod
    def of(cls, readings: Sequence[Reading]) -> "Readings":
        numbers = np.array([(each.start_s, each.end_s, each.score) for each in readings]).reshape(-1, 3)
        return cls(readings.__getitem__, list(numbers.T), np.zeros(len(readings), bool))

    def __getitem__(self, number: int) -> Reading:
        return self._made.get(number) or self._made.setdefault(number, self._read(number))

    def __iter__(self) -> Iterator[Reading]:
        return map(self.__getitem__, range(len(self._repeats)))

    def in_runs(self, may_skip: Callable[[], bool]) -> Iterator[tuple[Reading, int]]:
        """Each reading with a count of 1, or if one `may_skip` by then, the last of some repeats with their count."""
        number = 0
        for last in np.flatnonzero(~np.append(self._repeats, False)[1:]).tolist():
            while number <= last:
                yield (reading := self[number]), 1
                number += 1
                if number < last and reading.state == "agrees" and may_skip():
                    yield self[last], last + 1 - number
                    number = last + 1

    def summary(self) -> NDArray[Any]:
        """For each window, once they have been gone through: its rank, its times, and a reading that it is like."""
        found, made, readings = np.zeros(len(self._repeats), _SUMMARY), list(self._made), self._made.values()
        found["start_s"], found["end_s"], found["rank"].imag = self._numbers
        found["rank"][made] = [complex(_STATES[each.state], each.score) for each in readings]
        found["like"] = np.fromiter(readings, object).repeat(np.diff([*made, len(found)]))
        return found


class Worst:
    """Keeps the worst of each group of readings. The groups double whenever there are too many."""

    def __init__(self) -> None:
        self._kept: NDArray[Any] = np.empty(0, _SUMMARY)
        self._size, self._count = 1, 0

    def add(self, readings: Readings) -> None:
        new = readings.summary()
        while self._count + len(new) > _MOST_KEPT * self._size:
            self._kept, self._size = _worst(self._kept, 2), 2 * self._size
        whole, begun = divmod(self._count, self._size)
        rest = np.concatenate([self._kept[whole:].repeat(begun), new])
        self._kept, self._count = np.concatenate([self._kept[:whole], _worst(rest, self._size)]), self._count + len(new)

    def labelled(self, label: str) -> list[Reading]:
        """Those to which the classifier gave a label, with their features."""
        return [each for each in self._kept["like"] if each.label == label and each.features]

    def bare(self) -> Iterator[Reading]:
        """All of them, without their features."""
        for rank, start_s, end_s, like in self._kept.tolist():
            distance = rank.imag if like.distance else like.distance
            yield replace(like, start_s=start_s, end_s=end_s, distance=distance, features={}, row=None, point=None)


def _worst(summary: NDArray[Any], size: int) -> NDArray[Any]:
    ranks = np.append(summary["rank"], np.full(-len(summary) % size, -1)).reshape(-1, size)
    return np.asarray(summary.take(ranks.argmax(axis=1) + size * np.arange(len(ranks))))
