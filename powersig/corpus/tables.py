"""The tables of a corpus: manifests list recordings, feature tables hold windows, and an index lists timelines."""

import math
import os
import re
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeGuard, cast, get_args

from powersig.corpus.records import TAG_COLUMNS, Entry, Recording, parse_label, parse_tags
from powersig.dsp.health import Problem
from powersig.errors import InputError
from powersig.features.extract import WindowFeatures
from powersig.features.feature_set import FeatureSet
from powersig.features.registry import FEATURE_SETS, base_name, differing_features, in_version
from powersig.features.structure import STRUCTURE_NAMES, without_structure
from powersig.formats import Table, read_table, write_table
from powersig.formats.files import locked_folder
from powersig.trace import LABELS, Evidence, ReadOptions, device_name

if TYPE_CHECKING:
    from pandas import DataFrame

    from powersig.capture.recorder import Recorded

FRAME_NAME = "DataFrame"
_READING_COLUMNS = ("path", "rate_hz", "start_s", "end_s", "channel", "sensor", "coupling", "dtype", "timezone")
_WINDOW_COLUMNS = ("source", "start_s", "end_s", "problem", "noise_only", "evidence", "feature_set", "window_s")
_REPOSITORY = "source_repo"
_TIMELINE_SUFFIXES = ("", ".csv", ".csv.gz", ".json", ".json.gz", ".sqlite")


def column_name(feature: str) -> str:
    """The name under which a table that was read holds a feature."""
    return re.sub(r"[\s-]+", "_", feature.strip().lower())


def is_frame(value: object) -> "TypeGuard[DataFrame]":
    """Whoever has a frame has imported pandas, and nobody else should wait for that."""
    return "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].DataFrame)


def table_of(frame: "DataFrame") -> Table:
    """A named index counts as columns. The first row is line 1."""
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(named) if named else frame
    columns = tuple(column_name(str(name)) for name in frame.columns)
    if repeated := [name for name in columns if columns.count(name) > 1]:
        raise InputError(FRAME_NAME, f"has more than one column named {repeated[0]}", "Rename or remove one")
    cells = frame.astype(object).where(frame.notna(), "").to_numpy().tolist()
    rows = tuple(dict(zip(columns, map(_text, row), strict=True)) for row in cells)
    return Table(FRAME_NAME, columns, rows, tuple(range(1, len(rows) + 1)))


def _text(cell: object) -> str:
    """One missing value makes a whole column of numbers float, yet channel 1.0 is still channel 1."""
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell).strip()


def _evidence(row: Mapping[str, str], where: str) -> Evidence | None:
    """Read a row's `evidence` cell, if it has one."""
    text = row.get("evidence", "").lower()
    if text and text not in get_args(Evidence):
        raise InputError(where, f"{text!r} is not a kind of evidence", "Write measured or simulated")
    return cast("Evidence", text) or None


def manifest_entries(table: Table, options: ReadOptions) -> list[Entry | InputError]:
    """List a manifest's recordings, with an error for a bad row. Its cells come first, and `options` fill in."""
    folder = Path(table.source).parent
    other = tuple(name for name in table.columns if name not in (*TAG_COLUMNS, *_READING_COLUMNS, "evidence"))
    entries: list[Entry | InputError] = []
    for index, row in enumerate(table.rows):
        where = f"{table.source}, line {table.lines[index]}"
        path = folder / row["path"]
        if not os.path.lexists(path):
            path = folder / row["path"].replace("\\", "/")  # as written on Windows
        try:
            if not row["path"]:
                raise InputError(where, "has no path", "Name the recording, relative to the manifest")
            own, evidence = _row_options(table, index, options, where), _evidence(row, where)
            entries.append(Entry(str(path), str(path), own, parse_tags(row, other=other), evidence, _device(row)))
        except InputError as error:
            entries.append(error)
    return entries


def _device(row: Mapping[str, str]) -> str:
    """A `gpu` column often holds the make, such as H200, so it counts only where it holds an index."""
    gpu = device_name(row.get("gpu", ""))
    return device_name(row.get("device", "")) or (gpu if gpu.startswith("GPU ") else "")


def _row_options(table: Table, index: int, options: ReadOptions, where: str) -> ReadOptions:
    row = table.rows[index]
    rate_hz, start_s, end_s = (table.number(index, name) for name in ("rate_hz", "start_s", "end_s"))
    if rate_hz and options.rate_hz and not math.isclose(rate_hz, options.rate_hz, rel_tol=1e-3):
        cause = f"gives a rate of {rate_hz:g} S/s and --rate gives {options.rate_hz:g}"
        raise InputError(where, cause, "Leave out --rate or correct the manifest")
    own: dict[str, Any] = {
        "rate_hz": options.rate_hz if rate_hz is None else rate_hz,
        "channel": row.get("channel") or options.channel,
        "sensor": row.get("sensor", "").lower() or options.sensor,
        "coupling": row.get("coupling", "").lower() or options.coupling,
        "dtype": row.get("dtype") or options.dtype,
        "timezone": row.get("timezone") or options.timezone,
        # The manifest's stretch always applies. The options can only narrow it.
        "start_s": max((time for time in (start_s, options.start_s) if time is not None), default=None),
        "end_s": min((time for time in (end_s, options.end_s) if time is not None), default=None),
    }
    try:
        return replace(options, **own)
    except InputError as error:
        raise InputError(where, f"{error.source.lstrip('-')} {error.cause}", error.mend) from error


