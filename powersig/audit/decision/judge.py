"""From the readings of one recording, as they come, to its findings. docs/decision.md explains the rules."""

import math
import re
from collections import deque
from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import dataclass, replace

import numpy as np

from powersig.audit.decision.criteria import IDLE_KIND, Criteria
from powersig.audit.decision.readings import Readings
from powersig.audit.decision.signature import LOCKSTEP
from powersig.audit.decision.sums import AGREES, DISAGREES, Alarm, Coverage, Ledger, Stretch, are_quiet
from powersig.audit.declaration import IDLE
from powersig.audit.reference.contents import Reference
from powersig.audit.verdict import Change, Finding, Reading, TimeAccount, Verdict
from powersig.dsp.numerics import percentiles
from powersig.trace import LABELS

_WORK = (AGREES, DISAGREES)
_QUICK, _DOUBT, _ADVICE = "quick", "doubt", "advice"
_MOST_HELD = 100
_OTHER_GAIN = 1.5  # a smaller step does not spoil a window
_SHORT = 200  # windows. In a recording of fewer, each odd one may count at the end
# The first pattern that fits a column's name gives the words for less of it and for more.
_TRAITS = (
    (r"meter_(step_w|frac_fast)", "changes less from one reading to the next", "changes more between readings"),
    (r"meter_(dip|skew|kurtosis)", "has another pattern of peaks and dips", "has another pattern of peaks and dips"),
    (r"meter_", "rises and falls at another pace", "rises and falls at another pace"),
    (r".*env_(frac|depth)_(0p5_2|2_10)hz", "has weaker slow swings", "has stronger swings, a few each second"),
    (r".*env_(frac|depth)_", "has a weaker fast rhythm", "has a stronger fast rhythm"),
    (r".*env_p10", "has deeper lulls", "has shallower lulls"),
    (r".*env_(ac|spec)_", "repeats in another way", "repeats in another way"),
    (r".*env_(cv|iqr)", "is steadier", "is less steady"),
    (r".*env_", "has another pattern of peaks and lulls", "has another pattern of peaks and lulls"),
    (r"(wav|sub)_", "shows another mix of operations", "shows another mix of operations"),
)
_WATTS = {
    "meter_mean_w": "draws {} on average",
    "meter_std_w": "swings by {}",
    "meter_p90_w": "peaks at {}",
    "meter_p10_w": "falls to {}",
}
_MOST = 2
_LEAST_SPREAD, _LEAST_EXAMPLES = 0.02, 30
_BEYOND = 0.2  # watts that are this share from every enrolled window's stand out, however much those scatter
_PLAIN = 1.1  # a plot shows a level that is so far outside the enrolled ones
_UNUSUAL = 3.0  # deviations of the enrolled windows from their mean


@dataclass
class _Episode:
    """Windows in a row that do not agree, the one `before` them, and the `alarms` as they stood then."""

    stretch: Stretch
    before: Reading | None
    alarms: dict[str, Alarm]
    strong: int = 0
    is_plain: bool = False
    is_alarmed: bool = False


