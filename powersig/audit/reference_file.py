"""The reference file: one JSON document, safe to open whoever made it. docs/stored-files.md describes it."""

import os
from dataclasses import replace
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np

from powersig.audit.decision.scale import scale_of
from powersig.audit.declaration import IDLE
from powersig.audit.reference import Outcome, Reference
from powersig.detection.model_file import decode, encode
from powersig.dsp.front_end import FrontEnd
from powersig.errors import InputError
from powersig.features.feature_set import FeatureSet
from powersig.formats.document import DocumentKind
from powersig.formats.reference_migration import reference_of_today
from powersig.trace import LABELS

REFERENCE_FILE = DocumentKind("reference", 3, "enroll")
_MAX_COLUMNS = 1000
# Reports name a reference by the hash of its file, so one that was migrated is still saved as it came.
_AS_STORED = WeakKeyDictionary[Reference, bytes]()


def reference_bytes(reference: Reference) -> bytes:
    """The content of a reference's file."""
    return _AS_STORED.get(reference) or REFERENCE_FILE.encode(encode(reference))


def save_reference(reference: Reference, path: str | os.PathLike[str]) -> None:
    """Write a reference atomically."""
    REFERENCE_FILE.save(path, reference_bytes(reference))


def load_reference(path: str | os.PathLike[str]) -> Reference:
    """Read a reference, and check that it is whole. One of an earlier release is fitted again by today's rules."""
    with REFERENCE_FILE.opened(path) as body:
        is_earlier = "examples" not in body["signature"]
        reference: Reference = decode(Reference, reference_of_today(body) if is_earlier else body)
        if not _is_sound(reference) or not (is_earlier or _is_fitted(reference)):
            raise ValueError("its parts do not fit together")
        if is_earlier:
            _AS_STORED[reference := _fitted_again(reference)] = Path(path).read_bytes()
    return reference


def _fitted_again(reference: Reference) -> Reference:
    # Fitting is slow to import, and few references need it.
    from powersig.audit.assembly import assemble, contributions_of
    from powersig.audit.controls import known_training
    from powersig.detection.model_file import load_model

    needs, signature = reference.needs, reference.signature
    try:
        feature_set = needs.resolve(None, signature.features, "the reference")
    except InputError:  # a user's own set, of which a fit needs no more than this
        front_end, features = FrontEnd(needs.sensor, 1.0), signature.features
        feature_set = FeatureSet(
            needs.feature_set, 1, front_end, needs.window_s, features, lambda _: {}, signature.columns
        )
    others = known_training(reference, feature_set, load_model(None) if needs.sensor == "probe" else None)
    return assemble(replace(reference, workloads=()), list(contributions_of(reference)), feature_set, others)


def _is_sound(reference: Reference) -> bool:
    signature, workloads = reference.signature, reference.workloads
    examples, width = signature.examples, len(signature.columns)
    origins = [origin for each in workloads for origin in each.origins]
    tables = [examples.rows, *(e.rows for e in reference.site_training), *(e.rows for o in origins for e in o.mixtures)]
    return (
        0 < width <= _MAX_COLUMNS
        and all(0 < len(each.times) + len(each.over) <= 100 for each in signature.columns)
        and len(reference.rates_hz) in (0, 2)
        and all(1e-9 <= each <= 0.25 for each in (reference.false_alarm_rate, reference.false_alarms_per_day))
        and all(each.label in ("", IDLE, *LABELS) and _are_sound(each.outcomes) for each in workloads)
        and all(each.shape[1:] == (width,) for each in (*tables, signature.lookalikes) if each is not None)
        and all(each.lockstep.shape == (len(each.rows),) for each in reference.site_training)
        and examples.lockstep.shape == (len(examples.rows),)
        and examples.starts_s.shape == examples.recording.shape == examples.workload.shape == examples.lockstep.shape
        and np.array_equal(np.unique(examples.recording), np.arange(len(origins)))
        and np.array_equal(np.unique(examples.workload), np.arange(len(workloads)))
        and (signature.units is None or (signature.units.shape == (width,) and signature.units.min() > 0))
        and all(each.hashes.ndim == 1 and each.hashes.shape == each.positions.shape for each in reference.fingerprints)
    )


def _is_fitted(reference: Reference) -> bool:
    signature, count = reference.signature, len(reference.signature.examples.rows)
    if not signature.patterns or not (scale := scale_of(signature.columns, signature.examples.rows, signature.units)):
        return False
    return all(
        each.members.ndim == 1
        and 0 <= each.members.min() <= each.members.max() < count
        and (each.whitening is None or (each.whitening.ndim == 2 and len(each.whitening) == len(scale.names)))
        and (each.typical is None or each.typical.shape == each.members.shape)
        and (each.directions is None or each.directions.shape[1:] == (len(scale.names),))
        for each in signature.patterns
    )


def _are_sound(outcomes: tuple[Outcome, ...]) -> bool:
    counted = all(0 <= each.alarms <= each.trials > 0 and each.deviation >= 0 for each in outcomes)
    return counted and len(outcomes) != 1 and all(each.seconds > 0.001 for each in outcomes[1:])
