"""Follow the phases through a recording of any length, one window at a time."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from powersig.dsp.front_end import Window
from powersig.dsp.spectrum import FRAME_S
from powersig.features.cadence import wander_of
from powersig.features.envelope import relative_envelope
from powersig.features.segmentation import PhaseName, StepMark, Stretch, segment
from powersig.trace import Evidence, Floats

MAX_LISTED = 10_000
_SHOWN_S = 10.0


@dataclass(frozen=True)
class StepPeriod:
    """The median of `count` steps, and their wander: a robust standard deviation as a share of the median."""

    period_s: float
    wander: float
    count: int
    mark: StepMark


@dataclass(frozen=True)
class Passes:
    """Medians over the windows in which the passes were told apart: a layer's time in each, and the layers in one."""

    forward_layer_s: float
    backward_layer_s: float
    layers: int


@dataclass(frozen=True)
class Phases:
    """The steps and stretches of a recording. `step` and `passes` are None where none were found.

    `seconds` sums each phase over the `examined_s` that were healthy; the rest of that time was steady. `stretches`
    lists the first 10,000 of `stretch_count`. `opening` holds the times and the envelope of the first 10 s, to draw.
    """

    source: str
    evidence: Evidence
    examined_s: float
    step: StepPeriod | None
    passes: Passes | None
    seconds: Mapping[PhaseName, float]
    stretch_count: int
    stretches: tuple[Stretch, ...]
    warnings: tuple[str, ...]
    opening: tuple[Floats, Floats] = field(repr=False, compare=False)


class PhaseTrack:
    """Gathers what overlapping windows show. Values are tallied on a grid, so memory does not grow with length."""

    def __init__(self) -> None:
        self.examined_s = 0.0
        self._seconds: dict[PhaseName, float] = {}
        self._listed: list[Stretch] = []
        self._last: Stretch | None = None
        self._count = 0
        self._steps: dict[StepMark, Counter[float]] = {}
        self._passes: tuple[Counter[float], ...] = (Counter(), Counter(), Counter())
        self._opening: list[Floats] = []

    def follow(self, windows: Iterable[Window]) -> None:
        """Take healthy windows in order."""
        for window, start_s, end_s in _shares(windows):
            found, origin_s = segment(window), window.start_s
            if self.examined_s < _SHOWN_S:
                envelope = relative_envelope(window)
                times_s = origin_s + (np.arange(len(envelope)) + 0.5) * FRAME_S
                shown = (times_s >= start_s) & (times_s < min(end_s, start_s + _SHOWN_S - self.examined_s))
                self._opening.append(np.array([times_s[shown], envelope[shown]]))
            self.examined_s += end_s - start_s
            for each in found.stretches:
                first_s, last_s = max(origin_s + each.start_s, start_s), min(origin_s + each.end_s, end_s)
                if last_s - first_s > FRAME_S / 100:
                    self._add(Stretch(each.phase, round(first_s, 6), round(last_s, 6)))
            for first_s, last_s in found.cadence.steps_s if found.cadence.is_regular else ():
                if start_s <= origin_s + (first_s + last_s) / 2 < end_s:
                    self._steps.setdefault(found.mark, Counter())[round(last_s - first_s, 3)] += 1
            if (rhythm := found.rhythm).backward is not None:
                values = (round(rhythm.forward_s, 5), round(rhythm.backward_s, 5), round(rhythm.layers))
                for tally, value in zip(self._passes, values, strict=True):
                    tally[value] += 1

    def _add(self, stretch: Stretch) -> None:
        self._seconds[stretch.phase] = self._seconds.get(stretch.phase, 0) + stretch.end_s - stretch.start_s
        last = self._last
        if last and last.phase == stretch.phase and stretch.start_s - last.end_s < FRAME_S:
            stretch = Stretch(last.phase, last.start_s, stretch.end_s)
        else:
            self._count += 1
        if self._count <= MAX_LISTED:
            self._listed[self._count - 1 :] = [stretch]
        self._last = stretch

    def result(self, source: str, evidence: Evidence, warnings: Iterable[str]) -> Phases:
        """Sum up. At least one window must have been followed."""
        step = passes = None
        if self._steps:
            # Steps that were counted by different marks may be different things, so the longest-lived mark decides.
            mark, tally = max(self._steps.items(), key=lambda item: sum(s * n for s, n in item[1].items()))
            quartiles = _quartiles(tally)
            step = StepPeriod(quartiles[1], wander_of(quartiles), tally.total(), mark)
        if self._passes[0]:
            forward_s, backward_s, layers = (_quartiles(tally)[1] for tally in self._passes)
            passes = Passes(forward_s, backward_s, round(layers))
        times_s, envelope = np.concatenate(self._opening, axis=1)
        seconds = {phase: round(total_s, 6) for phase, total_s in self._seconds.items()}
        listed = tuple(self._listed)
        examined_s = round(self.examined_s, 6)
        return Phases(
            source, evidence, examined_s, step, passes, seconds, self._count, listed, (*warnings,), (times_s, envelope)
        )


def _shares(windows: Iterable[Window]) -> Iterator[tuple[Window, float, float]]:
    """Give each window the time that it answers for. Overlaps are split in half, away from the ends' blur."""
    held: Window | None = None
    start_s = 0.0
    for window in windows:
        next_s = window.start_s
        if held is not None:
            next_s = max(next_s, (window.start_s + held.end_s) / 2)
            yield held, start_s, min(next_s, held.end_s)
        held, start_s = window, next_s
    if held is not None:
        yield held, start_s, held.end_s


def _quartiles(tally: Counter[float]) -> list[float]:
    """The linearly interpolated quartiles of values that are given with their counts."""
    values = sorted(tally)
    ends = np.cumsum([tally[value] for value in values])
    ranks = np.array([0.25, 0.5, 0.75]) * (ends[-1] - 1)
    below, above = (np.array(values)[ends.searchsorted(each(ranks), side="right")] for each in (np.floor, np.ceil))
    return [round(float(value), 7) for value in below + (above - below) * (ranks % 1)]
