"""Statistics of a slow series, shared by the feature sets: a probe's envelope or a meter's readings."""

import numpy as np

from powersig.trace import Floats


def moments(values: Floats) -> tuple[float, float, float]:
    """The population standard deviation, skewness and excess kurtosis. A constant has neither of the last two."""
    centred = values - values.mean()
    deviation = float(np.sqrt(centred @ centred / len(values)))
    if deviation == 0:
        return 0.0, 0.0, 0.0
    scaled = centred / deviation
    squares = scaled * scaled
    return deviation, float(squares @ scaled / len(values)), float(squares @ squares / len(values) - 3)


def percentiles(values: Floats, percents: tuple[float, ...]) -> list[float]:
    """Linearly interpolated percentiles. `numpy.percentile` gives the same, but imports 10 ms of code to do so."""
    ordered, found = np.sort(values), []
    for percent in percents:
        below, beyond = divmod(percent / 100 * (len(values) - 1), 1)
        low = float(ordered[int(below)])
        found.append(low + (float(ordered[int(below) + 1]) - low) * beyond if beyond else low)
    return found


def repetition(correlation: Floats) -> tuple[float, int]:
    """The largest autocorrelation and its lag, from the first non-positive one up to half the record, or zeros."""
    half = correlation[: len(correlation) // 2]
    crossings = np.flatnonzero(half <= 0)
    if len(crossings) == 0:
        return 0.0, 0
    lag = int(crossings[0] + half[crossings[0] :].argmax())
    return (float(half[lag]), lag) if half[lag] > 0 else (0.0, 0)


def decay_lag(correlation: Floats) -> float:
    """The lag at which an autocorrelation first falls to 1/e, interpolated."""
    lag = int((correlation <= 1 / np.e).argmax())
    if lag == 0:
        return 0.0
    return float(lag - (1 / np.e - correlation[lag]) / (correlation[lag - 1] - correlation[lag]))
