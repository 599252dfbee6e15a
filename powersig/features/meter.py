"""Features of a power meter's log. Unlike the probe sets they keep the level, most of what a meter knows.

`meter` is for logs of about one reading a second. `meter10` and `meter1k` keep what faster sensors have, and so need
shorter windows. All are computed for many windows at once, since a day of one node holds tens of thousands.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from powersig.dsp.compiled import compiled
from powersig.dsp.front_end import FrontEnd, Window
from powersig.dsp.numerics import autocorrelation, decay_lag, percentiles, repetition, welch
from powersig.features.feature_set import FeatureSet, bands_between, plain_columns
from powersig.trace import Floats

_LEVEL = ("mean_w", "p10_w", "p50_w", "p90_w", "std_w", "step_w")
_SHAPE = ("skew", "kurtosis", "dip_fraction", "ac_lag1", "ac_peak", "ac_decay_s")
_DIP_LEVEL = 0.8  # of the 90th percentile
# Polling is never quite on time, so a log of 10 Hz often has 8 or 9 readings a second.
_LEAST_SHARE_OF_RATE = 0.75
_BRIEF, _VECTOR = 400, 8  # up to so many readings, sums are faster than Fourier transforms


@dataclass(frozen=True)
class MeterFeatures:
    """`bands_hz` names the shares of a spectrum that is Welch's estimate from segments of `points` readings."""

    points: int
    bands_hz: Mapping[str, tuple[float, float]]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(f"meter_{name}" for name in (*_LEVEL, *_SHAPE, *self.bands_hz))

    def __call__(self, window: Window) -> dict[str, float]:
        assert window.samples is not None
        return dict(zip(self.names, self.of_rows(window.samples[np.newaxis], window.rate_hz)[0].tolist(), strict=True))

    def of_rows(self, power_w: Floats, rate_hz: float) -> Floats:
        """A row of the `names` for each row of readings."""
        power_w, length = np.ascontiguousarray(power_w, float), power_w.shape[1]
        lags = max(length // 2, 2)  # by when every series has decayed
        p10, p50, p90 = percentiles(power_w, (10, 50, 90))
        mean, deviation, step, *shape = _statistics(power_w, _DIP_LEVEL * p90)
        correlation = _correlation(power_w, mean, lags).T if length <= _BRIEF else autocorrelation(power_w, lags)
        rhythm = [correlation[:, 1], repetition(correlation, lags)[0], decay_lag(correlation) / rate_hz]
        shares = self._shares(power_w - mean[:, np.newaxis], rate_hz)
        return np.array([mean, p10, p50, p90, deviation, step, *shape, *rhythm, *shares]).T

    def _shares(self, power_w: Floats, rate_hz: float) -> Floats:
        if (length := power_w.shape[1]) > _BRIEF:
            spectrum = welch(power_w, rate_hz, self.points)
            return np.array([spectrum.share(*band) for band in self.bands_hz.values()])
        transform, bands = _as_products(points := min(self.points, length), rate_hz, tuple(self.bands_hz.values()))
        firsts = range(0, length - points + 1, points - points // 2)
        total, *parts = np.sum([bands @ np.square(power_w[:, n : n + points] @ transform).T for n in firsts], axis=0)
        return np.asarray(parts / np.where(total > 0, total, np.inf))


@lru_cache(maxsize=8)
def _as_products(points: int, rate_hz: float, bands_hz: tuple[tuple[float, float], ...]) -> tuple[Floats, Floats]:
    """For `welch`: a matrix that gives the parts of a segment's bins, and one that sums them in all and by band."""
    bins, numbers = (
        np.fft.rfft((np.eye(points) - 1 / points) * np.hanning(points)),
        np.arange(points // 2 + 1).repeat(2),
    )
    frequency_hz, sides = numbers[2:] * (rate_hz / points), np.where(2 * numbers[2:] == points, 1.0, 2.0)
    bands = [sides * (low < frequency_hz) * (frequency_hz <= high) for low, high in ((0, np.inf), *bands_hz)]
    return bins[:, 1:].copy().view(float), np.array(bands)


@compiled
def _statistics(power_w: Floats, dips_w: Floats) -> Floats:
    """Of each row: the mean, deviation and mean step, the skewness and excess kurtosis, and the share under a level."""
    found, count = np.zeros((6, len(power_w))), power_w.shape[1]
    for row in range(len(power_w)):
        own, mean, steps, dips, second, third, fourth = power_w[row], 0.0, 0.0, 0.0, 0.0, 0.0, 0.0
        for n in range(count):
            mean, dips = mean + own[n], dips + (1.0 if own[n] < dips_w[row] else 0.0)
        for n in range(count - 1):
            steps += abs(own[n + 1] - own[n])
        mean, step = mean / count, steps / (count - 1)
        scale = 1 / step if step else 0.0  # which keeps the powers within range
        for n in range(count):
            value = (own[n] - mean) * scale
            second, third, fourth = second + value**2, third + value**3, fourth + value**4
        spread = math.sqrt(second / count)
        found[0, row], found[1, row], found[2, row], found[5, row] = mean, spread * step, step, dips / count
        if spread:
            found[3, row], found[4, row] = third / count / spread**3, fourth / count / spread**4 - 3
    return found


@compiled
def _correlation(power_w: Floats, means_w: Floats, lags: int) -> Floats:
    """As `autocorrelation`, but by lag and row. Zeros after each row let four lags share a pass."""
    found, count = np.empty((lags + 3, len(power_w))), power_w.shape[1]
    own = np.zeros(count + lags + _VECTOR + 3)
    for row in range(len(power_w)):
        for n in range(count):
            own[n] = power_w[row, n] - means_w[row]
        for lag in range(0, lags, 4):
            later, a, b, c, d = own[lag:], 0.0, 0.0, 0.0, 0.0
            for n in range(-((lag - count) // _VECTOR) * _VECTOR):
                a, b = a + own[n] * later[n], b + own[n] * later[n + 1]
                c, d = c + own[n] * later[n + 2], d + own[n] * later[n + 3]
            found[lag, row], found[lag + 1, row], found[lag + 2, row], found[lag + 3, row] = a, b, c, d
        scale = 1 / found[0, row] if found[0, row] else 0.0
        for lag in range(lags):
            found[lag, row] *= scale
    return found[:lags]


def _meter_set(name: str, rate_hz: float, window_s: float, compute: MeterFeatures) -> FeatureSet:
    note = (
        "On slow meter logs, expect about chance, or worse, on unseen model families: a meter shows how hard a GPU "
        "works, not at what. A meter model recognises the workloads that it was trained on, and none ships."
    )
    columns = plain_columns(compute.names, dict.fromkeys(compute.names, "asinh"))
    return FeatureSet(name, 1, FrontEnd("meter", rate_hz), window_s, compute.names, compute, columns, notes=(note,))


METER = _meter_set("meter", 1.0, 60.0, MeterFeatures(64, {"frac_slow": (0, 0.1), "frac_fast": (0.3, 0.5)}))
FAST_METERS = (
    _meter_set("meter10", 10.0, 15.0, MeterFeatures(64, bands_between(0, 0.5, 2, 5))),
    _meter_set("meter1k", 1000.0, 15.0, MeterFeatures(2048, bands_between(0, 2, 10, 50, 150, 500))),
)


def meter_set_for(rate_hz: float) -> FeatureSet:
    """The fastest set that a meter can feed."""
    fed = (each for each in reversed(FAST_METERS) if rate_hz >= _LEAST_SHARE_OF_RATE * each.front_end.rate_hz)
    return next(fed, METER)
