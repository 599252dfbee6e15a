"""NumPy's files: .npy, alone or with a JSON sidecar, the archive .npz, and SideCapture stores.

A store has `channels/<name>/<shard>/<capture>.npy`, described by `records/<shard>/<capture>.json`.
"""

import io
import math
import os
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Annotated, Any

import numpy as np
from msgspec import Meta
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from powersig.errors import InputError
from powersig.formats import files
from powersig.formats.binary import reads
from powersig.formats.binary.arrays import Array, stored_arrays, traces_from_arrays
from powersig.formats.channels import Channel, choose_channels
from powersig.formats.description import DESCRIPTION_MEMBER, FORMAT, Description, checked, described_trace, load_json
from powersig.formats.facts import count_warnings
from powersig.formats.files import check_expansion, damaged, excerpt, first_bytes, library_reading, reading
from powersig.formats.streams import Stored
from powersig.trace import Note, ReadOptions, Trace

CHECKED_HEAD_BYTES = 65_536
NEEDS_SIDECAR = b"#notes\n"  # a comment in the padding that ends the header, which NumPy passes over
_MAX_HEADER_BYTES = 16_384


@dataclass(frozen=True)
class NpyHeader:
    """The start of a .npy file. The values lie from `offset` to `end`."""

    shape: tuple[int, ...]
    column_major: bool
    dtype: np.dtype[Any]
    offset: int
    end: int


@reads("npy", rb"\x93NUMPY")
def read_npy(path: Path, options: ReadOptions, alone: bool) -> list[Trace]:
    """Open a .npy file. Its rate comes from a sidecar, a time column or the user."""
    arrays, sidecar = _load_arrays(path), sidecar_of(path)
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


