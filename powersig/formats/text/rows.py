"""Parse the rows of samples. Any line is understood here; `bulk` does the same faster for lines that are regular."""

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from powersig.errors import InputError
from powersig.formats.faults import excerpt
from powersig.formats.text.cells import AmbiguousNumberError, is_missing, parse_number
from powersig.formats.text.dialect import SPACES, split_line, without_padding
from powersig.formats.text.grid import Grid, is_comment, kind_of
from powersig.formats.text.header import Header
from powersig.formats.text.layout import Layout
from powersig.formats.text.stamps import Clock
from powersig.formats.units import Unit
from powersig.trace import Note

# Below this size, parsing line by line takes less time than importing Arrow.
BULK_BYTES = 500_000
# A chunk with an irregular line in it is halved down to this size, so that its other lines stay fast.
_SMALLEST_BULK_BYTES = 10_000


@dataclass(frozen=True)
class Rows:
    """Parsed rows, with a sample for each of the layout's columns. Row i has the cells `keys[codes[i]]`."""

    samples: NDArray[np.float64]
    times_s: NDArray[np.float64]
    lines: NDArray[np.int64]
    codes: NDArray[np.int64]
    keys: Sequence[tuple[str, ...]]


@dataclass
class Tally:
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

    def __init__(self, path: Path, grid: Grid, header: Header, layout: Layout) -> None:
        self.path, self.grid, self.header, self.layout = path, grid, header, layout
        self.clock = Clock(layout.time.zone if layout.time else None)
        self.skipped = Tally("not a row of samples, so not read")
        self.spoiled = Tally("no readable value, so counted as invalid")
        self._joined = Tally("a break among samples that have no times; they are read as continuous")
        self._break: tuple[int, str] | None = None
        self._ending: list[str | Note] = []
        self._width = len(grid.kinds.rstrip("*"))
        self._keys = {tuple(_cell(cells, column) for column in layout.keys.columns) for cells in grid.rows}
        parts = enumerate(zip(layout.keys.columns, layout.keys.roles, strict=True))
        self._index_place = next((n for n, (index, role) in parts if (role, grid.kinds[index]) == ("gpu", "N")), None)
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
            return math.nan if is_missing(cell) else None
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
            from powersig.formats.text.bulk import parse_bulk

            count = int(np.count_nonzero(np.frombuffer(lines, np.uint8) == ord("\n")))
            if rows := parse_bulk(self, lines, np.arange(self._number, self._number + count)):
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
            if (key := self.key([_cell(cells, column) for column in self.layout.keys.columns])) is None:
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
        if not any(cells) or is_comment(line) or tuple(without_padding(cells)) in self.header.known:
            return False
        if len(cells) < self._width or line.count('"') % 2:
            return True
        last, kind = len(cells) - 1, kind_of(cells[-1])
        shapes = {_shape(row[last]) for row in rows if last < len(row) and kind_of(row[last]) in "NS"}
        is_shorter = len(rows) > 2 and all(len(_shape(cells[last])) < len(shape) for shape in shapes)
        is_lost = cells[last] in ("", "-") and bool(shapes) and all(row[last:] != cells[last:] for row in rows)
        is_cut = kind == "T" or is_lost or (is_shorter and kind != "-")
        return self.grid.kinds[last : last + 1] in ("N", "S") and is_cut

    def _row(self, number: int, line: str, cells: list[str]) -> Sequence[float | None] | None:
        """Give a row's time and samples, of which None is an invalid one."""
        layout = self.layout
        samples = [self.value(_cell(cells, column), unit) for column, unit in layout.columns]
        time_s = self._time(cells) if layout.time else 0.0
        is_whole = len(cells) == len(self.grid.kinds) or self._is_sound(cells)
        if time_s is not None and None not in samples and is_whole and (layout.time or not _is_blank(line, cells)):
            return time_s, *samples
        if not any(cells) or is_comment(line) or tuple(without_padding(cells)) in self.header.known:
            is_screenful = layout.keys.columns or (self.grid.separator == SPACES and self._width > 1)
            if not layout.time and not is_comment(line) and not is_screenful:
                self._break = self._break or (number, line)
            return None
        self._check_not_a_new_header(number, cells)
        is_row = layout.time or (self._width == 1 and cells[0].lstrip("+-.")[:1].isdigit()) or self._has_numbers(cells)
        # A message that was stamped like a row must not pass for one more GPU.
        is_stranger = not is_whole and tuple(_cell(cells, column) for column in layout.keys.columns) not in self._keys
        if time_s is None or not is_row or is_stranger:
            self.skipped.add(number, line)
            return None
        self.spoiled.add(number, line)
        return time_s, *(sample if is_whole else None for sample in samples)

    def _time(self, cells: Sequence[str]) -> float | None:
        time = self.layout.time
        assert time is not None
        cell = _cell(cells, time.index)
        if time.scale is None:
            return self.clock.seconds(cell if time.date_index is None else f"{_cell(cells, time.date_index)} {cell}")
        time_s = self.value(cell, Unit("s", time.scale))
        return time_s if time_s is not None and math.isfinite(time_s) else None

    def _is_sound(self, cells: Sequence[str]) -> bool:
        """Say whether a row of unusual length still has its sample in the usual place, and whole."""
        if self.grid.separator == SPACES:
            return False
        if len(cells) < len(self.grid.kinds):
            return len(cells) >= self._width or len(cells) - 1 not in dict(self.layout.columns)
        return all(kind_of(cell) in "T-" for cell in cells[len(self.grid.kinds) :]) and cells[-1][:1].isdigit() is False

    def _has_numbers(self, cells: Sequence[str]) -> bool:
        """With no time to go by, a line is a damaged row if it starts like one."""
        return (
            self._width > 1
            and kind_of(cells[0]) == self.grid.kinds[0]
            and 2 * sum(kind_of(cell) == "N" for cell in cells[: self._width]) >= self.grid.kinds.count("N")
        )

    def _check_not_a_new_header(self, number: int, cells: Sequence[str]) -> None:
        names = set(filter(None, self.header.names))
        if len(without_padding(cells)) > 1 and names & set(cells[:1]) and all(kind_of(cell) in "T-" for cell in cells):
            raise InputError(self.path, f"has other columns from line {number} on", "Split the file at that line")


def _cell(cells: Sequence[str], index: int) -> str:
    return cells[index] if index < len(cells) else ""


def _is_blank(line: str, cells: Sequence[str]) -> bool:
    """Tell a line that holds nothing, or a comment, from a row whose value is missing. pandas writes those as `""`."""
    return (not any(cells) and line != '""') or (cells[0][:1] in ("#", "%", "/") and is_comment(line))


def _shape(cell: str) -> str:
    """Reduce a number to what follows its whole part, which keeps its length in a column of fixed format."""
    return re.sub(r"^[+-]?\d*", "", cell)
