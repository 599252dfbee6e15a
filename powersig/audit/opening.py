"""Open what a recording is held to."""

import os
from collections.abc import Sequence
from typing import TypeAlias

from powersig.audit.decision.criteria import Criteria
from powersig.audit.declaration import IDLE, Declared, parse_declaration
from powersig.audit.reference.contents import Reference, load_reference
from powersig.corpus.extraction import choose_feature_set, meter_set_of
from powersig.corpus.sources import InputSource
from powersig.detection.model import Model, Needs
from powersig.detection.model_file import ModelChoice, load_model, open_model
from powersig.errors import InputError
from powersig.features.feature_set import FeatureSet
from powersig.features.registry import get_feature_set, in_version
from powersig.features.rescue_rules import DIPS_SUFFIX
from powersig.features.structure import without_structure

ReferenceChoice: TypeAlias = Reference | str | os.PathLike[str] | None


def open_criteria(
    declared: Declared, *, model: ModelChoice, reference: ReferenceChoice, feature_set: str | FeatureSet | None
) -> Criteria:
    """Without a `model`, the shipped one is used where it suits the reference's features."""
    declaration = parse_declaration(declared)
    if reference is None:
        loaded, chosen = open_model(model, feature_set)
        return Criteria(declaration, chosen, loaded, None)
    enrolled = reference if isinstance(reference, Reference) else load_reference(reference)
    name = "the reference" if isinstance(reference, Reference) else os.fspath(reference)
    if extra := [label for label in enrolled.labels if label not in (*declaration.labels, IDLE)]:
        cause = f"was enrolled as {', '.join(enrolled.labels)}, so it would pass {extra[0]}, which is not declared"
        raise InputError(name, cause, "Declare that too, or enrol the declared work alone")
    given = None if feature_set is None else get_feature_set(feature_set)
    advisor, chosen = suitable_model(model, enrolled.needs.resolve(given, enrolled.signature.features, name))
    return Criteria(declaration, chosen, advisor, enrolled)


def features_to_enrol(
    sources: Sequence[InputSource], model: ModelChoice, given: FeatureSet | None
) -> tuple[Model | None, FeatureSet]:
    """The model that screens, and the features: the user's, a table's, the model's, or all that a meter can feed."""
    if (tables := [source.table for source in sources if source.table]) and not given:
        chosen = choose_feature_set(sources, None, None)
        if chosen.front_end.sensor == "probe":  # of the sets that a table holds, take the one that can be screened
            loaded = model if isinstance(model, Model) else load_model(model)
            if all(set(loaded.detector.features) <= set(each.columns) for each in tables):
                chosen = choose_feature_set(sources, loaded.feature_set(), None)
        return suitable_model(model, chosen)
    if given:
        return suitable_model(model, choose_feature_set(sources, given, None))
    if model is None and (of_meter := meter_set_of(sources)):
        return None, of_meter
    return suitable_model(*open_model(model, None))


def suitable_model(model: ModelChoice, feature_set: FeatureSet) -> tuple[Model | None, FeatureSet]:
    """The model to use beside a signature on some features, and the set that serves both.

    Where the two have different versions of one set, the signature's is computed: it decides, and the model advises.
    """
    if model is None and feature_set.front_end.sensor == "meter":
        return None, feature_set
    loaded = model if isinstance(model, Model) else load_model(model)
    feature_set = without_structure(feature_set)
    theirs, ours = loaded.needs, Needs.of(feature_set)
    if _plain(theirs) == _plain(Needs.of(in_version(feature_set, theirs.version))):
        has_dips = theirs.feature_set.endswith(DIPS_SUFFIX)
        chosen = in_version(loaded.feature_set(), ours.version) if has_dips else feature_set
        return loaded, loaded.extended(chosen)
    if model is None:
        return None, feature_set
    cause = f"needs {theirs.feature_set} over {theirs.window_s:g} s, not {ours.feature_set} over {ours.window_s:g} s"
    raise InputError("--model", cause, "Use the model that the reference was enrolled with")


def _plain(needs: Needs) -> tuple[str, int, float]:
    return needs.feature_set.removesuffix(DIPS_SUFFIX), needs.version, needs.window_s
