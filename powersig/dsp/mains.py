"""Find mains hum in a window, so that it can be subtracted.

`candidates` and `follow_cycles` find where the cycles of the mains lie. They work on the differences between samples,
which are nearly free of the load's level. Each stretch is weighted by the inverse of its power: hum goes on through a
job's pauses, and there it is seen best. The hum's waveform is the weighted mean of those cycles (synchronous
averaging), less the harmonics that are noise or the workload's.

Hum only adds to the signal. Work that repeats at some rate also gets louder and quieter at that rate, and it has
further lines between those of the mains. So a line counts as hum only as far as it stands above the noise, above its
neighbours, and above what a line in the loudness would explain. The constants are powersig's own, and
docs/features.md says what they were tried on.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.polynomial import legendre
from numpy.typing import NDArray

from powersig.dsp.health import MAX_HUM_SHARE, Problem, hum_dominates
from powersig.dsp.numerics import FRAME_S, frame_means, frames, overlapping
from powersig.trace import Floats

# Finding the cycles.
_GRIDS_HZ = (50, 60)
_MAX_OFFSET_HZ = 0.35
_SMOOTHING_S = 0.016  # long enough for a steady power, and short enough to find a pause of 20 ms
_LINE_SNR = 8  # one bin of noise in 3,000 stands this far above its mean
_LEAST_SCORE = 1.5  # a lone line needs 20 times the noise
_CANDIDATE_EVIDENCE = 2.5  # half of what decides, since drift has yet to be undone
_TRACK_POINTS = 64
_BLOCKS = 48
# Radians of the fundamental at a window's ends. Over 5 s: 0.08 Hz beside the first guess, and 0.03 Hz/s of drift.
_SLOPES, _BENDS = np.linspace(-1.2, 1.2, 49), np.linspace(-0.6, 0.6, 25)
_DEGREE = 4
# About 0.3 rad of drift and 0.1 rad of each higher term are expected. That keeps a faint line from following noise.
_PRIOR = np.diag([1e-6, 1e-6, 5, 50, 50])

# Telling hum from work.
_HARMONICS = np.arange(1, 25)  # those that decide: all lie well below the Nyquist rate of 4 kS/s
_NEAR, _RING = 4, 20  # in bins of the window: what a line spreads over, and where the noise beside it is measured
_NOISE_PEAK = 6  # the largest of a few hundred bins of noise, over their mean
_TRANSFER_MARGIN = 10  # a workload's lines scatter this much about what their lines in the loudness predict
# Steps in time with the mains beat at a depth of 12% or more, and what subtracting leaves of hum at up to 6%.
_BEAT_PROMINENCE, _BEAT_DEPTH = 3, 0.08
_SHARP, _SHARP_DEPTH = 12, 0.02  # a line in the loudness, over the median beside it, and its least depth
_COMB_TEETH, _COMB_MARGIN = 6, 2  # by chance, one or two of the harmonics meet such a line
_SURE = 1.5
_LOW = 7  # a few lines above this harmonic are far more often a layer rhythm or a loop of kernels than hum

# Subtracting it.
HUM_NOTES = {grid_hz: f"{grid_hz} Hz mains hum was removed" for grid_hz in _GRIDS_HZ}
_SHORTEST_S = 1.0  # a shorter window cannot tell a line from its surroundings
_SEARCH_HZ, _FIT_HZ, _TOP_HZ = 4000, 20_000, 7500
_POINTS, _CELL, _TABLE = 512, 4, 1 << 15  # points to a cycle for the fit, to a cell of loudness, and for subtracting
_LEAST_EVIDENCE = 5  # a lone line at 40 times the noise
_LEAST_SHARE = 2e-4  # of the power
_MAX_LEFT = 0.01  # of the power
_MAX_ALIASED = 0.05  # of the lines that are in step with the work


@dataclass(frozen=True)
class HumLines:
    """Squared amplitudes of a window's harmonics, and of what lies about them.

    `around` has a row of the spectrum for each harmonic, with that in its middle and half the mains frequency to either
    side. `loudness` has such rows of the relative loudness, for the `_HARMONICS`. `away` is each column's distance from
    the middle, in bins of the window.
    """

    power: Floats
    around: Floats
    loudness: Floats
    away: Floats

    @cached_property
    def noise(self) -> Floats:
        """The mean of the noise beside each line, from its median."""
        ring = np.sort(self.around[:, (self.away > _NEAR) & (self.away <= _RING)], axis=1)
        return np.asarray(ring[:, ring.shape[1] // 2] / math.log(2) + 1e-30)

    def in_step(self) -> NDArray[np.bool_]:
        """Mark the multiples of any rate at which the loudness plainly beats: there the work itself has lines."""
        beat, prominence = self._beat()
        beating = _HARMONICS[(prominence > _BEAT_PROMINENCE) & (beat > _BEAT_DEPTH**2)]
        harmonics = np.arange(1, len(self.power) + 1)
        return np.asarray(harmonics % np.gcd.reduce(beating) == 0 if len(beating) else harmonics < 0)

    def rough_ceiling(self, sidebands: float) -> Floats:
        """The most that noise or the work could have put on each of the `_HARMONICS`, while the hum is still in.

        Weighting copies a line to either side, at up to `sidebands` times its amplitude. Hum beats in the loudness too,
        so that explains no more than the highest neighbour. With no rows of `loudness`, this is a lower bound.
        """
        sides = np.maximum(np.sqrt(self._sides) - sidebands * np.sqrt(self.power), 0) ** 2
        explained = np.minimum(self._explained(), sides.max(axis=0)) if len(self.loudness) else 0
        return np.asarray(np.maximum(np.maximum(_NOISE_PEAK * self.noise, sides.min(axis=0)), explained))

    def ceiling(self, unweighted: Floats) -> Floats:
        """The same once the lines have been subtracted. `unweighted` is `around` with all time counted alike."""
        sides, (beat, prominence) = self._sides, self._beat()
        # Where a neighbour beats more, the work has no more on this line than on that one.
        explained = np.where(prominence > 1, self._explained(), np.minimum(self._explained(), sides.max(axis=0)))
        explained *= np.where(prominence > _BEAT_PROMINENCE, _BEAT_PROMINENCE, 1)
        # Steps of a whole number of cycles make the weights periodic too, and weighting then hides the neighbours.
        is_sharp = (beat > _SHARP * np.median(self.loudness, axis=1)) & (beat > _SHARP_DEPTH**2)
        comb = (is_sharp | (is_sharp.sum() >= _COMB_TEETH)) * _COMB_MARGIN * unweighted.max(axis=1)
        noise = _NOISE_PEAK * self.noise[: len(_HARMONICS)]
        return np.asarray(np.max([noise, sides.min(axis=0), explained, comb], axis=0))

    @cached_property
    def _sides(self) -> Floats:
        """The highest neighbour below and above each of the `_HARMONICS`. A comb has teeth on both sides."""
        return np.array([side.max(axis=1) for side in self._far(self.around)])

    def _far(self, rows: Floats) -> tuple[Floats, Floats]:
        """What lies below and above each of the `_HARMONICS`, beyond the spread of its line."""
        count = np.count_nonzero(self.away > _NEAR) // 2
        return rows[: len(_HARMONICS), :count], rows[: len(_HARMONICS), -count:]

    def _explained(self) -> Floats:
        """What each line in the loudness predicts, at the ratio that waveform and loudness have beside it."""
        waveform, loudness = (np.hstack(self._far(rows)).sum(axis=1) for rows in (self.around, self.loudness))
        return np.asarray(_TRANSFER_MARGIN * waveform / (loudness + 1e-30) * self._beat()[0])

    def _beat(self) -> tuple[Floats, Floats]:
        """The loudness's line at each harmonic, as it is and over the highest of its neighbours."""
        beat = self.loudness[:, self.away <= 1].max(axis=1)
        return beat, beat / (np.hstack(self._far(self.loudness)).max(axis=1) + 1e-30)


