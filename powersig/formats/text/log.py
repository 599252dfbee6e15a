"""Part a text recording into the series of its devices, alike for a finished file and for one that is followed.

One pass over a finished file parses every device's samples into a spool, from which its trace then streams.
"""

import math
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import partial, reduce
from itertools import chain, tee, zip_longest
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from powersig.errors import InputError
from powersig.formats import channels as naming
from powersig.formats.channels import Channel, Sieve, best_channels, choose_channels, gpu_label, is_power, locate
from powersig.formats.doubts import may_be_longer_unit, shares_stamps
from powersig.formats.facts import calibrated, count_warnings, gather_facts, settle_rate, simplify, with_options
from powersig.formats.files import MAX_DEVICES, MAX_HEADER_BYTES, listing
from powersig.formats.held import Hold, may_be_held, meter_timebase
from powersig.formats.own import find_description
from powersig.formats.streams import GAP_STEPS, Collector, Doubles, Segmenter, Timebase
from powersig.formats.text.cells import StampClock, iso_date
from powersig.formats.text.exports import as_columns
from powersig.formats.text.layout import Layout, RowKey, Signal
from powersig.formats.text.rows import FaultTally, RowParser, Rows
from powersig.formats.text.source import text_chunks, whole_lines
from powersig.formats.text.structure import SAMPLE_ROWS, TOP_LINES, Grid, TextHeader, top_lines
from powersig.formats.text.turns import alternation, is_staggered, merged_nodes
from powersig.formats.zones import settle_zone
from powersig.trace import Block, DeviceStream, Identity, Note, ReadOptions, Trace, infer_sensor

# While a log is followed, its layout and each device's rate are worked out from this many rows. Fast stamps are coarse.
_FIRST_ROWS, _FIRST_FAST_ROWS, _FAST_HZ = 24, 5000, 1000
# SCPI instruments write 9.9e37 for "no value".
_NO_VALUE = 9.8e37
# The MIG slices of a GPU report the same reading within this time.
_REPEAT_S = 0.05
_UNNUMBERED, _ADD_INDEX = "holds several GPUs with no index column", "Add index to the query of nvidia-smi"
# Polls that a slow query splits are back in step within half as many as these.
_RECENT_POLLS = 60

Chunks = Callable[[list[str | Note]], Generator[bytes]]


class LogSeries:
    """One column of the rows that have one key. Once it is followed, its samples no longer go to its `collector`."""

    def __init__(self, key: RowKey, signal: Signal, collector: Collector, first_s: float, *, is_wanted: bool) -> None:
        self.key, self.signal, self.collector, self.is_wanted = key, signal, collector, is_wanted
        column, (host, gpu, uuid) = signal.channel, locate(signal.channel.name)
        unit = column.unit if column.unit.symbol else naming.unit_in_name(key.quantity) or column.unit
        name = key.quantity if key.quantity and not is_power(column) else f"{key.quantity} {column.name}".strip()
        self.channel = Channel(
            name, unit, place=Identity(key.host or host, gpu_label(key.label) or gpu, key.uuid or uuid)
        )
        self.first_s, self.last_s = first_s, -math.inf
        self.count = self.valid = self._blanks = 0
        self.impossible = FaultTally(naming.IMPOSSIBLE)
        self.sieve: Sieve | None = None
        self.hold: Hold | None = None

    def own_rows(self, key: RowKey, times_s: Doubles, values: Doubles) -> NDArray[np.bool_] | slice:
        """Leave out what another slice repeats, and the rows that are blank for being another series'."""
        if not (spacing := self.signal.spacing):
            return slice(None) if key.slice == self.key.slice else times_s > self.last_s + _REPEAT_S
        rows = np.arange(len(values))
        blanks = rows - np.maximum.accumulate(np.where(np.isnan(values), -1 - self._blanks, rows))
        self._blanks = int(blanks[-1])
        # Blanks that go on for as long as a gap are invalid samples after all.
        return np.asarray((blanks == 0) | ((blanks > GAP_STEPS * spacing) & (blanks % spacing == 0)), np.bool_)


