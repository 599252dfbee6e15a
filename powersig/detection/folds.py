"""Deal whole families into folds: stratified, grouped k-fold cross-validation, as in the paper's protocol."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from powersig.corpus.dataset import Indices


def family_strata(families: NDArray[Any], labels: NDArray[Any]) -> list[Indices]:
    """Group the families, as positions in `numpy.unique(families)`, by the set of labels that each holds."""
    names, family = np.unique(families, return_inverse=True)
    kinds, label = np.unique(labels, return_inverse=True)
    holds = np.zeros((len(names), len(kinds)), bool)
    holds[family, label] = True
    return [np.flatnonzero((holds == pattern).all(axis=1)) for pattern in np.unique(holds, axis=0)]


def family_folds(families: NDArray[Any], labels: NDArray[Any], count: int, rng: np.random.Generator) -> Indices:
    """Give each row the fold of its family. Every fold gets its share of model families and of non-AI kernels.

    scikit-learn's `StratifiedGroupKFold` places groups greedily by size, so its shuffles differ less than these.
    """
    order = np.concatenate([rng.permutation(stratum) for stratum in family_strata(families, labels)])
    fold = np.empty(len(order), np.intp)
    fold[order] = np.arange(len(order)) % count
    return fold[np.unique(families, return_inverse=True)[1]]
