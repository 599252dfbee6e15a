"""Work out what each input is: a recording, a manifest, a feature table, a folder of stores or one of timelines.

Manifests are also written here.
"""

import math
import os
import re
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Number
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard, Union

from powersig.corpus.records import (
    Entry,
    as_asked,
    parse_evidence,
    parse_label,
    parse_tags,
    tags_from_name,
    with_stretch,
)
from powersig.errors import InputError
from powersig.features.feature_set import FeatureSet
from powersig.features.registry import BUILT_IN_NAMES
from powersig.formats import Table, find_captures, read_table, write_table
from powersig.formats.files import UPDATE, locked_folder
from powersig.trace import LABELS, ReadOptions, Trace, device_name

if TYPE_CHECKING:
    from pandas import DataFrame

    from powersig.capture.recorder import Recorded

PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries traces/ and models/ inside the package. In a checkout they lie beside it.
_ROOT = PACKAGE / "_data" if (PACKAGE / "_data").is_dir() else PACKAGE.parent
EMBEDDED_TABLES = (_ROOT / "traces" / "llm-corpus.csv", _ROOT / "traces" / "small-model-corpus.csv")
SHIPPED_MODEL = _ROOT / "models" / "h200.json"
SIMULATED_TABLES = tuple(sorted((_ROOT / "traces").glob("simulated-*")))
# Those of earlier releases, which their signed reports name by hash.
EARLIER_MODELS = tuple(sorted((_ROOT / "models" / "earlier").glob("*.json")))
EMBEDDED_HARDWARE: dict[str, str | None] = {"device": "NVIDIA H200 NVL", "probe": "Rogowski coil"}

Input: TypeAlias = str | os.PathLike[str] | Trace
Inputs: TypeAlias = Union[Input, "DataFrame", Iterable[Union[Input, "DataFrame"]]]
FRAME_NAME = "DataFrame"
READING_COLUMNS = ("path", "rate_hz", "start_s", "end_s", "channel", "sensor", "coupling", "dtype", "timezone")
_REPOSITORY = "source_repo"
_TIMELINE_SUFFIXES = ("", ".csv", ".csv.gz", ".json", ".json.gz", ".sqlite")


@dataclass(frozen=True)
class InputSource:
    """One input: recordings to read, a feature table, and the errors that it or its rows gave.

    `frame` is the table that it came as, if that is in no file. `error_rows` are the places of a manifest's bad rows.
    """

    name: str
    entries: tuple[Entry, ...] = ()
    table: Table | None = None
    errors: tuple[InputError, ...] = ()
    warnings: tuple[str, ...] = ()
    frame: Table | None = None
    error_rows: tuple[int, ...] = ()


def open_sources(
    inputs: Inputs, options: ReadOptions, *, feature_set: FeatureSet | None = None, labelled: bool = False
) -> list[InputSource]:
    """Open each input. With `labelled`, each must be a corpus with labels and families, and an error is raised."""
    if not isinstance(options, ReadOptions):
        raise InputError("options", f"is a {type(options).__name__}", "Give powersig.ReadOptions(...)")
    keys = {"path", "family", "feature_set", *BUILT_IN_NAMES}
    keys |= {column_name(name) for name in feature_set.names} if feature_set else set()
    sources = []
    for item in each_input(inputs):
        name = item.source if isinstance(item, Trace) else FRAME_NAME if is_frame(item) else os.fspath(item)
        try:
            source = _open_item(item, name, options, keys)
            if labelled:
                _require_labels(source)
        except InputError as error:
            if labelled:
                raise
            source = InputSource(name, errors=(error,))
        sources.append(source)
    if labelled and not sources:
        raise InputError("corpora", "is empty", "Name a corpus, or pass None for the embedded measurements")
    return sources


def each_input(inputs: Inputs) -> list[Any]:
    """One input or several, as a list of paths, traces and frames."""
    given: Iterable[Any] = inputs if isinstance(inputs, Iterable) and not _is_input(inputs) else [inputs]
    items = []
    for item in given:
        if _is_input(item):
            items.append(item)
        elif isinstance(item, Number | Iterable):
            mend = "Wrap the samples in powersig.trace_from_array(samples, rate_hz=...), or give a DataFrame"
            raise InputError("the input", "is a bare array, which has no sample rate and no column names", mend)
        else:
            mend = "Give its `.trace`" if hasattr(item, "trace") else "Give a path, a Trace or a DataFrame"
            raise InputError("the input", f"is a {type(item).__name__}", mend)
    return items


