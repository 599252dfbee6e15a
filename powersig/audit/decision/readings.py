"""The readings of many windows. Most windows of a long log decide nothing, and need no reading of their own."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from powersig.audit.decision.scale import Mask
from powersig.audit.decision.signature import Matches
from powersig.audit.verdict import Reading
from powersig.detection.scorers import Integers
from powersig.features.extract import WindowTable
from powersig.trace import Floats

_MOST_KEPT = 1000
_STATES = {"agrees": 0, "unjudged": 1, "disagrees": 2}


class Outline(NamedTuple):
    """What is known of some `windows` before any honest change is tried on them, which can only lower their weights.

    It holds for those that are `plain`: they are judged by the signature alone, and overlap the one before.
    """

    windows: WindowTable
    lockstep: Floats
    matches: Matches
    plain: Mask
    agree: Mask


class Readings:
    """Each is made when it is first asked for. `read` makes those of some numbers, and is far faster for many."""

    def __init__(self, read: Callable[[Integers], list[Reading]], count: int, outline: Outline | None = None) -> None:
        self._read, self.outline, self.made = read, outline, np.full(count, None)

    @classmethod
    def of(cls, readings: Sequence[Reading]) -> "Readings":
        return cls(lambda numbers: [readings[n] for n in numbers], len(readings))

    def __len__(self) -> int:
        return len(self.made)

    def __iter__(self) -> Iterator[Reading]:
        return iter(self.at(np.arange(len(self))))

    def at(self, numbers: Integers) -> list[Reading]:
        if len(due := numbers[~self.made[numbers].astype(bool)]):
            self.made[due] = self._read(due)
        found: list[Reading] = self.made[numbers].tolist()
        return found


@dataclass
class _Kept:
    """By window: its rank, and its reading or else the `numbers` that this can be made of.

    A state and a score are the parts of a rank, as complex numbers are ordered like pairs.
    """

    ranks: NDArray[Any]
    readings: NDArray[Any]
    numbers: Floats

    def part(self, chosen: Integers) -> "_Kept":
        return _Kept(*(each.take(chosen, axis=0) for each in vars(self).values()))

    def before(self, later: "_Kept") -> "_Kept":
        pairs = zip(vars(self).values(), vars(later).values(), strict=True)
        return _Kept(*map(np.concatenate, pairs)) if len(self.ranks) else later

    def worst(self, groups: Integers) -> "_Kept":
        """The first of the highest rank in each group. Their numbers rise."""
        firsts = np.flatnonzero(np.diff(groups, prepend=-1))
        highest = np.maximum.reduceat(self.ranks, firsts).repeat(np.diff(firsts, append=len(groups)))
        found = np.flatnonzero(self.ranks == highest)
        return self.part(found[np.diff(groups[found], prepend=-1) > 0])


class Worst:
    """Keeps the worst of each group of readings. The groups double whenever there are too many.

    `read` makes readings of windows and their lockstep. It is left to the end, when most have been outdone.
    """

    def __init__(self, read: Callable[[WindowTable, Floats], Readings] | None = None) -> None:
        self._read, self._names = read, tuple[str, ...]()
        self._kept = _Kept(np.empty(0, complex), np.empty(0, object), np.empty((0, 0)))
        self._size, self._count = 1, 0

    def add(self, readings: Readings) -> None:
        ranks, numbers, odd = np.zeros(len(readings), complex), np.empty((len(readings), 0)), np.arange(len(readings))
        if outline := readings.outline:
            ranks += _STATES["disagrees"] * ~outline.agree + 1j * outline.matches.fields["distance"]
            self._names, *fields, _ = vars(outline.windows).values()
            numbers, odd = np.column_stack([outline.lockstep, *fields]), odd[~outline.plain]
        ranks[odd] = [complex(_STATES[each.state], each.score) for each in readings.at(odd)]
        groups, count = np.arange(len(self._kept.ranks)) * self._size, self._count + len(readings)
        while count > _MOST_KEPT * self._size:
            self._size *= 2
        own = np.arange(self._count, count) // self._size
        new = _Kept(ranks, readings.made, numbers).worst(own)
        self._kept = self._kept.before(new).worst(np.append(groups // self._size, np.arange(own[0], own[-1] + 1)))
        self._count = count

    def labelled(self, label: str) -> list[Reading]:
        """Those to which the classifier gave a label, with their features."""
        return [each for each in self._kept.readings if each and each.label == label and each.features]

    def bare(self) -> Iterator[Reading]:
        """All of them, without their features."""
        readings, numbers = self._kept.readings.copy(), self._kept.numbers
        if len(due := np.flatnonzero(~readings.astype(bool))):
            assert self._read is not None
            lockstep, *fields = numbers[due, :5].T
            windows = WindowTable(self._names, *fields, numbers[due, 5:], readings[due])  # type: ignore[call-arg]
            readings[due] = list(self._read(windows, lockstep))
        return (replace(each, features={}, row=None, point=None) for each in readings)
