"""Open a capture of a SideCapture store, with the rate, unit and channel that its record gives."""

from dataclasses import dataclass, replace
from pathlib import Path

from powersig.errors import InputError
from powersig.formats import npy
from powersig.formats.arrays import traces_from_arrays
from powersig.formats.channels import Channel, choose_channel
from powersig.formats.description import checked
from powersig.formats.facts import count_warnings
from powersig.formats.faults import excerpt
from powersig.formats.stores import find_captures, load_record, record_of
from powersig.trace import Note, ReadOptions, Trace


@dataclass(frozen=True)
class _Entry:
    """What a record says of one channel."""

    sample_rate_hz: float | str | None = None
    unit: str | None = None
    shape: tuple[int, ...] | None = None


def read(path: Path, options: ReadOptions) -> Trace:
    """Open a .npy file with its record if it has one, or a folder's first capture. Captures are never joined."""
    if path.is_dir():
        if not (captures := find_captures(path)):
            raise InputError(path, "is a folder with no SideCapture store in it", "Name a recording")
        first = captures[0].path.relative_to(path)
        detail = f"holds {len(captures)} captures; reading only the first, {first}. Name another by its file"
        return _capture(path / first, options).noting(*[Note("trimmed", detail)] * (len(captures) > 1))
    return _capture(path, options)


def _capture(path: Path, options: ReadOptions) -> Trace:
    if (record_path := record_of(path)) is None:
        return npy.read_all(path, options, alone=True)[0]
    record, name = load_record(record_path), path.absolute().parents[1].name
    names = tuple(record.channels)
    if options.channel is not None:
        name = names[choose_channel(path, [Channel(name) for name in names], options.channel)[0]]
        # Built from the layout, not from the record's own path, which could point anywhere.
        path = record_path.parents[2] / "channels" / Path(name).name / record_path.parent.name / path.name
    entry, arrays = checked(record_path, record.channels.get(name), _Entry), npy.load_arrays(path)
    pairs = [("rate", str(entry.sample_rate_hz)), ("unit", entry.unit or "")]
    trace = traces_from_arrays(path, "sidecapture", arrays, replace(options, channel=None), True, pairs)[0]
    if entry.shape and not arrays[0].notes:
        trace = trace.noting(*count_warnings(stated=max(entry.shape), found=arrays[0].length))
    if isinstance(record.health, dict) and record.health.get("ok") is False:
        issues = excerpt(str(record.health.get("issues")), 200)
        trace = trace.noting(f"SideCapture marked this capture as unhealthy: {issues}")
    return replace(trace, channel=name, channels=names)
