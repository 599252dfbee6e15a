"""From a file's bytes to whole lines of UTF-8, whatever its compression, encoding and line ends."""

import codecs
import gzip
import re
from collections.abc import Generator, Iterator
from pathlib import Path

import numpy as np

from powersig.errors import InputError
from powersig.formats.faults import check_expansion, damaged
from powersig.formats.limits import MAX_LINE_BYTES
from powersig.trace import CutShort

_FIRST_BYTES = 1 << 16
# What is made of a piece this large still fits a processor's cache.
_PIECE_BYTES = 1 << 20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_CONTROLS = re.compile(rb"[\0-\x08\x0e-\x19\x1c-\x1f]")
_LINE_END = re.compile(rb"[\r\n]")
_COLOURS = re.compile(rb"\x1b\[[0-9;]{0,20}[mK]")


class NotTextError(InputError):
    """The file is binary."""


def text_chunks(path: Path, warnings: list[str]) -> Generator[bytes]:
    """Yield a file as chunks of whole lines that end in a line feed. A last line that has none comes alone."""
    rest = b""
    for number, data in enumerate(_recoded(_unpacked(path, warnings))):
        if number == 0:
            check_is_text(path, data)
        # A final carriage return waits, since its line feed may come in the next piece.
        end = data.rfind(b"\n") + 1 or data.rfind(b"\r", 0, -1) + 1
        room = MAX_LINE_BYTES - len(rest)
        if len(data) > room and not _LINE_END.search(data, 0, room + 1):
            raise InputError(path, f"has a line longer than {MAX_LINE_BYTES >> 20} MB", "Save one sample on each line")
        if end:
            yield tidy(b"".join((rest, memoryview(data)[:end])))
        rest = data[end:] if end else rest + data
    # DOS ends a file with Ctrl-Z.
    if rest := rest.rstrip(b"\x1a"):
        yield tidy(rest)


def _unpacked(path: Path, warnings: list[str]) -> Iterator[bytes]:
    with path.open("rb") as stream:
        if stream.peek(2)[:2] != b"\x1f\x8b":
            yield stream.read(_FIRST_BYTES)
            yield from iter(lambda: stream.read(_PIECE_BYTES), b"")
            return
        total, pending = 0, bytearray()
        try:
            with gzip.GzipFile(fileobj=stream) as unpacker:
                # read1 hands over what precedes a cut, which read would lose.
                while data := unpacker.read1(_PIECE_BYTES - len(pending)):
                    total += len(data)
                    pending += data
                    check_expansion(path, packed_bytes=stream.tell(), unpacked_bytes=total)
                    if len(pending) == _PIECE_BYTES:
                        yield bytes(pending)
                        pending.clear()
        except EOFError:
            if not total:
                raise
            warnings.append(CutShort("the compressed file is cut short; reading what it holds"))
        except gzip.BadGzipFile as error:
            raise damaged(path, "holds damaged compressed data") from error
        yield bytes(pending)


def _recoded(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Turn UTF-16 and UTF-32 into UTF-8. Narrow encodings pass, since only whole lines show which they are."""
    first = next(pieces)
    encoding = next((name for mark, name in _MARKS if first.startswith(mark)), None) or _unmarked_utf16(first[:512])
    if encoding is None:
        yield first
        yield from pieces
        return
    decoder = codecs.getincrementaldecoder(encoding)("replace")
    yield decoder.decode(first).encode()
    for piece in pieces:
        yield decoder.decode(piece).encode()
    yield decoder.decode(b"", final=True).encode()


def _unmarked_utf16(head: bytes) -> str | None:
    for encoding, low, high in (("utf-16-le", head[::2], head[1::2]), ("utf-16-be", head[1::2], head[::2])):
        if high.count(0) > 0.8 * len(high) and 0 not in low:
            return encoding
    return None


def check_is_text(path: Path, data: bytes) -> None:
    # A crash can leave zeros at the end of a log, which does not make it binary.
    head = data[:4096].rstrip(b"\0") or data[:4096]
    if len(_CONTROLS.findall(head)) > len(head) / 50:
        mend = "Export it as CSV, MAT or WAV, or unpack it; for bare samples give --dtype and --rate"
        raise NotTextError(path, "is not in a format that powersig reads", mend)


def tidy(lines: bytes) -> bytes:
    """Make whole lines plain: line feeds, UTF-8, and no colours or byte order marks."""
    if b"\r" in lines:
        # Deleting one byte is several times faster than replacing two, and does the same unless a CR stands alone.
        codes = np.frombuffer(lines, np.uint8)
        is_crlf = codes[-1] != 13 and not ((codes[:-1] == 13) & (codes[1:] != 10)).any()
        lines = lines.replace(b"\r", b"") if is_crlf else lines.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if b"\x1b" in lines:
        lines = _COLOURS.sub(b"", lines)
    if lines.isascii():
        return lines
    # Files joined with cat have a mark at each join.
    lines = lines.replace(codecs.BOM_UTF8, b"")
    try:
        codecs.getincrementaldecoder("utf-8")().decode(lines)
    except UnicodeDecodeError:
        return lines.decode("cp1252", "replace").encode()
    return lines.decode(errors="replace").encode()
