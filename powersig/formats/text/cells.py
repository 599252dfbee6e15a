"""Part a line into cells, and read a cell as a number with its marks and unit, or as a date or clock stamp."""

import csv
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta, tzinfo
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from powersig.formats.facts import Unit, parse_unit
from powersig.formats.zones import east_s, tzinfo_of

SEPARATORS = ("\t", ";", "|", ",")
SPACES = " "
# rocm-smi prints `GPU[0] : Average Graphics Package Power (W): 268.2`.
COLON = ": "

# Where spaces part the columns, these still are one cell each.
_SPACED_CELL = re.compile(
    r"""
      "[^"]*"
    | \[[^\]]{0,40}\]
    | (?:GPU|GPU-I|GPU-CI|Switch|CPU)\ \d+(?!\S)
    | (?i:(?:date\ +)?time(?:stamp)?\ +(?:tz|(?:time_?)?zone))(?!\S)
    | (?:\d{1,4}[-/.]\d\d?[-/.]\d{1,4}(?:\ +|T)\d\d?:\d\d\S*(?:\ [AP]M)?|\d\d?:\d\d:\d\d\S*)
      (?:\ (?:[+-](?:0\d:?|1\d:)\d\d|(?:[A-Z]{2,3}T|UTC|MSK|MES?Z)(?:[+-][\d:]+)?)(?!\S))*
    | \S*\d\ (?:[mk]?[WVA]|[mun]?s|%|°C|MiB|MHz)(?!\S)
    | \S+
    """,
    re.VERBOSE,
)

_MISSING = re.compile(
    r"|-{1,3}|\?|[+-]?nan(\(ind\))?|-?1\.#(ind|qnan)0*|null|none|err!?|<na>|#(n/a|nv|value!|div/0!|num!|ref!)"
    r"|\[?(n/?a|not (supported|available|found)|unknown error|insufficient permissions|gpu (is lost|requires reset))]?"
    r"|n/a \([^()]*\)|undefined",
    re.IGNORECASE,
)
_INFINITE = re.compile(r"([+-]?)(∞|inf|infinity|1\.#inf0*|unendlich|infini|infinito|oneindig)", re.IGNORECASE)
_NUMBER = re.compile(r"([+-]?)([0-9.,](?:[0-9.,']| (?=[0-9]{3}))*)([eE][+-]?[0-9]+)?\s*(\D*)")
_PLAIN = re.compile(r"[0-9]+[.,]?[0-9]*|[.,][0-9]+")
_GROUPED = re.compile(r"([1-9][0-9]{0,2}([.,' ])[0-9]{3}(?:\2[0-9]{3})*)(?:(?!\2)([.,])([0-9]*))?")
_EITHER = re.compile(r"[1-9][0-9]{0,2}([.,])[0-9]{3}")
_LOOKALIKES = str.maketrans({"\u2212": "-", "\u2013": "-", "\u00a0": " ", "\u202f": " ", "\u2009": " ", "\u2019": "'"})

_ZONE = (
    r"(?:\Z|\s*(?:\(?(?!jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec|mon|tue|wed|thu|fri|sat|sun|info|warn|gpu)"
    r"(?P<name>z|utc|[a-z]{2,3}t|(?-i:[A-Z]{2,5}))(?![a-z])\)?\s*)?"
    r"(?P<offset>[+-](?:[01][0-9](?::?[0-9]{2})?|[0-9](?::[0-9]{2})?(?![0-9])))?)"
)
_CLOCK = re.compile(
    r"(?<![0-9:])(?P<hour>[0-9]{1,2}):(?P<minute>[0-5][0-9])(?::(?P<second>[0-6][0-9]))?(?:[.,:](?P<fraction>[0-9]+))?"
    r"(?![0-9:])\s*(?P<half>[ap]\.?m\.?(?![a-z]))?" + _ZONE,
    re.IGNORECASE,
)
# The time of day in 20260301080000, 20260301T080000.250Z or 2026-03-01_08-00-00. It has the groups of `_CLOCK`.
_COMPACT = re.compile(
    r"(?:(?<=(?<![0-9.,+-])(?:19|20)[0-9]{6})[T_ -]?|(?<=[0-9]{4}-[0-9]{2}-[0-9]{2})[T_ -])"
    r"(?P<hour>[01][0-9]|2[0-3])-?(?P<minute>[0-5][0-9])-?(?P<second>[0-5][0-9])"
    r"(?:(?:[.,_]|(?=[0-9]{3}(?![0-9])))(?P<fraction>[0-9]+))?(?![0-9:])(?P<half>)" + _ZONE,
    re.IGNORECASE,
)
# dateutil finds a date in nearly anything, so it sees only what has the shape of one.
_DATE = re.compile(
    r"\d{1,4}[-/.] ?\d\d?[-/.] ?\d{1,4}\.?( +[a-z]{3,4})?|[12]\d{3}[01]\d[0-3]\d|\d\d?[-/]\d\d?"
    r"|([a-z]{3,9},? +)?(?=.*\d)(\d\d?[ -])?(jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)[ ,.0-9a-z-]{2,22}"
)
# Dates with no year fall in this one, which has a 29 February.
_NO_YEAR = 1904
_DAY_S = 86_400


