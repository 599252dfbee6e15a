"""Find the phases of a whole trace, in the windows of it that are healthy."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from powersig.dsp import health
from powersig.dsp.front_end import Window
from powersig.dsp.windows import sliding_windows
from powersig.errors import InputError
from powersig.features.phase_track import MAX_LISTED, Phases, PhaseTrack
from powersig.features.phases import PHASES
from powersig.trace import Trace

_SHORTEST_S = 0.1


def search_phases(trace: Trace, wanted_s: float) -> Phases:
    """Look at `wanted_s` at once, or at the longest stretch without a gap if that is shorter."""
    if problem := health.check_sensor(trace, "probe"):
        raise InputError(trace.source, f"shows no phases ({problem})", "Record with a current probe")
    length_s = _longest_up_to(trace, wanted_s)
    if length_s < min(_SHORTEST_S, wanted_s):
        cause = f"has {length_s:.3g} s without a gap, and phases need {_SHORTEST_S:g} s"
        raise InputError(trace.source, cause, "Record several steps, and check --start and --end")
    first_problems: dict[str, str] = {}
    problems, notes = Counter[str](), dict[str, None]()

    def healthy() -> Iterator[Window]:
        for window in sliding_windows(trace, PHASES.front_end, window_s=length_s, hop_s=length_s / 2, cover_end=True):
            notes.update(dict.fromkeys(window.notes))
            if window.problem is None:
                yield window
            else:
                problems[window.problem.kind] += 1
                where = f"{window.problem}; first at {window.start_s:.6g} to {window.end_s:.6g} s"
                first_problems.setdefault(window.problem.kind, where)

    track = PhaseTrack()
    track.follow(healthy())
    if not track.examined_s:
        cause = f"has no healthy stretch ({next(iter(first_problems.values()))})"
        raise InputError(trace.source, cause, "See what `powersig inspect` says, and record again")
    left_out = (f"{problems[kind]:,} windows were left out ({where})" for kind, where in first_problems.items())
    found = track.result(trace.source, trace.evidence, [*trace.warnings, *notes, *left_out])
    if found.stretch_count > MAX_LISTED:
        cut = f"only the first {MAX_LISTED:,} stretches are listed; --start moves on, and the totals cover them all"
        found = replace(found, warnings=(*found.warnings, cut))
    return found


def _longest_up_to(trace: Trace, enough_s: float) -> float:
    """The length of the longest stretch without a gap. Reading stops once one is long enough."""
    segment, run, longest = None, 0, 0
    for block in trace.blocks():
        segment, run = block.segment, len(block.samples) + (run if block.segment == segment else 0)
        longest = max(longest, run)
        if longest >= enough_s * trace.rate_hz:
            return enough_s
    return longest / trace.rate_hz
