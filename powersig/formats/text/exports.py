"""Put the logs that are no plain table into columns, or refuse them. The rest of the reader then sees only tables.

Each layout is one entry of `EXPORTS`. An entry hands labels on, and leaves it to the reader to say whose they are.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TypeAlias

import msgspec

from powersig.errors import InputError
from powersig.formats.channels import Channel, is_device, is_power, key_role
from powersig.formats.document import checked
from powersig.formats.facts import simplify
from powersig.formats.files import MAX_METADATA_BYTES, damaged, excerpt, first_bytes
from powersig.formats.text.cells import SEPARATORS, split_line
from powersig.formats.text.structure import TOP_LINES, deep_lines, top_lines
from powersig.trace import Note

Remarks: TypeAlias = list[str | Note]
_START_BYTES = 1 << 16
_FEWEST_LINES = 24
_SERIES_HEADER = "series\tvalue\ttime\n"
_SAVE_AS_CSV = "Save the time, GPU and watts as CSV"

# Prometheus's text format: a series with its labels, a value, and perhaps a time.
_SCRAPED = re.compile(rb'^(\w*\{\w+="[^\t\n]*"}|\w+) +([\w.+-]+)(?: +([\d.]+))? *$', re.MULTILINE)
# promtool prints `name{labels} =>` and then `value @[time]`, on that line or on those below.
_PROMTOOL = re.compile(r"(?:([\w:]*)(\{.*})? => ?)?(?:(\S+) @\[(\d+\.?\d*)])?")
# InfluxDB's line protocol: `measurement,tag=value field=number time`. A backslash escapes, and text is quoted.
_POINT = re.compile(
    r'^([^\s,=#]+)((?:,(?:[^\s\\]|\\.)+)?) ([\w.-]+=(?:[^\s"]|"(?:[^"\\\n]|\\.)*")+) (\d{10}(?:\d{3}){0,3})$',
    re.MULTILINE,
)
_TAG = re.compile(r'([\w.-]+)=("(?:[^"\\]|\\.)*"|(?:[^,\\]|\\.)*)')
_XML_ITEM = re.compile(r'<gpu id="([^"]*)"|<(\w+)>([^<\n]*)')
# `ts` stamps every line that a monitor prints, its two header lines too.
_STAMPED_HEADER = re.compile(rb"^(?:\w{3} +)?[\[\d][\d :./TZ+\]-]{7,40} (?:(#? ?(?=I[Dd]x? ))|#)", re.MULTILINE)
# A loop prints the date, and then calls rocm-smi or curl. Or `ts` puts it before each line.
_STAMP = rb"[\w ./-]{0,24}\d:\d\d:\d\d[\w .:+-]{0,24}|1\d{9}[\d.]*"
_LONE_STAMP = re.compile(rb"^(?:%b)$" % _STAMP, re.MULTILINE)
_SCRAPE_STAMP = re.compile(rb"^(?:[#=[-]+ *)?(%b)\]?(?: *[=-]*$| (?=# |\w+[{ ]))" % _STAMP, re.MULTILINE)
_JSON = re.compile(rb'\s*(\[\s*)?\{\s*"')
_NAMED_VALUE = re.compile(r"\s*([A-Za-z][^:,;\t|=]*?)\s*:\s+\S")
# A log that was pasted from a page has no-break spaces, and `date` puts one before AM. Those that group thousands stay.
_NO_BREAK = re.compile(r"[\u00a0\u202f](?:(?<!\d.)|(?!\d{3}(?!\d)))")


@dataclass(frozen=True)
class Export:
    """A layout, which the first lines of a file `shows`. With no way to `rewrite` it, it is refused by its `name`.

    One that `is_whole` is the answer to a query, which never grows and is put in order before it is read.
    """

    name: str
    shows: Callable[[bytes], object]
    rewrite: Callable[[Path, Iterator[bytes], Remarks], Iterator[bytes]] | None = None
    is_whole: bool = False


def _find_export(start: bytes) -> Export | None:
    """Find the first layout that a file's first bytes show. None for a plain table."""
    start = start[:_START_BYTES]
    return next((each for each in EXPORTS if each.shows(start)), None)


