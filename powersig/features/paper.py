"""`paper`: the 30 features of Gargiulo and Kulp, as far as they are known.

The band edges, the roll-off percentages, every threshold and the eighth temporal feature are unpublished. The choices
here are powersig's own, so these numbers cannot be compared with the authors' tables.
"""

import math
from itertools import pairwise

import numpy as np

from powersig.dsp.front_end import FrontEnd, Window
from powersig.dsp.spectrum import FRAME_S, Spectrum, autocorrelation, mean_periodogram, welch
from powersig.features.envelope import relative_envelope
from powersig.features.feature_set import FeatureSet, plain_columns
from powersig.features.statistics import decay_lag, moments, percentiles, repetition

BAND_EDGES_HZ = tuple(20 * (8e6 / 20) ** (n / 14) for n in range(15))
_ROLLOFFS = (50, 85, 95, 99)
# The 200 kS/s stream is flat up to this band edge, near 80 kHz. The rest comes from raw excerpts.
_CROSSOVER_HZ = BAND_EDGES_HZ[9]
_IDLE_LEVEL, _BUSY_LEVEL = 0.2, 0.5  # of the envelope's 95th percentile

_BANDS = tuple(f"paper_band_{n:02d}" for n in range(1, 15))
_SHAPE = ("centroid_hz", "spread_hz", "skewness", "entropy", *(f"rolloff{percent}_hz" for percent in _ROLLOFFS))
_TEMPORAL = ("cv", "crest", "repetition_hz", "ac_decay_s", "idle_fraction", "duty_cycle", "transitions_hz", "ac_peak")
_NAMES = (*_BANDS, *(f"paper_{name}" for name in _SHAPE), *(f"paper_env_{name}" for name in _TEMPORAL))


def _wide_spectrum(window: Window) -> Spectrum:
    assert window.samples is not None and window.excerpts is not None
    spectrum = welch(window.samples, window.rate_hz, 65_536)
    if window.raw_rate_hz > window.rate_hz:
        low = spectrum.between(0, _CROSSOVER_HZ)
        high = mean_periodogram(window.excerpts, window.raw_rate_hz).between(_CROSSOVER_HZ, math.inf)
        spectrum = Spectrum(np.append(low.frequency_hz, high.frequency_hz), np.append(low.power, high.power))
    return spectrum.between(BAND_EDGES_HZ[0], BAND_EDGES_HZ[-1])


def _spectral(window: Window) -> list[float]:
    spectrum = _wide_spectrum(window)
    shares = [spectrum.share(low, high) for low, high in pairwise(BAND_EDGES_HZ)]
    weights, centroid_hz = spectrum.power / spectrum.power.sum(), spectrum.centroid_hz()
    offsets = spectrum.frequency_hz - centroid_hz
    spread_hz = math.sqrt(weights @ offsets**2)
    skewness = float(weights @ offsets**3) / spread_hz**3 if spread_hz else 0.0
    entropy = -sum(share * math.log(share) for share in shares if share > 0) / math.log(len(shares))
    return [*shares, centroid_hz, spread_hz, skewness, entropy, *(spectrum.rolloff_hz(p / 100) for p in _ROLLOFFS)]


def _temporal(window: Window) -> list[float]:
    values = relative_envelope(window)
    correlation = autocorrelation(values)
    peak, lag = repetition(correlation)
    (loud,) = percentiles(values, (95,))
    busy = values > _BUSY_LEVEL * loud
    return [
        moments(values)[0],
        float(values.max() / np.sqrt(np.mean(values**2))),
        1 / (lag * FRAME_S) if lag else 0.0,
        decay_lag(correlation) * FRAME_S,
        float(np.mean(values < _IDLE_LEVEL * loud)),
        float(busy.mean()),
        float(np.count_nonzero(np.diff(busy))) / (len(values) * FRAME_S),
        peak,
    ]


def _compute(window: Window) -> dict[str, float]:
    return dict(zip(_NAMES, [*_spectral(window), *_temporal(window)], strict=True))


PAPER = FeatureSet(
    name="paper",
    version=1,
    front_end=FrontEnd("probe", 200_000.0, excerpt_s=0.0004),
    window_s=5.0,
    names=_NAMES,
    compute=_compute,
    columns=plain_columns(
        _NAMES,
        {
            "paper_skewness": "asinh",
            "paper_entropy": "linear",
            "paper_env_repetition_hz": "asinh",
            "paper_env_idle_fraction": "linear",
            "paper_env_duty_cycle": "linear",
            "paper_env_transitions_hz": "asinh",
            "paper_env_ac_peak": "linear",
        },
    ),
    notes=(
        "The paper features reach up to 8 MHz, so they change with the sample rate and see the regulator's switching "
        "line. Use the model only at the rate, and on the kind of board, that it was trained on.",
    ),
)
