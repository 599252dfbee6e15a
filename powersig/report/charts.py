"""The geometry of a report's charts, which templates draw as SVG: they stay sharp in print, and labels stay text.

There are three: the map of GPUs by time, enrolled and observed work side by side, and each GPU's power and scores. None
grows with the length of the audit.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from itertools import groupby, pairwise

import numpy as np

from powersig.audit.declaration import IDLE
from powersig.audit.node.calendar import Clock
from powersig.audit.reference.contents import Enrolled, Reference
from powersig.audit.spans import UNEXPLAINED, UNOBSERVED, Interval
from powersig.audit.verdict import DeviceVerdict, Excerpt, Reading, RowVerdict, Verification, severity
from powersig.corpus.dataset import Indices
from powersig.report import phrases
from powersig.report.findings import FindingGroup, Occurrence
from powersig.trace import Floats, Sensor

Ticks = list[tuple[float, str]]
"""Places in percent of an axis, from the left or from the top, with their labels."""

_DAY_S = 86400
_STEPS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, _DAY_S)
_CELLS = 800
_MOST_ROWS = 64
_LEAST_CELLS = {"stray": 0, "doubt": 2, "missing": 2, "against": 3}  # painted in this order, with the worst on top
_STATES = ("inference", "training", "non-ai", "idle", "against", "doubt", "stray", "missing")
_MOST_COMPARISONS = 3
_MOST_TIMELINES = 16
_POINTS = 500
_NARROW = 0.8  # curves that stay above this share of their peak would look flat on an axis from zero
_OTHER_LOAD = 0.05
_ALIKE = 0.2  # curves whose means and deviations are this near each other are drawn once


@dataclass(frozen=True)
class Chart:
    """`paths` holds a style and the data of each path, in a box of 1000 by 100."""

    paths: list[tuple[str, str]]
    x_ticks: Ticks
    y_ticks: Ticks


def _round_step(least: float) -> float:
    """The smallest of 1, 2 or 5 times a power of ten that is no less."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(each * power for each in (1, 2, 5, 10) if each * power >= least * (1 - 1e-9))


def _value_axis(lowest: float, highest: float, unit: str, most: int) -> tuple[float, float, Ticks]:
    """An axis with round ends."""
    step = _round_step((highest - lowest or 1) / most)
    first = math.floor(lowest / step)
    last = max(math.ceil(highest / step), first + 1)
    ticks = [(100 * (last - n) / (last - first), f"{n * step:,g}{unit}") for n in range(first, last + 1)]
    return first * step, last * step, ticks


def _time_ticks(length_s: float, clock: Clock | None, most: int) -> Ticks:
    """At round times of the calendar, or else at round times from the start."""
    least_s = length_s / most
    step_s = next((each for each in _STEPS_S if each >= least_s), 0) or _DAY_S * _round_step(least_s / _DAY_S)
    origin_s = clock.origin_s if clock else 0.0
    times_s = [n * step_s for n in range(math.ceil(origin_s / step_s), math.floor((origin_s + length_s) / step_s) + 1)]
    labels = (_date_label(each, step_s) if clock else phrases.duration(each) for each in times_s)
    return [(round(100 * (each - origin_s) / length_s, 2), label) for each, label in zip(times_s, labels, strict=True)]


def _date_label(time_s: float, step_s: float) -> str:
    at = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(seconds=time_s)
    if time_s % _DAY_S == 0:
        return f"{at.day} {at:%b}" + f" {at.year}" * (step_s >= 50 * _DAY_S)
    return f"{at:%H:%M:%S}" if step_s < 60 else f"{at:%H:%M}"


def _line(across: Floats, heights: Floats) -> str:
    """A path through points given as shares of the box. It breaks where a height is NaN."""
    runs = (list(run) for is_drawn, run in groupby(_points(across, heights), key=bool) if is_drawn)
    return "".join(f"M{' '.join(run)}h0" for run in runs)