def is_answer(path: Path) -> bool:
    """Say whether a text file is the answer to a query, so that there is no use in following it."""
    export = _find_export(first_bytes(path, _START_BYTES) or b"")
    return bool(export and export.is_whole)


def as_columns(path: Path, top: bytes, chunks: Iterator[bytes], remarks: Remarks) -> Iterator[bytes]:
    """Give a file's first lines and the rest again, rewritten as a table if the first show that they need it."""
    top = _plainly_spaced(top)
    chunks = chain([top], map(_plainly_spaced, chunks))
    if (export := _find_export(top)) is None:
        return chunks
    if export.rewrite is None:
        raise InputError(path, f"is {export.name}", _SAVE_AS_CSV)
    chunks, top = export.rewrite(path, chunks, remarks), b""
    # Many lines may have made few rows, and the columns are inferred from the first chunk.
    while top.count(b"\n") < _FEWEST_LINES and (chunk := next(chunks, None)) is not None:
        top += chunk
    if top == _SERIES_HEADER.encode():
        said = "".join(f"; {each.detail if isinstance(each, Note) else each}" for each in remarks[:3])
        raise InputError(path, f"is {export.name} with no readings of power{said}", "Check the query")
    return chain([top], chunks)


def _plainly_spaced(lines: bytes) -> bytes:
    return lines if lines.isascii() else _NO_BREAK.sub(" ", lines.decode(errors="replace")).encode()


def _series_name(metric: str, labels: dict[str, str]) -> str:
    """Spell a series as Prometheus does."""
    return metric + "{" + ",".join(f'{key}="{" ".join(value.split())[:80]}"' for key, value in labels.items()) + "}"


def _tags(text: str) -> dict[str, str]:
    return {key: re.sub(r"\\(.)", r"\1", value.strip('"')) for key, value in _TAG.findall(text)}


def _batches(chunks: Iterator[bytes]) -> Iterator[str]:
    """Join chunks into as much text as is put in order at once."""
    content = bytearray()
    for chunk in chunks:
        if len(content) + len(chunk) > MAX_METADATA_BYTES:
            yield content.decode()
            content.clear()
        content += chunk
    yield content.decode()


def _whole_answer(path: Path, chunks: Iterator[bytes]) -> str:
    text, *more = islice(_batches(chunks), 2)
    if more:
        mend = "Query a shorter range, and give each answer as a file"
        raise InputError(path, f"is more than {MAX_METADATA_BYTES >> 20} MB of a query's results", mend)
    return text


class _QueriedSeries(msgspec.Struct):
    metric: dict[str, str]
    values: list[tuple[float, str]]


class _QueryResult(msgspec.Struct):
    result: list[_QueriedSeries] = []


class _QueryAnswer(msgspec.Struct, rename="camel"):
    data: _QueryResult | None = None
    error: str = ""
    warnings: list[str] | None = None
    infos: list[str] | None = None
    is_partial: bool = False  # VictoriaMetrics


def _is_range_query(start: bytes) -> object:
    signs = rb'"resultType":\s*"matrix"|"errorType":|"metric":\s*\{[^]]{0,4000}"values":'
    return _JSON.match(start) and re.search(signs, start)


def _range_query(path: Path, chunks: Iterator[bytes], remarks: Remarks) -> Iterator[bytes]:
    """Read the answers of `query_range`, or their bare series, one after another or in a list."""
    found: list[_QueriedSeries] = []
    for item in _json_items(path, _whole_answer(path, chunks)):
        is_series = isinstance(item, dict) and "metric" in item
        answer = checked(path, {"data": {"result": [item]}} if is_series else item, _QueryAnswer)
        found += answer.data.result if answer.data else []
        failures = [answer.error, "isPartial" * answer.is_partial]
        remarks += map(_warning, filter(None, [*(answer.warnings or ()), *failures]))
        remarks += (f"Prometheus says: {excerpt(text, 200)}" for text in answer.infos or ())
    remarks[:] = dict.fromkeys(remarks)
    return _merged(path, found, remarks)


