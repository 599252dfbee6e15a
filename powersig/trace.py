"""The core types: a recording as a stream of blocks, and the choices made when opening one.

This module imports no scientific library, so that the command line can use it and still start at once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, get_args

from powersig.errors import InputError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike, NDArray

    Floats: TypeAlias = NDArray[np.floating[Any]]
else:
    Floats = Any

Sensor = Literal["probe", "meter"]
Coupling = Literal["auto", "ac", "dc"]
Evidence = Literal["measured", "simulated", "mixed"]

LABELS = ("training", "inference", "non-ai")
INCONCLUSIVE = "inconclusive"

# The paper's slowest rate that kept its accuracy is 38 kS/s. Instrument rates are not round, hence the margin.
PROBE_MIN_RATE_HZ = 37_500.0


@dataclass(frozen=True)
class ReadOptions:
    """What the user says about a recording. None leaves the choice to the file.

    `start_s` and `end_s` count from the first sample. `coupling` says whether a probe passes DC.
    `dtype` names the type of a file of bare samples, as NumPy spells it: `int16`, `float32`, `>i2`.
    """

    rate_hz: float | None = None
    channel: str | None = None
    sensor: Sensor | None = None
    start_s: float | None = None
    end_s: float | None = None
    coupling: Coupling = "auto"
    dtype: str | None = None

    def __post_init__(self) -> None:
        if self.rate_hz is not None and not 0 < self.rate_hz < math.inf:
            raise InputError("--rate", f"{self.rate_hz:g} is not a sample rate", "Give samples per second, above 0")
        if self.start_s is not None and not 0 <= self.start_s < math.inf:
            raise InputError("--start", f"{self.start_s:g} is not a time", "Give seconds from the first sample")
        if self.end_s is not None and not self.end_s > (self.start_s or 0):
            raise InputError("--end", f"{self.end_s:g} s is not after the start", "Give seconds from the first sample")
        if self.sensor not in (None, *get_args(Sensor)):
            raise InputError("--sensor", f"{self.sensor!r} is not a sensor kind", "Choose probe or meter")
        if self.coupling not in get_args(Coupling):
            raise InputError("--coupling", f"{self.coupling!r} is not a coupling", "Choose auto, ac or dc")


@dataclass(frozen=True)
class Block:
    """Consecutive samples with no gap among them. Never empty, and never changed once it is handed on.

    `samples` is float16, float32 or float64, in the trace's unit. NaN marks an invalid sample and an infinity one
    that was over range. Times count from the recording's first sample. `segment` rises by one after each gap.
    `times_s` is given only where the spacing is uneven, as in a polled log.
    """

    samples: Floats
    start_s: float
    segment: int = 0
    times_s: Floats | None = None


class CutShort(str):
    """A warning that the file's own structure shows its end to be missing. No audit can clear such a recording."""


@dataclass(frozen=True)
class Trace:
    """One channel of a recording. It holds no samples: `blocks` streams them, as often as it is called.

    `read(start_s)` yields the blocks in order. It may skip those that end before `start_s`, and need not.
    `origin` says what a file that powersig wrote was made from, and is empty for any other. `started` is the
    first sample's time in ISO 8601, where the recorder noted it.
    """

    source: str
    format: str
    rate_hz: float
    read: Callable[[float], Iterable[Block]]
    unit: str = ""
    channel: str = ""
    channels: tuple[str, ...] = ()
    sensor: Sensor = "probe"
    coupling: Coupling = "auto"
    evidence: Evidence = "measured"
    start_s: float = 0.0
    end_s: float = math.inf
    warnings: tuple[str, ...] = ()
    origin: str = ""
    started: str | None = None

    def blocks(self) -> Iterator[Block]:
        """Stream the samples whose time lies in [start_s, end_s)."""
        for block in self.read(self.start_s):
            first, stop = self._index(block, self.start_s), self._index(block, self.end_s)
            if stop - first == len(block.samples):
                yield block
            elif first < stop:
                times_s = None if block.times_s is None else block.times_s[first:stop]
                start_s = block.start_s + first / self.rate_hz if times_s is None else float(times_s[0])
                yield Block(block.samples[first:stop], start_s, block.segment, times_s)
            if stop < len(block.samples):
                return

    def _index(self, block: Block, time_s: float) -> int:
        """Count the block's samples that come before a time."""
        if block.times_s is not None:
            return int(block.times_s.searchsorted(time_s))
        # The margin keeps a sample that falls exactly on the time from being lost to rounding.
        position = (time_s - block.start_s) * self.rate_hz - 1e-4
        return math.ceil(min(max(position, 0), len(block.samples)))


def trace_from_array(
    samples: ArrayLike, *, rate_hz: float, sensor: Sensor | None = None, unit: str = "", source: str = "array"
) -> Trace:
    """Make a trace of evenly spaced samples that are already in memory."""
    import numpy as np

    ReadOptions(rate_hz=rate_hz, sensor=sensor)  # checks both
    array = np.asarray(samples)
    if array.ndim != 1 or array.size == 0 or array.dtype.kind not in "fiu":
        raise InputError(source, f"has shape {array.shape} and type {array.dtype}", "Give one row of real numbers")
    if array.dtype not in (np.float16, np.float32, np.float64):
        array = array.astype(np.float64)

    def read(start_s: float) -> Iterator[Block]:
        for first in range(0, len(array), 1 << 18):
            yield Block(array[first : first + (1 << 18)], first / rate_hz)

    return Trace(source, "array", rate_hz, read, unit=unit, sensor=sensor or infer_sensor(rate_hz, unit))


def infer_sensor(rate_hz: float, unit: str) -> Sensor:
    """Name the likely sensor. Slow volts or amperes are a probe sampled too slowly, not a meter."""
    return "probe" if rate_hz >= PROBE_MIN_RATE_HZ or unit in ("V", "A") else "meter"


def combine_evidence(parts: Iterable[Evidence]) -> Evidence:
    """Say what a figure rests on, given what its parts rest on."""
    kinds = set(parts)
    return kinds.pop() if len(kinds) == 1 else "mixed"


def format_rate(rate_hz: float) -> str:
    """Write a sample rate for a person: 9.766 MS/s."""
    for scale, prefix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if rate_hz >= scale:
            return f"{rate_hz / scale:.4g} {prefix}S/s"
    return f"{rate_hz:.4g} S/s"
