"""The file that `record` writes: checksummed records that are only ever appended. docs/recording.md gives the bytes.

Whatever is whole can be read after a crash, and by another process while the file still grows.
"""

import os
import struct
import threading
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, get_args

import numpy as np

from powersig.errors import InputError
from powersig.formats.channels import Channel, choose_channel
from powersig.formats.description import load_json
from powersig.formats.facts import settle_rate
from powersig.formats.faults import damaged, reading
from powersig.formats.limits import BLOCK_SAMPLES
from powersig.formats.registry import with_options
from powersig.trace import Block, Coupling, CutShort, Evidence, ReadOptions, Sensor, Trace

FORMAT = "powersig-recording"
VERSION = 1
SUFFIX = ".psrec"
MAGIC = b"\x89PSREC\r\n"
OPENING, EVEN, TIMED, CLOSING = b"H", b"S", b"T", b"E"

_SYNC = b"\xa5PSR"
# Sync word, kind, bytes in a sample, bytes that follow, segment, start in seconds, CRC-32 of the bytes that follow.
_FIELDS = struct.Struct("<4scBxxIIdI")
_FRAME_BYTES = _FIELDS.size + 4
_MAX_PAYLOAD_BYTES = 16 * BLOCK_SAMPLES
_TAIL_BYTES = 1 << 16
_POLL_S = 0.05


@dataclass(frozen=True)
class _Frame:
    kind: bytes
    itemsize: int
    size: int
    segment: int
    start_s: float
    crc32: int

    @property
    def count(self) -> int:
        return self.size // (self.itemsize + 8 * (self.kind == TIMED))


def pack(kind: bytes, payload: bytes, *, itemsize: int = 0, segment: int = 0, start_s: float = 0.0) -> bytes:
    """Make one record."""
    fields = _FIELDS.pack(_SYNC, kind, itemsize, len(payload), segment, start_s, zlib.crc32(payload))
    return fields + zlib.crc32(fields).to_bytes(4, "little") + payload


