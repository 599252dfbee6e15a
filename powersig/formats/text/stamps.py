"""Read date and clock stamps as seconds. Only their differences matter."""

import datetime
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

_CLOCK = re.compile(
    r"(?<![0-9:])(?P<hour>[0-9]{1,2}):(?P<minute>[0-5][0-9])(?::(?P<second>[0-6][0-9]))?(?:[.,:](?P<fraction>[0-9]+))?"
    r"(?![0-9:])\s*(?P<half>[ap]\.?m\.?)?\s*(?:(?:z|utc|gmt)?(?P<zone>[+-][01][0-9](?::?[0-9]{2})?)|z)?",
    re.IGNORECASE,
)
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_NUMERIC_DATE = re.compile(
    r"([0-9]{1,4})[-/.] ?([0-9]{1,2})[-/.] ?([0-9]{1,4})\.?|([12][0-9]{3})([01][0-9])([0-3][0-9])"
)
_WORDY_DATE = re.compile(
    rf"(?:[a-z]{{3,9}},? +)?(?:[0-9]{{1,2}}[ -])?({'|'.join(_MONTHS)})[a-z]{{0,6}}[ ,.0-9a-z-]{{2,16}}"
)
_DAY_S = 86_400


def date_readings(text: str) -> dict[str, int]:
    """Give a date's day number under each order of its fields that makes sense. Empty if it is no date."""
    text = re.sub(r"(?<=[0-9])t$", "", text.strip(" ,_[]").lower())
    orders: dict[str, tuple[int, int, int]] = {}
    if match := _NUMERIC_DATE.fullmatch(text):
        first, second, third = (int(field) for field in match.groups() if field)
        if first > 31:
            orders = {"named": (first, second, third)}
        else:
            orders = {"dmy": (third, second, first), "mdy": (third, first, second), "ymd": (first, second, third)}
    elif (match := _WORDY_DATE.fullmatch(text)) and (numbers := [int(n) for n in re.findall(r"[0-9]+", text)]):
        orders = {"named": (numbers[1] if len(numbers) > 1 else 2000, _MONTHS.index(match[1]) + 1, numbers[0])}
    readings = {}
    for order, (year, month, day) in orders.items():
        try:
            readings[order] = datetime.date(year + 2000 if year < 100 else year, month, day).toordinal()
        except (ValueError, OverflowError):
            continue
    return readings


def is_stamp(cell: str) -> bool:
    """Say whether a cell holds a time of day, with or without a date."""
    return ":" in cell and Clock().seconds(cell) is not None


@dataclass(frozen=True)
class SplitStamps:
    """Stamps as seconds within their hour. The rest of a stamp changes only at the rows `heads`."""

    within_s: NDArray[np.float64]
    heads: NDArray[np.intp]
    head_cells: list[str]


def split_stamps(cells: NDArray[np.uint8]) -> SplitStamps | None:
    """Add up the digits of stamps of equal width, one to a row of bytes. None unless all follow the first's pattern."""
    match = _CLOCK.search(cells[0].tobytes().decode("latin-1"))
    if match is None or match["second"] is None or len(match["fraction"] or "") > 12:
        return None
    count, width = cells.shape
    bases = {match.start("minute"): 6, match.start("minute") + 1: 10}
    bases |= {match.start("second"): 6, match.start("second") + 1: 10}
    bases |= dict.fromkeys(range(*match.span("fraction")), 10)
    ticks: NDArray[np.signedinteger[Any]] = np.zeros(count, np.int32 if len(bases) < 10 else np.int64)
    for digits, base in zip(cells.T[list(bases)] - np.uint8(ord("0")), bases.values(), strict=True):
        if digits.max() >= base:
            return None
        ticks *= base
        ticks += digits
    is_rest = np.frombuffer(bytes(place not in bases for place in range(width)) * (count - 1), np.bool_)
    changes = np.flatnonzero((cells.ravel()[width:] != cells.ravel()[:-width]) & is_rest)
    heads = np.unique(np.append(0, changes // width + 1))
    head_cells = [cells[head].tobytes().decode("latin-1").strip('" ') for head in heads]
    return SplitStamps(ticks / 10.0 ** (len(bases) - 4), heads, head_cells)


class Clock:
    """Turns the stamps of one file, in their order, into seconds from the midnight before the first."""

    def __init__(self) -> None:
        self._date = ""
        self._readings: dict[str, int] = {}
        self._start_s = 0
        self._last_s = 0.0

    def seconds(self, cell: str) -> float | None:
        """Read one stamp. None if it is not one."""
        match = _CLOCK.search(cell) if len(cell) < 80 else None
        if match is None:
            return None
        date = (cell[: match.start()] + cell[match.end() :]).strip("[] ")
        hour, minute, second, fraction, half, zone = match.groups()
        if date != self._date and not self._move_to(date):
            return None
        period_s = _DAY_S
        if second is None and not date:
            # Spreadsheets show stamps as minutes and seconds, 16:30.7. Without the fraction it could be hours.
            if fraction is None:
                return None
            hour, minute, second, period_s = "0", hour, minute, 3600
        hours = int(hour) % 12 + 12 * (half[0] in "pP") if half else int(hour)
        whole_s = hours * 3600 + int(minute) * 60 + int(second or 0)
        if zone:
            whole_s -= int(zone[0] + "1") * (int(zone[1:3]) * 3600 + int(zone[3:].lstrip(":") or 0) * 60)
        if not date and self._start_s + whole_s < self._last_s - 0.75 * period_s:
            self._start_s += period_s
        self._last_s = self._start_s + whole_s + float(f"0.{fraction or 0}")
        return self._last_s

    def seconds_of(self, stamps: SplitStamps) -> NDArray[np.float64] | None:
        """Read many stamps. None, with the clock unmoved, if one of them is not a stamp."""
        state = dict(vars(self))
        starts_s = [self.seconds(cell) for cell in stamps.head_cells]
        if None in starts_s:
            vars(self).update(state)
            return None
        hours_s = np.round(np.array(starts_s, np.float64) - stamps.within_s[stamps.heads])
        times_s: NDArray[np.float64] = np.repeat(hours_s, np.diff(stamps.heads, append=len(stamps.within_s)))
        times_s += stamps.within_s
        self._last_s = float(times_s[-1])
        return times_s

    def _move_to(self, date: str) -> bool:
        """Advance to a new date. Of day-first and month-first, the order that gives the nearest later day is right."""
        readings = date_readings(date)
        if self._readings:
            moves = [day - self._readings[order] for order, day in readings.items() if order in self._readings]
            if not moves:
                return False
            self._start_s += min(moves, key=lambda days: (days < 0, abs(days))) * _DAY_S
        elif not readings:
            return False
        self._date, self._readings = date, readings
        return True
