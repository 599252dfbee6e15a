"""Parse the rows of samples: large chunks of regular lines with Arrow, and whatever is in doubt line by line.

Arrow, unlike pandas, refuses a line that has too few cells or too many. Its arrays reach NumPy by DLPack, since
`to_numpy` would import pandas.
"""

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from powersig.errors import InputError
from powersig.formats.facts import Unit
from powersig.formats.files import excerpt
from powersig.formats.streams import Doubles
from powersig.formats.text.cells import (
    COLON,
    SPACES,
    AmbiguousNumberError,
    StampClock,
    kind_of,
    parse_number,
    split_line,
    without_padding,
)
from powersig.formats.text.layout import Layout, TimeColumn
from powersig.formats.text.structure import Grid, TextHeader, is_comment
from powersig.trace import Note

# Below this size, parsing line by line takes less time than importing Arrow.
BULK_BYTES = 500_000
# A chunk with an irregular line in it is halved down to this size, so that its other lines stay fast.
_SMALLEST_BULK_BYTES = 10_000
_SPACE = ord(" ")
_MOSTLY = 0.98  # if so many lines begin with a digit, the others are best looked at one by one
# A comment or a line with no digit, which may be blank or a header.
_WORDY_LINE = re.compile(rb"#.*|\D*")
# What a logger prints in place of the row of a GPU that is lost.
_MESSAGE = re.compile(r"error|unable to|failed|is lost|no devices|timed out|fallen off", re.IGNORECASE)


@dataclass(frozen=True)
class Rows:
    """Parsed rows, with a sample for each of the layout's columns. Row i has the cells `keys[codes[i]]`."""

    samples: Doubles
    times_s: Doubles
    lines: NDArray[np.int64]
    codes: NDArray[np.int64]
    keys: Sequence[tuple[str, ...]]


@dataclass
class FaultTally:
    """Lines with one kind of fault: how many, and the first."""

    outcome: str
    count: int = 0
    first: str = ""

    def add(self, number: int, line: str, count: int = 1) -> None:
        self.count += count
        self.first = self.first or f"line {number}" + (f", {excerpt(line.strip())!r}" if line.strip() else "")

    def warnings(self) -> tuple[str, ...]:
        more = f" and {self.count - 1:,} more" if self.count > 1 else ""
        return (f"{self.first}{more}: {self.outcome}",) if self.count else ()


