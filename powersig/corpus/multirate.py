"""The features of a recording at several sample rates, from one reading of its file.

Each rate is a decimated copy that takes the usual route to its windows.
"""

import heapq
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import repeat

from powersig.corpus.records import Entry, Recording
from powersig.dsp.decimation import decimated
from powersig.dsp.front_end import FrontEnd, Window
from powersig.dsp.windows import sliding_windows
from powersig.features.extract import Extractor, WindowFeatures, Windowing
from powersig.features.feature_set import FeatureSet
from powersig.features.sub20k import SUB20K
from powersig.trace import PROBE_MIN_RATE_HZ, Trace

_LEFT_OVER = ("too-short", "gaps")


def suits_probe_sets(trace: Trace, rate_hz: float) -> bool:
    """Whether the probe's feature sets accept a trace at this rate."""
    return trace.sensor == "probe" and rate_hz >= PROBE_MIN_RATE_HZ


def extract_at_rates(
    entry: Entry, trace: Trace, *, sets: Sequence[tuple[float, FeatureSet]], hop_s: float | None = None
) -> list[Recording]:
    """Compute each set at its rate. A stretch that is unhealthy as it was recorded is marked so at every rate."""
    found, faults, notes = _extract(trace, sets, hop_s)
    warnings = (*trace.warnings, *(f"{count} windows: {note}" for note, count in notes.items()))
    evidence = entry.evidence or trace.evidence
    return [
        Recording(entry.source, entry.tags, tuple(_marked(w, faults) for w in each), evidence, warnings, trace.sensor)
        for each in found
    ]


def _extract(
    trace: Trace, sets: Sequence[tuple[float, FeatureSet]], hop_s: float | None
) -> tuple[list[list[WindowFeatures]], list[Window], Counter[str]]:
    chosen = [each for _, each in sets]
    window_s = chosen[0].window_s
    *copies, original = decimated(trace, [*(rate_hz for rate_hz, _ in sets), None])
    streams: list[Iterable[WindowFeatures | Window]] = [
        Extractor(copy, Windowing(each, hop_s))
        if suits_probe_sets(trace, rate_hz)
        else Extractor(replace(copy, sensor="meter"), _slowly(each, copy.rate_hz, hop_s))
        for copy, (rate_hz, each) in zip(copies, sets, strict=True)
    ]
    if suits_probe_sets(trace, trace.rate_hz):
        # A long window is checked in equal parts, which keeps memory small.
        part_s = window_s / math.ceil(window_s / SUB20K.window_s)
        streams.append(sliding_windows(original, SUB20K.front_end, window_s=part_s, cover_end=hop_s is not None))
    else:
        slow = FrontEnd("meter", original.rate_hz)
        streams.append(sliding_windows(replace(original, sensor="meter"), slow, window_s=window_s))
    found: list[list[WindowFeatures]] = [[] for _ in chosen]
    faults, notes = [], Counter[str]()
    # Taking windows in the order of time keeps the copies abreast, and so what waits between them small.
    numbered = (zip(repeat(n), stream) for n, stream in enumerate(streams))
    for n, window in heapq.merge(*numbered, key=lambda item: item[1].end_s):
        if isinstance(window, WindowFeatures):
            found[n].append(window)
            continue
        notes.update(window.notes)
        if window.problem and window.problem.kind not in _LEFT_OVER:
            faults.append(Window(window.start_s, window.end_s, problem=window.problem))
    return found, faults, notes


def _slowly(feature_set: FeatureSet, rate_hz: float, hop_s: float | None) -> Windowing:
    """Cut windows as for a meter, which keeps the level and accepts a slow rate."""
    hop_s = None if hop_s is None else min(max(hop_s, 1 / rate_hz), feature_set.window_s)
    return Windowing(feature_set, hop_s, front_end=FrontEnd("meter", rate_hz))


def _marked(window: WindowFeatures, faults: list[Window]) -> WindowFeatures:
    # Windows at different rates agree only to within a sample, so touching a fault is not overlapping it.
    margin_s = 0.02 * (window.end_s - window.start_s)
    overlapping = (f for f in faults if f.start_s < window.end_s - margin_s and f.end_s > window.start_s + margin_s)
    return replace(window, problem=next((fault.problem for fault in overlapping), window.problem))
