"""Give each column its part: the time, a channel, or a key that says whose a row is. GPUs are never mixed.

`channels.KEY_NAMES` is the table of the names that keys go by.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from powersig.errors import InputError
from powersig.formats import channels as naming
from powersig.formats.channels import Channel, choose_channels, gpu_label, is_counter, is_time, locate, unit_in_name
from powersig.formats.facts import Facts, Unit, simplify
from powersig.formats.files import MAX_LANES, excerpt, listing
from powersig.formats.text.cells import StampClock, is_date, parse_number
from powersig.formats.text.structure import Grid, TextHeader
from powersig.formats.timebase import Doubles, epoch_scale
from powersig.trace import Note, ReadOptions

# A spreadsheet keeps dates as days since 1900. These are the years 2009 to 2064.
_SERIAL_DAYS = (40_000, 60_000)


@dataclass(frozen=True)
class RowKey:
    """Whose a row is. `label` is the log's own word for the GPU, and `quantity` what the row says that it measures."""

    host: str = ""
    label: str = ""
    quantity: str = ""
    uuid: str = ""
    # Every MIG slice repeats its GPU's reading, so it is no series of its own.
    slice: str = field(default="", compare=False)


@dataclass(frozen=True)
class KeyColumns:
    """The columns that say whose a row is, each with its role. With a `period`, that many GPUs take turns instead.

    The roles are `host`, `gpu`, `series` (a name that may hold both, and the quantity), `slice` (of a GPU under MIG)
    and `alias` (another name of the GPU, which the user gave).
    """

    columns: tuple[int, ...] = ()
    roles: tuple[str, ...] = ()
    period: int = 0

    def identify(self, cells: Sequence[str]) -> RowKey:
        """Read a row's cells in these columns."""
        found = dict(zip(self.roles, cells, strict=True))
        series = found.get("series", "").rstrip(":")
        host, gpu = locate(series)
        label = found.get("gpu", "")
        label = label if re.match("card|nvidia", label) else gpu_label(label)
        part = found.get("slice") or "".join(re.findall(r'GPU_I_ID[=:] ?"?(\d+)', series))
        # With no GPU, any label may be what tells two supplies apart.
        quantity = naming.without_labels(series) if label or gpu else series
        return RowKey(found.get("host") or host, label or gpu, quantity, naming.uuid_in(series), part)


