"""Fit a model, and cross-validate the same recipe for its card."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from powersig import __version__
from powersig.corpus.dataset import Dataset, LabelledCorpus
from powersig.detection.model import Model, Needs
from powersig.detection.model_file import encode
from powersig.detection.recipes import DEFAULT_RECIPE, WAVEFORM_RECIPE, fit_detector, get_recipe
from powersig.errors import InputError
from powersig.evaluation.protocol import Protocol
from powersig.evaluation.scoring import Evaluation, Prediction, cross_validate
from powersig.features.rescue_rules import rescue_rule
from powersig.features.structure import STRUCTURE_COLUMNS, with_structure
from powersig.features.survey import SURVEY
from powersig.simulation.evasions.builtin import parts_of
from powersig.trace import INCONCLUSIVE, LABELS, Evidence, Floats, combine_evidence

WAVEFORM_SET = replace(with_structure(SURVEY), columns=STRUCTURE_COLUMNS, views={})
_SELF_CHECK_ROWS = 8
_MOST_STRATEGIES = 50
_BASELINE_SCORES = ("accuracy", "macro_f1", "recall", "false_alarms")
_CARD_SCORES = (*_BASELINE_SCORES, "inconclusive", "intervals", "false_alarm_intervals", "confusion")


@dataclass(frozen=True)
class Training:
    """A fitted model, what was set aside on the way, and the files that could not be read."""

    model: Model
    warnings: tuple[str, ...]
    errors: tuple[InputError, ...]


def fit_model(
    corpus: LabelledCorpus,
    recipe: object,
    protocol: Protocol,
    *,
    hardware: Mapping[str, str | None],
    rescue: bool | None = None,
    to_save: bool = False,
) -> Training:
    """Evasions in the corpus harden the model. If it is `to_save`, a classifier that no file can hold is refused.

    By default it gets the `rescue` rule if the recipe is the default one, and the corpus allows it.
    """
    dataset, chosen = corpus.dataset, corpus.feature_set
    resolved = get_recipe(recipe, chosen, protocol.seed)
    is_wanted = resolved.name == DEFAULT_RECIPE if rescue is None else rescue
    rule = rescue_rule(chosen, dataset.features) if is_wanted else None
    validation = protocol.over(dataset, chosen.columns, rule)
    detector = fit_detector(dataset, chosen.columns, resolved, rule)
    if rescue and detector.rescue is None:
        cause = f"needs a probe's built-in features and three families of inference, which {dataset.name} lacks"
        cause = f"is not for the recipe {WAVEFORM_RECIPE}" if resolved.name == WAVEFORM_RECIPE else cause
        raise InputError("--rescue", cause, "Leave it out")
    if to_save:
        encode(detector)  # before the long part
    card = write_card(corpus, cross_validate(corpus, validation, resolved), protocol.seed)
    card |= {**hardware, "rescue": detector.rescue and detector.rescue.rule.name}
    families = tuple(card["corpus"]["families"])
    model = Model(detector, Needs.of(chosen), dataset.evidence, families, self_check_rows(dataset), card)
    return Training(model, corpus.warnings, corpus.errors)


def with_waveform_part(first: Training, corpus: LabelledCorpus, protocol: Protocol) -> Training:
    """Add a part that is fitted on a corpus of `WAVEFORM_SET` alone. Thousands of workloads need no second shuffle."""
    part = fit_model(corpus, WAVEFORM_RECIPE, replace(protocol, shuffles=1), hardware={}).model
    model = first.model.with_waveform(replace(part, card={k: own for k, own in part.card.items() if k != "rescue"}))
    return Training(model, (*first.warnings, *corpus.warnings), (*first.errors, *corpus.errors))


def self_check_rows(dataset: Dataset) -> Floats:
    return np.asarray(dataset.values[np.linspace(0, len(dataset.values) - 1, _SELF_CHECK_ROWS).astype(int)])


def write_card(corpus: LabelledCorpus, evaluation: Evaluation, seed: int) -> dict[str, Any]:
    """What a model was fitted on and how it scored, in the types that come back from its file."""
    dataset, feature_set = corpus.dataset, corpus.feature_set
    measured_kinds = set(dataset.kinds[dataset.evidences == "measured"].tolist())
    # What matters of a mixed model is how it does on hardware.
    score = evaluation.by_evidence.get("measured", evaluation)
    baseline = evaluation.baseline_by_evidence.get("measured", evaluation.baseline)
    of_features = () if feature_set.columns == STRUCTURE_COLUMNS else feature_set.notes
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
            "baseline": baseline and {name: getattr(baseline.score, name) for name in _BASELINE_SCORES},
            "calibration_error": score.calibration.error,
            "by_workload": {
                evidence: count_by_workload([each for each in evaluation.predictions if each.source in sources])
                for evidence in np.unique(dataset.evidences[dataset.genuine]).tolist()
                for sources in [set(dataset.sources[dataset.evidences == evidence].tolist())]
            },
        },
        "notes": list(dict.fromkeys((*evaluation.notes, *of_features))),
    }
    return dict(json.loads(json.dumps(card)))


def count_by_workload(predictions: Sequence[Prediction]) -> dict[str, dict[str, float]]:
    """For each true label: its workloads, and how many of them `classify` gave each label. Captures count as parts."""
    said: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for each in predictions:
        said[each.label, each.workload][INCONCLUSIVE if each.inconclusive else each.predicted] += 1
    counts: dict[str, dict[str, float]] = {}
    for (label, _), outcomes in said.items():
        own = counts.setdefault(label, dict.fromkeys(("workloads", *LABELS, INCONCLUSIVE), 0))
        own["workloads"] += 1
        for outcome, times in outcomes.items():
            own[outcome] += times / outcomes.total()
    return counts


def hardened_on(dataset: Dataset) -> dict[str, Evidence]:
    """The evidence for each strategy. Where there are too many to list, that for each evasion in them."""
    strategies, found = dataset.strategies[~dataset.genuine].tolist(), defaultdict(list)
    are_few = len(set(strategies)) <= _MOST_STRATEGIES
    for strategy, evidence in zip(strategies, dataset.evidences[~dataset.genuine].tolist(), strict=True):
        for name in [strategy] if are_few else parts_of(strategy):
            found[name].append(evidence)
    return {name: combine_evidence(found[name]) for name in sorted(found)}
