"""Compute a classifier's inputs from features."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from powersig.features.feature_set import Column
from powersig.trace import Floats

# Far below any measured share or depth. It keeps the logarithm of an exact zero finite.
_LOG_FLOOR = 1e-9
_BATCH_ROWS = 512


class _Plan(NamedTuple):
    """Where the columns find their factors and their divisors' terms, in a row that has a 1 and a 0 appended."""

    times: NDArray[np.intp]
    over: NDArray[np.intp]
    divided: NDArray[np.intp]
    logarithmic: NDArray[np.intp]
    asinh: NDArray[np.intp]


def column_values(columns: Sequence[Column], features: Sequence[str], values: Floats) -> Floats:
    """Turn rows of the named features into rows of the columns. An impossible value, as a negative share, gives NaN."""
    plan = _plan(tuple(columns), tuple(features))
    out = np.empty((len(values), len(columns)))
    with np.errstate(all="ignore"):
        for first in range(0, len(values), _BATCH_ROWS):
            rows = values[first : first + _BATCH_ROWS]
            given = np.empty((len(features) + 2, len(rows)))
            given[:-2], given[-2], given[-1] = rows.T, 1, 0
            own = given[plan.times].prod(axis=0)
            own[plan.divided] /= given[plan.over].sum(axis=0)
            own[plan.logarithmic] = np.log(own[plan.logarithmic] + _LOG_FLOOR)
            own[plan.asinh] = np.arcsinh(own[plan.asinh])
            # Beyond this, squared distances overflow.
            out[first : first + _BATCH_ROWS] = np.where(np.abs(own) < 1e30, own, np.nan).T
    return out


@lru_cache(maxsize=32)
def _plan(columns: tuple[Column, ...], features: tuple[str, ...]) -> _Plan:
    index = {name: position for position, name in enumerate(features)}

    def places(groups: list[tuple[str, ...]], filler: int) -> NDArray[np.intp]:
        found = np.full((max(map(len, groups), default=0), len(groups)), filler)
        for number, names in enumerate(groups):
            found[: len(names), number] = [index[name] for name in names]
        return found

    return _Plan(
        places([each.times for each in columns], -2),
        places([each.over for each in columns if each.over], -1),
        np.flatnonzero([bool(each.over) for each in columns]),
        np.flatnonzero([each.scale == "log" for each in columns]),
        np.flatnonzero([each.scale not in ("log", "linear") for each in columns]),
    )
