"""`survey`, the 25 features that Tom Kimpson computed for the real H200 traces in traces/, and its kin.

`sub20k` has much the same features of the band below 20 kHz alone, so they are equal at every rate from 38 kS/s up.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

from powersig.dsp.digest import FRAME, DigestedWindow
from powersig.dsp.front_end import FrontEnd, Window, relative_envelope
from powersig.dsp.numerics import FRAME_S, autocorrelation, moments, percentiles, repetition, welch
from powersig.dsp.resample import LowPass
from powersig.features.feature_set import Column, FeatureSet, Scale, bands_between, plain_columns
from powersig.features.structure import with_structure, without_structure
from powersig.trace import Floats

_ENVELOPE_BANDS_HZ = bands_between(0.5, 2, 10, 50, 150, 250)
_ENVELOPE = (
    *("cv", "skew", "kurtosis", "p10_over_p50", "p90_over_p50", "p99_over_p50", "iqr_over_median"),
    *("ac_lag1", "ac_peak", "ac_peak_lag_s", "spec_flatness", *_ENVELOPE_BANDS_HZ),
)
_ENVELOPE_SCALES: dict[str, Scale] = {"skew": "asinh", "kurtosis": "asinh", "ac_lag1": "linear", "ac_peak": "linear"}


def envelope_names(prefix: str) -> tuple[str, ...]:
    """The features' names, in the order of `describe_envelope`."""
    return tuple(f"{prefix}_{name}" for name in _ENVELOPE)


def describe_envelope(values: Floats, *, zero_bin: bool = False) -> list[float]:
    """Compute the features from an envelope that has been divided by its mean. With `zero_bin`, flatness has 0 Hz."""
    p10, p25, p50, p75, p90, p99 = percentiles(values, (10, 25, 50, 75, 90, 99))
    p50 = max(p50, 1e-12)
    correlation = autocorrelation(values)
    peak, lag = repetition(correlation)
    spectrum = welch(values, 1 / FRAME_S, 1024)
    shape = [*moments(values), p10 / p50, p90 / p50, p99 / p50, (p75 - p25) / p50]
    rhythm = [correlation[1], peak, lag * FRAME_S, (spectrum.from_zero() if zero_bin else spectrum).flatness()]
    return [*map(float, shape + rhythm), *(spectrum.share(*band) for band in _ENVELOPE_BANDS_HZ.values())]


def _envelope_columns(prefix: str) -> tuple[Column, ...]:
    """The features on suitable scales, and the depth of modulation in each band: its share times the variance.

    A share alone cannot tell the slight drift of a steady kernel from the deep dip of an optimizer update.
    """
    cv, shares = f"{prefix}_cv", [f"{prefix}_{band}" for band in _ENVELOPE_BANDS_HZ]
    return (
        *(Column(f"{prefix}_{name}", (f"{prefix}_{name}",), _ENVELOPE_SCALES.get(name, "log")) for name in _ENVELOPE),
        *(Column(share.replace("frac", "depth"), (share, cv, cv), "log") for share in shares),
    )


def _views(prefix: str, bands: tuple[str, ...], step_bands: tuple[str, ...]) -> dict[str, tuple[str, ...]]:
    """Group columns by what they measure, given the waveform's band shares and those of them below 100 Hz.

    The kernel mix shapes the spectrum, which tells AI from other work. The changes between forward pass, backward
    pass and update put power into the slow envelope and below 100 Hz, which tells training from inference.
    """
    depths = [f"{prefix}_{band}".replace("frac", "depth") for band in _ENVELOPE_BANDS_HZ]
    return {"spectrum and depth": (*bands, *depths), "steps": (*depths[:3], *step_bands)}


_POINTS = 65_536
_BANDS_HZ = bands_between(34, 100, 1e3, 10e3, 20e3, 50e3, 100e3, prefix="wav_")
LOW_BANDS = tuple(_BANDS_HZ)[:4]
_SHAPE = ("wav_spec_flatness", "wav_spec_centroid_hz", "wav_spec_rolloff95_hz")
_NAMES = (*envelope_names("env"), *_SHAPE, *_BANDS_HZ)
_BELOW_20_KHZ = (*envelope_names("env"), *LOW_BANDS)
ZERO_BIN_FEATURES = ("env_spec_flatness", *_SHAPE)


