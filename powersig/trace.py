"""The core types: a recording as a stream of blocks, and the choices made when opening one.

This module imports no scientific library, so that the command line can use it and still start at once.
"""

from __future__ import annotations

import heapq
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeAlias, get_args, runtime_checkable
from zoneinfo import ZoneInfo

from powersig.errors import InputError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike, NDArray

    Floats: TypeAlias = NDArray[np.floating[Any]]
else:

    @runtime_checkable
    class Floats(Protocol):
        """Stands for an array without importing NumPy, so that stored JSON can be checked against a field's type."""

        def __array__(self): ...


Sensor = Literal["probe", "meter"]
Coupling = Literal["auto", "ac", "dc"]
Evidence = Literal["measured", "simulated", "mixed"]
NoteKind = Literal["cut-short", "lost-samples", "left-out", "trimmed", "repeated-hour", "clock-stepped", "unknown-zone"]

LABELS = ("training", "inference", "non-ai")
INCONCLUSIVE = "inconclusive"

# The paper's slowest rate that kept its accuracy is 38 kS/s. Instrument rates are not round, hence the margin.
PROBE_MIN_RATE_HZ = 37_500.0
# No instrument is slower or faster.
RATES_HZ = (1e-6, 1e13)


@dataclass(frozen=True)
class ReadOptions:
    """What the user says about a recording. None leaves the choice to the file.

    Parameters
    ----------
    rate_hz : float
        The sample rate, if the file has none.
    channel : str
        A column's or an array's name, or a GPU's index or UUID.
    sensor : {probe, meter}
        Default: by rate and unit.
    start_s, end_s : float
        Read only a stretch. Both its ends count from the first sample.
    coupling : {auto, ac, dc}
        A DC-coupled probe is high-passed.
    dtype : str
        The type of a file of bare samples, as NumPy spells it: int16, float32, >i2.
    timezone : str
        The IANA zone of time stamps that name none, as Europe/Berlin.
        A zone that the file gives for them goes first, unless this is empty text.
    gpus : int
        How many GPUs take turns in the rows of a text log that has no index.
    scale, offset : float
        Calibrate a sensor: reading * scale + offset is watts, or a probe's amperes.

    Examples
    --------
    >>> ReadOptions(channel="GPU 1", timezone="Europe/Berlin").channel
    'GPU 1'
    """

    rate_hz: float | None = None
    channel: str | None = None
    sensor: Sensor | None = None
    start_s: float | None = None
    end_s: float | None = None
    coupling: Coupling = "auto"
    dtype: str | None = None
    timezone: str | None = None
    gpus: int | None = None
    scale: float | None = None
    offset: float | None = None

    def __post_init__(self) -> None:
        if self.gpus is not None and self.gpus not in range(1, 1025):
            raise InputError("--gpus", f"{self.gpus} is not a number of GPUs", "Give a whole number from 1 to 1024")
        if self.scale is not None and not 0 < abs(self.scale) < math.inf:
            raise InputError("--scale", f"{self.scale:g} is not a scale", "Give the watts for each count")
        if self.offset is not None and not math.isfinite(self.offset):
            raise InputError("--offset", f"{self.offset:g} is not an offset", "Give the watts at a reading of 0")
        if self.rate_hz is not None and not RATES_HZ[0] <= self.rate_hz <= RATES_HZ[1]:
            mend = "Give samples per second, from 1e-6 to 1e13"
            raise InputError("--rate", f"{self.rate_hz:g} is not a sample rate", mend)
        if self.start_s is not None and not 0 <= self.start_s < math.inf:
            raise InputError("--start", f"{self.start_s:g} is not a time", "Give seconds from the first sample")
        if self.end_s is not None and not self.end_s > (self.start_s or 0):
            raise InputError("--end", f"{self.end_s:g} s is not after the start", "Give seconds from the first sample")
        if self.sensor not in (None, *get_args(Sensor)):
            raise InputError("--sensor", f"{self.sensor!r} is not a sensor kind", "Choose probe or meter")
        if self.coupling not in get_args(Coupling):
            raise InputError("--coupling", f"{self.coupling!r} is not a coupling", "Choose auto, ac or dc")
        try:
            ZoneInfo(self.timezone or "UTC")
        except (LookupError, OSError, ValueError) as error:
            mend = "Give an IANA name, such as Europe/Berlin or UTC"
            raise InputError("--timezone", f"{self.timezone!r} is not a time zone", mend) from error


