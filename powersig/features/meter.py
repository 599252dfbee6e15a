"""Features of a power meter's log. Unlike the probe sets they keep the level, most of what a meter knows.

`meter` is for logs of about one reading a second. `meter10` and `meter1k` keep what faster sensors have, and so need
shorter windows. All are computed for many windows at once, since a day of one node holds tens of thousands.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from powersig.dsp.front_end import FrontEnd, Window
from powersig.dsp.spectrum import autocorrelation
from powersig.features.feature_set import FeatureSet, plain_columns
from powersig.features.statistics import decay_lag, moments, repetition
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
        ordered, mean = np.sort(power_w, axis=1), power_w.mean(axis=1)
        p10, p50, p90 = (_percentile(ordered, share) for share in (0.1, 0.5, 0.9))
        deviation, skew, kurtosis = moments(power_w)
        correlation = autocorrelation(power_w)
        level = [mean, p10, p50, p90, deviation, np.abs(np.diff(power_w)).mean(axis=1)]
        shape = [skew, kurtosis, (power_w < _DIP_LEVEL * p90[:, np.newaxis]).mean(axis=1)]
        rhythm = [correlation[:, 1], repetition(correlation)[0], decay_lag(correlation) / rate_hz]
        return np.column_stack([*level, *shape, *rhythm, *self._shares(power_w, rate_hz)])

    def _shares(self, power_w: Floats, rate_hz: float) -> list[Floats]:
        points = min(self.points, power_w.shape[1])
        segments = sliding_window_view(power_w, points, axis=1)[:, :: points - points // 2]
        spectra = np.fft.rfft((segments - segments.mean(axis=2, keepdims=True)) * np.hanning(points))[..., 1:]
        power = (spectra.real**2 + spectra.imag**2).sum(axis=1)
        power[:, -1] /= 2 - points % 2
        frequency_hz, total = np.arange(1, power.shape[1] + 1) * (rate_hz / points), power.sum(axis=1)
        return [
            power[:, (frequency_hz > low) & (frequency_hz <= high)].sum(axis=1) / np.where(total > 0, total, np.inf)
            for low, high in self.bands_hz.values()
        ]


def _percentile(ordered: Floats, share: float) -> Floats:
    below, part = divmod(share * (ordered.shape[1] - 1), 1)
    return np.asarray(ordered[:, int(below)] + part * (ordered[:, int(below) + 1] - ordered[:, int(below)]))


def _meter_set(name: str, rate_hz: float, window_s: float, compute: MeterFeatures) -> FeatureSet:
    note = (
        "On slow meter logs, expect about chance, or worse, on unseen model families: a meter shows how hard a GPU "
        "works, not at what. A meter model recognises the workloads that it was trained on, and none ships."
    )
    columns = plain_columns(compute.names, dict.fromkeys(compute.names, "asinh"))
    return FeatureSet(name, 1, FrontEnd("meter", rate_hz), window_s, compute.names, compute, columns, notes=(note,))


def _bands(*edges_hz: float) -> dict[str, tuple[float, float]]:
    return {f"frac_{low:g}_{high:g}hz".replace(".", "p"): (low, high) for low, high in pairwise(edges_hz)}


METER = _meter_set("meter", 1.0, 60.0, MeterFeatures(64, {"frac_slow": (0, 0.1), "frac_fast": (0.3, 0.5)}))
FAST_METERS = (
    _meter_set("meter10", 10.0, 15.0, MeterFeatures(64, _bands(0, 0.5, 2, 5))),
    _meter_set("meter1k", 1000.0, 15.0, MeterFeatures(2048, _bands(0, 2, 10, 50, 150, 500))),
)


def meter_set_for(rate_hz: float) -> FeatureSet:
    """The fastest set that a meter can feed."""
    fed = (each for each in reversed(FAST_METERS) if rate_hz >= _LEAST_SHARE_OF_RATE * each.front_end.rate_hz)
    return next(fed, METER)