def _json_items(path: Path, text: str) -> Iterator[object]:
    decoder, filled, end = json.JSONDecoder(), re.compile(r"\S"), 0
    while start := filled.search(text, end):
        try:
            value, end = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            raise damaged(path, "is not valid JSON, and may be cut short") from error
        yield from value if isinstance(value, list) else [value]


def _warning(text: str) -> str | Note:
    """The query engine marks its own advice. Any other warning is of a store that failed or held data back."""
    if text.startswith("PromQL") and not re.search("partial|truncat|incomplete", text):
        return f"Prometheus says: {excerpt(text, 200)}"
    return Note("lost-samples", f"the query's answer may be partial: {excerpt(text, 200)}")


def _promtool(path: Path, chunks: Iterator[bytes], remarks: Remarks) -> Iterator[bytes]:
    found, strays = list[_QueriedSeries](), list[str]()
    for line in filter(None, map(str.strip, _whole_answer(path, chunks).split("\n"))):
        match = _PROMTOOL.fullmatch(line)
        if match and match[1] is not None:
            found.append(_QueriedSeries({"__name__": match[1], **_tags(match[2] or "")}, []))
        if not (match and found):
            strays.append(line)
        elif match[3]:
            found[-1].values.append((float(match[4]), match[3]))
    remarks += map(_warning, strays[:1])
    return _merged(path, found, remarks)


def _owner(labels: dict[str, str]) -> tuple[tuple[str, str], ...]:
    """Give the labels that stay while a GPU goes from pod to pod. With no GPU, any label may tell series apart."""
    lasting = {key for key in labels if key_role(key) or re.fullmatch("name|.*partition.*", simplify(key))}
    has_gpu = any(map(is_device, labels))
    return tuple(sorted(pair for pair in labels.items() if not has_gpu or pair[0] in lasting))


def _merged(path: Path, found: Iterable[_QueriedSeries], remarks: Remarks) -> Iterator[bytes]:
    """Put the pages and the pods of each GPU in order of time, with each moment once."""
    owners = defaultdict[object, dict[float, tuple[str, str, bool]]](dict)
    for series in sorted((each for each in found if each.values), key=lambda each: each.values[0][0]):
        name, points = _series_name("", series.metric), owners[_owner(series.metric)]
        for time_s, value in series.values:
            other, known, is_stale = points.get(time_s, (name, value, False))
            if known != value and not is_stale:
                cause = f"has two readings of one series at {time_s:.15g}: {excerpt(other)} and {excerpt(name)}"
                raise InputError(path, cause, "Export the series with their Hostname or UUID")
            if known != value and (remark := "some series overlap; the later one is read there") not in remarks:
                remarks.append(remark)
            # A query repeats the last value of a series that has ended for up to five minutes.
            points[time_s] = name, value, value == series.values[-1][1] and time_s > series.values[0][0]
    ordered = (pair for points in owners.values() for pair in sorted(points.items()))
    lines = chain([_SERIES_HEADER], (f"{name}\t{value}\t{time_s}\n" for time_s, (name, value, _) in ordered))
    return iter(lambda: "".join(islice(lines, 2 * TOP_LINES)).encode(errors="replace"), b"")


def _labelled_scrape(start: bytes) -> re.Match[bytes] | None:
    return next((match for match in _SCRAPED.finditer(start) if b"{" in match[1]), None)


def _scraped(_: Path, chunks: Iterator[bytes], __: Remarks) -> Iterator[bytes]:
    series = _labelled_scrape(top := next(chunks))
    # The names take the place of the opening comment, so that the lines keep their numbers.
    top = b"series\tvalue" + b"\ttime" * bool(series and series[3]) + b"\n" + re.sub(rb"\A#.*\n", b"", top)
    return map(partial(_SCRAPED.sub, rb"\1\t\2\t\3"), chain([top], chunks))


