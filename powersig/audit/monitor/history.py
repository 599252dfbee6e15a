"""What a monitor's log says of its runs and their samples. A later run skips only what was provably judged."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from powersig.audit.node.calendar import Clock
from powersig.audit.signing.keys import BrokenEvidenceError
from powersig.audit.spans import Span
from powersig.audit.terms import Terms
from powersig.audit.verdict import Course, Finding, Metered, RowVerdict, TimeAccount, Verdict, worst
from powersig.errors import InputError
from powersig.formats import open_traces
from powersig.formats.daylight import is_twofold
from powersig.formats.document import sha256
from powersig.formats.files import first_bytes
from powersig.formats.rotation import open_rotated, rotated_copies
from powersig.trace import Block, Evidence, Floats, ReadOptions, Trace

# A later run that takes up the same samples goes on where these left off.
_MENDED_BY_RESUMING = ("stopped-early", "cut-short")
_HEAD_BYTES = 512


@dataclass(frozen=True)
class Mark:
    """How far a run has come with one device.

    `sha256` is of its first `samples` as they were read, earlier runs' included, and those end at `end_s`. The run
    began at `start_s`, and a later one takes it up at `position_s`. Runs over one recording share their `content`.
    `level` is that of the slow sum at the position. A meter that `is_bare` had no reference.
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
    stamped: tuple[str, ...] = ()
    metered: Metered = field(default_factory=Metered)
    is_bare: bool = False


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
        own = [each for each in marks if each.device == trace.device and (not dated or _has_date(trace, each))]
        found += _matching(sorted(own, key=lambda each: each.samples), trace)
    return found


def _has_date(trace: Trace, mark: Mark) -> bool:
    """The run may have known which of autumn's two hours a file is of."""
    ours, theirs = Clock.of(trace.started), Clock.of(mark.started)
    is_second = bool(is_twofold(trace) and ours and theirs and theirs.origin_s - ours.origin_s in (1800, 3600, 7200))
    return mark.started == trace.started or is_second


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


def twin_of(finding: Finding, opened: Sequence[Finding]) -> Finding | None:
    """A finding keeps its device and start from opening to closing, though its kind may change."""
    twins = [each for each in opened if (each.device, each.start_s) == (finding.device, finding.start_s)]
    return min(twins, key=lambda each: each.kind != finding.kind, default=None)


@dataclass(eq=False)
class Run:
    """One run of the monitor. Logs of the first release have no `options`, `terms`, `marks` or `spans`."""

    started: Mapping[str, Any]
    options: ReadOptions | None
    terms: Terms | None = None
    marks: list[Mark] = field(default_factory=list)
    spans: defaultdict[str, list[Span]] = field(default_factory=lambda: defaultdict(list))
    closed: list[Finding] = field(default_factory=list)
    opened: list[Finding] = field(default_factory=list)
    ended: Verdict | None = None
    is_resumed: bool = False

    @property
    def findings(self) -> list[Finding]:
        """Those about its own samples that still stand. The others are about the whole audit, and are found anew."""
        own = (each for each in (*self.closed, *self.opened) if each.source)
        found = [each for each in own if not (self.is_resumed and each.kind in _MENDED_BY_RESUMING)]
        if self.ended is None and not self.is_resumed:
            detail = f"the run that began at {self.started['time']} has no closing record"
            found.append(Finding("stopped-early", "inconclusive", detail, self.started["source"]))
        return found


class History:
    """Takes a log's records in order."""

    def __init__(self) -> None:
        self.runs: list[Run] = []

    def add(self, record: Mapping[str, Any]) -> None:
        try:
            self._add(record)
        except (LookupError, TypeError, ValueError) as error:
            raise BrokenEvidenceError(f"line {record['number'] + 1} is not a record of the monitor") from error

    def _add(self, record: Mapping[str, Any]) -> None:
        if (event := record["event"]) == "started":
            for run in self.runs:
                run.is_resumed |= run.started["number"] == record.get("resumes")
            self.runs.append(Run(record, msgspec.convert(record.get("options"), ReadOptions | None)))
            return
        run = self.runs[-1]
        if event == "terms":
            run.terms = msgspec.convert(record["terms"], Terms)
        elif event == "spans":
            run.spans[record["device"]] += msgspec.convert(record["spans"], list[Span])
        elif event == "opened":
            run.opened.append(msgspec.convert(record, Finding))
        elif event == "closed":
            run.closed.append(finding := msgspec.convert(record, Finding))
            twin = twin_of(finding, run.opened)
            run.opened = [each for each in run.opened if each is not twin]
        if "marks" in record:
            run.marks = msgspec.convert(record["marks"], list[Mark])
        run.ended = record["verdict"] if event == "ended" else run.ended

    @property
    def verdict(self) -> Verdict:
        """Of all runs. What is found of the whole audit, such as its coverage, counts as its last run found it."""
        last = {run.started["inputs"]["declaration"]: run for run in self.runs}
        verdicts = [each.verdict for run in self.runs for each in run.findings]
        return worst([*verdicts, *(run.ended for run in last.values() if run.ended)])

    def leading_to(self, last: Run) -> list[Finding]:
        """What still stands, once a run is taken up, of all that it and those that it took up had closed."""
        found, number = list[Finding](), last.started["number"]
        for run in reversed(self.runs):
            if run.started["number"] == number:
                found += (each for each in run.closed if each.source and each.kind not in _MENDED_BY_RESUMING)
                number = run.started.get("resumes")
        return found

    def under(self, inputs: Mapping[str, Any]) -> list[Run]:
        """The runs that had this model, reference and declaration."""
        return [run for run in self.runs if run.started["inputs"] == inputs]