def manifest_rows(path: Path) -> list[dict[str, str]]:
    """The rows of a manifest that is to be added to, or none if there is no such file yet."""
    if not path.exists():
        return []
    table = read_table(path, key_columns={"path"})
    if table is None or table.warnings:
        cause = f"would lose something if it were rewritten ({table.warnings[0]})" if table else "is not a manifest"
        raise InputError(path, cause, "Name a plain CSV file with a `path` column, or a new one")
    return [dict(row) for row in table.rows]


def write_manifest(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    """Write rows atomically, with every column that any of them has."""
    write_table(path, list(dict.fromkeys(name for row in rows for name in row)), rows)


def checked_tags(given: Mapping[str, str], manifest: object) -> dict[str, str]:
    """The tags that are set. Any of them, or a `manifest`, asks for a row, which needs a label and a family."""
    tags = {name: parse_label(value) if name == "label" else value for name, value in given.items() if value}
    if (tags or manifest) and (tags.get("label") not in LABELS or "family" not in tags):
        mend = f"Give both; labels are {', '.join(LABELS)}"
        raise InputError("--label", "and --family are needed for a manifest's row", mend)
    return tags | ({"kind": "evasion"} if "strategy" in tags and "kind" not in tags else {})


def add_to_manifest(made: "Recorded", manifest: Path, tags: Mapping[str, str], warmup_s: float) -> "Recorded":
    """The row leaves out the warm-up. A recording that holds nothing else gets an error in place of a row."""
    if made.seconds <= warmup_s:
        error = InputError(made.path, "ended within the warm-up, so it is in no manifest", "Record for longer")
        return replace(made, errors=(error,))
    row = {"path": Path(os.path.relpath(made.path, manifest.parent)).as_posix(), **tags, "day": made.started[:10]}
    with locked_folder(manifest.parent, wait=True):
        write_manifest(manifest, [*manifest_rows(manifest), row | ({"start_s": str(warmup_s)} if warmup_s else {})])
    # The label says nothing of which GPU did the work, and the others may have been idle.
    only = [f"only {first} is labelled; name the GPU that works, as nvml:UUID" for first in list(made.devices)[:1]]
    return replace(made, manifest=os.fspath(manifest), warnings=(*made.warnings, *only))


def _tag(feature_set: FeatureSet) -> str:
    return f"{feature_set.name} v{feature_set.version}"


def _version(tag: str, feature_set: FeatureSet) -> int | None:
    """The version of a set that a row's tag names, if it names that set and powersig has that version."""
    name, _, number = tag.rpartition(" v")
    if base_name(feature_set.name) != base_name(name) or not re.fullmatch(r"-?\d{1,18}", number):
        return None
    return None if differing_features(feature_set, int(number)) is None else int(number)


def in_version_of(tables: Sequence[Table], feature_set: FeatureSet) -> FeatureSet:
    """The set in the newest version that the tables name. Those of the original extractor name none."""
    tags = {row.get("feature_set", "") for table in tables for row in table.rows}
    versions = [version for tag in tags if (version := _version(tag, feature_set)) is not None]
    return in_version(feature_set, max(versions, default=feature_set.version))


def table_feature_set(table: Table) -> FeatureSet:
    """Find which of powersig's sets a table holds."""
    best = max(FEATURE_SETS.values(), key=lambda each: len(set(each.names) & set(table.columns)))
    if not set(best.names) & set(table.columns):
        mend = "Add `path` to make it a manifest, or name your own feature set with --set file.py:attribute"
        raise InputError(table.source, "has neither a `path` column nor any feature that powersig knows", mend)
    return best


def table_recordings(table: Table, feature_set: FeatureSet, needed: Collection[str]) -> list[Recording | InputError]:
    """Read each row as a recording of one window, or as its error. Only the `needed` features have to be there.

    Rows of another version of the set are taken as they are. The first warns if a needed feature differs in it.
    """
    if missing := [name for name in needed if column_name(name) not in table.columns]:
        feature_set = feature_set if set(missing) & set(STRUCTURE_NAMES) else without_structure(feature_set)
        listed = ", ".join(missing[:5]) + (f" and {len(missing) - 5} more" if len(missing) > 5 else "")
        mend = f"Make the table with `powersig features --set {feature_set.name}`, or use the set that it was made with"
        return [InputError(table.source, f"lacks {feature_set.name} columns: {listed}", mend)]
    # A table that does not say how long its windows are has the set's usual ones.
    usual_s = FEATURE_SETS.get(base_name(feature_set.name), feature_set).window_s
    wanted = (_tag(feature_set), feature_set.window_s)
    warnings: dict[str, str] = {}
    for tag, window_s in dict.fromkeys(
        (row.get("feature_set") or wanted[0], table.number(index, "window_s") or usual_s)
        for index, row in enumerate(table.rows)
    ):
        version = feature_set.version if tag == wanted[0] else _version(tag, feature_set)
        if version is None or window_s != wanted[1]:
            cause = f"holds {tag} over {window_s:g} s, not {wanted[0]} over {wanted[1]:g} s"
            return [InputError(table.source, cause, "Compute the table again with `powersig features`")]
        if differing := [name for name in differing_features(feature_set, version) or () if name in needed]:
            warnings[tag] = (
                f"the rows of {tag} in {table.source} are used as {wanted[0]}, which computes "
                f"{', '.join(differing)} a little differently; for exact answers, compute them again"
            )
    columns = {name: column_name(name) for name in feature_set.names if column_name(name) in table.columns}
    other = tuple(name for name in table.columns if name not in (*TAG_COLUMNS, *_WINDOW_COLUMNS, *columns.values()))
    outcomes: list[Recording | InputError] = []
    for index, row in enumerate(table.rows):
        where = f"{table.source}, line {table.lines[index]}"
        try:
            cells = {name: table.number(index, column) for name, column in columns.items()}
            start_s, end_s = table.number(index, "start_s") or 0.0, table.number(index, "end_s")
            evidence = _evidence(row, where) or "measured"
        except InputError as error:
            outcomes.append(error)
            continue
        features = {name: value for name, value in cells.items() if value is not None and math.isfinite(value)}
        problem = Problem.parse(row["problem"]) if row.get("problem") else None
        if blank := [name for name in needed if name not in features]:
            features, problem = {}, Problem("non-finite", f"the row has no finite value for {', '.join(blank)}")
        window = WindowFeatures(
            start_s,
            end_s or start_s + feature_set.window_s,
            features,
            problem,
            row.get("noise_only", "").lower() in ("1", "2", "true"),
            coloured=row.get("noise_only") == "2",
        )
        said = (warnings.pop(tag),) if (tag := row.get("feature_set", "")) in warnings else ()
        outcomes.append(Recording(row.get("source") or where, parse_tags(row, other=other), (window,), evidence, said))
    return outcomes


def write_feature_table(path: str | os.PathLike[str], recordings: Sequence[Recording], feature_set: FeatureSet) -> None:
    write_table(path, *feature_table(recordings, feature_set))


def feature_table(recordings: Sequence[Recording], feature_set: FeatureSet) -> tuple[list[str], Iterator[list[object]]]:
    """The columns, and a row for each window with features. A corpus's column gets `corpus_` before a taken name."""
    tagged = dict.fromkeys(name for recording in recordings for name in recording.tags.columns())
    kept = [*(name for name in TAG_COLUMNS if name in tagged), *(name for name in tagged if name not in TAG_COLUMNS)]
    header = [f"corpus_{name}" if name in (*_WINDOW_COLUMNS, *feature_set.names) else name for name in kept]
    rows: Iterator[list[object]] = (
        [
            *(recording.tags.columns().get(name, "") for name in kept),
            *(recording.source, window.start_s, window.end_s, str(window.problem or "")),
            *(int(window.noise_only) + int(window.coloured), recording.evidence),
            *(_tag(feature_set), feature_set.window_s),
            *(window.features.get(name, "") for name in feature_set.names),
        ]
        for recording in recordings
        for window in recording.windows
        if window.features
    )
    return [*header, *_WINDOW_COLUMNS, *feature_set.names], rows


@dataclass(frozen=True)
class ListedTimeline:
    """A row of the index. If none of the files that its name allows is there, `path` is the name itself."""

    path: Path
    name: str
    label: str
    repository: str


def list_timelines(
    folder: Path, repositories: Sequence[str] | None, except_repositories: Sequence[str] | None
) -> list[ListedTimeline]:
    """The timelines of the `repositories`, by default all, that are not among the `except_repositories`."""
    index = folder / "index.csv"
    table = read_table(index, key_columns={"name", "label"})
    if table is None or not table.rows or not {"name", "label"} <= set(table.columns):
        raise InputError(index, "does not list timelines", "Give it the columns name and label")
    rows = list(table.rows)
    listed = sorted({row.get(_REPOSITORY, "") for row in rows} - {""})
    for option, named, keeps in (
        ("--repositories", repositories, True),
        ("--except-repositories", except_repositories, False),
    ):
        if named is None:
            continue
        # A misspelt name would otherwise score the very timelines that were to stay unseen.
        if unknown := [name for name in named if name not in listed]:
            mend = f"Choose from {', '.join(listed)}" if listed else f"Give it a {_REPOSITORY} column"
            raise InputError(option, f"{index} lists no repository {unknown[0]!r}", mend)
        rows = [row for row in rows if (row.get(_REPOSITORY) in named) == keeps]
        if not rows:
            raise InputError(option, "leaves no timeline", "Name other repositories")

    def path_of(name: str) -> Path:
        paths = [(folder / (name + suffix)).absolute() for suffix in _TIMELINE_SUFFIXES]
        return next((path for path in paths if path.is_file()), paths[0])

    return [
        ListedTimeline(path_of(r["name"]), r["name"], parse_label(r["label"]), r.get(_REPOSITORY, "")) for r in rows
    ]
