"""`enroll`, `verify`, `fleet`, `monitor`, `report`, `keygen` and `check`."""

from __future__ import annotations

import json
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import powersig
from powersig.cli.commands import CommandLine, command
from powersig.cli.output import finish, print_notes, print_table, say, write_line
from powersig.errors import InputError
from powersig.interop import plain

if TYPE_CHECKING:
    from powersig.audit.reference.contents import Reference
    from powersig.audit.verdict import Ceiling, Finding, Usage, Verdict, Verification

_MAX_LINES = 25


def _exit_code(verdict: Verdict) -> int:
    from powersig.audit.verdict import EXIT_CODES

    return EXIT_CODES[verdict]


@command(powersig.enroll, without=["scheduler"])
def enroll(line: CommandLine, *, show: str | None = None) -> None:
    """Example: powersig enroll monday.npy tuesday.npy friday.npy --declared inference --out reference.json

    Parameters
    ----------
    show : file
        Only say what this reference holds.
    """
    if show is not None:
        if {"inputs", "out", "extend", "retire"} & set(line.changed):
            raise InputError("--show", "changes nothing, and takes no other input", "Run it alone")
        show_reference(line, show)
    elif line["out"] is None:
        raise InputError("--out", "is missing", "Say where to write the reference")
    else:
        result = line.call(powersig.enroll)
        line.conclude(result.reference, (*result.reference.notes, *result.warnings))  # a terminal shows the first few
        _print_reference(result.reference, f"Wrote {line['out']}")


def show_reference(line: CommandLine, path: str) -> None:
    from powersig.audit.signing.bindings import hash_of

    reference = powersig.load_reference(path)
    line.conclude({**plain(reference), "sha256": hash_of(path)}, reference.notes)
    _print_reference(reference, f"{path} (SHA-256 {hash_of(path)})")


def _print_reference(reference: Reference, title: str) -> None:
    needs, tried, passed = reference.needs, reference.known_training, len(reference.known_training_passing)
    say(f"{title}: {', '.join(reference.labels)}, from a {needs.sensor} ({reference.evidence})")
    if tried:
        say(f"Known training that passes for this work: {passed} of {tried} ({reference.known_training_evidence}).")
    if reference.training_like_accepted:
        say(f"{reference.training_like_accepted} windows that look like training were accepted.")
    say()
    rows = []
    for each in reference.workloads:
        matches = f"{1 - each.held_out_mismatches:.0%}" if len({origin.run for origin in each.origins}) > 1 else "?"
        told = {0.0: "yes", 1.0: "no"}.get(each.passes_for_training, "in part")
        told = told if tried and each.label != "training" else "?"
        rows.append([each.name, each.label, each.recordings, each.days or "?", each.windows, matches, told])
    header = ["workload", "label", "recordings", "days", "windows", "matches when held out", "told from training"]
    print_table(header, rows, right=range(2, 7))
    if reference.history:
        say("", "History, oldest first:")
    for step in reference.history:
        changes = (("added", step.added), ("retired", step.retired))
        say(f"- from {step.parent}: " + "; ".join(f"{verb} {', '.join(own)}" for verb, own in changes if own))
    if reference.advice:
        say("", "What to record next:", *(f"- {each}" for each in reference.advice))


