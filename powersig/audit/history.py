"""What a monitor's log says of its runs, for taking one up, for `check` and for a report."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from powersig.audit.marks import Mark
from powersig.audit.signing import BrokenEvidenceError
from powersig.audit.spans import Span
from powersig.audit.terms import Terms
from powersig.audit.verdict import Course, Finding, RowVerdict, Verdict, worst
from powersig.trace import ReadOptions

# A later run that takes up the same samples goes on where these left off.
_MENDED_BY_RESUMING = ("stopped-early", "cut-short")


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
    """A row for each device of each run."""
    for run in runs:
        for mark in run.marks:
            ends = (replace(f, end_s=max(mark.end_s, f.start_s or 0)) if f in run.opened else f for f in run.findings)
            findings = tuple(each for each in ends if each.device == mark.device)
            course = Course(tuple(run.spans[mark.device]), mark.content, mark.offset_s, mark.unit)
            verdict = worst(each.verdict for each in findings)
            row = RowVerdict(run.started["source"], verdict, findings, mark.time, evidence=mark.evidence, course=course)
            yield replace(row, start_s=mark.start_s, started=mark.started, device=mark.device)


def further_of(runs: Sequence[Run]) -> Iterator[Finding]:
    """The findings that belong to none of `rows_of`."""
    for run in runs:
        named = {mark.device for mark in run.marks}
        yield from (each for each in run.findings if each.device not in named)