def _load_arrays(path: Path) -> list[Array]:
    """List the channels of a .npy file, with a note if it is not as long as it says."""
    with path.open("rb") as stream:
        header = _read_header(path, stream)
    shape, notes = header.shape, tuple[Note, ...]()
    if (spare := path.stat().st_size - header.end) > 0:
        detail = f"{spare:,} bytes follow the array and are not read; was np.save called more than once?"
        notes = (Note("lost-samples", detail),)
    elif spare < 0:
        if len(shape) != 1:
            raise damaged(path, f"is cut short by {-spare:,} bytes")
        shape = (shape[0] + spare // header.dtype.itemsize,)
        notes = count_warnings(stated=header.shape[0], found=shape[0])
    arrays = _header_arrays("", replace(header, shape=shape), Stored(path, header.offset, header.dtype, 0))
    if not arrays:
        cause = f"holds an array of shape {shape} and type {header.dtype}, which is not a recording"
        raise InputError(path, cause, f"Save real numbers, as a vector or as up to {files.MAX_LANES} columns")
    return [replace(array, notes=notes) for array in arrays]


def _read_header(path: Path, stream: IO[bytes]) -> NpyHeader:
    """Parse a header with NumPy's own parser, which runs no code and here sees a bounded number of bytes."""
    head = io.BytesIO(stream.read(_MAX_HEADER_BYTES))
    with library_reading(path, "NumPy"), warnings.catch_warnings(action="ignore"):
        major, _ = npy_format.read_magic(head)
        parse = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
        shape, column_major, dtype = parse(head)
    if min(shape, default=0) < 0:
        raise damaged(path, "has a damaged header")
    return NpyHeader(shape, column_major, dtype, head.tell(), head.tell() + math.prod(shape) * dtype.itemsize)


def _header_arrays(name: str, header: NpyHeader, whole: Stored) -> list[Array]:
    """List the channels under a header: its columns, or the fields of a record array."""
    if header.dtype.kind in "fiu":
        return stored_arrays(name, header.shape, whole, column_major=header.column_major)
    if header.dtype.hasobject or len(header.shape) != 1 or not 0 < header.dtype.itemsize <= 8 * files.MAX_LANES:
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


@reads("npz", rb"PK\x03\x04")
def read_npz(path: Path, options: ReadOptions, alone: bool) -> list[Trace]:
    """Open an archive of arrays, streamed member by member. Pickled members are passed over, never loaded."""
    arrays: list[Array] = []
    pairs, content = [], None
    with library_reading(path, "zip"), zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        if not 0 < len(members) <= files.MAX_ARRAYS:
            cause = f"is a zip archive or a workbook with {len(members):,} NumPy arrays in it"
            raise InputError(path, cause, "Unpack it, or save the recording as CSV")
        check_expansion(path, packed_bytes=path.stat().st_size, unpacked_bytes=sum(m.file_size for m in members))
        for member in members:
            name = member.filename.removesuffix(".npy")
            with archive.open(member) as stream:
                header = _read_header(path, stream)
                if header.dtype.kind in "US" and math.prod(header.shape) == 1:
                    stream.seek(header.offset)
                    text = stream.read(400).decode("utf-32-le" if header.dtype.kind == "U" else "latin-1", "replace")
                    pairs.append((name, text.rstrip("\0")))
            if not header.dtype.hasobject and header.end != member.file_size:
                raise damaged(path, f"has an array, {excerpt(name)}, that is not as long as it says")
            whole = Stored(path, header.offset, header.dtype, 0, opener=partial(_opened, path, member.filename))
            arrays += _header_arrays(name, header, whole)
        if DESCRIPTION_MEMBER in archive.namelist():
            with archive.open(DESCRIPTION_MEMBER) as stream:
                content = stream.read(files.MAX_METADATA_BYTES + 1)
    if content is None:
        return traces_from_arrays(path, "npz", arrays, options, alone, pairs)
    own, named = Description.parse(path, content), {array.name: array for array in arrays}
    if not (samples := named.get("samples")):
        raise damaged(path, "has lost its samples")
    times = named["time_s"].read if "time_s" in named else None
    return [described_trace(path, "npz", own, options, length=samples.length, samples=samples.read, times=times)]


@contextmanager
def _opened(path: Path, member: str) -> Iterator[IO[bytes]]:
    with library_reading(path, "zip"), zipfile.ZipFile(path) as archive, archive.open(member) as stream:
        yield stream


@dataclass(frozen=True)
class StoredCapture:
    """One capture of a store. `path` is the .npy file of its primary channel."""

    path: Path
    store: Path
    index: int


@dataclass(frozen=True)
class CaptureRecord:
    """The parts of a capture's record that are read."""

    channels: Annotated[dict[str, Any], Meta(min_length=1)]
    primary_channel: Any = None
    health: Any = None


def find_captures(folder: str | os.PathLike[str]) -> list[StoredCapture]:
    """List every capture of every store at or below a folder, sorted by store and index.

    A store is known by its `channels` folder, since a partial download may lack the manifest and the records.
    A capture with a record and no samples is listed too, so that opening it reports the loss.
    """
    captures: list[StoredCapture] = []
    seen = set()
    with reading(Path(folder)):
        for parent, folders, _ in os.walk(folder, followlinks=True):
            real = os.path.realpath(parent)
            found = _store_captures(Path(parent)) if "channels" in folders and real not in seen else []
            if found or real in seen:
                folders.clear()
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            seen.add(real)
            captures += found
    return sorted(captures, key=lambda capture: (capture.store, capture.index, capture.path))


def record_of(path: Path) -> Path | None:
    """Find the record of a .npy file that lies in a store. Links are not resolved: a download cache is made of them."""
    parents = Path(os.path.abspath(path)).parents  # noqa: PTH100
    if len(parents) < 4 or parents[2].name != "channels":
        return None
    record = parents[3] / "records" / parents[0].name / f"{path.stem}.json"
    return record if record.is_file() else None


def _store_captures(store: Path) -> list[StoredCapture]:
    records = sorted((store / "records").glob("*/capture_*.json"))
    channel = _primary_channel(store, records)
    paths = set((store / "channels" / channel).glob("*/capture_*.npy"))
    paths |= {store / "channels" / channel / record.parent.name / f"{record.stem}.npy" for record in records}
    numbered = ((path, path.stem.removeprefix("capture_")) for path in paths)
    return [StoredCapture(path, store, int(number)) for path, number in numbered if number.isdecimal()]


def _primary_channel(store: Path, records: list[Path]) -> str:
    names = sorted(folder.name for folder in (store / "channels").iterdir() if folder.is_dir())
    for record in records if len(names) > 1 else ():
        with suppress(InputError):  # one damaged record must not hide the store; opening that capture reports it
            if (name := checked(record, load_json(record), CaptureRecord).primary_channel) in names:
                return str(name)
    return names[0] if names and "power" not in names else "power"


@dataclass(frozen=True)
class _RecordedChannel:
    """What a record says of one channel."""

    sample_rate_hz: float | str | None = None
    unit: str | None = None
    shape: tuple[int, ...] | None = None


def read_capture(path: Path, options: ReadOptions, alone: bool) -> list[Trace]:
    """Open a .npy file with its record if it has one, or a folder's first capture. Captures are never joined."""
    if not path.is_dir():
        return [_capture(path, options)]
    if not (captures := find_captures(path)):
        raise InputError(path, "is a folder with no SideCapture store in it", "Name a recording")
    first = captures[0].path.relative_to(path)
    detail = f"holds {len(captures)} captures; reading only the first, {first}. Name another by its file"
    return [_capture(path / first, options).noting(*[Note("trimmed", detail)] * (len(captures) > 1))]


def _capture(path: Path, options: ReadOptions) -> Trace:
    if (record_path := record_of(path)) is None:
        return read_npy(path, options, True)[0]
    record, name = checked(record_path, load_json(record_path), CaptureRecord), path.absolute().parents[1].name
    names = tuple(record.channels)
    if options.channel is not None:
        name = names[choose_channels(path, [Channel(name) for name in names], options.channel)[0][0]]
        # Built from the layout, not from the record's own path, which could point anywhere.
        path = record_path.parents[2] / "channels" / Path(name).name / record_path.parent.name / path.name
    entry, arrays = checked(record_path, record.channels.get(name), _RecordedChannel), _load_arrays(path)
    pairs = [("rate", str(entry.sample_rate_hz)), ("unit", entry.unit or "")]
    trace = traces_from_arrays(path, "sidecapture", arrays, replace(options, channel=None), True, pairs)[0]
    if entry.shape and not arrays[0].notes:
        trace = trace.noting(*count_warnings(stated=max(entry.shape), found=arrays[0].length))
    if isinstance(record.health, dict) and record.health.get("ok") is False:
        issues = excerpt(str(record.health.get("issues")), 200)
        trace = trace.noting(f"SideCapture marked this capture as unhealthy: {issues}")
    return replace(trace, channel=name, channels=names)
