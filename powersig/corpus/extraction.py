"""Turn sources into features, many files at a time, and into a row for each window."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING

from powersig.corpus.cache import FeatureCache, open_cache
from powersig.corpus.records import Entry, Recording, open_each, open_entry, record
from powersig.corpus.sources import EMBEDDED_TABLES, InputSource, open_sources
from powersig.corpus.tables import feature_table, in_version_of, table_feature_set, table_recordings
from powersig.dsp.health import Problem
from powersig.dsp.windows import check_hop
from powersig.errors import InputError
from powersig.features.extract import Windowing
from powersig.features.feature_set import FeatureSet
from powersig.features.registry import DEFAULT_SETS
from powersig.features.survey import SURVEY
from powersig.parallel import Progress, check_jobs, on_cluster, run_all
from powersig.trace import Evidence, ReadOptions, Trace

if TYPE_CHECKING:
    from pandas import DataFrame

# Below this, starting worker processes takes longer than the work.
_PARALLEL_BYTES = 32 << 20


@dataclass(frozen=True)
class Extraction:
    """What came of each recording or table row, in the order given: its features, or its error."""

    outcomes: tuple[Recording | InputError, ...]
    warnings: tuple[str, ...]

    @property
    def recordings(self) -> list[Recording]:
        return [outcome for outcome in self.outcomes if isinstance(outcome, Recording)]

    @property
    def errors(self) -> tuple[InputError, ...]:
        return tuple(outcome for outcome in self.outcomes if isinstance(outcome, InputError))


def choose_feature_set(sources: Sequence[InputSource], chosen: FeatureSet | None, window_s: float | None) -> FeatureSet:
    """Complete the user's choice: tables dictate set, version and window, else the first recording's sensor does."""
    if tables := [source.table for source in sources if source.table is not None]:
        own_window_s = tables[0].number(0, "window_s") if window_s is None else window_s
        return in_version_of(tables, chosen or table_feature_set(tables[0])).with_window(own_window_s)
    if chosen is None:
        traces = open_each(entry for source in sources for entry in source.entries)
        chosen = DEFAULT_SETS[next((trace.sensor for trace in traces), "probe")]
    return chosen.with_window(window_s)


def extract_sources(
    sources: Sequence[InputSource],
    feature_set: FeatureSet,
    *,
    needed: Collection[str],
    hop_s: float | None = None,
    cover_end: bool = False,
    strict_tables: bool = False,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Extraction:
    """Compute or read the features of every source. A table has to hold the `needed` ones.

    An error in one input stops no other, unless it is in a table and `strict_tables` is set.
    """
    check_hop(feature_set.front_end, feature_set.window_s, hop_s)
    entries = [entry for source in sources for entry in source.entries]
    compute = partial(_extract, Windowing(feature_set, hop_s, cover_end))
    kept = open_cache([feature_set], hop_s, cover_end) if entries else None
    found = compute_entries(compute, entries, kept, task="Computing features", jobs=jobs, progress=progress)
    computed = (each if isinstance(each, InputError) else each[0] for each in found)
    outcomes: list[Recording | InputError] = []
    for source in sources:
        own = [next(computed) for _ in source.entries]
        for error, place in zip_longest(source.errors, source.error_rows):
            own.insert(len(own) if place is None else place, error)
        outcomes += own
        if source.table is not None:
            rows = table_recordings(source.table, feature_set, needed)
            if strict_tables and (errors := [row for row in rows if isinstance(row, InputError)]):
                raise errors[0]
            outcomes += rows
    warnings = [warning for source in sources for warning in source.warnings]
    warnings += [f"{r.source}: {warning}" for r in outcomes if isinstance(r, Recording) for warning in r.warnings]
    return Extraction(tuple(outcomes), tuple(warnings))


def _extract(windowing: Windowing, entry: Entry, trace: Trace) -> list[Recording]:
    return [record(entry, trace, windowing)]


def compute_entries(
    compute: Callable[[Entry, Trace], list[Recording]],
    entries: Sequence[Entry],
    cache: FeatureCache | None,
    *,
    task: str,
    jobs: int | None,
    progress: Progress | None,
) -> list[list[Recording] | InputError]:
    """Open each entry and compute its features, unless the cache has them. No worker is started for those it has."""
    folder = Path.cwd()  # workers outlive a call and keep the folder that they started in
    known = [cache.peek(entry, folder) if cache else None for entry in entries]
    left = [entry for entry, found in zip(entries, known, strict=True) if found is None]
    calls = [(compute, entry, folder, cache) for entry in left]
    computed = iter(run_all(_compute_entry, calls, task=task, jobs=suitable_jobs(left, jobs), progress=progress))
    return [next(computed) if found is None else found for found in known]


def suitable_jobs(entries: Sequence[Entry], jobs: int | None) -> int | None:
    """The number of processes to read some entries with, given what the user asked for."""
    check_jobs(jobs)
    if any(isinstance(entry.recording, Trace) for entry in entries):
        return 1  # a trace may hold open files or large arrays, which should not travel
    return 1 if jobs is None and not on_cluster() and sum(map(_size, entries)) < _PARALLEL_BYTES else jobs


def _size(entry: Entry) -> int:
    with suppress(OSError, ValueError):
        return Path(entry.source).stat().st_size
    return 0


def _compute_entry(
    compute: Callable[[Entry, Trace], list[Recording]], entry: Entry, folder: Path, cache: FeatureCache | None
) -> list[Recording] | InputError:
    def afresh(entry: Entry) -> list[Recording]:
        return compute(entry, open_entry(entry, folder))

    try:
        return cache.through(entry, folder, afresh) if cache else afresh(entry)
    except InputError as error:
        if Path(entry.source).is_absolute():
            return error
        # A worker in another folder names the file as the user did.
        return InputError(error.source.removeprefix(f"{folder}{os.sep}"), error.cause, error.mend)


def embedded_rows(tables: Sequence[Path] = EMBEDDED_TABLES) -> list[Recording]:
    """The measured rows that ship with powersig."""
    return extract_sources(open_sources(tables, ReadOptions()), SURVEY, needed=()).recordings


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
    _table: Callable[[], tuple[list[str], Iterable[list[object]]]] = field(repr=False, compare=False)

    def to_frame(self) -> "DataFrame":
        """The feature table that `out` would hold, which `classify`, `evaluate` and `train` take as it is."""
        import pandas as pd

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
    table = partial(feature_table, found.recordings, feature_set)
    return FeatureRows(rows, set_name, tuple(warnings), tuple(errors), table)


def _problems(recording: Recording) -> list[str]:
    """One line for each kind of problem in a recording."""
    lines = []
    for kind in dict.fromkeys(window.problem.kind for window in recording.windows if window.problem):
        first, *more = (window for window in recording.windows if window.problem and window.problem.kind == kind)
        where = f"{first.start_s:.6g}-{first.end_s:.6g} s" + (f" and {len(more)} more stretches" if more else "")
        lines.append(f"{recording.source}: {where} {'marked' if first.features else 'left out'} ({first.problem})")
    return lines
