"""Work out what each input is: a recording, a manifest, a feature table or a folder of SideCapture stores."""

import os
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Number
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, Union, cast

from powersig.corpus.records import Entry, as_asked, parse_tags, tags_from_name, with_stretch
from powersig.corpus.tables import FRAME_NAME, column_name, is_frame, manifest_entries, table_of
from powersig.errors import InputError
from powersig.features.feature_set import FeatureSet
from powersig.features.registry import FEATURE_SETS
from powersig.formats import Table, find_captures, read_table
from powersig.trace import LABELS, ReadOptions, Trace

if TYPE_CHECKING:
    from pandas import DataFrame

PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries traces/ and models/ inside the package. In a checkout they lie beside it.
_ROOT = PACKAGE / "_data" if (PACKAGE / "_data").is_dir() else PACKAGE.parent
EMBEDDED_TABLES = (_ROOT / "traces" / "llm-corpus.csv", _ROOT / "traces" / "small-model-corpus.csv")
SHIPPED_MODEL = _ROOT / "models" / "h200.json"
# Those of earlier releases, which their signed reports name by hash.
EARLIER_MODELS = tuple(sorted((_ROOT / "models" / "earlier").glob("*.json")))
EMBEDDED_HARDWARE: dict[str, str | None] = {"device": "NVIDIA H200 NVL", "probe": "Rogowski coil"}

Input: TypeAlias = str | os.PathLike[str] | Trace
Inputs: TypeAlias = Union[Input, "DataFrame", Iterable[Union[Input, "DataFrame"]]]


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
            source = InputSource(name, errors=(error,))
        sources.append(source)
    return sources


def each_input(inputs: Inputs) -> list[Any]:
    """One input or several, as a list of paths, traces and frames."""
    is_many = isinstance(inputs, Iterable) and not (_is_path(inputs) or is_frame(inputs))
    items = []
    for item in cast("Iterable[object]", inputs if is_many else [inputs]):
        if isinstance(item, Number) or (isinstance(item, Iterable) and not (_is_path(item) or is_frame(item))):
            mend = "Wrap the samples in powersig.trace_from_array(samples, rate_hz=...), or give a DataFrame"
            raise InputError("the input", "is a bare array, which has no sample rate and no column names", mend)
        if not (_is_path(item) or is_frame(item) or isinstance(item, Trace)):
            mend = "Give its `.trace`" if hasattr(item, "trace") else "Give a path, a Trace or a DataFrame"
            raise InputError("the input", f"is a {type(item).__name__}", mend)
        items.append(item)
    return items


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _open_item(item: object, name: str, options: ReadOptions, keys: set[str]) -> InputSource:
    if isinstance(item, Trace):
        return InputSource(name, (Entry(name, with_stretch(as_asked(item, options), options.start_s, options.end_s)),))
    if not is_frame(item):
        return _open_path(name, options, keys)
    table = table_of(item)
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
    path = table.source
    if not table.rows:
        raise InputError(path, "has a header and no rows", "Add a row for each recording")
    warnings = tuple(f"{path}: {warning}" for warning in table.warnings)
    if "path" in table.columns:
        rows = manifest_entries(table, options)
        entries, errors = [r for r in rows if isinstance(r, Entry)], [r for r in rows if isinstance(r, InputError)]
        places = tuple(n for n, row in enumerate(rows) if isinstance(row, InputError))
        return InputSource(name, tuple(entries), errors=tuple(errors), warnings=warnings, error_rows=places)
    if options != ReadOptions():
        warnings += (f"{path}: a feature table is used as it is; the options for reading recordings do not apply",)
    return InputSource(name, table=table, warnings=warnings)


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
        tagged += [(f"line {n}", parse_tags(row, other=())) for n, row in zip(table.lines, table.rows, strict=True)]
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
