"""Read a timeline's GPU events from PyTorch's profiler, Nsight Systems or a table, and mend what they get wrong."""

import json
import math
import os
import re
import sqlite3
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from powersig.errors import InputError
from powersig.formats import Table, read_table, write_table
from powersig.formats.facts import simplify, split_name
from powersig.formats.files import excerpt, first_bytes, library_reading, reading
from powersig.formats.text.source import NotTextError, text_chunks
from powersig.trace import Floats, Note

# Real kernels of one stream overlap by up to 11 us in 51 public timelines, and none outlasts the next.
_OVERLAP_US = 100.0
# On a clock that has run this long, a start of exactly 0 is a stamp that was never written.
_RUNNING_CLOCK_US = 1e9
_FORMS = (
    "Give a PyTorch profiler trace (JSON), Nsight Systems' cuda_gpu_trace CSV or SQLite export, "
    "or a CSV with the columns start_us, duration_us and name"
)

MAX_JSON_BYTES = 1 << 30
_GPU_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset")
_LAUNCH_CATEGORIES = ("cuda_runtime", "cuda_driver", "runtime")
_STEP_MARK = re.compile(r"ProfilerStep#\d+")
_START = re.compile(rb'\s*(\{|\[\s*[{\]"]|\[\s*\Z)')
# PyTorch writes paths as they are, so on Windows a backslash often begins no escape.
_BACKSLASH = re.compile(rb'\\(["\\/bfnrt]|u[0-9a-fA-F]{4})?')

_SQLITE_SIGNATURE = b"SQLite format 3\0"
MAX_ROWS = 5_000_000
_LONGEST_NAME_BYTES = 1 << 20
_KERNELS, _COPIES, _FILLS, _GRAPHS = (
    f"CUPTI_ACTIVITY_KIND_{kind}" for kind in ("KERNEL", "MEMCPY", "MEMSET", "GRAPH_TRACE")
)
_STRINGS = "StringIds"
# By CUPTI's number for the kind of copy. The others stay within one GPU.
_DIRECTIONS = {1: "HtoD", 2: "DtoH", 3: "HtoA from host", 4: "AtoH to host", 10: "PtoP", 11: "HtoD", 12: "DtoH"}

# What each column may be called, less its unit. The kernel's own times come before any others.
_NAMES = {
    "start": ("kernelstart", "start"),
    "duration": ("kerneldur", "duration"),
    "end": ("end",),
    "name": ("kernelname", "name"),
    "device": ("device", "devid", "gpu"),
    "context": ("ctx", "context"),
    "stream": ("strm", "stream"),
    "step": ("step",),
}
_KEYS = ("start_us", "duration_us", "start_(ns)", "name", "kernel_name")
_GPU_TRACE = "Export `nsys stats --report cuda_gpu_trace --format csv`, or give the .sqlite file"


@dataclass(frozen=True)
class Events:
    """Kernels and copies in the order of their start, which counts from the first.

    Where the profiler marked steps, `marked_steps` has the first event of each and the one after the last, and
    `marked_s` is the host's time for a lone step.
    """

    start_s: Floats
    end_s: Floats
    names: tuple[str, ...]
    warnings: tuple[str, ...]
    marked_steps: tuple[int, ...] = ()
    marked_s: float = 0.0


class GpuEvent(NamedTuple):
    """An event as its file has it. A time that is missing is NaN, and a `stream` that is unknown is None.

    `mark_us` is its time on the clock of the step marks. It is -inf if it was launched before the profile began.
    """

    start_us: float
    duration_us: float
    name: str
    device: str = ""
    stream: Hashable = None
    mark_us: float = -math.inf
    line: int | None = None


def read_events(path: str | os.PathLike[str]) -> Events:
    """Read a timeline file. Text may be gzipped."""
    file = Path(path)
    if file.suffix.lower() in (".nsys-rep", ".qdrep"):
        mend = f"Run `nsys export --type sqlite {file.name}`, and give the result"
        raise InputError(path, "is in Nsight Systems' closed format", mend)
    if first_bytes(file, len(_SQLITE_SIGNATURE)) == _SQLITE_SIGNATURE:
        return _read_sqlite(file)
    return _read_profile(file) or _read_table(file)


