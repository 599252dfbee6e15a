"""`phases`: the step period and the phase boundaries of a recording."""

import os

from powersig.features.phases import PHASES, Phases, search_phases
from powersig.trace import ReadOptions
from powersig.workflows.inspect import Recording, open_recording

# Twice the features' window, so that it holds three steps of a large model that accumulates gradients.
_WINDOW_S = 10.0


def find_phases(
    recording: Recording,
    *,
    plot: str | os.PathLike[str] | None = None,
    window_s: float | None = None,
    options: ReadOptions | None = None,
) -> Phases:
    """Find the step period and the stretches of forward pass, backward pass and update, in constant memory.

    `window_s` is how much is looked at at once: by default 10 s, and never more than the recording has. `plot` names a
    picture of the first 10 s.
    """
    wanted_s = PHASES.with_window(_WINDOW_S if window_s is None else window_s).window_s
    found = search_phases(open_recording(recording, options, out=plot), wanted_s)
    if plot is not None:
        from powersig.report.figures import save_figure  # matplotlib is slow to import
        from powersig.report.trace_plots import plot_phases

        save_figure(plot_phases(found), plot)
    return found
