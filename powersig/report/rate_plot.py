"""Save a study over sample rates: its plot, its table and its JSON."""

import json
import os
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from powersig.evaluation.protocol import PAPER_ACCURACY, PAPER_FASTEST_HZ, PAPER_SLOWEST_HZ
from powersig.evaluation.reproduction import RateStudy
from powersig.formats import write_table
from powersig.formats.files import atomic_write
from powersig.interop import plain
from powersig.report.figures import BLUE, GREY, ORANGE, literal, new_figure, save_figure


def save_rate_study(study: RateStudy, folder: str | os.PathLike[str]) -> None:
    """Write rates.json, rates.csv and rates.png."""
    folder = Path(folder)
    with atomic_write(folder / "rates.json") as stream:
        stream.write(json.dumps(plain(study), indent=2).encode() + b"\n")
    metrics = ("accuracy", "macro_f1")
    header = [f"{metric}{end}" for metric in metrics for end in ("", "_low", "_high")]
    rows = (
        [each.rate_hz, each.decimation, each.feature_set, study.evidence]
        + [value for metric in metrics for value in (getattr(each, metric), *each.intervals[metric])]
        for each in study.rates
    )
    write_table(folder / "rates.csv", ["rate_hz", "decimation", "feature_set", "evidence", *header], rows)
    save_figure(plot_rates(study), folder / "rates.png")


def plot_rates(study: RateStudy) -> Figure:
    """Accuracy against rate beside the paper's, and below it how training is caught and falsely alleged."""
    figure = new_figure(8.5, 7)
    about = f"{study.recordings} recordings of {study.families} held-out families, {study.window_s:g} s windows"
    figure.suptitle(literal(f"{study.corpus[:60]} ({study.evidence}): {study.recipe} by sample rate\n{about}"), size=11)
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
