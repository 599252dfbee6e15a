"""Fit a detector to a dataset."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from powersig.corpus.dataset import Dataset, Texts
from powersig.detection.detector import Detector, Lookalike
from powersig.detection.estimators import fit_scorer
from powersig.detection.novelty import fit_neighbourhood
from powersig.detection.recipes import Recipe
from powersig.detection.rescue import fit_rescue
from powersig.detection.scorers import Gated, Scorer
from powersig.errors import InputError
from powersig.features.columns import column_values
from powersig.features.feature_set import Column
from powersig.features.rescue_rules import RescueRule
from powersig.trace import Floats

# Generating tokens is inference that looks nothing like prefill: decode is as steady as a benchmark loop, and serving
# comes in bursts as training does. Fitted as one class with prefill, they blur both of its borders.
SEPARATE_KINDS = ("decode", "graph_decode", "serving")
# Decode from a captured graph cannot be told from a sort loop. Its gate would mislabel such measured work, so it may
# only make another label inconclusive.
DOUBTFUL_KINDS = ("graph_decode",)
# An evasion passes for honest work if a classifier that knows no evasion catches less of it than this.
_CAUGHT_SHARE = 0.75

Mask = NDArray[np.bool_]


def fit_detector(
    dataset: Dataset, columns: tuple[Column, ...], recipe: Recipe, rule: RescueRule | None = None
) -> Detector:
    """Fit the classifier, its calibration, the novelty check and a rescue rule. Nothing outside `dataset` reaches any.

    Evasions in the dataset harden the classifier. They join the training class, as in the paper. But one that passes
    for honest work would drag the border into that work, so it gets a gate of its own, if the recipe has gates.
    """
    rows = column_values(columns, dataset.features, dataset.values)
    labels, families, workloads, kinds, strategies = (
        tags[dataset.owners]
        for tags in (dataset.labels, dataset.families, dataset.workloads, dataset.kinds, dataset.strategies)
    )
    names, genuine = np.unique(labels).tolist(), strategies == ""
    separate = np.isin(kinds, SEPARATE_KINDS) & (labels == "inference")
    if recipe.gate is None or set(labels[~separate]) != set(names):  # or if they are all the inference there is
        separate[:] = False
    forms = {kind: separate & (kinds == kind) for kind in np.unique(kinds[separate]).tolist()}
    doubtful = separate & np.isin(kinds, DOUBTFUL_KINDS)
    evasions = [strategies == name for name in np.unique(strategies[~genuine])]

    def gate(form: Mask, against: Mask) -> Scorer:
        used = form | against
        return fit_scorer(recipe.gate, rows[used], form[used].astype(int), families[used])

    inference_gates = [gate(form, ~doubtful) for kind, form in forms.items() if kind not in DOUBTFUL_KINDS]

    def classifier(chosen: Mask, training_gates: Sequence[Scorer] = ()) -> Scorer:
        scorer = _fit(recipe, rows[chosen], labels[chosen], families[chosen])
        gates = {"inference": inference_gates, "training": training_gates}
        targets = [names.index(label) for label, own in gates.items() for _ in own]
        return Gated(scorer, (*inference_gates, *training_gates), np.array(targets)) if targets else scorer

    passing: list[Mask] = []
    if evasions and recipe.gate is not None and set(labels[genuine & ~separate]) == set(names):
        caught = classifier(genuine & ~separate).scores(rows).argmax(axis=1) == names.index("training")
        passing = [form for form in evasions if caught[form].mean() < _CAUGHT_SHARE]
    gated = np.any([separate, *passing], axis=0)
    scorer = classifier(~gated, [gate(form, labels != "training") for form in passing])
    groups = [*((labels == name) & ~separate & genuine for name in names), *forms.values(), *evasions]
    honest = (labels == "inference") & ~separate
    return Detector(
        tuple(names),
        columns,
        scorer,
        tuple(fit_neighbourhood(rows, group, labels, families, workloads) for group in groups if group.any()),
        tuple(Lookalike(kind, "inference", gate(forms[kind], ~doubtful)) for kind in forms if kind in DOUBTFUL_KINDS),
        ai_can_be_noise=bool(dataset.noise_only[labels != "non-ai"].any()),
        rescue=fit_rescue(rule, dataset.features, dataset.values[honest], families[honest])
        if rule and "training" in names
        else None,
    )


def _fit(recipe: Recipe, rows: Floats, labels: Texts, families: Texts) -> Scorer:
    try:
        return fit_scorer(recipe.estimator, rows, labels, families)
    except Exception as error:
        if recipe.built_in:
            raise
        cause = f"cannot be fitted ({type(error).__name__}: {' '.join(str(error).split()):.300})"
        raise InputError(recipe.name, cause, "Name a scikit-learn classifier with valid settings") from error
