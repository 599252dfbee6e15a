"""Manifests: tables that list recordings and what they show."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from powersig.corpus.records import TAG_COLUMNS, Entry, parse_evidence, parse_tags
from powersig.errors import InputError
from powersig.formats import Table, read_table, write_table
from powersig.trace import ReadOptions, device_name

_READING_COLUMNS = (
    "path",
    "rate_hz",
    "start_s",
    "end_s",
    "channel",
    "sensor",
    "coupling",
    "dtype",
    "evidence",
    "timezone",
)


def manifest_entries(table: Table, options: ReadOptions) -> list[Entry | InputError]:
    """List a manifest's recordings, with an error for a bad row. Its cells come first, and `options` fill in."""
    folder = Path(table.source).parent
    other = tuple(name for name in table.columns if name not in (*TAG_COLUMNS, *_READING_COLUMNS))
    entries: list[Entry | InputError] = []
    for index, row in enumerate(table.rows):
        where = f"{table.source}, line {table.lines[index]}"
        path = folder / row["path"]
        if not os.path.lexists(path):
            path = folder / row["path"].replace("\\", "/")  # as written on Windows
        try:
            if not row["path"]:
                raise InputError(where, "has no path", "Name the recording, relative to the manifest")
            own, evidence = _row_options(table, index, options, where), parse_evidence(row, where=where)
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
        cause = (
            "is not a manifest" if table is None else f"would lose something if it were rewritten ({table.warnings[0]})"
        )
        raise InputError(path, cause, "Name a plain CSV file with a `path` column, or a new one")
    return [dict(row) for row in table.rows]


def write_manifest(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    """Write rows atomically, with every column that any of them has."""
    write_table(path, list(dict.fromkeys(name for row in rows for name in row)), rows)
