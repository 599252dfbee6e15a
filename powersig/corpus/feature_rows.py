"""The features of some recordings as one row for each window, and what is missing from those."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from powersig.corpus.extraction import Extraction
from powersig.corpus.feature_table import feature_table
from powersig.corpus.records import Recording
from powersig.dsp.health import Problem
from powersig.errors import InputError
from powersig.features.feature_set import FeatureSet
from powersig.trace import Evidence

if TYPE_CHECKING:
    from pandas import DataFrame

_Table = Callable[[], tuple[list[str], Iterable[list[object]]]]


@dataclass(frozen=True)
class FeatureRow:
    """One window. With a `problem` (clipped, or full of hum) it is never fitted, scored or labelled."""

    source: str
    start_s: float
    end_s: float
    features: Mapping[str, float]
    problem: Problem | None
    evidence: Evidence
    tags: Mapping[str, str]


@dataclass(frozen=True)
class FeatureRows:
    """Every window that has features. `warnings` name the stretches that have none, and `errors` the inputs."""

    rows: tuple[FeatureRow, ...]
    feature_set: str
    warnings: tuple[str, ...]
    errors: tuple[InputError, ...]
    _table: _Table | None = field(default=None, repr=False, compare=False)

    def to_frame(self) -> "DataFrame":
        """The feature table that `out` would hold, which `classify`, `evaluate` and `train` take as it is."""
        import pandas as pd

        assert self._table is not None
        columns, rows = self._table()
        return pd.DataFrame(rows, columns=columns)


def feature_rows(found: Extraction, feature_set: FeatureSet) -> FeatureRows:
    """A recording that has no window with features is an error."""
    warnings, errors, set_name = list(found.warnings), list(found.errors), feature_set.name
    for recording in found.recordings:
        if any(window.features for window in recording.windows):
            warnings += _problems(recording)
        else:
            cause = f"gives no {set_name} features ({recording.windows[0].problem})"
            errors.append(InputError(recording.source, cause, "Record again, or choose another --set or --window"))
    rows = tuple(
        FeatureRow(each.source, w.start_s, w.end_s, w.features, w.problem, each.evidence, each.tags.columns())
        for each in found.recordings
        for w in each.windows
        if w.features
    )
    return FeatureRows(
        rows, set_name, tuple(warnings), tuple(errors), partial(feature_table, found.recordings, feature_set)
    )


def _problems(recording: Recording) -> list[str]:
    """One line for each kind of problem in a recording."""
    lines = []
    for kind in dict.fromkeys(window.problem.kind for window in recording.windows if window.problem):
        first, *more = (window for window in recording.windows if window.problem and window.problem.kind == kind)
        where = f"{first.start_s:.6g}-{first.end_s:.6g} s" + (f" and {len(more)} more stretches" if more else "")
        lines.append(f"{recording.source}: {where} {'marked' if first.features else 'left out'} ({first.problem})")
    return lines
