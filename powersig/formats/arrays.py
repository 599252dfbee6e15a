"""Make a trace from a container of named arrays: find the samples, the time axis and the rate among them."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from powersig.errors import InputError
from powersig.formats.channels import Channel, choose_channel, is_counter, is_device, is_time, unit_in_name
from powersig.formats.facts import Facts, count_warnings, gather_facts, settle_rate
from powersig.formats.faults import excerpt
from powersig.formats.stored import Reader, Stored, as_floats, even_blocks
from powersig.formats.timebase import Stamped, build_timeline, epoch_scale
from powersig.formats.units import Unit
from powersig.trace import Floats, ReadOptions, Trace, infer_sensor

MAX_LANES = 64


@dataclass(frozen=True)
class Array:
    """A named row of numbers. A sample is `value * scale + offset`. `pairs` are its own keys and values."""

    name: str
    length: int
    read: Reader
    pairs: tuple[tuple[str, str], ...] = ()
    scale: float = 1.0
    offset: float = 0.0
    lane: int | None = None

    @property
    def leaf(self) -> str:
        """The name without the groups that hold it."""
        return self.name.rpartition("/")[2]

    def head(self) -> NDArray[Any]:
        """Read the first values."""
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


def trace_from_arrays(
    path: Path,
    kind: str,
    arrays: Sequence[Array],
    options: ReadOptions,
    *,
    pairs: Iterable[tuple[str, str]] = (),
    warnings: tuple[str, ...] = (),
) -> Trace:
    """Choose among a file's arrays. Single numbers, and `pairs`, are searched for the rate and the unit."""
    scalars = [(array.leaf, str(array.head()[0].item())) for array in arrays if array.length == 1]
    vectors = [array for array in arrays if array.length > 1]
    axes = [array for array in vectors if _is_axis(array)]
    signals = [array for array in vectors if array not in axes and not _is_bookkeeping(path, array, vectors)]
    if not signals:
        raise InputError(path, "holds no array of samples", f"Save a vector of numbers, or up to {MAX_LANES} of them")
    if options.channel is None:
        # Short vectors beside long ones are settings, such as a range or a date.
        longest = max(array.length for array in signals)
        signals = [array for array in signals if array.length > min(16, longest // 4)]
    shared = [*pairs, *scalars]
    facts = [gather_facts([*array.pairs, *shared]) for array in signals]
    channels = [
        Channel(array.name, unit_in_name(array.leaf) or stated.unit or Unit())
        for array, stated in zip(signals, facts, strict=True)
    ]
    # Tektronix calls every array `data`, and names the channel beside it.
    if len(channels) == 1 and options.channel != channels[0].name:
        channels = [replace(channels[0], name=dict(shared).get("waveformSource") or channels[0].name)]
    index, notes = choose_channel(path, channels, options.channel)
    signal, unit, stated = signals[index], channels[index].unit, facts[index]
    warnings += notes + count_warnings(stated=stated.samples, found=signal.length)
    if stated.time_unit and stated.time_unit.symbol == "Hz":
        raise InputError(path, "holds a spectrum, not samples in time", "Export the waveform instead")

    def samples(first: int) -> Iterator[Floats]:
        for values in signal.read(first):
            yield as_floats(values, signal.scale * unit.scale, signal.offset * unit.scale)

    if axis := _axis_of(signal, axes):
        rows = _stamped(axis, samples, stated)
        timeline = build_timeline(path, rows, stated_hz=stated.rate_hz, given_hz=options.rate_hz, place="sample")
        rate_hz, read, notes = timeline.rate_hz, timeline.read, timeline.warnings
        if axis.lane is not None:
            notes += ("the first column rises steadily, so it is read as time in seconds",)
    else:
        rate_hz, notes = settle_rate(path, found_hz=stated.rate_hz, given_hz=options.rate_hz)
        read = partial(even_blocks, samples, rate_hz, [(0, 0.0)])
    # Only oscilloscopes name their interval so, and PicoScope stores no unit that would show it.
    is_scope = any(name == "Tinterval" for name, _ in scalars)
    return Trace(
        str(path),
        kind,
        rate_hz,
        read,
        unit=unit.symbol,
        channel=channels[index].name,
        channels=tuple(channel.name for channel in channels),
        sensor="probe" if is_scope else infer_sensor(rate_hz, unit.symbol),
        warnings=warnings + notes,
    )


def _is_axis(array: Array) -> bool:
    if array.lane is None and array.leaf.lower() != "x":
        return is_time(array.leaf)
    if array.lane:
        return False
    head = array.head()
    return len(head) > 3 and bool((head[1:] > head[:-1]).all()) and not _counts_rows(head)


def _counts_rows(values: NDArray[Any]) -> bool:
    return bool(values[0] in (0, 1) and np.array_equal(values, int(values[0]) + np.arange(len(values))))


def _is_bookkeeping(path: Path, array: Array, vectors: Sequence[Array]) -> bool:
    """Recognise row numbers and GPU numbers, which are not signals."""
    if sum(other.length == array.length for other in vectors) < 2:
        return False
    if (array.lane == 0 or (array.lane is None and is_counter(array.leaf))) and _counts_rows(array.head()):
        return True
    if not is_device(array.leaf) or (head := array.head()).dtype.kind == "f":
        return False
    if any((values != head[0]).any() for values in array.read(0)):
        cause = f"mixes the samples of several devices, as its array {excerpt(array.name)!r} shows"
        raise InputError(path, cause, "Save one array for each, or save the table as CSV or Parquet")
    return True


def _axis_of(signal: Array, axes: Sequence[Array]) -> Array | None:
    """Find the time axis of the same length, preferring one in the same group."""
    fitting = [axis for axis in axes if axis.length == signal.length]
    group = signal.name.rpartition("/")[0]
    return min(fitting, key=lambda axis: axis.name.rpartition("/")[0] != group, default=None)


def _stamped(axis: Array, samples: Reader, stated: Facts) -> Iterator[Stamped]:
    origin = axis.head()[0]
    unit = unit_in_name(axis.leaf) or gather_facts(axis.pairs).unit or stated.time_unit
    scale = axis.scale * (unit.scale if unit else epoch_scale(float(origin)) or 1.0)
    pieces, spare, position = iter(samples(0)), np.empty(0), 0
    for stamps in axis.read(0):
        with np.errstate(all="ignore"):
            while len(spare) < len(stamps) and (piece := next(pieces, None)) is not None:
                spare = np.concatenate([spare, piece])
            # Nanoseconds since 1970 have more digits than a float, so the origin goes first.
            wide = stamps.astype(np.float64 if stamps.dtype.kind == "f" else np.int64)
            times_s = (wide - origin.astype(wide.dtype)) * scale
        count = min(len(stamps), len(spare))
        yield Stamped(times_s[:count], spare[:count], np.arange(position + 1, position + count + 1))
        spare, position = spare[count:], position + count