def _is_scrape_loop(start: bytes) -> object:
    """An exporter stamps nothing itself. One date above many scrapes is only a heading."""
    texts = _SCRAPE_STAMP.split(start)[::2] if b"{" in start else []
    series = texts[1:] and _labelled_scrape(b"".join(texts))
    return series and not series[3] and all(text.count(series[1]) < 2 for text in texts)


def _scrape_loop(_: Path, chunks: Iterator[bytes], __: Remarks) -> Iterator[bytes]:
    """Put the last stamp after each series. The names take the place of the first line, if it held no more."""
    stamp, header = b"", _SERIES_HEADER.encode()
    for chunk in chunks:
        first, *parts = _SCRAPE_STAMP.split(chunk)
        stamps, texts = [stamp, *parts[::2]], [first, *parts[1::2]]
        rows = (_SCRAPED.sub(rb"\1\t\2\t" + each.strip(), text) for each, text in zip(stamps, texts, strict=True))
        yield header + re.sub(rb"\A(#.*)?\n", b"", b"".join(rows)) if header else b"".join(rows)
        stamp, header = stamps[-1], b""


def _tagged_header(start: bytes) -> tuple[int, str, list[str]] | None:
    """Find a header with the cells `tags` and `time`, above a row that has tags: its place, separator and names."""
    for line in re.finditer(rb"(?im)^.{0,999}tags.{0,9999}(?=\n.*=)", start) if b"=" in start else ():
        for separator in SEPARATORS:
            names = split_line(line[0].decode(errors="replace"), separator)
            if {"tags", "time"} <= {*map(str.lower, names)}:
                return line.start(), separator, names
    return None


def _tags_in_cells(path: Path, chunks: Iterator[bytes], _: Remarks) -> Iterator[bytes]:
    """Give each tag of InfluxQL's CSV a column, and merge its series by time."""
    if not (header := _tagged_header(top := next(chunks))):
        raise InputError(path, "is an answer of InfluxQL with no rows", "Check the query")
    (place, separator, names), keys = header, list[str]()
    tags, time = map([name.lower() for name in names].index, ("tags", "time"))

    def moment(row: list[str]) -> str:
        """Stamps with an offset cannot be ordered as text, and keep their places."""
        return "".join(re.findall(r"^[\d:.T-]+(?=Z$)|^\d+$", "".join(row[time : time + 1])))

    for text in _batches(chain([top[place:]], chunks)):
        *lines, last = text.split("\n")
        rows = [*sorted((split_line(line, separator) for line in lines), key=moment), split_line(last, separator)]
        keys = keys or list(_tags(next((row[tags] for row in rows if "=" in "".join(row[tags : tags + 1])), "")))
        for row in rows:
            if row[tags:] and any(row):
                own = _tags(row[tags])
                row[tags : tags + 1] = keys if row == names else [own.get(key, "") for key in keys]
        yield "\n".join(map("\t".join, rows)).encode()


def _tags_above(path: Path, chunks: Iterator[bytes], remarks: Remarks) -> Iterator[bytes]:
    """InfluxQL's client prints the name and the tags above each series, and parts the cells by spaces."""

    def as_cells() -> Iterator[bytes]:
        tags = b""
        for chunk in chunks:
            lines = []
            for line in chunk.splitlines(keepends=True):
                if line.startswith(b"tags: "):
                    tags = line.removeprefix(b"tags: ").strip()
                elif line.strip() and not line.startswith((b"name: ", b"--")):
                    lines.append((b"tags" if line.startswith(b"time ") else tags) + re.sub(rb"^| +", b"\t", line))
            yield b"".join(lines)

    return _tags_in_cells(path, as_cells(), remarks)


def _line_protocol(_: Path, chunks: Iterator[bytes], __: Remarks) -> Iterator[bytes]:
    """Make a series of each field that is power, since an agent writes all that it measures into one file."""

    def rows(point: re.Match[str]) -> str:
        labels = {"gpu" if key == "index" else key: value for key, value in _tags(point[2]).items()}
        fields = {point[1] if key in ("value", "gauge") else key: value for key, value in _tags(point[3]).items()}
        powers = (pair for pair in fields.items() if is_power(Channel(pair[0])))
        return "\n".join(f"{_series_name(key, labels)}\t{value.rstrip('iu')}\t{point[4]}" for key, value in powers)

    yield _SERIES_HEADER.encode()
    for chunk in chunks:
        yield re.sub(r"(?m)^(#.*)?\n", "", _POINT.sub(rows, chunk.decode())).encode()


