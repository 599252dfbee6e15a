"""Self-contained HTML pages. Their sentences lie in `templates/`, and each page extends `base.html`.

Everything that a template prints is escaped, and the page's content security policy allows no script and no outside
resource, so names and declarations from strangers stay text.
"""

import base64
import io
import re
import unicodedata
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from powersig import __version__
from powersig.audit.node.ceiling import in_figures
from powersig.audit.reference.contents import Reference
from powersig.audit.verdict import DOUBTS, Reading, RowVerdict, Verification, severity
from powersig.report import phrases
from powersig.report.charts import compare, draw_map, draw_timelines
from powersig.report.findings import group_findings, headline
from powersig.trace import Trace

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Control and formatting characters, such as the one that makes text run backwards, and halves of surrogate pairs.
_UNSEEN = ("Cc", "Cf", "Cs")


def render_page(template: str, **values: Any) -> bytes:
    """Fill a template. It has `phrases` as `say`, and the filters `png_address` (of a figure) and `percent`."""
    return _TEMPLATES.get_template(template).render(values, say=phrases, powersig_version=__version__).encode()


def render_verification(
    result: Verification,
    document: Mapping[str, Any],
    reference: Reference | None,
    trace_of: Callable[[RowVerdict], Trace | None],
) -> bytes:
    """The page of a report: the verdict in plain words first, and the detail for experts last.

    `document` holds the hashes. `trace_of` gives the samples behind a row, if there are any.
    """
    groups, sensor, close_look = group_findings(result), result.sensor, None
    drawn, rows = draw_map(result, groups), sorted(result.rows, key=lambda row: -severity(row.verdict))
    focus = next((row for row in rows if row.readings and row.time.read_s), None)
    if focus and sensor == "probe" and (trace := trace_of(focus)) and trace.sensor == "probe":
        from powersig.report.trace_plots import plot_close_look  # matplotlib is slow to import

        window = _telling(focus)
        close_look = plot_close_look(trace, window.start_s, window.end_s)
    return render_page(
        "verification.html",
        result=result,
        document=document,
        sensor=sensor,
        headline=headline(result, groups),
        groups=groups,
        doubts=DOUBTS,
        findings=[(group, compare(group, reference, sensor)) for group in groups if group.verdict != "consistent"],
        map=drawn,
        timelines=list(draw_timelines(result, drawn, sensor)) if drawn else [],
        focus=focus,
        close_look=close_look,
    )


def _telling(row: RowVerdict) -> Reading:
    """The middle one of the windows of a violation, as those at the edges are mixed. Otherwise the farthest."""
    spans = [(each.start_s or 0, each.end_s or 0) for each in row.findings if each.verdict == "violation"]
    within = (each for each in row.readings if any(start_s <= each.start_s < end_s for start_s, end_s in spans))
    if against := [each for each in within if each.state == "disagrees"]:
        return sorted(against, key=lambda each: each.score)[len(against) // 2]
    return max(row.readings, key=lambda each: each.score)


def _png_address(figure: "Figure") -> str:
    figure.savefig(stream := io.BytesIO(), format="png", metadata={"Software": None})
    return f"data:image/png;base64,{base64.b64encode(stream.getvalue()).decode()}"


def _percent(share: float | None, places: int = 1) -> str:
    return "unknown" if share is None or share != share else f"{share:.{places}%}"


def _with_powers(text: str) -> Markup:
    """Set 3 x 10^20 as print does."""
    powers = "\N{NO-BREAK SPACE}\N{MULTIPLICATION SIGN}\N{NO-BREAK SPACE}10<sup>\\1</sup>"
    return Markup(re.sub(r" x 10\^(\d+)", powers, str(escape(_visible(text)))))


def _visible(value: Any) -> Any:
    """Spell out the characters that would hide or reorder text. A message's `setting` gets quotation marks."""
    if type(value) is str:
        value = re.sub(r"(?<!\S)`([a-z_ -]{2,24})`", r"“\1”", value)
    if isinstance(value, Markup) or str(value).isprintable():
        return value
    return "".join(
        ascii(each)[1:-1] if unicodedata.category(each) in _UNSEEN and each != "\n" else each for each in str(value)
    )


_TEMPLATES = Environment(
    loader=PackageLoader("powersig.report"),
    autoescape=True,
    undefined=StrictUndefined,
    finalize=_visible,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters.update(png_address=_png_address, percent=_percent, with_powers=_with_powers, in_figures=in_figures)
