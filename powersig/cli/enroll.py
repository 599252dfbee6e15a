"""`powersig enroll`."""

from typing import Annotated

from typer import Option

import powersig
from powersig.cli import options as opt
from powersig.cli.output import finish, print_json, print_table, progress_display, say


def enroll(
    inputs: opt.Inputs,
    declared: opt.Declared,
    out: Annotated[str, Option(metavar="REFERENCE", help="Where to write the reference.")],
    accept_training_like: Annotated[
        bool, Option("--accept-training-like", help="Enrol windows that look like training. Every report says so.")
    ] = False,
    false_alarm_rate: Annotated[
        float | None, Option(metavar="SHARE", help="Of honest windows. Default: 0.0001, or 0.1 for meters.")
    ] = None,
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
    """Build a reference from recordings of the declared work, for `verify` and `monitor` to compare with.

    Example: powersig enroll monday.npy tuesday.npy friday.npy --declared inference --out reference.json
    """
    options = opt.read_options(rate, channel, sensor, start, end, coupling, dtype, timezone)
    with progress_display(quiet=quiet) as progress:
        result = powersig.enroll(
            inputs,
            declared=declared,
            out=out,
            accept_training_like=accept_training_like,
            false_alarm_rate=false_alarm_rate,
            model=model,
            feature_set=feature_set,
            options=options,
            jobs=jobs,
            progress=progress,
        )
    reference = result.reference
    if as_json:
        print_json(reference)
    else:
        say(f"Wrote {out}: {', '.join(reference.labels)}, from a {reference.needs.sensor} ({reference.evidence})")
        say(f"Its limits aim at {reference.false_alarm_rate:g} of honest windows.")
        if reference.training_like_accepted:
            say(f"{reference.training_like_accepted} windows that look like training were accepted.")
        say()
        rows = (
            [e.name, e.recordings, e.days or "?", e.windows, f"{e.held_out_mismatches:.2%}", f"{e.borrowed:.0%}"]
            for e in reference.workloads
        )
        header = ["workload", "recordings", "days", "windows", "mismatch when held out", "limit borrowed"]
        print_table(header, rows, right=range(1, 6))
    finish((*result.warnings, *reference.notes), quiet=quiet)
