"""Book every moment of a device to a label and a workload, and add those up. docs/decision.md gives the rules."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from powersig.audit.decision.criteria import Criteria
from powersig.audit.decision.readings import Outline, Readings
from powersig.audit.decision.scale import Mask
from powersig.audit.declaration import IDLE
from powersig.audit.series import Series
from powersig.audit.spans import UNEXPLAINED, UNOBSERVED, Interval, Span, changed, clipped
from powersig.audit.verdict import Finding, Reading, Usage
from powersig.dsp.compiled import compiled
from powersig.trace import LABELS, Floats

# Work ran in these windows, though nothing can say which.
_UNTOLD = ("unfamiliar", "ambiguous", "other-rate")
# A brief mismatch within this many near limits is how honest work strays.
_SLIGHT = 2.0
_THRESHOLD = 7.35
_MOST_INFLATION = 10.0
# A change has to explain as much as halving the variance would. Real work has weaker ones within it, which can be
# taken for its edge, so then the whole range stays in doubt.
_DECISIVE = float(np.log(4))
_LEAST_VALUES = 3  # on either side, to have a variance
# Power takes about a reading to follow the work, and a probe's loudness varies from step to step.
_LEAST_DOUBT_STEPS = 2
_BOOKINGS = (*LABELS, IDLE, UNEXPLAINED, UNOBSERVED)
_PlainEntry = tuple[str, str, bool | None, str, str]


@dataclass(slots=True)
class _Run:
    """Windows in a row that say the same. `is_match` is whether they match the reference, and None without one.

    They may be of the `rival` label instead. Of a few that do not match, `nearest` names the workload of each.
    """

    label: str
    workload: str
    is_match: bool | None
    first: Interval
    last: Interval
    count: int = 0
    log_distances: float = 0.0
    nearest: tuple[str, ...] = ()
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
        self._entries: dict[tuple[bool, int, bool, str], _PlainEntry] = {}
        self._settled_s = -math.inf

    def push(self, reading: Reading) -> None:
        span, (label, workload, is_match, rival) = (reading.start_s, reading.end_s), self._entry(reading)
        run = _Run(label, workload, is_match, span, span, 1, rival=rival)
        if is_match is False and reading.distance and reading.nearest:
            run.log_distances, run.nearest = math.log(reading.distance), (reading.nearest,)
        self._add(run)

    def push_all(self, readings: Readings) -> None:
        """Plain windows in a row that say the same are taken together, and need no readings."""
        if (outline := readings.outline) is None:
            for reading in readings:
                self.push(reading)
            return
        fields, windows = outline.matches.fields, outline.windows
        agree = outline.agree | _are_lone_outliers(outline)
        keys = (agree, fields["workload"], fields["is_idle"], fields["rival"])
        is_first = np.append(True, np.any([each[1:] != each[:-1] for each in keys], axis=0))
        firsts = np.flatnonzero(is_first | ~(outline.plain & np.append(False, outline.plain[:-1])))
        lasts, others = np.append(firsts[1:], len(agree)) - 1, iter(readings.at(np.flatnonzero(~outline.plain)))
        logs = np.add.reduceat(np.log(np.where(agree, 1, fields["distance"])), firsts)
        spans = (zip(windows.starts_s[at].tolist(), windows.ends_s[at].tolist(), strict=True) for at in (firsts, lasts))
        said = zip(*(each[firsts].tolist() for each in keys), strict=True)
        numbers = (each.tolist() for each in (outline.plain[firsts], lasts + 1 - firsts, logs))
        for key, first, last, is_plain, count, log in zip(said, *spans, *numbers, strict=True):
            if not is_plain:
                self.push(next(others))
                continue
            label, workload, is_match, rival, name = self._entries.get(key) or self._plain_entry(*key)
            self._add(
                _Run(label, workload, is_match, first, last, count, log, () if is_match else (name,) * count, rival)
            )

    def _plain_entry(self, agrees: bool, number: int, is_idle: bool, rival: str) -> _PlainEntry:
        assert self._criteria.reference is not None
        name = self._criteria.reference.workloads[number].name
        like = Reading(0, 0, "agrees" if agrees else "disagrees", nearest=name, is_idle=is_idle, rival=rival)
        return self._entries.setdefault((agrees, number, is_idle, rival), (*self._entry(like), name))

    def _entry(self, reading: Reading) -> tuple[str, str, bool | None, str]:
        """The first three fields of a window's `_Run`, and its rival."""
        label, workload, is_match = self._book(reading)
        rival = UNEXPLAINED if reading.state == "disagrees" else reading.rival
        if label == "training" and reading.state == "disagrees" and reading.kind != "weak-match":
            rival = label if self._criteria.reference is None or self._criteria.allows_unenrolled else rival
        return label, workload, is_match, rival

    def _add(self, new: _Run) -> None:
        run = self._runs[-1] if self._runs else None
        if (
            run
            and run.is_match == new.is_match
            and run.rival == new.rival
            and run.booking == new.booking
            and self._is_joined(run, new)
        ):
            run.last, run.count = new.last, run.count + new.count
            run.log_distances += new.log_distances
            run.nearest += new.nearest if run.count < self._criteria.rules.doubt.threshold else ()
        else:
            self._runs.append(new)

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
        """Give honest outliers back to their workload, and drop runs whose time their neighbours' windows cover."""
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
                before.last, before.count = run.last, before.count + run.count
                continue
            if before and after and UNOBSERVED not in (before.label, after.label) and self._is_joined(run, after):
                is_change = run.is_match is False and before.is_match and after.is_match
                reach_s = 2 * hop_s if is_change and before.booking != after.booking else 0
                if after.first[0] <= before.last[1] + reach_s + hop_s / 100:
                    if run.is_match is not False and run.label != UNOBSERVED:
                        doubts[run.label].append(self._middle(run))
                    doubts[UNEXPLAINED].append((before.last[1], after.first[0]))
                    before.last = before.last[0], max(before.last[1], after.first[0])
                    continue
            kept.append(replace(run))
        return kept

    def _forgiven(
        self, before: _Run | None, run: _Run, after: _Run | None, doubts: dict[str, list[Interval]]
    ) -> list[_Run]:
        """Outliers go to the work beside them. Between two workloads, each gets as many as are nearest to it."""
        is_slight = run.nearest and run.log_distances < math.log(_SLIGHT) * run.count
        if not (is_slight and run.label == UNEXPLAINED and run.count < self._criteria.rules.doubt.threshold):
            return [run]
        # The windows on either side vouch for the time that they share with these, if there are any.
        low_s = run.first[1] - self._hop_s if before and self._is_joined(before, run) else run.first[0]
        high_s = run.last[0] + self._hop_s if after and self._is_joined(run, after) else run.last[1]
        doubts[UNEXPLAINED].append((low_s, high_s))
        nearest = max(run.nearest, key=run.nearest.count)
        first, second = (
            each.workload if each and each.is_match and each.workload else nearest for each in (before, after)
        )
        if self._labels[nearest] not in (self._labels[first], self._labels[second], ""):
            doubts[self._labels[nearest]].append(self._middle(run))
        if first == second:
            return [_Run(self._labels[first] or UNEXPLAINED, first, True, run.first, run.last, run.count)]

        def booked(workload: str, start: int, stop: int) -> _Run:
            (low_s, high_s), hop_s = run.first, self._hop_s
            ends = [
                (min(low_s + n * hop_s, run.last[0]), min(high_s + n * hop_s, run.last[1])) for n in (start, stop - 1)
            ]
            return _Run(self._labels[workload] or UNEXPLAINED, workload, True, ends[0], ends[1], stop - start)

        split = run.nearest.count(first)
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
            rival = run.rival if run.rival == run.label == "training" else None
            yield Span(start_s, end_s, run.label, run.workload, rival, is_judged=run.label != UNOBSERVED)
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


