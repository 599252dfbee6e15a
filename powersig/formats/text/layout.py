"""Give each column its part: the time, a channel, or a key that says whose a row is. GPUs are never mixed.

`channels.KEY_NAMES` is the table of the names that keys go by.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np

from powersig.errors import InputError
from powersig.formats import channels as naming
from powersig.formats.channels import Channel, choose_channels, gpu_label, is_counter, is_time, locate, unit_in_name
from powersig.formats.facts import Facts, Unit, simplify, split_name
from powersig.formats.files import MAX_LANES, excerpt, listing
from powersig.formats.streams import Doubles, epoch_scale
from powersig.formats.text.cells import StampClock, is_date, kind_of, parse_number
from powersig.formats.text.structure import Grid, TextHeader
from powersig.formats.text.turns import find_period, in_bursts, in_turns, misses_polls
from powersig.formats.zones import settle_zone, zone_among, zone_said
from powersig.trace import Note, ReadOptions

# A spreadsheet keeps dates as days since 1900. These are the years 2009 to 2064.
_SERIAL_DAYS = (40_000, 60_000)
_POLLS_S = (1, 2, 5, 10, 20, 30, 60, 300, 600)


@dataclass(frozen=True)
class RowKey:
    """Whose a row is. `label` is the log's own word for the GPU, and `quantity` what the row says that it measures."""

    host: str = ""
    label: str = ""
    quantity: str = ""
    uuid: str = ""
    scraped_from: str = ""
    # Every MIG slice repeats its GPU's reading, so it is no series of its own.
    slice: str = field(default="", compare=False)


@dataclass(frozen=True)
class TimeColumn:
    """Where the time is. `scale` is seconds per unit, or None for stamps, whose date may be in a column of its own.

    `epoch` is the date from which numbers count, if they are dates, and `zone` that of dates which name none.
    A column at `zone_index` gives each stamp its own. Seconds are only assumed for a column that `is_bare`.
    """

    index: int
    scale: float | None = None
    date_index: int | None = None
    epoch: datetime | None = None
    zone: str | None = None
    zone_index: int | None = None
    is_bare: bool = False


@dataclass(frozen=True)
class Signal:
    """A device's channel, and its `places` among the columns that are read: none, one, or one for each MIG slice.

    Series that were joined on their times leave each other's rows empty. Then one row in `spacing` is this one's.
    """

    channel: Channel
    places: slice
    spacing: int = 0


class _Column:
    """A column's first cells, and what they and its name suggest."""

    def __init__(self, grid: Grid, header: TextHeader, index: int) -> None:
        self.index, self.name, self.kind = index, header.names[index], grid.kinds[index]
        self.cells = [row[index] if index < len(row) else "" for row in grid.rows]
        parsed = [number for cell in self.cells if (number := parse_number(cell, grid.marks or ".,"))]
        in_cells = next((Unit(unit.symbol) for _, unit in parsed if unit), None)
        self.unit = header.units[index] or unit_in_name(self.name) or in_cells
        self.numbers = [value for value, _ in parsed]
        self.is_whole = all(number % 1 == 0 for number in self.numbers)
        self.may_be_time = not self.unit or self.unit.symbol == "s"
        self.is_dated = self.kind == "S" or bool(self.numbers and epoch_scale(self.numbers[0]))
        self.steps = [b - a for a, b in pairwise(self.numbers)]
        self.counts_rows = {*self.steps} == {1} and self.is_whole
        # Stamps may repeat, but a signal that only creeps upward must not pass for time.
        self.rises = min(self.steps, default=0) >= 0 and sum(step > 0 for step in self.steps) > len(self.steps) / 12

    @cached_property
    def words(self) -> list[str]:
        """The words of its name, without its unit or the number that pandas gives a name which is repeated."""
        return naming.words_in(split_name(self.name if locate(self.name).gpu else re.sub(r"\.\d+$", "", self.name))[0])

    @cached_property
    def marks(self) -> list[str]:
        """The words that may say whose it is."""
        return [word for word in self.words if not is_time(word) and word not in ("gpu", "card", "nvidia", "cuda")]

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
    def is_row_number(self) -> bool:
        is_counted = self.steps.count(1) > len(self.numbers) / 3 if self.name else self.index == 0 and self.counts_rows
        return is_counter(self.name) and self.unit is None and self.is_whole and is_counted

    @property
    def advances(self) -> bool:
        """Say whether it could be time with no such name."""
        is_unix = self.is_dated and 0 < self.numbers[-1] - self.numbers[0] < 1e-4 * self.numbers[0]
        return self.index == 0 and self.may_be_time and (self.rises or is_unix)


