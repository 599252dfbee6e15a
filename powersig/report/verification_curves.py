"""A report's curves: enrolled and observed work side by side, and each GPU's power and scores over time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from powersig.audit.reference.contents import Enrolled, Reference
from powersig.audit.verdict import DeviceVerdict, Excerpt, Reading, RowVerdict, Verification
from powersig.report import phrases
from powersig.report.charts import Chart, Ticks, dots, line, time_ticks, value_axis
from powersig.report.verification_findings import Group, Occurrence
from powersig.report.verification_map import Map, worst_devices
from powersig.trace import Floats, Sensor

_MOST_COMPARISONS = 3
_MOST_TIMELINES = 16
_POINTS = 500
_NARROW = 0.8  # curves that stay above this share of their peak would look flat on an axis from zero
_ALIKE = 0.2  # curves whose means and deviations are this near each other are drawn once


@dataclass(frozen=True)
class Comparison:
    """One finding's work beside the nearest enrolled work, on the same axes. Older references have no `enrolled`."""

    occurrence: Occurrence
    workload: str | None
    observed: Chart
    enrolled: Chart | None
    means: tuple[str, ...]


@dataclass(frozen=True)
class Timeline:
    device: DeviceVerdict
    power: Chart | None
    scores: Chart | None


def compare(group: Group, reference: Reference | None, sensor: Sensor) -> list[Comparison]:
    """The longest of a group's findings, and the longest of those that differ from it."""
    workloads = {each.name: each for each in reference.workloads} if reference else {}
    drawn, comparisons = list[tuple[float, float]](), list[Comparison]()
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
            comparisons.append(_side_by_side(each, excerpt, workloads.get(nearest or ""), unit))
            drawn.append(look)
        if len(drawn) == _MOST_COMPARISONS:
            break
    return comparisons


def _unit(row: RowVerdict) -> str:
    return f" {phrases.short(row.course.unit, 8) or 'W'}"


def _relative(values: Floats) -> Floats:
    return np.asarray(100 * values / (values.mean() or 1))


def _side_by_side(each: Occurrence, excerpt: Excerpt, enrolled: Enrolled | None, unit: str | None) -> Comparison:
    """With no `unit`, each side is in percent of its own mean."""
    sides = [(excerpt.step_s, np.array(excerpt.values))]
    if enrolled and len(enrolled.excerpt) > 1 and enrolled.excerpt_step_s > 0:
        sides.append((enrolled.excerpt_step_s, np.array(enrolled.excerpt)))
    length_s = min(step_s * len(values) for step_s, values in sides)
    sides = [(step_s, values[: max(round(length_s / step_s), 1)]) for step_s, values in sides]
    sides = [(step_s, values if unit else _relative(values)) for step_s, values in sides]
    both = np.concatenate([values for _, values in sides])
    least, most = float(both.min()), float(both.max())
    low, high, y_ticks = value_axis(least if _NARROW * most < least < most else min(least, 0), most, unit or "%", 4)
    charts = [
        Chart(
            [(style, line((np.arange(len(values)) + 0.5) * step_s / length_s, (values - low) / (high - low)))],
            time_ticks(length_s, None, 4),
            y_ticks,
        )
        for style, (step_s, values) in zip(("observed", "enrolled"), sides, strict=False)
    ]
    means = tuple(f"{phrases.amount(float(values.mean()))}{unit}" for _, values in sides if unit)
    return Comparison(each, enrolled.name if enrolled else None, charts[0], charts[1] if charts[1:] else None, means)


def draw_timelines(result: Verification, drawn: Map, sensor: Sensor) -> Iterator[Timeline]:
    """All GPUs share their axes."""
    devices = worst_devices(result, _MOST_TIMELINES)
    rows = [[row for row in result.rows if row.device == device.device] for device in devices]
    powers = [_power(own, drawn.length_s) for own in rows]
    known = np.concatenate([[0.0], *(each[np.isfinite(each)] for each in powers)])
    units = {_unit(row) for own in rows for row in own}
    unit = units.pop() if sensor == "meter" and len(units) == 1 else ""
    low, high, power_ticks = value_axis(float(known.min()), float(known.max()), unit, 2)
    scale = _ScoreScale([each.distance for own in rows for row in own for each in row.readings if each.distance])
    across, ticks = (np.arange(_POINTS) + 0.5) / _POINTS, drawn.ticks(5)
    for device, own, power in zip(devices, rows, powers, strict=True):
        curve, scores = line(across, (power - low) / (high - low)), list(_scores(own, drawn.length_s, scale))
        limit = [("limit", line(np.array([0, 1.0]), scale.heights(np.ones(2))))] * scale.is_distance
        if curve or scores:
            yield Timeline(
                device,
                Chart([("enrolled", curve)], ticks, power_ticks) if curve else None,
                Chart([*limit, *scores], ticks, scale.ticks) if scores else None,
            )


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


class _ScoreScale:
    """Distances to a reference lie on a logarithmic axis. Without any, the score is the probability of training."""

    def __init__(self, distances: Sequence[float]) -> None:
        self.is_distance = bool(distances)
        self._decades = math.ceil(math.log10(min(max([*distances, 10]), 1e6)))
        top = f"{10**self._decades:,}"
        self.ticks: Ticks = [(0, "1"), (100, "0")]
        if self.is_distance:
            self.ticks = [(0, top), (100 * self._decades / (self._decades + 1), "limit")]

    def heights(self, scores: Floats) -> Floats:
        return (np.log10(np.maximum(scores, 0.1)) + 1) / (self._decades + 1) if self.is_distance else scores


def _scores(rows: Sequence[RowVerdict], length_s: float, scale: _ScoreScale) -> Iterator[tuple[str, str]]:
    """The worst window at each point, by its state."""
    worst: dict[tuple[str, int], Reading] = {}
    for row in rows:
        for each in row.readings:
            place = math.floor((row.offset_s + (each.start_s + each.end_s) / 2) / length_s * _POINTS)
            if 0 <= place < _POINTS and each.score >= worst.get((each.state, place), each).score:
                worst[each.state, place] = each
    for state in ("unjudged", "agrees", "disagrees"):
        if own := [(place, each.score) for (kind, place), each in worst.items() if kind == state]:
            places, scores = np.array(own).T
            yield f"dots {state}", dots((places + 0.5) / _POINTS, scale.heights(scores))
