"""Parse the rows of samples. Any line is understood here; `bulk` does the same faster for lines that are regular."""

import math
import re
from collections.abc import Sequence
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


@dataclass(frozen=True)
class Rows:
    """Parsed rows. Row i is from line `lines[i]` and, where a column says so, from `devices[device_codes[i]]`."""

    samples: NDArray[np.float64]
    times_s: NDArray[np.float64]
    lines: NDArray[np.int64]
    device_codes: NDArray[np.intp] | None = None
    devices: Sequence[str] = ()


@dataclass
class Tally:
    """Lines with one kind of fault: how many, and the first."""

    outcome: str
    count: int = 0
    first: str = ""

    def add(self, number: int, line: str) -> None:
        self.count += 1
        self.first = self.first or f"line {number}" + (f", {excerpt(line.strip())!r}" if line.strip() else "")

    def warnings(self) -> tuple[str, ...]:
        more = f" and {self.count - 1:,} more" if self.count > 1 else ""
        return (f"{self.first}{more}: {self.outcome}",) if self.count else ()


class RowParser:
    """Turns lines into rows, and keeps count of those that it cannot use."""

    def __init__(self, path: Path, grid: Grid, header: Header, layout: Layout) -> None:
        self.path, self.grid, self.header, self.layout = path, grid, header, layout
        self.clock = Clock()
        self.skipped = Tally("not a row of samples, so not read")
        self.spoiled = Tally("no readable value, so counted as invalid")
        self.joined = Tally("a break among samples that have no times; they are read as continuous")
        self._break: tuple[int, str] | None = None
        self._width = len(grid.kinds.rstrip("*"))
        self._is_float_safe = "." in grid.marks or not grid.marks

    def parse(self, text: str, first_number: int) -> Rows:
        """Parse whole lines, the first of which has the given number in the file."""
        layout, samples, times_s, numbers, codes = self.layout, [], [], [], []
        devices: dict[str, int] = {}
        identifiers = layout.devices.columns if layout.devices else ()
        for number, line in enumerate(text.removesuffix("\n").split("\n"), first_number):
            cells = split_line(line, self.grid.separator)
            try:
                row = self._row(number, line, cells)
            except AmbiguousNumberError as error:
                cause = f"line {number}: {error} could have a decimal comma or a thousands separator"
                raise InputError(self.path, cause, "Save numbers with a decimal point and no separator") from None
            if row is None:
                continue
            if identifiers:
                name = " ".join(_cell(cells, column) for column in identifiers).strip()
                if not name:
                    self.skipped.add(number, line)
                    continue
                codes.append(devices.setdefault(name, len(devices)))
            self.note_sample()
            times_s.append(row[0])
            samples.append(row[1])
            numbers.append(number)
        device_codes = np.array(codes, np.intp) if identifiers else None
        return Rows(np.array(samples), np.array(times_s), np.array(numbers, np.int64), device_codes, list(devices))

    def note_sample(self) -> None:
        """A blank line or a second header matters only once a sample follows it."""
        if self._break:
            self.joined.add(*self._break)
            self._break = None

    def value(self, cell: str, symbol: str, scale: float) -> float | None:
        """Read a cell in the unit `symbol`. NaN if it is marked as missing; None if it is no such number."""
        if self._is_float_safe and "_" not in cell:
            try:
                return float(cell) * scale
            except ValueError:
                pass
        parsed = parse_number(cell, self.grid.marks)
        if parsed is None:
            return math.nan if is_missing(cell) else None
        number, unit = parsed
        if unit is None:
            return number * scale
        return number * unit.scale if unit.symbol == symbol else None

    def is_cut(self, line: str) -> bool:
        """Say whether a last line with no line end has visibly lost cells, or the end of a cell that is read."""
        cells, rows = split_line(line, self.grid.separator), self.grid.rows[:-1]
        if not any(cells) or is_comment(line):
            return False
        if len(cells) < self._width or line.count('"') % 2:
            return True
        last = len(cells) - 1
        if not (last == self.layout.column or (self.layout.time and last == self.layout.time.index)):
            return False
        shapes = {_shape(row[last]) for row in rows if last < len(row) and kind_of(row[last]) in "NS"}
        is_shorter = len(rows) > 2 and all(len(_shape(cells[last])) < len(shape) for shape in shapes)
        return kind_of(cells[last]) == "T" or (is_shorter and cells[last] != "" and kind_of(cells[last]) != "-")

    def _row(self, number: int, line: str, cells: list[str]) -> tuple[float, float] | None:
        layout, unit = self.layout, self.layout.channel.unit
        sample = self.value(_cell(cells, layout.column), unit.symbol, unit.scale)
        time_s = self._time(cells) if layout.time else 0.0
        is_whole = len(cells) == len(self.grid.kinds) or self._is_sound(cells)
        if (
            time_s is not None
            and sample is not None
            and is_whole
            and (layout.time or not _is_blank(line, cells, sample))
        ):
            return time_s, sample
        if not any(cells) or is_comment(line) or tuple(without_padding(cells)) in self.header.known:
            if not layout.time and not is_comment(line) and (self.grid.separator != SPACES or self._width == 1):
                self._break = self._break or (number, line)
            return None
        self._check_not_a_new_header(number, cells)
        is_row = layout.time or (self._width == 1 and cells[0].lstrip("+-.")[:1].isdigit()) or self._has_numbers(cells)
        if time_s is None or not is_row:
            self.skipped.add(number, line)
            return None
        self.spoiled.add(number, line)
        return time_s, math.nan

    def _time(self, cells: Sequence[str]) -> float | None:
        time = self.layout.time
        assert time is not None
        cell = _cell(cells, time.index)
        if time.scale is None:
            return self.clock.seconds(cell if time.date_index is None else f"{_cell(cells, time.date_index)} {cell}")
        time_s = self.value(cell, "s", time.scale)
        return time_s if time_s is not None and math.isfinite(time_s) else None

    def _is_sound(self, cells: Sequence[str]) -> bool:
        """Say whether a row of unusual length still has its sample in the usual place, and whole."""
        if self.grid.separator == SPACES:
            return False
        if len(cells) < len(self.grid.kinds):
            return len(cells) >= self._width or len(cells) != self.layout.column + 1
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


def _is_blank(line: str, cells: Sequence[str], sample: float) -> bool:
    """Tell a line that holds nothing, or a comment, from a row whose value is missing. pandas writes those as `""`."""
    return (math.isnan(sample) and not any(cells) and line != '""') or (
        cells[0][:1] in ("#", "%", "/") and is_comment(line)
    )


def _shape(cell: str) -> str:
    """Reduce a number to what follows its whole part, which keeps its length in a column of fixed format."""
    return re.sub(r"^[+-]?\d*", "", cell)
