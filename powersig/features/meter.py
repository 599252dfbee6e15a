"""Features of a power meter's log. Unlike the probe sets they keep the level, most of what a meter knows.

`meter` is for logs of about one reading a second. `meter10` and `meter1k` keep what faster sensors have, and so need
shorter windows. All are computed for many windows at once, since a day of one node holds tens of thousands.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from powersig.dsp.front_end import FrontEnd, Window
from powersig.dsp.numerics import autocorrelation, decay_lag, moments, percentiles, repetition, welch
from powersig.features.feature_set import FeatureSet, bands_between, plain_columns
from powersig.trace import Floats

_LEVEL = ("mean_w", "p10_w", "p50_w", "p90_w", "std_w", "step_w")
_SHAPE = ("skew", "kurtosis", "dip_fraction", "ac_lag1", "ac_peak", "ac_decay_s")
_DIP_LEVEL = 0.8  # of the 90th percentile
# Polling is never quite on time, so a log of 10 Hz often has 8 or 9 readings a second.
_LEAST_SHARE_OF_RATE = 0.75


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
        p10, p50, p90 = np.array(percentiles(power_w, (10, 50, 90)))
        deviation, skew, kurtosis = moments(power_w)
        lags = max(power_w.shape[1] // 2, 2)  # by when every series has decayed
        correlation, spectrum = autocorrelation(power_w, lags), welch(power_w, rate_hz, self.points)
        level = [power_w.mean(axis=1), p10, p50, p90, deviation, np.abs(np.diff(power_w)).mean(axis=1)]
        shape = [skew, kurtosis, (power_w < _DIP_LEVEL * p90[:, np.newaxis]).mean(axis=1)]
        rhythm = [correlation[:, 1], repetition(correlation, lags)[0], decay_lag(correlation) / rate_hz]
        return np.column_stack([*level, *shape, *rhythm, *(spectrum.share(*band) for band in self.bands_hz.values())])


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
