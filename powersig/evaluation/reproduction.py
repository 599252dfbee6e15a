"""The paper's studies on a corpus: classification, and the same cross-validation at falling sample rates."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from powersig.corpus.extraction import embedded_rows
from powersig.corpus.rates import CommonTraits, RateCorpus, StudyCorpus, suits_probe_sets
from powersig.corpus.sources import EMBEDDED_TABLES
from powersig.detection.recipes import DEFAULT_RECIPE, get_recipe, plain_forests
from powersig.dsp.copies import is_averaged
from powersig.errors import InputError
from powersig.evaluation.metrics import Interval
from powersig.evaluation.protocol import PAPER, PAPER_DECIMATION, PAPER_EVASIONS, PAPER_FASTEST_HZ, Control, Protocol
from powersig.evaluation.scoring import Score, cautions, compare_trials, feature_notes, score_trial
from powersig.interop import frame_of
from powersig.parallel import Progress
from powersig.trace import Evidence, format_rate

if TYPE_CHECKING:
    from pandas import DataFrame

PUBLISHED = {**PAPER, **PAPER_DECIMATION, "evasions": PAPER_EVASIONS}
_PAPER_TRACES = 930
_OWN_CHOICES = (
    "The paper does not give its band edges, thresholds, forest settings, eighth temporal feature or rescue statistic. "
    "Those are powersig's choices, so its recipe is followed here only as far as it was described."
)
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


@dataclass(frozen=True, kw_only=True)
class RateScore(Score):
    """A `Score` at one rate, and what it was computed from.

    `decimation` is `none`, `filtered` or `averaged`. `groups` names the kinds of feature that a `slow` set still holds.
    `macro_f1_change` is from the fastest rate, on the same folds, and `change_interval` its paired 95% bounds.
    """

    rate_hz: float
    decimation: str
    feature_set: str
    groups: tuple[str, ...]
    features: tuple[str, ...]
    macro_f1_change: float
    change_interval: Interval


@dataclass(frozen=True)
class RateStudy:
    """Scores by rate, fastest first, on the same recordings and the same folds.

    `majority_accuracy` is what always giving the commonest label scores, and `control` what shuffled labels do at the
    fastest rate. `notes` say how to read the figures, `warnings` what was set aside, and `errors` which files failed.
    """

    corpus: str
    evidence: Evidence
    recipe: str
    recordings: int
    families: int
    folds: int
    shuffles: int
    window_s: float
    rates: tuple[RateScore, ...]
    majority_accuracy: float
    control: Control | None
    paper: Mapping[str, object]
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    errors: tuple[InputError, ...]

    def to_frame(self) -> "DataFrame":
        """A row for each rate."""
        return frame_of(self.rates, without=("accuracy_by_family", "mistakes", "calibration"))


def study_rates(corpus: RateCorpus, recipe: object, protocol: Protocol, *, control: bool) -> RateStudy:
    """Cross-validate a recipe at each rate. The recordings and the seed are the same, and so the folds are."""
    fastest, common = next(iter(corpus.by_rate.values())), corpus.common
    dataset, window_s, trials, scores = fastest.dataset, fastest.feature_set.window_s, [], []
    for rate_hz, each in corpus.by_rate.items():
        used, at_rate = each.feature_set, replace(protocol, progress=_at_rate(protocol.progress, rate_hz))
        trials.append(at_rate.over(each.dataset, used.columns).run(get_recipe(recipe, used, protocol.seed)))
        loss = compare_trials(trials[0], trials[-1], "")
        lowered = "averaged" if is_averaged(common.first, rate_hz) else "filtered"
        score = RateScore(
            **vars(loss.score),
            rate_hz=rate_hz,
            decimation="none" if rate_hz in common.at_own_rate else lowered,
            feature_set=used.name,
            groups=() if suits_probe_sets(common.first, rate_hz) else tuple(used.views),
            features=used.names,
            macro_f1_change=0.0 - loss.macro_f1_difference,
            change_interval=(0.0 - loss.difference_interval[1], 0.0 - loss.difference_interval[0]),
        )
        scores.append(score)
    first = protocol.over(dataset, fastest.feature_set.columns)
    own, notes = get_recipe(recipe, fastest.feature_set, protocol.seed), _notes(min(corpus.by_rate), window_s, common)
    return RateStudy(
        corpus=", ".join(fastest.names),
        evidence=dataset.evidence,
        recipe=own.name,
        recordings=len(dataset.labels),
        families=len(np.unique(dataset.families)),
        folds=int(first.plan.max()) + 1,
        shuffles=len(first.plan),
        window_s=window_s,
        rates=tuple(scores),
        majority_accuracy=float(np.unique(dataset.labels, return_counts=True)[1].max() / len(dataset.labels)),
        control=first.control(own, protocol.seed) if control else None,
        paper={"source": PAPER["source"], "corpus": PAPER["corpus"], **PAPER_DECIMATION},
        notes=(*notes, *([_SIMULATED] if dataset.evidence != "measured" else [])),
        warnings=fastest.warnings,
        errors=fastest.errors,
    )


def _at_rate(progress: Progress | None, rate_hz: float) -> Progress | None:
    return progress and (lambda task, done, total: progress(f"{task} at {format_rate(rate_hz)}", done, total))


def _notes(slowest_hz: float, window_s: float, common: CommonTraits) -> list[str]:
    if suits_probe_sets(common.first, slowest_hz):
        return []
    notes = [_REFITTED] if common.first.sensor == "probe" else []
    if common.level:
        return [*notes, _LEVEL]
    if is_averaged(common.first, slowest_hz):
        count = round(slowest_hz * window_s)
        notes.append(_NO_LEVEL.format(window_s=window_s, rate=format_rate(slowest_hz), count=count))
    return notes


@dataclass(frozen=True)
class RecipeResult:
    """One recipe at one rate, on held-out families. `false_alarms` is the share of other work that got each label."""

    recipe: str
    feature_set: str
    rate_hz: float | None
    accuracy: float
    macro_f1: float
    recall: Mapping[str, float]
    false_alarms: Mapping[str, float]
    intervals: Mapping[str, Interval]


def compared_recipes(seed: int) -> dict[str, object]:
    return {"paper": plain_forests(seed), "powersig": DEFAULT_RECIPE}


def score_study(study: StudyCorpus, protocol: Protocol) -> tuple[dict[str, tuple[RecipeResult, ...]], int, list[str]]:
    """The unhardened results of each recipe, fastest rate first; the number of shuffles; and the notes."""
    recipes = compared_recipes(protocol.seed)
    results: dict[str, tuple[RecipeResult, ...]] = dict.fromkeys(recipes, ())
    notes = [_OWN_CHOICES, *study.notes]
    for rate_hz, corpora in study.by_rate.items():
        for (name, recipe), own in zip(recipes.items(), corpora, strict=True):
            used, fitted = own.feature_set, get_recipe(recipe, own.feature_set, protocol.seed)
            validation = protocol.over(own.dataset.select(own.dataset.genuine), used.columns)
            score = score_trial(validation.run(fitted))
            figures = score.accuracy, score.macro_f1, score.recall, score.false_alarms, score.intervals
            results[name] += (RecipeResult(fitted.name, used.name, rate_hz, *figures),)
            notes += [*cautions(validation.dataset, fitted), *feature_notes(used)]
    return results, len(validation.plan), notes


@dataclass(frozen=True)
class Difference:
    """Between the two values of one feature, as a share of the larger."""

    median: float
    largest: float


@dataclass(frozen=True)
class Parity:
    """The embedded rows have five significant figures, so differences under 0.0001 are rounding."""

    captures: int
    differences: Mapping[str, Difference]


def parity_with_embedded(study: StudyCorpus) -> Parity | None:
    """Hold the `survey` features against the original extractor's rows of the same captures. None if there are none."""
    rows = embedded_rows(EMBEDDED_TABLES[:1])
    theirs = {(each.tags.workload, each.tags.capture): each.windows[0].features for each in rows}
    pairs = [
        (each.windows[0].features, theirs[key])
        for each in study.survey
        if each.evidence == "measured" and each.windows[0].features
        if (key := (each.tags.workload, each.tags.capture)) in theirs
    ]
    if not pairs:
        return None
    names = list(pairs[0][1])
    values = np.array([[[features[name] for name in names] for features in pair] for pair in pairs])
    shares = np.abs(values[:, 0] - values[:, 1]) / np.maximum(np.abs(values).max(axis=1), 1e-12)
    found = map(Difference, np.median(shares, axis=0).tolist(), shares.max(axis=0).tolist())
    return Parity(len(pairs), dict(zip(names, found, strict=True)))


