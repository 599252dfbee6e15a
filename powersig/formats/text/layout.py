"""Give each column its part: the time, the GPU that a row is from, or a channel."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from powersig.errors import InputError
from powersig.formats.arrays import MAX_LANES
from powersig.formats.channels import (
    Channel,
    choose_channel,
    find_channel,
    is_counter,
    is_device,
    is_time,
    unit_in_name,
)
from powersig.formats.facts import Facts
from powersig.formats.faults import excerpt, listing
from powersig.formats.text.cells import parse_number
from powersig.formats.text.devices import Devices, find_period, split_wanted
from powersig.formats.text.grid import Grid
from powersig.formats.text.header import Header
from powersig.formats.text.stamps import Clock, date_readings, is_stamp
from powersig.formats.timebase import epoch_scale
from powersig.formats.units import Unit, simplify
from powersig.trace import ReadOptions

# A spreadsheet keeps dates as days since 1900. These are the years 2009 to 2064.
_SERIAL_DAYS = (40_000, 60_000)


@dataclass(frozen=True)
class TimeColumn:
    """Where the time is. `scale` is seconds per unit, or None for stamps, whose date may be in a column of its own."""

    index: int
    scale: float | None = None
    date_index: int | None = None


@dataclass(frozen=True)
class Layout:
    """What to take from each row."""

    column: int
    channel: Channel
    channels: tuple[str, ...]
    time: TimeColumn | None
    devices: Devices | None
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class _Column:
    index: int
    name: str
    kind: str
    cells: list[str]
    numbers: list[float]
    unit: Unit | None

    @property
    def holds_numbers(self) -> bool:
        """A named column that starts empty counts, unless the name is one that instruments put over no column."""
        return self.kind == "N" or (self.kind == "*" and self.name not in ("", "Start", "Increment", "Comment"))

    @property
    def counts_rows(self) -> bool:
        return len(self.numbers) > 1 and {b - a for a, b in pairwise(self.numbers)} == {1} and self.numbers[0] % 1 == 0

    @property
    def rises(self) -> bool:
        """Say whether it could be time. Stamps may repeat, but a signal that only creeps upward must not pass."""
        steps = [b - a for a, b in pairwise(self.numbers)]
        return bool(steps) and min(steps) >= 0 and sum(step > 0 for step in steps) > len(steps) / 12


def plan_layout(path: Path, grid: Grid, header: Header, facts: Facts, options: ReadOptions) -> Layout:
    """Decide the columns' parts from their names and from the first rows."""
    columns = [_column(grid, header, index) for index in range(len(grid.kinds))]
    _check_axis(path, columns, facts)
    identifiers = _identifiers(columns)
    clocks = [column for column in columns if column not in identifiers and _is_clock(column, columns)]
    numeric = [column for column in columns if column.holds_numbers and column not in clocks + identifiers]
    counters = [column for column in numeric[:-1] if is_counter(column.name) and _is_row_number(column)]
    signals = [column for column in numeric if column not in counters]
    if not clocks and len(signals) > 1 and _could_be_time(signals[0]):
        clocks, signals = signals[:1], signals[1:]
    if not signals:
        names = listing(column.name for column in columns if column.name) or "unnamed"
        raise InputError(path, f"has no column of samples; its columns are: {names}", "Log the power too")
    if len(signals) > max(MAX_LANES, len(grid.rows)) and not any(header.names):
        cause = f"has {len(signals):,} unnamed columns, so its samples seem to run along the lines"
        raise InputError(path, cause, "Save one sample on each line")

    channels = [_channel(column, signals, facts) for column in signals]
    wanted, wanted_device = split_wanted(options.channel, lambda name: find_channel(channels, name) is not None)
    others = [column.name for column in columns if column.name and column not in signals]
    index, warnings = choose_channel(path, channels, wanted, others=others)
    time, notes = _time_column(signals[index], clocks, counters, facts, options)
    devices = None
    if identifiers:
        devices = Devices.from_columns({c.index: c.cells for c in identifiers}, _hosts(columns), wanted_device)
    elif time and time.scale is None and (period := find_period(_stamps(columns[time.index]))):
        devices = Devices(period=period, wanted=wanted_device)
    elif wanted_device is not None:
        choose_channel(path, channels, options.channel)
    if devices and time and not clocks:
        time = None
    names_found = tuple(channel.name for channel in channels)
    return Layout(signals[index].index, channels[index], names_found, time, devices, warnings + notes)


def _check_axis(path: Path, columns: Sequence[_Column], facts: Facts) -> None:
    """Neither a frequency nor a time unit that is not understood may be taken for seconds."""
    axis = columns[0].unit if len(columns) > 1 and columns[0].rises else None
    if any(unit and unit.symbol == "Hz" for unit in (axis, facts.time_unit)):
        raise InputError(path, "holds a spectrum, not samples in time", "Export the waveform instead")
    for column in columns:
        stem, bracket, _ = column.name.replace("[", "(").partition("(")
        is_unknown = column.unit.symbol != "s" if column.unit else bool(bracket) and not is_time(column.name)
        if column.kind == "N" and column.rises and is_time(stem) and len(stem) > 1 and is_unknown:
            unit = excerpt(column.unit.symbol if column.unit else column.name)
            raise InputError(path, f"has a time column in an unknown unit, {unit!r}", "Name it as in: Time (ms)")


