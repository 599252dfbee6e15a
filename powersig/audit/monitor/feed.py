"""Read a source on a thread, so that the monitor notices when nothing comes, and what it leaves unread."""

import math
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from powersig.audit.monitor.history import Resumption
from powersig.errors import InputError
from powersig.formats import open_traces
from powersig.formats.daylight import dated_on
from powersig.trace import Block, DeviceStream, Note, ReadOptions, Trace

Item = tuple[Trace, Block | Note]
Opener = Callable[[threading.Event, Sequence[Path]], DeviceStream]
"""Streams a source until the event is set, after the rotated files of its log."""
_TICK_S = 0.1
_BACKLOG_BLOCKS = 16
_JOINED_SAMPLES = 1 << 18
# A monitor that keeps up still has a block or two of each device on the way, and was at the file's end just now.
_ON_THE_WAY, _JUST_NOW_S = 2, 2.0


def resumed_stream(
    open_source: Opener, path: str | None, options: ReadOptions, resumption: Resumption, halt: threading.Event
) -> DeviceStream:
    """Open a source as the sequel of the log's last run. `path` is None for one that cannot be read again."""
    stream = open_source(halt, resumption.rotated)
    if path is None:
        return stream
    first = resumption.rotated[0] if resumption.rotated else Path(path)
    return dated_on(stream, options.timezone, lambda: open_traces(first, options), resumption.after_s)


class _Halt(threading.Event):
    """Ends a reader. One that follows a file waits on it at the file's end, and nowhere else."""

    waited = -math.inf

    def wait(self, timeout: float | None = None) -> bool:
        self.waited = time.monotonic()
        return super().wait(timeout)


class Feed:
    """Calls `on_wait` with the seconds since the last samples, whenever some arrive and ten times a second between.

    The stream ends when its source does or `stop` is set. If the source fails on the way, `failure` says how. Unless
    it `is_whole` by then, the source holds samples that were not handed on.
    """

    def __init__(
        self,
        open_source: Callable[[threading.Event], DeviceStream],
        stop: threading.Event,
        on_wait: Callable[[float], None],
        *,
        is_file: bool,
    ) -> None:
        self._stop, self._on_wait, self._is_file, self._halt = stop, on_wait, is_file, _Halt()
        self._waiting: queue.Queue[Item | BaseException | None] = queue.Queue(_BACKLOG_BLOCKS)
        self.failure: InputError | None = None
        self.is_whole = False
        self._thread = threading.Thread(target=self._work, args=[open_source], name="powersig feed", daemon=True)

    def __iter__(self) -> Iterator[Item]:
        self._thread.start()
        for item in self._items():
            if isinstance(item, InputError):
                self.failure = item
            elif isinstance(item, BaseException):
                raise item
            if not isinstance(item, tuple):
                self.is_whole = True
                return
            self._on_wait(0.0)
            yield item

    def close(self) -> None:
        self._stop.set()
        self._halt.set()
        if self._thread.is_alive():
            self._thread.join(10 * _TICK_S)

    def _items(self) -> Iterator[Item | BaseException | None]:
        began = time.monotonic()
        while not self._stop.is_set():
            try:
                item = self._waiting.get(timeout=_TICK_S)
            except queue.Empty:
                self._on_wait(time.monotonic() - began)
            else:
                yield self._joined(item)
                began = time.monotonic()
        is_at_end = not self._is_file or time.monotonic() - self._halt.waited < _JUST_NOW_S
        left = [self._waiting.get() for _ in range(self._waiting.qsize())]
        blocks = [item for item in left if isinstance(item, tuple)]
        if left and not blocks:
            yield from left
        elif is_at_end and None not in left and len(blocks) <= _ON_THE_WAY * len({id(each) for each, _ in blocks}):
            yield from (*left, None)

    def _joined(self, item: Item | BaseException | None) -> Item | BaseException | None:
        """A probe's block, with those that already wait behind it. That is less work, so a busy monitor catches up."""
        if not (isinstance(item, tuple) and isinstance(first := item[1], Block) and item[0].sensor == "probe"):
            return item
        trace, blocks, room = item[0], [first], _JOINED_SAMPLES - len(first.samples)
        while self._waiting.qsize() and isinstance(ahead := self._waiting.queue[0], tuple) and ahead[0] is trace:
            if not (isinstance(block := ahead[1], Block) and _continues(trace, blocks[-1], block)):
                break
            if (room := room - len(block.samples)) < 0:
                break
            blocks.append(block)
            self._waiting.get()
        if len(blocks) == 1:
            return item
        return trace, replace(first, samples=np.concatenate([each.samples for each in blocks]))

    def _work(self, open_source: Callable[[threading.Event], DeviceStream]) -> None:
        try:
            for item in open_source(self._halt):
                if not self._put(item):
                    return
            self._put(None)
        except BaseException as error:
            self._put(error)

    def _put(self, item: Item | BaseException | None) -> bool:
        while not self._halt.is_set():
            with suppress(queue.Full):
                self._waiting.put(item, timeout=_TICK_S)
                return True
        return False


def _continues(trace: Trace, last: Block, block: Block) -> bool:
    is_even = last.times_s is None and block.times_s is None
    is_due = abs(block.start_s - trace.end_of(last)) * trace.rate_hz < 0.01
    return is_even and is_due and (block.segment, block.samples.dtype) == (last.segment, last.samples.dtype)
