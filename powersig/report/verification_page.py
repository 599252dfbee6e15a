"""The page of a report: the verdict in plain words first, and the detail for experts last. docs/report.md shows it."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from powersig.audit.reference.contents import Reference
from powersig.audit.verdict import Reading, RowVerdict, Verification, severity
from powersig.report import phrases, verification_summary
from powersig.report.page import render_page
from powersig.report.verification_curves import compare, draw_timelines
from powersig.report.verification_findings import group_findings
from powersig.report.verification_map import draw_map
from powersig.trace import Sensor, Trace

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_SHOWN = 60
_MOST_OF_A_KIND = 8


def render_verification(
    result: Verification,
    document: Mapping[str, Any],
    sensor: Sensor,
    reference: Reference | None,
    trace_of: Callable[[RowVerdict], Trace | None],
) -> bytes:
    """`document` holds the hashes. `trace_of` gives the samples behind a row, if there are any."""
    groups = group_findings(result)
    drawn = draw_map(result, groups)
    rows = sorted(result.rows, key=lambda row: -severity(row.verdict))
    focus = next((row for row in rows if row.readings and row.time.read_s), None)
    return render_page(
        "verification.html",
        result=result,
        document=document,
        sensor=sensor,
        say=phrases,
        summary=verification_summary,
        most=_MOST_SHOWN,
        groups=groups,
        findings=[(group, compare(group, reference, sensor)) for group in groups if group.verdict != "consistent"],
        listed=[each for group in groups for each in group.listed(_MOST_OF_A_KIND)][:_MOST_SHOWN],
        map=drawn,
        timelines=list(draw_timelines(result, drawn, sensor)) if drawn else [],
        rows=rows,
        focus=focus,
        close_look=_close_look(focus, trace_of(focus)) if focus and sensor == "probe" else None,
    )


def _close_look(row: RowVerdict, trace: Trace | None) -> "Figure | None":
    if trace is None or trace.sensor != "probe":
        return None
    from powersig.report.verification_plots import plot_close_look  # matplotlib is slow to import

    return plot_close_look(trace, _telling(row))


def _telling(row: RowVerdict) -> Reading:
    """The middle one of the windows of a violation, as those at the edges are mixed. Otherwise the farthest."""
    spans = [(each.start_s or 0, each.end_s or 0) for each in row.findings if each.verdict == "violation"]
    within = (each for each in row.readings if any(start_s <= each.start_s < end_s for start_s, end_s in spans))
    if against := [each for each in within if each.state == "disagrees"]:
        return sorted(against, key=lambda each: each.score)[len(against) // 2]
    return max(row.readings, key=lambda each: each.score)
