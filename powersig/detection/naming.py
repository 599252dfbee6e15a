"""Say which of several enrolled workloads a window is, where it matches more than one.

A limit is wide enough for odd moments, other days and other GPUs, so the loosest workload is often the nearest in
limits. This is naive Bayes instead, with a kernel estimate of each column's density (John and Langley, UAI 1995). The
bandwidth follows Silverman's rule with a robust scale. The kernel is Cauchy's, so that no single column decides.
"""

from functools import cached_property

import numpy as np

from powersig.corpus.dataset import Indices
from powersig.detection.signature import Pattern
from powersig.trace import Floats

_KNOTS = 128  # of each workload, at which the densities are worked out
_LEAST_SHARE = 0.05  # of the usual difference between windows: the narrowest bandwidth


class Namer:
    """Works its tables out only once a window needs them."""

    def __init__(self, patterns: tuple[Pattern, ...]) -> None:
        self._patterns = patterns

    def likeliest(self, rows: Floats, distances: Floats, nearest: Indices) -> Indices:
        """`distances` are by pattern and row. A row that matches one pattern or none keeps its `nearest`."""
        matches = distances[: len(self._patterns)] <= 1
        matches &= (is_open := matches.sum(axis=0) > 1)
        scores = np.full(matches.shape, -np.inf)
        for number in np.flatnonzero(matches.any(axis=1)).tolist():
            columns = zip(rows[matches[number]].T, *self._tables[number], strict=True)
            scores[number, matches[number]] = sum(np.interp(*each) for each in columns)
        return np.where(is_open, scores.argmax(axis=0), nearest)

    @cached_property
    def _tables(self) -> list[tuple[Floats, Floats]]:
        return list(map(_log_densities, self._patterns))


def _log_densities(pattern: Pattern) -> tuple[Floats, Floats]:
    """For each column: knots, which reach far into both tails, and the logarithm of the density at each."""
    centres = np.quantile(pattern.examples, (np.arange(_KNOTS) + 0.5) / _KNOTS, axis=0).T
    low, high = np.quantile(pattern.examples, [0.25, 0.75], axis=0)
    usual = 1 / np.linalg.norm(pattern.whitening, axis=1)
    width = np.maximum(0.9 * (high - low) / 1.34 * len(pattern.examples) ** -0.2, _LEAST_SHARE * usual)[:, np.newaxis]
    tails = width * np.geomspace(0.5, 1000, 16)
    knots = np.hstack([centres[:, :1] - tails[:, ::-1], centres, centres[:, -1:] + tails])
    knots = np.sort(np.hstack([knots, (knots[:, 1:] + knots[:, :-1]) / 2]))
    apart = (knots[:, :, np.newaxis] - centres[:, np.newaxis]) / width[:, :, np.newaxis]
    return knots, np.log((1 / (1 + apart**2)).mean(axis=2) / width)
