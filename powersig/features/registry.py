"""The feature sets by name."""

from powersig.errors import InputError
from powersig.features.feature_set import FeatureSet
from powersig.features.meter import FAST_METERS, METER
from powersig.features.paper import PAPER
from powersig.features.phases import PHASES
from powersig.features.rescue_rules import DIPS_SUFFIX, with_dips
from powersig.features.structure import STRUCTURE_SUFFIX, with_structure
from powersig.features.sub20k import SUB20K
from powersig.features.survey import SURVEY
from powersig.plugins import is_reference, load_reference
from powersig.trace import Sensor

_PLAIN_SETS = (SURVEY, SUB20K, PAPER, METER, PHASES)
FEATURE_SETS = {
    each.name: each for each in (*_PLAIN_SETS, *map(with_dips, _PLAIN_SETS), with_structure(SURVEY), *FAST_METERS)
}
DEFAULT_SETS: dict[Sensor, FeatureSet] = {"probe": SUB20K, "meter": METER}


def base_name(name: str) -> str:
    """A set's name without the additions that leave its own numbers as they are."""
    return name.removesuffix(STRUCTURE_SUFFIX).removesuffix(DIPS_SUFFIX)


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
