"""Say which of several enrolled workloads a window is, where it matches more than one.

The near limit is wide enough for other days and other GPUs, and so for workloads that differ by a hundredth in power.
So this is naive Bayes, with a kernel estimate of each column's density (John and Langley, UAI 1995). The
bandwidth follows Silverman's rule with a robust scale. The kernel is Cauchy's, so that no single column decides.
"""

from functools import cached_property

import numpy as np

from powersig.audit.decision.scale import Mask
from powersig.detection.scorers import Integers
from powersig.trace import Floats

_KNOTS = 128  # of each workload, at which the densities are worked out
_LEAST_SHARE = 0.01  # of a column's deviation over all workloads: the narrowest bandwidth


class NaiveBayes:
    """Takes the enrolled rows and each one's workload. It works its tables out only once a window needs them."""

    def __init__(self, rows: Floats, workloads: Integers) -> None:
        self._rows, self._workloads = rows, workloads

    def likeliest(self, rows: Floats, candidates: Mask, nearest: Integers) -> Integers:
        """`candidates` are by workload and row. A row that has one or none keeps its `nearest`."""
        candidates = candidates & (is_open := candidates.sum(axis=0) > 1)
        scores = np.full(candidates.shape, -np.inf)
        for number in np.flatnonzero(candidates.any(axis=1)).tolist():
            columns = zip(rows[candidates[number]].T, *self._tables[number], strict=True)
            scores[number, candidates[number]] = sum(np.interp(*each) for each in columns)
        return np.where(is_open, scores.argmax(axis=0), nearest)

    @cached_property
    def _tables(self) -> dict[int, tuple[Floats, Floats]]:
        least = _LEAST_SHARE * self._rows.std(axis=0) + 1e-9
        return {n: _log_densities(self._rows[self._workloads == n], least) for n in set(self._workloads.tolist())}


def _log_densities(examples: Floats, least: Floats) -> tuple[Floats, Floats]:
    """For each column: knots, which reach far into both tails, and the logarithm of the density at each."""
    centres = np.quantile(examples, (np.arange(_KNOTS) + 0.5) / _KNOTS, axis=0).T
    low, high = np.quantile(examples, [0.25, 0.75], axis=0)
    width = np.maximum(0.9 * (high - low) / 1.34 * len(examples) ** -0.2, least)[:, np.newaxis]
    tails = width * np.geomspace(0.5, 1000, 16)
    knots = np.hstack([centres[:, :1] - tails[:, ::-1], centres, centres[:, -1:] + tails])
    knots = np.sort(np.hstack([knots, (knots[:, 1:] + knots[:, :-1]) / 2]))
    apart = (knots[:, :, np.newaxis] - centres[:, np.newaxis]) / width[:, :, np.newaxis]
    return knots, np.log((1 / (1 + apart**2)).mean(axis=2) / width)