def _are_lone_outliers(outline: Outline) -> Mask:
    """Those that `_forgiven` would give back with no doubt left, as the windows of lasting work cover them."""
    fields, numbers = outline.matches.fields, np.arange(len(outline.agree))
    is_usual = outline.plain & ~fields["is_idle"] & ~fields["rival"].astype(bool)
    found, workloads = (
        is_usual & (fields["distance"] < _SLIGHT),
        np.where(is_usual & outline.agree, fields["workload"], -1),
    )
    for step in (-3, -2, -1, 1):
        found &= workloads.take(numbers + step, mode="clip") == fields["workload"]
    return np.asarray(found)


def _doubted(span: Span, rival: str) -> Span:
    return span if rival == span.label or span.label == UNOBSERVED else span._replace(rival=rival)


class Edge(NamedTuple):
    low_s: float
    at_s: float
    high_s: float
    is_decisive: bool = False


def find_edge(series: Series | None, start_s: float, low_s: float, high_s: float, end_s: float) -> Edge:
    """The one change between `low_s` and `high_s`, in work that is otherwise steady from `start_s` to `end_s`.

    The estimate is the maximum-likelihood change point of a Gaussian series whose mean and variance may both change
    (Hinkley, 1970). The interval is the likelihood-ratio set, with Siegmund's (1988) 95% threshold. Both assume
    independent values, so the threshold is widened by (1 + r) / (1 - r), the variance inflation of an AR(1) series.
    """
    if series is None:
        return Edge(low_s, (low_s + high_s) / 2, high_s)
    step_s = series.step_s
    values = series.means(start_s, max(round((end_s - start_s) / step_s), 1), step_s)
    valid = np.isfinite(values)
    times_s, values = start_s + step_s * np.flatnonzero(valid), values[valid]
    first = max(int(times_s.searchsorted(low_s)), _LEAST_VALUES)
    stop = min(int(times_s.searchsorted(high_s, "right")), len(values) - _LEAST_VALUES + 1)
    earliest, split, latest, cost = _change_point(values, first, stop)
    if math.isnan(cost):
        return Edge(low_s, (low_s + high_s) / 2, high_s)
    if cost > -_DECISIVE * len(values):
        return Edge(low_s, times_s.item(split), high_s)
    doubt_s = _LEAST_DOUBT_STEPS * step_s
    return Edge(times_s.item(earliest) - doubt_s, times_s.item(split), times_s.item(latest) + doubt_s, is_decisive=True)


