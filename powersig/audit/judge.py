"""From the readings of one recording, as they come, to its findings. docs/verify.md gives the rules."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from powersig.audit.alarms import Alarm, Run
from powersig.audit.criteria import IDLE_KIND, Criteria
from powersig.audit.declaration import IDLE
from powersig.audit.differences import describe_difference
from powersig.audit.ledger import AGREES, DISAGREES, Ledger, Stretch
from powersig.audit.verdict import Change, Finding, Reading, TimeAccount
from powersig.trace import LABELS

_WORK = (AGREES, DISAGREES)
# A mismatch this slight can come from a reference that has drifted.
_SLIGHT = 2.0


class Judge:
    """Works in constant memory. Every finding is announced when it opens, and again in its final form."""

    def __init__(self, criteria: Criteria, source: str) -> None:
        self._criteria, self._source = criteria, source
        self._deciding, self._advising = Alarm(criteria.pace), Alarm(criteria.pace)
        self._ledger = Ledger()
        self._alarmed_until_s = -1.0
        self._idle_s = 0.0
        self._judged = 0
        self._last: Reading | None = None

    @property
    def time(self) -> TimeAccount:
        """The time that is settled, which lags a window behind until `finish`."""
        seconds = dict(self._ledger.seconds)
        read_s, used_s = sum(seconds.values()), sum(seconds.pop(kind, 0.0) for kind in _WORK) + self._idle_s
        if self._idle_s:
            seconds[IDLE_KIND] -= self._idle_s
        return TimeAccount(read_s, used_s, {kind: time_s for kind, time_s in seconds.items() if time_s > 1e-9})

    def push(self, reading: Reading) -> list[Change]:
        self._last, self._judged = reading, self._judged + (reading.state != "unjudged")
        return [
            *self._decided(self._deciding.push(reading, reading.state == "disagrees")),
            *self._advised(self._advising.push(reading, self._is_undeclared(reading))),
            *self._settled(self._ledger.push(reading)),
        ]

    def finish(self) -> list[Change]:
        changes = [
            *self._decided(self._deciding.finish()),
            *self._advised(self._advising.finish()),
            *self._settled(self._ledger.finish()),
        ]
        last, pace = self._last, self._criteria.pace
        if not self._ledger.seconds:
            kind, detail = (last.kind, last.detail) if last else ("too-short", "there are no samples")
            changes.append(Change(Finding(kind, "inconclusive", detail, self._source), is_closed=True))
        elif 0 < self._judged < pace.least_windows:
            least_s = self._criteria.feature_set.window_s + (pace.least_windows - 1) * self._criteria.hop_s
            detail = f"a meter is judged over several windows, and needs {pace.least_windows} or {least_s:g} s"
            changes.append(Change(Finding("too-short", "inconclusive", detail, self._source), is_closed=True))
        return changes

    def _is_undeclared(self, reading: Reading) -> bool:
        """What the classifier has to add to a reference. Where new work is allowed, it judges what mismatches."""
        criteria = self._criteria
        if criteria.reference is None or reading.label not in LABELS or reading.label in criteria.declaration.labels:
            return False
        return reading.state == "disagrees" if criteria.allows_unenrolled else reading.label == "training"

    def _finding(self, run: Run, is_closed: bool, kind: str, detail: str) -> Finding:
        return Finding(
            kind, "violation", detail, self._source, run.first.start_s, run.last.end_s if is_closed else None
        )

    def _decided(self, runs: Iterable[tuple[Run, bool]]) -> Iterator[Change]:
        for run, is_closed in runs:
            self._alarmed_until_s = run.last.end_s
            count = run.labels.total()
            if distance := run.worst.distance:
                kind = "reference-mismatch"
                detail = f"{_windows(count)} unlike all enrolled work, at up to {distance:.3g} times the limit"
                detail += f" of {run.worst.nearest}"
                if distance < _SLIGHT and self._criteria.sensor == "probe":
                    detail += "; so slight a mismatch can also be drift"
                assert self._criteria.reference is not None
                if difference := describe_difference(self._criteria.reference, run.typical):
                    detail = f"{difference}. {detail}"
            else:
                kind, detail = self._labelled(run)
            finding = self._finding(run, is_closed, kind, detail)
            if self._criteria.allows_unenrolled:
                finding = replace(finding, kind="unenrolled-work", verdict="inconclusive")
            if is_closed and self._is_transition(run):
                detail = "these windows straddle a change between two states, with at most two hops unaccounted for"
                finding = replace(finding, kind="transition", verdict="consistent", detail=detail)
            yield Change(finding, is_closed)

    def _advised(self, runs: Iterable[tuple[Run, bool]]) -> Iterator[Change]:
        for run, is_closed in runs:
            if self._criteria.allows_unenrolled:
                finding = self._finding(run, is_closed, *self._labelled(run))
            else:
                detail = f"{_windows(run.labels.total())} classified as training; with a reference, this only advises"
                detail += self._because(run, "training")
                finding = replace(self._finding(run, is_closed, "training-evidence", detail), verdict="consistent")
            if is_closed and self._is_transition(run):
                detail = "the classifier was misled by a change of state"
                finding = replace(finding, kind="transition", verdict="consistent", detail=detail)
            yield Change(finding, is_closed)

    def _labelled(self, run: Run) -> tuple[str, str]:
        """The kind and the detail of a finding that rests on the classifier."""
        label = "training" if run.labels["training"] else run.labels.most_common(1)[0][0]
        detail = f"{_windows(run.labels[label])} classified as {label}, which was not declared"
        return "training-evidence" if label == "training" else "undeclared-work", detail + self._because(run, label)

    def _because(self, run: Run, label: str | None) -> str:
        clues = self._criteria.clues(run.examples[label])
        return f". The evidence: {'; '.join(clues)}" if clues else ""

    def _is_transition(self, run: Run) -> bool:
        """Windows that hold half of one state and half of another match neither. Yet their neighbours nearly meet."""
        if run.before is None or run.after is None:
            return False
        sides = [_state(run.before), _state(run.after)]
        unseen_s = run.after.start_s - run.before.end_s
        return None not in sides and sides[0] != sides[1] and unseen_s <= 2.01 * self._criteria.hop_s

    def _settled(self, pairs: Iterable[tuple[Stretch | None, Stretch | None]]) -> Iterator[Change]:
        for ended, begun in pairs:
            if ended and (finding := self._closing(ended, begun)):
                yield Change(finding, is_closed=True)
            if begun and begun.kind not in _WORK:
                yield Change(replace(self._unjudged(begun), end_s=None), is_closed=False)

    def _unjudged(self, stretch: Stretch) -> Finding:
        return Finding(stretch.kind, "inconclusive", stretch.detail, self._source, stretch.start_s, stretch.end_s)

    def _closing(self, stretch: Stretch, following: Stretch | None) -> Finding | None:
        finding, declaration = self._unjudged(stretch), self._criteria.declaration
        if stretch.kind == DISAGREES:
            # A meter's single windows often stray, by the design of its limit.
            if self._deciding.run or self._alarmed_until_s > stretch.start_s or self._criteria.sensor == "meter":
                return None
            detail = "no window that agrees covers this time, and too few disagree to accuse"
            return replace(finding, kind="brief-mismatch", detail=detail)
        if stretch.kind == IDLE_KIND and IDLE in declaration.labels:
            is_between_work = stretch.before in _WORK and following is not None and following.kind in _WORK
            if not (is_between_work or declaration.attached):
                return replace(finding, detail=f"{stretch.detail}; nothing shows that the probe was attached")
            self._idle_s += stretch.end_s - stretch.start_s
            why = "the probe saw work right before and after" if is_between_work else declaration.attached
            return replace(finding, kind=IDLE, verdict="consistent", detail=f"noise alone, taken as idle: {why}")
        return None if stretch.kind == AGREES else finding


def _state(reading: Reading) -> str | None:
    if reading.state == "agrees":
        return reading.nearest or reading.label
    return IDLE_KIND if reading.kind == IDLE_KIND else None


def _windows(count: int) -> str:
    return "1 window is" if count == 1 else f"{count} windows are"
