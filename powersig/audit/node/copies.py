"""Find runs of a meter's readings that are earlier ones again, but for a gain, an offset and a little noise."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from numpy.typing import NDArray

from powersig.detection.scorers import Integers
from powersig.dsp.compiled import compiled
from powersig.trace import Floats

if TYPE_CHECKING:
    from powersig.audit.node.replay import Fingerprints, ReplayWatch

# Readings are kept in blocks, and compared in runs whose ups and downs fit a word. Its first bits find a run.
BLOCK, RUN, _INDEX_BITS, _MOST_FLIPS = 192, 48, 18, 12
_STARTS, _INDEX_MASK = BLOCK - RUN, (1 << _INDEX_BITS) - 1
_RECENT_BLOCKS, _OLDER_BLOCKS, AT_ONCE = 256, 1024, 32
# Of second differences, which no ramp has. Rounding to whole watts gives 0.71 W.
_COPY_ERROR_W, _ABOVE_ERROR = 0.9, 1.5
LEAST_LEVELS = 6
Owner: TypeAlias = "ReplayWatch | str"


class SeenReadings:
    """Blocks of a meter's readings: the `enrolled` ones, a node's latest, and an even sample of its earlier ones."""

    def __init__(self, enrolled: Sequence["Fingerprints"] = ()) -> None:
        known = [(each.source, block) for each in enrolled if each.blocks is not None for block in each.blocks]
        known += [(source, np.rint(block)) for source, block in known]  # rounding hides many of a quiet run's rises
        self._first, self._count, self._rng = len(known), 0, np.random.default_rng(0)
        size = self._first + _RECENT_BLOCKS + _OLDER_BLOCKS
        self._blocks, self._words = np.zeros((size, BLOCK), np.float32), np.zeros((size, _STARTS // 2), np.int64)
        self._index, self._positions = np.zeros(1 << _INDEX_BITS, np.int32), np.zeros(size, np.intp)
        self._owners = np.array([*(source for source, _ in known), *[""] * (size - self._first)], object)
        if known:
            blocks = np.array([block for _, block in known])
            _store(np.arange(self._first), blocks, _words(blocks), self._blocks, self._words, self._index)

    def compare(self, blocks: Floats, position: int, owner: "ReplayWatch") -> list[tuple[int, Owner, int]]:
        """Remember some blocks. For each run that is a copy, give its block, whose it was, and how far back it lies."""
        words, memory, found = _words(blocks), (self._blocks, self._words, self._index), []
        for ours, slot, start in _copies(blocks, words, *memory).tolist():
            found.append((ours // BLOCK, self._owners[slot], position + ours - int(self._positions[slot]) - start))
        numbers = np.arange(self._count, count := self._count + len(blocks))
        older, self._count = np.where(numbers < _OLDER_BLOCKS, numbers, self._rng.integers(numbers + 1)), count
        for own, slots in ((numbers >= 0, numbers % _RECENT_BLOCKS), (older < _OLDER_BLOCKS, _RECENT_BLOCKS + older)):
            _store(slots := self._first + slots[own], blocks[own], words[own], *memory)
            self._positions[slots], self._owners[slots] = position + BLOCK * np.flatnonzero(own), owner
        return found


@compiled
def _store(
    slots: Integers, blocks: Floats, words: Integers, seen: Floats, known: Integers, index: NDArray[np.int32]
) -> None:
    for number, slot in enumerate(slots):
        for n in range(BLOCK):
            seen[slot, n] = blocks[number, n]
        for n in range(0, _STARTS, 2):
            known[slot, n // 2], index[words[number, n] & _INDEX_MASK] = words[number, n], (slot * _STARTS + n) // 2


@compiled
def _words(blocks: Floats) -> Integers:
    """For each reading that can start a run, a bit for each of the next steps: whether it rises."""
    words = np.empty((len(blocks), _STARTS), np.int64)
    for number in range(len(blocks)):
        word = np.int64(0)
        for n in range(BLOCK - 1):
            word = word >> 1 | np.int64(blocks[number, n + 1] > blocks[number, n]) << RUN - 1
            words[number, max(n + 1 - RUN, 0)] = word
    return words


@compiled
def _copies(blocks: Floats, words: Integers, seen: Floats, known: Integers, index: NDArray[np.int32]) -> Integers:
    """For each half run in which a copy starts: that reading, and the original's slot and start."""
    found, count = np.empty((2 * blocks.size // RUN, 3), np.int64), 0
    alike, places = np.empty(_STARTS + 1, np.uintp), np.empty(_STARTS + 1, np.uintp)
    for number in range(len(blocks)):
        held = np.uintp(0)
        for n in range(_STARTS):
            place = np.uintp(index[np.uintp(words[number, n] & _INDEX_MASK)])
            flips = words[number, n] ^ known.flat[place]
            for _ in range(_MOST_FLIPS):
                flips &= flips - 1  # which clears the lowest
            alike[held], places[held] = n, place
            held += np.uintp(flips == 0)
        for each in range(held):
            first, (slot, start) = np.intp(alike[each]), divmod(2 * np.intp(places[each]), _STARTS)
            if count and found[count - 1, 0] // (RUN // 2) == (number * BLOCK + first) // (RUN // 2):
                continue
            if _is_copy(blocks[number, first:], seen[slot, start:]):
                found[count, 0], found[count, 1], found[count, 2] = number * BLOCK + first, slot, start
                count += 1
    return found[:count]


@compiled
def _is_copy(ours: Floats, theirs: Floats) -> bool:
    """Whether a run is the other but for a gain and a small error, and far less regular than that. NaN rules it out."""
    xx = xy = yy = sum_x = sum_y = 0.0
    for n in range(RUN - 1):
        x = ours[n] - 2 * ours[n + 1] + ours[n + 2]
        y = np.float64(theirs[n]) - 2.0 * theirs[n + 1] + theirs[n + 2]
        xx, xy, yy, sum_x, sum_y = xx + x * x, xy + x * y, yy + y * y, sum_x + x, sum_y + y
    gain, count = xy / yy, RUN - 1
    error = math.sqrt(abs((xx - gain * xy) / count - ((sum_x - gain * sum_y) / count) ** 2))
    if not error <= _COPY_ERROR_W:
        return False
    irregular = levels = 0
    for n in range(count):
        irregular += abs(ours[n] - 2 * ours[n + 1] + ours[n + 2]) > _ABOVE_ERROR * error
    for n in range(RUN + 1 if 2 * irregular > count else 0):
        equal = 0
        for earlier in range(n):
            equal += theirs[earlier] == theirs[n]
        levels += not equal
    return levels > LEAST_LEVELS