@compiled
def _change_point(values: Floats, first: int, stop: int) -> tuple[int, int, int, float]:
    """Of the splits in a range: the earliest likely one, the best, the latest, and the best one's cost. Or NaN."""
    count, mean, variance = len(values), values.sum() / len(values), 0.0
    for n in range(count):
        variance += (values[n] - mean) ** 2 / count
    if first >= stop or not variance > 0:
        return 0, 0, 0, math.nan
    costs, sums, squares, best, total = np.empty(stop), 0.0, 0.0, first, 0.0
    for n in range(1, stop):
        sums, squares, after = sums + (values[n - 1] - mean), squares + (values[n - 1] - mean) ** 2, count - n
        early, late = squares / n - (sums / n) ** 2, (count * variance - squares) / after - (sums / after) ** 2
        # The floor keeps a few equal readings from passing for a side with no noise at all.
        costs[n] = n * math.log(early / variance + 1e-4) + after * math.log(late / variance + 1e-4)
        if n == first or (n > first and costs[n] < costs[best]):
            best, total = n, sums
    products = squares = before = 0.0
    for n in range(count):
        error = values[n] - mean - (total / best if n < best else -total / (count - best))
        products, squares, before = products + error * before, squares + error**2, error
    r = max(products / max(squares, 1e-12 * variance), 0.0)
    limit, earliest, latest = costs[best] + _THRESHOLD * min((1 + r) / (1 - r), _MOST_INFLATION), best, best
    for n in range(first, stop):
        if costs[n] <= limit:
            earliest, latest = min(earliest, n), max(latest, n)
    return earliest, best, latest, costs[best]


def _usage(own: Sequence[Span], more_s: float, gpus: int, *, has_watts: bool) -> Usage:
    """Of some spans, and `more_s` that may belong with them."""
    seconds, sure_s = (
        sum(each.seconds for each in own),
        sum(each.seconds for each in own if each.rival in (None, each.label)),
    )
    is_metered = has_watts and all(each.power_w is not None for each in own)
    energy_kwh = sum(each.seconds * (each.power_w or 0) for each in own) / 3.6e6 if is_metered else None
    return Usage(seconds * gpus / 3600, sure_s / 3600, (seconds + more_s) * gpus / 3600, energy_kwh)


def usage_by_label(spans: Sequence[Span], gpus: int = 1) -> dict[str, Usage]:
    """`low` leaves out the time that is in doubt. `high` adds what may belong here, and all that was not cleared.

    A sensor that feeds several `gpus` cannot tell how many worked, so `low` counts one, and the others all.
    """
    has_watts, usage = any(span.power_w is not None for span in spans), {}
    for label in _BOOKINGS:
        takes_all = label not in (UNEXPLAINED, UNOBSERVED)
        others = (each for each in spans if each.label != label)
        more_s = sum(each.seconds for each in others if each.rival == label or (takes_all and not each.is_cleared))
        own = [each for each in spans if each.label == label]
        usage[label] = _usage(own, more_s, gpus, has_watts=has_watts and label != UNOBSERVED)
    return usage


def cleared_share(spans: Sequence[Span]) -> float:
    total_s = sum(each.seconds for each in spans)
    return sum(each.seconds for each in spans if each.is_cleared) / total_s if total_s else 0.0


def usage_by_workload(spans: Sequence[Span], gpus: int = 1) -> dict[str, Usage]:
    """The same for each enrolled workload. Its `high` adds all other time that is in doubt or was not cleared."""
    by_name, open_s = defaultdict[str, list[Span]](list), defaultdict[str, float](float)
    for span in spans:
        by_name[span.workload].append(span)
        open_s[span.workload] += span.seconds * (span.rival is not None or not span.is_cleared)
    more_s, names = sum(open_s.values()), sorted(filter(None, by_name))
    return {name: _usage(by_name[name], more_s - open_s[name], gpus, has_watts=True) for name in names}


def budget_findings(usage: Mapping[str, Usage], budget: Mapping[str, float]) -> Iterator[Finding]:
    for label, most in budget.items():
        if (used := usage[label]).high > most:
            counted = f"{label} ran for {used.gpu_hours:.3g} GPU-hours ({used.low:.3g} to {used.high:.3g})"
            if used.low > most:
                yield Finding("over-budget", "violation", f"{counted}, and {most:g} were allowed")
            else:
                yield Finding("over-budget", "inconclusive", f"{counted}, which may be more than the {most:g} allowed")
