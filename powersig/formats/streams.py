"""Stream numbers in blocks, from where they lie in a file or from a temporary one, so that memory does not grow."""

import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from powersig.formats.files import damaged
from powersig.trace import Block, Floats

BLOCK_SAMPLES = 262_144
Reader: TypeAlias = Callable[[int], Iterable[NDArray[Any]]]
"""Yields the values from an index onwards, in pieces of bounded size."""

_IN_MEMORY_BYTES = 1 << 19


@dataclass(frozen=True)
class Stored:
    """`length` values from byte `offset` on. With `stride` channels interleaved, this is the one at `lane`."""

    path: Path
    offset: int
    dtype: np.dtype[Any]
    length: int
    stride: int = 1
    lane: int = 0
    opener: Callable[[], AbstractContextManager[Any]] | None = None

    def __call__(self, first: int) -> Iterator[NDArray[Any]]:
        # Not mmap: mapped pages count as the process's memory, and a file that shrinks would kill it.
        rows = BLOCK_SAMPLES if self.stride <= 8 else max(1, BLOCK_SAMPLES * 8 // self.stride)
        if self.dtype == np.float16 and self.stride == 1:
            rows *= 8  # these are filtered so quickly that the work around each block would show
        with self.opener() if self.opener else self.path.open("rb") as stream:
            stream.seek(self.offset + min(first, self.length) * self.stride * self.dtype.itemsize)
            for start in range(first, self.length, rows):
                values = np.empty(min(rows, self.length - start) * self.stride, self.dtype)
                if stream.readinto(values.view(np.uint8).data) != values.nbytes:
                    raise damaged(self.path, "is cut short")
                yield values if self.stride == 1 else values[self.lane :: self.stride].copy()


def as_floats(values: NDArray[Any], scale: float = 1.0, offset: float = 0.0) -> Floats:
    """Give stored values as floats. Native floats that need no scaling pass untouched, however narrow."""
    if values.dtype.kind == "f" and values.itemsize <= 8 and (scale, offset) == (1, 0):
        return values.astype(values.dtype.newbyteorder("="), copy=False)
    with np.errstate(all="ignore"):
        if (scale, offset) == (1, 0):
            return values.astype(np.float32 if values.itemsize <= 2 else np.float64)
        return values.astype(np.float64) * scale + offset


def even_blocks(
    values: Reader, rate_hz: float, segments: Iterable[tuple[int, float]], start_s: float
) -> Iterator[Block]:
    """Stream evenly spaced samples from about `start_s`. `segments` gives each one's first index and start time."""
    marks = list(segments)
    segment = max((number for number, (_, time_s) in enumerate(marks) if time_s <= start_s), default=0)
    position = marks[segment][0] + int(min(max(start_s - marks[segment][1], 0) * rate_hz, 2.0**62))
    if segment + 1 < len(marks):
        position = min(position, marks[segment + 1][0])
    for samples in values(position):
        while len(samples):
            while segment + 1 < len(marks) and marks[segment + 1][0] <= position:
                segment += 1
            count = len(samples) if segment + 1 == len(marks) else min(len(samples), marks[segment + 1][0] - position)
            first, time_s = marks[segment]
            yield Block(samples[:count], time_s + (position - first) / rate_hz, segment)
            samples, position = samples[count:], position + count


class Spool:
    """An array that grows at its end, so that a file is parsed only once. Past half a megabyte it lives on disk."""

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
