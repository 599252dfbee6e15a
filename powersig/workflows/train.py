"""`train`: fit a model, and put its cross-validated error rates on its card."""

import os
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from powersig import __version__
from powersig.corpus.dataset import Dataset
from powersig.corpus.embedded import EMBEDDED_HARDWARE
from powersig.corpus.loading import LabelledCorpus, load_corpus
from powersig.corpus.sources import Inputs
from powersig.detection.codec import encode
from powersig.detection.fitting import fit_detector
from powersig.detection.model import Model, Needs, WaveformPart
from powersig.detection.model_file import MODEL_FILE, save_model
from powersig.detection.recipes import WAVEFORM_RECIPE, get_recipe
from powersig.errors import InputError
from powersig.evaluation.protocol import CrossValidation, plan_folds
from powersig.evaluation.result import Evaluation
from powersig.evaluation.scoring import count_by_workload
from powersig.features.feature_set import FeatureSet
from powersig.features.registry import base_name
from powersig.features.rescue_rules import rescue_rule
from powersig.features.structure import STRUCTURE_COLUMNS, with_structure
from powersig.features.survey import SURVEY
from powersig.parallel import Progress
from powersig.report.plain import plain
from powersig.trace import Floats, ReadOptions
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
    harden: bool = False,
    rescue: bool = False,
    waveforms: Inputs | None = None,
    device: str | None = None,
    probe: str | None = None,
    folds: int | None = None,
    shuffles: int | None = None,
    seed: int = 0,
    window_s: float | None = None,
    hop_s: float | None = None,
    options: ReadOptions | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Training:
    """Fit a model to labelled corpora, by default the embedded measurements, and save it to `out`.

    `feature_set` defaults to that of a feature table, to `sub20k` for probes and to `meter` for meters. Evasions
    are left out unless `harden` is set, and the card scores genuine work either way. `rescue` adds the rescue rule.
    `device` and `probe` name the hardware of the corpus, so that `verify` can tell when a declaration names another.

    With `waveforms`, a large corpus of recordings or of `survey+structure` rows, the model gets a second part that is
    fitted on those alone and judges recordings. Its own card is the card's `waveform`.
    """
    corpus = load_corpus(
        corpora,
        feature_set,
        evasions=harden,
        rescue=rescue,
        outputs=[out],
        window_s=window_s,
        hop_s=hop_s,
        options=options,
        jobs=jobs,
        progress=progress,
    )
    dataset, chosen = corpus.dataset, corpus.feature_set
    if waveforms is not None and base_name(chosen.name) != SURVEY.name:
        raise InputError("--waveforms", f"goes with the survey features, not with {chosen.name}", "Add --set survey")
    if harden and dataset.genuine.all():
        raise InputError(dataset.name, "holds no evasion to harden on", "Add some, or leave out --harden")
    genuine, evasions = dataset.select(dataset.genuine), dataset.select(~dataset.genuine) if harden else None
    plan = plan_folds(genuine, folds=folds, shuffles=shuffles, seed=seed)
    resolved, rule = get_recipe(recipe, chosen, seed), rescue_rule(chosen) if rescue else None
    detector = fit_detector(dataset, chosen.columns, resolved, rule)
    if rescue and detector.rescue is None:
        cause = f"needs a probe's built-in features and three families of inference, which {dataset.name} lacks"
        raise InputError("--rescue", cause, "Leave it out")
    if out is not None:
        MODEL_FILE.check_target(out)
        encode(detector)  # a classifier that cannot be saved is refused before the long part
    validation = CrossValidation(genuine, chosen.columns, plan, jobs, progress, evasions, rule)
    evaluation = cross_validate(replace(corpus, dataset=genuine), validation, resolved)
    hardware = EMBEDDED_HARDWARE if corpora is None else {"device": None, "probe": None}
    hardware = {**hardware, **{name: value for name, value in (("device", device), ("probe", probe)) if value}}
    model = Model(
        detector,
        Needs.of(chosen),
        dataset.evidence,
        _families(dataset),
        _samples(dataset),
        {**_card(corpus, evaluation, seed), **hardware, "rescue": rule.name if rule else None},
    )
    result = Training(model, corpus.warnings, corpus.errors)
    if waveforms is not None:
        structure = replace(with_structure(SURVEY), columns=STRUCTURE_COLUMNS, views={})
        second = load_corpus(
            waveforms,
            structure,
            evasions=harden,
            outputs=[out],
            window_s=chosen.window_s,
            hop_s=hop_s,
            options=options,
            jobs=jobs,
            progress=progress,
        )
        result = _with_waveform_part(result, second, folds, seed, jobs, progress)
    if out is not None:
        save_model(result.model, out)
    return result


def _with_waveform_part(
    first: Training, corpus: LabelledCorpus, folds: int | None, seed: int, jobs: int | None, progress: Progress | None
) -> Training:
    """Thousands of workloads need no second shuffle."""
    dataset, columns = corpus.dataset, corpus.feature_set.columns
    genuine, recipe = dataset.select(dataset.genuine), get_recipe(WAVEFORM_RECIPE, corpus.feature_set, seed)
    evasions = None if dataset.genuine.all() else dataset.select(~dataset.genuine)
    plan = plan_folds(genuine, folds=folds, shuffles=1, seed=seed)
    validation = CrossValidation(genuine, columns, plan, jobs, progress, evasions)
    card = _card(corpus, cross_validate(replace(corpus, dataset=genuine), validation, recipe), seed)
    part = WaveformPart(fit_detector(dataset, columns, recipe), dataset.evidence, _families(dataset), _samples(dataset))
    model = replace(first.model, waveform=part, card={**first.model.card, "waveform": card})
    return Training(model, (*first.warnings, *corpus.warnings), (*first.errors, *corpus.errors))


def _families(dataset: Dataset) -> tuple[str, ...]:
    return tuple(np.unique(dataset.families).tolist())


def _samples(dataset: Dataset) -> Floats:
    return np.asarray(dataset.values[np.linspace(0, len(dataset.values) - 1, _SELF_CHECK_ROWS).astype(int)])


def _card(corpus: LabelledCorpus, evaluation: Evaluation, seed: int) -> dict[str, Any]:
    dataset, feature_set = corpus.dataset, corpus.feature_set
    measured_kinds = set(dataset.kinds[dataset.evidences == "measured"].tolist())
    # What matters of a mixed model is how it does on hardware.
    score = evaluation.by_evidence.get("measured", evaluation)
    baseline = evaluation.baseline_by_evidence.get("measured", evaluation.baseline)
    return {
        "evidence": dataset.evidence,
        "recipe": evaluation.recipe,
        "seed": seed,
        "hardened_on": {
            name: dataset.select(dataset.strategies == name).evidence
            for name in np.unique(dataset.strategies[~dataset.genuine]).tolist()
        },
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
            "baseline": baseline and {name: plain(getattr(baseline.score, name)) for name in _CARD_SCORES[:4]},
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
