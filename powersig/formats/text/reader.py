"""Open a text recording: one pass parses it into a spool, from which the trace then streams."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from powersig.errors import InputError
from powersig.formats.description import Description, described_trace
from powersig.formats.facts import count_warnings, gather_facts, settle_rate
from powersig.formats.limits import MAX_HEADER_BYTES, MAX_HEADER_LINES
from powersig.formats.spool import Spool
from powersig.formats.stored import even_blocks
from powersig.formats.text.cells import parse_number
from powersig.formats.text.devices import DevicePicker, alternation
from powersig.formats.text.dialect import split_line
from powersig.formats.text.grid import SAMPLE_ROWS, Grid, find_grid
from powersig.formats.text.header import read_header
from powersig.formats.text.layout import plan_layout
from powersig.formats.text.own import find_description
from powersig.formats.text.rows import RowParser, Rows
from powersig.formats.text.source import text_chunks
from powersig.formats.timebase import Stamped, Timeline, build_timeline
from powersig.trace import ReadOptions, Trace, infer_sensor

if TYPE_CHECKING:
    from powersig.formats.text.bulk import Draft

# Below this size, parsing line by line takes less time than importing pandas.
BULK_BYTES = 900_000
# A chunk with an irregular line in it is halved down to this size, so that its other lines stay fast.
_SMALLEST_BULK_BYTES = 30_000
# SCPI instruments write 9.9e37 for "no value", and DCGM writes 2**47 and up.
_SENTINELS = {"": 9.9e37, "W": 1.4e14}


def read(path: Path, options: ReadOptions) -> Trace:
    """Open any text export or log."""
    warnings: list[str] = []
    with closing(text_chunks(path, warnings)) as chunks:
        return read_chunks(path, chunks, options, warnings)


def read_chunks(path: Path, chunks: Iterator[bytes], options: ReadOptions, warnings: list[str]) -> Trace:
    """Open text that comes as chunks of whole lines. `warnings` may grow while they are consumed."""
    top, lines = _top(chunks)
    grid = find_grid(path, lines)
    header = read_header(path, lines, grid)
    facts = gather_facts(header.pairs)
    own = find_description(path, lines[: grid.first_line])
    layout = plan_layout(path, grid, header, facts, replace(options, channel=None) if own else options)
    parser = RowParser(path, grid, header, layout)
    picker = DevicePicker(path, layout.devices) if layout.devices else None
    if not layout.time:
        settle_rate(path, found_hz=facts.rate_hz, given_hz=options.rate_hz)

    body = chain([top.split(b"\n", grid.first_line)[-1]], chunks)
    rows = _selected(_parsed(parser, body, warnings), parser, picker, warnings)
    rows = _in_sequence(rows, lines, grid, dict(header.pairs))
    if layout.time:
        timeline = build_timeline(path, rows, stated_hz=facts.rate_hz, given_hz=options.rate_hz)
    else:
        timeline = _untimed(path, rows, facts.rate_hz, options.rate_hz)
    if parser.skipped.count + parser.spoiled.count > max(timeline.length / 2, 10):
        first = (parser.spoiled if parser.spoiled.count > parser.skipped.count else parser.skipped).first
        raise InputError(path, f"has many lines that cannot be read, from {first}", "Check that part of the file")

    name, names, unit = layout.channel.name, layout.channels, layout.channel.unit.symbol
    if unit == "W" and not picker and not layout.time and (period := alternation(timeline.samples.take(0, 2000))):
        warnings.append(f"readings take turns among {period} levels; if those are GPUs, add index to the log's query")
    if picker and len(picker.seen) > 1:
        name, names = f"{name or 'power'} of {picker.chosen}", (*picker.seen, *filter(None, names))
    notes = [*header.warnings, *layout.warnings, *warnings, *timeline.warnings]
    notes += [*parser.skipped.warnings(), *parser.spoiled.warnings(), *parser.joined.warnings()]
    notes += count_warnings(stated=facts.samples, found=timeline.length)
    sensor = infer_sensor(timeline.rate_hz, unit)
    trace = Trace(str(path), "text", timeline.rate_hz, timeline.read, unit, name, names, sensor).noting(*notes)
    return _as_described(path, trace, own, timeline, options) if own else trace


def stream_rows(
    path: Path, top: bytes, chunks: Iterator[bytes], options: ReadOptions
) -> tuple[Iterator[Stamped], bool]:
    """Parse text as it arrives, by the layout of its `top`. Also say whether the rows have times."""
    lines = _top(iter([top]))[1]
    grid = find_grid(path, lines)
    header = read_header(path, lines, grid)
    layout = plan_layout(path, grid, header, gather_facts(header.pairs), options)
    parser = RowParser(path, grid, header, layout)
    picker = DevicePicker(path, layout.devices) if layout.devices else None
    # The empty chunk keeps the parser from waiting for a second one before it starts.
    body = chain([top.split(b"\n", grid.first_line)[-1], b""], chunks)
    return _selected(_parsed(parser, body, []), parser, picker, []), layout.time is not None


def _as_described(path: Path, trace: Trace, own: Description, timeline: Timeline, options: ReadOptions) -> Trace:
    """Restore what powersig knew when it wrote the file. If rows were since added or removed, the stamps rule."""
    described = described_trace(
        path, "text", own, options, length=timeline.length, samples=timeline.samples, times=timeline.times
    )
    if timeline.length != own.samples:
        notes = (*described.warnings, *trace.warnings)
        return replace(described, rate_hz=trace.rate_hz, read=trace.read, warnings=notes)
    notes = tuple(note for note in trace.warnings if note not in timeline.warnings)
    return replace(described, warnings=described.warnings + notes)


def _top(chunks: Iterator[bytes]) -> tuple[bytes, list[str]]:
    """Take chunks until they reach past the longest header allowed. Returns them, and their first lines."""
    top, wanted = b"", MAX_HEADER_LINES + SAMPLE_ROWS
    for chunk in chunks:
        top += chunk
        if top.count(b"\n") >= wanted or len(top) > MAX_HEADER_BYTES:
            break
    return top, [line.decode() for line in top.removesuffix(b"\n").split(b"\n", wanted)[:wanted]]


def _parsed(parser: RowParser, chunks: Iterator[bytes], warnings: list[str]) -> Iterator[Rows]:
    """Parse the body, in bulk if its first two chunks show that the file is large."""
    number, bulk, start = parser.grid.first_line + 1, None, list(islice(chunks, 2))
    drafts: Iterable[tuple[bytes, Draft | None]] = ((chunk, None) for chunk in chain(start, chunks))
    if sum(map(len, start)) >= BULK_BYTES:
        from powersig.formats.text.bulk import BulkParser

        bulk = BulkParser(parser)
        drafts = bulk.drafts(chain(start, chunks))

    def parse(lines: bytes, draft: "Draft | None") -> Iterator[Rows]:
        nonlocal number
        if bulk and draft and (rows := bulk.finish(draft, number)):
            number += len(rows.lines)
            yield rows
        elif bulk and len(lines) > 2 * _SMALLEST_BULK_BYTES and (middle := lines.rfind(b"\n", 0, len(lines) // 2) + 1):
            for half in (lines[:middle], lines[middle:]):
                yield from parse(half, bulk.draft(half))
        elif lines:
            yield parser.parse(lines.decode(), number)
            number += lines.count(b"\n")

    for chunk, draft in drafts:
        end = chunk.rfind(b"\n") + 1
        yield from parse(chunk[:end], draft)
        last = chunk[end:].decode()
        if parser.is_cut(last):
            warnings.append(f"line {number}, the last, is cut short and is not read")
        elif last.strip():
            warnings.append(f"line {number}, the last, has no line end, so the file may be cut short")
            yield parser.parse(last, number)


def _selected(
    batches: Iterable[Rows], parser: RowParser, picker: DevicePicker | None, warnings: list[str]
) -> Iterator[Stamped]:
    """Keep the chosen GPU's rows, and mark as invalid the numbers that stand for "no value"."""
    unit = parser.layout.channel.unit
    sentinel = min(_SENTINELS.get(unit.symbol, np.inf), _SENTINELS[""]) * min(unit.scale, 1) * (1 - 1e-6)
    for rows in batches:
        keep = picker.pick(len(rows.lines), rows.device_codes, rows.devices) if picker else slice(None)
        samples = rows.samples[keep]
        if not -sentinel < samples.min(initial=0) <= samples.max(initial=0) < sentinel:
            samples = np.where((np.abs(samples) >= sentinel) & np.isfinite(samples), np.nan, samples)
        yield Stamped(rows.times_s[keep], samples, rows.lines[keep])
    if picker:
        warnings += picker.finish(has_lost_rows=parser.skipped.count > 0)


