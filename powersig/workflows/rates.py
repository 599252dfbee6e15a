"""`evaluate --rates`: the paper's decimation study, continued down to the rates of power meters."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from powersig.corpus.cache import open_cache
from powersig.corpus.dataset import Dataset, build_dataset
from powersig.corpus.extraction import compute_entries, open_entry
from powersig.corpus.multirate import extract_at_rates, suits_probe_sets
from powersig.corpus.records import Entry, Recording
from powersig.corpus.sources import Inputs, Source, open_sources
from powersig.detection.recipes import get_recipe
from powersig.dsp.decimation import is_averaged, is_own_rate
from powersig.dsp.health import METER_MIN_RATE_HZ
from powersig.dsp.windows import check_hop
from powersig.errors import InputError
from powersig.evaluation.protocol import CrossValidation, Trial, plan_folds
from powersig.evaluation.rates import RateScore, RateStudy
from powersig.evaluation.scoring import compare_trials, score_control
from powersig.features.feature_set import FeatureSet
from powersig.features.registry import DEFAULT_SETS, get_feature_set
from powersig.features.slow import slow_features
from powersig.parallel import Progress
from powersig.trace import ReadOptions, Trace, format_rate

_NEEDS_RECORDINGS = "Name a manifest or a folder of recordings; `powersig simulate corpus` writes one"
_REFITTED = (
    "A classifier is fitted anew at each rate. Below 38 kS/s it gets the `slow` features, which hold what each rate "
    "can still carry, so a change there comes from the features as well as the rate. `classify` refuses those rates."
)
_NO_LEVEL = (
    "The level is not used, as not all recordings are known to pass DC (--coupling dc says that they do). A coil's "
    "mean over an interval shows only how the load differs between its two ends, so {window_s:g} s at {rate} are "
    "{count} such differences. That is not what a power meter sees: a DC clamp or a meter shows that, and longer "
    "windows show more of either."
)
_LEVEL = (
    "The `slow` features include the mean level in the recordings' unit, so all must share one calibration. The level "
    "shows how hard a GPU works, which may tell the labels of one corpus apart and not those of another."
)
_SIMULATED = "Simulated recordings show what the simulator keeps at each rate. They are no evidence about hardware."


@dataclass(frozen=True)
class _Facts:
    """What the recordings have in common. All come from the same kind of sensor as the `first`."""

    first: Trace
    level: bool
    at_own_rate: frozenset[float]


def evaluate_rates(
    corpora: Inputs | None,
    rates_hz: Iterable[float],
    *,
    recipe: object = None,
    feature_set: str | FeatureSet | None = None,
    folds: int | None = None,
    shuffles: int | None = None,
    seed: int = 0,
    control: bool = True,
    out: str | os.PathLike[str] | None = None,
    window_s: float | None = None,
    hop_s: float | None = None,
    options: ReadOptions | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> RateStudy:
    """Decimate a corpus of recordings to each rate, and cross-validate on the same folds of families at all of them.

    `feature_set` is used from 38 kS/s up, and features made for the rate below that. `out` names a folder for the
    table and the plot. The other arguments are those of `evaluate`.
    """
    rates = _checked(rates_hz)
    sources = _recorded(corpora, options or ReadOptions())
    name = ", ".join(source.name for source in sources)
    entries = [entry for source in sources for entry in source.entries]
    facts = _survey(entries, rates)
    sets = _feature_sets(rates, facts, feature_set, window_s, hop_s)
    recipes = [get_recipe(recipe, each, seed) for each in sets.values()]
    compute = partial(extract_at_rates, sets=list(sets.items()), hop_s=hop_s)
    cache = open_cache(sets.values(), "at rates", rates, hop_s)
    outcomes = compute_entries(compute, entries, cache, task="Decimating", jobs=jobs, progress=progress)
    errors = tuple(outcome for outcome in outcomes if isinstance(outcome, InputError))
    if not (read := [outcome for outcome in outcomes if not isinstance(outcome, InputError)]):
        raise errors[0]
    datasets, set_aside = _datasets(name, read, sets)
    plan = plan_folds(datasets[0], folds=folds, shuffles=shuffles, seed=seed)
    validations = [
        CrossValidation(dataset, each.columns, plan, jobs, _at_rate(progress, rate_hz))
        for dataset, (rate_hz, each) in zip(datasets, sets.items(), strict=True)
    ]
    trials = [validation.run(each) for validation, each in zip(validations, recipes, strict=True)]
    dataset, length_s = datasets[0], sets[rates[0]].window_s
    warnings = [warning for source in sources for warning in source.warnings]
    warnings += [f"{each[0].source}: {warning}" for each in read for warning in each[0].warnings]
    study = RateStudy(
        corpus=", ".join(Path(source.name).resolve().name for source in sources),
        evidence=dataset.evidence,
        recipe=recipes[0].name,
        recordings=len(dataset.labels),
        families=len(np.unique(dataset.families)),
        folds=int(plan.max()) + 1,
        shuffles=len(plan),
        window_s=length_s,
        rates=tuple(
            _score(dataset, trial, trials[0], r, sets[r], facts) for r, trial in zip(rates, trials, strict=True)
        ),
        majority_accuracy=float(np.unique(dataset.labels, return_counts=True)[1].max() / len(dataset.labels)),
        control=score_control(dataset, validations[0].run_control(recipes[0], seed)) if control else None,
        notes=(*_notes(rates[-1], length_s, facts), *([_SIMULATED] if dataset.evidence != "measured" else [])),
        warnings=(*warnings, *set_aside),
        errors=errors,
    )
    if out is not None:
        from powersig.report.rate_plot import save_rate_study  # matplotlib is slow to import

        save_rate_study(study, out)
    return study


def _checked(rates_hz: Iterable[float]) -> list[float]:
    """The rates, each once, fastest first."""
    rates = sorted({float(rate_hz) for rate_hz in rates_hz}, reverse=True)
    if not rates:
        raise InputError("--rates", "names no rate", "Give samples per second, as in 200000,38000,1000,10")
    for rate_hz in rates:
        if not METER_MIN_RATE_HZ <= rate_hz < math.inf:
            raise InputError("--rates", f"{rate_hz:g} is out of range", "Give samples per second, from 0.5 up")
    return rates


def _recorded(corpora: Inputs | None, options: ReadOptions) -> list[Source]:
    """Open corpora that hold samples."""
    sources = [] if corpora is None else open_sources(corpora, options, labelled=True)
    if not sources:
        raise InputError("--rates", "needs recordings, and the embedded measurements are features", _NEEDS_RECORDINGS)
    for source in sources:
        if source.table is not None:
            raise InputError(source.name, "is a feature table, which has no samples to decimate", _NEEDS_RECORDINGS)
    return sources


def _survey(entries: Sequence[Entry], rates: Sequence[float]) -> _Facts:
    """Open every recording before the long work starts, to refuse at once what cannot be done."""
    facts, failure = None, InputError("corpora", "has no recording", _NEEDS_RECORDINGS)
    for entry in entries:
        try:
            trace = open_entry(entry, Path.cwd())
        except InputError as error:  # it is reported when its turn comes
            failure = error
            continue
        if rates[0] > trace.rate_hz and not is_own_rate(trace, rates[0]):
            cause = f"was recorded at {format_rate(trace.rate_hz)}, and --rates asks for {format_rate(rates[0])}"
            raise InputError(entry.source, cause, f"Give rates up to {trace.rate_hz:.10g}")
        facts = facts or _Facts(trace, True, frozenset(rates))
        if trace.sensor != facts.first.sensor:
            cause = f"comes from a {trace.sensor}, and {facts.first.source} from a {facts.first.sensor}"
            raise InputError(entry.source, cause, "Study one kind of sensor at a time")
        facts = replace(
            facts,
            level=facts.level and (trace.sensor == "meter" or trace.coupling == "dc"),
            at_own_rate=frozenset(rate_hz for rate_hz in facts.at_own_rate if is_own_rate(trace, rate_hz)),
        )
    if facts is None:
        raise failure
    return facts


def _feature_sets(
    rates: Sequence[float], facts: _Facts, choice: str | FeatureSet | None, window_s: float | None, hop_s: float | None
) -> dict[float, FeatureSet]:
    chosen = DEFAULT_SETS[facts.first.sensor] if choice is None else get_feature_set(choice)
    if choice is not None and not (chosen.front_end.sensor == "probe" and suits_probe_sets(facts.first, rates[0])):
        cause = f"{chosen.name} would be used at none of these rates"
        raise InputError("--set", cause, "Leave it out: it names the probe features for 38 kS/s and more")
    if window_s is not None and not 0 < window_s < math.inf:
        raise InputError("--window", f"{window_s:g} is not a length", "Give seconds, above 0")
    length_s = window_s or chosen.window_s
    sets = {
        rate_hz: chosen.with_window(length_s)
        if suits_probe_sets(facts.first, rate_hz)
        else slow_features(rate_hz, length_s, level=facts.level)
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


def _at_rate(progress: Progress | None, rate_hz: float) -> Progress | None:
    if progress is None:
        return None
    return lambda task, done, total: progress(f"{task} at {format_rate(rate_hz)}", done, total)


def _score(
    dataset: Dataset, trial: Trial, fastest: Trial, rate_hz: float, used: FeatureSet, facts: _Facts
) -> RateScore:
    loss = compare_trials(dataset, fastest, trial, "")
    lowered = "averaged" if is_averaged(facts.first, rate_hz) else "filtered"
    return RateScore(
        **vars(loss.score),
        rate_hz=rate_hz,
        decimation="none" if rate_hz in facts.at_own_rate else lowered,
        feature_set=used.name,
        groups=() if suits_probe_sets(facts.first, rate_hz) else tuple(used.views),
        features=used.names,
        macro_f1_change=0.0 - loss.macro_f1_difference,
        change_interval=(0.0 - loss.difference_interval[1], 0.0 - loss.difference_interval[0]),
    )


def _notes(slowest_hz: float, window_s: float, facts: _Facts) -> list[str]:
    if suits_probe_sets(facts.first, slowest_hz):
        return []
    notes = [_REFITTED] if facts.first.sensor == "probe" else []
    if facts.level:
        return [*notes, _LEVEL]
    if is_averaged(facts.first, slowest_hz):
        count = round(slowest_hz * window_s)
        notes.append(_NO_LEVEL.format(window_s=window_s, rate=format_rate(slowest_hz), count=count))
    return notes