def _is_input(value: object) -> bool:
    return isinstance(value, str | os.PathLike | Trace) or is_frame(value)


def _open_item(item: object, name: str, options: ReadOptions, keys: set[str]) -> InputSource:
    if isinstance(item, Trace):
        return InputSource(name, (Entry(name, with_stretch(as_asked(item, options), options.start_s, options.end_s)),))
    if not is_frame(item):
        return _open_path(name, options, keys)
    table = _table_of(item)
    if not keys & set(table.columns):
        mend = "Give it a `path` column or the features; for samples, use powersig.trace_from_array"
        raise InputError(name, "is neither a manifest nor a feature table", mend)
    return replace(_from_table(name, table, options), frame=table)


def _open_path(name: str, options: ReadOptions, keys: set[str]) -> InputSource:
    path = Path(name)
    if os.path.isdir(path):  # noqa: PTH112 - unlike Path.is_dir, it does not raise on a name that cannot exist
        if not (path / "manifest.csv").exists():
            if entries := store_entries(path, options):
                return InputSource(name, tuple(entries))
            mend = "Name the recordings in it, or list them in a manifest.csv with the columns path, label and family"
            raise InputError(name, "holds neither a manifest.csv nor a SideCapture store", mend)
        path /= "manifest.csv"
    table = read_table(path, key_columns=keys)
    if table is None:
        if path != Path(name):
            raise InputError(path, "has no header row", "Give it the columns path, label and family")
        return InputSource(name, (Entry(name, name, options),))
    return _from_table(name, table, options)


def _from_table(name: str, table: Table, options: ReadOptions) -> InputSource:
    if not table.rows:
        raise InputError(table.source, "has a header and no rows", "Add a row for each recording")
    warnings = list(table.warnings)
    if "path" not in table.columns and options != ReadOptions():
        warnings.append("a feature table is used as it is; the options for reading recordings do not apply")
    source = InputSource(name, warnings=tuple(f"{table.source}: {warning}" for warning in warnings))
    if "path" not in table.columns:
        return replace(source, table=table)
    entries, errors = [], {}
    for index in range(len(table.rows)):
        try:
            entries.append(_manifest_entry(table, index, options))
        except InputError as error:
            errors[index] = error
    return replace(source, entries=tuple(entries), errors=tuple(errors.values()), error_rows=tuple(errors))


def _manifest_entry(table: Table, index: int, options: ReadOptions) -> Entry:
    """The recording in a manifest's row. Its cells come first, and `options` fill in."""
    row, where, folder = table.rows[index], f"{table.source}, line {table.lines[index]}", Path(table.source).parent
    if not row["path"]:
        raise InputError(where, "has no path", "Name the recording, relative to the manifest")
    if not os.path.lexists(path := folder / row["path"]):
        path = folder / row["path"].replace("\\", "/")  # as written on Windows
    rate_hz, start_s, end_s = (table.number(index, name) for name in ("rate_hz", "start_s", "end_s"))
    if rate_hz and options.rate_hz and not math.isclose(rate_hz, options.rate_hz, rel_tol=1e-3):
        cause = f"gives a rate of {rate_hz:g} S/s and --rate gives {options.rate_hz:g}"
        raise InputError(where, cause, "Leave out --rate or correct the manifest")
    own: dict[str, Any] = {name: row[name] for name in ("channel", "dtype", "timezone") if row.get(name)}
    own |= {name: row[name].lower() for name in ("sensor", "coupling") if row.get(name)}
    # The manifest's stretch always applies. The options can only narrow it.
    own["start_s"] = max((time for time in (start_s, options.start_s) if time is not None), default=None)
    own["end_s"] = min((time for time in (end_s, options.end_s) if time is not None), default=None)
    try:
        options = replace(options, rate_hz=options.rate_hz if rate_hz is None else rate_hz, **own)
    except InputError as error:
        raise InputError(where, f"{error.source.lstrip('-')} {error.cause}", error.mend) from error
    # A `gpu` column often holds the make, such as H200, so it counts only where it holds an index.
    gpu = device_name(row.get("gpu", ""))
    device = device_name(row.get("device", "")) or (gpu if gpu.startswith("GPU ") else "")
    tags = parse_tags(row, without=(*READING_COLUMNS, "evidence"))
    return Entry(str(path), str(path), options, tags, parse_evidence(row, where), device)


