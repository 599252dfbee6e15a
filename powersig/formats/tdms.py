"""National Instruments TDMS. Needs the tdms extra."""

import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from powersig.errors import InputError
from powersig.formats.arrays import Array, trace_from_arrays
from powersig.formats.faults import damaged, import_extra, library_reading
from powersig.formats.limits import BLOCK_SAMPLES
from powersig.trace import CutShort, ReadOptions, Trace


class _BoundedFile(io.BufferedReader):
    """Never sets aside more memory for a read than the file could fill, whatever a damaged length asks for."""

    def read(self, size: int | None = -1, /) -> bytes:
        return super().read(min(size, Path(self.name).stat().st_size) if size and size > 1 << 20 else size)


def read(path: Path, options: ReadOptions) -> Trace:
    """Open one channel of real numbers. Channels are named `group/channel` where there are several groups."""
    arrays, unreadable, notes = [], [], tuple[str, ...]()
    with _opened(path) as file:
        groups = [group for group in file.groups() if group.channels()]
        names = []
        for group, channel in [(each, member) for each in groups for member in each.channels()]:
            name = f"{group.name}/{channel.name}" if len(groups) > 1 else channel.name
            names.append(name)
            if len(channel) > path.stat().st_size:
                raise damaged(path, "is cut short, or claims more samples than it could hold")
            if channel.dtype.kind not in "fiuM" or not len(channel):
                unreadable.append(name)
                continue
            stated = [*channel.properties.items(), *group.properties.items(), *file.properties.items()]
            pairs = (("unit", "ns"),) * (channel.dtype.kind == "M") + tuple((key, str(value)) for key, value in stated)
            arrays.append(Array(name, len(channel), partial(_values, path, group.name, channel.name), pairs))
        if file.file_status.incomplete_final_segment or not _ends_on_a_segment(path):
            notes = (CutShort("the last segment is cut short; reading what it holds"),)
    if options.channel in unreadable:
        raise InputError(path, f"has no real numbers in its channel {options.channel!r}", "Choose another channel")
    return replace(trace_from_arrays(path, "tdms", arrays, options, warnings=notes), channels=tuple(names))


def _ends_on_a_segment(path: Path) -> bool:
    """Follow the segments' lengths, since npTDMS passes silently over one that is cut within its first bytes."""
    position, size = 0, path.stat().st_size
    with path.open("rb") as stream:
        while len(lead := stream.read(28)) == 28:
            position += 28 + int.from_bytes(lead[12:20], "big" if lead[4] & 0x40 else "little")
            stream.seek(min(position, size))
    return position == size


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
