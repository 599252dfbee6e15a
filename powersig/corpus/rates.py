"""A corpus at several sample rates, from one reading of each file.

Each rate is a decimated copy that takes the usual route to its windows.
"""

import heapq
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, repeat
from pathlib import Path

import numpy as np

from powersig.corpus.cache import open_cache
from powersig.corpus.dataset import Dataset, LabelledCorpus, base_names, build_dataset
from powersig.corpus.extraction import compute_entries
from powersig.corpus.records import Entry, Recording, open_each, open_entry
from powersig.corpus.sources import InputSource
from powersig.dsp.copies import decimated, is_own_rate
from powersig.dsp.front_end import FrontEnd, Window
from powersig.dsp.windows import check_hop, sliding_windows
from powersig.errors import InputError
from powersig.features.extract import Extractor, WindowFeatures, Windowing
from powersig.features.feature_set import FeatureSet
from powersig.features.paper import slow_features
from powersig.features.registry import DEFAULT_SETS, get_feature_set
from powersig.features.survey import SUB20K
from powersig.parallel import Progress
from powersig.trace import PROBE_MIN_RATE_HZ, Trace, format_rate

NEEDS_RECORDINGS = "Name a manifest or a folder of recordings; `powersig simulate corpus` writes one"
_LEFT_OVER = ("too-short", "gaps")


@dataclass(frozen=True)
class CommonTraits:
    """What some recordings have in common. All come from the same kind of sensor as the `first`."""

    first: Trace
    level: bool
    at_own_rate: frozenset[float]


@dataclass(frozen=True)
class RateCorpus:
    """The same recordings at each rate, fastest first."""

    by_rate: Mapping[float, LabelledCorpus]
    common: CommonTraits


def suits_probe_sets(trace: Trace, rate_hz: float) -> bool:
    """Whether the probe's feature sets accept a trace at this rate."""
    return trace.sensor == "probe" and rate_hz >= PROBE_MIN_RATE_HZ


def in_common(sources: Sequence[InputSource], rates: Sequence[float]) -> CommonTraits:
    """Open every recording before the long work starts, to refuse at once what cannot be done."""
    entries = [entry for source in sources for entry in source.entries]
    if not entries:
        raise InputError("corpora", "has no recording", NEEDS_RECORDINGS)
    traces = open_each(entries)
    first = next(traces, None) or open_entry(entries[-1], Path.cwd())  # which says why none can be opened
    level, at_own_rate = True, frozenset(rates)
    for trace in chain([first], traces):
        if rates[0] > trace.rate_hz and not is_own_rate(trace, rates[0]):
            cause = f"was recorded at {format_rate(trace.rate_hz)}, and --rates asks for {format_rate(rates[0])}"
            raise InputError(trace.source, cause, f"Give rates up to {trace.rate_hz:.10g}")
        if trace.sensor != first.sensor:
            cause = f"comes from a {trace.sensor}, and {first.source} from a {first.sensor}"
            raise InputError(trace.source, cause, "Study one kind of sensor at a time")
        level = level and (trace.sensor == "meter" or trace.coupling == "dc")
        at_own_rate = frozenset(rate_hz for rate_hz in at_own_rate if is_own_rate(trace, rate_hz))
    return CommonTraits(first, level, at_own_rate)


def sets_for_rates(
    rates: Sequence[float],
    common: CommonTraits,
    choice: str | FeatureSet | None,
    window_s: float | None,
    hop_s: float | None,
) -> dict[float, FeatureSet]:
    """The chosen set, by default the sensor's, at the rates that suit it, and `slow` features at the others."""
    chosen = DEFAULT_SETS[common.first.sensor] if choice is None else get_feature_set(choice)
    if choice is not None and not (chosen.front_end.sensor == "probe" and suits_probe_sets(common.first, rates[0])):
        cause = f"{chosen.name} would be used at none of these rates"
        raise InputError("--set", cause, "Leave it out: it names the probe features for 38 kS/s and more")
    if window_s is not None and not 0 < window_s < math.inf:
        raise InputError("--window", f"{window_s:g} is not a length", "Give seconds, above 0")
    length_s = window_s or chosen.window_s
    sets = {
        rate_hz: chosen.with_window(length_s)
        if suits_probe_sets(common.first, rate_hz)
        else slow_features(rate_hz, length_s, level=common.level)
        for rate_hz in rates
    }
    check_hop(sets[rates[0]].front_end, length_s, hop_s)
    return sets