def rows_of(runs: Sequence[Run]) -> Iterator[RowVerdict]:
    """A row for each device of each run, unless it adds nothing to another run over the same samples."""
    for run in runs:
        for mark in run.marks:
            ends = (replace(f, end_s=max(mark.end_s, f.start_s or 0)) if f in run.opened else f for f in run.findings)
            findings = tuple(each for each in ends if each.device == mark.device)
            is_taken_up = mark.is_bare and run.is_resumed and not run.ended  # from its start
            if is_taken_up or (run.started.get("resumes") is not None and not (mark.time.read_s or findings)):
                continue
            course = Course(tuple(run.spans[mark.device]), mark.content, mark.offset_s, mark.unit, stamped=mark.stamped)
            course = replace(course, metered=mark.metered, is_bare=mark.is_bare)
            verdict = worst(each.verdict for each in findings)
            row = RowVerdict(run.started["source"], verdict, findings, mark.time, evidence=mark.evidence, course=course)
            yield replace(row, start_s=mark.start_s, started=mark.started, device=mark.device)


def further_of(runs: Sequence[Run]) -> Iterator[Finding]:
    """The findings that belong to none of `rows_of`."""
    for run in runs:
        named = {mark.device for mark in run.marks}
        yield from (each for each in run.findings if each.device not in named)


@dataclass(frozen=True)
class Resumption:
    """`marks` say where each device is taken up, and `run` is the number of the record that began the run they end.

    `earlier` are the runs under the same terms. `unwatched_since` is the time of the log's last record, unless the
    source still holds all that the last run watched. `carried` is what was found in the samples that are skipped.
    The source goes on from its `rotated` files, and begins no earlier than `after_s`, in seconds since 1970.
    """

    marks: Mapping[str, Mark] = field(default_factory=dict)
    run: int | None = None
    earlier: tuple[Run, ...] = ()
    unwatched_since: str | None = None
    carried: tuple[Finding, ...] = ()
    rotated: tuple[Path, ...] = ()
    after_s: float | None = None

    def level_of(self, device: str) -> float:
        """Where the slow sum stood. It starts afresh only if the same samples are judged again."""
        marks = (mark for run in self.earlier[::-1] for mark in run.marks if mark.device == device)
        return next((mark.level for mark in marks), 0.0) if self.marks or self.unwatched_since else 0.0


def head_of(path: str, size: int = _HEAD_BYTES) -> dict[str, Any] | None:
    """The hash of a file's first bytes. It is too little to know the file by, as a header can be longer."""
    data = first_bytes(path, size)
    return None if data is None else {"bytes": len(data), "sha256": sha256(data)}


def resume(history: History, last_time: str, path: str | None, options: ReadOptions, inputs: Any) -> Resumption:
    """`path` is None for a source that cannot be read again."""
    earlier = tuple(history.under(inputs))
    last = next((run for run in reversed(history.runs) if run.marks), history.runs[-1])
    if path is None:
        return Resumption(earlier=earlier, unwatched_since=last_time)
    if not last.marks:  # it names no sample, so the file is read from its start
        head = last.started["head"]
        is_same = bool(head) and last.started["source"] == path and head_of(path, head["bytes"]) == head
        return Resumption(earlier=earlier, unwatched_since=None if is_same else last_time)
    dated = [(clock.origin_s, mark.end_s) for mark in last.marks if (clock := Clock.of(mark.started))]
    if (rotated := _files_before(Path(path), last.marks, last.options or options)) is None:
        return Resumption(earlier=earlier, unwatched_since=last_time, after_s=max(map(sum, dated), default=None))
    same = Resumption(earlier=earlier, rotated=rotated, after_s=min(dated)[0] if dated else None)
    if last.options != options or last not in earlier:
        return same
    marks = {mark.device: mark for mark in last.marks}
    return replace(same, marks=marks, run=last.started["number"], carried=tuple(history.leading_to(last)))


def _files_before(path: Path, marks: Sequence[Mark], options: ReadOptions) -> tuple[Path, ...] | None:
    """The rotated files, if any, which together with a log hold the samples of its marks. None if they are gone."""
    # A file system's clock is coarse.
    copies = rotated_copies(path, datetime.fromisoformat(marks[0].content).timestamp() - 2)
    for first in range(len(copies), -1, -1):
        with suppress(InputError):  # the run itself reports what is wrong with the file
            traces = open_rotated([*copies[first:], path], options) if copies[first:] else open_traces(path, options)
            if len(matching(marks, traces)) == len(marks):
                return tuple(copies[first:])
    return None
