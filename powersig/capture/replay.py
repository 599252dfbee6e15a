"""A recording played as if it were live, so that everything downstream can be tried without hardware."""

import itertools
import math
import re
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from powersig.capture.source import Source, block_end_s, parse_settings, positive
from powersig.errors import InputError
from powersig.formats import open_trace
from powersig.trace import Block, ReadOptions, Trace

_BLOCK_S = 0.1


def connect(name: str, argument: str, options: ReadOptions) -> Source:
    """Open `FILE[,speed=X][,loops=N]`. It plays in real time, and for ever, unless those say otherwise."""
    tail = None if Path(argument).exists() else re.search(r"(,\w+=[^,/\\]*)+$", argument)
    path = argument[: tail.start()] if tail else argument
    settings = parse_settings(name, tail[0] if tail else "", ("speed", "loops"))
    if not path:
        raise InputError(name, "names no recording", "Write replay:FILE")
    speed, loops = (
        positive(name, key, settings.get(key, default), endless=True)
        for key, default in (("speed", "1"), ("loops", "inf"))
    )
    if loops < math.inf and loops % 1:
        raise InputError(name, f"{loops:g} is not a number of loops", "Give a whole number")
    played = open_trace(path, replace(options, start_s=None, end_s=None))
    trace = replace(
        played,
        source=name,
        format="replay",
        read=lambda _: _paced(_looped(played, loops), played.rate_hz, speed),
        end_s=math.inf,
        origin=f"replay of {played.origin or Path(path).name}",
    )
    return Source(trace, {"kind": "replay", "file": Path(path).name}, speed=speed)


def _looped(played: Trace, loops: float) -> Iterator[Block]:
    """Cut the recording into short blocks. Each pass is a new segment, because its end does not lead to its start."""
    length = max(round(played.rate_hz * _BLOCK_S), 1)
    offset_s, first_segment = 0.0, 0
    for _ in itertools.count() if loops == math.inf else range(int(loops)):
        piece = None
        for block in played.blocks():
            for first in range(0, len(block.samples), length):
                times_s = None if block.times_s is None else block.times_s[first : first + length] + offset_s
                start_s = offset_s + block.start_s + first / played.rate_hz if times_s is None else float(times_s[0])
                piece = Block(block.samples[first : first + length], start_s, first_segment + block.segment, times_s)
                yield piece
        if piece is None:
            raise InputError(played.source, "has no samples to replay", "Name another recording")
        offset_s, first_segment = block_end_s(piece, played.rate_hz), piece.segment + 1


def _paced(blocks: Iterator[Block], rate_hz: float, speed: float) -> Iterator[Block]:
    began = time.monotonic()
    for block in blocks:
        time.sleep(max(began + block_end_s(block, rate_hz) / speed - time.monotonic(), 0))
        yield block
