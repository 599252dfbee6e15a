"""Open what a recording is held to, and name it all by its hashes."""

import hashlib
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeAlias

from powersig.audit.criteria import Criteria
from powersig.audit.declaration import IDLE, Declared, parse_declaration
from powersig.audit.reference import Reference
from powersig.audit.reference_file import load_reference, reference_bytes
from powersig.audit.signing import sha256
from powersig.corpus.embedded import SHIPPED_MODEL
from powersig.detection.choice import ModelChoice, open_model
from powersig.detection.model import Model, Needs
from powersig.detection.model_file import load_model, model_bytes
from powersig.errors import InputError
from powersig.features.feature_set import FeatureSet
from powersig.features.registry import get_feature_set
from powersig.features.rescue_rules import DIPS_SUFFIX
from powersig.features.structure import without_structure
from powersig.features.versions import in_version
from powersig.formats.document import canonical
from powersig.formats.faults import reading

ReferenceChoice: TypeAlias = Reference | str | os.PathLike[str] | None


def open_criteria(
    declared: Declared, *, model: ModelChoice, reference: ReferenceChoice, feature_set: str | FeatureSet | None
) -> Criteria:
    """Without a `model`, the shipped one is used where it suits the reference's features."""
    declaration = parse_declaration(declared)
    if reference is None:
        loaded, chosen = open_model(model, feature_set)
        return Criteria(declaration, chosen, loaded, None)
    name = "the reference" if isinstance(reference, Reference) else os.fspath(reference)
    enrolled = reference if isinstance(reference, Reference) else load_reference(reference)
    if extra := [label for label in enrolled.labels if label not in (*declaration.labels, IDLE)]:
        cause = f"was enrolled as {', '.join(enrolled.labels)}, so it would pass {extra[0]}, which is not declared"
        raise InputError(name, cause, "Declare that too, or enrol the declared work alone")
    given = None if feature_set is None else get_feature_set(feature_set)
    advisor, chosen = suitable_model(model, enrolled.needs.resolve(given, enrolled.signature.features, name))
    return Criteria(declaration, chosen, advisor, enrolled)


def suitable_model(model: ModelChoice, feature_set: FeatureSet) -> tuple[Model | None, FeatureSet]:
    """The model to use beside a signature on some features, and the set that serves both.

    Where the two have different versions of one set, the signature's is computed: it decides, and the model advises.
    """
    if model is None and feature_set.front_end.sensor == "meter":
        return None, feature_set
    loaded = model if isinstance(model, Model) else load_model(SHIPPED_MODEL if model is None else model)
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


@dataclass(frozen=True)
class Bindings:
    """The SHA-256 of the model's file, the reference's file, and the declaration as canonical JSON."""

    model: str | None
    reference: str | None
    declaration: str


def bind(criteria: Criteria, model: ModelChoice, reference: ReferenceChoice) -> Bindings:
    return Bindings(
        hash_of(SHIPPED_MODEL if model is None else model) if criteria.model else None,
        hash_of(reference) if reference else None,
        hash_declaration(asdict(criteria.declaration)),
    )


def hash_declaration(declaration: Any) -> str:
    return sha256(canonical(declaration))


def hash_of(stored: Model | Reference | str | os.PathLike[str]) -> str:
    """Of a file, or of the file that an object would be saved as."""
    if isinstance(stored, Model | Reference):
        return sha256(model_bytes(stored) if isinstance(stored, Model) else reference_bytes(stored))
    with reading(Path(stored)), Path(stored).open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
