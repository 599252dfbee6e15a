"""The recordings that powersig writes: the versioned description in each, the trace it restores, and the writers."""

import io
import json
import math
import os
import re
import struct
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, fields, replace
from datetime import datetime, timedelta
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self
from urllib.parse import quote, unquote_to_bytes

import msgspec
import numpy as np
from numpy.lib import format as npy_format

from powersig.errors import InputError
from powersig.formats.channels import Channel, choose_channels
from powersig.formats.document import checked, load_json
from powersig.formats.facts import count_warnings, parse_unit, settle_rate
from powersig.formats.files import atomic_write, csv_target, damaged, listing, max_unpacked_bytes
from powersig.formats.kinds import CONVERTED, SIMULATED
from powersig.formats.migrations import migrate_description
from powersig.formats.streams import Reader, Spool, as_floats, even_blocks
from powersig.trace import Block, Coupling, Evidence, Identity, Note, ReadOptions, Sensor, Trace

FORMAT = "powersig-trace"
VERSION = 2
# Where each format keeps it: a member of .npz, a chunk of WAV, and comment lines of CSV.
DESCRIPTION_MEMBER, DESCRIPTION_CHUNK, MARK = "powersig.json", b"psig", f"# {FORMAT} "
CHECKED_HEAD_BYTES = 65_536
NEEDS_SIDECAR = b"#notes\n"  # a comment in the padding that ends the header of .npy, which NumPy passes over
FLOAT_TAG = 3  # of WAV
_Positive = Annotated[float, msgspec.Meta(gt=0, le=sys.float_info.max)]
_LINE_CHARACTERS = 30_000  # a spreadsheet's cell holds 32,767
_LINE = re.compile(rf'"?{MARK}([\w%.~{{}}:\[\]-]+)')
_CSV_ROWS = 16_384


@dataclass(frozen=True, kw_only=True)
class About:
    """The fields of a trace that every stored form of it keeps. On their own they open a .psrec file."""

    format: ClassVar[str] = "powersig-recording"
    rate_hz: _Positive
    unit: str
    channel: str
    sensor: Sensor
    coupling: Coupling
    evidence: Evidence
    origin: str
    warnings: tuple[str, ...]
    notes: tuple[Note, ...]
    started: str | None = None
    device: str = ""
    identity: Identity | None = None

    @classmethod
    def of(cls, trace: Trace, **more: Any) -> Self:
        shared = {field.name: getattr(trace, field.name) for field in fields(About)}
        shared.update(more, rate_hz=float(trace.rate_hz))
        return cls(**shared)

    @classmethod
    def parse(cls, path: Path, stored: bytes | dict[str, Any]) -> Self:
        """Check the JSON that a file holds, which may be damaged, or from an earlier or a newer powersig."""
        document = migrate_description(load_json(path, stored) if isinstance(stored, bytes) else stored)
        version = document.get("version")
        if isinstance(version, int) and version > VERSION:
            cause = f"was written by a newer powersig ({cls.format} version {version}; this one reads up to {VERSION})"
            raise InputError(path, cause, "Upgrade powersig")
        if document.get("format") != cls.format or version not in (1, 2) or "notes" not in document:
            raise damaged(path, "has a damaged powersig description")
        return checked(path, document, cls)

    def __post_init__(self) -> None:
        if self.started is not None:
            datetime.fromisoformat(self.started)

    def to_json(self, **more: Any) -> bytes:
        """Serialise. Only a file with notes needs version 2, which a powersig that would lose them refuses."""
        return json.dumps({"format": self.format, "version": 2 if self.notes else 1, **asdict(self), **more}).encode()

    def trace(self, path: Path, kind: str, options: ReadOptions, read: Callable[[float], Iterable[Block]]) -> Trace:
        if options.channel not in (None, self.device):
            choose_channels(path, [Channel(self.channel)], options.channel)
        _, remarks = settle_rate(path, found_hz=self.rate_hz, given_hz=options.rate_hz)
        shared = {field.name: getattr(self, field.name) for field in fields(About)}
        return Trace(str(path), kind, read=read, channels=(self.channel,), **shared).noting(*remarks)


