"""Write a trace so that it reads back with everything that was known about it."""

import io
import math
import os
import struct
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.lib import format as npy_format

from powersig.errors import InputError
from powersig.formats.binary.npy import CHECKED_HEAD_BYTES, NEEDS_SIDECAR, sidecar_of
from powersig.formats.binary.wav import FLOAT_TAG
from powersig.formats.description import DESCRIPTION_CHUNK, DESCRIPTION_MEMBER, Description, header_lines
from powersig.formats.files import atomic_write, csv_target, max_unpacked_bytes
from powersig.formats.streams import Spool, even_blocks
from powersig.trace import Trace

_CSV_ROWS = 16_384


def write_trace(trace: Trace, path: str | os.PathLike[str]) -> Description:
    """Write the trace's samples from `start_s` to `end_s`, atomically, in the format that the suffix names.

    Times count from the first sample written. The origin is the trace's own, or else the name of its source.
    """
    writer = _WRITERS[check_suffix(path)]
    try:
        description, samples, times = _record(trace)
    except OverflowError as error:
        raise InputError(trace.source, "has dates past the year 9999", "Check its time stamps") from error
    except OSError as error:
        cause = f"cannot be written, as a temporary file failed ({error.strerror or error})"
        raise InputError(path, cause, "Free some space, or set TMPDIR to a folder that has it") from error
    writer(Path(path), description, samples, times)
    return description


def check_suffix(path: str | os.PathLike[str]) -> str:
    """Give the suffix that chooses the format, or refuse a name that has none. Cheap, so call it before long work."""
    suffix = next((suffix for suffix in _WRITERS if os.fspath(path).lower().endswith(suffix)), None)
    if suffix is None:
        raise InputError(path, "does not name a format that powersig writes", f"End it with {', '.join(_WRITERS)}")
    return suffix


def _record(trace: Trace) -> tuple[Description, Spool, Spool | None]:
    """Stream a trace once, so that its length and gaps are known before any header is written."""
    blocks = trace.blocks()
    first = next(blocks, None)
    if first is None:
        raise InputError(trace.source, "has no samples to write", "Check --start and --end")
    samples, times = Spool(first.samples.dtype), None if first.times_s is None else Spool()
    segments, segment = list[tuple[int, float]](), None
    for block in chain([first], blocks):
        if block.segment != segment:
            segments.append((samples.length, float(block.start_s - first.start_s)))
            segment = block.segment
        if not np.can_cast(block.samples.dtype, samples.dtype):
            narrow, samples = samples, Spool(block.samples.dtype)
            for values in narrow():
                samples.append(values)
        samples.append(block.samples)
        if times is not None:
            even_s = block.start_s + np.arange(len(block.samples)) / trace.rate_hz
            times.append((even_s if block.times_s is None else block.times_s) - first.start_s)
    # The copy's clock starts at its own first sample.
    shift_s, origin = float(first.start_s), trace.origin or Path(trace.source).name
    notes = tuple(replace(each, start_s=each.start_s and max(each.start_s - shift_s, 0.0)) for each in trace.notes)
    if trace.started and shift_s:
        trace = replace(trace, started=(datetime.fromisoformat(trace.started) + timedelta(seconds=shift_s)).isoformat())
    layout = {"samples": samples.length, "segments": tuple(segments), "uneven": times is not None}
    return Description.of(trace, origin=origin, notes=notes, **layout), samples, times


def _npy_bytes(*columns: Spool, ending: bytes = b"\n") -> Iterator[bytes]:
    dtype, header = np.result_type(*(column.dtype for column in columns)), io.BytesIO()
    shape = (columns[0].length, len(columns)) if columns[1:] else (columns[0].length,)
    npy_format.write_array_header_1_0(header, {"descr": dtype.str, "fortran_order": len(shape) > 1, "shape": shape})
    yield header.getvalue()[: -len(ending)] + ending
    for column in columns:
        for values in column():
            yield values.astype(dtype, copy=False).tobytes()