def unanswered(study: StudyCorpus, parity: Parity | None) -> Iterator[str]:
    """Where the study falls short of the paper's."""
    rate_hz, (corpus, _) = next(iter(study.by_rate.items()))
    dataset = corpus.dataset
    if dataset.evidence != "measured":
        yield "The corpus is simulated, wholly or in part, so no figure here confirms or refutes the paper."
    if (count := int(dataset.genuine.sum())) < _PAPER_TRACES:
        yield f"The paper scores {_PAPER_TRACES} genuine traces, and this corpus has {count}."
    if not corpus.feature_set.name.startswith("paper"):
        yield f"The paper's features need a probe's samples. Its forests run on the {corpus.feature_set.name} features."
    if rate_hz is None:
        yield "The decimation study, the shipped model's score and a new model all need a probe's samples."
    elif len(study.by_rate) == 1:
        yield "The decimation study needs a probe's samples at more than 38 kS/s."
    elif rate_hz and rate_hz < 0.99 * PAPER_FASTEST_HZ:
        yield f"The recordings have {format_rate(rate_hz)}, so the paper's higher rates and bands cannot be tried."
    if absent := [name for name in PAPER_EVASIONS if name not in dataset.strategies]:
        yield f"The corpus has no {', '.join(absent)}."
    if parity is None:
        yield "The extractor can be checked only on the public dataset's own waveforms; see `powersig fetch`."