@dataclass(frozen=True, kw_only=True)
class Description(About):
    """Everything about a whole trace but its samples. `segments` holds each one's first index and start time.

    `scale` turns stored values into the unit. `head_crc32` ties a sidecar to the start of its file.
    """

    format: ClassVar[str] = FORMAT
    samples: int
    segments: tuple[tuple[int, float], ...]
    uneven: bool
    scale: _Positive = 1.0
    head_crc32: int | None = None

    @property
    def kind(self) -> str:
        """Only a file of this kind gives way to it, so a simulation never replaces a measurement."""
        return CONVERTED if self.evidence == "measured" else SIMULATED

    def restore(
        self, path: Path, kind: str, options: ReadOptions, samples: Reader, times: Reader | None, length: int
    ) -> Trace:
        """Make the trace of a file that holds `length` samples. `times` must come in the same pieces as those."""
        is_ordered = all(a[0] < b[0] and a[1] <= b[1] < math.inf for a, b in pairwise(self.segments))
        if self.segments[:1] != ((0, 0.0),) or not is_ordered or (self.uneven and times is None):
            raise damaged(path, "has damaged or lost times")
        floats: Reader = lambda first: (as_floats(values, self.scale) for values in samples(first))  # noqa: E731
        read = partial(even_blocks, floats, self.rate_hz, self.segments)
        if self.uneven and times:
            read = partial(self._timed_blocks, path, floats, times)
        return self.trace(path, kind, options, read).noting(*count_warnings(stated=self.samples, found=length))

    def _timed_blocks(self, path: Path, samples: Reader, times: Reader, _: float) -> Iterator[Block]:
        values, stamps = (even_blocks(read, self.rate_hz, self.segments, -1) for read in (samples, times))
        last_s = 0.0
        for block, stamped in zip(values, stamps, strict=False):
            times_s = stamped.samples
            is_ordered = last_s <= times_s[0] and (times_s[1:] >= times_s[:-1]).all() and np.isfinite(times_s[-1])
            if not is_ordered or len(times_s) != len(block.samples):
                raise damaged(path, "has damaged time stamps")
            last_s = float(times_s[-1])
            yield Block(block.samples, float(times_s[0]), block.segment, times_s)


@dataclass(frozen=True)
class DeviceList:
    """Describes an archive of several traces. Each lies in the folder of its number, and began at its offset."""

    offsets_s: Annotated[list[Annotated[float, msgspec.Meta(ge=0, le=1e15)]], msgspec.Meta(min_length=1)]
    format: Literal["powersig-devices"] = "powersig-devices"
    version: Literal[1] = 1


def find_description(path: Path, lines: Sequence[str]) -> Description | None:
    """Read the description from the lines above the samples. None if powersig did not write the file."""
    encoded = "".join(match[1] for line in lines if (match := _LINE.match(line)))
    return Description.parse(path, unquote_to_bytes(encoded)) if encoded else None


def sidecar_of(path: Path) -> Path:
    """Name the JSON file that describes a .npy file."""
    return path.with_name(path.name + ".json")


def write_trace(trace: Trace, path: str | os.PathLike[str]) -> Description:
    """Write the trace's samples from `start_s` to `end_s`, atomically, in the format that the suffix names.

    Times count from the first sample written. The origin is the trace's own, or else the name of its source.
    """
    return write_traces([trace], path)[0]


def write_traces(traces: Sequence[Trace], path: str | os.PathLike[str]) -> list[Description]:
    """Write the devices of one source as `write_trace` does. Only .npz holds more than one."""
    if (suffix := check_suffix(path)) != ".npz" and traces[1:]:
        cause = f"can hold only one of the {len(traces)} devices: {listing(trace.device for trace in traces)}"
        raise InputError(path, cause, "Write .npz, which keeps them all, or choose one with --channel")
    try:
        records = [_record(trace) for trace in traces]
    except OverflowError as error:
        raise InputError(traces[0].source, "has dates past the year 9999", "Check its time stamps") from error
    except OSError as error:
        cause = f"cannot be written, as a temporary file failed ({error.strerror or error})"
        raise InputError(path, cause, "Free some space, or set TMPDIR to a folder that has it") from error
    if records[1:]:
        starts_s = [trace.offset_s + float(next(trace.blocks()).start_s) for trace in traces]
        _write_archive(Path(path), records, DeviceList([each - min(starts_s) for each in starts_s]))
    else:
        _WRITERS[suffix](Path(path), *records[0])
    return [description for description, _, _ in records]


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
    samples, times = Spool(dtype=first.samples.dtype), None if first.times_s is None else Spool()
    segments, segment = list[tuple[int, float]](), None
    for block in chain([first], blocks):
        if block.segment != segment:
            segments.append((samples.length, float(block.start_s - first.start_s)))
            segment = block.segment
        if not np.can_cast(block.samples.dtype, samples.dtype):
            samples = Spool(samples(), block.samples.dtype)
        samples.append(block.samples)
        if times is not None:
            times.append(block.times(trace.rate_hz) - first.start_s)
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
    with atomic_write(sidecar_of(path), description.kind) as sidecar, atomic_write(path, description.kind) as stream:
        for data in _npy_bytes(*columns, ending=NEEDS_SIDECAR if description.notes else b"\n"):
            stream.write(data)
            head += data[: CHECKED_HEAD_BYTES - len(head)]
        sidecar.write(replace(description, head_crc32=zlib.crc32(head)).to_json() + b"\n")


