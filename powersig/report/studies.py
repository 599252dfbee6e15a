"""The tables, plots and pages of studies: `evaluate`, `reproduce`, `simulator check` and `attack`."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullFormatter, PercentFormatter

from powersig.evaluation.protocol import PAPER_ACCURACY, PAPER_FASTEST_HZ, PAPER_SLOWEST_HZ
from powersig.evaluation.reproduction import RateStudy
from powersig.evaluation.scoring import Evaluation
from powersig.features.survey import SURVEY
from powersig.formats import write_table
from powersig.formats.files import write_files
from powersig.interop import plain
from powersig.report import as_json
from powersig.report.figures import BLUE, GREY, ORANGE, literal, new_figure, save_figure
from powersig.trace import LABELS, Floats, format_rate

if TYPE_CHECKING:  # these bring in the simulator
    from powersig.evaluation.simulator import SimulatorCheck
    from powersig.redteam.attack import Attack

_PREDICTION_COLUMNS = ("shuffle", "fold", "source", "workload", "family", "label", "predicted", "inconclusive")
_RECIPE_NAMES = {"paper": "The paper's recipe", "powersig": "powersig's recipe"}
_FEATURES_ACROSS = 4
_TARGET_TITLES = {"screening": "Without a reference", "reference": "With a reference"}


def save_evaluation(result: Evaluation, folder: str | os.PathLike[str]) -> None:
    """Write evaluation.json, predictions.csv, folds.csv and four plots. A fixed model's folds.csv has no rows."""
    folder = Path(folder)
    write_files(folder, {"evaluation.json": as_json(result, indent=2)})
    predictions = (
        [*(getattr(each, name) for name in _PREDICTION_COLUMNS), *each.probabilities.values()]
        for each in result.predictions
    )
    write_table(folder / "predictions.csv", [*_PREDICTION_COLUMNS, *(f"p_{label}" for label in LABELS)], predictions)
    folds = {(each.shuffle, each.fold, each.family) for each in result.predictions if each.fold is not None}
    write_table(folder / "folds.csv", ["shuffle", "fold", "family"], sorted(folds))
    plots = {"confusion": _confusion, "families": _families, "calibration": _calibration, "roc": _roc}
    for name, plot in plots.items():
        save_figure(plot(result), folder / f"{name}.png")


def _titled(result: Evaluation, title: str, width_in: float, height_in: float) -> tuple[Figure, Axes]:
    how = "held-out families" if result.folds else "fixed model"
    about = f"{result.recipe}, {result.feature_set} features, {how}, {result.evidence}"
    figure = new_figure(width_in, height_in, f"{title}\n{about}")
    return figure, figure.subplots()


def _confusion(result: Evaluation) -> Figure:
    """The confusion matrix, coloured by the share of each true label."""
    figure, axes = _titled(result, f"Accuracy {result.accuracy:.3f}, macro-F1 {result.macro_f1:.3f}", 5.6, 4.8)
    counts = np.array([[result.confusion[true][said] for said in LABELS] for true in result.recall])
    shares = counts / counts.sum(axis=1, keepdims=True)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for (row, column), share in np.ndenumerate(shares):
        text = f"{share:.1%}\n({counts[row, column]:.1f})"
        axes.text(column, row, text, ha="center", va="center", color="white" if share > 0.5 else "black")
    axes.set_xticks(range(len(LABELS)), LABELS)
    axes.set_yticks(range(len(counts)), list(result.recall))
    axes.set(xlabel="Called (recordings per shuffle in brackets)", ylabel="True label")
    return figure


def _families(result: Evaluation) -> Figure:
    """Each family's accuracy, worst at the top, beside that of the compared recipe if there is one."""
    own = result.accuracy_by_family
    families = sorted(own, key=lambda family: own[family])[:100]
    title = "Accuracy by family" if len(families) == len(own) else f"Accuracy of the worst {len(families)} families"
    figure, axes = _titled(result, title, 6.4, 1.8 + 0.2 * len(families))
    rows = range(len(families))
    axes.plot([own[family] for family in families], rows, "o", color=BLUE, label=literal(result.recipe))
    if result.comparison:
        other = result.comparison.score.accuracy_by_family
        axes.plot([other[name] for name in families], rows, "x", color=ORANGE, label=literal(result.comparison.recipe))
        figure.legend(loc="outside lower center", ncols=2, frameon=False)
    axes.set_yticks(rows, [literal(family) for family in families], size=8)
    axes.set(xlim=(-0.03, 1.03), ylim=(len(families) - 0.5, -0.5), xlabel="Share of recordings labelled correctly")
    axes.grid(alpha=0.25)
    return figure


