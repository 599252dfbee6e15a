"""`verify`: hold recordings or a corpus against a declaration."""

import os

from powersig.audit.declaration import Declared
from powersig.audit.node.inputs import audit
from powersig.audit.opening import ReferenceChoice, open_criteria
from powersig.audit.signing.bindings import bind
from powersig.audit.verdict import Verification
from powersig.corpus.sources import Inputs, open_sources
from powersig.detection.model_file import ModelChoice
from powersig.errors import InputError
from powersig.features.feature_set import FeatureSet
from powersig.parallel import Progress
from powersig.report.folder import ReportWriter
from powersig.trace import ReadOptions


def verify(
    recording: Inputs,
    *,
    declared: Declared,
    reference: ReferenceChoice = None,
    model: ModelChoice = None,
    report: str | os.PathLike[str] | None = None,
    key: str | os.PathLike[str] | None = None,
    feature_set: str | FeatureSet | None = None,
    options: ReadOptions | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Verification:
    """Say whether every GPU of some recordings, or each recording or row of a corpus, agrees with what was `declared`.

    Several inputs are one audit, in which a device's dated files are joined. `declared` is a list of labels or a
    declaration file. With a `reference` its signature decides; without one, the classifier screens. `report` names a
    folder for the page and its JSON, which `key` signs. What cannot be read is inconclusive and is listed in `errors`;
    if nothing can, that raises `InputError`.
    """
    if key is not None and report is None:
        raise InputError("--key", "signs a report, and none is asked for", "Add --report FOLDER")
    criteria = open_criteria(declared, model=model, reference=reference, feature_set=feature_set)
    options = options or ReadOptions()
    sources = open_sources(recording, options, feature_set=criteria.feature_set)
    writer = None if report is None else ReportWriter(report, key, sources, options)
    bindings = bind(criteria, model, reference) if writer else None
    result = audit(sources, criteria, jobs, progress)
    if writer and bindings:
        writer.write(result, bindings, criteria.sensor, criteria.reference)
    return result