_Batch = tuple[LogSeries, Doubles, Doubles, NDArray[np.int64]]
"""Times, samples and their lines."""


class TextLog:
    """Works out the layout from the first lines, and then reads on. Without `every`, one device is chosen.

    `remarks` are those of the `chunks`, and grow with them.
    """

    def __init__(
        self,
        path: Path,
        chunks: Iterator[bytes],
        options: ReadOptions,
        remarks: list[str | Note],
        *,
        every: bool,
        first_lines: int = TOP_LINES,
    ) -> None:
        top = b""
        for chunk in chunks:
            if len(top := top + chunk) > MAX_HEADER_BYTES or top.count(b"\n") >= first_lines:
                break
        chunks = as_columns(path, top, chunks, remarks)
        lines = top_lines(top := next(chunks))
        grid = Grid(path, lines)
        header = TextHeader(path, lines, grid)
        self._path, self._options, self._remarks, self._every = path, options, remarks, every
        self._facts, self._own = gather_facts(header.pairs), find_description(path, lines[: grid.first_line])
        given = replace(options, channel=None) if self._own else options
        self._layout = layout = Layout(path, grid, header, self._facts, given, every)
        if not layout.time:
            settle_rate(path, found_hz=self._facts.rate_hz, given_hz=options.rate_hz)
        self._parser = RowParser(path, grid, header, layout)
        self._body = chain([top.split(b"\n", grid.first_line)[-1]], chunks)
        self._series: dict[tuple[RowKey, int], LogSeries] = {}
        self._keys: dict[tuple[str, ...], RowKey] = {}
        self._labels: dict[Identity, tuple[str, float]] = {}
        self._twins: set[tuple[Identity, str]] = set()
        self._models = naming.gpu_models(lines[: grid.first_line + SAMPLE_ROWS])
        self._rows, self._polled_s, self._is_astray = 0, np.empty(0), False

    def read(self) -> Iterator[list[_Batch]]:
        """Yield, for each stretch of lines, the samples of each series that may be chosen."""
        for rows in self._parser.read(self._body):
            yield list(self._parted(rows))
            self._rows += len(rows.lines)

    def chosen(self) -> list[LogSeries]:
        """Choose among the series so far."""
        wanted = self._devices([series for series in self._series.values() if series.is_wanted])
        # dcgmi lists MIG slices beside their GPU, with its reading.
        wanted = [series for series in wanted if not series.key.label.startswith(("GPU-I ", "GPU-CI "))] or wanted
        wanted.sort(key=lambda series: series.channel.order)
        return wanted if self._every else sorted(wanted, key=lambda series: not series.valid)[:1]

    def _devices(self, found: list[LogSeries]) -> list[LogSeries]:
        """Keep one series of each device. A total of GPUs is no device, and one of rails stands for them."""
        if totals := [series for series in found if naming.is_total(series.key.label)]:
            found = [series for series in found if series.channel.owner.gpu.startswith("GPU")] or totals
        if found and "series" in self._layout.keys.values():
            return [found[index] for index in best_channels([series.channel for series in found])]
        return found

    def apart(self) -> list[ReadOptions]:
        """Give the options for each device that is not read, as its column has other times than the first."""
        signals, is_open = self._layout.signals, self._every and self._options.channel is None and not self._layout.keys
        named = zip(signals, naming.device_names([signal.channel for signal in signals]), strict=True)
        return [replace(self._options, channel=name) for signal, name in named if is_open and not signal.places.stop]

    def start_s(self, series: LogSeries) -> float:
        """The time of a series' first sample, on a clock that the file's other time columns share."""
        started = self._started(series.first_s)
        return datetime.fromisoformat(started).timestamp() if started else series.first_s

    def check(self, *, is_whole: bool = True) -> None:
        """Refuse a log that has too little of what is wanted."""
        path, skipped, spoiled, chosen = self._path, self._parser.skipped, self._parser.spoiled, self.chosen()
        if not self._series:
            raise InputError(path, "holds no samples", "Check that the recording was saved")
        if not chosen:
            found = listing(dict.fromkeys(self._names().values()))
            cause = f"has no channel or GPU named {self._layout.wanted!r}"
            raise InputError(path, cause, f"Give --channel a column's name or one of: {found}")
        if self._options.channel is None:
            choose_channels(path, [series.channel for series in chosen], None)
        if self._layout.period and skipped.count:
            raise InputError(path, f"{_UNNUMBERED}, and damaged lines hide which row is whose", _ADD_INDEX)
        if self._is_astray and is_whole:
            raise self._lost_turns()
        # One GPU's unreadable cells do not count against the others.
        is_sound = any(2 * series.valid > series.count for series in chosen)
        if skipped.count - self._parser.messages + spoiled.count * (not is_sound) > max(self._rows / 2, 10):
            first = (spoiled if spoiled.count > skipped.count else skipped).first
            raise InputError(path, f"has many lines that cannot be read, from {first}", "Check that part of the file")

    def describe(self, series: LogSeries) -> tuple[Trace, Timebase]:
        """Make the trace of what a series has collected so far."""
        path, layout, options, own = self._path, self._layout, self._options, self._own
        self._check_levels(series)
        timebase = self._timebase(series)
        names, unit, channel = self._names(), series.channel.unit.symbol, series.signal.channel.name
        channel = naming.without_labels(series.key.quantity) or channel if channel == "value" else channel
        channel = series.key.quantity or channel if channel == "value" else channel
        channel = naming.without_labels(channel) if series.key.quantity else channel
        several = (
            tuple(filter(None, dict.fromkeys(names.values()))) if len({key for key, _ in self._series}) > 1 else ()
        )
        if several and names[series]:
            title = names[series].replace(gpu_label(series.key.label), series.key.label)
            channel = f"{channel} of {title}" if channel else title
        channels = (*several, *filter(None, layout.channels)) if several else layout.channels
        offset_s = series.first_s - min(each.first_s for each in self._series.values())
        trace = Trace(str(path), "text", timebase.rate_hz, timebase.read, unit, channel, channels, offset_s=offset_s)
        started = self._started(series.first_s)
        trace = replace(trace, sensor=infer_sensor(trace.rate_hz, unit), started=started, device=names[series])
        own_keys = (cells for cells, key in self._keys.items() if key == series.key)
        trace = replace(trace, zone_said=layout.zone_said, hardware=naming.gpu_models(chain(*own_keys)) or self._models)
        if not started:
            trace = replace(trace, stamped=self._parser.clock.partly_dated(series.first_s))
        if [each.channel.owner for each in self.chosen()].count(series.channel.owner) == 1:
            trace = replace(trace, identity=series.channel.owner)
        if own:
            # What powersig knew when it wrote the file is restored. If rows were added or removed, the stamps rule.
            times = timebase.times if layout.time else None
            known = own.restore(path, "text", options, timebase.samples, times, own.samples)
            if timebase.samples.length == own.samples:
                return known, timebase
            trace = replace(known, rate_hz=trace.rate_hz, read=trace.read)
        elif trace.sensor == "meter" and naming.is_counted(series.channel, timebase.samples.take(0, SAMPLE_ROWS)):
            trace = replace(trace, unit="counts")
        return replace(trace, rate_doubt=self._rate_doubt(series, trace.rate_hz)).noting(*timebase.warnings), timebase

    def _rate_doubt(self, series: LogSeries, rate_hz: float) -> Literal["unit", "stamps"] | None:
        """A faster logger's rounded stamps look just like those of merged logs, unless each row names its GPU fully."""
        time, rows, owner = self._layout.time, series.collector, series.channel.owner
        if not time or self._own or math.isclose(self._facts.rate_hz or 0, rate_hz, rel_tol=0.05):
            return None
        is_one = self._options.gpus or owner.uuid or (owner.host and owner.gpu) or rate_hz > _FAST_HZ
        if not is_one and (shares_stamps(rows) or is_staggered(rows.times.take(0, 2000))):
            return "stamps"
        return "unit" if time.is_bare and may_be_longer_unit(1 / rate_hz) else None

    def _check_levels(self, series: LogSeries) -> None:
        """Refuse the readings of several GPUs that nothing tells apart."""
        layout, rows = self._layout, series.collector
        if self._options.gpus or self._own or not series.sieve or series.channel.owner.uuid:
            return
        if layout.names_gpus or series.channel.owner.gpu:
            if count := merged_nodes(rows.times.take(0, 2000), rows.samples.take(0, 2000)):
                cause = f"has {count} rows for a GPU in each poll, as if the logs of {count} nodes were merged"
                mend = "Add a column `host` or `uuid` that tells them apart; if they are one GPU's, give --gpus 1"
                raise InputError(self._path, cause, mend)
            return
        steps_s = np.diff(rows.times.take(0, 2000))
        is_paced = bool(len(steps_s) and np.quantile(steps_s, 0.25) > steps_s.mean() / 2)
        if period := alternation(rows.samples.take(0, 2000), is_paced=is_paced):
            cause = f"has readings that take turns among {period} levels, as of several GPUs with no index column"
            raise InputError(self._path, cause, f"{_ADD_INDEX}, or give --gpus {period}; for one GPU, --gpus 1")

    def remarks(self, series: LogSeries, *, is_whole: bool, is_all: bool = False) -> list[str | Note]:
        """List what the lines so far have shown that bears on a series. With `is_all`, no device is left out."""
        parser, names, chosen = self._parser, self._names(), self.chosen()
        remarks = [*self._layout.warnings, *self._remarks, *parser.remarks()]
        if parser.clock.is_ambiguous:
            remarks.append("the dates could have the day or the month first, so the log is undated; write 2026-03-17")
        if name := parser.clock.unknown_zone:
            remarks.append(Note("unknown-zone", f"the stamps are in {name}, which names no one zone; give --timezone"))
        every = list(self._series.values())
        # Another quantity of a device that is read leaves no device out.
        others = {names[each]: None for each in sorted(every, key=lambda each: each.channel.order)}
        devices = {names[each] for each in self._devices(every)} - {names[each] for each in chosen}
        absent = [name for name in others if name in devices]
        remarks += [*series.impossible.warnings(), *series.collector.notes]
        remarks += () if is_all else naming.left_out(absent, opened=len(chosen))
        stated = (self._own.samples if self._own else self._facts.samples) if is_whole else None
        return [*remarks, *count_warnings(stated=stated, found=series.count)]

    def _names(self) -> dict[LogSeries, str]:
        every = list(self._series.values())
        return dict(zip(every, naming.device_names([series.channel for series in every]), strict=True))

    def _timebase(self, series: LogSeries) -> Timebase:
        stated_hz, longest = self._facts.rate_hz, max(self.chosen(), key=lambda each: each.count)
        if series.last_s == series.first_s and series is not longest and self._layout.time:
            # A GPU that was polled only once has the pace of the others.
            stated_hz = self._timebase(longest).rate_hz
        if self._own:
            return Timebase(series.collector, stated_hz=stated_hz, given_hz=self._options.rate_hz)
        timebase, series.hold = meter_timebase(series.collector, series.channel.unit.symbol, self._options, stated_hz)
        return timebase

    def _started(self, first_s: float) -> str | None:
        time, stated = self._layout.time, StampClock(settle_zone(self._layout.zone_said, self._options.timezone))
        if time and time.scale is None:
            return self._parser.clock.date_of(first_s)
        if time and time.epoch and abs(first_s) < 1e10:
            return iso_date(time.epoch + timedelta(seconds=first_s), time.zone, 0)
        stated_s = stated.seconds(self._facts.started)
        return None if stated_s is None else stated.date_of(stated_s + first_s)

    def _identified(self, rows: Rows) -> list[RowKey]:
        """Say whose each of the rows' keys is. A GPU with a UUID keeps the index that it had first."""
        firsts = {
            code: (rows.codes == code).argmax() for code, cells in enumerate(rows.keys) if cells not in self._keys
        }
        for code in sorted(firsts, key=lambda code: (rows.times_s[firsts[code]], firsts[code])):
            key = self._layout.identify(rows.keys[code])
            if key.uuid:
                hardware, time_s = Identity(key.host, "", key.uuid).hardware, float(rows.times_s[firsts[code]])
                label, first_s = self._labels.setdefault(hardware, (key.label, time_s))
                # Two indices in one poll are two GPUs, whose serial number is that of their board or server.
                if label != key.label and self._layout.time and abs(time_s - first_s) < _REPEAT_S:
                    self._twins.add((hardware, key.label))
                key = replace(key, uuid="") if (hardware, key.label) in self._twins else replace(key, label=label)
            elif "uuid" in self._layout.keys.values():
                # A GPU that fails has an error in place of its UUID.
                alike = (each for cells, each in reversed(self._keys.items()) if replace(each, uuid="") == key)
                key = next(alike, key)
            self._keys[rows.keys[code]] = key
        return [self._keys[cells] for cells in rows.keys]

    def _parted(self, rows: Rows) -> Iterator[_Batch]:
        layout, period, keys, codes = self._layout, self._layout.period, self._identified(rows), rows.codes
        if period:
            self._check_turns(rows, period)
            keys = [replace(key, label=f"GPU {number}") for key in keys for number in range(period)]
            codes = codes.astype(np.int64) * period + (self._rows + np.arange(len(codes))) % period
        # Cells that are spelled differently may give the same key.
        firsts: dict[tuple[RowKey, str], int] = {}
        merged = np.array([firsts.setdefault((key, key.slice), code) for code, key in enumerate(keys)], np.int64)
        codes = merged[codes] if len(firsts) < len(keys) else codes
        # Prometheus gives a GPU a series for each pod and index, in the order of their labels.
        is_shuffled = len(firsts) < len(keys) and "series" in layout.keys.values()
        ordered: list[NDArray[Any]] = [rows.times_s, rows.samples, rows.lines]
        ends = [0, len(codes)]
        if len(firsts) > 1 or is_shuffled:
            order = np.lexsort([*[rows.times_s] * is_shuffled, codes.astype(np.min_scalar_type(len(keys)))])
            ordered = [part.take(order, axis=0) for part in ordered]
            ends = [0, *np.bincount(codes, minlength=len(keys)).cumsum().tolist()]
        for (key, _), code in firsts.items():
            times_s, samples, lines = (part[ends[code] : ends[code + 1]] for part in ordered)
            for number, signal in enumerate(layout.signals if len(lines) else ()):
                cells = () if period else rows.keys[code]
                series = self._series.get((key, number)) or self._new(key, number, cells, float(times_s[0]))
                if not series.is_wanted:
                    continue
                values = self._merged(samples[:, signal.places], signal.channel.name)
                if len(lines[keep := series.own_rows(key, times_s, values)]):
                    series.first_s = series.first_s if series.last_s > -math.inf else float(times_s[keep][0])
                    series.key, series.last_s = key, float(times_s[keep][-1])
                    yield self._checked(series, times_s[keep], values[keep], lines[keep])

    def _merged(self, columns: Doubles, name: str) -> Doubles:
        """The columns of one GPU's slices or pods repeat its reading, or take turns."""
        values: Doubles = reduce(np.fmax, columns.T)
        if columns.shape[1] > 1 and np.count_nonzero(reduce(np.fmin, columns.T) < 0.9 * values) > 2 + len(values) / 5:
            cause = f"has several columns for {name!r:.80} with different readings"
            mend = "Export the series with their Hostname or UUID"
            raise InputError(self._path, f"{cause}, and no label that tells whose they are", mend)
        return values

    def _check_turns(self, rows: Rows, period: int) -> None:
        """One lost row gives each later one to the wrong GPU. The long step then comes a row early, and stays so."""
        times_s = np.concatenate([self._polled_s, rows.times_s])
        steps_s = np.diff(times_s[: len(times_s) - (len(times_s) - 1) % period]).reshape(-1, period)
        is_off = 4 * steps_s[:, -1] < steps_s.max(axis=1)
        is_early = is_off & (steps_s.argmax(axis=1) == period - 2)
        offs = np.cumsum(np.append(np.zeros(_RECENT_POLLS), is_off))
        is_lasting = 2 * (offs[_RECENT_POLLS:] - offs[:-_RECENT_POLLS]) > _RECENT_POLLS
        if (is_early[2:] & is_early[1:-1] & is_early[:-2]).any() or is_lasting.any():
            raise self._lost_turns()
        self._is_astray = bool(is_off[-4:].sum() > 2)
        self._polled_s = times_s[max(len(steps_s) - _RECENT_POLLS, 0) * period :]

    def _lost_turns(self) -> InputError:
        return InputError(self._path, f"{_UNNUMBERED}, and polls that lack rows hide which is whose", _ADD_INDEX)

    def _new(self, key: RowKey, number: int, cells: tuple[str, ...], first_s: float) -> LogSeries:
        if len(self._series) == MAX_DEVICES:
            raise InputError(self._path, f"names more than {MAX_DEVICES:,} GPUs", "Check its index column")
        layout, signal = self._layout, self._layout.signals[number]
        aliases = [cell for cell, role in zip(cells, layout.keys.values(), strict=True) if role in ("alias", "series")]
        labels = (key.label, gpu_label(key.label))
        titles = [host + label + uuid for host in ("", key.host) for label in labels for uuid in ("", key.uuid)]
        titles += [key.host, key.uuid, key.quantity, naming.without_labels(key.quantity), *aliases]
        spellings = {*map(simplify, (*titles, *(f"{key.quantity} of {title}" for title in titles)))}
        time, wanted = layout.time, layout.wanted
        is_wanted = wanted is None or not spellings.isdisjoint(map(simplify, (wanted, gpu_label(wanted))))
        collector = Collector(self._path, is_timed=bool(time), is_clock=bool(time and (time.epoch or not time.scale)))
        is_read = is_wanted and signal.places.stop > 0
        return self._series.setdefault((key, number), LogSeries(key, signal, collector, first_s, is_wanted=is_read))

    def _checked(self, series: LogSeries, times_s: Doubles, samples: Doubles, lines: NDArray[np.int64]) -> _Batch:
        """Scale the samples, mark as invalid those that cannot be readings, and place a LeCroy sequence's segments."""
        unit, header = series.channel.unit, self._parser.header
        if not series.signal.channel.unit.symbol and unit.scale != 1:
            samples *= unit.scale
        no_value = _NO_VALUE * min(unit.scale, 1)
        if not -no_value < samples.min() <= samples.max() < no_value:
            samples[(np.abs(samples) >= no_value) & np.isfinite(samples)] = np.nan
        is_new = not series.valid and not self._own
        if is_new and naming.is_metered(series.channel, self._options, self._facts.rate_hz, times_s):
            series.sieve = Sieve(series.channel, samples[:SAMPLE_ROWS])
        valid, wrong = series.sieve.sift(samples) if series.sieve else (samples, [])
        if wrong:
            series.impossible.add(int(lines[wrong[0]]), f"{samples[wrong[0]]:g} {unit.symbol}", len(wrong))
        series.valid += len(valid) - int(np.count_nonzero(np.isnan(valid)))
        if header.segment_rows:
            segments = (series.count + np.arange(len(samples))) // header.segment_rows
            times_s = times_s + np.take(header.triggers_s, segments, mode="clip")
        series.count += len(samples)
        return series, times_s, np.asarray(valid, np.float64), lines


