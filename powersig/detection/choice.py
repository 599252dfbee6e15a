"""Choose the model that judges some inputs, its part that suits them, and the features that it needs."""

import os
from collections.abc import Sequence

from powersig.corpus.sources import Source
from powersig.detection.model import Model
from powersig.detection.model_file import load_model
from powersig.errors import InputError
from powersig.features.feature_set import Column, FeatureSet
from powersig.features.registry import get_feature_set
from powersig.features.structure import without_structure
from powersig.features.versions import in_version

ModelChoice = Model | str | os.PathLike[str] | None


def open_model(model: ModelChoice, feature_set: str | FeatureSet | None) -> tuple[Model, FeatureSet]:
    """Load a model, by default the shipped one, and find the features that it needs."""
    given = None if feature_set is None else get_feature_set(feature_set)
    if isinstance(model, Model):
        return model, model.feature_set(given)
    loaded = load_model(model)
    try:
        return loaded, loaded.feature_set(given)
    except InputError as error:
        raise InputError(model or "the shipped model", error.cause, error.mend) from error


def part_for_sources(model: Model, sources: Sequence[Source]) -> Model:
    """The one part of a model that can judge all of some inputs."""
    return model.part_for(min((each.table.columns for each in sources if each.table), key=len, default=None))


def inputs_of(model: Model, sources: Sequence[Source], chosen: FeatureSet) -> tuple[FeatureSet, tuple[Column, ...]]:
    """The set to compute, and the columns to keep of it, if a model is to be scored on some sources."""
    detector, chosen = part_for_sources(model, sources).detector, in_version(chosen, model.needs.version)
    columns = (*detector.columns, *(detector.rescue.rule.columns if detector.rescue else ()))
    return without_structure(chosen) if detector is model.detector else chosen, columns
