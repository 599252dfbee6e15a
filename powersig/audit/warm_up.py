"""How a workload starts, as a meter sees it: a cold GPU draws more or less than it will some minutes later.

Such windows would widen the limit of the steady work, or be left out as strays and count against every honest restart.
So they get a pattern of their own, with restarts that are made by joining steady work to each recording's beginning.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from powersig.audit.alarm_rule import rule_of
from powersig.audit.contribution import Contribution
from powersig.audit.signs import LEVELS
from powersig.detection.signature import Pattern, WarmUp
from powersig.detection.signature_fit import Mask, Prior, Sample, fit_pattern
from powersig.features.columns import column_values
from powersig.features.feature_set import FeatureSet
from powersig.features.meter import MeterFeatures
from powersig.trace import Floats

_LONGEST_S = 300.0  # the real 1 Hz logs settle within 200 s
_MARGIN = 0.03  # on the steady range of the 90th percentile, in log units
_FALSE_ALARM_RATE = 0.1  # as for the steady work of a slow meter
_LOOSEST = 2.0  # one cold start among warm ones is covered by its examples, and must not widen the limit
_RESTARTS_PER_WINDOW = 12
_ANY_LEVEL = 1e6


def split_warm_up(
    name: str, parts: Sequence[Contribution], feature_set: FeatureSet, prior: Prior
) -> tuple[list[Contribution], WarmUp | None, Floats]:
    """The steady part of each recording, and the pattern of their beginnings if two or more have one.

    The rows are the windows of those beginnings that lie within the steady range of levels.
    """
    columns = [each.name for each in feature_set.columns]
    if not isinstance(feature_set.compute, MeterFeatures) or columns != list(feature_set.compute.names):
        return list(parts), None, parts[0].rows[:0]
    column, hops = columns.index(LEVELS[-1]), rule_of(feature_set).hops_per_window
    leads = np.array([_lead(each, column) for each in parts])
    side = int(np.sign(np.sign(leads).sum()))
    # The level settles before the rest does, so half as long again is left out of the steady work.
    ends = [
        min(-(-3 * lead // 2), len(each.rows) - 1) for each, lead in zip(parts, (side * leads).clip(0), strict=True)
    ]
    steady = [each.part(np.arange(len(each.rows)) >= end) for each, end in zip(parts, ends, strict=True)]
    # Only the side on which it starts is open to it: above the steady range, or below.
    edge = np.quantile(side * np.concatenate([each.rows[:, column] for each in steady]), 0.99) + _MARGIN
    rows = [np.vstack([each.rows[:end], _restarts(each, feature_set)]) for each, end in zip(parts, ends, strict=True)]
    mild = np.vstack([each[side * each[:, column] <= edge] for each in rows])
    rows = [beyond for each in rows if len(beyond := each[side * each[:, column] > edge])]
    if len(rows) < 2 or np.count_nonzero(ends) < 2:
        return list(parts), None, parts[0].rows[:0]
    owners = np.repeat(np.arange(len(rows)), [len(each) for each in rows])
    sample = Sample(np.vstack(rows), owners, owners, hops)
    pattern = fit_pattern(name, sample, prior, _FALSE_ALARM_RATE, _FALSE_ALARM_RATE).pattern
    limit = min(pattern.limit, _LOOSEST)
    pattern = replace(pattern, examples=sample.rows.round(4), limit=limit, rare=_LOOSEST / limit)
    return steady, WarmUp(pattern, column, side * float(edge), side, int(max(ends)) + 2 * hops), mild.round(4)


def around(warm_up: WarmUp, mild: Floats, steady: Pattern) -> WarmUp:
    """The first and last windows of a warm-up hold little of it, and are held to the steady work's own limit."""
    return replace(warm_up, pattern=replace(steady, examples=mild), edge=-warm_up.side * _ANY_LEVEL)


def _lead(part: Contribution, column: int) -> int:
    """How many windows lie above a recording's settled range before it gets there, or below if that is negative."""
    levels, settled = part.rows[:, column], _is_settled(part)
    low, high = np.quantile(levels[settled], [0.05, 0.95])
    above, below = (int(np.argmin(each)) for each in (levels > high + _MARGIN, levels < low - _MARGIN))
    return min(above, int(settled.argmax())) - min(below, int(settled.argmax()))


def _is_settled(part: Contribution) -> Mask:
    """What an earlier reference kept is steady already."""
    since_s = part.origin.starts_s - part.origin.starts_s[0]
    return np.asarray(since_s >= min(_LONGEST_S, since_s[-1] * 2 / 3) * bool(part.windows))


def _restarts(part: Contribution, feature_set: FeatureSet) -> Floats:
    assert isinstance(feature_set.compute, MeterFeatures)
    rate_hz, starts_s, series = feature_set.front_end.rate_hz, part.origin.starts_s, part.series
    count = round(feature_set.window_s * rate_hz)
    steady_s = starts_s[_is_settled(part)][0]
    pieces = [series.take(each, count) if series else None for each in (steady_s, starts_s[0])]
    if pieces[0] is None or pieces[1] is None:
        return part.rows[:0]
    windows = sliding_window_view(np.append(pieces[0], pieces[1]), count)[:: max(count // _RESTARTS_PER_WINDOW, 1)]
    return column_values(feature_set.columns, feature_set.compute.names, feature_set.compute.of_rows(windows, rate_hz))
