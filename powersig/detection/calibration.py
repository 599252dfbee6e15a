"""Make scores into probabilities that hold on families which the classifier has not seen.

The method is temperature scaling (Guo, Pleiss, Sun and Weinberger, "On Calibration of Modern Neural Networks", 2017):
one factor on all scores, which changes no label. It is fitted to scores from a cross-validation by family.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar

from powersig.corpus.dataset import Indices
from powersig.detection.folds import family_folds
from powersig.detection.scorers import Scorer, log_softmax
from powersig.trace import Floats

INNER_FOLDS = 5  # as many as the paper's outer folds; not tuned


def held_out_scores(
    fit: Callable[[NDArray[np.bool_]], Scorer], rows: Floats, classes: Indices, groups: NDArray[Any], seed: int
) -> Floats:
    """Score each row by a fit that has not seen its group. NaN where the other groups lack a class.

    `fit` is given a mask of the rows to learn from.
    """
    count = int(classes.max()) + 1
    scores = np.full((len(rows), count), np.nan)
    folds = family_folds(groups, classes, INNER_FOLDS, np.random.default_rng(seed))
    for fold in np.unique(folds):
        held = folds == fold
        if len(np.unique(classes[~held])) == count:
            scores[held] = fit(~held).scores(rows[held])
    return scores


def fit_sharpness(
    scores: Floats, classes: Indices, groups: NDArray[Any], weights: Floats | None = None
) -> tuple[float, float]:
    """Find the factor on held-out scores with the least log loss (temperature scaling), and that loss.

    Classes weigh alike, as their shares in a corpus say nothing of their shares in the field. The targets stop half a
    family short of certainty: a dozen families without an error do not show that there will never be one. Platt (1999)
    softens his targets for the same reason. The amount here is the Jeffreys estimate of an error rate after no error
    in n families, 0.5 / (n + 1). The search's bounds, e^-5 to e^3, only keep it finite.
    """
    known = ~np.isnan(scores[:, 0])
    if not known.any():
        return 1.0, 1.0
    scores, classes = scores[known], classes[known]
    doubt = 0.5 / (len(np.unique(groups)) + 1)
    targets = np.where(classes[:, None] == np.arange(scores.shape[1]), 1 - doubt, doubt / (scores.shape[1] - 1))
    weights = np.ones(len(classes)) if weights is None else weights[known]
    weights = weights / np.bincount(classes, weights)[classes]
    targets *= weights[:, None] / weights.sum()

    def loss(log_factor: float) -> float:
        return -float((targets * log_softmax(np.exp(log_factor) * scores)).sum())

    best = minimize_scalar(loss, bounds=(-5, 3), method="bounded", options={"xatol": 1e-4})
    return float(np.exp(best.x)), float(best.fun)
