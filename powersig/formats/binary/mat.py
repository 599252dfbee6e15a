"""MATLAB's files: version 4, in which PicoScope saves long captures, and versions 5 to 7, compressed or not.

scipy would load each array whole and allocates whatever size a header claims, so the elements are walked here.
"""

import io
import math
import struct
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from powersig.formats.binary import reads
from powersig.formats.binary.arrays import Array, Stored, stored_arrays, traces_from_arrays
from powersig.formats.files import MAX_ARRAYS, check_expansion, damaged, excerpt
from powersig.trace import ReadOptions, Trace

# Version 4 has no signature. This is a plausible type code, two sizes, the complex flag and a short name.
_V4_START = rb"([\0-\x34]\0\0\0.{8}[\0\1]\0\0\0[\2-\x41]\0\0\0|\0\0[\3\4].{9}\0\0\0[\0\1]\0\0\0[\2-\x41])[A-Za-z]"
_V4_TYPES = ("f8", "f4", "i4", "i2", "u2", "u1")
_V4_TEXT = 1

_TYPES = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 9: "f8", 12: "i8", 13: "u8"}
_MATRIX, _COMPRESSED = 14, 15
_STRUCT, _CHAR, _NUMERIC = 2, 4, range(6, 16)
_COMPLEX_OR_LOGICAL = 0x0A00
_PIECE_BYTES = 1 << 20
_MAX_DEPTH = 8
_BYTE = np.dtype("u1")


@reads("mat4", _V4_START)
def read_mat4(path: Path, options: ReadOptions, alone: bool) -> list[Trace]:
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
            if not 0 <= precision < len(_V4_TYPES) or kind > 2 or is_complex > 1 or name_bytes > 256:
                raise damaged(path, f"has a damaged header at byte {stream.tell() - 20:,}")
            name = stream.read(name_bytes).partition(b"\0")[0].decode("latin-1")
            dtype, offset = np.dtype(order + _V4_TYPES[precision]), stream.tell()
            end = offset + rows * columns * dtype.itemsize * (1 + is_complex)
            if end > size:
                needs = f"{excerpt(name)} needs {end - offset:,} bytes and {size - offset:,} are left"
                raise damaged(path, f"is cut short: its array {needs}")
            if kind == _V4_TEXT:
                letters = np.frombuffer(stream.read(min(rows * columns, 100) * dtype.itemsize), dtype)
                pairs.append((name, "".join(chr(int(letter)) for letter in letters.tolist() if 31 < letter < 256)))
            elif not kind and not is_complex:
                arrays += stored_arrays(name, (rows, columns), Stored(path, offset, dtype, 0), column_major=True)
            stream.seek(end)
    raise damaged(path, f"holds more than {MAX_ARRAYS:,} arrays")


