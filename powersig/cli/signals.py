"""End a command that runs until it is told to, without cutting its last record."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def stop_on_signals() -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM sets the event. A second one acts as it usually does."""
    stop, usual = threading.Event(), [signal.getsignal(each) for each in _SIGNALS]

    def restore() -> None:
        for each, handler in zip(_SIGNALS, usual, strict=True):
            signal.signal(each, handler)

    def on_signal(*_: object) -> None:
        restore()
        # The main thread may hold the event's lock at this very moment.
        threading.Thread(target=stop.set).start()

    for each in _SIGNALS:
        signal.signal(each, on_signal)
    try:
        yield stop
    finally:
        restore()
