"""Examine the GPUs of a node abreast, and join each one's dated files as if they were one recording."""

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from powersig.audit.decision.criteria import Criteria
from powersig.audit.node.calendar import Clock
from powersig.audit.node.examine import Examination, drain
from powersig.audit.node.lockstep import Peers
from powersig.audit.verdict import Finding, RowVerdict, worst
from powersig.formats.streams import gap_s
from powersig.trace import Block, Note, Trace, combine_evidence

_METER_PIECE = 1 << 14
# A clock that is set back between two files makes them overlap by some seconds. The end of daylight saving within
# one file, whose stamps name no zone, makes it overlap the next by an hour.
_STEP_BACK_S, _DAYLIGHT_SAVING_S = 30.0, 3600.0


@dataclass(frozen=True)
class _Part:
    """A file of a chain: where its time zero lies in the chain's time, and where its samples end there."""

    trace: Trace
    shift_s: float
    end_s: float


class _Chain:
    """The files of one device that follow each other, in one examination. An overlap is read once.

    `next_s` is the time of the block that the next `step` examines, and is infinite once all have been.
    """

    def __init__(self, trace: Trace, criteria: Criteria, peers: Peers) -> None:
        self.first, self._examination = replace(trace, read=lambda _: ()), Examination(trace, criteria, peers=peers)
        self._criteria = criteria
        self._origin_s, self._segment, self._stepped_s = Clock.origin_of(trace), -1, 0.0
        self.last = _Part(trace, 0.0, -math.inf)
        self._sources, self._warnings, self._evidences = [trace.source], list[str](), [trace.evidence]
        self._steps = self._read(trace, 0.0)
        self.step()

    def step(self) -> None:
        self.next_s = self._origin_s + next(self._steps, math.inf)

    def overlap_s(self, trace: Trace) -> float:
        return self.last.end_s - (self._shift_s(trace) + trace.start_s)

    def is_like(self, trace: Trace) -> bool:
        first, tolerance = self.first, 0.2 if trace.sensor == "meter" else 1e-6
        is_same = (trace.device, trace.sensor, trace.unit) == (first.device, first.sensor, first.unit)
        # An examination holds all its readings against the reference as one quantity.
        is_same &= len({self._criteria.for_channel(e.channel, e.unit).other_quantity for e in (trace, first)}) == 1
        return (
            is_same and bool(Clock.of(trace.started)) and math.isclose(trace.rate_hz, first.rate_hz, rel_tol=tolerance)
        )

    def take(self, trace: Trace) -> bool:
        """Go on with a later file, unless it gives other readings for a time that the chain has."""
        overlap_s, shift_s, rest = self.overlap_s(trace), self._shift_s(trace), trace
        if overlap_s > 0.5 / trace.rate_hz:
            if self._repeats(trace, shift_s):
                rest = replace(trace, start_s=self.last.end_s - shift_s - 0.5 / trace.rate_hz)
            elif self._has_stepped_back(overlap_s):
                detail = f"{trace.source} begins {overlap_s:,.0f} s before the file before it ends, and is put after it"
                self._examination.note(Note("clock-stepped", detail, self.last.end_s))
                self._stepped_s, shift_s = self._stepped_s + overlap_s, shift_s + overlap_s
            else:
                return False
        notes = (replace(n, start_s=None if n.start_s is None else n.start_s + shift_s) for n in trace.notes)
        self._examination.note(*notes)
        self._sources.append(trace.source)
        self._evidences.append(trace.evidence)
        self._warnings += [f"{Path(trace.source).name}: {w}" for w in trace.warnings if w not in self.first.warnings]
        self._steps = self._read(rest, shift_s)
        self.step()
        return True

    def finish(self) -> RowVerdict:
        drain(self._examination.finish())
        row = self._examination.row()
        said, evidence = (*row.warnings, *self._warnings), combine_evidence(self._evidences)
        return replace(
            row, warnings=said, evidence=evidence, sources=tuple(self._sources) if Clock.of(self.first.started) else ()
        )

    def _shift_s(self, trace: Trace) -> float:
        return Clock.origin_of(trace) - self._origin_s + self._stepped_s

    def _has_stepped_back(self, overlap_s: float) -> bool:
        last = self.last
        has_stepped = any(note.kind == "clock-stepped" for note in last.trace.notes)
        most_s = min(_STEP_BACK_S + _DAYLIGHT_SAVING_S * has_stepped, (last.end_s - last.shift_s) / 4)
        is_the_hour = has_stepped and abs(overlap_s - _DAYLIGHT_SAVING_S) <= _STEP_BACK_S
        return last.trace.sensor == "meter" and (overlap_s <= most_s or is_the_hour)

    def _repeats(self, trace: Trace, shift_s: float) -> bool:
        """Whether a file holds the chain's own readings, as far as both go."""
        last, half_s = self.last, 0.5 / trace.rate_hz
        theirs, reached_s = _moments(replace(trace, end_s=min(last.end_s - shift_s - half_s, trace.end_s)))
        start_s = max(shift_s + trace.start_s - last.shift_s - half_s, 0)
        ours, _ = _moments(replace(last.trace, start_s=start_s, end_s=reached_s + shift_s - last.shift_s - half_s))
        return bool(np.allclose(ours, theirs, rtol=1e-6, atol=0))

    def _read(self, trace: Trace, shift_s: float) -> Iterator[float]:
        """Give the start of each block, and then examine it."""
        end_s, own_segment = self.last.end_s, None
        for block in _in_pieces(trace) if self._examination.extractor.wants_samples or trace.sensor == "meter" else ():
            yield block.start_s + shift_s
            if block.segment != own_segment:
                # Two files of a probe never meet to the sample, and a window must not span the seam.
                is_seamless = own_segment is None and trace.sensor == "meter"
                self._segment += not (is_seamless and block.start_s + shift_s - end_s < gap_s(1 / trace.rate_hz))
                own_segment = block.segment
            times_s = block.times_s
            if times_s is None and trace.sensor == "meter" and trace.rate_hz != self.first.rate_hz:
                times_s = block.times(trace.rate_hz)
            later_s = None if times_s is None else times_s + shift_s
            drain(self._examination.push(Block(block.samples, block.start_s + shift_s, self._segment, later_s)))
            end_s = trace.end_of(block) + shift_s
        if end_s > self.last.end_s:
            self.last = _Part(replace(trace, start_s=0.0), shift_s, end_s)