class Layout:
    """What to take from each row, as the columns' names and the first rows suggest. Without `every`, one signal.

    `columns` holds indices with units, and `wanted` the user's name for some rows. `keys` gives the role of each column
    that says whose a row is: `site` (or rack), `host`, `gpu`, `uuid` (or bus or serial), `rail`, `series` (a name that
    may hold those, and the quantity), `slice` (of a GPU under MIG) or `alias` (another name of the GPU, which the user
    gave). With a `period`, that many GPUs take turns.
    """

    def __init__(self, path: Path, grid: Grid, header: TextHeader, facts: Facts, options: ReadOptions, every: bool):
        self._path, self._facts, self._options = path, facts, options
        self._all = columns = [_Column(grid, header, index) for index in range(len(grid.kinds))]
        self._check_axis()
        self._clocks = [column for column in columns if self._is_clock(column)]
        self._numbers = [column for column in columns if column.kind == "N" and column not in self._clocks]
        self._roles = self._find_roles((options.channel or "?").rpartition(" of ")[2])
        self.keys, self.period = {column.index: role for column, role in self._roles.items() if role}, 0
        self.columns, self.signals, self.warnings = list[tuple[int, Unit]](), list[Signal](), list[str | Note]()
        self._zones = {column: said for column in columns if (said := zone_said(column.name, column.cells))}
        self._roles |= dict.fromkeys(self._zones.keys() - self._roles.keys(), "")
        values = self._find_values()
        groups, channels = self._grouped(values)
        # `--channel` names a column, some rows, or both: `power.draw of GPU 1`.
        name, self.wanted = options.channel, None
        if name is not None and naming.find_channel(channels, name) is None:
            name, _, self.wanted = name.rpartition(" of ")
            if "series" in self.keys.values() and naming.find_channel(channels, name) is None:
                name, self.wanted = "", options.channel
        others = [column.name for column in columns if column.name and column not in values]
        chosen = choose_channels(path, channels, name or None, others=others)[0]
        first = next((index for index in chosen if not channels[index].is_blank), chosen[0])
        self.channels = tuple(channel.name for channel in channels)
        self.warnings += naming.averaging_warnings(channels[first])
        self._peers = [groups[index][0] for index in sorted(naming.best_channels(channels))]
        self._dates = [clock for clock in self._clocks if all(map(is_date, clock.cells[:3]))]
        self.zone_said = self._find_zone(groups[first][0], header) * (options.timezone != "")
        self.time = self._find_time(groups[first][0])
        if len(chosen) == 1:
            self._find_turns(groups[first][0])
        if self.wanted is not None and not (self.keys or self.period):
            choose_channels(path, channels, options.channel)
        devices = sorted({first, *naming.rivals(channels, first)})
        if {"gpu", "rail"} & {*self.keys.values()} or self.period:
            # The row names the GPU, so a column that is as likely is only another quantity of it.
            if len(chosen) > 1:
                self.warnings.append(f"has several likely channels; reading {excerpt(channels[first].name)}")
            twins = [groups[n][0].index + 1 for n in chosen if n != first and channels[n].name == channels[first].name]
            self.warnings += naming.left_out([f"column {number}" for number in twins])
            devices = [first]
        for index in devices:
            is_read = index == first or (every and not name and self._is_abreast(groups[index][0], groups[first][0]))
            self._add_signal(channels[index], groups[index], is_read=is_read)
        self.time = self.time if self._clocks or not (self.keys or self.period) else None

    @property
    def names_gpus(self) -> bool:
        """Whether the rows say which GPU they are from."""
        return not {"gpu", "rail", "series"}.isdisjoint(self.keys.values())

    def identify(self, cells: Sequence[str]) -> RowKey:
        """Read a row's cells in the key columns."""
        found = dict(zip(self.keys.values(), cells, strict=True))
        series = found.get("series", "").rstrip(":")
        host, gpu, uuid = locate(series)
        label = found.get("gpu", "")
        uuid = found.get("uuid") or (label if naming.HARDWARE_ID.fullmatch(label) else uuid)
        label = label if re.match("card|nvidia", label) else gpu_label(label)
        part = found.get("slice") or "".join(re.findall(r'GPU_I_ID[=:] ?"?(\d+)', series))
        # With no GPU, any label may be what tells two supplies apart.
        quantity = naming.without_labels(series) if label or gpu else series
        uuid, label = "" if kind_of(uuid) == "-" else naming.hardware_id(uuid), label or gpu
        if rail := found.get("rail"):
            is_plain = naming.rail_owner(rail) or naming.is_total(rail) or locate(rail).gpu
            label, uuid = f"{label} {rail if is_plain else f'rail {rail}'}".strip(), ""
        sites = (cell for role, cell in zip(self.keys.values(), cells, strict=True) if role == "site")
        host = " ".join([*sites, found.get("host") or host]).strip()
        return RowKey(host, label, quantity, uuid, naming.scraped_from(series), part)

    def _check_axis(self) -> None:
        """Neither a frequency nor a time unit that is not understood may be taken for seconds."""
        axis = self._all[0].unit if len(self._all) > 1 and self._all[0].rises else None
        if any(unit and unit.symbol == "Hz" for unit in (axis, self._facts.time_unit)):
            raise InputError(self._path, "holds a spectrum, not samples in time", "Export the waveform instead")
        for column in self._all:
            stem, bracket, _ = column.name.replace("[", "(").partition("(")
            is_unknown = column.unit.symbol != "s" if column.unit else bool(bracket) and not is_time(column.name)
            if column.kind == "N" and column.rises and is_time(stem) and len(stem) > 1 and is_unknown:
                unit = excerpt(column.unit.symbol if column.unit else column.name)
                cause = f"has a time column in an unknown unit, {unit!r}"
                raise InputError(self._path, cause, "Name it as in: Time (ms)")

    def _is_clock(self, column: _Column) -> bool:
        # The unit outranks the name, which PicoScope sometimes gets wrong.
        is_marked = bool(column.unit and column.index == 0) or (is_time(column.name) and len(self._all) > 1)
        is_number = column.kind == "N" and column.may_be_time
        return column.kind == "S" or (is_number and (is_marked or self._is_anothers_time(column)))

    def _is_anothers_time(self, column: _Column) -> bool:
        """Recognise `t1` beside `gpu1_w`, and `a_time` beside `a_power`. A busy time or a temperature is neither."""
        if not (column.rises and any(map(is_time, column.words))):
            return False
        is_numbered = all(map(str.isdecimal, column.marks)) and min(column.steps) > 0
        others = (other for other in self._all if not any(map(is_time, other.words)))
        return is_numbered or (column.is_dated and any({*column.marks} <= {*other.marks} for other in others))

    def _find_roles(self, wanted: str) -> dict[_Column, str]:
        """Find the columns that say whose a row is, each with its role, or with none if it is spare."""
        found: dict[str, list[_Column]] = {role: [] for role in naming.KEY_NAMES}
        for column in self._all:
            is_reading = self._numbers == [column] or (column.kind == "N" and (column.unit or "%" in column.name))
            role = "" if column in self._clocks or is_reading else self._role(column)
            # A rail may go by its voltage, as in `12V`.
            is_voltage = column.unit == Unit("V") and column.cells[0].endswith("V") and len({*column.cells}) < 9
            if is_voltage and naming.key_role(column.name) == "rail":
                found["rail"].append(column)
            elif role and (column.kind == "T" or role == "slice" or self._holds_indices(column, wanted)):
                found[role].append(column)
        # With no index the UUID names the GPU. One that is the same for several, as if blanked out, says nothing.
        found["gpu"] = found["gpu"] or found["uuid"]
        hosts = [column.cells for column in (*found["site"], *found["host"])]

        def told_apart(column: _Column) -> int:
            return len({*zip(column.cells, *hosts, strict=True)})

        most = max(map(told_apart, found["gpu"]), default=0)
        uuids = [each for each in found["uuid"] if told_apart(each) >= most and each not in found["gpu"]]
        uuids.sort(
            key=lambda each: (told_apart(each), naming.id_merit(each.name) * bool(naming.hardware_id(each.cells[0]))),
            reverse=True,
        )
        if not found["gpu"] and not found["series"]:
            is_log = any(column.kind == "S" or (column.unit and column.unit.symbol == "W") for column in self._all)
            # Workers that take turns are processes, each on its GPU.
            taken = [each for each in found["host"] if not naming.is_vague_host(each.name)]
            taken += [*found["site"], *found["rail"], *found["slice"], *self._clocks]
            spare = [column for column in self._all if column not in taken]
            found["gpu"] = [column for column in spare if self._takes_turns(column, is_log=is_log)][:1]

        def merit(column: _Column) -> tuple[int, bool, bool]:
            """The column that tells most apart is read. Then an index or a name beats a serial or an address."""
            is_plain = gpu_label(column.cells[0]).startswith("GPU") or simplify(column.name) in naming.HOST_WORDS[:-3]
            return told_apart(column), is_plain, not naming.is_vague_host(column.name)

        roles = {column: "alias" * (wanted in column.cells) for columns in found.values() for column in columns}
        roles |= dict.fromkeys(found["site"], "site")
        found["uuid"] = uuids[:1]
        return roles | {max(candidates, key=merit): role for role, candidates in found.items() if candidates}

    def _role(self, column: _Column) -> str:
        name, role = simplify(column.name), naming.key_role(column.name, is_text=column.kind == "T")
        if column.kind != "T":
            # A serial number may also be that of the row.
            return "" if role == "series" or (role == "uuid" and column.counts_rows and column.numbers[0] < 2) else role
        if role or re.fullmatch(r"GPU \d+", gpu_label(column.cells[0])):
            return role or "gpu"
        if naming.HARDWARE_ID.fullmatch(column.cells[0]):
            return "uuid"
        # Where the numbers have no name of their own, the row says what they are.
        bare = [other for other in self._numbers if not other.unit and (other.name or other is self._numbers[-1])]
        is_needed = any(simplify(other.name) in ("", "value") for other in bare)
        has_units = not name and any(unit_in_name(cell.rstrip(":")) for cell in column.cells)
        return "series" * (is_needed and (name in ("name", "field", "key") or has_units))

    def _holds_indices(self, column: _Column, wanted: str) -> bool:
        """Tell indices from readings: they are few and small, and take turns, share their times, or come in runs."""
        name, counts, count, clocks = simplify(column.name), Counter(column.cells), len(column.cells), self._clocks
        is_smi = any("powerdraw" in simplify(other.name) for other in self._all)
        is_shared = any(2 * len({*clock.cells}) <= count for clock in clocks)
        # `GPU` and `device` also name a rail, whose watts at idle are few and small too.
        is_bare = name in ("gpu", "device", "dev", "card") and not is_shared
        is_id = naming.key_role(column.name) in ("uuid", "site") or re.search(
            "channel|sensor|(host|node|er|machine|system|source)id", name
        )
        most = math.inf if is_id else 16 if is_bare else 64
        most = max(most, len(counts))
        # A short log's GPU numbers have not yet repeated.
        is_few = len(counts) <= count / 2 or (count < 32 and (is_smi or not is_counter(column.name)))
        changes = sum(a != b for a, b in pairwise(column.cells))
        is_polled = changes > count / 2 and max(counts.values()) < 1.5 * min(counts.values())
        starts_again = not (changes and clocks and is_bare) or any((np.diff(c.series) < 0).any() for c in clocks)
        in_runs = changes < 2 * len(counts) and starts_again and name != simplify(wanted)
        is_named = not is_bare and bool(re.fullmatch("(gpu|device|entity).+", name))
        # GPUs that are lost early take turns only at first.
        is_cyclic = in_turns(column.cells) or ("0" in counts and in_turns(column.cells[: 2 * len(counts) + 1]))
        is_ordered = is_shared or is_polled or is_cyclic or in_runs or is_named or is_smi
        return column.kind == "N" and is_few and is_ordered and all(n % 1 == 0 <= n < most for n in column.numbers)

    def _takes_turns(self, column: _Column, *, is_log: bool) -> bool:
        """Recognise the GPUs' numbers or names under any heading."""
        is_spare = column in self._numbers and len(self._numbers) > 1 and not column.unit
        if is_spare and naming.takes_turns(column.series, (clock.series for clock in self._clocks)):
            return True
        is_cyclic = is_log and 2 * len({*column.cells}) <= len(column.cells) and in_turns(column.cells)
        if column.kind == "T":
            return bool(locate(column.cells[0]).gpu and naming.key_role(column.name)) or (
                is_cyclic and not column.cells[0][1:].isdigit()
            )
        is_small = all(cell.isdigit() and len(cell) < 3 for cell in column.cells)
        return is_cyclic and not column.name and is_small and any(c.kind == "N" for c in self._all[column.index + 1 :])

    def _find_values(self) -> list[_Column]:
        """Find the columns of samples. Row numbers are set aside, and so is a first column that serves as the time."""
        numeric = [c for c in self._all if c.holds_numbers and c not in self._clocks and c not in self._roles]
        self._counters = [column for column in numeric[:-1] if column.is_row_number]
        values = [column for column in numeric if column not in self._counters]
        names = [column.name for column in self._all if column.name]
        if not self._clocks and len(values) > 1 and values[0].advances:
            self._clocks.append(values.pop(0))
        if not values:
            cause = f"has no column of samples; its columns are: {listing(names) or 'unnamed'}"
            raise InputError(self._path, cause, "Log the power too")
        if len(values) > max(MAX_LANES, len(values[0].cells)) and not names:
            cause = f"has {len(values):,} unnamed columns, so its samples seem to run along the lines"
            raise InputError(self._path, cause, "Save one sample on each line")
        return values

    def _grouped(self, values: Sequence[_Column]) -> tuple[list[list[_Column]], list[Channel]]:
        """Make a channel of the columns of one GPU and quantity. Prometheus gives one for each MIG slice and pod."""
        groups, channels = defaultdict(list), list[Channel]()
        for column in values:
            place, stem = locate(column.name), naming.without_labels(column.name)
            identity = (place.hardware, stem, naming.scraped_from(column.name), stem != column.name or (*column.cells,))
            groups[identity if place.gpu else column].append(column)
        for group in groups.values():
            # A GPU that was numbered anew goes by the column that begins first.
            group.sort(key=lambda each: [not cell for cell in each.cells])
            column, *others = group
            name = column.name or (f"column {column.index + 1}" if len(values) > 1 else "")
            # With no names, a column that never changes is a limit or an index, not the reading.
            is_fixed = not column.name and len(set(column.numbers)) == 1
            is_blank = is_fixed or not any(each.numbers for each in (column, *others))
            channels.append(Channel(name, column.unit or self._facts.unit or Unit(), is_blank))
        columns = list(groups.values())
        powers = [n for n, each in enumerate(channels) if naming.is_power(each) and not any(each.owner)]
        if len(powers) > 2:
            watts = np.array([columns[n][0].series for n in powers])
            for n, own in zip(powers, watts, strict=True):
                is_sum = np.allclose(2 * own, watts.sum(axis=0), rtol=0.01) and (watts < 0.99 * own).sum() >= 2 * len(
                    own
                )
                channels[n] = replace(channels[n], is_sum=bool(is_sum and np.ptp(own)))
        return columns, channels

    def _named_for(self, signal: _Column, clocks: list[_Column]) -> list[_Column]:
        """Keep the clocks that may be a column's, by the GPU or other words in their names, or else by their order."""
        alike = {(*(word for word in clock.words if not word.isdecimal()),) for clock in clocks}
        known = {word for column in (signal, *self._peers) for word in column.marks}
        # Clocks may count from 1 where GPUs count from 0.
        is_matched = all(locate(c.name).gpu or {*filter(str.isdecimal, c.marks)} <= known for c in clocks)
        marks = {c: [word for word in c.marks if is_matched and (word in known or word.isdecimal())] for c in clocks}
        if not any(marks.values()):
            is_paired = signal in self._peers and len(clocks) == len(self._peers) and len(alike) == 1 and any(alike)
            return [clocks[self._peers.index(signal)]] if is_paired else clocks
        gpu = locate(signal.name).gpu
        free = [
            c
            for c in clocks
            if Counter(marks[c]) <= Counter(signal.marks) and (not gpu or locate(c.name).gpu in ("", gpu))
        ]
        if gpu and not free and (clocks[1:] or locate(clocks[0].name).gpu):
            cause = f"has time columns for other GPUs, and none for {excerpt(signal.name)!r}"
            raise InputError(self._path, cause, "Name the GPU in its time column, as in time_gpu0")
        most = max((len(marks[clock]) for clock in free), default=0)
        own = [clock for clock in free if len(marks[clock]) == most]
        # A GPU's running time does not displace the dates that all share.
        return (own if any(c.is_dated for c in own) or not any(c.is_dated for c in free) else free) or clocks

    def _clock_of(self, signal: _Column) -> tuple[_Column | None, _Column | None]:
        """Find the columns of a signal's time and, if that is apart, of its date."""
        usable = self._named_for(signal, [clock for clock in self._clocks if clock not in self._dates])
        if not usable:
            return None, None
        # Blocks side by side each have their own time. Of several for one block, the one that changes most is finest.
        near = [column for column in usable if column.index < signal.index] or usable
        if self._peers[0].index < usable[0].index and self._peers[-1].index < usable[-1].index and self._peers[1:]:
            near = [column for column in reversed(usable) if column.index > signal.index] or usable
        clock = max(reversed(near), key=lambda c: (c.kind == "S" or c.rises, len({*c.cells}), c.is_dated))
        clock, dates = near[-1] if near[-1].name == clock.name else clock, self._named_for(signal, self._dates)
        return clock, min(dates, key=lambda date: abs(date.index - clock.index), default=None)

    def _is_abreast(self, signal: _Column, first: _Column) -> bool:
        """Say whether two columns have the same times. The clocks of two meters may part after the first rows."""
        own, other = self._clock_of(signal), self._clock_of(first)
        is_meter = locate(signal.name).gpu or naming.is_power(Channel(signal.name, signal.unit or Unit()))
        is_alike = [each and each.cells for each in own] == [each and each.cells for each in other]
        return own == other or (is_alike and bool(self.keys or not is_meter))

    def _find_zone(self, signal: _Column, header: TextHeader) -> str:
        """Give the file's word on the zone: in the name of the time, else in a column, else in the header."""
        named = (f"{each.name} {each.unit.symbol if each.unit else ''}" for each in self._clock_of(signal) if each)
        above = "\n".join(sorted(map(" ".join, header.known)))
        remarks = re.findall(r"(?i)\btime(?:s|stamps?| ?zone)(?: are| is)?(?: in)? (\S+)", above)
        if len({zone_among(cell) for column in self._zones for cell in column.cells if "/" in cell} - {""}) > 1:
            raise InputError(self._path, "has rows of several time zones", "Write each stamp's offset, or log in UTC")
        # The row of names reads as keys and values too.
        stated = self._facts.zone * (self._facts.zone not in header.names)
        return next(
            filter(None, (*map(zone_among, named), *self._zones.values(), stated, *map(zone_among, remarks))), ""
        )

    def _find_time(self, signal: _Column) -> TimeColumn | None:
        (clock, date), zone = self._clock_of(signal), settle_zone(self.zone_said, self._options.timezone)
        if not clock:
            # Row numbers still show where rows are missing.
            rate_hz = self._facts.rate_hz or self._options.rate_hz
            return TimeColumn(self._counters[0].index, 1 / rate_hz) if self._counters and rate_hz else None
        if clock.kind == "S":
            is_apart = date and StampClock().seconds(f"{date.cells[0]} {clock.cells[0]}") is not None
            zones = [column for column, said in self._zones.items() if said == self.zone_said and said in column.cells]
            own = min((column.index for column in zones), key=lambda index: abs(index - clock.index), default=None)
            return TimeColumn(clock.index, None, date.index if date and is_apart else None, zone=zone, zone_index=own)
        first, unit = clock.numbers[0] if clock.numbers else 0.0, clock.unit or self._facts.time_unit
        # `time_min` is also the earliest of some dates, and `timestamp_hour` a date that is rounded.
        if scale := unit.scale if unit and not (unit.scale > 1 and clock.is_dated) else epoch_scale(first):
            epoch = datetime(1970, 1, 1) if epoch_scale(first * scale) == 1 else None
            return TimeColumn(clock.index, scale, epoch=epoch, zone="UTC")
        # A scope's "Time" may well start in this range. A meter's would not also creep.
        is_power = naming.is_power(Channel(signal.name, signal.unit or Unit()))
        is_dated = (is_time(clock.name) and is_power) or simplify(clock.name) in ("timestamp", "date", "datetime")
        if is_dated and _SERIAL_DAYS[0] < first < _SERIAL_DAYS[1] and 0 < max(clock.numbers) - first < 0.15:
            self.warnings.append("the time column is read as a spreadsheet's dates, in days")
            return TimeColumn(clock.index, 86_400.0, epoch=datetime(1899, 12, 30), zone=zone)
        return self._bare_time(clock, is_power=is_power)

    def _bare_time(self, clock: _Column, *, is_power: bool) -> TimeColumn | None:
        """Numbers with no unit are seconds, unless they look otherwise. A meter's hours and ceiling rest on them."""
        step = float(np.median([each for each in clock.steps if each > 0] or [1]))
        is_count = clock.name and clock.is_whole and (not is_time(clock.name) or simplify(clock.name) == "epoch")
        if is_power and is_count:
            if self._options.rate_hz:
                return None
            cause = f"has no time column, only {excerpt(clock.name)!r}, which may count anything"
            raise InputError(self._path, cause, "Give --rate HZ, or if it counts seconds, name it time_s")
        is_sixtieths = any(math.isclose(step * parts, n, rel_tol=0.01) for parts in (60, 3600) for n in _POLLS_S)
        if is_power and is_sixtieths and not math.isclose(step, float(f"{step:.1g}"), rel_tol=0.03):
            cause = f"has a time column with no unit, whose steps of {step:.3g} look like minutes or hours"
            raise InputError(self._path, cause, "Name it as in: time_min, time_h or time_s")
        if not is_time(clock.name):
            self.warnings.append("the first column rises steadily, so it is read as time in seconds")
        elif is_power or (clock.is_whole and not clock.counts_rows):
            self.warnings.append("the time column states no unit; it is read as seconds")
        return TimeColumn(clock.index, 1.0, is_bare=not naming.implies_seconds(clock.name))

    def _find_turns(self, signal: _Column) -> None:
        """Look for GPUs that nothing but their order in each poll tells apart."""
        if self.names_gpus or locate(signal.name).gpu:
            return
        time, gpus = self.time, self._options.gpus
        if gpus or not time or any(len({*column.cells}) > 1 for column in self._roles):
            self.period = 0 if gpus == 1 else gpus or 0
            return
        clock = self._all[time.index]
        fractions = [found for cell in clock.cells for found in re.findall(r"(?:^|:)\d+[.,](\d+)(?![\d.])", cell)]
        digit_s = (time.scale or 1) / 10 ** min(max(map(len, fractions), default=0), 12)
        times_s = clock.series * (time.scale or 1)
        may_be_one = misses_polls(times_s)
        if time.epoch or not time.scale:
            self.period = find_period(times_s, signal.series, is_polled=not (time.scale or may_be_one), digit_s=digit_s)
        is_power = naming.is_power(Channel(signal.name, signal.unit or Unit()))
        # Levels that come round so slowly could as well be the steps of one GPU's work.
        if self.period and not (may_be_one and np.quantile(np.diff(times_s), 0.25) > 0.45):
            self.warnings.append(f"rows come in bursts of {self.period}, so they are read as that many GPUs in turn")
        elif self.period or (is_power and not may_be_one and in_bursts(times_s, digit_s)):
            cause = "has rows that come in bursts, as of several GPUs with no index column"
            raise InputError(self._path, cause, "Add index to the query, or give --gpus N; for one GPU, --gpus 1")

    def _add_signal(self, channel: Channel, group: Sequence[_Column], *, is_read: bool) -> None:
        places = slice(len(self.columns), len(self.columns) + len(group)) if is_read else slice(0, 0)
        self.columns += [(column.index, channel.unit) for column in group if is_read]
        is_filled = [any(cells) for cells in zip(*(column.cells for column in group), strict=True)]
        returns = sum(after and not before for before, after in pairwise(is_filled))
        is_joined = self._clocks and not (self.keys or self.period) and len(self._all) > 2
        is_sparse = is_joined and returns > max(3, sum(is_filled) / 2)
        self.signals.append(Signal(channel, places, round(len(is_filled) / returns) if is_sparse else 0))
