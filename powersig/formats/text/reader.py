"""Open a text recording: one pass parses every device's samples into a spool, from which its trace then streams."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace
from datetime import datetime
from functools import partial
from pathlib import Path

from powersig.formats.text.log import Log
from powersig.formats.text.source import text_chunks
from powersig.trace import Note, ReadOptions, Trace

Chunks = Callable[[list[str | Note]], Generator[bytes]]


def read_all(path: Path, options: ReadOptions, alone: bool = False, chunks: Chunks | None = None) -> list[Trace]:
    """Open the devices in the order of their indices, or those that `options.channel` names, or the first `alone`.

    `chunks` gives whole lines in place of the file's own. A column with times of its own takes one more pass.
    """
    parse = partial(_parsed, path, chunks or partial(text_chunks, path), alone)
    first = parse(options)
    logs = [first, *(parse(replace(options, channel=name)) for name in ([] if alone else first.apart()))]
    found = sorted(((log, each) for log in logs for each in log.chosen()), key=lambda pair: pair[1].channel.order)
    traces = [log.describe(s)[0].noting(*log.remarks(s, is_whole=True, is_all=len(logs) > 1)) for log, s in found]
    if not logs[1:]:
        return traces
    starts_s = [datetime.fromisoformat(trace.started).timestamp() for trace in traces if trace.started]
    starts_s = starts_s if len(starts_s) == len(traces) else [each.first_s for _, each in found]
    return [replace(each, offset_s=start_s - min(starts_s)) for each, start_s in zip(traces, starts_s, strict=True)]


def _parsed(path: Path, source: Chunks, alone: bool, options: ReadOptions) -> Log:
    remarks: list[str | Note] = []
    with closing(source(remarks)) as chunks:
        log = Log(path, chunks, options, remarks, every=not alone)
        for batches in log.read():
            for series, batch in batches:
                series.collector.add(batch)
    log.check()
    return log
