"""The sixteen envelope features of the survey, which `survey` and `sub20k` compute over different bands."""

from powersig.dsp.front_end import Window
from powersig.dsp.spectrum import FRAME_S, autocorrelation, envelope, welch
from powersig.features.feature_set import Column, plain_columns
from powersig.features.statistics import moments, percentiles, repetition
from powersig.trace import Floats

_BANDS_HZ = {
    "0p5_2hz": (0.5, 2),
    "2_10hz": (2, 10),
    "10_50hz": (10, 50),
    "50_150hz": (50, 150),
    "150_250hz": (150, 250),
}
_SHAPE = ("cv", "skew", "kurtosis", "p10_over_p50", "p90_over_p50", "p99_over_p50", "iqr_over_median")
_RHYTHM = ("ac_lag1", "ac_peak", "ac_peak_lag_s", "spec_flatness")


def relative_envelope(window: Window) -> Floats:
    """The 2 ms envelope over its mean."""
    assert window.samples is not None
    values = envelope(window.samples, window.rate_hz)
    return values / float(values.mean())


def envelope_names(prefix: str) -> tuple[str, ...]:
    """The features' names, in the order of `envelope_features`."""
    return tuple(f"{prefix}_{name}" for name in (*_SHAPE, *_RHYTHM, *(f"frac_{band}" for band in _BANDS_HZ)))


def envelope_features(window: Window, *, zero_bin: bool = False) -> list[float]:
    """Compute the features. docs/features.md defines each."""
    return describe_envelope(relative_envelope(window), zero_bin=zero_bin)


def describe_envelope(values: Floats, *, zero_bin: bool = False) -> list[float]:
    """Compute the features from an envelope that has been divided by its mean. With `zero_bin`, flatness has 0 Hz."""
    p10, p25, p50, p75, p90, p99 = percentiles(values, (10, 25, 50, 75, 90, 99))
    p50 = max(p50, 1e-12)
    correlation = autocorrelation(values)
    peak, lag = repetition(correlation)
    spectrum = welch(values, 1 / FRAME_S, 1024)
    shape = [*moments(values), p10 / p50, p90 / p50, p99 / p50, (p75 - p25) / p50]
    rhythm = [float(correlation[1]), peak, lag * FRAME_S, (spectrum.from_zero() if zero_bin else spectrum).flatness()]
    return [*shape, *rhythm, *(spectrum.share(*band) for band in _BANDS_HZ.values())]


def depth_names(prefix: str) -> tuple[str, ...]:
    """The names of the depth columns, slowest first."""
    return tuple(f"{prefix}_depth_{band}" for band in _BANDS_HZ)


def envelope_columns(prefix: str) -> tuple[Column, ...]:
    """The features on suitable scales, and the depth of modulation in each band: its share times the variance.

    A share alone cannot tell the slight drift of a steady kernel from the deep dip of an optimizer update.
    """
    cv = f"{prefix}_cv"
    depths = (
        Column(name, (f"{prefix}_frac_{band}", cv, cv), "log")
        for name, band in zip(depth_names(prefix), _BANDS_HZ, strict=True)
    )
    plain = plain_columns(
        envelope_names(prefix),
        {
            f"{prefix}_skew": "asinh",
            f"{prefix}_kurtosis": "asinh",
            f"{prefix}_ac_lag1": "linear",
            f"{prefix}_ac_peak": "linear",
        },
    )
    return (*plain, *depths)


def physical_views(prefix: str, bands: tuple[str, ...], step_bands: tuple[str, ...]) -> dict[str, tuple[str, ...]]:
    """Group columns by what they measure, given the waveform's band shares and those of them below 100 Hz.

    The kernel mix shapes the spectrum, which tells AI from other work. The changes between forward pass, backward
    pass and update put power into the slow envelope and below 100 Hz, which tells training from inference.
    """
    depths = depth_names(prefix)
    return {"spectrum": bands, "spectrum and depth": (*bands, *depths), "steps": (*depths[:3], *step_bands)}
