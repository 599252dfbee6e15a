"""Compute a classifier's inputs from features."""

from collections.abc import Sequence

import numpy as np

from powersig.features.feature_set import Column
from powersig.trace import Floats

# Far below any measured share or depth. It keeps the logarithm of an exact zero finite.
_LOG_FLOOR = 1e-9


def column_values(columns: Sequence[Column], features: Sequence[str], values: Floats) -> Floats:
    """Turn rows of the named features into rows of the columns. An impossible value, as a negative share, gives NaN."""
    index = {name: position for position, name in enumerate(features)}
    out = np.empty((len(values), len(columns)))
    with np.errstate(all="ignore"):
        for position, column in enumerate(columns):
            value = values[:, [index[name] for name in column.times]].prod(axis=1)
            if column.over:
                value = value / values[:, [index[name] for name in column.over]].sum(axis=1)
            if column.scale != "linear":
                value = np.log(value + _LOG_FLOOR) if column.scale == "log" else np.arcsinh(value)
            # Beyond this, squared distances overflow.
            out[:, position] = np.where(np.abs(value) < 1e30, value, np.nan)
    return out