def declared_separator(lines: Sequence[str]) -> str | None:
    """Read the `sep=;` line that Excel understands."""
    match = re.fullmatch(r'"?sep=(.)"?[,;\t ]*', lines[0], re.IGNORECASE) if lines else None
    return match[1] if match and match[1].isascii() and match[1] != '"' else None


def split_line(line: str, separator: str | None) -> list[str]:
    """Give a line's cells without their quotes and padding. With no separator the line is one cell."""
    if separator is None:
        return [line.strip().strip('"').strip()]
    if separator == SPACES:
        return [cell.strip('"') for cell in _SPACED_CELL.findall(line)]
    if '"' in line and separator != COLON:
        try:
            return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
        except csv.Error:
            return [line]
    return [cell.strip() for cell in line.split(separator)]


def without_padding(cells: Sequence[str]) -> list[str]:
    """Drop the empty cells that spreadsheets and instruments add at the end of a row."""
    return list(cells[: max((index + 1 for index, cell in enumerate(cells) if cell), default=0)])


class AmbiguousNumberError(ValueError):
    """Nothing in the file shows whether the comma in a number such as 1,234 is a decimal mark."""


def parse_number(cell: str, marks: str) -> tuple[float, Unit | None] | None:
    """Read a stripped cell as a number and the unit after it. None if it is something else.

    `marks` holds the decimal marks seen in the file, which decide only cells such as 1,234 and 1.234.
    """
    return _number(cell, marks) if len(cell) < 400 else None


# A log repeats the same few thousand cells.
@lru_cache(maxsize=1 << 14)
def _number(cell: str, marks: str) -> tuple[float, Unit | None] | None:
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).translate(_LOOKALIKES)
    match = _NUMBER.fullmatch(cell)
    if not match or "#" in cell:
        infinite = _INFINITE.fullmatch(cell)
        return (-math.inf if infinite[1] == "-" else math.inf, None) if infinite else None
    sign, digits, exponent, suffix = match.groups()
    unit = parse_unit(suffix) if suffix else None
    if suffix and unit is None:
        return None
    if not exponent and (either := _EITHER.fullmatch(digits)) and either[1] not in marks:
        if marks:
            digits = digits.replace(either[1], "")
        elif either[1] == ",":
            raise AmbiguousNumberError(cell)
    elif not _PLAIN.fullmatch(digits):
        if not (grouped := _GROUPED.fullmatch(digits)):
            return None
        digits = f"{grouped[1].replace(grouped[2], '')}.{grouped[4] or ''}"
    return float(sign + digits.replace(",", ".") + (exponent or "")), unit


def decimal_marks(cells: Iterable[str], separator: str | None) -> str:
    """Find the decimal marks that cells show beyond doubt. Failing that, semicolons go with decimal commas."""
    marks, doubtful = set[str](), set[str]()
    for cell in set(cells):
        match = _NUMBER.fullmatch(cell.translate(_LOOKALIKES)) if len(cell) < 400 else None
        if not match or (match[4] and not parse_unit(match[4])):
            continue
        if not match[3] and (either := _EITHER.fullmatch(match[2])):
            doubtful.add(either[1])
        elif _PLAIN.fullmatch(match[2]):
            marks.update(mark for mark in ".," if mark in match[2])
        elif grouped := _GROUPED.fullmatch(match[2]):
            marks.add(grouped[3] or {".": ",", ",": "."}.get(grouped[2], ""))
    return "".join(sorted(marks)) or ("," if separator == ";" and "," in doubtful else "")


