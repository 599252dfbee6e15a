"""The sets for comparing with Gargiulo and Kulp: `paper`, and `slow` for their study over sample rates.

`paper` has their 30 features, as far as they are known. The band edges, the roll-off percentages, every threshold and
the eighth temporal feature are unpublished. The choices here are powersig's own, so these numbers cannot be compared
with the authors' tables.
"""

import math
from itertools import pairwise

import numpy as np

from powersig.dsp import numerics
from powersig.dsp.front_end import FrontEnd, Window, relative_envelope
from powersig.dsp.numerics import FRAME_S, Spectrum, autocorrelation, frames, moments, percentiles, repetition, welch
from powersig.errors import InputError
from powersig.features.feature_set import FeatureSet, Scale, plain_columns
from powersig.trace import Floats, format_rate

BAND_EDGES_HZ = tuple(20 * (8e6 / 20) ** (n / 14) for n in range(15))
_ROLLOFFS = (50, 85, 95, 99)
# The 200 kS/s stream is flat up to this band edge, near 80 kHz. The rest comes from raw excerpts.
_CROSSOVER_HZ = BAND_EDGES_HZ[9]
_IDLE_LEVEL, _BUSY_LEVEL = 0.2, 0.5  # of the envelope's 95th percentile

_BANDS = tuple(f"paper_band_{n:02d}" for n in range(1, 15))
_SHAPE = ("centroid_hz", "spread_hz", "skewness", "entropy", *(f"rolloff{percent}_hz" for percent in _ROLLOFFS))
_TEMPORAL = ("cv", "crest", "repetition_hz", "ac_decay_s", "idle_fraction", "duty_cycle", "transitions_hz", "ac_peak")
_NAMES = (*_BANDS, *(f"paper_{name}" for name in _SHAPE), *(f"paper_env_{name}" for name in _TEMPORAL))
_SCALES: dict[str, Scale] = {
    **dict.fromkeys(("paper_skewness", "paper_env_repetition_hz", "paper_env_transitions_hz"), "asinh"),
    **dict.fromkeys(
        ("paper_entropy", "paper_env_idle_fraction", "paper_env_duty_cycle", "paper_env_ac_peak"), "linear"
    ),
}


def _wide_spectrum(window: Window) -> Spectrum:
    assert window.samples is not None and window.excerpts is not None
    spectrum = welch(window.samples, window.rate_hz, 65_536)
    if window.raw_rate_hz > window.rate_hz:
        low = spectrum.between(0, _CROSSOVER_HZ)
        high = numerics.mean_periodogram(window.excerpts, window.raw_rate_hz).between(_CROSSOVER_HZ, math.inf)
        spectrum = Spectrum(np.append(low.frequency_hz, high.frequency_hz), np.append(low.power, high.power))
    return spectrum.between(BAND_EDGES_HZ[0], BAND_EDGES_HZ[-1])


def _compute(window: Window) -> dict[str, float]:
    spectrum = _wide_spectrum(window)
    shares = [spectrum.share(low, high) for low, high in pairwise(BAND_EDGES_HZ)]
    weights, centroid_hz = spectrum.power / spectrum.power.sum(), spectrum.centroid_hz()
    offsets = spectrum.frequency_hz - centroid_hz
    spread_hz = math.sqrt(weights @ offsets**2)
    skewness = float(weights @ offsets**3) / spread_hz**3 if spread_hz else 0.0
    entropy = -sum(share * math.log(share) for share in shares if share > 0) / math.log(len(shares))
    shape = [centroid_hz, spread_hz, skewness, entropy, *(spectrum.rolloff_hz(p / 100) for p in _ROLLOFFS)]
    return dict(zip(_NAMES, [*shares, *shape, *_temporal(relative_envelope(window))], strict=True))


def _temporal(values: Floats) -> list[float]:
    correlation = autocorrelation(values)
    peak, lag = repetition(correlation)
    (loud,) = percentiles(values, (95,))
    busy = values > _BUSY_LEVEL * loud
    return [
        moments(values)[0],
        float(values.max() / np.sqrt(np.mean(values**2))),
        1 / (lag * FRAME_S) if lag else 0.0,
        numerics.decay_lag(correlation) * FRAME_S,
        float(np.mean(values < _IDLE_LEVEL * loud)),
        float(busy.mean()),
        float(np.count_nonzero(np.diff(busy))) / (len(values) * FRAME_S),
        peak,
    ]


PAPER = FeatureSet(
    name="paper",
    version=1,
    front_end=FrontEnd("probe", 200_000.0, excerpt_s=0.0004),
    window_s=5.0,
    names=_NAMES,
    compute=_compute,
    columns=plain_columns(_NAMES, _SCALES),
    notes=(
        "The paper features reach up to 8 MHz, so they change with the sample rate and see the regulator's switching "
        "line. Use the model only at the rate, and on the kind of board, that it was trained on.",
    ),
)


