"""Take one device through features, readings, the judge, the replay check and the account of its time."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

from powersig.audit.decision.criteria import Criteria
from powersig.audit.decision.judge import Judge
from powersig.audit.decision.readings import Readings, Worst
from powersig.audit.node.accounting import Accountant
from powersig.audit.node.calendar import Clock
from powersig.audit.node.copies import SeenReadings
from powersig.audit.node.draw import Draw
from powersig.audit.node.lockstep import Peers, Track
from powersig.audit.node.replay import ReplayWatch
from powersig.audit.node.stalls import Stalls
from powersig.audit.series import Series
from powersig.audit.spans import UNOBSERVED, Span
from powersig.audit.verdict import (
    Change,
    Course,
    Excerpt,
    Finding,
    Reading,
    RowVerdict,
    TimeAccount,
    Verdict,
    worst,
)
from powersig.corpus.dataset import join_rows
from powersig.corpus.records import Recording, as_meter
from powersig.features.extract import Extractor, WindowTable
from powersig.formats.files import listing
from powersig.trace import LABELS, Block, Floats, Note, NoteKind, Trace

_BATCH = 4500
_PROBE_BATCH = 8  # such windows can still hold their samples
_MAX_EXCERPTS = 20
_OVERVIEW_POINTS = 600
# Over this share of odd windows the doubt grows. A table's seldom overlap, and so may be too few to fill it.
_ODD_SHARE = 0.25
_WEIGHTS: dict[NoteKind, Verdict] = {
    "cut-short": "inconclusive",
    "lost-samples": "inconclusive",
    "left-out": "consistent",
    "trimmed": "consistent",
    "repeated-hour": "consistent",
    "clock-stepped": "consistent",
    "unknown-zone": "consistent",
}

Step = tuple[Reading | None, list[Change]]


class Examination:
    """One pass over one device, in constant memory. `verify`, `monitor` and `attack` all push their samples into it.

    Each step is a window's reading with the findings that open or close at it. A `live` one answers after each block,
    and keeps no readings. Otherwise windows wait until there are many, and a stretch that decides nothing makes one
    step, which is faster. `level` is where an earlier run left the slow sum. A meter with `peers` joins them. Their
    blocks have to come abreast, so its windows wait for its next block or a `flush`, by when the others are as far.
    """

    def __init__(
        self, trace: Trace, criteria: Criteria, *, live: bool = False, level: float = 0.0, peers: Peers | None = None
    ) -> None:
        self.trace = trace = as_meter(trace) if criteria.sensor == "meter" else trace
        self._criteria, self._live = criteria.for_channel(trace.channel, trace.unit), live
        self.extractor, self._series = Extractor(trace, criteria.windowing), Series(trace)
        self.judge, self._accountant = (
            Judge(criteria, trace.source, level, trace.unit),
            Accountant(criteria, self._series),
        )
        self.draw = Draw(trace, criteria)
        self._attention, self._stalls = criteria.attention(), Stalls(trace, criteria.feature_set.window_s)
        self._track = Track(trace.device, self._series, Clock.origin_of(trace))
        self._peers = peers if trace.sensor == "meter" and trace.device else None
        enrolled = criteria.reference.fingerprints if criteria.reference else ()
        if self._peers:
            self._peers.tracks.append(self._track)
            self._peers.seen = self._peers.seen or SeenReadings(enrolled)
        self._replays = ReplayWatch(trace, enrolled, self._peers.seen if self._peers else None)
        self._waiting, self._waiting_count = list[WindowTable](), 0
        self._batch = _BATCH if criteria.sensor == "meter" else _PROBE_BATCH
        self._readings = Worst(partial(_read_again, self._criteria))
        self._findings, self._spans = list[Finding](), list[Span]()
        self._start_s: float | None = None
        self._reached_s = trace.start_s

    @property
    def time(self) -> TimeAccount:
        return self._stalls.deducted(self.judge.time)

    @property
    def start_s(self) -> float:
        """Where the first window began."""
        return self.trace.start_s if self._start_s is None else self._start_s

    def push(self, block: Block, windows: Iterable[WindowTable] | None = None) -> Iterator[Step]:
        """Take a block. Examinations that share an `extractor` pass the `windows` that it gave."""
        self._reached_s = self.trace.end_of(block)
        if self.trace.sensor == "meter":
            self.draw.push(block)
        elif not self.extractor.wants_samples:
            return
        self._replays.push(block)
        self._series.push(block)
        if not self.extractor.wants_samples:
            return
        if self._peers and (self._live or self._waiting_count >= self._batch):
            yield from self.flush()
        for table in self.windows_of(block) if windows is None else windows:
            self._waiting.append(table)
            self._waiting_count += len(table)
            if not self._peers and self._waiting_count >= self._batch:
                yield from self.flush()
        if self._live and not self._peers:
            yield from self.flush()

    def windows_of(self, block: Block | None) -> Iterator[WindowTable]:
        """The windows that a block completes, or with None those that are left."""
        return map(self._stalls.restored, self.extractor.tables(block and self._stalls.bridged(block)))

    def note(self, *notes: Note) -> None:
        """Take notes that were not known when the trace was opened."""
        self.trace = replace(self.trace, notes=(*self.trace.notes, *notes))

    def settle(self, until_s: float = math.inf) -> list[Span]:
        """Book the time up to a moment, and give the spans that are new."""
        self._spans += (spans := self._accountant.settle(until_s))
        return spans

    def finish(self, windows: Iterable[WindowTable] | None = None, *, is_judged: bool = False) -> Iterator[Step]:
        """Judge what is left, and close whatever is still open. Of a trace that `is_judged`, only notes are left."""
        self._waiting += self.windows_of(None) if windows is None else windows
        self._series.finish()
        yield from self.flush()
        self._stalls.end_thin()
        changes = [] if is_judged else [*self.judge.finish(), *self._replays.finish(), *self._stalls.take()]
        reached_s = self.start_s + self.time.read_s if self.extractor.wants_samples else self._reached_s
        for note in dict.fromkeys(self.trace.notes_within(reached_s + self._criteria.hop_s)):
            changes.append(Change(finding_of(note, self.trace.source, reached_s), is_closed=True))
        yield None, self._kept(changes)
        if not self._live:
            self.settle()
        if not self.extractor.wants_samples and self._reached_s > self.trace.start_s:  # it may have been anything
            self._spans = [Span(self.trace.start_s, self._reached_s, UNOBSERVED, is_judged=False)]

    def row(self) -> RowVerdict:
        """The verdict on the time that is settled, which is all of it once it is finished."""
        trace, series, time = self.trace, self._series, self.time
        row = _row(trace.source, self._findings, time, self._readings, self.start_s, self._criteria)
        course = Course(
            tuple(self._spans),
            trace.source,
            trace.offset_s,
            trace.unit,
            sketches=self._replays.sketches(),
            stamped=trace.stamped,
            metered=self.draw.metered(),
        )
        if not (self.extractor.wants_samples or self._criteria.reference):
            row = self.draw.without_reference(replace(row, device=trace.device, course=course), series)
            course, time = row.course, row.time
        if time.read_s:
            step_s = max(time.read_s / _OVERVIEW_POINTS, series.step_s)
            means = series.means(row.start_s, math.ceil(time.read_s / step_s), step_s)
            overview = Excerpt(row.start_s, step_s, tuple(means.tolist()))
            course = replace(course, series=series, overview=overview, excerpts=self._excerpts(row.findings))
        said = self.extractor.warnings
        return replace(
            row, evidence=trace.evidence, started=trace.started, warnings=said, device=trace.device, course=course
        )

    def _excerpts(self, findings: Sequence[Finding]) -> dict[float, Excerpt]:
        """The middle of each of the longest mismatches, or the window whose watts it quotes, by the finding's start."""
        spans = [(each.start_s, each.end_s) for each in findings if each.is_about_work and each.end_s is not None]
        quoted = {each.start_s: each.typical_s for each in findings if each.difference and self.trace.sensor == "meter"}
        found, half_s = {}, self._criteria.feature_set.window_s
        for start_s, end_s in sorted(spans, key=lambda span: (span[0] or 0) - span[1])[:_MAX_EXCERPTS]:
            middle_s = ((start_s or 0) + end_s) / 2
            first_s, last_s = max(middle_s - half_s, start_s or 0), min(middle_s + half_s, end_s)
            if (typical_s := quoted.get(start_s)) is not None:
                first_s, last_s = typical_s, typical_s + half_s
            found[start_s or 0] = Excerpt(first_s, *self._series.excerpt(first_s, last_s))
        return found

    def flush(self) -> Iterator[Step]:
        """Judge the windows that wait."""
        if not self._waiting:
            return
        windows, self._waiting, self._waiting_count = WindowTable.joined(self._waiting), [], 0
        lockstep = self._peers.lockstep(self._track, windows.starts_s, windows.ends_s) if self._peers else None
        readings = self._criteria.read(windows, self._attention, lockstep)
        self._start_s = float(windows.starts_s[0]) if self._start_s is None else self._start_s
        if not self._live:
            self._accountant.push_all(readings)
        for reading, changes in self._one_by_one(readings) if self._live else self.judge.push_all(readings):
            changes += self._replays.take() + self._stalls.take()
            yield reading, changes and self._kept(changes)
        if not self._live:
            self._readings.add(readings)

    def _one_by_one(self, readings: Readings) -> Iterator[tuple[Reading, list[Change]]]:
        for reading in readings:
            self._accountant.push(reading)
            yield reading, self.judge.push(reading)

    def _kept(self, changes: list[Change]) -> list[Change]:
        named = [Change(replace(each.finding, device=self.trace.device), each.is_closed) for each in changes]
        self._findings += [change.finding for change in named if change.is_closed]
        return named