@command(powersig.verify, without=["scheduler"])
def verify(line: CommandLine) -> None:
    """Exits 0 if consistent, 1 on a violation and 3 if inconclusive.

    Example: powersig verify today.npy --declared inference --reference reference.json --report report
    """
    result = line.call(powersig.verify)
    line.conclude(result, result.warnings, result.errors, _exit_code(result.verdict))
    is_bare, time = any(row.course.is_bare for row in result.rows), result.time
    basis = "against a reference" if result.reference else "a meter with no reference" if is_bare else "screening"
    say(f"{result.verdict.upper()} ({basis}; {result.evidence} input). Claim: {result.claim}.")
    if result.period.start and result.period.end:
        say(f"From {_between(result.period.start, result.period.end)}.")
    dropped = "".join(f", {time_s:,.1f} s dropped as {kind}" for kind, time_s in time.dropped_s.items())
    say(f"{time.read_s:,.1f} s read, {time.used_s:,.1f} s used{dropped}.")
    say(f"{math.floor(1000 * result.cleared + 1e-6) / 1000:.1%} of the time was cleared.")
    if result.blind_spot:
        say(f"This audit could not have seen {result.blind_spot}.")
    _print_ceiling(result.ceiling)
    if len(result.rows) > len(result.devices):
        say("Rows: " + ", ".join(f"{count} {name}" for name, count in Counter(r.verdict for r in result.rows).items()))
    if len(result.devices) > 1 or is_bare:
        say()
        rows = []
        for each in result.devices:
            covered = "" if each.period_covered is None else f"{each.period_covered:.1%}"
            rows.append([each.device or "(not named)", each.verdict, f"{each.time.used_s:,.0f} s", covered])
            rows[-1] += map(_figure, (each.busy_hours, each.idle_hours, each.energy_kwh) * is_bare)
        header = ["device", "verdict", "judged", "" if result.period_covered is None else "of the period"]
        print_table(header + ["busy hours", "idle hours", "kWh"] * is_bare, rows, right=range(2, 7))
    if result.findings:
        _print_findings(result)
    _print_usage("time", result.usage)
    if len(result.workloads) > 1:
        _print_usage("enrolled workload", result.workloads)
    if len(result.rows) == 1 and not result.reference and result.verdict != "violation":  # its finding holds them
        for label, clues in result.rows[0].clues.items():
            say(f"What speaks for {label}: {'; '.join(clues)}.")
    print_notes([result.meaning, result.sensitivity.statement])
    _print_advice(result.advice)
    say()
    if result.model_evidence == "simulated" and not result.reference:
        say("The classifier rests on simulation alone.")
    for rate in result.error_rates:
        if rate.upper is not None:
            counted, digits = f"{rate.errors:g} of {rate.workloads} ({rate.evidence})", int(rate.upper < 0.1)
            say(f"{rate.what.capitalize()}: {counted}; at most {rate.upper:.{digits}%}, with 95% confidence")
    if line["report"]:
        say(f"Wrote {line['report']}/report.html and report.json" + (", signed" if line["key"] else ""))


def _print_ceiling(ceiling: Ceiling) -> None:
    from powersig.audit.node.ceiling import in_figures

    say(ceiling.statement)
    if ceiling.fastest_operations and ceiling.operations_at_peak:
        fastest = f"{in_figures(ceiling.fastest_operations)} in {ceiling.fastest_format}"
        say(f"That is at 16 bits, or {in_figures(ceiling.operations_at_peak)} trusting no reading. It is {fastest}.")


def _print_advice(advice: Sequence[str]) -> None:
    if advice:
        say("", "For a verdict:", *(f"- {each}" for each in advice))


def _print_findings(result: Verification) -> None:
    """Findings that differ only in their GPU share a row, and the longest lockstep stands for all."""
    from powersig.audit.verdict import severity
    from powersig.report.phrases import gpus

    has_many_sources, rows = len({row.source for row in result.rows}) > 1, []
    alike = defaultdict[tuple[str, ...], list[str | None]](list)
    for each in sorted(result.findings, key=lambda each: -severity(each.verdict)):
        if each.kind != "lockstep":
            weight = "note" if each.verdict == "consistent" else each.verdict
            alike[each.kind, weight, _when(each), each.source * has_many_sources, each.detail].append(each.device)
    for (*cells, source, detail), own in alike.items():
        devices = list(dict.fromkeys(filter(None, own))) if len(result.devices) > 1 else []
        names = f"each of {gpus(devices)}" if len(devices) > 1 else "".join(devices)
        rows.append([*cells, ": ".join(dict.fromkeys(filter(None, (names, source, detail))))])
    if result.lockstep:
        longest, *others = result.lockstep
        what = f"{gpus(longest.devices)} moved together for {longest.seconds:,.0f} s, as in one job of any kind"
        what += f". --json has {len(others)} more such group{'s' * (len(others) > 1)}" * bool(others)
        when = next(_when(each) for each in result.findings if each.kind == "lockstep")
        rows.append(["lockstep", "note", when, what])
    say()
    print_table(["finding", "weight", "when", "what"], rows[:_MAX_LINES])
    if len(rows) > _MAX_LINES:
        say(f"and {len(rows) - _MAX_LINES} more; --json gives them all")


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


