"""`enroll`: build a reference from recordings of the declared work."""

import os
from dataclasses import dataclass

from powersig.audit.declaration import Declared, parse_declaration
from powersig.audit.enrolment import Enroller, measured_spread
from powersig.audit.observation import observe
from powersig.audit.opening import features_to_enrol
from powersig.audit.pace import hop_of
from powersig.audit.reference import Reference
from powersig.audit.reference_file import REFERENCE_FILE, save_reference
from powersig.corpus.outputs import protect_inputs
from powersig.corpus.sources import Inputs, open_sources
from powersig.detection.choice import ModelChoice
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
    inputs: Inputs,
    *,
    declared: Declared,
    out: str | os.PathLike[str] | None = None,
    accept_training_like: bool = False,
    false_alarm_rate: float | None = None,
    model: ModelChoice = None,
    feature_set: str | FeatureSet | None = None,
    options: ReadOptions | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Enrolment:
    """Learn what the declared work looks like, from every GPU of some recordings, manifests or feature tables.

    `false_alarm_rate` is the share of honest windows that may mismatch: by default 0.0001 for probes, and 0.02 or
    0.1 for fast or slow meters, which are judged over many. Windows that `model` takes for training raise `InputError`
    unless they are accepted. So does an input that cannot be read: a reference that lacks a workload would accuse it.
    """
    declaration = parse_declaration(declared)
    if false_alarm_rate is not None and not 1e-9 <= false_alarm_rate <= 0.25:
        raise InputError(
            "--false-alarm-rate", f"{false_alarm_rate:g} is out of range", "Give a share from 1e-9 to 0.25"
        )
    given = None if feature_set is None else get_feature_set(feature_set)
    sources = open_sources(inputs, options or ReadOptions(), feature_set=given)
    if not sources:
        raise InputError("inputs", "is empty", "Name a recording of the declared work")
    for error in (error for source in sources for error in source.errors):
        raise error
    if out is not None:
        protect_inputs(out, sources)
        REFERENCE_FILE.check_target(out)
    screen, chosen = features_to_enrol(sources, model, given)
    needed = (*features_of(chosen.columns), *(screen.detector.features if screen else ()))
    recordings = observe(sources, Windowing(chosen, hop_of(chosen), needed=needed), jobs, progress)
    spread = measured_spread(chosen, recordings)
    enroller = Enroller(declaration, chosen, screen, spread, false_alarm_rate, accept_training_like)
    reference = enroller.enrol(recordings, ", ".join(source.name for source in sources[:3]))
    if out is not None:
        save_reference(reference, out)
    warnings = [warning for source in sources for warning in source.warnings]
    return Enrolment(reference, (*warnings, *(f"{each.source}: {w}" for each in recordings for w in each.warnings)))
