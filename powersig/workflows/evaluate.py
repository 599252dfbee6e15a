"""`evaluate`: score a recipe on held-out families, or a model as it is."""

import os
from functools import partial
from pathlib import Path

from powersig.corpus.dataset import load_corpus
from powersig.corpus.sources import Inputs
from powersig.detection.model import inputs_of
from powersig.detection.model_file import ModelChoice, open_model
from powersig.detection.recipes import get_recipe
from powersig.errors import InputError
from powersig.evaluation.protocol import Protocol
from powersig.evaluation.scoring import Evaluation, cross_validate, score_model
from powersig.features.feature_set import FeatureSet
from powersig.parallel import Progress
from powersig.trace import ReadOptions


def evaluate(
    corpora: Inputs | None = None,
    *,
    model: ModelChoice = None,
    recipe: object = None,
    compare: object = None,
    feature_set: str | FeatureSet | None = None,
    folds: int | None = None,
    shuffles: int | None = None,
    seed: int = 0,
    control: bool = True,
    out: str | os.PathLike[str] | None = None,
    window_s: float | None = None,
    hop_s: float | None = None,
    options: ReadOptions | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Evaluation:
    """Cross-validate a recipe by family on labelled corpora, by default the embedded measurements.

    `recipe` and `compare` are each `kernel` (the default), `baseline`, `forest`, `xgboost` or a
    scikit-learn classifier. The plain baseline always runs on the same folds. With `model`, nothing is fitted: that
    model is scored as it is. `out` names a folder for plots, folds and predictions.
    """
    loaded = None
    if model is not None:
        fitting = {"recipe": recipe, "compare": compare, "folds": folds, "shuffles": shuffles, "window": window_s}
        if given := [f"--{option}" for option, value in fitting.items() if value is not None]:
            raise InputError(given[0], "has no meaning with --model, which is scored as it is", "Leave out one of them")
        loaded, feature_set = open_model(model, feature_set)
        window_s = feature_set.window_s
    corpus = load_corpus(
        corpora,
        feature_set,
        purpose=None if loaded is None else partial(inputs_of, loaded),
        outputs=() if out is None else [Path(out, name) for name in ("predictions.csv", "folds.csv")],
        window_s=window_s,
        hop_s=hop_s,
        options=options,
        jobs=jobs,
        progress=progress,
    )
    if loaded is not None:
        result = score_model(corpus, loaded)
    else:
        chosen = corpus.feature_set
        validation = Protocol(folds, shuffles, seed, jobs, progress).over(corpus.dataset, chosen.columns)
        own, rival = get_recipe(recipe, chosen, seed), None if compare is None else get_recipe(compare, chosen, seed)
        result = cross_validate(corpus, validation, own, rival=rival, control_seed=seed if control else None)
    if out is not None:
        from powersig.report.studies import save_evaluation

        save_evaluation(result, out)
    return result
