"""LeCroy .trc, as its WAVEDESC template 2.3 lays it out. Streamed, which the packages for it do not do."""

import math
import struct
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from powersig.errors import InputError
from powersig.formats.channels import Channel, choose_channel
from powersig.formats.facts import count_warnings, settle_rate
from powersig.formats.faults import damaged
from powersig.formats.limits import MAX_METADATA_BYTES
from powersig.formats.stored import Stored, as_floats, even_blocks
from powersig.formats.units import parse_unit, stated_unit
from powersig.trace import Floats, ReadOptions, Trace

# Byte offsets in the descriptor.
_WORDS, _ORDER, _LENGTHS, _COUNT, _SPARSING, _SEGMENTS = 32, 34, 36, 116, 136, 144
_GAIN, _INTERVAL, _UNIT, _TIME_UNIT, _SOURCE = 156, 176, 196, 244, 344
_DESCRIPTOR_BYTES = 346


def read(path: Path, options: ReadOptions) -> Trace:
    """Open a single sweep, or a sequence, whose sweeps become segments at their trigger times."""
    with path.open("rb") as stream:
        head = stream.read(512)
        start = head.index(b"WAVEDESC")
        head = head[start:]
        order = "<" if head[_ORDER : _ORDER + 1] == b"\1" else ">"
        (source,) = struct.unpack_from(f"{order}H", head, _SOURCE)
        # The descriptor, user text, a reserve, trigger times, interleaving times, a reserve, and the samples.
        lengths = struct.unpack_from(f"{order}7I", head, _LENGTHS)
        (sweeps,) = struct.unpack_from(f"{order}I", head, _SEGMENTS)
        stream.seek(start + sum(lengths[:3]))
        triggers = stream.read(min(lengths[3], MAX_METADATA_BYTES))
    dtype = np.dtype(order + ("i1" if head[_WORDS : _WORDS + 2] == b"\0\0" else "i2"))
    (count,) = struct.unpack_from(f"{order}I", head, _COUNT)
    gain, level = struct.unpack_from(f"{order}2f", head, _GAIN)
    (interval_s,) = struct.unpack_from(f"{order}f", head, _INTERVAL)
    is_sound = lengths[0] >= _DESCRIPTOR_BYTES and lengths[6] == count * dtype.itemsize
    if not (is_sound and interval_s > 0 and gain != 0 and math.isfinite(gain + level)):
        raise damaged(path, "has a damaged descriptor")
    if (time_unit := parse_unit(_text(head, _TIME_UNIT))) and time_unit.symbol != "s":
        raise InputError(
            path, f"has {time_unit.symbol} on its horizontal axis, not time", "Export the waveform instead"
        )

    offset = start + sum(lengths[:6])
    length = min(count, (path.stat().st_size - offset) // dtype.itemsize)
    if length <= 0:
        raise damaged(path, "is cut short before its samples")
    unit, name = stated_unit(_text(head, _UNIT)), f"C{source + 1}" if source < 8 else "waveform"
    choose_channel(path, [Channel(name)], options.channel)
    rate_hz, notes = settle_rate(path, found_hz=1 / interval_s, given_hz=options.rate_hz)
    notes += count_warnings(stated=count, found=length)
    if (sparsing := struct.unpack_from(f"{order}I", head, _SPARSING)[0]) > 1:
        notes += (f"was saved with a sparsing factor of {sparsing}; check the rate",)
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
    return Trace(str(path), "lecroy", rate_hz, blocks, unit.symbol, name, (name,), warnings=notes)


def _text(descriptor: bytes, offset: int) -> str:
    return descriptor[offset : offset + 48].partition(b"\0")[0].decode("latin-1")
