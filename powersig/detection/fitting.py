"""Fit a detector to a dataset."""

import numpy as np

from powersig.corpus.dataset import Dataset
from powersig.detection.detector import Detector
from powersig.detection.estimators import fit_scorer
from powersig.detection.novelty import fit_neighbourhoods
from powersig.detection.recipes import Recipe
from powersig.features.columns import column_values
from powersig.features.feature_set import Column


def fit_detector(dataset: Dataset, columns: tuple[Column, ...], recipe: Recipe) -> Detector:
    """Fit the classifier, its calibration and the novelty check. Nothing outside `dataset` reaches any of them."""
    rows = column_values(columns, dataset.features, dataset.values)
    labels, families, workloads = (
        tags[dataset.owners] for tags in (dataset.labels, dataset.families, dataset.workloads)
    )
    names, classes = np.unique(labels, return_inverse=True)
    scorer = fit_scorer(recipe.estimator, rows, labels, families)
    return Detector(tuple(names.tolist()), columns, scorer, fit_neighbourhoods(rows, classes, families, workloads))
