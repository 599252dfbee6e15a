"""Score a recipe at falling sample rates, and say how to read the figures."""

from dataclasses import replace

import numpy as np

from powersig.corpus.at_rates import Common, RateCorpus
from powersig.corpus.dataset import Dataset
from powersig.corpus.multirate import suits_probe_sets
from powersig.detection.recipes import get_recipe
from powersig.dsp.decimation import is_averaged
from powersig.evaluation.protocol import Protocol, Trial
from powersig.evaluation.rates import RateScore, RateStudy
from powersig.evaluation.scoring import compare_trials, score_control
from powersig.features.feature_set import FeatureSet
from powersig.parallel import Progress
from powersig.trace import format_rate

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


def study_rates(corpus: RateCorpus, recipe: object, protocol: Protocol, *, control: bool) -> RateStudy:
    """Cross-validate a recipe at each rate. The recordings and the seed are the same, and so the folds are."""
    (fastest_hz, fastest), *_ = corpus.by_rate.items()
    dataset, window_s = fastest.dataset, fastest.feature_set.window_s
    recipes, validations = {}, {}
    for rate_hz, each in corpus.by_rate.items():
        at_rate = replace(protocol, progress=_at_rate(protocol.progress, rate_hz))
        recipes[rate_hz] = get_recipe(recipe, each.feature_set, protocol.seed)
        validations[rate_hz] = at_rate.over(each.dataset, each.feature_set.columns)
    trials = {rate_hz: validations[rate_hz].run(recipes[rate_hz]) for rate_hz in recipes}
    first, notes = validations[fastest_hz], _notes(min(trials), window_s, corpus.common)
    return RateStudy(
        corpus=", ".join(fastest.names),
        evidence=dataset.evidence,
        recipe=recipes[fastest_hz].name,
        recordings=len(dataset.labels),
        families=len(np.unique(dataset.families)),
        folds=int(first.plan.max()) + 1,
        shuffles=len(first.plan),
        window_s=window_s,
        rates=tuple(
            _score(dataset, trials[rate_hz], trials[fastest_hz], rate_hz, each.feature_set, corpus.common)
            for rate_hz, each in corpus.by_rate.items()
        ),
        majority_accuracy=float(np.unique(dataset.labels, return_counts=True)[1].max() / len(dataset.labels)),
        control=score_control(dataset, first.run_control(recipes[fastest_hz], protocol.seed)) if control else None,
        notes=(*notes, *([_SIMULATED] if dataset.evidence != "measured" else [])),
        warnings=fastest.warnings,
        errors=fastest.errors,
    )


def _at_rate(progress: Progress | None, rate_hz: float) -> Progress | None:
    if progress is None:
        return None
    return lambda task, done, total: progress(f"{task} at {format_rate(rate_hz)}", done, total)


def _score(
    dataset: Dataset, trial: Trial, fastest: Trial, rate_hz: float, used: FeatureSet, common: Common
) -> RateScore:
    loss = compare_trials(dataset, fastest, trial, "")
    lowered = "averaged" if is_averaged(common.first, rate_hz) else "filtered"
    return RateScore(
        **vars(loss.score),
        rate_hz=rate_hz,
        decimation="none" if rate_hz in common.at_own_rate else lowered,
        feature_set=used.name,
        groups=() if suits_probe_sets(common.first, rate_hz) else tuple(used.views),
        features=used.names,
        macro_f1_change=0.0 - loss.macro_f1_difference,
        change_interval=(0.0 - loss.difference_interval[1], 0.0 - loss.difference_interval[0]),
    )


def _notes(slowest_hz: float, window_s: float, common: Common) -> list[str]:
    if suits_probe_sets(common.first, slowest_hz):
        return []
    notes = [_REFITTED] if common.first.sensor == "probe" else []
    if common.level:
        return [*notes, _LEVEL]
    if is_averaged(common.first, slowest_hz):
        count = round(slowest_hz * window_s)
        notes.append(_NO_LEVEL.format(window_s=window_s, rate=format_rate(slowest_hz), count=count))
    return notes
