"""A model's card."""

import json
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from powersig import __version__
from powersig.corpus.dataset import Dataset
from powersig.corpus.loading import LabelledCorpus
from powersig.evaluation.result import Evaluation
from powersig.evaluation.scoring import count_by_workload
from powersig.features.structure import STRUCTURE_COLUMNS
from powersig.simulation.evasions import parts_of
from powersig.trace import Evidence, combine_evidence

_MOST_STRATEGIES = 50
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


def write_card(corpus: LabelledCorpus, evaluation: Evaluation, seed: int) -> dict[str, Any]:
    """What a model was fitted on and how it scored, in the types that come back from its file."""
    dataset, feature_set = corpus.dataset, corpus.feature_set
    measured_kinds = set(dataset.kinds[dataset.evidences == "measured"].tolist())
    # What matters of a mixed model is how it does on hardware.
    score = evaluation.by_evidence.get("measured", evaluation)
    baseline = evaluation.baseline_by_evidence.get("measured", evaluation.baseline)
    card = {
        "evidence": dataset.evidence,
        "recipe": evaluation.recipe,
        "seed": seed,
        "hardened_on": hardened_on(dataset),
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
            "scored_on": "measured" if "measured" in evaluation.by_evidence else evaluation.evidence,
            "folds": evaluation.folds,
            "shuffles": len(evaluation.macro_f1_by_shuffle),
            **{name: getattr(score, name) for name in _CARD_SCORES},
            "baseline": baseline and {name: getattr(baseline.score, name) for name in _CARD_SCORES[:4]},
            "calibration_error": score.calibration.error,
            "by_workload": {
                evidence: count_by_workload([each for each in evaluation.predictions if each.source in sources])
                for evidence in np.unique(dataset.evidences[dataset.genuine]).tolist()
                for sources in [set(dataset.sources[dataset.evidences == evidence].tolist())]
            },
        },
        "notes": list(
            dict.fromkeys((*evaluation.notes, *(() if feature_set.columns == STRUCTURE_COLUMNS else feature_set.notes)))
        ),
    }
    return dict(json.loads(json.dumps(card)))


def hardened_on(dataset: Dataset) -> dict[str, Evidence]:
    """The evidence for each strategy. Where there are too many to list, that for each evasion in them."""
    strategies, found = dataset.strategies[~dataset.genuine].tolist(), defaultdict(list)
    are_few = len(set(strategies)) <= _MOST_STRATEGIES
    for strategy, evidence in zip(strategies, dataset.evidences[~dataset.genuine].tolist(), strict=True):
        for name in [strategy] if are_few else parts_of(strategy):
            found[name].append(evidence)
    return {name: combine_evidence(found[name]) for name in sorted(found)}
