"""Take one recording through features, readings, the judge and the replay check."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice, pairwise

from powersig.audit.criteria import Criteria
from powersig.audit.judge import Judge
from powersig.audit.replay import ReplayWatch
from powersig.audit.verdict import Change, Finding, Reading, RowVerdict, TimeAccount, worst
from powersig.corpus.dataset import join_rows
from powersig.corpus.records import Recording
from powersig.features.extract import trace_warnings
from powersig.features.rolling import stream_features
from powersig.trace import LABELS, CutShort, Trace

_BATCH = 256
_MAX_READINGS = 2000


class Examination:
    """One pass over a trace, in constant memory."""

    def __init__(self, trace: Trace, criteria: Criteria) -> None:
        self._trace, self._criteria = trace, criteria
        self._judge = Judge(criteria, trace.source)
        self._replays = ReplayWatch(trace, criteria.reference.fingerprints if criteria.reference else ())
        self._notes: Counter[str] = Counter()
        self._windows = 0

    @property
    def time(self) -> TimeAccount:
        return self._judge.time

    @property
    def warnings(self) -> tuple[str, ...]:
        return trace_warnings(self._trace, self._criteria.feature_set, self._notes, self._windows)

    def steps(self, batch: int = 1) -> Iterator[tuple[Reading, list[Change]]]:
        """Yield each window's reading with what it changes. A larger batch is faster, and answers later."""
        criteria = self._criteria
        windows = stream_features(
            self._replays.trace,
            criteria.feature_set,
            hop_s=criteria.hop_s,
            cover_end=True,
            needed=criteria.features,
            notes=self._notes,
        )
        while some := list(islice(windows, batch)):
            self._windows += len(some)
            for reading in criteria.read(some):
                yield reading, [*self._judge.push(reading), *self._replays.take()]

    def finish(self) -> list[Change]:
        """Close whatever is still open."""
        changes = [*self._judge.finish(), *self._replays.finish()]
        trace = self._trace
        reached_s = trace.start_s + self.time.read_s
        if reached_s + self._criteria.hop_s < trace.end_s:  # or else the user's own end came first
            for warning in (each for each in trace.warnings if isinstance(each, CutShort)):
                changes.append(
                    Change(Finding("cut-short", "inconclusive", str(warning), trace.source, reached_s), True)
                )
        return changes


def examine_trace(trace: Trace, criteria: Criteria) -> RowVerdict:
    """The verdict on a whole trace."""
    examination = Examination(trace, criteria)
    readings, findings = _gather(examination.steps(_BATCH))
    findings += _closed(examination.finish())
    row = _row(trace.source, findings, examination.time, readings, trace.start_s, criteria)
    return replace(row, evidence=trace.evidence, started=trace.started, warnings=examination.warnings)


def examine_recording(recording: Recording, criteria: Criteria) -> RowVerdict:
    """The verdict on features that were computed before, such as the rows of a table. It cannot see a replay."""
    judge = Judge(criteria, recording.source)
    windows = sorted(recording.windows, key=lambda window: window.start_s)
    readings, findings = _gather((reading, judge.push(reading)) for reading in criteria.read(windows))
    findings += _closed(judge.finish())
    row = _row(recording.source, findings, judge.time, readings, windows[0].start_s, criteria)
    return replace(row, tags=recording.tags.columns(), evidence=recording.evidence, warnings=recording.warnings)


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


def _closed(changes: Iterable[Change]) -> list[Finding]:
    return [change.finding for change in changes if change.is_closed]


def _gather(steps: Iterable[tuple[Reading, list[Change]]]) -> tuple[list[Reading], list[Finding]]:
    """Keep all findings, and of each group of readings the worst. The groups double whenever there are too many."""
    kept: list[Reading] = []
    findings: list[Finding] = []
    size = 1
    for number, (reading, changes) in enumerate(steps):
        findings += _closed(changes)
        if number % size == 0 and len(kept) == _MAX_READINGS:
            kept, size = list(map(_worse, kept[::2], kept[1::2])), 2 * size
        if number % size == 0:
            kept.append(reading)
        else:
            kept[-1] = _worse(kept[-1], reading)
    return kept, findings


def _worse(one: Reading, other: Reading) -> Reading:
    states = ("agrees", "unjudged", "disagrees")
    return max(one, other, key=lambda each: (states.index(each.state), each.score))


def _row(
    source: str, findings: list[Finding], time: TimeAccount, readings: list[Reading], start_s: float, criteria: Criteria
) -> RowVerdict:
    findings.sort(key=lambda finding: finding.start_s or 0)
    verdict = worst(each.verdict for each in findings)
    clues = {}
    for label in LABELS:
        if alike := sorted((each for each in readings if each.label == label), key=lambda each: each.training or 0):
            clues[label] = criteria.clues(alike[len(alike) // 2])
    bare = tuple(replace(each, features={}) for each in readings)
    return RowVerdict(source, verdict, tuple(findings), time, bare, start_s=start_s, clues=clues)
