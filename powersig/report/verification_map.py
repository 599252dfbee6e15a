"""The map of GPUs by time. Its size does not grow with the length of the audit."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from powersig.audit.node.timeline import Clock
from powersig.audit.spans import UNOBSERVED, Interval
from powersig.audit.verdict import DeviceVerdict, Verification, severity
from powersig.report import phrases
from powersig.report.charts import Ticks, time_ticks
from powersig.report.verification_findings import Group
from powersig.report.verification_kinds import MISSING

_CELLS = 800
_MOST_LANES = 64
_LEAST_CELLS = {"doubt": 2, "missing": 2, "against": 3}  # in the order of painting, so that the worst stays on top
_LEGEND = {
    **{label: f"{phrases.LABEL_WORDS[label]}, as declared" for label in ("inference", "training", "non-ai", "idle")},
    "against": "Breaks the claim",
    "doubt": "Neither cleared nor accused",
    "stray": "Not cleared, but no finding",
    "missing": "No usable readings",
}
_STATES = list(_LEGEND)


@dataclass(frozen=True)
class Lane:
    """`bars` holds the start and width of each stretch in percent, and its state. `observed` is a share of the time."""

    device: DeviceVerdict
    bars: list[tuple[float, float, str]]
    observed: float


@dataclass(frozen=True)
class Map:
    lanes: list[Lane]
    length_s: float
    clock: Clock | None
    legend: dict[str, str]

    def ticks(self, most: int) -> Ticks:
        return time_ticks(self.length_s, self.clock, most)


def draw_map(result: Verification, groups: Sequence[Group]) -> Map | None:
    """Each cell shows what filled most of it, unless a finding touches it."""
    ends_s = (device.activity[-1].end_s for device in result.devices if device.activity)
    if (length_s := max([result.period.end_s, *ends_s])) <= 0:
        return None
    marks = defaultdict[tuple[str | None, str], list[Interval]](list)
    for group in (group for group in groups if group.verdict != "consistent"):
        state = "against" if group.verdict == "violation" else "missing" if group.wording is MISSING else "doubt"
        for each in (each for each in group.occurrences if each.interval):
            marks[each.row.device if each.row else each.finding.device, state].append(each.interval or (0, 0))
    lanes = []
    for device in worst_devices(result, _MOST_LANES):
        cells = _mostly(device, result.declaration["labels"], _CELLS / length_s)
        for state, least in _LEAST_CELLS.items():
            for start_s, end_s in marks[device.device, state]:
                if end_s > 0 and start_s < length_s:
                    first = min(max(round(start_s / length_s * _CELLS), 0), _CELLS - least)
                    cells[first : max(round(end_s / length_s * _CELLS), first + least)] = _STATES.index(state)
        seen_s = sum(each.end_s - each.start_s for each in device.activity if each.label != UNOBSERVED)
        lanes.append(Lane(device, _bars(cells.tolist()), min(seen_s / length_s, 1.0)))
    used = {state for lane in lanes for *_, state in lane.bars}
    legend = {state: words for state, words in _LEGEND.items() if state in used}
    clock = Clock.of(result.period.start) if result.period.end else None
    return Map(lanes, length_s, clock, legend)


def worst_devices(result: Verification, most: int) -> list[DeviceVerdict]:
    """As many as there is room for, in their own order."""
    chosen = {each.device for each in sorted(result.devices, key=lambda each: -severity(each.verdict))[:most]}
    return [each for each in result.devices if each.device in chosen]


def _mostly(device: DeviceVerdict, declared: Sequence[str], cells_per_s: float) -> np.ndarray:
    filled = np.zeros((len(_STATES), _CELLS))
    for each in device.activity:
        state = each.label if each.label in declared else "missing" if each.label == UNOBSERVED else "stray"
        start, end = max(each.start_s * cells_per_s, 0), min(each.end_s * cells_per_s, _CELLS)
        for cell in range(math.floor(start), math.ceil(end)):
            filled[_STATES.index(state), cell] += min(end, cell + 1) - max(start, cell)
    filled[_STATES.index("missing")] += np.maximum(1 - filled.sum(axis=0), 0)
    return np.asarray(filled.argmax(axis=0))


def _bars(cells: list[int]) -> list[tuple[float, float, str]]:
    bars, first = [], 0
    for state, run in groupby(cells):
        width = len(list(run))
        bars.append((100 * first / _CELLS, 100 * width / _CELLS, _STATES[state]))
        first += width
    return bars
