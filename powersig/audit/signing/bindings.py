"""Name all that a verdict rests on by its hashes."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from powersig.audit.decision.criteria import Criteria
from powersig.audit.declaration import Declaration
from powersig.audit.opening import ReferenceChoice
from powersig.audit.reference.contents import Reference, reference_bytes
from powersig.corpus.cache import recording_files
from powersig.corpus.sources import SHIPPED_MODEL, InputSource
from powersig.detection.model import Model
from powersig.detection.model_file import ModelChoice, is_shipped, model_bytes
from powersig.formats.document import canonical, sha256
from powersig.formats.files import reading
from powersig.trace import Trace


@dataclass(frozen=True)
class Bindings:
    """The SHA-256 of the model's file, the reference's file, and the declaration as canonical JSON."""

    model: str | None
    reference: str | None
    declaration: str


def bind(criteria: Criteria, model: ModelChoice, reference: ReferenceChoice) -> Bindings:
    return Bindings(
        hash_model(model) if criteria.model else None,
        hash_of(reference) if reference else None,
        hash_declaration(criteria.declaration),
    )


def hash_model(model: ModelChoice) -> str:
    return hash_of(SHIPPED_MODEL if model is None or is_shipped(model) else model)


def hash_declaration(declaration: Declaration) -> str:
    return sha256(canonical(declaration.as_dict()))


def hash_of(stored: Model | Reference | str | os.PathLike[str]) -> str:
    """Of a file, or of the file that an object would be saved as."""
    if isinstance(stored, Model | Reference):
        return sha256(model_bytes(stored) if isinstance(stored, Model) else reference_bytes(stored))
    with reading(Path(stored)), Path(stored).open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def hash_inputs(sources: Sequence[InputSource]) -> list[dict[str, str]]:
    """Every file that a verdict rests on: a table or manifest, each recording, and what describes those."""
    return [each for source in sources for each in _hash_input(source)]


def _hash_input(source: InputSource) -> list[dict[str, str]]:
    if in_memory := [entry.recording for entry in source.entries if isinstance(entry.recording, Trace)]:
        return [{"name": trace.source, "sha256": _hash_samples(trace)} for trace in in_memory]
    given = Path(source.name)
    listing = Path(source.table.source) if source.table else given / "manifest.csv" if given.is_dir() else given
    named = (Path(str(entry.recording)) for entry in source.entries)
    paths = named if source.frame else (listing, *named)
    files = dict.fromkeys(file for path in paths if path.is_file() for file in recording_files(path))
    framed = [{"name": source.name, "sha256": sha256(canonical(source.frame.rows))}] if source.frame else []
    return [*framed, *({"name": file.name, "sha256": hash_of(file)} for file in files)]


def _hash_samples(trace: Trace) -> str:
    digest = hashlib.sha256()
    for block in trace.blocks():
        digest.update(block.samples.astype("<f8").tobytes())
    return digest.hexdigest()
