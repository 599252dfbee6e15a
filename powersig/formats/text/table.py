"""The text files that are no recordings: manifests and feature tables in CSV, and settings in TOML or JSON."""

import codecs
import csv
import io
import json
import math
import numbers
import os
import re
import tomllib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from powersig.errors import InputError
from powersig.formats.binary import HEAD_BYTES, binary_format
from powersig.formats.facts import parse_unit
from powersig.formats.files import MAX_COLUMNS, MAX_TABLE_BYTES, csv_target, excerpt, first_bytes, listing, reading
from powersig.formats.text.cells import (
    SEPARATORS,
    AmbiguousNumberError,
    decimal_marks,
    declared_separator,
    parse_number,
    split_line,
    without_padding,
)
from powersig.formats.text.source import NotTextError, text_chunks
from powersig.trace import Note

_SEARCHED_LINES = 100
_FORMULA = re.compile(r"'*(\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n])")
_TOTAL = re.compile(r"(grand )?total:?|sum|summe|gesamt", re.IGNORECASE)
# Tektronix headers have a row named Label, which must not make a waveform pass for a table.
_INSTRUMENT_ROW = re.compile(r"\W*(sample interval|record length)\W", re.IGNORECASE)

_MAX_SETTINGS_BYTES = 4 << 20
# tomllib's time and memory grow with the parts of the longest dotted key times those of all keys.
_MAX_KEY_WORK = 20_000_000


@dataclass(frozen=True)
class Table:
    """A table of text. Every row has every column; `lines` gives each row's line in the file."""

    source: str
    columns: tuple[str, ...]
    rows: tuple[dict[str, str], ...]
    lines: tuple[int, ...]
    warnings: tuple[str, ...] = ()
    decimal_marks: str = "."

    def number(self, row_index: int, column: str) -> float | None:
        """Read a cell as a number. None if it is empty, or if the table has no such column."""
        cell = self.rows[row_index].get(column, "")
        if not cell:
            return None
        if cell.lower() == "nan":
            return math.nan
        where = f"line {self.lines[row_index]}, column {column}: {excerpt(cell)!r}"
        try:
            parsed = parse_number(cell, self.decimal_marks)
        except AmbiguousNumberError:
            cause = f"{where} could have a decimal comma or a thousands separator"
            raise InputError(self.source, cause, "Write it with a decimal point and no separator") from None
        if parsed is None or parsed[1] is not None:
            raise InputError(self.source, f"{where} is not a number", "Write a plain number, or leave the cell empty")
        return parsed[0]


def read_table(path: str | os.PathLike[str], *, key_columns: Collection[str]) -> Table | None:
    """Read a table whose header holds one of `key_columns`. Any other file gives None after a look at its top."""
    file, remarks = Path(path), list[str | Note]()
    with reading(file):
        if (file.exists() and not file.is_file()) or binary_format(first_bytes(file, HEAD_BYTES) or b""):
            return None
        with closing(text_chunks(file, remarks)) as chunks:
            try:
                top = list(islice(chunks, 1))
            except NotTextError:
                return None
            if top and top[0].count(b"\n") < _SEARCHED_LINES:
                top += islice(chunks, 1)
            lines = [line.decode() for line in b"".join(top).split(b"\n", _SEARCHED_LINES)[:_SEARCHED_LINES]]
            header = _find_header(lines, {_column_name(key) for key in key_columns})
            if header is None:
                return None
            content = io.StringIO()
            for chunk in chain(top, chunks):
                content.write(chunk.decode())
                if content.tell() > MAX_TABLE_BYTES:
                    raise InputError(path, f"is a table of more than {MAX_TABLE_BYTES >> 20} MB", "Split it")
    warnings = [each.detail if isinstance(each, Note) else each for each in remarks]
    return _parse(os.fspath(path), content.getvalue(), *header, warnings)


def write_table(
    path: str | os.PathLike[str],
    columns: Sequence[str],
    rows: Iterable[Mapping[str, object] | Sequence[object]],
    kind: str = "",
) -> None:
    """Write CSV atomically, gzipped if the name ends in .gz. A row is a mapping, or a sequence in column order.

    Floats read back exactly and None is an empty cell. Text that a spreadsheet would run gets a leading apostrophe,
    which `read_table` removes.
    """
    with csv_target(path, level=9, kind=kind) as target:
        text = codecs.getwriter("utf-8")(target, "backslashreplace")
        plain = csv.writer(text, lineterminator="\n")
        quoted = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
        for row in chain([columns], rows):
            cells = [_cell(value) for value in (map(row.get, columns) if isinstance(row, Mapping) else row)]
            if len(cells) != len(columns):
                raise ValueError(f"a row has {len(cells)} cells for {len(columns)} columns")
            # A spreadsheet may part cells at any of these, whatever the file's own separator.
            is_risky = any(isinstance(cell, str) and re.search(r"[;|\t\r]", cell) for cell in cells)
            (quoted if is_risky else plain).writerow(cells)


def _cell(value: object) -> object:
    if isinstance(value, numbers.Real):
        return value if isinstance(value, numbers.Integral) else float(value)
    text = "" if value is None else str(value)
    return "'" + text if _FORMULA.match(text) else text


def _column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", _unguard(cell).lstrip("#").strip().lower())


def _unguard(cell: str) -> str:
    return cell[1:].strip() if cell.startswith("'") and _FORMULA.match(cell) else cell


