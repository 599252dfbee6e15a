"""Read a log as one text across its rotations: while it grows, and afterwards from the files that they left."""

import os
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

from powersig.errors import InputError
from powersig.formats.facts import with_options
from powersig.formats.files import first_bytes, reading
from powersig.formats.text.source import PIECE_BYTES, unpacked, whole_lines
from powersig.trace import ReadOptions, Trace

_POLL_S = 0.05
_TAIL_BYTES = 1024
_MOST_BEHIND = 4  # rotations that can pass while one piece is judged
# The reader reports this as it does any line that is no row: with a warning, or as lost samples if rows have no times.
_BREAK = b"\nthe log was truncated here and no copy of it was found\n"


def rotated_copies(path: Path, since_s: float = 0.0) -> list[Path]:
    """List the files such as `smi.csv.1` and `smi-20260301.csv.gz` that were made or renamed since, oldest first."""
    suffix = f"({re.escape(path.suffix)})?"
    name = re.compile(rf"{re.escape(path.stem)}{suffix}[._-](\d[\d._:T-]*|old|bak){suffix}(\.gz)?")
    with suppress(OSError):
        found = {each: each.stat() for each in path.parent.iterdir() if name.fullmatch(each.name) and each.is_file()}
        return sorted((each for each in found if found[each].st_ctime >= since_s), key=lambda e: found[e].st_mtime_ns)
    return []


def joined_pieces(paths: Sequence[Path]) -> Iterator[bytes]:
    for path in paths:
        with reading(path):
            # A logger that does not append goes on at its old place in a truncated file, after a run of zeros.
            yield from (piece.lstrip(b"\0") if piece.startswith(bytes(4)) else piece for piece in unpacked(path, []))


def open_rotated(paths: Sequence[Path], options: ReadOptions) -> list[Trace]:
    """Open every device of a text log from its files, oldest first. Only the first needs a header."""
    from powersig.formats.text.log import read_text

    path = paths[-1]
    traces = read_text(path, options, False, lambda remarks: whole_lines(path, joined_pieces(paths), remarks))
    return [with_options(replace(each, source=str(path)), options) for each in traces]


def growing_pieces(path: Path, stop: threading.Event, size: int, *, is_text: bool) -> Iterator[bytes]:
    """Follow a file until `stop`, in pieces of up to `size` bytes. Only text goes on in the next file of that name."""
    position, tail = 0, b""
    while not stop.is_set():
        with reading(path), path.open("rb", 0) as stream:
            while not stop.is_set():
                # Asked before the read, so that the old file is read to its end after the logger has left it.
                is_left = _has_successor(path, os.fstat(stream.fileno()), is_text=is_text)
                stream.seek(position - len(tail))
                # The last bytes are read again, since a truncated file may have grown back since.
                if is_cut := not (data := stream.read(len(tail) + size)).startswith(tail):
                    break
                if piece := data[len(tail) :]:
                    position, tail = position + len(piece), data[-_TAIL_BYTES:]
                    yield piece.lstrip(b"\0") if is_text and data.startswith(bytes(4)) else piece
                elif is_left:
                    break
                else:
                    stop.wait(_POLL_S)
            else:
                return
        if not is_text:
            raise InputError(path, "was replaced or cut while it was followed", "Start the monitor again")
        if not is_cut and _rest_of(path, position, tail):
            continue  # it was only saved anew
        yield b"\n" * (not is_cut and tail[-1:] not in b"\n\0")
        yield from _unread(path, position, tail) or [_BREAK] * is_cut
        position, tail = 0, b""


def _has_successor(path: Path, followed: os.stat_result, *, is_text: bool) -> bool:
    """A new file may stand empty, or with a header alone, while the logger still writes to the old one."""
    try:
        is_other = not os.path.samestat(path.stat(), followed)
    except FileNotFoundError:
        return not is_text
    return is_other and (not is_text or (first_bytes(path, PIECE_BYTES) or b"").count(b"\n") > 1)


def _unread(path: Path, position: int, tail: bytes) -> Iterator[bytes] | None:
    """Give the rest of the rotated file that was read up to `position`, and any that were rotated after it."""
    copies = rotated_copies(path)[-_MOST_BEHIND:]
    for number in reversed(range(len(copies))):
        if rest := _rest_of(copies[number], position, tail):
            return chain(rest, joined_pieces(copies[number + 1 :]))
    return None


def _rest_of(path: Path, position: int, tail: bytes) -> Iterator[bytes] | None:
    """Give what follows `position` in a file, if it has the `tail` just before it."""
    pieces, end, data = unpacked(path, []), 0, b""
    with suppress(OSError, EOFError):
        while end < position and (piece := next(pieces, b"")):
            end, data = end + len(piece), data[-len(tail) :] + piece
    cut = len(data) - (end - position)
    return chain([data[cut:]], pieces) if tail and end >= position and data[:cut].endswith(tail) else None
