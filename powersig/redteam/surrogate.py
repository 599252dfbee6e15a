"""Guess how untried disguises would fare, from those that were tried.

The method is Gaussian-process regression (Rasmussen and Williams, 2006). The kernel is a linear one, by which
evasions that each help are expected to help together, and a Gaussian one for whatever that misses. Its constants are
not fitted. They were chosen by trial against the model of 0.1.0.
"""

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from powersig.detection.scorers import squared_distances
from powersig.trace import Floats

_LINEAR, _NOISE = 0.15, 0.03  # as shares of the variance of the values
_REACH = 4.0  # the squared distance at which two disguises stop being alike. One evasion more or less is 1


def _kernel(rows: Floats, others: Floats) -> Floats:
    return np.asarray(_LINEAR * rows @ others.T + np.exp(-squared_distances(rows, others) / _REACH))


def posterior(known: Floats, values: Floats, asked: Floats) -> tuple[Floats, Floats]:
    """The mean and the covariance of the values at the `asked` rows."""
    centre, scale = values.mean(), max(float(values.std()), 0.1)
    factor, across = cho_factor(_kernel(known, known) + _NOISE * np.eye(len(known))), _kernel(known, asked)
    weights = cho_solve(factor, across)
    return centre + (values - centre) @ weights, scale**2 * (_kernel(asked, asked) - across.T @ weights)
