"""Evaluate a recipe or a model on a corpus, and say how to read the figures."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from statistics import mode
from typing import TYPE_CHECKING

import numpy as np

from powersig.corpus.dataset import Dataset, Indices, LabelledCorpus
from powersig.corpus.extraction import embedded_rows
from powersig.detection.classification import classify_recording
from powersig.detection.model import Model
from powersig.detection.recipes import BASELINE_RECIPE, DEFAULT_RECIPE, Recipe, get_recipe
from powersig.errors import InputError
from powersig.evaluation import metrics
from powersig.evaluation.metrics import Calibration, Interval, Roc, interval, roc_of, share_interval
from powersig.evaluation.protocol import PAPER, Control, CrossValidation, Trial
from powersig.features.feature_set import FeatureSet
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
_NO_SERVING = (
    "No inference here is of the kind decode or serving. A model that knows only forward passes can take a server for "
    "training, so add recordings of one before you audit with it."
)
_SEEN = "The model was trained on some of these families. Only its score on the others says how it generalises."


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
) -> Evaluation:
    """Run a cross-validation beside the plain baseline, and a rival recipe and the shuffled-label control if asked."""
    trial = validation.run(recipe)
    result = _evaluation(corpus, trial, recipe.name, validation.plan)
    if recipe.name != BASELINE_RECIPE:
        # The baseline learns from the same recordings, and gets no rescue rule.
        plain = replace(validation, rule=None).run(get_recipe(BASELINE_RECIPE, corpus.feature_set, 0))
        parts = _by_evidence(plain)
        apart = {name: compare_trials(own, parts[name], BASELINE_RECIPE) for name, own in _by_evidence(trial).items()}
        result = replace(result, baseline=compare_trials(trial, plain, BASELINE_RECIPE), baseline_by_evidence=apart)
    return replace(
        result,
        folds=int(validation.plan.max()) + 1,
        control=None if control_seed is None else validation.control(recipe, control_seed),
        comparison=None if rival is None else compare_trials(trial, validation.run(rival), rival.name),
        notes=(*cautions(trial.dataset, recipe), *result.notes),
    )


def score_model(corpus: LabelledCorpus, model: Model) -> Evaluation:
    """Score a model as it is, and apart on the families that it has and has not seen."""
    said = [classify_recording(model, each) for each in corpus.recordings]
    probabilities = np.array([[[each.probabilities[label] for label in LABELS] for each in said]], float)
    trial = Trial(corpus.dataset, probabilities, np.array([[each.label in LABELS for each in said]]))
    known = np.isin(corpus.dataset.families, [f for part in (model, model.waveform) if part for f in part.families])
    model = model.part_for(corpus.dataset.features)
    seen, unseen = (score_trial(trial.select(part)) if part.any() else None for part in (known, ~known))
    result = _evaluation(corpus, trial, str(model.card.get("recipe", "model")), None)
    notes = (_SEEN, *result.notes) if seen else result.notes
    return replace(result, model_evidence=model.evidence, seen=seen, unseen=unseen, notes=notes)


def cautions(dataset: Dataset, recipe: Recipe) -> Iterator[str]:
    """Why a cross-validation's score may mislead."""
    if {each.tags.family for each in embedded_rows()} & set(dataset.families[dataset.evidences == "measured"]):
        if recipe.name == DEFAULT_RECIPE:
            yield _OPTIMISTIC
        if dataset.evidence == "mixed":
            yield _OPTIMISTIC_MIX
    for label in np.unique(dataset.labels):
        if len(set(dataset.families[dataset.labels == label])) == 1:
            yield f"Only one family has the label {label}, so it is never learnt when that family is held out."
    for label in (each for each in LABELS if each not in dataset.labels):
        yield f"Nothing has the label {label}, so such work gets another label, or none. No score here counts that."
    if set(dataset.kinds[dataset.labels == "inference"]) in ({"inference"}, {"prefill"}):
        yield _NO_SERVING


def feature_notes(feature_set: FeatureSet) -> tuple[str, ...]:
    """What is known of meters bears on the score. The probe sets' notes bear only on using a model."""
    return feature_set.notes if feature_set.front_end.sensor == "meter" else ()


def _evaluation(corpus: LabelledCorpus, trial: Trial, recipe: str, plan: Indices | None) -> Evaluation:
    """What a cross-validation and a fixed model's score have in common."""
    dataset, family = trial.dataset, np.unique(trial.dataset.families, return_inverse=True)[1]
    curves = {
        label: roc_of(trial.probabilities[..., n], trial.truth == n, family, trial.weights)
        for n, label in enumerate(LABELS)
        if 0 < np.mean(trial.truth == n) < 1
    }
    return Evaluation(
        **vars(score_trial(trial)),
        corpus=", ".join(corpus.names),
        evidence=dataset.evidence,
        feature_set=corpus.feature_set.name,
        recipe=recipe,
        unusable=dataset.unusable,
        by_evidence={name: score_trial(part) for name, part in _by_evidence(trial).items()},
        notes=feature_notes(corpus.feature_set),
        warnings=corpus.warnings,
        errors=corpus.errors,
        predictions=tuple(_predictions(trial, plan)),
        auc={label: each.auc for label, each in curves.items()},
        roc=curves,
    )


