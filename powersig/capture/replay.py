"""A recording played as if it were live, so that everything downstream can be tried without hardware."""

import heapq
import itertools
import math
import re
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from powersig.capture import Acquisition, LiveSource, not_read, parse_settings, positive
from powersig.errors import InputError
from powersig.formats import open_trace, open_traces
from powersig.trace import Block, ReadOptions, Trace

_BLOCK_S = 0.1


def connect(name: str, argument: str, options: ReadOptions, every: bool) -> LiveSource:
    """Open `FILE[,speed=X][,loops=N]`. It plays in real time, and for ever, unless those say otherwise."""
    tail = None if Path(argument).exists() else re.search(r"(,\w+=[^,/\\]*)+$", argument)
    path = argument[: tail.start()] if tail else argument
    settings = parse_settings(name, tail[0] if tail else "", ("speed", "loops"))
    if not path:
        raise InputError(name, "names no recording", "Write replay:FILE")
    speed = positive(name, "speed", settings.get("speed", "1"), endless=True)
    loops = positive(name, "loops", settings.get("loops", "inf"), endless=True)
    if loops < math.inf and loops % 1:
        raise InputError(name, f"{loops:g} is not a number of loops", "Give a whole number")
    whole = replace(options, start_s=None, end_s=None)
    played = open_traces(path, whole) if every else [open_trace(path, whole)]
    earliest_s = min(each.offset_s for each in played)
    played = [replace(each, offset_s=each.offset_s - earliest_s) for each in played]
    live: dict[str, Any] = {"source": name, "format": "replay", "read": not_read, "end_s": math.inf}
    traces = tuple(replace(each, origin=f"replay of {each.origin or Path(path).name}", **live) for each in played)

    def acquire() -> Acquisition:
        """All devices start each pass together, and in a new segment, because the end does not lead to the start."""
        began, due_s, segments = time.monotonic(), 0.0, [0] * len(played)
        for _ in itertools.count() if loops == math.inf else range(int(loops)):
            streams = [_pieces(each, place, due_s, segments[place]) for place, each in enumerate(played)]
            for due_s, place, block in heapq.merge(*streams):
                time.sleep(max(began + due_s / speed - time.monotonic(), 0))
                segments[place] = block.segment + 1
                yield place, block
            if not any(segments):
                raise InputError(played[0].source, "has no samples to replay", "Name another recording")

    instrument = {"kind": "replay", "file": Path(path).name}
    return LiveSource(traces, (instrument,) * len(traces), acquire, speed=speed, is_played=True)


def _pieces(played: Trace, place: int, shift_s: float, first_segment: int) -> Iterator[tuple[float, int, Block]]:
    """Short blocks, each after the time at which it is whole, counted from any device's first sample, and its place."""
    length = max(round(played.rate_hz * _BLOCK_S), 1)
    for block in played.blocks():
        for first in range(0, len(block.samples), length):
            times_s = None if block.times_s is None else block.times_s[first : first + length] + shift_s
            start_s = shift_s + block.start_s + first / played.rate_hz if times_s is None else float(times_s[0])
            short = Block(block.samples[first : first + length], start_s, first_segment + block.segment, times_s)
            yield played.offset_s + played.end_of(short), place, short
