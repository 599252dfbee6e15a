"""`powersig campaign`."""

from typing import Annotated

from typer import Argument, Option

import powersig
from powersig.cli import options as opt
from powersig.cli.output import finish, print_json, progress_display, say
from powersig.cli.signals import stop_on_signals


def campaign(
    file: Annotated[str, Argument(metavar="TOML", help="The source, the families, the workloads and the captures.")],
    out: Annotated[str, Option(metavar="FOLDER", help="The corpus to make or to go on with.")],
    as_json: opt.Json = False,
    quiet: opt.Quiet = False,
) -> None:
    """Record a labelled corpus: run each workload in shuffled order, warm it up and capture it. Run again to resume.

    Example: powersig campaign campaign.toml --out corpus
    """
    with stop_on_signals() as stop, progress_display(quiet=quiet) as progress:
        result = powersig.run_campaign(file, out=out, stop=stop, progress=progress)
    if as_json:
        print_json(result)
    else:
        done = result.done_before + result.recorded
        say(f"Recorded {result.recorded} captures. {result.manifest} has {done} of {result.planned}.")
    finish(result.warnings, result.errors, quiet=quiet)
