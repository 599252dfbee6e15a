"""NumPy's .npy: on its own or with a JSON sidecar."""

import io
import math
import warnings
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy_format

from powersig.errors import InputError
from powersig.formats.arrays import MAX_LANES, Array, stored_arrays, trace_from_arrays
from powersig.formats.description import FORMAT, described_trace, load_json, parse_description
from powersig.formats.facts import count_warnings
from powersig.formats.faults import damaged, library_reading
from powersig.formats.stored import Reader, Stored, as_floats
from powersig.trace import ReadOptions, Trace

CHECKED_HEAD_BYTES = 65_536
_MAX_HEADER_BYTES = 16_384


@dataclass(frozen=True)
class Header:
    """The start of a .npy file. The values begin at `offset`."""

    shape: tuple[int, ...]
    column_major: bool
    dtype: np.dtype[Any]
    offset: int


def read(path: Path, options: ReadOptions) -> Trace:
    """Open a .npy file. Its rate comes from a sidecar, a time column or the user."""
    arrays, notes = load_arrays(path)
    sidecar = sidecar_of(path)
    document = load_json(sidecar) if sidecar.is_file() else {}
    if document.get("format") != FORMAT:
        pairs = [(key, str(value)) for key, value in document.items()]
        return trace_from_arrays(path, "npy", arrays, options, pairs=pairs, warnings=notes)
    description = parse_description(sidecar, document)
    with path.open("rb") as stream:
        if zlib.crc32(stream.read(CHECKED_HEAD_BYTES)) != description.head_crc32:
            cause = f"does not match its sidecar {sidecar.name}, so it was changed or cut short"
            raise InputError(path, cause, "Write it again, or remove the sidecar and give --rate")
    times = arrays[0].read if len(arrays) > 1 else None
    samples = floats_of(arrays[-1].read)
    return described_trace(path, "npy", description, options, length=arrays[-1].length, samples=samples, times=times)


def sidecar_of(path: Path) -> Path:
    """Name the JSON file that describes a .npy file."""
    return path.with_name(path.name + ".json")


def floats_of(values: Reader) -> Reader:
    """Make a reader give native floats."""
    return lambda first: map(as_floats, values(first))


def load_arrays(path: Path) -> tuple[list[Array], tuple[str, ...]]:
    """List the channels of a .npy file, with a warning if it is not as long as it says."""
    with path.open("rb") as stream:
        header = read_header(path, stream)
    shape, notes = header.shape, tuple[str, ...]()
    spare_bytes = path.stat().st_size - header.offset - math.prod(shape) * header.dtype.itemsize
    if spare_bytes > 0:
        notes = (f"{spare_bytes:,} bytes follow the array and are not read; was np.save called more than once?",)
    elif spare_bytes < 0:
        if len(shape) != 1:
            raise damaged(path, f"is cut short by {-spare_bytes:,} bytes")
        shape = ((path.stat().st_size - header.offset) // header.dtype.itemsize,)
        notes = count_warnings(stated=header.shape[0], found=shape[0])
    arrays = header_arrays("", replace(header, shape=shape), Stored(path, header.offset, header.dtype, 0))
    if not arrays:
        cause = f"holds an array of shape {shape} and type {header.dtype}, which is not a recording"
        raise InputError(path, cause, f"Save real numbers, as a vector or as up to {MAX_LANES} columns")
    return arrays, notes


def read_header(path: Path, stream: IO[bytes]) -> Header:
    """Parse a header with NumPy's own parser, which runs no code and here sees a bounded number of bytes."""
    head = io.BytesIO(stream.read(_MAX_HEADER_BYTES))
    with library_reading(path, "NumPy"), warnings.catch_warnings(action="ignore"):
        major, _ = npy_format.read_magic(head)
        parse = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
        shape, column_major, dtype = parse(head)
    if min(shape, default=0) < 0:
        raise damaged(path, "has a damaged header")
    return Header(shape, column_major, dtype, head.tell())


def header_arrays(name: str, header: Header, whole: Stored) -> list[Array]:
    """List the channels under a header: its columns, or the fields of a record array."""
    if header.dtype.kind in "fiu":
        return stored_arrays(name, header.shape, whole, column_major=header.column_major)
    if header.dtype.hasobject or len(header.shape) != 1 or not 0 < header.dtype.itemsize <= 8 * MAX_LANES:
        return []
    records = replace(whole, length=header.shape[0])

    def field_reader(field: str) -> Reader:
        return lambda first: (_as_numbers(rows[field] if field else rows) for rows in records(first))

    types = {field: header.dtype[field] for field in header.dtype.names or ()} or {"": header.dtype}
    return [
        Array(f"{name}/{field}".strip("/"), records.length, field_reader(field), _time_unit(dtype))
        for field, dtype in types.items()
        if dtype.kind in "fiuMm" and records.length
    ]


def _as_numbers(values: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    if values.dtype.kind in "Mm":
        return values.astype(f"{values.dtype.kind}8[ns]").view(np.int64)
    return values.copy()


def _time_unit(dtype: np.dtype[Any]) -> tuple[tuple[str, str], ...]:
    return (("unit", "ns"),) if dtype.kind in "Mm" else ()
