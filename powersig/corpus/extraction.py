"""Get the features of some sources: compute them, many files at a time, or read a feature table. Also write one."""

import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, cast, get_args

from powersig.corpus.cache import FeatureCache, open_cache
from powersig.corpus.records import (
    TAG_COLUMNS,
    Entry,
    Recording,
    as_meter,
    open_devices,
    open_each,
    open_entry,
    parse_evidence,
    parse_tags,
    record,
    warnings_by_recording,
)
from powersig.corpus.sources import EMBEDDED_TABLES, InputSource, column_name, open_sources
from powersig.dsp.front_end import check_hop
from powersig.dsp.health import Problem
from powersig.errors import InputError
from powersig.features.extract import WindowFeatures, Windowing
from powersig.features.feature_set import FeatureSet
from powersig.features.joined import OWN_COLUMNS, STRUCTURE, join_sets, members
from powersig.features.meter import METER, meter_set_for
from powersig.features.registry import (
    DEFAULT_SETS,
    FEATURE_SETS,
    PROBE_TABLE_SET,
    base_name,
    differing_features,
    get_feature_set,
    in_version,
)
from powersig.features.structure import STRUCTURE_NAMES, without_structure
from powersig.features.survey import SURVEY
from powersig.formats import Table, read_table, write_table
from powersig.formats.doubts import settled
from powersig.formats.files import listing
from powersig.formats.kinds import kind_of_file
from powersig.formats.opening import only_device
from powersig.parallel import Progress, check_jobs, on_cluster, run_all
from powersig.trace import Evidence, Note, NoteKind, ReadOptions, Trace

if TYPE_CHECKING:
    from pandas import DataFrame

# Below this, starting worker processes takes longer than the work.
_PARALLEL_BYTES = 32 << 20
CHOOSE_ONE = "Say which did the labelled work, with --channel or in the manifest's column `channel`"
WINDOW_COLUMNS = ("source", "start_s", "end_s", "problem", "noise_only", "evidence", "feature_set", "window_s")
# What an audit has to know of a row's recording. A table has these columns only where there is something to say.
ORIGIN_COLUMNS = ("source_device", "source_started", "source_notes")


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
        window_s = tables[0].number(0, "window_s") if window_s is None else window_s
        if not (chosen := chosen or tables_feature_set(tables)):
            mend = "Add `path` to make it a manifest, or name your own feature set with --set file.py:attribute"
            raise InputError(tables[0].source, "has neither a `path` column nor features that powersig knows", mend)
        # The newest version that the tables name. Those of the original extractor name none.
        tags, parts = {row.get("feature_set", "") for table in tables for row in table.rows}, []
        for part in members(chosen):
            versions = [version for tag in tags if (version := _version(tag, part)) is not None]
            parts.append(in_version(part, max(versions, default=part.version)))
        chosen = join_sets(parts)
    elif chosen is None:
        traces = open_each(entry for source in sources for entry in source.entries)
        chosen = DEFAULT_SETS[next((trace.sensor for trace in traces), "probe")]
    return chosen.with_window(window_s)


def meter_set_of(sources: Sequence[InputSource]) -> FeatureSet | None:
    """The fastest set that every recording can feed, if the first is a meter's."""
    slowest_hz = None
    for entry in (entry for source in sources for entry in source.entries):
        with suppress(InputError):  # it is reported when its turn comes
            trace = as_meter(open_entry(entry, Path.cwd()))
            if slowest_hz is None and (trace.sensor == "probe" or entry.options.sensor == "probe"):
                return None
            if meter_set_for(slowest_hz := min(trace.rate_hz, slowest_hz or trace.rate_hz)) is METER:
                break
    return None if slowest_hz is None else meter_set_for(slowest_hz)