class _Unpacked(io.RawIOBase):
    """The bytes of a compressed element, which starts at the file's position. It moves only forwards."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._unpacker, self._position = file, zlib.decompressobj(), 0

    def readinto(self, buffer: Any) -> int:
        filled = 0
        while filled < len(buffer) and not self._unpacker.eof:
            packed = self._unpacker.unconsumed_tail or self._file.read(1 << 16)
            data = self._unpacker.decompress(packed, len(buffer) - filled)
            if not (packed or data or self._unpacker.eof):
                raise EOFError
            buffer[filled : filled + len(data)] = data
            filled += len(data)
        self._position += filled
        return filled

    def seek(self, position: int, whence: int = io.SEEK_SET) -> int:
        while whence == io.SEEK_SET and self.read(min(max(position - self._position, 0), _PIECE_BYTES)):
            continue
        return self._position


_Element: TypeAlias = BinaryIO | _Unpacked


@contextmanager
def _unpacking(path: Path, start: int) -> Iterator[_Unpacked]:
    with path.open("rb") as file:
        file.seek(start)
        yield (element := _Unpacked(file))
        element.seek(sys.maxsize)  # zlib's checksum comes last


class _Walker:
    """Collects the arrays and texts of a file."""

    def __init__(self, path: Path, order: str) -> None:
        self.path, self.order, self.visits = path, order, 0
        self.arrays: list[Array] = []
        self.pairs: list[tuple[str, str]] = []

    def tag(self, element: _Element) -> tuple[int, int, int]:
        """Read a tag: the type, the size, and where the next tag is. Up to four bytes are packed into the tag."""
        (word,) = struct.unpack(f"{self.order}I", element.read(4))
        if word >> 16:
            return word & 0xFFFF, word >> 16, element.tell() + 4
        (size,) = struct.unpack(f"{self.order}I", element.read(4))
        check_expansion(self.path, packed_bytes=self.path.stat().st_size, unpacked_bytes=size)
        return word, size, element.tell() + size + -size % 8

    def small(self, element: _Element) -> bytes:
        _, size, end = self.tag(element)
        if size > _PIECE_BYTES:
            raise damaged(self.path, "has a damaged array header")
        data = element.read(size)
        element.seek(end)
        return data

    def matrix(self, element: _Element, whole: Stored, name: str, depth: int) -> None:
        """Collect one variable. `whole` stands for the bytes up to the end of its top-level element."""
        self.visits += 1
        if self.visits > MAX_ARRAYS:
            raise damaged(self.path, f"holds more than {MAX_ARRAYS:,} arrays")
        (flags,) = struct.unpack_from(f"{self.order}I", self.small(element))
        if flags & 0xFF not in (_STRUCT, _CHAR, *_NUMERIC) or flags & _COMPLEX_OR_LOGICAL:
            return
        sides = self.small(element)[:128]
        shape = struct.unpack_from(f"{self.order}{len(sides) // 4}I", sides)
        name += self.small(element).decode("latin-1")
        if flags & 0xFF == _STRUCT:
            if math.prod(shape) == 1 and depth < _MAX_DEPTH:
                self.fields(element, whole, name, depth)
            return
        code, size, _ = self.tag(element)
        if flags & 0xFF == _CHAR:
            text = element.read(min(size, 200)).replace(b"\0", b"").decode(errors="replace")
            self.pairs.append((name.rpartition("/")[2], text))
            return
        is_inside = element.tell() + size <= whole.length
        if code not in _TYPES or size != math.prod(shape) * np.dtype(_TYPES[code]).itemsize or not is_inside:
            raise damaged(self.path, "has an array that is not as long as it says")
        # MATLAB gives the array of its objects no name.
        if name:
            stored = replace(whole, offset=element.tell(), dtype=np.dtype(self.order + _TYPES[code]))
            self.arrays += stored_arrays(name, shape, stored, column_major=True)

    def fields(self, element: _Element, whole: Stored, name: str, depth: int) -> None:
        (width,) = struct.unpack(f"{self.order}I", self.small(element))
        names, end = self.small(element), 0
        for start in range(0, len(names), max(width, 1)):
            element.seek(end)
            _, size, end = self.tag(element)
            member = names[start : start + width].partition(b"\0")[0].decode("latin-1")
            if size:
                self.matrix(element, whole, f"{name}/{member}", depth + 1)


@reads("mat5", rb".{124}(\0\x01IM|\x01\0MI)")
def read_mat5(path: Path, options: ReadOptions, alone: bool) -> list[Trace]:
    """Open the arrays. The fields of a structure are named `structure/field`."""
    file_bytes = path.stat().st_size
    with path.open("rb") as file:
        walker = _Walker(path, "<" if file.read(128).endswith(b"IM") else ">")
        while head := file.read(8):
            code, size = struct.unpack(f"{walker.order}II", head)
            start = file.tell()
            if start + size > file_bytes:
                raise damaged(path, f"is cut short: an array needs {size:,} bytes and {file_bytes - start:,} are left")
            if code not in (_MATRIX, _COMPRESSED):
                raise damaged(path, f"has a damaged header at byte {start - 8:,}")
            if code == _COMPRESSED:
                end = walker.tag(element := _Unpacked(file))[2]
                walker.matrix(element, Stored(path, 0, _BYTE, end, opener=partial(_unpacking, path, start)), "", 0)
            else:
                walker.matrix(file, Stored(path, 0, _BYTE, start + size), "", 0)
            file.seek(start + size)
    return traces_from_arrays(path, "mat5", walker.arrays, options, alone, walker.pairs)
