"""The reference file: one JSON document, safe to open whoever made it. docs/stored-files.md describes it."""

import os
from dataclasses import fields, replace

from powersig.audit.declaration import IDLE
from powersig.audit.reference import Enrolled, Reference
from powersig.detection.codec import SINCE_VERSION_2, decode, encode
from powersig.formats.document import DocumentKind
from powersig.trace import LABELS

REFERENCE_FILE = DocumentKind("reference", 2, "enroll")
_MAX_COLUMNS = 1000


def reference_bytes(reference: Reference) -> bytes:
    """The content of a reference's file. One that holds nothing new keeps the first version, and so its hash."""
    body = encode(reference)
    added = {each.name for kind in (Reference, Enrolled) for each in fields(kind) if each.metadata == SINCE_VERSION_2}
    is_new = any(added & set(part) for part in (body, *body["workloads"]))
    return replace(REFERENCE_FILE, version=2 if is_new else 1).encode(body)


def save_reference(reference: Reference, path: str | os.PathLike[str]) -> None:
    """Write a reference atomically."""
    REFERENCE_FILE.save(path, reference_bytes(reference))


def load_reference(path: str | os.PathLike[str]) -> Reference:
    """Read a reference, and check that it is whole."""
    with REFERENCE_FILE.opened(path) as body:
        reference: Reference = decode(Reference, body)
        columns, patterns = reference.signature.columns, reference.signature.patterns
        width = len(columns)
        sound = [
            0 < width <= _MAX_COLUMNS and all(0 < len(each.times) + len(each.over) <= 100 for each in columns),
            len(reference.rates_hz) in (0, 2),
            all(each.label in ("", IDLE, *LABELS) for each in reference.workloads),
            len(patterns) == len(reference.workloads) > 0,
            *(each.limit > 0 and each.whitening.shape == (width, width) for each in patterns),
            *(each.examples.shape[1:] == (width,) for each in patterns),
            *(each.hashes.ndim == 1 and each.hashes.shape == each.positions.shape for each in reference.fingerprints),
        ]
        if not all(sound):
            raise ValueError("its parts do not fit together")
    return reference