def _find_header(lines: Sequence[str], keys: set[str]) -> tuple[int, str] | None:
    """Find the line and separator that give the most key columns, then the most columns."""
    if any(_INSTRUMENT_ROW.match(line) for line in lines):
        return None
    declared = declared_separator(lines)
    best, found = (0, False, 0), None
    for index, line in enumerate(lines):
        spelled = _column_name(line)
        if not any(key in spelled for key in keys):
            continue
        for separator in (declared,) if declared else SEPARATORS[::-1]:
            names = {_column_name(cell) for cell in split_line(line, separator)} - {""}
            score = (len(names & keys), not line.startswith("#"), len(names))
            if score[0] and score > best:
                best, found = score, (index, separator)
    return found


def _records(source: str, lines: Sequence[str], first: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows that hold anything, each with the line on which it starts."""
    reader = csv.reader(lines[first:], delimiter=separator, skipinitialspace=True)
    line = first + 1
    try:
        for cells in reader:
            end = first + reader.line_num
            if end == len(lines) and end > line and sum(text.count('"') for text in lines[line - 1 :]) % 2:
                raise csv.Error("a quote is never closed")
            if any(cells := [cell.rstrip("\0").strip() for cell in cells]):
                yield line, cells
            line = end + 1
    except csv.Error as error:
        raise InputError(source, f"line {line} is not valid CSV ({error})", "Check its quotes") from error


def _remark(cells: Sequence[str], names: Sequence[str], *, is_first: bool) -> str | None:
    """Name a row that is there for people: a comment, a total or the units."""
    if cells[0].startswith(("#", "```")) and len(cells) < len(names) and not any(cells[2:]):
        return "a comment"
    is_wordless = all(not cell or parse_number(cell, ".,") for cell in cells[1:])
    if _TOTAL.fullmatch(cells[0]) and is_wordless and (len(cells) < len(names) or not all(cells)):
        return "a total"
    if is_first and any(map(parse_unit, cells)) and all(cell in ("", "-") or parse_unit(cell) for cell in cells):
        return "a row of units" if "-" in cells or not all(cells) else None
    return None


def _parse(source: str, text: str, header_index: int, separator: str, warnings: list[str]) -> Table:
    physical = io.StringIO(text).readlines()
    records = _records(source, physical, header_index, separator)
    _, header = next(records)
    names = [_column_name(cell) for cell in without_padding(header)]
    if len(names) > MAX_COLUMNS:
        raise InputError(source, f"has more than {MAX_COLUMNS:,} columns", "Keep only the columns that are needed")
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(source, f"has more than one column named {listing(repeated)}", "Rename or remove one")

    rows, lines, unnamed = list[dict[str, str]](), list[int](), set[int]()
    for line, cells in records:
        filled = without_padding(cells)
        if [_column_name(cell) for cell in filled[:1]] == names[:1] and list(map(_column_name, filled)) == names:
            continue
        if remark := _remark(filled, names, is_first=not rows):
            warnings.append(f"line {line} is {remark} and is not read")
            continue
        if len(filled) > len(header):
            cause = f"line {line} has {len(filled)} cells but the header has {len(header)}"
            raise InputError(source, cause, f"Quote any cell that holds {separator!r}, such as a decimal comma")
        if line == len(physical) and not text.endswith("\n"):
            if len(cells) < len(names):
                warnings.append(f"line {line}, the last, is cut short and is not read")
                continue
            # A word that other rows have in that column is whole. A number may have lost digits.
            is_known = any(row.get(names[-1]) == cells[-1] for row in rows) and not cells[-1][-1:].isdigit()
            if not is_known and len(cells) == len(names):
                warnings.append(f"line {line}, the last, has no line end; check that {excerpt(cells[-1])!r} is whole")
        unnamed.update(index + 1 for index, cell in enumerate(filled) if cell and not any(names[index : index + 1]))
        cells += [""] * (len(names) - len(cells))
        rows.append({name: _unguard(cell) for name, cell in zip(names, cells, strict=False) if name})
        lines.append(line)
    warnings += [f"column {number} has no name and is not read" for number in sorted(unnamed)]
    sample = (cell for row in rows[:: len(rows) // 1000 + 1] for cell in row.values())
    marks = decimal_marks(sample, separator)
    return Table(source, tuple(filter(None, names)), tuple(rows), tuple(lines), tuple(warnings), marks)


def read_settings(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read TOML, or a JSON object, in any encoding that a text editor saves."""
    file, text, mend = Path(path), "", "Check it against the example in docs/"
    with reading(file):
        if file.is_dir() or file.stat().st_size > _MAX_SETTINGS_BYTES:
            raise InputError(path, "is not a small text file", "Name a TOML file")
        try:
            for chunk in text_chunks(file, []):
                if len(text := text + chunk.decode()) > _MAX_SETTINGS_BYTES:
                    raise InputError(path, "unpacks to more than a small text file", "Name a TOML file")
        except NotTextError as error:
            raise InputError(path, "is not a text file", "Name a TOML file") from error
    is_json = text.lstrip().startswith("{")
    parts = [line.count(".") + 1 for line in text.split("\n")]
    if not is_json and max(parts) * sum(parts) > _MAX_KEY_WORK:
        raise InputError(path, f"has a key or line of {max(parts):,} dotted parts, which is past the limit", mend)
    try:
        found: dict[str, Any] = json.loads(text) if is_json else tomllib.loads(text)
    except (RecursionError, ValueError) as error:
        raise InputError(path, f"is not {'JSON' if is_json else 'TOML'} ({error})", mend) from error
    return found
