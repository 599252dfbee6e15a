"""The recent part of a stream, addressed by position in the whole stream."""

from collections import deque

import numpy as np

from powersig.trace import Floats


class Backlog:
    """Arrays appended at one end and forgotten at the other."""

    def __init__(self) -> None:
        self._pieces: deque[Floats] = deque()
        self._start = 0
        self.end = 0

    def append(self, values: Floats) -> None:
        """Add values, which must not be changed afterwards."""
        if len(values):
            self._pieces.append(values)
            self.end += len(values)

    def take(self, start: int, stop: int) -> Floats:
        """Copy out the values in [start, stop) that are held."""
        parts, position = [], self._start
        for piece in self._pieces:
            if position >= stop:
                break
            if position + len(piece) > start:
                parts.append(piece[max(start - position, 0) : stop - position])
            position += len(piece)
        return np.concatenate(parts) if parts else np.empty(0)

    def forget(self, before: int) -> None:
        """Let go of values before a position."""
        while self._pieces and self._start + len(self._pieces[0]) <= before:
            self._start += len(self._pieces.popleft())
