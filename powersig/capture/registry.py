"""Recognise a live source by its name and hand it to the module that drives it."""

import importlib
import weakref
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace

from powersig.capture.source import Source, utc_text
from powersig.errors import InputError
from powersig.formats.registry import with_options
from powersig.trace import Block, Note, ReadOptions, Trace

# Each is a module with `connect(name, argument, options, every) -> Source`, imported only when it is named.
SOURCES = ("picoscope", "nvml", "replay")


def is_live(text: str) -> bool:
    """Say whether the text names a live source. A file of such a name is reached as `./nvml`."""
    return text.partition(":")[0] in SOURCES


def connect(text: str, options: ReadOptions | None = None, *, every: bool = False) -> Source:
    """Open an instrument and hold it until `close`: one of its devices, or `every` one unless the user chose."""
    if not is_live(text):
        raise InputError(text, "is not a live source", "Choose picoscope, nvml, nvml:INDEX or replay:FILE")
    kind, _, argument = text.partition(":")
    options = options or ReadOptions()
    source: Source = importlib.import_module(f"powersig.capture.{kind}").connect(text, argument, options, every)
    return replace(source, traces=tuple(with_options(trace, options) for trace in source.traces))


def open_devices(text: str, options: ReadOptions | None = None) -> Generator[tuple[Trace, Block | Note]]:
    """Stream every device of a live source, or the one that its name or `options.channel` chooses: a `DeviceStream`.

    The instrument is opened when the first item is asked for, and let go when the generator is closed. A GPU that
    stops answering while others go on ends with a `cut-short` note; the last one to do so raises InputError.
    """
    with closing(connect(text, options, every=True)) as source, closing(source.stream()) as items:
        traces = [trace.noting(*source.unchosen) for trace in source.traces]
        is_dated = source.is_played
        for place, item in items:
            if not is_dated:
                began = source.began(place, item)
                traces, is_dated = [replace(each, started=utc_text(began + each.offset_s)) for each in traces], True
            yield traces[place], item if isinstance(item, Block) else Note("cut-short", item.cause)


def open_source(text: str, options: ReadOptions | None = None) -> Trace:
    """Open `picoscope`, `nvml`, `nvml:INDEX` or `replay:FILE` as one trace that ends only at `options.end_s`.

    Acquisition starts when the trace is streamed, and the instrument is let go when the stream is closed. Lost
    samples appear as gaps, and samples over range as infinities. `options.rate_hz` is the rate to ask for; the trace
    has the rate that was granted. Settings follow the name, as in `picoscope:range=2,bits=12` and
    `replay:FILE,speed=inf,loops=1`; docs/recording.md lists them.

    Raises InputError, here or while it streams, if the extra, the driver or the device is missing.
    """
    held = [connect(text, options)]
    trace = held[0].traces[0].noting(*held[0].unchosen)

    def read(start_s: float) -> Iterator[Block]:
        with closing(held.pop() if held else connect(text, options)) as source, closing(source.acquire()) as items:
            for _, item in items:
                if isinstance(item, InputError):
                    raise item
                yield item

    weakref.finalize(read, lambda: held.pop().close() if held else None)
    return replace(trace, read=read)
