"""LeCroy .trc, as its WAVEDESC template 2.3 lays it out. Streamed, which the packages for it do not do."""

import math
import struct
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from powersig.errors import InputError
from powersig.formats.binary import reads
from powersig.formats.channels import Channel, choose_channels
from powersig.formats.facts import count_warnings, parse_unit, settle_rate, stated_unit
from powersig.formats.files import MAX_METADATA_BYTES, damaged
from powersig.formats.streams import Stored, as_floats, even_blocks
from powersig.trace import Floats, ReadOptions, Trace

# Each field's type and byte offset. The lengths are those of the descriptor, user text, a reserve, trigger times,
# interleaving times, a reserve and the samples. The trigger is its second, minute, hour, day, month and year.
_FIELDS: Any = {
    **{"words": ("u2", 32), "lengths": ("7u4", 36), "count": ("u4", 116), "sparsing": ("u4", 136)},
    **{"sweeps": ("u4", 144), "gain": ("2f4", 156), "interval_s": ("f4", 176), "delay_s": ("f8", 180)},
    **{"unit": ("S48", 196), "time_unit": ("S48", 244), "trigger": ("f8,u1,u1,u1,u1,u2", 296), "source": ("u2", 344)},
}


@reads("lecroy", rb".{0,40}WAVEDESC\0")
def read_lecroy(path: Path, options: ReadOptions, alone: bool) -> list[Trace]:
    """Open a single sweep, or a sequence, whose sweeps become segments at their trigger times."""
    with path.open("rb") as stream:
        stream.seek(start := stream.read(512).index(b"WAVEDESC"))
        if len(head := stream.read(346)) < 346:
            raise EOFError
        order = "<" if head[34] == 1 else ">"
        stated = np.frombuffer(head, np.dtype(_FIELDS).newbyteorder(order))[0]
        lengths, count, sweeps = (stated[name].tolist() for name in ("lengths", "count", "sweeps"))
        stream.seek(start + sum(lengths[:3]))
        triggers = stream.read(min(lengths[3], MAX_METADATA_BYTES))
    dtype, (gain, level) = np.dtype(order + ("i2" if stated["words"] else "i1")), stated["gain"].tolist()
    is_sound = lengths[0] >= len(head) and lengths[6] == count * dtype.itemsize
    if not (is_sound and stated["interval_s"] > 0 and gain != 0 and math.isfinite(gain + level)):
        raise damaged(path, "has a damaged descriptor")
    if (axis := parse_unit(_text(stated["time_unit"]))) and axis.symbol != "s":
        raise InputError(path, f"has {axis.symbol} on its horizontal axis, not time", "Export the waveform instead")
    offset = start + sum(lengths[:6])
    length = min(count, (path.stat().st_size - offset) // dtype.itemsize)
    if length <= 0:
        raise damaged(path, "is cut short before its samples")
    unit, name = stated_unit(_text(stated["unit"])), f"C{stated['source'] + 1}" if stated["source"] < 8 else "waveform"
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


def _text(field: bytes) -> str:
    return field.partition(b"\0")[0].decode("latin-1")
