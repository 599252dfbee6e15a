"""The reference file: one JSON document, safe to open whoever made it. docs/stored-files.md describes it."""

import os
from dataclasses import fields, replace

from powersig.audit.declaration import IDLE
from powersig.audit.reference import Enrolled, Outcome, Reference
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
        width, signature, test = len(columns), reference.signature, reference.sequential
        every = (*signature.every, *(each.pattern for each in signature.warm_ups))
        origins = [origin for each in reference.workloads for origin in each.origins]
        sound = [
            0 < width <= _MAX_COLUMNS and all(0 < len(each.times) + len(each.over) <= 100 for each in columns),
            len(reference.rates_hz) in (0, 2),
            all(each.label in ("", IDLE, *LABELS) for each in reference.workloads),
            len(patterns) == len(reference.workloads) > 0,
            *(each.limit > 0 and each.whitening.shape == (width, width) for each in every),
            *(each.examples.shape[1:] == (width,) and each.rare >= 0 for each in every),
            *(each.discriminant.weights.shape == (width,) for each in every if each.discriminant),
            {each.name for each in every} <= {each.name for each in reference.workloads},
            *(0 <= each.column < width for each in signature.warm_ups),
            test is None or min(test.false_alarms_per_day, test.signs_per_hour, test.spacing_s, test.usual) >= 1e-12,
            *(each.starts_s.ndim == 1 and len(each.starts_s) > 0 for each in origins),
            *(each.rows.shape[1:] == (width,) for origin in origins for each in origin.mixtures),
            *(
                sum(len(origin.starts_s) for origin in each.origins) in (0, len(pattern.examples))
                for each, pattern in zip(reference.workloads, patterns, strict=False)
            ),
            *(_is_sound(each.outcomes) for each in reference.workloads),
            *(each.hashes.ndim == 1 and each.hashes.shape == each.positions.shape for each in reference.fingerprints),
        ]
        if not all(sound):
            raise ValueError("its parts do not fit together")
    return reference


def _is_sound(outcomes: tuple[Outcome, ...]) -> bool:
    counted = all(0 <= each.alarms <= each.trials > 0 and each.deviation >= 0 for each in outcomes)
    return counted and len(outcomes) != 1 and all(each.seconds > 0.001 for each in outcomes[1:])
