"""Plots of an evaluation."""

import numpy as np
from matplotlib.figure import Figure

from powersig.evaluation.scoring import Evaluation
from powersig.report.figures import BLUE, GREY, ORANGE, literal, new_figure
from powersig.trace import LABELS


def _titled(result: Evaluation, title: str, width_in: float, height_in: float) -> Figure:
    figure = new_figure(width_in, height_in)
    how = "held-out families" if result.folds else "fixed model"
    figure.suptitle(
        literal(f"{title}\n{result.recipe}, {result.feature_set} features, {how}, {result.evidence}"), size=11
    )
    return figure


def plot_confusion(result: Evaluation) -> Figure:
    """The confusion matrix, coloured by the share of each true label."""
    figure = _titled(result, f"Accuracy {result.accuracy:.3f}, macro-F1 {result.macro_f1:.3f}", 5.6, 4.8)
    counts = np.array([[result.confusion[true][said] for said in LABELS] for true in result.recall])
    shares = counts / counts.sum(axis=1, keepdims=True)
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for (row, column), share in np.ndenumerate(shares):
        text = f"{share:.1%}\n({counts[row, column]:.1f})"
        axes.text(column, row, text, ha="center", va="center", color="white" if share > 0.5 else "black")
    axes.set_xticks(range(len(LABELS)), LABELS)
    axes.set_yticks(range(len(counts)), list(result.recall))
    axes.set(xlabel="Called (recordings per shuffle in brackets)", ylabel="True label")
    return figure


def plot_families(result: Evaluation) -> Figure:
    """Each family's accuracy, worst at the top, beside that of the compared recipe if there is one."""
    own = result.accuracy_by_family
    families = sorted(own, key=lambda family: own[family])[:100]
    title = "Accuracy by family" if len(families) == len(own) else f"Accuracy of the worst {len(families)} families"
    figure = _titled(result, title, 6.4, 1.8 + 0.2 * len(families))
    axes, rows = figure.subplots(), range(len(families))
    axes.plot([own[family] for family in families], rows, "o", color=BLUE, label=literal(result.recipe))
    if result.comparison:
        other = result.comparison.score.accuracy_by_family
        axes.plot([other[name] for name in families], rows, "x", color=ORANGE, label=literal(result.comparison.recipe))
        figure.legend(loc="outside lower center", ncols=2, frameon=False)
    axes.set_yticks(rows, [literal(family) for family in families], size=8)
    axes.set(xlim=(-0.03, 1.03), ylim=(len(families) - 0.5, -0.5), xlabel="Share of recordings labelled correctly")
    axes.grid(alpha=0.25)
    return figure


def plot_roc(result: Evaluation) -> Figure:
    """Each label against the rest, with the intervals of its detection rates."""
    figure = _titled(result, "ROC curves, with 95% intervals by family", 5.6, 5.2)
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], ":", color=GREY, label="chance")
    for n, (label, curve) in enumerate(result.roc.items()):
        colour, name = (ORANGE, BLUE, "black")[n], "{}: AUC {:.3f} ({:.2f}-{:.2f})"
        axes.plot(
            *zip(*curve.points, strict=True), color=colour, label=name.format(label, curve.auc, *curve.auc_interval)
        )
        for each in curve.detection:
            axes.vlines(each.false_alarm_rate + 0.005 * (n - 1), *each.interval, color=colour, alpha=0.45, lw=1.5)
    axes.set(xlim=(-0.02, 1), ylim=(0, 1.02), xlabel="Share of other recordings accused", ylabel="Share caught")
    axes.legend(loc="lower right")
    return figure


def plot_calibration(result: Evaluation) -> Figure:
    """Confidence against accuracy."""
    bins = result.calibration.bins
    figure = _titled(result, f"Calibration: expected error {result.calibration.error:.3f}", 5.6, 4.8)
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], "--", color=GREY, label="perfect")
    confidence, accuracy = [each.confidence for each in bins], [each.accuracy for each in bins]
    axes.plot(confidence, accuracy, "o-", color=BLUE, label="equal groups of predictions")
    limits = (min(*confidence, *accuracy, 0.55) - 0.05, 1.02)
    axes.set(xlim=limits, ylim=limits, xlabel="Probability given to the chosen label", ylabel="Share that was right")
    axes.legend(loc="lower right")
    return figure
