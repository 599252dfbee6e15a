"""`check`: is a report or a log what the holder of a key signed, and does its verdict follow from the recording?"""

import os
from pathlib import Path

from powersig.audit.declaration import Declared
from powersig.audit.opening import ReferenceChoice
from powersig.audit.signing.checking import Check, Checker
from powersig.audit.signing.keys import load_public_key
from powersig.corpus.sources import Inputs, each_input
from powersig.detection.model_file import ModelChoice
from powersig.features.feature_set import FeatureSet


def check(
    path: str | os.PathLike[str],
    *,
    public_key: str | os.PathLike[str],
    recording: Inputs | None = None,
    model: ModelChoice = None,
    reference: ReferenceChoice = None,
    declared: Declared | None = None,
    feature_set: str | FeatureSet | None = None,
) -> Check:
    """Check a report's folder, or a monitor's log, against a public key that came by another way.

    Whatever else is given is held against the hashes that were signed. With the `recording` of a report, or all of
    them, and its model and reference if it had its own, the verdict is computed again. A log's recordings are held
    against its running hashes. A recording that is missing raises `InputError`.
    """
    recordings = [] if recording is None else each_input(recording)
    return Checker(load_public_key(public_key), recordings, model, reference, declared, feature_set).check(Path(path))