def _points(across: Floats, heights: Floats) -> list[str]:
    pairs = zip((1000 * across).tolist(), (100 - 100 * np.clip(heights, 0, 1)).tolist(), strict=True)
    return [f"{x:.0f},{y:.1f}" if y == y else "" for x, y in pairs]


@dataclass(frozen=True)
class MapRow:
    """`bars` holds the start and width of each stretch in percent, and its state. `observed` is a share of the time."""

    device: DeviceVerdict
    bars: list[tuple[float, float, str]]
    observed: float


@dataclass(frozen=True)
class DeviceMap:
    rows: list[MapRow]
    length_s: float
    clock: Clock | None

    def ticks(self, most: int) -> Ticks:
        return _time_ticks(self.length_s, self.clock, most)


def draw_map(result: Verification, groups: Sequence[FindingGroup]) -> DeviceMap | None:
    """Each cell shows what filled most of it, unless a finding touches it."""
    ends_s = (device.activity[-1].end_s for device in result.devices if device.activity)
    if (length_s := max([result.period.end_s, *ends_s])) <= 0:
        return None
    marks = defaultdict[tuple[str | None, str], list[Interval]](list)
    for group in (group for group in groups if group.verdict != "consistent"):
        state = "against" if group.verdict == "violation" else "missing" if group.wording.is_missing else "doubt"
        for each in (each for each in group.occurrences if each.interval):
            marks[each.row.device if each.row else each.finding.device, state].append(each.interval or (0, 0))
    for row in (row for row in result.rows if not row.course.is_bare):
        doubted = (each.later(row.offset_s) for each in row.course.spans if each.rival == UNEXPLAINED)
        marks[row.device, "stray"] += (each[:2] for each in doubted)
    rows = []
    for device in _worst_devices(result, _MOST_ROWS):
        cells = _mostly(device, (*result.declaration["labels"], IDLE), _CELLS / length_s)
        for state, least in _LEAST_CELLS.items():
            for start_s, end_s in marks[device.device, state]:
                if end_s > 0 and start_s < length_s:
                    first = min(max(round(start_s / length_s * _CELLS), 0), _CELLS - least)
                    cells[first : max(round(end_s / length_s * _CELLS), first + least)] = _STATES.index(state)
        seen_s = sum(each.end_s - each.start_s for each in device.activity if each.label != UNOBSERVED)
        runs = pairwise([*np.flatnonzero(np.diff(cells, prepend=-1)).tolist(), _CELLS])
        bars = [(100 * first / _CELLS, 100 * (stop - first) / _CELLS, _STATES[cells[first]]) for first, stop in runs]
        rows.append(MapRow(device, bars, min(seen_s / length_s, 1.0)))
    return DeviceMap(rows, length_s, Clock.of(result.period.start) if result.period.end else None)


def _worst_devices(result: Verification, most: int) -> list[DeviceVerdict]:
    """As many as there is room for, in their own order."""
    chosen = {each.device for each in sorted(result.devices, key=lambda each: -severity(each.verdict))[:most]}
    return [each for each in result.devices if each.device in chosen]


def _mostly(device: DeviceVerdict, declared: Sequence[str], cells_per_s: float) -> Indices:
    filled = np.zeros((len(_STATES), _CELLS))
    for each in device.activity:
        state = each.label if each.label in declared else "missing" if each.label == UNOBSERVED else "stray"
        start, end = max(each.start_s * cells_per_s, 0), min(each.end_s * cells_per_s, _CELLS)
        for cell in range(math.floor(start), math.ceil(end)):
            filled[_STATES.index(state), cell] += min(end, cell + 1) - max(start, cell)
    filled[_STATES.index("missing")] += np.maximum(1 - filled.sum(axis=0), 0)
    return np.asarray(filled.argmax(axis=0))


@dataclass(frozen=True)
class SideBySide:
    """A finding's work, and the nearest enrolled `workload` where the reference holds a picture of it.

    Their `charts` share their axes. A meter's have `means`, and a probe's are each in percent of their own mean.
    The one picture of a workload with several loads may be of another load than the finding quotes.
    """

    occurrence: Occurrence
    workload: str | None
    charts: list[Chart]
    means: list[str]
    is_other_load: bool = False


