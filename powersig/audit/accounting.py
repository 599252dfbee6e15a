"""Book every moment of a device to a label and a workload. docs/accounting.md gives the rules."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from powersig.audit.decision.criteria import Criteria
from powersig.audit.declaration import IDLE
from powersig.audit.edges import find_edge
from powersig.audit.series import Series
from powersig.audit.spans import UNEXPLAINED, UNOBSERVED, Interval, Span, changed, clipped
from powersig.audit.verdict import Reading
from powersig.trace import LABELS

# Work ran in these windows, though nothing can say which.
_UNTOLD = ("unfamiliar", "ambiguous", "other-rate")
# A brief mismatch within this many near limits is how honest work strays.
_SLIGHT = 2.0


@dataclass
class _Run:
    """Windows in a row that say the same. `is_match` is whether they match the reference, and None without one.

    They may be of the `rival` label instead.
    """

    label: str
    workload: str
    is_match: bool | None
    first: Interval
    last: Interval
    count: int = 0
    log_distances: float = 0.0
    nearest: Counter[str] = field(default_factory=Counter)
    rival: str = ""

    @property
    def booking(self) -> tuple[str, str]:
        return self.label, self.workload


class Accountant:
    """Takes the readings as they come, and keeps only where they change."""

    def __init__(self, criteria: Criteria, series: Series | None) -> None:
        self._criteria, self._series = criteria, series
        self._window_s, self._hop_s = criteria.feature_set.window_s, criteria.hop_s
        self._labels = {each.name: each.label for each in criteria.reference.workloads} if criteria.reference else {}
        self._runs: list[_Run] = []
        self._settled_s = -math.inf

    def push(self, reading: Reading) -> None:
        label, workload, is_match = self._book(reading)
        span, run = (reading.start_s, reading.end_s), self._runs[-1] if self._runs else None
        is_next = run is not None and reading.start_s <= run.last[1] + self._hop_s / 100
        rival = UNEXPLAINED if reading.state == "disagrees" else reading.rival
        if run is None or not is_next or (*run.booking, run.is_match, run.rival) != (label, workload, is_match, rival):
            self._runs.append(run := _Run(label, workload, is_match, span, span, rival=rival))
        run.last, run.count = span, run.count + 1
        if is_match is False and reading.distance and reading.nearest:
            run.log_distances += math.log(reading.distance)
            run.nearest[reading.nearest] += 1

    def settle(self, until_s: float = math.inf) -> list[Span]:
        """The spans from where the last call ended up to a time, which later windows must be unable to change."""
        if until_s <= self._settled_s:
            return []
        doubts = defaultdict[str, list[Interval]](list)
        spans = list(self._spans(self._smoothed(doubts), doubts))
        for rival in sorted(doubts, key=lambda each: each == UNEXPLAINED):  # the widest doubt comes last, and stays
            spans = changed(spans, doubts[rival], partial(_doubted, rival=rival))
        spans = [self._with_power(span) for span in clipped(spans, self._settled_s, until_s) if span.seconds > 0]
        self._settled_s = until_s
        old = sum(run.last[1] < until_s - 2 * self._window_s for run in self._runs)
        del self._runs[: max(old - 1, 0)]
        return spans

    def _book(self, reading: Reading) -> tuple[str, str, bool | None]:
        if reading.state == "unjudged":
            return UNEXPLAINED if reading.kind in _UNTOLD else UNOBSERVED, "", None
        said = reading.label if reading.label in LABELS else UNEXPLAINED
        if reading.nearest is None:
            return said, "", None
        if reading.state == "agrees" and reading.is_idle:
            return IDLE, "", True
        if reading.state == "agrees":
            return self._labels[reading.nearest] or said, reading.nearest, True
        # The classifier is too easily fooled to explain a mismatch away, unless the declaration leaves it that job.
        return said if said == "training" or self._criteria.allows_unenrolled else UNEXPLAINED, "", False

    def _smoothed(self, doubts: dict[str, list[Interval]]) -> list[_Run]:
        """Give honest strays back to their workload, and drop runs whose time their neighbours' windows cover."""
        beside = zip([None, *self._runs], self._runs, [*self._runs[1:], None], strict=False)
        runs, hop_s = [part for each in beside for part in self._forgiven(*each, doubts)], self._hop_s
        kept: list[_Run] = []
        for run in (each for each in self._runs if each.is_match and each.rival and each.count > 1):
            doubts[run.rival].append(self._middle(run))
        for run, after in zip(runs, [*runs[1:], None], strict=False):
            before = kept[-1] if kept else None
            if (
                before
                and (before.booking, before.is_match) == (run.booking, run.is_match)
                and self._is_joined(before, run)
            ):
                kept[-1] = replace(before, last=run.last, count=before.count + run.count)
                continue
            if before and after and UNOBSERVED not in (before.label, after.label) and self._is_joined(run, after):
                is_change = run.is_match is False and before.is_match and after.is_match
                reach_s = 2 * hop_s if is_change and before.booking != after.booking else 0
                if after.first[0] <= before.last[1] + reach_s + hop_s / 100:
                    if run.is_match is not False and run.label != UNOBSERVED:
                        doubts[run.label].append(self._middle(run))
                    doubts[UNEXPLAINED].append((before.last[1], after.first[0]))
                    kept[-1] = replace(before, last=(before.last[0], max(before.last[1], after.first[0])))
                    continue
            kept.append(run)
        return kept

    def _forgiven(
        self, before: _Run | None, run: _Run, after: _Run | None, doubts: dict[str, list[Interval]]
    ) -> list[_Run]:
        """Strays go to the work beside them. Between two workloads, each gets as many as are nearest to it."""
        is_slight = run.nearest and run.log_distances < math.log(_SLIGHT) * run.count
        if not (is_slight and run.label == UNEXPLAINED and run.count < self._criteria.rules.doubt.threshold):
            return [run]
        # The windows on either side vouch for the time that they share with these, if there are any.
        low_s = run.first[1] - self._hop_s if before and self._is_joined(before, run) else run.first[0]
        high_s = run.last[0] + self._hop_s if after and self._is_joined(run, after) else run.last[1]
        doubts[UNEXPLAINED].append((low_s, high_s))
        nearest = run.nearest.most_common(1)[0][0]
        first, second = (
            each.workload if each and each.is_match and each.workload else nearest for each in (before, after)
        )
        if self._labels[nearest] not in (self._labels[first], self._labels[second], ""):
            doubts[self._labels[nearest]].append(self._middle(run))

        def booked(workload: str, start: int, stop: int) -> _Run:
            (low_s, high_s), hop_s = run.first, self._hop_s
            ends = [
                (min(low_s + n * hop_s, run.last[0]), min(high_s + n * hop_s, run.last[1])) for n in (start, stop - 1)
            ]
            return _Run(self._labels[workload] or UNEXPLAINED, workload, True, ends[0], ends[1], stop - start)

        split = run.count if first == second else run.nearest[first]
        return [booked(*each) for each in ((first, 0, split), (second, split, run.count)) if each[1] < each[2]]

    def _is_joined(self, before: _Run, after: _Run) -> bool:
        return after.first[0] <= before.last[1] + self._hop_s / 100

    def _middle(self, run: _Run) -> Interval:
        return (sum(run.first) - self._hop_s) / 2, (sum(run.last) + self._hop_s) / 2

    def _spans(self, runs: list[_Run], doubts: dict[str, list[Interval]]) -> Iterator[Span]:
        start_s, half_s = runs[0].first[0] if runs else 0.0, self._window_s / 2
        for before, run, after in zip([None, *runs], runs, [*runs[1:], None], strict=False):
            end_s = next_s = run.last[1]
            if after and not self._is_joined(run, after):
                next_s = after.first[0]
            elif after and run.label == UNOBSERVED:
                end_s = next_s = after.first[0]
            elif after and after.label != UNOBSERVED:
                low_s, high_s = (max(each, start_s) for each in self._range_of_edge(run, after))
                around = max(low_s - half_s, start_s), max(min(high_s + half_s, after.last[0]), high_s)
                edge = find_edge(self._series, around[0], low_s, high_s, around[1])
                end_s = next_s = edge.at_s
                # Where like workloads meet, a window can go to the one that fills none of it.
                more_s = self._hop_s / 2 * (not edge.is_decisive)
                doubts[after.label if after.is_match is not False else UNEXPLAINED].append(
                    (edge.low_s - more_s, edge.at_s)
                )
                doubts[run.label if run.is_match is not False else UNEXPLAINED].append(
                    (edge.at_s, edge.high_s + more_s)
                )
            end_s, next_s = max(end_s, start_s), max(next_s, start_s)
            if run.is_match and run.count * self._hop_s <= self._window_s and (other := before or after):
                doubts[other.label if other.is_match else run.label].append((start_s, end_s))  # all overlap one moment
            if run.rival == UNEXPLAINED:
                doubts[UNEXPLAINED].append((start_s, end_s))
            yield Span(start_s, end_s, run.label, run.workload, is_judged=run.label != UNOBSERVED)
            if next_s > end_s:
                yield Span(end_s, next_s, UNOBSERVED, is_judged=False)
            start_s = next_s

    def _range_of_edge(self, run: _Run, after: _Run) -> Interval:
        """A window that matches holds little else, and one that does not may hold little but the enrolled work."""
        early_s, late_s = run.last[1] - self._window_s / 2, after.first[0] + self._window_s / 2
        if run.is_match and after.is_match is False:
            return early_s, after.first[1]
        if run.is_match is False and after.is_match:
            return run.last[0], late_s
        return min(after.first[0], early_s), max(run.last[1], late_s)

    def _with_power(self, span: Span) -> Span:
        energy_j = self._series.energy_j(*span[:2]) if self._series and span.label != UNOBSERVED else None
        return span if energy_j is None else span._replace(power_w=energy_j / span.seconds)


def _doubted(span: Span, rival: str) -> Span:
    return span if rival == span.label or span.label == UNOBSERVED else span._replace(rival=rival)
