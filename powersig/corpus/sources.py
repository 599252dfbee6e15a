"""Work out what each input is: a recording, a manifest, a feature table or a folder of stores."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from numbers import Number
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, Union, cast

from powersig.corpus.feature_table import column_name
from powersig.corpus.frames import FRAME_NAME, is_frame, table_of
from powersig.corpus.manifest import manifest_entries
from powersig.corpus.records import Entry, parse_label
from powersig.corpus.route import as_asked, with_stretch
from powersig.corpus.stores import store_entries
from powersig.errors import InputError
from powersig.features.feature_set import FeatureSet
from powersig.features.registry import FEATURE_SETS
from powersig.formats import Table, read_table
from powersig.trace import LABELS, ReadOptions, Trace

if TYPE_CHECKING:
    from pandas import DataFrame

Input: TypeAlias = str | os.PathLike[str] | Trace
Inputs: TypeAlias = Union[Input, "DataFrame", Iterable[Union[Input, "DataFrame"]]]


@dataclass(frozen=True)
class Source:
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
) -> list[Source]:
    """Open each input. With `labelled`, each must be a corpus with labels and families, and an error is raised."""
    if not isinstance(options, ReadOptions):
        raise InputError("options", f"is a {type(options).__name__}", "Give powersig.ReadOptions(...)")
    keys = {"path", "family", "feature_set", *(name for each in FEATURE_SETS.values() for name in each.names)}
    keys |= {column_name(name) for name in feature_set.names} if feature_set else set()
    sources = []
    for item in each_input(inputs):
        name = item.source if isinstance(item, Trace) else os.fspath(item) if _is_path(item) else FRAME_NAME
        try:
            source = _open_item(item, name, options, keys)
            if labelled:
                _require_labels(source)
        except InputError as error:
            if labelled:
                raise
            source = Source(name, errors=(error,))
        sources.append(source)
    return sources


def each_input(inputs: Inputs) -> list[Any]:
    """One input or several, as a list of paths, traces and frames."""
    is_many = isinstance(inputs, Iterable) and not (_is_path(inputs) or is_frame(inputs))
    items = []
    for item in cast("Iterable[object]", inputs if is_many else [inputs]):
        if isinstance(item, Number) or (isinstance(item, Iterable) and not (_is_path(item) or is_frame(item))):
            mend = (
                "Wrap the samples in powersig.trace_from_array(samples, rate_hz=...), or give features as a DataFrame"
            )
            raise InputError("the input", "is a bare array, which has no sample rate and no column names", mend)
        if not (_is_path(item) or is_frame(item) or isinstance(item, Trace)):
            mend = "Give its `.trace`" if hasattr(item, "trace") else "Give a path, a Trace or a DataFrame"
            raise InputError("the input", f"is a {type(item).__name__}", mend)
        items.append(item)
    return items


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _open_item(item: object, name: str, options: ReadOptions, keys: set[str]) -> Source:
    if isinstance(item, Trace):
        return Source(name, (Entry(name, with_stretch(as_asked(item, options), options.start_s, options.end_s)),))
    if not is_frame(item):
        return _open(name, options, keys)
    table = table_of(item)
    if not keys & set(table.columns):
        mend = "Give it a `path` column or the features; for samples, use powersig.trace_from_array"
        raise InputError(name, "is neither a manifest nor a feature table", mend)
    return replace(_from_table(name, table, options), frame=table)


def _open(name: str, options: ReadOptions, keys: set[str]) -> Source:
    path = Path(name)
    if os.path.isdir(path):  # noqa: PTH112 - unlike Path.is_dir, it does not raise on a name that cannot exist
        if not (path / "manifest.csv").exists():
            if entries := store_entries(path, options):
                return Source(name, tuple(entries))
            mend = "Name the recordings in it, or list them in a manifest.csv with the columns path, label and family"
            raise InputError(name, "holds neither a manifest.csv nor a SideCapture store", mend)
        path /= "manifest.csv"
    table = read_table(path, key_columns=keys)
    if table is None:
        if path != Path(name):
            raise InputError(path, "has no header row", "Give it the columns path, label and family")
        return Source(name, (Entry(name, name, options),))
    return _from_table(name, table, options)


def _from_table(name: str, table: Table, options: ReadOptions) -> Source:
    path = table.source
    if not table.rows:
        raise InputError(path, "has a header and no rows", "Add a row for each recording")
    warnings = tuple(f"{path}: {warning}" for warning in table.warnings)
    if "path" in table.columns:
        rows = manifest_entries(table, options)
        entries, errors = [r for r in rows if isinstance(r, Entry)], [r for r in rows if isinstance(r, InputError)]
        places = tuple(n for n, row in enumerate(rows) if isinstance(row, InputError))
        return Source(name, tuple(entries), errors=tuple(errors), warnings=warnings, error_rows=places)
    if options != ReadOptions():
        warnings += (f"{path}: a feature table is used as it is; the options for reading recordings do not apply",)
    return Source(name, table=table, warnings=warnings)


def _require_labels(source: Source) -> None:
    mend = "A corpus is a manifest (path, label, family), a feature table with label and family, or labelled stores"
    if source.errors:
        raise source.errors[0]
    for column in ("label", "family"):
        if source.table is not None:
            if column not in source.table.columns:
                raise InputError(source.name, f"has no `{column}` column", mend)
            for row, line in zip(source.table.rows, source.table.lines, strict=True):
                if not row[column]:
                    raise InputError(f"{source.name}, line {line}", f"has no {column}", "Fill it in")
        for entry in source.entries:
            if entry.source == source.name:
                raise InputError(source.name, "is not a corpus", mend)
            if not getattr(entry.tags, column):
                raise InputError(source.name, f"gives no {column} for {entry.source}", mend)
    labelled = [(f"{source.name}, {entry.source}", entry.tags.label) for entry in source.entries]
    if source.table is not None:
        rows = zip(source.table.lines, source.table.rows, strict=True)
        labelled += [(f"{source.name}, line {line}", parse_label(row["label"])) for line, row in rows]
    for where, label in labelled:
        if label not in LABELS:
            raise InputError(where, f"{label!r} is not a label", f"Write {', '.join(LABELS)}")
