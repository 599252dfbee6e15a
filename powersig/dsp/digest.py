"""Overlapping probe windows from a digest of the stream, so that each sample is worked on once and not once a window.

A digest holds what the health checks, the envelope and the spectrum below 20 kHz need. It is a fifth of the size of
the samples, and moving it on by a hop takes only the samples that are new.
"""

import math
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from powersig.dsp import health
from powersig.dsp.front_end import COIL_CORNER_HZ, SLOW_RATE_HZ, Backlog, FrontEnd, ProbeConditioner, Window
from powersig.dsp.mains import find_hum, may_hum
from powersig.dsp.numerics import FRAME_S, Spectrum, frame_means, frames, mean_periodogram, overlapping
from powersig.dsp.resample import LowPass, Resampler
from powersig.trace import Floats, Trace

RATE_HZ = 200_000.0
_TOP_HZ = 20e3
FRAME = round(RATE_HZ * FRAME_S)
_CELL = round(RATE_HZ / SLOW_RATE_HZ)
_THINNING = 4
_LOW_PASS = LowPass.between(_TOP_HZ, RATE_HZ / _THINNING - _TOP_HZ, 100)  # reaches less than a frame to either side
_HALF_STEP = math.pi * COIL_CORNER_HZ / RATE_HZ
_SETTLE = 50 * FRAME  # 21 time constants of the high-pass
# Beyond these the squares of float32 overflow or vanish. The plain conditioner scales each window first.
_VARIANCE_RANGE = (1e-24, 1e24)


