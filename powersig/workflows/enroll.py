"""`enroll`: build a reference from recordings of the declared work."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from powersig.audit.decision.rules import hop_of
from powersig.audit.declaration import Declared, parse_declaration
from powersig.audit.opening import ReferenceChoice, features_to_enrol, suitable_model
from powersig.audit.reference.contents import REFERENCE_FILE, Reference, load_reference, save_reference
from powersig.audit.reference.enrolment import Enroller, Parent
from powersig.audit.reference.observation import Observation, observe
from powersig.audit.signing.bindings import hash_of
from powersig.corpus.sources import Inputs, open_sources, protect_inputs
from powersig.detection.model_file import ModelChoice
from powersig.errors import InputError
from powersig.features.extract import Windowing
from powersig.features.feature_set import FeatureSet, features_of
from powersig.features.registry import get_feature_set
from powersig.parallel import Progress
from powersig.trace import ReadOptions


@dataclass(frozen=True)
class Enrolment:
    """A reference, and what the readers had to say. Its own weaknesses are in `reference.notes`."""

    reference: Reference
    warnings: tuple[str, ...]


def enroll(
    inputs: Inputs = (),
    *,
    declared: Declared | None = None,
    out: str | os.PathLike[str] | None = None,
    extend: ReferenceChoice = None,
    retire: str | Sequence[str] = (),
    training: Inputs = (),
    accept_training_like: bool = False,
    false_alarm_rate: float | None = None,
    false_alarms_per_day: float | None = None,
    model: ModelChoice = None,
    feature_set: str | FeatureSet | None = None,
    options: ReadOptions | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Enrolment:
    """Learn what the declared work looks like, from every GPU of some recordings, manifests or feature tables.

    With `extend`, begin from that reference, without the workloads named in `retire`. Its labels and settings hold
    unless others are given. Recordings of `training` at the site are not enrolled: they are tried on each workload,
    sharpen the reference, and measure the sensitivity.

    A lower `false_alarm_rate` moves the far limits out, and a higher one draws both limits in. It is by default 0.0001
    for probes, and 0.02 or 0.1 for fast or slow meters. A lower `false_alarms_per_day` than 0.01 raises the slow sum's
    threshold. Windows that `model` takes for training raise `InputError` unless they are accepted. So does an input
    that cannot be read: a reference that lacks a workload would accuse it.
    """
    for option, share in (("--false-alarm-rate", false_alarm_rate), ("--false-alarms-per-day", false_alarms_per_day)):
        if share is not None and not 1e-9 <= share <= 0.25:
            raise InputError(option, f"{share:g} is out of range", "Give a number from 1e-9 to 0.25")
    parent = _parent(extend, (retire,) if isinstance(retire, str) else tuple(dict.fromkeys(retire)), out)
    if declared is None:
        if parent is None:
            raise InputError("--declared", "is missing", "Say what the recordings hold, as --declared inference")
        declared = parent.labels or parent.reference.labels
    declaration = parse_declaration(declared)
    given = None if feature_set is None else get_feature_set(feature_set)
    if parent:
        given = parent.reference.needs.resolve(given, parent.reference.signature.features, "--extend")
    sources, examples = (open_sources(each, options or ReadOptions(), feature_set=given) for each in (inputs, training))
    if not sources and not (parent and (parent.retired or examples)):
        raise InputError("inputs", "is empty", "Name a recording of the declared work")
    for error in (error for source in (*sources, *examples) for error in source.errors):
        raise error
    if any(source.table for source in examples):
        raise InputError("--training", "names a feature table, which holds no samples", "Name recordings")
    if out is not None:
        protect_inputs(out, [*sources, *examples])
        REFERENCE_FILE.check_target(out)
    screen, chosen = suitable_model(model, given) if parent and given else features_to_enrol(sources, model, given)
    needed = (*features_of(chosen.columns), *(screen.detector.features if screen else ()))
    windowing = Windowing(chosen, hop_of(chosen), needed=needed)
    recordings = observe(sources, windowing, jobs, progress, parent.reference.fingerprints if parent else ())
    known = [each for each in observe(examples, windowing, jobs, progress) if isinstance(each, Observation)]
    settings = (false_alarm_rate, accept_training_like, false_alarms_per_day, known)
    enroller = Enroller(declaration, chosen, screen, *settings)
    reference = enroller.enrol(recordings, ", ".join(source.name for source in sources[:3]) or "--extend", parent)
    if out is not None:
        save_reference(reference, out)
    warnings = [warning for source in sources for warning in source.warnings]
    return Enrolment(reference, (*warnings, *(f"{each.source}: {w}" for each in recordings for w in each.warnings)))


def _parent(extend: ReferenceChoice, retired: tuple[str, ...], out: str | os.PathLike[str] | None) -> Parent | None:
    if extend is None:
        if retired:
            raise InputError("--retire", "takes a workload out of a reference, and none is named", "Add --extend FILE")
        return None
    if isinstance(extend, Reference):
        return Parent(extend, hash_of(extend), retired)
    if out is not None and os.path.realpath(out) == os.path.realpath(extend):
        raise InputError(out, "is the reference to extend, which earlier reports need", "Write to another file")
    return Parent(load_reference(extend), hash_of(extend), retired)
