"""Place the moment at which one piece of work gives way to another, more finely than a window can.

The estimate is the maximum-likelihood change point of a Gaussian series whose mean and variance may both change
(Hinkley, 1970). The interval is the likelihood-ratio set, with Siegmund's (1988) 95% threshold. Both assume
independent values, so the threshold is widened by (1 + r) / (1 - r), the variance inflation of an AR(1) series.
"""

from typing import NamedTuple

import numpy as np

from powersig.audit.series import Series

_THRESHOLD = 7.35
_MOST_INFLATION = 10.0
# A change has to explain as much as halving the variance would. Real work has weaker ones within it, which can be
# taken for its edge, so then the whole range stays in doubt.
_DECISIVE = float(np.log(4))
_LEAST_VALUES = 3  # on either side, to have a variance
# Power takes about a reading to follow the work, and a probe's loudness varies from step to step.
_LEAST_DOUBT_STEPS = 2


class Edge(NamedTuple):
    low_s: float
    at_s: float
    high_s: float
    is_decisive: bool = False


def find_edge(series: Series | None, start_s: float, low_s: float, high_s: float, end_s: float) -> Edge:
    """The one change between `low_s` and `high_s`, in work that is otherwise steady from `start_s` to `end_s`."""
    unknown = Edge(low_s, (low_s + high_s) / 2, high_s)
    if series is None:
        return unknown
    step_s = series.step_s
    values = series.means(start_s, max(round((end_s - start_s) / step_s), 1), step_s)
    valid = np.isfinite(values)
    times_s, values = start_s + step_s * np.flatnonzero(valid), values[valid]
    count, splits = len(values), np.flatnonzero((times_s >= low_s) & (times_s <= high_s))
    splits = splits[(splits >= _LEAST_VALUES) & (splits <= count - _LEAST_VALUES)]
    if not len(splits) or not (deviation := values.std()) > 0:
        return unknown
    values = (values - values.mean()) / deviation
    sums, squares, after = values.cumsum()[splits - 1], (values**2).cumsum()[splits - 1], count - splits
    # The floor keeps a few equal readings from passing for a side with no noise at all.
    first, second = squares / splits - (sums / splits) ** 2, (count - squares) / after - (sums / after) ** 2
    costs = splits * np.log(first + 1e-4) + after * np.log(second + 1e-4)
    best = int(costs.argmin())
    split, total = splits[best], sums[best]
    errors = values - np.where(np.arange(count) < split, total / split, -total / (count - split))
    r = max(float(errors[1:] @ errors[:-1] / max(errors @ errors, 1e-12)), 0)
    likely_s = times_s[splits[costs <= costs[best] + _THRESHOLD * min((1 + r) / (1 - r), _MOST_INFLATION)]]
    if costs[best] > -_DECISIVE * count:
        return Edge(low_s, float(times_s[split]), high_s)
    doubt_s = _LEAST_DOUBT_STEPS * step_s
    return Edge(float(likely_s[0]) - doubt_s, float(times_s[split]), float(likely_s[-1]) + doubt_s, is_decisive=True)
