"""`powersig record`."""

from typing import Annotated

from typer import Argument, Option

import powersig
from powersig.cli import options as opt
from powersig.cli.output import finish, print_json, progress_display, say
from powersig.cli.signals import stop_on_signals
from powersig.trace import format_rate

_ROW = "The manifest's row"


def record(
    source: Annotated[
        str, Argument(metavar="SOURCE", help="picoscope[:SETTINGS], nvml (all GPUs), nvml:INDEX or replay:FILE.")
    ],
    out: Annotated[str, Option(metavar="FILE", help="A new file that ends in .psrec.")],
    command: Annotated[list[str] | None, Argument(metavar="[-- COMMAND]", help="Record while this runs.")] = None,
    seconds: Annotated[float | None, Option(metavar="S", help="Default: until the command ends, or Ctrl-C.")] = None,
    label: Annotated[
        str, Option("--label", metavar="LABEL", help="training, inference or non-ai.", rich_help_panel=_ROW)
    ] = "",
    family: Annotated[str, Option(metavar="F", help="The model or the kernel.", rich_help_panel=_ROW)] = "",
    workload: Annotated[str, Option(metavar="NAME", help="What captures have in common.", rich_help_panel=_ROW)] = "",
    kind: Annotated[str, Option("--kind", metavar="KIND", help="As decode, full or lora.", rich_help_panel=_ROW)] = "",
    strategy: Annotated[str, Option(metavar="E", help="The evasion, if it is one.", rich_help_panel=_ROW)] = "",
    warmup: Annotated[float, Option(metavar="S", help="Leave out so much of the start.", rich_help_panel=_ROW)] = 0,
    manifest: Annotated[
        str | None, Option(metavar="FILE", help="Default: manifest.csv beside the recording.", rich_help_panel=_ROW)
    ] = None,
    rate: Annotated[float | None, Option(metavar="HZ", help="Default: 10 MS/s for a scope, 10 S/s for nvml.")] = None,
    channel: opt.Channel = None,
    sensor: opt.SensorKind = None,
    coupling: opt.CouplingKind = "auto",
    as_json: opt.Json = False,
    quiet: opt.Quiet = False,
) -> None:
    """Record a live source, by itself or while a command runs. With --label and --family it joins a manifest.

    Example: powersig record nvml --out corpus/run1.psrec --label training --family mine -- python train.py
    """
    with stop_on_signals() as stop, progress_display(quiet=quiet) as progress:
        result = powersig.record(
            source,
            out=out,
            seconds=seconds,
            command=command or (),
            manifest=manifest,
            tags={"label": label, "family": family, "workload": workload, "kind": kind, "strategy": strategy},
            warmup_s=warmup,
            options=opt.read_options(rate, channel, sensor, None, None, coupling, None),
            stop=stop,
            progress=progress,
        )
    if as_json:
        print_json(result)
    else:
        row = f", and added it to {result.manifest}" if result.manifest else ""
        say(f"Wrote {result.seconds:.1f} s at {format_rate(result.rate_hz)} to {out} ({result.evidence}){row}")
        if result.node:
            say(f"That is the first of {len(result.devices)} devices. Give `verify` all of them as {result.node}")
    finish(result.warnings, result.errors, quiet=quiet)
