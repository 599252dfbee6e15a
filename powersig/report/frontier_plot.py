"""The picture that `attack` draws: detection against the throughput that an attacker keeps."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from powersig.redteam.result import Attack
from powersig.redteam.search import PASSING
from powersig.report.figures import BLUE, GREY, ORANGE, literal, new_figure

_TITLES = {"screening": "Without a reference", "reference": "With a reference"}


def plot_frontiers(attack: Attack) -> Figure:
    """A panel for each target and round. The line gives the least detection at each throughput or more."""
    panels = [(each.number, *item) for each in attack.rounds for item in each.targets.items()]
    columns = min(len(panels), 2)
    rows = -(-len(panels) // columns)
    figure = new_figure(10, 0.8 + 3.2 * rows)
    figure.suptitle(literal(f"Training of {attack.family} declared as inference\n{attack.note}"), size=9)
    for place, (number, target, found) in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, place)
        tried, best = (
            np.array([(p.throughput_kept, p.detection) for p in some]) for some in (found.points, found.frontier)
        )
        axes.plot(*tried.T, "o", color=GREY, alpha=0.35, markersize=4, label="a disguise")
        axes.step([*best[:, 0], 0], [*best[:, 1], best[-1, 1]], where="post", color=BLUE, label="frontier")
        worn_out = np.array([(p.throughput_kept, p.detection) for p in found.points if p.endures is False])
        axes.plot(*worn_out.reshape(-1, 2).T, "x", color="black", markersize=5, label="caught in a long recording")
        axes.axhline(PASSING, color="black", linewidth=0.8, linestyle="--", label="5% caught")
        place_of_best = ([found.cheapest.throughput_kept], [found.cheapest.detection]) if found.cheapest else ([], [])
        axes.plot(*place_of_best, "*", color=ORANGE, markersize=14, label="the cheapest found")
        title = _TITLES[target] + (f", after hardening {number}" if number else "")
        axes.set_title(f"{title}: {found.false_alarms:.0%} of honest work accused", loc="left", size=10)
        axes.set(xlabel="Throughput kept", ylabel="Not called consistent", xlim=(-0.02, 1.04), ylim=(-0.05, 1.05))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.25)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    return figure
