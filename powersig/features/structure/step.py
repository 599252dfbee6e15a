"""The mean step, with pauses cut out, and whether its later part mirrors its earlier part.

A convolutional network's layers all differ, so it has no rhythm. But its backward pass visits them in reverse and takes
about twice as long, which makes the step a lopsided palindrome. A pause is cut out first, so it counts for nothing.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from powersig.features.structure import octaves
from powersig.features.structure.octaves import TINY, Octaves, band_sums, cosine, halve, relative_log, vertex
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
    load, variance = load - load.mean(), float(load.var() + power.sum(axis=0).mean()) + TINY
    return load * (sign / variance**0.5), band_sums(power, (0, 2)) / variance, 1 - float(quiet.mean())


def _find_period(load: Floats, power: Floats) -> tuple[float, float]:
    """The longest clear period in frames, and its autocorrelation. Without one, all frames count as one step.

    A multiple of the step is no step, so at each scale only the first peak counts.
    """
    found, tracks, frame = [], np.vstack([power, load]), 1
    while tracks.shape[1] >= 20:
        own = np.vstack([0.6 * relative_log(tracks[:-1, :2500], 0.05), tracks[-1, :2500]])
        own -= own.mean(axis=1, keepdims=True)
        count = own.shape[1]
        lags = min(34, int(0.7 * count))
        padded = np.concatenate([own, np.zeros((len(own), lags - 1), own.dtype)], axis=1)
        sums = sum(np.correlate(longer, row) for longer, row in zip(padded, own, strict=True))
        covariance = sums / (count - np.arange(lags))
        curve = covariance / (covariance[0] + TINY)
        inner = curve[1:-1]
        rises = np.minimum(inner, inner - np.minimum.accumulate(inner)) * ((inner >= curve[:-2]) & (inner > curve[2:]))
        lag = int((rises >= 0.7 * rises.max()).argmax()) + 1
        if lag >= 7 and (rise := float(rises[lag - 1])) > 0:
            period = (lag + float(vertex(*curve[lag - 1 : lag + 2]))) * frame
            found.append(_StepCandidate(period, rise, float(covariance[0])))
        tracks, frame = (tracks[:, :-1:2] + tracks[:, 1::2]) / 2, 2 * frame
    own_periods = [each for each in found if not any(each.repeats(shorter) for shorter in found)]
    if not own_periods:
        return len(load), 0.0
    clear = [each for each in own_periods if each.weight >= 0.45 * max(other.weight for other in own_periods)]
    best = max((each for each in clear if each.frames > 0.7 * max(clear).frames), key=lambda each: each.clarity)
    return best.frames, best.clarity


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
    width = max(length // 32, 1)
    lowest = int(np.convolve(np.append(mean[-1], mean[-1, : width - 1]), np.ones(width), "valid").argmin())
    sums = np.pad(np.cumsum(np.roll(mean, -(lowest + width // 2 + 1), axis=1), axis=1), ((0, 0), (1, 0)))
    edges = np.linspace(0, length, _PARTS + 1)
    profile = np.diff([np.interp(edges, np.arange(length + 1), row) for row in sums]) * (_PARTS / length)
    explained = float(mean.var(axis=1).sum() / (tracks.var(axis=1).sum() + TINY))
    return profile - profile.mean(axis=1, keepdims=True), explained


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
    return [float(inner.std()), cosine(inner[3:], inner[:-3]), skew, *(cosine(wave, inner) for wave in _WAVES)]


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
