"""Bind a monitor's log to the samples that it watched, by a running hash for each device."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from powersig.audit.verdict import TimeAccount
from powersig.trace import Block, Evidence, Floats, Trace


@dataclass(frozen=True)
class Mark:
    """How far a run has come with one device.

    `sha256` is of its first `samples` as they were read, earlier runs' included, and those end at `end_s`. The run
    began at `start_s`, and a later one takes it up at `position_s`. Runs over one recording share their `content`.
    `level` is that of the slow sum at the position.
    """

    device: str
    channel: str
    unit: str
    evidence: Evidence
    started: str | None
    offset_s: float
    content: str
    samples: int
    sha256: str
    start_s: float
    position_s: float
    end_s: float
    time: TimeAccount
    level: float = 0.0


class RunningHash:
    """The same however the samples are cut into blocks."""

    def __init__(self) -> None:
        self._hash, self.samples = hashlib.sha256(), 0

    def push(self, samples: Floats) -> None:
        self._hash.update(np.ascontiguousarray(samples).view(np.uint8).data)
        self.samples += len(samples)

    @property
    def sha256(self) -> str:
        return self._hash.hexdigest()


def matching(marks: Sequence[Mark], traces: Sequence[Trace], *, dated: bool = True) -> list[Mark]:
    """The marks whose samples some traces begin with, at the same times and, if `dated`, on the same date."""
    found: list[Mark] = []
    for trace in traces:
        own = [each for each in marks if each.device == trace.device and (not dated or each.started == trace.started)]
        found += _matching(sorted(own, key=lambda each: each.samples), trace)
    return found


def _matching(marks: list[Mark], trace: Trace) -> Iterator[Mark]:
    running = RunningHash()
    for block in trace.blocks() if marks else ():
        used = 0
        while marks and (wanted := marks[0].samples - running.samples) <= len(block.samples) - used:
            running.push(block.samples[used : used + wanted])
            used, mark = used + wanted, marks.pop(0)
            times_s = None if block.times_s is None else block.times_s[: max(used, 1)]
            end_s = trace.end_of(Block(block.samples[:used], block.start_s, block.segment, times_s))
            # A stream knows its rate from its first lines only.
            if mark.sha256 == running.sha256 and math.isclose(end_s, mark.end_s, rel_tol=1e-3, abs_tol=2.0):
                yield mark
        if not marks:
            return
        running.push(block.samples[used:])