def load_at_rates(
    sources: Sequence[InputSource],
    sets: Mapping[float, FeatureSet],
    common: CommonTraits,
    *,
    hop_s: float | None,
    jobs: int | None,
    progress: Progress | None,
) -> RateCorpus:
    """Compute each of some `sets_for_rates` at its rate, and keep the recordings that are usable at all of them."""
    entries = [entry for source in sources for entry in source.entries]
    read, errors = read_at_rates(entries, list(sets.items()), hop_s=hop_s, jobs=jobs, progress=progress)
    datasets, set_aside = _datasets(", ".join(source.name for source in sources), read, sets)
    warnings = [warning for source in sources for warning in source.warnings]
    warnings += [f"{each[0].source}: {warning}" for each in read for warning in each[0].warnings]
    names = base_names(source.name for source in sources)
    by_rate = {
        rate_hz: LabelledCorpus(dataset, sets[rate_hz], names, (*warnings, *set_aside), errors)
        for rate_hz, dataset in zip(sets, datasets, strict=True)
    }
    return RateCorpus(by_rate, common)


def _datasets(
    name: str, read: Sequence[Sequence[Recording]], sets: Mapping[float, FeatureSet]
) -> tuple[list[Dataset], list[str]]:
    """A dataset for each rate, of the recordings that are usable at all of them."""
    # Where one rate has no healthy window, that copy stands in for all, and is left out with its reason.
    unusable = [next((c for c in copies if all(window.problem for window in c.windows)), None) for copies in read]
    built = [
        build_dataset(name, [lost or copies[n] for lost, copies in zip(unusable, read, strict=True)], each.columns)
        for n, each in enumerate(sets.values())
    ]
    for rate_hz, (dataset, _) in zip(sets, built, strict=True):
        if not np.array_equal(dataset.sources, built[0][0].sources):
            cause = f"has other usable recordings at {format_rate(rate_hz)} than at the fastest rate"
            raise InputError(name, cause, "Check that the columns of --set are defined for every recording")
    return [dataset for dataset, _ in built], list(dict.fromkeys(note for _, notes in built for note in notes))


def read_at_rates(
    entries: Sequence[Entry],
    sets: Sequence[tuple[float, FeatureSet]],
    *,
    hop_s: float | None = None,
    jobs: int | None,
    progress: Progress | None,
) -> tuple[list[list[Recording]], tuple[InputError, ...]]:
    """For each entry that can be read a recording for each set, and the errors of the others. One at least has to."""
    cache = open_cache([each for _, each in sets], "at rates", [rate_hz for rate_hz, _ in sets], hop_s)
    compute = partial(extract_at_rates, sets=sets, hop_s=hop_s)
    outcomes = compute_entries(compute, entries, cache, task="Decimating", jobs=jobs, progress=progress)
    errors = tuple(each for each in outcomes if isinstance(each, InputError))
    if len(errors) == len(outcomes):
        raise errors[0]
    return [each for each in outcomes if not isinstance(each, InputError)], errors


def extract_at_rates(
    entry: Entry, trace: Trace, *, sets: Sequence[tuple[float, FeatureSet]], hop_s: float | None = None
) -> list[Recording]:
    """Compute each set at its rate. A stretch that is unhealthy as it was recorded is marked so at every rate."""
    window_s = sets[0][1].window_s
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
    found: list[list[WindowFeatures]] = [[] for _ in sets]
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
    warnings = (*trace.warnings, *(f"{count} windows: {note}" for note, count in notes.items()))
    evidence = entry.evidence or trace.evidence
    return [
        Recording(entry.source, entry.tags, tuple(_marked(w, faults) for w in each), evidence, warnings, trace.sensor)
        for each in found
    ]


def _slowly(feature_set: FeatureSet, rate_hz: float, hop_s: float | None) -> Windowing:
    """Cut windows as for a meter, which keeps the level and accepts a slow rate."""
    hop_s = None if hop_s is None else min(max(hop_s, 1 / rate_hz), feature_set.window_s)
    return Windowing(feature_set, hop_s, front_end=FrontEnd("meter", rate_hz))


def _marked(window: WindowFeatures, faults: list[Window]) -> WindowFeatures:
    # Windows at different rates agree only to within a sample, so touching a fault is not overlapping it.
    margin_s = 0.02 * (window.end_s - window.start_s)
    overlapping = (f for f in faults if f.start_s < window.end_s - margin_s and f.end_s > window.start_s + margin_s)
    return replace(window, problem=next((fault.problem for fault in overlapping), window.problem))
