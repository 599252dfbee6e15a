"""Read a recording while it is still being written, or from a pipe: text, bare samples, or powersig's own format."""

import os
import stat
import sys
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, repeat, takewhile
from pathlib import Path

import numpy as np

from powersig.errors import InputError
from powersig.formats.atomic import first_bytes
from powersig.formats.faults import reading
from powersig.formats.psrec import follow_recording
from powersig.formats.raw import sample_type
from powersig.formats.registry import open_traces, recognise, with_options
from powersig.formats.stored import as_floats
from powersig.formats.text.log import Log, Series
from powersig.formats.text.own import MARK
from powersig.formats.text.source import GZIP_SIGNATURE, PIECE_BYTES, NotTextError, whole_lines
from powersig.formats.timebase import Segmenter
from powersig.trace import Block, DeviceStream, Note, ReadOptions, Trace, infer_sensor, interleave

STANDARD_INPUT = "-"
_POLL_S = 0.05
# The layout of text and the rate of each device are worked out from this many rows. Fast stamps are coarse.
_FIRST_ROWS, _FIRST_FAST_ROWS, _FAST_HZ = 24, 5000, 1000


@dataclass
class _Followed:
    """A device whose rate is settled, and the kinds and times of the notes that it has had."""

    trace: Trace
    segmenter: Segmenter
    told: set[tuple[str, float | None, tuple[str, ...]]]
    is_past: bool = False

    def send(self, blocks: Iterable[Block], remarks: Iterable[str | Note] = ()) -> DeviceStream:
        for note in remarks:
            if isinstance(note, Note) and (identity := (note.kind, note.start_s, note.devices)) not in self.told:
                self.told.add(identity)
                if note not in self.trace.notes:
                    yield self.trace, note
        for block in blocks:
            self.is_past = self.trace.is_past(block)
            if part := self.trace.within(block):
                yield self.trace, part


def follow_devices(source: str, options: ReadOptions, stop: threading.Event) -> DeviceStream:
    """Stream every device of a file, a pipe or `-`, or those that `options` names. A file is followed until `stop`.

    A format that is only ever written whole, such as .npy, is read to its end.
    """
    path, kind = Path("standard input" if source == STANDARD_INPUT else source), "text.reader"
    with reading(path):
        if source != STANDARD_INPUT and not path.is_fifo() and (path.is_dir() or path.stat().st_size):
            kind, head = recognise(path, options), first_bytes(source, 100) or b""
            if kind == "text.reader" and (head.startswith(GZIP_SIGNATURE) or MARK.encode() in head):
                kind = "whole"
    pieces = _pieces(source, path, stop)
    if kind == "psrec" or (options.dtype and kind in ("raw", "text.reader")):
        trace = follow_recording(source, options, stop) if kind == "psrec" else _raw(path, pieces, options)
        yield from zip(repeat(trace), trace.blocks())
    elif kind != "text.reader":
        yield from takewhile(lambda _: not stop.is_set(), interleave(open_traces(source, options)))
    else:
        try:
            yield from _text(path, pieces, options, stop)
        except NotTextError as error:
            mend = "Name the file itself, or for bare samples give --dtype and --rate"
            raise InputError(path, "is not text, and only text and bare samples can be followed", mend) from error
        except InputError:
            # A stop may come before there is enough to read.
            if not stop.is_set():
                raise


def _pieces(source: str, path: Path, stop: threading.Event) -> Iterator[bytes]:
    is_input = source == STANDARD_INPUT
    with reading(path), open(sys.stdin.fileno() if is_input else source, "rb", 0, closefd=not is_input) as stream:
        is_growing = not is_input and stat.S_ISREG(os.fstat(stream.fileno()).st_mode)
        while not stop.is_set():
            if piece := stream.read(PIECE_BYTES):
                yield piece
            elif not is_growing:
                return
            elif not os.path.samestat(now := path.stat(), os.fstat(stream.fileno())) or now.st_size < stream.tell():
                raise InputError(path, "was replaced or cut while it was followed", "Start the monitor again")
            else:
                stop.wait(_POLL_S)


def _raw(path: Path, pieces: Iterator[bytes], options: ReadOptions) -> Trace:
    dtype, rate_hz = sample_type(options.dtype), options.rate_hz
    if rate_hz is None:
        raise InputError(path, "states no sample rate", "Give it with --rate HZ")

    def read(_: float) -> Iterator[Block]:
        count, rest = 0, b""
        for piece in pieces:
            data = rest + piece
            samples = np.frombuffer(data, dtype, len(data) // dtype.itemsize)
            if len(samples):
                yield Block(as_floats(samples), count / rate_hz)
            count, rest = count + len(samples), data[samples.nbytes :]

    return with_options(Trace(str(path), "raw", rate_hz, read, sensor=infer_sensor(rate_hz, "")), options)


def _text(path: Path, pieces: Iterator[bytes], options: ReadOptions, stop: threading.Event) -> DeviceStream:
    remarks: list[str | Note] = []
    # At a stop, a line that is still being written is neither a sample nor a cut.
    chunks = (chunk for chunk in whole_lines(path, pieces, remarks) if chunk.endswith(b"\n") or not stop.is_set())
    log, followed = Log(path, chunks, options, remarks, every=True, top_lines=_FIRST_ROWS), dict[Series, _Followed]()
    for batches in chain(log.read(), [None]):
        is_end = batches is None
        for series, batch in batches or ():
            if device := followed.get(series):
                yield from device.send(device.segmenter.feed(series.collector.elapsed(batch), batch.samples))
            else:
                series.collector.add(batch)
        if is_end or (not followed and any(series.collector.count >= _FIRST_ROWS for series in log.chosen())):
            log.check()
        for series in log.chosen():
            found = log.remarks(series, is_whole=is_end and not stop.is_set())
            if series not in followed and (is_end or _is_settled(series)):
                trace, timeline = log.describe(series)
                trace = with_options(trace.noting(*found), options)
                followed[series] = _Followed(trace, segmenter := timeline.segmenter(), set())
                yield from followed[series].send(segmenter.replay(timeline.times, timeline.samples))
            if device := followed.get(series):
                yield from device.send(device.segmenter.flush() if is_end else (), found)
        if followed and all(series in followed and followed[series].is_past for series in log.chosen()):
            return


def _is_settled(series: Series) -> bool:
    count, span_s = series.collector.count, series.last_s - series.first_s
    is_fast = series.collector.is_timed and count > _FAST_HZ * span_s
    return count >= (_FIRST_FAST_ROWS if is_fast else _FIRST_ROWS)
