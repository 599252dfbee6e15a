"""A feature set as a scikit-learn transformer, for use in a researcher's own pipeline."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, TransformerMixin

from powersig.errors import InputError
from powersig.features.extract import extract
from powersig.features.feature_set import FeatureSet
from powersig.features.registry import get_feature_set
from powersig.formats.opening import only_device, open_traces
from powersig.trace import Floats, ReadOptions, Trace, trace_from_array


class FeatureExtractor(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Turn recordings into one row each: the mean of the features over a recording's healthy windows.

    A recording is a path, a `Trace`, or an array of samples. A table of one column holds one in each row. Nothing is
    learnt in `fit`.

    Parameters
    ----------
    feature_set : str or FeatureSet, default "sub20k"
    rate_hz : float, optional
        The sample rate of arrays, and of files that do not give theirs.

    Examples
    --------
    >>> power_w = 300 + 50 * np.sin(np.arange(120))
    >>> FeatureExtractor("meter", rate_hz=1).fit_transform([power_w]).shape
    (1, 14)
    """

    def __init__(self, feature_set: str | FeatureSet = "sub20k", rate_hz: float | None = None) -> None:
        self.feature_set = feature_set
        self.rate_hz = rate_hz

    def fit(self, X: object, y: object = None) -> "FeatureExtractor":
        return self

    def transform(self, X: Iterable[Trace | str | os.PathLike[str] | ArrayLike]) -> Floats:
        feature_set = get_feature_set(self.feature_set)
        rows = []
        for number, item in enumerate(_recordings(X)):
            if isinstance(item, Trace):
                trace = item
            elif isinstance(item, str | os.PathLike):
                traces = open_traces(item, ReadOptions(rate_hz=self.rate_hz))
                trace = only_device(traces, "Pass the traces that `powersig.open_traces` gives")
            elif not np.ndim(item):
                raise InputError(f"recording {number}", f"is {item!r:.40}", "Give a path, a Trace or an array")
            elif self.rate_hz is None:
                raise InputError(f"recording {number}", "is an array, which has no sample rate", "Set `rate_hz`")
            else:
                trace = trace_from_array(item, rate_hz=self.rate_hz, source=f"recording {number}")
            windows = extract(trace, feature_set, cover_end=True)
            healthy = [list(window.features.values()) for window in windows if window.problem is None]
            if not healthy:
                raise InputError(trace.source, f"has no usable window ({windows[0].problem})", "Leave it out")
            rows.append(np.mean(healthy, axis=0))
        return np.array(rows)

    def get_feature_names_out(self, input_features: object = None) -> NDArray[np.object_]:
        return np.array(get_feature_set(self.feature_set).names, dtype=object)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        return tags


def _recordings(given: Any) -> Iterable[Any]:
    if isinstance(given, str | os.PathLike | Trace):
        return [given]
    if len(columns := getattr(given, "columns", ())) > 1 and "path" in columns:
        raise InputError("the table", "has other columns beside its paths", 'Give only those, as table["path"]')
    if shape := getattr(given, "shape", None):  # to iterate over a DataFrame would give its column names
        return np.asarray(given)[:, 0] if shape[1:] == (1,) else np.asarray(given)
    return list(given)
