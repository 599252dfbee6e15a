"""The mean step, with pauses cut out, and whether its later part mirrors its earlier part.

A convolutional network's layers all differ, so it has no rhythm. But its backward pass visits them in reverse and takes
about twice as long, which makes the step a lopsided palindrome. A pause is cut out first, so it counts for nothing.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from powersig.dsp.compiled import compiled
from powersig.features.structure import octaves
from powersig.features.structure.octaves import TINY, Octaves, band_sums, cosine, deviation, halve, relative_log
from powersig.features.structure.rhythm import vertex
from powersig.trace import Floats

_SCALE = 3  # frames of 0.32 ms
_PARTS = 48  # of a step
_MOST_STEPS = 10
_TRACKS = ("fast", "slow", "tilt", "load")
_TRAITS = ("spread", "smoothness", "skew", "wave1", "wave2", "wave3", "wave4")
# The shares of a step that its forward and backward passes may take. The first is an even mirror, as a U-Net has.
_PASSES = np.array([(0.48, 0.48), (0.40, 0.56), (0.33, 0.63), (0.27, 0.68), (0.30, 0.50)])
_NEIGHBOURS = (np.arange(_PARTS) - np.arange(-2, 3)[:, None]) % _PARTS
_WAVES = np.cos(np.pi * np.arange(1, 5)[:, None] * (np.arange(_PARTS - 4) + 0.5) / (_PARTS - 4))
_MIRROR_NAMES = ("even", *(f"lopsided{n}" for n in range(1, len(_PASSES))), "gain", "at")

STEP_NAMES = (
    *("lulls_busy_share", "step_ms", "step_clarity", "step_explained"),
    *(f"step_{track}_{trait}" for track in _TRACKS for trait in _TRAITS),
    *(f"mirror_{detail}_{name}" for detail in ("coarse", "fine") for name in _MIRROR_NAMES),
)


class _StepCandidate(NamedTuple):
    """A peak of the autocorrelation, and the variance at the scale where it was found."""

    frames: float
    clarity: float
    variance: float

    @property
    def weight(self) -> float:
        """What hardly varies at its scale is an alias of something faster."""
        return self.clarity * min(self.variance / 0.1, 1)

    def repeats(self, shorter: "_StepCandidate") -> bool:
        """Whether it is only a run of the shorter periods: they are as clear, or nearly so and far stronger."""
        needed = 0.55 if shorter.variance > 6 * self.variance else 0.85
        return self.frames > 1.5 * shorter.frames and shorter.clarity > needed * self.clarity


def describe_step(pyramid: Octaves) -> tuple[float, list[float]]:
    """The length of a step without its pauses in seconds, and `STEP_NAMES`."""
    load, power, busy_share = _without_pauses(pyramid)
    period, clarity = _find_period(load, power)
    profile, explained = _mean_step(load, power, period)
    period_s = period * 2**_SCALE / octaves.RATE_HZ
    even = np.clip(profile / (profile.std(axis=1, keepdims=True) + 0.05), -2, 2)
    detail = even - even[:, _NEIGHBOURS].sum(axis=1) / 5
    traits = [value for track in profile for value in _describe_track(track)]
    return period_s, [busy_share, 1e3 * period_s, clarity, explained, *traits, *_mirror(even), *_mirror(detail)]


def _without_pauses(pyramid: Octaves) -> tuple[Floats, Floats, float]:
    """The load and two bands where the GPU works, with one frame of each pause left to mark it, and that share."""
    quiet, sign = pyramid.pauses
    kept = np.repeat(~quiet, 2 ** (octaves.PAUSE_SCALE - _SCALE))
    kept[1:] |= kept[:-1].copy()
    places = np.flatnonzero(kept)
    load, power = pyramid.load[_SCALE][places], pyramid.power[_SCALE].take(places, axis=1)
    load, variance = load - load.mean(), deviation(load) ** 2 + float(power.sum()) / len(load) + TINY
    return load * (sign / variance**0.5), band_sums(power, (0, 2)) / variance, 1 - np.count_nonzero(quiet) / len(quiet)


def _find_period(load: Floats, power: Floats) -> tuple[float, float]:
    """The longest clear period in frames, and its autocorrelation. Without one, all frames count as one step.

    A multiple of the step is no step, so at each scale only the first peak counts.
    """
    found, count, frame = [], len(load), 1
    while len(load) >= 20:
        covariance = _covariance(relative_log(power[:2, :2500], 0.05), load[:2500])
        curve = covariance / (covariance[0] + TINY)
        lag, rise = _first_peak(curve)
        if lag >= 7 and rise > 0:
            found.append(_StepCandidate((lag + vertex(*curve[lag - 1 : lag + 2])) * frame, rise, float(covariance[0])))
        (load, power), frame = halve(load, power[:2]), 2 * frame
    own_periods = [each for each in found if not any(each.repeats(shorter) for shorter in found)]
    if not own_periods:
        return count, 0.0
    clear = [each for each in own_periods if each.weight >= 0.45 * max(other.weight for other in own_periods)]
    best = max((each for each in clear if each.frames > 0.7 * max(clear).frames), key=lambda each: each.clarity)
    return best.frames, best.clarity


@compiled
def _covariance(bands: Floats, load: Floats) -> Floats:
    """The unbiased autocovariance at the first lags, summed over the load and the bands, which count for less."""
    count = len(load)
    covariance, centred = np.zeros(min(34, int(0.7 * count))), np.empty(count)
    for number in range(len(bands) + 1):
        (track, weight), total = (bands[number], 0.6) if number < len(bands) else (load, 1.0), 0.0
        for n in range(count):
            total += track[n]
        for n in range(count):
            centred[n] = (track[n] - total / count) * weight
        for lag in range(len(covariance)):
            later, total = centred[lag:], 0.0
            for n in range(len(later)):
                total += centred[n] * later[n]
            covariance[lag] += total / len(later)
    return covariance


@compiled
def _first_peak(curve: Floats) -> tuple[int, float]:
    """The first peak that rises nearly as far as any, and how far: above zero, and above all that comes before it."""
    rises, lowest, most, lag = np.zeros(len(curve)), math.inf, 0.0, 1
    for n in range(1, len(curve) - 1):
        lowest = min(lowest, curve[n])
        if curve[n - 1] <= curve[n] > curve[n + 1]:
            rises[n] = curve[n] - max(lowest, 0.0)
            most = max(most, rises[n])
    while rises[lag] < 0.7 * most:
        lag += 1
    return lag, rises[lag]


def _mean_step(load: Floats, power: Floats, period: float) -> tuple[Floats, float]:
    """`_TRACKS` over the parts of a step, from its lowest load on, and the share of their variance that it explains."""
    halvings, stop = max(int(math.log2(period / _PARTS)), 0), int(1.4 * _MOST_STEPS * period)
    load, power = load[:stop], power[:, :stop]
    for _ in range(halvings):
        load, power = halve(load, power)
    bands = relative_log(band_sums(power, (0, len(power) // 2)), 0.05) / 2
    tracks = np.vstack([bands, np.arange(len(power)) @ power / (power.sum(axis=0) + TINY) / 2, load])
    tracks -= tracks.mean(axis=1, keepdims=True)
    length = min(round(period / 2**halvings), len(load))
    mean = np.mean([tracks[:, start : start + length] for start in _step_starts(tracks, length)], axis=0)
    explained = float(mean.var(axis=1).sum()) / (float(np.vdot(tracks, tracks)) / tracks.shape[1] + TINY)
    return _in_parts(mean), explained


@compiled
def _in_parts(step: Floats) -> Floats:
    """The mean of each track in each part of a step, less its mean over all. The parts begin after the lowest load."""
    length = step.shape[1]
    width, lowest, start = max(length // 32, 1), math.inf, 0
    for first in range(length):
        total = 0.0
        for n in range(first, first + width):
            total += step[-1, n % length]
        if total < lowest:
            lowest, start = total, first + width // 2 + 1
    profile, sums = np.empty((len(step), _PARTS)), np.zeros(length + 2)
    for track in range(len(step)):
        for n in range(length + 1):
            sums[n + 1] = sums[n] + step[track, (start + n) % length]
        before = 0.0
        for part in range(_PARTS):
            whole, rest = divmod((part + 1) * length, _PARTS)
            reached = sums[whole] + (sums[whole + 1] - sums[whole]) * rest / _PARTS
            profile[track, part], before = ((reached - before) * _PARTS - sums[length]) / length, reached
    return profile


def _step_starts(tracks: Floats, length: int) -> list[int]:
    """Where the stretches begin that are most like one from the middle. Steps differ too much in length to fold."""
    first = min((tracks.shape[1] - length) // 2, 4 * length)
    match = np.sum([np.correlate(row, row[first : first + length]) for row in tracks], axis=0)
    starts, least, reach = list[int](), match[first] / 2, int(0.7 * length)
    while len(starts) < _MOST_STEPS and (not starts or match.max() >= least):
        starts.append(int(match.argmax()))
        match[max(starts[-1] - reach, 0) : starts[-1] + reach + 1] = -np.inf
    return starts


def _describe_track(track: Floats) -> list[float]:
    """Compute `_TRAITS`. The waves are its correlations with cosines of one to four half periods."""
    inner = track[2:-2] - track[2:-2].mean()  # the ends hold the edge of the pause
    low, middle, high = np.sort(track)[[4, _PARTS // 2, -5]]
    skew = (low + high - 2 * middle) / (high - low + 1e-9)
    return [deviation(inner), cosine(inner[3:], inner[:-3]), skew, *(cosine(wave, inner) for wave in _WAVES)]


def _places(shares: Floats) -> NDArray[np.intp]:
    """For each share and each pivot, 24 places that run from the pivot over that share of a step."""
    reach = shares[:, None, None] * _PARTS * (np.arange(24) + 0.5) / 24
    return np.asarray(np.floor(np.arange(_PARTS)[:, None] + reach).astype(np.intp) % _PARTS)


_BEFORE, _AFTER = _places(-_PASSES[:, 0]), _places(_PASSES[:, 1])
# How often each part of a step lies on either side of each pivot.
_COUNTS = np.eye(_PARTS)[np.array([_BEFORE, _AFTER]).reshape(2, -1, 24)].sum(axis=2).transpose(0, 2, 1).copy()
_MIRRORED, _STRAIGHT = _BEFORE * _PARTS + _AFTER, _BEFORE * _PARTS + _AFTER[..., ::-1]


def _mirror(profile: Floats) -> list[float]:
    """Compute `_MIRROR_NAMES`: the best correlation of what precedes a pivot with what follows it, reversed.

    All the sums come from one table of the products of each part with each other.
    """
    products, sums, (*shape, length) = profile.T @ profile, profile @ _COUNTS, _BEFORE.shape
    spreads = np.maximum(products.diagonal() @ _COUNTS - (sums * sums).sum(axis=1) / length, 0)
    norms = np.sqrt(spreads[0] * spreads[1] + TINY).reshape(shape)
    of_means = (sums[0] * sums[1]).sum(axis=0).reshape(shape) / length
    mirrored, straight = ((products.take(each).sum(axis=-1) - of_means) / norms for each in (_MIRRORED, _STRAIGHT))
    gain, pivot = mirrored[1:].max() - straight[1:].max(), mirrored[1:].max(axis=0).argmax()
    return [*mirrored.max(axis=1), gain, pivot / _PARTS]
