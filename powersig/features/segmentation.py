"""Cut one window into stretches of forward pass, backward pass and update, and find its steps."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

from powersig.dsp.front_end import Window
from powersig.dsp.spectrum import FRAME_S
from powersig.features.cadence import Cadence, find_cadence
from powersig.features.dips import Dip, find_dips, outside, runs
from powersig.features.envelope import relative_envelope
from powersig.features.layer_rhythm import LayerRhythm, beyond_layers, find_rhythm

PhaseName = Literal["forward", "backward", "update", "busy", "quiet"]
StepMark = Literal["updates", "passes", "dips"]
_PHASES: tuple[PhaseName, ...] = ("forward", "quiet", "backward")
_LONG_DIP, _BRIEF_DIP = 0.6, 0.3  # of the longest dips
_ALWAYS_LONG_S = 0.06  # or pauses of varying length would make the shorter updates count for nothing
_SURE_S = 0.016  # a briefer update is missed now and then, and then seems to come only every few passes
_TIGHT = 0.05  # the most wander that a period of brief dips may have


@dataclass(frozen=True)
class Stretch:
    """`update` is a dip between a backward and a forward pass, and `quiet` any other. `busy` is loud, and no more."""

    phase: PhaseName
    start_s: float
    end_s: float


@dataclass(frozen=True)
class Segmentation:
    """Times count from the window's start. Steady work has no stretches. `mark` says what the steps are counted by."""

    dips: tuple[Dip, ...]
    rhythm: LayerRhythm
    stretches: tuple[Stretch, ...]
    cadence: Cadence
    mark: StepMark


def segment(window: Window) -> Segmentation:
    """Join the dips and the layer rhythm of a healthy probe window."""
    assert window.samples is not None
    envelope = relative_envelope(window)
    dips = find_dips(envelope)
    rhythm = find_rhythm(window.samples, window.rate_hz, dips)
    if rhythm.backward is None:
        loud = outside(dips, len(envelope))
        stretches = [Stretch("busy" if loud[a] else "quiet", a * FRAME_S, b * FRAME_S) for a, b in runs(loud)]
        return Segmentation(dips, rhythm, tuple(stretches if dips else ()), _by_dips(dips, len(loud)), "dips")
    codes = 2 * rhythm.backward + ~outside(beyond_layers(dips, rhythm.backward_s), len(envelope))
    stretches = _name_updates([Stretch(_PHASES[codes[a]], a * FRAME_S, b * FRAME_S) for a, b in runs(codes)])
    return Segmentation(dips, rhythm, tuple(stretches), *_by_passes(stretches))


def _name_updates(stretches: list[Stretch]) -> list[Stretch]:
    """Rename the dips that lead from a backward to a forward pass, unless they are brief beside others that do."""
    # Beyond the window's ends, anything may lie.
    phases = ["backward", *(each.phase for each in stretches), "forward"]
    turning = {
        n: each.end_s - each.start_s
        for n, each in enumerate(stretches)
        if phases[n : n + 3] == ["backward", "quiet", "forward"]
    }
    least_s = min(_BRIEF_DIP * max(turning.values(), default=0), _ALWAYS_LONG_S)
    return [replace(each, phase="update") if turning.get(n, 0) > least_s else each for n, each in enumerate(stretches)]


def _by_passes(stretches: list[Stretch]) -> tuple[Cadence, StepMark]:
    """Count steps by their updates. Where those are too brief to be seen each time, a new forward pass marks one."""
    # With accumulation a window may hold only two updates. That is enough, as the passes vouch for them.
    updates = find_cadence([each.end_s for each in stretches[:-1] if each.phase == "update"], fewest=1)
    passes = [each for each in stretches if each.phase in ("forward", "backward")]
    turns = find_cadence([b.start_s for a, b in pairwise(passes) if (a.phase, b.phase) == ("backward", "forward")])
    durations_s = [each.end_s - each.start_s for each in stretches if each.phase == "update"]
    if max(durations_s, default=0) >= _SURE_S and (updates.is_regular or not updates.steps_s):
        return updates, "updates"
    return turns, "passes"


def _by_dips(dips: tuple[Dip, ...], frames: int) -> Cadence:
    """Count steps by the ends of the longest dips, or by all where those come irregularly."""
    whole = [dip for dip in dips if dip.stop < frames]
    if len(whole) < 2:
        return Cadence()
    # The second longest, so that one stall does not hide the rest.
    long_s = min(_LONG_DIP * sorted(dip.duration_s for dip in whole)[-2], _ALWAYS_LONG_S)
    longest = find_cadence([dip.stop * FRAME_S for dip in whole if dip.duration_s >= long_s])
    found = longest if longest.is_regular or not longest.steps_s else find_cadence([d.stop * FRAME_S for d in whole])
    # Brief dips are missed now and then, which passes for a longer step that wanders.
    is_tight = found.wander * found.period_s < max(_TIGHT * found.period_s, 2 * FRAME_S) and len(found.steps_s) >= 8
    return found if long_s >= _LONG_DIP * _SURE_S or is_tight else Cadence()
