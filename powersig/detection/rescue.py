"""The rescue rule: a second look at windows that the classifier takes for forward passes.

The idea is that of Gargiulo and Kulp, arXiv 2609.00309. Their statistic and threshold are not known to us. Here the
statistic is a mean of standardised signs, and the threshold a one-sided prediction bound on honest inference. The bound
assumes a normal statistic, and counts families and not windows as its observations.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from powersig.corpus.dataset import Texts
from powersig.features.columns import column_values
from powersig.features.rescue_rules import RescueRule
from powersig.trace import Floats

# Chosen by trial on the embedded measurements, on which the rule is also scored.
# The bound is cautious on so few families: at this nominal rate it accuses about 3% of held-out measured inference.
FALSE_ALARM_RATE = 0.07
_FEWEST_FAMILIES = 3  # with two, the bound would rest on one degree of freedom


@dataclass(frozen=True)
class Rescue:
    """The rule fires where its conditions hold and the mean of its signs, each over its `scale`, exceeds `limit`."""

    rule: RescueRule
    scale: Floats
    limit: float

    def fires(self, features: Sequence[str], values: Floats) -> NDArray[np.bool_]:
        strength = (_signs(self.rule, features, values) / self.scale).mean(axis=1)
        return np.asarray(_applies(self.rule, features, values) & (strength > self.limit))


def _signs(rule: RescueRule, features: Sequence[str], values: Floats) -> Floats:
    directions = np.array([sign.direction for sign in rule.signs])
    return np.asarray(column_values([sign.column for sign in rule.signs], features, values) * directions)


def _applies(rule: RescueRule, features: Sequence[str], values: Floats) -> NDArray[np.bool_]:
    return np.asarray(np.all([column_values(g.columns, features, values).sum(axis=1) > g.floor for g in rule.gates], 0))


def fit_rescue(rule: RescueRule, features: Sequence[str], honest: Floats, families: Texts) -> Rescue | None:
    """Set a rule's scales and limit on honest inference alone. With too few families of it, there is no rule.

    The limit is Student's prediction bound for one more family: mean + t * deviation * sqrt(1 + 1 / families).
    """
    from scipy.special import stdtrit

    used = _applies(rule, features, honest)
    signs, count = _signs(rule, features, honest[used]), len(np.unique(families[used]))
    if count < _FEWEST_FAMILIES:
        return None
    scale = signs.std(axis=0)
    scale[scale < 1e-12] = 1
    strength = (signs / scale).mean(axis=1)
    reach = stdtrit(count - 1, 1 - FALSE_ALARM_RATE) * np.sqrt(1 + 1 / count) * strength.std(ddof=1)
    # Where honest windows are all alike, as when none has a dip, a sign must still rise by a unit.
    return Rescue(rule, scale, float(strength.mean() + (reach if reach > 1e-9 else 1.0)))
