"""Evaluate a recipe or a model on a corpus, and say how to read the figures."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from powersig.corpus.dataset import Dataset
from powersig.corpus.embedded import EMBEDDED_TABLES
from powersig.corpus.loading import LabelledCorpus
from powersig.detection.model import Model
from powersig.detection.recipes import BASELINE_RECIPE, DEFAULT_RECIPE, Recipe, get_recipe
from powersig.evaluation.protocol import CrossValidation, Trial, fixed_trial
from powersig.evaluation.result import Evaluation
from powersig.evaluation.roc import rocs_by_label
from powersig.evaluation.scoring import compare_trials, list_predictions, score_control, score_trial
from powersig.formats import read_table

_OPTIMISTIC = (
    "Optimistic: the recipe is fitted inside the training folds, but its design was chosen while looking at the "
    "embedded measurements, whose families are in this corpus."
)
_OPTIMISTIC_MIX = (
    "Optimistic: no fold learns from a simulated copy of its test families, but the simulator's built-in constants "
    "were fitted to those families."
)


def cross_validate(
    corpus: LabelledCorpus,
    validation: CrossValidation,
    recipe: Recipe,
    *,
    rival: Recipe | None = None,
    control_seed: int | None = None,
    baseline: bool = True,
) -> Evaluation:
    """Run a cross-validation beside the plain baseline, and a rival recipe and the shuffled-label control if asked."""
    corpus = replace(corpus, dataset=validation.dataset)
    dataset, trial = corpus.dataset, validation.run(recipe)
    beside = _beside_baseline(corpus, validation, trial) if baseline and recipe.name != BASELINE_RECIPE else {}
    looked_at = bool(_embedded_families() & set(dataset.families[dataset.evidences == "measured"]))
    notes = [_OPTIMISTIC] if looked_at and recipe.name in (DEFAULT_RECIPE, "committee") else []
    notes += [_OPTIMISTIC_MIX] if looked_at and dataset.evidence == "mixed" else []
    notes += [
        f"Only one family has the label {label}, so it is never learnt when that family is held out."
        for label in np.unique(dataset.labels)
        if len(set(dataset.families[dataset.labels == label])) == 1
    ]
    return Evaluation(
        **vars(score_trial(dataset, trial)),
        **_about(corpus, trial, notes),
        **beside,
        recipe=recipe.name,
        folds=int(validation.plan.max()) + 1,
        control=None if control_seed is None else score_control(dataset, validation.run_control(recipe, control_seed)),
        comparison=None if rival is None else compare_trials(dataset, trial, validation.run(rival), rival.name),
        predictions=list_predictions(dataset, trial, validation.plan),
    )


def _beside_baseline(corpus: LabelledCorpus, validation: CrossValidation, trial: Trial) -> dict[str, Any]:
    """The baseline learns from the same recordings, and gets no rescue rule."""
    dataset = corpus.dataset
    plain = replace(validation, rule=None).run(get_recipe(BASELINE_RECIPE, corpus.feature_set, 0))
    return {
        "baseline": compare_trials(dataset, trial, plain, BASELINE_RECIPE),
        "baseline_by_evidence": {
            name: compare_trials(dataset.select(part), trial.select(part), plain.select(part), BASELINE_RECIPE)
            for name, part in _parts_by_evidence(dataset).items()
        },
    }


def _parts_by_evidence(dataset: Dataset) -> dict[str, NDArray[np.bool_]]:
    """The measured and the simulated recordings of a mixed corpus. Any other has no parts."""
    names = np.unique(dataset.evidences).tolist()
    return {name: dataset.evidences == name for name in names if len(names) > 1}


def score_model(corpus: LabelledCorpus, model: Model) -> Evaluation:
    """Score a model as it is, and apart on the families that it has and has not seen."""
    dataset, model = corpus.dataset, model.part_for(corpus.dataset.features)
    trial = fixed_trial(model.detector, dataset)
    learnt = set(model.families)
    known = np.array([family in learnt for family in dataset.families.tolist()])
    seen, unseen = (
        score_trial(dataset.select(part), trial.select(part)) if part.any() else None for part in (known, ~known)
    )
    notes = ["The model was trained on some of these families. Only its score on the others says how it generalises."]
    return Evaluation(
        **vars(score_trial(dataset, trial)),
        **_about(corpus, trial, notes if seen else []),
        recipe=str(model.card.get("recipe", "model")),
        model_evidence=model.evidence,
        seen=seen,
        unseen=unseen,
        predictions=list_predictions(dataset, trial, None),
    )


def _about(corpus: LabelledCorpus, trial: Trial, notes: list[str]) -> dict[str, Any]:
    dataset, feature_set = corpus.dataset, corpus.feature_set
    curves = rocs_by_label(dataset, trial)
    return {
        "auc": {label: each.auc for label, each in curves.items()},
        "roc": curves,
        "unusable": dataset.unusable,
        "by_evidence": {
            name: score_trial(dataset.select(part), trial.select(part))
            for name, part in _parts_by_evidence(dataset).items()
        },
        "corpus": ", ".join(corpus.names),
        "evidence": dataset.evidence,
        "feature_set": feature_set.name,
        # What is known of meters bears on the score. The probe sets' notes bear only on using a model.
        "notes": (*notes, *(feature_set.notes if feature_set.front_end.sensor == "meter" else ())),
        "warnings": corpus.warnings,
        "errors": corpus.errors,
    }


def _embedded_families() -> set[str]:
    tables = (read_table(path, key_columns={"family"}) for path in EMBEDDED_TABLES)
    return {row["family"] for table in tables if table for row in table.rows}
