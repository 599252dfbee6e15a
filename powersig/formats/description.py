"""The versioned description that powersig stores with every recording it writes, and the trace that it restores."""

import json
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from datetime import datetime
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, TypeVar
from urllib.parse import quote, unquote_to_bytes

import msgspec
import numpy as np

from powersig.errors import InputError
from powersig.formats.channels import Channel, choose_channels
from powersig.formats.facts import count_warnings, parse_unit, settle_rate
from powersig.formats.files import MAX_METADATA_BYTES, damaged, excerpt
from powersig.formats.migrations import migrate_description
from powersig.formats.streams import Reader, as_floats, even_blocks
from powersig.trace import Block, Coupling, Evidence, Note, ReadOptions, Sensor, Trace

FORMAT = "powersig-trace"
VERSION = 2
# Where each format keeps it: a member of .npz, a chunk of WAV, and comment lines of CSV.
DESCRIPTION_MEMBER, DESCRIPTION_CHUNK, MARK = "powersig.json", b"psig", f"# {FORMAT} "
_T = TypeVar("_T")
_Positive = Annotated[float, msgspec.Meta(gt=0, le=sys.float_info.max)]
_LINE_CHARACTERS = 30_000  # a spreadsheet's cell holds 32,767
_LINE = re.compile(rf'"?{MARK}([\w%.~{{}}:\[\]-]+)')


@dataclass(frozen=True, kw_only=True)
class About:
    """The fields of a trace that every stored form of it keeps. On their own they open a .psrec file."""

    format: ClassVar[str] = "powersig-recording"
    rate_hz: _Positive
    unit: str
    channel: str
    sensor: Sensor
    coupling: Coupling
    evidence: Evidence
    origin: str
    warnings: tuple[str, ...]
    notes: tuple[Note, ...]
    started: str | None = None
    device: str = ""

    @classmethod
    def of(cls, trace: Trace, **more: Any) -> Self:
        stated: dict[str, Any] = {**_shared(trace), "rate_hz": float(trace.rate_hz), **more}
        return cls(**stated)

    @classmethod
    def parse(cls, path: Path, stored: bytes | dict[str, Any]) -> Self:
        """Check the JSON that a file holds, which may be damaged, or from an earlier or a newer powersig."""
        document = migrate_description(load_json(path, stored) if isinstance(stored, bytes) else stored)
        version = document.get("version")
        if isinstance(version, int) and version > VERSION:
            cause = f"was written by a newer powersig ({cls.format} version {version}; this one reads up to {VERSION})"
            raise InputError(path, cause, "Upgrade powersig")
        if document.get("format") != cls.format or version not in (1, 2) or "notes" not in document:
            raise damaged(path, "has a damaged powersig description")
        return checked(path, document, cls)

    def __post_init__(self) -> None:
        if self.started is not None:
            datetime.fromisoformat(self.started)

    def to_json(self, **more: Any) -> bytes:
        """Serialise. Only a file with notes needs version 2, which a powersig that would lose them refuses."""
        return json.dumps({"format": self.format, "version": 2 if self.notes else 1, **asdict(self), **more}).encode()

    def trace(self, path: Path, kind: str, options: ReadOptions, read: Callable[[float], Iterable[Block]]) -> Trace:
        if options.channel not in (None, self.device):
            choose_channels(path, [Channel(self.channel)], options.channel)
        _, remarks = settle_rate(path, found_hz=self.rate_hz, given_hz=options.rate_hz)
        return Trace(str(path), kind, read=read, channels=(self.channel,), **_shared(self)).noting(*remarks)


def _shared(holder: Trace | About) -> dict[str, Any]:
    return {field.name: getattr(holder, field.name) for field in fields(About)}


@dataclass(frozen=True, kw_only=True)
class Description(About):
    """Everything about a whole trace but its samples. `segments` holds each one's first index and start time.

    `scale` turns stored values into the unit. `head_crc32` ties a sidecar to the start of its file.
    """

    format: ClassVar[str] = FORMAT
    samples: int
    segments: tuple[tuple[int, float], ...]
    uneven: bool
    scale: _Positive = 1.0
    head_crc32: int | None = None