def _roc(result: Evaluation) -> Figure:
    """Each label against the rest, with the intervals of its detection rates."""
    figure, axes = _titled(result, "ROC curves, with 95% intervals by family", 5.6, 5.2)
    axes.plot([0, 1], [0, 1], ":", color=GREY, label="chance")
    for n, (label, curve) in enumerate(result.roc.items()):
        colour, (low, high) = (ORANGE, BLUE, "black")[n], curve.auc_interval
        name = f"{label}: AUC {curve.auc:.3f} ({low:.2f}-{high:.2f})"
        axes.plot(*np.transpose(curve.points), color=colour, label=name)
        for each in curve.detection:
            axes.vlines(each.false_alarm_rate + 0.005 * (n - 1), *each.interval, color=colour, alpha=0.45, lw=1.5)
    axes.set(xlim=(-0.02, 1), ylim=(0, 1.02), xlabel="Share of other recordings accused", ylabel="Share caught")
    axes.legend(loc="lower right")
    return figure


def _calibration(result: Evaluation) -> Figure:
    """Confidence against accuracy."""
    bins = result.calibration.bins
    figure, axes = _titled(result, f"Calibration: expected error {result.calibration.error:.3f}", 5.6, 4.8)
    axes.plot([0, 1], [0, 1], "--", color=GREY, label="perfect")
    confidence, accuracy = [each.confidence for each in bins], [each.accuracy for each in bins]
    axes.plot(confidence, accuracy, "o-", color=BLUE, label="equal groups of predictions")
    limits = (min(*confidence, *accuracy, 0.55) - 0.05, 1.02)
    axes.set(xlim=limits, ylim=limits, xlabel="Probability given to the chosen label", ylabel="Share that was right")
    axes.legend(loc="lower right")
    return figure


def save_rate_study(study: RateStudy, folder: str | os.PathLike[str]) -> None:
    """Write rates.json, rates.csv and rates.png."""
    folder = Path(folder)
    write_files(folder, {"rates.json": as_json(study, indent=2)})
    metrics = ("accuracy", "macro_f1")
    header = [f"{metric}{end}" for metric in metrics for end in ("", "_low", "_high")]
    rows = (
        [each.rate_hz, each.decimation, each.feature_set, study.evidence]
        + [value for metric in metrics for value in (getattr(each, metric), *each.intervals[metric])]
        for each in study.rates
    )
    write_table(folder / "rates.csv", ["rate_hz", "decimation", "feature_set", "evidence", *header], rows)
    save_figure(_rates(study), folder / "rates.png")


def _rates(study: RateStudy) -> Figure:
    """Accuracy against rate beside the paper's, and below it how training is caught and falsely alleged."""
    about = f"{study.recordings} recordings of {study.families} held-out families, {study.window_s:g} s windows"
    figure = new_figure(8.5, 7, f"{study.corpus[:60]} ({study.evidence}): {study.recipe} by sample rate\n{about}")
    overall, training = figure.subplots(2, sharex=True, height_ratios=(3, 2))
    rates_hz = [each.rate_hz for each in study.rates]
    _curve(overall, study, [(each.accuracy, *each.intervals["accuracy"]) for each in study.rates], BLUE, "accuracy")
    overall.plot(rates_hz, [each.macro_f1 for each in study.rates], "x:", color="black", label="macro-F1")
    paper = f"the paper, measured: {PAPER_ACCURACY} or more"
    reach_hz = min(max(3 * rates_hz[0], 5 * PAPER_SLOWEST_HZ), PAPER_FASTEST_HZ)
    overall.plot([PAPER_SLOWEST_HZ, reach_hz], [PAPER_ACCURACY] * 2, color=ORANGE, linewidth=2.5, label=paper)
    overall.axhline(study.majority_accuracy, color=GREY, linestyle="--", label="always the commonest label")
    label = next(iter(study.rates[0].recall))
    _curve(training, study, [(e.recall[label], *e.intervals[label]) for e in study.rates], BLUE, f"{label} caught")
    alarms = [(each.false_alarms[label], *each.false_alarm_intervals[label]) for each in study.rates]
    _curve(training, study, alarms, ORANGE, f"other work called {label}")
    for axes, place in ((overall, "lower right"), (training, "center right")):
        axes.set(xscale="log", ylim=(-0.03, 1.03), ylabel="Share, with 95% interval by family")
        axes.grid(alpha=0.25)
        axes.legend(loc=place, fontsize=9)
    training.set(ylabel="Share")
    fast = {each.feature_set for each in study.rates if not each.groups}
    marks = [f"filled: {name} features" for name in fast] + ["open: slow features"] * bool(study.rates[-1].groups)
    training.set_xlabel(literal(f"Sample rate ({'; '.join(marks)})"))
    training.xaxis.set_major_formatter(EngFormatter("S/s"))
    return figure


def _curve(axes: Axes, study: RateStudy, points: list[tuple[float, float, float]], colour: str, label: str) -> None:
    rates_hz = [each.rate_hz for each in study.rates]
    values, lows, highs = zip(*points, strict=True)
    axes.fill_between(rates_hz, lows, highs, color=colour, alpha=0.15, linewidth=0)
    axes.plot(rates_hz, values, color=colour, label=label)
    faces = ["white" if each.groups else colour for each in study.rates]
    axes.scatter(rates_hz, values, facecolors=faces, edgecolors=colour, zorder=3)