def _write_npy(path: Path, description: Description, samples: Spool, times: Spool | None) -> None:
    columns = [times, samples] if times else [samples]
    if times and samples.length < 3:
        raise InputError(path, "cannot hold an uneven recording of under three samples", "Write .npz instead")
    head = b""
    with atomic_write(sidecar_of(path)) as sidecar, atomic_write(path) as stream:
        for data in _npy_bytes(*columns, ending=NEEDS_SIDECAR if description.notes else b"\n"):
            stream.write(data)
            head += data[: CHECKED_HEAD_BYTES - len(head)]
        sidecar.write(replace(description, head_crc32=zlib.crc32(head)).to_json() + b"\n")


def _write_npz(path: Path, description: Description, samples: Spool, times: Spool | None) -> None:
    rate = Spool()
    rate.append(np.array([description.rate_hz]))
    members = {"samples": samples, "rate_hz": rate} | ({"time_s": times} if times else {})
    size = sum(spool.length * spool.dtype.itemsize + 128 for spool in members.values())
    with atomic_write(path) as stream:
        for method in (zipfile.ZIP_DEFLATED, zipfile.ZIP_STORED):
            stream.seek(0)
            stream.truncate()
            # Members carry no date, so the same trace always gives the same bytes.
            with zipfile.ZipFile(stream, "w", method, compresslevel=1) as archive:
                with archive.open(DESCRIPTION_MEMBER, "w") as member:
                    member.write(description.to_json())
                for name, spool in members.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        member.writelines(_npy_bytes(spool))
            # A long flat recording packs so well that the reader would take it for a bomb.
            if size <= max_unpacked_bytes(stream.tell()):
                return


def _write_wav(path: Path, description: Description, samples: Spool, times: Spool | None) -> None:
    if description.uneven:
        raise InputError(path, "cannot hold unevenly spaced samples", "Write .npz or .csv, or resample first")
    # Players expect values up to 1. A power of two gets there without changing a digit.
    peak = max(float(np.abs(values[np.isfinite(values)]).max(initial=0)) for values in samples())
    scale = math.ldexp(1.0, min(math.frexp(peak)[1], 1023))
    text = replace(description, scale=scale).to_json()
    text += b" " * (len(text) % 2)
    rate_hz, size = max(round(description.rate_hz), 1), 4 * description.samples
    if max(size + len(text) + 64, 4 * rate_hz) >= 2**32:
        raise InputError(path, "would be too long or too fast for WAV", "Write .npz, or a shorter or slower copy")
    chunks = struct.pack("<4sIHHIIHHH", b"fmt ", 18, FLOAT_TAG, 1, rate_hz, 4 * rate_hz, 4, 32, 0)
    chunks += struct.pack("<4sII", b"fact", 4, description.samples)
    chunks += struct.pack("<4sI", DESCRIPTION_CHUNK, len(text)) + text + struct.pack("<4sI", b"data", size)
    with atomic_write(path) as stream:
        stream.write(struct.pack("<4sI4s", b"RIFF", 4 + len(chunks) + size, b"WAVE") + chunks)
        for values in samples():
            stream.write((values.astype(np.float64) / scale).astype("<f4").tobytes())


def _write_csv(path: Path, description: Description, samples: Spool, times: Spool | None) -> None:
    position, digits = 0, max(12, round(math.log10(description.rate_hz)) + 3)
    # Nine digits restore a float32, and the shortest form that restores a float64 is repr's.
    row = "%r,%r\n" if samples.dtype == np.float64 else "%r,%.9g\n"
    with csv_target(path, level=3) as target:
        target.write("".join(f"{line}\n" for line in header_lines(description)).encode())
        for block in even_blocks(samples, description.rate_hz, description.segments, 0):
            count = len(block.samples)
            even_s = block.start_s + np.arange(count) / description.rate_hz
            times_s = times.take(position, count) if times else even_s
            cells = np.column_stack([times_s.round(digits), block.samples])
            for start in range(0, count, _CSV_ROWS):
                part = cells[start : start + _CSV_ROWS]
                target.write((row * len(part) % tuple(part.ravel().tolist())).encode())
            position += count


_WRITERS = {".npz": _write_npz, ".npy": _write_npy, ".wav": _write_wav, ".csv": _write_csv, ".csv.gz": _write_csv}
