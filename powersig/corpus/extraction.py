"""Turn sources into features, many files at a time."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from powersig.corpus.feature_table import table_feature_set, table_recordings
from powersig.corpus.records import Entry, Recording
from powersig.corpus.sources import Source
from powersig.dsp.windows import check_hop
from powersig.errors import InputError
from powersig.features.extract import extract
from powersig.features.feature_set import FeatureSet
from powersig.features.registry import DEFAULT_SETS
from powersig.formats import open_trace
from powersig.parallel import Progress, run_all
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
    """Complete the user's choice: a table dictates the set and the window, else the first recording's sensor does."""
    table = next((source.table for source in sources if source.table is not None), None)
    if table is not None:
        own_window_s = table.number(0, "window_s") if window_s is None else window_s
        return (chosen or table_feature_set(table)).with_window(own_window_s)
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
    if jobs is None and sum(map(_size, entries)) < _PARALLEL_BYTES:
        jobs = 1
    if any(isinstance(entry.recording, Trace) for entry in entries):
        jobs = 1  # a trace may hold open files or large arrays, which should not travel
    # Workers outlive a call and keep the folder that they started in.
    calls = [(entry, Path.cwd(), feature_set, hop_s, cover_end) for entry in entries]
    computed = iter(run_all(_extract, calls, task="Computing features", jobs=jobs, progress=progress))
    outcomes: list[Recording | InputError] = []
    for source in sources:
        outcomes += [next(computed) for _ in source.entries]
        outcomes += source.errors
        if source.table is not None:
            rows = table_recordings(source.table, feature_set, needed)
            if strict_tables and (errors := [row for row in rows if isinstance(row, InputError)]):
                raise errors[0]
            outcomes += rows
    warnings = [warning for source in sources for warning in source.warnings]
    warnings += [f"{r.source}: {warning}" for r in outcomes if isinstance(r, Recording) for warning in r.warnings]
    return Extraction(tuple(outcomes), tuple(warnings))


def _size(entry: Entry) -> int:
    with suppress(OSError, ValueError):
        return Path(entry.source).stat().st_size
    return 0


def open_entry(entry: Entry, folder: Path) -> Trace:
    """Open an entry whose path, if relative, counts from `folder`."""
    if isinstance(entry.recording, Trace):
        return entry.recording
    return open_trace(entry.recording if folder == Path.cwd() else folder / entry.recording, entry.options)


def _extract(
    entry: Entry, folder: Path, feature_set: FeatureSet, hop_s: float | None, cover_end: bool
) -> Recording | InputError:
    try:
        trace = open_entry(entry, folder)
        result = extract(trace, feature_set, hop_s=hop_s, cover_end=cover_end)
    except InputError as error:
        return error
    evidence = entry.evidence or trace.evidence
    return Recording(entry.source, entry.tags, result.windows, evidence, result.warnings, trace.sensor)
