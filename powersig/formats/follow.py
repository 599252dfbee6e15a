"""Read a recording while it is still being written, or from a pipe: text, bare samples, or powersig's own format."""

import os
import stat
import sys
import threading
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from powersig.errors import InputError
from powersig.formats.faults import reading
from powersig.formats.limits import MAX_LINE_BYTES
from powersig.formats.psrec import follow_recording
from powersig.formats.raw import sample_type
from powersig.formats.registry import open_trace, recognise, with_options
from powersig.formats.stored import as_floats
from powersig.formats.text.reader import read_chunks, stream_rows
from powersig.formats.text.source import check_is_text, tidy
from powersig.formats.timebase import GAP_STEPS, Stamped
from powersig.trace import Block, ReadOptions, Trace, infer_sensor

STANDARD_INPUT = "-"
_PIECE_BYTES = 1 << 20
_POLL_S = 0.05
# The layout and the rate of text are worked out from this many lines. Fast stamps are coarse, and need more.
_FIRST_LINES, _FIRST_FAST_LINES, _FAST_HZ = 24, 5000, 1000


def follow_trace(source: str, options: ReadOptions, stop: threading.Event) -> Trace:
    """Open a file, a pipe or `-` as a trace that can be streamed once. A file is followed until `stop` is set.

    A format that is only ever written whole, such as .npy, is read to its end.
    """
    path = Path("standard input" if source == STANDARD_INPUT else source)
    with reading(path):
        if source != STANDARD_INPUT and not path.is_fifo():
            kind = recognise(path, options) if path.is_dir() or path.stat().st_size else "text.reader"
            if kind == "psrec":
                return follow_recording(source, options, stop)
            if kind not in ("raw", "text.reader") or path.suffix == ".gz":
                return open_trace(source, options)
    pieces = _pieces(source, path, stop)
    trace = _raw(path, pieces, options) if options.dtype else _text(path, _whole_lines(path, pieces), options)
    return with_options(trace, options)


def _pieces(source: str, path: Path, stop: threading.Event) -> Iterator[bytes]:
    is_input = source == STANDARD_INPUT
    with reading(path), open(sys.stdin.fileno() if is_input else source, "rb", 0, closefd=not is_input) as stream:
        is_growing = not is_input and stat.S_ISREG(os.fstat(stream.fileno()).st_mode)
        while not stop.is_set():
            if piece := stream.read(_PIECE_BYTES):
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

    return Trace(str(path), "raw", rate_hz, read, sensor=infer_sensor(rate_hz, ""))


def _whole_lines(path: Path, pieces: Iterator[bytes]) -> Iterator[bytes]:
    rest = b""
    for number, piece in enumerate(pieces):
        if number == 0:
            check_is_text(path, piece)
        lines, end, rest = (rest + piece).rpartition(b"\n")
        if len(rest) > MAX_LINE_BYTES:
            raise InputError(path, f"has a line longer than {MAX_LINE_BYTES >> 20} MB", "Send one sample on each line")
        if end:
            yield tidy(lines + end)


def _text(path: Path, chunks: Iterator[bytes], options: ReadOptions) -> Trace:
    def gather(top: bytes, lines: int) -> bytes:
        while top.count(b"\n") < lines and (chunk := next(chunks, None)):
            top += chunk
        return top

    top = gather(b"", _FIRST_LINES)
    if not top:
        raise InputError(path, "holds no samples", "Check the program that writes it")
    first = read_chunks(path, iter([top]), options, [])
    if first.rate_hz > _FAST_HZ:
        top = gather(top, _FIRST_FAST_LINES)
        first = read_chunks(path, iter([top]), options, [])

    def read(_: float) -> Iterator[Block]:
        rows, is_timed = stream_rows(path, top, chunks, options)
        rows = (batch for batch in rows if len(batch.samples))
        return _timed(rows, first.rate_hz) if is_timed else _untimed(rows, first.rate_hz)

    return replace(first, read=read, warnings=tuple(each for each in first.warnings if "cut short" not in each))


def _untimed(rows: Iterator[Stamped], rate_hz: float) -> Iterator[Block]:
    count = 0
    for batch in rows:
        yield Block(batch.samples, count / rate_hz)
        count += len(batch.samples)


def _timed(rows: Iterator[Stamped], rate_hz: float) -> Iterator[Block]:
    """A long step is a gap. So is a step back, after which time goes on from where it was."""
    first = next(rows)
    # Stamps may be coarser than the samples.
    ticks_s = np.diff(np.unique(first.times_s))
    gap_s = max(GAP_STEPS / rate_hz, 2 * float(ticks_s.min()) if len(ticks_s) else 0)
    stamp_s, time_s, segment = float(first.times_s[0]), 0.0, 0
    for batch in chain([first], rows):
        steps_s = np.diff(batch.times_s, prepend=stamp_s)
        breaks = np.flatnonzero((steps_s > gap_s) | (steps_s < 0))
        times_s = time_s + np.cumsum(np.where(steps_s < 0, gap_s, steps_s))
        stamp_s, time_s = float(batch.times_s[-1]), float(times_s[-1])
        parts = zip(np.split(batch.samples, breaks), np.split(times_s, breaks), strict=True)
        for number, (part, part_s) in enumerate(parts):
            if len(part):
                yield Block(part, float(part_s[0]), segment + number, part_s)
        segment += len(breaks)
