"""The versioned description that powersig stores with every recording it writes."""

import json
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, get_args

import numpy as np

from powersig.errors import InputError
from powersig.formats.channels import Channel, choose_channel
from powersig.formats.facts import count_warnings, settle_rate
from powersig.formats.faults import damaged
from powersig.formats.limits import MAX_METADATA_BYTES
from powersig.formats.stored import Reader, even_blocks
from powersig.trace import Block, Coupling, Evidence, ReadOptions, Sensor, Trace

FORMAT = "powersig-trace"
VERSION = 1


@dataclass(frozen=True)
class Description:
    """Everything about a trace but its samples. `segments` holds each one's first index and start time.

    `scale` turns stored values into the unit. `head_crc32` ties a sidecar to the start of its file.
    """

    rate_hz: float
    samples: int
    unit: str
    channel: str
    sensor: Sensor
    coupling: Coupling
    evidence: Evidence
    origin: str
    warnings: tuple[str, ...]
    segments: tuple[tuple[int, float], ...]
    uneven: bool
    scale: float = 1.0
    head_crc32: int | None = None

    def to_json(self) -> bytes:
        """Serialise, with the format's name and version first."""
        return json.dumps({"format": FORMAT, "version": VERSION, **asdict(self)}).encode()


def load_json(path: Path, content: bytes | None = None) -> dict[str, Any]:
    """Parse a JSON object of bounded size, from `content` or else from the file."""
    if content is None:
        with path.open("rb") as stream:
            content = stream.read(min(path.stat().st_size, MAX_METADATA_BYTES) + 1)
    if len(content) > MAX_METADATA_BYTES:
        raise damaged(path, f"has more than {MAX_METADATA_BYTES >> 20} MB of metadata")
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise damaged(path, "has metadata that is not valid JSON") from error
    if not isinstance(document, dict):
        raise damaged(path, "has metadata that is not a JSON object")
    return document


def parse_description(path: Path, document: dict[str, Any]) -> Description:
    """Check a description, which may be damaged or from a newer powersig."""
    version = document.get("version")
    if isinstance(version, int) and version > VERSION:
        cause = f"was written by a newer powersig (trace version {version}; this one reads up to {VERSION})"
        raise InputError(path, cause, "Upgrade powersig")
    try:
        known = {field.name: document[field.name] for field in fields(Description) if field.name in document}
        known["segments"] = tuple((int(first), float(start_s)) for first, start_s in known["segments"])
        known["warnings"] = tuple(known["warnings"])
        found = Description(**known)
        is_sound = (
            document["format"] == FORMAT
            and version == VERSION
            and all(isinstance(text, str) for text in (found.unit, found.channel, found.origin, *found.warnings))
            and isinstance(found.samples, int)
            and all(0 < float(number) == number < math.inf for number in (found.rate_hz, found.scale))
            and found.sensor in get_args(Sensor)
            and found.coupling in get_args(Coupling)
            and found.evidence in get_args(Evidence)
            and found.segments[0] == (0, 0.0)
            and all(a[0] < b[0] and a[1] <= b[1] < math.inf for a, b in pairwise(found.segments))
        )
    except (KeyError, IndexError, TypeError, ValueError, OverflowError):
        is_sound = False
    if not is_sound:
        raise damaged(path, "has a damaged powersig description")
    return found


def described_trace(
    path: Path,
    kind: str,
    description: Description,
    options: ReadOptions,
    *,
    length: int,
    samples: Reader,
    times: Reader | None = None,
) -> Trace:
    """Make the trace of a file that powersig wrote. `times` must come in the same pieces as `samples`."""
    if description.uneven and times is None:
        raise damaged(path, "has lost its time stamps")
    choose_channel(path, [Channel(description.channel)], options.channel or description.channel)
    rate_hz, notes = settle_rate(path, found_hz=description.rate_hz, given_hz=options.rate_hz)
    read = partial(even_blocks, samples, rate_hz, description.segments)
    if description.uneven and times is not None:
        read = partial(_timed_blocks, path, samples, times, description)
    return Trace(
        str(path),
        kind,
        rate_hz,
        read,
        unit=description.unit,
        channel=description.channel,
        channels=(description.channel,),
        sensor=description.sensor,
        coupling=description.coupling,
        evidence=description.evidence,
        warnings=description.warnings + notes + count_warnings(stated=description.samples, found=length),
        origin=description.origin,
    )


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
