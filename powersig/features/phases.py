"""The phases of a step, from the band below 20 kHz: as the set `phases`, and followed through a whole recording.

docs/features.md describes each feature.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, pairwise

import numpy as np

from powersig.dsp import health
from powersig.dsp.front_end import SlidingWindows, Window, relative_envelope
from powersig.dsp.inspection import Checkup
from powersig.dsp.numerics import FRAME_S, overlapping, percentiles
from powersig.errors import InputError
from powersig.features.feature_set import FeatureSet, Scale, plain_columns
from powersig.features.segmentation import PhaseName, PhaseStretch, StepMark, loudness, segment, wander_of
from powersig.features.survey import SUB20K
from powersig.trace import Evidence, Floats, Trace

_POINTS = 2048  # 51 ms at 40 kS/s: within one pass of a large model, and fine enough for the lowest octave
_LOWEST_HZ = 62.5
_FLOOR = 1e-6  # of the mean power, so that a band with next to nothing in it does not swing widely
MAX_LISTED = 10_000
_SHOWN_S = 10.0
_SHORTEST_S = 0.1
_OVERLAP = 0.2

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


def octave_spectrogram(samples: Floats, rate_hz: float) -> Floats:
    """The power in each octave, unscaled, with a row for each half-overlapping Hann frame."""
    padded = np.pad(samples, (0, max(_POINTS - len(samples), 0)))
    spectra = np.fft.rfft(overlapping(padded, _POINTS)[:: _POINTS // 2] * np.hanning(_POINTS))
    # Triangles over log frequency, centred on 62.5 Hz to 8 kHz. The last falls to nothing at 16 kHz.
    octaves = np.log2(np.maximum(np.fft.rfftfreq(_POINTS, 1 / rate_hz), 1) / _LOWEST_HZ)
    bank = np.maximum(1 - np.abs(octaves[:, np.newaxis] - np.arange(len(_OCTAVES))), 0)
    return np.asarray((spectra.real**2 + spectra.imag**2) @ bank)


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


def _compute(window: Window) -> dict[str, float]:
    assert window.samples is not None
    found, relative = segment(window), loudness(relative_envelope(window))
    cadence, rhythm, window_s = found.cadence, found.rhythm, len(relative) * FRAME_S
    dips_s = [dip.duration_s for dip in found.dips]
    (floor,) = percentiles(relative, (1,))
    values = [len(dips_s) / window_s, sum(dips_s) / window_s, 1e3 * max(dips_s, default=0), floor]
    values += [1e3 * cadence.period_s, cadence.wander, cadence.regularity, 1e3 * rhythm.period_s, rhythm.clarity]
    values += [rhythm.second_share, rhythm.backward_s / rhythm.forward_s if rhythm.forward_s else 1.0]
    for phase in ("backward", "update"):
        values.append(sum(each.end_s - each.start_s for each in found.stretches if each.phase == phase) / window_s)
    values += _spectrogram_statistics(octave_spectrogram(window.samples, window.rate_hz))
    return dict(zip(_NAMES, values, strict=True))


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


class _PhaseTrack:
    """Gathers what overlapping windows show. Values are tallied on a grid, so memory does not grow with length."""

    def __init__(self) -> None:
        self.examined_s, self._count = 0.0, 0
        self._seconds = defaultdict[PhaseName, float](float)
        self._listed: list[PhaseStretch] = []
        self._last: PhaseStretch | None = None
        self._steps = defaultdict[StepMark, Counter[float]](Counter)
        self._passes: tuple[Counter[float], ...] = (Counter(), Counter(), Counter())
        self._opening: list[Floats] = []

    def take(self, window: Window, start_s: float, end_s: float) -> None:
        """Add what the next healthy window shows between two times."""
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
                self._steps[found.mark][round(last_s - first_s, 3)] += 1
        if (rhythm := found.rhythm).backward is not None:
            values = (round(rhythm.forward_s, 5), round(rhythm.backward_s, 5), round(rhythm.layers))
            for tally, value in zip(self._passes, values, strict=True):
                tally[value] += 1

    def _add(self, stretch: PhaseStretch) -> None:
        self._seconds[stretch.phase] += stretch.end_s - stretch.start_s
        last = self._last
        if last and last.phase == stretch.phase and stretch.start_s - last.end_s < FRAME_S:
            stretch = PhaseStretch(last.phase, last.start_s, stretch.end_s)
        else:
            self._count += 1
        if self._count <= MAX_LISTED:
            self._listed[self._count - 1 :] = [stretch]
        self._last = stretch

    def result(self, source: str, evidence: Evidence, warnings: tuple[str, ...]) -> Phases:
        """Sum up. At least one window must have been taken."""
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
    troubled, notes, hop_s = list[Window](), dict[str, None](), (1 - _OVERLAP) * length_s

    def healthy() -> Iterator[Window]:
        for window in SlidingWindows(trace, PHASES.front_end, window_s=length_s, hop_s=hop_s, cover_end=True):
            notes.update(dict.fromkeys(window.notes))
            if window.problem:
                troubled.append(Window(window.start_s, window.end_s, problem=window.problem))
            else:
                yield window

    track, reached_s = _PhaseTrack(), 0.0
    for window, following in pairwise(chain(healthy(), [None])):
        assert window
        # Overlaps are split in half, away from the blur at the windows' ends.
        end_s = min(window.end_s, (window.end_s + following.start_s) / 2) if following else window.end_s
        track.take(window, max(reached_s, window.start_s), end_s)
        reached_s = end_s
    problems = list(Checkup(tuple(troubled)).problems().values())
    if not track.examined_s:
        mend = "See what `powersig inspect` says, and record again"
        raise InputError(trace.source, f"has no healthy stretch; {problems[0]}", mend)
    left_out = (f"windows were left out; {line}" for line in problems)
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
