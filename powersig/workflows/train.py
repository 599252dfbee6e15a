"""`train`: fit a model, and put its cross-validated error rates on its card."""

import os
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from powersig import __version__
from powersig.corpus.sources import Inputs
from powersig.detection.codec import encode
from powersig.detection.fitting import fit_detector
from powersig.detection.model import Model, Needs
from powersig.detection.model_file import save_model
from powersig.detection.recipes import get_recipe
from powersig.errors import InputError
from powersig.evaluation.protocol import CrossValidation, plan_folds
from powersig.evaluation.result import Evaluation
from powersig.features.feature_set import FeatureSet
from powersig.parallel import Progress
from powersig.report.plain import plain
from powersig.trace import ReadOptions
from powersig.workflows.common import LabelledCorpus, load_corpus
from powersig.workflows.evaluate import cross_validate

_SELF_CHECK_ROWS = 8
_CARD_SCORES = (
    "accuracy",
    "macro_f1",
    "recall",
    "false_alarms",
    "inconclusive",
    "intervals",
    "false_alarm_intervals",
    "confusion",
)


@dataclass(frozen=True)
class Training:
    """A fitted model, what was set aside on the way, and the files that could not be read."""

    model: Model
    warnings: tuple[str, ...]
    errors: tuple[InputError, ...]


def train(
    corpora: Inputs | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    recipe: object = None,
    feature_set: str | FeatureSet | None = None,
    folds: int | None = None,
    shuffles: int | None = None,
    seed: int = 0,
    window_s: float | None = None,
    hop_s: float | None = None,
    options: ReadOptions | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Training:
    """Fit a model to the genuine work in labelled corpora, by default the embedded measurements, and save it to `out`.

    `feature_set` defaults to that of a feature table, to `sub20k` for probes and to `meter` for meters.
    """
    corpus = load_corpus(
        corpora,
        feature_set,
        outputs=[out],
        window_s=window_s,
        hop_s=hop_s,
        options=options,
        jobs=jobs,
        progress=progress,
    )
    dataset, chosen = corpus.dataset, corpus.feature_set
    plan = plan_folds(dataset, folds=folds, shuffles=shuffles, seed=seed)
    resolved = get_recipe(recipe, chosen, seed)
    detector = fit_detector(dataset, chosen.columns, resolved)
    if out is not None:
        encode(detector)  # a classifier that cannot be saved is refused before the long part
    evaluation = cross_validate(corpus, CrossValidation(dataset, chosen.columns, plan, jobs, progress), resolved)
    model = Model(
        detector,
        Needs(chosen.name, chosen.version, chosen.front_end.sensor, float(chosen.window_s)),
        dataset.evidence,
        tuple(np.unique(dataset.families).tolist()),
        dataset.values[np.linspace(0, len(dataset.values) - 1, _SELF_CHECK_ROWS).astype(int)],
        _card(corpus, evaluation, seed),
    )
    if out is not None:
        save_model(model, out)
    return Training(model, corpus.warnings, corpus.errors)


def _card(corpus: LabelledCorpus, evaluation: Evaluation, seed: int) -> dict[str, Any]:
    dataset, feature_set = corpus.dataset, corpus.feature_set
    measured_kinds = set(dataset.kinds[dataset.evidences == "measured"].tolist())
    # What matters of a mixed model is how it does on hardware.
    score = evaluation.by_evidence.get("measured", evaluation)
    return {
        "evidence": dataset.evidence,
        "recipe": evaluation.recipe,
        "seed": seed,
        "powersig_version": __version__,
        "corpus": {
            "names": list(corpus.names),
            "sha256": dataset.digest(),
            "recordings": dict(Counter(dataset.labels.tolist())),
            "windows": len(dataset.values),
            "families": np.unique(dataset.families).tolist(),
            "recordings_by_evidence": dict(Counter(dataset.evidences.tolist())),
            "kinds_simulated_only": sorted(set(dataset.kinds.tolist()) - measured_kinds - {""}),
            "unusable_recordings": dataset.unusable,
            "unreadable_files": len(corpus.errors),
        },
        "feature_set": feature_set.name,
        "feature_set_version": feature_set.version,
        "sensor": feature_set.front_end.sensor,
        "window_s": feature_set.window_s,
        "features": list(dataset.features),
        "cross_validation": {
            "scored_on": "measured" if "measured" in evaluation.by_evidence else dataset.evidence,
            "folds": evaluation.folds,
            "shuffles": len(evaluation.macro_f1_by_shuffle),
            **{name: plain(getattr(score, name)) for name in _CARD_SCORES},
            "calibration_error": score.calibration.error,
        },
        "notes": list(dict.fromkeys((*evaluation.notes, *feature_set.notes))),
    }
