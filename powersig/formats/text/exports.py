"""The layouts of logs that are no plain table, each with how it is put into columns or why it is refused.

A new one is an entry in `EXPORTS`. The rest of the reader then sees a table like any other.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NoReturn

import msgspec

from powersig.errors import InputError
from powersig.formats.description import checked, load_json
from powersig.formats.files import MAX_METADATA_BYTES
from powersig.formats.text.structure import deep_lines, top_lines

# Prometheus's text format: a series with its labels, a value, and perhaps a time.
_SCRAPED = re.compile(rb'^(\w*\{\w+="[^\t\n]*"}|\w+) +([\w.+-]+)(?: +([\d.]+))? *$', re.MULTILINE)
# `ts` stamps every line that a monitor prints, its two header lines too.
_STAMPED_HEADER = re.compile(rb"^(?:\w{3} +)?[\[\d][\d :./TZ+\]-]{7,40} (?:(#? ?(?=I[Dd]x? ))|#)", re.MULTILINE)
# A loop prints the date, and then calls rocm-smi.
_LONE_STAMP = re.compile(rb"^(?:[\w ./-]{0,24}\d:\d\d:\d\d[\w .:+-]{0,24}|1\d{9}[\d.]*)$", re.MULTILINE)
_JSON = re.compile(rb'\s*(\[\s*)?\{\s*"')
_NAMED_VALUE = re.compile(r"\s*([A-Za-z][^:,;\t|=]*?)\s*:\s+\S")
# A log that was pasted from a page has no-break spaces, and `date` puts one before AM. Those that group thousands stay.
_NO_BREAK = re.compile(r"[\u00a0\u202f](?:(?<!\d.)|(?!\d{3}(?!\d)))")
_START_BYTES = 1 << 16
_AS_CSV, _AS_TWO_COLUMNS = "Save the time, GPU and watts as CSV", "Save the time and the watts as two columns"


class _QueriedSeries(msgspec.Struct):
    metric: dict[str, str]
    values: list[tuple[float, str]]


@dataclass(frozen=True)
class Export:
    """`is_shown` says whether a file's first lines have this layout. `rewrite` gives all its chunks again as rows."""

    is_shown: Callable[[bytes], object]
    rewrite: Callable[[Path, Iterator[bytes]], Iterator[bytes]]


def as_columns(path: Path, top: bytes, chunks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """Give a file's first lines and the rest again, rewritten if the first show that they need it."""
    top, chunks = _plainly_spaced(top), map(_plainly_spaced, chunks)
    for export in EXPORTS.values():
        if export.is_shown(top):
            rewritten = export.rewrite(path, chain([top], chunks))
            return next(rewritten), rewritten
    return top, chunks


def _plainly_spaced(lines: bytes) -> bytes:
    return lines if lines.isascii() else _NO_BREAK.sub(" ", lines.decode(errors="replace")).encode()


def _refuse(cause: str, mend: str, path: Path, _: Iterator[bytes]) -> NoReturn:
    raise InputError(path, cause, mend)


def _repeats(pattern: re.Pattern[bytes], top: bytes) -> bool:
    return len(pattern.findall(top, 0, _START_BYTES)) > 1


def _is_json(top: bytes) -> bool:
    """One line of JSON may be no more than the heading of a table."""
    start = top[:_START_BYTES]
    return (
        bool(_JSON.match(start)) and len(re.findall(rb'(?m)^ *(?:[][{}]|"[^"\n]*":)', start)) > start.count(b"\n") / 2
    )


def _is_named_values(top: bytes) -> bool:
    lines = deep_lines(top_lines(top))
    names = [re.sub(r"\d", "", match[1]) for match in map(_NAMED_VALUE.match, lines) if match]
    return len(names) > 0.7 * len(lines) and 2 < len(set(names)) < len(names)


def _first_scraped(top: bytes) -> re.Match[bytes] | None:
    return next((match for match in _SCRAPED.finditer(top[:_START_BYTES]) if b"{" in match[1]), None)


def _scraped(path: Path, chunks: Iterator[bytes]) -> Iterator[bytes]:
    first = _first_scraped(top := next(chunks))
    # The names take the place of the opening comment, so that the lines keep their numbers.
    top = b"series\tvalue" + b"\ttime" * bool(first and first[3]) + b"\n" + re.sub(rb"\A#.*\n", b"", top)
    return map(partial(_SCRAPED.sub, rb"\1\t\2\t\3"), chain([top], chunks))


def _unstamped(path: Path, chunks: Iterator[bytes]) -> Iterator[bytes]:
    for chunk in chunks:
        yield _STAMPED_HEADER.sub(lambda start: (b"#time" if start[1] is None else b"#id").ljust(len(start[0])), chunk)


def _carried(path: Path, chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Put the last stamp before each of rocm-smi's rows."""
    stamp = b""
    for chunk in chunks:
        lines = chunk.split(b"\n")
        for number, line in enumerate(lines):
            if line.startswith(b"GPU["):
                lines[number] = stamp + b": " + line
            elif _LONE_STAMP.fullmatch(line):
                stamp, lines[number] = line, b""
        yield b"\n".join(lines)


def _query_result(path: Path, chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Read the answer of Prometheus's `query_range`."""
    content = bytearray()
    for chunk in chunks:
        content += chunk
        if len(content) > MAX_METADATA_BYTES:
            raise InputError(path, f"is more than {MAX_METADATA_BYTES >> 20} MB of JSON", "Query a shorter range")
    data, lines = checked(path, load_json(path, bytes(content)).get("data"), dict[str, object]), ["series\tvalue\ttime"]
    for series in checked(path, data.get("result"), list[_QueriedSeries]):
        name = "{" + ",".join(f'{key}="{" ".join(value.split())[:80]}"' for key, value in series.metric.items()) + "}"
        lines += [f"{name}\t{value}\t{time_s}" for time_s, value in series.values]
    yield "".join(f"{line}\n" for line in lines).encode(errors="replace")


# The first that a file shows is taken.
EXPORTS = {
    "query_range": Export(lambda top: _JSON.match(top) and re.search(rb'"resultType":\s*"matrix"', top), _query_result),
    "other JSON": Export(_is_json, partial(_refuse, "is JSON, and no range of Prometheus series", _AS_CSV)),
    "Prometheus's text": Export(_first_scraped, _scraped),
    "a monitor through ts": Export(partial(_repeats, _STAMPED_HEADER), _unstamped),
    "rocm-smi after date": Export(lambda top: b"\nGPU[" in top[:_START_BYTES] and _repeats(_LONE_STAMP, top), _carried),
    "tegrastats": Export(
        lambda top: any(re.search(r"\bRAM \d+/\d+MB", line) for line in deep_lines(top_lines(top))),
        partial(_refuse, "is a log of tegrastats, which powersig does not read", _AS_TWO_COLUMNS),
    ),
    "named values": Export(
        _is_named_values,
        partial(
            _refuse, "is no table, but blocks of named values, as ipmitool and nvidia-smi -q print", _AS_TWO_COLUMNS
        ),
    ),
}
