"""`powersig inspect`."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import powersig
from powersig.cli import options as opt
from powersig.cli.enroll import show_reference
from powersig.cli.output import finish, print_json, print_table, say
from powersig.trace import format_rate

if TYPE_CHECKING:
    from powersig.features.inspection import Inspection


def inspect(
    file: Annotated[str, Argument(metavar="FILE", help="A recording in any format, or a reference.")],
    plot: Annotated[
        str | None, Option(metavar="PICTURE", help="Draw waveform, envelope and spectrum: .png, .svg or .pdf.")
    ] = None,
    rate: opt.Rate = None,
    channel: opt.Channel = None,
    sensor: opt.SensorKind = None,
    start: opt.Start = None,
    end: opt.End = None,
    coupling: opt.CouplingKind = "auto",
    dtype: opt.Dtype = None,
    timezone: opt.Timezone = None,
    as_json: opt.Json = False,
    quiet: opt.Quiet = False,
) -> None:
    """Show what is in a recording, and what would keep it from being judged.

    Example: powersig inspect capture.mat --plot capture.png
    """
    from powersig.formats.files import first_bytes

    if b'"powersig-reference"' in (first_bytes(file, 100) or b""):
        show_reference(file, as_json=as_json, quiet=quiet)
        return
    options = opt.read_options(rate, channel, sensor, start, end, coupling, dtype, timezone)
    found = powersig.inspect(file, plot=plot, options=options)
    if as_json:
        print_json(found)
    else:
        print_table(["File", found.source], [(name, text) for name, text in _rows(found) if text])
        if plot is not None:
            say(f"Wrote {plot}")
    finish([f"{found.source}: {warning}" for warning in found.warnings], quiet=quiet)


def _rows(found: "Inspection") -> list[tuple[str, str]]:
    values = "none is valid"
    if found.first is not None:
        values = f"{found.min:.6g} to {found.max:.6g} {found.unit}".strip() + f", first {found.first:.6g}"
    return [
        ("Format", found.format),
        ("Origin", found.origin),
        ("Channel", found.channel),
        ("Channels", ", ".join(found.channels) if len(found.channels) > 1 else ""),
        ("Devices", ", ".join(found.devices) + " (the first is shown)" * (len(found.devices) > 1)),
        ("Started", found.started or ""),
        ("Sensor", f"{found.sensor}, {found.evidence}"),
        ("Rate", format_rate(found.rate_hz) + (" on average, unevenly spaced" if found.uneven else "")),
        ("Samples", f"{found.samples:,}: {found.invalid_samples:,} invalid, {found.overrange_samples:,} over range"),
        ("Length", f"{found.duration_s:.6g} s" + (f" in {found.segments:,} segments" if found.segments > 1 else "")),
        ("Values", values),
        ("Problems", ", ".join(found.problems) or "none"),
        ("Notes", ", ".join(dict.fromkeys(note.kind for note in found.notes))),
    ]