def _in_pieces(trace: Trace) -> Iterator[Block]:
    """A meter's block can hold days, whose windows would all wait in memory for the other GPUs."""
    for block in trace.blocks():
        size = _METER_PIECE if trace.sensor == "meter" else len(block.samples)
        yield from (block.part(n, n + size, trace.rate_hz) for n in range(0, len(block.samples), size))


def examine_joined(traces: Iterable[Trace], criteria: Criteria) -> list[RowVerdict]:
    """The verdicts on a node's traces, which come in order of time. Only each device's latest is held open."""
    chains, rivals, peers = list[_Chain](), dict[int, int](), Peers()
    for trace in traces:
        alike = [chain for chain in chains if chain.is_like(trace)]
        while any(chain.next_s < math.inf for chain in alike):
            min(chains, key=lambda chain: chain.next_s).step()
        alike.sort(key=lambda chain: -len(os.path.commonprefix([chain.first.source, trace.source])))  # noqa: RUF071
        if not any(chain.take(trace) for chain in alike):
            if alike:
                rivals[len(chains)] = chains.index(alike[0])
            chains.append(_Chain(trace, criteria, peers))
    while (chain := min(chains, key=lambda chain: chain.next_s)).next_s < math.inf:
        chain.step()
    return list(_told_apart([chain.finish() for chain in chains], rivals))


def _told_apart(rows: list[RowVerdict], rivals: dict[int, int]) -> Iterator[RowVerdict]:
    """Files that name no device and differ at the same time are of different ones. Those that name one conflict."""
    for number, row in enumerate(rows):
        findings = row.findings
        if not row.device and (number in rivals or number in rivals.values()):
            row = replace(row, device=row.source)
            findings = tuple(replace(each, device=row.device) for each in findings)
        elif number in rivals:
            detail = f"this file and {rows[rivals[number]].source} give different readings for the same time"
            detail += "; if they are of two nodes, use --fleet"
            findings += (Finding("conflicting-logs", "inconclusive", detail, row.source, device=row.device),)
        yield replace(row, findings=findings, verdict=worst(each.verdict for each in findings))


def _moments(trace: Trace) -> tuple[list[float], float]:
    """The count, the sum and the sum of squares of the valid samples, and the time at which they end."""
    sums, end_s = np.zeros(3), trace.start_s
    for block in trace.blocks():
        values = block.samples[np.isfinite(block.samples)].astype(np.float64)
        sums, end_s = sums + np.array([len(values), np.abs(values).sum(), values @ values]), trace.end_of(block)
    return sums.tolist(), end_s