def load_json(path: Path, content: bytes | None = None) -> dict[str, Any]:
    """Parse a JSON object of bounded size, from `content` or else from the file."""
    if content is None:
        with path.open("rb") as stream:
            content = stream.read(min(path.stat().st_size, MAX_METADATA_BYTES) + 1)
    if len(content) > MAX_METADATA_BYTES:
        raise damaged(path, f"has more than {MAX_METADATA_BYTES >> 20} MB of metadata")
    try:
        # Not msgspec's parser, which refuses the NaN that Python programs write.
        return checked(path, json.loads(content), dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise damaged(path, "has metadata that is not valid JSON") from error


def checked(path: Path, value: Any, kind: type[_T]) -> _T:
    """Build a value of a type from a file's JSON values, or say where they do not fit it."""
    try:
        return msgspec.convert(value, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise damaged(path, f"has damaged metadata ({excerpt(str(error), 120)})") from error


def described_trace(
    path: Path,
    kind: str,
    own: Description,
    options: ReadOptions,
    *,
    length: int | None,
    samples: Reader,
    times: Reader | None,
) -> Trace:
    """Make the trace of a file that powersig wrote. `times` must come in the same pieces as `samples`.

    Without a `length`, the caller checks that all samples are there.
    """
    is_ordered = all(a[0] < b[0] and a[1] <= b[1] < math.inf for a, b in pairwise(own.segments))
    if own.segments[:1] != ((0, 0.0),) or not is_ordered or (own.uneven and times is None):
        raise damaged(path, "has damaged or lost times")
    floats: Reader = lambda first: (as_floats(values, own.scale) for values in samples(first))  # noqa: E731
    read = partial(even_blocks, floats, own.rate_hz, own.segments)
    if own.uneven and times is not None:
        read = partial(_timed_blocks, path, floats, times, own)
    lacking = () if length is None else count_warnings(stated=own.samples, found=length)
    return own.trace(path, kind, options, read).noting(*lacking)


def _timed_blocks(path: Path, samples: Reader, times: Reader, description: Description, _: float) -> Iterator[Block]:
    values, stamps = (even_blocks(read, description.rate_hz, description.segments, -1) for read in (samples, times))
    last_s = 0.0
    for block, stamped in zip(values, stamps, strict=False):
        times_s = stamped.samples
        is_ordered = last_s <= times_s[0] and (times_s[1:] >= times_s[:-1]).all() and np.isfinite(times_s[-1])
        if not is_ordered or len(times_s) != len(block.samples):
            raise damaged(path, "has damaged time stamps")
        last_s = float(times_s[-1])
        yield Block(block.samples, float(times_s[0]), block.segment, times_s)


def header_lines(description: Description) -> list[str]:
    """Write the lines above the samples of a CSV file. The first and last let other programs read it too.

    The JSON is percent-encoded, so that it has no separator, quote or formula in it and survives a spreadsheet.
    """
    encoded = quote(description.to_json(), safe="{}:[]")
    pieces = [encoded[start : start + _LINE_CHARACTERS] for start in range(0, len(encoded), _LINE_CHARACTERS)]
    unit = parse_unit(description.unit)
    name = f"value [{description.unit}]" if unit and unit.scale == 1 and unit.symbol in ("V", "A", "W") else "value"
    return [f"# sample rate: {description.rate_hz!r} Hz", *(MARK + piece for piece in pieces), f"time_s,{name}"]


def find_description(path: Path, lines: Sequence[str]) -> Description | None:
    """Read the description from the lines above the samples. None if powersig did not write the file."""
    encoded = "".join(match[1] for line in lines if (match := _LINE.match(line)))
    return Description.parse(path, unquote_to_bytes(encoded)) if encoded else None
