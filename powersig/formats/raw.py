"""Bare samples with no header, whose type and rate the user states."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from powersig.errors import InputError
from powersig.formats.arrays import Array, traces_from_arrays
from powersig.formats.stored import Stored
from powersig.trace import Note, ReadOptions, Trace

_TYPE = re.compile(r"([<>]?)(?:(int|uint|float)(8|16|32|64)|([iuf][1248]))")


def sample_type(name: str | None) -> np.dtype[Any]:
    """Samples are little-endian unless the type starts with `>`."""
    match = _TYPE.fullmatch((name or "").lower())
    code = match and (match[4] or f"{match[2][0]}{int(match[3]) // 8}")
    if not match or code == "f1":
        mend = "Give one such as int16, uint8 or float32, with > before it for big-endian"
        raise InputError("--dtype", f"{name!r} is not a sample type", mend)
    return np.dtype(f"{match[1] or '<'}{code}")


def read(path: Path, options: ReadOptions) -> Trace:
    """Open one channel of samples that lie back to back."""
    dtype = sample_type(options.dtype)
    length, spare = divmod(path.stat().st_size, dtype.itemsize)
    cut = Note("cut-short", f"the last {spare} bytes are not a whole sample; the file is cut short or of another type")
    array = Array("", length, Stored(path, 0, dtype, length), notes=(cut,) * bool(spare))
    return traces_from_arrays(path, "raw", [array], options, True)[0]
