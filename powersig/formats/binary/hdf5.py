"""HDF5, and MAT 7.3, which is HDF5 with a preamble. Needs the hdf5 extra."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from powersig.errors import InputError
from powersig.formats.binary import reads
from powersig.formats.binary.arrays import Array, split_lanes, traces_from_arrays
from powersig.formats.facts import simplify
from powersig.formats.files import MAX_ARRAYS, MAX_DEPTH, MAX_PIECE_BYTES, check_expansion, excerpt, library_reading
from powersig.formats.streams import BLOCK_SAMPLES
from powersig.interop import import_extra
from powersig.trace import Note, ReadOptions, Trace

# Keysight and netCDF store counts, with these attributes to turn them into the unit.
_SCALES, _OFFSETS = ("yinc", "scalefactor"), ("yorg", "addoffset")
_FILL = "fillvalue"


@reads("hdf5", rb"(.{512}|.{1024}|.{2048})?\x89HDF\r\n\x1a\n")
def read_hdf5(path: Path, options: ReadOptions, alone: bool) -> list[Trace]:
    """Open the datasets. Rate and unit may be attributes of one or of a group above it, or datasets of one value."""
    h5py = import_extra(path, "h5py", extra="hdf5")
    arrays: list[Array] = []
    pairs: list[tuple[str, str]] = []
    names: list[str] = []

    def enlist(name: str) -> None:
        names.append(name)
        if len(names) > MAX_ARRAYS or name.count("/") >= MAX_DEPTH:
            cause = f"holds more than {MAX_ARRAYS:,} objects, or groups nested more than {MAX_DEPTH} deep"
            raise InputError(path, cause, "Save the recording in a file of its own")

    with library_reading(path, "HDF5"), h5py.File(path, "r") as file:
        # Visiting follows no link to another file.
        file.visit(enlist)
        for name in names:
            dataset = file[name]
            if not isinstance(dataset, h5py.Dataset) or not dataset.size or name.startswith("#"):
                continue
            if dataset.external or dataset.is_virtual:
                raise InputError(path, f"keeps {excerpt(name)} in other files", "Save a copy that holds its own data")
            stated = _attributes(dataset)
            if dict(stated).get("MATLAB_class") == "char":
                letters = dataset[()].ravel() if dataset.size <= 100 else ()
                pairs.append((name.rpartition("/")[2], "".join(map(chr, letters))))
            elif dataset.size == 1 and dataset.dtype.kind in "SO":
                pairs.append((name.rpartition("/")[2], _text(dataset[()])))
            else:
                arrays += _arrays(path, h5py, name, dataset, stated)
    return traces_from_arrays(path, "hdf5", arrays, options, alone, pairs)


def _arrays(path: Path, h5py: Any, name: str, dataset: Any, stated: tuple[tuple[str, str], ...]) -> list[Array]:
    check_expansion(path, packed_bytes=path.stat().st_size, unpacked_bytes=dataset.nbytes)
    if math.prod(dataset.chunks or ()) * dataset.dtype.itemsize > MAX_PIECE_BYTES:
        raise InputError(path, f"has chunks of more than {MAX_PIECE_BYTES >> 30} GB", "Save it with smaller chunks")
    known = {simplify(key): value for key, value in reversed(stated)}
    is_counts = dataset.dtype.kind in "iu"
    scale = next((float(known[key]) for key in _SCALES if key in known and is_counts), 1.0)
    offset = next((float(known[key]) for key in _OFFSETS if key in known and is_counts), 0.0)
    fill = float(known[_FILL]) if _FILL in known and dataset.dtype.kind in "fiu" else None
    shape, chunk = dataset.shape, dataset.chunks
    # The library gives a fill value for whatever was set aside and never written, as when the writer died.
    is_holed = chunk and dataset.id.get_num_chunks() < np.prod(np.ceil(np.divide(shape, chunk)))
    notes = (Note("lost-samples", f"parts of {excerpt(name)} were never written"),) if is_holed else ()

    def values(column: str, axis: int, lane: int, first: int) -> Iterator[NDArray[Any]]:
        with library_reading(path, "HDF5"), h5py.File(path, "r") as file:
            source = file[name].fields(column) if column else file[name]
            for start in range(first, max(shape, default=1), BLOCK_SAMPLES):
                span = slice(start, start + BLOCK_SAMPLES)
                where = tuple(span if side == axis else min(lane, size - 1) for side, size in enumerate(shape))
                piece = np.atleast_1d(source[where])
                yield piece if fill is None else np.where(piece == fill, np.nan, piece)

    types = {column: dataset.dtype[column] for column in dataset.dtype.names or ()} or {"": dataset.dtype}
    return [
        replace(array, pairs=stated, scale=scale, offset=offset, notes=notes)
        for column, dtype in types.items()
        if dtype.kind in "fiu" and column not in ("real", "imag")
        for array in split_lanes(f"{name}/{column}".rstrip("/"), shape, partial(partial, values, column))
    ]


def _attributes(node: Any) -> tuple[tuple[str, str], ...]:
    """List the single-valued attributes of a dataset, then those of each group above it."""
    singles = [key for key in node.attrs if math.prod(node.attrs.get_id(key).shape or ()) == 1]
    own = tuple((str(key), _text(node.attrs[key])) for key in singles if node.attrs.get_id(key).dtype.kind in "fiuSO")
    return own if node.name == "/" else own + _attributes(node.parent)


def _text(value: Any) -> str:
    value = np.asarray(value).ravel().tolist()[0]
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
