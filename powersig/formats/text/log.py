"""Part a text recording into the series of its devices, alike for a finished file and for one that is followed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import reduce
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from powersig.errors import InputError
from powersig.formats.channels import (
    Channel,
    best_channels,
    choose_channels,
    device_names,
    gpu_label,
    is_power,
    left_out,
    locate,
    unit_in_name,
)
from powersig.formats.description import described_trace
from powersig.formats.facts import count_warnings, gather_facts, settle_rate
from powersig.formats.faults import listing
from powersig.formats.limits import MAX_DEVICES, MAX_HEADER_BYTES, MAX_HEADER_LINES
from powersig.formats.readings import IMPOSSIBLE, Sieve, is_metered
from powersig.formats.text.devices import Key, KeyColumns, alternation
from powersig.formats.text.exports import as_columns
from powersig.formats.text.grid import SAMPLE_ROWS, find_grid
from powersig.formats.text.header import read_header
from powersig.formats.text.layout import Signal, plan_layout
from powersig.formats.text.own import find_description
from powersig.formats.text.rows import RowParser, Rows, Tally
from powersig.formats.text.stamps import Clock, iso_date
from powersig.formats.timebase import GAP_STEPS, Collector, Doubles, Stamped, Timeline
from powersig.formats.units import simplify
from powersig.trace import Note, ReadOptions, Trace, infer_sensor

_TOP_LINES = MAX_HEADER_LINES + SAMPLE_ROWS
# SCPI instruments write 9.9e37 for "no value".
_NO_VALUE = 9.8e37
# The MIG slices of a GPU report the same reading within this time.
_REPEAT_S = 0.05
_UNNUMBERED, _ADD_INDEX = "holds several GPUs with no index column", "Add index to the query of nvidia-smi"


@dataclass(eq=False)
class Series:
    """One column of the rows that have one key."""

    key: Key
    signal: Signal
    channel: Channel
    is_wanted: bool
    collector: Collector
    impossible: Tally
    first_s: float
    last_s: float = -math.inf
    count: int = 0  # a followed series goes on after its collector has stopped
    valid: int = 0
    sieve: Sieve | None = None
    blanks: int = 0


class Log:
    """Works out the layout from the first `top_lines`, and then reads on. Without `every`, one device is chosen."""

    def __init__(
        self,
        path: Path,
        chunks: Iterator[bytes],
        options: ReadOptions,
        remarks: list[str | Note],
        *,
        every: bool,
        top_lines: int = _TOP_LINES,
    ) -> None:
        top = b""
        while (
            top.count(b"\n") < top_lines and len(top) <= MAX_HEADER_BYTES and (chunk := next(chunks, None)) is not None
        ):
            top += chunk
        top, chunks = as_columns(path, top, chunks)
        lines = [line.decode() for line in top.removesuffix(b"\n").split(b"\n", _TOP_LINES)[:_TOP_LINES]]
        grid = find_grid(path, lines)
        header = read_header(path, lines, grid)
        self._path, self._options, self._remarks, self._every = path, options, remarks, every
        self._facts, self._own = gather_facts(header.pairs), find_description(path, lines[: grid.first_line])
        given = replace(options, channel=None) if self._own else options
        self._layout = layout = plan_layout(path, grid, header, self._facts, given, every=every)
        if not layout.time:
            settle_rate(path, found_hz=self._facts.rate_hz, given_hz=options.rate_hz)
        self._parser = RowParser(path, grid, header, layout)
        self._body = chain([top.split(b"\n", grid.first_line)[-1]], chunks)
        self._series: dict[tuple[Key, int], Series] = {}
        self._rows, self._polled_s = 0, np.empty(0)

    def read(self) -> Iterator[list[tuple[Series, Stamped]]]:
        """Yield, for each stretch of lines, the samples of each series that may be chosen."""
        for rows in self._parser.read(self._body):
            yield list(self._parted(rows))
            self._rows += len(rows.lines)

    def chosen(self) -> list[Series]:
        """Choose among the series so far."""
        wanted = [series for series in self._series.values() if series.is_wanted]
        if wanted and "series" in self._layout.keys.roles:
            wanted = [wanted[index] for index in best_channels([series.channel for series in wanted])]
        # dcgmi lists MIG slices beside their GPU, with its reading.
        wanted = [series for series in wanted if not series.key.label.startswith(("GPU-I ", "GPU-CI "))] or wanted
        wanted.sort(key=lambda series: series.channel.order)
        return wanted if self._every else sorted(wanted, key=lambda series: not series.valid)[:1]

    def apart(self) -> list[str]:
        """Name the devices that were wanted but not read, because their columns have other times than the first."""
        is_open = self._options.channel is None and not self._layout.keys.columns
        return [name for series, name in self._names().items() if is_open and not series.is_wanted]

    def check(self) -> None:
        """Refuse a log that, now that all of it is read, has too little of what is wanted."""
        path, skipped, spoiled, chosen = self._path, self._parser.skipped, self._parser.spoiled, self.chosen()
        if not self._series:
            raise InputError(path, "holds no samples", "Check that the recording was saved")
        if not chosen:
            found = listing(dict.fromkeys(self._names().values()))
            cause = f"has no channel or GPU named {self._layout.wanted!r}"
            raise InputError(path, cause, f"Give --channel a column's name or one of: {found}")
        if self._options.channel is None:
            choose_channels(path, [series.channel for series in chosen], None)
        if self._layout.keys.period and skipped.count:
            raise InputError(path, f"{_UNNUMBERED}, and damaged lines hide which row is whose", _ADD_INDEX)
        # One GPU's unreadable cells do not count against the others.
        is_sound = any(2 * series.valid > series.count for series in chosen)
        if skipped.count + spoiled.count * (not is_sound) > max(self._rows / 2, 10):
            first = (spoiled if spoiled.count > skipped.count else skipped).first
            raise InputError(path, f"has many lines that cannot be read, from {first}", "Check that part of the file")

    def describe(self, series: Series) -> tuple[Trace, Timeline]:
        """Make the trace of what a series has collected so far."""
        path, layout, options, own = self._path, self._layout, self._options, self._own
        timeline = self._timeline(series)
        names, unit, channel = self._names(), series.channel.unit.symbol, series.signal.channel.name
        several = tuple(dict.fromkeys(names.values())) if len({key for key, _ in self._series}) > 1 else ()
        if several:
            title = names[series].replace(gpu_label(series.key.label), series.key.label)
            channel = f"{channel} of {title}" if channel else title
        trace = Trace(
            str(path),
            "text",
            timeline.rate_hz,
            timeline.read,
            unit,
            channel,
            (*several, *filter(None, layout.channels)) if several else layout.channels,
            infer_sensor(timeline.rate_hz, unit),
            started=self._started(series.first_s),
            device=names[series],
            offset_s=series.first_s - min(each.first_s for each in self._series.values()),
        )
        if own:
            # What powersig knew when it wrote the file is restored. If rows were added or removed, the stamps rule.
            length, times = timeline.length, timeline.times
            known = described_trace(path, "text", own, options, length=None, samples=timeline.samples, times=times)
            if length == own.samples:
                return known, timeline
            trace = replace(known, rate_hz=trace.rate_hz, read=trace.read)
        is_bare = is_power(series.channel) and layout.keys == KeyColumns() and not own
        if is_bare and (period := alternation(timeline.samples.take(0, 2000))):
            trace = trace.noting(
                f"readings take turns among {period} levels; if those are GPUs, add index to the query"
            )
        return trace.noting(*timeline.warnings), timeline

    def remarks(self, series: Series, *, is_whole: bool, is_all: bool = False) -> list[str | Note]:
        """List what the lines so far have shown that bears on a series. With `is_all`, no device is left out."""
        parser, names, chosen = self._parser, self._names(), self.chosen()
        remarks = [*self._layout.warnings, *self._remarks, *parser.remarks()]
        if parser.clock.is_ambiguous:
            remarks.append("the dates could have the day or the month first, so the log is undated; write 2026-03-17")
        every = list(self._series.values())
        # Another quantity of a device that is read leaves no device out.
        others = {names[each]: None for each in sorted(every, key=lambda each: each.channel.order)}
        best = {names[every[index]] for index in best_channels([each.channel for each in every])}
        is_keyed = "series" in self._layout.keys.roles
        absent = [name for name in others if name not in map(names.get, chosen) and (name in best or not is_keyed)]
        remarks += [*series.impossible.warnings(), *series.collector.notes]
        remarks += () if is_all else left_out(absent, opened=len(chosen))
        stated = (self._own.samples if self._own else self._facts.samples) if is_whole else None
        return [*remarks, *count_warnings(stated=stated, found=series.count)]

    def _names(self) -> dict[Series, str]:
        every = list(self._series.values())
        return dict(zip(every, device_names([series.channel for series in every]), strict=True))

    def _timeline(self, series: Series) -> Timeline:
        stated_hz, longest = self._facts.rate_hz, max(self.chosen(), key=lambda each: each.collector.count)
        if series.last_s == series.first_s and series is not longest and self._layout.time:
            # A GPU that was polled only once has the pace of the others.
            stated_hz = self._timeline(longest).rate_hz
        return series.collector.timeline(stated_hz=stated_hz, given_hz=self._options.rate_hz)

    def _started(self, first_s: float) -> str | None:
        time, stated = self._layout.time, Clock(self._options.timezone)
        if time and time.scale is None:
            return self._parser.clock.date_of(first_s)
        if time and time.epoch and abs(first_s) < 1e10:
            return iso_date(time.epoch + timedelta(seconds=first_s), time.zone, 0)
        stated_s = stated.seconds(self._facts.started)
        return None if stated_s is None else stated.date_of(stated_s + first_s)

    def _parted(self, rows: Rows) -> Iterator[tuple[Series, Stamped]]:
        layout, period = self._layout, self._layout.keys.period
        if period:
            self._check_turns(rows, period)
        keys = [Key(label=f"GPU {number}") for number in range(period)] or list(map(layout.keys.identify, rows.keys))
        # Cells that are spelled differently may give the same key.
        firsts: dict[tuple[Key, str], int] = {}
        merged = np.array([firsts.setdefault((key, key.slice), code) for code, key in enumerate(keys)], np.int64)
        codes = merged[rows.codes] if len(firsts) < len(keys) else rows.codes
        codes = (self._rows + np.arange(len(codes))) % period if period else codes
        order = (
            np.argsort(codes.astype(np.min_scalar_type(len(keys))), kind="stable") if len(firsts) > 1 else slice(None)
        )
        ends = np.bincount(codes + 1, minlength=len(keys) + 1).cumsum() if len(firsts) > 1 else [0, len(codes)]
        ordered: list[NDArray[Any]] = [part[order] for part in (rows.times_s, rows.samples, rows.lines)]
        for (key, _), code in firsts.items():
            times_s, samples, lines = (part[ends[code] : ends[code + 1]] for part in ordered)
            for number, signal in enumerate(layout.signals if len(lines) else ()):
                cells = () if period else rows.keys[code]
                series = self._series.get((key, number)) or self._new(key, number, cells, float(times_s[0]))
                keep = slice(None) if key.slice == series.key.slice else times_s > series.last_s + _REPEAT_S
                if not series.is_wanted:
                    continue
                values = self._merged(samples[:, signal.places], signal.channel.name)
                keep = _filled(series, values) if signal.spacing else keep
                if len(lines[keep]):
                    series.first_s = series.first_s if series.last_s > -math.inf else float(times_s[keep][0])
                    series.key, series.last_s = key, float(times_s[keep][-1])
                    yield series, self._checked(series, Stamped(times_s[keep], values[keep], lines[keep]))

    def _merged(self, columns: Doubles, name: str) -> Doubles:
        """The columns of one GPU's slices or pods repeat its reading, or take turns."""
        values: Doubles = reduce(np.fmax, columns.T)
        if columns.shape[1] > 1 and np.count_nonzero(reduce(np.fmin, columns.T) < 0.9 * values) > 2 + len(values) / 5:
            cause = (
                f"has several columns for {name!r:.80} with different readings, and no label that tells whose they are"
            )
            raise InputError(self._path, cause, "Export the series with their Hostname or UUID")
        return values

    def _check_turns(self, rows: Rows, period: int) -> None:
        """One lost row gives each later one to the wrong GPU. The long step then no longer comes between polls."""
        times_s = np.concatenate([self._polled_s, rows.times_s])
        steps_s = np.diff(times_s[: len(times_s) - (len(times_s) - 1) % period]).reshape(-1, period)
        is_off = steps_s[:, -1] < steps_s.max(axis=1)
        if (is_off[2:] & is_off[1:-1] & is_off[:-2]).any():
            raise InputError(self._path, f"{_UNNUMBERED}, and polls that lack rows hide which is whose", _ADD_INDEX)
        self._polled_s = times_s[max(len(steps_s) - 2, 0) * period :]

    def _new(self, key: Key, number: int, cells: tuple[str, ...], first_s: float) -> Series:
        if len(self._series) == MAX_DEVICES:
            raise InputError(self._path, f"names more than {MAX_DEVICES:,} GPUs", "Check its index column")
        layout, signal = self._layout, self._layout.signals[number]
        column, (host, gpu) = signal.channel, locate(signal.channel.name)
        unit = column.unit if column.unit.symbol else unit_in_name(key.quantity) or column.unit
        name = key.quantity if key.quantity and not is_power(column) else f"{key.quantity} {column.name}".strip()
        channel = Channel(name, unit, place=(key.host or host, gpu_label(key.label) or gpu))
        aliases = [cell for cell, role in zip(cells, layout.keys.roles, strict=True) if role in ("alias", "series")]
        labels = (key.label, gpu_label(key.label))
        spellings = {*map(simplify, (*aliases, *labels, key.host, key.quantity, *(key.host + each for each in labels)))}
        is_wanted = layout.wanted is None or bool(
            {simplify(layout.wanted), simplify(gpu_label(layout.wanted))} & spellings
        )
        time = layout.time
        collector = Collector(self._path, is_timed=bool(time), is_clock=bool(time and (time.epoch or not time.scale)))
        impossible = Tally(IMPOSSIBLE)
        is_read = is_wanted and signal.places.stop > 0
        self._series[key, number] = Series(key, signal, channel, is_read, collector, impossible, first_s)
        return self._series[key, number]

    def _checked(self, series: Series, batch: Stamped) -> Stamped:
        """Scale the samples, mark as invalid those that cannot be readings, and place a LeCroy sequence's segments."""
        unit, header, samples = series.channel.unit, self._parser.header, batch.samples
        if not series.signal.channel.unit.symbol and unit.scale != 1:
            samples *= unit.scale
        no_value = _NO_VALUE * min(unit.scale, 1)
        if not -no_value < samples.min() <= samples.max() < no_value:
            samples[(np.abs(samples) >= no_value) & np.isfinite(samples)] = np.nan
        is_new = not series.valid and not self._own
        if is_new and is_metered(series.channel, self._options, self._facts.rate_hz, batch.times_s):
            series.sieve = Sieve(series.channel, samples[:SAMPLE_ROWS])
        valid, wrong = series.sieve.sift(samples) if series.sieve else (samples, [])
        if wrong:
            series.impossible.add(int(batch.places[wrong[0]]), f"{samples[wrong[0]]:g} {unit.symbol}", len(wrong))
        series.valid += len(valid) - int(np.count_nonzero(np.isnan(valid)))
        batch = replace(batch, samples=np.asarray(valid, np.float64))
        series.count += len(samples)
        if header.triggers_s:
            segments = np.arange(series.count - len(samples), series.count) // header.segment_rows
            return replace(batch, times_s=batch.times_s + np.take(header.triggers_s, segments, mode="clip"))
        return batch


def _filled(series: Series, values: Doubles) -> NDArray[np.bool_]:
    """Pick a sparse column's own rows. Blanks that go on for as long as a gap are invalid samples after all."""
    rows = np.arange(len(values))
    blanks = rows - np.maximum.accumulate(np.where(np.isnan(values), -1 - series.blanks, rows))
    series.blanks = int(blanks[-1])
    is_due = (blanks > GAP_STEPS * series.signal.spacing) & (blanks % series.signal.spacing == 0)
    return np.asarray((blanks == 0) | is_due, np.bool_)
