"""`powersig features`."""

from typing import Annotated

from typer import Option

import powersig
from powersig.cli import options as opt
from powersig.cli.output import finish, print_json, print_table, progress_display, say


def features(
    inputs: opt.Inputs,
    feature_set: opt.FeatureSetName = None,
    out: Annotated[str | None, Option(metavar="TABLE", help="Write a feature table, as CSV.")] = None,
    window: opt.WindowLength = None,
    hop: opt.Hop = None,
    jobs: opt.Jobs = None,
    scheduler: opt.Scheduler = None,
    rate: opt.Rate = None,
    channel: opt.Channel = None,
    sensor: opt.SensorKind = None,
    start: opt.Start = None,
    end: opt.End = None,
    coupling: opt.CouplingKind = "auto",
    dtype: opt.Dtype = None,
    as_json: opt.Json = False,
    quiet: opt.Quiet = False,
) -> None:
    """Compute the features of each window. The table of a labelled corpus is itself a corpus.

    Example: powersig features manifest.csv --set sub20k --out table.csv
    """
    options = opt.read_options(rate, channel, sensor, start, end, coupling, dtype)
    with powersig.cluster(scheduler), progress_display(quiet=quiet) as progress:
        found = powersig.extract_features(
            inputs,
            feature_set=feature_set,
            out=out,
            window_s=window,
            hop_s=hop,
            options=options,
            jobs=jobs,
            progress=progress,
        )
    if as_json:
        print_json(found.rows)
    elif out is None:
        for row in found.rows:
            values = ([f"  {name}", f"{value:.6g}"] for name, value in row.features.items())
            print_table([row.source, f"{row.start_s:.6g}-{row.end_s:.6g} s"], values)
    elif found.rows:
        say(f"Wrote the {found.feature_set} features of {len(found.rows)} window{'s' * (len(found.rows) > 1)} to {out}")
    finish(found.warnings, found.errors, quiet=quiet)
