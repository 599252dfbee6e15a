"""Cut one window into stretches of forward pass, backward pass and update, and find its steps.

Dips: a pass through the layers alternates matrix and memory-bound kernels, which is loud. An optimizer update is evenly
memory-bound, which is quiet. So are a pause and one long kernel, such as the output layer's: a dip is no proof.

Rhythm: every layer launches the same kernels, so the current repeats once a layer. Going backward a layer takes longer:
about twice as long with all gradients, and a little longer with LoRA's few. Both passes cross as many layers.

Cadence: a spectral line or an autocorrelation peak fades once the steps vary in length, which costs an operator
nothing. The intervals between one event and the next only spread.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from powersig.dsp.front_end import Window, relative_envelope
from powersig.dsp.numerics import FRAME_S, percentiles
from powersig.trace import Floats

# Measured updates lie at 11-14% of the loud level. The margin is for noisier probes and smaller tensors.
_DIP_LEVEL = 0.4
_LOUD_PERCENT = 90
# A median over this many frames drops what lasts under 6 ms: the lulls within a layer, and the spike at a load step.
_MEDIAN_FRAMES = 5


class Dip(NamedTuple):
    """The envelope's frames from `first` up to `stop`."""

    first: int
    stop: int

    @property
    def duration_s(self) -> float:
        return (self.stop - self.first) * FRAME_S


def runs(values: NDArray[np.generic]) -> list[tuple[int, int]]:
    """The first and the stop position of each run of equal values."""
    edges = (np.flatnonzero(values[1:] != values[:-1]) + 1).tolist()
    return list(zip([0, *edges], [*edges, len(values)], strict=True))


