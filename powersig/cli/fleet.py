"""`powersig fleet`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

import powersig
from powersig.cli import options as opt
from powersig.cli.output import finish, print_json, print_table, progress_display, say

if TYPE_CHECKING:
    from powersig.audit.node.fleet import Fleet

_NODES_HELP = "Each one node's log, manifest or folder of logs; or a table with the columns node and path."


def fleet(
    nodes: Annotated[list[str], typer.Argument(metavar="NODE...", help=_NODES_HELP)],
    declared: Annotated[
        str | None, typer.Option(metavar="LABELS", help="As for `verify`, for each node that the table gives none.")
    ] = None,
    reference: opt.ReferenceFile = None,
    report: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Write the summary and each node's report here.")
    ] = None,
    key: opt.KeyFile = None,
    model: opt.ModelFile = None,
    feature_set: opt.FeatureSetName = None,
    jobs: opt.Jobs = None,
    scheduler: opt.Scheduler = None,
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
    """Verify many nodes, and list them with the worst first. Exits as `verify` does for the worst.

    Example: powersig fleet nodes.csv --declared inference --reference reference.json --report fleet
    """
    from powersig.audit.verdict import EXIT_CODES

    options = opt.read_options(rate, channel, sensor, start, end, coupling, dtype, timezone)
    with powersig.cluster(scheduler), progress_display(quiet=quiet) as progress:
        result = powersig.fleet(
            nodes,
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
        _print(result)
        if report:
            say()
            say(f"Wrote {report}/fleet.html, fleet.json and each node's {'signed ' if key else ''}report")
    finish(result.warnings, result.errors, quiet=quiet)
    raise typer.Exit(EXIT_CODES[result.verdict])


def _print(result: Fleet) -> None:
    counts = ", ".join(f"{count} {verdict}" for verdict, count in result.counts.items() if count)
    say(f"{result.verdict.upper()}{f' ({result.evidence} input)' if result.evidence else ''}. Nodes: {counts}.")
    for names in result.copies:
        say(f"These nodes have the very same readings, which can be true of one at most: {', '.join(names)}.")
    say()
    rows = ([each.node, each.verdict, len(each.devices) or "", each.summary] for each in result.nodes)
    print_table(["node", "verdict", "GPUs", "what"], rows, right=[2])
