"""Make traces from a container of named arrays: find the samples, the time axis and the rate among them."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from powersig.errors import InputError
from powersig.formats import channels as naming
from powersig.formats.channels import IMPOSSIBLE, Sieve, is_metered
from powersig.formats.doubts import may_be_longer_unit, shares_stamps
from powersig.formats.facts import Facts, Unit, count_warnings, gather_facts, settle_rate
from powersig.formats.files import MAX_LANES, damaged, excerpt
from powersig.formats.held import meter_timebase
from powersig.formats.streams import BLOCK_SAMPLES, Collector, Reader, as_floats, epoch_scale, even_blocks
from powersig.trace import Floats, Note, ReadOptions, Trace, infer_sensor

Pairs = Sequence[tuple[str, str]]
# Unix times from 2001 to 2065. LabVIEW counts from 1904, so its times lie above these.
_DATED_S = (1e9, 3e9)


@dataclass(frozen=True)
class Stored:
    """`length` values from byte `offset` on. With `stride` channels interleaved, this is the one at `lane`."""

    path: Path
    offset: int
    dtype: np.dtype[Any]
    length: int
    stride: int = 1
    lane: int = 0
    opener: Callable[[], AbstractContextManager[Any]] | None = None

    def __call__(self, first: int) -> Iterator[NDArray[Any]]:
        # Not mmap: mapped pages count as the process's memory, and a file that shrinks would kill it.
        rows = BLOCK_SAMPLES if self.stride <= 8 else max(1, BLOCK_SAMPLES * 8 // self.stride)
        if self.dtype == np.float16 and self.stride == 1:
            rows *= 8  # these are filtered so quickly that the work around each block would show
        with self.opener() if self.opener else self.path.open("rb") as stream:
            stream.seek(self.offset + min(first, self.length) * self.stride * self.dtype.itemsize)
            for start in range(first, self.length, rows):
                values = np.empty(min(rows, self.length - start) * self.stride, self.dtype)
                if stream.readinto(values.view(np.uint8).data) != values.nbytes:
                    raise damaged(self.path, "is cut short")
                yield values if self.stride == 1 else values[self.lane :: self.stride].copy()


@dataclass(frozen=True)
class Array:
    """A named row of numbers. A sample is `value * scale + offset`. `pairs` are its own keys and values.

    `start_s` is its first sample's Unix time, if the file states one. Times are `is_local` if their zone is unknown.
    """

    name: str
    length: int
    read: Reader
    pairs: tuple[tuple[str, str], ...] = ()
    scale: float = 1.0
    offset: float = 0.0
    lane: int | None = None
    start_s: float = 0.0
    is_local: bool = False
    notes: tuple[Note, ...] = ()

    @property
    def leaf(self) -> str:
        """The name without the groups that hold it."""
        return self.name.rpartition("/")[2]

    def head(self) -> NDArray[Any]:
        return next(iter(self.read(0)))[:4096]


def split_lanes(name: str, shape: Sequence[int], reader: Callable[[int, int], Reader]) -> list[Array]:
    """Part a vector or matrix into channels along its shorter side. `reader(time_axis, lane)` streams one."""
    sides = [side for side in shape if side != 1]
    if len(sides) > 2 or 0 in sides or (len(sides) == 2 and min(sides) > MAX_LANES):
        return []
    length = max(shape, default=1)
    axis = list(shape).index(length) if shape else 0
    if len(sides) < 2:
        return [Array(name, length, reader(axis, 0))]
    return [Array(f"{name} {lane + 1}".strip(), length, reader(axis, lane), lane=lane) for lane in range(min(sides))]


def stored_arrays(name: str, shape: Sequence[int], whole: Stored, *, column_major: bool) -> list[Array]:
    """Part a matrix that is stored back to back into channels."""

    def reader(axis: int, lane: int) -> Reader:
        length = max(shape, default=1)
        stride = math.prod(shape[:axis] if column_major else shape[axis + 1 :])
        if stride > 1:
            return replace(whole, length=length, stride=stride, lane=lane)
        return replace(whole, length=length, offset=whole.offset + lane * length * whole.dtype.itemsize)

    return split_lanes(name, shape, reader)


def traces_from_arrays(
    path: Path, kind: str, arrays: Sequence[Array], options: ReadOptions, alone: bool, pairs: Pairs = ()
) -> list[Trace]:
    """Open the arrays that tie for best, or the first `alone`. Single numbers and `pairs` may give rate and unit."""
    shared = [*pairs, *((array.leaf, str(array.head()[0].item())) for array in arrays if array.length == 1)]
    vectors = [array for array in arrays if array.length > 1]
    axes = [array for array in vectors if _is_axis(array)]
    signals = [array for array in vectors if array not in axes and not _is_bookkeeping(path, array, vectors, axes)]
    if not signals:
        raise InputError(path, "holds no array of samples", f"Save a vector of numbers, or up to {MAX_LANES} of them")
    if options.channel is None:
        # Short vectors beside long ones are settings, such as a range or a date.
        longest = max(array.length for array in signals)
        signals = [array for array in signals if array.length > min(16, longest // 4)]
    facts = [gather_facts([*array.pairs, *shared]) for array in signals]
    channels = [
        naming.Channel(array.name, naming.unit_in_name(array.leaf) or stated.unit or Unit())
        for array, stated in zip(signals, facts, strict=True)
    ]
    # Tektronix calls every array `data`, and names the channel beside it.
    if len(channels) == 1 and options.channel != channels[0].name:
        channels = [replace(channels[0], name=dict(shared).get("waveformSource") or channels[0].name)]
    chosen, remarks = naming.choose_channels(path, channels, options.channel)
    devices, titles, found = naming.device_names(channels), tuple(channel.name for channel in channels), []
    if alone:
        chosen, remarks = chosen[:1], (*remarks, *naming.left_out([devices[index] for index in chosen[1:]]))
    for index in chosen:
        trace = _timed(path, signals[index], channels[index], facts[index], axes, options).noting(*remarks)
        # Only oscilloscopes name their interval so, and PicoScope stores no unit that would show it.
        sensor = "probe" if kind == "wav" or "Tinterval" in dict(shared) else infer_sensor(trace.rate_hz, trace.unit)
        is_raw = sensor == "meter" and naming.is_counted(channels[index], as_floats(signals[index].head()))
        trace = replace(trace, format=kind, sensor=sensor, unit="counts" if is_raw else trace.unit)
        found.append(replace(trace, channel=titles[index], channels=titles, device=devices[index]))
    # A channel that has no date began with the first of those that have.
    first_s = min((trace.offset_s for trace in found if trace.started), default=min(each.offset_s for each in found))
    return [replace(trace, offset_s=max(trace.offset_s - first_s, 0.0)) for trace in found]


def _timed(
    path: Path, signal: Array, channel: naming.Channel, stated: Facts, axes: Sequence[Array], options: ReadOptions
) -> Trace:
    """Give a signal its rate and date. Its `offset_s` is the first sample's time on the file's own clock."""
    if stated.time_unit and stated.time_unit.symbol == "Hz":
        raise InputError(path, "holds a spectrum, not samples in time", "Export the waveform instead")

    unit, wrong = channel.unit, list[int]()
    scaled = partial(as_floats, scale=signal.scale * unit.scale, offset=signal.offset * unit.scale)
    # The time axis has the same length, and is best in the same group.
    fitting, group = [axis for axis in axes if axis.length == signal.length], signal.name.rpartition("/")[0]
    axis = min(fitting, key=lambda axis: axis.name.rpartition("/")[0] != group, default=None)
    stamps, scale, time_unit = axis.head() if axis else np.empty(0), 1.0, None
    if axis:
        time_unit = naming.unit_in_name(axis.leaf) or gather_facts(axis.pairs).unit or stated.time_unit
        scale = axis.scale * (time_unit.scale if time_unit else epoch_scale(float(stamps[0])) or 1.0)
    head = scaled(signal.head()) if is_metered(channel, options, stated.rate_hz, as_floats(stamps, scale)) else None

    def samples(first: int) -> Iterator[Floats]:
        sieve = None if head is None else Sieve(channel, head)
        for values in map(scaled, signal.read(first)):
            values, places = sieve.sift(values) if sieve and len(values) else (values, [])
            wrong.extend(first + place for place in places[: not wrong])
            first += len(values)
            yield values

    remarks: tuple[str | Note, ...]
    doubt: Literal["unit", "stamps"] | None = None
    if axis:
        start_s = float(stamps[0]) * scale
        collector = Collector(path, is_clock=_DATED_S[0] <= start_s < _DATED_S[1], place="sample")
        _collect(collector, axis, stamps[0], scale, samples(0))
        timebase, _ = meter_timebase(collector, unit.symbol, options, stated.rate_hz)
        rate_hz, read, remarks = timebase.rate_hz, timebase.read, (*timebase.warnings, *collector.notes)
        remarks += tuple(f"sample {place + 1:,} is the first that is {IMPOSSIBLE}" for place in wrong)
        remarks += ("the first column rises steadily, so it is read as time in seconds",) * (axis.lane is not None)
        if not math.isclose(stated.rate_hz or 0, rate_hz, rel_tol=0.05):
            is_bare = not (time_unit or collector.is_clock or naming.implies_seconds(axis.leaf)) and scale == 1
            doubt = "unit" if is_bare and may_be_longer_unit(1 / rate_hz) else None
            doubt = "stamps" if shares_stamps(collector) else doubt
    else:
        rate_hz, remarks = settle_rate(path, found_hz=stated.rate_hz, given_hz=options.rate_hz)
        read, start_s = partial(even_blocks, samples, rate_hz, [(0, 0.0)]), signal.start_s
    zone, is_dated = None if axis and axis.is_local else UTC, _DATED_S[0] <= start_s < _DATED_S[1]
    started = datetime.fromtimestamp(start_s, UTC).replace(tzinfo=zone).isoformat() if is_dated else None
    trace = Trace(str(path), "", rate_hz, read, unit.symbol, started=started, offset_s=start_s, zone_said=stated.zone)
    trace = replace(trace, rate_doubt=doubt)
    return trace.noting(*signal.notes, *count_warnings(stated=stated.samples, found=signal.length), *remarks)


def _is_axis(array: Array) -> bool:
    if array.lane is None and array.leaf.lower() != "x":
        return naming.is_time(array.leaf)
    if array.lane:
        return False
    head = array.head()
    return len(head) > 3 and bool((head[1:] > head[:-1]).all()) and not _counts_rows(head)


def _counts_rows(values: NDArray[Any]) -> bool:
    return bool(values[0] in (0, 1) and np.array_equal(values, int(values[0]) + np.arange(len(values))))


def _is_bookkeeping(path: Path, array: Array, vectors: Sequence[Array], axes: Sequence[Array]) -> bool:
    """Recognise row numbers and GPU numbers, which are not signals."""
    if sum(other.length == array.length for other in vectors) < 2:
        return False
    if (array.lane == 0 or (array.lane is None and naming.is_counter(array.leaf))) and _counts_rows(array.head()):
        return True
    if not (axes or naming.is_device(array.leaf)):
        return False
    head, clocks = array.head(), (axis.head() for axis in axes if axis.length == array.length)
    is_number = head.dtype.kind != "f" or set(head.tolist()) <= naming.GPU_NUMBERS
    if not ((naming.is_device(array.leaf) and is_number) or naming.takes_turns(head, clocks)):
        return False
    if any((values != head[0]).any() for values in array.read(0)):
        cause = f"mixes the samples of several devices, as its array {excerpt(array.name)!r} shows"
        raise InputError(path, cause, "Save one array for each, or save the table as CSV or Parquet")
    return True


@np.errstate(all="ignore")
def _collect(collector: Collector, axis: Array, origin: np.number[Any], scale: float, pieces: Iterator[Floats]) -> None:
    """Pair the stamps with the samples, which may come in pieces of other sizes."""
    spare = np.empty(0)
    for stamps in axis.read(0):
        while len(spare) < len(stamps) and (piece := next(pieces, None)) is not None:
            spare = np.concatenate([spare, piece])
        # Nanoseconds since 1970 have more digits than a float, so the origin goes first.
        wide = stamps[: len(spare)].astype(np.float64 if stamps.dtype.kind == "f" else np.int64)
        times_s = (wide - origin.astype(wide.dtype)).astype(np.float64) * scale
        collector.add(times_s, spare[: len(wide)], collector.count + 1 + np.arange(len(wide)))
        spare = spare[len(wide) :]
