"""Compute a feature set over a whole trace."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from powersig.dsp.front_end import Window
from powersig.dsp.health import Problem
from powersig.dsp.windows import sliding_windows
from powersig.errors import InputError
from powersig.features.feature_set import FeatureSet
from powersig.trace import Trace


@dataclass(frozen=True)
class WindowFeatures:
    """The features of one window, empty if there are none. With a `problem`, they are not fit to be judged."""

    start_s: float
    end_s: float
    features: Mapping[str, float]
    problem: Problem | None = None
    noise_only: bool = False


@dataclass(frozen=True)
class TraceFeatures:
    """Windows that account for a whole trace, and what its reader and the front end had to say."""

    windows: tuple[WindowFeatures, ...]
    warnings: tuple[str, ...]


def healthy_share(windows: Sequence[WindowFeatures]) -> float:
    """The share of a recording's time that healthy windows cover. An end too short for a window does not count."""

    def covered_s(chosen: list[WindowFeatures]) -> float:
        total, reached = 0.0, -math.inf
        for window in sorted(chosen, key=lambda each: each.start_s):
            total += max(window.end_s - max(window.start_s, reached), 0)
            reached = max(reached, window.end_s)
        return total

    whole_s = covered_s([window for window in windows if not (window.problem and window.problem.kind == "too-short")])
    return covered_s([window for window in windows if not window.problem]) / whole_s if whole_s else 1.0


def extract(
    trace: Trace, feature_set: FeatureSet, *, hop_s: float | None = None, cover_end: bool = False
) -> TraceFeatures:
    """Stream a trace through the front end and compute the features of each window. See `sliding_windows`."""
    windows = []
    notes: Counter[str] = Counter()
    front_end, window_s = feature_set.front_end, feature_set.window_s
    for window in sliding_windows(trace, front_end, window_s=window_s, hop_s=hop_s, cover_end=cover_end):
        notes.update(window.notes)
        windows.append(window_features(window, feature_set))
    return TraceFeatures(tuple(windows), trace_warnings(trace, feature_set, notes, len(windows)))


def trace_warnings(trace: Trace, feature_set: FeatureSet, notes: Mapping[str, int], windows: int) -> tuple[str, ...]:
    """What the reader had to say, and the front end's `notes` with how many of the `windows` each is about."""
    warnings = [*trace.warnings, *(f"{count} of {windows} windows: {note}" for note, count in notes.items())]
    if feature_set.front_end.sensor == trace.sensor == "meter" and trace.unit not in ("W", ""):
        warnings.append(f"the readings are in {trace.unit}, and the meter features take them for watts")
    return tuple(warnings)


def window_features(window: Window, feature_set: FeatureSet) -> WindowFeatures:
    """Compute the features of one window, if it has samples."""
    if window.samples is None:
        return WindowFeatures(window.start_s, window.end_s, {}, window.problem)
    try:
        computed = {name: float(value) for name, value in feature_set.compute(window).items()}
    except Exception as error:
        if feature_set.compute.__module__.startswith("powersig."):
            raise
        cause = f"failed ({type(error).__name__}: {error})"
        raise InputError(f"feature set {feature_set.name}", cause, "Mend its `compute`") from error
    if missing := [name for name in feature_set.names if name not in computed]:
        cause = f"did not compute {', '.join(missing)}"
        raise InputError(f"feature set {feature_set.name}", cause, "Return a value for each of its `names`")
    features = {name: computed[name] for name in feature_set.names}
    if undefined := [name for name, value in features.items() if not math.isfinite(value)]:
        problem = Problem("non-finite", f"{', '.join(undefined)} cannot be computed")
        return WindowFeatures(window.start_s, window.end_s, {}, problem)
    return WindowFeatures(window.start_s, window.end_s, features, window.problem, window.noise_only)