def evidence(standing: Floats) -> float:
    """How far lines of some `standing` speak for hum: by what they exceed `_SURE`, in a pattern that hum has."""
    excess = np.maximum(standing - _SURE, 0)
    lines = _HARMONICS[excess > 0]
    is_buzz = len(lines) >= 4 and np.gcd.reduce(lines) <= 2
    # No one high line may make the case.
    return float(excess[:_LOW].sum() + is_buzz * np.minimum(excess[_LOW:], 1.5).sum())


@dataclass(frozen=True)
class HumCandidate:
    """A possible mains frequency. `trust` is, for each harmonic, the share of its ceiling that is mere noise."""

    mains_hz: float
    evidence: float
    trust: Floats


def quiet_weights(steps: Floats, rate_hz: float) -> Floats:
    """The inverse of the running power, levelled off in the quietest twentieth and tapered at the ends."""
    squares = np.zeros(-(-len(steps) // 4) * 4)
    np.square(steps, out=squares[: len(steps)])
    blocks = frames(squares, 4) @ np.ones(4)
    power = np.convolve(blocks, np.hanning(round(_SMOOTHING_S * rate_hz / 4) | 1), "same")
    floor = max(float(np.partition(power, len(power) // 20)[len(power) // 20]), 1e-6 * float(power.mean()), 1e-300)
    position = np.arange(len(power)) * (4 / rate_hz / _SMOOTHING_S)
    return np.repeat(floor / (power + floor) * np.minimum(np.minimum(position, position[::-1]), 1), 4)[: len(steps)]


def candidates(means: Floats, rate_hz: float) -> list[HumCandidate]:
    """The mains frequencies that are worth a closer look, likeliest first. Most clean windows have none."""
    steps = np.diff(means)
    size = -(-len(steps) // 2048) * 4096
    bin_hz, weights = rate_hz / size, quiet_weights(steps, rate_hz)
    power = _power(steps * weights, size)[: round(1600 / bin_hz)]
    if not (tried_hz := _harmonic_sums(power, bin_hz)):
        return []
    copies = np.sqrt(_power(frame_means(weights, 32), size // 32))
    sidebands = float(copies[4 * size // len(steps) :].max() / copies[0])
    found, loudness = [], None
    for mains_hz in tried_hz:
        reach, bins = round(mains_hz / 2 / bin_hz) + 1, np.rint(_HARMONICS * mains_hz / bin_hz).astype(np.intp)
        away = np.abs(np.arange(-reach, reach + 1)) * (len(steps) / size)
        lines = HumLines(power[bins], overlapping(power, len(away))[bins - reach], np.empty(0), away)
        # The loudness can only explain more, so most of a workload's lines are dismissed without its spectrum.
        if evidence(lines.power / lines.rough_ceiling(sidebands)) <= _CANDIDATE_EVIDENCE:
            continue
        if loudness is None:
            loudness = _power(np.abs(steps) / np.abs(steps).mean() - 1, size) * (2 * size / len(steps)) ** 2
        ceiling = replace(lines, loudness=overlapping(loudness, len(away))[bins - reach]).rough_ceiling(sidebands)
        if (amount := evidence(lines.power / ceiling)) > _CANDIDATE_EVIDENCE:
            found.append(HumCandidate(mains_hz, amount, _NOISE_PEAK * lines.noise / ceiling))
    found.sort(key=lambda each: -each.evidence)
    # `follow_cycles` would take a near neighbour of the best to the same place.
    return found[:1] + [each for each in found if abs(each.mains_hz - found[0].mains_hz) > 0.04][:1]


def _power(values: Floats, size: int) -> Floats:
    squares = np.square(np.fft.rfft(values.astype(np.float32), size, norm="forward").view(np.float32))
    return np.asarray(squares[::2] + squares[1::2])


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
    for grid_hz in _GRIDS_HZ:
        tried_hz, bins = _tried(grid_hz, bin_hz)
        heights = above.take(bins)
        many, strong = np.log(heights).sum(axis=1), heights[:, :_LOW].sum(axis=1) - _LOW
        if strong.max() > _LEAST_SCORE:
            found.append(float(tried_hz[strong.argmax()]))
        if many.max() > _LEAST_SCORE:
            found.append(float(tried_hz[many.argmax()]))
    return list(dict.fromkeys(found))


@lru_cache(maxsize=4)
def _tried(grid_hz: int, bin_hz: float) -> tuple[Floats, NDArray[np.intp]]:
    """The frequencies that a grid may have, and a row of the bins of its harmonics for each."""
    tried_hz = grid_hz + np.arange(-_MAX_OFFSET_HZ, _MAX_OFFSET_HZ, bin_hz / len(_HARMONICS))
    return tried_hz, np.rint(np.outer(tried_hz / bin_hz, _HARMONICS)).astype(np.intp)


def fold(values: Floats, rate_hz: float, starts_s: Floats, points: int) -> Floats:
    """Interpolate values at `points` even phases of each cycle, one cycle to a row."""
    times_s = starts_s[:-1, np.newaxis] + np.diff(starts_s)[:, np.newaxis] * (np.arange(points) / points)
    return np.asarray(np.interp(times_s * rate_hz, np.arange(len(values)), values))


def follow_cycles(means: Floats, rate_hz: float, candidate: HumCandidate) -> Floats:
    """The time at which each cycle starts, from two before the first sample until two after the last.

    The phase is the polynomial that makes the harmonics most coherent, each counted against its own noise: a search
    over frequency and drift, and then Gauss-Newton steps.
    """
    steps, mains_hz = np.diff(means), candidate.mains_hz
    starts_s = np.arange(-2, len(means) / rate_hz * mains_hz + 3) / mains_hz
    weights = quiet_weights(steps, rate_hz)
    rows, weights = (fold(each, rate_hz, starts_s, _TRACK_POINTS) for each in (steps, weights))
    lines = np.fft.rfft(rows * weights)[:, _HARMONICS]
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
        turned = lines * np.exp(-1j * np.outer(basis @ terms, _HARMONICS))
        sums = turned.sum(axis=0)
        power = np.abs(sums) ** 2
        beside = np.abs(np.fft.fft(turned - np.outer(shares, sums), 512, axis=0)[8:-8]) ** 2
        clear = _HARMONICS * (power > np.maximum(_LINE_SNR, beside.max(axis=0)))
        pull, stiffness = (turned * sums.conj()).imag @ clear, float(power @ (clear * _HARMONICS))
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
    middles, turn = np.linspace(-1, 1, 2 * _BLOCKS + 1)[1::2], -1j * _HARMONICS[:, np.newaxis, np.newaxis]
    sloped, bent = np.exp(turn * np.outer(_SLOPES, middles)), np.exp(turn * np.outer(middles**2, _BENDS))
    return sloped.astype(np.complex64), bent.astype(np.complex64)


@dataclass(frozen=True)
class Hum:
    """Hum in a window. `amplitudes` are complex, by harmonic from the first, and on the scale of the samples.

    Cycles begin at `starts_s`. `left` is the RMS of what may be hum too, and cannot be subtracted.
    """

    grid_hz: int
    starts_s: Floats
    amplitudes: NDArray[np.complex128]
    left: float

    def subtract(self, samples: Floats, rate_hz: float) -> None:
        """Take the hum off the samples that it was found in, in place."""
        table = np.fft.irfft(np.append(0, self.amplitudes / 2), _TABLE, norm="forward").astype(samples.dtype)
        knots = np.arange(len(self.starts_s)) * _TABLE + 0.5
        for first in range(0, len(samples), 1 << 16):  # pieces stay in the cache
            piece = samples[first : first + (1 << 16)]
            places = np.interp(np.arange(first, first + len(piece)), self.starts_s * rate_hz, knots)
            piece -= table.take(places.astype(np.intp) & (_TABLE - 1))

    def problem(self, scale: float) -> Problem | None:
        """Why the window cannot be judged even so, given the standard deviation that it has without the hum."""
        powers = np.abs(self.amplitudes / scale) ** 2 / 2
        share = float(powers.sum() / (1 + powers.sum()))
        # One higher line comes off cleanly at any strength, and is no sign of a probe that has lost its signal.
        if share > MAX_HUM_SHARE and powers[2:].max() < 0.9 * powers.sum():
            return hum_dominates(share, self.grid_hz)
        if (self.left / scale) ** 2 > _MAX_LEFT:
            cause = f"{self.grid_hz} Hz hum is unsteady or in step with the work, so it cannot be removed"
            return Problem("mains-hum", f"{cause}; check probe and grounding")
        return None


def may_hum(means: Floats, rate_hz: float) -> bool:
    """Whether a window's means at about 4 kS/s give `find_hum` anything to look at. Those of most clean ones do not."""
    centred = means - means.mean()
    unit = float(np.abs(centred).max())
    return len(means) >= _SHORTEST_S * rate_hz and 0 < unit < math.inf and bool(candidates(centred / unit, rate_hz))


def find_hum(samples: Floats, rate_hz: float) -> Hum | None:
    """The hum in a window, at any gain and offset. None if there is none to speak of."""
    if len(samples) < _SHORTEST_S * rate_hz or rate_hz < _SEARCH_HZ:
        return None
    coarse, coarse_hz = _thinned(samples, rate_hz, _SEARCH_HZ)
    if not 0 < (unit := float(np.abs(coarse).max())) < math.inf:
        return None
    coarse /= unit
    for candidate in candidates(coarse, coarse_hz):
        mains_hz, starts_s = candidate.mains_hz, follow_cycles(coarse, coarse_hz, candidate)
        fine, fine_hz = _thinned(samples, rate_hz, _FIT_HZ)
        harmonics_hz = mains_hz * np.arange(1, min(_TOP_HZ, 0.4 * fine_hz) // mains_hz + 1)
        rows = fold(fine / unit, fine_hz, starts_s, _POINTS)
        amplitudes, lines, standing = _average(rows, mains_hz, len(harmonics_hz))
        in_step = lines.in_step()
        chosen = _plausible(lines, standing) & ~in_step
        # The load's level, which a DC-coupled probe shows, must not make the hum look slight.
        variance = float(frames(coarse, round(coarse_hz * FRAME_S)).var(axis=1).mean())
        if evidence(standing * ~in_step[: len(standing)]) < _LEAST_EVIDENCE:
            continue
        # Sampling folds a little of the work's own high harmonics onto those between them.
        if lines.power[chosen].sum() < max(2 * _LEAST_SHARE * variance, _MAX_ALIASED * lines.power[in_step].sum()):
            continue
        # Unsteady hum spreads: it lies right beside a line, beyond anything that lies further off.
        near, unsure = lines.away <= _NEAR, in_step[: len(standing)] & (standing > 0.3)
        spread = lines.around[:, near].sum(axis=1) - 3 * lines.around[:, ~near].max(axis=1)
        left = spread.clip(0, 5 * lines.power)[chosen].sum() + lines.power[: len(standing)][unsure].sum()
        # Undo the means of `_thinned`, with their delay, and the linear interpolation of `fold`.
        response = np.sinc(harmonics_hz / fine_hz) ** 3 / np.sinc(harmonics_hz / rate_hz)
        starts_s += (1 / fine_hz - 1 / rate_hz) / 2
        return Hum(round(mains_hz), starts_s, amplitudes * chosen * unit / response, math.sqrt(left / 2) * unit)
    return None


def _plausible(lines: HumLines, standing: Floats) -> NDArray[np.bool_]:
    """Mark the harmonics to subtract: the sure ones, and others above the noise that a sure one vouches for.

    The spectrum of hum falls off, so a line that tops every sure one from a third of its frequency up is the work's.
    """
    sure = np.zeros(len(lines.power), bool)
    sure[: len(standing)] = standing > _SURE
    strongest_above = np.maximum.accumulate((lines.power * sure)[::-1])[::-1]
    vouched = 2 * strongest_above[np.minimum(np.arange(len(sure)) // 3, _LOW)]
    chosen = sure | ((lines.power > 4 * lines.noise) & (lines.power < vouched))
    # Above the harmonics whose loudness is known, only its width gives the work's line away.
    chosen &= np.append(standing > 0.2, (lines.power > lines.around.max(axis=1) / 2)[len(standing) :])
    return np.asarray(chosen)


def _thinned(samples: Floats, rate_hz: float, least_hz: float) -> tuple[Floats, float]:
    """Means of a few samples each, in float64 and about zero, and their rate."""
    length = max(int(rate_hz / least_hz + 0.01), 1)
    means = frame_means(samples, length).astype(np.float64)
    return means - means.mean(), rate_hz / length


def _average(rows: Floats, mains_hz: float, count: int) -> tuple[NDArray[np.complex128], HumLines, Floats]:
    """The first harmonics of the mean of some cycles, what lies about them, and how far they stand above the work."""
    cells = frame_means(rows.ravel(), _CELL)
    slow = np.diff(cells, prepend=cells[0]).reshape(len(rows), -1)
    inner = slice(3, -4)  # the other cycles reach beyond the window
    weights: Floats = np.zeros_like(slow)
    rest = slow - slow[inner].mean(axis=0)
    for _ in range(2):
        weights[inner] = quiet_weights(rest[inner].ravel(), mains_hz * slow.shape[1]).reshape(-1, slow.shape[1])
        rest = slow - (slow * weights).sum(axis=0) / weights.sum(axis=0)
    loudness = np.zeros_like(slow)
    loudness[inner] = np.abs(rest[inner]) / (np.abs(rest[inner]).mean() + 1e-30) - 1

    ends, within = np.column_stack([weights.ravel(), np.roll(weights.ravel(), -1)]), np.arange(_CELL) / _CELL
    weights = (ends @ np.array([1 - within, within])).reshape(rows.shape)  # interpolated
    steps = np.diff(rows.ravel(), prepend=rows[0, 0]).reshape(rows.shape)
    weights /= weights.mean(axis=0)  # as the mean counts them, so that the spectrum about a line shows its error
    mean = (steps * weights).mean(axis=0)
    differenced = 1 - np.exp(-2j * np.pi * np.arange(1, count + 1) / _POINTS)
    amplitudes = 2 * np.fft.rfft(mean, norm="forward")[1 : count + 1] / differenced
    around = _around((steps - mean) * weights, count) / np.abs(differenced[:, np.newaxis]) ** 2
    padded = around.shape[1] - 1
    away = np.abs(np.arange(padded + 1) - padded // 2) * (len(rows) / padded)
    lines = HumLines(np.abs(amplitudes) ** 2, around, _around(loudness, len(_HARMONICS)), away)
    rest[: inner.start] = rest[inner.stop :] = 0
    unweighted = _around(rest, len(_HARMONICS)) / np.abs(_CELL * differenced[: len(_HARMONICS), np.newaxis]) ** 2
    return amplitudes, lines, lines.power[: len(_HARMONICS)] / lines.ceiling(unweighted)


def _around(rows: Floats, count: int) -> Floats:
    """The spectrum of some cycles as squared amplitudes, in a row about each of the first harmonics."""
    padded = -(-len(rows) // 32) * 32  # a length that the FFT is quick at
    spectrum = np.fft.rfft(rows.ravel().astype(np.float32), padded * rows.shape[1], norm="forward")
    power = (np.abs(spectrum[: (count + 1) * padded]).astype(np.float64) * (2 * padded / len(rows))) ** 2
    return sliding_window_view(power, padded + 1)[padded // 2 :: padded][:count]
