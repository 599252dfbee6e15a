"""Open a capture of a SideCapture store, with the rate, unit and channel that its record gives."""

from dataclasses import replace
from pathlib import Path

from powersig.errors import InputError
from powersig.formats import npy
from powersig.formats.arrays import trace_from_arrays
from powersig.formats.channels import Channel, choose_channel
from powersig.formats.faults import damaged, excerpt
from powersig.formats.stores import find_captures, load_record, record_of
from powersig.trace import ReadOptions, Trace


def read(path: Path, options: ReadOptions) -> Trace:
    """Open a .npy file with its record if it has one, or a folder's first capture. Captures are never joined."""
    notes: tuple[str, ...] = ()
    if path.is_dir():
        captures = find_captures(path)
        if not captures:
            raise InputError(path, "is a folder with no SideCapture store in it", "Name a recording")
        if len(captures) > 1:
            first = captures[0].path.relative_to(path)
            notes = (f"holds {len(captures)} captures; reading only the first, {first}. Name another by its file",)
        path = captures[0].path
    record_path = record_of(path)
    if record_path is None:
        trace = npy.read(path, options)
        return replace(trace, warnings=notes + trace.warnings)

    record = load_record(record_path)
    store, name, names = record_path.parents[2], path.absolute().parents[1].name, list(record["channels"])
    if options.channel is not None:
        name = names[choose_channel(path, [Channel(name) for name in names], options.channel)[0]]
        # Built from the layout, not from the record's own path, which could point anywhere.
        path = store / "channels" / Path(name).name / record_path.parent.name / path.name
    entry = record["channels"].get(name)
    if not isinstance(entry, dict):
        raise damaged(record_path, f"does not describe the channel {excerpt(name)!r}")
    arrays, cut = npy.load_arrays(path)
    if entry.get("shape", [arrays[0].length]) != [arrays[0].length] and not cut:
        cut = (f"its record gives the shape {excerpt(str(entry['shape']))} but it holds {arrays[0].length:,} samples",)
    health = record.get("health")
    if isinstance(health, dict) and health.get("ok") is False:
        notes += (f"SideCapture marked this capture as unhealthy: {excerpt(str(health.get('issues')), 200)}",)
    pairs = [(key, str(entry[key])) for key in ("sample_rate_hz", "unit") if entry.get(key) is not None]
    trace = trace_from_arrays(
        path, "sidecapture", arrays, replace(options, channel=None), pairs=pairs, warnings=notes + cut
    )
    return replace(trace, channel=name, channels=tuple(names))
