"""A verification as text for the terminal."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING

from powersig.cli.output import print_table, say
from powersig.cli.score_text import print_notes

if TYPE_CHECKING:
    from powersig.audit.verdict import Finding, Usage, Verification

_MAX_LINES = 25


def print_verification(result: Verification) -> None:
    basis, time = "against a reference" if result.reference else "screening", result.time
    say(f"{result.verdict.upper()} ({basis}; {result.evidence} input). Claim: {result.claim}.")
    if result.period.start and result.period.end:
        say(f"From {_between(result.period.start, result.period.end)}.")
    dropped = "".join(f", {time_s:,.1f} s dropped as {kind}" for kind, time_s in time.dropped_s.items())
    say(f"{time.read_s:,.1f} s read, {time.used_s:,.1f} s used{dropped}.")
    say(f"{math.floor(1000 * result.cleared + 1e-6) / 1000:.1%} of the time was cleared.")
    if result.blind_spot:
        say(f"This audit could not have seen {result.blind_spot}.")
    has_many_sources = len({row.source for row in result.rows}) > 1
    if len(result.rows) > len(result.devices):
        say("Rows: " + ", ".join(f"{count} {name}" for name, count in Counter(r.verdict for r in result.rows).items()))
    _print_devices(result)
    _print_findings(result, has_many_sources=has_many_sources)
    _print_usage("time", result.usage)
    if len(result.workloads) > 1:
        _print_usage("enrolled workload", result.workloads)
    if len(result.rows) == 1 and not result.reference and result.verdict != "violation":  # its finding holds them
        for label, clues in result.rows[0].clues.items():
            say(f"What speaks for {label}: {'; '.join(clues)}.")
    print_notes([result.meaning, result.sensitivity.statement])
    say()
    if result.model_evidence == "simulated" and not result.reference:
        say("The classifier rests on simulation alone.")
    for rate in result.error_rates:
        if rate.upper is not None:
            counted, digits = f"{rate.errors:g} of {rate.workloads} ({rate.evidence})", int(rate.upper < 0.1)
            say(f"{rate.what.capitalize()}: {counted}; at most {rate.upper:.{digits}%}, with 95% confidence")


def _print_devices(result: Verification) -> None:
    if len(result.devices) > 1:
        say()
        rows = (
            [each.device or "(not named)", each.verdict, f"{each.time.used_s:,.0f} s", _share(each.period_covered)]
            for each in result.devices
        )
        header = ["device", "verdict", "judged", "" if result.period_covered is None else "of the period"]
        print_table(header, rows, right=(2, 3))


def _print_findings(result: Verification, *, has_many_sources: bool) -> None:
    from powersig.audit.verdict import severity

    def what(finding: Finding) -> str:
        names = (finding.device if len(result.devices) > 1 else "", finding.source if has_many_sources else "")
        return ": ".join(dict.fromkeys(filter(None, (*names, finding.detail))))

    if findings := sorted(result.findings, key=lambda each: -severity(each.verdict)):
        say()
        rows = (
            [each.kind, "note" if each.verdict == "consistent" else each.verdict, _when(each), what(each)]
            for each in findings[:_MAX_LINES]
        )
        print_table(["finding", "weight", "when", "what"], rows)
        if len(findings) > _MAX_LINES:
            say(f"and {len(findings) - _MAX_LINES} more; --json gives them all")


def _print_usage(title: str, usage: Mapping[str, Usage]) -> None:
    rows = [
        [name, *map(_figure, (used.gpu_hours, used.low, used.high, used.energy_kwh))]
        for name, used in usage.items()
        if used.high
    ]
    if rows:
        say()
        has_energy = any(row[-1] for row in rows)
        print_table([title, "GPU-hours", "at least", "at most", "kWh" * has_energy], rows, right=range(1, 5))


def _when(finding: Finding) -> str:
    if finding.start and finding.end:
        return _between(finding.start, finding.end)
    if finding.start_s is None:
        return "throughout"
    if finding.end_s is None:
        return f"at {finding.start_s:.1f} s"
    return f"{finding.start_s:.1f}-{finding.end_s:.1f} s"


def _between(start: str, end: str) -> str:
    first, last = (each[:19].replace("T", " ") for each in (start, end))
    return f"{first} to {last.removeprefix(first[:11])}" + " UTC" * start.endswith("+00:00")


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:,.1f}" if value >= 100 else f"{value:.3g}"


def _share(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"
