"""`powersig report`."""

from typing import Annotated

import typer

import powersig
from powersig.cli import options as opt
from powersig.cli.output import print_json, say


def report(
    log: Annotated[str, typer.Argument(metavar="LOG", help="From `powersig monitor --log`.")],
    out: Annotated[str, typer.Option(metavar="FOLDER", help="Write the page and its JSON here.")],
    public_key: Annotated[
        str | None, typer.Option(metavar="FILE", help="Check the log against this .pub file.")
    ] = None,
    key: opt.KeyFile = None,
    as_json: opt.Json = False,
    quiet: opt.Quiet = False,
) -> None:
    """Make a report of a monitor's log, with the exit code of `verify`.

    Example: powersig report audit.log --out report --key auditor.key
    """
    from powersig.audit.verdict import EXIT_CODES

    result = powersig.report_log(log, out, public_key=public_key, key=key)
    if as_json:
        print_json(result)
    else:
        say(f"{result.verdict.upper()}. {result.meaning}")
        say(f"Wrote {out}/report.html and report.json" + (", signed" if key else ""))
    raise typer.Exit(EXIT_CODES[result.verdict])