def _column(grid: Grid, header: Header, index: int) -> _Column:
    cells = [row[index] if index < len(row) else "" for row in grid.rows]
    parsed = [number for cell in cells if (number := parse_number(cell, grid.marks or ".,"))]
    name = header.names[index]
    in_cells = next((Unit(unit.symbol) for _, unit in parsed if unit), None)
    unit = header.units[index] or unit_in_name(name) or in_cells
    return _Column(index, name, grid.kinds[index], cells, [value for value, _ in parsed], unit)


def _channel(column: _Column, signals: Sequence[_Column], facts: Facts) -> Channel:
    name = column.name or (f"column {column.index + 1}" if len(signals) > 1 else "")
    # With no names, a column that never changes is a limit or an index, not the reading.
    is_blank = not column.numbers or (not column.name and len(set(column.numbers)) == 1)
    return Channel(name, column.unit or facts.unit or Unit(), is_blank)


def _is_clock(column: _Column, columns: Sequence[_Column]) -> bool:
    if column.kind != "N":
        return column.kind == "S"
    # The unit outranks the name, which PicoScope sometimes gets wrong.
    if column.unit and column.unit.symbol == "s" and column.index == 0:
        return True
    return is_time(column.name) and (column.unit is None or column.unit.symbol == "s") and len(columns) > 1


def _is_row_number(column: _Column) -> bool:
    steps = Counter(b - a for a, b in pairwise(column.numbers))
    is_whole = all(number % 1 == 0 for number in column.numbers)
    if not column.name:
        return column.index == 0 and column.unit is None and column.counts_rows
    return column.unit is None and is_whole and steps[1] > len(column.numbers) / 3


def _could_be_time(column: _Column) -> bool:
    return column.index == 0 and (column.unit is None or column.unit.symbol == "s") and column.rises


def _identifiers(columns: Sequence[_Column]) -> list[_Column]:
    """Find the columns that say which GPU a row is from: by name, or because their few values take turns."""
    is_smi = any("powerdraw" in simplify(column.name) for column in columns)
    named = [
        column
        for column in columns
        if is_device(column.name)
        and column.kind in "NT"
        and all(number % 1 == 0 for number in column.numbers)
        and (len(set(column.cells)) <= min(64, len(column.cells) / 2) or _is_snapshot(column, is_smi))
    ]
    if named and sum(column.kind == "N" and column not in named for column in columns):
        return named
    is_log = any(column.kind == "S" or (column.unit and column.unit.symbol == "W") for column in columns)
    return [column for column in columns if is_log and _takes_turns(column, columns)][:1]


def _is_snapshot(column: _Column, is_smi: bool) -> bool:
    """Recognise a log so short that its GPU numbers have not yet repeated."""
    return len(column.cells) < 32 and (is_smi or not is_counter(column.name))


def _takes_turns(column: _Column, columns: Sequence[_Column]) -> bool:
    period = len(set(column.cells))
    is_cyclic = 1 < period <= len(column.cells) / 2 and column.cells[period:] == column.cells[:-period]
    if column.kind == "T":
        return is_cyclic and not column.cells[0][1:].isdigit()
    is_last = all(other.kind != "N" for other in columns[column.index + 1 :])
    return (
        is_cyclic and not column.name and not is_last and all(cell.isdigit() and len(cell) < 3 for cell in column.cells)
    )


def _hosts(columns: Sequence[_Column]) -> list[int]:
    return [c.index for c in columns if simplify(c.name) in ("host", "hostname", "node") and len(set(c.cells)) > 1]


def _stamps(column: _Column) -> list[float]:
    clock = Clock()
    return [time_s for cell in column.cells if (time_s := clock.seconds(cell)) is not None]


def _time_column(
    signal: _Column, clocks: Sequence[_Column], counters: Sequence[_Column], facts: Facts, options: ReadOptions
) -> tuple[TimeColumn | None, tuple[str, ...]]:
    dates = [c for c in clocks if all(date_readings(cell) for cell in c.cells[:3]) and not is_stamp(c.cells[0])]
    usable = [column for column in clocks if column not in dates]
    if not usable:
        # Row numbers still show where rows are missing.
        rate_hz = facts.rate_hz or options.rate_hz
        return (TimeColumn(counters[0].index, 1 / rate_hz) if counters and rate_hz else None), ()
    # Blocks side by side each have their own time. Of several for one block, the one that changes most is finest.
    before = [column for column in usable if column.index < signal.index] or usable
    clock = max(reversed(before), key=lambda column: (column.kind == "S" or column.rises, len(set(column.cells))))
    if before[-1].name == clock.name:
        clock = before[-1]
    if clock.kind == "S":
        has_date = not dates or Clock().seconds(f"{dates[0].cells[0]} {clock.cells[0]}") is None
        return TimeColumn(clock.index, None, None if has_date else dates[0].index), ()
    first = clock.numbers[0] if clock.numbers else 0.0
    if unit := clock.unit or facts.time_unit:
        return TimeColumn(clock.index, unit.scale), ()
    if scale := epoch_scale(first):
        return TimeColumn(clock.index, scale), ()
    is_dated = simplify(clock.name) in ("timestamp", "date", "datetime") and _SERIAL_DAYS[0] < first < _SERIAL_DAYS[1]
    if is_dated and max(clock.numbers) - first < 0.05:
        return TimeColumn(clock.index, 86_400.0), ("the time column is read as a spreadsheet's dates, in days",)
    if not is_time(clock.name):
        return TimeColumn(clock.index, 1.0), ("the first column rises steadily, so it is read as time in seconds",)
    is_whole = all(number % 1 == 0 for number in clock.numbers) and not clock.counts_rows
    return TimeColumn(clock.index, 1.0), ("the time column states no unit; it is read as seconds",) * is_whole
