"""Fit a model, and cross-validate the same recipe for its card."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from powersig.corpus.dataset import Dataset
from powersig.corpus.loading import LabelledCorpus
from powersig.detection.codec import encode
from powersig.detection.fitting import fit_detector
from powersig.detection.model import Model, Needs, WaveformPart
from powersig.detection.recipes import WAVEFORM_RECIPE, get_recipe
from powersig.errors import InputError
from powersig.evaluation.assessment import cross_validate
from powersig.evaluation.card import write_card
from powersig.evaluation.protocol import Protocol
from powersig.features.rescue_rules import rescue_rule
from powersig.features.structure import STRUCTURE_COLUMNS, with_structure
from powersig.features.survey import SURVEY
from powersig.trace import Floats

WAVEFORM_SET = replace(with_structure(SURVEY), columns=STRUCTURE_COLUMNS, views={})
_SELF_CHECK_ROWS = 8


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
    rescue: bool = False,
    to_save: bool = False,
) -> Training:
    """Evasions in the corpus harden the model. If it is `to_save`, a classifier that no file can hold is refused."""
    dataset, chosen = corpus.dataset, corpus.feature_set
    rule = rescue_rule(chosen) if rescue else None
    validation, resolved = protocol.over(dataset, chosen.columns, rule), get_recipe(recipe, chosen, protocol.seed)
    detector = fit_detector(dataset, chosen.columns, resolved, rule)
    if rescue and detector.rescue is None:
        cause = f"needs a probe's built-in features and three families of inference, which {dataset.name} lacks"
        raise InputError("--rescue", cause, "Leave it out")
    if to_save:
        encode(detector)  # before the long part
    card = write_card(corpus, cross_validate(corpus, validation, resolved), protocol.seed)
    card |= {**hardware, "rescue": rule.name if rule else None}
    model = Model(detector, Needs.of(chosen), dataset.evidence, _families(dataset), self_check_rows(dataset), card)
    return Training(model, corpus.warnings, corpus.errors)


def with_waveform_part(first: Training, corpus: LabelledCorpus, protocol: Protocol) -> Training:
    """Add a part that is fitted on a corpus of `WAVEFORM_SET` alone. Thousands of workloads need no second shuffle."""
    second = fit_model(corpus, WAVEFORM_RECIPE, replace(protocol, shuffles=1), hardware={}).model
    part = WaveformPart(second.detector, second.evidence, second.families, second.samples)
    card = {name: value for name, value in second.card.items() if name != "rescue"}
    model = replace(first.model, waveform=part, card={**first.model.card, "waveform": card})
    return Training(model, (*first.warnings, *corpus.warnings), (*first.errors, *corpus.errors))


def _families(dataset: Dataset) -> tuple[str, ...]:
    return tuple(np.unique(dataset.families).tolist())


def self_check_rows(dataset: Dataset) -> Floats:
    return np.asarray(dataset.values[np.linspace(0, len(dataset.values) - 1, _SELF_CHECK_ROWS).astype(int)])
