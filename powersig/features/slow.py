"""`slow`: whatever a recording still shows below 38 kS/s, for the study over sample rates.

The probe sets refuse such rates, as their definitions need the band up to 16 kHz. This set is made anew for each rate
and holds only what that rate can carry. It is in no registry: a model fitted on it would suit one rate alone.
"""

from functools import partial
from itertools import pairwise

import numpy as np

from powersig.dsp.front_end import FrontEnd, Window
from powersig.dsp.spectrum import FRAME_S, autocorrelation, frames, welch
from powersig.errors import InputError
from powersig.features.feature_set import FeatureSet, Scale, plain_columns
from powersig.features.statistics import moments, percentiles, repetition
from powersig.trace import Floats, format_rate

_FEWEST_SAMPLES = 4
_LONGEST_WINDOW = 1 << 22
_EDGES_HZ = (0, 0.1, 0.5, 2, 10, 34, 100, 300, 1e3, 3e3, 10e3, 16e3)
_ENVELOPE_EDGES_HZ = (0.5, 2, 10, 50)
_FRAME_SAMPLES = 8  # the fewest whose standard deviation is a fair measure of loudness
_FEWEST_FRAMES = 50

_SHAPE = tuple(f"slow_{name}" for name in ("skew", "kurtosis", "p10", "p90", "step", "ac_lag1", "ac_peak"))
_ENVELOPE = tuple(f"slow_env_{name}" for name in ("cv", "p10_over_p90", "p50_over_p90", "skew", "ac_peak"))
_LEVEL = ("slow_mean", "slow_std")
_SCALES: dict[str, Scale] = {
    **dict.fromkeys((*_SHAPE, "slow_env_ac_peak"), "linear"),
    **dict.fromkeys(("slow_skew", "slow_kurtosis", "slow_env_skew", "slow_mean"), "asinh"),
}


def slow_features(rate_hz: float, window_s: float, *, level: bool) -> FeatureSet:
    """Make the set for a rate. `level` adds the mean and the spread in the recording's unit, for sensors that pass DC.

    Its views name the groups of features that it holds.
    """
    count = round(rate_hz * window_s)
    if not _FEWEST_SAMPLES <= count <= _LONGEST_WINDOW:
        cause = f"{window_s:g} s at {format_rate(rate_hz)} hold {count:,} samples"
        mend = f"Give a --window of {_FEWEST_SAMPLES} to {_LONGEST_WINDOW:,} samples, or leave out that rate"
        raise InputError("--rates", cause, mend)
    bands = _bands(_EDGES_HZ, rate_hz, window_s)
    frame = max(round(rate_hz * FRAME_S), _FRAME_SAMPLES)
    has_envelope = count // frame >= _FEWEST_FRAMES
    depths = _bands(_ENVELOPE_EDGES_HZ, rate_hz / frame, window_s) if has_envelope else []
    groups = {
        "shape": _SHAPE,
        "spectrum": tuple(f"slow_frac_{low:g}_{high:g}hz" for low, high in bands) if len(bands) > 1 else (),
        "envelope": (*_ENVELOPE, *(f"slow_env_depth_{a:g}_{b:g}hz" for a, b in depths)) if has_envelope else (),
        "level": _LEVEL if level else (),
    }
    names = tuple(name for group in groups.values() for name in group)
    return FeatureSet(
        name="slow",
        version=1,
        # The sensor only sets the limits on a window's length here: slow samples are always cut as a meter's are.
        front_end=FrontEnd("probe" if window_s < 10 else "meter", rate_hz),
        window_s=window_s,
        names=names,
        compute=partial(_compute, names, bands if len(bands) > 1 else [], frame if has_envelope else 0, depths, level),
        columns=plain_columns(names, _SCALES),
        views={name: group for name, group in groups.items() if group},
    )


def _bands(edges_hz: tuple[float, ...], rate_hz: float, window_s: float) -> list[tuple[float, float]]:
    """The bands that hold at least one bin between the window's own frequency and the Nyquist rate."""
    return [(a, b) for a, b in pairwise(edges_hz) if min(b, rate_hz / 2) - a >= 1 / window_s]


def _compute(
    names: tuple[str, ...],
    bands: list[tuple[float, float]],
    frame: int,
    depths: list[tuple[float, float]],
    level: bool,
    window: Window,
) -> dict[str, float]:
    assert window.samples is not None
    mean = float(window.samples.mean())
    deviation, skew, kurtosis = moments(window.samples)
    # Which way round a probe is clipped on is chance, so without a level to go by, the longer tail points up.
    sign = np.copysign(1, mean if level else skew)
    scaled = (window.samples - mean) * (sign / (deviation or 1))
    correlation = autocorrelation(scaled)
    values = [sign * skew, kurtosis, *percentiles(scaled, (10, 90)), float(np.abs(np.diff(scaled)).mean())]
    values += [float(correlation[1]), repetition(correlation)[0]]
    spectrum = welch(scaled, window.rate_hz, len(scaled))
    values += [spectrum.share(*band) for band in bands]
    values += _envelope(frames(scaled, frame).std(axis=1), window.rate_hz / frame, depths) if frame else []
    return dict(zip(names, [*values, *([abs(mean), deviation] if level else [])], strict=True))


def _envelope(values: Floats, rate_hz: float, bands: list[tuple[float, float]]) -> list[float]:
    values = values / (values.mean() or 1)
    cv, skew, _ = moments(values)
    p10, p50, p90 = percentiles(values, (10, 50, 90))
    spectrum = welch(values, rate_hz, len(values))
    shape = [cv, p10 / (p90 or 1), p50 / (p90 or 1), skew, repetition(autocorrelation(values))[0]]
    return [*shape, *(spectrum.share(*band) * cv**2 for band in bands)]