class Judge:
    """Works in constant memory. Every finding is announced when it opens, and again in its final form.

    `level` is where an earlier run left the slow sum, and `unit` is a meter's."""

    def __init__(self, criteria: Criteria, source: str, level: float = 0.0, unit: str = "") -> None:
        self._criteria, self._rules, self._source, self._unit = criteria, criteria.rules, source, unit or "W"
        sums = {_QUICK: self._rules.quick, _DOUBT: self._rules.doubt, _ADVICE: self._rules.quick}
        self._alarms = {name: Alarm(rule, self._rules.least_windows) for name, rule in sums.items()}
        self._announced: dict[str, Finding] = {}
        self._episode: _Episode | None = None
        self._slow_level, self._held = level, deque[tuple[Stretch, float]](maxlen=_MOST_HELD)
        self._ledger, self._idle_s, self._judged, self._is_calm = Ledger(), 0.0, 0, True
        self._last: Reading | None = None

    @property
    def time(self) -> TimeAccount:
        """The time that is settled, which lags a window behind until `finish`."""
        seconds = dict(self._ledger.seconds)
        read_s, used_s = sum(seconds.values()), sum(seconds.pop(kind, 0.0) for kind in _WORK) + self._idle_s
        if self._idle_s:
            seconds[IDLE_KIND] -= self._idle_s
        return TimeAccount(read_s, used_s, {kind: time_s for kind, time_s in seconds.items() if time_s > 1e-9})

    @property
    def undecided_s(self) -> float:
        """The start of the first window that may yet become part of a finding."""
        return min(each.since_s for each in self._alarms.values())

    def level_at(self, moment_s: float) -> float:
        """The slow sum without what came from a moment on, which a run that is taken up there will find again."""
        return max(self._slow_level - sum(weight for each, weight in self._held if each.first.start_s >= moment_s), 0)

    def push_all(self, readings: Readings) -> Iterator[tuple[Reading, list[Change]]]:
        """Take many readings. Of a stretch that agrees or can lead to no finding, only the last is made."""
        agree = quiet = np.zeros(len(readings), bool)
        if outline := readings.outline:
            fields, plain, agree = outline.matches.fields, outline.plain, outline.agree & outline.plain
            most = np.where(
                plain, [np.maximum(fields["distance"], 1), fields["excess"] * (fields["excess"] > 1)], np.inf
            )
            is_early = np.arange(len(readings)) < _SHORT - self._judged
            # It takes two strong windows to count in the slow sum.
            alarming = np.where(agree, 0, is_early + fields["is_strong"] / 2 + fields["is_plain"])
            alarms = [self._alarms[name] for name in (_DOUBT, _QUICK)]
            earlier = [self._episode.alarms[name] for name in (_DOUBT, _QUICK)] if self._episode else alarms
            levels = np.max([[each.level for each in own] for own in (alarms, earlier)], axis=0)
            quiet = are_quiet(most, agree, alarming, levels, np.array([self._rules.doubt, self._rules.quick], float))
        before, after = np.append(False, agree[:-1]), np.append(agree[1:], False)
        numbers = np.flatnonzero(~(quiet & np.append(quiet[1:], False) | before & agree & after))
        counts, odd = np.diff(numbers, prepend=-1), np.diff(np.cumsum(quiet & ~agree)[numbers], prepend=0)
        for reading, count, own in zip(readings.at(numbers), counts.tolist(), odd.tolist(), strict=True):
            yield reading, self.push(reading, count, own)

    def push(self, reading: Reading, count: int = 1, odd: int = 0) -> list[Change]:
        """Take a reading, or the last of `count` that only make the sums leak, though some were `odd`."""
        changes: list[Change] = []
        self._judged += count * (reading.state != "unjudged")
        if self._slow_level and reading.state == AGREES:
            self._slow_level = max(self._slow_level - (count - odd) * self._rules.slow.leak, 0.0)
        if self._is_calm and reading.state == AGREES and reading.label != "training":
            for alarm in self._alarms.values():
                alarm.leak(count)
        else:
            changes += self._weigh(reading, count)
        if pairs := self._ledger.push(reading, count):
            changes += self._settled(pairs)
        self._last = reading
        return changes

    def finish(self) -> list[Change]:
        ended = {name: alarm.finish(self._judged) for name, alarm in self._alarms.items()}
        if self._episode:
            self._episode.is_alarmed |= bool(ended[_QUICK])
        changes = list(self._end_episode(None, is_doubted=bool(ended[_DOUBT])))
        if (accused := ended[_QUICK]) and (doubted := ended[_DOUBT]) and accused.count * 2 > doubted.count:
            ended[_DOUBT] = doubted if _DOUBT in self._announced else None
        changes += (change for name, stretch in ended.items() for change in self._close(name, stretch))
        changes += self._settled(self._ledger.finish())
        last, least = self._last, self._rules.least_windows
        if not self._ledger.seconds:
            kind, detail = (last.kind, last.detail) if last else ("too-short", "there are no samples")
            changes.append(Change(Finding(kind, "inconclusive", detail, self._source), is_closed=True))
        elif 0 < self._judged < least:
            least_s = self._criteria.feature_set.window_s + (least - 1) * self._criteria.hop_s
            detail = f"a meter is judged over several windows, and needs {least} or {least_s:g} s"
            changes.append(Change(Finding("too-short", "inconclusive", detail, self._source), is_closed=True))
        return changes

    def _weigh(self, reading: Reading, count: int) -> Iterator[Change]:
        own = Stretch.of(reading)
        if reading.state != DISAGREES:
            yield from self._end_episode(reading)
        elif episode := self._episode:
            episode.stretch = own.after(episode.stretch)
        else:
            self._episode = _Episode(own, self._last, {k: copy(v) for k, v in self._alarms.items()})
        weights = {_QUICK: reading.weights.mismatch, _DOUBT: reading.weights.doubt, _ADVICE: self._advice(reading)}
        for name, alarm in self._alarms.items():
            if ended := alarm.push(own, weights[name]) if weights[name] else alarm.leak(count):
                yield from self._close(name, ended)
        quick, doubt = self._alarms[_QUICK], self._alarms[_DOUBT]
        if quick.raised and (doubted := doubt.give_way()):
            is_earlier = doubted.first.end_s <= quick.raised.first.start_s or _DOUBT in self._announced
            yield from self._close(_DOUBT, doubted if is_earlier else None, until_s=quick.raised.first.end_s)
        if self._episode:
            self._episode.strong += reading.weights.is_strong
            self._episode.is_plain |= reading.weights.is_plain
            self._episode.is_alarmed |= bool(quick.raised)
        for name, alarm in self._alarms.items():
            # Doubt waits while it may yet turn into an accusation.
            if alarm.raised and name not in self._announced and not (name == _DOUBT and quick.level):
                self._announced[name] = replace(self._finding(name, alarm.raised), end_s=None)
                yield Change(self._announced[name], is_closed=False)
        self._is_calm = not (self._episode or any(each.raised for each in self._alarms.values()))

    def _advice(self, reading: Reading) -> bool:
        """What the classifier has to add to a reference. Where new work is allowed, it judges what mismatches."""
        criteria = self._criteria
        if criteria.reference is None or reading.label not in LABELS or reading.label in criteria.declaration.labels:
            return False
        return reading.kind == "reference-mismatch" if criteria.allows_unenrolled else reading.label == "training"

    def _close(self, name: str, stretch: Stretch | None, until_s: float = math.inf) -> Iterator[Change]:
        if stretch:
            finding = replace(self._finding(name, stretch), end_s=min(stretch.last.end_s, until_s))
            if self._announced.pop(name, None) is None:
                yield Change(replace(finding, end_s=None), is_closed=False)
            yield Change(finding, is_closed=True)

    def _end_episode(self, after: Reading | None, *, is_doubted: bool = False) -> Iterator[Change]:
        """An episode is a change between two enrolled states, or counts in the slow sum if it was strong."""
        episode, self._episode = self._episode, None
        if episode is None:
            return
        stretch, before, hop_s = episode.stretch, episode.before, self._criteria.hop_s
        start_s = max(before.end_s, stretch.first.start_s) if before else stretch.first.start_s
        end_s = min(after.start_s, stretch.last.end_s) if after else stretch.last.end_s
        is_brief = end_s - start_s <= 2.01 * hop_s
        if before and after and is_brief and self._criteria.is_change(before, stretch.worst, after):
            yield from self._forget(episode)
        elif before and after and is_brief and episode.is_alarmed and _has_other_gain(before, stretch, after):
            yield from self._forget(episode)
            detail = f"the work goes on {after.loudness / before.loudness:.2g} times as loud, as at another gain"
            where = self._source, stretch.first.start_s, stretch.last.end_s
            yield Change(Finding("brief-mismatch", self._weight_of_doubt, detail, *where), is_closed=True)
        elif not episode.is_alarmed:
            doubted = self._alarms[_DOUBT].raised
            if episode.is_plain and end_s - start_s > hop_s / 100 and not (is_doubted or doubted):
                detail = "no window that agrees covers this time, and too few disagree to accuse"
                brief = Finding("brief-mismatch", self._weight_of_doubt, detail, self._source, start_s, end_s)
                yield Change(brief, is_closed=True)
            # While an honest change is in force, work that only just matches keeps making episodes.
            is_changed = doubted and 2 * doubted.causes.get("", 0) < doubted.count
            if not is_changed and (weight := self._rules.recurrence(episode.strong, stretch.count)):
                yield from self._recur(stretch, weight)

    def _forget(self, episode: _Episode) -> Iterator[Change]:
        """Windows that hold half of one state and half of another match neither. Yet their neighbours nearly meet."""
        self._alarms, detail = episode.alarms, "these windows straddle a change between two states"
        for name in [name for name in self._announced if not self._alarms[name].raised]:
            ended = replace(self._announced.pop(name), end_s=episode.stretch.last.end_s, difference="")
            yield Change(replace(ended, kind="transition", verdict="consistent", detail=detail), is_closed=True)

    def _recur(self, stretch: Stretch, weight: float) -> Iterator[Change]:
        """Each episode that filled the slow sum is a finding of its own, so that a report shows when it came."""
        if not self._slow_level:
            self._held.clear()
        self._held.append((stretch, weight))
        self._slow_level += weight
        if self._slow_level >= self._rules.slow.threshold:
            self._slow_level = (
                self._rules.slow.threshold - self._rules.slow.cap / 2
            )  # one odd window more is too little
            detail = "Such brief stretches keep coming: each is too short to accuse, and honest work gives fewer"
            while self._held:
                finding = replace(self._mismatch(self._held.popleft()[0], detail), is_summed=True)
                yield from (Change(replace(finding, end_s=None), is_closed=False), Change(finding, is_closed=True))

    @property
    def _weight_of_doubt(self) -> Verdict:
        """Time in doubt counts against a budget for training, which then speaks for it."""
        return "consistent" if "training" in (self._criteria.declaration.budget or {}) else "inconclusive"

    def _finding(self, name: str, stretch: Stretch) -> Finding:
        criteria, where = self._criteria, (self._source, stretch.first.start_s, stretch.last.end_s)
        if criteria.reference is None or (name == _ADVICE and criteria.allows_unenrolled):
            label = "training" if "training" in stretch.labels else max(stretch.labels, key=stretch.labels.__getitem__)
            detail = f"{_windows(stretch.labels[label])} classified as {label}, which was not declared"
            kind = "training-evidence" if label == "training" else "undeclared-work"
            return Finding(kind, "violation", detail + self._because(stretch, label), *where)
        if name == _ADVICE:
            detail = f"{_windows(stretch.count)} classified as training; with a reference, that alone does not accuse"
            return Finding("training-evidence", "consistent", detail + self._because(stretch, "training"), *where)
        worst = stretch.worst
        if name == _QUICK:
            reach = f"at up to {worst.distance:.3g} times the near limit of {worst.nearest}"
            reach += f"; {LOCKSTEP}" * (2 * stretch.causes.get(LOCKSTEP, 0) > stretch.count)
            return self._mismatch(stretch, f"{_windows(stretch.count)} far from all enrolled work, {reach}")
        cause, count = max(stretch.causes.items(), key=lambda item: item[1] * (3 if item[0] else 1))
        detail = f"{_windows(stretch.count)} neither cleared nor accused"
        if (worst.distance or 0) > 1:
            detail += f", at up to {worst.distance:.3g} times the near limit of {worst.nearest}"
        detail += f"; for {count} of them, {cause}" if cause else ""
        difference = self._difference(stretch) if (stretch.typical.distance or 0) > 1 else ""
        found = Finding("weak-match", self._weight_of_doubt, detail, *where)
        return replace(found, difference=difference, typical_s=stretch.typical.start_s)

    def _difference(self, stretch: Stretch) -> str:
        assert self._criteria.reference is not None
        return describe_difference(self._criteria.reference, stretch.typical, self._unit)

    def _mismatch(self, stretch: Stretch, detail: str) -> Finding:
        difference, is_allowed = self._difference(stretch), self._criteria.allows_unenrolled
        return Finding(
            "unenrolled-work" if is_allowed else "reference-mismatch",
            "inconclusive" if is_allowed else "violation",
            f"{difference}. {detail}" if difference else detail,
            self._source,
            stretch.first.start_s,
            stretch.last.end_s,
            difference=difference,
            typical_s=stretch.typical.start_s,
        )

    def _because(self, stretch: Stretch, label: str | None) -> str:
        clues = self._criteria.clues(stretch.examples[label])
        return f". The evidence: {'; '.join(clues)}" if clues else ""

    def _settled(self, pairs: Iterable[tuple[Coverage | None, Coverage | None]]) -> Iterator[Change]:
        """The findings on time that no window could judge."""
        for ended, begun in pairs:
            if ended and ended.kind not in _WORK:
                yield Change(self._closing(ended, begun), is_closed=True)
            if begun and begun.kind not in _WORK:
                yield Change(replace(self._unjudged(begun), end_s=None), is_closed=False)

    def _unjudged(self, time: Coverage) -> Finding:
        return Finding(time.kind, "inconclusive", time.detail, self._source, time.start_s, time.end_s)

    def _closing(self, time: Coverage, following: Coverage | None) -> Finding:
        finding, declaration = self._unjudged(time), self._criteria.declaration
        if time.kind != IDLE_KIND or IDLE not in declaration.labels:
            return finding
        is_between_work = time.before in _WORK and following is not None and following.kind in _WORK
        if not (is_between_work or declaration.attached):
            return replace(finding, detail=f"{time.detail}; nothing shows that the probe was attached")
        self._idle_s += time.end_s - time.start_s
        why = "the probe saw work right before and after" if is_between_work else declaration.attached
        return replace(finding, kind=IDLE, verdict="consistent", detail=f"noise alone, taken as idle: {why}")


