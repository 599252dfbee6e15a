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
from msgspec import Meta, Struct
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from powersig.errors import InputError
from powersig.formats import files, own
from powersig.formats.binary import reads
from powersig.formats.binary.arrays import Array, Stored, stored_arrays, traces_from_arrays
from powersig.formats.channels import Channel, choose_channels, left_out
from powersig.formats.document import checked, load_json
from powersig.formats.facts import count_warnings
from powersig.formats.files import check_expansion, damaged, excerpt, first_bytes, library_reading, reading
from powersig.trace import Note, ReadOptions, Trace, device_name

_MAX_HEADER_BYTES = 16_384


@reads("npy", rb"\x93NUMPY")
def read_npy(path: Path, options: ReadOptions, alone: bool) -> list[Trace]:
    """Open a .npy file. Its rate comes from a sidecar, a time column or the user."""
    arrays, sidecar = _load_arrays(path), own.sidecar_of(path)
    document, head = load_json(sidecar) if sidecar.is_file() else {}, first_bytes(path, own.CHECKED_HEAD_BYTES) or b""
    if document.get("format") != own.FORMAT:
        if own.NEEDS_SIDECAR in head[:128]:
            cause = f"has lost its sidecar {sidecar.name}, whose notes limit what it can show"
            raise InputError(path, cause, "Keep the two files together")
        return traces_from_arrays(path, "npy", arrays, options, alone, [(k, str(v)) for k, v in document.items()])
    description, times = own.Description.parse(sidecar, document), arrays[0].read if arrays[1:] else None
    if zlib.crc32(head) != description.head_crc32:
        cause = f"does not match its sidecar {sidecar.name}, so it was changed or cut short"
        raise InputError(path, cause, "Write it again, or remove the sidecar and give --rate")
    return [description.restore(path, "npy", options, arrays[-1].read, times, arrays[-1].length)]