def compare(group: FindingGroup, reference: Reference | None, sensor: Sensor) -> list[SideBySide]:
    """The longest of a group's findings, and the longest of those that differ from it."""
    workloads = {each.name: each for each in reference.workloads} if reference else {}
    drawn, comparisons = list[tuple[float, float]](), list[SideBySide]()
    for each in group.occurrences:
        excerpt = each.row.course.excerpts.get(each.finding.start_s or 0) if each.row else None
        if each.row is None or excerpt is None or len(excerpt.values) < 2 or not each.finding.is_about_work:
            continue
        values = np.array(excerpt.values) if sensor == "meter" else _relative(np.array(excerpt.values))
        look = values.mean(), values.std()
        if not any(np.allclose(look, other, rtol=_ALIKE, atol=0) for other in drawn):
            middle_s = excerpt.start_s + excerpt.step_s * len(excerpt.values) / 2
            near = [reading for reading in each.row.readings if reading.nearest]
            nearest = min(near, key=lambda one: abs(one.start_s + one.end_s - 2 * middle_s)).nearest if near else None
            unit = _unit(each.row) if sensor == "meter" else None
            pair = _side_by_side(each, excerpt, enrolled := workloads.get(nearest or ""), unit)
            is_other = bool(unit and reference and enrolled and _is_other_load(reference, enrolled, values.mean()))
            comparisons.append(replace(pair, is_other_load=is_other))
            drawn.append(look)
        if len(drawn) == _MOST_COMPARISONS:
            break
    return comparisons


