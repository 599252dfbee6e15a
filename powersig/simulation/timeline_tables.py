"""A timeline as a table: powersig's own, or a report of `nsys stats`."""

import math
import os
from pathlib import Path

from powersig.errors import InputError
from powersig.formats import Table, read_table, write_table
from powersig.formats.units import simplify, split_name
from powersig.simulation.timeline_events import Event, Events, Timeline, mended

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


def table_timeline(path: Path) -> Timeline | None:
    """None if the file is no table of events."""
    if (table := read_table(path, key_columns=_KEYS)) is None:
        return None
    stems = {simplify(split_name(column)[0]): column for column in reversed(table.columns)}
    own = {role: next((stems[name] for name in names if name in stems), "") for role, names in _NAMES.items()}
    if "totaltime" in stems and not own["start"]:
        raise InputError(path, "is a summary, which does not say when each kernel ran", _GPU_TRACE)
    needed = {"start": own["start"], "duration": own["duration"] or own["end"], "name": own["name"]}
    if len(missing := [role for role, column in needed.items() if not column]) > 1:
        return None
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
        events.append(Event(starts_us[index], durations_us[index], row[own["name"]], *where))
    timeline = mended(path, events, table.warnings)
    steps = sorted({each.mark_us for each in timeline.events if math.isfinite(each.mark_us)})
    return timeline._replace(marks_us=(*steps, math.inf) if steps else ())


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
