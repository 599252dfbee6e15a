"""WAV and RF64, in PCM or floating point.

The chunks are walked here because libraries believe the stated size, and a recorder that was stopped abruptly leaves
it at zero or too small: they would drop those samples without a word.
"""

import re
import struct
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from powersig.errors import InputError
from powersig.formats.binary import reads
from powersig.formats.binary.arrays import Array, traces_from_arrays
from powersig.formats.description import DESCRIPTION_CHUNK, Description, described_trace
from powersig.formats.files import MAX_ARRAYS, MAX_LANES, MAX_METADATA_BYTES, damaged
from powersig.formats.streams import Stored, as_floats
from powersig.trace import Note, ReadOptions, Trace

FLOAT_TAG = 3
_EXTENSIBLE_TAG = 0xFFFE
_TYPES = {(1, 1): "u1", (1, 2): "<i2", (1, 3): "V3", (1, 4): "<i4", (FLOAT_TAG, 4): "<f4", (FLOAT_TAG, 8): "<f8"}


@reads("wav", rb"(RIFF|RF64|BW64)....WAVE")
def read_wav(path: Path, options: ReadOptions, alone: bool) -> list[Trace]:
    """Open the channels. Integers are scaled so that full scale is 1."""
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
    length, remarks = (stated_bytes if is_whole else held_bytes) // frame_bytes, list[str | Note]()
    if not is_whole:
        detail = f"the header says {stated_bytes // frame_bytes:,} samples but the file holds {length:,}; all are read"
        # A size that is too small was never brought up to date, unless it has only wrapped round at 4 GB.
        remarks.append(detail if held_bytes % 2**32 == stated_bytes else Note("cut-short", detail))
    if bytes_per_s != rate_hz * frame_bytes % 2**32:
        remarks.append("the header's sample rate and byte rate disagree; check the rate")
    dtype = np.dtype(_TYPES[tag, frame_bytes // lanes])
    readers = [partial(_normalised, Stored(path, offset, dtype, length, lanes, lane)) for lane in range(lanes)]
    if DESCRIPTION_CHUNK in chunks:
        own = Description.parse(path, chunks[DESCRIPTION_CHUNK])
        trace = described_trace(path, "wav", own, options, length=length, samples=readers[0], times=None)
        return [trace if length < own.samples else trace.noting(*remarks)]
    if not rate_hz:
        raise damaged(path, "gives a sample rate of 0")
    arrays = [Array(f"channel {lane + 1}", length, reader) for lane, reader in enumerate(readers)]
    found = traces_from_arrays(path, "wav", arrays, options, alone, [("rate", str(rate_hz))])
    return [trace.noting(*remarks) for trace in found]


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


def _normalised(stored: Stored, first: int) -> Iterator[NDArray[Any]]:
    for values in stored(first):
        if values.dtype.kind == "V":  # 24 bits, which become the top of 32
            values = np.pad(values.view(np.uint8).reshape(-1, 3), ((0, 0), (1, 0))).view("<i4").ravel()
        kind = values.dtype.kind
        yield values if kind == "f" else as_floats(values) / 2.0 ** (8 * values.itemsize - 1) - (kind == "u")
