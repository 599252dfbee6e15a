"""`powersig monitor`."""

import json
from typing import Annotated

import typer

import powersig
from powersig.cli import options as opt
from powersig.cli.output import finish, write_line
from powersig.cli.signals import stop_on_signals


def monitor(
    source: Annotated[
        str,
        typer.Argument(metavar="SOURCE", help="A growing file, - for standard input, picoscope, nvml or replay:FILE."),
    ],
    declared: opt.Declared,
    reference: opt.ReferenceFile = None,
    log: Annotated[str | None, typer.Option(metavar="FILE", help="Append to this hash-chained log.")] = None,
    key: opt.KeyFile = None,
    follow: Annotated[bool, typer.Option(help="Wait for more at the end of a text, raw or .psrec file.")] = True,
    silence: Annotated[
        float | None,
        typer.Option(metavar="S", help="Alarm after so long without samples. Default: 5, or 60 for meters."),
    ] = None,
    give_up: Annotated[float | None, typer.Option(metavar="S", help="End after so long without samples.")] = None,
    metrics_port: Annotated[
        int | None, typer.Option(metavar="PORT", help="Serve Prometheus metrics on 127.0.0.1.")
    ] = None,
    model: opt.ModelFile = None,
    feature_set: opt.FeatureSetName = None,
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
    """Watch a stream and print each event as a line of JSON. Ctrl-C ends it, with the exit code of `verify`.

    Example: powersig monitor nvml --declared inference --reference reference.json --log audit.log --key auditor.key
    """
    from powersig.audit.verdict import EXIT_CODES

    options = opt.read_options(rate, channel, sensor, start, end, coupling, dtype, timezone)
    with stop_on_signals() as stop:
        result = powersig.monitor(
            source,
            declared=declared,
            reference=opt.one_reference(reference),
            model=model,
            log=log,
            key=key,
            on_event=lambda event: None if write_line(json.dumps(event)) else stop.set(),
            follow=follow,
            silence_s=silence,
            give_up_s=give_up,
            metrics_port=metrics_port,
            stop=stop,
            feature_set=feature_set,
            options=options,
        )
    finish(result.warnings, [result.error] if result.error else [], quiet=quiet)
    raise typer.Exit(EXIT_CODES[result.verdict])
