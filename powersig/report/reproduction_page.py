"""The page that `reproduce` writes, from its JSON."""

from collections.abc import Mapping
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from powersig.report.figures import BLUE, ORANGE, new_figure
from powersig.report.page import render_page
from powersig.trace import format_rate

_NAMES = {"paper": "The paper's recipe", "powersig": "powersig's recipe"}


def render_reproduction(document: Mapping[str, Any]) -> bytes:
    plot = _plot_decimation(document) if document["decimation"] else None
    return render_page("reproduction.html", **document, names=_NAMES, plot=plot, format_rate=format_rate)


def _plot_decimation(document: Mapping[str, Any]) -> Figure:
    figure = new_figure(9, 3.6)
    axes = figure.subplots()
    for (name, results), colour in zip(document["decimation"].items(), (ORANGE, BLUE), strict=True):
        rates_hz = [each["rate_hz"] for each in results]
        lows, highs = zip(*(each["intervals"]["accuracy"] for each in results), strict=True)
        axes.fill_between(rates_hz, lows, highs, color=colour, alpha=0.12, linewidth=0)
        axes.plot(rates_hz, [each["accuracy"] for each in results], "o-", color=colour, label=_NAMES[name])
    least = document["published"]["least_accuracy"]
    axes.axhline(least, color="black", linestyle="--", linewidth=0.9, label=f"published: {least} or more")
    axes.set(xscale="log", xlabel="Sample rate", ylabel=f"Accuracy ({document['evidence']})")
    axes.set_xticks(rates_hz)
    axes.xaxis.set_major_formatter(EngFormatter("S/s", places=1))
    axes.minorticks_off()
    axes.grid(alpha=0.25)
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    return figure
