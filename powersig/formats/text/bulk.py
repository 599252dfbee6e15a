"""Parse large chunks of regular lines by `fixed` or else with Arrow. Whatever is in doubt is left to `rows`.

Arrow, unlike pandas, refuses a line that has too few cells or too many. Its arrays reach NumPy by DLPack, since
`to_numpy` would import pandas.
"""

from contextlib import suppress
from itertools import compress
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from pyarrow import compute, csv

from powersig.formats.limits import MAX_DEVICES
from powersig.formats.text.dialect import COLON, SPACES
from powersig.formats.text.fixed import FixedFormat
from powersig.formats.text.rows import RowParser, Rows
from powersig.formats.timebase import Doubles
from powersig.formats.units import Unit, parse_unit

_SPACE = ord(" ")


def parse_bulk(parser: RowParser, chunk: bytes, lines: NDArray[np.int64]) -> Rows | None:
    """Give the rows that the parser would, or None. `lines` are the numbers of the chunk's lines."""
    grid, layout, time = parser.grid, parser.layout, parser.layout.time
    separator = grid.separator or "\t"
    if separator == SPACES and b"\0" not in chunk:
        chunk, lines, separator = *_tabbed(parser, chunk, lines), "\t"
    if not chunk or separator == COLON or b"\0" in chunk or (b"#" in chunk and b"\n#" in b"\n" + chunk):
        return None
    units = dict(layout.columns) | ({time.index: Unit("s", time.scale)} if time and time.scale else {})
    if rows := _fixed_rows(parser, chunk, separator, units, lines):
        return rows
    texts = [*layout.keys.columns, *((time.index, time.date_index) if time and not time.scale else ())]
    names, mark = [str(index) for index in range(len(grid.kinds))], "," if grid.marks == "," else "."
    # Numbers are read as text only if they have a unit after them, or words among them.
    is_plain = all("".join(grid.rows[0][index : index + 1])[-1:].isdigit() for index in units)
    for kind in [pa.float64()] * is_plain + [pa.string()]:
        types = {str(index): kind for index in units} | {str(index): pa.string() for index in {*texts} - {None}}
        with suppress(ValueError):
            table = csv.read_csv(
                pa.py_buffer(chunk),
                csv.ReadOptions(column_names=names, use_threads=False, block_size=len(chunk) + 1),
                csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
                csv.ConvertOptions(
                    column_types=types,
                    null_values=[],
                    decimal_point=mark,
                    check_utf8=False,
                    include_columns=list(types),
                ),
            )
            columns = {int(name): table[name].chunk(0) for name in types}
            return _rows(parser, columns, units, lines) if len(table) == len(lines) else None
    return None


def _tabbed(parser: RowParser, chunk: bytes, lines: NDArray[np.int64]) -> tuple[bytes, NDArray[np.int64]]:
    """Part at tabs the cells that spaces part, such as `GPU 0` and `70 W`. Empty unless all lines are as the first."""
    text = np.frombuffer(chunk.replace(b"\t", b" "), np.uint8)
    is_padding = (text == _SPACE) & (np.roll(text, -1) <= _SPACE)
    split = (b"\n" + text[~is_padding].tobytes()).replace(b"\n ", b"\n")[1:-1].split(b"\n")
    # The monitors print their header again on every screenful.
    headers = {" ".join(cells).encode() for cells in parser.header.known}
    is_kept = [line not in headers for line in split]
    text = np.frombuffer(bytearray(b"\n".join([*compress(split, is_kept), b""])), np.uint8)
    ends = np.frombuffer(
        ("\t".join(" " * (len(cell.split()) - 1) for cell in parser.grid.rows[0]) + "\n").encode(), "u1"
    )
    places = np.flatnonzero(text <= _SPACE)
    if len(places) != sum(is_kept) * len(ends) or (text[places[len(ends) - 1 :: len(ends)]] != ends[-1]).any():
        return b"", lines
    text[places.reshape(-1, len(ends))] = ends
    return text.tobytes(), lines[is_kept]


