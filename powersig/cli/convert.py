"""`powersig convert`."""

from typing import Annotated

from typer import Argument, Option

import powersig
from powersig.cli import options as opt
from powersig.cli.output import finish, print_json, say
from powersig.trace import format_rate


def convert(
    file: Annotated[str, Argument(metavar="FILE", help="A recording, in any format.")],
    out: Annotated[str, Option(metavar="FILE", help="The copy: .npz, .npy, .csv, .csv.gz, or .wav to listen to.")],
    to_rate: Annotated[
        float | None,
        Option(metavar="HZ", help="Rate of the copy. Default: at most 200 kS/s for a probe, and 48 kS/s for WAV."),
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
    """Write a compact, decimated copy that keeps its rate, unit, date, gaps, notes and origin.

    Example: powersig convert capture.mat --out capture.npz
    """
    options = opt.read_options(rate, channel, sensor, start, end, coupling, dtype, timezone)
    made = powersig.convert(file, out, to_rate_hz=to_rate, options=options)
    if as_json:
        print_json(made)
    else:
        say(f"Wrote {made.samples:,} samples at {format_rate(made.rate_hz)} to {made.out} ({made.size_bytes:,} bytes)")
    finish([f"{made.source}: {warning}" for warning in made.warnings], quiet=quiet)
