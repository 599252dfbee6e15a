"""Files that are one run of samples behind a header, or behind none: WAV and RF64, LeCroy's .trc, and bare samples.

The first two are parsed here since the packages for them do not stream.
"""

import math
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from powersig.errors import InputError
from powersig.formats.binary import reads
from powersig.formats.binary.arrays import Array, Stored, traces_from_arrays
from powersig.formats.channels import Channel, choose_channels
from powersig.formats.facts import count_warnings, parse_unit, settle_rate, stated_unit
from powersig.formats.files import MAX_ARRAYS, MAX_LANES, MAX_METADATA_BYTES, damaged
from powersig.formats.own import DESCRIPTION_CHUNK, FLOAT_TAG, Description
from powersig.formats.streams import as_floats, even_blocks
from powersig.trace import Floats, Note, ReadOptions, Trace

_EXTENSIBLE_TAG = 0xFFFE
_WAV_TYPES = {(1, 1): "u1", (1, 2): "<i2", (1, 3): "V3", (1, 4): "<i4", (FLOAT_TAG, 4): "<f4", (FLOAT_TAG, 8): "<f8"}

# The type and byte offset of each field in LeCroy's template 2.3. The lengths are those of the descriptor, user text,
# a reserve, trigger times, interleaving times, a reserve and the samples. The trigger runs from its second to its year.
_WAVEDESC: Any = {
    **{"words": ("u2", 32), "lengths": ("7u4", 36), "count": ("u4", 116), "sparsing": ("u4", 136)},
    **{"sweeps": ("u4", 144), "gain": ("2f4", 156), "interval_s": ("f4", 176), "delay_s": ("f8", 180)},
    **{"unit": ("S48", 196), "time_unit": ("S48", 244), "trigger": ("f8,u1,u1,u1,u1,u2", 296), "source": ("u2", 344)},
}
_SAMPLE_TYPE = re.compile(r"([<>]?)(?:(int|uint|float)(8|16|32|64)|([iuf][1248]))")


