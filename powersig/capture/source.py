"""What every live source offers, and the settings that follow its name."""

import math
import time
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NoReturn, TypeAlias

from powersig.errors import InputError
from powersig.trace import Block, Note, Trace

Acquisition: TypeAlias = Generator[tuple[int, Block | InputError]]
"""Blocks with their device's place in `Source.traces`. An error among them ends that device, and the others go on."""


@dataclass(frozen=True)
class Source:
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
            for place, item in items:
                if place not in running:
                    continue
                if isinstance(item, InputError):
                    running.remove(place)
                    if not running:
                        raise item
                    yield place, item
                    continue
                if part := self.traces[place].within(item):
                    yield place, part
                if self.traces[place].is_past(item):
                    running.remove(place)
                    if not running:
                        return

    def began(self, place: int, first: Block | InputError) -> float:
        """The Unix time at which the acquisition began, given its first item, which has only just come."""
        trace = self.traces[place]
        last_s = trace.offset_s + trace.end_of(first) - 1 / trace.rate_hz if isinstance(first, Block) else 0.0
        return time.time() - last_s / self.speed


def not_read(_: float) -> NoReturn:
    """The `read` of a source's traces, whose samples come from `Source.acquire`."""
    raise TypeError("this trace only describes a device of a live source")


def utc_text(unix_s: float) -> str:
    return datetime.fromtimestamp(unix_s, UTC).isoformat(timespec="milliseconds")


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
