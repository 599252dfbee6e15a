"""From an instrument to traces: what every live source offers, and how one is opened by its name."""

import importlib
import math
import queue
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import NoReturn, TypeAlias

from powersig.errors import InputError
from powersig.formats.facts import with_options
from powersig.trace import Block, Note, ReadOptions, Trace

# Each is a module with `connect(name, argument, options, every) -> LiveSource`, imported only when it is named.
SOURCES = ("picoscope", "nvml", "replay")

# A slow consumer may fall this far behind. A block costs about the second figure besides its samples.
MAX_BACKLOG_BYTES = 256 << 20
_BLOCK_BYTES = 500
SILENCE_S = 10.0

Acquisition: TypeAlias = Generator[tuple[int, Block | InputError]]
"""Blocks with their device's place in `LiveSource.traces`. An error among them ends only that device."""


@dataclass(frozen=True)
class LiveSource:
    """An instrument that is held open. Each call of `acquire` is a new acquisition, whose time starts at 0.

    `traces` describe its devices, and `instruments` say what measures each and how that is set. `speed` is the seconds
    of signal that come in a second. `unchosen` names the devices that the user chose not to open. A source that
    `is_played` has the dates of its file, if any, and not those of the clock.
    """

    traces: tuple[Trace, ...]
    instruments: tuple[Mapping[str, str | float], ...]
    acquire: Callable[[], Acquisition]
    close: Callable[[], None] = lambda: None
    speed: float = 1.0
    unchosen: tuple[Note, ...] = ()
    is_played: bool = False

    def stream(self) -> Acquisition:
        """Acquire the stretch that the traces ask for. The error that ends the last device is raised."""
        running = set(range(len(self.traces)))
        with closing(self.acquire()) as items:
            for place, item in (each for each in items if each[0] in running):
                if isinstance(item, InputError) and running == {place}:
                    raise item
                if part := item if isinstance(item, InputError) else self.traces[place].within(item):
                    yield place, part
                if isinstance(item, InputError) or self.traces[place].is_past(item):
                    running.remove(place)
                if not running:
                    return

    def began(self, place: int, first: Block | InputError) -> float:
        """The Unix time at which the acquisition began, given its first item, which has only just come."""
        trace = self.traces[place]
        last_s = trace.offset_s + trace.end_of(first) - 1 / trace.rate_hz if isinstance(first, Block) else 0.0
        return time.time() - last_s / self.speed


def not_read(_: float) -> NoReturn:
    """The `read` of a source's traces, whose samples come from `LiveSource.acquire`."""
    raise TypeError("this trace only describes a device of a live source")


def utc_text(unix_s: float) -> str:
    return datetime.fromtimestamp(unix_s, UTC).isoformat(timespec="milliseconds")


@contextmanager
def explained(fault: type[Exception], source: str, cause: str, mend: str) -> Iterator[None]:
    """Turn the fault of a vendor's library into an InputError."""
    try:
        yield
    except fault as error:
        raise InputError(source, f"{cause} ({error})", mend) from error


def parse_settings(source: str, text: str, known: tuple[str, ...]) -> dict[str, str]:
    """Read `key=value,key=value`."""
    settings = {}
    for part in filter(None, text.split(",")):
        key, _, value = (piece.strip() for piece in part.partition("="))
        if key not in known or not value:
            raise InputError(source, f"{part!r} is not a setting", f"Write KEY=VALUE with a key of {', '.join(known)}")
        settings[key] = value
    return settings


def positive(source: str, key: str, text: str, *, endless: bool = False) -> float:
    """Read a setting that is a number above 0. With `endless`, it may be `inf`."""
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not number > 0 or (math.isinf(number) and not endless):
        raise InputError(source, f"{text!r} does not suit {key}", "Give a number above 0")
    return number


def in_background(name: str, items: Acquisition, stop: Callable[[], None], *, period_s: float = 0.0) -> Acquisition:
    """Run an acquisition on a thread, so that a slow consumer does not hold up the instrument.

    `stop` asks it to end. Blocks that find no room become a gap.
    """
    waiting: queue.SimpleQueue[tuple[int, Block | InputError] | BaseException | None] = queue.SimpleQueue()
    taken_bytes = 0

    def work() -> None:
        put_bytes, gaps, is_dropping = 0, 0, False
        try:
            for place, item in items:
                if isinstance(item, Block):
                    # Once full, it waits for real room: else every other block would be a segment too short to use.
                    if put_bytes - taken_bytes > (MAX_BACKLOG_BYTES // 2 if is_dropping else MAX_BACKLOG_BYTES):
                        is_dropping = True
                        continue
                    gaps, is_dropping = gaps + is_dropping, False
                    put_bytes += item.samples.nbytes + _BLOCK_BYTES
                    item = replace(item, segment=item.segment + gaps)
                waiting.put((place, item))
            waiting.put(None)
        except BaseException as error:
            waiting.put(error)

    thread = threading.Thread(target=work, name=f"powersig {name}", daemon=True)
    thread.start()
    try:
        while (taken := waiting.get(timeout=SILENCE_S + period_s)) is not None:
            if isinstance(taken, BaseException):
                raise taken
            taken_bytes += taken[1].samples.nbytes + _BLOCK_BYTES if isinstance(taken[1], Block) else 0
            yield taken
    except queue.Empty:
        raise InputError(name, f"has sent nothing for {SILENCE_S:g} s", "Check the device and its cable") from None
    finally:
        stop()
        thread.join(SILENCE_S)


def is_live(text: str) -> bool:
    """Say whether the text names a live source. A file of such a name is reached as `./nvml`."""
    return text.partition(":")[0] in SOURCES


def connect(text: str, options: ReadOptions | None = None, *, every: bool = False) -> LiveSource:
    """Open an instrument and hold it until `close`: one of its devices, or `every` one unless the user chose."""
    if not is_live(text):
        raise InputError(text, "is not a live source", "Choose picoscope, nvml, nvml:INDEX or replay:FILE")
    kind, _, argument = text.partition(":")
    options = options or ReadOptions()
    source: LiveSource = importlib.import_module(f"powersig.capture.{kind}").connect(text, argument, options, every)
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
    """Open a live source as one trace that ends only at `options.end_s`.

    Acquisition starts when the trace is streamed, and the instrument is let go when the stream is closed. A missing
    extra, driver or device raises InputError, here or while it streams.

    Parameters
    ----------
    text : str
        `picoscope`, `nvml`, `nvml:INDEX` or `replay:FILE`, and any settings of docs/recording.md: `picoscope:range=2`.
    options : ReadOptions, optional
        Its `rate_hz` is the rate to ask for.

    Returns
    -------
    Trace
        It has the rate that was granted. Lost samples appear as gaps, and samples over range as infinities.

    Examples
    --------
    >>> import numpy, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     numpy.save(f"{folder}/log.npy", numpy.arange(30.0))
    ...     len(open_source(f"replay:{folder}/log.npy,speed=inf,loops=2", ReadOptions(rate_hz=1)).samples())
    60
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