def read_text(path: Path, options: ReadOptions, alone: bool, chunks: Chunks | None = None) -> list[Trace]:
    """Open the devices in the order of their indices, or those that `options.channel` names, or the first `alone`.

    `chunks` gives whole lines in place of the file's own. A column with times of its own takes one more pass.
    """
    parse = partial(_parsed, path, chunks or partial(text_chunks, path), alone)
    first = parse(options)
    logs = [first, *map(parse, first.apart())]
    found = sorted(((log, each) for log in logs for each in log.chosen()), key=lambda pair: pair[1].channel.order)
    return [_described(log, series, logs, is_whole=True)[0] for log, series in found]


def _described(log: TextLog, series: LogSeries, logs: list[TextLog], *, is_whole: bool) -> tuple[Trace, Timebase]:
    """Describe a series of one of the `logs` of a file, which has one for each of its time columns."""
    trace, timebase = log.describe(series)
    if logs[1:]:
        first_s = min(each.start_s(other) for each in logs for other in each.chosen())
        trace = replace(trace, offset_s=log.start_s(series) - first_s)
    return trace.noting(*log.remarks(series, is_whole=is_whole, is_all=len(logs) > 1)), timebase


def _parsed(path: Path, source: Chunks, alone: bool, options: ReadOptions) -> TextLog:
    remarks: list[str | Note] = []
    with closing(source(remarks)) as chunks:
        log = TextLog(path, chunks, options, remarks, every=not alone)
        for series, times_s, samples, lines in chain.from_iterable(log.read()):
            series.collector.add(times_s, samples, lines)
    log.check()
    return log


