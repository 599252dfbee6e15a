"""Bounds on figures that rest on few families.

Intervals are percentile intervals of a cluster bootstrap, with the family as the cluster (Efron and Tibshirani, "An
Introduction to the Bootstrap", 1993). They cover the choice of families, and not the refitting of the classifier. The
exact binomial bounds are those of Clopper and Pearson (Biometrika 26, 1934). Joining the two is powersig's own device,
and only ever widens. The level, 95%, is the customary one.
"""

from typing import TypeAlias

import numpy as np
from scipy.special import betaincinv

from powersig.trace import Floats

Interval: TypeAlias = tuple[float, float]
RESAMPLES = 2000  # which leaves 50 beyond each end of an interval


def interval(resampled: Floats) -> Interval:
    """The central 95% of a metric's mean over shuffles."""
    low, high = np.quantile(resampled.mean(axis=1), [0.025, 0.975])
    return float(low), float(high)


def share_interval(resampled: Floats, families: int) -> Interval:
    """The same for a metric between 0 and 1, widened for the kinds of family that so few may have missed.

    Resampling shows no doubt where no family had an error. Yet n families cannot rule out that a share
    1 - 0.025 ** (1 / n) of all would go the other way (Clopper and Pearson).
    """
    low, high = interval(resampled)
    value, alike = float(resampled.mean()), 0.025 ** (1 / families) if families else 0.0
    return min(low, value * alike), max(high, 1 - (1 - value) * alike)


def upper_bound(errors: float, count: int) -> float | None:
    """Clopper and Pearson's one-sided 95% bound on a share."""
    if not count:
        return None
    return 1.0 if errors >= count else float(betaincinv(errors + 1, count - errors, 0.95))
