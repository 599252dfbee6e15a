"""Parse large chunks of regular lines with Arrow. Whatever is in doubt is left to `rows`.

Arrow, unlike pandas, refuses a line that has too few cells or too many. Its arrays reach NumPy by DLPack, since
`to_numpy` would import pandas.
"""

from contextlib import suppress
from itertools import compress
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import compute, csv

from powersig.formats.text.dialect import COLON, SPACES
from powersig.formats.text.rows import RowParser, Rows
from powersig.formats.units import Unit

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
                csv.ConvertOptions(column_types=types, null_values=[], decimal_point=mark, include_columns=list(types)),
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
    samples = np.stack([numbers[index] for index, _ in layout.columns], axis=1)
    return Rows(samples, times_s, lines, codes, named) if np.isfinite(times_s).all() else None


def _numbers(parser: RowParser, column: Any, unit: Unit) -> NDArray[np.float64]:
    """Raises ValueError for a cell that is neither a number nor a word for a missing one."""
    if column.type == pa.string() and unit.scale == 1 and parser.grid.marks != ",":
        with suppress(ValueError):
            column = compute.ascii_trim(column, " " + unit.symbol * (len(unit.symbol) == 1)).cast(pa.float64())
    if column.type == pa.float64():
        with np.errstate(over="ignore"):
            return np.asarray(np.from_dlpack(column), np.float64) * unit.scale
    codes, cells = _distinct(column)
    values = [parser.value(cell, unit) for cell in cells]
    if None in values or ("" in cells and not parser.layout.time):
        raise ValueError("not a column of numbers")
    return np.array(values, np.float64).take(codes)


def _distinct(column: Any) -> tuple[NDArray[Any], list[str]]:
    """Give each row's place among a column's distinct cells, and those."""
    encoded = column.dictionary_encode()
    return np.from_dlpack(encoded.indices), [cell.strip().strip('"') for cell in encoded.dictionary.to_pylist()]
