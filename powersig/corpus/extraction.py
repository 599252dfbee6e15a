"""Turn sources into features, many files at a time."""

import os
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from pathlib import Path

from powersig.corpus.cache import FeatureCache, open_cache
from powersig.corpus.feature_table import in_version_of, table_feature_set, table_recordings
from powersig.corpus.records import Entry, Recording
from powersig.corpus.route import open_entry, record
from powersig.corpus.sources import Source
from powersig.dsp.windows import check_hop
from powersig.errors import InputError
from powersig.features.extract import Windowing
from powersig.features.feature_set import FeatureSet
from powersig.features.registry import DEFAULT_SETS
from powersig.parallel import Progress, check_jobs, on_cluster, run_all
from powersig.trace import Trace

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


def choose_feature_set(sources: Sequence[Source], chosen: FeatureSet | None, window_s: float | None) -> FeatureSet:
    """Complete the user's choice: tables dictate set, version and window, else the first recording's sensor does."""
    if tables := [source.table for source in sources if source.table is not None]:
        own_window_s = tables[0].number(0, "window_s") if window_s is None else window_s
        return in_version_of(tables, chosen or table_feature_set(tables[0])).with_window(own_window_s)
    if chosen is None:
        chosen = DEFAULT_SETS["probe"]
        for entry in (entry for source in sources for entry in source.entries):
            with suppress(InputError):  # it is reported when its turn comes
                chosen = DEFAULT_SETS[open_entry(entry, Path.cwd()).sensor]
                break
    return chosen.with_window(window_s)


def extract_sources(
    sources: Sequence[Source],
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
    compute = partial(_extract, windowing=Windowing(feature_set, hop_s, cover_end))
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


def _extract(entry: Entry, trace: Trace, *, windowing: Windowing) -> list[Recording]:
    return [record(entry, trace, windowing)]