@dataclass(frozen=True)
class Survey:
    """Computes the set, or what a digest holds of it. With `zero_bin`, the `ZERO_BIN_FEATURES` count 0 Hz."""

    zero_bin: bool

    def __call__(self, window: Window) -> dict[str, float]:
        assert window.samples is not None
        if isinstance(window, DigestedWindow):
            spectrum, total = window.low_spectrum(_POINTS)
            shares = [float(spectrum.between(*_BANDS_HZ[band]).power.sum()) / total for band in LOW_BANDS]
            envelope = describe_envelope(window.envelope / float(window.envelope.mean()), zero_bin=self.zero_bin)
            return dict(zip(_BELOW_20_KHZ, [*envelope, *shares], strict=True))
        spectrum = welch(window.samples, window.rate_hz, _POINTS)
        counted = spectrum.from_zero() if self.zero_bin else spectrum
        shape = [counted.flatness(), counted.centroid_hz(), counted.rolloff_hz(0.95)]
        shares = [spectrum.share(*band) for band in _BANDS_HZ.values()]
        envelope = describe_envelope(relative_envelope(window), zero_bin=self.zero_bin)
        return dict(zip(_NAMES, [*envelope, *shape, *shares], strict=True))


SURVEY = FeatureSet(
    name="survey",
    version=2,
    front_end=FrontEnd("probe", 200_000.0),
    window_s=5.0,
    names=_NAMES,
    compute=Survey(zero_bin=True),  # as the original extractor does
    # Classifiers get nothing that needs content above 20 kHz, and the four low bands as shares of their own sum.
    columns=(*_envelope_columns("env"), *(Column(band, (band,), "log", over=LOW_BANDS) for band in LOW_BANDS)),
    views=_views("env", LOW_BANDS, LOW_BANDS[:1]),
    notes=(
        "None of the five survey features that need content above 20 kHz is used, so recordings down to 38 kS/s are "
        "accepted.",
        "The envelope is wider than 20 kHz: it takes in everything up to 100 kHz. That hardly matters for AI work, but "
        "on idle-like noise env_cv more than doubles at 38 kS/s.",
        "Parity with the original extractor is unchecked on real waveforms: powersig follows its written definition.",
    ),
)
# What was fitted or enrolled on version 1 keeps getting its numbers.
SURVEY_1 = replace(SURVEY, version=1, compute=Survey(zero_bin=False))


# A recording at 38 kS/s is flat to about here, once its own anti-alias filter has had its share.
_SUB_TOP_HZ = 16e3
SUB_BANDS_HZ = bands_between(0, 34, 100, 300, 1e3, 3e3, 10e3, _SUB_TOP_HZ, prefix="sub_")
_SUB_SPECTRAL = ("sub_flatness", "sub_centroid_hz", "sub_rolloff95_hz", *SUB_BANDS_HZ)
_SUB_NAMES = (*envelope_names("sub_env"), *_SUB_SPECTRAL)


def _compute_sub20k(window: Window) -> dict[str, float]:
    assert window.samples is not None
    spectrum = welch(window.samples, window.rate_hz, 16_384).between(0, _SUB_TOP_HZ)
    shape = [spectrum.flatness(), spectrum.centroid_hz(), spectrum.rolloff_hz(0.95)]
    shares = [spectrum.share(*band) for band in SUB_BANDS_HZ.values()]
    return dict(zip(_SUB_NAMES, [*describe_envelope(relative_envelope(window)), *shape, *shares], strict=True))


SUB20K = FeatureSet(
    name="sub20k",
    version=1,
    front_end=FrontEnd("probe", 40_000.0, LowPass.between(_SUB_TOP_HZ, 19e3, 100)),
    window_s=5.0,
    names=_SUB_NAMES,
    compute=_compute_sub20k,
    # Steady work has no rhythm, so its lag is a random number that would only make it look unfamiliar.
    columns=(
        *(column for column in _envelope_columns("sub_env") if column.name != "sub_env_ac_peak_lag_s"),
        *plain_columns(_SUB_SPECTRAL, {}),
    ),
    views=_views("sub_env", tuple(SUB_BANDS_HZ), tuple(SUB_BANDS_HZ)[:2]),
)


def rolled(feature_set: FeatureSet, needed: Collection[str]) -> FeatureSet | None:
    """A set for a `DigestingConditioner`, with the `needed` features and any of `structure`. None if there is none.

    Without its five features above 20 kHz, `survey` can share the rest of the work between windows that overlap. Its
    numbers then agree with the plain ones to about 1e-4.
    """
    plain = without_structure(feature_set)
    length = round(plain.window_s * plain.front_end.rate_hz)
    fits = plain.front_end == SURVEY.front_end and length >= _POINTS and length % FRAME == 0
    if not (isinstance(plain.compute, Survey) and fits and set(needed) <= set(_BELOW_20_KHZ)):
        return None
    fewer = replace(plain, names=_BELOW_20_KHZ, columns=(), views={})
    return fewer if plain is feature_set else with_structure(fewer)
