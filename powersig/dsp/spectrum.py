"""Power spectra, the envelope and its autocorrelation."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from powersig.dsp.half import widen, working_type
from powersig.trace import Floats

FRAME_S = 0.002
_BATCH_SAMPLES = 1 << 18


@dataclass(frozen=True)
class Spectrum:
    """The power in each bin above 0 Hz. The bins sum to about the signal's variance.

    `at_zero` is the 0 Hz bin. It is not empty: a segment whose mean was removed has one again under the taper.
    """

    frequency_hz: Floats
    power: Floats
    at_zero: float = 0.0

    def from_zero(self) -> "Spectrum":
        """The same with the 0 Hz bin as its first."""
        return Spectrum(np.append(0.0, self.frequency_hz), np.append(self.at_zero, self.power))

    def between(self, low_hz: float, high_hz: float) -> "Spectrum":
        """The bins in (low, high]."""
        first, stop = self.frequency_hz.searchsorted([low_hz, high_hz], side="right")
        return Spectrum(self.frequency_hz[first:stop], self.power[first:stop])

    def share(self, low_hz: float, high_hz: float) -> float:
        """The share of the power that lies in (low, high]. With no power at all, 0."""
        total = self.power.sum()
        return float(self.between(low_hz, high_hz).power.sum() / total) if total else 0.0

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


def _centred(rows: Floats) -> Floats:
    wide = rows if rows.dtype == working_type(rows) else widen(rows)
    return np.asarray(wide - wide.mean(axis=1, keepdims=True))


def mean_periodogram(segments: Floats, rate_hz: float, taper: Floats | None = None) -> Spectrum:
    """Average the one-sided spectra of the rows, less their means, under a symmetric Hann window or a `taper`."""
    count, points = segments.shape
    dtype = working_type(segments)
    window = _hann(points, dtype) if taper is None else taper
    squares = np.zeros(points // 2 * 2 + 2)
    # Batches stay in the cache, and a multiple of four rows fills the vector lanes of NumPy's FFT.
    rows = max(4, _BATCH_SAMPLES // points // 4 * 4)
    for first in range(0, count, rows):
        batch = _centred(segments[first : first + rows])
        batch *= window
        # Without a `norm`, NumPy transforms float32 in double precision, at half the speed.
        parts = np.fft.rfft(batch, norm="forward").view(dtype)
        squares += np.einsum("ij,ij->j", parts, parts)
    one_sided = 2 * points / count / float(window @ window)
    power = (squares[2::2] + squares[3::2]) * one_sided
    if points % 2 == 0:
        power[-1] /= 2
    return Spectrum(np.arange(1, len(power) + 1) * (rate_hz / points), power, float(squares[0]) * one_sided / 2)


def welch(samples: Floats, rate_hz: float, points: int) -> Spectrum:
    """Welch's estimate from half-overlapping segments of `points` samples, or one shorter segment."""
    points = min(points, len(samples))
    return mean_periodogram(overlapping(samples, points)[:: points - points // 2], rate_hz)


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


def envelope(samples: Floats, rate_hz: float) -> Floats:
    """The standard deviation of each 2 ms frame, as float64."""
    centred = _centred(frames(samples, round(rate_hz * FRAME_S)))
    return np.asarray(np.sqrt(np.einsum("ij,ij->i", centred, centred).astype(np.float64) / centred.shape[1]))


def autocorrelation(values: Floats) -> Floats:
    """The biased autocorrelation of each row minus its mean, over its value at lag 0. Zeros for a constant."""
    length = values.shape[-1]
    size = min(factor << ((2 * length - 1) // factor).bit_length() for factor in (1, 3, 5))
    sums = np.fft.irfft(np.abs(np.fft.rfft(values - values.mean(axis=-1, keepdims=True), size)) ** 2, size)
    return np.asarray(sums[..., :length] / np.where(sums[..., :1] > 0, sums[..., :1], np.inf))