def read_notes(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """Return the opening record, and the closing record if there is one."""
    file = Path(path)
    with reading(file), file.open("rb") as stream:
        return _opening(file, stream), _closing(file, stream)


def read(path: Path, options: ReadOptions) -> Trace:
    """Open a recording as far as it is whole."""
    opening, closing = read_notes(path)
    trace = _trace(path, opening, options, None)
    if closing is None:
        if next(iter(trace.read(0)), None) is None:
            raise InputError(path, "holds no whole block of samples", "Wait for the recorder, or record again")
        note = "has no closing record: it is still being written, or was cut short; all that is whole is read"
        return replace(trace, warnings=(*trace.warnings, CutShort(note)))
    notes = closing.get("warnings", [])
    if not isinstance(notes, list):
        raise damaged(path, "has a damaged closing record")
    return replace(trace, warnings=(*trace.warnings, *map(str, notes)))


def follow_recording(path: str | os.PathLike[str], options: ReadOptions, stop: threading.Event) -> Trace:
    """Open a recording that may still be growing. Blocks come as they are written, until it closes or `stop`."""
    return with_options(_trace(Path(path), read_notes(path)[0], options, stop), options)


def _trace(path: Path, opening: dict[str, Any], options: ReadOptions, following: threading.Event | None) -> Trace:
    channel = opening["channel"]
    choose_channel(path, [Channel(channel)], options.channel or channel)
    rate_hz, notes = settle_rate(path, found_hz=opening["rate_hz"], given_hz=options.rate_hz)
    return Trace(
        str(path),
        "psrec",
        rate_hz,
        lambda start_s: _blocks(path, rate_hz, start_s, following),
        unit=opening["unit"],
        channel=channel,
        channels=(channel,),
        sensor=opening["sensor"],
        coupling=opening["coupling"],
        evidence=opening["evidence"],
        warnings=(*opening["warnings"], *notes),
        origin=opening["origin"],
        started=started if isinstance(started := opening.get("started"), str) else None,
    )


def _frame(data: bytes) -> _Frame | None:
    if len(data) < _FRAME_BYTES or zlib.crc32(data[: _FIELDS.size]) != int.from_bytes(data[-4:], "little"):
        return None
    sync, *fields = _FIELDS.unpack_from(data)
    frame = _Frame(*fields)
    return frame if sync == _SYNC and frame.size <= _MAX_PAYLOAD_BYTES else None


def _payload(stream: BinaryIO, frame: _Frame) -> bytes | None:
    data = stream.read(frame.size)
    return data if len(data) == frame.size and zlib.crc32(data) == frame.crc32 else None


def _opening(path: Path, stream: BinaryIO) -> dict[str, Any]:
    if stream.read(len(MAGIC)) != MAGIC:
        raise InputError(path, "is not a recording that can be followed", "Name a file that `powersig record` writes")
    frame = _frame(stream.read(_FRAME_BYTES))
    payload = _payload(stream, frame) if frame and frame.kind == OPENING else None
    if payload is None:
        raise damaged(path, "has a damaged or cut opening record")
    found = load_json(path, payload)
    version = found.get("version")
    if isinstance(version, int) and version > VERSION:
        cause = f"was written by a newer powersig (recording version {version}; this one reads up to {VERSION})"
        raise InputError(path, cause, "Upgrade powersig")
    is_sound = (
        (found.get("format"), version) == (FORMAT, VERSION)
        and isinstance(found.get("rate_hz"), float)
        and isinstance(found.get("warnings"), list)
        and all(isinstance(text, str) for text in (*map(found.get, ("unit", "channel", "origin")), *found["warnings"]))
        and found.get("sensor") in get_args(Sensor)
        and found.get("coupling") in get_args(Coupling)
        and found.get("evidence") in get_args(Evidence)
    )
    if not is_sound:
        raise damaged(path, "has a damaged opening record")
    return found


def _closing(path: Path, stream: BinaryIO) -> dict[str, Any] | None:
    first = stream.seek(max(stream.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
    tail = stream.read()
    position = tail.rfind(_SYNC + CLOSING)
    frame = _frame(tail[position : position + _FRAME_BYTES]) if position >= 0 else None
    if frame is None:
        return None
    stream.seek(first + position + _FRAME_BYTES)
    payload = _payload(stream, frame)
    return None if payload is None else load_json(path, payload)


def _blocks(path: Path, rate_hz: float, start_s: float, following: threading.Event | None) -> Iterator[Block]:
    # Unbuffered, because a recorder that meets a full disk takes back its last, partial record.
    with reading(path), path.open("rb", buffering=0) as stream:
        _opening(path, stream)
        segment, last_s = 0, 0.0
        for frame, payload in _records(
            path,
            stream,
            following,
            lambda frame: frame.kind == EVEN and frame.start_s + frame.count / rate_hz < start_s,
        ):
            samples = np.frombuffer(payload, f"<f{frame.itemsize}", frame.count)
            times_s = np.frombuffer(payload, "<f8", frame.count, samples.nbytes) if frame.kind == TIMED else None
            marks_s = np.array([last_s, frame.start_s, *(() if times_s is None else times_s)])
            if frame.segment < segment or not (np.isfinite(marks_s).all() and (np.diff(marks_s) >= 0).all()):
                raise damaged(path, "has records that are out of order")
            segment, last_s = frame.segment, float(marks_s[-1])
            yield Block(samples, frame.start_s, segment, times_s)


def _records(
    path: Path, stream: BinaryIO, following: threading.Event | None, is_unwanted: Callable[[_Frame], bool]
) -> Iterator[tuple[_Frame, bytes]]:
    """Yield the records of samples. At one that is not whole, wait until `following` is set, or stop if it is None."""
    is_suspect = False
    while True:
        position = stream.tell()
        frame = _frame(stream.read(_FRAME_BYTES))
        if frame and frame.kind == CLOSING:
            return
        if frame and (frame.kind not in (EVEN, TIMED) or frame.itemsize not in (2, 4, 8) or not frame.count):
            raise damaged(path, f"has an unknown record at byte {position:,}")
        if frame and is_unwanted(frame) and stream.tell() + frame.size <= os.fstat(stream.fileno()).st_size:
            stream.seek(frame.size, os.SEEK_CUR)
            continue
        if frame and (payload := _payload(stream, frame)):
            is_suspect = False
            yield frame, payload
            continue
        if _has_record_after(stream, position):
            # The writer may have finished this record since it was read, so it gets a second look.
            if is_suspect:
                cause = f"is damaged at byte {position:,}, in the middle of the recording"
                raise InputError(path, cause, "Copy it again, or read the part before that with --end")
            is_suspect = True
        elif following is None or following.wait(_POLL_S):
            return
        stream.seek(position)


def _has_record_after(stream: BinaryIO, position: int) -> bool:
    """Tell damage from the torn end that a crash leaves: only damage has sound records behind it."""
    stream.seek(position + 1)
    data = b""
    while more := stream.read(1 << 20):
        data, found = data[-_FRAME_BYTES:] + more, -1
        while (found := data.find(_SYNC, found + 1)) >= 0:
            if _frame(data[found : found + _FRAME_BYTES]):
                return True
    return False