def _has_other_gain(before: Reading, between: Stretch, after: Reading) -> bool:
    """The features ignore a probe's gain, unless it changes within their window. That excuses no training."""
    quiet, loud = sorted((before.loudness, after.loudness))
    is_honest = before.state == after.state == AGREES and "training" not in between.labels
    return is_honest and 0 < _OTHER_GAIN * quiet < loud


def _windows(count: int) -> str:
    return "1 window is" if count == 1 else f"{count} windows are"


def describe_difference(reference: Reference, reading: Reading, unit: str = "W") -> str:
    """A clause about the window, such as `it draws 301 W on average, against 72 to 78 W`. Empty without features."""
    columns, examples, row = reference.signature.columns, reference.signature.examples, reading.row
    numbers = [n for n, each in enumerate(reference.workloads) if each.name == reading.nearest]
    if row is None or not len(known := examples.rows[np.isin(examples.workload, numbers)]):
        return ""
    # A workload can hold several loads, and the window is held against the most like of them.
    spread = np.hypot(known.std(axis=0), _LEAST_SPREAD)
    known = known[np.linalg.norm((known - row) / spread, axis=1).argsort()[: max(len(known) // 4, _LEAST_EXAMPLES)]]
    scores = (row - known.mean(axis=0)) / np.hypot(known.std(axis=0), _LEAST_SPREAD)
    places = {column.name: place for place, column in enumerate(columns)}
    clauses, is_beyond = [], np.abs(known - row).min(axis=0) > _BEYOND
    for name, words in _WATTS.items():
        if (at := places.get(name)) is None:
            continue
        (low, high), seen = np.sinh(percentiles(known[:, at], (5, 95))), float(np.sinh(row[at]))
        is_plain = name == "meter_mean_w" and not low / _PLAIN < seen < high * _PLAIN
        if not low <= seen <= high and (abs(scores[at]) > _UNUSUAL or is_beyond[at] or is_plain):
            clauses.append(f"{words.format(f'{_number(seen)} {unit}')}, against {_range(low, high)} {unit}")
    for place in np.argsort(-np.abs(scores)):
        name, is_more = columns[place].name, bool(scores[place] > 0)
        if not re.fullmatch(r"meter_(mean|std|p\d+)_w", name) and (not clauses or abs(scores[place]) > _UNUSUAL):
            plain = (each[1 + is_more] for each in _TRAITS if re.match(each[0], name))
            clauses.append(next(plain, f"has a {'higher' if is_more else 'lower'} {name}"))
    return "it " + ", and ".join(list(dict.fromkeys(clauses))[:_MOST])


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 20 else f"{value:.2g}"


def _range(low: float, high: float) -> str:
    return " to ".join(dict.fromkeys(map(_number, (low, high))))
