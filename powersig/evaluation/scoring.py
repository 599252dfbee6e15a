"""Sum up a trial for a person or a program."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from powersig.corpus.dataset import Dataset, Indices
from powersig.evaluation import metrics
from powersig.evaluation.intervals import Interval, interval, share_interval
from powersig.evaluation.metrics import Calibration
from powersig.evaluation.protocol import Trial
from powersig.trace import INCONCLUSIVE, LABELS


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
class Comparison:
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


def score_trial(dataset: Dataset, trial: Trial) -> Score:
    """Compute every metric."""
    by_family = metrics.family_confusions(dataset, trial)
    by_shuffle, resampled = by_family.sum(axis=0), metrics.resample_families(dataset, by_family)
    present = {label: n for n, label in enumerate(LABELS) if label in dataset.labels}
    right, said, shuffles = trial.predicted == trial.truth, trial.conclusive, len(trial.truth)
    outcomes = {"right": right & said, "inconclusive": ~said, "wrong": ~right & said, "wrong_withheld": ~right & ~said}
    family_accuracy = metrics.accuracy(by_family).mean(axis=1)

    def families(chosen: NDArray[np.bool_]) -> int:
        return len(set(dataset.families[chosen]))

    return Score(
        accuracy=float(metrics.accuracy(by_shuffle).mean()),
        macro_f1=float(metrics.macro_f1(by_shuffle).mean()),
        recall={label: float(metrics.recall(by_shuffle)[:, n].mean()) for label, n in present.items()},
        false_alarms={label: float(metrics.false_alarms(by_shuffle)[:, n].mean()) for label, n in present.items()},
        confusion={
            label: dict(zip(LABELS, row, strict=True))
            for label, row in zip(LABELS, by_shuffle.mean(axis=0).tolist(), strict=True)
        },
        intervals={
            "accuracy": share_interval(metrics.accuracy(resampled), len(by_family)),
            "macro_f1": share_interval(metrics.macro_f1(resampled), len(by_family)),
            **{
                label: share_interval(metrics.recall(resampled)[..., n], families(dataset.labels == label))
                for label, n in present.items()
            },
        },
        false_alarm_intervals={
            label: share_interval(metrics.false_alarms(resampled)[..., n], families(dataset.labels != label))
            for label, n in present.items()
        },
        macro_f1_by_shuffle=tuple(metrics.macro_f1(by_shuffle).tolist()),
        inconclusive=float(np.mean(~said)),
        outcomes={name: int(marked.sum()) / shuffles for name, marked in outcomes.items()},
        calibration=metrics.calibration(trial),
        recordings=len(dataset.labels),
        accuracy_by_family=dict(zip(np.unique(dataset.families).tolist(), family_accuracy.tolist(), strict=True)),
        mistakes=_mistakes(dataset, trial),
    )


def count_by_workload(predictions: Sequence[Prediction]) -> dict[str, dict[str, float]]:
    """For each true label: its workloads, and how many of them `classify` gave each label. Captures count as parts."""
    said: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for each in predictions:
        said[each.label, each.workload][INCONCLUSIVE if each.inconclusive else each.predicted] += 1
    counts: dict[str, dict[str, float]] = {}
    for (label, _), outcomes in said.items():
        own = counts.setdefault(label, dict.fromkeys(("workloads", *LABELS, INCONCLUSIVE), 0))
        own["workloads"] += 1
        for outcome, times in outcomes.items():
            own[outcome] += times / outcomes.total()
    return counts


def score_control(dataset: Dataset, trial: Trial) -> Control:
    """Score a trial whose labels were shuffled."""
    confusion = metrics.family_confusions(dataset, trial).sum(axis=0)
    return Control(float(metrics.accuracy(confusion).mean()), float(metrics.macro_f1(confusion).mean()))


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


def compare_trials(dataset: Dataset, first: Trial, second: Trial, second_name: str) -> Comparison:
    """Compare two trials on the same folds, family by family."""
    ours, theirs = (metrics.family_confusions(dataset, trial) for trial in (first, second))
    resampled = [metrics.macro_f1(metrics.resample_families(dataset, each)) for each in (ours, theirs)]
    gain = (metrics.accuracy(ours) - metrics.accuracy(theirs)).mean(axis=1)
    families = np.unique(dataset.families)
    return Comparison(
        recipe=second_name,
        score=score_trial(dataset, second),
        macro_f1_difference=float((metrics.macro_f1(ours.sum(axis=0)) - metrics.macro_f1(theirs.sum(axis=0))).mean()),
        difference_interval=interval(resampled[0] - resampled[1]),
        families_better=tuple(families[gain > 1e-9].tolist()),
        families_worse=tuple(families[gain < -1e-9].tolist()),
    )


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
