"""The versions of powersig's own feature sets. Each stays computable, so that stored files keep their answers."""

from dataclasses import replace

from powersig.features.feature_set import FeatureSet
from powersig.features.rescue_rules import with_dips
from powersig.features.structure import with_structure
from powersig.features.survey import SURVEY, SURVEY_1, ZERO_BIN_FEATURES

# The versions of one set, which have the same names and front end, and the features in which they differ.
_LINEAGES = (
    ((SURVEY_1, SURVEY), ZERO_BIN_FEATURES),
    ((with_dips(SURVEY_1), with_dips(SURVEY)), ZERO_BIN_FEATURES),
    ((with_structure(SURVEY_1), with_structure(SURVEY)), ZERO_BIN_FEATURES),
    ((with_structure(with_dips(SURVEY_1)), with_structure(with_dips(SURVEY))), ZERO_BIN_FEATURES),
)


def _lineage(feature_set: FeatureSet) -> tuple[dict[int, FeatureSet], tuple[str, ...]]:
    for versions, differing in _LINEAGES:
        # The name alone would also match a researcher's set of that name.
        if any((each.name, each.compute) == (feature_set.name, feature_set.compute) for each in versions):
            return {each.version: each for each in versions}, differing
    return {}, ()


def in_version(feature_set: FeatureSet, version: int) -> FeatureSet:
    """The set in another of its versions. Where it has no such version, the set as it is."""
    other = _lineage(feature_set)[0].get(version)
    return feature_set if other is None else replace(feature_set, version=version, compute=other.compute)


def differing_features(feature_set: FeatureSet, version: int) -> tuple[str, ...] | None:
    """The features that another version of a set computes otherwise. None if it has no such version."""
    if version == feature_set.version:
        return ()
    versions, differing = _lineage(feature_set)
    return differing if version in versions else None
