"""National Instruments TDMS. Needs the tdms extra."""

import io
import logging
import math
import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from powersig.errors import InputError
from powersig.formats.binary import reads
from powersig.formats.binary.arrays import Array, traces_from_arrays
from powersig.formats.files import damaged, excerpt, library_reading
from powersig.formats.streams import BLOCK_SAMPLES
from powersig.interop import import_extra
from powersig.trace import Note, ReadOptions, Trace

_SECONDS_TO_1970 = 2_082_844_800  # from 1904
# In a segment's metadata: an object's path, or the name of a property of timing after its length.
_TOKEN = re.compile(rb"((?:/'(?:[^'\0]|'')*+'){1,2})|(?:[\x0c\r]\0\0\0|\0\0\0[\x0c\r])wf_(?:increment|start_time)")


class _BoundedFile(io.BufferedReader):
    """Never sets aside more memory for a read than the file could fill, whatever a damaged length asks for."""

    def read(self, size: int | None = -1, /) -> bytes:
        return super().read(min(size, Path(self.name).stat().st_size) if size and size > 1 << 20 else size)


@reads("tdms", rb"TDSm.\0\0\0")
def read_tdms(path: Path, options: ReadOptions, alone: bool) -> list[Trace]:
    """Open the channels of real numbers. They are named `group/channel` where there are several groups."""
    with _opened(path) as file:
        groups, arrays = [group for group in file.groups() if group.channels()], []
        members = {f"{g.name}/{c.name}" if groups[1:] else c.name: (g, c) for g in groups for c in g.channels()}
        history, is_whole = _walk(path, [channel.path for _, channel in members.values()])
        cut = () if is_whole else (Note("cut-short", "the last segment is cut short; reading what it holds"),)
        for name, (group, channel) in members.items():
            if len(channel) > path.stat().st_size:
                raise damaged(path, "is cut short, or claims more samples than it could hold")
            if channel.dtype.kind in "fiuM" and len(channel):
                stated = [*channel.properties.items(), *group.properties.items(), *file.properties.items()]
                pairs = (("unit", "ns"),) * (channel.dtype.kind == "M") + tuple((k, str(v)) for k, v in stated)
                array = Array(name, len(channel), partial(_values, path, group.name, channel.name), pairs, notes=cut)
                arrays.append(_timed(path, array, channel.properties, history[channel.path]))
            elif name == options.channel:
                raise InputError(path, f"has no real numbers in its channel {name!r}", "Choose another channel")
    return [replace(each, channels=(*members,)) for each in traces_from_arrays(path, "tdms", arrays, options, alone)]


def _walk(path: Path, owners: list[str]) -> tuple[dict[str, dict[str, list[float]]], bool]:
    """List each channel's increments and start times, and say whether the file ends with a whole segment.

    npTDMS keeps only a property's last value, and passes silently over a segment that is cut within its first bytes.
    """
    read_property = import_extra(path, "nptdms.tdms_segment", extra="tdms").read_property
    history: dict[str, dict[str, list[float]]] = {owner: defaultdict(list) for owner in owners}
    position, size = 0, path.stat().st_size
    with _BoundedFile(io.FileIO(str(path))) as stream:
        while len(lead := stream.read(28)) == 28:
            order = ">" if lead[4] & 0x40 else "<"
            segment_bytes, metadata_bytes = struct.unpack(f"{order}2Q", lead[12:])
            metadata, stated = stream.read(min(metadata_bytes, segment_bytes)), None
            for match in _TOKEN.finditer(metadata) if len(metadata) == metadata_bytes else ():
                if match[1]:
                    stated = history.get(match[1].decode(errors="replace"))
                elif stated is not None:
                    key, value = read_property(io.BytesIO(metadata[match.start() : match.end() + 99]), order)
                    if isinstance(value, float) or hasattr(value, "seconds"):
                        number = value if isinstance(value, float) else value.seconds + value.second_fractions / 2**64
                        stated[key].append(float(number))
            position += 28 + segment_bytes
            stream.seek(min(position, size))
    return history, position == size


def _timed(path: Path, array: Array, last: dict[str, Any], history: dict[str, list[float]]) -> Array:
    """Date a channel, and refuse or note one whose segments do not make one even run."""
    steps_s, starts_s = history["wf_increment"], history["wf_start_time"]
    if steps_s and not math.isclose(min(steps_s), max(steps_s), rel_tol=1e-4):
        cause = f"changes its rate: {excerpt(array.name)} has steps of {min(steps_s):g} to {max(steps_s):g} s"
        raise InputError(path, cause, "Save each rate in a file of its own")
    # One percent allows for a host's clock that is not the converter's.
    filled = array.length - min(last.get("wf_samples", 0), array.length)
    if steps_s and starts_s and starts_s[-1] - starts_s[0] > 1.01 * steps_s[0] * filled:
        detail = f"the segments of {excerpt(array.name)} span more time than its samples fill"
        array = replace(array, notes=(*array.notes, Note("lost-samples", detail)))
    start_s = starts_s[0] - _SECONDS_TO_1970 + last.get("wf_start_offset", 0) if starts_s else 0.0
    return replace(array, start_s=max(start_s, 0.0))


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    nptdms = import_extra(path, "nptdms", extra="tdms")
    # It prints its own warnings, which are reported here as the trace's.
    nptdms.log.log_manager.set_level(logging.ERROR)
    with library_reading(path, "TDMS"), _BoundedFile(io.FileIO(str(path))) as stream:
        yield nptdms.TdmsFile.open(stream)


def _values(path: Path, group: str, name: str, first: int) -> Iterator[NDArray[Any]]:
    with _opened(path) as file:
        for chunk in file[group][name].data_chunks():
            if chunk.offset + len(chunk) <= first:
                continue
            values = chunk[:]
            if values.dtype.kind == "M":
                values = values.astype("M8[ns]").view(np.int64)
            for start in range(max(first - chunk.offset, 0), len(values), BLOCK_SAMPLES):
                yield values[start : start + BLOCK_SAMPLES]
