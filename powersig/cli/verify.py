"""`powersig verify`."""

from typing import Annotated

import typer

import powersig
from powersig.cli import options as opt
from powersig.cli.output import finish, print_json, progress_display, say
from powersig.cli.verify_text import print_verification


def verify(
    recording: opt.Inputs,
    declared: opt.Declared,
    reference: opt.ReferenceFile = None,
    report: Annotated[str | None, typer.Option(metavar="FOLDER", help="Write a page and its JSON here.")] = None,
    key: opt.KeyFile = None,
    model: opt.ModelFile = None,
    feature_set: opt.FeatureSetName = None,
    jobs: opt.Jobs = None,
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
    """Check every GPU against a declaration. Exits 0 if consistent, 1 on a violation and 3 if inconclusive.

    Example: powersig verify today.npy --declared inference --reference reference.json --report report
    """
    from powersig.audit.verdict import EXIT_CODES

    options = opt.read_options(rate, channel, sensor, start, end, coupling, dtype, timezone)
    with progress_display(quiet=quiet) as progress:
        result = powersig.verify(
            recording,
            declared=declared,
            reference=opt.one_reference(reference),
            model=model,
            report=report,
            key=key,
            feature_set=feature_set,
            options=options,
            jobs=jobs,
            progress=progress,
        )
    if as_json:
        print_json(result)
    else:
        print_verification(result)
        if report:
            say(f"Wrote {report}/report.html and report.json" + (", signed" if key else ""))
    finish(result.warnings, result.errors, quiet=quiet)
    raise typer.Exit(EXIT_CODES[result.verdict])
