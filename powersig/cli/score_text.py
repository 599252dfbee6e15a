"""Scores as text for a person."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from powersig.cli.output import print_table, say
from powersig.trace import LABELS

if TYPE_CHECKING:
    from powersig.evaluation.scoring import Evaluation, RecipeComparison, Score

_MAX_MISTAKES = 12


def with_interval(value: float, interval: Sequence[float]) -> str:
    return f"{value:.3f} ({interval[0]:.2f}-{interval[1]:.2f})"


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        say()
        for line in textwrap.wrap(note, 100):
            say(line)


def print_labels(
    recall: Mapping[str, float],
    false_alarms: Mapping[str, float],
    intervals: Mapping[str, Sequence[float]],
    confusion: Mapping[str, Mapping[str, float]],
) -> None:
    """Print each label's rates beside its row of the confusion matrix."""
    rows = (
        [
            label,
            with_interval(recall[label], intervals[label]),
            f"{false_alarms[label]:.3f}",
            *(f"{confusion[label][said]:.1f}" for said in LABELS),
        ]
        for label in recall
    )
    header = ["true label", "recall", "false alarms", *(f"as {label}" for label in LABELS)]
    print_table(header, rows, right=range(2, 6))


def print_evaluation(result: Evaluation) -> None:
    shuffles, families = result.macro_f1_by_shuffle, len(result.accuracy_by_family)
    say(f"{result.corpus} ({result.evidence}): {result.recordings} recordings, {families} families")
    if result.folds is None:
        how = f"a fixed model whose own evidence is {result.model_evidence}"
    elif len(shuffles) == 1:
        how = f"{result.folds} folds by family"
    else:
        spread = f"macro-F1 {min(shuffles):.3f}-{max(shuffles):.3f}"
        how = f"{result.folds} folds by family, {len(shuffles)} shuffles ({spread})"
    say(f"{result.recipe} on {result.feature_set} features, {how}")
    say()
    _print_headline(result)
    say()
    print_labels(result.recall, result.false_alarms, result.intervals, result.confusion)
    say()
    _print_curves(result)
    outcomes = result.outcomes
    say(
        f"Recall is of forced choices. `classify` gives {outcomes['right']:.1f} right, {outcomes['wrong']:.1f} wrong, "
        f"{outcomes['inconclusive']:.1f} inconclusive ({outcomes['wrong_withheld']:.1f} of them wrong if forced)."
    )
    if result.unusable:
        say(f"{result.unusable} more have no healthy window: they are in no figure, and inconclusive to `classify`.")
    say(f"Expected calibration error {result.calibration.error:.3f}, Brier {result.calibration.brier:.3f}.")
    if result.baseline:
        say(_difference(result, result.baseline))
    if result.mistakes:
        say()
        rows = (
            [each.workload, each.label, each.mostly_called, f"{each.share_wrong:.0%}", f"{each.share_inconclusive:.0%}"]
            for each in result.mistakes[:_MAX_MISTAKES]
        )
        print_table(["workload got wrong", "is", "called", "wrong", "inconclusive"], rows, right=(3, 4))
        if len(result.mistakes) > _MAX_MISTAKES:
            say(f"and {len(result.mistakes) - _MAX_MISTAKES} more, which --json lists")
    if result.comparison:
        _print_comparison(result, result.comparison)
    print_notes(result.notes)


def _print_headline(result: Evaluation) -> None:
    def row(name: str, score: Score) -> list[str]:
        figures = (with_interval(getattr(score, key), score.intervals[key]) for key in ("accuracy", "macro_f1"))
        return [name, *figures, f"{score.inconclusive:.1%}"]

    rows = [row(result.recipe if result.folds else "all families", result)]
    for name, part in (("unseen", result.unseen), ("seen", result.seen)):
        if part:
            rows.append(row(f"{len(part.accuracy_by_family)} {name} families", part))
    if result.baseline:
        rows.append(row("baseline: one untuned SVM", result.baseline.score))
    for name, part in result.by_evidence.items():
        rows.append(row(f"{name} recordings alone", part))
        if plain := result.baseline_by_evidence.get(name):
            rows.append(row("  and the baseline on them", plain.score))
    if result.comparison:
        rows.append(row(result.comparison.recipe, result.comparison.score))
    if result.control:
        rows.append(["shuffled labels", f"{result.control.accuracy:.3f}", f"{result.control.macro_f1:.3f}", ""])
    rows.append(["the paper, on its 930 traces", str(result.paper["accuracy"]), str(result.paper["macro_f1"]), ""])
    print_table(["(95% intervals by family)", "accuracy", "macro-F1", "inconclusive"], rows, right=(3,))


def _print_curves(result: Evaluation) -> None:
    rows = [
        [
            label,
            with_interval(curve.auc, curve.auc_interval),
            *(with_interval(each.detection_rate, each.interval) for each in curve.detection),
        ]
        for label, curve in result.roc.items()
    ]
    if rows:
        first, *more = (f"at {each.false_alarm_rate:.0%}" for each in result.roc[rows[0][0]].detection)
        print_table(["against the rest", "AUC", f"caught {first} false alarms", *more], rows)
        say()


def _difference(result: Evaluation, other: RecipeComparison) -> str:
    low, high = other.difference_interval
    return (
        f"{result.recipe} minus {other.recipe}: macro-F1 {other.macro_f1_difference:+.3f} ({low:+.3f} to {high:+.3f}); "
        f"better on {len(other.families_better)} families, worse on {len(other.families_worse)}."
    )


def _print_comparison(result: Evaluation, other: RecipeComparison) -> None:
    say()
    say(_difference(result, other))
    rows = [
        [family, f"{result.accuracy_by_family[family]:.2f}", f"{other.score.accuracy_by_family[family]:.2f}"]
        for family in (*other.families_better, *other.families_worse)
    ]
    if rows:
        print_table(["accuracy on", result.recipe, other.recipe], rows, right=(1, 2))
