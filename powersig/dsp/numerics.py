"""Routines on arrays: float16, frames, the statistics of a series, and power spectra.

float16 is the type of the public H200 traces, and NumPy converts and compares it one value at a time.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from powersig.trace import Floats

PerRow: TypeAlias = Any  # a number for one series, and an array for rows of them

FRAME_S = 0.002
# A float16's exponent and mantissa, moved 13 bits up, spell a float32 that is 2**112 times too small.
HALF_SIGN_AND_BODY, HALF_SCALE = np.int32(-0x70002000), np.float32(2.0**112)  # the mask is 0x8FFFE000
HALF_EXPONENT = 0x7C00  # all ones in NaN and the infinities
_BATCH_SAMPLES = 1 << 18
_DECAYED = math.exp(-1)


def working_type(samples: Floats) -> np.dtype[np.floating[Any]]:
    """The narrowest type that computes quickly and loses nothing of these samples."""
    return np.dtype(np.float64 if samples.dtype.itemsize > 4 else np.float32)


def widen(samples: Floats, out: Floats | None = None) -> Floats:
    """Copy finite samples into their working type, exactly."""
    out = np.empty(samples.shape, working_type(samples)) if out is None else out
    if samples.dtype != np.float16 or out.dtype != np.float32:
        np.copyto(out, samples)
        return out
    bits = out.view(np.int32)
    np.copyto(bits, samples.view(np.int16))
    bits <<= 13
    bits &= HALF_SIGN_AND_BODY
    out *= HALF_SCALE
    return out


def all_finite(samples: Floats) -> bool:
    """Whether a non-empty array holds neither NaN nor an infinity."""
    if samples.dtype != np.float16:
        return bool(np.isfinite(samples).all())
    # An exponent of all ones makes the largest signed integers if the sign is clear, the largest unsigned if set.
    return bool(samples.view(np.int16).max() < HALF_EXPONENT and samples.view(np.uint16).max() < 0x8000 | HALF_EXPONENT)


def frames(samples: Floats, length: int) -> Floats:
    """View the samples as rows of `length`, without the partial last one."""
    return samples[: len(samples) // length * length].reshape(-1, length)


def frame_means(samples: Floats, length: int) -> Floats:
    """The mean of each of the `frames`. A product is far faster than `mean` over such short rows."""
    return np.asarray(frames(samples, length) @ np.full(length, 1 / length, samples.dtype))


def overlapping(samples: Floats, length: int) -> Floats:
    """View every run of `length` samples as a row, as `sliding_window_view` does at ten times the cost."""
    samples = np.ascontiguousarray(samples)
    return np.ndarray((len(samples) - length + 1, length), samples.dtype, samples, strides=samples.strides * 2)


def _centred(rows: Floats) -> Floats:
    wide = rows if rows.dtype == working_type(rows) else widen(rows)
    return np.asarray(wide - wide.mean(axis=-1, keepdims=True))


def envelope(samples: Floats, rate_hz: float) -> Floats:
    """The standard deviation of each 2 ms frame, as float64."""
    centred = _centred(frames(samples, round(rate_hz * FRAME_S)))
    return np.asarray(np.sqrt(np.einsum("ij,ij->i", centred, centred).astype(np.float64) / centred.shape[1]))


def moments(values: Floats) -> tuple[PerRow, PerRow, PerRow]:
    """The population standard deviation, skewness and excess kurtosis. A constant has neither of the last two."""
    centred, count = values - values.mean(axis=-1, keepdims=True), values.shape[-1]
    deviation = np.sqrt(np.vecdot(centred, centred) / count)
    scaled = centred / np.where(deviation > 0, deviation, np.inf)[..., np.newaxis]
    squares = scaled * scaled
    return deviation, np.vecdot(squares, scaled) / count, np.vecdot(squares, squares) / count - 3 * (deviation > 0)


def percentiles(values: Floats, percents: tuple[float, ...]) -> list[PerRow]:
    """Linearly interpolated percentiles. `numpy.percentile` gives the same, but imports 10 ms of code to do so."""
    ordered, wide = np.sort(values).T, np.float64 if values.ndim > 1 else float
    places = [percent / 100 * (len(ordered) - 1) for percent in percents]
    return [(low := wide(ordered[int(at)])) + (wide(ordered[math.ceil(at)]) - low) * (at % 1) for at in places]


def autocorrelation(values: Floats, lags: int | None = None) -> Floats:
    """The biased autocorrelation of each row minus its mean, over its value at lag 0. Zeros for a constant."""
    *outer, length = values.shape
    lags = lags or length
    size = min(factor << ((length + lags - 1) // factor).bit_length() for factor in (1, 3, 5))
    # NumPy transforms several rows at once only if it does not have to pad them itself.
    padded = np.zeros((*outer, size), np.result_type(values, np.float32))
    padded[..., :length] = _centred(values)
    lines = np.fft.rfft(padded)
    lines *= lines.conj()
    sums = np.fft.irfft(lines, size)
    return np.asarray(sums[..., :lags] / np.where(sums[..., :1] > 0, sums[..., :1], np.inf))


def repetition(correlation: Floats, lags: int | None = None) -> tuple[PerRow, PerRow]:
    """The largest autocorrelation and its lag, from the first non-positive one up to half the record, or zeros."""
    half = correlation[..., : lags or max(correlation.shape[-1] // 2, 1)]
    later = np.where(np.logical_or.accumulate(half <= 0, axis=-1), half, 0)
    return later.max(axis=-1), later.argmax(axis=-1)


def decay_lag(correlation: Floats) -> PerRow:
    """The lag at which an autocorrelation first falls to 1/e, interpolated."""
    lag = (correlation <= _DECAYED).argmax(axis=-1, keepdims=True)
    after, before = (np.take_along_axis(correlation, each, axis=-1) for each in (lag, lag - 1))
    return (lag - (_DECAYED - after) / np.where(lag > 0, before - after, np.inf)).sum(axis=-1)


@dataclass(frozen=True)
class Spectrum:
    """The power in each bin above 0 Hz. The bins sum to about the signal's variance. `share` also suits rows of them.

    `at_zero` is the 0 Hz bin. It is not empty: a segment whose mean was removed has one again under the taper.
    """

    frequency_hz: Floats
    power: Floats
    at_zero: PerRow = 0.0

    def from_zero(self) -> "Spectrum":
        """The same with the 0 Hz bin as its first."""
        return Spectrum(np.append(0.0, self.frequency_hz), np.append(self.at_zero, self.power))

    def between(self, low_hz: float, high_hz: float) -> "Spectrum":
        """The bins in (low, high]."""
        first, stop = self.frequency_hz.searchsorted([low_hz, high_hz], side="right")
        return Spectrum(self.frequency_hz[first:stop], self.power[..., first:stop])

    def share(self, low_hz: float, high_hz: float) -> PerRow:
        """The share of the power that lies in (low, high]. With no power at all, 0."""
        total = self.power.sum(axis=-1)
        return self.between(low_hz, high_hz).power.sum(axis=-1) / np.where(total > 0, total, np.inf)

    def centroid_hz(self) -> float:
        """The power-weighted mean frequency."""
        return float(self.frequency_hz @ self.power / self.power.sum())

    def rolloff_hz(self, share: float) -> float:
        """The first bin at which the running sum reaches a share of the power."""
        running = self.power.cumsum()
        return float(self.frequency_hz[running.searchsorted(share * running[-1])])

    def flatness(self) -> float:
        """The geometric over the arithmetic mean of the bins that hold power."""
        power = self.power[self.power > 0]
        return float(np.exp(np.log(power).mean()) / power.mean()) if len(power) else 0.0


@lru_cache(maxsize=8)
def _hann(points: int, dtype: np.dtype[np.floating]) -> Floats:
    return np.hanning(points).astype(dtype)


def mean_periodogram(segments: Floats, rate_hz: float, taper: Floats | None = None) -> Spectrum:
    """Average the one-sided spectra of the rows, less their means, under a symmetric Hann window or a `taper`."""
    (*outer, count, points), dtype = segments.shape, working_type(segments)
    window = _hann(points, dtype) if taper is None else taper
    squares = np.zeros((*outer, points // 2 * 2 + 2))
    # Batches stay in the cache, and a multiple of four rows fills the vector lanes of NumPy's FFT.
    rows = max(4, _BATCH_SAMPLES // points // 4 * 4)
    for first in range(0, count, rows):
        batch = _centred(segments[..., first : first + rows, :])
        batch *= window
        # Without a `norm`, NumPy transforms float32 in double precision, at half the speed.
        parts = np.fft.rfft(batch, norm="forward").view(dtype)
        squares += np.einsum("...ij,...ij->...j", parts, parts)
    one_sided = 2 * points / count / float(window @ window)
    power = (squares[..., 2::2] + squares[..., 3::2]) * one_sided
    power[..., -1] /= 2 - points % 2  # the Nyquist bin has no twin
    return Spectrum(np.arange(1, points // 2 + 1) * (rate_hz / points), power, squares[..., 0] * one_sided / 2)


def welch(samples: Floats, rate_hz: float, points: int) -> Spectrum:
    """Welch's estimate for each row, from half-overlapping segments of `points` samples, or one shorter segment."""
    points = min(points, samples.shape[-1])
    return mean_periodogram(sliding_window_view(samples, points, axis=-1)[..., :: points - points // 2, :], rate_hz)
