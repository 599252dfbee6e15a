"""The file that `record` writes: checksummed records that are only ever appended. See docs/stored-files.md.

Whatever is whole can be read after a crash, and by another process while the file still grows.
"""

import json
import math
import os
import struct
import threading
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from msgspec import Struct

from powersig.errors import InputError
from powersig.formats.binary import reads
from powersig.formats.document import checked, load_json
from powersig.formats.files import atomic_write, damaged, reading, writing
from powersig.formats.own import About
from powersig.formats.streams import BLOCK_SAMPLES, gap_s
from powersig.trace import Block, Note, ReadOptions, Trace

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
_SYNC_EVERY_S = 1.0


class _Frame(Struct):
    kind: bytes
    itemsize: int
    size: int
    segment: int
    start_s: float
    crc32: int

    @property
    def count(self) -> int:
        return self.size // (self.itemsize + 8 * (self.kind == TIMED))


class _Closing(Struct):
    samples: int = 0
    warnings: tuple[str, ...] = ()


def _pack(kind: bytes, payload: bytes, *, itemsize: int = 0, segment: int = 0, start_s: float = 0.0) -> bytes:
    fields = _FIELDS.pack(_SYNC, kind, itemsize, len(payload), segment, start_s, zlib.crc32(payload))
    return fields + zlib.crc32(fields).to_bytes(4, "little") + payload