def save_reproduction(result: object, folder: Path) -> None:
    """Write reproduction.json, and a page that is made from it."""
    from powersig.report.page import render_page  # which brings in the audit

    document = {"format": "powersig-reproduction", "format_version": 1, **plain(result)}
    plot = _decimation(document) if document["decimation"] else None
    page = render_page("reproduction.html", **document, names=_RECIPE_NAMES, plot=plot, format_rate=format_rate)
    write_files(folder, {"reproduction.json": as_json(document), "reproduction.html": page})


def _decimation(document: Mapping[str, Any]) -> Figure:
    figure = new_figure(9, 3.6)
    axes = figure.subplots()
    for (name, results), colour in zip(document["decimation"].items(), (ORANGE, BLUE), strict=True):
        rates_hz = [each["rate_hz"] for each in results]
        lows, highs = zip(*(each["intervals"]["accuracy"] for each in results), strict=True)
        axes.fill_between(rates_hz, lows, highs, color=colour, alpha=0.12, linewidth=0)
        axes.plot(rates_hz, [each["accuracy"] for each in results], "o-", color=colour, label=_RECIPE_NAMES[name])
    least = document["published"]["least_accuracy"]
    axes.axhline(least, color="black", linestyle="--", linewidth=0.9, label=f"published: {least} or more")
    axes.set(xscale="log", xlabel="Sample rate", ylabel=f"Accuracy ({document['evidence']})")
    axes.set_xticks(rates_hz)
    axes.xaxis.set_major_formatter(EngFormatter("S/s", places=1))
    axes.minorticks_off()
    axes.grid(alpha=0.25)
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    return figure


def plot_features(result: "SimulatorCheck") -> Figure:
    """A panel for each feature, kind by kind. A line joins a workload's measured value to its simulated one."""
    features = list(dict.fromkeys(match.feature for match in result.features))
    kinds = list(dict.fromkeys(match.kind for match in result.features))
    scales = {column.name: column.scale for column in SURVEY.columns}
    rows = max(-(-len(features) // _FEATURES_ACROSS), 1)
    title = f"Each workload of {result.corpus}, measured and simulated ({result.gpu})"
    figure = new_figure(14, 0.8 + 2.2 * rows, title, 12)
    panels = dict(zip(features, figure.subplots(rows, _FEATURES_ACROSS, squeeze=False).ravel(), strict=False))
    for number, match in enumerate(result.features):
        axes, places = panels[match.feature], [kinds.index(match.kind) + side for side in (-0.2, 0.2)]
        axes.plot(places, [match.measured, match.simulated], color=GREY, linewidth=0.4, alpha=0.6)
        for place, name, colour in zip(places, ("measured", "simulated"), (BLUE, ORANGE), strict=True):
            values = getattr(match, name)
            axes.plot([place] * len(values), values, ".", color=colour, label=None if number else name)
    for feature, axes in panels.items():
        axes.set_title(feature, size=10)
        axes.set_xticks(range(len(kinds)), kinds, size=8)
        axes.set_yscale({"log": "log", "asinh": "symlog", "linear": "linear"}[scales[feature]])
        axes.yaxis.set_minor_formatter(NullFormatter())
    figure.legend(loc="outside lower center", ncols=2, frameon=False, markerscale=2)
    return figure


def plot_frontiers(attack: "Attack") -> Figure:
    """A panel for each target and round. The line gives the least detection at each throughput or more."""
    from powersig.redteam.search import PASSING

    def places(points: Iterable[Any]) -> Floats:
        return np.array([(each.throughput_kept, each.detection) for each in points if each]).reshape(-1, 2).T

    panels = [(each.number, *item) for each in attack.rounds for item in each.targets.items()]
    columns = min(len(panels), 2)
    rows = -(-len(panels) // columns)
    figure = new_figure(10, 0.8 + 3.2 * rows, f"Training of {attack.family} declared as inference\n{attack.note}", 9)
    for place, (number, target, found) in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, place)
        (kept, caught), worn_out = places(found.frontier), places(p for p in found.points if p.endures is False)
        axes.plot(*places(found.points), "o", color=GREY, alpha=0.35, markersize=4, label="a disguise")
        axes.step([*kept, 0], [*caught, caught[-1]], where="post", color=BLUE, label="frontier")
        axes.plot(*worn_out, "x", color="black", markersize=5, label="caught in a long recording")
        axes.axhline(PASSING, color="black", linewidth=0.8, linestyle="--", label="5% caught")
        axes.plot(*places([found.cheapest]), "*", color=ORANGE, markersize=14, label="the cheapest found")
        title = _TARGET_TITLES[target] + (f", after hardening {number}" if number else "")
        axes.set_title(f"{title}: {found.false_alarms:.0%} of honest work accused", loc="left", size=10)
        axes.set(xlabel="Throughput kept", ylabel="Not called consistent", xlim=(-0.02, 1.04), ylim=(-0.05, 1.05))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.25)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    return figure
