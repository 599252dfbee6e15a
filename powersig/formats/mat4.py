"""MAT version 4, in which PicoScope saves long captures. Streamed, since scipy would load each array whole."""

import struct
from pathlib import Path

import numpy as np

from powersig.formats.arrays import Array, stored_arrays, traces_from_arrays
from powersig.formats.faults import damaged, excerpt
from powersig.formats.limits import MAX_ARRAYS
from powersig.formats.stored import Stored
from powersig.trace import ReadOptions, Trace

_TYPES = ("f8", "f4", "i4", "i2", "u2", "u1")
_TEXT = 1


def read_all(path: Path, options: ReadOptions, alone: bool = False) -> list[Trace]:
    """Open the arrays. Each follows a header of five integers: type, rows, columns, complex, length of the name."""
    arrays: list[Array] = []
    pairs: list[tuple[str, str]] = []
    size = path.stat().st_size
    with path.open("rb") as stream:
        for _ in range(MAX_ARRAYS):
            if not (head := stream.read(20)):
                return traces_from_arrays(path, "mat4", arrays, options, alone, pairs)
            order = "<" if head[2:4] == b"\0\0" else ">"
            code, rows, columns, is_complex, name_bytes = struct.unpack(f"{order}5I", head)
            precision, kind = divmod(code - 1000 * (order == ">"), 10)
            if not 0 <= precision < len(_TYPES) or kind > 2 or is_complex > 1 or name_bytes > 256:
                raise damaged(path, f"has a damaged header at byte {stream.tell() - 20:,}")
            name = stream.read(name_bytes).partition(b"\0")[0].decode("latin-1")
            dtype, offset = np.dtype(order + _TYPES[precision]), stream.tell()
            end = offset + rows * columns * dtype.itemsize * (1 + is_complex)
            if end > size:
                needs = f"{excerpt(name)} needs {end - offset:,} bytes and {size - offset:,} are left"
                raise damaged(path, f"is cut short: its array {needs}")
            if kind == _TEXT:
                letters = np.frombuffer(stream.read(min(rows * columns, 100) * dtype.itemsize), dtype)
                pairs.append((name, "".join(chr(int(letter)) for letter in letters.tolist() if 31 < letter < 256)))
            elif not kind and not is_complex:
                arrays += stored_arrays(name, (rows, columns), Stored(path, offset, dtype, 0), column_major=True)
            stream.seek(end)
    raise damaged(path, f"holds more than {MAX_ARRAYS:,} arrays")
