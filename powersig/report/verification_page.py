"""The page of a report: the verdict first, then what it rests on."""

from collections.abc import Callable, Mapping
from typing import Any

from powersig.audit.verdict import Reading, RowVerdict, Verification, severity
from powersig.report.page import render_page
from powersig.report.verification_plots import plot_close_look, plot_rows, plot_timeline
from powersig.trace import Sensor, Trace

_MOST_SHOWN = 100


def render_verification(
    result: Verification, document: Mapping[str, Any], sensor: Sensor, trace_of: Callable[[RowVerdict], Trace | None]
) -> bytes:
    """`document` holds the hashes. `trace_of` gives the samples behind a row, if there are any."""
    rows = sorted(result.rows, key=lambda row: -severity(row.verdict))
    focus = next((row for row in rows if row.readings and row.time.read_s), None)
    trace = trace_of(focus) if focus else None
    reading = _telling(focus) if focus else None
    return render_page(
        "verification.html",
        result=result,
        document=document,
        sensor=sensor,
        most=_MOST_SHOWN,
        findings=sorted(result.findings, key=lambda finding: -severity(finding.verdict)),
        rows=rows,
        focus=focus,
        overview=plot_rows(result.rows) if len(rows) > 1 and focus else None,
        timeline=plot_timeline(focus) if focus and (trace or len(rows) == 1) else None,
        close_look=plot_close_look(trace, reading) if trace and reading else None,
    )


def _telling(row: RowVerdict) -> Reading:
    """The middle one of the windows of a violation, as those at the edges are mixed. Otherwise the farthest."""
    spans = [(each.start_s or 0, each.end_s or 0) for each in row.findings if each.verdict == "violation"]
    within = (each for each in row.readings if any(start_s <= each.start_s < end_s for start_s, end_s in spans))
    if against := [each for each in within if each.state == "disagrees"]:
        return sorted(against, key=lambda each: each.score)[len(against) // 2]
    return max(row.readings, key=lambda each: each.score)