@reads("wav", rb"(RIFF|RF64|BW64)....WAVE")
def read_wav(path: Path, options: ReadOptions, alone: bool) -> list[Trace]:
    """Open the channels. Integers are scaled so that full scale is 1."""
    with path.open("rb") as stream:
        chunks, offset, stated_bytes = _wav_chunks(path, stream)
        held_bytes = path.stat().st_size - offset
        is_whole = _only_chunks_follow(stream, offset + stated_bytes, offset + held_bytes)
    if len(chunks.get(b"fmt ", b"")) < 16:
        raise damaged(path, "has no format chunk before its samples")
    tag, lanes, rate_hz, bytes_per_s, frame_bytes = struct.unpack_from("<HHIIH", chunks[b"fmt "])
    if tag == _EXTENSIBLE_TAG:
        (tag,) = struct.unpack_from("<H", chunks[b"fmt "], 24)
    if not 0 < lanes <= MAX_LANES or frame_bytes % lanes or (tag, frame_bytes // lanes) not in _WAV_TYPES:
        raise InputError(path, "is a compressed or damaged WAV file", "Save it as PCM or floating-point WAV")
    length, remarks = (stated_bytes if is_whole else held_bytes) // frame_bytes, list[str | Note]()
    if not is_whole:
        detail = f"the header says {stated_bytes // frame_bytes:,} samples but the file holds {length:,}; all are read"
        # A size that is too small was never brought up to date, unless it has only wrapped round at 4 GB.
        remarks.append(detail if held_bytes % 2**32 == stated_bytes else Note("cut-short", detail))
    if bytes_per_s != rate_hz * frame_bytes % 2**32:
        remarks.append("the header's sample rate and byte rate disagree; check the rate")
    dtype = np.dtype(_WAV_TYPES[tag, frame_bytes // lanes])
    readers = [partial(_normalised, Stored(path, offset, dtype, length, lanes, lane)) for lane in range(lanes)]
    if DESCRIPTION_CHUNK in chunks:
        own = Description.parse(path, chunks[DESCRIPTION_CHUNK])
        trace = own.restore(path, "wav", options, readers[0], None, length)
        return [trace if length < own.samples else trace.noting(*remarks)]
    if not rate_hz:
        raise damaged(path, "gives a sample rate of 0")
    arrays = [Array(f"channel {lane + 1}", length, reader) for lane, reader in enumerate(readers)]
    found = traces_from_arrays(path, "wav", arrays, options, alone, [("rate", str(rate_hz))])
    return [trace.noting(*remarks) for trace in found]


def _wav_chunks(path: Path, stream: BinaryIO) -> tuple[dict[bytes, bytes], int, int]:
    """Read the chunks before the samples. Also returns where the samples start and their stated size.

    Libraries believe that size, and a recorder that was stopped abruptly leaves it at zero or too small: they would
    drop those samples without a word.
    """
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


@reads("lecroy", rb".{0,40}WAVEDESC\0")
def read_lecroy(path: Path, options: ReadOptions, alone: bool) -> list[Trace]:
    """Open a single sweep, or a sequence, whose sweeps become segments at their trigger times."""
    with path.open("rb") as stream:
        stream.seek(start := stream.read(512).index(b"WAVEDESC"))
        if len(head := stream.read(346)) < 346:
            raise EOFError
        order = "<" if head[34] == 1 else ">"
        stated = np.frombuffer(head, np.dtype(_WAVEDESC).newbyteorder(order))[0]
        lengths, count, sweeps = (stated[name].tolist() for name in ("lengths", "count", "sweeps"))
        stream.seek(start + sum(lengths[:3]))
        triggers = stream.read(min(lengths[3], MAX_METADATA_BYTES))
    dtype, (gain, level) = np.dtype(order + ("i2" if stated["words"] else "i1")), stated["gain"].tolist()
    is_sound = lengths[0] >= len(head) and lengths[6] == count * dtype.itemsize
    if not (is_sound and stated["interval_s"] > 0 and gain != 0 and math.isfinite(gain + level)):
        raise damaged(path, "has a damaged descriptor")
    words = {name: stated[name].partition(b"\0")[0].decode("latin-1") for name in ("unit", "time_unit")}
    if (axis := parse_unit(words["time_unit"])) and axis.symbol != "s":
        raise InputError(path, f"has {axis.symbol} on its horizontal axis, not time", "Export the waveform instead")
    offset = start + sum(lengths[:6])
    length = min(count, (path.stat().st_size - offset) // dtype.itemsize)
    if length <= 0:
        raise damaged(path, "is cut short before its samples")
    unit, name = stated_unit(words["unit"]), f"C{stated['source'] + 1}" if stated["source"] < 8 else "waveform"
    choose_channels(path, [Channel(name)], options.channel)
    rate_hz, remarks = settle_rate(path, found_hz=1 / float(stated["interval_s"]), given_hz=options.rate_hz)
    if stated["sparsing"] > 1:
        remarks += (f"was saved with a sparsing factor of {stated['sparsing']}; check the rate",)
    (seconds, *date), started = stated["trigger"].tolist(), None
    with suppress(OverflowError, ValueError):  # a waveform that was computed has no trigger
        started = (datetime(*date[::-1]) + timedelta(seconds=seconds + float(stated["delay_s"]))).isoformat()
    segments = [(0, 0.0)]
    if sweeps > 1:
        if len(triggers) < 16 * sweeps or count % sweeps:
            raise damaged(path, "is a sequence whose trigger times are missing")
        starts_s = [time_s + delay_s for time_s, delay_s in struct.iter_unpack(f"{order}2d", triggers[: 16 * sweeps])]
        if starts_s != sorted(starts_s) or not all(abs(start_s) < 1e9 for start_s in starts_s):
            raise damaged(path, "is a sequence whose trigger times are damaged")
        segments = [(sweep * (count // sweeps), start_s - starts_s[0]) for sweep, start_s in enumerate(starts_s)]

    def samples(first: int) -> Iterator[Floats]:
        for values in Stored(path, offset, dtype, length)(first):
            yield as_floats(values, gain * unit.scale, -level * unit.scale)

    blocks = partial(even_blocks, samples, rate_hz, segments)
    trace = Trace(str(path), "lecroy", rate_hz, blocks, unit.symbol, name, (name,), started=started)
    return [trace.noting(*remarks, *count_warnings(stated=count, found=length))]


def sample_type(name: str | None) -> np.dtype[Any]:
    """Samples are little-endian unless the type starts with `>`."""
    match = _SAMPLE_TYPE.fullmatch((name or "").lower())
    code = match and (match[4] or f"{match[2][0]}{int(match[3]) // 8}")
    if not match or code == "f1":
        mend = "Give one such as int16, uint8 or float32, with > before it for big-endian"
        raise InputError("--dtype", f"{name!r} is not a sample type", mend)
    return np.dtype(f"{match[1] or '<'}{code}")


def read_raw(path: Path, options: ReadOptions, alone: bool) -> list[Trace]:
    """Open bare samples with no header, whose type and rate the user states."""
    dtype = sample_type(options.dtype)
    length, spare = divmod(path.stat().st_size, dtype.itemsize)
    cut = Note("cut-short", f"the last {spare} bytes are not a whole sample; the file is cut short or of another type")
    array = Array("", length, Stored(path, 0, dtype, length), notes=(cut,) * bool(spare))
    return traces_from_arrays(path, "raw", [array], options, alone)