@lru_cache(maxsize=256)
def date_readings(text: str) -> tuple[datetime, ...]:
    """Read a date month first, day first and year first. The three agree unless it is ambiguous. Empty if no date."""
    text = re.sub(r"(?<=[0-9])t(?=$| )", "", text.strip(" ,_[]").lower())
    if not _DATE.fullmatch(text):
        return ()
    from dateutil.parser import parse

    orders = [(False, False), (True, False), (False, True)]
    if not re.match(r"\d\d?[-/] ?\d", text):
        # With a name for the month, or the year first, there is one order. Dots always follow the day.
        orders = [(bool(re.match(r"\d\d?\.", text)), False)] * 3
    with suppress(ValueError, OverflowError):
        default = datetime(_NO_YEAR, 1, 1)
        return tuple(
            parse(text, default=default, dayfirst=d, yearfirst=y, fuzzy=True, ignoretz=True) for d, y in orders
        )
    return ()


def is_date(cell: str) -> bool:
    """Say whether a cell holds a date and no time of day."""
    return len(cell) < 40 and not re.fullmatch(r"\d+[-/]\d+", cell) and bool(date_readings(cell))


def kind_of(cell: str) -> str:
    """Classify a cell: N for a number, - for a missing one, S for a date or a time of day, T for other text."""
    if _MISSING.fullmatch(cell):
        return "-"
    if len(cell) > 13 and _COMPACT.search(cell) and StampClock().seconds(cell) is not None:
        return "S"
    if parse_number(cell, ".,") is not None:
        return "N"
    return "S" if (":" in cell and StampClock().seconds(cell) is not None) or is_date(cell) else "T"


def iso_date(wall: datetime, zone: str | None, later_s: float) -> str | None:
    """Write the moment `later_s` after a clock in `zone` showed `wall`: in UTC, or with no zone as it is."""
    with suppress(OverflowError):
        moment = wall.replace(tzinfo=tzinfo_of(zone)).astimezone(UTC) if zone else wall
        return (moment + timedelta(seconds=later_s)).isoformat()
    return None


