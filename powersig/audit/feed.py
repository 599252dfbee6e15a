"""Read a source on a thread, so that the monitor notices when nothing comes."""

import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from powersig.errors import InputError
from powersig.trace import Block, Trace

_TICK_S = 0.1
_BACKLOG_BLOCKS = 16


class Feed:
    """Calls `on_wait` with the seconds since the last samples, whenever some arrive and ten times a second between.

    The stream ends when its source does or `stop` is set. If the source fails on the way, `failure` says how.
    """

    def __init__(
        self, open_source: Callable[[], Trace], stop: threading.Event, on_wait: Callable[[float], None]
    ) -> None:
        self._stop, self._on_wait = stop, on_wait
        self._waiting: queue.Queue[Trace | Block | BaseException | None] = queue.Queue(_BACKLOG_BLOCKS)
        self.failure: InputError | None = None
        self._thread = threading.Thread(target=self._work, args=[open_source], name="powersig feed", daemon=True)

    def open(self) -> Trace | None:
        """The source as a trace that can be streamed once. None if it was stopped before it said anything."""
        self._thread.start()
        first = self._next()
        if isinstance(first, BaseException):
            raise first
        return replace(first, read=self._read) if isinstance(first, Trace) else None

    def close(self) -> None:
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join(10 * _TICK_S)

    def _work(self, open_source: Callable[[], Trace]) -> None:
        try:
            trace = open_source()
            self._put(trace)
            for block in trace.blocks():
                if not self._put(block):
                    return
            self._put(None)
        except BaseException as error:
            self._put(error)

    def _put(self, item: Trace | Block | BaseException | None) -> bool:
        while not self._stop.is_set():
            with suppress(queue.Full):
                self._waiting.put(item, timeout=_TICK_S)
                return True
        return False

    def _next(self) -> Trace | Block | BaseException | None:
        began = time.monotonic()
        while not self._stop.is_set():
            with suppress(queue.Empty):
                return self._waiting.get(timeout=_TICK_S)
            self._on_wait(time.monotonic() - began)
        return None

    def _read(self, _: float) -> Iterator[Block]:
        while isinstance(item := self._next(), Block):
            self._on_wait(0.0)
            yield item
        if isinstance(item, InputError):
            self.failure = item
        elif isinstance(item, BaseException):
            raise item