def find_period(times_s: NDArray[np.float64], watts: NDArray[np.float64], *, is_polled: bool) -> int:
    """Count the GPUs of a log with no index column, from its bursts of rows. 0 if it has none.

    One poll prints a row for each GPU within milliseconds. Rounded stamps repeat too, and a sensor may send its samples
    in packets. So unless the stamps are a poller's, each reading must also be nearer to the last poll's than to its
    neighbour.
    """
    steps_s = np.diff(times_s)
    if len(steps_s) < 3 or not np.isfinite(steps_s).all():
        return 0
    is_long = steps_s > max(np.quantile(steps_s, 0.96, method="higher") / 2, 0)
    firsts = np.flatnonzero([True, *is_long])
    sizes = np.diff(firsts, append=len(times_s))
    period = int(np.bincount(sizes[:-1], minlength=1).argmax())
    if not 2 <= period <= min(16, len(times_s) // 2) or np.mean(sizes[:-1] == period) < 0.7 or sizes[-1] > 2 * period:
        return 0
    polls = watts[firsts[sizes == period, None] + np.arange(period)]
    between, within = np.quantile(steps_s[is_long], 0.1), np.quantile(steps_s[~is_long], 0.9)
    is_rounding = (times_s % 1 == 0).all() or (within == 0 and round(between, 6) in (0.1, 0.01, 0.001))
    is_clear = between > (2 if (sizes[:-1] == period).all() else 10) * within
    is_levelled = len(polls) > 3 and 3 * np.abs(np.diff(polls, axis=0)).mean() < np.abs(np.diff(polls)).mean()
    return period * bool(is_clear and (is_levelled or (is_polled and not is_rounding)))


def in_turns(cells: Sequence[str]) -> bool:
    """Say whether cells mostly follow each other in one order, as GPUs do even where some rows are missing."""
    followers: dict[str, int] = {}
    for (cell, after), count in Counter(pairwise(cells)).items():
        followers[cell] = max(followers.get(cell, 0), count * (cell != after))
    return sum(followers.values()) >= 0.7 * (len(cells) - 1) > 0


def alternation(watts: NDArray[np.float64]) -> int:
    """Find the period with which bare readings jump among levels, as those of several GPUs would. 0 if they do not."""
    if len(watts) < 32 or not np.isfinite(watts).all():
        return 0
    changes = [float(np.abs(watts[lag:] - watts[:-lag]).mean()) for lag in range(1, 9)]
    lags = (lag for lag, change in enumerate(changes, 1) if change < changes[0] / 3)
    return next(lags, 0) if changes[0] > watts.mean() / 20 else 0


@dataclass(frozen=True)
class TimeColumn:
    """Where the time is. `scale` is seconds per unit, or None for stamps, whose date may be in a column of its own.

    `epoch` is the date from which numbers count, if they are dates, and `zone` that of dates which name none.
    """

    index: int
    scale: float | None = None
    date_index: int | None = None
    epoch: datetime | None = None
    zone: str | None = None


@dataclass(frozen=True)
class Signal:
    """A device's channel, and its `places` among the columns that are read: none, one, or one for each MIG slice.

    Series that were joined on their times leave each other's rows empty. Then one row in `spacing` is this one's.
    """

    channel: Channel
    places: slice
    spacing: int = 0


@dataclass(frozen=True)
class Layout:
    """What to take from each row. `columns` holds indices with units, and `wanted` the user's name for some rows."""

    columns: tuple[tuple[int, Unit], ...]
    signals: tuple[Signal, ...]
    channels: tuple[str, ...]
    time: TimeColumn | None
    keys: KeyColumns
    wanted: str | None
    warnings: tuple[str | Note, ...]


@dataclass(frozen=True, eq=False)
class _Column:
    index: int
    name: str
    kind: str
    cells: list[str]
    numbers: list[float]
    unit: Unit | None

    @cached_property
    def series(self) -> Doubles:
        """A number or a stamp's seconds for each row, or NaN."""
        if self.kind == "S":
            return np.array(list(map(StampClock().seconds, self.cells)), np.float64)
        return np.array([(parse_number(cell, ".,") or (None,))[0] for cell in self.cells], np.float64)

    @property
    def holds_numbers(self) -> bool:
        """A named column that starts empty counts, unless the name is one that instruments put over no column."""
        is_named = self.name not in ("", "Start", "Increment", "Comment") and not is_time(self.name)
        return self.kind == "N" or (self.kind == "*" and is_named)

    @property
    def is_dated(self) -> bool:
        return self.kind == "S" or bool(self.numbers and epoch_scale(self.numbers[0]))

    @property
    def counts_rows(self) -> bool:
        return len(self.numbers) > 1 and {b - a for a, b in pairwise(self.numbers)} == {1} and self.numbers[0] % 1 == 0

    @property
    def rises(self) -> bool:
        """Say whether it could be time. Stamps may repeat, but a signal that only creeps upward must not pass."""
        steps = [b - a for a, b in pairwise(self.numbers)]
        return bool(steps) and min(steps) >= 0 and sum(step > 0 for step in steps) > len(steps) / 12


def plan_layout(
    path: Path, grid: Grid, header: TextHeader, facts: Facts, options: ReadOptions, *, every: bool
) -> Layout:
    """Decide the columns' parts from their names and from the first rows. Without `every`, one signal is read."""
    columns = [_column(grid, header, index) for index in range(len(grid.kinds))]
    _check_axis(path, columns, facts)
    clocks = [column for column in columns if _is_clock(column, columns)]
    roles = _roles(columns, clocks, (options.channel or "?").rpartition(" of ")[2])
    numeric = [column for column in columns if column.holds_numbers and column not in clocks and column not in roles]
    counters = [column for column in numeric[:-1] if is_counter(column.name) and _is_row_number(column)]
    values = [column for column in numeric if column not in counters]
    if not clocks and len(values) > 1 and _could_be_time(values[0]):
        clocks, values = values[:1], values[1:]
    if not values:
        names = listing(column.name for column in columns if column.name) or "unnamed"
        raise InputError(path, f"has no column of samples; its columns are: {names}", "Log the power too")
    if len(values) > max(MAX_LANES, len(grid.rows)) and not any(header.names):
        cause = f"has {len(values):,} unnamed columns, so its samples seem to run along the lines"
        raise InputError(path, cause, "Save one sample on each line")

    groups = _grouped(values)
    channels = [_channel(group, values, facts) for group in groups]
    # `--channel` names a column, some rows, or both: `power.draw of GPU 1`.
    name, wanted = options.channel, None
    if name is not None and naming.find_channel(channels, name) is None:
        name, _, wanted = name.rpartition(" of ")
    others = [column.name for column in columns if column.name and column not in values]
    chosen = choose_channels(path, channels, name or None, others=others)[0]
    first = next((index for index in chosen if not channels[index].is_blank), chosen[0])
    time, warnings = _time_column(groups[first][0], clocks, counters, facts, options)
    keys = KeyColumns(tuple(c.index for c, role in roles.items() if role), tuple(filter(None, roles.values())))
    if not {"gpu", "series"} & {*keys.roles} and time and (time.epoch or not time.scale) and len(chosen) == 1:
        times_s, watts = columns[time.index].series * (time.scale or 1), groups[first][0].series
        period = find_period(times_s, watts, is_polled=not time.scale) * all(len({*c.cells}) == 1 for c in roles)
        keys = KeyColumns(period=period) if period else keys
        warnings += (f"rows come in bursts of {period}, so they are read as that many GPUs in turn",) * bool(period)
    if wanted is not None and keys == KeyColumns():
        choose_channels(path, channels, options.channel)
    devices = sorted({first, *naming.rivals(channels, first)})
    if "gpu" in keys.roles or keys.period:
        # The row names the GPU, so a column that is as likely is only another quantity of it.
        warnings += (f"has several likely channels; reading {excerpt(channels[first].name)}",) * (len(chosen) > 1)
        twins = [groups[n][0].index + 1 for n in chosen if n != first and channels[n].name == channels[first].name]
        warnings += naming.left_out([f"column {number}" for number in twins])
        devices = [first]
    read, signals = list[tuple[int, Unit]](), []
    for index in devices:
        # Of blocks side by side, only those with the same times are read together.
        is_abreast = _beside(groups[index], clocks) == _beside(groups[first], clocks)
        is_read = index == first or (every and not name and is_abreast)
        read += [(column.index, channels[index].unit) for column in groups[index] if is_read]
        places = slice(len(read) - len(groups[index]), len(read)) if is_read else slice(0, 0)
        spacing = _spacing(groups[index]) if clocks and keys == KeyColumns() and len(columns) > 2 else 0
        signals.append(Signal(channels[index], places, spacing))
    time = time if clocks or not keys.columns else None
    titles, warnings = (
        tuple(channel.name for channel in channels),
        naming.averaging_warnings(channels[first]) + warnings,
    )
    return Layout(tuple(read), tuple(signals), titles, time, keys, wanted, warnings)


def _grouped(columns: Sequence[_Column]) -> list[list[_Column]]:
    """Put together the columns of one GPU and quantity, of which Prometheus gives one for each MIG slice and pod."""
    groups = defaultdict(list)
    for column in columns:
        place, stem = locate(column.name), naming.without_labels(column.name)
        identity = (place, stem, naming.uuid_in(column.name), stem != column.name or tuple(column.cells))
        groups[identity if place[1] else column].append(column)
    return list(groups.values())


def _spacing(group: Sequence[_Column]) -> int:
    is_filled = [any(cells) for cells in zip(*(column.cells for column in group), strict=True)]
    returns = sum(after and not before for before, after in pairwise(is_filled))
    return round(len(is_filled) / returns) if returns > max(3, sum(is_filled) / 2) else 0


def _beside(group: Sequence[_Column], clocks: Sequence[_Column]) -> list[str]:
    return next((clock.cells for clock in reversed(clocks) if clock.index < group[0].index), [])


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


def _column(grid: Grid, header: TextHeader, index: int) -> _Column:
    cells = [row[index] if index < len(row) else "" for row in grid.rows]
    parsed = [number for cell in cells if (number := parse_number(cell, grid.marks or ".,"))]
    name = header.names[index]
    in_cells = next((Unit(unit.symbol) for _, unit in parsed if unit), None)
    unit = header.units[index] or unit_in_name(name) or in_cells
    return _Column(index, name, grid.kinds[index], cells, [value for value, _ in parsed], unit)


def _channel(group: Sequence[_Column], values: Sequence[_Column], facts: Facts) -> Channel:
    column = group[0]
    name = column.name or (f"column {column.index + 1}" if len(values) > 1 else "")
    # With no names, a column that never changes is a limit or an index, not the reading.
    is_blank = not any(each.numbers for each in group) or (not column.name and len(set(column.numbers)) == 1)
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
    is_unix = column.is_dated and 0 < column.numbers[-1] - column.numbers[0] < 1e-4 * column.numbers[0]
    return column.index == 0 and (column.unit is None or column.unit.symbol == "s") and (column.rises or is_unix)


def _roles(columns: Sequence[_Column], clocks: Sequence[_Column], wanted: str) -> dict[_Column, str]:
    """Find the columns that say whose a row is, each with its role in `KeyColumns`, or with none if it is spare."""
    numbers = [column for column in columns if column.kind == "N" and column not in clocks]
    is_smi = any("powerdraw" in simplify(column.name) for column in columns)
    found: dict[str, list[_Column]] = {role: [] for role in naming.KEY_NAMES}
    for column in columns:
        is_reading = numbers == [column] or (column.kind == "N" and (column.unit or "%" in column.name))
        role = "" if column in clocks or is_reading else _role(column, numbers)
        if role and (column.kind == "T" or role == "slice" or _holds_indices(column, clocks, is_smi, wanted)):
            found[role].append(column)
    is_log = any(column.kind == "S" or (column.unit and column.unit.symbol == "W") for column in columns)
    if not found["gpu"] and not found["series"]:
        spare = [column for column in columns if column not in [*found["host"], *found["slice"], *clocks]]
        found["gpu"] = [c for c in spare if _numbers_polls(c, numbers, clocks) or (is_log and _takes_turns(c, columns))]
        del found["gpu"][1:]
    hosts = [column.cells for column in found["host"]]

    def merit(column: _Column) -> tuple[int, bool]:
        """Of an index and a UUID, the index is read unless it tells fewer GPUs apart. A name beats an address."""
        is_plain = gpu_label(column.cells[0]).startswith("GPU ") or simplify(column.name) in naming.HOST_WORDS[:-1]
        return len({*zip(column.cells, *hosts, strict=True)}), is_plain

    roles = {column: "alias" * (wanted in column.cells) for columns in found.values() for column in columns}
    return roles | {max(candidates, key=merit): role for role, candidates in found.items() if candidates}


def _role(column: _Column, numbers: Sequence[_Column]) -> str:
    name, is_text = simplify(column.name), column.kind == "T"
    role = next((role for role, names in naming.KEY_NAMES.items() if names.fullmatch(name)), "")
    if role and (is_text or role != "series"):
        return role
    if is_text and re.fullmatch(r"GPU \d+", gpu_label(column.cells[0])):
        return "gpu"
    # Where the numbers have no name of their own, the row says what they are.
    bare = [other for other in numbers if not other.unit and (other.name or other is numbers[-1])]
    if is_text and any(simplify(other.name) in ("", "value") for other in bare):
        has_units = not name and any(unit_in_name(cell.rstrip(":")) for cell in column.cells)
        return "series" * (name in ("name", "field", "key") or has_units)
    return ""


def _holds_indices(column: _Column, clocks: Sequence[_Column], is_smi: bool, wanted: str) -> bool:
    """Tell indices from readings: they are few and small, and take turns, share their times, or come in runs."""
    name, counts, count = simplify(column.name), Counter(column.cells), len(column.cells)
    is_shared = any(2 * len({*clock.cells}) <= count for clock in clocks)
    # `GPU` and `device` also name a rail, whose watts at idle are few and small too.
    is_bare = name in ("gpu", "device", "dev", "card") and not is_shared
    most = math.inf if re.search("serial|channel|sensor", name) else max(16 if is_bare else 64, len(counts))
    # A short log's GPU numbers have not yet repeated.
    is_few = len(counts) <= count / 2 or (count < 32 and (is_smi or not is_counter(column.name)))
    changes = sum(a != b for a, b in pairwise(column.cells))
    is_polled = in_turns(column.cells) or (changes > count / 2 and max(counts.values()) < 1.5 * min(counts.values()))
    starts_again = not (changes and clocks and is_bare) or any((np.diff(c.series) < 0).any() for c in clocks)
    in_runs = changes < 2 * len(counts) and starts_again and name != simplify(wanted)
    is_named = not is_bare and bool(re.fullmatch("(gpu|device|entity).+", name))
    is_ordered = is_shared or is_polled or in_runs or is_named or is_smi
    return column.kind == "N" and is_few and is_ordered and all(n % 1 == 0 <= n < most for n in column.numbers)


def _numbers_polls(column: _Column, numbers: Sequence[_Column], clocks: Sequence[_Column]) -> bool:
    is_spare = column in numbers and len(numbers) > 1 and not column.unit
    return is_spare and naming.takes_turns(column.series, (clock.series for clock in clocks))


def _takes_turns(column: _Column, columns: Sequence[_Column]) -> bool:
    is_cyclic = 2 * len({*column.cells}) <= len(column.cells) and in_turns(column.cells)
    if column.kind == "T":
        return is_cyclic and not column.cells[0][1:].isdigit()
    is_last = all(other.kind != "N" for other in columns[column.index + 1 :])
    is_small = all(cell.isdigit() and len(cell) < 3 for cell in column.cells)
    return is_cyclic and not column.name and not is_last and is_small


def _time_column(
    signal: _Column, clocks: Sequence[_Column], counters: Sequence[_Column], facts: Facts, options: ReadOptions
) -> tuple[TimeColumn | None, tuple[str | Note, ...]]:
    dates = [c for c in clocks if all(map(is_date, c.cells[:3]))]
    usable = [column for column in clocks if column not in dates]
    if not usable:
        # Row numbers still show where rows are missing.
        rate_hz = facts.rate_hz or options.rate_hz
        return (TimeColumn(counters[0].index, 1 / rate_hz) if counters and rate_hz else None), ()
    # Blocks side by side each have their own time. Of several for one block, the one that changes most is finest.
    before = [column for column in usable if column.index < signal.index] or usable
    clock = max(
        reversed(before), key=lambda column: (column.kind == "S" or column.rises, len({*column.cells}), column.is_dated)
    )
    if before[-1].name == clock.name:
        clock = before[-1]
    if clock.kind == "S":
        has_date = not dates or StampClock().seconds(f"{dates[0].cells[0]} {clock.cells[0]}") is None
        zone = "UTC" if "utc" in clock.name.casefold() else options.timezone
        return TimeColumn(clock.index, None, None if has_date else dates[0].index, zone=zone), ()
    first = clock.numbers[0] if clock.numbers else 0.0
    unit = clock.unit or facts.time_unit
    if scale := unit.scale if unit else epoch_scale(first):
        epoch = datetime(1970, 1, 1) if epoch_scale(first * scale) == 1 else None
        return TimeColumn(clock.index, scale, epoch=epoch, zone="UTC"), ()
    # A scope's "Time" may well start in this range. A meter's would not also creep.
    is_meter = is_time(clock.name) and naming.is_power(Channel(signal.name, signal.unit or Unit()))
    is_dated = is_meter or simplify(clock.name) in ("timestamp", "date", "datetime")
    if is_dated and _SERIAL_DAYS[0] < first < _SERIAL_DAYS[1] and 0 < max(clock.numbers) - first < 0.15:
        time = TimeColumn(clock.index, 86_400.0, epoch=datetime(1899, 12, 30), zone=options.timezone)
        return time, ("the time column is read as a spreadsheet's dates, in days",)
    if not is_time(clock.name):
        return TimeColumn(clock.index, 1.0), ("the first column rises steadily, so it is read as time in seconds",)
    is_whole = all(number % 1 == 0 for number in clock.numbers) and not clock.counts_rows
    return TimeColumn(clock.index, 1.0), ("the time column states no unit; it is read as seconds",) * is_whole
