"""`sub20k`: features of the band below 20 kHz alone, the same at every rate from 38 kS/s up."""

from powersig.dsp.front_end import FrontEnd, Window
from powersig.dsp.resample import LowPass
from powersig.dsp.spectrum import welch
from powersig.features.envelope import envelope_columns, envelope_features, envelope_names, physical_views
from powersig.features.feature_set import FeatureSet, plain_columns

# A recording at 38 kS/s is flat to about here, once its own anti-alias filter has had its share.
_TOP_HZ = 16e3
_BANDS_HZ = {
    "sub_frac_0_34hz": (0, 34),
    "sub_frac_34_100hz": (34, 100),
    "sub_frac_100_300hz": (100, 300),
    "sub_frac_300hz_1khz": (300, 1e3),
    "sub_frac_1_3khz": (1e3, 3e3),
    "sub_frac_3_10khz": (3e3, 10e3),
    "sub_frac_10_16khz": (10e3, _TOP_HZ),
}
_SPECTRAL = ("sub_flatness", "sub_centroid_hz", "sub_rolloff95_hz", *_BANDS_HZ)
_NAMES = (*envelope_names("sub_env"), *_SPECTRAL)


def _compute(window: Window) -> dict[str, float]:
    assert window.samples is not None
    spectrum = welch(window.samples, window.rate_hz, 16_384).between(0, _TOP_HZ)
    shape = [spectrum.flatness(), spectrum.centroid_hz(), spectrum.rolloff_hz(0.95)]
    shares = [spectrum.share(*band) for band in _BANDS_HZ.values()]
    return dict(zip(_NAMES, [*envelope_features(window), *shape, *shares], strict=True))


SUB20K = FeatureSet(
    name="sub20k",
    version=1,
    front_end=FrontEnd("probe", 40_000.0, LowPass.between(_TOP_HZ, 19e3, 100)),
    window_s=5.0,
    names=_NAMES,
    compute=_compute,
    # Steady work has no rhythm, so its lag is a random number that would only make it look unfamiliar.
    columns=(
        *(column for column in envelope_columns("sub_env") if column.name != "sub_env_ac_peak_lag_s"),
        *plain_columns(_SPECTRAL, {}),
    ),
    views=physical_views("sub_env", tuple(_BANDS_HZ), tuple(_BANDS_HZ)[:2]),
)
