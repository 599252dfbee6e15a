"""Parse large chunks of regular lines with pandas. Whatever is in doubt is left to `rows`, line by line."""

import io
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from powersig.formats.text.dialect import SPACES
from powersig.formats.text.rows import RowParser, Rows
from powersig.formats.text.stamps import SplitStamps, split_stamps
from powersig.formats.units import parse_unit

_LINE_FEED = ord("\n")
_THREADS = min(os.cpu_count() or 1, 4)


@dataclass(frozen=True)
class Draft:
    """A chunk parsed as far as is possible without knowing the chunks before it."""

    samples: NDArray[np.float64]
    times: NDArray[np.float64] | SplitStamps
    device_codes: NDArray[np.intp] | None
    devices: list[str]


class BulkParser:
    """Gives the rows that its RowParser would, or None."""

    def __init__(self, parser: RowParser) -> None:
        self._parser, self._grid, self._layout = parser, parser.grid, parser.layout
        # A log repeats the same few thousand cells.
        self._value = lru_cache(maxsize=1 << 16)(parser.value)
        cell = "".join(self._grid.rows[-1][self._layout.column : self._layout.column + 1])
        match = re.search(r"(?<=[0-9 ])[A-Za-z]+$", cell)
        unit = parse_unit(match[0]) if match else None
        self._suffix = (match[0], unit) if match and unit and unit.symbol == self._layout.channel.unit.symbol else None

    def drafts(self, chunks: Iterable[bytes]) -> Iterator[tuple[bytes, Draft | None]]:
        """Draft a few chunks ahead on other cores, as pandas does with a whole file."""
        pending: deque[tuple[bytes, Future[Draft | None]]] = deque()
        with ThreadPoolExecutor(_THREADS) as pool:
            for chunk in chunks:
                pending.append((chunk, pool.submit(self.draft, chunk)))
                if len(pending) > _THREADS:
                    yield pending[0][0], pending.popleft()[1].result()
            for chunk, future in pending:
                yield chunk, future.result()

    def finish(self, draft: Draft, first_number: int) -> Rows | None:
        """Complete a draft. This must happen in the file's order."""
        times_s = self._parser.clock.seconds_of(draft.times) if isinstance(draft.times, SplitStamps) else draft.times
        if times_s is None:
            return None
        self._parser.note_sample()
        lines = np.arange(first_number, first_number + len(times_s))
        return Rows(draft.samples, times_s, lines, draft.device_codes, draft.devices)

    def draft(self, chunk: bytes) -> Draft | None:
        """Parse whole lines. Safe in any thread."""
        grid, layout, time = self._grid, self._layout, self._layout.time
        identifiers = layout.devices.columns if layout.devices else ()
        if not chunk.endswith(b"\n") or b"\0" in chunk or b"#" in chunk or len(identifiers) > 1:
            return None
        numeric, width = [layout.column, *([time.index] if time and time.scale else [])], len(grid.kinds)
        codes, scale, stamps = np.frombuffer(chunk, np.uint8), layout.channel.unit.scale, None
        count = int(np.count_nonzero(codes == _LINE_FEED))
        if len(numeric) == width and grid.separator not in (None, SPACES) and not self._suffix:
            # Asked for every column, pandas refuses a long line, so the total shows that none is short either.
            if np.count_nonzero(codes == ord(grid.separator or "")) != count * (width - 1):
                return None
        elif (ends := _cell_ends(codes, grid.separator, width, count)) is None:
            return None
        else:
            if time and time.scale is None and (stamps := _stamps(codes, ends, time.index, time.date_index)) is None:
                return None
            if self._suffix and (bare := _without_suffix(codes, ends[:, layout.column], self._suffix[0])):
                chunk, scale = bare, self._suffix[1].scale
        frame = self._frame(chunk, numeric, identifiers)
        if frame is None or frame.shape != (count, len(numeric) + len(identifiers)):
            return None
        samples = self._numbers(frame[layout.column], layout.channel.unit.symbol, scale)
        if samples is None or (not time and np.isnan(samples).any()):
            return None
        device_codes, devices = _distinct(frame[identifiers[0]]) if identifiers else (None, [])
        times_s = self._numbers(frame[time.index], "s", time.scale) if time and time.scale else np.zeros(count)
        if "" in devices or times_s is None or not np.isfinite(times_s).all():
            return None
        return Draft(samples, stamps or times_s, device_codes, devices)

    def _frame(self, chunk: bytes, numeric: list[int], identifiers: tuple[int, ...]) -> pd.DataFrame | None:
        """Read the columns as numbers if they are plain ones, and otherwise as text."""
        grid = self._grid
        for wordy in [numeric] if grid.marks == "," == grid.separator else [[], numeric[:1], numeric]:
            types: dict[Any, Any] = dict.fromkeys(numeric, np.float64) | dict.fromkeys([*wordy, *identifiers], object)
            try:
                return pd.read_csv(
                    io.BytesIO(chunk),
                    sep={None: "\x1f", SPACES: r"\s+"}.get(grid.separator, grid.separator),
                    decimal="," if grid.marks == "," and grid.separator != "," else ".",
                    header=None,
                    usecols=list(types) if len(types) < len(grid.kinds) else None,
                    dtype=types,
                    na_filter=False,
                    skip_blank_lines=False,
                    skipinitialspace=b'"' in chunk,
                    low_memory=False,
                )
            except (ValueError, TypeError):
                continue
        return None

    def _numbers(self, column: "pd.Series[Any]", symbol: str, scale: float) -> NDArray[np.float64] | None:
        if column.dtype == np.float64:
            with np.errstate(over="ignore"):
                return np.asarray(column.to_numpy() * scale if scale != 1 else column.to_numpy(), np.float64)
        codes, cells = _distinct(column)
        try:
            values = [self._value(cell, symbol, scale) for cell in cells]
        except ValueError:
            return None
        return None if None in values else np.array(values, np.float64)[codes]


