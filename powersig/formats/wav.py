"""WAV and RF64, in PCM or floating point.

The chunks are walked here because libraries believe the stated size, and a recorder that was stopped abruptly leaves
it at zero or too small: they would drop those samples without a word.
"""

import re
import struct
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from powersig.errors import InputError
from powersig.formats.arrays import MAX_LANES, Array, trace_from_arrays
from powersig.formats.description import described_trace, load_json, parse_description
from powersig.formats.faults import damaged
from powersig.formats.limits import MAX_ARRAYS, MAX_METADATA_BYTES
from powersig.formats.stored import Reader, Stored, as_floats
from powersig.trace import ReadOptions, Trace

DESCRIPTION_CHUNK = b"psig"
FLOAT_TAG = 3
_EXTENSIBLE_TAG = 0xFFFE
_TYPES = {(1, 1): "u1", (1, 2): "<i2", (1, 3): "V3", (1, 4): "<i4", (FLOAT_TAG, 4): "<f4", (FLOAT_TAG, 8): "<f8"}


def read(path: Path, options: ReadOptions) -> Trace:
    """Open one channel. Integers are scaled so that full scale is 1."""
    with path.open("rb") as stream:
        chunks, offset, stated_bytes = _walk(path, stream)
        held_bytes = path.stat().st_size - offset
        is_whole = _only_chunks_follow(stream, offset + stated_bytes, offset + held_bytes)
    if len(chunks.get(b"fmt ", b"")) < 16:
        raise damaged(path, "has no format chunk before its samples")
    tag, lanes, rate_hz, bytes_per_s, frame_bytes = struct.unpack_from("<HHIIH", chunks[b"fmt "])
    if tag == _EXTENSIBLE_TAG:
        (tag,) = struct.unpack_from("<H", chunks[b"fmt "], 24)
    if not 0 < lanes <= MAX_LANES or frame_bytes % lanes or (tag, frame_bytes // lanes) not in _TYPES:
        raise InputError(path, "is a compressed or damaged WAV file", "Save it as PCM or floating-point WAV")
    length, notes = (stated_bytes if is_whole else held_bytes) // frame_bytes, tuple[str, ...]()
    if not is_whole:
        notes = (
            f"the header says {stated_bytes // frame_bytes:,} samples but the file holds {length:,}; all are read",
        )
    if bytes_per_s != rate_hz * frame_bytes % 2**32:
        notes += ("the header's sample rate and byte rate disagree; check the rate",)

    dtype = np.dtype(_TYPES[tag, frame_bytes // lanes])
    readers = [_normalised(Stored(path, offset, dtype, length, lanes, lane), dtype) for lane in range(lanes)]
    if DESCRIPTION_CHUNK in chunks:
        own = parse_description(path, load_json(path, chunks[DESCRIPTION_CHUNK]))
        samples: Reader = lambda first: (as_floats(values, own.scale) for values in readers[0](first))  # noqa: E731
        trace = described_trace(path, "wav", replace(own, samples=length), options, length=length, samples=samples)
        return replace(trace, warnings=trace.warnings + notes)
    arrays = [Array(f"channel {lane + 1}", length, reader) for lane, reader in enumerate(readers)]
    if not rate_hz:
        raise damaged(path, "gives a sample rate of 0")
    trace = trace_from_arrays(path, "wav", arrays, options, pairs=[("rate", str(rate_hz))], warnings=notes)
    return replace(trace, sensor="probe")


def _walk(path: Path, stream: BinaryIO) -> tuple[dict[bytes, bytes], int, int]:
    """Read the chunks before the samples. Also returns where the samples start and their stated size."""
    chunks: dict[bytes, bytes] = {}
    stream.seek(12)
    for _ in range(MAX_ARRAYS):
        name, size = struct.unpack("<4sI", stream.read(8))
        start = stream.tell()
        if name == b"data":
            is_long = size == 0xFFFF_FFFF and b"ds64" in chunks
            return chunks, start, struct.unpack_from("<Q", chunks[b"ds64"], 8)[0] if is_long else size
        if name in (b"fmt ", b"ds64", DESCRIPTION_CHUNK):
            chunks[name] = stream.read(min(size, MAX_METADATA_BYTES + 1))
        stream.seek(start + size + size % 2)
    raise damaged(path, "has no data chunk")


def _only_chunks_follow(stream: BinaryIO, position: int, end: int) -> bool:
    """Say whether what follows the stated samples is tags, and not more samples."""
    if position > end:
        return False
    for _ in range(MAX_ARRAYS):
        position += position % 2
        if position >= end:
            return position <= end + 1
        stream.seek(position)
        head = stream.read(8)
        if head[:3] in (b"TAG", b"ID3"):
            return True
        if not re.fullmatch(rb"[\w ]{4}.{4}", head, re.DOTALL):
            return False
        position += 8 + int.from_bytes(head[4:], "little")
    return False


def _normalised(stored: Stored, dtype: np.dtype[Any]) -> Reader:
    def read_from(first: int) -> Iterator[NDArray[Any]]:
        for values in stored(first):
            if dtype.kind == "V":
                wide = np.zeros((len(values), 4), np.uint8)
                wide[:, 1:] = values.view(np.uint8).reshape(-1, 3)
                yield wide.view("<i4").ravel() / 2.0**31
            elif dtype.kind == "f":
                yield values
            else:
                yield as_floats(values) / 2.0 ** (8 * dtype.itemsize - 1) - (dtype.kind == "u")

    return read_from