def _mended(path: Path, events: list[GpuEvent], warnings: list[str]) -> list[GpuEvent]:
    """The busiest GPU's events in order, less those that have no times, and with none that overruns its stream."""
    earliest_us = min((each.start_us for each in events if each.start_us > 0), default=0.0)
    by_device, untimed = defaultdict[str, list[GpuEvent]](list), list[GpuEvent]()
    for each in events:
        is_unstamped = each.start_us == 0 and (each.duration_us == 0 or earliest_us > _RUNNING_CLOCK_US)
        is_timed = math.isfinite(each.start_us) and 0 <= each.duration_us < math.inf and not is_unstamped
        (by_device[each.device] if is_timed else untimed).append(each)
    if untimed:
        first = f"line {untimed[0].line}" if untimed[0].line else excerpt(untimed[0].name)
        cause = f"{len(untimed):,} of its {len(events):,} GPU events have no start or no duration (the first: {first})"
        if not by_device:
            raise InputError(path, cause, "Profile again, with a profiler that is as new as the GPU's driver")
        warnings.append(f"{cause}; they are left out, so the GPU was busier than is shown")
    if not any(each.duration_us >= 0.001 for own in by_device.values() for each in own):
        raise InputError(path, "holds no GPU events", "Profile with ProfilerActivity.CUDA, while the GPU is working")
    cuts = {device: _cut_overruns(own) for device, own in by_device.items()}
    busiest = max(by_device, key=lambda device: sum(each.duration_us for each in by_device[device]))
    if len(by_device) > 1:
        warnings.append(f"holds {len(by_device)} GPUs; device {excerpt(busiest)}, the busiest, is used")
    if cut := cuts[busiest]:
        worst = max(cut, key=lambda each: each.duration_us)
        warnings.append(
            f"{len(cut):,} of its kernels outlast a later one on the same stream, and are cut where the next starts "
            f"(the longest, {excerpt(worst.name)}, claims {worst.duration_us / 1e6:.3g} s)"
        )
    return by_device[busiest]


def _cut_overruns(events: list[GpuEvent]) -> list[GpuEvent]:
    """Sort the events, shorten those that a stream cannot have run, and return these as they were."""
    events.sort(key=lambda each: each[:3])
    latest, overruns = dict[Hashable, int](), []  # the place of each stream's latest event
    for place, later in enumerate(events):
        if later.stream is not None and later.stream in latest:
            own = events[latest[later.stream]]
            if own.start_us + own.duration_us > later.start_us + later.duration_us + _OVERLAP_US:
                overruns.append(own)
                events[latest[later.stream]] = own._replace(duration_us=later.start_us - own.start_us)
        latest[later.stream] = place
    return overruns


def _timeline(events: list[GpuEvent], warnings: list[str], marks_us: tuple[float, ...] = ()) -> Events:
    """Count mended events' times from the first. `marks_us` has the start of each step, and the end of the last."""
    # A profiler often catches one stray kernel long before the work. Looped, that pause would be most of the trace.
    if len(events) > 100 and (pause_us := events[1][0] - sum(events[0][:2])) > 10 * (events[-1][0] - events[1][0]) > 0:
        warnings.append(f"its first event lies {pause_us / 1e6:.3g} s before the others and is left out")
        events = events[1:]
    starts_us, durations_us, times_us = np.array([(each.start_us, each.duration_us, each.mark_us) for each in events]).T
    start_s, names = (starts_us - starts_us[0]) * 1e-6, tuple(each.name for each in events)
    unmarked = Events(start_s, start_s + durations_us * 1e-6, names, tuple(warnings))
    # A step begins with the first event that belongs to it.
    edges = np.unique(np.maximum.accumulate(times_us).searchsorted(marks_us))
    if len(edges) < 2:
        return unmarked
    # Profiling may begin or end within a marked step.
    whole = np.flatnonzero(2 * np.diff(edges) >= np.median(np.diff(edges)))
    marked_s = (marks_us[1] - marks_us[0]) * 1e-6 if len(marks_us) == 2 and marks_us[1] < math.inf else 0.0
    return replace(unmarked, marked_steps=tuple(edges[whole[0] : whole[-1] + 2].tolist()), marked_s=marked_s)