@dataclass(frozen=True)
class Block:
    """Consecutive samples with no gap among them. Never empty, and never changed once it is handed on.

    `samples` is float16, float32 or float64, in the trace's unit. NaN marks an invalid sample and an infinity one
    that was over range. Times count from the recording's first sample. `segment` rises by one after each gap.
    `times_s` is given only where the spacing is uneven, as in a polled log.
    """

    samples: Floats
    start_s: float
    segment: int = 0
    times_s: Floats | None = None

    def times(self, rate_hz: float) -> Floats:
        """Each sample's time in seconds: its own, or else its place at the rate."""
        import numpy as np

        return self.start_s + np.arange(len(self.samples)) / rate_hz if self.times_s is None else self.times_s

    def part(self, first: int, stop: int, rate_hz: float) -> Block:
        """The samples from one number up to another."""
        times_s = None if self.times_s is None else self.times_s[first:stop]
        start_s = self.start_s + first / rate_hz if times_s is None else float(times_s[0])
        return Block(self.samples[first:stop], start_s, self.segment, times_s)


@dataclass(frozen=True)
class Note:
    """Something that limits what a trace can show. Audits read the `kind`, and people the `detail`.

    Parameters
    ----------
    kind : str
        ``cut-short``: the source's own structure shows that its end is missing.
        ``lost-samples``: samples are missing, and no gap shows where.
        ``left-out``: the source also holds the `devices`, which were not opened.
        ``trimmed``: this was made from a stretch of a longer recording.
        ``repeated-hour``: it begins in the hour that daylight saving repeats, and its dates may be an hour off.
        ``clock-stepped``: the stamps ran backwards at `start_s`. Time goes on from there, so later dates are off.
        ``unknown-zone``: the stamps have an abbreviation such as CST, which does not tell their zone.

    Examples
    --------
    >>> trace_from_array([310, 305], rate_hz=1).noting(Note("cut-short", "the logger died")).warnings
    ('the logger died',)
    """

    kind: NoteKind
    detail: str
    start_s: float | None = None
    devices: tuple[str, ...] = ()


class Identity(NamedTuple):
    """Whose readings a series holds, as far as its source says. `uuid` may be a PCI address, and outranks the index."""

    host: str = ""
    gpu: str = ""
    uuid: str = ""

    @property
    def hardware(self) -> Identity:
        """What stays the same when GPUs are numbered anew. A PCI address holds only within its host."""
        return Identity(self.host * (":" in self.uuid), "", self.uuid.casefold()) if self.uuid else self


def name_devices(identities: Sequence[Identity]) -> dict[Identity, str]:
    """Name the devices of a log, or of an audit's logs, given in the order of their appearance.

    A GPU keeps the first index that it had, with its host if there are several. One that takes over another's index
    has its UUID added.
    """
    firsts: dict[Identity, Identity] = {}
    for each in sorted(identities, key=lambda each: each.gpu == each.uuid):
        firsts.setdefault(each.hardware, each)
    has_hosts = len({each.host for each in firsts.values()} - {""}) > 1
    names, holders = dict[Identity, str](), dict[str, str]()
    for hardware, (host, gpu, uuid) in firsts.items():
        name = f"{host} {gpu}".strip() if has_hosts else gpu
        names[hardware] = f"{name} ({uuid})" if uuid and holders.setdefault(name, uuid) != uuid else name
    return {each: names[each.hardware] for each in identities}