def extract_sources(
    sources: Sequence[InputSource],
    feature_set: FeatureSet,
    *,
    needed: Collection[str],
    hop_s: float | None = None,
    cover_end: bool = False,
    strict_tables: bool = False,
    all_devices: bool = False,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Extraction:
    """Compute or read the features of every source. A table has to hold the `needed` ones.

    An error in one input stops no other, unless it is in a table and `strict_tables` is set. With `all_devices`, a
    file gives a recording of each, unless it has a label, which cannot say which worked. Else one has to be chosen.
    """
    check_hop(feature_set.front_end, feature_set.window_s, hop_s)
    entries = [entry for source in sources for entry in source.entries]
    compute = partial(_extract, windowing := Windowing(feature_set, hop_s, cover_end))
    kept = open_cache([feature_set], hop_s, cover_end) if entries else None
    found = compute_entries(compute, entries, kept, task="Computing features", jobs=jobs, progress=progress)
    computed = (each if isinstance(each, InputError) else each[0] for each in found)
    outcomes: list[Recording | InputError] = []
    for source in sources:
        own = [_of_devices(entry, next(computed), windowing, all_devices) for entry in source.entries]
        for error, place in zip_longest(source.errors, source.error_rows):
            own.insert(len(own) if place is None else place, [error])
        outcomes += chain.from_iterable(own)
        if source.table is not None:
            rows = table_recordings(source.table, feature_set, needed)
            if strict_tables and (errors := [row for row in rows if isinstance(row, InputError)]):
                raise errors[0]
            outcomes += rows
    return Extraction(tuple(outcomes), warnings_of(sources, (each for each in outcomes if isinstance(each, Recording))))


def warnings_of(sources: Iterable[InputSource], recordings: Iterable[Recording]) -> tuple[str, ...]:
    own = warnings_by_recording((each, each.warnings) for each in recordings)
    return (*(warning for source in sources for warning in source.warnings), *own)


def _extract(windowing: Windowing, entry: Entry, trace: Trace) -> list[Recording]:
    return [record(entry, trace, windowing)]


def _of_devices(
    entry: Entry, first: Recording | InputError, windowing: Windowing, wants_all: bool
) -> list[Recording | InputError]:
    """Only a file's first device is computed beforehand, and its notes show whether there are others."""
    if isinstance(first, Recording) and not any(note.devices for note in first.notes):
        return [first]
    try:
        traces = open_devices(entry, Path.cwd())
        if entry.tags.label or not wants_all:
            only_device(traces, CHOOSE_ONE)
    except InputError as error:
        return [first if isinstance(first, InputError) else error]
    if len(traces) == 1 and not entry.device:
        return [first]
    found = list[Recording | InputError]()
    for trace in traces:
        source = f"{entry.source} ({trace.device})" if traces[1:] else entry.source
        try:
            found.append(record(replace(entry, source=source), settled(trace), windowing))
        except InputError as error:
            found.append(error)
    return found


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
    # Unlike Path's methods, these do not raise on a name that cannot exist.
    sizes = map(os.path.getsize, filter(os.path.exists, (entry.source for entry in entries)))
    return 1 if jobs is None and not on_cluster() and sum(sizes) < _PARALLEL_BYTES else jobs


def _compute_entry(
    compute: Callable[[Entry, Trace], list[Recording]], entry: Entry, folder: Path, cache: FeatureCache | None
) -> list[Recording] | InputError:
    def afresh(entry: Entry) -> list[Recording]:
        return compute(entry, settled(open_entry(entry, folder)))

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


def _tag(feature_set: FeatureSet) -> str:
    return " + ".join(f"{part.name} v{part.version}" for part in members(feature_set))


def _version(tag: str, feature_set: FeatureSet) -> int | None:
    """The version of a set that a row's tag names, if it names that set and powersig has that version."""
    for name, _, number in (each.rpartition(" v") for each in tag.split(" + ")):
        if base_name(feature_set.name) == base_name(name) and re.fullmatch(r"-?\d{1,18}", number):
            return None if differing_features(feature_set, int(number)) is None else int(number)
    return None


def held_sets(table: Table) -> list[FeatureSet]:
    """Powersig's sets of which a table holds most features, in the order of its columns."""
    left, found = set(table.columns), []
    while held := [each for each in FEATURE_SETS.values() if 2 * len(left.intersection(each.names)) > len(each.names)]:
        found.append(max(held, key=lambda each: len(left.intersection(each.names))))
        left -= set(found[-1].names)
    return sorted(found, key=lambda each: next(n for n, name in enumerate(table.columns) if name in each.names))


def tables_feature_set(tables: Sequence[Table]) -> FeatureSet | None:
    """The built-in sets of the table that holds the fewest. The default table is fitted as its recordings would be."""
    if not (held := [get_feature_set(sets) for sets in map(held_sets, tables) if sets]):
        return None
    fewest = min(held, key=lambda each: len(each.names))
    return members(PROBE_TABLE_SET)[0] if fewest.name == PROBE_TABLE_SET.name else fewest


def table_recordings(table: Table, feature_set: FeatureSet, needed: Collection[str]) -> list[Recording | InputError]:
    """Read each row as a recording of one window, or as its error. Only the `needed` features have to be there.

    Rows of another version of the set are taken as they are. The first warns if a needed feature differs in it.
    """
    if missing := [name for name in needed if column_name(name) not in table.columns]:
        feature_set = feature_set if set(missing) & set(STRUCTURE_NAMES) else without_structure(feature_set)
        mend = f"Make the table with `powersig features --set {feature_set.name}`, or use the set that it was made with"
        if OWN_COLUMNS in feature_set.name.split("+"):
            mend = "Give it the columns of the table that the model learnt from"
        elif any(each.front_end.sensor == "meter" != feature_set.front_end.sensor for each in held_sets(table)):
            mend = "These are a meter's features, for which no classifier ships: give `verify` a --reference"
        return [InputError(table.source, f"lacks {feature_set.name} columns: {listing(missing, 5)}", mend)]
    # A table that does not say how long its windows are has the set's usual ones.
    usual_s = FEATURE_SETS.get(base_name(members(feature_set)[0].name), feature_set).window_s
    versioned = [part for part in members(feature_set) if part.name not in (STRUCTURE.name, OWN_COLUMNS)]
    wanted = (_tag(feature_set), feature_set.window_s)
    warnings: dict[str, str] = {}
    for tag, window_s in dict.fromkeys(
        (row.get("feature_set") or wanted[0], table.number(index, "window_s") or usual_s)
        for index, row in enumerate(table.rows)
    ):
        versions = {part.name: part.version if tag == wanted[0] else _version(tag, part) for part in versioned}
        if None in versions.values() or window_s != wanted[1]:
            cause = f"holds {tag} over {window_s:g} s, not {wanted[0]} over {wanted[1]:g} s"
            return [InputError(table.source, cause, "Compute the table again with `powersig features`")]
        changed = (name for part in versioned for name in differing_features(part, versions[part.name] or 0) or ())
        if differing := [name for name in changed if name in needed]:
            warnings[tag] = (
                f"the rows of {tag} in {table.source} are used as {wanted[0]}, which computes "
                f"{', '.join(differing)} a little differently; for exact answers, compute them again"
            )
    columns = {name: column_name(name) for name in feature_set.names if column_name(name) in table.columns}
    taken = {*WINDOW_COLUMNS, *ORIGIN_COLUMNS, *columns.values(), *(n for each in held_sets(table) for n in each.names)}
    outcomes: list[Recording | InputError] = []
    for index, row in enumerate(table.rows):
        where = f"{table.source}, line {table.lines[index]}"
        try:
            cells = {name: table.number(index, column) for name, column in columns.items()}
            start_s, end_s = table.number(index, "start_s") or 0.0, table.number(index, "end_s")
            evidence = parse_evidence(row, where) or "measured"
        except InputError as error:
            outcomes.append(error)
            continue
        features = {name: value for name, value in cells.items() if value is not None and math.isfinite(value)}
        problem = Problem.parse(row["problem"]) if row.get("problem") else None
        if blank := [name for name in needed if name not in features]:
            features, problem = {}, Problem("non-finite", f"the row has no finite value for {', '.join(blank)}")
        noise, end_s = row.get("noise_only", "").lower(), end_s or start_s + feature_set.window_s
        window = WindowFeatures(start_s, end_s, features, problem, noise in ("1", "2", "true"), coloured=noise == "2")
        said = (warnings.pop(tag),) if (tag := row.get("feature_set", "")) in warnings else ()
        tags, (device, started, notes) = parse_tags(row, without=taken), (row.get(name, "") for name in ORIGIN_COLUMNS)
        origin = _parse_notes(notes), device, started or None
        outcomes.append(Recording(row.get("source") or where, tags, (window,), evidence, said, None, *origin))
    return outcomes


def _parse_notes(cell: str) -> tuple[Note, ...]:
    pairs = (each.partition(": ")[::2] for each in cell.split(" | "))
    return tuple(Note(cast(NoteKind, kind), detail) for kind, detail in pairs if kind in get_args(NoteKind))


def _origin(recording: Recording) -> dict[str, str]:
    notes = " | ".join(f"{note.kind}: {note.detail}" for note in recording.notes if note.kind != "trimmed")
    cells = zip(ORIGIN_COLUMNS, (recording.device, recording.started, notes), strict=True)
    return {name: cell for name, cell in cells if cell}


def write_feature_table(path: str | os.PathLike[str], recordings: Sequence[Recording], feature_set: FeatureSet) -> None:
    """It replaces an earlier table, unless someone has added columns to that."""
    columns, rows = feature_table(recordings, feature_set)
    if kind_of_file(Path(path)) == "feature table" and (earlier := read_table(path, key_columns={"noise_only"})):
        known = {*map(column_name, columns), *TAG_COLUMNS, *ORIGIN_COLUMNS}
        known |= {name for each in held_sets(earlier) for name in each.names}
        if own := [name for name in earlier.columns if name not in known]:
            cause = f"has columns that the new table lacks, and they would be lost: {listing(own, 8)}"
            raise InputError(path, cause, "Name another file, or remove it")
    write_table(path, columns, rows)


def feature_table(recordings: Sequence[Recording], feature_set: FeatureSet) -> tuple[list[str], Iterator[list[object]]]:
    """The columns, and a row for each window with features. A corpus's column gets `corpus_` before a taken name."""
    cells = [each.tags.columns() | _origin(each) for each in recordings]
    tagged = dict.fromkeys(name for own in cells for name in own)
    kept = [*(name for name in TAG_COLUMNS if name in tagged), *(name for name in tagged if name not in TAG_COLUMNS)]
    header = [f"corpus_{name}" if name in (*WINDOW_COLUMNS, *feature_set.names) else name for name in kept]
    rows: Iterator[list[object]] = (
        [
            *(own.get(name, "") for name in kept),
            *(recording.source, window.start_s, window.end_s, str(window.problem or "")),
            *(int(window.noise_only) + int(window.coloured), recording.evidence),
            *(_tag(feature_set), feature_set.window_s),
            *(window.features.get(name, "") for name in feature_set.names),
        ]
        for recording, own in zip(recordings, cells, strict=True)
        for window in recording.windows
        if window.features
    )
    return [*header, *WINDOW_COLUMNS, *feature_set.names], rows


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
    """A recording that has no window with features is an error. Any other gets a warning for each kind of problem."""
    said, errors, set_name = list[tuple[Recording, list[str]]](), list(found.errors), feature_set.name
    for recording in found.recordings:
        source, windows = recording.source, recording.windows
        if not any(window.features for window in windows):
            cause = f"gives no {set_name} features ({windows[0].problem})"
            errors.append(InputError(source, cause, "Record again, or choose another --set or --window"))
            continue
        for kind in dict.fromkeys(window.problem.kind for window in windows if window.problem):
            first, *more = (window for window in windows if window.problem and window.problem.kind == kind)
            where = f"{first.start_s:.6g}-{first.end_s:.6g} s" + (f" and {len(more)} more stretches" if more else "")
            said.append((recording, [f"{where} {'marked' if first.features else 'left out'} ({first.problem})"]))
    rows = tuple(
        FeatureRow(each.source, w.start_s, w.end_s, w.features, w.problem, each.evidence, each.tags.columns())
        for each in found.recordings
        for w in each.windows
        if w.features
    )
    table = partial(feature_table, found.recordings, feature_set)
    return FeatureRows(rows, set_name, (*found.warnings, *warnings_by_recording(said)), tuple(errors), table)
