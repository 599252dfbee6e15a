"""What a workload hands on: steps of kernels, and then the schedule on which the GPU runs them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from enum import IntEnum
from typing import Self

import numpy as np
from numpy.typing import NDArray

from powersig.trace import Floats


class Kind(IntEnum):
    """What limits a kernel, which decides its load. Where kernels overlap, the first of these counts."""

    MATRIX = 0
    ATTENTION = 1
    ARITHMETIC = 2
    MEMORY = 3
    LATENCY = 4
    TRANSFER = 5


class Phase(IntEnum):
    """What a kernel is for."""

    OTHER = 0
    FORWARD = 1
    BACKWARD = 2
    OPTIMIZER = 3
    COMMUNICATION = 4
    DECODE = 5
    DECOY = 6  # whatever an evasion runs beside the training


@dataclass(frozen=True)
class _Columns:
    """Arrays with one item for each kernel."""

    kind: NDArray[np.int8]
    phase: NDArray[np.int8]
    duration_s: Floats

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(*(np.concatenate([getattr(part, each.name) for part in parts]) for each in fields(cls)))

    def repeated(self, times: int) -> Self:
        return type(self)(*(np.tile(getattr(self, each.name), times) for each in fields(self)))

    def part(self, chosen: slice | NDArray[np.bool_] | NDArray[np.intp]) -> Self:
        return type(self)(*(column[chosen] for column in vars(self).values()))


@dataclass(frozen=True)
class Kernels(_Columns):
    """Kernels in the order of their launch.

    The host spends `host_s` before each launch, and may run ahead of the GPU. Where `waits` is set it first waits for
    the GPU to finish, as it does to read a result, and at the start of every step.

    Under a disguise, `ticket` says which of the harness's kernels each is a piece of. A piece that is `fused` runs
    inside the kernel before it, with no launch and no gap, if that is of its kind.
    """

    host_s: Floats
    waits: NDArray[np.bool_]
    ticket: NDArray[np.int32] = field(default_factory=lambda: np.zeros(0, np.int32))
    fused: NDArray[np.bool_] = field(default_factory=lambda: np.zeros(0, np.bool_))

    def __post_init__(self) -> None:
        for name in ("ticket", "fused"):
            if len(column := getattr(self, name)) != len(self.kind):
                object.__setattr__(self, name, np.zeros(len(self.kind), column.dtype))

    @property
    def seconds(self) -> float:
        """Roughly how long they take, at full clock."""
        return float(np.maximum(self.duration_s.sum(), self.host_s.sum()))

    def delayed(self, seconds: float) -> "Kernels":
        """The same kernels after a pause, in which the GPU is idle."""
        host_s, waits = self.host_s.copy(), self.waits.copy()
        host_s[0], waits[0] = host_s[0] + seconds, True
        return replace(self, host_s=host_s, waits=waits)

    def with_inserted(self, others: "Kernels", after: NDArray[np.intp]) -> "Kernels":
        """Put each of the others after the kernel at its position in `after`. Both keep their order."""
        positions = np.concatenate([np.arange(len(self.kind)), after])
        return Kernels.join([self, others]).part(np.argsort(positions, kind="stable"))

    def dealt(self, weights: Floats) -> tuple["Kernels", NDArray[np.intp]]:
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


@dataclass(frozen=True)
class Step:
    """One turn of a workload's loop, and the tokens that it trains on."""

    kernels: Kernels
    training_tokens: int = 0


@dataclass(frozen=True)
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
