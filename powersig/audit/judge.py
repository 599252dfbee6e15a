"""From the readings of one recording, as they come, to its findings. docs/verify.md gives the rules."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from powersig.audit.alarms import Alarm, Run
from powersig.audit.criteria import IDLE_KIND, Criteria
from powersig.audit.declaration import IDLE
from powersig.audit.differences import describe_difference
from powersig.audit.ledger import AGREES, DISAGREES, Ledger, Stretch
from powersig.audit.sequential import Cusum
from powersig.audit.verdict import Change, Finding, Reading, TimeAccount
from powersig.trace import LABELS

_WORK = (AGREES, DISAGREES)
# A mismatch this slight can come from a reference that has drifted.
_SLIGHT = 2.0
_FAR = 10.0  # honest windows of the real 1 Hz logs reach about 7, at the start of a run


class Judge:
    """Works in constant memory. Every finding is announced when it opens, and again in its final form.

    `level` is where an earlier run left the sequential test, and `unit` is a meter's.
    """

    def __init__(self, criteria: Criteria, source: str, level: float = 0.0, unit: str = "") -> None:
        self._criteria, self._source, self._unit = criteria, source, unit or "W"
        self._deciding, self._advising = Alarm(criteria.rule), Alarm(criteria.rule)
        self._ledger = Ledger()
        self._alarmed_until_s = self._high_until_s = self._far_until_s = -1.0
        self._idle_s = 0.0
        self._judged = 0
        self._last: Reading | None = None
        self._test = criteria.reference.sequential if criteria.reference else None
        self._cusum = self._test and Cusum(self._test, criteria.hop_s, self._is_explained, level)
        self._lull: Finding | None = None
        self._may_idle = IDLE in criteria.declaration.labels

    @property
    def time(self) -> TimeAccount:
        """The time that is settled, which lags a window behind until `finish`."""
        seconds = dict(self._ledger.seconds)
        read_s, used_s = sum(seconds.values()), sum(seconds.pop(kind, 0.0) for kind in _WORK) + self._idle_s
        if self._idle_s:
            seconds[IDLE_KIND] -= self._idle_s
        return TimeAccount(read_s, used_s, {kind: time_s for kind, time_s in seconds.items() if time_s > 1e-9})

    def level_at(self, moment_s: float) -> float:
        """The sequential test's level, for a run that is taken up at a moment."""
        return self._cusum.level_at(moment_s) if self._cusum else 0.0

    def push(self, reading: Reading) -> list[Change]:
        self._last, self._judged = reading, self._judged + (reading.state != "unjudged")
        changes: list[Change] = []
        if runs := self._deciding.push(reading, reading.state == "disagrees"):
            changes += self._decided(runs)
        if runs := self._advising.push(reading, self._is_undeclared(reading)):
            changes += self._advised(runs)
        if pairs := self._ledger.push(reading):
            changes += self._settled(pairs)
        if reading.state == "disagrees":
            self._high_until_s = reading.end_s if reading.signs.is_high else self._high_until_s
            self._far_until_s = reading.end_s if reading.score > _FAR else self._far_until_s
        if self._cusum and (signs := self._cusum.push(reading)):
            changes += self._summed(signs)
        if self._lull or (reading.signs.is_low and not self._may_idle):
            changes += self._lulls(reading)
        return changes

    def finish(self) -> list[Change]:
        changes = [
            *self._decided(self._deciding.finish()),
            *self._advised(self._advising.finish()),
            *self._settled(self._ledger.finish()),
            *self._summed(self._cusum.finish() if self._cusum else ()),
            *self._lulls(None),
        ]
        last, rule = self._last, self._criteria.rule
        if not self._ledger.seconds:
            kind, detail = (last.kind, last.detail) if last else ("too-short", "there are no samples")
            changes.append(Change(Finding(kind, "inconclusive", detail, self._source), is_closed=True))
        elif 0 < self._judged < rule.least_windows:
            least_s = self._criteria.feature_set.window_s + (rule.least_windows - 1) * self._criteria.hop_s
            detail = f"a meter is judged over several windows, and needs {rule.least_windows} or {least_s:g} s"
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

    def _mismatch(self, run: Run, is_closed: bool, detail: str) -> Finding:
        assert self._criteria.reference is not None
        difference = describe_difference(self._criteria.reference, run.typical, self._unit)
        finding = self._finding(
            run, is_closed, "reference-mismatch", f"{difference}. {detail}" if difference else detail
        )
        if self._criteria.allows_unenrolled:
            finding = replace(finding, kind="unenrolled-work", verdict="inconclusive")
        return replace(finding, difference=difference)

    def _summed(self, runs: Iterable[Run]) -> Iterator[Change]:
        """Each sign that filled the sequential test is a finding of its own, so that a report shows when it came."""
        for run in runs:
            assert self._test is not None
            detail = (
                "Such brief stretches keep coming: each is too slight to accuse, and together they are more than "
                f"honest work gives, by a test that allows {self._test.false_alarms_per_day:g} false alarms a GPU-day"
            )
            for is_closed in (False, True):
                yield Change(replace(self._mismatch(run, is_closed, detail), is_summed=True), is_closed)

    def _is_explained(self, run: Run) -> bool:
        """By a change of work, or by the quick alarm, which has spoken for that time."""
        alarmed = self._deciding.run
        return (
            self._is_transition(run) or (alarmed.last.end_s if alarmed else self._alarmed_until_s) > run.first.start_s
        )

    def _lulls(self, reading: Reading | None) -> Iterator[Change]:
        """Far too little power is no sign of training, and is not cleared either."""
        if reading and reading.signs.is_low:
            is_new, detail = self._lull is None, "the power fell far below that of all enrolled work, as in a pause"
            lull = self._lull or Finding("brief-mismatch", "inconclusive", detail, self._source, reading.start_s)
            self._lull = replace(lull, end_s=reading.end_s)
            if is_new:
                yield Change(lull, is_closed=False)
        elif ended := self._lull:
            self._lull = None
            if self._deciding.run or self._alarmed_until_s >= (ended.end_s or 0):  # the alarm speaks for this time
                ended = replace(ended, kind="pause", verdict="consistent")
            yield Change(ended, is_closed=True)

    def _decided(self, runs: Iterable[tuple[Run, bool]]) -> Iterator[Change]:
        for run, is_closed in runs:
            self._alarmed_until_s = run.last.end_s
            if distance := run.worst.distance:
                detail = (
                    f"{_windows(run.labels.total())} unlike all enrolled work, at up to {distance:.3g} times the limit"
                )
                detail += f" of {run.worst.nearest}"
                if distance < _SLIGHT and self._criteria.sensor == "probe":
                    detail += "; so slight a mismatch can also be drift"
                finding = self._mismatch(run, is_closed, detail)
            else:
                finding = self._finding(run, is_closed, *self._labelled(run))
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
        if run.before is None or run.after is None or run.gross:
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

    def _is_stray(self, stretch: Stretch) -> bool:
        """A meter's windows often mismatch, by the design of its limit, and those round a dip or an edge by far."""
        is_long = stretch.end_s - stretch.start_s > 1.01 * self._criteria.feature_set.window_s
        is_odd = self._high_until_s > stretch.start_s or (is_long and self._far_until_s > stretch.start_s)
        return self._criteria.sensor == "meter" and not is_odd

    def _closing(self, stretch: Stretch, following: Stretch | None) -> Finding | None:
        finding, declaration = self._unjudged(stretch), self._criteria.declaration
        if stretch.kind == DISAGREES:
            if self._deciding.run or self._alarmed_until_s > stretch.start_s or self._is_stray(stretch):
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
        return IDLE if reading.signs.is_idle else reading.nearest or reading.label
    return IDLE_KIND if reading.kind == IDLE_KIND else None


def _windows(count: int) -> str:
    return "1 window is" if count == 1 else f"{count} windows are"
