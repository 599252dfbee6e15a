"""Fit a detector to a dataset."""

import numpy as np
from numpy.typing import NDArray

from powersig.corpus.dataset import Dataset, Texts
from powersig.detection.detector import Detector, Lookalike
from powersig.detection.estimators import fit_scorer
from powersig.detection.novelty import fit_neighbourhood
from powersig.detection.recipes import Recipe
from powersig.detection.scorers import Gated, Scorer
from powersig.errors import InputError
from powersig.features.columns import column_values
from powersig.features.feature_set import Column
from powersig.trace import Floats

# Generating tokens is inference that looks nothing like prefill: decode is as steady as a benchmark loop, and serving
# comes in bursts as training does. Fitted as one class with prefill, they blur both of its borders.
SEPARATE_KINDS = ("decode", "graph_decode", "serving")
# Decode from a captured graph cannot be told from a sort loop. Its gate would mislabel such measured work, so it may
# only make another label inconclusive.
DOUBTFUL_KINDS = ("graph_decode",)


def fit_detector(dataset: Dataset, columns: tuple[Column, ...], recipe: Recipe) -> Detector:
    """Fit the classifier, its calibration and the novelty check. Nothing outside `dataset` reaches any of them."""
    rows = column_values(columns, dataset.features, dataset.values)
    labels, families, workloads, kinds = (
        tags[dataset.owners] for tags in (dataset.labels, dataset.families, dataset.workloads, dataset.kinds)
    )
    names = np.unique(labels).tolist()
    separate = np.isin(kinds, SEPARATE_KINDS) & (labels == "inference")
    if recipe.gate is None or set(labels[~separate]) != set(names):  # or if they are all the inference there is
        separate[:] = False
    forms = {kind: separate & (kinds == kind) for kind in np.unique(kinds[separate]).tolist()}
    doubtful = separate & np.isin(kinds, DOUBTFUL_KINDS)

    def gate(form: NDArray[np.bool_]) -> Scorer:
        used = form | ~doubtful
        return fit_scorer(recipe.gate, rows[used], form[used].astype(int), families[used])

    scorer = _fit(recipe, rows[~separate], labels[~separate], families[~separate])
    if gates := tuple(gate(form) for kind, form in forms.items() if kind not in DOUBTFUL_KINDS):
        scorer = Gated(scorer, gates, np.full(len(gates), names.index("inference")))
    groups = [*((labels == name) & ~separate for name in names), *forms.values()]
    return Detector(
        tuple(names),
        columns,
        scorer,
        tuple(fit_neighbourhood(rows, group, labels, families, workloads) for group in groups),
        tuple(Lookalike(kind, "inference", gate(form)) for kind, form in forms.items() if kind in DOUBTFUL_KINDS),
        ai_can_be_noise=bool(dataset.noise_only[labels != "non-ai"].any()),
    )


def _fit(recipe: Recipe, rows: Floats, labels: Texts, families: Texts) -> Scorer:
    try:
        return fit_scorer(recipe.estimator, rows, labels, families)
    except Exception as error:
        if recipe.built_in:
            raise
        cause = f"cannot be fitted ({type(error).__name__}: {' '.join(str(error).split()):.300})"
        raise InputError(recipe.name, cause, "Name a scikit-learn classifier with valid settings") from error
