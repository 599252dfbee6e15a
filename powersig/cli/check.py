"""`powersig check`."""

from typing import Annotated

import typer

import powersig
from powersig.cli import options as opt
from powersig.cli.output import print_json, say

_EXIT_CODES = {"valid": 0, "invalid": 1, "cut-short": 3}


def check(
    path: Annotated[str, typer.Argument(metavar="EVIDENCE", help="A report's folder, or a monitor's log.")],
    public_key: Annotated[str, typer.Option(metavar="FILE", help="The signer's .pub file, obtained separately.")],
    recording: Annotated[
        list[str] | None,
        typer.Option(
            metavar="INPUT", help="What was examined, to hold against the evidence. Repeat it for each input."
        ),
    ] = None,
    reference: opt.ReferenceFile = None,
    model: opt.ModelFile = None,
    declared: Annotated[str | None, typer.Option(metavar="LABELS", help="The declaration that you expect.")] = None,
    feature_set: opt.FeatureSetName = None,
    as_json: opt.Json = False,
    quiet: opt.Quiet = False,
) -> None:
    """Check signed evidence. Exits 0 if it is valid, whatever its verdict; 1 if not; 3 for a log that is cut short.

    Example: powersig check report --public-key auditor.key.pub --recording today.npy
    """
    result = powersig.check(
        path,
        public_key=public_key,
        recording=recording,
        model=model,
        reference=opt.one_reference(reference),
        declared=declared,
        feature_set=feature_set,
    )
    if as_json:
        print_json(result)
    else:
        said = f", and its verdict is {result.verdict}" if result.verdict else ""
        say(f"The {result.kind} is {result.status.replace('-', ' ').upper()}{said}.")
        for line in result.passed:
            say(f"  ok: {line}")
        if result.problem:
            say(f"  problem: {result.problem}")
        if result.unchecked:
            say(f"  not given, so not checked: {', '.join(result.unchecked)}")
    raise typer.Exit(_EXIT_CODES[result.status])
