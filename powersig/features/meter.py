"""`meter`: features of a slow power log. Unlike the probe sets it keeps the level, most of what a meter knows."""

import numpy as np

from powersig.dsp.front_end import FrontEnd, Window
from powersig.dsp.spectrum import autocorrelation, welch
from powersig.features.feature_set import FeatureSet, plain_columns
from powersig.features.statistics import decay_lag, moments, percentiles, repetition

_LEVEL = ("mean_w", "p10_w", "p50_w", "p90_w", "std_w", "step_w")
_SHAPE = ("skew", "kurtosis", "dip_fraction", "ac_lag1", "ac_peak", "ac_decay_s", "frac_slow", "frac_fast")
_NAMES = tuple(f"meter_{name}" for name in (*_LEVEL, *_SHAPE))
_DIP_LEVEL = 0.8  # of the 90th percentile


def _compute(window: Window) -> dict[str, float]:
    assert window.samples is not None
    power_w = window.samples
    p10, p50, p90 = percentiles(power_w, (10, 50, 90))
    deviation, skew, kurtosis = moments(power_w)
    correlation = autocorrelation(power_w)
    spectrum = welch(power_w, window.rate_hz, 64)
    level = [float(power_w.mean()), p10, p50, p90, deviation, float(np.abs(np.diff(power_w)).mean())]
    shape = [skew, kurtosis, float(np.mean(power_w < _DIP_LEVEL * p90))]
    rhythm = [float(correlation[1]), repetition(correlation)[0], decay_lag(correlation) / window.rate_hz]
    return dict(zip(_NAMES, [*level, *shape, *rhythm, spectrum.share(0, 0.1), spectrum.share(0.3, 0.5)], strict=True))


METER = FeatureSet(
    name="meter",
    version=1,
    front_end=FrontEnd("meter", 1.0),
    window_s=60.0,
    names=_NAMES,
    compute=_compute,
    columns=plain_columns(_NAMES, dict.fromkeys(_NAMES, "asinh")),
    notes=(
        "On slow meter logs, expect about chance, or worse, on unseen model families: a meter shows how hard a GPU "
        "works, not at what. A meter model recognises the workloads that it was trained on, and none ships.",
    ),
)