def _is_other_load(reference: Reference, enrolled: Enrolled, seen_w: float) -> bool:
    """Whether a workload's picture is unlike the quarter of its windows that are nearest to a power."""
    examples, columns = reference.signature.examples, [each.name for each in reference.signature.columns]
    if "meter_mean_w" not in columns or not enrolled.excerpt:
        return False
    own = examples.rows[examples.workload == reference.workloads.index(enrolled), columns.index("meter_mean_w")]
    levels_w = np.sinh(own)
    like_w = levels_w[np.abs(levels_w - seen_w).argsort()[: len(levels_w) // 4 + 1]]
    return bool(np.abs(like_w / np.mean(enrolled.excerpt) - 1).min(initial=math.inf) > _OTHER_LOAD)


def _unit(row: RowVerdict) -> str:
    return f" {phrases.short(row.course.unit, 8) or 'W'}"


def _relative(values: Floats) -> Floats:
    return np.asarray(100 * values / (values.mean() or 1))


def _side_by_side(each: Occurrence, excerpt: Excerpt, enrolled: Enrolled | None, unit: str | None) -> SideBySide:
    sides = [(excerpt.step_s, np.array(excerpt.values))]
    if enrolled and len(enrolled.excerpt) > 1 and enrolled.excerpt_step_s > 0:
        sides.append((enrolled.excerpt_step_s, np.array(enrolled.excerpt)))
    lengths_s = [step_s * len(values) for step_s, values in sides]
    length_s = lengths_s[0] if unit else min(lengths_s)  # a meter's finding quotes the watts of all that was observed
    sides = [(step_s, values[: max(round(length_s / step_s), 1)]) for step_s, values in sides]
    sides = [(step_s, values if unit else _relative(values)) for step_s, values in sides]
    both = np.concatenate([values for _, values in sides])
    least, most = float(both.min()), float(both.max())
    low, high, y_ticks = _value_axis(least if _NARROW * most < least < most else min(least, 0), most, unit or "%", 4)
    x_ticks, charts = _time_ticks(length_s, None, 4), []
    for style, (step_s, values) in zip(("observed", "enrolled"), sides, strict=False):
        curve = _line((np.arange(len(values)) + 0.5) * step_s / length_s, (values - low) / (high - low))
        charts.append(Chart([(style, curve)], x_ticks, y_ticks))
    means = [f"{phrases.amount(float(values.mean()))}{unit}" for _, values in sides if unit]
    return SideBySide(each, enrolled.name if enrolled else None, charts, means)


def draw_timelines(result: Verification, drawn: DeviceMap, sensor: Sensor) -> Iterator[tuple[str, Chart, Chart]]:
    """Each GPU's name, its power and its scores, if it has either. All GPUs share their axes.

    Distances to a reference lie on a logarithmic axis. Without any, the score is the probability of training.
    """
    names = [each.device for each in _worst_devices(result, _MOST_TIMELINES)]
    rows = [[row for row in result.rows if row.device == name] for name in names]
    powers = [_power(own, drawn.length_s) for own in rows]
    known = np.concatenate([[0.0], *(each[np.isfinite(each)] for each in powers)])
    units = {_unit(row) for own in rows for row in own}
    unit = units.pop() if sensor == "meter" and len(units) == 1 else ""
    low, high, power_ticks = _value_axis(float(known.min()), float(known.max()), unit, 2)
    distances = [each.distance for own in rows for row in own for each in row.readings if each.distance]
    decades, ticks = math.ceil(math.log10(min(max([*distances, 10]), 1e6))) if distances else 0, drawn.ticks(5)
    score_ticks: Ticks = [(0, f"{10**decades:,}"), (100 * decades / (decades + 1), "limit") if decades else (100, "0")]
    limit = [("limit", _line(np.array([0, 1.0]), np.full(2, 1 / (decades + 1))))] if decades else []
    for name, own, power in zip(names, rows, powers, strict=True):
        curve = _line((np.arange(_POINTS) + 0.5) / _POINTS, (power - low) / (high - low))
        dots = list(_scores(own, drawn.length_s, decades))
        if curve or dots:
            power_chart = Chart([("enrolled", curve)] if curve else [], ticks, power_ticks)
            yield name, power_chart, Chart(limit + dots if dots else [], ticks, score_ticks)


def _power(rows: Sequence[RowVerdict], length_s: float) -> Floats:
    """The mean at each point. A monitor's log has no samples, only the mean of each span."""
    power, times_s = np.full(_POINTS, np.nan), (np.arange(_POINTS) + 0.5) * length_s / _POINTS
    for row in rows:
        own_s = times_s - row.offset_s
        if (overview := row.course.overview) and overview.values:
            starts_s, values = overview.start_s + np.arange(len(overview.values)) * overview.step_s, overview.values
            ends_s = starts_s + overview.step_s
        elif spans := [span for span in row.course.spans if span.power_w is not None]:
            starts_s, ends_s, values = np.array([(span.start_s, span.end_s, span.power_w) for span in spans]).T
        else:
            continue
        places = np.maximum(np.searchsorted(starts_s, own_s, "right") - 1, 0)
        is_within = (own_s >= starts_s[places]) & (own_s < ends_s[places])
        power = np.fmax(power, np.where(is_within, np.asarray(values)[places], np.nan))
    return np.where(np.isfinite(power), power, np.nan)


def _scores(rows: Sequence[RowVerdict], length_s: float, decades: int) -> Iterator[tuple[str, str]]:
    """The worst window at each point, by its state. An axis of some `decades` above 1 begins at 0.1."""
    worst: dict[tuple[str, int], Reading] = {}
    for row in rows:
        for each in row.readings:
            place = math.floor((row.offset_s + (each.start_s + each.end_s) / 2) / length_s * _POINTS)
            if 0 <= place < _POINTS and each.score >= worst.get((each.state, place), each).score:
                worst[each.state, place] = each
    for state in ("unjudged", "agrees", "disagrees"):
        if own := [(place, each.score) for (kind, place), each in worst.items() if kind == state]:
            places, scores = np.array(own).T
            heights = (np.log10(np.maximum(scores, 0.1)) + 1) / (decades + 1) if decades else scores
            points = dict.fromkeys(_points((places + 0.5) / _POINTS, heights))
            yield f"dots {state}", "".join(f"M{point}h0" for point in points if point)