_FEWEST_SAMPLES, _LONGEST_WINDOW = 4, 1 << 22
_EDGES_HZ = (0, 0.1, 0.5, 2, 10, 34, 100, 300, 1e3, 3e3, 10e3, 16e3)
_ENVELOPE_EDGES_HZ = (0.5, 2, 10, 50)
_FRAME_SAMPLES = 8  # the fewest whose standard deviation is a fair measure of loudness
_FEWEST_FRAMES = 50

_SLOW_SHAPE = tuple(f"slow_{name}" for name in ("skew", "kurtosis", "p10", "p90", "step", "ac_lag1", "ac_peak"))
_ENVELOPE = tuple(f"slow_env_{name}" for name in ("cv", "p10_over_p90", "p50_over_p90", "skew", "ac_peak"))
_LEVEL = ("slow_mean", "slow_std")
_SLOW_SCALES: dict[str, Scale] = {
    **dict.fromkeys((*_SLOW_SHAPE, "slow_env_ac_peak"), "linear"),
    **dict.fromkeys(("slow_skew", "slow_kurtosis", "slow_env_skew", "slow_mean"), "asinh"),
}


def slow_features(rate_hz: float, window_s: float, *, level: bool) -> FeatureSet:
    """Make `slow` for a rate: whatever a recording still shows below 38 kS/s, where the probe sets refuse it.

    It is in no registry: a model fitted on it would suit one rate alone. Its views name the groups of features that it
    holds. `level` adds the mean and the spread in the recording's unit, for sensors that pass DC.
    """
    count = round(rate_hz * window_s)
    if not _FEWEST_SAMPLES <= count <= _LONGEST_WINDOW:
        cause = f"{window_s:g} s at {format_rate(rate_hz)} hold {count:,} samples"
        mend = f"Give a --window of {_FEWEST_SAMPLES} to {_LONGEST_WINDOW:,} samples, or leave out that rate"
        raise InputError("--rates", cause, mend)
    bands = _slow_bands(_EDGES_HZ, rate_hz, window_s)
    bands = bands if len(bands) > 1 else []  # a lone band holds all the power
    frame = max(round(rate_hz * FRAME_S), _FRAME_SAMPLES)
    has_envelope = count // frame >= _FEWEST_FRAMES
    depths = _slow_bands(_ENVELOPE_EDGES_HZ, rate_hz / frame, window_s)
    groups = {
        "shape": _SLOW_SHAPE,
        "spectrum": tuple(f"slow_frac_{low:g}_{high:g}hz" for low, high in bands),
        "envelope": (*_ENVELOPE, *(f"slow_env_depth_{a:g}_{b:g}hz" for a, b in depths)) if has_envelope else (),
        "level": _LEVEL if level else (),
    }
    names = tuple(name for group in groups.values() for name in group)

    def compute(window: Window) -> dict[str, float]:
        assert window.samples is not None
        mean, (deviation, skew, kurtosis) = float(window.samples.mean()), moments(window.samples)
        # Which way round a probe is clipped on is chance, so without a level to go by, the longer tail points up.
        sign = np.copysign(1, mean if level else skew)
        scaled = (window.samples - mean) * (sign / (deviation or 1))
        correlation, spectrum = autocorrelation(scaled), welch(scaled, window.rate_hz, len(scaled))
        values = [sign * skew, kurtosis, *percentiles(scaled, (10, 90)), float(np.abs(np.diff(scaled)).mean())]
        values += [float(correlation[1]), repetition(correlation)[0], *(spectrum.share(*band) for band in bands)]
        if has_envelope:
            values += _slow_envelope(frames(scaled, frame).std(axis=1), window.rate_hz / frame, depths)
        return dict(zip(names, [*values, *([abs(mean), deviation] if level else [])], strict=True))

    return FeatureSet(
        name="slow",
        version=1,
        # The sensor only sets the limits on a window's length here: slow samples are always cut as a meter's are.
        front_end=FrontEnd("probe" if window_s < 10 else "meter", rate_hz),
        window_s=window_s,
        names=names,
        compute=compute,
        columns=plain_columns(names, _SLOW_SCALES),
        views={name: group for name, group in groups.items() if group},
    )


def _slow_bands(edges_hz: tuple[float, ...], rate_hz: float, window_s: float) -> list[tuple[float, float]]:
    """The bands that hold at least one bin between the window's own frequency and the Nyquist rate."""
    return [(a, b) for a, b in pairwise(edges_hz) if min(b, rate_hz / 2) - a >= 1 / window_s]


def _slow_envelope(values: Floats, rate_hz: float, bands: list[tuple[float, float]]) -> list[float]:
    values = values / (values.mean() or 1)
    cv, skew, _ = moments(values)
    p10, p50, p90 = percentiles(values, (10, 50, 90))
    spectrum = welch(values, rate_hz, len(values))
    shape = [cv, p10 / (p90 or 1), p50 / (p90 or 1), skew, repetition(autocorrelation(values))[0]]
    return [*shape, *(spectrum.share(*band) * cv**2 for band in bands)]