def loudness(envelope: Floats) -> Floats:
    """The running median of a 2 ms envelope, over its own 90th percentile."""
    padded = np.pad(envelope, _MEDIAN_FRAMES // 2, mode="reflect")
    smooth = np.sort(sliding_window_view(padded, _MEDIAN_FRAMES))[:, _MEDIAN_FRAMES // 2]
    (loud,) = percentiles(smooth, (_LOUD_PERCENT,))
    return np.asarray(smooth / loud if loud > 0 else np.ones(len(smooth)))


def find_dips(envelope: Floats) -> tuple[Dip, ...]:
    """Find where a 2 ms envelope stays far under its loud level, for 6 ms or longer."""
    quiet = loudness(envelope) < _DIP_LEVEL
    return tuple(Dip(first, stop) for first, stop in runs(quiet) if quiet[first] and stop - first > _MEDIAN_FRAMES // 2)


def _outside(dips: Sequence[Dip], frames: int, layer_s: float = 0.0) -> NDArray[np.bool_]:
    """Mark an envelope's frames that are in no dip. One that a layer and the envelope's blur outlast is only a lull."""
    loud = np.ones(frames, bool)
    for dip in dips:
        loud[dip.first : dip.stop] = dip.duration_s <= layer_s + 2 * FRAME_S
    return loud


_MAX_STRIDE = 4
# Events at random have 38% of their intervals within this factor of the median, and steps nearly all.
_TOLERANCE = 1.75
_LEAST_REGULARITY = 0.8
_NORMAL_IQR = 1.349


@dataclass(frozen=True)
class Cadence:
    """The median time between events, and its wander: a robust standard deviation as a share of that.

    `regularity` is the share of the intervals that are near the median, and `steps_s` the start and end of each.
    """

    period_s: float = 0.0
    wander: float = 0.0
    regularity: float = 0.0
    steps_s: tuple[tuple[float, float], ...] = ()

    @property
    def is_regular(self) -> bool:
        return self.regularity >= _LEAST_REGULARITY


def wander_of(quartiles: Sequence[float]) -> float:
    """The standard deviation that a normal distribution with these quartiles has, over its median."""
    low, median, high = quartiles
    return (high - low) / _NORMAL_IQR / median


def find_cadence(times_s: Sequence[float], *, fewest: int = 2) -> Cadence:
    """Find the period of rising event times, given `fewest` intervals or more. A step may hold several events.

    Over k events, chance variation adds up, while a fixed pattern of k cancels.
    """

    def spread_s(stride: int) -> float:
        low, high = percentiles(np.subtract(times_s[stride:], times_s[:-stride]), (10, 90))
        return float(high - low)

    if len(times_s) <= fewest:
        return Cadence()
    # Times are whole frames, which makes a slight pattern of its own.
    if (single_s := spread_s(1)) > 4 * FRAME_S:
        strides = range(2, min(_MAX_STRIDE, (len(times_s) - 1) // 4) + 1)
        times_s = times_s[:: next((stride for stride in strides if spread_s(stride) < single_s / 3), 1)]
    intervals_s = np.diff(times_s)
    quartiles = percentiles(intervals_s, (25, 50, 75))
    near = np.abs(np.log(intervals_s / quartiles[1])) < np.log(_TOLERANCE)
    return Cadence(quartiles[1], wander_of(quartiles), float(near.mean()), tuple(pairwise(times_s)))


# A frame has to hold two layers and fit into a pass. No one length does that for both 100M and 20B parameters.
_COARSE_FRAME_S, _FINE_FRAME_S = 0.0512, 0.0128
_HOPS = 6  # in a frame
_CLEAR = 0.5  # the least similarity that counts as a repeat
_NEARLY = 0.9  # of the best similarity: the shortest such lag is the period, and the others are its multiples
_SAME = 0.04  # periods this close, as a logarithm, differ only by the wander of the clock
_RATIOS = (1.08, 4.0)
_OWN_RHYTHM = 0.7  # the most that a backward pass repeats at the forward period, as a share of at its own
_LEAST_SHARE = 0.08
_LEAST_LAYERS = 6
_COUNT_MISMATCH = 1.6


@dataclass(frozen=True)
class LayerRhythm:
    """`period_s` is the commonest layer period, or 0, and `clarity` how well the loud frames repeat, up to 1.

    `second_share` is the share of the loud frames that keep another period. Where the two take turns as passes do,
    `backward` marks the envelope's frames that sound like the slower one, and `layers` counts those of a pass.
    """

    period_s: float = 0.0
    clarity: float = 0.0
    second_share: float = 0.0
    forward_s: float = 0.0
    backward_s: float = 0.0
    layers: float = 0.0
    backward: NDArray[np.bool_] | None = None


def similarity(rows: Floats) -> Floats:
    """For each row and each lag k up to half its length: 2 sum(x[n] x[n+k]) / sum(x[n]^2 + x[n+k]^2), mean removed."""
    count, length = rows.shape
    size, lags = length * 3 // 2, length // 2
    # NumPy transforms several rows at once only if it does not have to pad them itself.
    padded = np.zeros((count, size), rows.dtype)
    centred = np.subtract(rows, rows.mean(axis=1, keepdims=True), out=padded[:, :length])
    spectra = np.fft.rfft(padded, norm="ortho")
    spectra *= spectra.conj()
    products = np.fft.irfft(spectra, size, norm="ortho")[:, :lags] * (2 * size**0.5)
    squares, energy = centred * centred, np.zeros((count, lags), rows.dtype)
    np.cumsum(squares[:, : lags - 1] + squares[:, :-lags:-1], axis=1, out=energy[:, 1:])
    np.subtract(2 * squares.sum(axis=1, keepdims=True), energy, out=energy)
    products /= np.maximum(energy, 1e-20, out=energy)
    return np.asarray(products)


def _find_rhythm(samples: Floats, rate_hz: float, dips: Sequence[Dip], frame_s: float) -> LayerRhythm:
    """Find the layer rhythms outside the dips of a window that has unit variance."""
    if len(samples) < (length := round(frame_s * rate_hz)):
        return LayerRhythm()
    hop = length // _HOPS
    loud = _outside(dips, len(samples) // round(rate_hz * FRAME_S))
    rows = sliding_window_view(samples, length)[::hop]
    centres = (np.arange(len(rows)) * hop + length / 2) / (rate_hz * FRAME_S)
    kept = np.flatnonzero(loud[np.minimum(centres.astype(np.intp), len(loud) - 1)])
    if not len(kept):
        return LayerRhythm()
    batches = np.array_split(kept, -(-len(kept) * length // (1 << 17)))
    curves = np.concatenate([similarity(rows[batch]) for batch in batches])
    lags, heights = _periods(curves)
    clarity, clear = float(heights.mean()), heights > _CLEAR
    if (first := commonest(lags, clear)).mean() < _LEAST_SHARE:
        return LayerRhythm(clarity=clarity)
    period_s = float(lags[first].mean()) / rate_hz
    second = commonest(lags, clear & (np.abs(np.log(lags / rate_hz / period_s)) > np.log(_RATIOS[0])))
    single = LayerRhythm(period_s, clarity, float(second.mean()))
    if second.mean() < _LEAST_SHARE:
        return single
    fast, slow = sorted((first, second), key=lambda chosen: float(lags[chosen].mean()))
    forward_s, backward_s = (float(lags[chosen].mean()) / rate_hz for chosen in (fast, slow))
    shapes = [curves[chosen].mean(axis=0) for chosen in (fast, slow)]
    # Where odd and even layers differ a little, the period flips between one layer and two. That is one rhythm.
    if shapes[1][round(forward_s * rate_hz)] > _OWN_RHYTHM * shapes[1][round(backward_s * rate_hz)]:
        return single
    # Frames with no clear period of their own still resemble one pass more than the other.
    leaning = curves @ (shapes[1] / np.linalg.norm(shapes[1]) - shapes[0] / np.linalg.norm(shapes[0]))
    loud = _outside(dips, len(loud), backward_s)
    backward = _assign(leaning, centres[kept], loud, length / (rate_hz * FRAME_S))
    layers = _layers(backward, loud, forward_s, backward_s)
    if not layers or backward_s > _RATIOS[1] * forward_s:
        return single
    return LayerRhythm(period_s, clarity, single.second_share, forward_s, backward_s, layers, backward)


def _periods(curves: Floats) -> tuple[NDArray[np.intp], Floats]:
    """Each frame's period in samples, and its best similarity at a peak beyond the first fall below zero."""
    inner = curves[:, 1:-1]
    is_below = inner < 0
    falls = np.where(is_below.any(axis=1), is_below.argmax(axis=1), inner.shape[1]).astype(np.int32)
    is_peak = np.arange(inner.shape[1], dtype=np.int32) >= falls[:, None]
    is_peak &= (inner > curves[:, :-2]) & (inner >= curves[:, 2:])
    peaks = inner * is_peak
    best = peaks.max(axis=1, initial=0)
    return ((peaks >= _NEARLY * best[:, None]).argmax(axis=1) * (best > 0)) + 1, best


def commonest(lags: NDArray[np.intp] | Floats, among: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """The largest group of frames that share a period."""
    logs = np.log(lags)
    if not len(ordered := np.sort(logs[among])):
        return among
    centre = ordered[(ordered.searchsorted(ordered + _SAME) - ordered.searchsorted(ordered - _SAME)).argmax()]
    return np.asarray(among & (np.abs(logs - centre) < _SAME))


def _assign(leaning: Floats, centres: Floats, loud: NDArray[np.bool_], reach: float) -> NDArray[np.bool_]:
    """Give each loud frame of the envelope to a pass. A turn briefer than `reach` frames is only an edge's blur."""
    backward = np.interp(np.arange(len(loud)) + 0.5, centres, leaning) > 0
    for first, stop in runs(loud):
        part = backward[first:stop]
        while loud[first] and len(turns := runs(part)) > 1:
            start, end = min(turns, key=lambda turn: turn[1] - turn[0])
            if end - start >= reach * 0.75:
                break
            part[start:end] = ~part[start:end]
    return np.asarray(backward & loud)


def _layers(backward: NDArray[np.bool_], loud: NDArray[np.bool_], forward_s: float, backward_s: float) -> float:
    """The layers in a pass if both rhythms agree on it, turn after turn, and otherwise 0."""
    order = backward[loud]
    # The window cuts the first and the last turn short.
    turns = runs(order)[1:-1]
    counts = np.array([(stop - first) * FRAME_S / (backward_s if order[first] else forward_s) for first, stop in turns])
    if len(counts) < 2:
        return 0.0
    agree = np.abs(np.diff(np.log(counts))) < np.log(_COUNT_MISMATCH)
    layers = float(np.median(counts))
    return layers if agree.mean() >= 0.7 and layers >= _LEAST_LAYERS else 0.0


PhaseName = Literal["forward", "backward", "update", "busy", "quiet"]
StepMark = Literal["updates", "passes", "dips"]
_PHASES: tuple[PhaseName, ...] = ("forward", "quiet", "backward")
_LONG_DIP, _BRIEF_DIP = 0.6, 0.3  # of the longest dips
_ALWAYS_LONG_S = 0.06  # or pauses of varying length would make the shorter updates count for nothing
_SURE_S = 0.016  # a briefer update is missed now and then, and then seems to come only every few passes
_TIGHT = 0.05  # the most wander that a period of brief dips may have


@dataclass(frozen=True)
class PhaseStretch:
    """`update` is a dip between a backward and a forward pass, and `quiet` any other. `busy` is loud, and no more."""

    phase: PhaseName
    start_s: float
    end_s: float


@dataclass(frozen=True)
class Segmentation:
    """Times count from the window's start. Steady work has no stretches. `mark` says what the steps are counted by."""

    dips: tuple[Dip, ...]
    rhythm: LayerRhythm
    stretches: tuple[PhaseStretch, ...]
    cadence: Cadence
    mark: StepMark


def segment(window: Window) -> Segmentation:
    """Join the dips and the layer rhythm of a healthy probe window."""
    assert window.samples is not None
    envelope = relative_envelope(window)
    dips = find_dips(envelope)
    at_frame = partial(_find_rhythm, window.samples, window.rate_hz, dips)
    rhythm = at_frame(_COARSE_FRAME_S)
    if rhythm.backward is None and (fine := at_frame(_FINE_FRAME_S)).backward is not None:
        rhythm = fine
    if rhythm.backward is None:
        loud = _outside(dips, len(envelope))
        stretches = [PhaseStretch("busy" if loud[a] else "quiet", a * FRAME_S, b * FRAME_S) for a, b in runs(loud)]
        return Segmentation(dips, rhythm, tuple(stretches if dips else ()), _by_dips(dips, len(loud)), "dips")
    codes = 2 * rhythm.backward + ~_outside(dips, len(envelope), rhythm.backward_s)
    stretches = _name_updates([PhaseStretch(_PHASES[codes[a]], a * FRAME_S, b * FRAME_S) for a, b in runs(codes)])
    return Segmentation(dips, rhythm, tuple(stretches), *_by_passes(stretches))


def _name_updates(stretches: list[PhaseStretch]) -> list[PhaseStretch]:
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


def _by_passes(stretches: list[PhaseStretch]) -> tuple[Cadence, StepMark]:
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
