"""`classify`, `inspect`, `phases` and `convert`."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

import powersig
from powersig.cli.commands import CommandLine, command
from powersig.cli.output import COLUMNS, print_notes, print_table, printable, say, width_of
from powersig.trace import INCONCLUSIVE, LABELS, combine_evidence, format_rate

if TYPE_CHECKING:
    from powersig.dsp.inspection import Inspection

_MAX_ROWS = 24
_SOURCE_COLUMNS = COLUMNS - len("  ".join(["", INCONCLUSIVE, *LABELS]))
_MARKS = {"updates": "update", "passes": "forward pass", "dips": "dip"}
_CAUTION = (
    "Phases are read from the rhythm of the current, by a method checked only on simulated traces. They are no "
    "verdict: `classify` gives the label."
)


@command(powersig.classify)
def classify(line: CommandLine) -> None:
    """Example: powersig classify capture.npy --rate 200000"""
    found = line.call(powersig.classify)
    line.conclude(found.results, found.warnings, found.errors)
    if read := [result for result in found.results if result.error is None]:
        shares = (["-" if p is None else f"{p:.2f}" for p in each.probabilities.values()] for each in read)
        counts = Counter(each.source for each in read)  # each row of a table is a window
        whole = [e.source + (f" at {e.windows[0].start_s:g} s" if counts[e.source] > 1 else "") for e in read]
        names = list(map(_ending, whole))
        rows = ([name, each.label, *own] for name, each, own in zip(names, read, shares, strict=True))
        reasons = (
            f"{own}: " * (name != printable(own)) + e.reason for name, own, e in zip(names, whole, read, strict=True)
        )
        print_table(["source", "label", *LABELS], rows, right=(2, 3, 4), below=reasons)
        say("", f"Model evidence: {combine_evidence(each.model_evidence for each in read)}")


def _ending(source: str) -> str:
    """As much of a path as fits its column. The end is what tells files apart."""
    name = printable(source)
    cuts = (f"...{name[-count:]}" for count in range(_SOURCE_COLUMNS, 0, -1))
    return next(each for each in (name, *cuts) if width_of(each) <= _SOURCE_COLUMNS)


@command(powersig.inspect)
def inspect(line: CommandLine) -> None:
    """Given a reference, it says what that holds.

    Example: powersig inspect capture.mat --plot capture.png
    """
    from powersig.formats.files import first_bytes

    if b'"powersig-reference"' in (first_bytes(line["recording"], 100) or b""):
        from powersig.cli.audit import show_reference

        show_reference(line, line["recording"])
        return
    found = line.call(powersig.inspect)
    line.conclude(found, [f"{found.source}: {warning}" for warning in found.warnings])
    every = [_facts(each) for each in (found, *found.others)]
    differing = [name for name in every[0] if len({each[name] for each in every}) > 1]
    shared = every[0] | dict.fromkeys(differing, "")
    shared["Devices"] = ", ".join(found.devices) + " (the first is shown)" * (len(found.devices) > len(every) == 1)
    print_table(["File", found.source], [(name, text) for name, text in shared.items() if text])
    if columns := [name for name in differing if name != "Devices"]:
        say()
        print_table(["Device", *columns], ([each["Devices"], *map(each.get, columns)] for each in every))
    if line["plot"]:
        say(f"Wrote {line['plot']}" + f", of {found.device}" * bool(found.others))


def _facts(found: Inspection) -> dict[str, str]:
    values = "none is valid"
    if found.first is not None:
        values = f"{found.min:.6g} to {found.max:.6g} {found.unit}".strip() + f", first {found.first:.6g}"
    return {
        "Format": found.format,
        "Origin": found.origin,
        "Channel": found.channel.removesuffix(f" of {found.device}"),
        "Channels": ", ".join(found.channels) if len(found.channels) > 1 else "",
        "Devices": found.device,
        "Started": found.started or "",
        "Sensor": f"{found.sensor}, {found.evidence}",
        "Rate": format_rate(found.rate_hz) + (" on average, unevenly spaced" if found.uneven else ""),
        "Samples": f"{found.samples:,}: {found.invalid_samples:,} invalid, {found.overrange_samples:,} over range",
        "Length": f"{found.duration_s:.6g} s" + (f" in {found.segments:,} segments" if found.segments > 1 else ""),
        "Values": values,
        "Problems": ", ".join(found.problems) or "none",
        "Notes": ", ".join(dict.fromkeys(note.kind for note in found.notes)),
    }


@command(powersig.find_phases)
def phases(line: CommandLine) -> None:
    """Example: powersig phases capture.mat --plot phases.png"""
    found = line.call(powersig.find_phases)
    line.conclude(found, [f"{found.source}: {warning}" for warning in found.warnings])
    summary = {"Examined": f"{found.examined_s:.6g} s", "Step": "none found", "Passes": "none found"}
    if step := found.step:
        wander = f", wander {step.wander:.1%} over {step.count:,} steps" if step.count > 1 else ", one step"
        summary["Step"] = f"{step.period_s:.4g} s{wander}, from {_MARKS[step.mark]} to {_MARKS[step.mark]}"
    if passes := found.passes:
        forward, backward = (f"{1e3 * each:.3g} ms" for each in (passes.forward_layer_s, passes.backward_layer_s))
        summary["Passes"] = f"about {passes.layers} layers of {forward} forward and {backward} backward"
    longest_first = sorted(found.seconds.items(), key=lambda item: -item[1])
    shares = ", ".join(f"{phase} {seconds / found.examined_s:.0%}" for phase, seconds in longest_first)
    summary["Phases"] = shares or "none found: the signal is steady"
    print_table(["File", f"{found.source} ({found.evidence})"], summary.items())
    if found.stretches:
        say()
        rows = (
            [each.phase, f"{each.start_s:.3f}", f"{each.end_s:.3f}", f"{1e3 * (each.end_s - each.start_s):.0f}"]
            for each in found.stretches[:_MAX_ROWS]
        )
        print_table(["phase", "from (s)", "to (s)", "ms"], rows, right=(1, 2, 3))
        if found.stretch_count > _MAX_ROWS:
            say(f"and {found.stretch_count - _MAX_ROWS:,} more: see --json")
        print_notes([_CAUTION])
    if line["plot"]:
        say(f"Wrote {line['plot']}")


@command(powersig.convert)
def convert(line: CommandLine) -> None:
    """Example: powersig convert capture.mat --out capture.npz"""
    made = line.call(powersig.convert)
    line.conclude(made, [f"{made.source}: {warning}" for warning in made.warnings])
    what = f"{made.samples:,} samples" + f" of {len(made.devices)} devices" * (len(made.devices) > 1)
    say(f"Wrote {what} at {format_rate(made.rate_hz)} to {made.out} ({made.size_bytes:,} bytes)")
