"""From a source to the traces of its devices: a finished file, one that is still being written, or a pipe."""

import os
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, repeat, takewhile
from pathlib import Path

import numpy as np

from powersig.errors import InputError
from powersig.formats.binary import HEAD_BYTES, FormatReader, binary_format, binary_formats
from powersig.formats.binary.npy import read_capture, record_of
from powersig.formats.binary.psrec import open_recording
from powersig.formats.binary.waveforms import read_raw, sample_type
from powersig.formats.daylight import open_dated
from powersig.formats.facts import with_options
from powersig.formats.files import first_bytes, listing, reading
from powersig.formats.own import MARK
from powersig.formats.rotation import growing_pieces, joined_pieces
from powersig.formats.streams import as_floats
from powersig.formats.text.exports import is_answer
from powersig.formats.text.source import GZIP_SIGNATURE, PIECE_BYTES, NotTextError
from powersig.trace import Block, DeviceStream, ReadOptions, Trace, infer_sensor, interleave

STANDARD_INPUT = "-"


def open_trace(path: str | os.PathLike[str], options: ReadOptions = ReadOptions()) -> Trace:  # noqa: B008
    """Open one channel of a recording, whatever its format. Samples are read when the trace is streamed.

    Parameters
    ----------
    path : str or path
        A file, or the folder of a SideCapture store.
    options : ReadOptions, optional
        The channel, the stretch, and whatever the file does not state.

    Returns
    -------
    Trace
        By default the first device, with a note that names any others. A file that cannot be used raises
        `InputError`, either here or while it streams.

    Examples
    --------
    >>> from tempfile import TemporaryDirectory
    >>> with TemporaryDirectory() as folder:
    ...     np.savez(f"{folder}/scope.npz", current=[2.5, 3.0, 2.0], fs=200_000)
    ...     open_trace(f"{folder}/scope.npz").rate_hz
    200000.0
    """
    return _open(path, options, alone=True)[0]


def open_traces(path: str | os.PathLike[str], options: ReadOptions = ReadOptions()) -> list[Trace]:  # noqa: B008
    """Open every device of a recording in one pass.

    Parameters
    ----------
    path, options
        As for `open_trace`.

    Returns
    -------
    list of Trace
        The devices in the order of their indices, or the one that `options` names.

    Examples
    --------
    >>> from tempfile import TemporaryDirectory
    >>> with TemporaryDirectory() as folder:
    ...     np.savez(f"{folder}/node.npz", gpu0_w=[310, 305, 320], gpu1_w=[70, 71, 70], fs=1)
    ...     [trace.device for trace in open_traces(f"{folder}/node.npz")]
    ['GPU 0', 'GPU 1']
    """
    return _open(path, options, alone=False)


def only_device(traces: Sequence[Trace], mend: str = "Choose one with --channel") -> Trace:
    """Take the one device of a file. An answer for the first of several would pass for one on all."""
    if len(traces) > 1:
        names = listing(each.device or each.channel for each in traces)
        raise InputError(traces[0].source, f"holds {len(traces)} GPUs or channels: {names}", mend)
    return traces[0]


def _open(path: str | os.PathLike[str], options: ReadOptions, *, alone: bool) -> list[Trace]:
    def read(trace: Trace, start_s: float) -> Iterator[Block]:
        with reading(file):
            yield from trace.read(start_s)

    with reading(file := Path(path)):
        reader = _recognise(file, options)[1]
        found = open_dated(lambda given: reader(file, given, alone), options)
    if (options.gpus or 1) > 1 and not found[0].device:
        raise InputError(path, "is no text log whose rows can be dealt out to GPUs", "Leave out --gpus")
    return [with_options(replace(each, source=os.fspath(path), read=partial(read, each)), options) for each in found]


def _recognise(path: Path, options: ReadOptions) -> tuple[str, FormatReader]:
    """Give a file's format and its reader. Whatever has no signature is text, unless the user gives a sample type."""
    if path.is_dir():
        return "sidecapture", read_capture
    if path.exists() and not path.is_file():
        raise InputError(path, "is a pipe or a device, which cannot be read twice", "Save it to a file first")
    with path.open("rb") as stream:
        if not (head := stream.read(HEAD_BYTES)):
            raise InputError(path, "is empty", "Check that the recording was saved")
    name = binary_format(head)
    if options.dtype is not None:
        # Bare samples can pass for MAT v4 by chance, but not for a format with a real signature.
        if name not in (None, "mat4"):
            raise InputError(path, f"is a {name} file, which states its own sample type", "Leave out --dtype")
        return "raw", read_raw
    if name:
        return ("sidecapture", read_capture) if name == "npy" and record_of(path) else (name, binary_formats()[name][1])
    from powersig.formats.text.log import read_text

    return "text", read_text


def follow_devices(
    source: str, options: ReadOptions, stop: threading.Event, rotated: Sequence[Path] = ()
) -> DeviceStream:
    """Stream every device of a file, a pipe or `-`, or those that `options` names. A file is followed until `stop`.

    A format that is only ever written whole, such as .npy, is read to its end. A text's `rotated` files come first.
    """
    path, kind = Path("standard input" if source == STANDARD_INPUT else source), "raw" if options.dtype else "text"
    with reading(path):
        if source != STANDARD_INPUT and not (rotated or path.is_fifo()) and (path.is_dir() or path.stat().st_size):
            kind, head = _recognise(path, options)[0], first_bytes(source) or b""
            if kind == "text" and (head.startswith(GZIP_SIGNATURE) or MARK.encode() in head or is_answer(path)):
                kind = "whole"
    pieces = chain(joined_pieces(rotated), _pieces(source, path, stop, is_text=kind == "text"))
    if kind in ("psrec", "raw"):
        trace = open_recording(path, options, stop) if kind == "psrec" else _raw(path, pieces, options)
        trace = with_options(trace, options)
        yield from zip(repeat(trace), trace.blocks())
    elif kind != "text":
        yield from takewhile(lambda _: not stop.is_set(), interleave(open_traces(source, options)))
    else:
        from powersig.formats.text.log import follow_text

        try:
            yield from follow_text(path, pieces, options, stop)
        except NotTextError as error:
            mend = "Name the file itself, or for bare samples give --dtype and --rate"
            raise InputError(path, "is not text, and only text and bare samples can be followed", mend) from error
        except InputError:
            # A stop may come before there is enough to read.
            if not stop.is_set():
                raise


def _pieces(source: str, path: Path, stop: threading.Event, *, is_text: bool) -> Iterator[bytes]:
    is_input = source == STANDARD_INPUT
    if not is_input and path.is_file():
        yield from growing_pieces(path, stop, PIECE_BYTES, is_text=is_text)
        return
    with reading(path), open(sys.stdin.fileno() if is_input else source, "rb", 0, closefd=not is_input) as stream:
        while not stop.is_set() and (piece := stream.read(PIECE_BYTES)):
            yield piece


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
