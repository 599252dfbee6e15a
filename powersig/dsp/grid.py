"""Find where the cycles of the mains lie in a window, if it has lines that could be hum.

This works on the differences between samples, which are nearly free of the load's level. Each stretch is weighted by
the inverse of its power: hum goes on through a job's pauses, and there it is seen best. The constants are powersig's
own, and docs/features.md says what they were tried on.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.polynomial import legendre
from numpy.typing import NDArray

from powersig.dsp.lines import HARMONICS, LOW, NOISE_PEAK, Lines, evidence
from powersig.dsp.spectrum import frames
from powersig.trace import Floats

GRIDS_HZ = (50, 60)
MAX_OFFSET_HZ = 0.35
_SMOOTHING_S = 0.016  # long enough for a steady power, and short enough to find a pause of 20 ms
_LINE_SNR = 8  # one bin of noise in 3,000 stands this far above its mean
_LEAST_SCORE = 1.5  # a lone line needs 20 times the noise
_LEAST_EVIDENCE = 2.5  # half of what decides, since drift has yet to be undone
_POINTS = 64
_BLOCKS = 48
# Radians of the fundamental at a window's ends. Over 5 s: 0.08 Hz beside the first guess, and 0.03 Hz/s of drift.
_SLOPES, _BENDS = np.linspace(-1.2, 1.2, 49), np.linspace(-0.6, 0.6, 25)
_DEGREE = 4
# About 0.3 rad of drift and 0.1 rad of each higher term are expected. That keeps a faint line from following noise.
_PRIOR = np.diag([1e-6, 1e-6, 5, 50, 50])


@dataclass(frozen=True)
class Candidate:
    """A possible mains frequency. `trust` is, for each harmonic, the share of its ceiling that is mere noise."""

    mains_hz: float
    evidence: float
    trust: Floats


def quiet_weights(steps: Floats, rate_hz: float) -> Floats:
    """The inverse of the running power, levelled off in the quietest twentieth and tapered at the ends."""
    blocks = np.add.reduceat(steps * steps, np.arange(0, len(steps), 4))
    power = np.convolve(blocks, np.hanning(round(_SMOOTHING_S * rate_hz / 4) | 1), "same")
    floor = max(float(np.sort(power)[len(power) // 20]), 1e-6 * float(power.mean()), 1e-300)
    position = np.arange(len(power)) * (4 / rate_hz / _SMOOTHING_S)
    return np.repeat(floor / (power + floor) * np.minimum(np.minimum(position, position[::-1]), 1), 4)[: len(steps)]


def candidates(means: Floats, rate_hz: float) -> list[Candidate]:
    """The mains frequencies that are worth a closer look, likeliest first. Most clean windows have none."""
    steps = np.diff(means)
    size = -(-len(steps) // 2048) * 4096
    bin_hz, weights = rate_hz / size, quiet_weights(steps, rate_hz)
    power = _power(steps * weights, size)[: round(1600 / bin_hz)]
    if not (tried_hz := _harmonic_sums(power, bin_hz)):
        return []
    loudness = np.abs(steps)
    loudness = _power(loudness / loudness.mean() - 1, size) * (2 * size / len(steps)) ** 2
    copies = np.sqrt(_power(frames(weights, 32).sum(axis=1), size // 32))
    sidebands = float(copies[4 * size // len(steps) :].max() / copies[0])
    found = []
    for mains_hz in tried_hz:
        offsets = np.arange(-(reach := round(mains_hz / 2 / bin_hz) + 1), reach + 1)
        bins = np.rint(HARMONICS * mains_hz / bin_hz).astype(np.intp)[:, np.newaxis] + offsets
        lines = Lines(power[bins[:, reach]], power[bins], loudness[bins], np.abs(offsets) * (len(steps) / size))
        ceiling = lines.rough_ceiling(sidebands)
        if (amount := evidence(lines.power / ceiling)) > _LEAST_EVIDENCE:
            found.append(Candidate(mains_hz, amount, NOISE_PEAK * lines.noise() / ceiling))
    found.sort(key=lambda each: -each.evidence)
    # `follow_cycles` would take a near neighbour of the best to the same place.
    return found[:1] + [each for each in found if abs(each.mains_hz - found[0].mains_hz) > 0.04][:1]


def _power(values: Floats, size: int) -> Floats:
    return np.asarray(np.abs(np.fft.rfft(values.astype(np.float32), size, norm="forward")) ** 2)


def _harmonic_sums(power: Floats, bin_hz: float) -> list[float]:
    """The frequencies whose harmonics fall on lines, by harmonic sums.

    A workload's lines can win either sum, so each grid has two: the logarithms of the lines' heights, which favour many
    lines, and the heights of the low ones, which favour a strong one.
    """
    bands = frames(power, round(25 / bin_hz))
    noise = np.sort(bands, axis=1)[:, bands.shape[1] // 2] / np.log(2) + 1e-30
    # The peak of the 3 Hz to either side: a line has to top it, which the skirt of a broad one does not.
    cell = max(round(1.5 / bin_hz), 1)
    peaks = np.maximum.reduceat(power, np.arange(0, len(power), cell))
    peaks = peaks.take(np.arange(-2, 3)[:, np.newaxis] + np.arange(len(peaks)), mode="clip").max(axis=0)
    lines = frames(power * (power > 0.5 * np.repeat(peaks, cell)[: len(power)]), bands.shape[1])
    above = np.maximum(lines / (_LINE_SNR * noise[:, np.newaxis]), 1).ravel()

    found = []
    for grid_hz in GRIDS_HZ:
        tried_hz = grid_hz + np.arange(-MAX_OFFSET_HZ, MAX_OFFSET_HZ, bin_hz / len(HARMONICS))
        heights = above.take(np.rint(np.outer(tried_hz / bin_hz, HARMONICS)).astype(np.intp))
        many, strong = np.log(heights).sum(axis=1), heights[:, :LOW].sum(axis=1) - LOW
        if strong.max() > _LEAST_SCORE:
            found.append(float(tried_hz[strong.argmax()]))
        if many.max() > _LEAST_SCORE:
            found.append(float(tried_hz[many.argmax()]))
    return list(dict.fromkeys(found))


def fold(values: Floats, rate_hz: float, starts_s: Floats, points: int) -> Floats:
    """Interpolate values at `points` even phases of each cycle, one cycle to a row."""
    times_s = starts_s[:-1, np.newaxis] + np.diff(starts_s)[:, np.newaxis] * (np.arange(points) / points)
    return np.asarray(np.interp(times_s * rate_hz, np.arange(len(values)), values))


def follow_cycles(means: Floats, rate_hz: float, candidate: Candidate) -> Floats:
    """The time at which each cycle starts, from two before the first sample until two after the last.

    The phase is the polynomial that makes the harmonics most coherent, each counted against its own noise: a search
    over frequency and drift, and then Gauss-Newton steps.
    """
    steps, mains_hz = np.diff(means), candidate.mains_hz
    starts_s = np.arange(-2, len(means) / rate_hz * mains_hz + 3) / mains_hz
    weights = quiet_weights(steps, rate_hz)
    rows, weights = (fold(each, rate_hz, starts_s, _POINTS) for each in (steps, weights))
    lines = np.fft.rfft(rows * weights)[:, HARMONICS]
    shares = weights.sum(axis=1) / weights.sum()
    # Hum changes little from one cycle to the next, so what does change is noise.
    changes = np.diff(lines / np.maximum(shares, 1e-12)[:, np.newaxis], axis=0)
    lines /= np.sqrt(np.minimum(shares[1:], shares[:-1]) ** 2 @ np.abs(changes) ** 2 / 2 + 1e-30)
    lines *= np.sqrt(candidate.trust)

    edges, middles = np.linspace(-1, 1, len(starts_s)), np.linspace(-1, 1, 2 * len(starts_s) - 1)[1::2]
    blocks = np.add.reduceat(lines, np.arange(_BLOCKS) * len(lines) // _BLOCKS).T.astype(np.complex64)
    sloped, bent = _turns()
    coherent = np.abs(sloped @ (blocks[:, :, np.newaxis] * bent)) ** 2
    slope, bend = np.unravel_index(np.maximum(coherent - _LINE_SNR, 0).sum(axis=0).argmax(), coherent.shape[1:])
    terms = np.zeros(_DEGREE + 1)
    terms[1:3] = _SLOPES[slope], _BENDS[bend] * 2 / 3

    basis = legendre.legvander(middles, _DEGREE)
    for _ in range(4):
        turned = lines * np.exp(-1j * np.outer(basis @ terms, HARMONICS))
        sums = turned.sum(axis=0)
        power = np.abs(sums) ** 2
        beside = np.abs(np.fft.fft(turned - np.outer(shares, sums), 512, axis=0)[8:-8]) ** 2
        clear = HARMONICS * (power > np.maximum(_LINE_SNR, beside.max(axis=0)))
        pull, stiffness = (turned * sums.conj()).imag @ clear, float(power @ (clear * HARMONICS))
        curvature = stiffness * (basis.T * shares) @ basis + _PRIOR
        terms += np.linalg.solve(curvature, basis.T @ pull - _PRIOR @ terms)
    # Terms that are within three standard errors of zero only fit noise, which high harmonics magnify. They are dropped
    # from the top down, and the others take up what they shared with them.
    for size in range(_DEGREE + 1, 2, -1):
        covariance = np.linalg.inv(2 * curvature[:size, :size])
        if terms[size - 1] ** 2 > 9 * covariance[-1, -1]:
            break
        terms[:size] -= covariance[-1] * terms[size - 1] / covariance[-1, -1]
    return np.asarray(starts_s - legendre.legval(edges, terms) / (2 * np.pi * mains_hz))


@lru_cache(maxsize=1)
def _turns() -> tuple[NDArray[np.complex64], NDArray[np.complex64]]:
    """What undoes each slope, by harmonic, slope and block, and each bend, by harmonic, block and bend."""
    middles, turn = np.linspace(-1, 1, 2 * _BLOCKS + 1)[1::2], -1j * HARMONICS[:, np.newaxis, np.newaxis]
    sloped, bent = np.exp(turn * np.outer(_SLOPES, middles)), np.exp(turn * np.outer(middles**2, _BENDS))
    return sloped.astype(np.complex64), bent.astype(np.complex64)
