"""Kernel logistic regression on a bounded number of landmarks, so that fitting time is linear in the rows.

Nystroem's method maps a row x to k(x, L) K(L, L)^(-1/2), where L are the landmarks and k(x, y) = exp(-D(x, y)). D is a
weighted mean of the squared differences of the standardised inputs. Ridge-penalised logistic regression on that map is
the kernel machine itself if every row is a landmark, and otherwise the best one that rests on the landmarks.

See Williams and Seeger, "Using the Nystroem Method to Speed Up Kernel Machines", 2001. The landmarks are drawn at
random by weight. D has a mean of 2 between two rows, which is the width that scikit-learn's `gamma="scale"` gives.
"""

import numpy as np
from scipy.special import expit

from powersig.corpus.dataset import Indices
from powersig.detection.scorers import Kernel, Scaled, squared_distances
from powersig.trace import Floats

# The cost of a fit grows with the square of this. It exceeds the number of workloads in the paper's corpus.
LANDMARKS = 200
# scikit-learn's C, where a workload weighs 1. Chosen on the measured rows, among values from 6 to 300.
_PENALTY = 60.0
# Captures of one workload are near copies, which leave the landmarks' kernel matrix with directions of mere noise.
_SMALLEST_EIGENVALUE = 1e-4
# A fit ends when one more step would lower the loss by less than this share of it, which takes five to ten steps.
_TOLERANCE = 1e-6


def fit_kernel_logistic(
    rows: Floats, classes: Indices, weights: Floats, shares: Floats, rng: np.random.Generator
) -> Scaled:
    """Fit two classes, which count alike. Within one, each row counts by its weight. `shares` weigh the inputs in D."""
    weights = weights * weights.sum() / (2 * np.bincount(classes, weights)[classes])
    inputs = np.flatnonzero(shares)
    rows = rows[:, inputs]
    centre = np.average(rows, axis=0, weights=weights)
    scale = np.sqrt(np.average((rows - centre) ** 2, axis=0, weights=weights))
    scale[scale < 1e-12] = 1
    scale /= np.sqrt(shares[inputs])
    rows = (rows - centre) / scale
    landmarks = rows[np.sort(rng.choice(len(rows), min(LANDMARKS, len(rows)), False, weights / weights.sum()))]
    landmarks = landmarks.round(3)  # any points will do, and short numbers make a model quicker to load

    values, vectors = np.linalg.eigh(np.exp(-squared_distances(landmarks, landmarks)))
    kept = values > _SMALLEST_EIGENVALUE
    whitening = vectors[:, kept] / np.sqrt(values[kept])
    mapped = np.exp(-squared_distances(rows, landmarks)) @ whitening
    linear = ridge_logistic(mapped, classes, weights, _PENALTY)
    return Scaled(inputs, centre, scale, Kernel(landmarks, (whitening @ linear[:-1])[np.newaxis], linear[-1:], 1.0))


def ridge_logistic(rows: Floats, classes: Indices, weights: Floats, penalty: float) -> Floats:
    """The coefficients, and last the intercept, that minimise the weighted log loss + |coefficients|^2 / (2 penalty).

    Newton's method, halving any step that fails to descend. scikit-learn's gives the same, but on a corpus of the
    paper's size its checks take several times as long as the fit, and an evaluation makes hundreds of fits.
    """
    rows = np.column_stack([rows, np.ones(len(rows))])
    ridge, signs = np.append(np.full(rows.shape[1] - 1, 1 / penalty), 0), 2 * classes - 1

    def loss(at: Floats) -> float:
        return float(weights @ np.logaddexp(0, -signs * (rows @ at)) + ridge @ at**2 / 2)

    found = np.zeros(rows.shape[1])
    while True:
        chances, now = expit(rows @ found), loss(found)
        downhill = rows.T @ (weights * (classes - chances)) - ridge * found
        curved = rows * np.sqrt(weights * chances * (1 - chances))[:, np.newaxis]
        step = np.linalg.solve(curved.T @ curved + np.diag(ridge), downhill)
        if not downhill @ step / 2 > _TOLERANCE * now:
            return np.asarray(found + step)
        while loss(found + step) > now:
            step /= 2
        found += step
