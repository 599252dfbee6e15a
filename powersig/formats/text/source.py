"""From bytes to whole lines of UTF-8, whatever their compression, encoding and line ends."""

import codecs
import gzip
import io
import re
from collections.abc import Generator, Iterator
from itertools import chain
from pathlib import Path

from powersig.errors import InputError
from powersig.formats.files import MAX_LINE_BYTES, check_expansion, damaged
from powersig.trace import Note

GZIP_SIGNATURE = b"\x1f\x8b"
# What is made of a piece this large still fits a processor's cache.
PIECE_BYTES, _LONG_BYTES = 1 << 20, 1 << 23
_NOT_TEXT = re.compile("[\0-\x08\x0e-\x19\x1c-\x1f\ue000-\uf8ff]")
# Colours, the byte order mark at each join of files that were put together with cat, and the Ctrl-Z of DOS.
_NOISE = re.compile("\x1b\\[[0-9;]{0,20}[mK]|\ufeff|\x1a+\\Z".encode())
# Left to choose among all code pages, charset-normalizer takes the µ of "Zeit (µs)" for Chinese.
# Latin-1 is among these because it fits any bytes.
_NARROW = ["utf_8", "cp1252", "latin_1"]
_WIDE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
# A lone é or µ is Western. Three such bytes in a row could be of any script, and so could what looks like UTF-8.
_WORD = re.compile(rb"[\x80-\xff]{3}|[\xc2\xc3][\x80-\xbf]")
_FIRST_WORD = re.compile(rb"[\x80-\xff]{2}[\0-\x7f]{4}")
# Prometheus answers on one line.
_ANSWER = re.compile(rb'[\s[]*\{\s*"(?:status|data|metric)"')


class NotTextError(InputError):
    """The file is binary."""


def text_chunks(path: Path, remarks: list[str | Note], *, by_line: bool = True) -> Generator[bytes]:
    """Read any text file, gzipped or not, as `whole_lines`. `remarks` grows while it is read."""
    return whole_lines(path, unpacked(path, remarks), remarks, by_line=by_line)


def whole_lines(
    path: Path, pieces: Iterator[bytes], remarks: list[str | Note], *, by_line: bool = True
) -> Generator[bytes]:
    """Yield UTF-8 in chunks that end in a line feed. A last line that has none comes alone.

    Without `by_line` they may also end in a comma, so that a line can have any length, as in JSON.
    """
    rest, after_return = b"", False
    for text in _as_utf8(path, filter(None, pieces), remarks):
        # A CR ends its line at once, since the LF that may follow it in a growing file could be long in coming.
        piece, after_return = text.removeprefix(b"\n" * after_return), text.endswith(b"\r")
        if b"\r" in piece:
            piece = io.IncrementalNewlineDecoder(None, translate=True).decode(piece.decode(), final=True).encode()
        by_line = by_line and not _ANSWER.match(piece)
        stop = b"\n" if by_line or b"\n" in piece else b","
        if len(rest) + (piece.find(stop) + 1 or len(piece)) > MAX_LINE_BYTES + 1:
            raise InputError(path, f"has a line longer than {MAX_LINE_BYTES >> 20} MB", "Save one sample on each line")
        if end := piece.rfind(stop) + 1:
            yield _without_noise(rest + memoryview(piece)[:end])
        rest = piece[end:] if end else rest + piece
    if last := _without_noise(rest):
        yield last


def _without_noise(lines: bytes) -> bytes:
    return _NOISE.sub(b"", lines) if any(first in lines for first in b"\x1b\x1a\xef") else lines


def _as_utf8(path: Path, pieces: Iterator[bytes], remarks: list[str | Note]) -> Iterator[bytes]:
    """The first piece that is not plain ASCII settles the encoding."""
    head, decoder = b"", None
    while len(head) < 4 and (piece := next(pieces, b"")):
        head += piece
    for piece in chain([head], pieces):
        if not decoder and (b"\0" in head[:4] or not piece.isascii()):
            decoder = codecs.getincrementaldecoder(encoding := _encoding(piece))("replace")
        text = decoder.decode(piece) if decoder else piece[:4096].decode()
        if decoder and ("\ufffd" in text or (not encoding.startswith("utf") and _WORD.search(piece))):
            remark = f"is not all UTF-8, and is read as {encoding}, so some letters may be wrong; save it as UTF-8"
            remarks += [remark] * (remark not in remarks)
        if piece is head:
            # A crash can leave zeros at the end of a log, which does not make it binary.
            start = text[:4096].rstrip("\0") or text[:4096]
            if len(_NOT_TEXT.findall(start)) > len(start) / 50 or sum(map(str.isascii, start)) < len(start) / 20:
                mend = "Export it as CSV, MAT or WAV, or unpack it; for bare samples give --dtype and --rate"
                raise NotTextError(path, "is not in a format that powersig reads", mend)
        yield text.encode() if decoder else piece
    if decoder:
        yield decoder.decode(b"", final=True).encode()


def _encoding(piece: bytes) -> str:
    from charset_normalizer import from_bytes

    # A piece may end within a letter, and a stray byte further on must not count against UTF-8.
    sample = piece[: word.end() // 4 * 4] if (word := _FIRST_WORD.search(piece)) else piece + bytes(-len(piece) % 4)
    encodings = _NARROW + _WIDE * (b"\0" in piece[:4096]) + ["cp1251"] * bool(_WORD.search(piece))
    matches = from_bytes(sample, cp_isolation=encodings, threshold=100, preemptive_behaviour=False)
    # They are ranked as prose, which puts UTF-8 with ∞ or a minus sign in it behind a code page.
    best = min(matches, key=lambda match: match.encoding != "utf_8" or not match.multi_byte_usage)
    return codecs.lookup(best.encoding).name


def unpacked(path: Path, remarks: list[str | Note]) -> Iterator[bytes]:
    """Read the bytes of a file, gzipped or not."""
    with path.open("rb") as stream:
        if not stream.peek(2).startswith(GZIP_SIGNATURE):
            # Each piece costs something for every GPU in it, which only a long log notices.
            yield from iter(lambda: stream.read(PIECE_BYTES * (3 if stream.tell() > _LONG_BYTES else 1)), b"")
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