def _by_evidence(trial: Trial) -> dict[str, Trial]:
    """The measured and the simulated recordings of a mixed corpus. Any other has no parts."""
    names = np.unique(trial.dataset.evidences).tolist()
    return {name: trial.select(trial.dataset.evidences == name) for name in names if len(names) > 1}


def _predictions(trial: Trial, plan: Indices | None) -> Iterator[Prediction]:
    dataset = trial.dataset
    tags = np.column_stack([dataset.sources, dataset.workloads, dataset.families, dataset.labels]).tolist()
    for (shuffle, n), predicted in np.ndenumerate(trial.predicted):
        fold, inconclusive = None if plan is None else int(plan[shuffle, n]), not trial.conclusive[shuffle, n]
        (source, workload, family, label), chances = tags[n], _by_label(trial.probabilities[shuffle, n])
        yield Prediction(shuffle, fold, source, workload, family, label, LABELS[predicted], inconclusive, chances)


def _by_label(values: Floats) -> dict[str, float]:
    return dict(zip(LABELS, values.tolist(), strict=True))


def score_trial(trial: Trial) -> Score:
    """Compute every metric."""
    dataset, by_family = trial.dataset, trial.confusions
    by_shuffle, resampled = by_family.sum(axis=0), np.tensordot(trial.weights, by_family, 1)
    present = {label: n for n, label in enumerate(LABELS) if label in dataset.labels}
    right, said = trial.predicted == trial.truth, trial.conclusive
    outcomes = {"right": right & said, "inconclusive": ~said, "wrong": ~right & said, "wrong_withheld": ~right & ~said}
    family_accuracy = metrics.accuracy(by_family).mean(axis=1)

    def bounds(metric: Floats, label: str, *, of_own: bool) -> Interval:
        families = set(dataset.families[(dataset.labels == label) == of_own])
        return share_interval(metric[..., present[label]], len(families))

    return Score(
        accuracy=float(metrics.accuracy(by_shuffle).mean()),
        macro_f1=float(metrics.macro_f1(by_shuffle).mean()),
        recall={label: float(metrics.recall(by_shuffle)[:, n].mean()) for label, n in present.items()},
        false_alarms={label: float(metrics.false_alarms(by_shuffle)[:, n].mean()) for label, n in present.items()},
        confusion=dict(zip(LABELS, map(_by_label, by_shuffle.mean(axis=0)), strict=True)),
        intervals={
            "accuracy": share_interval(metrics.accuracy(resampled), len(by_family)),
            "macro_f1": share_interval(metrics.macro_f1(resampled), len(by_family)),
            **{label: bounds(metrics.recall(resampled), label, of_own=True) for label in present},
        },
        false_alarm_intervals={each: bounds(metrics.false_alarms(resampled), each, of_own=False) for each in present},
        macro_f1_by_shuffle=tuple(metrics.macro_f1(by_shuffle).tolist()),
        inconclusive=float(np.mean(~said)),
        outcomes={name: int(marked.sum()) / len(by_shuffle) for name, marked in outcomes.items()},
        calibration=metrics.calibration(trial.probabilities, trial.truth),
        recordings=len(dataset.labels),
        accuracy_by_family=dict(zip(np.unique(dataset.families).tolist(), family_accuracy.tolist(), strict=True)),
        mistakes=tuple(sorted(_mistakes(trial), key=lambda mistake: -mistake.share_wrong)),
    )


def _mistakes(trial: Trial) -> Iterator[Mistake]:
    recordings: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    for number, key in enumerate(zip(trial.dataset.workloads.tolist(), trial.dataset.labels.tolist(), strict=True)):
        recordings[key].append(number)
    for (workload, label), own in sorted(recordings.items()):
        if (wrong := trial.predicted[:, own] != trial.truth[own]).any():
            called = LABELS[mode(trial.predicted[:, own][wrong].tolist())]
            yield Mistake(workload, label, called, float(wrong.mean()), float(np.mean(~trial.conclusive[:, own])))


def compare_trials(first: Trial, second: Trial, second_name: str) -> RecipeComparison:
    """Compare two trials on the same folds, family by family."""
    ours, theirs, families = first.confusions, second.confusions, np.unique(first.dataset.families)
    resampled = [metrics.macro_f1(np.tensordot(first.weights, each, 1)) for each in (ours, theirs)]
    gain = (metrics.accuracy(ours) - metrics.accuracy(theirs)).mean(axis=1)
    return RecipeComparison(
        recipe=second_name,
        score=score_trial(second),
        macro_f1_difference=float((metrics.macro_f1(ours.sum(axis=0)) - metrics.macro_f1(theirs.sum(axis=0))).mean()),
        difference_interval=interval(resampled[0] - resampled[1]),
        families_better=tuple(families[gain > 1e-9].tolist()),
        families_worse=tuple(families[gain < -1e-9].tolist()),
    )
