"""From bytes to whole lines of UTF-8, whatever their compression, encoding and line ends."""

import codecs
import gzip
import json
import re
from collections.abc import Generator, Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from powersig.errors import InputError
from powersig.formats.faults import check_expansion, damaged
from powersig.formats.limits import MAX_LINE_BYTES
from powersig.trace import Note

GZIP_SIGNATURE = b"\x1f\x8b"
# What is made of a piece this large still fits a processor's cache.
PIECE_BYTES = 1 << 20
_NOT_TEXT = re.compile("[\0-\x08\x0e-\x19\x1c-\x1f\ue000-\uf8ff]")
# Colours, the byte order mark at each join of files that were put together with cat, and the Ctrl-Z of DOS.
_NOISE = re.compile("\x1b\\[[0-9;]{0,20}[mK]|\ufeff|\x1a+\\Z")
# Left to choose among all code pages, charset-normalizer takes the µ of "Zeit (µs)" for Chinese.
_WESTERN, _CYRILLIC = "cp1252", "cp1251"
# A lone é or µ is Western. Three such bytes in a row could be of any script.
_WORD = re.compile(rb"[\x80-\xff]{3}")


class NotTextError(InputError):
    """The file is binary."""


def text_chunks(path: Path, remarks: list[str | Note], *, by_line: bool = True) -> Generator[bytes]:
    """Read any text file, gzipped or not, as `whole_lines`. `remarks` grows while it is read."""
    return whole_lines(path, _unpacked(path, remarks), remarks, by_line=by_line)


def whole_lines(
    path: Path, pieces: Iterator[bytes], remarks: list[str | Note], *, by_line: bool = True
) -> Generator[bytes]:
    """Yield UTF-8 in chunks that end in a line feed. A last line that has none comes alone.

    Without `by_line` they may also end in a comma, so that a line can have any length, as in JSON.
    """
    head, rest = b"", b""
    while len(head) < 4 and (piece := next(pieces, b"")):
        head += piece
    encoding = json.detect_encoding(head)
    # A crash can leave zeros at the end of a log, which does not make it binary.
    start = (head[:4096].rstrip(b"\0") or head[:4096]).decode(encoding, "replace")
    if len(_NOT_TEXT.findall(start)) > len(start) / 50 or sum(map(str.isascii, start)) < len(start) / 20:
        mend = "Export it as CSV, MAT or WAV, or unpack it; for bare samples give --dtype and --rate"
        raise NotTextError(path, "is not in a format that powersig reads", mend)
    pieces, after_return = chain([head], filter(None, pieces)), False
    if not encoding.startswith("utf-8"):
        pieces = map(str.encode, codecs.iterdecode(pieces, encoding, "replace"))
    for piece in pieces:
        piece, after_return = piece.removeprefix(b"\n" * after_return), piece.endswith(b"\r")
        piece = _line_feeds(piece) if b"\r" in piece else piece
        stop = b"\n" if by_line or b"\n" in piece else b","
        if len(rest) + (piece.find(stop) + 1 or len(piece)) > MAX_LINE_BYTES + 1:
            raise InputError(path, f"has a line longer than {MAX_LINE_BYTES >> 20} MB", "Save one sample on each line")
        if end := piece.rfind(stop) + 1:
            yield _plain(rest + memoryview(piece)[:end], remarks)
        rest = piece[end:] if end else rest + piece
    if last := _plain(rest, remarks):
        yield last


def _line_feeds(piece: bytes) -> bytes:
    """Deleting one byte is several times faster than replacing two, and does the same unless a CR stands alone."""
    codes = np.frombuffer(piece, np.uint8)
    if ((codes[:-1] == ord("\r")) & (codes[1:] != ord("\n"))).any():
        return piece.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return piece.replace(b"\r", b"") + b"\n" * piece.endswith(b"\r")


def _plain(data: bytes, remarks: list[str | Note]) -> bytes:
    """Give lines as UTF-8. Bytes that were not UTF-8 are a code page, unless more of the text was."""
    if data.isascii() and b"\x1b" not in data and b"\x1a" not in data:
        return data
    text, encoding = data.decode(errors="surrogateescape"), "utf-8"
    if strays := len(re.findall("[\udc80-\udcff]", text)):
        if strays > len(re.findall("[^\0-\x7f\udc80-\udcff]", text)):
            encoding = _code_page(b"\n".join(line for line in data.split(b"\n") if not line.isascii()))
        remark = f"is not all UTF-8, and is read as {encoding}, so some letters may be wrong; save it as UTF-8"
        if (encoding == "utf-8" or _WORD.search(data)) and remark not in remarks:
            remarks.append(remark)
    return _NOISE.sub("", data.decode(encoding, "replace")).encode()


def _code_page(lines: bytes) -> str:
    from charset_normalizer import from_bytes

    pages = [_WESTERN, _CYRILLIC] if _WORD.search(lines) else [_WESTERN]
    match = from_bytes(lines, cp_isolation=pages, threshold=10, preemptive_behaviour=False).best()
    return match.encoding if match else "utf-8"


def _unpacked(path: Path, remarks: list[str | Note]) -> Iterator[bytes]:
    with path.open("rb") as stream:
        if not stream.peek(2).startswith(GZIP_SIGNATURE):
            yield from iter(lambda: stream.read(PIECE_BYTES), b"")
            return
        total, pending = 0, bytearray()
        try:
            with gzip.GzipFile(fileobj=stream) as unpacker:
                # read1 hands over what precedes a cut, which read would lose.
                while data := unpacker.read1(PIECE_BYTES - len(pending)):
                    total += len(data)
                    pending += data
                    check_expansion(path, packed_bytes=stream.tell(), unpacked_bytes=total)
                    if len(pending) == PIECE_BYTES:
                        yield bytes(pending)
                        pending.clear()
        except EOFError:
            if not total:
                raise
            remarks.append(Note("cut-short", "the compressed file is cut short; reading what it holds"))
        except gzip.BadGzipFile as error:
            raise damaged(path, "holds damaged compressed data") from error
        yield bytes(pending)
