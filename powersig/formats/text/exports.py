"""Put the logs that are no plain table into columns, or refuse them. The rest of the reader then sees only tables."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path

import msgspec

from powersig.errors import InputError
from powersig.formats.document import checked, load_json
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


class _QueriedSeries(msgspec.Struct):
    metric: dict[str, str]
    values: list[tuple[float, str]]


def as_columns(path: Path, top: bytes, chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Give a file's first lines and the rest again, rewritten as a table if the first show that they need it."""
    top = _plainly_spaced(top)
    start, chunks = top[:_START_BYTES], chain([top], map(_plainly_spaced, chunks))
    if _JSON.match(top) and re.search(rb'"resultType":\s*"matrix"', top):
        return _query_result(path, chunks)
    # One line of JSON may be no more than the heading of a table.
    if _JSON.match(start) and len(re.findall(rb'(?m)^ *(?:[][{}]|"[^"\n]*":)', start)) > start.count(b"\n") / 2:
        raise InputError(path, "is JSON, and no range of Prometheus series", "Save the time, GPU and watts as CSV")
    if series := next((match for match in _SCRAPED.finditer(start) if b"{" in match[1]), None):
        # The names take the place of the opening comment, so that the lines keep their numbers.
        top = b"series\tvalue" + b"\ttime" * bool(series[3]) + b"\n" + re.sub(rb"\A#.*\n", b"", next(chunks))
        return map(partial(_SCRAPED.sub, rb"\1\t\2\t\3"), chain([top], chunks))
    if len(_STAMPED_HEADER.findall(start)) > 1:
        return map(partial(_STAMPED_HEADER.sub, _unstamped), chunks)
    if b"\nGPU[" in start and len(_LONE_STAMP.findall(start)) > 1:
        return _carried(chunks)
    lines, mend = deep_lines(top_lines(top)), "Save the time and the watts as two columns"
    if any(re.search(r"\bRAM \d+/\d+MB", line) for line in lines):
        raise InputError(path, "is a log of tegrastats, which powersig does not read", mend)
    names = [re.sub(r"\d", "", match[1]) for match in map(_NAMED_VALUE.match, lines) if match]
    if len(names) > 0.7 * len(lines) and 2 < len(set(names)) < len(names):
        raise InputError(path, "is no table, but blocks of named values, as ipmitool and nvidia-smi -q print", mend)
    return chunks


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
