"""What a workload hands on: the kernels of each step, and then the schedule on which the GPU runs them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from powersig.errors import InputError
from powersig.trace import Floats

Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]
NOTHING = -1  # in place of a kernel's position or number
MAX_KERNELS = 10_000_000


class EndlessTurnError(InputError):
    """One turn of a disguise is too long to simulate."""

    def __init__(self, source: str = "--evasion", *_: str) -> None:  # unpickling passes the cause and the mend too
        mend = "Use fewer decoys, fewer passes or a shorter period"
        super().__init__(source, "makes a turn too long to simulate", mend)


class Kind(IntEnum):
    """What limits a kernel, which decides its load. Where kernels overlap, the first of these counts.

    Examples
    --------
    >>> Kind.MATRIX < Kind.MEMORY
    True
    """

    MATRIX = 0
    ATTENTION = 1
    ARITHMETIC = 2
    MEMORY = 3
    LATENCY = 4
    TRANSFER = 5


class Phase(IntEnum):
    """What a kernel is for.

    Examples
    --------
    >>> Phase(2).name
    'BACKWARD'
    """

    OTHER = 0
    FORWARD = 1
    BACKWARD = 2
    OPTIMIZER = 3
    COMMUNICATION = 4
    DECODE = 5
    DECOY = 6  # whatever an evasion runs beside the training


@dataclass(frozen=True, eq=False)
class _Columns:
    """Arrays with one item for each kernel."""

    kind: NDArray[np.int8]
    phase: NDArray[np.int8]
    duration_s: Floats

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(*(np.concatenate(column) for column in zip(*(vars(part).values() for part in parts), strict=True)))

    def repeated(self, times: int) -> Self:
        if times > 1 and len(self.kind) * times > MAX_KERNELS:
            raise EndlessTurnError
        return type(self)(*(np.tile(column, times) for column in vars(self).values()))

    def part(self, chosen: slice | Mask | Indices) -> Self:
        return type(self)(*(column[chosen] for column in vars(self).values()))

    def frozen(self) -> Self:
        for column in vars(self).values():
            column.flags.writeable = False
        return self


@dataclass(frozen=True, eq=False)
class Kernels(_Columns):
    """Kernels in the order of their launch, as arrays with one item for each.

    Parameters
    ----------
    kind, phase : ndarray of int8
        The `Kind` and the `Phase`.
    duration_s : ndarray of float
        The time on the GPU, at full clock.
    host_s : ndarray of float
        The host's time before the launch. The host may run ahead of the GPU.
    waits : ndarray of bool
        Whether the host first waits for the GPU, as it does to read a result, and at the start of every step.
    ticket : ndarray of int32, optional
        Under a disguise, which of the harness's kernels this is a piece of. A transform has to keep it.
    fused : ndarray of bool, optional
        Whether it runs inside the kernel before it, with no launch and no gap. That has to be of its kind, unless it is
        a `TRANSFER`.
    is_loss, is_weight_gradient : ndarray of bool, optional
        What a training step has to know to cut and order them. See `Tasks`.

    Examples
    --------
    >>> Kernels.of(Kind.MATRIX, Phase.FORWARD, [0.25, 0.5], host_s=1e-5).repeated(2).seconds
    1.5
    """

    host_s: Floats
    waits: Mask
    ticket: NDArray[np.int32] = field(default_factory=lambda: np.zeros(0, np.int32))
    fused: Mask = field(default_factory=lambda: np.zeros(0, np.bool_))
    is_loss: Mask = field(default_factory=lambda: np.zeros(0, np.bool_))
    is_weight_gradient: Mask = field(default_factory=lambda: np.zeros(0, np.bool_))

    def __post_init__(self) -> None:
        for name, column in list(vars(self).items())[5:]:  # the optional ones
            if len(column) != len(self.kind):
                object.__setattr__(self, name, np.zeros(len(self.kind), column.dtype))

    @classmethod
    def of(cls, kind: ArrayLike, phase: Phase, duration_s: ArrayLike, host_s: ArrayLike, waits: ArrayLike = 0) -> Self:
        """Make kernels of these durations. Any other column may be one value for all."""
        columns = ((kind, np.int8), (phase, np.int8), (duration_s, float), (host_s, float), (waits, bool))
        return cls(*(np.full(np.shape(duration_s), values, dtype) for values, dtype in columns))

    @property
    def seconds(self) -> float:
        """Roughly how long they take, at full clock."""
        return float(np.maximum(self.duration_s.sum(), self.host_s.sum()))

    @property
    def pauses_s(self) -> Floats:
        """For each, the time before it in which the GPU has to be idle."""
        return self.host_s * self.waits

    def delayed(self, seconds: float | Floats, at: int | list[int] | Indices = 0) -> Self:
        """The same kernels after a pause, in which the GPU is idle, or with one before each kernel `at` some places."""
        host_s, waits = self.host_s.copy(), self.waits.copy()
        host_s[at] += seconds
        waits[at] = True
        return replace(self, host_s=host_s, waits=waits)

    def with_inserted(self, others: Self, after: Indices) -> Self:
        """Put each of the others after the kernel at its position in `after`. Both keep their order."""
        positions = np.concatenate([np.arange(len(self.kind)), after])
        return self.join([self, others]).part(np.argsort(positions, kind="stable"))

    def dealt(self, weights: Floats) -> tuple[Self, Indices]:
        """Cut the kernels, in order, into shares of their time that go as `weights`. Give each piece's share too."""
        ends, shares = np.cumsum(self.duration_s), np.cumsum(weights)
        shares = np.minimum(shares * (ends[-1] / shares[-1]), ends[-1])
        shares[-1] = ends[-1]
        cuts = np.union1d(ends, shares)
        whose, seconds = ends.searchsorted(cuts), np.diff(cuts, prepend=0)
        # Differences of running sums lose digits, so each kernel's pieces are scaled to make up exactly its time.
        seconds *= self.duration_s[whose] / np.bincount(whose, seconds)[whose]
        pieces, is_first = self.part(whose), np.diff(whose, prepend=-1) > 0
        pieces = replace(pieces, duration_s=seconds, host_s=pieces.host_s * is_first, waits=pieces.waits & is_first)
        return pieces, shares.searchsorted(cuts)


@dataclass(frozen=True, eq=False)
class Schedule(_Columns):
    """A stretch of GPU time: each kernel follows the one before after `gap_s`."""

    gap_s: Floats

    @property
    def span_s(self) -> float:
        return float(self.gap_s.sum() + self.duration_s.sum())

    def after(self, time_s: float) -> "Schedule":
        """The rest of the schedule from a time within it on."""
        ends = np.cumsum(self.gap_s + self.duration_s)
        first = min(int(ends.searchsorted(time_s, side="right")), len(ends) - 1)
        rest, left_s = self.part(slice(first, None)), max(float(ends[first]) - time_s, 0)
        duration_s, gap_s = rest.duration_s.copy(), rest.gap_s.copy()
        duration_s[0] = min(duration_s[0], left_s)
        gap_s[0] = left_s - duration_s[0]
        return Schedule(rest.kind, rest.phase, duration_s, gap_s)


Scheduler = Callable[[np.random.Generator], Iterator[Schedule]]
"""Streams an endless schedule."""