def _in_sequence(
    rows: Iterator[Stamped], lines: Sequence[str], grid: Grid, stated: dict[str, str]
) -> Iterator[Stamped]:
    """Add the trigger times of a LeCroy sequence, each segment of which counts time from its own trigger."""
    listed = [split_line(line, grid.separator) for line in lines[: grid.first_line] if line.lstrip('"')[:1] == "#"]
    triggers = [parse_number(cells[2], ".,") for cells in listed if len(cells) > 2 and cells[0][1:].isdecimal()]
    triggers_s = np.array([trigger[0] for trigger in triggers if trigger])
    size = stated.get("SegmentSize", "")
    position = 0
    for batch in rows:
        if len(triggers_s) > 1 and size.isdecimal() and int(size[:12]) > 0:
            segments = (position + np.arange(len(batch.places))) // int(size[:12])
            position += len(batch.places)
            batch = replace(batch, times_s=batch.times_s + triggers_s.take(segments, mode="clip"))
        yield batch


def _untimed(path: Path, rows: Iterable[Stamped], stated_hz: float | None, given_hz: float | None) -> Timeline:
    rate_hz, warnings = settle_rate(path, found_hz=stated_hz, given_hz=given_hz)
    samples = Spool()
    for batch in rows:
        samples.append(batch.samples)
    if not samples.length:
        raise InputError(path, "holds no samples", "Check that the recording was saved")
    return Timeline(rate_hz, samples.length, partial(even_blocks, samples, rate_hz, [(0, 0.0)]), warnings, samples)
