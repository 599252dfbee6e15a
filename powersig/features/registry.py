"""The feature sets by name and version. Each version stays computable, so that stored files keep their answers."""

from dataclasses import replace

from powersig.errors import InputError
from powersig.features.feature_set import FeatureSet
from powersig.features.meter import FAST_METERS, METER
from powersig.features.paper import PAPER
from powersig.features.phases import PHASES
from powersig.features.rescue_rules import DIPS_SUFFIX, with_dips
from powersig.features.structure import STRUCTURE_SUFFIX, with_structure
from powersig.features.survey import SUB20K, SURVEY, SURVEY_1, ZERO_BIN_FEATURES
from powersig.interop import is_reference, load_reference
from powersig.trace import Sensor

# With dips come the sets that a corpus is kept in: the public dataset's, and those of the measured tables.
_SETS = (SURVEY, SUB20K, PAPER, METER, PHASES, *map(with_dips, (SURVEY, SUB20K, PAPER)), with_structure(SURVEY))
FEATURE_SETS = {each.name: each for each in (*_SETS, *FAST_METERS)}
DEFAULT_SETS: dict[Sensor, FeatureSet] = {"probe": SUB20K, "meter": METER}

# Only `survey` has two versions. They have the same names and front end, and differ in the `ZERO_BIN_FEATURES`.
_SURVEYS = [SURVEY_1, SURVEY, with_dips(SURVEY_1), with_dips(SURVEY)]
_SURVEYS += [with_structure(each) for each in _SURVEYS]


def base_name(name: str) -> str:
    """A set's name without the additions that leave its own numbers as they are."""
    return name.removesuffix(STRUCTURE_SUFFIX).removesuffix(DIPS_SUFFIX)


def stored_feature_set(name: str) -> FeatureSet | None:
    """The built-in set that a file names. A model with a rescue rule has any probe's set with dips."""
    plain = FEATURE_SETS.get(name.removesuffix(DIPS_SUFFIX))
    return with_dips(plain) if plain and name.endswith(DIPS_SUFFIX) else plain


def get_feature_set(choice: str | FeatureSet) -> FeatureSet:
    """Find a set by its name, or by a user's `module:attribute` or `file.py:attribute`, which runs that code."""
    if isinstance(choice, FeatureSet):
        return choice
    if choice in FEATURE_SETS:
        return FEATURE_SETS[choice]
    if not is_reference(choice):
        mend = f"Choose {', '.join(FEATURE_SETS)}, or name your own as file.py:attribute"
        raise InputError("--set", f"there is no feature set called {choice!r}", mend)
    found = load_reference(choice)
    if not isinstance(found, FeatureSet):
        raise InputError(choice, f"is a {type(found).__name__}", "Name a powersig.FeatureSet")
    return found


def in_version(feature_set: FeatureSet, version: int) -> FeatureSet:
    """The set in another of its versions. Where it has no such version, the set as it is."""
    computes = {each.version: each.compute for each in _SURVEYS if each.name == feature_set.name}
    # The name alone would also match a researcher's set of that name.
    is_known = version in computes and feature_set.compute in computes.values()
    return replace(feature_set, version=version, compute=computes[version]) if is_known else feature_set


def differing_features(feature_set: FeatureSet, version: int) -> tuple[str, ...] | None:
    """The features that another version of a set computes otherwise. None if it has no such version."""
    if version == feature_set.version:
        return ()
    return ZERO_BIN_FEATURES if in_version(feature_set, version).version == version else None
