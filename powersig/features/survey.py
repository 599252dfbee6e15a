"""`survey`: the 25 features that Tom Kimpson computed for the real H200 traces in traces/."""

from dataclasses import dataclass, replace

from powersig.dsp.front_end import FrontEnd, Window
from powersig.dsp.spectrum import welch
from powersig.features.envelope import envelope_columns, envelope_features, envelope_names, physical_views
from powersig.features.feature_set import Column, FeatureSet

POINTS = 65_536
BANDS_HZ = {
    "wav_frac_34_100hz": (34, 100),
    "wav_frac_100hz_1khz": (100, 1e3),
    "wav_frac_1_10khz": (1e3, 10e3),
    "wav_frac_10_20khz": (10e3, 20e3),
    "wav_frac_20_50khz": (20e3, 50e3),
    "wav_frac_50_100khz": (50e3, 100e3),
}
LOW_BANDS = tuple(BANDS_HZ)[:4]
_SHAPE = ("wav_spec_flatness", "wav_spec_centroid_hz", "wav_spec_rolloff95_hz")
_NAMES = (*envelope_names("env"), *_SHAPE, *BANDS_HZ)
ZERO_BIN_FEATURES = ("env_spec_flatness", *_SHAPE)


@dataclass(frozen=True)
class Survey:
    """Computes the set. With `zero_bin`, the `ZERO_BIN_FEATURES` count 0 Hz, as the original extractor does."""

    zero_bin: bool

    def __call__(self, window: Window) -> dict[str, float]:
        assert window.samples is not None
        spectrum = welch(window.samples, window.rate_hz, POINTS)
        counted = spectrum.from_zero() if self.zero_bin else spectrum
        shape = [counted.flatness(), counted.centroid_hz(), counted.rolloff_hz(0.95)]
        shares = [spectrum.share(*band) for band in BANDS_HZ.values()]
        return dict(zip(_NAMES, [*envelope_features(window, zero_bin=self.zero_bin), *shape, *shares], strict=True))


SURVEY = FeatureSet(
    name="survey",
    version=2,
    front_end=FrontEnd("probe", 200_000.0),
    window_s=5.0,
    names=_NAMES,
    compute=Survey(zero_bin=True),
    # Classifiers get nothing that needs content above 20 kHz, and the four low bands as shares of their own sum.
    columns=(*envelope_columns("env"), *(Column(band, (band,), "log", over=LOW_BANDS) for band in LOW_BANDS)),
    views=physical_views("env", LOW_BANDS, LOW_BANDS[:1]),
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