def _write_npz(path: Path, description: Description, samples: Spool, times: Spool | None) -> None:
    _write_archive(path, [(description, samples, times)], None)


def _write_archive(
    path: Path, records: Sequence[tuple[Description, Spool, Spool | None]], devices: DeviceList | None
) -> None:
    texts, members = {DESCRIPTION_MEMBER: msgspec.json.encode(devices)}, dict[str, Spool]()
    for number, (description, samples, times) in enumerate(records):
        folder, rate = f"{number}/" if devices else "", Spool([np.array([description.rate_hz])])
        texts[folder + DESCRIPTION_MEMBER] = description.to_json()
        members |= {f"{folder}samples": samples, f"{folder}rate_hz": rate}
        members |= {f"{folder}time_s": times} if times else {}
    size = sum(spool.length * spool.dtype.itemsize + 128 for spool in members.values())
    with atomic_write(path, records[0][0].kind) as stream:
        for method in (zipfile.ZIP_DEFLATED, zipfile.ZIP_STORED):
            stream.seek(0)
            stream.truncate()
            # Members carry no date, so the same trace always gives the same bytes.
            with zipfile.ZipFile(stream, "w", method, compresslevel=1) as archive:
                for name, text in texts.items():
                    with archive.open(name, "w") as member:
                        member.write(text)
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
    with atomic_write(path, description.kind) as stream:
        stream.write(struct.pack("<4sI4s", b"RIFF", 4 + len(chunks) + size, b"WAVE") + chunks)
        for values in samples():
            stream.write((values.astype(np.float64) / scale).astype("<f4").tobytes())


def _write_csv(path: Path, description: Description, samples: Spool, times: Spool | None) -> None:
    # Percent-encoded JSON has no separator, quote or formula in it, and so survives a spreadsheet.
    encoded = quote(description.to_json(), safe="{}:[]")
    rate_hz, unit = description.rate_hz, parse_unit(description.unit)
    pieces = [MARK + encoded[start : start + _LINE_CHARACTERS] for start in range(0, len(encoded), _LINE_CHARACTERS)]
    name = f"value [{description.unit}]" if unit and unit.scale == 1 and unit.symbol in ("V", "A", "W") else "value"
    position, digits = 0, max(12, round(math.log10(rate_hz)) + 3)
    # Nine digits restore a float32, and the shortest form that restores a float64 is repr's.
    row = "%r,%r\n" if samples.dtype == np.float64 else "%r,%.9g\n"
    with csv_target(path, level=3, kind=description.kind) as target:
        # The first and last of these lines let other programs read the file too.
        target.write("\n".join([f"# sample rate: {rate_hz!r} Hz", *pieces, f"time_s,{name}\n"]).encode())
        for block in even_blocks(samples, rate_hz, description.segments, 0):
            count = len(block.samples)
            times_s = times.take(position, count) if times else block.start_s + np.arange(count) / rate_hz
            cells = np.column_stack([times_s.round(digits), block.samples])
            for part in np.split(cells, range(_CSV_ROWS, count, _CSV_ROWS)):
                target.write((row * len(part) % tuple(part.ravel().tolist())).encode())
            position += count


_WRITERS = {".npz": _write_npz, ".npy": _write_npy, ".wav": _write_wav, ".csv": _write_csv, ".csv.gz": _write_csv}