def store_entries(folder: Path, options: ReadOptions) -> list[Entry]:
    """List every capture at or below a folder."""
    entries = []
    for capture in find_captures(folder):
        tags = replace(tags_from_name(Path(capture.store).resolve().name), capture=str(capture.index))
        entries.append(Entry(str(capture.path), str(capture.path), options, tags))
    return entries


def _require_labels(source: InputSource) -> None:
    mend = "A corpus is a manifest (path, label, family), a feature table with label and family, or labelled stores"
    if source.errors:
        raise source.errors[0]
    if any(entry.source == source.name for entry in source.entries):
        raise InputError(source.name, "is not a corpus", mend)
    tagged = [(entry.source, entry.tags) for entry in source.entries]
    if (table := source.table) is not None:
        if absent := [column for column in ("label", "family") if column not in table.columns]:
            raise InputError(source.name, f"has no `{absent[0]}` column", mend)
        tagged += [(f"line {n}", parse_tags(row)) for n, row in zip(table.lines, table.rows, strict=True)]
    for where, tags in tagged:
        if not (tags.label and tags.family):
            raise InputError(source.name, f"gives no {'family' if tags.label else 'label'} for {where}", mend)
        if tags.label not in LABELS:
            raise InputError(f"{source.name}, {where}", f"{tags.label!r} is not a label", f"Write {', '.join(LABELS)}")


def protect_inputs(out: str | os.PathLike[str], sources: Sequence[InputSource]) -> None:
    """Refuse to write over a file that is being read."""
    read = [source.table.source if source.table else source.name for source in sources]
    read += [os.path.join(source.name, "manifest.csv") for source in sources]  # noqa: PTH118
    read += [entry.source for source in sources for entry in source.entries]
    if os.path.realpath(out) in map(os.path.realpath, read):
        raise InputError(out, "is one of the inputs", "Write to another file")


def free_bytes(folder: Path) -> int:
    """The room on the disk of a folder, which need not exist yet."""
    existing = next(each for each in (folder.absolute(), *folder.absolute().parents) if each.exists())
    if not existing.is_dir():
        raise InputError(existing, "is a file", "Name a folder")
    return shutil.disk_usage(existing).free


def column_name(feature: str) -> str:
    """The name under which a table that was read holds a feature."""
    return re.sub(r"[\s-]+", "_", feature.strip().lower())


def is_frame(value: object) -> "TypeGuard[DataFrame]":
    """Whoever has a frame has imported pandas, and nobody else should wait for that."""
    return "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].DataFrame)


def _table_of(frame: "DataFrame") -> Table:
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
    write_table(path, list(dict.fromkeys(name for row in rows for name in row)), rows, UPDATE)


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
    found = []
    for row in table.rows:
        paths = [(folder / (row["name"] + suffix)).absolute() for suffix in _TIMELINE_SUFFIXES]
        path = next(filter(Path.is_file, paths), paths[0])
        found.append(ListedTimeline(path, row["name"], parse_label(row["label"]), row.get(_REPOSITORY, "")))
    listed = sorted({each.repository for each in found} - {""})
    for option, named in (("--repositories", repositories), ("--except-repositories", except_repositories)):
        # A misspelt name would otherwise score the very timelines that were to stay unseen.
        if unknown := [name for name in named or () if name not in listed]:
            mend = f"Choose from {', '.join(listed)}" if listed else f"Give it a {_REPOSITORY} column"
            raise InputError(option, f"{index} lists no repository {unknown[0]!r}", mend)
        if named is not None:
            found = [each for each in found if (each.repository in named) == (option == "--repositories")]
        if not found:
            raise InputError(option, "leaves no timeline", "Name other repositories")
    return found
