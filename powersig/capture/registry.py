"""Recognise a live source by its name and hand it to the module that drives it."""

import importlib
import weakref
from collections.abc import Iterator
from dataclasses import replace

from powersig.capture.source import Source
from powersig.errors import InputError
from powersig.formats.registry import with_options
from powersig.trace import Block, ReadOptions, Trace

# Each is a module with `connect(name, argument, options) -> Source`, imported only when it is named.
SOURCES = ("picoscope", "nvml", "replay")


def is_live(text: str) -> bool:
    """Say whether the text names a live source. A file of such a name is reached as `./nvml`."""
    return text.partition(":")[0] in SOURCES


def connect(text: str, options: ReadOptions | None = None) -> Source:
    """Open an instrument and hold it until `close`, for as many acquisitions as are wanted."""
    if not is_live(text):
        raise InputError(text, "is not a live source", "Choose picoscope, nvml, nvml:INDEX or replay:FILE")
    kind, _, argument = text.partition(":")
    options = options or ReadOptions()
    source: Source = importlib.import_module(f"powersig.capture.{kind}").connect(text, argument, options)
    return replace(source, trace=with_options(source.trace, options))


def open_source(text: str, options: ReadOptions | None = None) -> Trace:
    """Open `picoscope`, `nvml`, `nvml:INDEX` or `replay:FILE` as a trace that ends only at `options.end_s`.

    Acquisition starts when the trace is streamed, and the instrument is let go when the stream is closed. Lost
    samples appear as gaps, and samples over range as infinities. `options.rate_hz` is the rate to ask for; the trace
    has the rate that was granted. Settings follow the name, as in `picoscope:range=2,bits=12` and
    `replay:FILE,speed=inf,loops=1`; docs/recording.md lists them.

    Raises InputError, here or while it streams, if the extra, the driver or the device is missing.
    """
    held = [connect(text, options)]
    trace = held[0].trace

    def read(start_s: float) -> Iterator[Block]:
        source = held.pop() if held else connect(text, options)
        try:
            yield from source.trace.read(start_s)
        finally:
            source.close()

    weakref.finalize(read, lambda: held.pop().close() if held else None)
    return replace(trace, read=read)