def _fixed_rows(
    parser: RowParser, chunk: bytes, separator: str, units: dict[int, Unit], lines: NDArray[np.int64]
) -> Rows | None:
    """Read lines whose numbers each have one format, and whose only key is a GPU's index."""
    grid, layout, time, count = parser.grid, parser.layout, parser.layout.time, len(lines)
    units = units | dict.fromkeys(layout.keys.columns, Unit())
    formats = {index: FixedFormat.of(tuple(row[index] for row in grid.rows[:40] if row[index:])) for index in units}
    is_keyed_simply = layout.keys.roles in ((), ("gpu",)) and not (time and time.date_index is not None)
    if None in formats.values() or not is_keyed_simply or b'"' in chunk:
        return None
    text, width = np.frombuffer(chunk, np.uint8), len(grid.kinds)
    ends = np.flatnonzero((text == ord(separator)) | (text == ord("\n")))
    if len(ends) != count * width or (text.take(ends[width - 1 :: width]) != ord("\n")).any():
        return None

    def span(index: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        before = ends[index - 1 :: width] if index else np.append(-1, ends[width - 1 : -1 : width])
        return before + 1, ends[index::width]

    numbers = {}
    for index, fixed in formats.items():
        own = parse_unit(fixed.suffix) if fixed and fixed.suffix else units[index]
        if not (fixed and fixed.mark in (grid.marks or ".") and own and own.symbol == units[index].symbol):
            return None
        if (values := fixed.read(text, *span(index))) is None:
            return None
        numbers[index] = values if own.scale == 1 else values * own.scale
    codes, keys = np.zeros(count, np.int64), list[tuple[str, ...]]([()])
    for index in layout.keys.columns:
        if not 0 <= numbers[index].min() <= numbers[index].max() < MAX_DEVICES or formats[index] != FixedFormat():
            return None
        is_present = np.bincount(codes := numbers[index].astype(np.int64)) > 0
        codes, keys = (is_present.cumsum() - 1).take(codes), [(str(gpu),) for gpu in np.flatnonzero(is_present)]
    times_s = numbers[time.index] if time and time.scale else np.zeros(count)
    if time and not time.scale:
        starts, stops = span(time.index)
        if not 0 < (size := stops[0] - starts[0]) < 80 or (stops - starts != size).any():
            return None
        times_s = parser.clock.seconds_of(sliding_window_view(text, size)[starts])
    return Rows(_samples(parser, numbers), times_s, lines, codes, keys) if np.isfinite(times_s).all() else None


def _rows(parser: RowParser, columns: dict[int, Any], units: dict[int, Unit], lines: NDArray[np.int64]) -> Rows | None:
    layout, time = parser.layout, parser.layout.time
    numbers = {index: _numbers(parser, columns[index], unit) for index, unit in units.items()}
    codes = np.zeros(len(lines), np.int64)
    keys: list[tuple[str, ...]] = [()]
    if cells := [_distinct(columns[index]) for index in layout.keys.columns]:
        codes, keys = cells[0][0], [(name,) for name in cells[0][1]]
        for own, names in cells[1:]:
            pairs, codes = np.unique(codes.astype(np.int64) * len(names) + own, return_inverse=True)
            keys = [(*keys[pair // len(names)], names[pair % len(names)]) for pair in pairs.tolist()]
    named = [key for key in map(parser.key, keys) if key is not None]
    if len(named) < len(keys):
        return None
    times_s = numbers[time.index] if time and time.scale else np.zeros(len(lines))
    if time and not time.scale:
        stamps = columns[time.index]
        if time.date_index is not None:
            stamps = compute.binary_join_element_wise(columns[time.date_index], stamps, " ")
        widths = np.from_dlpack(compute.binary_length(stamps))
        if widths.min() < widths.max():
            # Go and Python leave out the zeros at the end of a fraction.
            stamps = compute.replace_substring_regex(stamps, r"(\d:\d\d:\d\d)[.,:]?(\d*)", r"\1.\2" + "0" * 9)
            stamps = compute.replace_substring_regex(stamps, r"(:\d\d\.\d{9})\d*", r"\1")
            widths = np.from_dlpack(compute.binary_length(stamps))
        if not 0 < widths.min() == widths.max() < 80:
            return None
        times_s = parser.clock.seconds_of(
            np.frombuffer(stamps.buffers()[2], np.uint8, widths.sum()).reshape(-1, widths[0])
        )
    return Rows(_samples(parser, numbers), times_s, lines, codes, named) if np.isfinite(times_s).all() else None


def _samples(parser: RowParser, numbers: dict[int, Doubles]) -> Doubles:
    columns = [numbers[index] for index, _ in parser.layout.columns]
    return np.stack(columns).T if columns[1:] else np.require(columns[0], np.float64, "W")[:, None]


def _numbers(parser: RowParser, column: Any, unit: Unit) -> NDArray[np.float64]:
    """Raises ValueError for a cell that is neither a number nor a word for a missing one."""
    if column.type == pa.string() and unit.scale == 1 and parser.grid.marks != ",":
        with suppress(ValueError):
            column = compute.ascii_trim(column, " " + unit.symbol * (len(unit.symbol) == 1)).cast(pa.float64())
    if column.type == pa.float64():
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
    encoded = column.dictionary_encode()
    return np.from_dlpack(encoded.indices), [cell.strip().strip('"') for cell in encoded.dictionary.to_pylist()]