@dataclass
class _Followed:
    """A device whose rate is settled, and the kinds and times of the notes that it has had."""

    trace: Trace
    segmenter: Segmenter
    options: ReadOptions
    told: set[tuple[str, float | None, tuple[str, ...]]]
    is_past: bool = False

    def send(self, blocks: Iterable[Block], remarks: Iterable[str | Note] = ()) -> DeviceStream:
        for note in remarks:
            if isinstance(note, Note) and (identity := (note.kind, note.start_s, note.devices)) not in self.told:
                self.told.add(identity)
                if note not in self.trace.notes:
                    yield self.trace, note
        for block in blocks:
            self.is_past = self.trace.is_past(block)
            if part := self.trace.within(block):
                yield self.trace, calibrated(part, self.options)


def follow_text(path: Path, pieces: Iterator[bytes], options: ReadOptions, stop: threading.Event) -> DeviceStream:
    """Stream every device of a text that still grows, each from the moment that its rate is settled."""
    remarks: list[str | Note] = []
    # At a stop, a line that is still being written is neither a sample nor a cut.
    chunks = (chunk for chunk in whole_lines(path, pieces, remarks) if chunk.endswith(b"\n") or not stop.is_set())
    start = partial(TextLog, path, remarks=remarks, every=True, first_lines=_FIRST_ROWS)
    copies = list(tee(chunks))
    logs = [start(copies.pop(), options)]
    apart = logs[0].apart()
    logs += map(start, tee(copies.pop(), len(apart)), apart)
    followed: dict[LogSeries, _Followed] = {}
    for stretch in chain(zip_longest(*(log.read() for log in logs), fillvalue=list[_Batch]()), [None]):
        is_end, is_whole = stretch is None, stretch is None and not stop.is_set()
        for series, times_s, samples, lines in chain.from_iterable(stretch or ()):
            if device := followed.get(series):
                rows = series.collector.elapsed(times_s, lines), samples
                rows = series.hold.thin(*rows) if series.hold else rows
                yield from device.send(device.segmenter.feed(*rows) if len(rows[1]) else ())
            else:
                series.collector.add(times_s, samples, lines)
        chosen = [(log, series) for log in logs for series in log.chosen()]
        for log in logs:
            if is_end or (not followed and any(series.count >= _FIRST_ROWS for series in log.chosen())):
                log.check(is_whole=is_end)
        for log, series in chosen:
            if series not in followed and (is_end or _is_settled(series)):
                trace, timebase = _described(log, series, logs, is_whole=is_whole)
                followed[series] = _Followed(with_options(trace, options), timebase.segmenter(), options, set())
                yield from followed[series].send(timebase.replay(followed[series].segmenter))
            if device := followed.get(series):
                found = log.remarks(series, is_whole=is_whole, is_all=len(logs) > 1)
                yield from device.send(device.segmenter.feed() if is_end else (), found)
        if followed and all(series in followed and followed[series].is_past for _, series in chosen):
            return


def _is_settled(series: LogSeries) -> bool:
    """Say whether a series that is followed has enough rows to show its rate."""
    is_fast = series.collector.is_timed and series.count > _FAST_HZ * (series.last_s - series.first_s)
    return series.count >= (_FIRST_FAST_ROWS if is_fast else _FIRST_ROWS) and not may_be_held(series.collector)