def read_notes(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """Return the opening record, and the closing record if there is one."""
    file = Path(path)
    with reading(file), file.open("rb") as stream:
        if stream.read(len(MAGIC)) != MAGIC:
            mend = "Name a file that `powersig record` writes"
            raise InputError(file, "is not a recording that can be followed", mend)
        if (opening := _json_record(file, stream, OPENING)) is None:
            raise damaged(file, "has a damaged or cut opening record")
        first = stream.seek(max(stream.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
        stream.seek(first + max(stream.read().rfind(_SYNC + CLOSING), 0))
        return opening, _json_record(file, stream, CLOSING)


def _json_record(path: Path, stream: BinaryIO, kind: bytes) -> dict[str, Any] | None:
    frame = _frame(stream.read(_FRAME_BYTES))
    payload = _payload(stream, frame) if frame and frame.kind == kind else None
    return load_json(path, payload) if payload else None


@reads("psrec", MAGIC)
def read_psrec(path: Path, options: ReadOptions, alone: bool) -> list[Trace]:
    """Open a recording as far as it is whole."""
    trace, closing = open_recording(path, options, None), read_notes(path)[1]
    if closing is not None:
        return [trace.noting(*checked(path, closing, _Closing).warnings)]
    if next(iter(trace.read(0)), None) is None:
        raise InputError(path, "holds no whole block of samples", "Wait for the recorder, or record again")
    detail = "has no closing record: it is still being written, or was cut short; all that is whole is read"
    return [trace.noting(Note("cut-short", detail))]


def open_recording(path: Path, options: ReadOptions, following: threading.Event | None) -> Trace:
    """With `following`, blocks come as they are written, until the recording closes or that event is set."""
    about = About.parse(path, read_notes(path)[0])
    return about.trace(path, "psrec", options, partial(_blocks, path, about.rate_hz, following))


def _frame(data: bytes) -> _Frame | None:
    if len(data) < _FRAME_BYTES or zlib.crc32(data[: _FIELDS.size]) != int.from_bytes(data[-4:], "little"):
        return None
    sync, *fields = _FIELDS.unpack_from(data)
    frame = _Frame(*fields)
    return frame if sync == _SYNC and frame.size <= _MAX_PAYLOAD_BYTES else None


def _payload(stream: BinaryIO, frame: _Frame) -> bytes | None:
    data = stream.read(frame.size)
    return data if len(data) == frame.size and zlib.crc32(data) == frame.crc32 else None


def _blocks(path: Path, rate_hz: float, following: threading.Event | None, start_s: float) -> Iterator[Block]:
    # Unbuffered, because a recorder that meets a full disk takes back its last, partial record.
    with reading(path), path.open("rb", buffering=0) as stream:
        stream.seek(len(MAGIC))
        _json_record(path, stream, OPENING)
        segment, holes, last_s, due_s = 0, 0, 0.0, math.inf
        for frame, payload in _records(path, stream, following, rate_hz, start_s):
            samples = np.frombuffer(payload, f"<f{frame.itemsize}", frame.count)
            times_s = np.frombuffer(payload, "<f8", frame.count, samples.nbytes) if frame.kind == TIMED else None
            marks_s = np.array([last_s, frame.start_s, *(() if times_s is None else times_s)])
            if frame.segment < segment or not (np.isfinite(marks_s).all() and (np.diff(marks_s) >= 0).all()):
                raise damaged(path, "has records that are out of order")
            # Each record stands alone, so only their times show that some were taken out.
            holes += frame.segment == segment and frame.start_s > due_s
            segment, last_s = frame.segment, float(marks_s[-1])
            due_s = last_s + ((frame.count + 1) / rate_hz if times_s is None else gap_s(1 / rate_hz))
            yield Block(samples, frame.start_s, segment + holes, times_s)


def _records(
    path: Path, stream: BinaryIO, following: threading.Event | None, rate_hz: float, start_s: float
) -> Iterator[tuple[_Frame, bytes]]:
    """Yield the records of samples. At one that is not whole, wait until `following` is set, or stop if it is None."""
    is_suspect, count = False, 0
    while True:
        position = stream.tell()
        frame = _frame(stream.read(_FRAME_BYTES))
        is_samples = frame and frame.kind in (EVEN, TIMED) and frame.itemsize in (2, 4, 8) and frame.count
        if frame and not is_samples and frame.kind != CLOSING:
            raise damaged(path, f"has an unknown record at byte {position:,}")
        is_early = frame and frame.kind == EVEN and frame.start_s + frame.count / rate_hz < start_s
        if frame and is_early and stream.tell() + frame.size <= os.fstat(stream.fileno()).st_size:
            stream.seek(frame.size, os.SEEK_CUR)
            count += frame.count
            continue
        if frame and (payload := _payload(stream, frame)):
            if frame.kind == CLOSING:
                if count < (stated := checked(path, load_json(path, payload), _Closing).samples):
                    raise damaged(path, f"holds {count:,} of the {stated:,} samples that were recorded")
                return
            is_suspect, count = False, count + frame.count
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


class RecordingWriter:
    """Appends blocks. Each reaches the operating system at once, and the disk within about a second.

    The file appears with its opening record whole, which holds what `trace` says about itself, and `more`.
    """

    def __init__(self, path: str | os.PathLike[str], trace: Trace, more: Mapping[str, Any] | None = None) -> None:
        head = MAGIC + _pack(OPENING, About.of(trace).to_json(**more or {}))
        with atomic_write(path) as stream:
            stream.write(head)
        with writing(path):
            self._stream = Path(path).open("ab", buffering=0)  # noqa: SIM115
        self._rate_hz, self._synced = trace.rate_hz, time.monotonic()
        self.size_bytes, self._samples = len(head), 0

    def append(self, block: Block) -> None:
        """Add a block, whole or not at all. Raises OSError if it does not fit, and leaves the file sound."""
        records = []
        for first in range(0, len(block.samples), BLOCK_SAMPLES):
            samples = block.samples[first : first + BLOCK_SAMPLES]
            payload = samples.astype(samples.dtype.newbyteorder("<"), copy=False).tobytes()
            kind, start_s = EVEN, block.start_s + first / self._rate_hz
            if block.times_s is not None:
                kind, start_s = TIMED, float(block.times_s[first])
                payload += block.times_s[first : first + BLOCK_SAMPLES].astype("<f8").tobytes()
            records.append(_pack(kind, payload, itemsize=samples.itemsize, segment=block.segment, start_s=start_s))
        self._write(b"".join(records))
        self._samples += len(block.samples)
        if time.monotonic() - self._synced >= _SYNC_EVERY_S:
            os.fsync(self._stream.fileno())
            self._synced = time.monotonic()

    def close(self, more: Mapping[str, Any] | None = None) -> bool:
        """Add the closing record, and say whether there was room for it. The samples can be read either way."""
        with self._stream, suppress(OSError):
            self._write(_pack(CLOSING, json.dumps({"samples": self._samples, **(more or {})}).encode()))
            os.fsync(self._stream.fileno())
            return True
        return False

    def _write(self, data: bytes) -> None:
        left = memoryview(data)
        try:
            while left:
                left = left[self._stream.write(left) :]
        except BaseException:
            with suppress(OSError):
                self._stream.truncate(self.size_bytes)
            raise
        self.size_bytes += len(data)
