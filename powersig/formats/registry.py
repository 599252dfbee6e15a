"""Recognise a recording by its first bytes and hand it to the module that reads it."""

import importlib
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from zoneinfo import ZoneInfo

from powersig.errors import InputError
from powersig.formats.faults import reading
from powersig.formats.stores import record_of
from powersig.trace import Block, ReadOptions, Trace

# A module has `read(path, options) -> Trace`, or `read_all(path, options, alone=False) -> list[Trace]` if its format
# holds several devices, or both. It is imported only when a file needs it. The first match wins.
SIGNATURES = {
    "npy": rb"\x93NUMPY",
    "npz": rb"PK\x03\x04",
    "psrec": rb"\x89PSREC\r\n",
    "wav": rb"(RIFF|RF64|BW64)....WAVE",
    "hdf5": rb"(.{512}|.{1024}|.{2048})?\x89HDF\r\n\x1a\n",
    "mat5": rb".{124}(\0\x01IM|\x01\0MI)",
    "parquet": rb"PAR1[\0-\x1f]",
    "tdms": rb"TDSm.\0\0\0",
    "lecroy": rb".{0,40}WAVEDESC\0",
    # Version 4 has no signature. This is a plausible type code, two sizes, the complex flag and a short name.
    "mat4": rb"([\0-\x34]\0\0\0.{8}[\0\1]\0\0\0[\2-\x41]\0\0\0|\0\0[\3\4].{9}\0\0\0[\0\1]\0\0\0[\2-\x41])[A-Za-z]",
    "text.reader": rb"",
}
_HEAD_BYTES = 2056


def open_trace(path: str | os.PathLike[str], options: ReadOptions = ReadOptions()) -> Trace:  # noqa: B008
    """Open one channel of a recording, whatever its format. Samples are read when the trace is streamed.

    Raises InputError for any file that cannot be used, either here or while it streams.
    """
    with reading(file := Path(path)):
        module = importlib.import_module(f"powersig.formats.{recognise(file, options)}")
        trace = module.read(file, options) if hasattr(module, "read") else module.read_all(file, options, True)[0]
    return _guarded(trace, path, options)


def open_traces(path: str | os.PathLike[str], options: ReadOptions = ReadOptions()) -> list[Trace]:  # noqa: B008
    """Open every device of a recording in one pass, in the order of their indices, or the one that `options` names."""
    with reading(file := Path(path)):
        module = importlib.import_module(f"powersig.formats.{recognise(file, options)}")
        found = module.read_all(file, options) if hasattr(module, "read_all") else [module.read(file, options)]
    return [_guarded(trace, path, options) for trace in found]


def _guarded(trace: Trace, path: str | os.PathLike[str], options: ReadOptions) -> Trace:
    def read(start_s: float) -> Iterator[Block]:
        with reading(Path(path)):
            yield from trace.read(start_s)

    return with_options(replace(trace, source=os.fspath(path), read=read), options)


def with_options(trace: Trace, options: ReadOptions) -> Trace:
    """Apply what the user said of the sensor, its coupling, the time zone and the stretch to read."""
    if trace.started and options.timezone and not (local := datetime.fromisoformat(trace.started)).tzinfo:
        trace = replace(trace, started=local.replace(tzinfo=ZoneInfo(options.timezone)).isoformat())
    return replace(
        trace,
        sensor=options.sensor or trace.sensor,
        coupling=trace.coupling if options.coupling == "auto" else options.coupling,
        start_s=options.start_s or 0.0,
        end_s=trace.end_s if options.end_s is None else options.end_s,
    )


def recognise(path: Path, options: ReadOptions) -> str:
    """Name the module that reads a file."""
    if path.is_dir():
        return "sidecapture"
    if path.exists() and not path.is_file():
        raise InputError(path, "is a pipe or a device, which cannot be read twice", "Save it to a file first")
    with path.open("rb") as stream:
        head = stream.read(_HEAD_BYTES)
    if not head:
        raise InputError(path, "is empty", "Check that the recording was saved")
    module = next(name for name, signature in SIGNATURES.items() if re.match(signature, head, re.DOTALL))
    if options.dtype is None:
        return "sidecapture" if module == "npy" and record_of(path) else module
    # Bare samples can pass for text or for MAT v4 by chance, but not for a format with a real signature.
    if module not in ("text.reader", "mat4"):
        raise InputError(path, f"is a {module} file, which states its own sample type", "Leave out --dtype")
    return "raw"
