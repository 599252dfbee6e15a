"""Save an evaluation as a folder of tables and plots."""

import json
import os
from pathlib import Path

from powersig.evaluation.scoring import Evaluation
from powersig.formats import write_table
from powersig.formats.files import atomic_write
from powersig.interop import plain
from powersig.report.evaluation_plots import plot_calibration, plot_confusion, plot_families, plot_roc
from powersig.report.figures import save_figure
from powersig.trace import LABELS

_PREDICTION_COLUMNS = ("shuffle", "fold", "source", "workload", "family", "label", "predicted", "inconclusive")
_PLOTS = {"confusion": plot_confusion, "families": plot_families, "calibration": plot_calibration, "roc": plot_roc}


def save_evaluation(result: Evaluation, folder: str | os.PathLike[str]) -> None:
    """Write evaluation.json, predictions.csv, folds.csv and four plots. A fixed model's folds.csv has no rows."""
    folder = Path(folder)
    with atomic_write(folder / "evaluation.json") as stream:
        stream.write(json.dumps(plain(result), indent=2).encode() + b"\n")
    predictions = (
        [*(getattr(each, name) for name in _PREDICTION_COLUMNS), *each.probabilities.values()]
        for each in result.predictions
    )
    write_table(folder / "predictions.csv", [*_PREDICTION_COLUMNS, *(f"p_{label}" for label in LABELS)], predictions)
    folds = {(each.shuffle, each.fold, each.family) for each in result.predictions if each.fold is not None}
    write_table(folder / "folds.csv", ["shuffle", "fold", "family"], sorted(folds))
    for name, plot in _PLOTS.items():
        save_figure(plot(result), folder / f"{name}.png")
