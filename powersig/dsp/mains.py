"""Find mains hum in a window, so that it can be subtracted.

The hum's waveform is the weighted mean of the window's mains cycles (synchronous averaging), less the harmonics that
are noise or the workload's. The constants are powersig's own, and docs/features.md says what they were tried on.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from powersig.dsp import grid
from powersig.dsp.health import MAX_HUM_SHARE, Problem, hum_dominates
from powersig.dsp.lines import HARMONICS, LOW, SURE, Lines, evidence
from powersig.dsp.spectrum import FRAME_S, frames
from powersig.trace import Floats

NOTES = {grid_hz: f"{grid_hz} Hz mains hum was removed" for grid_hz in grid.GRIDS_HZ}

_SHORTEST_S = 1.0  # a shorter window cannot tell a line from its surroundings
_SEARCH_HZ, _FIT_HZ, _TOP_HZ = 4000, 20_000, 7500
_POINTS, _CELL, _TABLE = 512, 4, 1 << 15  # points to a cycle for the fit, to a cell of loudness, and for subtracting
_LEAST_EVIDENCE = 5  # a lone line at 40 times the noise
_LEAST_SHARE = 2e-4  # of the power
_MAX_LEFT = 0.01  # of the power
_MAX_ALIASED = 0.05  # of the lines that are in step with the work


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
    return (
        len(means) >= _SHORTEST_S * rate_hz and 0 < unit < math.inf and bool(grid.candidates(centred / unit, rate_hz))
    )


def find_hum(samples: Floats, rate_hz: float) -> Hum | None:
    """The hum in a window, at any gain and offset. None if there is none to speak of."""
    if len(samples) < _SHORTEST_S * rate_hz or rate_hz < _SEARCH_HZ:
        return None
    coarse, coarse_hz = _thinned(samples, rate_hz, _SEARCH_HZ)
    if not 0 < (unit := float(np.abs(coarse).max())) < math.inf:
        return None
    coarse /= unit
    for candidate in grid.candidates(coarse, coarse_hz):
        mains_hz, starts_s = candidate.mains_hz, grid.follow_cycles(coarse, coarse_hz, candidate)
        fine, fine_hz = _thinned(samples, rate_hz, _FIT_HZ)
        harmonics_hz = mains_hz * np.arange(1, min(_TOP_HZ, 0.4 * fine_hz) // mains_hz + 1)
        rows = grid.fold(fine / unit, fine_hz, starts_s, _POINTS)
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
        left = (
            np.minimum(lines.spread(), 5 * lines.power)[chosen].sum()
            + lines.power[: len(standing)][in_step[: len(standing)] & (standing > 0.3)].sum()
        )
        # Undo the means of `_thinned`, with their delay, and the linear interpolation of `fold`.
        response = np.sinc(harmonics_hz / fine_hz) ** 3 / np.sinc(harmonics_hz / rate_hz)
        starts_s += (1 / fine_hz - 1 / rate_hz) / 2
        return Hum(round(mains_hz), starts_s, amplitudes * chosen * unit / response, math.sqrt(left / 2) * unit)
    return None


def _plausible(lines: Lines, standing: Floats) -> NDArray[np.bool_]:
    """Mark the harmonics to subtract: the sure ones, and others above the noise that a sure one vouches for.

    The spectrum of hum falls off, so a line that tops every sure one from a third of its frequency up is the work's.
    """
    sure = np.zeros(len(lines.power), bool)
    sure[: len(standing)] = standing > SURE
    strongest_above = np.maximum.accumulate((lines.power * sure)[::-1])[::-1]
    vouched = 2 * strongest_above[np.minimum(np.arange(len(sure)) // 3, LOW)]
    chosen = sure | ((lines.power > 4 * lines.noise()) & (lines.power < vouched))
    # Above the harmonics whose loudness is known, only its width gives the work's line away.
    chosen &= np.append(standing > 0.2, (lines.power > lines.around.max(axis=1) / 2)[len(standing) :])
    return np.asarray(chosen)


def _thinned(samples: Floats, rate_hz: float, least_hz: float) -> tuple[Floats, float]:
    """Means of a few samples each, in float64 and about zero, and their rate."""
    length = max(int(rate_hz / least_hz + 0.01), 1)
    means = (frames(samples, length) @ np.full(length, 1 / length, samples.dtype)).astype(np.float64)
    return means - means.mean(), rate_hz / length


def _average(rows: Floats, mains_hz: float, count: int) -> tuple[NDArray[np.complex128], Lines, Floats]:
    """The first harmonics of the mean of some cycles, what lies about them, and how far they stand above the work."""
    cells = frames(rows.ravel(), _CELL) @ np.full(_CELL, 1 / _CELL)
    slow = np.diff(cells, prepend=cells[0]).reshape(len(rows), -1)
    inner, weights = slice(3, -4), np.zeros_like(slow)  # the other cycles reach beyond the window
    rest = slow - slow[inner].mean(axis=0)
    for _ in range(2):
        weights[inner].flat = grid.quiet_weights(rest[inner].ravel(), mains_hz * slow.shape[1])
        rest = slow - (slow * weights).sum(axis=0) / weights.sum(axis=0)
    loudness = np.zeros_like(slow)
    loudness[inner] = np.abs(rest[inner]) / (np.abs(rest[inner]).mean() + 1e-30) - 1

    weights = np.interp(np.arange(rows.size) / _CELL, np.arange(weights.size), weights.ravel()).reshape(rows.shape)
    steps = np.diff(rows.ravel(), prepend=rows[0, 0]).reshape(rows.shape)
    weights /= weights.mean(axis=0)  # as the mean counts them, so that the spectrum about a line shows its error
    mean = (steps * weights).mean(axis=0)
    differenced = 1 - np.exp(-2j * np.pi * np.arange(1, count + 1) / _POINTS)
    amplitudes = 2 * np.fft.rfft(mean, norm="forward")[1 : count + 1] / differenced
    around = _around((steps - mean) * weights, count) / np.abs(differenced[:, np.newaxis]) ** 2
    padded = around.shape[1] - 1
    away = np.abs(np.arange(padded + 1) - padded // 2) * (len(rows) / padded)
    lines = Lines(np.abs(amplitudes) ** 2, around, _around(loudness, len(HARMONICS)), away)
    rest[: inner.start] = rest[inner.stop :] = 0
    unweighted = _around(rest, len(HARMONICS)) / np.abs(_CELL * differenced[: len(HARMONICS), np.newaxis]) ** 2
    return amplitudes, lines, lines.power[: len(HARMONICS)] / lines.ceiling(unweighted)


def _around(rows: Floats, count: int) -> Floats:
    """The spectrum of some cycles as squared amplitudes, in a row about each of the first harmonics."""
    padded = -(-len(rows) // 32) * 32  # a length that the FFT is quick at
    spectrum = np.fft.rfft(rows.ravel().astype(np.float32), padded * rows.shape[1], norm="forward")
    power = (np.abs(spectrum[: (count + 1) * padded]).astype(np.float64) * (2 * padded / len(rows))) ** 2
    return sliding_window_view(power, padded + 1)[padded // 2 :: padded][:count]