def _read_again(criteria: Criteria, windows: WindowTable, lockstep: Floats) -> Readings:
    return criteria.read(windows, None, lockstep)


def finding_of(note: Note, source: str, reached_s: float) -> Finding:
    """What a note means for the verdict on a trace that was read up to a time."""
    start_s = reached_s if note.kind == "cut-short" else note.start_s
    finding = Finding(note.kind, _WEIGHTS[note.kind], note.detail, source, start_s)
    return left_out(finding, note.devices) if note.devices else finding


def left_out(finding: Finding, devices: Sequence[str]) -> Finding:
    detail = f"the source also holds {listing(devices, 64)}, which this verdict says nothing of"
    return replace(finding, detail=detail, left_out=tuple(devices))


def examine_trace(trace: Trace, criteria: Criteria) -> RowVerdict:
    """The verdict on a whole trace."""
    return examine_under(trace, {"": criteria})[""]


def examine_under(trace: Trace, criteria: Mapping[str, Criteria]) -> dict[str, RowVerdict]:
    """The verdicts on a trace under several criteria, from one pass. Those with the same features share them."""
    examinations = {name: Examination(trace, each) for name, each in criteria.items()}
    groups: list[tuple[Criteria, list[Examination]]] = []
    for name, own in sorted(criteria.items(), key=lambda item: -len(item[1].features)):
        fits = (group for first, group in groups if first.feature_set == own.feature_set and _covers(first, own))
        if (group := next(fits, None)) is None:
            groups.append((own, group := []))
        group.append(examinations[name])
    for block in trace.blocks() if any(each.extractor.wants_samples for each in examinations.values()) else ():
        for _, group in groups:
            windows = list(group[0].windows_of(block))
            drain(step for each in group for step in each.push(block, windows))
    for _, group in groups:
        windows = list(group[0].windows_of(None))
        drain(step for each in group for step in each.finish(windows))
    return {name: each.row() for name, each in examinations.items()}


