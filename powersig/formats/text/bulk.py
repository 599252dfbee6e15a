"""Parse large chunks of regular lines, by `fixed` or else by pandas. Whatever is in doubt is left to `rows`."""

import io
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from powersig.formats.limits import MAX_DEVICES
from powersig.formats.text.dialect import SPACES
from powersig.formats.text.fixed import FixedFormat
from powersig.formats.text.rows import RowParser, Rows
from powersig.formats.text.stamps import SplitStamps, split_stamps
from powersig.formats.units import Unit, parse_unit

if TYPE_CHECKING:
    import pandas as pd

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
        time, channel = self._layout.time, self._layout.channel
        self._identifiers = self._layout.devices.columns if self._layout.devices else ()
        # Each column that is read as numbers, with its format and scale. Empty unless all have a fixed format.
        wanted = {self._layout.column: channel.unit, **dict.fromkeys(self._identifiers, Unit())}
        wanted |= {time.index: Unit("s", time.scale)} if time and time.scale else {}
        formats = {column: found for column, unit in wanted.items() if (found := self._fixed_format(column, unit))}
        self._fixed = formats if len(formats) == len(wanted) and self._grid.separator != SPACES else {}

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
        if not chunk.endswith(b"\n") or b"\0" in chunk or b"#" in chunk or len(self._identifiers) > 1:
            return None
        return (self._from_bytes(chunk) if self._fixed and b'"' not in chunk else None) or self._from_pandas(chunk)

    def _fixed_format(self, column: int, unit: Unit) -> tuple[FixedFormat, float] | None:
        found = FixedFormat.of(row[column] for row in self._grid.rows if column < len(row))
        if found is None or found.mark not in (self._grid.marks or "."):
            return None
        own = parse_unit(found.suffix) if found.suffix else unit
        return (found, own.scale) if own and own.symbol == unit.symbol else None

    def _from_bytes(self, chunk: bytes) -> Draft | None:
        codes, time = np.frombuffer(chunk, np.uint8), self._layout.time
        count = int(np.count_nonzero(codes == _LINE_FEED))
        if (ends := _cell_ends(codes, self._grid.separator, len(self._grid.kinds), count)) is None:
            return None
        numbers = {}
        for column, (fixed, scale) in self._fixed.items():
            if (values := fixed.read(codes, _starts(ends, column), ends[:, column])) is None:
                return None
            numbers[column] = values if scale == 1 else values * scale
        times: NDArray[np.float64] | SplitStamps | None = np.zeros(count)
        if time:
            times = numbers[time.index] if time.scale else _stamps(codes, ends, time.index, time.date_index)
        devices = _numbered(numbers[self._identifiers[0]]) if self._identifiers else (None, [])
        return None if times is None or devices is None else Draft(numbers[self._layout.column], times, *devices)

    def _from_pandas(self, chunk: bytes) -> Draft | None:
        grid, layout, time, identifiers = self._grid, self._layout, self._layout.time, self._identifiers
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

    def _frame(self, chunk: bytes, numeric: list[int], identifiers: tuple[int, ...]) -> "pd.DataFrame | None":
        """Read the columns as numbers if they are plain ones, and otherwise as text."""
        import pandas as pd  # it takes as long to import as a million rows of a fixed format take to read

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
    codes, cells = column.factorize()
    return np.asarray(codes, np.intp), [cell.strip() for cell in cells]


def _numbered(numbers: NDArray[np.float64]) -> tuple[NDArray[np.intp], list[str]] | None:
    """Do as `_distinct` does for a column of GPU numbers. None if it holds anything else."""
    if not 0 <= numbers.min() <= numbers.max() < MAX_DEVICES or ((whole := numbers.astype(np.int16)) != numbers).any():
        return None
    distinct, firsts = np.unique(whole, return_index=True)
    in_order, places = distinct[firsts.argsort()], np.zeros(MAX_DEVICES, np.intp)
    places[in_order] = np.arange(len(in_order))
    return places[whole], [str(number) for number in in_order]


def _starts(ends: NDArray[np.intp], column: int) -> NDArray[np.intp]:
    return (ends[:, column - 1] if column else np.append(-1, ends[:-1, -1])) + 1


def _stamps(codes: NDArray[np.uint8], ends: NDArray[np.intp], column: int, date: int | None) -> SplitStamps | None:
    starts = _starts(ends, column)
    widths = ends[:, column] - starts
    if date is not None or not 0 < widths[0] < 80 or (widths != widths[0]).any():
        return None
    # As single items of that width, the cells are copied three times as fast as rows of bytes would be.
    cells = np.ndarray(len(codes) - widths[0] + 1, f"V{widths[0]}", codes, strides=(1,))[starts]
    return split_stamps(cells.view(np.uint8).reshape(len(starts), -1))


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
    if len(ends) != count * width or (codes.take(ends[width - 1 :: width]) != _LINE_FEED).any():
        return None
    return ends.reshape(-1, width)
