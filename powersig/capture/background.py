"""Acquire on a thread, so that a slow consumer does not hold up the instrument."""

import queue
import threading
from collections.abc import Callable, Generator, Iterable
from dataclasses import replace
from typing import TypeVar

from powersig.errors import InputError
from powersig.trace import Block

# A slow consumer may fall this far behind. A block costs about the second figure besides its samples.
MAX_BACKLOG_BYTES = 256 << 20
_BLOCK_BYTES = 500
SILENCE_S = 10.0

B = TypeVar("B", bound=Block)


def in_background(
    name: str, acquire: Callable[[], Iterable[B]], stop: Callable[[], None], *, period_s: float = 0.0
) -> Generator[B]:
    """Stream what `acquire` yields on a thread. `stop` asks it to end. Blocks that find no room become a gap."""
    waiting: queue.SimpleQueue[B | BaseException | None] = queue.SimpleQueue()
    taken_bytes = 0

    def work() -> None:
        put_bytes = gaps = 0
        is_dropping = False
        try:
            for block in acquire():
                # Once full, it waits for real room: else every other block would be a segment too short to use.
                if put_bytes - taken_bytes > (MAX_BACKLOG_BYTES // 2 if is_dropping else MAX_BACKLOG_BYTES):
                    is_dropping = True
                    continue
                gaps, is_dropping = gaps + is_dropping, False
                put_bytes += block.samples.nbytes + _BLOCK_BYTES
                waiting.put(replace(block, segment=block.segment + gaps))
            waiting.put(None)
        except BaseException as error:
            waiting.put(error)

    thread = threading.Thread(target=work, name=f"powersig {name}", daemon=True)
    thread.start()
    try:
        while (item := waiting.get(timeout=SILENCE_S + period_s)) is not None:
            if isinstance(item, BaseException):
                raise item
            taken_bytes += item.samples.nbytes + _BLOCK_BYTES
            yield item
    except queue.Empty:
        raise InputError(name, f"has sent nothing for {SILENCE_S:g} s", "Check the device and its cable") from None
    finally:
        stop()
        thread.join(SILENCE_S)
