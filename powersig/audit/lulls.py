"""A server that waits for requests is quiet now and then, and a lull that fills half of a window is too rare to enrol.

The median of such a window's envelope is the sensor's noise, so the features that are ratios to it jump twentyfold.
Where the enrolled work has lulls too, the window is compared without them. Throttled training is quiet in every
window, so only a few may come in a row. A window that is nearly all lull holds too little work to be judged.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from powersig.detection.signature import Pattern, Signature
from powersig.detection.signature_fit import whitening_of
from powersig.trace import Floats

MOST_IN_A_ROW = 8  # at a hop of 1 s, those of a lull that lasts about as long
_LOUD, _QUIET = "env_p90_over_p50", "env_p10_over_p50"
# Both are logarithms. Measured H200 inference that never pauses stays under 3 and over 0.39.
_LEAST_LOUD, _MOST_QUIET = np.log(8), np.log(0.15)
# A variation of 1.5 takes quiet for 70% of the time. Measured throttled training has 1.35 at the median.
_VARIATION, _LEAST_VARIATION, _LEAST_FLOOR = "env_cv", np.log(1.5), np.log(0.5)


class Lulls:
    """Compares the rows that are mostly a lull with the enrolled work that has lulls."""

    def __init__(self, signature: Signature) -> None:
        self._signature, self._names = signature, [each.name for each in signature.columns]
        self._kept = [n for n, name in enumerate(self._names) if not name.endswith(("_over_p50", "_over_median"))]

    def among(self, rows: Floats) -> Floats:
        """Each row's distance without the ratios, or infinity where it is no lull or none is enrolled."""
        distances = np.full(len(rows), np.inf)
        if {_LOUD, _QUIET} <= set(self._names) and (own := rows[:, self._names.index(_LOUD)] > _LEAST_LOUD).any():
            for pattern in self._patterns:
                distances[own] = np.fmin(distances[own], pattern.distances(rows[own][:, self._kept]))
        return distances

    def are_nearly_empty(self, rows: Floats) -> NDArray[np.bool_]:
        """Which rows are a noise floor with a little work in it, if the enrolled work has lulls."""
        if not ({_VARIATION, _QUIET} <= set(self._names) and self._patterns):
            return np.zeros(len(rows), bool)
        variation, quiet = (rows[:, self._names.index(name)] for name in (_VARIATION, _QUIET))
        return np.asarray((variation > _LEAST_VARIATION) & (quiet > _LEAST_FLOOR))

    @cached_property
    def _patterns(self) -> list[Pattern]:
        quiet = self._names.index(_QUIET)
        return [self._marginal(each) for each in self._signature.every if each.examples[:, quiet].min() < _MOST_QUIET]

    def _marginal(self, pattern: Pattern) -> Pattern:
        covariance = np.linalg.inv(pattern.whitening @ pattern.whitening.T)[np.ix_(self._kept, self._kept)]
        return replace(pattern, examples=pattern.examples[:, self._kept], whitening=whitening_of(covariance))
