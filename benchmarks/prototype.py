"""The plain baseline for a reference of meters: nearest neighbours on fixed scales, and two thresholds."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.spatial import KDTree

from powersig.trace import Floats, Trace

CLEARED, ACCUSED, STRETCH = 3.5, 5.0, 12


def features(traces: Sequence[Trace], rate_hz: int) -> list[Floats]:
    """For each GPU of a node, a row for each window of 15 s at 10 Hz or of 30 s at 1 Hz."""
    times_s = [trace.offset_s + trace.times_s() for trace in traces]
    grid_s, length = np.arange(times_s[0][0], times_s[0][-1], 1 / rate_hz), 150 if rate_hz == 10 else 30
    watts = np.array([np.interp(grid_s, own, trace.samples()) for own, trace in zip(times_s, traces, strict=True)])
    windows = sliding_window_view(watts, length, axis=1)[:, :: length // 3]
    quantiles = np.quantile(windows, [0.02, 0.1, 0.25, 0.5, 0.75, 0.9, 0.98], axis=2)
    power = np.abs(np.fft.rfft(windows)) ** 2 * 2 / length**2
    octaves = np.sqrt(np.add.reduceat(power, 2 ** np.arange(int(np.log2(length))), axis=2)).transpose(2, 0, 1)
    steps = np.diff(windows)
    steps /= np.linalg.norm(steps, axis=2, keepdims=True) + 1e-9
    others = np.einsum("awn,bwn->abw", steps, steps) * (1 - np.eye(len(traces)))[:, :, np.newaxis]
    least_w = 0.004 * quantiles[3]
    columns = [
        *np.log(quantiles[[3, 5]]) / 0.06,
        *np.log(np.diff(quantiles, axis=0) + least_w) / 0.5,
        *np.log(octaves + least_w) / 0.4,
        others.max(axis=1) / 0.15,
    ]
    return list(np.stack(columns, axis=2))


def verdicts(enrolled: Sequence[Floats], verified: Sequence[Floats]) -> list[str]:
    """By the worst stretch of each recording: the median distance of its windows to the three nearest enrolled."""
    tree, found = KDTree(np.vstack(enrolled)), []
    for rows in verified:
        distances = tree.query(rows, 3)[0].mean(axis=1)
        worst = np.median(sliding_window_view(distances, min(STRETCH, len(distances))), axis=1).max()
        found.append("consistent" if worst < CLEARED else "violation" if worst > ACCUSED else "inconclusive")
    return found
