"""Parse a large chunk of regular lines with pandas. Whatever is in doubt is left to `rows`, line by line."""

import io
import warnings
from collections import Counter
from typing import Any

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from powersig.formats.text.dialect import SPACES
from powersig.formats.text.rows import RowParser, Rows

_LINE_FEED = ord("\n")


class BulkParser:
    """Gives the rows that its RowParser would, or None."""

    def __init__(self, parser: RowParser) -> None:
        self._parser = parser
        # Once a column has held words or units, trying it as plain numbers first would only cost time.
        self._wordy = Counter[int]()

    def parse(self, chunk: bytes, first_number: int) -> Rows | None:
        """Parse lines that each end in a line feed."""
        grid, layout = self._parser.grid, self._parser.layout
        time, unit = layout.time, layout.channel.unit
        codes = np.frombuffer(chunk, np.uint8)
        ends = None if b"\0" in chunk or b"#" in chunk else _cell_ends(codes, grid.separator, len(grid.kinds))
        identifiers = layout.devices.columns if layout.devices else ()
        if ends is None or len(identifiers) > 1 or (time and time.date_index is not None):
            return None
        numeric = [layout.column, *([time.index] if time and time.scale else [])]
        frame = self._frame(chunk, numeric, identifiers)
        if frame is None or len(frame) != len(ends):
            return None
        samples = self._numbers(frame[layout.column], unit.symbol, unit.scale)
        if samples is None or (not time and np.isnan(samples).any()):
            return None
        device_codes, devices = None, []
        if identifiers:
            device_codes, devices = _distinct(frame[identifiers[0]])
            if "" in devices:
                return None
        if time is None:
            times_s: NDArray[np.float64] | None = np.zeros(len(samples))
        elif time.scale:
            times_s = self._numbers(frame[time.index], "s", time.scale)
        else:
            times_s = self._stamps(codes, ends, time.index)
        if times_s is None or not np.isfinite(times_s).all():
            return None
        self._parser.note_sample()
        return Rows(samples, times_s, np.arange(first_number, first_number + len(ends)), device_codes, devices)

    def _frame(self, chunk: bytes, numeric: list[int], identifiers: tuple[int, ...]) -> pd.DataFrame | None:
        grid, column = self._parser.grid, self._parser.layout.column
        for wordy in ([column], numeric) if self._wordy[column] > 1 else ([], [column], numeric):
            types: dict[Any, Any] = dict.fromkeys(numeric, np.float64) | dict.fromkeys([*wordy, *identifiers], object)
            try:
                with warnings.catch_warnings(action="ignore"):
                    frame = pd.read_csv(
                        io.BytesIO(chunk),
                        sep={None: "\x1f", SPACES: r"\s+"}.get(grid.separator, grid.separator),
                        decimal="," if grid.marks == "," and grid.separator != "," else ".",
                        header=None,
                        usecols=list(types),
                        dtype=types,
                        na_filter=False,
                        skip_blank_lines=False,
                        skipinitialspace=b'"' in chunk,
                        low_memory=False,
                    )
            except (ValueError, TypeError):
                continue
            if grid.marks == "," == grid.separator and wordy != numeric:
                continue
            self._wordy[column] = self._wordy[column] + 1 if wordy else 0
            return frame
        return None

    def _numbers(self, column: "pd.Series[Any]", symbol: str, scale: float) -> NDArray[np.float64] | None:
        if column.dtype == np.float64:
            with np.errstate(over="ignore"):
                return np.asarray(column.to_numpy() * scale, np.float64)
        # A log repeats few distinct cells, so each is parsed once.
        codes, cells = _distinct(column)
        try:
            values = [self._parser.value(cell, symbol, scale) for cell in cells]
        except ValueError:
            return None
        return None if None in values else np.array(values, np.float64)[codes]

    def _stamps(self, codes: NDArray[np.uint8], ends: NDArray[np.intp], column: int) -> NDArray[np.float64] | None:
        starts = (ends[:, column - 1] if column else np.append(-1, ends[:-1, -1])) + 1
        widths = ends[:, column] - starts
        if not 0 < widths[0] < 80 or (widths != widths[0]).any():
            return None
        return self._parser.clock.seconds_of_rows(sliding_window_view(codes, int(widths[0]))[starts])


def _distinct(column: "pd.Series[Any]") -> tuple[NDArray[np.intp], list[str]]:
    """Give a column of text as its distinct cells, and each row's place among them."""
    codes, cells = pd.factorize(column.to_numpy())
    return np.asarray(codes, np.intp), [cell.strip() for cell in cells]


def _cell_ends(codes: NDArray[np.uint8], separator: str | None, width: int) -> NDArray[np.intp] | None:
    """Find where each cell of each line ends. None unless all lines have `width` cells, which pandas does not check."""
    is_end = codes == _LINE_FEED
    line_count = np.count_nonzero(is_end)
    if separator == SPACES:
        is_space = codes <= ord(" ")
        ends = np.flatnonzero(is_space[1:] > is_space[:-1]) + 1
        if len(ends) != line_count * width:
            return None
        line_ends = np.flatnonzero(is_end)
        is_regular = (ends[width - 1 :: width] <= line_ends).all() and (ends[width::width] > line_ends[:-1]).all()
        return ends.reshape(-1, width) if is_regular else None
    if separator is not None:
        is_end |= codes == ord(separator)
    ends = np.flatnonzero(is_end)
    if len(ends) != line_count * width or (codes[ends[width - 1 :: width]] != _LINE_FEED).any():
        return None
    return ends.reshape(-1, width)
