"""What a feature set is, powersig's own or a researcher's, and how its features become a classifier's inputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from powersig.dsp.front_end import FrontEnd, Window
from powersig.errors import InputError
from powersig.trace import Floats

Scale = Literal["linear", "log", "asinh"]

# The longest windows keep memory under its limit. The shortest leave something to take a spectrum of.
_WINDOW_RANGE_S = {"probe": (0.05, 20.0), "meter": (10.0, 86_400.0)}
# Far below any measured share or depth. It keeps the logarithm of an exact zero finite.
_LOG_FLOOR = 1e-9
_BATCH_ROWS = 512


@dataclass(frozen=True)
class Column:
    """One input of a classifier: scale(product of the features in `times` / sum of those in `over`).

    Columns are data, not code, so a model file carries its own and is unaffected by later changes to a set's.

    Parameters
    ----------
    name : str
    times, over : tuple of str
        Names of features. With none in `over`, nothing is divided.
    scale : {"linear", "log", "asinh"}

    Examples
    --------
    >>> features_of((Column("low share", ("low",), "log", over=("low", "high")),))
    ('low', 'high')
    """

    name: str
    times: tuple[str, ...]
    scale: Scale = "linear"
    over: tuple[str, ...] = ()


@dataclass(frozen=True)
class FeatureSet:
    """A named, versioned function from a window to numbers.

    Parameters
    ----------
    name : str
    version : int
        Raise it whenever a number would change.
    front_end : FrontEnd
    window_s : float
        From 0.05 to 20 s for a probe, and from 10 s to a day for a meter.
    names : tuple of str
    compute : callable
        Takes a `Window`, and returns a mapping with a value for each of `names`.
    columns : tuple of Column, optional
        What classifiers get. By default each feature as it is.
    views : mapping, optional
        Groups of column names. The default recipe reads "spectrum and depth" and "steps".
    notes : tuple of str, optional
        Limits that go into the card of every model that is trained on the set.

    Examples
    --------
    >>> peak = FeatureSet("peak", 1, FrontEnd("meter", 1), 60, ("peak_w",), lambda w: {"peak_w": w.samples.max()})
    >>> peak.with_window(30).window_s
    30
    """

    name: str
    version: int
    front_end: FrontEnd
    window_s: float
    names: tuple[str, ...]
    compute: Callable[[Window], Mapping[str, float]]
    columns: tuple[Column, ...] = ()
    views: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not self.columns:
            object.__setattr__(self, "columns", tuple(Column(name, (name,)) for name in self.names))
        shortest, longest = _WINDOW_RANGE_S[self.front_end.sensor]
        if not shortest <= self.window_s <= longest:
            cause = f"{self.window_s:g} s does not suit the {self.name} features"
            raise InputError("--window", cause, f"Give a length from {shortest:g} to {longest:g} s")
        unknown = set(features_of(self.columns)) - set(self.names)
        unknown |= {name for view in self.views.values() for name in view} - {column.name for column in self.columns}
        if unknown or not self.names:
            cause = f"refers to {', '.join(sorted(unknown)) or 'no feature'}"
            raise InputError(f"feature set {self.name}", cause, "List every feature in `names`")

    def with_window(self, window_s: float | None) -> "FeatureSet":
        """The same features over another length. None keeps this one."""
        return self if window_s is None else replace(self, window_s=window_s)


@dataclass(frozen=True)
class Extended:
    """Computes a set's own features, and some more."""

    own: Callable[[Window], Mapping[str, float]]
    more: Callable[[Window], Mapping[str, float]]

    def __call__(self, window: Window) -> dict[str, float]:
        return {**self.own(window), **self.more(window)}


def features_of(columns: tuple[Column, ...]) -> tuple[str, ...]:
    """The features that some columns are made from, each once."""
    return tuple({name: None for column in columns for name in column.times + column.over})


def plain_columns(names: tuple[str, ...], scales: Mapping[str, Scale]) -> tuple[Column, ...]:
    """One column for each feature, logarithmic unless `scales` says otherwise."""
    return tuple(Column(name, (name,), scales.get(name, "log")) for name in names)


def column_values(columns: Sequence[Column], features: Sequence[str], values: Floats) -> Floats:
    """Turn rows of the named features into rows of the columns. An impossible value, as a negative share, gives NaN."""
    times, over, divided, logarithmic, asinh = _places(tuple(columns), tuple(features))
    out = np.empty((len(values), len(columns)))
    with np.errstate(all="ignore"):
        for first in range(0, len(values), _BATCH_ROWS):
            rows = values[first : first + _BATCH_ROWS]
            given = np.empty((len(features) + 2, len(rows)))
            given[:-2], given[-2], given[-1] = rows.T, 1, 0
            own = given[times].prod(axis=0)
            own[divided] /= given[over].sum(axis=0)
            own[logarithmic] = np.log(own[logarithmic] + _LOG_FLOOR)
            own[asinh] = np.arcsinh(own[asinh])
            # Beyond this, squared distances overflow.
            out[first : first + _BATCH_ROWS] = np.where(np.abs(own) < 1e30, own, np.nan).T
    return out


@lru_cache(maxsize=32)
def _places(columns: tuple[Column, ...], features: tuple[str, ...]) -> tuple[NDArray[np.intp], ...]:
    """Where the columns find their factors and their divisors' terms, in a row that has a 1 and a 0 appended."""
    index = {name: position for position, name in enumerate(features)}

    def places(groups: list[tuple[str, ...]], filler: int) -> NDArray[np.intp]:
        found = np.full((max(map(len, groups), default=0), len(groups)), filler)
        for number, names in enumerate(groups):
            found[: len(names), number] = [index[name] for name in names]
        return found

    return (
        places([each.times for each in columns], -2),
        places([each.over for each in columns if each.over], -1),
        np.flatnonzero([bool(each.over) for each in columns]),
        np.flatnonzero([each.scale == "log" for each in columns]),
        np.flatnonzero([each.scale not in ("log", "linear") for each in columns]),
    )
