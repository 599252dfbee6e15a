"""Statistics of a slow series, such as a meter's readings, and the sixteen that describe a probe's envelope."""

import math
from typing import Any, TypeAlias

import numpy as np

from powersig.dsp.front_end import Window
from powersig.dsp.spectrum import FRAME_S, autocorrelation, envelope, welch
from powersig.features.feature_set import Column, Scale, plain_columns
from powersig.trace import Floats

PerRow: TypeAlias = Any  # a number for one series, and an array for rows of them

_DECAYED = math.exp(-1)
_BANDS_HZ = {
    "0p5_2hz": (0.5, 2),
    "2_10hz": (2, 10),
    "10_50hz": (10, 50),
    "50_150hz": (50, 150),
    "150_250hz": (150, 250),
}
_SHAPE = ("cv", "skew", "kurtosis", "p10_over_p50", "p90_over_p50", "p99_over_p50", "iqr_over_median")
_RHYTHM = ("ac_lag1", "ac_peak", "ac_peak_lag_s", "spec_flatness")


def moments(values: Floats) -> tuple[PerRow, PerRow, PerRow]:
    """The population standard deviation, skewness and excess kurtosis. A constant has neither of the last two."""
    centred, count = values - values.mean(axis=-1, keepdims=True), values.shape[-1]
    deviation = np.sqrt(np.vecdot(centred, centred) / count)
    scaled = centred / np.where(deviation > 0, deviation, np.inf)[..., np.newaxis]
    squares = scaled * scaled
    return deviation, np.vecdot(squares, scaled) / count, np.vecdot(squares, squares) / count - 3 * (deviation > 0)


def percentiles(values: Floats, percents: tuple[float, ...]) -> list[float]:
    """Linearly interpolated percentiles. `numpy.percentile` gives the same, but imports 10 ms of code to do so."""
    ordered, found = np.sort(values), []
    for percent in percents:
        below, beyond = divmod(percent / 100 * (len(values) - 1), 1)
        low = float(ordered[int(below)])
        found.append(low + (float(ordered[int(below) + 1]) - low) * beyond if beyond else low)
    return found


def repetition(correlation: Floats) -> tuple[PerRow, PerRow]:
    """The largest autocorrelation and its lag, from the first non-positive one up to half the record, or zeros."""
    half = correlation[..., : max(correlation.shape[-1] // 2, 1)]
    later = np.where(np.logical_or.accumulate(half <= 0, axis=-1), half, 0)
    return later.max(axis=-1), later.argmax(axis=-1)


def decay_lag(correlation: Floats) -> PerRow:
    """The lag at which an autocorrelation first falls to 1/e, interpolated."""
    lag = (correlation <= _DECAYED).argmax(axis=-1, keepdims=True)
    after, before = (np.take_along_axis(correlation, each, axis=-1) for each in (lag, lag - 1))
    return (lag - (_DECAYED - after) / np.where(lag > 0, before - after, np.inf)).sum(axis=-1)


def relative_envelope(window: Window) -> Floats:
    """The 2 ms envelope over its mean."""
    assert window.samples is not None
    values = envelope(window.samples, window.rate_hz)
    return values / float(values.mean())


def envelope_names(prefix: str) -> tuple[str, ...]:
    """The features' names, in the order of `describe_envelope`."""
    return tuple(f"{prefix}_{name}" for name in (*_SHAPE, *_RHYTHM, *(f"frac_{band}" for band in _BANDS_HZ)))


def describe_envelope(values: Floats, *, zero_bin: bool = False) -> list[float]:
    """Compute the features from an envelope that has been divided by its mean. With `zero_bin`, flatness has 0 Hz."""
    p10, p25, p50, p75, p90, p99 = percentiles(values, (10, 25, 50, 75, 90, 99))
    p50 = max(p50, 1e-12)
    correlation = autocorrelation(values)
    peak, lag = repetition(correlation)
    spectrum = welch(values, 1 / FRAME_S, 1024)
    shape = [*moments(values), p10 / p50, p90 / p50, p99 / p50, (p75 - p25) / p50]
    rhythm = [correlation[1], peak, lag * FRAME_S, (spectrum.from_zero() if zero_bin else spectrum).flatness()]
    return [*map(float, shape + rhythm), *(spectrum.share(*band) for band in _BANDS_HZ.values())]


def _depth_names(prefix: str) -> tuple[str, ...]:
    """The names of the depth columns, slowest first."""
    return tuple(f"{prefix}_depth_{band}" for band in _BANDS_HZ)


def envelope_columns(prefix: str) -> tuple[Column, ...]:
    """The features on suitable scales, and the depth of modulation in each band: its share times the variance.

    A share alone cannot tell the slight drift of a steady kernel from the deep dip of an optimizer update.
    """
    cv = f"{prefix}_cv"
    depths = (
        Column(name, (f"{prefix}_frac_{band}", cv, cv), "log")
        for name, band in zip(_depth_names(prefix), _BANDS_HZ, strict=True)
    )
    scales: dict[str, Scale] = {"skew": "asinh", "kurtosis": "asinh", "ac_lag1": "linear", "ac_peak": "linear"}
    plain = plain_columns(envelope_names(prefix), {f"{prefix}_{name}": scale for name, scale in scales.items()})
    return (*plain, *depths)


def physical_views(prefix: str, bands: tuple[str, ...], step_bands: tuple[str, ...]) -> dict[str, tuple[str, ...]]:
    """Group columns by what they measure, given the waveform's band shares and those of them below 100 Hz.

    The kernel mix shapes the spectrum, which tells AI from other work. The changes between forward pass, backward
    pass and update put power into the slow envelope and below 100 Hz, which tells training from inference.
    """
    depths = _depth_names(prefix)
    return {"spectrum and depth": (*bands, *depths), "steps": (*depths[:3], *step_bands)}