def _covers(one: Criteria, other: Criteria) -> bool:
    return set(other.features) <= set(one.features)


def drain(steps: Iterable[Step]) -> None:
    """Take steps that nobody is waiting to hear of."""
    for _ in steps:
        pass


def examine_recording(recording: Recording, criteria: Criteria) -> RowVerdict:
    """The verdict on features that were computed before, such as the rows of a table. It cannot see a replay."""
    judge, accountant, kept, changes = Judge(criteria, recording.source), Accountant(criteria, None), Worst(), []
    windows = sorted(recording.windows, key=lambda window: window.start_s)
    for reading in (readings := criteria.read(windows, criteria.attention())):
        accountant.push(reading)
        changes += judge.push(reading)
    kept.add(readings)
    findings = [change.finding for change in (*changes, *judge.finish()) if change.is_closed]
    findings += [finding_of(note, recording.source, windows[-1].end_s) for note in recording.notes]
    odd = [each for each in readings if each.state == "disagrees"]
    if (
        criteria.sensor == "meter"
        and len(odd) > _ODD_SHARE * len(windows)
        and not any(f.is_about_work for f in findings)
    ):
        detail = f"{len(odd)} of the table's {len(windows)} windows do not match; verify the log itself"
        findings.append(Finding("weak-match", "inconclusive", detail, recording.source, odd[0].start_s, odd[-1].end_s))
    findings = [replace(each, device=recording.device) for each in findings]
    row = _row(recording.source, findings, judge.time, kept, windows[0].start_s, criteria)
    course = Course(tuple(accountant.settle()), recording.source)
    tags, said = recording.tags.columns(), recording.warnings
    return replace(
        row,
        tags=tags,
        evidence=recording.evidence,
        warnings=said,
        course=course,
        device=recording.device,
        started=recording.started,
    )


def table_findings(rows: list[Recording], criteria: Criteria) -> Iterator[Finding]:
    """A table holds only the windows that had features, so say what it leaves out of its recordings."""
    if criteria.sensor == "probe":  # a meter's rows are joined, and the judge finds their gaps
        for recording in join_rows(rows):
            for one, following in pairwise(sorted(recording.windows, key=lambda window: window.start_s)):
                if following.start_s - one.end_s > criteria.hop_s / 100:
                    detail = "the table has no window for this time"
                    yield Finding("gaps", "inconclusive", detail, recording.source, one.end_s, following.start_s)
    detail = "only the table's windows were examined; a recording may go on before the first and after the last"
    yield Finding("trimmed", "consistent", detail)


def _row(
    source: str, findings: list[Finding], time: TimeAccount, readings: Worst, start_s: float, criteria: Criteria
) -> RowVerdict:
    findings = sorted(findings, key=lambda finding: finding.start_s or 0)
    verdict = worst(each.verdict for each in findings)
    clues = {}
    for label in LABELS:
        if ordered := sorted(readings.labelled(label), key=lambda each: each.training or 0):
            clues[label] = criteria.clues(ordered[len(ordered) // 2])
    return RowVerdict(source, verdict, tuple(findings), time, tuple(readings.bare()), start_s=start_s, clues=clues)