def _read_profile(path: Path) -> Events | None:
    """A trace of PyTorch's profiler, in Chrome's format. None if the file is not JSON."""
    remarks = list[str | Note]()
    with reading(path), closing(text_chunks(path, remarks, by_line=False)) as chunks:
        try:
            data = bytearray(next(chunks, b""))
        except NotTextError:
            return None
        if not _START.match(data):
            return None
        for chunk in chunks:
            data += chunk
            if len(data) > MAX_JSON_BYTES:
                raise InputError(path, f"holds over {MAX_JSON_BYTES >> 20} MB of JSON", "Profile fewer steps")
    mend = "Export it again with the profiler's export_chrome_trace"
    if any(isinstance(each, Note) and each.kind == "cut-short" for each in remarks):
        raise InputError(path, "is damaged: its compressed data is cut short", mend)
    try:
        document = json.loads(_BACKSLASH.sub(lambda found: found[0] if found[1] else rb"\\", data), strict=False)
        if isinstance(document, dict) and "model_type" in document:
            raise InputError(path, "is a model's config, and no timeline", "Run a workload with --torch-model")
        spans = document["traceEvents"] if isinstance(document, dict) else document
        return _read_spans(path, spans, [each.detail if isinstance(each, Note) else each for each in remarks])
    except (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError) as error:
        raise InputError(path, f"is damaged, or no profiler trace ({type(error).__name__}: {error})", mend) from error


def _read_spans(path: Path, spans: list[Any], warnings: list[str]) -> Events:
    """Pick one GPU's events out of a profile, and place them among its step marks.

    The host's marks come first, and an event counts at the time of its launch. The marks on the GPU's own track leave
    out what nested annotations launch, such as the optimizer, so they serve only where no launch was recorded.
    """
    on_gpus, launches_us, marks = [], {}, []
    for span in spans:
        category, is_whole = str(span.get("cat")).strip().lower(), span.get("ph") == "X"
        if category in _GPU_CATEGORIES:
            on_gpus.append(span)
        elif is_whole and category in _LAUNCH_CATEGORIES and "correlation" in span.get("args", {}):
            launches_us[span["args"]["correlation"]] = float(span["ts"])
        elif is_whole and _STEP_MARK.fullmatch(str(span.get("name"))):
            marks.append(span)
    events = _mended(path, [_span_event(span, launches_us) for span in on_gpus], warnings)
    tracks = {span.get("pid") for span in on_gpus if _device(span) == events[0].device}
    on_gpu = [mark for mark in marks if mark.get("cat") == "gpu_user_annotation" and mark.get("pid") in tracks]
    on_host = [mark for mark in marks if mark.get("cat") != "gpu_user_annotation"]
    if on_host and any(each.mark_us > -math.inf for each in events):
        return _timeline(events, warnings, _bounds_us(on_host))
    marks_us = (*_bounds_us(on_gpu or on_host)[:-1], math.inf) if on_gpu or on_host else ()
    return _timeline([each._replace(mark_us=each.start_us) for each in events], warnings, marks_us)


def _device(span: Any) -> str:
    return str(span.get("args", {}).get("device", span.get("pid")))


def _span_event(span: Any, launches_us: dict[Any, float]) -> GpuEvent:
    arguments = span.get("args", {})
    start_us, duration_us = (math.nan if span.get(key) in (None, "") else float(span[key]) for key in ("ts", "dur"))
    stream = arguments.get("stream", span.get("tid"))
    launch_us = launches_us.get(arguments.get("correlation"), -math.inf)
    return GpuEvent(start_us, duration_us, str(span.get("name", "")), _device(span), stream, launch_us)


def _bounds_us(marks: list[Any]) -> tuple[float, ...]:
    """The start of each step and the end of the last. A step has one mark for each stream that it uses."""
    starts_us = {mark["name"]: float(mark["ts"]) for mark in sorted(marks, key=lambda mark: -float(mark["ts"]))}
    return *sorted(starts_us.values()), max(float(mark["ts"]) + float(mark["dur"]) for mark in marks)


def _read_sqlite(path: Path) -> Events:
    """What Nsight Systems exports. Its times are nanoseconds, and its names lie in a table of their own.

    The file is opened read-only, and no view in it is run.
    """
    address = f"{path.resolve().as_uri()}?mode=ro&immutable=1"
    with library_reading(path, "SQLite"), closing(sqlite3.connect(address, uri=True)) as database:
        database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _LONGEST_NAME_BYTES)
        database.text_factory, database.row_factory = lambda data: data.decode(errors="replace"), sqlite3.Row
        tables = {row[0] for row in database.execute("SELECT name FROM sqlite_master WHERE rootpage > 0")}

        def rows(table: str) -> Iterator[dict[str, Any]]:
            if table in tables:
                if database.execute(f"SELECT count(*) FROM {table}").fetchone()[0] > MAX_ROWS:
                    raise InputError(path, f"has over {MAX_ROWS:,} rows in {table}", "Profile fewer steps")
                yield from map(dict, database.execute(f"SELECT * FROM {table}"))

        if _STRINGS not in tables and _KERNELS not in tables:
            raise InputError(path, "is a database, but not of Nsight Systems", "Give what `nsys export` writes")
        strings = {row["id"]: str(row["value"]) for row in rows(_STRINGS)}
        events = [_row_event(r, strings.get(r.get("demangledName", r.get("shortName")), "")) for r in rows(_KERNELS)]
        events += [_row_event(r, f"Memcpy {_DIRECTIONS.get(r.get('copyKind', 0), 'DtoD')}") for r in rows(_COPIES)]
        events += [_row_event(r, "Memset") for r in rows(_FILLS)]
        graphs = [_row_event(r, "CUDA graph") for r in rows(_GRAPHS)]
    if not events and not graphs:
        raise InputError(path, "holds no GPU events", "Profile with `nsys profile --trace=cuda`")
    whole = f"{len(graphs):,} CUDA graphs were traced whole, so each counts as one unknown kernel"
    warnings = [f"{whole}; profile with `nsys profile --cuda-graph-trace=node`"] if graphs else []
    return _timeline(_mended(path, events + graphs, warnings), warnings)


