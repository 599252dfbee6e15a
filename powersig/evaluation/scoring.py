"""Evaluate a recipe or a model on a corpus, and say how to read the figures."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from powersig.corpus.dataset import Dataset, Indices, LabelledCorpus, Mask
from powersig.corpus.extraction import embedded_rows
from powersig.detection.estimators import family_strata
from powersig.detection.model import Model
from powersig.detection.recipes import BASELINE_RECIPE, DEFAULT_RECIPE, Recipe, get_recipe
from powersig.errors import InputError
from powersig.evaluation import metrics
from powersig.evaluation.metrics import RESAMPLES, Calibration, Interval, Roc, interval, roc_of, share_interval
from powersig.evaluation.protocol import PAPER, CrossValidation, Trial, fixed_trial
from powersig.interop import frame_of
from powersig.trace import LABELS, Evidence, Floats

if TYPE_CHECKING:
    from pandas import DataFrame

_OPTIMISTIC = (
    "Optimistic: the recipe is fitted inside the training folds, but its design was chosen while looking at the "
    "embedded measurements, whose families are in this corpus."
)
_OPTIMISTIC_MIX = (
    "Optimistic: no fold learns from a simulated copy of its test families, but the simulator's built-in constants "
    "were fitted to those families."
)


@dataclass(frozen=True)
class Mistake:
    """A workload that was given a wrong label. Both shares are of all its predictions."""

    workload: str
    label: str
    mostly_called: str
    share_wrong: float
    share_inconclusive: float


@dataclass(frozen=True)
class Score:
    """Metrics of a forced choice among the labels, as means over the shuffles.

    `confusion[true][predicted]` counts recordings. `false_alarms[label]` is the share of the other recordings that
    got that label. `intervals` hold 95% bounds by family, for accuracy, macro_f1 and each recall.
    `inconclusive` is the share on which `classify` would have abstained, and `outcomes` counts what it would have said:
    right, inconclusive or wrong, and among the inconclusive those that a forced choice got wrong (`wrong_withheld`).
    """

    accuracy: float
    macro_f1: float
    recall: Mapping[str, float]
    false_alarms: Mapping[str, float]
    confusion: Mapping[str, Mapping[str, float]]
    intervals: Mapping[str, Interval]
    false_alarm_intervals: Mapping[str, Interval]
    macro_f1_by_shuffle: tuple[float, ...]
    inconclusive: float
    outcomes: Mapping[str, float]
    calibration: Calibration
    recordings: int
    accuracy_by_family: Mapping[str, float]
    mistakes: tuple[Mistake, ...]


@dataclass(frozen=True)
class Control:
    """The scores with the labels shuffled among workloads: what chance achieves under the same protocol."""

    accuracy: float
    macro_f1: float


@dataclass(frozen=True)
class RecipeComparison:
    """Another recipe on the same folds. Differences are the first recipe's figure minus this one's."""

    recipe: str
    score: Score
    macro_f1_difference: float
    difference_interval: Interval
    families_better: tuple[str, ...]
    families_worse: tuple[str, ...]


@dataclass(frozen=True)
class Prediction:
    """One recording in one shuffle. `fold` is None where a fixed model was scored."""

    shuffle: int
    fold: int | None
    source: str
    workload: str
    family: str
    label: str
    predicted: str
    inconclusive: bool
    probabilities: Mapping[str, float]


def family_confusions(dataset: Dataset, trial: Trial) -> Floats:
    """Counts indexed by family (in sorted order), shuffle, true label and predicted label."""
    names, family = np.unique(dataset.families, return_inverse=True)
    counts = np.zeros((len(names), len(trial.truth), len(LABELS), len(LABELS)))
    np.add.at(counts, (family, np.arange(len(trial.truth))[:, None], trial.truth, trial.predicted), 1)
    return counts


def family_weights(dataset: Dataset) -> Floats:
    """How often each family, in sorted order, is in each corpus that is drawn from them with replacement.

    Model families and non-AI kernels are drawn apart, so that every label stays in. The draws are the same for any
    trial on a dataset, which makes differences between trials paired.
    """
    rng = np.random.default_rng(0)
    weights = np.zeros((RESAMPLES, len(np.unique(dataset.families))))
    for stratum in family_strata(dataset.families, dataset.labels):
        weights[:, stratum] = metrics.draw_families(len(stratum), rng)
    return weights


def score_trial(dataset: Dataset, trial: Trial) -> Score:
    """Compute every metric."""
    by_family = family_confusions(dataset, trial)
    by_shuffle, resampled = by_family.sum(axis=0), np.tensordot(family_weights(dataset), by_family, 1)
    present = {label: n for n, label in enumerate(LABELS) if label in dataset.labels}
    right, said, shuffles = trial.predicted == trial.truth, trial.conclusive, len(trial.truth)
    outcomes = {"right": right & said, "inconclusive": ~said, "wrong": ~right & said, "wrong_withheld": ~right & ~said}
    family_accuracy = metrics.accuracy(by_family).mean(axis=1)
    confusion = [dict(zip(LABELS, row, strict=True)) for row in by_shuffle.mean(axis=0).tolist()]

    def bounds(metric: Floats, label: str, *, of_own: bool) -> Interval:
        families = set(dataset.families[(dataset.labels == label) == of_own])
        return share_interval(metric[..., present[label]], len(families))

    return Score(
        accuracy=float(metrics.accuracy(by_shuffle).mean()),
        macro_f1=float(metrics.macro_f1(by_shuffle).mean()),
        recall={label: float(metrics.recall(by_shuffle)[:, n].mean()) for label, n in present.items()},
        false_alarms={label: float(metrics.false_alarms(by_shuffle)[:, n].mean()) for label, n in present.items()},
        confusion=dict(zip(LABELS, confusion, strict=True)),
        intervals={
            "accuracy": share_interval(metrics.accuracy(resampled), len(by_family)),
            "macro_f1": share_interval(metrics.macro_f1(resampled), len(by_family)),
            **{label: bounds(metrics.recall(resampled), label, of_own=True) for label in present},
        },
        false_alarm_intervals={each: bounds(metrics.false_alarms(resampled), each, of_own=False) for each in present},
        macro_f1_by_shuffle=tuple(metrics.macro_f1(by_shuffle).tolist()),
        inconclusive=float(np.mean(~said)),
        outcomes={name: int(marked.sum()) / shuffles for name, marked in outcomes.items()},
        calibration=metrics.calibration(trial.probabilities, trial.truth),
        recordings=len(dataset.labels),
        accuracy_by_family=dict(zip(np.unique(dataset.families).tolist(), family_accuracy.tolist(), strict=True)),
        mistakes=_mistakes(dataset, trial),
    )


def _mistakes(dataset: Dataset, trial: Trial) -> tuple[Mistake, ...]:
    predicted = trial.predicted
    wrong = predicted != trial.truth
    recordings: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    for number, key in enumerate(zip(dataset.workloads.tolist(), dataset.labels.tolist(), strict=True)):
        recordings[key].append(number)
    mistakes = []
    for (workload, label), own in sorted(recordings.items()):
        if (erred := wrong[:, own]).any():
            called = LABELS[Counter(predicted[:, own][erred].tolist()).most_common(1)[0][0]]
            withheld = float(np.mean(~trial.conclusive[:, own]))
            mistakes.append(Mistake(workload, label, called, float(erred.mean()), withheld))
    return tuple(sorted(mistakes, key=lambda mistake: -mistake.share_wrong))


def score_control(dataset: Dataset, trial: Trial) -> Control:
    """Score a trial whose labels were shuffled."""
    confusion = family_confusions(dataset, trial).sum(axis=0)
    return Control(float(metrics.accuracy(confusion).mean()), float(metrics.macro_f1(confusion).mean()))


def compare_trials(dataset: Dataset, first: Trial, second: Trial, second_name: str) -> RecipeComparison:
    """Compare two trials on the same folds, family by family."""
    ours, theirs = (family_confusions(dataset, trial) for trial in (first, second))
    resampled = [metrics.macro_f1(np.tensordot(family_weights(dataset), each, 1)) for each in (ours, theirs)]
    gain = (metrics.accuracy(ours) - metrics.accuracy(theirs)).mean(axis=1)
    families = np.unique(dataset.families)
    return RecipeComparison(
        recipe=second_name,
        score=score_trial(dataset, second),
        macro_f1_difference=float((metrics.macro_f1(ours.sum(axis=0)) - metrics.macro_f1(theirs.sum(axis=0))).mean()),
        difference_interval=interval(resampled[0] - resampled[1]),
        families_better=tuple(families[gain > 1e-9].tolist()),
        families_worse=tuple(families[gain < -1e-9].tolist()),
    )


def rocs_by_label(dataset: Dataset, trial: Trial) -> Mapping[str, Roc]:
    """A curve for each label that has both recordings of its own and others."""
    family, weights = np.unique(dataset.families, return_inverse=True)[1], family_weights(dataset)
    return {
        label: roc_of(trial.probabilities[..., n], dataset.labels == label, family, weights)
        for n, label in enumerate(LABELS)
        if 0 < (dataset.labels == label).sum() < len(dataset.labels)
    }


def list_predictions(dataset: Dataset, trial: Trial, plan: Indices | None) -> tuple[Prediction, ...]:
    """Spell out a trial, one prediction at a time."""
    tags = np.column_stack([dataset.sources, dataset.workloads, dataset.families, dataset.labels]).tolist()
    return tuple(
        Prediction(
            shuffle,
            None if plan is None else int(plan[shuffle, number]),
            source,
            workload,
            family,
            label,
            LABELS[predicted[number]],
            not trial.conclusive[shuffle, number],
            dict(zip(LABELS, trial.probabilities[shuffle, number].tolist(), strict=True)),
        )
        for shuffle, predicted in enumerate(trial.predicted)
        for number, (source, workload, family, label) in enumerate(tags)
    )


@dataclass(frozen=True, kw_only=True)
class Evaluation(Score):
    """A `Score` over the whole corpus, and how it came about.

    A cross-validation has `folds` and the plain `baseline` on them, and may have a `control` and a `comparison`. A
    fixed model's score is split instead into the families that it was trained on (`seen`) and the others (`unseen`).
    `notes` say how to read the figures, `warnings` what was set aside, and `errors` which files could not be read.

    `unusable` counts the recordings without a healthy window. They are in no figure, and `classify` calls them
    inconclusive. Where a corpus is mixed, `by_evidence` scores its measured and its simulated recordings apart,
    and `baseline_by_evidence` compares them apart. `auc` and `roc` are by label, one against the rest.
    """

    corpus: str
    evidence: Evidence
    feature_set: str
    recipe: str
    unusable: int = 0
    model_evidence: Evidence | None = None
    by_evidence: Mapping[str, Score] = field(default_factory=dict)
    folds: int | None = None
    baseline: RecipeComparison | None = None
    baseline_by_evidence: Mapping[str, RecipeComparison] = field(default_factory=dict)
    control: Control | None = None
    comparison: RecipeComparison | None = None
    seen: Score | None = None
    unseen: Score | None = None
    paper: Mapping[str, object] = field(default_factory=lambda: dict(PAPER))
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    errors: tuple[InputError, ...] = ()
    predictions: tuple[Prediction, ...] = field(default=(), repr=False)
    auc: Mapping[str, float] = field(default_factory=dict)
    roc: Mapping[str, Roc] = field(default_factory=dict)

    def to_frame(self) -> "DataFrame":
        """A row for each recording in each shuffle, with its fold, its label and what was predicted."""
        return frame_of(self.predictions)


def cross_validate(
    corpus: LabelledCorpus,
    validation: CrossValidation,
    recipe: Recipe,
    *,
    rival: Recipe | None = None,
    control_seed: int | None = None,
    baseline: bool = True,
) -> Evaluation:
    """Run a cross-validation beside the plain baseline, and a rival recipe and the shuffled-label control if asked."""
    corpus = replace(corpus, dataset=validation.dataset)
    dataset, trial = corpus.dataset, validation.run(recipe)
    beside = _beside_baseline(corpus, validation, trial) if baseline and recipe.name != BASELINE_RECIPE else {}
    embedded = {each.tags.family for each in embedded_rows()}
    looked_at = bool(embedded & set(dataset.families[dataset.evidences == "measured"]))
    notes = [_OPTIMISTIC] if looked_at and recipe.name == DEFAULT_RECIPE else []
    notes += [_OPTIMISTIC_MIX] if looked_at and dataset.evidence == "mixed" else []
    notes += [
        f"Only one family has the label {label}, so it is never learnt when that family is held out."
        for label in np.unique(dataset.labels)
        if len(set(dataset.families[dataset.labels == label])) == 1
    ]
    return Evaluation(
        **vars(score_trial(dataset, trial)),
        **_about(corpus, trial, notes),
        **beside,
        recipe=recipe.name,
        folds=int(validation.plan.max()) + 1,
        control=None if control_seed is None else score_control(dataset, validation.run_control(recipe, control_seed)),
        comparison=None if rival is None else compare_trials(dataset, trial, validation.run(rival), rival.name),
        predictions=list_predictions(dataset, trial, validation.plan),
    )


def _beside_baseline(corpus: LabelledCorpus, validation: CrossValidation, trial: Trial) -> dict[str, Any]:
    """The baseline learns from the same recordings, and gets no rescue rule."""
    dataset = corpus.dataset
    plain = replace(validation, rule=None).run(get_recipe(BASELINE_RECIPE, corpus.feature_set, 0))
    return {
        "baseline": compare_trials(dataset, trial, plain, BASELINE_RECIPE),
        "baseline_by_evidence": {
            name: compare_trials(dataset.select(part), trial.select(part), plain.select(part), BASELINE_RECIPE)
            for name, part in _parts_by_evidence(dataset).items()
        },
    }


def _parts_by_evidence(dataset: Dataset) -> dict[str, Mask]:
    """The measured and the simulated recordings of a mixed corpus. Any other has no parts."""
    names = np.unique(dataset.evidences).tolist()
    return {name: dataset.evidences == name for name in names if len(names) > 1}


def score_model(corpus: LabelledCorpus, model: Model) -> Evaluation:
    """Score a model as it is, and apart on the families that it has and has not seen."""
    dataset, model = corpus.dataset, model.part_for(corpus.dataset.features)
    trial = fixed_trial(model.detector, dataset)
    known = np.isin(dataset.families, model.families)
    seen, unseen = (
        score_trial(dataset.select(part), trial.select(part)) if part.any() else None for part in (known, ~known)
    )
    notes = ["The model was trained on some of these families. Only its score on the others says how it generalises."]
    return Evaluation(
        **vars(score_trial(dataset, trial)),
        **_about(corpus, trial, notes if seen else []),
        recipe=str(model.card.get("recipe", "model")),
        model_evidence=model.evidence,
        seen=seen,
        unseen=unseen,
        predictions=list_predictions(dataset, trial, None),
    )


def _about(corpus: LabelledCorpus, trial: Trial, notes: list[str]) -> dict[str, Any]:
    dataset, feature_set = corpus.dataset, corpus.feature_set
    curves = rocs_by_label(dataset, trial)
    return {
        "auc": {label: each.auc for label, each in curves.items()},
        "roc": curves,
        "unusable": dataset.unusable,
        "by_evidence": {
            name: score_trial(dataset.select(part), trial.select(part))
            for name, part in _parts_by_evidence(dataset).items()
        },
        "corpus": ", ".join(corpus.names),
        "evidence": dataset.evidence,
        "feature_set": feature_set.name,
        # What is known of meters bears on the score. The probe sets' notes bear only on using a model.
        "notes": (*notes, *(feature_set.notes if feature_set.front_end.sensor == "meter" else ())),
        "warnings": corpus.warnings,
        "errors": corpus.errors,
    }
