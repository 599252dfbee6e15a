"""`powersig verify`."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Annotated

import typer

import powersig
from powersig.cli import options as opt
from powersig.cli.output import finish, print_json, print_table, progress_display, say
from powersig.cli.score_text import print_notes

if TYPE_CHECKING:
    from powersig.audit.verdict import Verification

_MAX_FINDINGS = 25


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
            reference=reference,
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
            say(f"Wrote {report}/report.html and report.json" + (", signed" if key else ""))
    finish(result.warnings, result.errors, quiet=quiet)
    raise typer.Exit(EXIT_CODES[result.verdict])


def _print(result: Verification) -> None:
    from powersig.audit.verdict import severity

    time, several = result.time, len(result.rows) > 1
    basis = "against a reference" if result.reference else "screening"
    say(f"{result.verdict.upper()} ({basis}; {result.evidence} input). Claim: {result.claim}.")
    dropped = "".join(f", {time_s:,.1f} s dropped as {kind}" for kind, time_s in time.dropped_s.items())
    say(f"{time.read_s:,.1f} s read, {time.used_s:,.1f} s used{dropped}.")
    if several:
        say("Rows: " + ", ".join(f"{count} {name}" for name, count in Counter(r.verdict for r in result.rows).items()))
    if findings := sorted(result.findings, key=lambda each: -severity(each.verdict)):
        say()
        rows = (
            [
                each.kind,
                "note" if each.verdict == "consistent" else each.verdict,
                "throughout" if each.end_s is None else f"{each.start_s:.1f}-{each.end_s:.1f} s",
                f"{each.source}: {each.detail}" if several and each.source else each.detail,
            ]
            for each in findings[:_MAX_FINDINGS]
        )
        print_table(["finding", "weight", "when", "what"], rows)
        if len(findings) > _MAX_FINDINGS:
            say(f"and {len(findings) - _MAX_FINDINGS} more; --json gives them all")
    if not several and not result.reference and result.verdict != "violation":  # a violation's finding holds them
        for label, clues in result.rows[0].clues.items():
            say(f"What speaks for {label}: {'; '.join(clues)}.")
    print_notes([result.meaning])
    say()
    if result.model_evidence == "simulated" and not result.reference:
        say("The classifier rests on simulation alone.")
    for rate in result.error_rates:
        if rate.upper is not None:
            counted, digits = f"{rate.errors:g} of {rate.workloads} ({rate.evidence})", int(rate.upper < 0.1)
            say(f"{rate.what.capitalize()}: {counted}; at most {rate.upper:.{digits}%}, with 95% confidence")
