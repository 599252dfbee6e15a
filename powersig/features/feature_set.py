"""What a feature set is: the contract for powersig's own sets and for a researcher's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from powersig.dsp.front_end import FrontEnd, Window
from powersig.errors import InputError

Scale = Literal["linear", "log", "asinh"]

# The longest windows keep memory under its limit. The shortest leave something to take a spectrum of.
_WINDOW_RANGE_S = {"probe": (0.05, 20.0), "meter": (10.0, 86_400.0)}


@dataclass(frozen=True)
class Column:
    """One input of a classifier: scale(product of the features in `times` / sum of those in `over`).

    Columns are data, not code, so a model file carries its own and is unaffected by later changes to a set's.
    """

    name: str
    times: tuple[str, ...]
    scale: Scale = "linear"
    over: tuple[str, ...] = ()


@dataclass(frozen=True)
class FeatureSet:
    """A named, versioned function from a window to numbers. Raise `version` whenever a number would change.

    `compute` returns a value for each of `names`. `columns` are what classifiers get, by default each feature as it
    is. `views` are groups of column names that make physical sense together; the `committee` recipe fits a member to
    each. `notes` are limits that go into the card of every model trained on the set.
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


def features_of(columns: tuple[Column, ...]) -> tuple[str, ...]:
    """The features that some columns are made from, each once."""
    return tuple({name: None for column in columns for name in column.times + column.over})


def plain_columns(names: tuple[str, ...], scales: Mapping[str, Scale]) -> tuple[Column, ...]:
    """One column for each feature, logarithmic unless `scales` says otherwise."""
    return tuple(Column(name, (name,), scales.get(name, "log")) for name in names)
