"""NumPy's .npy: on its own or with a JSON sidecar."""

import io
import math
import warnings
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from powersig.errors import InputError
from powersig.formats.arrays import MAX_LANES, Array, stored_arrays, traces_from_arrays
from powersig.formats.atomic import first_bytes
from powersig.formats.description import FORMAT, Description, described_trace, load_json
from powersig.formats.facts import count_warnings
from powersig.formats.faults import damaged, library_reading
from powersig.formats.stored import Stored
from powersig.trace import Note, ReadOptions, Trace

CHECKED_HEAD_BYTES = 65_536
NEEDS_SIDECAR = b"#notes\n"  # a comment in the padding that ends the header, which NumPy passes over
_MAX_HEADER_BYTES = 16_384


@dataclass(frozen=True)
class Header:
    """The start of a .npy file. The values lie from `offset` to `end`."""

    shape: tuple[int, ...]
    column_major: bool
    dtype: np.dtype[Any]
    offset: int
    end: int


def read_all(path: Path, options: ReadOptions, alone: bool = False) -> list[Trace]:
    """Open a .npy file. Its rate comes from a sidecar, a time column or the user."""
    arrays, sidecar = load_arrays(path), sidecar_of(path)
    document, head = load_json(sidecar) if sidecar.is_file() else {}, first_bytes(path, CHECKED_HEAD_BYTES) or b""
    if document.get("format") != FORMAT:
        if NEEDS_SIDECAR in head[:128]:
            cause = f"has lost its sidecar {sidecar.name}, whose notes limit what it can show"
            raise InputError(path, cause, "Keep the two files together")
        return traces_from_arrays(path, "npy", arrays, options, alone, [(k, str(v)) for k, v in document.items()])
    own, last, times = Description.parse(sidecar, document), arrays[-1], arrays[0].read if arrays[1:] else None
    if zlib.crc32(head) != own.head_crc32:
        cause = f"does not match its sidecar {sidecar.name}, so it was changed or cut short"
        raise InputError(path, cause, "Write it again, or remove the sidecar and give --rate")
    return [described_trace(path, "npy", own, options, length=last.length, samples=last.read, times=times)]


def sidecar_of(path: Path) -> Path:
    """Name the JSON file that describes a .npy file."""
    return path.with_name(path.name + ".json")


def load_arrays(path: Path) -> list[Array]:
    """List the channels of a .npy file, with a note if it is not as long as it says."""
    with path.open("rb") as stream:
        header = read_header(path, stream)
    shape, notes = header.shape, tuple[Note, ...]()
    if (spare := path.stat().st_size - header.end) > 0:
        detail = f"{spare:,} bytes follow the array and are not read; was np.save called more than once?"
        notes = (Note("lost-samples", detail),)
    elif spare < 0:
        if len(shape) != 1:
            raise damaged(path, f"is cut short by {-spare:,} bytes")
        shape = (shape[0] + spare // header.dtype.itemsize,)
        notes = count_warnings(stated=header.shape[0], found=shape[0])
    arrays = header_arrays("", replace(header, shape=shape), Stored(path, header.offset, header.dtype, 0))
    if not arrays:
        cause = f"holds an array of shape {shape} and type {header.dtype}, which is not a recording"
        raise InputError(path, cause, f"Save real numbers, as a vector or as up to {MAX_LANES} columns")
    return [replace(array, notes=notes) for array in arrays]


def read_header(path: Path, stream: IO[bytes]) -> Header:
    """Parse a header with NumPy's own parser, which runs no code and here sees a bounded number of bytes."""
    head = io.BytesIO(stream.read(_MAX_HEADER_BYTES))
    with library_reading(path, "NumPy"), warnings.catch_warnings(action="ignore"):
        major, _ = npy_format.read_magic(head)
        parse = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
        shape, column_major, dtype = parse(head)
    if min(shape, default=0) < 0:
        raise damaged(path, "has a damaged header")
    return Header(shape, column_major, dtype, head.tell(), head.tell() + math.prod(shape) * dtype.itemsize)


def header_arrays(name: str, header: Header, whole: Stored) -> list[Array]:
    """List the channels under a header: its columns, or the fields of a record array."""
    if header.dtype.kind in "fiu":
        return stored_arrays(name, header.shape, whole, column_major=header.column_major)
    if header.dtype.hasobject or len(header.shape) != 1 or not 0 < header.dtype.itemsize <= 8 * MAX_LANES:
        return []
    records = replace(whole, length=header.shape[0])

    def field_array(field: str, dtype: np.dtype[Any]) -> Array:
        # Dates and durations are read as counts of nanoseconds.
        steps = (f"{dtype.kind}8[ns]", np.dtype(np.int64)) if dtype.kind in "Mm" else (dtype, dtype)

        def values(first: int) -> Iterator[NDArray[Any]]:
            return ((rows[field] if field else rows).astype(steps[0]).view(steps[1]) for rows in records(first))

        pairs = (("unit", "ns"),) * (dtype.kind in "Mm")
        return Array(f"{name}/{field}".strip("/"), records.length, values, pairs, is_local=dtype.kind == "M")

    types = {field: header.dtype[field] for field in header.dtype.names or ()} or {"": header.dtype}
    return [field_array(field, dtype) for field, dtype in types.items() if dtype.kind in "fiuMm" and records.length]