def _row_event(row: dict[str, Any], name: str) -> GpuEvent:
    start_ns, end_ns = (math.nan if row[key] is None else row[key] for key in ("start", "end"))
    # Each process numbers its own contexts and streams.
    stream = (row.get("globalPid"), row.get("contextId"), row["streamId"]) if "streamId" in row else None
    return GpuEvent(start_ns / 1e3, (end_ns - start_ns) / 1e3, name, str(row.get("deviceId", "")), stream)


def _read_table(path: Path) -> Events:
    """powersig's own table, or a report of `nsys stats`."""
    if (table := read_table(path, key_columns=_KEYS)) is None:
        raise InputError(path, "is not a timeline", _FORMS)
    stems = {simplify(split_name(column)[0]): column for column in reversed(table.columns)}
    own = {role: next((stems[name] for name in names if name in stems), "") for role, names in _NAMES.items()}
    if "totaltime" in stems and not own["start"]:
        raise InputError(path, "is a summary, which does not say when each kernel ran", _GPU_TRACE)
    needed = {"start": own["start"], "duration": own["duration"] or own["end"], "name": own["name"]}
    if len(missing := [role for role, column in needed.items() if not column]) > 1:
        raise InputError(path, "is not a timeline", _FORMS)
    if missing:
        raise InputError(path, f"is not a timeline: it has no column for each kernel's {missing[0]}", "Add it")
    if "tid" in stems and not (own["device"] or own["stream"]):
        raise InputError(path, "lists calls or ranges on the host, and no work of the GPU", _GPU_TRACE)
    starts_us, durations_us = _times_us(table, own["start"]), _times_us(table, own["duration"] or own["end"])
    if not own["duration"]:
        durations_us = [end_us - start_us for start_us, end_us in zip(starts_us, durations_us, strict=True)]
    events = []
    for index, row in enumerate(table.rows):
        stream = (row.get(own["context"]), row[own["stream"]]) if row.get(own["stream"]) else None
        step = table.number(index, own["step"])
        where = (row.get(own["device"], ""), stream, -math.inf if step is None else step, table.lines[index])
        events.append(GpuEvent(starts_us[index], durations_us[index], row[own["name"]], *where))
    warnings = list(table.warnings)
    events = _mended(path, events, warnings)
    steps = sorted({each.mark_us for each in events if math.isfinite(each.mark_us)})
    return _timeline(events, warnings, (*steps, math.inf))


def _times_us(table: Table, column: str) -> list[float]:
    unit = split_name(column)[1]
    if unit is None or unit.symbol != "s":
        mend = "Put it in the header, as start_us or Start (ns)"
        raise InputError(table.source, f"the column {column} states no unit of time", mend)
    numbers, scale = (table.number(index, column) for index in range(len(table.rows))), unit.scale / 1e-6
    return [math.nan if number is None else number * scale for number in numbers]


def write_events(path: str | os.PathLike[str], events: Events) -> None:
    """Write a table that reads back to the nanosecond. Of marked steps it holds the whole ones, with their numbers."""
    edges = events.marked_steps or (0, len(events.names))
    starts_us = ((events.start_s - events.start_s[edges[0]]) * 1e6).round(3)
    durations_us = ((events.end_s - events.start_s) * 1e6).round(3)
    rows = (
        [starts_us[place], durations_us[place], step if events.marked_steps else None, events.names[place]]
        for step in range(len(edges) - 1)
        for place in range(edges[step], edges[step + 1])
    )
    write_table(path, ["start_us", "duration_us", "step", "name"], rows)
