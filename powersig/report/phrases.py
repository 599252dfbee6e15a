"""Dates, durations, amounts and lists of GPUs, as a page for people who are not engineers writes them."""

import re
from collections.abc import Iterable, Sequence
from datetime import datetime
from itertools import groupby

from powersig.audit.node.timeline import in_order

_PRECISE_S = 1800  # a shorter stretch is dated to the second


def short(text: str, most: int = 60) -> str:
    """Cut a stranger's text in the middle, since names often differ only at their ends."""
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"


def sentence(text: str) -> str:
    return f"{capital(text)}{'' if text.endswith(('.', '?', '!')) else '.'}"


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def series(items: Sequence[str], most: int = 8) -> str:
    """As in `a, b and c`."""
    shown = [*items[: most - 1], f"{len(items) - most + 1:,} more"] if len(items) > most else list(items)
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def gpus(names: Iterable[str | None]) -> str:
    """As in `GPUs 0 to 3 and 6`. Devices with no name are left out."""
    ordered = in_order(filter(None, names))
    host = ordered[0].rpartition("GPU ")[0] if ordered else ""
    if len(ordered) < 2 or not all(re.fullmatch(re.escape(host) + r"GPU [0-9]{1,9}", name) for name in ordered):
        return series([short(name, 44) for name in ordered], 4)
    parts = []
    for _, run in groupby(enumerate(int(name.split()[-1]) for name in ordered), key=lambda pair: pair[1] - pair[0]):
        indices = [str(index) for _, index in run]
        parts += [f"{indices[0]} to {indices[-1]}"] if len(indices) > 2 else indices
    return f"{short(host.strip(), 44)} GPUs {series(parts)}".lstrip()


def duration(seconds: float) -> str:
    """In the two largest units, which a line break does not part."""
    text = f"{round(seconds, 1) or seconds:.2g} s" if seconds < 9.95 else f"{seconds:.0f} s"
    for large_s, large, small_s, small in ((60, "min", 1, "s"), (3600, "h", 60, "min"), (86400, "day", 3600, "h")):
        if seconds >= large_s - (30 if large == "day" else 0.5):
            whole, rest = divmod(round(seconds / small_s), large_s // small_s)
            text = (count(whole, large) if large == "day" else f"{whole} {large}") + f" {rest} {small}" * (rest > 0)
    return text.replace(" ", "\N{NO-BREAK SPACE}")


def elapsed(start_s: float, end_s: float | None) -> str:
    """A stretch of a recording that has no dates. Past an hour it reads like a stopwatch."""
    times_s = [max(each, 0) for each in (start_s, end_s) if each is not None]
    if max(times_s) < 3600:
        return " to ".join(map(duration, times_s))
    return " to ".join(f"{whole // 3600}:{whole // 60 % 60:02}:{whole % 60:02}" for whole in map(round, times_s))


def share(part: float) -> str:
    """A percentage that never rounds a little to nothing, or nearly all to all."""
    if 1e-9 < part < 0.001 or 0.999 < part < 1 - 1e-9:
        return "under 0.1%" if part < 0.5 else "over 99.9%"
    return f"{100 * part:.1f}".removesuffix(".0") + "%" if abs(part - 0.5) > 0.4 else f"{part:.0%}"


def amount(value: float) -> str:
    """Three digits, and no exponent."""
    if 0 < value < 0.001:
        return "under 0.001"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def moment(date: str) -> str:
    """A time in ISO 8601, which is in UTC if it has a zone."""
    at = datetime.fromisoformat(date)
    return f"{at.day} {at:%B} {at.year}, {at:%H:%M}{' UTC' * bool(at.tzinfo)}"


def stretch(start: str, end: str) -> str:
    first, last = datetime.fromisoformat(start), datetime.fromisoformat(end)
    clock = "%H:%M:%S" if (last - first).total_seconds() < _PRECISE_S else "%H:%M"
    first_day, last_day = (f"{each.day} {each:%B} {each.year}, " for each in (first, last))
    until = f"{last_day * (last_day != first_day)}{last:{clock}}"
    return f"{first_day}{first:{clock}} to {until}{' UTC' * bool(first.tzinfo)}"
