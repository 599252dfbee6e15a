"""Simulated against measured features, kind by kind."""

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from powersig.evaluation.simulator import SimulatorCheck
from powersig.features.survey import SURVEY
from powersig.report.figures import BLUE, GREY, ORANGE, literal, new_figure

_ACROSS = 4


def plot_features(result: SimulatorCheck) -> Figure:
    """One panel for each feature. A line joins a workload's measured value to its simulated one."""
    features = list(dict.fromkeys(match.feature for match in result.features))
    kinds = list(dict.fromkeys(match.kind for match in result.features))
    scales = {column.name: column.scale for column in SURVEY.columns}
    rows = max(-(-len(features) // _ACROSS), 1)
    figure = new_figure(14, 0.8 + 2.2 * rows)
    figure.suptitle(literal(f"Each workload of {result.corpus}, measured and simulated ({result.gpu})"))
    panels = dict(zip(features, figure.subplots(rows, _ACROSS, squeeze=False).ravel(), strict=False))
    for number, match in enumerate(result.features):
        axes, places = panels[match.feature], [kinds.index(match.kind) + side for side in (-0.2, 0.2)]
        axes.plot(places, [match.measured, match.simulated], color=GREY, linewidth=0.4, alpha=0.6)
        for place, values, colour, name in zip(
            places, (match.measured, match.simulated), (BLUE, ORANGE), ("measured", "simulated"), strict=True
        ):
            axes.plot([place] * len(values), values, ".", color=colour, label=None if number else name)
    for feature, axes in panels.items():
        axes.set_title(feature, size=10)
        axes.set_xticks(range(len(kinds)), kinds, size=8)
        axes.set_yscale({"log": "log", "asinh": "symlog", "linear": "linear"}[scales[feature]])
        axes.yaxis.set_minor_formatter(NullFormatter())
    figure.legend(loc="outside lower center", ncols=2, frameon=False, markerscale=2)
    return figure