class StampClock:
    """Turns the stamps of one file, in their order, into seconds from the midnight before the first.

    `zone` is that of stamps which name none. With it, the seconds run on truly through a change of daylight saving.
    Without it, `unknown_zone` is any abbreviation in the stamps that has no one meaning.
    """

    def __init__(self, zone: str | None = None) -> None:
        self._zone, self._has_offset = zone, False
        self._date = self._said = self.unknown_zone = ""
        # The first and the latest date, for each order of day and month that is still possible.
        self._firsts: dict[int, datetime] = {}
        self._latest: tuple[datetime, ...] = ()
        self._first_s: int | None = None
        self._start_s, self._last_s = 0, 0.0

    @property
    def is_ambiguous(self) -> bool:
        """Whether the dates so far could have either the day or the month first."""
        return len({day for day in self._firsts.values() if day.year != _NO_YEAR}) > 1

    def date_of(self, time_s: float) -> str | None:
        """Give one of this clock's seconds in ISO 8601. None if the stamps do not tell."""
        if (wall := self._first_wall()) is None:
            return None
        return iso_date(wall, "UTC" if self._has_offset else self._zone, time_s - (self._first_s or 0))

    def partly_dated(self, time_s: float) -> tuple[str, ...]:
        """Give each reading of one of this clock's seconds, as in `Trace.stamped`."""
        zone = "UTC" if self._has_offset else self._zone or ""
        if not self._firsts:
            # With no zone a time of day fits nearly any moment, and one that starts from zero is a stopwatch's.
            is_telling = zone and abs(self._first_s or 0) >= 60
            return (f"{datetime.min + timedelta(seconds=time_s % _DAY_S):T%H:%M:%S} {zone}",) if is_telling else ()
        days = sorted(day for day in set(self._firsts.values()) if 1900 < day.year < 3000)
        return tuple(
            f"{(day + timedelta(seconds=time_s)).isoformat()[4 * (day.year == _NO_YEAR) :]} {zone}" for day in days
        )

    def seconds(self, cell: str) -> float | None:
        """Read one stamp, and after any `|` the cell that has its zone. None if it is not one."""
        cell, _, said = cell.partition("|")
        self._said = self._said if _MISSING.fullmatch(said := said.strip()) else said
        match = (_CLOCK.search(cell) or _COMPACT.search(cell)) if len(cell) < 80 else None
        if match is None:
            return None
        date = f"{cell[: match.start()]} {cell[match.end() :]}".strip("[] ")
        hour, minute, second, fraction, half, name, offset = match.groups()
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
        said = offset or name or self._said
        if (ahead_s := east_s(said, self._zone) if said else None) is not None:
            whole_s -= ahead_s
        elif said and (not self._zone or ("/" in said and self._zone not in said)):
            self.unknown_zone = said
        if not date and self._start_s + whole_s < self._last_s - 0.75 * period_s:
            self._start_s += period_s
        if self._first_s is None:
            self._first_s, self._has_offset = whole_s, ahead_s is not None
        whole_s += self._start_s
        if self._zone and not self._has_offset and (first := self._first_wall()):
            whole_s -= self._saving_s(first, whole_s - self._first_s, tzinfo_of(self._zone))
        self._last_s = whole_s + float(f"0.{fraction or 0}")
        return self._last_s

    def seconds_of(self, cells: NDArray[np.uint8]) -> NDArray[np.float64]:
        """Read stamps of equal width, one to a row of bytes. If any is not one, all are NaN and the clock is unmoved.

        The digits of minutes and seconds are added up, and only a stamp that begins an hour is parsed.
        """
        (count, width), state = cells.shape, dict(vars(self))
        match = _CLOCK.search(first := cells[0].tobytes().decode("latin-1")) or _COMPACT.search(first)
        if match is None or match["second"] is None or len(match["fraction"] or "") > 12:
            return np.full(count, np.nan)
        bases = {match.start(field) + place: (6, 10)[place] for field in ("minute", "second") for place in (0, 1)}
        bases |= dict.fromkeys(range(*match.span("fraction")), 10)
        ticks: NDArray[np.signedinteger[Any]] = np.zeros(count, np.int32 if len(bases) < 10 else np.int64)
        for place, base in bases.items():
            digits = cells[:, place] - np.uint8(ord("0"))
            if digits.max() >= base:
                return np.full(count, np.nan)
            ticks *= base
            ticks += digits
        times_s: NDArray[np.float64] = ticks / 10.0 ** (len(bases) - 4)
        differs = cells.ravel()[width:] != cells.ravel()[:-width]
        differs &= np.frombuffer(bytes(place not in bases for place in range(width)) * (count - 1), np.bool_)
        changes = np.flatnonzero(differs) // width
        # The hour that daylight saving repeats begins with no change but in the minutes.
        heads = sorted({-1, *changes.tolist(), *np.flatnonzero(np.abs(np.diff(times_s)) > 600).tolist()})
        for before, last in zip(heads, [*heads[1:], count - 1], strict=True):
            if (head_s := self.seconds(cells[before + 1].tobytes().decode("latin-1").strip('" '))) is None:
                vars(self).update(state)
                return np.full(count, np.nan)
            times_s[before + 1 : last + 1] += round(head_s - times_s[before + 1])
            self._last_s = float(times_s[last])
        return times_s

    def _first_wall(self) -> datetime | None:
        days = set(self._firsts.values())
        is_known = len(days) == 1 and 1970 <= min(days).year < 3000
        return min(days) + timedelta(seconds=self._first_s or 0) if is_known else None

    def _saving_s(self, first: datetime, later_s: int, zone: tzinfo) -> int:
        """Say how far the clocks were put forward since the first stamp. A repeated hour shows by its step back."""
        wall, then = first + timedelta(seconds=min(max(later_s, -1e9), 1e9)), zone.utcoffset(first) or timedelta()
        early_s, late_s = (
            ((zone.utcoffset(wall.replace(fold=n)) or timedelta()) - then).total_seconds() for n in (0, 1)
        )
        return round(late_s if (self._first_s or 0) + later_s - early_s < self._last_s - 900 else early_s)

    def _move_to(self, date: str) -> bool:
        """Advance to a new date. Of day-first and month-first, the order that gives the nearest later day is right."""
        readings = date_readings(date)
        if not readings or (self._first_s is not None and not self._firsts):
            return False
        if self._firsts:
            moves = {order: _days_between(self._latest[order], readings[order]) for order in self._firsts}
            days = min(moves.values(), key=lambda days: (days < 0, abs(days)))
            self._firsts = {order: first for order, first in self._firsts.items() if moves[order] == days}
            self._start_s += days * _DAY_S
        self._date, self._latest, self._firsts = date, readings, self._firsts or dict(enumerate(readings))
        return True


def _days_between(before: datetime, after: datetime) -> int:
    """With no year, go the shorter way round, and count a 29 February only if a stamp falls on it."""
    days = (after - before).days
    if after.year != _NO_YEAR:
        return days
    days, to_leap_day = (days + 183) % 366 - 183, (datetime(_NO_YEAR, 2, 29) - before).days
    return days - (0 < to_leap_day < days) + (days < to_leap_day < 0)
