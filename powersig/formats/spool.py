"""Keep a long run of numbers on disk, so that a file is parsed once and memory does not grow with it."""

import tempfile
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from powersig.formats.limits import BLOCK_SAMPLES

_IN_MEMORY_BYTES = 1 << 19


class Spool:
    """An array that grows at its end. Past half a megabyte it lives in a temporary file that has no name."""

    def __init__(self, dtype: DTypeLike = np.float64) -> None:
        self.dtype = np.dtype(dtype)
        self.length = 0
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def append(self, values: NDArray[Any]) -> None:
        """Add values. All appending comes before any reading."""
        self._file.write(np.ascontiguousarray(values, self.dtype).view(np.uint8).data)
        self.length += len(values)

    def take(self, first: int, count: int) -> NDArray[Any]:
        """Read up to `count` values into a new array."""
        values = np.empty(max(min(count, self.length - first), 0), self.dtype)
        with self._lock:
            self._file.seek(first * self.dtype.itemsize)
            self._file.readinto(values.view(np.uint8).data)
        return values

    def __call__(self, first: int = 0) -> Iterator[NDArray[Any]]:
        for start in range(first, self.length, BLOCK_SAMPLES):
            yield self.take(start, BLOCK_SAMPLES)
