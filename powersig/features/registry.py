"""The feature sets by name and version. Each version stays computable, so that stored files keep their answers."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from powersig.errors import InputError
from powersig.features.feature_set import FeatureChoice, FeatureSet
from powersig.features.joined import OWN_COLUMNS, STRUCTURE, join_sets, members, with_all_columns, with_own_columns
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
BUILT_IN_NAMES = frozenset(name for each in FEATURE_SETS.values() for name in each.names)
DEFAULT_SETS: dict[Sensor, FeatureSet] = {"probe": SUB20K, "meter": METER}
# A probe's table serves by default what is fitted on recordings, with its rescue rule, and the shipped model too.
PROBE_TABLE_SET = join_sets([with_dips(SUB20K), SURVEY, STRUCTURE])
_JOINABLE = {each.name: each for each in (*_SETS, *FAST_METERS, with_dips(PHASES), STRUCTURE)}
# A file's name may hold a plus, so a reference runs to the end of the name after its colon.
_PART = re.compile(rf"((?:{'|'.join(each for each in _JOINABLE if '+' not in each)})(?:\+dips)?|.*?:\w+|[^+]+)(?:\+|$)")

# Only `survey` has two versions. They have the same names and front end, and differ in the `ZERO_BIN_FEATURES`.
_SURVEYS = [SURVEY_1, SURVEY, with_dips(SURVEY_1), with_dips(SURVEY)]
_SURVEYS += [with_structure(each) for each in _SURVEYS]


def base_name(name: str) -> str:
    """A set's name without the additions that leave its own numbers as they are."""
    return name.removesuffix(STRUCTURE_SUFFIX).removesuffix(DIPS_SUFFIX)


def stored_feature_set(name: str, features: Collection[str] = ()) -> FeatureSet | None:
    """The set that a file names, if it is made of built-in ones and of a table's own columns among its `features`."""
    *names, last = _PART.findall(name) or [""]
    if not set(names := names if last == OWN_COLUMNS else [*names, last]) <= set(_JOINABLE):
        return None
    known = join_sets([_JOINABLE[each] for each in names]) if names else None
    own = [each for each in features if not (known and each in known.names)]
    return with_own_columns(known, own) if last == OWN_COLUMNS else known


def get_feature_set(choice: FeatureChoice) -> FeatureSet:
    """Find a set by its name, or by a user's `module:attribute` or `file.py:attribute`, which runs that code.

    Several are joined, whether they come as `a+b` or in a list.
    """
    listed = choice if isinstance(choice, Sequence) and not isinstance(choice, str) else [choice]
    named = [part for each in listed for part in (_PART.findall(each) if isinstance(each, str) else [each])]
    sets = [_find(each) for number, each in enumerate(named) if each not in named[:number]] or [_find("")]
    if len({each.window_s for each in sets}) > 1:
        windows = ", ".join(f"{each.name} {each.window_s:g} s" for each in sets)
        raise InputError("--set", f"joins sets of different windows ({windows})", "Give them the same `window_s`")
    if sets[1:] == [STRUCTURE] and sets[0] in _SURVEYS:
        return with_structure(sets[0])
    return sets[0] if len(sets) == 1 else join_sets([with_all_columns(each) for each in sets])


def _find(choice: str | FeatureSet) -> FeatureSet:
    if isinstance(choice, FeatureSet):
        return choice
    if choice in _JOINABLE:
        return _JOINABLE[choice]
    if not (isinstance(choice, str) and is_reference(choice)):
        mend = f"Choose {', '.join(FEATURE_SETS)}, or name your own as file.py:attribute"
        raise InputError("--set", f"there is no feature set called {choice!r}", mend)
    found = load_reference(choice)
    if not isinstance(found, FeatureSet):
        raise InputError(choice, f"is a {type(found).__name__}", "Name a powersig.FeatureSet")
    return found


def in_version(feature_set: FeatureSet, version: int) -> FeatureSet:
    """The set in another of its versions. Where it has no such version, the set as it is."""
    if len(parts := members(feature_set)) > 1:
        others = (join_sets([in_version(part, each.version) for part in parts]) for each in (SURVEY, SURVEY_1))
        return next((each for each in (feature_set, *others) if each.version == version), feature_set)
    computes = {each.version: each.compute for each in _SURVEYS if each.name == feature_set.name}
    # The name alone would also match a researcher's set of that name.
    is_known = version in computes and feature_set.compute in computes.values()
    return replace(feature_set, version=version, compute=computes[version]) if is_known else feature_set


def differing_features(feature_set: FeatureSet, version: int) -> tuple[str, ...] | None:
    """The features that another version of a set computes otherwise. None if it has no such version."""
    if version == feature_set.version:
        return ()
    return ZERO_BIN_FEATURES if in_version(feature_set, version).version == version else None
