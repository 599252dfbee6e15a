"""Open a text recording: one pass parses every device's samples into a spool, from which its trace then streams."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from powersig.formats.text.log import Log
from powersig.formats.text.source import text_chunks
from powersig.trace import Note, ReadOptions, Trace


def read_all(path: Path, options: ReadOptions, alone: bool = False) -> list[Trace]:
    """Open the devices in the order of their indices, or those that `options.channel` names, or the first `alone`."""
    remarks: list[str | Note] = []
    with closing(text_chunks(path, remarks)) as chunks:
        return read_chunks(path, chunks, options, remarks, alone=alone)


def read_chunks(
    path: Path, chunks: Iterator[bytes], options: ReadOptions, remarks: list[str | Note], *, alone: bool
) -> list[Trace]:
    """Open text that comes as chunks of whole lines. `remarks` may grow while they are consumed."""
    log = Log(path, chunks, options, remarks, every=not alone)
    for batches in log.read():
        for series, batch in batches:
            series.collector.add(batch)
    log.check()
    return [log.describe(series)[0].noting(*log.remarks(series, is_whole=True)) for series in log.chosen()]
