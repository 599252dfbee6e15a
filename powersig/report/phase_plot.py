"""The picture that `phases` draws: the envelope, shaded by phase."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from powersig.dsp.spectrum import FRAME_S
from powersig.features.phases import Phases
from powersig.report.figures import BLUE, GREY, ORANGE, literal, new_figure

_COLOURS = {"forward": BLUE, "backward": "#009E73", "update": ORANGE, "busy": "#F0E442", "quiet": GREY}
_ALPHA = 0.35
_CLOSE_STEPS = 2.5


def plot_phases(found: Phases) -> Figure:
    """Draw the opening of a recording, and below it a few steps from close by."""
    times_s, _ = found.opening
    step = found.step
    figure = new_figure(11, 6)
    period = f"step {step.period_s:.4g} s, wander {step.wander:.1%}" if step else "no step period found"
    name = "".join(each for each in Path(found.source).name[:60] if each.isprintable())
    figure.suptitle(literal(f"{name}, {found.evidence}: {period}"), size=11)
    whole, close = figure.subplots(2)
    start_s, end_s = float(times_s[0]), float(times_s[-1])
    shown_s = len(times_s) * FRAME_S
    partial = shown_s < found.examined_s - 0.01
    _draw(whole, found, end_s, f"The first {shown_s:.3g} s of {found.examined_s:.6g} s" if partial else "All of it")
    _draw(close, found, min(start_s + (_CLOSE_STEPS * step.period_s if step else shown_s / 5), end_s), "Close up")
    if handles := [
        Patch(color=_COLOURS[phase], alpha=_ALPHA, label=phase) for phase in _COLOURS if phase in found.seconds
    ]:
        figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
    return figure


def _draw(axes: Axes, found: Phases, end_s: float, title: str) -> None:
    times_s, envelope = found.opening
    # The line is broken where time was left out.
    broken = np.where(np.diff(times_s, prepend=times_s[0]) > 2 * FRAME_S, np.nan, envelope)
    axes.plot(times_s, broken, color="black", linewidth=0.5)
    for phase, colour in _COLOURS.items():
        spans = [(s.start_s, s.end_s - s.start_s) for s in found.stretches if s.phase == phase and s.start_s < end_s]
        axes.broken_barh(spans, (0, 1), transform=axes.get_xaxis_transform(), color=colour, alpha=_ALPHA, linewidth=0)
    axes.set_title(title, loc="left", size=10)
    axes.set(xlim=(times_s[0], end_s), ylim=(0, 1.05 * envelope.max()), xlabel="Time (s)", ylabel="Envelope / its mean")
