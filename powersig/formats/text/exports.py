"""Put into columns the exports that have a table's content but not its shape."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path

import msgspec

from powersig.errors import InputError
from powersig.formats.description import checked, load_json
from powersig.formats.limits import MAX_METADATA_BYTES

# Prometheus's text format: a series with its labels, a value, and perhaps a time.
_SCRAPED = re.compile(rb'^(\w*\{\w+="[^\t\n]*"}|\w+) +([\w.+-]+)(?: +([\d.]+))? *$', re.MULTILINE)
# `ts` stamps every line that a monitor prints, its two header lines too.
_STAMPED_HEADER = re.compile(rb"^(?:\w{3} +)?[\[\d][\d :./TZ+\]-]{7,40} (?:(#? ?(?=I[Dd]x? ))|#)", re.MULTILINE)
# A loop prints the date, and then calls rocm-smi.
_LONE_STAMP = re.compile(rb"^(?:[\w ./-]{0,24}\d:\d\d:\d\d[\w .:+-]{0,24}|1\d{9}[\d.]*)$", re.MULTILINE)
# A log that was pasted from a page has no-break spaces, and `date` puts one before AM. Those that group thousands stay.
_NO_BREAK = re.compile(r"[\u00a0\u202f](?:(?<!\d.)|(?!\d{3}(?!\d)))")


class _Series(msgspec.Struct):
    metric: dict[str, str]
    values: list[tuple[float, str]]


def as_columns(path: Path, top: bytes, chunks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """Give a file's first lines and the rest again, rewritten if the first show that they need it."""
    top, chunks = _plainly_spaced(top), map(_plainly_spaced, chunks)
    start = top[: 1 << 16]
    if re.match(rb'\s*(\[\s*)?\{\s*"', start):
        if re.search(rb'"resultType":\s*"matrix"', top):
            return _query_result(path, top, chunks), iter(())
        # One line of JSON may be no more than the heading of a table.
        if len(re.findall(rb'(?m)^ *(?:[][{}]|"[^"\n]*":)', start)) > start.count(b"\n") / 2:
            raise InputError(path, "is JSON, and no range of Prometheus series", "Save the time, GPU and watts as CSV")
    if scraped := next((match for match in _SCRAPED.finditer(start) if b"{" in match[1]), None):
        rewrite: Callable[[bytes], bytes] = partial(_SCRAPED.sub, rb"\1\t\2\t\3")
        # The names take the place of the opening comment, so that the lines keep their numbers.
        top = b"series\tvalue" + b"\ttime" * bool(scraped[3]) + b"\n" + re.sub(rb"\A#.*\n", b"", top)
    elif len(_STAMPED_HEADER.findall(start)) > 1:
        rewrite = partial(_STAMPED_HEADER.sub, _unstamped)
    elif b"\nGPU[" in start and len(_LONE_STAMP.findall(start)) > 1:
        stamped = _carried(chain([top], chunks))
        return next(stamped), stamped
    else:
        return top, chunks
    return rewrite(top), map(rewrite, chunks)


def _plainly_spaced(lines: bytes) -> bytes:
    return lines if lines.isascii() else _NO_BREAK.sub(" ", lines.decode(errors="replace")).encode()


def _unstamped(start: re.Match[bytes]) -> bytes:
    return (b"#time" if start[1] is None else b"#id").ljust(len(start[0]))


def _carried(chunks: Iterator[bytes]) -> Iterator[bytes]:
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


def _query_result(path: Path, top: bytes, chunks: Iterator[bytes]) -> bytes:
    """Read the answer of Prometheus's `query_range`."""
    content = bytearray()
    for chunk in chain([top], chunks):
        content += chunk
        if len(content) > MAX_METADATA_BYTES:
            raise InputError(path, f"is more than {MAX_METADATA_BYTES >> 20} MB of JSON", "Query a shorter range")
    data, lines = checked(path, load_json(path, bytes(content)).get("data"), dict[str, object]), ["series\tvalue\ttime"]
    for series in checked(path, data.get("result"), list[_Series]):
        name = "{" + ",".join(f'{key}="{" ".join(value.split())[:80]}"' for key, value in series.metric.items()) + "}"
        lines += [f"{name}\t{value}\t{time_s}" for time_s, value in series.values]
    return "".join(f"{line}\n" for line in lines).encode(errors="replace")
