"""The geometry of charts that a template draws as SVG. They stay sharp in print, and their labels stay text."""

import math
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import groupby

import numpy as np

from powersig.audit.node.timeline import Clock
from powersig.report import phrases
from powersig.trace import Floats

Ticks = list[tuple[float, str]]
"""Places in percent of an axis, from the left or from the top, with their labels."""

_DAY_S = 86400
_STEPS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, _DAY_S)


@dataclass(frozen=True)
class Chart:
    """`paths` holds a style and the data of each path, in a box of 1000 by 100."""

    paths: list[tuple[str, str]]
    x_ticks: Ticks
    y_ticks: Ticks


def round_step(least: float) -> float:
    """The smallest of 1, 2 or 5 times a power of ten that is no less."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(each * power for each in (1, 2, 5, 10) if each * power >= least * (1 - 1e-9))


def value_axis(lowest: float, highest: float, unit: str, most: int) -> tuple[float, float, Ticks]:
    """An axis with round ends."""
    step = round_step((highest - lowest or 1) / most)
    first = math.floor(lowest / step)
    last = max(math.ceil(highest / step), first + 1)
    ticks = [(100 * (last - n) / (last - first), f"{n * step:,g}{unit}") for n in range(first, last + 1)]
    return first * step, last * step, ticks


def time_ticks(length_s: float, clock: Clock | None, most: int) -> Ticks:
    """At round times of the calendar, or else at round times from the start."""
    least_s = length_s / most
    step_s = next((each for each in _STEPS_S if each >= least_s), 0) or _DAY_S * round_step(least_s / _DAY_S)
    origin_s = clock.origin_s if clock else 0.0
    times_s = [n * step_s for n in range(math.ceil(origin_s / step_s), math.floor((origin_s + length_s) / step_s) + 1)]
    labels = (_date_label(each, step_s) if clock else phrases.duration(each) for each in times_s)
    return [(round(100 * (each - origin_s) / length_s, 2), label) for each, label in zip(times_s, labels, strict=True)]


def _date_label(time_s: float, step_s: float) -> str:
    at = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(seconds=time_s)
    if time_s % _DAY_S == 0:
        return f"{at.day} {at:%b}" + f" {at.year}" * (step_s >= 50 * _DAY_S)
    return f"{at:%H:%M:%S}" if step_s < 60 else f"{at:%H:%M}"


def line(across: Floats, heights: Floats) -> str:
    """A path through points given as shares of the box. It breaks where a height is NaN."""
    runs = (list(run) for is_drawn, run in groupby(_points(across, heights), key=bool) if is_drawn)
    return "".join(f"M{' '.join(run)}h0" for run in runs)


def dots(across: Floats, heights: Floats) -> str:
    return "".join(f"M{point}h0" for point in dict.fromkeys(_points(across, heights)) if point)


def _points(across: Floats, heights: Floats) -> list[str]:
    pairs = zip((1000 * across).tolist(), (100 - 100 * np.clip(heights, 0, 1)).tolist(), strict=True)
    return [f"{x:.0f},{y:.1f}" if y == y else "" for x, y in pairs]
