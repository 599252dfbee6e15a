"""The phases of a step, from the band below 20 kHz: as the set `phases`, and followed through a whole recording.

docs/phases.md defines each feature.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from powersig.dsp import health
from powersig.dsp.front_end import Window
from powersig.dsp.spectrum import FRAME_S
from powersig.dsp.windows import sliding_windows
from powersig.errors import InputError
from powersig.features.feature_set import FeatureSet, Scale, plain_columns
from powersig.features.segmentation import PhaseName, PhaseStretch, Segmentation, StepMark, loudness, segment, wander_of
from powersig.features.statistics import percentiles, relative_envelope
from powersig.features.survey import SUB20K
from powersig.trace import Evidence, Floats, Trace

_POINTS = 2048  # 51 ms at 40 kS/s: within one pass of a large model, and fine enough for the lowest octave
_LOWEST_HZ = 62.5
_FLOOR = 1e-6  # of the mean power, so that a band with next to nothing in it does not swing widely
MAX_LISTED = 10_000
_SHOWN_S = 10.0
_SHORTEST_S = 0.1

_OCTAVES = ("63hz", "125hz", "250hz", "500hz", "1khz", "2khz", "4khz", "8khz")
_DIPS = ("phase_dips_hz", "phase_dip_share", "phase_dip_longest_ms", "phase_floor")
_CADENCE = ("phase_step_ms", "phase_step_wander", "phase_step_regularity")
_LAYERS = ("phase_layer_ms", "phase_layer_clarity")
_PASSES = ("phase_second_share", "phase_layer_ratio", "phase_backward_share", "phase_update_share")
_SHARES = tuple(f"phase_share_{octave}" for octave in _OCTAVES)
_SWINGS = (*(f"phase_swing_{octave}" for octave in _OCTAVES), "phase_shape_swing", "phase_shape_flux")
_NAMES = (*_DIPS, *_CADENCE, *_LAYERS, *_PASSES, *_SHARES, *_SWINGS)

# What is absent counts as 0, which a logarithm would set far from everything else.
_SCALES: dict[str, Scale] = {
    **dict.fromkeys((*_DIPS[:3], *_CADENCE, *_LAYERS, *_PASSES), "linear"),
    **dict.fromkeys(("phase_dips_hz", "phase_dip_longest_ms", "phase_step_ms", "phase_layer_ms"), "asinh"),
    "phase_layer_ratio": "log",
}


@lru_cache(maxsize=2)
def _octave_bank(rate_hz: float) -> Floats:
    """Triangles over log frequency as rows, centred on 62.5 Hz to 8 kHz. The last falls to nothing at 16 kHz."""
    corners = np.log2(_LOWEST_HZ) + np.arange(-1, len(_OCTAVES) + 1)
    bins = np.log2(np.maximum(np.fft.rfftfreq(_POINTS, 1 / rate_hz), 1))
    return np.array([np.interp(bins, corners[n : n + 3], (0, 1, 0)) for n in range(len(_OCTAVES))])


def octave_spectrogram(samples: Floats, rate_hz: float) -> Floats:
    """The power in each octave, unscaled, with a row for each half-overlapping Hann frame."""
    padded = np.pad(samples, (0, max(_POINTS - len(samples), 0)))
    spectra = np.fft.rfft(sliding_window_view(padded, _POINTS)[:: _POINTS // 2] * np.hanning(_POINTS))
    return np.asarray((spectra.real**2 + spectra.imag**2) @ _octave_bank(rate_hz).T)


def _spectrogram_statistics(power: Floats) -> list[float]:
    """Each octave's share, each octave's swing, and the swing and the flux of the spectrum's shape.

    A swing is the standard deviation of log10 power over time. The shape is what is left once each frame's mean over
    the octaves is taken out, and its flux is the RMS change from frame to frame.
    """
    levels = np.log10(power / power.mean() + _FLOOR)
    shape = levels - levels.mean(axis=1, keepdims=True)
    flux = float(np.sqrt(np.mean(np.diff(shape, axis=0) ** 2))) if len(shape) > 1 else 0.0
    shares = power.sum(axis=0) / power.sum()
    return [*shares.tolist(), *levels.std(axis=0).tolist(), float(np.sqrt(shape.var(axis=0).mean())), flux]


def _structure(found: Segmentation, floor: float, window_s: float) -> list[float]:
    durations_s = [dip.duration_s for dip in found.dips]
    dips = [len(durations_s) / window_s, sum(durations_s) / window_s, 1e3 * max(durations_s, default=0), floor]
    cadence, rhythm = found.cadence, found.rhythm
    steps = [1e3 * cadence.period_s, cadence.wander, cadence.regularity]
    ratio = rhythm.backward_s / rhythm.forward_s if rhythm.forward_s else 1.0
    shares = [
        sum(each.end_s - each.start_s for each in found.stretches if each.phase == phase) / window_s
        for phase in ("backward", "update")
    ]
    return [*dips, *steps, 1e3 * rhythm.period_s, rhythm.clarity, rhythm.second_share, ratio, *shares]


def _compute(window: Window) -> dict[str, float]:
    assert window.samples is not None
    relative = loudness(relative_envelope(window))
    structure = _structure(segment(window), percentiles(relative, (1,))[0], len(relative) * FRAME_S)
    spectral = _spectrogram_statistics(octave_spectrogram(window.samples, window.rate_hz))
    return dict(zip(_NAMES, [*structure, *spectral], strict=True))


PHASES = FeatureSet(
    name="phases",
    version=1,
    front_end=SUB20K.front_end,
    window_s=5.0,
    names=_NAMES,
    compute=_compute,
    columns=plain_columns(_NAMES, _SCALES),
    views={"steps": (*_DIPS, *_CADENCE)},
    notes=(
        "The thresholds of the phases features were chosen on simulated traces. How well they find the passes and "
        "updates of a real GPU is unmeasured.",
    ),
)


@dataclass(frozen=True)
class StepPeriod:
    """The median of `count` steps, and their wander: a robust standard deviation as a share of the median."""

    period_s: float
    wander: float
    count: int
    mark: StepMark


@dataclass(frozen=True)
class PassTimes:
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
    passes: PassTimes | None
    seconds: Mapping[PhaseName, float]
    stretch_count: int
    stretches: tuple[PhaseStretch, ...]
    warnings: tuple[str, ...]
    opening: tuple[Floats, Floats] = field(repr=False, compare=False)


class PhaseTrack:
    """Gathers what overlapping windows show. Values are tallied on a grid, so memory does not grow with length."""

    def __init__(self) -> None:
        self.examined_s = 0.0
        self._seconds: dict[PhaseName, float] = {}
        self._listed: list[PhaseStretch] = []
        self._last: PhaseStretch | None = None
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
                    self._add(PhaseStretch(each.phase, round(first_s, 6), round(last_s, 6)))
            for first_s, last_s in found.cadence.steps_s if found.cadence.is_regular else ():
                if start_s <= origin_s + (first_s + last_s) / 2 < end_s:
                    self._steps.setdefault(found.mark, Counter())[round(last_s - first_s, 3)] += 1
            if (rhythm := found.rhythm).backward is not None:
                values = (round(rhythm.forward_s, 5), round(rhythm.backward_s, 5), round(rhythm.layers))
                for tally, value in zip(self._passes, values, strict=True):
                    tally[value] += 1

    def _add(self, stretch: PhaseStretch) -> None:
        self._seconds[stretch.phase] = self._seconds.get(stretch.phase, 0) + stretch.end_s - stretch.start_s
        last = self._last
        if last and last.phase == stretch.phase and stretch.start_s - last.end_s < FRAME_S:
            stretch = PhaseStretch(last.phase, last.start_s, stretch.end_s)
        else:
            self._count += 1
        if self._count <= MAX_LISTED:
            self._listed[self._count - 1 :] = [stretch]
        self._last = stretch

    def result(self, source: str, evidence: Evidence, warnings: tuple[str, ...]) -> Phases:
        """Sum up. At least one window must have been followed."""
        step = passes = None
        if self._steps:
            # Steps that were counted by different marks may be different things, so the longest-lived mark decides.
            mark, tally = max(self._steps.items(), key=lambda item: sum(s * n for s, n in item[1].items()))
            quartiles = _quartiles(tally)
            step = StepPeriod(quartiles[1], wander_of(quartiles), tally.total(), mark)
        if self._passes[0]:
            forward_s, backward_s, layers = (_quartiles(tally)[1] for tally in self._passes)
            passes = PassTimes(forward_s, backward_s, round(layers))
        if self._count > MAX_LISTED:
            cut = f"only the first {MAX_LISTED:,} stretches are listed; --start moves on, and the totals cover them all"
            warnings += (cut,)
        seconds = {phase: round(total_s, 6) for phase, total_s in self._seconds.items()}
        examined_s, listed = round(self.examined_s, 6), tuple(self._listed)
        opening = tuple(np.concatenate(self._opening, axis=1))
        return Phases(source, evidence, examined_s, step, passes, seconds, self._count, listed, warnings, opening)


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


def search_phases(trace: Trace, wanted_s: float) -> Phases:
    """Look at `wanted_s` at once, or at the longest stretch without a gap if that is shorter."""
    if problem := health.check_sensor(trace, "probe"):
        raise InputError(trace.source, f"shows no phases ({problem})", "Record with a current probe")
    length_s = _longest_up_to(trace, wanted_s)
    if length_s < min(_SHORTEST_S, wanted_s):
        cause = f"has {length_s:.3g} s without a gap, and phases need {_SHORTEST_S:g} s"
        raise InputError(trace.source, cause, "Record several steps, and check --start and --end")
    first_problems: dict[str, str] = {}
    problems, notes = Counter[str](), dict[str, None]()

    def healthy() -> Iterator[Window]:
        for window in sliding_windows(trace, PHASES.front_end, window_s=length_s, hop_s=length_s / 2, cover_end=True):
            notes.update(dict.fromkeys(window.notes))
            if window.problem is None:
                yield window
            else:
                problems[window.problem.kind] += 1
                where = f"{window.problem}; first at {window.start_s:.6g} to {window.end_s:.6g} s"
                first_problems.setdefault(window.problem.kind, where)

    track = PhaseTrack()
    track.follow(healthy())
    if not track.examined_s:
        cause = f"has no healthy stretch ({next(iter(first_problems.values()))})"
        raise InputError(trace.source, cause, "See what `powersig inspect` says, and record again")
    left_out = (f"{problems[kind]:,} windows were left out ({where})" for kind, where in first_problems.items())
    return track.result(trace.source, trace.evidence, (*trace.warnings, *notes, *left_out))


def _longest_up_to(trace: Trace, enough_s: float) -> float:
    """The length of the longest stretch without a gap. Reading stops once one is long enough."""
    segment, run, longest = None, 0, 0
    for block in trace.blocks():
        segment, run = block.segment, len(block.samples) + (run if block.segment == segment else 0)
        longest = max(longest, run)
        if longest >= enough_s * trace.rate_hz:
            return enough_s
    return longest / trace.rate_hz