@command(powersig.fleet)
def fleet(line: CommandLine) -> None:
    """Exits as `verify` does for the worst. --declared is for each node that the table gives none.

    Example: powersig fleet nodes.csv --declared inference --reference reference.json --report fleet
    """
    result = line.call(powersig.fleet)
    line.conclude(result, result.warnings, result.errors, _exit_code(result.verdict))
    result = result.shown()
    counts = ", ".join(f"{count} {verdict}" for verdict, count in result.counts.items() if count)
    say(f"{result.verdict.upper()}{f' ({result.evidence} input)' if result.evidence else ''}. Nodes: {counts}.")
    _print_ceiling(result.ceiling)
    for names in result.copies:
        say(f"These nodes share readings, which can be those of one at most, so none is cleared: {', '.join(names)}.")
    say()
    rows = ([each.node, each.verdict, len(each.devices) or "", each.summary] for each in result.nodes)
    print_table(["node", "verdict", "GPUs", "what"], rows, right=[2])
    _print_advice(result.advice)
    if report := line["report"]:
        say("", f"Wrote {report}/fleet.html, fleet.json and each node's report" + (", signed" if line["key"] else ""))


@command(powersig.monitor)
def monitor(line: CommandLine) -> None:
    """Each event is printed as a line of JSON. Ctrl-C ends it, with the exit code of `verify`.

    Example: powersig monitor nvml --declared inference --reference reference.json --log audit.log --key auditor.key
    """
    result = line.call(
        powersig.monitor, on_event=lambda event: None if write_line(json.dumps(event)) else line.stop.set()
    )
    finish(result.warnings, [result.error] if result.error else [], _exit_code(result.verdict), quiet=line["quiet"])


@command(powersig.report_log)
def report(line: CommandLine) -> None:
    """Exits as `verify` does.

    Example: powersig report audit.log --out report --key auditor.key
    """
    result = line.call(powersig.report_log)
    line.conclude(result, exit_code=_exit_code(result.verdict))
    say(f"{result.verdict.upper()}. {result.meaning}")
    _print_ceiling(result.ceiling)
    say(f"Wrote {line['out']}/report.html and report.json" + (", signed" if line["key"] else ""))


@command(powersig.keygen)
def keygen(line: CommandLine) -> None:
    """Example: powersig keygen --out auditor.key"""
    pair = line.run(powersig.keygen)
    say(f"Wrote {pair.private_key}, to keep secret, and {pair.public_key}, for those who check. Its id:", pair.key_id)


@command(powersig.check)
def check(line: CommandLine) -> None:
    """Exits 0 if it is valid, whatever its verdict; 1 if not; 3 for a log that is cut short.

    Example: powersig check report --public-key auditor.key.pub --recording today.npy
    """
    result = line.call(powersig.check)
    line.conclude(result, exit_code={"valid": 0, "invalid": 1, "cut-short": 3}[result.status])
    said = f", and its verdict is {result.verdict}" if result.verdict else ""
    say(f"The {result.kind} is {result.status.replace('-', ' ').upper()}{said}.")
    for each in result.passed:
        say(f"  ok: {each}")
    if result.problem:
        say(f"  problem: {result.problem}")
    if result.unchecked:
        say(f"  not given, so not checked: {', '.join(result.unchecked)}")