class RowParser:
    """Turns lines into rows, and keeps count of those that it cannot use."""

    def __init__(self, path: Path, grid: Grid, header: TextHeader, layout: Layout) -> None:
        self.path, self.grid, self.header, self.layout = path, grid, header, layout
        self.clock = StampClock(layout.time.zone if layout.time else None)
        self.skipped = FaultTally("not a row of samples, so not read")
        self.messages = 0
        self.spoiled = FaultTally("no readable value, so counted as invalid")
        self._joined = FaultTally("a break among samples that have no times; they are read as continuous")
        self._break: tuple[int, str] | None = None
        self._ending: list[str | Note] = []
        self._keys = {_picked(cells, layout.keys) for cells in grid.rows}
        parts = [(role, grid.kinds[index]) for index, role in layout.keys.items()]
        self._index_place = parts.index(("gpu", "N")) if ("gpu", "N") in parts else None
        # With no times, a blank line or a header may hide a break, unless it is a monitor's next screenful.
        self._may_break = not (layout.time or layout.keys or (grid.separator == SPACES and grid.width > 1))
        self._number = grid.first_line + 1

    def read(self, chunks: Iterable[bytes]) -> Iterator[Rows]:
        """Parse the body, in bulk once it has proved large."""
        size = 0
        for chunk in chunks:
            end, size = chunk.rfind(b"\n") + 1, size + len(chunk)
            yield from self._whole_lines(chunk[:end], is_large=size >= BULK_BYTES)
            if self._is_cut(last := chunk[end:].decode()):
                self._ending.append(Note("cut-short", f"line {self._number}, the last, is cut short and is not read"))
            elif last.strip():
                self._ending.append(f"line {self._number}, the last, has no line end, so the file may be cut short")
                yield self._parse(last)

    def remarks(self) -> list[str | Note]:
        """List the faults so far. With no stamps, nothing shows the time that an unreadable line stood for."""
        unread = (*self.header.warnings, *self.skipped.warnings())
        lost = [each if self.layout.time else Note("lost-samples", each) for each in unread]
        return [*lost, *self._ending, *self.spoiled.warnings(), *self._joined.warnings()]

    def value(self, cell: str, unit: Unit) -> float | None:
        """Read a cell of a column in `unit`. NaN if it is marked as missing; None if it is no such number."""
        if self.grid.marks != "," and "_" not in cell:
            try:
                return float(cell) * unit.scale
            except ValueError:
                pass
        if (parsed := parse_number(cell, self.grid.marks)) is None:
            return math.nan if kind_of(cell) == "-" else None
        number, own = parsed[0], parsed[1] or unit
        return number * own.scale if own.symbol == unit.symbol else None

    def key(self, cells: Sequence[str]) -> tuple[str, ...] | None:
        """Give a row's cells in the key columns, each in one spelling. None if they name no device."""
        key = [cell if cell.isascii() else unicodedata.normalize("NFKC", cell) for cell in cells]
        if (place := self._index_place) is not None and not key[place].isdigit():
            number = (parse_number(key[place], ".,") or (math.nan,))[0]
            key[place] = f"{number:.0f}" if number % 1 == 0 else ""
        return None if key and not (any(key) if place is None else key[place]) else tuple(key)

    def _whole_lines(self, lines: bytes, *, is_large: bool) -> Iterator[Rows]:
        if is_large and len(lines) > _SMALLEST_BULK_BYTES:
            count = int(np.count_nonzero(np.frombuffer(lines, np.uint8) == ord("\n")))
            numbers = np.arange(self._number, self._number + count)
            if rows := parse_bulk(self, lines, numbers) or parse_bulk(self, *self._without_asides(lines, numbers)):
                self._note_sample()
                self._number += count
                yield rows
                return
            if middle := lines.rfind(b"\n", 0, len(lines) // 2) + 1:
                yield from self._whole_lines(lines[:middle], is_large=True)
                yield from self._whole_lines(lines[middle:], is_large=True)
                return
        if lines:
            yield self._parse(lines.decode())

    def _without_asides(self, chunk: bytes, numbers: NDArray[np.int64]) -> tuple[bytes, NDArray[np.int64]]:
        """Take out the lines that are passed over without a word. Empty if there are none, or any is in doubt."""
        text = np.frombuffer(chunk, np.uint8)
        ends = np.flatnonzero(text == ord("\n"))
        firsts = text[starts := np.append(0, ends[:-1] + 1)]
        if (has_digit := _are_digits(firsts)).mean() < _MOSTLY:
            has_digit = np.logical_or.reduceat(_are_digits(text), starts) & (firsts != ord("#"))
        spans = {n: (starts.item(n), ends.item(n)) for n in np.flatnonzero(~has_digit).tolist()}
        spans = {n: span for n, span in spans.items() if _WORDY_LINE.fullmatch(chunk, *span)}
        lines = {chunk[start:end] for start, end in spans.values()}
        if not lines or not all(map(is_comment if self._may_break else self._is_aside, map(bytes.decode, lines))):
            return b"", numbers
        between = pairwise([(0, -1), *spans.values(), (len(chunk), 0)])
        return b"".join([text.data[end + 1 : start] for (_, end), (start, _) in between]), np.delete(
            numbers, list(spans)
        )

    def _is_aside(self, line: str) -> bool:
        cells = without_padding(split_line(line, self.grid.separator))
        return not cells or is_comment(line) or tuple(cells) in self.header.known

    def _parse(self, text: str) -> Rows:
        rows, keys, lines = [], dict[tuple[str, ...], int](), text.removesuffix("\n").split("\n")
        for number, line in enumerate(lines, self._number):
            cells = split_line(line, self.grid.separator)
            try:
                row = self._row(number, line, cells)
            except AmbiguousNumberError as error:
                cause = f"line {number}: {error} could have a decimal comma or a thousands separator"
                raise InputError(self.path, cause, "Save numbers with a decimal point and no separator") from None
            if row is None:
                continue
            if (key := self.key(_picked(cells, self.layout.keys))) is None:
                self.skipped.add(number, line)
                continue
            self._note_sample()
            rows.append((number, keys.setdefault(key, len(keys)), *row))
        self._number += len(lines)
        table = np.array(rows, np.float64).reshape(len(rows), 3 + len(self.layout.columns))
        return Rows(table[:, 3:], table[:, 2], table[:, 0].astype(np.int64), table[:, 1].astype(np.int64), list(keys))

    def _note_sample(self) -> None:
        """A blank line or a second header matters only once a sample follows it."""
        if self._break:
            self._joined.add(*self._break)
            self._break = None

    def _is_cut(self, line: str) -> bool:
        """Say whether a last line with no line end has visibly lost cells, or the end of its last."""
        cells, rows = split_line(line, self.grid.separator), self.grid.rows[:-1]
        if self._is_aside(line):
            return False
        if len(cells) < self.grid.width or line.count('"') % 2:
            return True
        last, kind = len(cells) - 1, kind_of(cells[-1])
        shapes = {_shape(row[last]) for row in rows if last < len(row) and kind_of(row[last]) in "NS"}
        is_shorter = len(rows) > 2 and all(len(_shape(cells[last])) < len(shape) for shape in shapes)
        is_lost = cells[last] in ("", "-") and bool(shapes) and all(row[last:] != cells[last:] for row in rows)
        is_cut = kind == "T" or is_lost or (is_shorter and kind != "-")
        return self.grid.kinds[last : last + 1] in ("N", "S") and is_cut

    def _row(self, number: int, line: str, cells: list[str]) -> Sequence[float | None] | None:
        """Give a row's time and samples, of which None is an invalid one."""
        layout, grid = self.layout, self.grid
        if cells and cells[0][:1] in ("#", "%", "/") and is_comment(line):
            return None
        samples = [self.value(_cell(cells, column), unit) for column, unit in layout.columns]
        time_s = self._time(layout.time, cells) if layout.time else 0.0
        is_whole = len(cells) == len(grid.kinds) or self._is_sound(cells)
        # pandas writes a missing value as "", which is no blank line.
        if time_s is not None and None not in samples and is_whole and (any(cells) or line == '""'):
            return time_s, *samples
        if self._is_aside(line):
            if self._may_break and not is_comment(line):
                self._break = self._break or (number, line)
            return None
        kinds = "".join(map(kind_of, cells))
        if cells[0] and cells[0] in self.header.names and any(cells[1:]) and not kinds.strip("T-"):
            raise InputError(self.path, f"has other columns from line {number} on", "Split the file at that line")
        # With no time to go by, a line is a damaged row if it starts like one.
        has_numbers = kinds[0] == grid.kinds[0] and 2 * kinds.count("N", 0, grid.width) >= grid.kinds.count("N")
        is_row = layout.time or (cells[0].lstrip("+-.")[:1].isdigit() if grid.width == 1 else has_numbers)
        # A message that was stamped like a row must not pass for one more GPU.
        if time_s is None or not is_row or (not is_whole and _picked(cells, layout.keys) not in self._keys):
            self.skipped.add(number, line)
            self.messages += bool(_MESSAGE.search(line))
            return None
        self.spoiled.add(number, line)
        return time_s, *(sample if is_whole else None for sample in samples)

    def _time(self, time: TimeColumn, cells: Sequence[str]) -> float | None:
        cell = _cell(cells, time.index)
        if time.scale is None:
            cell += "" if time.zone_index is None else f"|{_cell(cells, time.zone_index)}"
            return self.clock.seconds(cell if time.date_index is None else f"{_cell(cells, time.date_index)} {cell}")
        time_s = self.value(cell, Unit("s", time.scale))
        return time_s if time_s is not None and math.isfinite(time_s) else None

    def _is_sound(self, cells: Sequence[str]) -> bool:
        """Say whether a row of unusual length still has its sample in the usual place, and whole."""
        if self.grid.separator == SPACES:
            return False
        if len(cells) < len(self.grid.kinds):
            return len(cells) >= self.grid.width or len(cells) - 1 not in dict(self.layout.columns)
        return all(kind_of(cell) in "T-" for cell in cells[len(self.grid.kinds) :]) and cells[-1][:1].isdigit() is False


def _are_digits(text: NDArray[np.uint8]) -> NDArray[np.bool_]:
    return text - np.uint8(ord("0")) < 10


def _cell(cells: Sequence[str], index: int) -> str:
    return cells[index] if index < len(cells) else ""


def _picked(cells: Sequence[str], columns: Iterable[int]) -> tuple[str, ...]:
    return tuple(_cell(cells, column) for column in columns)


def _shape(cell: str) -> str:
    """Reduce a number to what follows its whole part, which keeps its length in a column of fixed format."""
    return re.sub(r"^[+-]?\d*", "", cell)


def parse_bulk(parser: RowParser, chunk: bytes, lines: NDArray[np.int64]) -> Rows | None:
    """Give the rows that the parser would, or None. `lines` are the numbers of the chunk's lines."""
    import pyarrow as pa
    from pyarrow import csv

    grid, layout, time = parser.grid, parser.layout, parser.layout.time
    separator = grid.separator or "\t"
    if not chunk or separator == COLON or b"\0" in chunk or (b"#" in chunk and b"\n#" in b"\n" + chunk):
        return None
    if separator == SPACES:
        chunk, separator = _tabbed(chunk, grid.rows[0], len(lines)), "\t"
    units = dict(layout.columns) | ({time.index: Unit("s", time.scale)} if time and time.scale else {})
    texts = [*layout.keys, *((time.index, time.date_index, time.zone_index) if time and not time.scale else ())]
    names, mark = [str(index) for index in range(len(grid.kinds))], "," if grid.marks == "," else "."
    # Numbers are read as text only if they have a unit after them, or words among them.
    is_plain = all("".join(grid.rows[0][index : index + 1])[-1:].isdigit() for index in units)
    reading = csv.ReadOptions(column_names=names, use_threads=False, block_size=len(chunk) + 1)
    parsing = csv.ParseOptions(delimiter=separator, ignore_empty_lines=False)
    converting = csv.ConvertOptions(null_values=[], decimal_point=mark, check_utf8=False)
    for kind in [pa.float64()] * is_plain + [pa.string()]:
        types = {str(index): kind for index in units} | {str(index): pa.string() for index in {*texts} - {None}}
        converting.column_types, converting.include_columns = types, list(types)
        with suppress(ValueError):
            table = csv.read_csv(pa.py_buffer(chunk), reading, parsing, converting, pa.system_memory_pool())
            columns = {int(name): table[name].chunk(0) for name in types}
            return _rows(parser, columns, units, lines) if len(table) == len(lines) else None
    return None


def _tabbed(chunk: bytes, first: Sequence[str], count: int) -> bytes:
    """Part at tabs the cells that spaces part, such as `GPU 0` and `70 W`. Empty unless all rows are as the first."""
    text = np.frombuffer(b"\n" + chunk.replace(b"\t", b" "), np.uint8)
    is_padding = (text == _SPACE) & (np.roll(text, -1) <= _SPACE)
    text = np.frombuffer(bytearray(text[~is_padding].tobytes().replace(b"\n ", b"\n")[1:]), np.uint8)
    ends = np.frombuffer(b"\t".join(b" " * (len(cell.split()) - 1) for cell in first) + b"\n", np.uint8)
    places = np.flatnonzero(text <= _SPACE)
    if len(places) != count * len(ends) or (text[places[len(ends) - 1 :: len(ends)]] != ends[-1]).any():
        return b""
    text[places.reshape(-1, len(ends))] = ends
    return text.tobytes()


def _rows(parser: RowParser, columns: dict[int, Any], units: dict[int, Unit], lines: NDArray[np.int64]) -> Rows | None:
    layout, time = parser.layout, parser.layout.time
    numbers = {index: _numbers(parser, columns[index], unit) for index, unit in units.items()}
    codes, keys = np.zeros(len(lines), np.int64), list[tuple[str, ...]]([()])
    if cells := [_distinct(columns[index]) for index in layout.keys]:
        codes, keys = cells[0][0], [(name,) for name in cells[0][1]]
        for own, names in cells[1:]:
            pairs, codes = np.unique(codes.astype(np.int64) * len(names) + own, return_inverse=True)
            keys = [(*keys[pair // len(names)], names[pair % len(names)]) for pair in pairs.tolist()]
    named = [key for key in map(parser.key, keys) if key is not None]
    if len(named) < len(keys):
        return None
    times_s = numbers[time.index] if time and time.scale else np.zeros(len(lines))
    if time and not time.scale:
        if time.zone_index is not None:
            stamps, zones = columns[time.index], columns[time.zone_index]
            columns[time.index] = _compute("binary_join_element_wise", stamps, zones, "|")
        times_s = _seconds(parser.clock, [columns[each] for each in (time.date_index, time.index) if each is not None])
    read = [numbers[index] for index, _ in layout.columns]
    samples = np.stack(read).T if read[1:] else np.require(read[0], np.float64, "W")[:, None]
    return Rows(samples, times_s, lines, codes, named) if np.isfinite(times_s).all() else None


def _seconds(clock: StampClock, parts: Sequence[Any]) -> Doubles:
    """Read stamps, whose dates may be in a column of their own. NaN unless they can be brought to one width."""
    stamps = _compute("binary_join_element_wise", *parts, " ") if parts[1:] else parts[0]
    if np.ptp(widths := np.from_dlpack(_compute("binary_length", stamps))):
        # Go and Python leave out the zeros at the end of a fraction.
        stamps = _compute("replace_substring_regex", stamps, r"(\d:\d\d:\d\d)[.,:]?(\d*)", r"\1.\2" + "0" * 9)
        stamps = _compute("replace_substring_regex", stamps, r"(:\d\d\.\d{9})\d*", r"\1")
        widths = np.from_dlpack(_compute("binary_length", stamps))
    if not 0 < widths.min() == widths.max() < 80:
        return np.full(len(widths), np.nan)
    return clock.seconds_of(np.frombuffer(stamps.buffers()[2], np.uint8, widths.sum()).reshape(-1, widths[0]))


def _numbers(parser: RowParser, column: Any, unit: Unit) -> Doubles:
    """Raises ValueError for a cell that is neither a number nor a word for a missing one."""
    if column.type == "string" and unit.scale == 1 and parser.grid.marks != ",":
        with suppress(ValueError):
            column = _compute("cast", _compute("ascii_trim", column, " " + unit.symbol * (len(unit.symbol) == 1)), "f8")
    if column.type == "float64":
        with np.errstate(over="ignore"):
            numbers = np.asarray(np.from_dlpack(column), np.float64)
            return numbers if unit.scale == 1 else numbers * unit.scale
    codes, cells = _distinct(column)
    values = [parser.value(cell, unit) for cell in cells]
    if None in values or ("" in cells and not parser.layout.time):
        raise ValueError("not a column of numbers")
    return np.array(values, np.float64).take(codes)


def _distinct(column: Any) -> tuple[NDArray[Any], list[str]]:
    """Give each row's place among a column's distinct cells, and those."""
    encoded = _compute("dictionary_encode", column)
    return np.from_dlpack(encoded.indices), [cell.strip().strip('"') for cell in encoded.dictionary.to_pylist()]


def _compute(function: str, *arguments: Any) -> Any:
    """Call one of Arrow's kernels. They take long to import, and Arrow's own allocator holds on to 20 MB more."""
    from pyarrow import compute, system_memory_pool

    return getattr(compute, function)(*arguments, memory_pool=system_memory_pool())