def _load_arrays(path: Path) -> list[Array]:
    """List the channels of a .npy file, with a note if it is not as long as it says."""
    with path.open("rb") as stream:
        whole, shape, column_major = _read_header(path, stream)
    notes: tuple[Note, ...] = ()
    if (spare := path.stat().st_size - whole.offset - whole.length * whole.dtype.itemsize) > 0:
        detail = f"{spare:,} bytes follow the array and are not read; was np.save called more than once?"
        notes = (Note("lost-samples", detail),)
    elif spare < 0:
        if len(shape) != 1:
            raise damaged(path, f"is cut short by {-spare:,} bytes")
        shape = (shape[0] + spare // whole.dtype.itemsize,)
        notes = count_warnings(stated=whole.length, found=shape[0])
    if not (arrays := _channels("", whole, shape, column_major)):
        cause = f"holds an array of shape {shape} and type {whole.dtype}, which is not a recording"
        raise InputError(path, cause, f"Save real numbers, as a vector or as up to {files.MAX_LANES} columns")
    return [replace(array, notes=notes) for array in arrays]


def _read_header(path: Path, stream: IO[bytes]) -> tuple[Stored, tuple[int, ...], bool]:
    """Give the values, their shape, and whether they go by columns. NumPy's parser runs no code, and sees few bytes."""
    head = io.BytesIO(stream.read(_MAX_HEADER_BYTES))
    with library_reading(path, "NumPy"), warnings.catch_warnings(action="ignore"):
        major, _ = npy_format.read_magic(head)
        parse = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
        shape, column_major, dtype = parse(head)
    if min(shape, default=0) < 0:
        raise damaged(path, "has a damaged header")
    return Stored(path, head.tell(), dtype, math.prod(shape)), shape, column_major


def _channels(name: str, whole: Stored, shape: tuple[int, ...], column_major: bool) -> list[Array]:
    """List the columns of an array, or the fields of a record array."""
    if whole.dtype.kind in "fiu":
        return stored_arrays(name, shape, whole, column_major=column_major)
    if whole.dtype.hasobject or len(shape) != 1 or not 0 < whole.dtype.itemsize <= 8 * files.MAX_LANES:
        return []
    records = replace(whole, length=shape[0])

    def field_array(field: str, dtype: np.dtype[Any]) -> Array:
        # Dates and durations are read as counts of nanoseconds.
        steps = (f"{dtype.kind}8[ns]", np.dtype(np.int64)) if dtype.kind in "Mm" else (dtype, dtype)

        def values(first: int) -> Iterator[NDArray[Any]]:
            return ((rows[field] if field else rows).astype(steps[0]).view(steps[1]) for rows in records(first))

        pairs = (("unit", "ns"),) * (dtype.kind in "Mm")
        return Array(f"{name}/{field}".strip("/"), records.length, values, pairs, is_local=dtype.kind == "M")

    types = {field: whole.dtype[field] for field in whole.dtype.names or ()} or {"": whole.dtype}
    return [field_array(field, dtype) for field, dtype in types.items() if dtype.kind in "fiuMm" and records.length]


@reads("npz", rb"PK\x03\x04")
def read_npz(path: Path, options: ReadOptions, alone: bool) -> list[Trace]:
    """Open an archive of arrays, streamed member by member. Pickled members are passed over, never loaded."""
    arrays: list[Array] = []
    pairs = []
    with library_reading(path, "zip"), zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        if not 0 < len(members) <= files.MAX_ARRAYS:
            cause = f"is a zip archive or a workbook with {len(members):,} NumPy arrays in it"
            raise InputError(path, cause, "Unpack it, or save the recording as CSV")
        check_expansion(path, packed_bytes=path.stat().st_size, unpacked_bytes=sum(m.file_size for m in members))
        for member in members:
            name = member.filename.removesuffix(".npy")
            with archive.open(member) as stream:
                whole, shape, column_major = _read_header(path, stream)
                if whole.dtype.kind in "US" and whole.length == 1:
                    stream.seek(whole.offset)
                    text = stream.read(400).decode("utf-32-le" if whole.dtype.kind == "U" else "latin-1", "replace")
                    pairs.append((name, text.rstrip("\0")))
            if not whole.dtype.hasobject and whole.offset + whole.length * whole.dtype.itemsize != member.file_size:
                raise damaged(path, f"has an array, {excerpt(name)}, that is not as long as it says")
            whole = replace(whole, opener=partial(_opened, path, member.filename))
            arrays += _channels(name, whole, shape, column_major)
        is_own = own.DESCRIPTION_MEMBER in archive.namelist()
    if not is_own:
        return traces_from_arrays(path, "npz", arrays, options, alone, pairs)
    named = {array.name: array for array in arrays}
    if "offsets_s" not in (document := _description(path, "")):
        return [_restored(path, named, "", options)]
    traces = [
        replace(_restored(path, named, f"{number}/", replace(options, channel=None)), offset_s=offset_s)
        for number, offset_s in enumerate(checked(path, document, own.DeviceList).offsets_s)
    ]
    if options.channel is None and not alone:
        return traces
    devices, wanted = [trace.device for trace in traces], options.channel or traces[0].device
    spelled = {trace.channel: trace.device for trace in traces}.get(wanted, device_name(wanted))
    chosen = traces[choose_channels(path, [Channel(name) for name in devices], spelled)[0][0]]
    return [chosen.noting(*left_out([name for name in devices if name != chosen.device]))]


def _description(path: Path, folder: str) -> dict[str, Any]:
    with _opened(path, folder + own.DESCRIPTION_MEMBER) as stream:
        return load_json(path, stream.read(files.MAX_METADATA_BYTES + 1))


def _restored(path: Path, named: dict[str, Array], folder: str, options: ReadOptions) -> Trace:
    description = own.Description.parse(path, _description(path, folder))
    if not (samples := named.get(f"{folder}samples")):
        raise damaged(path, "has lost its samples")
    times = named.get(f"{folder}time_s")
    return description.restore(path, "npz", options, samples.read, times.read if times else None, samples.length)


@contextmanager
def _opened(path: Path, member: str) -> Iterator[IO[bytes]]:
    with library_reading(path, "zip"), zipfile.ZipFile(path) as archive, archive.open(member) as stream:
        yield stream


@dataclass(frozen=True, order=True)
class StoredCapture:
    """One capture of a store. `path` is the .npy file of its primary channel."""

    store: Path
    index: int
    path: Path


class CaptureRecord(Struct):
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
    return sorted(captures)


def record_of(path: Path) -> Path | None:
    """Find the record of a .npy file that lies in a store. Links are not resolved: a download cache is made of them."""
    parents = Path(os.path.abspath(path)).parents  # noqa: PTH100
    if len(parents) < 4 or parents[2].name != "channels":
        return None
    record = parents[3] / "records" / parents[0].name / f"{path.stem}.json"
    return record if record.is_file() else None


def _store_captures(store: Path) -> list[StoredCapture]:
    records = sorted((store / "records").glob("*/capture_*.json"))
    names = sorted(folder.name for folder in (store / "channels").iterdir() if folder.is_dir())
    channel = names[0] if names and "power" not in names else "power"
    for record in records if len(names) > 1 else ():
        with suppress(InputError):  # one damaged record must not hide the store; opening that capture reports it
            if (name := checked(record, load_json(record), CaptureRecord).primary_channel) in names:
                channel = name
                break
    paths = set((store / "channels" / channel).glob("*/capture_*.npy"))
    paths |= {store / "channels" / channel / record.parent.name / f"{record.stem}.npy" for record in records}
    numbered = ((path, path.stem.removeprefix("capture_")) for path in paths)
    return [StoredCapture(store, int(number), path) for path, number in numbered if number.isdecimal()]


class _RecordedChannel(Struct):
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
