"""What every live source offers, and the settings that follow its name."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from powersig.errors import InputError
from powersig.trace import Block, Trace


@dataclass(frozen=True)
class Source:
    """An instrument that is held open. Each stream of its `trace` is a new acquisition, whose time starts at 0.

    `instrument` says what it is and how it is set. `speed` is the seconds of signal that come in a second.
    """

    trace: Trace
    instrument: Mapping[str, str | float] = field(default_factory=dict)
    close: Callable[[], None] = lambda: None
    speed: float = 1.0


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


def block_end_s(block: Block, rate_hz: float) -> float:
    """The time at which the sample after a block is due."""
    if block.times_s is None:
        return block.start_s + len(block.samples) / rate_hz
    return float(block.times_s[-1]) + 1 / rate_hz