class _Digest(NamedTuple):
    """Whole frames of a stream: the mean and the variance of each cell of 50 samples, and the band below 20 kHz.

    `raw_means` are those before any high-pass.
    """

    means: Floats
    raw_means: Floats
    variances: Floats
    low: Floats

    def part(self, start: int, stop: int) -> "_Digest":
        """The digest of the samples from `start` up to `stop`, both at the edge of a frame."""
        cells, low = slice(start // _CELL, stop // _CELL), self.low[start // _THINNING : stop // _THINNING]
        return _Digest(self.means[cells], self.raw_means[cells], self.variances[cells], low)

    def envelope(self) -> Floats:
        per_frame = FRAME // _CELL
        between = (self.means - frame_means(self.means, per_frame).repeat(per_frame)) ** 2
        return np.sqrt(frame_means(self.variances + between, per_frame))


@dataclass(frozen=True, kw_only=True)
class DigestedWindow(Window):
    """A window whose `samples` hold only the band below 20 kHz, at a quarter of the rate. `envelope` is of all."""

    envelope: Floats
    cell_means: Floats
    cell_variances: Floats

    def low_spectrum(self, points: int) -> tuple[Spectrum, float]:
        """Welch's estimate up to 20 kHz, and the power in all bins, as segments of `points` full-rate samples give."""
        assert self.samples is not None
        taper, cells, weights, by_cell = _segments(len(self.samples) * _THINNING, points)
        spectrum = mean_periodogram(overlapping(self.samples, len(taper))[:: len(taper) // 2], self.rate_hz, taper)
        halves = frame_means(self.samples, len(taper) // 2).astype(np.float64)
        means, levels = self.cell_means, (halves[:-1] + halves[1:]) / 2
        # By Parseval the bins sum to the tapered segment's energy. The taper hardly changes within a cell.
        energy = by_cell @ (self.cell_variances + means * means) + weights.sum(axis=1) @ (levels * levels)
        energy -= 2 * levels @ np.einsum("ij,ij->i", means.take(cells), weights)
        return spectrum.between(0, _TOP_HZ), float(energy - spectrum.at_zero)


@lru_cache(maxsize=2)
def _segments(length: int, points: int) -> tuple[Floats, NDArray[np.intp], Floats, Floats]:
    """The thinned Hann taper, the cells under each segment, their shares of its square, and those summed by cell."""
    taper = np.hanning(points)
    starts = np.arange(0, length - points + 1, points // 2)
    cells = starts[:, np.newaxis] // _CELL + np.arange(points // _CELL + 2)
    running = np.concatenate([[0], np.cumsum(taper**2)])
    first = cells * _CELL - starts[:, np.newaxis]
    weights = running[np.clip(first + _CELL, 0, points)] - running[np.clip(first, 0, points)]
    cells, weights = np.minimum(cells, length // _CELL - 1), weights / weights.sum()
    by_cell = np.bincount(cells.ravel(), weights.ravel(), length // _CELL).astype(np.float64)
    return taper[::_THINNING].astype(np.float32), cells, weights, by_cell


class _MovingDigest:
    """The digest of the latest window, as it is or high-passed."""

    def __init__(self, *, high_passed: bool) -> None:
        self._high_passed, self._first = high_passed, 0
        self._held: _Digest | None = None

    def move(self, stream: Backlog, first: int, length: int) -> _Digest:
        """Digest a window that begins at position `first`, from the one before as far as they overlap."""
        moved, lead = first - self._first, _SETTLE if self._high_passed else FRAME
        # The last frame is done again: its filter had to do without the samples that followed.
        kept = length - moved - FRAME
        if self._held is None or moved % FRAME or kept < 2 * lead:
            parts = [self._digest(stream.take(first, first + length))]
        else:
            # Each window's high-pass starts afresh, so its opening is its own.
            own = lead if self._high_passed else 0
            parts = [self._digest(stream.take(first, first + own + FRAME)).part(0, own)] if own else []
            parts.append(self._held.part(moved + own, moved + kept))
            parts.append(self._digest(stream.take(first + kept - lead, first + length)).part(lead, length))
        self._first, self._held = first, _Digest(*map(np.concatenate, zip(*parts, strict=True)))
        return self._held

    @np.errstate(all="ignore")
    def _digest(self, samples: Floats) -> _Digest:
        cells = frames(_high_pass(samples) if self._high_passed else samples, _CELL)
        # Without its level, a small signal on a large offset keeps its digits through the sums.
        level = frame_means(cells[0], _CELL)[0]
        cells = cells - level
        low = Resampler(RATE_HZ, RATE_HZ / _THINNING, _LOW_PASS).whole(cells.ravel()) + level
        means = frame_means(cells.ravel(), _CELL)
        cells -= means[:, np.newaxis]
        variances = np.einsum("ij,ij->i", cells, cells).astype(np.float64) / _CELL
        means = means.astype(np.float64) + level
        return _Digest(means, frame_means(samples, _CELL).astype(float) if self._high_passed else means, variances, low)


def _high_pass(samples: Floats) -> Floats:
    """`front_end.high_pass` as a recursion over whole cells, which is far faster and differs by parts in a million.

    The filter is the bilinear transform of the coil's. Within a cell it is a matrix product, to which all earlier cells
    add one decaying state.
    """
    within, into_state, from_state, decay = _high_pass_terms(samples.dtype)
    cells = frames(samples - samples[: round(1 / (2 * _HALF_STEP)) + 1].mean(), _CELL)
    states = np.convolve(cells @ into_state, decay)[: len(cells), np.newaxis]
    return np.asarray((cells @ within + states * from_state).ravel())


@lru_cache(maxsize=2)
def _high_pass_terms(dtype: np.dtype[np.floating]) -> list[Floats]:
    """What a cell adds to itself and to the state, what the state adds to it, and the state's decay cell by cell."""
    gain, pole, places = 1 / (1 + _HALF_STEP), (1 - _HALF_STEP) / (1 + _HALF_STEP), np.arange(_CELL)
    tail, lags = gain * (pole - 1) * pole**places, places - places[:, np.newaxis]
    within = np.where(lags > 0, tail[np.maximum(lags - 1, 0)], gain * (lags == 0))
    decay = np.append(0, pole ** np.arange(0, _SETTLE, _CELL))
    return [each.astype(dtype) for each in (within, pole ** places[::-1], tail, decay)]


class DigestingConditioner(ProbeConditioner):
    """Gives a `DigestedWindow` where it can, and otherwise what `ProbeConditioner` gives. Their checks agree."""

    def __init__(self, trace: Trace, front_end: FrontEnd) -> None:
        super().__init__(trace, front_end)
        self._plain, self._passed = _MovingDigest(high_passed=False), _MovingDigest(high_passed=True)

    def _window(self, stream: Backlog, first: int, length: int, raw: Window) -> Window:
        """As a rule only the window's newest samples are read."""
        samples, is_dc = partial(stream.take, first, first + length), self._trace.coupling == "dc"
        digest = None if stream.end < length else (self._passed if is_dc else self._plain).move(stream, first, length)
        if digest is None or not (found := self._standardised(digest)):
            return super()._window(stream, first, length, raw)
        if may_hum(digest.raw_means, self.rate_hz / _CELL) and (hum := find_hum(whole := samples(), self.rate_hz)):
            return self._conditioned(raw, whole, hum)  # it is fitted anew, so windows share nothing
        needs_pass, note = self._coupling(*found)
        if needs_pass and not is_dc:
            digest = self._passed.move(stream, first, length)
            if not (found := self._standardised(digest)):
                return self._conditioned(raw, samples(), None)
        slow, level, scale = found
        envelope = digest.envelope() / scale
        # The rhythm is asked first, as work always has one and its samples then need not be looked at.
        is_noise = health.has_no_rhythm(envelope) and health.is_gaussian(
            _high_pass(samples()) if needs_pass else samples(), level, scale
        )
        low = digest.low - level
        low = np.multiply(low, 1 / scale, out=low).astype(np.float32, copy=False)
        return DigestedWindow(
            raw.start_s,
            raw.end_s,
            low,
            RATE_HZ / _THINNING,
            raw.problem or health.check_hum(slow),
            raw.notes + note,
            raw_rate_hz=raw.raw_rate_hz,
            noise_only=is_noise,
            coloured=is_noise and health.is_coloured(low, RATE_HZ / _THINNING),
            loudness=scale,
            envelope=envelope,
            cell_means=(digest.means - level) / scale,
            cell_variances=digest.variances / scale**2,
        )

    @np.errstate(all="ignore")
    def _standardised(self, digest: _Digest) -> tuple[Spectrum, float, float] | None:
        """The slow spectrum at unit variance, the mean and the standard deviation. None if they cannot be trusted."""
        variance = float(digest.variances.mean() + digest.means.var())
        if not _VARIANCE_RANGE[0] < variance < _VARIANCE_RANGE[1]:
            return None
        level, scale = float(digest.means.mean()), math.sqrt(variance)
        means = ((digest.means - level) / scale).astype(np.float32)
        return mean_periodogram(means[np.newaxis], self.rate_hz / _CELL), level, scale