@dataclass(frozen=True)
class Trace:
    """One channel of a recording. It holds no samples: `blocks` streams them, as often as it is called.

    Parameters
    ----------
    read : callable
        ``read(start_s)`` yields the blocks in order. It may skip those that end before `start_s`, and need not.
    origin : str
        What a file that powersig wrote was made from. Empty for any other.
    started : str or None
        The first sample's time in ISO 8601, where the source tells it. It has no offset if its zone is unknown.
    stamped : tuple of str
        Where the stamps do not settle `started`, each time that they can mean, less the year or date that they lack,
        and after a space any zone: ``-01-07T08:00:00 Europe/Berlin``.
    zone_said : str
        The source's own word on the zone of stamps that name none, as in its header.
    device, offset_s : str, float
        The GPU or probe, such as ``GPU 3``, where the source names it, and how long after the source's first sample
        its own first came.
    identity : Identity or None
        The host, index and UUID from which `device` was made. `channel` says what was measured.
    hardware : tuple of str
        The models of GPU that the source names, such as ``NVIDIA H100 80GB HBM3``.
    rate_doubt : {unit, stamps} or None
        Why `rate_hz` is a guess: the times state no unit, or the stamps may be those of several GPUs.
    warnings, notes : tuple
        Warnings are for people, and notes are those that limit a verdict.

    Examples
    --------
    >>> trace_from_array([310, 305, 320], rate_hz=2).times_s().tolist()
    [0.0, 0.5, 1.0]
    """

    source: str
    format: str
    rate_hz: float
    read: Callable[[float], Iterable[Block]]
    unit: str = ""
    channel: str = ""
    channels: tuple[str, ...] = ()
    sensor: Sensor = "probe"
    coupling: Coupling = "auto"
    evidence: Evidence = "measured"
    start_s: float = 0.0
    end_s: float = math.inf
    warnings: tuple[str, ...] = ()
    origin: str = ""
    started: str | None = None
    notes: tuple[Note, ...] = ()
    device: str = ""
    offset_s: float = 0.0
    identity: Identity | None = None
    stamped: tuple[str, ...] = ()
    zone_said: str = ""
    hardware: tuple[str, ...] = ()
    rate_doubt: Literal["unit", "stamps"] | None = None

    def noting(self, *remarks: str | Note) -> Trace:
        """The same trace with more warnings and notes. A note's detail is a warning too."""
        texts = (each.detail if isinstance(each, Note) else each for each in remarks)
        notes = (each for each in remarks if isinstance(each, Note))
        return replace(self, warnings=(*self.warnings, *texts), notes=(*self.notes, *notes))

    def notes_within(self, reached_s: float) -> tuple[Note, ...]:
        """The notes on what was read up to a time. A missing end is nothing to a stretch that was to end before it."""
        return tuple(note for note in self.notes if note.kind != "cut-short" or reached_s < self.end_s)

    def blocks(self) -> Iterator[Block]:
        """Stream the samples whose time lies in [start_s, end_s)."""
        for block in self.read(self.start_s):
            if part := self.within(block):
                yield part
            if self.is_past(block):
                return

    def samples(self) -> Floats:
        """All the samples in one array, in memory. Gaps do not show in it, and do in `times_s`."""
        import numpy as np

        values = np.concatenate([block.samples for block in self.blocks()] or [np.empty(0)])
        return values.astype(np.result_type(values, np.float32), copy=False)  # sums overflow in float16

    def times_s(self) -> Floats:
        """The time of each of `samples`, from the source's first."""
        import numpy as np

        return np.concatenate([each.times(self.rate_hz) for each in self.blocks()] or [np.empty(0)])

    def within(self, block: Block) -> Block | None:
        """The part of a block that lies in [start_s, end_s)."""
        first, stop = self._index(block, self.start_s), self._index(block, self.end_s)
        if stop - first == len(block.samples):
            return block
        return block.part(first, stop, self.rate_hz) if first < stop else None

    def is_past(self, block: Block) -> bool:
        """Whether a block reaches `end_s`."""
        return self._index(block, self.end_s) < len(block.samples)

    def end_of(self, block: Block) -> float:
        """The time at which the sample after a block is due."""
        if block.times_s is None:
            return block.start_s + len(block.samples) / self.rate_hz
        return float(block.times_s[-1]) + 1 / self.rate_hz

    def _index(self, block: Block, time_s: float) -> int:
        """Count the block's samples that come before a time."""
        if block.times_s is not None:
            return int(block.times_s.searchsorted(time_s))
        # The margin keeps a sample that falls exactly on the time from being lost to rounding.
        position = (time_s - block.start_s) * self.rate_hz - 1e-4
        return math.ceil(min(max(position, 0), len(block.samples)))