def _smi_xml(_: Path, chunks: Iterator[bytes], remarks: Remarks) -> Iterator[bytes]:
    """Read each GPU's own power, and not its module's or memory's. A loop's output is no one document for a parser."""
    stamp, section, labels, buses = "", "", dict[str, str](), dict[str, int]()
    yield _SERIES_HEADER.encode()
    for chunk in chunks:
        if not chunk.endswith((b"\n", b"</nvidia_smi_log>")):
            remarks.append(Note("cut-short", "the last line is cut short and is not read"))
            return
        rows = []
        for bus, tag, text in _XML_ITEM.findall(chunk.decode()):
            if bus:
                labels = {"gpu": str(buses.setdefault(bus, len(buses))), "uuid": bus}
            elif tag in ("uuid", "minor_number") and text != "N/A":
                labels["uuid" if tag == "uuid" else "gpu"] = text
            elif tag.endswith("power_draw") and section in ("power_readings", "gpu_power_readings"):
                rows.append(f"{_series_name(tag, labels)}\t{text.removesuffix(' W')}\t{stamp}\n")
            stamp, section = text if tag == "timestamp" else stamp, tag if tag.endswith("readings") else section
        yield "".join(rows).encode()


def _unstamped(_: Path, chunks: Iterator[bytes], __: Remarks) -> Iterator[bytes]:
    def heading(start: re.Match[bytes]) -> bytes:
        return (b"#time" if start[1] is None else b"#id").ljust(len(start[0]))

    return map(partial(_STAMPED_HEADER.sub, heading), chunks)


def _carried(_: Path, chunks: Iterator[bytes], __: Remarks) -> Iterator[bytes]:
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


def _is_json(start: bytes) -> object:
    """One line of JSON may be no more than the heading of a table."""
    return _JSON.match(start) and len(re.findall(rb'(?m)^ *(?:[][{}]|"[^"\n]*":)', start)) > start.count(b"\n") / 2


def _has_named_values(start: bytes) -> bool:
    lines = deep_lines(top_lines(start.decode(errors="replace").encode()))
    names = [re.sub(r"\d", "", match[1]) for match in map(_NAMED_VALUE.match, lines) if match]
    return len(names) > 0.7 * len(lines) and 2 < len(set(names)) < len(names)


EXPORTS = (
    Export("an answer of Prometheus", _is_range_query, _range_query, is_whole=True),
    Export("JSON, and no range of Prometheus series", _is_json),
    Export("promtool's text", re.compile(rb"=>\s+\S+ @\[\d").search, _promtool, is_whole=True),
    Export("a loop of scrapes", _is_scrape_loop, _scrape_loop),
    Export("Prometheus's text format", _labelled_scrape, _scraped),
    Export("InfluxQL's CSV", _tagged_header, _tags_in_cells, is_whole=True),
    Export("InfluxQL's columns", re.compile(rb"\s*name: .*\ntags: .*\ntime ").match, _tags_above, is_whole=True),
    Export("line protocol", lambda start: _POINT.search(start.decode(errors="replace")), _line_protocol),
    Export("nvidia-smi's XML", lambda start: b"<nvidia_smi_log>" in start, _smi_xml),
    Export("a monitor stamped by ts", lambda start: _STAMPED_HEADER.findall(start)[1:], _unstamped),
    Export("rocm-smi after date", lambda start: b"\nGPU[" in start and _LONE_STAMP.findall(start)[1:], _carried),
    Export("a log of tegrastats, which powersig does not read", re.compile(rb"\bRAM \d+/\d+MB").search),
    Export("no table, but blocks of named values, as ipmitool and nvidia-smi -q print", _has_named_values),
)
