"""A corpus of recordings, decimated to several rates."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from powersig.corpus.cache import open_cache
from powersig.corpus.dataset import Dataset, build_dataset
from powersig.corpus.extraction import compute_entries
from powersig.corpus.loading import LabelledCorpus, base_names
from powersig.corpus.multirate import extract_at_rates, suits_probe_sets
from powersig.corpus.records import Entry, Recording
from powersig.corpus.route import open_entry
from powersig.corpus.sources import Source
from powersig.dsp.decimation import is_own_rate
from powersig.dsp.windows import check_hop
from powersig.errors import InputError
from powersig.features.feature_set import FeatureSet
from powersig.features.registry import DEFAULT_SETS, get_feature_set
from powersig.features.slow import slow_features
from powersig.parallel import Progress
from powersig.trace import Trace, format_rate

NEEDS_RECORDINGS = "Name a manifest or a folder of recordings; `powersig simulate corpus` writes one"


@dataclass(frozen=True)
class Common:
    """What some recordings have in common. All come from the same kind of sensor as the `first`."""

    first: Trace
    level: bool
    at_own_rate: frozenset[float]


@dataclass(frozen=True)
class RateCorpus:
    """The same recordings at each rate, fastest first."""

    by_rate: Mapping[float, LabelledCorpus]
    common: Common


def load_at_rates(
    sources: Sequence[Source],
    sets: Mapping[float, FeatureSet],
    common: Common,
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


def in_common(sources: Sequence[Source], rates: Sequence[float]) -> Common:
    """Open every recording before the long work starts, to refuse at once what cannot be done."""
    common, failure = None, InputError("corpora", "has no recording", NEEDS_RECORDINGS)
    for entry in (entry for source in sources for entry in source.entries):
        try:
            trace = open_entry(entry, Path.cwd())
        except InputError as error:  # it is reported when its turn comes
            failure = error
            continue
        if rates[0] > trace.rate_hz and not is_own_rate(trace, rates[0]):
            cause = f"was recorded at {format_rate(trace.rate_hz)}, and --rates asks for {format_rate(rates[0])}"
            raise InputError(entry.source, cause, f"Give rates up to {trace.rate_hz:.10g}")
        common = common or Common(trace, True, frozenset(rates))
        if trace.sensor != common.first.sensor:
            cause = f"comes from a {trace.sensor}, and {common.first.source} from a {common.first.sensor}"
            raise InputError(entry.source, cause, "Study one kind of sensor at a time")
        common = replace(
            common,
            level=common.level and (trace.sensor == "meter" or trace.coupling == "dc"),
            at_own_rate=frozenset(rate_hz for rate_hz in common.at_own_rate if is_own_rate(trace, rate_hz)),
        )
    if common is None:
        raise failure
    return common


def sets_for_rates(
    rates: Sequence[float], common: Common, choice: str | FeatureSet | None, window_s: float | None, hop_s: float | None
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


def _datasets(
    name: str, read: Sequence[Sequence[Recording]], sets: Mapping[float, FeatureSet]
) -> tuple[list[Dataset], list[str]]:
    """A dataset for each rate, of the recordings that are usable at all of them."""
    by_rate: list[list[Recording]] = [[] for _ in sets]
    for copies in read:
        # Where one rate has no healthy window, that copy stands in for all, and is left out with its reason.
        unusable = next((copy for copy in copies if all(window.problem for window in copy.windows)), None)
        for recordings, copy in zip(by_rate, copies, strict=True):
            recordings.append(unusable or copy)
    built = [
        build_dataset(name, recordings, each.columns) for recordings, each in zip(by_rate, sets.values(), strict=True)
    ]
    for rate_hz, (dataset, _) in zip(sets, built, strict=True):
        if not np.array_equal(dataset.sources, built[0][0].sources):
            cause = f"has other usable recordings at {format_rate(rate_hz)} than at the fastest rate"
            raise InputError(name, cause, "Check that the columns of --set are defined for every recording")
    return [dataset for dataset, _ in built], list(dict.fromkeys(note for _, notes in built for note in notes))