DeviceStream: TypeAlias = Iterator[tuple[Trace, Block | Note]]
"""All devices of a source that can be read only once, as their samples arrive.

A trace here only describes its device, and is the same object each time; nothing calls its `read`. Blocks are already
cut to its stretch. A note that was not known when the device first appeared comes as an item of its own.
"""


def interleave(traces: Sequence[Trace]) -> DeviceStream:
    """Stream some traces abreast."""
    streams = (zip(repeat(trace), trace.blocks()) for trace in traces)
    return heapq.merge(*streams, key=lambda item: item[0].offset_s + item[1].start_s)


def trace_from_array(
    samples: ArrayLike, *, rate_hz: float, sensor: Sensor | None = None, unit: str = "", source: str = "array"
) -> Trace:
    """Make a trace of evenly spaced samples that are already in memory.

    Parameters
    ----------
    samples : array_like
        One row of real numbers. Those that are masked count as invalid.
    rate_hz : float
        Samples per second.
    sensor, unit, source : str, optional
        ``probe`` or ``meter``, by default as rate and unit suggest; a unit such as ``W``; and a name for messages.

    Returns
    -------
    Trace

    Examples
    --------
    >>> trace_from_array([310, 305, 320], rate_hz=1, unit="W").sensor
    'meter'
    """
    import numpy as np

    if not isinstance(rate_hz, Real):
        raise InputError("rate_hz", f"{rate_hz!r} is not a number", "Give the samples per second")
    ReadOptions(rate_hz=rate_hz, sensor=sensor)  # checks both
    array = np.asarray(samples)
    if array.ndim != 1 or array.size == 0 or array.dtype.kind not in "fiu":
        raise InputError(source, f"has shape {array.shape} and type {array.dtype}", "Give one row of real numbers")
    if array.dtype not in (np.float16, np.float32, np.float64):
        array = array.astype(np.float64)
    if isinstance(samples, np.ma.MaskedArray):
        array = np.where(samples.mask, np.nan, array)

    def read(start_s: float) -> Iterator[Block]:
        for first in range(0, len(array), 1 << 18):
            yield Block(array[first : first + (1 << 18)], first / rate_hz)

    return Trace(source, "array", rate_hz, read, unit=unit, sensor=sensor or infer_sensor(rate_hz, unit))


def device_name(text: str) -> str:
    """Spell a GPU's index as traces do, however it was typed. Any other name stays as it is."""
    match = re.fullmatch(r"(?:gpu)?[\s_:-]*(\d{1,4})(?:[.,]0+)?", text.strip(), re.IGNORECASE)
    return f"GPU {int(match[1])}" if match else text.strip()


def infer_sensor(rate_hz: float, unit: str) -> Sensor:
    """Name the likely sensor. Slow volts or amperes are a probe sampled too slowly, not a meter."""
    return "probe" if rate_hz >= PROBE_MIN_RATE_HZ or unit in ("V", "A") else "meter"


def combine_evidence(parts: Iterable[Evidence]) -> Evidence:
    """Say what a figure rests on, given what its parts rest on."""
    kinds = set(parts)
    return kinds.pop() if len(kinds) == 1 else "mixed"


def format_rate(rate_hz: float) -> str:
    """Write a sample rate for a person: 9.766 MS/s."""
    for scale, prefix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if rate_hz >= scale:
            return f"{rate_hz / scale:.4g} {prefix}S/s"
    return f"{rate_hz:.4g} S/s"
