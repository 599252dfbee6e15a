"""Run the health checks over a whole trace, without computing any feature."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from powersig.dsp import health, mains
from powersig.dsp.front_end import FrontEnd, Window
from powersig.dsp.half import widen
from powersig.dsp.totals import Totals
from powersig.dsp.windows import sliding_windows
from powersig.trace import Trace


@dataclass(frozen=True)
class Checkup:
    """The stretches that fail a check, without their samples, and a line for each kind of hum that was removed."""

    troubled: tuple[Window, ...]
    hum: tuple[str, ...] = ()

    def problems(self) -> dict[str, str]:
        """Give one line for each kind of problem, with where it first occurs."""
        counts = Counter(window.problem.kind for window in self.troubled if window.problem)
        lines: dict[str, str] = {}
        for window in self.troubled:
            if window.problem and window.problem.kind not in lines:
                more = counts[window.problem.kind] - 1
                where = f"{window.start_s:.6g} to {window.end_s:.6g} s" + (f", and {more:,} more" if more else "")
                lines[window.problem.kind] = f"{window.problem} ({where})"
        return lines


def check_up(trace: Trace, totals: Totals, front_end: FrontEnd, window_s: float) -> Checkup:
    """Check each window as `classify` would, or the trace as a whole if no window fits."""
    longest_s, troubled, hums = totals.longest_segment / trace.rate_hz, [], Counter[str]()
    unfit = health.check_sensor(trace, trace.sensor)
    if unfit or longest_s < window_s / 2:
        problems = [unfit or health.check_length(longest_s, window_s, beside_gap=totals.segments > 1)]
    else:
        with np.errstate(all="ignore"):
            for each in sliding_windows(trace, front_end, window_s=window_s, cover_end=True):
                if each.problem:
                    troubled.append(Window(each.start_s, each.end_s, problem=each.problem))
                else:
                    hums.update(note for note in each.notes if note in mains.NOTES.values())
        problems = [window.problem for window in troubled if window.problem]
    if unfit or longest_s < window_s:
        problems += _whole_problems(trace, totals)
        troubled = [Window(totals.start_s, totals.end_s, problem=problem) for problem in problems]
    return Checkup(tuple(troubled), tuple(f"{n:,} window{'s' * (n != 1)}: {hum}" for hum, n in hums.items()))


def _whole_problems(trace: Trace, totals: Totals) -> list[health.Problem]:
    """Whoever made a trial capture that is too short wants to know whether the next one will be any good."""
    found = [health.check_invalid(totals.invalid / totals.samples, trace.sensor)]
    head = next(trace.blocks()).samples
    if len(head := widen(head[np.isfinite(head)])) > 1:
        found.append(health.check_flat(np.array([[totals.low, totals.high]])))
        if trace.sensor == "probe":
            found.append(health.check_clipping(head, totals.overrange / totals.samples))
    return [problem for problem in found if problem]
