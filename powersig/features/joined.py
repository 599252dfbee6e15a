"""Several feature sets as one. Each keeps its own front end, and so gives the numbers that it gives alone."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from powersig.dsp.front_end import Window
from powersig.errors import InputError
from powersig.features.feature_set import FeatureSet
from powersig.features.structure import STRUCTURE_COLUMNS, STRUCTURE_NAMES, structure_features, without_structure
from powersig.features.survey import SURVEY

STRUCTURE = FeatureSet(
    "structure", 1, SURVEY.front_end, SURVEY.window_s, STRUCTURE_NAMES, structure_features, STRUCTURE_COLUMNS
)
OWN_COLUMNS = "columns"


@dataclass(frozen=True)
class Joined:
    """Stands for the `compute` of each part. An `Extractor` cuts windows for each part, and never calls this."""

    parts: tuple[FeatureSet, ...]

    def __call__(self, window: Window) -> dict[str, float]:
        return {name: value for part in self.parts for name, value in part.compute(window).items()}


def members(feature_set: FeatureSet) -> tuple[FeatureSet, ...]:
    """The sets that were joined to make one, or else that one alone."""
    parts = feature_set.compute.parts if isinstance(feature_set.compute, Joined) else ()
    return tuple(part.with_window(feature_set.window_s) for part in parts) or (feature_set,)


def join_sets(sets: Sequence[FeatureSet]) -> FeatureSet:
    """All features, columns and views of some sets, over the first one's window. Its version rises with any of theirs.

    A set that lacks a view puts all its columns in it, since the default recipe reads nothing but views.
    """
    parts = tuple(part for each in sets for part in members(each))
    first, name = parts[0], "+".join(part.name for part in parts)
    if len(parts) == 1:
        return first
    if len({part.front_end.sensor for part in parts}) > 1:
        raise InputError("--set", f"{name} joins features of a probe and of a meter", "Join sets of one sensor")
    names, columns = tuple(n for part in parts for n in part.names), tuple(c for part in parts for c in part.columns)
    for listed in (names, [column.name for column in columns]):
        if shared := [each for each, count in Counter(listed).items() if count > 1]:
            raise InputError("--set", f"{name} has {shared[0]} twice", "Leave out a set, or rename your feature")
    views = {
        view: tuple(each for part in parts for each in part.views.get(view, [column.name for column in part.columns]))
        for part_with_view in parts
        for view in part_with_view.views
    }
    version, notes = 1 + sum(part.version - 1 for part in parts), tuple(n for part in parts for n in part.notes)
    return FeatureSet(name, version, first.front_end, first.window_s, names, Joined(parts), columns, views, notes)


def with_all_columns(feature_set: FeatureSet) -> FeatureSet:
    """`survey+structure` keeps its structure features for a model's waveform part. This gives them to any recipe."""
    plain = without_structure(feature_set)
    are_unused = plain is not feature_set and plain.columns == feature_set.columns
    return join_sets([plain, STRUCTURE]) if are_unused else feature_set


@dataclass(frozen=True)
class _OnlyInTables:
    names: tuple[str, ...]

    def __call__(self, window: Window) -> dict[str, float]:
        cause = f"learnt from a table's own columns ({', '.join(self.names[:5])}), which no recording gives"
        raise InputError("the model", cause, "Give it a feature table with those columns")


def with_own_columns(known: FeatureSet | None, names: Sequence[str]) -> FeatureSet:
    """A set, if there is one, and some columns that a researcher computed and only a table can give."""
    like = known or SURVEY
    own = FeatureSet(OWN_COLUMNS, 1, like.front_end, like.window_s, tuple(names), _OnlyInTables(tuple(names)))
    return join_sets([with_all_columns(known), own]) if known else own