def _distinct(column: "pd.Series[Any]") -> tuple[NDArray[np.intp], list[str]]:
    """Give a column of text as its distinct cells, and each row's place among them."""
    codes, cells = pd.factorize(column.to_numpy())
    return np.asarray(codes, np.intp), [cell.strip() for cell in cells]


def _stamps(codes: NDArray[np.uint8], ends: NDArray[np.intp], column: int, date: int | None) -> SplitStamps | None:
    starts = (ends[:, column - 1] if column else np.append(-1, ends[:-1, -1])) + 1
    widths = ends[:, column] - starts
    if date is not None or not 0 < widths[0] < 80 or (widths != widths[0]).any():
        return None
    return split_stamps(sliding_window_view(codes, int(widths[0]))[starts])


def _without_suffix(codes: NDArray[np.uint8], ends: NDArray[np.intp], suffix: str) -> bytes | None:
    """Blank out a unit that follows the number in every cell of a column, so that pandas sees plain numbers."""
    bare = codes.copy()
    for back, letter in enumerate(reversed(suffix), 1):
        if (codes[ends - back] != ord(letter)).any():
            return None
        bare[ends - back] = ord(" ")
    # A letter before it would be a prefix, as in mW.
    return None if codes[ends - len(suffix) - 1].max() > ord("9") else bare.tobytes()


def _cell_ends(codes: NDArray[np.uint8], separator: str | None, width: int, count: int) -> NDArray[np.intp] | None:
    """Find where each cell of each line ends. None unless all lines have `width` cells, which pandas does not check."""
    is_end = codes == _LINE_FEED
    if separator == SPACES:
        is_space = codes <= ord(" ")
        ends = np.flatnonzero(is_space[1:] > is_space[:-1]) + 1
        if len(ends) != count * width:
            return None
        line_ends = np.flatnonzero(is_end)
        is_regular = (ends[width - 1 :: width] <= line_ends).all() and (ends[width::width] > line_ends[:-1]).all()
        return ends.reshape(-1, width) if is_regular else None
    if separator is not None:
        is_end |= codes == ord(separator)
    ends = np.flatnonzero(is_end)
    if len(ends) != count * width or (codes[ends[width - 1 :: width]] != _LINE_FEED).any():
        return None
    return ends.reshape(-1, width)
