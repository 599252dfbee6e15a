"""What a feature set is, powersig's own or a researcher's, and how its features become a classifier's inputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import pairwise, zip_longest
from typing import Any, Literal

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

    def __hash__(self) -> int:
        return hash(self.name)  # hundreds are hashed for each window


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


FeatureChoice = str | FeatureSet | Sequence[str | FeatureSet]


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


def bands_between(*edges_hz: float, prefix: str = "") -> dict[str, tuple[float, float]]:
    """Adjoining bands by the names of their shares, such as `frac_0p5_2hz`, `frac_100hz_1khz` and `frac_1_10khz`."""

    def name(low: float, high: float) -> str:
        if high < 1e3:
            return f"{low:g}_{high:g}hz".replace(".", "p")
        return f"{low:g}hz_{high / 1e3:g}khz" if low < 1e3 else f"{low / 1e3:g}_{high / 1e3:g}khz"

    return {f"{prefix}frac_{name(*band)}": band for band in pairwise(edges_hz)}


@np.errstate(all="ignore")
def column_values(columns: Sequence[Column], features: Sequence[str], values: Floats) -> Floats:
    """Turn rows of the named features into rows of the columns. An impossible value, as a negative share, gives NaN."""
    times, over, is_log, is_asinh = _layout(tuple(columns), tuple(features))
    given = np.empty((len(features) + 2, len(values)))
    given[:-2], given[-2], given[-1] = values.T, 1, 0
    own = given[times].prod(axis=0) / given[over].sum(axis=0)
    own[is_log], own[is_asinh] = np.log(own[is_log] + _LOG_FLOOR), np.arcsinh(own[is_asinh])
    return np.ascontiguousarray(np.where(np.abs(own) < 1e30, own, np.nan).T)  # beyond, squared distances overflow


@lru_cache(maxsize=32)
def _layout(columns: tuple[Column, ...], features: tuple[str, ...]) -> list[NDArray[Any]]:
    """The places of the factors and of the divisor's terms, by term and column, and which columns have each scale.

    Short groups are filled up with the places of a one and a zero, which follow the features.
    """
    place = {name: number for number, name in enumerate(features)}
    times = zip_longest(*([place[name] for name in each.times] for each in columns), fillvalue=-2)
    over = zip_longest(*([place[name] for name in each.over] or [-2] for each in columns), fillvalue=-1)
    scales = [np.flatnonzero([each.scale == scale for each in columns]) for scale in ("log", "asinh")]
    return [*(np.array(list(each), np.intp, ndmin=2) for each in (times, over)), *scales]
