"""Fit a detector to a dataset."""

from typing import Any

import numpy as np

from powersig.corpus.dataset import Dataset, Texts
from powersig.detection.detector import Detector, Lookalike
from powersig.detection.estimators import fit_scorer
from powersig.detection.gates import GateFitter
from powersig.detection.novelty import fit_neighbourhood
from powersig.detection.recipes import Recipe
from powersig.detection.rescue import fit_rescue
from powersig.detection.scorers import Scorer
from powersig.detection.weights import number_groups, row_weights
from powersig.errors import InputError
from powersig.features.columns import column_values
from powersig.features.feature_set import Column
from powersig.features.rescue_rules import RescueRule

# Generating tokens is inference that looks nothing like prefill: decode is as steady as a benchmark loop, and serving
# comes in bursts as training does. Fitted as one class with prefill, they blur both of its borders.
SEPARATE_KINDS = ("decode", "generate", "graph_decode", "serving")
# Decode from a captured graph cannot be told from a sort loop. Its gate would mislabel such measured work, so it may
# only make another label inconclusive.
DOUBTFUL_KINDS = ("graph_decode",)
# An evasion passes for honest work if a classifier that knows no evasion catches less of it than this. It has no
# derivation, and was settled while looking at the measured rows, as the next was.
_CAUGHT_SHARE = 0.75
# Simulated work needs little weight where no measured work lies. At 0.1 it already cleared measured diluted LoRA.
_SIMULATED_SHARE = 0.03
# Simulated loops lie next to measured prefill of small batches, and calling that non-AI accuses it too. Chosen on the
# measured rows.
_MIXED_BARS = {"non-ai": 0.75}
_BATCH_ROWS = 4096


def fit_detector(
    dataset: Dataset, columns: tuple[Column, ...], recipe: Recipe, rule: RescueRule | None = None
) -> Detector:
    """Fit the classifier, its calibration, the novelty check and a rescue rule. Nothing outside `dataset` reaches any.

    Evasions in the dataset harden the classifier. They join the training class, as in the paper.
    """
    if recipe.fit:
        return recipe.fit(dataset, columns)
    separate = np.isin(dataset.kinds, SEPARATE_KINDS) & (dataset.labels == "inference")
    if set(dataset.labels[~separate]) != set(dataset.labels):  # they are all the inference there is
        separate[:] = False
    lookalikes: tuple[Lookalike, ...] = ()
    if recipe.gate is None:
        scorer = _fit_classifier(dataset, columns, recipe)
    else:
        scorer = _fit_classifier(dataset.select(~separate), columns, recipe)
        gates, doubtful = GateFitter(recipe.gate, dataset, columns), separate & np.isin(dataset.kinds, DOUBTFUL_KINDS)
        if (separate & ~doubtful).any():
            scorer, lookalikes = gates.with_tokens(scorer, separate & ~doubtful)
        lookalikes += (*gates.doubtful(doubtful), *gates.varied(_said(scorer, dataset, columns)))

    rows = column_values(columns, dataset.features, dataset.values)
    labels, families, workloads = (t[dataset.owners] for t in (dataset.labels, dataset.families, dataset.workloads))
    # In this order, the first neighbourhood of inference is that of forward passes, and measured if any are.
    forms = np.where(separate, dataset.kinds, dataset.strategies)
    groups = number_groups(forms, dataset.labels, dataset.evidences)[dataset.owners]
    prefill = (labels == "inference") & ~separate[dataset.owners]
    honest = groups == groups[prefill].min(initial=len(groups))
    return Detector(
        tuple(np.unique(labels).tolist()),
        columns,
        scorer,
        tuple(fit_neighbourhood(rows, groups == n, labels, families, workloads) for n in range(groups.max() + 1)),
        lookalikes,
        ai_can_be_noise=bool(dataset.noise_only[labels != "non-ai"].any()),
        rescue=fit_rescue(rule, dataset.features, dataset.values[honest], families[honest])
        if rule and "training" in labels
        else None,
        bars=tuple(_MIXED_BARS.get(name, 0.0) for name in np.unique(labels)) if dataset.evidence == "mixed" else (),
    )


def _fit_classifier(dataset: Dataset, columns: tuple[Column, ...], recipe: Recipe) -> Scorer:
    """Fit the recipe's estimator, or its broad one if an evasion passes for honest work with the first."""
    genuine = dataset.genuine
    if recipe.broad is not None and not genuine.all() and set(dataset.labels[genuine]) == set(dataset.labels):
        caught = _said(_fit(recipe.estimator, dataset.select(genuine), columns), dataset, columns) == "training"
        strategy = number_groups(dataset.strategies, dataset.evidences)[dataset.owners]
        if (np.bincount(strategy, caught | genuine[dataset.owners]) < _CAUGHT_SHARE * np.bincount(strategy)).any():
            return _fit(recipe.broad, dataset, columns)
    try:
        return _fit(recipe.estimator, dataset, columns)
    except Exception as error:
        if recipe.built_in:
            raise
        cause = f"cannot be fitted ({type(error).__name__}: {' '.join(str(error).split()):.300})"
        raise InputError(recipe.name, cause, "Name a scikit-learn classifier with valid settings") from error


def _fit(estimator: Any, dataset: Dataset, columns: tuple[Column, ...]) -> Scorer:
    rows, weights = column_values(columns, dataset.features, dataset.values), row_weights(dataset, _SIMULATED_SHARE)
    return fit_scorer(estimator, rows, dataset.labels[dataset.owners], dataset.families[dataset.owners], weights)


def _said(scorer: Scorer, dataset: Dataset, columns: tuple[Column, ...]) -> Texts:
    """The label that a scorer gives each window. It has to know the same labels as the dataset."""
    rows = column_values(columns, dataset.features, dataset.values)
    best = [scorer.scores(rows[n : n + _BATCH_ROWS]).argmax(axis=1) for n in range(0, len(rows), _BATCH_ROWS)]
    return np.asarray(np.unique(dataset.labels)[np.concatenate(best)])
