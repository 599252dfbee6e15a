"""From segments of steady load to samples."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from powersig.dsp.loops import compiled
from powersig.trace import Floats


def rasterise(stretches: Iterable[tuple[Floats, Floats]], rate_hz: float, size: int) -> Iterator[tuple[Floats, Floats]]:
    """Yield blocks of the load, averaged exactly over each sample, and of the ripple's size.

    Each stretch has the times at which its segments end, which are overwritten, and rows of their load and ripple.
    A gap of a microsecond is a fifth of a sample, and such gaps are all that a steady benchmark loop shows.
    """
    block, reached = _Block(size), 0.0
    for ends, (loads, ripples) in stretches:
        if not len(ends):
            continue
        ends *= rate_hz
        ends += reached
        while ends[-1] >= size:
            whole = int(ends.searchsorted(size))  # segments that end within the block
            block.add(ends[: whole + 1], loads[: whole + 1], ripples[: whole + 1])
            yield block.finish()
            block, ends, loads, ripples = _Block(size), ends[whole:], loads[whole:], ripples[whole:]
            ends -= size
        block.add(ends, loads, ripples)
        reached = float(ends[-1])


class _Block:
    """Each sample gets the levels of the segment that it ends in, and then its share of those that end within it."""

    def __init__(self, size: int) -> None:
        self._load, self._ripple = np.empty(size, np.float32), np.empty(size, np.float32)
        self._filled = 0
        self._parts: list[tuple[Floats, Floats]] = []

    def add(self, ends: Floats, loads: Floats, ripples: Floats) -> None:
        """Take the next segments. Their ends are in samples from the block's start."""
        first, stop = self._filled, min(int(ends[-1]), len(self._load))
        load, ripple = self._load[first:stop], self._ripple[first:stop]
        if len(ends) > len(load) // 8:  # `repeat` is slow on short runs
            _fill(ends[:-1], first, loads, ripples, np.zeros(len(load) + 1, np.int32), load, ripple)
        else:
            counts = np.diff(np.concatenate([[first], ends[:-1].astype(np.intp), [stop]]))
            load[:], ripple[:] = loads.repeat(counts), ripples.repeat(counts)
        if self._parts:
            last_ends, last_loads = self._parts[-1]
            self._parts.append((last_ends[-1:], np.append(last_loads[-1], loads[0])))
        self._parts.append((ends, loads))
        self._filled = stop

    def finish(self) -> tuple[Floats, Floats]:
        for ends, loads in self._parts:
            _share_edges(ends, loads, self._load)
        return self._load, self._ripple


@compiled
def _fill(
    ends: Floats, first: int, loads: Floats, ripples: Floats, begun: NDArray[np.int32], load: Floats, ripple: Floats
) -> None:
    for n in range(len(ends)):
        begun[int(ends[n]) - first] = n + 1
    owner = 0
    for sample in range(len(load)):
        owner = max(owner, begun[sample])
        load[sample] = loads[owner]
        ripple[sample] = ripples[owner]


@compiled
def _share_edges(ends: Floats, loads: Floats, load: Floats) -> None:
    for n in range(len(loads) - 1):
        edge = int(ends[n])
        load[edge] += np.float32(ends[n] - edge) * (loads[n] - loads[n + 1])
